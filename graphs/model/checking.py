"""Checks a graph when it is loaded, for all that its constants and its declared shapes can show to be wrong.

Each layer is traced, with a symbol for every free axis. A trace that records no guard holds for all feeds, and so do
its error and its results' shapes. Any other result is `Unknown`, which still lets later layers check their weights.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import GraphError, LaharError
from lahar.graphs.ir.constants import NeedsData, NeedsHost, tracing
from lahar.graphs.ir.layers import (
    RESERVED,
    Layer,
    LayerGraph,
    container_of,
    declared_type,
    needed_layers,
    nested_layers,
)
from lahar.graphs.ir.primitives import Input, ParameterRead, hiding_parameters
from lahar.graphs.ir.sizes import Placeholder, recording_guards
from lahar.graphs.ir.values import Value, make
from lahar.graphs.operators import check_supported
from lahar.graphs.operators.operands import NotKnown, Unknown, is_known_tensor
from lahar.graphs.tracing.desugaring import DESUGARED
from lahar.graphs.tracing.tracer import trace_layer


def check_graph(graph: LayerGraph) -> None:
    """Raises if Lahar lacks something that the graph needs, or if a layer is wrong whatever is fed."""
    layers = needed_layers(graph, [*graph.inputs, *graph.outputs])
    check_supported(layers)
    for layer in nested_layers(graph):
        if reserved := [name for name in layer.outputs if RESERVED in name]:
            raise GraphError(f"{layer}: rename {reserved[0]!r}, since names with {RESERVED!r} in them are Lahar's own")
    with collecting_seldom(), hiding_parameters():
        _check_layers(layers, {}, nested=False)


def _check_layers(layers: Iterable[Layer], around: Mapping[str, Any], *, nested: bool) -> None:
    """Traces each layer. In a `nested` graph, which may never run with these shapes, only weights are checked."""
    values = {name: x for name, x in around.items() if is_known_tensor(x) and x.folded}
    unknown = Unknown()
    for layer in layers:
        if layer.is_a("Constant"):
            values[layer.outputs[0]] = trace_layer(layer, ())[0]
            continue
        operands = [values.get(name, unknown) if name else None for name in layer.inputs]
        bodies = [body for body in layer.attributes.values() if isinstance(body, LayerGraph)]
        if bodies or layer.op in DESUGARED:
            for body in bodies:
                _check_layers(needed_layers(body), values, nested=True)
        elif layer.is_a("Input"):
            values[layer.outputs[0]] = Unknown() if nested else _declared(layer)
        elif _is_worth_tracing(operands, nested):
            values.update(zip(layer.outputs, _certain_results(layer, operands), strict=False))


def _is_worth_tracing(operands: Sequence[Any], nested: bool) -> bool:
    """Whether tracing a layer could show an error.

    Beside an unknown operand only a weight can be checked, and the many scalars and lists of sizes are not weights.
    """
    if Unknown in map(type, operands):
        return any(is_known_tensor(x) and x.rank and x.dtype != "int64" for x in operands)
    return not (nested and operands)


def _declared(layer: Layer) -> Value:
    """Returns an Input's value. Each free axis has its own symbol, since two axes of one name need not be equal."""
    dtype, shape = declared = declared_type(layer.attributes)
    if dtype is None or shape is None or container_of(declared):
        return Unknown()
    sizes = [
        n if isinstance(n, int) else Placeholder(f"{layer.outputs[0]}.shape[{axis}]", value=1).size
        for axis, n in enumerate(shape)
    ]
    return make(Input(layer.name), (), sizes, dtype)


def _certain_results(layer: Layer, operands: Sequence[Any]) -> list[Any]:
    """Traces a layer and returns its results, or an empty list if they depend on the feeds."""
    with recording_guards() as guards, tracing({}), suppress(NeedsData, NeedsHost, NotKnown, ParameterRead):
        try:
            results = trace_layer(layer, operands)
        except LaharError as error:
            if not guards:
                raise type(error)(f"{layer}: {error}") from None
        if not guards and Unknown not in map(type, operands):
            return results
    return []
