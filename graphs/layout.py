"""How a value lies in memory.

A value inherits the order of its axes from its inputs. So a transpose moves nothing, and once a convolution has put
channels last they stay there for the layers that follow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from lahar.graphs.primitives import Concat, Gather, Map, Pad, Primitive, Reduce, Reshape, Softmax, View
from lahar.graphs.sizes import Shape, Size, ceil_div, product

if TYPE_CHECKING:
    from lahar.graphs.values import Value


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]
    """The axes, slowest first."""
    extents: Shape
    """The room that each axis has, which for the fastest may be more than its size."""

    @cached_property
    def count(self) -> Size:
        return product(self.extents)

    def position(self, coordinates: Sequence[Size]) -> Size:
        position: Size = 0
        for axis in self.order:
            position = position * self.extents[axis] + coordinates[axis]
        return position


def dense(shape: Shape) -> Layout:
    return Layout(tuple(range(len(shape))), shape)


def aligned(value: Value, quantum: int) -> Layout:
    """Its natural order, with every row starting at a multiple of `quantum` unless rows are known to be short."""
    extents = list(value.shape)
    if (axis := fastest_axis(value)) is not None:
        size = extents[axis]
        if not isinstance(size, int) or size > 2 * quantum:
            extents[axis] = ceil_div(size, quantum) * quantum
    return Layout(value.order, tuple(extents))


def fastest_axis(value: Value) -> int | None:
    return next((axis for axis in reversed(value.order) if value.shape[axis] != 1), None)


def row_major(value: Value) -> bool:
    axes = [axis for axis in value.order if value.shape[axis] != 1]
    return axes == sorted(axes)


def broadcasts(value: Value) -> bool:
    view = value.primitive
    return isinstance(view, View) and any(not w and size != 1 for w, size in zip(view.walks, value.shape, strict=True))


def slides(value: Value) -> bool:
    """Whether it is a view of windows, in which two axes walk along one of its input's."""
    axes = [walk.axis for walk in value.primitive.walks if walk] if isinstance(value.primitive, View) else []
    return len(set(axes)) < len(axes)


def keeps_order(value: Value) -> bool:
    """Whether it has all its input's elements, in the same row-major order."""
    if not isinstance(view := value.primitive, View):
        return isinstance(view, Reshape)
    shown = [(walk, size) for walk, size in zip(view.walks, value.shape, strict=True) if size != 1]
    return shown == [((axis, 1), size) for axis, size in enumerate(value.inputs[0].shape) if size != 1]


def natural_order(primitive: Primitive, inputs: Sequence[Value], rank: int) -> tuple[int, ...]:
    if isinstance(primitive, View):
        place = [(inputs[0].order.index(w.axis), -abs(w.step)) if w else (-1, 0) for w in primitive.walks]
        return tuple(sorted(range(rank), key=place.__getitem__))
    if isinstance(primitive, Gather) and inputs[1].rank == 1 and not inputs[0].folded:
        return inputs[0].order
    if isinstance(primitive, Map | Concat | Pad | Reduce | Softmax):
        for x in inputs[:1] if isinstance(primitive, Concat) else inputs:
            if not (x.folded or broadcasts(x) or row_major(x)):
                return x.order
    return tuple(range(rank))
