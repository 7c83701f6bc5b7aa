"""Operators on codes that share bytes: packing and unpacking."""

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    arange,
    axis_of,
    insert_axis,
    merge_axes,
    move_axis,
    narrow,
    pad,
    pick,
    reduce,
    split_axis,
)
from lahar.graphs.ir.constants import known_sizes
from lahar.graphs.ir.primitives import Bits
from lahar.graphs.ir.sizes import Size, ceil_div, replaced
from lahar.graphs.ir.values import Value, apply, cast, constant, make
from lahar.graphs.operators.arithmetic import onnx_dtype
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.registry import operator


def joined_digits(digits: Value, radix: int, dtype: str) -> Value:
    """The number that the last axis spells, lowest digit first."""
    powers = constant([radix**place for place in range(int(digits.shape[-1]))], dtype)
    return pick(reduce("add", cast(digits, dtype) * powers, [-1]), -1, 0)


def packed_codes(codes: Value, bits: int) -> Value:
    """Whole numbers below 2 ** bits as bytes along the last axis, lowest bits first. They must fill their bytes."""
    digits = split_axis(codes, -1, codes.shape[-1] * bits // 8, 8 // bits)
    higher = (pick(digits, -1, place) * (1 << bits * place) for place in range(1, 8 // bits))
    return cast(sum(higher, pick(digits, -1, 0)), np.uint8)


def unpacked_codes(words: Value, bits: int, count: Size) -> Value:
    """The first `count` codes packed along the last axis, lowest bits first, as uint32 or, if they need it, uint64."""
    width = 8 * words.dtype.itemsize
    if width % bits or bits == 32:
        return joined_digits(
            split_axis(unpacked_codes(words, 1, count * bits), -1, count, bits), 2, "u4" if bits <= 32 else "u8"
        )
    if words.dtype == np.uint8:
        return narrow(make(Bits(bits), [words], dtype=np.uint32), -1, 0, count)
    shifted = apply("shift_right", cast(insert_axis(words, -1), np.uint32), cast(arange(width // bits), "u4") * bits)
    return narrow(merge_axes(shifted & (1 << bits) - 1, words.rank - 1, words.rank + 1), -1, 0, count)


def in_groups(x: Value, size: int) -> Value:
    """The last axis as two. Zeros fill the last group."""
    groups = ceil_div(x.shape[-1], size)
    return split_axis(pad(x, [(0, groups * size - x.shape[-1])]), -1, groups, size)


def _spelling(bits: int, radix: int, group_size: int) -> tuple[int, int, int]:
    """The radix, the digits in a group, and the bits that a group takes."""
    radix, size = (1 << bits, 1) if 0 < bits <= 8 and not (radix or group_size) else (radix * (not bits), group_size)
    if not (2 <= radix <= 256 and 0 < size < 64 and radix**size < 1 << 63):
        raise GraphError("it takes `bits` from 1 to 8, or else a `radix` and a `group_size` whose power fits an int64")
    return radix, size, (radix**size - 1).bit_length()


@operator("Unpack", since=29)
def unpack(x: Value, sizes: Value, *, bits: int = 0, radix: int = 0, group_size: int = 0, axis: int = -1) -> Value:
    (radix, size, bits), (count,) = _spelling(bits, radix, group_size), known_sizes(sizes)
    words = ceil_div(ceil_div(count, size) * bits, 8 * x.dtype.itemsize)
    expect("input", x, replaced(x.shape, axis_of(x.rank, axis), words))
    codes = unpacked_codes(move_axis(x, axis, -1), bits, ceil_div(count, size))
    if size > 1:
        digits = apply("fmod", insert_axis(codes, -1) / constant([radix**n for n in range(size)], codes.dtype), radix)
        codes = narrow(merge_axes(digits, x.rank - 1, x.rank + 1), -1, 0, count)
    return cast(move_axis(codes, -1, axis), np.uint8)


@operator("Pack", since=29, choices={"output_type": (2, 12)})
def pack(
    x: Value, *, bits: int = 0, radix: int = 0, group_size: int = 0, axis: int = -1, output_type: int = 2
) -> Value:
    dtype, (radix, size, bits) = onnx_dtype(output_type), _spelling(bits, radix, group_size)
    codes = insert_axis(joined_digits(in_groups(move_axis(x, axis, -1), size), radix, "u4" if bits <= 32 else "u8"), -1)
    flags = merge_axes(apply("shift_right", codes, cast(arange(bits), codes.dtype)) & 1, x.rank - 1, x.rank + 1)
    return cast(move_axis(joined_digits(in_groups(flags, 8 * dtype.itemsize), 2, "u4"), -1, axis), dtype)
