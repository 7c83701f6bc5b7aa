"""How a value is laid out in memory.

A value inherits the order of its axes from its inputs. So a transpose moves nothing, and once a convolution has put
channels last they stay there for the layers that follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lahar.graphs.ir.primitives import Reshape, View
from lahar.graphs.ir.sizes import Shape, Size, ceil_div, product
from lahar.graphs.ir.values import Value


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]
    """The axes, slowest first."""
    extents: Shape
    """The length of each axis in memory. The fastest axis may be padded beyond its size."""

    @cached_property
    def count(self) -> Size:
        return product(self.extents)

    def position(self, coordinates: Sequence[Size]) -> Size:
        position: Size = 0
        for axis in self.order:
            position = position * self.extents[axis] + coordinates[axis]
        return position


def dense(shape: Shape) -> Layout:
    """Returns the row-major layout with no padding."""
    return Layout(tuple(range(len(shape))), shape)


def aligned(value: Value, vector_width: int) -> Layout:
    """Returns a value's layout in its own order, with rows padded to whole vectors unless known to be short."""
    extents = list(value.shape)
    if (axis := fastest_axis(value)) is not None:
        size = extents[axis]
        if not isinstance(size, int) or size > min(2 * vector_width, 8):
            extents[axis] = ceil_div(size, vector_width) * vector_width
    return Layout(value.order, tuple(extents))


def fastest_axis(value: Value) -> int | None:
    """Returns the axis along which a value's elements are neighbours in memory, or None if it has only one element."""
    return next((axis for axis in reversed(value.order) if value.shape[axis] != 1), None)


def is_transposed(matrix: Value) -> bool:
    """Whether the matrix is column-major, so that neighbours in memory lie down a column."""
    return fastest_axis(matrix) == matrix.rank - 2


def keeps_order(value: Value) -> bool:
    """Whether a value is a view or reshape that has all its input's elements, in the same row-major order."""
    if not isinstance(view := value.primitive, View):
        return isinstance(view, Reshape)
    shown = [(walk, size) for walk, size in zip(view.walks, value.shape, strict=True) if size != 1]
    return shown == [((axis, 1), size) for axis, size in enumerate(value.inputs[0].shape) if size != 1]
