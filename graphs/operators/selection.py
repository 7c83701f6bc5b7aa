"""Operators that rank, accumulate or select. Some have as many results as the data decides."""

from functools import partial

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    arange,
    argsort,
    axis_of,
    concat,
    full,
    gather,
    insert_axis,
    move_axis,
    narrow,
    pad,
    pick,
    reduce,
    reshape,
    scan,
    search,
    shift,
    take_along,
)
from lahar.graphs.ir.constants import fail_if, known, known_integers, known_sizes, on_host, read_back
from lahar.graphs.ir.dtypes import extremes
from lahar.graphs.ir.primitives import identity_of
from lahar.graphs.ir.sizes import Size, equal, product, replaced, shown
from lahar.graphs.ir.values import Value, apply, cast, constant, where
from lahar.graphs.operators.arithmetic import clip, logical_not
from lahar.graphs.operators.float_sizes import symbolic_sizes
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator


def _arg(function: str, x: Value, axis: int, last: int = 0) -> Value:
    """Where the extreme is, as int32, keeping the axis. NaN wins."""
    best = apply("equal", x, reduce(function, x, [axis])) | logical_not(apply("equal", x, x))
    places = arange(x.shape[axis], x.rank, axis)
    return reduce("maximum" if last else "minimum", where(best, places, 0 if last else x.shape[axis]), [axis])


def _arg_extreme(function: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    if equal(x.shape[axis_of(x.rank, axis)], 0) and not equal(product(replaced(x.shape, axis % x.rank)), 0):
        raise GraphError(f"axis {axis} is empty, so it has no {function}")
    result = cast(_arg(function, x, axis, select_last_index), np.int64)
    return result if keepdims else pick(result, axis, 0)


operator("ArgMax")(partial(_arg_extreme, "maximum"))
operator("ArgMin")(partial(_arg_extreme, "minimum"))


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    return cast(apply("equal", _arg("maximum", x, axis), arange(x.shape[axis], x.rank, axis)), x.dtype)


@operator("Hardmax")
def flattening_hardmax(x: Value, *, axis: int = 1) -> Value:
    axis = axis_of(x.rank, axis)
    return reshape(hardmax(reshape(x, (*x.shape[:axis], product(x.shape[axis:])))), x.shape)


@operator("TopK")
def top_k(x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    (count,) = symbolic_sizes(k) if isinstance(k, Value) else [k]
    if not 0 <= count <= x.shape[axis]:
        raise GraphError(f"k is {shown(count)}, but the axis has {shown(x.shape[axis])} elements")
    x = move_axis(x, axis, -1)
    if count == 1 and largest:
        indices = _arg("maximum", x, -1)
    else:
        indices = argsort(x, descending=bool(largest), keep=count, dtype=np.int64)
    return [move_axis(y, -1, axis) for y in (take_along(x, indices, -1), cast(indices, np.int64))]


def _cumulative(function: str, x: Value, axis: Value, exclusive: int, reverse: int) -> Value:
    along = axis_of(x.rank, *known_integers(axis))
    terms = widened(x)
    if exclusive:
        terms = shift(terms, along, -1 if reverse else 1, identity_of(function, terms.dtype))
    return cast(scan(function, terms, along, reverse=bool(reverse)), x.dtype)


@operator("CumSum")
def cumulative_sum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _cumulative("add", x, axis, exclusive, reverse)


@operator("CumProd")
def cumulative_product(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _cumulative("multiply", x, axis, exclusive, reverse)


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Value, *, axis: int = 0) -> Value:
    result, distance = move_axis(widened(x), axis, -1), 1
    while distance < x.shape[axis]:
        earlier = narrow(pad(result, [(distance, 0)], -np.inf), -1, 0, x.shape[axis])
        gap = where(apply("equal", result, earlier), 0, apply("absolute", result - earlier))
        result, distance = apply("maximum", result, earlier) + apply("log1p", apply("exp", -gap)), distance * 2
    return cast(move_axis(result, -1, axis), x.dtype)


def true_places(mask: Value) -> Value:
    """The int32 positions of the true elements, in row-major order. Their number is read back."""
    if equal(mask.count, 0):
        return full([0], 0, np.int32)
    counts = scan("add", cast(reshape(mask, [mask.count]), np.int32), 0)
    total, counts = read_back(pick(counts, 0, mask.count - 1), counts)
    return counted_places(counts, known_sizes(total)[0])


def counted_places(counts: Value, total: Size) -> Value:
    """The positions at which a running count, which ends at `total`, goes up."""
    wanted, size = arange(total), counts.shape[0]
    return search(lambda i: gather(counts, i, 0) <= wanted, full(wanted.shape, 0, np.int32), size, size)


def coordinates(places: Value, shape: tuple[Size, ...]) -> list[Value]:
    return [apply("fmod", places / product(shape[axis + 1 :]), size) for axis, size in enumerate(shape)]


@operator("NonZero")
def non_zero(x: Value) -> Value:
    places = true_places(cast(x, bool))
    return cast(concat([insert_axis(row, 0) for row in coordinates(places, x.shape or (1,))], 0), np.int64)


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (reshape(x, [x.count]), 0) if axis is None else (x, axis_of(x.rank, axis))
    places = true_places(condition)
    fail_if(places >= x.shape[axis], "its condition selects past the end of the axis")
    return gather(x, places, axis)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    array = on_host(x)
    values, firsts, inverse, counts = np.unique(array, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    indices = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    return [constant(values.take(order, axis or 0)), *(constant(each, np.int64) for each in indices)]


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (size,) = known_sizes(depth) if depth.dtype.kind != "f" else [int(known(depth).item())]
    expect("values", values, [2])
    if indices.dtype not in (np.int32, np.int64):  # An index that int32 cannot hold must not wrap into range.
        lowest, highest = extremes((wide := widened(indices)).dtype)
        indices = cast(clip(wide, max(lowest, -(2**30)), min(highest, 2**30)), np.int32)
    indices = insert_axis(indices, axis)
    places = cast(arange(size, indices.rank, axis), indices.dtype)
    return where(
        apply("equal", where(indices < 0, indices + size, indices), places), pick(values, 0, 1), pick(values, 0, 0)
    )
