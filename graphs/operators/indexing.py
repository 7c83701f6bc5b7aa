"""Operators that pick elements by their indices."""

from collections.abc import Sequence

import numpy as np

from lahar.graphs import arrays
from lahar.graphs.arrays import (
    arange,
    axis_of,
    flat_positions,
    full,
    merge_axes,
    narrow,
    pick,
    replaced,
    reshape,
    take_along,
)
from lahar.graphs.errors import GraphError
from lahar.graphs.facts import forbid, known_integers, known_sizes
from lahar.graphs.operators.arithmetic import modulo
from lahar.graphs.operators.registry import operator
from lahar.graphs.ordering import scatter
from lahar.graphs.sizes import Size, ceil_div, product, traced_value
from lahar.graphs.values import Value, apply, broadcast, cast, describe, where


@operator("Slice")
def strided_slice(
    x: Value,
    starts: Value | Sequence[int],
    ends: Value | Sequence[int],
    axes: Value | Sequence[int] | None = None,
    steps: Value | Sequence[int] | None = None,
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
    axis = axis_of(table.rank, axis)
    size = table.shape[axis]
    if indices.folded and indices.count == 1 and indices.dtype.kind == "i":
        (index,) = known_integers(indices)
        if not -size <= index < size:
            raise GraphError(f"index {index} is out of range for an axis of {traced_value(size)}")
        picked = narrow(table, axis, index + size if index < 0 else index, 1)
        return reshape(picked, replaced(table.shape, axis, *indices.shape))
    return arrays.gather(table, checked(indices, size), axis)


def checked(indices: Value, size: Size) -> Value:
    """Indices that may count from the end, as int32 that count from the start. One out of range fails the run."""
    if indices.dtype.kind != "i":
        raise GraphError(f"its indices must be int32 or int64 but are {indices.dtype}")
    limits = f": it must be from {-size} to {size - 1}" if isinstance(size, int) else ""
    forbid((indices < -size) | (indices >= size), f"an index is out of range{limits}")
    indices = cast(indices, np.int32)
    return where(indices < 0, indices + size, indices)


def _along(data: Value, indices: Value, axis: int) -> Value:
    axis = axis_of(data.rank, axis)
    others = zip(replaced(indices.shape, axis), replaced(data.shape, axis), strict=True)
    if any(size > room for size, room in others):
        raise GraphError(f"indices of shape {describe(indices.shape)} do not fit {describe(data.shape)}")
    return checked(indices, data.shape[axis])


@operator("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return take_along(data, _along(data, indices, axis), axis)


def _rows(data: Value, indices: Value, batch_dims: int = 0) -> tuple[Value, Value]:
    """`data` with its indexed axes merged into one, and the place in that of each tuple of indices."""
    end, batch = batch_dims + int(indices.shape[-1]), data.shape[:batch_dims]
    if end > data.rank:
        raise GraphError(f"indices of shape {describe(indices.shape)} do not fit {describe(data.shape)}")
    rows = reshape(arange(product(batch)), batch + (1,) * (indices.rank - 1 - batch_dims))
    for column, size in enumerate(data.shape[batch_dims:end]):
        rows = rows * size + checked(pick(indices, -1, column), size)
    return merge_axes(data, 0, end), broadcast(rows, indices.shape[:-1])


@operator("GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return arrays.gather(*_rows(data, indices, batch_dims), 0)


def _scatter(table: Value, rows: Value, updates: Value, reduction: str) -> Value:
    if reduction == "mean":
        counts = _scatter(full(table.shape, 1, np.int32), rows, full(updates.shape, 1, np.int32), "add")
        wide = (
            np.promote_types(table.dtype, np.float32) if table.dtype.kind == "f" else np.dtype(f"{table.dtype.kind}8")
        )
        total, counts = _scatter(cast(table, wide), rows, cast(updates, wide), "add"), cast(counts, wide)
        return cast((total if wide.kind == "f" else total - modulo(total, counts)) / counts, table.dtype)
    functions = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
    flat = merge_axes(table, 1, table.rank)
    return scatter(
        flat, reshape(rows, [rows.count]), reshape(updates, (rows.count, flat.shape[1])), functions[reduction]
    )


@operator("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return reshape(_scatter(*_rows(data, indices), updates, reduction), data.shape)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    rows = flat_positions(data.shape, _along(data, indices, axis), axis)
    return reshape(_scatter(reshape(data, [data.count]), rows, updates, reduction), data.shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    size, count = cache.shape[axis], update.shape[axis]
    source = arange(size, cache.rank, axis)
    if indices is not None:
        if mode == "linear":
            forbid((indices < 0) | (indices > size - count), "an update would lie outside the cache")
        start = reshape(cast(apply("fmod", indices, size), np.int32), indices.shape + (1,) * (cache.rank - 1))
        source = apply("fmod", source - start + size, size)
    return where(source < count, take_along(update, broadcast(source, cache.shape), axis), cache)


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    forbid((lengths < 0) | (lengths > x.shape[time_axis]), "a sequence's length is out of range")
    time, ends = arange(x.shape[time_axis], x.rank, time_axis), cast(lengths, np.int32)
    ends = reshape(ends, replaced((1,) * x.rank, batch_axis, *lengths.shape))
    return take_along(x, broadcast(where(time < ends, ends - 1 - time, time), x.shape), time_axis)


@operator("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = arange(x.shape[-1], 2, 1) - arange(x.shape[-2], 2, 0)
    offset = 0 if k is None else cast(apply("minimum", apply("maximum", reshape(k, ()), -(2**30)), 2**30), np.int32)
    return where(diagonal >= offset if upper else diagonal <= offset, x, 0)
