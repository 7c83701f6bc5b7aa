"""Operators that pick elements by their indices."""

from collections.abc import Sequence

from lahar.graphs import arrays
from lahar.graphs.arrays import axis_of, narrow, replaced, reshape
from lahar.graphs.errors import GraphError
from lahar.graphs.facts import forbid, known_integers, known_sizes
from lahar.graphs.operators.registry import operator
from lahar.graphs.sizes import Size, ceil_div, traced_value
from lahar.graphs.values import Value, where


@operator("Slice")
def strided_slice(
    x: Value,
    starts: Value | Sequence[int],
    ends: Value | Sequence[int],
    axes: Value | Sequence[int] | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = known_sizes(starts), known_sizes(ends)
    listed = range(len(firsts)) if axes is None else [axis_of(x.rank, axis) for axis in known_integers(axes)]
    strides = [1] * len(firsts) if steps is None else known_integers(steps)
    for axis, start, end, step in zip(listed, firsts, lasts, strides, strict=True):
        size = x.shape[axis]
        start, end = (index + size if index < 0 else index for index in (start, end))
        length: Size
        if step > 0:
            start, end = min(max(start, 0), size), min(max(end, 0), size)
            length = ceil_div(end - start, step)
        else:
            start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
            length = ceil_div(start - end, -step)
        x = narrow(x, axis, start, length, step) if length >= 0 else narrow(x, axis, 0, 0)
    return x


@operator("Gather")
def gather(table: Value, indices: Value, *, axis: int = 0) -> Value:
    if indices.dtype.kind != "i":
        raise GraphError(f"its indices must be int32 or int64 but are {indices.dtype}")
    axis = axis_of(table.rank, axis)
    size = table.shape[axis]
    if indices.folded and indices.count == 1:
        (index,) = known_integers(indices)
        if not -size <= index < size:
            raise GraphError(f"index {index} is out of range for an axis of {traced_value(size)}")
        picked = narrow(table, axis, index + size if index < 0 else index, 1)
        return reshape(picked, replaced(table.shape, axis, *indices.shape))
    limits = f": it must be from {-size} to {size - 1}" if isinstance(size, int) else ""
    forbid((indices < -size) | (indices >= size), f"an index is out of range{limits}")
    return arrays.gather(table, where(indices < 0, indices + size, indices), axis)
