"""If, Loop and Scan. A branch is spliced in once its condition is known, and a Scan is a Loop that gathers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.graph import Graph, Layer, TensorType
from lahar.graphs.stages import Stage
from lahar.graphs.values import Value

UNKNOWN = TensorType(None, None)


def renamed(layer: Layer, rename: Callable[[str], str]) -> Layer:
    """With new names for all its values, those inside its subgraphs too."""

    def attribute(value: Any) -> Any:
        if not isinstance(value, Graph):
            return value
        outputs = {rename(name): declared for name, declared in value.outputs.items()}
        return Graph([renamed(inner, rename) for inner in value._layers], outputs, nested=True)

    inputs, outputs = (tuple(name and rename(name) for name in names) for names in (layer.inputs, layer.outputs))
    attributes = {key: attribute(value) for key, value in layer.attributes.items()}
    return replace(layer, inputs=inputs, outputs=outputs, attributes=attributes)


def _opened(layer: Layer, key: str) -> tuple[list[str], list[Layer], list[str]]:
    """A subgraph's inputs, layers and outputs, under names that nothing around it has."""
    if not isinstance(body := layer.attributes.get(key), Graph):
        raise GraphError(f"it needs a graph as its attribute {key!r}")

    def rename(name: str) -> str:
        return f"{layer.name}/{key}/{name}" if name in body._producers else name

    inner = [x for x in body._needed(body.outputs) if not x.is_a("Input")]
    layers = [replace(renamed(x, rename), name=f"{layer.name}/{x.name}") for x in inner]
    return list(map(rename, body.inputs)), layers, list(map(rename, body.outputs))


def branch(layer: Layer, taken: bool) -> list[Layer]:
    _, layers, results = _opened(layer, "then_branch" if taken else "else_branch")
    if len(results) != len(layer.outputs):
        raise GraphError(f"it has {len(layer.outputs)} outputs, but its branch gives {len(results)}")
    return layers + [Layer(layer.name, "Identity", (a,), (b,)) for a, b in zip(results, layer.outputs, strict=True)]


def loop_body(layer: Layer, around: Mapping[str, Value]) -> Stage:
    """Its first inputs are the count, the condition and the carried values. Scan outputs get a leading axis of 1."""
    inputs, layers, results = _opened(layer, "body")
    carried = len(layer.inputs) - 2
    if len(inputs) != 2 + carried or len(results) != 1 + len(layer.outputs) or len(layer.outputs) < carried:
        raise GraphError("its body's inputs and outputs do not match its own")
    ends = [f"{layer.name}/next{number}" for number in range(len(results))]
    for number, (result, end) in enumerate(zip(results, ends, strict=True)):
        op, attributes = ("Unsqueeze", {"axes": (0,)}) if number > carried else ("Identity", {})
        layers.append(Layer(layer.name, op, (result,), (end,), attributes))
    stage = Stage.continuing(layers, ends, {name: around[name] for name in layer.attributes["body"]._captures})
    own = {inputs[0]: TensorType(np.dtype(np.int64), (None,))} | dict.fromkeys(inputs[1:], UNKNOWN)
    return replace(stage, inputs=own | stage.inputs, measures={inputs[0]: ()} | stage.measures)


def scan_as_loop(layer: Layer, rank_of: Callable[[str], int]) -> list[Layer]:
    inputs, inner, results = _opened(layer, "body")
    count = layer.attributes["num_scan_inputs"]
    carried = len(layer.inputs) - count
    outer: list[Layer] = []

    def add(layers: list[Layer], op: str, *operands: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{layer.name}/{'outer' if layers is outer else 'inner'}{len(layers)}"
        layers.append(Layer(output, op, operands, (output,), attributes))
        return output

    def backwards(x: str, axis: int) -> str:
        return add(outer, "Slice", x, starts=(-1,), ends=(-(2**62),), axes=(axis,), steps=(-1,))

    def listed(key: str, length: int) -> Sequence[int]:
        return list(layer.attributes.get(key, [0] * length))

    body: list[Layer] = []
    turn, going = (add(body, "Input", dtype=dtype, shape=()) for dtype in ("int64", "bool"))
    for name in inputs[:carried]:
        add(body, "Input", output=name, dtype=None, shape=None)
    axes = listed("scan_input_axes", count)
    sources = zip(layer.inputs[carried:], inputs[carried:], axes, listed("scan_input_directions", count), strict=True)
    for source, name, axis, backward in sources:
        add(body, "Gather", backwards(source, axis) if backward else source, turn, output=name, axis=axis)
    ends = [add(inner, "Identity", x, output=f"{layer.name}/end{n}") for n, x in enumerate([going, *results])]
    types = [UNKNOWN, *layer.attributes["body"].outputs.values()]
    graph = Graph(body + inner, dict(zip(ends, types, strict=True)), nested=True)

    axis = axes[0] % rank_of(layer.inputs[carried])
    trips = add(outer, "Shape", layer.inputs[carried], start=axis, end=axis + 1)
    stacks = [f"{layer.name}/stack{number}" for number in range(len(layer.outputs) - carried)]
    operands = (trips, "", *layer.inputs[:carried])
    outer.append(Layer(layer.name, "Loop", operands, (*layer.outputs[:carried], *stacks), {"body": graph}))
    ways = listed("scan_output_axes", len(stacks)), listed("scan_output_directions", len(stacks))
    for stack, name, axis, backward in zip(stacks, layer.outputs[carried:], *ways, strict=True):
        moved = backwards(stack, 0) if backward else stack
        outer.append(Layer(layer.name, "MoveAxis", (moved,), (name,), {"source": 0, "destination": axis}, "lahar", 1))
    return outer
