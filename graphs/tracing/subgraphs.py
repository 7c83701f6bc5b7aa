"""If and Loop. A branch is spliced in once its condition is known, and a loop's body becomes stages of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import axis_of, scatter
from lahar.graphs.ir.constants import known_sizes
from lahar.graphs.ir.layers import (
    RESERVED,
    UNKNOWN,
    Layer,
    LayerGraph,
    TensorType,
    captures,
    computes,
    container_of,
    layers_of,
    needed_layers,
)
from lahar.graphs.ir.sizes import equal
from lahar.graphs.ir.values import Value, broadcast, cast, constant, describe, evaluate
from lahar.graphs.operators.operands import expect_single
from lahar.graphs.tracing.stages import FAULT, NEXT, TRIPS, LoopBody, Stage

INTERNAL = "lahar.internal"
"""The domain of the layers that only tracing makes. They are not registered, so no graph can have one."""


def renamed(layer: Layer, rename: Callable[[str], str]) -> Layer:
    """Returns a layer with new names for all its values, including those inside its subgraphs."""

    def attribute(value: Any) -> Any:
        if not isinstance(value, LayerGraph):
            return value
        outputs = {rename(name): declared for name, declared in value.outputs.items()}
        return type(value)([renamed(inner, rename) for inner in layers_of(value)], outputs, nested=True)

    inputs, outputs = (tuple(name and rename(name) for name in names) for names in (layer.inputs, layer.outputs))
    attributes = {key: attribute(value) for key, value in layer.attributes.items()}
    return replace(layer, inputs=inputs, outputs=outputs, attributes=attributes)


def opened_name(outer: str, key: str, inner: Layer) -> str:
    """Returns the name that a subgraph's layer gets in the enclosing graph.

    A weight is identified by its name, which begins with that of the layer whose subgraph holds it. So layers with
    subgraphs must get different names in the two branches of an If, even if the file gives them the same one.
    """
    holds_graphs = any(isinstance(x, LayerGraph) for x in inner.attributes.values())
    return f"{outer}/{key}/{inner.name}" if holds_graphs else f"{outer}/{inner.name}"


def opened(layer: Layer, key: str) -> tuple[list[str], list[Layer], list[str]]:
    """Returns a subgraph's inputs, layers and outputs, under names that nothing around it has."""
    if not isinstance(body := layer.attributes.get(key), LayerGraph):
        raise GraphError(f"it needs a graph as its attribute {key!r}")

    def rename(name: str) -> str:
        return f"{layer.name}/{key}/{RESERVED}{name}" if computes(body, name) else name

    inner = [x for x in needed_layers(body) if not x.is_a("Input")]
    layers = [replace(renamed(x, rename), name=opened_name(layer.name, key, x)) for x in inner]
    return list(map(rename, body.inputs)), layers, list(map(rename, body.outputs))


def spliced(layer: Layer, key: str, inputs: Sequence[str], outputs: Sequence[str]) -> list[Layer]:
    """Returns a subgraph's layers, connected to these inputs and outputs in the enclosing graph."""
    formal, layers, results = opened(layer, key)
    if (len(formal), len(results)) != (len(inputs), len(outputs)):
        raise GraphError(
            f"its {key} must have {len(inputs)} inputs and {len(outputs)} outputs, "
            f"but has {len(formal)} and {len(results)}"
        )

    def joined(sources: Sequence[str], names: Sequence[str]) -> list[Layer]:
        return [Layer(layer.name, "Identity", (a,), (b,)) for a, b in zip(sources, names, strict=True)]

    return joined(inputs, formal) + layers + joined(results, outputs)


def branch(layer: Layer, taken: bool) -> list[Layer]:
    """Returns the layers that replace an If, once its condition is known."""
    return spliced(layer, "then_branch" if taken else "else_branch", (), layer.outputs)


def check_scan(layer: Layer, inputs: Sequence[Any]) -> None:
    """Refuses a Scan whose attributes do not fit its inputs, or whose inputs differ in length."""
    count = layer.attributes.get("num_scan_inputs")
    if not isinstance(count, int) or not 0 < count <= len(inputs) or "body" not in layer.attributes:
        raise GraphError(f"it needs a body, and a num_scan_inputs from 1 to {len(inputs)}")
    if layer.opset < 9:  # It is rewritten as Scans of a later opset, which are checked in their turn.
        return
    if not all(isinstance(x, Value) for x in inputs):
        raise GraphError("its inputs must all be tensors")
    for side, length in {"input": count, "output": len(layer.outputs) - len(inputs) + count}.items():
        axes, directions = (layer.attributes.get(f"scan_{side}_{key}", [0] * length) for key in ("axes", "directions"))
        if not len(axes) == len(directions) == length or not set(directions) <= {0, 1}:
            raise GraphError(f"each of its {length} scan {side}s needs an axis, and a direction of 0 or 1")
    scanned = zip(inputs[-count:], layer.attributes.get("scan_input_axes", [0] * count), strict=True)
    lengths = tuple(x.shape[axis_of(x.rank, axis)] for x, axis in scanned)
    if not all(equal(length, lengths[0]) for length in lengths):
        raise GraphError(f"its scan inputs must have one length, but have {describe(lengths)}")


def loop_body(layer: Layer, around: Mapping[str, Value], containers: Mapping[str, TensorType]) -> LoopBody:
    """Makes the stages of a Loop's body. `containers` has the types of the sequences and optionals that it reads."""
    inputs, layers, results = opened(layer, "body")
    carried = len(layer.inputs) - 2
    if len(inputs) != 2 + carried or len(results) != 1 + len(layer.outputs) or len(layer.outputs) < carried:
        raise GraphError("its body's inputs and outputs do not match its own")
    for name, kinds in zip(layer.inputs, ("iu", "b"), strict=False):
        if name in around and (around[name].dtype.kind not in kinds or not equal(around[name].count, 1)):
            raise GraphError("its trip count must be one integer, and its condition one bool")
    ends = [f"{layer.name}/{RESERVED}next{number}" for number in range(len(results))]
    for number, (result, end) in enumerate(zip(results, ends, strict=True)):
        op, attributes = ("Unsqueeze", {"axes": (0,)}) if number > carried else ("Identity", {})
        op, domain = ("Condition", INTERNAL) if number == 0 and layer.inputs[1] else (op, "")
        layers.append(Layer(layer.name, op, (result,), (end,), attributes, domain))
    body = layer.attributes["body"]
    stage = Stage.continuing(layers, ends, {name: around[name] for name in captures(body) if name not in containers})
    stage.inputs.update((name, containers[name]) for name in captures(body) if name in containers)
    own = {inputs[0]: TensorType(np.dtype(np.int64), (None,)), inputs[1]: UNKNOWN}
    for name, first, declared in zip(inputs[2:], layer.inputs[2:], list(body.inputs.values())[2:], strict=True):
        own[name] = declared if container_of(declared) else containers.get(first, UNKNOWN)
    plain = replace(stage, inputs=own | stage.inputs, size_inputs={inputs[0]: ()} | stage.size_inputs)
    counted = layer.inputs[0] and (not layer.inputs[1] or _condition_stays_true(plain, results[0], inputs[1]))
    if not counted or plain.tensors != plain.inputs:
        return LoopBody(plain)
    return LoopBody(plain, *_counted_stages(layer.name, plain, carried))


def _condition_stays_true(body: Stage, condition: str, condition_input: str) -> bool:
    """Whether a body's condition output is its condition input, or a constant true."""
    producers = {name: layer for layer in body.layers for name in layer.outputs}
    while (layer := producers.get(condition)) and layer.is_a("Identity"):
        condition = layer.inputs[0]
    if layer and layer.is_a("Constant"):
        return isinstance(value := layer.attributes["value"], np.ndarray) and bool(value.all())
    return (
        bool(evaluate(body.constants[condition]).all()) if condition in body.constants else condition == condition_input
    )


def _counted_stages(name: str, plain: Stage, count: int) -> tuple[Stage, Stage]:
    """Returns `LoopBody`'s `first` and `steady`. Each scan output is a tensor whose rows are filled in place."""
    iteration, condition_input, *others = plain.inputs
    carried, captured = others[:count], [x for x in others[count:] if x not in plain.size_inputs]
    ends, rows = plain.outputs[1 : 1 + count], plain.outputs[1 + count :]
    stacks = [f"{row}/{RESERVED}stack" for row in rows]

    def giving(x: str, op: str, *inputs: str, domain: str = "") -> Layer:
        """Makes the layer that computes what the next iteration gets as `x`."""
        return Layer(name, op, inputs, (NEXT + x,), domain=domain)

    def extended(last_layers: list[Layer], more_inputs: Mapping[str, TensorType]) -> Stage:
        """Returns the body with a condition that is always true, giving the carried values and `last_layers`."""
        last_layers = [*(giving(x, "Identity", end) for x, end in zip(carried, ends, strict=True)), *last_layers]
        inputs = {x: declared for x, declared in plain.inputs.items() if x != condition_input}
        return replace(
            plain,
            layers=(*plain.layers, *last_layers),
            outputs=tuple(x.outputs[0] for x in last_layers),
            inputs=inputs | dict(more_inputs),
            constants=plain.constants | {condition_input: constant(True)},
        )

    # The first iteration makes every tensor that the later ones read or write into.
    new_stacks = [giving(x, "RepeatRow", row, TRIPS, domain=INTERNAL) for x, row in zip(stacks, rows, strict=True)]
    copies = [giving(x, "Identity", x) for x in (*captured, FAULT)]
    first = extended([*new_stacks, *copies], {TRIPS: plain.inputs[iteration]})
    no_fault = {FAULT: constant(0, np.int32)}
    first = replace(first, size_inputs=first.size_inputs | {TRIPS: ()}, constants=first.constants | no_fault)

    set_rows = [giving(x, "SetRow", x, iteration, row, domain=INTERNAL) for x, row in zip(stacks, rows, strict=True)]
    steady = extended(set_rows, dict.fromkeys(stacks, UNKNOWN) | {FAULT: TensorType(np.dtype(np.int32), ())})
    return first, steady


def _condition(condition: Value) -> Value:
    expect_single("body's condition", condition)
    return condition


def _repeat_row(row: Value, count: Value) -> Value:
    """Makes the tensor for a loop's scan output, from what the first iteration gave."""
    return broadcast(row, (*known_sizes(count), *row.shape[1:]))


def _set_row(stack: Value, number: Value, row: Value) -> Value:
    """Writes a later iteration's scan output into its row.

    A row of another shape or type is returned as it is, which makes the run fall back to one iteration at a time.
    """
    if (row.rank, row.dtype) != (stack.rank, stack.dtype) or not all(map(equal, row.shape[1:], stack.shape[1:])):
        return row
    return scatter(stack, broadcast(cast(number, np.int32), row.shape), row, 0)


INTERNAL_OPERATORS: dict[str, Callable[..., Value]] = {
    "Condition": _condition,
    "RepeatRow": _repeat_row,
    "SetRow": _set_row,
}
