"""The array functions that operators and passes are written with. Each checks shapes and builds primitives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.dtypes import Scalar
from lahar.graphs.ir.primitives import (
    ArgSort,
    Concat,
    Copy,
    FoldBarrier,
    Gather,
    Iota,
    MatMul,
    Pad,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Softmax,
    Walk,
    identity_of,
)
from lahar.graphs.ir.sizes import Shape, Size, ceil_div, equal, never_equal, product, replaced, shown, traced_value
from lahar.graphs.ir.values import (
    Operand,
    Value,
    as_value,
    broadcast,
    broadcast_shapes,
    cast,
    describe,
    make,
    view,
    where,
)


def axis_of(rank: int, axis: int) -> int:
    """Returns an axis counted from the start, given one that may count from the end."""
    if not -rank <= axis < rank:
        raise GraphError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def transpose(x: Value, axes: Iterable[int]) -> Value:
    axes = [axis_of(x.rank, axis) for axis in axes]
    if sorted(axes) != list(range(x.rank)):
        raise GraphError(f"{axes} is not an order of {x.rank} axes")
    return view(x, (x.shape[axis] for axis in axes), map(Walk, axes))


def move_axis(x: Value, source: int, destination: int) -> Value:
    axes = list(range(x.rank))
    axes.insert(axis_of(x.rank, destination), axes.pop(source))
    return transpose(x, axes)


def reshape(x: Value, shape: Iterable[Size]) -> Value:
    shape = tuple(shape)
    if not equal(x.count, product(shape)):
        raise GraphError(f"shape {describe(x.shape)} cannot be reshaped to {describe(shape)}")
    if x.primitive == Reshape():
        x = x.inputs[0]
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    if [x.shape[axis] for axis in kept] == [size for size in shape if size != 1]:
        return view(x, shape, [None if size == 1 else Walk(kept.pop(0)) for size in shape])
    return make(Reshape(), [x], shape)


def narrow(x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
    """Returns a slice of `length` elements along an axis, from `start` on. All of them must exist."""
    axis = axis_of(x.rank, axis)
    # A comparison records a guard, so sizes are compared only once their traced values have been found out of range.
    for place in (start, start + (length - 1) * step) if traced_value(length) > 0 else ():
        if not 0 <= traced_value(place) < traced_value(x.shape[axis]) and length > 0 and not 0 <= place < x.shape[axis]:
            raise GraphError(f"it would read element {shown(place)} along axis {axis} of {describe(x.shape)}")
    walks = [Walk(other, step if other == axis else 1) for other in range(x.rank)]
    return view(x, replaced(x.shape, axis, length), walks, replaced((0,) * x.rank, axis, start))


def slide(x: Value, window: Shape, strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """Returns a view of every window over the last axes: (..., *space) becomes (..., *positions, *window)."""
    first = x.rank - len(window)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    positions = [(n - span) // stride + 1 for n, span, stride in zip(x.shape[first:], spans, strides, strict=True)]
    if any(count < 0 for count in positions):
        raise GraphError(f"a window of {describe(tuple(spans))} does not fit in {describe(x.shape[first:])}")
    walks = [Walk(axis, step) for steps in (strides, dilations) for axis, step in enumerate(steps, first)]
    return view(x, (*x.shape[:first], *positions, *window), [*map(Walk, range(first)), *walks])


def pad(x: Value, widths: Sequence[tuple[Size, Size]], fill: Scalar = 0) -> Value:
    """Adds `fill` before and after each of the last axes."""
    widths = [(0, 0)] * (x.rank - len(widths)) + list(widths)
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))
    return x if shape == x.shape else make(Pad(tuple(before for before, _ in widths), fill), [x], shape)


def shift(x: Value, axis: int, by: int, fill: Scalar) -> Value:
    """Moves the elements `by` places up an axis, or down if that is negative. `fill` takes their places."""
    axis = axis_of(x.rank, axis)
    widths = [(max(by, 0), max(-by, 0)) if other == axis else (0, 0) for other in range(x.rank)]
    return narrow(pad(x, widths, fill), axis, max(-by, 0), x.shape[axis])


def copy(x: Value) -> Value:
    return make(Copy(), [x])


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis = axis_of(first.rank, axis)
    for x in parts:
        others = replaced(x.shape, axis), replaced(first.shape, axis)
        is_wrong = x.rank != first.rank or x.dtype != first.dtype or any(map(never_equal, *others))
        if is_wrong or not all(map(equal, *others)):
            raise GraphError(
                f"{first.dtype} {describe(first.shape)} and {x.dtype} {describe(x.shape)} do not join on axis {axis}"
            )
    parts = [x for x in parts if x.shape[axis] != 0] or [first]
    return parts[0] if len(parts) == 1 else make(Concat(axis), parts)


def fold_barrier(x: Value, accuracy_level: int = 0) -> Value:
    """Keeps what is computed from a constant from being folded, so that the device computes it in each run."""
    return make(FoldBarrier(accuracy_level), [x], x.shape) if x.folded else x


def arange(size: Size, rank: int = 1, axis: int = 0, *, fold: bool = True) -> Value:
    """Returns 0, 1, 2 and so on as int32, along one axis of a tensor whose other axes have size 1.

    Without `fold`, kernels count for themselves even if the size is fixed, and nothing that follows becomes a table.
    """
    iota = make(Iota(), (), [size], np.int32)
    return reshape(iota if fold else replace(iota, recipe=None), replaced((1,) * rank, axis % rank, size))


def full(shape: Iterable[Size], fill: Operand, dtype: DTypeLike) -> Value:
    return broadcast(as_value(fill, np.dtype(dtype)), tuple(shape))


def pick(x: Value, axis: int, index: Size) -> Value:
    """Returns the slice at one index of an axis, without that axis."""
    return reshape(narrow(x, axis, index, 1), replaced(x.shape, axis % x.rank))


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def insert_axis(x: Value, axis: int) -> Value:
    shape = list(x.shape)
    shape.insert(axis_of(x.rank + 1, axis), 1)
    return reshape(x, shape)


def split_axis(x: Value, axis: int, *sizes: Size) -> Value:
    """Splits one axis into several. The result is a view if the sizes allow, and otherwise a reshape."""
    axis = axis_of(x.rank, axis)
    if not (all(isinstance(size, int) for size in sizes[1:]) and equal(x.shape[axis], product(sizes))):
        return reshape(x, replaced(x.shape, axis, *sizes))
    walks = [Walk(axis, int(product(sizes[place + 1 :]))) for place in range(len(sizes))]
    return view(
        x, replaced(x.shape, axis, *sizes), [*map(Walk, range(axis)), *walks, *map(Walk, range(axis + 1, x.rank))]
    )


def merge_axes(x: Value, first: int, end: int) -> Value:
    """Merges the axes from `first` up to, but not including, `end` into one."""
    return reshape(x, (*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]))


def repeat(x: Value, axis: int, times: Size) -> Value:
    """Repeats each element along an axis, so many times in a row."""
    spread = insert_axis(x, axis + 1)
    return merge_axes(broadcast(spread, replaced(spread.shape, axis + 1, times)), axis, axis + 2)


def flat_positions(shape: Shape, indices: Value, axis: int) -> Value:
    """Returns where `take_along` finds each element, in a row-major tensor of this shape."""
    rank, position = len(shape), full((), 0, np.int32)
    for other, size in enumerate(shape):
        count = indices.shape[other]
        own = cast(indices, np.int32) if other == axis % rank else arange(count, rank, other, fold=indices.folded)
        position = position * size + own if other else own
    return position


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """Gathers so that result[i, j] = x[i, indices[i, j]], for any rank and axis."""
    return gather(reshape(x, [x.count]), flat_positions(x.shape, indices, axis), 0)


def gather(table: Value, indices: Value, axis: int) -> Value:
    return make(Gather(axis), [table, indices])


def reduce(function: str, x: Value, axes: Iterable[int]) -> Value:
    """Reduces axes down to size 1."""
    axes = tuple(sorted({axis for axis in (axis_of(x.rank, a) for a in axes) if x.shape[axis] != 1}))
    if any(x.shape[axis] == 0 for axis in axes):
        return full(Reduce(function, axes).shape([x]), identity_of(function, x.dtype), x.dtype)
    return make(Reduce(function, axes), [x]) if axes else x


def reduce_chunks(function: str, x: Value, axis: int, chunk: int) -> Value:
    """Reduces each `chunk` neighbours along an axis into one. The last chunk may be short."""
    axis = axis_of(x.rank, axis)
    chunks = ceil_div(x.shape[axis], chunk)
    widths = [(0, chunks * chunk - size if other == axis else 0) for other, size in enumerate(x.shape)]
    whole = reshape(pad(x, widths, identity_of(function, x.dtype)), replaced(x.shape, axis, chunks, chunk))
    return reshape(reduce(function, whole, [axis + 1]), replaced(x.shape, axis, chunks))


def softmax(x: Value, axes: Iterable[int], *, zero_if_masked: bool = False) -> Value:
    return make(Softmax(tuple(sorted(axis_of(x.rank, axis) for axis in axes)), zero_if_masked), [x])


def scan(function: str, x: Value, axis: int, *, reverse: bool = False) -> Value:
    """Returns the inclusive prefix scan along an axis, such as a cumulative sum."""
    return make(Scan(function, axis_of(x.rank, axis), reverse), [x])


def argsort(x: Value, *, descending: bool = False, keep: Size | None = None, dtype: DTypeLike = np.int32) -> Value:
    """Returns the indices that sort the last axis, or the first `keep` of them. The sort is stable."""
    return make(ArgSort(descending, x.shape[-1] if keep is None else keep), [x], dtype=dtype)


def search(holds: Callable[[Value], Value], start: Value, end: Operand, span: Size) -> Value:
    """Finds by bisection the first index from `start` on where `holds` is false, or else `end`.

    `span` bounds the distance from `start` to `end`.
    """
    step = 1
    while step <= span:
        step *= 2 if isinstance(span, int) else 256  # Each comparison guards the size, so make few.
    while step := step // 2:
        further = start + step
        start = where((further <= end) & holds(further - 1), further, start)
    return start


def scatter(
    data: Value, indices: Value, updates: Value, axis: int, function: str | None = None, *, unique: bool = False
) -> Value:
    """Writes updates where `take_along` would read them. See `Scatter` for repeated and negative indices."""
    if function and data.dtype.itemsize < 4:  # A kernel updates whole words, and neighbours would race for them.
        wide = np.float32 if data.dtype.kind == "f" else np.int32
        return cast(scatter(cast(data, wide), indices, cast(updates, wide), axis, function), data.dtype)
    return make(Scatter(axis_of(data.rank, axis), function, unique=unique), [data, indices, updates], data.shape)


def mean(x: Value, axes: Iterable[int]) -> Value:
    axes = {axis_of(x.rank, axis) for axis in axes}
    return reduce("add", x, axes) / product(x.shape[axis] for axis in axes)


def matmul(a: Value, b: Value) -> Value:
    """Multiplies as NumPy's matmul does: vectors are promoted to matrices, and leading axes broadcast."""
    if not (a.rank and b.rank and equal(a.shape[-1], b.shape[-min(b.rank, 2)])) or a.dtype != b.dtype:
        raise GraphError(f"{a.dtype} {describe(a.shape)} cannot be multiplied by {b.dtype} {describe(b.shape)}")
    if b.rank == 1:
        return reshape(matmul(a, reshape(b, (*b.shape, 1))), a.shape[:-1])
    if a.rank == 1:
        return reshape(matmul(reshape(a, (1, *a.shape)), b), replaced(b.shape, b.rank - 2))
    if b.rank == 2 and a.rank > 2:
        rows = reshape(a, (product(a.shape[:-1]), a.shape[-1]))
        return reshape(matmul(rows, b), (*a.shape[:-1], b.shape[1]))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    operands = [broadcast(x, batch + x.shape[-2:]) for x in (a, b)]
    return make(MatMul(), operands)
