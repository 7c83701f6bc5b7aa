"""Operators that pick elements by their indices."""

from collections.abc import Sequence

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir import arrays
from lahar.graphs.ir.arrays import arange, axis_of, full, merge_axes, narrow, pick, reshape, take_along
from lahar.graphs.ir.constants import fail_if, is_pooled, known_integers, known_sizes
from lahar.graphs.ir.primitives import SizeData
from lahar.graphs.ir.sizes import Size, ceil_div, minimum, product, replaced, shown
from lahar.graphs.ir.values import Value, apply, broadcast, cast, constant, describe, where
from lahar.graphs.operators.arithmetic import modulo
from lahar.graphs.operators.float_sizes import symbolic_sizes
from lahar.graphs.operators.operands import distinct_axes, expect
from lahar.graphs.operators.registry import operator

LONGEST_WINDOW = 1 << 30
"""Exporters write a start further back than this to mean the very beginning."""

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_SCATTERING = {"reduction": (*_REDUCTIONS, "mean")}


@operator("Slice")
def strided_slice(
    x: Value,
    starts: Value | Sequence[int],
    ends: Value | Sequence[int],
    axes: Value | Sequence[int] | None = None,
    steps: Value | Sequence[int] | None = None,
) -> Value:
    firsts, lasts = symbolic_sizes(starts), symbolic_sizes(ends)
    listed = range(len(firsts)) if axes is None else distinct_axes(x.rank, known_integers(axes))
    strides = [1] * len(firsts) if steps is None else known_integers(steps)
    if 0 in strides:
        raise GraphError("its steps cannot be 0")
    for axis, start, end, step in zip(listed, firsts, lasts, strides, strict=True):
        size = x.shape[axis]
        if isinstance(start, int) and _is_window(size, start, end, step):
            x = narrow(x, axis, size - minimum(size, -start), minimum(size, -start))
            continue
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


def _is_window(size: Size, start: int, end: Size, step: int) -> bool:
    """Whether a slice takes the last elements of a free axis, in a trace whose state is kept in pools.

    It then has one trace whether or not the window is full, so that all its states share a batch.
    """
    return not isinstance(size, int) and 1 < -start <= LONGEST_WINDOW and step == 1 and is_pooled() and end >= size


@operator("Gather")
def gather(table: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(table.rank, axis)
    size = table.shape[axis]
    if (indices.folded or isinstance(indices.primitive, SizeData)) and indices.count == 1:
        (index,) = known_sizes(indices)
        if not -size <= index < size:
            raise GraphError(f"index {shown(index)} is out of range for an axis of {shown(size)}")
        picked = narrow(table, axis, index + size if index < 0 else index, 1)
        return reshape(picked, replaced(table.shape, axis, *indices.shape))
    return arrays.gather(table, checked(indices, size), axis)


def checked(indices: Value, size: Size, *, from_end: bool = True) -> Value:
    """Indices as int32 that count from the start. One out of range fails the run. `from_end` allows negative ones."""
    return _checked(indices, size, from_end=from_end)[0]


def _checked(indices: Value, size: Size, *, from_end: bool = True) -> tuple[Value, Value]:
    """Also gives a scalar that is true if the run will fail."""
    lowest = -size if from_end else 0
    limits = f": it must be from {lowest} to {size - 1}" if isinstance(size, int) else ""
    failed = fail_if((indices < lowest) | (indices >= size), f"an index is out of range{limits}")
    indices = cast(indices, np.int32)
    return where(indices < 0, indices + size, indices) if from_end else indices, failed


def _along(data: Value, indices: Value, axis: int) -> tuple[Value, Value]:
    axis = axis_of(data.rank, axis)
    others = zip(replaced(indices.shape, axis), replaced(data.shape, axis), strict=True)
    if any(size > room for size, room in others):
        raise GraphError(f"indices of shape {describe(indices.shape)} do not fit {describe(data.shape)}")
    return _checked(indices, data.shape[axis])


@operator("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return take_along(data, _along(data, indices, axis)[0], axis)


def _rows(data: Value, indices: Value, batch_dims: int = 0) -> tuple[Value, Value, Value]:
    """`data` with its indexed axes merged into one, the place there of each tuple of indices, and if any is bad."""
    end, batch = batch_dims + int(indices.shape[-1]), data.shape[:batch_dims]
    if end > data.rank or not 0 <= batch_dims < indices.rank:
        raise GraphError(f"indices of shape {describe(indices.shape)} do not fit {describe(data.shape)}")
    rows, failed = reshape(arange(product(batch)), batch + (1,) * (indices.rank - 1 - batch_dims)), constant(False)
    for column, size in enumerate(data.shape[batch_dims:end]):
        own, bad = _checked(pick(indices, -1, column), size)
        rows, failed = rows * size + own, failed | bad
    return merge_axes(data, 0, end), broadcast(rows, indices.shape[:-1]), failed


@operator("GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    table, rows, _ = _rows(data, indices, batch_dims)
    return arrays.gather(table, rows, 0)


def _scatter(data: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    expect("updates", updates, indices.shape)
    if updates.count == 0:
        return data
    if reduction == "mean":
        counts = _scatter(full(data.shape, 1, np.int32), indices, full(updates.shape, 1, np.int32), axis, "add")
        wide = np.promote_types(data.dtype, np.float32) if data.dtype.kind == "f" else np.dtype(f"{data.dtype.kind}8")
        total, counts = _scatter(cast(data, wide), indices, cast(updates, wide), axis, "add"), cast(counts, wide)
        return cast((total if wide.kind == "f" else total - modulo(total, counts)) / counts, data.dtype)
    return arrays.scatter(data, indices, updates, axis, _REDUCTIONS[reduction])


def _all_or_none(indices: Value, failed: Value) -> Value:
    """A run that fails on one index applies no update, since its data may be a caller's tensor, changed in place."""
    return where(failed, -1, indices)


@operator("ScatterND", choices=_SCATTERING)
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    table, rows, failed = _rows(data, indices)
    expect("updates", updates, rows.shape + table.shape[1:])
    table = merge_axes(table, 1, table.rank)
    updates = reshape(updates, (rows.count, table.shape[1]))
    rows = broadcast(reshape(_all_or_none(rows, failed), (rows.count, 1)), updates.shape)
    return reshape(_scatter(table, rows, updates, 0, reduction), data.shape)


@operator("Scatter", choices=_SCATTERING)
@operator("ScatterElements", choices=_SCATTERING)
def scatter_elements(data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return _scatter(data, _all_or_none(*_along(data, indices, axis)), updates, axis, reduction)


@operator("TensorScatter", choices={"mode": ("linear", "circular")})
def tensor_scatter(
    cache: Value, update: Value, indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = axis_of(cache.rank, axis)
    size, count = cache.shape[axis], update.shape[axis]
    expect("update", update, replaced(cache.shape, axis, count))
    expect("indices", indices, cache.shape[:1])
    if axis == 0 or count > size:
        raise GraphError("its update must fit in the cache, along an axis other than the batch")
    source = arange(size, cache.rank, axis)
    if indices is not None:
        if mode == "linear":
            fail_if((indices < 0) | (indices > size - count), "an update would lie outside the cache")
        start = reshape(cast(apply("fmod", indices, size), np.int32), indices.shape + (1,) * (cache.rank - 1))
        source = apply("fmod", source - start + size, size)
    return where(source < count, take_along(update, broadcast(source, cache.shape), axis), cache)


@operator("ReverseSequence", choices={"batch_axis": (0, 1), "time_axis": (0, 1)})
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if batch_axis == time_axis:
        raise GraphError("its batch_axis and time_axis must differ")
    expect("lengths", lengths, [x.shape[batch_axis]])
    fail_if((lengths < 0) | (lengths > x.shape[time_axis]), "a sequence's length is out of range")
    time, ends = arange(x.shape[time_axis], x.rank, time_axis), cast(lengths, np.int32)
    ends = reshape(ends, replaced((1,) * x.rank, batch_axis, *lengths.shape))
    return take_along(x, broadcast(where(time < ends, ends - 1 - time, time), x.shape), time_axis)


@operator("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = arange(x.shape[-1], 2, 1) - arange(x.shape[-2], 2, 0)
    offset = 0 if k is None else cast(apply("minimum", apply("maximum", reshape(k, ()), -(2**30)), 2**30), np.int32)
    return where(diagonal >= offset if upper else diagonal <= offset, x, 0)
