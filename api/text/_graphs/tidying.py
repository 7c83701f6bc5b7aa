"""Finishes a traced graph: names its axes, gives out its KV cache, and drops the layers that every start would read."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from lahar.graphs.ir.layers import SMALLEST_MAPPED_WEIGHT, Layer, TensorType, layers_of, needed_layers
from lahar.graphs.model.graph import Graph


def tidied(graph: Graph, width: int, metadata: Mapping[str, str]) -> Graph:
    """`width` is the last axis of the graph's one output."""
    is_decoder = "logits" in graph.outputs
    outputs = {name: TensorType(np.dtype(np.float32), ("batch", "sequence", width)) for name in graph.outputs}
    layers = []
    for layer in _without_repeats(layers_of(graph)):
        if layer.is_a("Input"):
            _, length, *rest = layer.attributes["shape"]
            length = length if rest else "total" if is_decoder and layer.name == "attention_mask" else "sequence"
            layer = replace(layer, attributes={**layer.attributes, "shape": ("batch", length, *rest)})
        elif layer.op == "GroupQueryAttention":
            presents = {past.replace("past_key_values", "present"): graph.inputs[past] for past in layer.inputs[3:5]}
            for name, (dtype, shape) in presents.items():
                assert shape
                outputs[name] = TensorType(dtype, ("batch", shape[1], "total", shape[3]))
            layer = replace(layer, outputs=(layer.outputs[0], *presents))
        layers.append(layer)
    return Graph(needed_layers(Graph(layers, outputs)), outputs, metadata)


def _without_repeats(layers: Iterable[Layer]) -> Iterator[Layer]:
    """Keeps the first of the layers that compute the same, such as each block's own copy of a small constant."""
    firsts, aliases = dict[Hashable, Layer](), dict[str, str]()
    for layer in layers:
        layer = replace(layer, inputs=tuple(aliases.get(name, name) for name in layer.inputs))
        attributes = tuple((name, _identity(value)) for name, value in sorted(layer.attributes.items()))
        key = layer.name if layer.is_a("Input") else (layer.full_op, layer.inputs, len(layer.outputs), attributes)
        if (first := firsts.setdefault(key, layer)) is layer:
            yield layer
        else:
            aliases |= zip(layer.outputs, first.outputs, strict=True)


def _identity(value: object) -> Hashable:
    if isinstance(value, np.ndarray) and value.nbytes < SMALLEST_MAPPED_WEIGHT:
        return value.dtype, value.shape, value.tobytes()
    return id(value) if isinstance(value, np.ndarray | Graph) else repr(value)
