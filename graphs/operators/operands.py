"""Checks on the shapes of a layer's operands.

A kernel's loads are clamped, so reading past the end of a tensor fails nowhere and gives other numbers. An operator
therefore states the shapes that it needs with `expect`, and `check_bounds` catches what it has not stated.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import axis_of
from lahar.graphs.ir.primitives import Map, Pad, View
from lahar.graphs.ir.sizes import Shape, Size, equal, traced_value
from lahar.graphs.ir.values import Value, describe, toposort


class NotKnown(Exception):
    """An operator has looked at an `Unknown` operand."""


class Unknown(Value):
    """An operand whose type and shape depend on the feeds, while a model is checked at load.

    The operator runs until it first looks at one. So it should check its weights before it touches its data.
    """

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise NotKnown


def is_known_tensor(x: object) -> bool:
    return type(x) is Value


def expect(name: str, x: Value | None, *shapes: Sequence[Size | None]) -> None:
    """Refuses an operand that is given and has none of these shapes. A size of None matches any."""
    if x is None or any(_matches(x.shape, shape) for shape in shapes):
        return
    listed = [str(tuple(size if size is None else traced_value(size) for size in shape)) for shape in shapes]
    wanted = " or ".join(dict.fromkeys(listed)).replace("None", "any")
    raise GraphError(f"the shape of its {name} must be {wanted}, but is {describe(x.shape)}")


def _matches(shape: Shape, wanted: Sequence[Size | None]) -> bool:
    return len(shape) == len(wanted) and all(b is None or equal(a, b) for a, b in zip(shape, wanted, strict=True))


def expect_single(name: str, x: Value | None) -> None:
    if x is not None and not equal(x.count, 1):
        raise GraphError(f"its {name} must be a single number, but has the shape {describe(x.shape)}")


def expect_broadcast(name: str, x: Value | None, shape: Shape) -> None:
    """Refuses an operand that does not broadcast to a shape, or that would make it larger."""
    if x is None:
        return
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.rank > len(shape) or not all(size == 1 or equal(size, wanted) or equal(size, 1) for size, wanted in pairs):
        raise GraphError(f"its {name}, of shape {describe(x.shape)}, must broadcast to {describe(shape)}")


def distinct_axes(rank: int, axes: Iterable[int]) -> list[int]:
    """Axes that may count from the end, counted from the start. None may be listed twice."""
    listed = [axis_of(rank, axis) for axis in axes]
    if len(set(listed)) < len(listed):
        raise GraphError(f"its axes, {listed}, must all differ")
    return listed


def check_bounds(results: Iterable[Value], layer: str) -> None:
    """Refuses a layer that has made a negative size, a view that leaves its input, or padding that crops."""
    for value in toposort(results, lambda x: x.layer != layer):
        if value.layer != layer or isinstance(value.primitive, Map):  # That has the shape of its inputs.
            continue
        if min(_room(value, traced_value), default=0) < 0:
            short = next(size for size in _room(value, lambda size: size) if traced_value(size) < 0)
            int(short)  # It records that the error holds only for these sizes, which may have been fed.
            shape = describe((value.inputs or [value])[0].shape)
            raise GraphError(f"its inputs and attributes do not fit together: it would pass the end of shape {shape}")


def _room(value: Value, measure: Callable[[Size], Size]) -> list[Size]:
    """A value's sizes, then the room that a view leaves at each end of its input's axes, or that padding adds there.

    `measure` is applied to sizes before any arithmetic, which is much faster on numbers than on expressions.
    """
    primitive, shape = value.primitive, list(map(measure, value.shape))
    if isinstance(primitive, Pad):
        edges = zip(map(measure, primitive.starts), map(measure, value.inputs[0].shape), shape, strict=True)
        return shape + [room for start, inner, outer in edges for room in (start, outer - inner - start)]
    if not (isinstance(primitive, View) and primitive.starts and all(map(traced_value, shape))):
        return shape
    before = list(map(measure, primitive.starts))
    after = [measure(size) - 1 - start for size, start in zip(value.inputs[0].shape, before, strict=True)]
    for walk, size in zip(primitive.walks, shape, strict=True):
        if walk:
            (after if walk.step > 0 else before)[walk.axis] -= abs(walk.step) * (size - 1)
    return shape + before + after
