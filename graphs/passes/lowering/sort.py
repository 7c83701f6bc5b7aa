"""Lowers a sort or top-k to the levels of a merge sort on integer keys, and has a GPU sort a scatter's indices."""

from dataclasses import replace

import numpy as np

from lahar.graphs.ir.arrays import arange, full, insert_axis, merge_axes, move_axis, narrow, reduce_chunks, take_along
from lahar.graphs.ir.dtypes import extremes
from lahar.graphs.ir.primitives import ArgSort, Map, Merge, Scatter, View
from lahar.graphs.ir.sizes import Size, product, replaced
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, apply, broadcast, cast, make, where
from lahar.graphs.passes.rewrite import Context

FEW = 16384
"""Up to this many elements in all, wide merges in few dispatches take less time than narrow merges in many."""

SHORT_LINE = 64
"""A CPU sorts a line this short in one dispatch, by counting. Longer lines are faster with a narrower first level."""

BITONIC_BLOCK = 1024
"""A GPU sorts this many elements in shared memory. With 64-bit keys and their places, that is 12 KiB."""

FEW_UPDATES = 64
"""A scatter whose lines have no more updates is not worth sorting."""


def lower_sort(value: Value, context: Context) -> Value | None:
    if not isinstance(sort := value.primitive, ArgSort) or not context.target.runs_kernels:
        return None
    (x,), keep = value.inputs, sort.keep
    if keep == 0:
        return full(value.shape, 0, value.dtype)
    if isinstance(keep, int) and x.shape[-1] > max(64 * keep, 4096):
        keys, places = _candidates(x, keep, sort.descending, context.target)
    else:
        keys, places = _keys(x, sort.descending), _places(x)
    return _merge_sort([keys, cast(places, value.dtype)], keep, context.target)[1]


def sort_scatter(value: Value, context: Context) -> Value | None:
    """Sorts a scatter's indices, so that each update gets a lane. With few long lines, a lane for each idles a GPU."""
    if not isinstance(scatter := value.primitive, Scatter) or not context.target.needs_many_workgroups:
        return None
    (data, indices, updates), axis = value.inputs, scatter.axis
    count = updates.shape[axis]
    if scatter.unique or count <= FEW_UPDATES or 16 * count <= product(replaced(updates.shape, axis)):
        return None
    for other, walk in enumerate(indices.primitive.walks if isinstance(indices.primitive, View) else ()):
        indices = indices if walk or other == axis else narrow(indices, other, 0, 1)  # Repeated lines are sorted once.
    lines = move_axis(indices, axis, -1)
    indices, order = (
        broadcast(move_axis(x, -1, axis), updates.shape)
        for x in _merge_sort([lines, _places(lines)], None, context.target)
    )
    return make(replace(scatter, sorted=True), [data, indices, take_along(updates, order, axis)], value.shape)


def _merge_sort(columns: list[Value], keep: Size | None, target: Target) -> list[Value]:
    """Sorts keys, and the payload if there is one. For top-k, each level drops what cannot be among the first."""
    few, run = columns[0].count <= FEW, 1
    if target.needs_many_workgroups:
        fan_in = BITONIC_BLOCK
    else:
        fan_in = 16 if not few else SHORT_LINE if columns[0].shape[-1] <= SHORT_LINE else 32
    while columns[0].shape[-1] > run * fan_in:
        kept = keep if isinstance(keep, int) and keep < run * fan_in else None
        columns = _merged(Merge(run, fan_in, kept), columns)
        run, fan_in = kept or run * fan_in, 8 if few else 4
    return _merged(Merge(run, None, keep), columns)


def _merged(merge: Merge, columns: list[Value]) -> list[Value]:
    return [make(replace(merge, output=number), columns, dtype=x.dtype) for number, x in enumerate(columns)]


def _candidates(x: Value, keep: int, descending: bool, target: Target) -> tuple[Value, Value]:
    """Returns the keys and places of a few elements, in their original order, that include the best `keep`.

    Each of the best lies in one of the `keep` chunks whose best elements are best. Otherwise that many would beat it.
    """
    length, chunk = x.shape[-1], 8
    while 2 * chunk * chunk * keep < length:
        chunk *= 2
    bests = reduce_chunks("minimum", _keys(x, descending), -1, chunk)
    (chosen,) = _merge_sort(_merge_sort([bests, _places(bests)], keep, target)[1:], None, target)

    def places() -> Value:
        """Makes the candidates' places anew for each reader, so that fusion inlines them and does not store them."""
        chunks = broadcast(insert_axis(chosen, x.rank), (*chosen.shape, chunk))
        return merge_axes(chunks * chunk + arange(chunk, fold=False), x.rank - 1, x.rank + 1)

    keys = _keys(take_along(x, places(), -1), descending)
    return where(places() < length, keys, extremes(keys.dtype)[1]), places()


def _places(x: Value) -> Value:
    return broadcast(arange(x.shape[-1], fold=False), x.shape)


def _keys(x: Value, descending: bool) -> Value:
    """Returns integers that ascend in the order wanted. With them NaN, denormals and -0 sort alike on every device."""
    if x.dtype.itemsize < 4:
        x = cast(x, np.float32 if x.dtype.kind == "f" else np.int32)
    if x.dtype.kind == "f":
        signed = np.dtype(f"i{x.dtype.itemsize}")
        bits = cast(make(Map("reinterpret"), [x], dtype=f"u{x.dtype.itemsize}"), signed)
        infinity, highest = np.array(np.inf, x.dtype).view(signed).item(), extremes(signed)[1]
        size = bits & highest
        x = where(size > infinity, highest, where(bits < 0, -size, size))
    return apply("xor", x, -1) if descending else x
