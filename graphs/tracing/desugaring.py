"""Rewrites Scan, SequenceMap and FlexAttention as plainer layers, given what is known of their inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.layers import RESERVED, UNKNOWN, Layer, LayerGraph
from lahar.graphs.ir.values import Value
from lahar.graphs.operators.arithmetic import ONNX_DTYPES
from lahar.graphs.operators.sequences import Items
from lahar.graphs.tracing.subgraphs import opened, spliced

_INSIDE = "#"
"""The prefix of names in a new subgraph.

It lacks the layer's name, which `opened` adds later. Adding that name twice would double a name's length with each
level of nesting.
"""


class _Draft(list[Layer]):
    """A list of layers under construction, whose names start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{self._prefix}{RESERVED}{len(self)}"
        self.append(Layer(f"{self._prefix}{len(self)}", op, inputs, (output,), attributes))
        return output

    def input(self, dtype: str | None = None, name: str = "") -> str:
        return self.add("Input", output=name, dtype=dtype, shape=dtype and ())

    def splice(self, layer: Layer, key: str, inputs: Sequence[str], count: int) -> list[str]:
        name = f"{self._prefix}{len(self)}"
        outputs = [f"{name}:{RESERVED}{number}" for number in range(count)]
        for inner in spliced(replace(layer, name=name), key, inputs, outputs):
            self.append(replace(inner, name=f"{inner.name}/{len(self)}"))
        return outputs


def _scan(layer: Layer, operands: Sequence[Any]) -> list[Layer]:
    """Rewrites a Scan as a Loop whose body gathers one slice of each scanned input."""
    if layer.opset < 9:
        return [_batched_scan(layer)]
    inputs, inner, results = opened(replace(layer, name=_INSIDE), "body")
    count = layer.attributes["num_scan_inputs"]
    carried = len(layer.inputs) - count
    outer, body = _Draft(f"{layer.name}/outer"), _Draft(_INSIDE)

    def backwards(x: str, axis: int) -> str:
        return outer.add("Slice", x, starts=(-1,), ends=(-(2**62),), axes=(axis,), steps=(-1,))

    def listed(key: str, length: int) -> Sequence[int]:
        return list(layer.attributes.get(key, [0] * length))

    iteration, going = body.input("int64"), body.input("bool")
    for name in inputs[:carried]:
        body.input(name=name)
    axes = listed("scan_input_axes", count)
    sources = zip(layer.inputs[carried:], inputs[carried:], axes, listed("scan_input_directions", count), strict=True)
    for source, name, axis, backward in sources:
        body.add("Gather", backwards(source, axis) if backward else source, iteration, output=name, axis=axis)
    body += inner
    ends = [body.add("Identity", x) for x in (going, *results)]
    graph = LayerGraph(
        body, dict(zip(ends, [UNKNOWN, *layer.attributes["body"].outputs.values()], strict=True)), nested=True
    )

    axis = axes[0] % operands[carried].rank
    trips = outer.add("Shape", layer.inputs[carried], start=axis, end=axis + 1)
    stacks = [f"{layer.name}/{RESERVED}stack{number}" for number in range(len(layer.outputs) - carried)]
    initial = (trips, "", *layer.inputs[:carried])
    outer.append(Layer(layer.name, "Loop", initial, (*layer.outputs[:carried], *stacks), {"body": graph}))
    ways = listed("scan_output_axes", len(stacks)), listed("scan_output_directions", len(stacks))
    for stack, name, axis, backward in zip(stacks, layer.outputs[carried:], *ways, strict=True):
        moved = backwards(stack, 0) if backward else stack
        outer.append(Layer(layer.name, "MoveAxis", (moved,), (name,), {"source": 0, "destination": axis}, "lahar", 1))
    return outer


def _batched_scan(layer: Layer) -> Layer:
    """Rewrites a Scan of opset 8, whose tensors all have a batch axis first, as a Scan over the batch of Scans."""
    body, attributes = _Draft(_INSIDE), dict(layer.attributes)
    rows, results = tuple(body.input() for _ in layer.inputs[1:]), tuple(f"#row{n}" for n in range(len(layer.outputs)))
    if "directions" in attributes:
        attributes["scan_input_directions"] = attributes.pop("directions")
    body.append(Layer("#row", "Scan", rows, results, attributes))
    graph = LayerGraph(body, dict.fromkeys(results, UNKNOWN), nested=True)
    return Layer(layer.name, "Scan", layer.inputs[1:], layer.outputs, {"body": graph, "num_scan_inputs": len(rows)})


def _sequence_map(layer: Layer, operands: Sequence[Any]) -> list[Layer]:
    """Unrolls a SequenceMap if the sequence's length is known, and otherwise rewrites it as a Loop that appends."""
    outer, count = _Draft(f"{layer.name}/outer"), len(layer.outputs)

    def mapped(draft: _Draft, position: str) -> list[str]:
        pairs = zip(layer.inputs, operands, strict=True)
        inputs = [name if isinstance(x, Value) else draft.add("SequenceAt", name, position) for name, x in pairs]
        return draft.splice(layer, "body", inputs, count)

    if isinstance(first := operands[0], Items):
        rows = [mapped(outer, outer.add("Constant", value=np.array(n))) for n in range(len(first.elements))]
        for number, name in enumerate(layer.outputs):
            outer.add("SequenceConstruct", *(row[number] for row in rows), output=name)
        return outer
    body = _Draft(_INSIDE)
    iteration, going, *lists = body.input("int64"), body.input("bool"), *(body.input() for _ in layer.outputs)
    ends = [body.add("SequenceInsert", *pair) for pair in zip(lists, mapped(body, iteration), strict=True)]
    graph = LayerGraph(body, dict.fromkeys([going, *ends], UNKNOWN), nested=True)
    initial = outer.add("SequenceLength", layer.inputs[0]), "", *(outer.add("SequenceEmpty") for _ in lists)
    return [*outer, Layer(layer.name, "Loop", initial, layer.outputs, {"body": graph})]


def _flex_attention(layer: Layer, operands: Sequence[Any]) -> list[Layer]:
    """Spells out FlexAttention. The heads that share a key are stacked as more queries, for both matmuls."""
    if len(operands) != 3 or any(not isinstance(x, Value) or x.rank != 4 for x in operands):
        raise GraphError("it takes queries, keys and values, each of rank 4")
    draft, attributes = _Draft(f"{layer.name}/part"), layer.attributes
    working = np.dtype(np.float64 if operands[0].dtype == np.float64 else np.float32)
    working_number = next(number for number, dtype in ONNX_DTYPES.items() if dtype == working)
    q, k, v = (draft.add("Cast", x, to=working_number) for x in layer.inputs)

    def product(a: str, b: str) -> str:
        rest = draft.add("Constant", value=np.array([-1]))
        stacked = draft.add(
            "Reshape",
            a,
            draft.add("Concat", draft.add("Shape", b, end=2), rest, draft.add("Shape", a, start=3), axis=0),
        )
        shape = draft.add("Concat", draft.add("Shape", a, end=3), draft.add("Shape", b, start=3), axis=0)
        return draft.add("Reshape", draft.add("MatMul", stacked, b), shape, allowzero=1)

    def modified(x: str, key: str) -> str:
        return draft.splice(layer, key, [x], 1)[0] if key in attributes else x

    scale = draft.add("Constant", value=np.array(attributes.get("scale") or int(operands[0].shape[3]) ** -0.5, working))
    scores = draft.add("Mul", product(q, draft.add("Transpose", k, perm=(0, 1, 3, 2))), scale)
    scores = modified(draft.add("Cast", scores, to=attributes.get("softmax_precision") or working_number), "score_mod")
    shares = draft.add("Cast", modified(draft.add("Softmax", scores), "prob_mod"), to=working_number)
    draft.add("CastLike", product(shares, v), layer.inputs[0], output=layer.outputs[0])
    return draft


DESUGARED: dict[str, Callable[[Layer, Sequence[Any]], list[Layer]]] = {
    "Scan": _scan,
    "SequenceMap": _sequence_map,
    "FlexAttention": _flex_attention,
}
"""The rewrite for each operator. It takes the layer and its traced inputs, with None for a sequence on the host."""
