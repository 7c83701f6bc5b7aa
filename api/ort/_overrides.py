"""The changes to a model's inputs and weights that a session's options, or its feeds, ask for."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from lahar.graphs.errors import InputError
from lahar.graphs.formats.model_file import ModelFile
from lahar.graphs.ir.layers import (
    Layer,
    LayerGraph,
    TensorType,
    declared_type,
    layers_of,
    nested_layers,
    type_attributes,
)
from lahar.graphs.ir.storage.immutable import immutable
from lahar.graphs.model.graph import Graph
from lahar.ort._options import SessionOptions
from lahar.ort._values import OrtValue


def overridden(file: ModelFile, options: SessionOptions) -> Graph:
    """Returns the graph with the options' sizes for its free axes, and copies of their values for its weights."""
    graph = _with_sizes(file, options) if options._sizes or options._denoted_sizes else file.graph
    if not (values := options._external_initializers | options._initializers):
        return graph
    weights = {layer.outputs[0] for layer in nested_layers(graph) if layer.is_a("Constant")}
    if absent := options._external_initializers.keys() - weights:
        raise InputError(f"the model has no initializer {min(absent)!r} to replace")
    if absent := options._initializers.keys() - weights:  # Several models may share one set of options.
        warnings.warn(f"the model has no initializer {min(absent)!r}, so that value goes unused", stacklevel=3)
    return _with_weights(graph, values, nested=False)


def with_fed(graph: Graph, types: Mapping[str, TensorType], names: Collection[str]) -> Graph:
    """Returns the graph with some of its initializers made into inputs."""

    def changed(layer: Layer) -> Layer:
        fed = layer.is_a("Constant") and layer.outputs[0] in names
        return replace(layer, op="Input", attributes=type_attributes(types[layer.outputs[0]])) if fed else layer

    return Graph(map(changed, layers_of(graph)), graph.outputs, graph.metadata)


def _with_sizes(file: ModelFile, options: SessionOptions) -> Graph:
    def size(name: str, axis: int, declared: int | str | None) -> int | str | None:
        named = options._sizes.get(declared) if isinstance(declared, str) else declared
        denoted = options._denoted_sizes.get(file.denotations.get((name, axis), ""))
        if len(sizes := {named, denoted} - {None}) > 1:
            raise InputError(f"axis {axis} of {name!r} cannot be both {named} and, by its denotation, {denoted}")
        return sizes.pop() if sizes else declared

    def fixed(name: str, declared: TensorType) -> TensorType:
        return declared._replace(shape=declared.shape and tuple(size(name, *x) for x in enumerate(declared.shape)))

    def changed(layer: Layer) -> Layer:
        if not layer.is_a("Input"):
            return layer
        return replace(layer, attributes=type_attributes(fixed(layer.outputs[0], declared_type(layer.attributes))))

    outputs = {name: fixed(name, declared) for name, declared in file.graph.outputs.items()}
    return Graph(map(changed, layers_of(file.graph)), outputs, file.graph.metadata)


def _with_weights(graph: LayerGraph, values: Mapping[str, OrtValue], *, nested: bool) -> Graph:
    """As in onnxruntime, a value replaces the weights of its name in subgraphs too."""

    def changed(layer: Layer) -> Layer:
        if layer.is_a("Constant") and (name := layer.outputs[0]) in values:
            old, new = layer.attributes["value"], immutable(np.asarray(values[name]))
            if (new.dtype, new.shape) != (old.dtype, old.shape):
                raise InputError(f"initializer {name!r} is {old.dtype} {old.shape}, not {new.dtype} {new.shape}")
            values[name]._is_weight = True
            return replace(layer, attributes={"value": new})
        bodies = {
            key: _with_weights(x, values, nested=True)
            for key, x in layer.attributes.items()
            if isinstance(x, LayerGraph)
        }
        return replace(layer, attributes={**layer.attributes, **bodies}) if bodies else layer

    return Graph(map(changed, layers_of(graph)), graph.outputs, graph.metadata, nested=nested)
