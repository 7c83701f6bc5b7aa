"""Scans, searches, sorts and scatters, composed from gathers and reductions. So they are deterministic in any type."""

from collections.abc import Callable

import numpy as np

from lahar.graphs.arrays import arange, full, gather, insert_axis, move_axis, pad, pick, reduce, reshape, slide
from lahar.graphs.primitives import Reduce, Scalar
from lahar.graphs.sizes import Size, ceil_div, product
from lahar.graphs.values import Operand, Value, apply, broadcast, cast, where

RADIX = 16
FEW_PAIRS = 1 << 22
"""Up to this many, comparing every pair in one dispatch beats doing less work in many."""


def _lookback(x: Value, distance: int, fill: Scalar) -> Value:
    """(..., n) becomes (..., n, window): each element, after those that lie multiples of `distance` before it."""
    size = x.shape[-1]
    window = min(RADIX, int(ceil_div(size, distance))) if isinstance(size, int) else RADIX
    return slide(pad(x, [((window - 1) * distance, 0)], fill), (window,), (1,), (distance,))


def scan(function: str, x: Value, axis: int, segments: Value | None = None) -> Value:
    """The running fold along an axis. It starts afresh wherever `segments`, a sorted vector, changes."""
    x, identity, distance = move_axis(x, axis, -1), Reduce(function, ()).identity(x.dtype), 1
    while distance < x.shape[-1]:
        terms = _lookback(x, distance, identity)
        if segments:
            terms = where(apply("equal", _lookback(segments, distance, -1), insert_axis(segments, 1)), terms, identity)
        x, distance = pick(reduce(function, terms, [-1]), -1, 0), distance * RADIX
    return move_axis(x, -1, axis)


def search(holds: Callable[[Value], Value], start: Value, end: Operand, span: Size) -> Value:
    """The first index from `start` on for which `holds` is false, or else `end`, which is at most `span` further."""
    step = 1
    while step <= span:
        step *= 2 if isinstance(span, int) else 256  # Each comparison guards the size, so make few.
    while step := step // 2:
        further = start + step
        start = where((further <= end) & holds(further - 1), further, start)
    return start


def precedes(a: Value, b: Value, *, descending: bool) -> Value:
    """Whether a sorts strictly before b. NaN counts as the largest."""
    a, b = (b, a) if descending else (a, b)
    return (a < b) | (apply("equal", a, a) & apply("xor", apply("equal", b, b), True)) if a.dtype.kind == "f" else a < b


def argsort(x: Value, *, descending: bool = False) -> Value:
    """The int32 indices that sort the last axis. Equal elements keep their order."""
    size, rank = x.shape[-1], x.rank + 1

    def stays_before(a: Value, b: Value) -> Value:
        return apply("xor", precedes(b, a, descending=descending), True)

    if x.count * size <= FEW_PAIRS:
        mine, other = arange(size, rank, -2), arange(size, rank, -1)
        a, b = insert_axis(x, -2), insert_axis(x, -1)
        ahead = where(other < mine, stays_before(a, b), precedes(a, b, descending=descending))
        places = move_axis(reduce("add", cast(ahead, np.int32), [-1]), -1, -2)
        return pick(reduce("add", where(apply("equal", places, mine), other, 0), [-1]), -1, 0)

    # A merge sort. Each place finds, by bisection, how many of the elements before it come from the left run.
    rows = product(x.shape[:-1])
    keys, place, base = reshape(x, [x.count]), broadcast(arange(size, 2, 1), (rows, size)), arange(rows, 2, 0) * size
    order, width = place, 1
    while width < size:
        left = place / (2 * width) * (2 * width)
        right, end = (apply("minimum", left + runs * width, size) for runs in (1, 2))

        def key(index: Value, keys: Value = keys) -> Value:
            return gather(keys, base + index, 0)

        def goes_first(index: Value, across: Value = right + place) -> Value:
            return stays_before(key(index), key(across - index - 1))

        a = search(goes_first, apply("maximum", left, place - (end - right)), apply("minimum", place, right), width)
        b = right + place - a
        source = base + where((a < right) & ((b >= end) | stays_before(key(a), key(b))), a, b)
        keys, order = reshape(gather(keys, source, 0), [x.count]), gather(reshape(order, [x.count]), source, 0)
        width *= 2
    return reshape(order, x.shape)


def scatter(data: Value, rows: Value, updates: Value, function: str | None) -> Value:
    """Folds each row of `updates` into the row of `data` that `rows` names. With no function, the last one wins."""
    count, wanted = rows.shape[0], arange(data.shape[0])
    if data.shape[0] * count * (data.shape[1] if function else 1) <= FEW_PAIRS:
        hits = apply("equal", insert_axis(wanted, 1), rows)
        if function:
            terms = where(insert_axis(hits, 2), updates, Reduce(function, ()).identity(data.dtype))
            return apply(function, data, pick(reduce(function, terms, [1]), 1, 0))
        last = pick(reduce("maximum", where(hits, arange(count), -1), [1]), 1, 0)
        return where(insert_axis(last >= 0, 1), gather(updates, last, 0), data)

    order = argsort(rows)
    rows, updates = gather(rows, order, 0), gather(updates, order, 0)
    last = search(lambda index: gather(rows, index, 0) <= wanted, full(wanted.shape, 0, np.int32), count, count) - 1
    found = insert_axis((last >= 0) & apply("equal", gather(rows, last, 0), wanted), 1)
    if function:
        return where(found, apply(function, data, gather(scan(function, updates, 0, rows), last, 0)), data)
    return where(found, gather(updates, last, 0), data)
