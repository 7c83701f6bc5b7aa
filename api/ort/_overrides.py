"""The changes to a model's inputs and weights that a session's options, or its feeds, ask for."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from lahar.graphs.errors import InputError
from lahar.graphs.formats.model_file import ModelFile
from lahar.graphs.ir.layers import Layer, TensorType, declared_type, frozen, layers_of, type_attributes
from lahar.graphs.model.graph import Graph
from lahar.ort._options import SessionOptions


def overridden(file: ModelFile, options: SessionOptions) -> Graph:
    """With the options' sizes for free axes, and their arrays for weights."""
    graph, sizes = file.graph, options._sizes
    if not (sizes or options._denoted_sizes or options._initializers):
        return graph

    def fixed(name: str, declared: TensorType) -> TensorType:
        denoted = [
            options._denoted_sizes.get(file.denotations.get((name, n), "")) for n in range(len(declared.shape or ()))
        ]
        pairs = zip(declared.shape or (), denoted, strict=True)
        shape = tuple(
            n if isinstance(n, int) else sizes.get(n or "", n if other is None else other) for n, other in pairs
        )
        return declared._replace(shape=declared.shape and shape)

    def changed(layer: Layer) -> Layer:
        if layer.is_a("Input"):
            return replace(layer, attributes=type_attributes(fixed(layer.outputs[0], declared_type(layer.attributes))))
        if not layer.is_a("Constant") or (new := options._initializers.get(layer.outputs[0])) is None:
            return layer
        if (new.dtype, new.shape) != ((old := layer.attributes["value"]).dtype, old.shape):
            raise InputError(
                f"initializer {layer.outputs[0]!r} is {old.dtype} {old.shape}, not {new.dtype} {new.shape}"
            )
        return replace(layer, attributes={"value": frozen(new)})

    outputs = {name: fixed(name, declared) for name, declared in graph.outputs.items()}
    return Graph(map(changed, layers_of(graph)), outputs, graph.metadata)


def with_fed(graph: Graph, types: Mapping[str, TensorType], names: Collection[str]) -> Graph:
    """With some of its initializers made into inputs."""

    def changed(layer: Layer) -> Layer:
        fed = layer.is_a("Constant") and layer.outputs[0] in names
        return replace(layer, op="Input", attributes=type_attributes(types[layer.outputs[0]])) if fed else layer

    return Graph(map(changed, layers_of(graph)), graph.outputs, graph.metadata)
