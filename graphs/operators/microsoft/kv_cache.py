"""The KV caches of onnxruntime's decoders: how a step's keys and values join the past, and how they are stored.

Tensors are (batch, heads, rows, size). `start` and `end` are each sequence's length before and after the step, in a
shape that broadcasts over them.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.ir.arrays import arange, concat, narrow, pad, pick, reshape, split_axis, take_along
from lahar.graphs.ir.constants import fail_if, may_assume_appending
from lahar.graphs.ir.primitives import Bits
from lahar.graphs.ir.sizes import Size, equal, minimum
from lahar.graphs.ir.values import Value, apply, broadcast, cast, describe, make, where


class Cache(NamedTuple):
    """The keys and the values after a step."""

    attended: Sequence[Value]
    """The rows that the step's queries can see."""
    present: Sequence[Value]
    """The rows that the next step starts from."""
    evicted: Value | None = None
    """How many positions of each sequence come before the first attended row, if any can."""
    is_appended: bool = False
    """Whether every sequence's new rows are the last ones attended, with no padding before them."""


def full_cache(pasts: Sequence[Value], news: Sequence[Value], start: Value, end: Value, total: Size) -> Cache:
    """A cache with a row for every position. The past grows to `total` rows, unless it is a longer buffer already."""
    length = news[0].shape[2]
    capacity = max(total, pasts[0].shape[2] if pasts else length)
    fail_if((end < 1) | (end > capacity), "a sequence's length is out of range")
    if pasts and equal(pasts[0].shape[2] + length, capacity):
        capacity = pasts[0].shape[2] + length
        if may_assume_appending(start < pasts[0].shape[2]):  # Only a padded sequence starts before the end.
            rows = [concat(pair, 2) for pair in zip(pasts, news, strict=True)]
            return Cache(rows, rows, is_appended=True)
    rows = [_inserted(past, new, start, capacity) for past, new in zip_longest(pasts, news)]
    return Cache(rows, rows)


def sliding_cache(
    pasts: Sequence[Value], news: Sequence[Value], start: Value, end: Value, total: Size, window: int
) -> Cache:
    """A cache of only the latest positions, oldest first. A buffer that is full evicts all but window - 1 of them.

    onnxruntime wants a buffer at least as long as the window. A shorter past grows to that length here, so that a state
    can start empty. With no spare rows, the present is simply the last rows of the past and the new ones.
    """
    rows, length = pasts[0].shape[2], news[0].shape[2]
    capacity, room = (window, minimum(rows + length, window)) if rows <= window else (rows, rows)

    def evicted(positions: Value) -> Value:
        excess, at_once = apply("maximum", positions - capacity, 0), capacity - window + 1
        return excess if at_once == 1 else (excess + (at_once - 1)) / at_once * at_once

    kept = start - (before := evicted(start))
    fail_if((end < 1) | (kept > rows), "a sequence's length is out of range")
    is_compact = rows <= window and equal(rows, minimum(total - length, window))
    if is_compact and may_assume_appending((kept < rows) | (end < length)):
        attended = [concat(pair, 2) for pair in zip(pasts, news, strict=True)]
        return Cache(attended, [last_rows(x, window) for x in attended], before, is_appended=True)
    attended = [_inserted(past, new, kept, rows + length) for past, new in zip(pasts, news, strict=True)]
    positions = evicted(end) + arange(room, 4, 2)
    return Cache(attended, [where(positions < end, _rows(x, positions - before), 0) for x in attended], before)


def last_rows(x: Value, most: int) -> Value:
    count = minimum(x.shape[2], most)
    return narrow(x, 2, x.shape[2] - count, count)


def _inserted(past: Value | None, new: Value, start: Value, capacity: Size) -> Value:
    """Each sequence's past up to its `start`, then the new rows, then zeros."""
    source = arange(capacity, 4, 2) - start
    kept = where(source < 0, pad(past, [(0, capacity - past.shape[2]), (0, 0)]), 0) if past is not None else 0
    return where((source >= 0) & (source < new.shape[2]), _rows(new, source), kept)


def _rows(x: Value, numbers: Value) -> Value:
    return take_along(x, broadcast(numbers, (*x.shape[:2], numbers.shape[2], x.shape[3])), 2)


def check_codes(past: Value | None, quantized: bool, bits: int) -> None:
    """A quantised cache has int8 codes, or two codes of 4 bits in each uint8."""
    if quantized and bits == 8 and past is not None and past.dtype.kind == "f":
        raise UnsupportedError("a cache that is quantised to FP8 is not supported. Export one of int8 or int4.")
    if quantized and (past is None or past.dtype != {8: np.int8, 4: np.uint8}.get(bits)):
        raise GraphError("a quantised cache must be int8 with a kv_cache_bit_width of 8, or uint8 with one of 4")
    if not quantized and past is not None and past.dtype.kind != "f":
        raise GraphError(f"its cache of {past.dtype} needs a k_quant_type and a v_quant_type")


def scales_by_head(scales: Value | None, kind: str, heads: int, size: Size) -> Value:
    """A quantised cache's scales, in a shape that broadcasts over it."""
    shape = (1, 1, 1) if kind == "PER_TENSOR" else (heads, 1, size)
    if scales is None or not equal(scales.count, shape[0] * shape[2]):
        raise GraphError(f"a cache that is quantised {kind} needs {describe((shape[0], shape[2]))} scales")
    return reshape(scales, shape)


def quantized(x: Value, scales: Value, bits: int) -> Value:
    """Rounds to the nearest code, and to an even one in a tie. A code of 4 bits is stored with 8 added."""
    limit, inverse = 2 ** (bits - 1), where(apply("equal", scales, 0), 0, 1 / scales)
    codes = apply("minimum", apply("maximum", apply("rint", cast(x, np.float32) * inverse), -limit), limit - 1)
    if bits == 8:
        return cast(codes, np.int8)
    pairs = split_axis(codes + limit, 3, x.shape[3] // 2, 2)
    return cast(pick(pairs, 4, 0) + 16 * pick(pairs, 4, 1), np.uint8)


def dequantized(codes: Value, scales: Value, bits: int) -> Value:
    return (cast(codes, np.float32) if bits == 8 else cast(make(Bits(4), [codes]), np.float32) - 8) * scales
