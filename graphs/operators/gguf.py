"""DequantizePacked, which reads the blocks of llama.cpp's GGUF formats. They stay in their own bits on the device.

A block interleaves its codes, and mixes them with its scales at addresses that are not aligned. So constant blocks are
taken apart once, on the host, into a tensor for each field, with the codes of a row in their order. A matmul loads
those 16 bytes at a time, as it does MatMulNBits's, and unpacks them in its registers.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, concat, copy, fold_barrier, full, narrow, repeat, reshape
from lahar.graphs.ir.sizes import equal
from lahar.graphs.ir.values import Value, apply, cast, constant, describe, reinterpret, where
from lahar.graphs.operators.arithmetic import onnx_dtype
from lahar.graphs.operators.microsoft.block_scaled import FP4
from lahar.graphs.operators.packed import packed_codes, unpacked_codes
from lahar.graphs.operators.registry import operator


class _Blocks(NamedTuple):
    """A row of bytes for each block of a tensor that has so many `rows`. Its methods take fields out of those."""

    data: Value
    rows: int

    def bytes(self, start: int, count: int) -> Value:
        return narrow(self.data, 1, start, count)

    def planes(self, start: int, count: int, bits: int, group: int) -> Value:
        """The codes in some bytes. Each group of bytes gives first all its lowest codes, then the next, and so on."""
        groups = reshape(self.bytes(start, count), (self.data.shape[0], count // group, 1, group))
        codes = apply("shift_right", groups, cast(arange(8 // bits, 2, 0) * bits, np.uint8)) & (1 << bits) - 1
        return reshape(codes, (self.data.shape[0], count * 8 // bits))

    def kept(self, field: Value) -> Value:
        """A field as the device keeps it, in the tensor's rows. What follows from it is worked out in each run."""
        in_rows = reshape(field, (self.rows, field.count // self.rows))
        return fold_barrier(copy(in_rows)) if field.folded else in_rows

    def half(self, start: int) -> Value:
        low, high = (cast(self.bytes(place, 1), np.uint16) for place in (start, start + 1))
        return self.kept(reinterpret(low + 256 * high, np.float16))

    def codes(self, start: int, count: int, bits: int, group: int) -> Value:
        """The same `planes` as uint32, from bytes that hold them in their order."""
        codes = self.planes(start, count, bits, group)
        if not codes.folded:
            return cast(self.kept(codes), np.uint32)
        return unpacked_codes(self.kept(packed_codes(codes, bits)), bits, codes.count // self.rows)


def _times(*factors: Value) -> Value:
    """From the left, in float32. A factor with fewer columns has each for several neighbours of the next."""
    result = cast(factors[0], np.float32)
    for factor in factors[1:]:
        result = _spread(result, factor) * cast(factor, np.float32)
    return result


def _spread(x: Value, longer: Value) -> Value:
    return repeat(x, 1, longer.shape[1] // x.shape[1])


def _centred(codes: Value, zero: int) -> Value:
    return cast(codes, np.float32) - zero


def _four_bits(x: _Blocks, start: int) -> Value:
    return x.codes(start, 16, 4, 16)


def _five_bits(x: _Blocks, start: int) -> Value:
    return 16 * x.codes(start, 4, 1, 1) + _four_bits(x, start + 4)


def _eight_bits(x: _Blocks, start: int) -> Value:
    return _times(x.half(0), x.kept(cast(x.bytes(start, 32), np.int8)))


def _with_offsets(x: _Blocks, codes: Value) -> Value:
    """Q4_1 and Q5_1."""
    return _times(x.half(0), codes) + _spread(_times(x.half(2)), codes)


def _iq4_nl(x: _Blocks) -> Value:
    """Its sixteen levels are the bytes of four words, so a kernel looks one up without a load."""
    levels = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
    codes, words = _four_bits(x, 2), [constant(word) for word in levels.view("<u4")]
    is_even, is_low = (apply("equal", codes & bit, 0) for bit in (4, 8))
    word = where(is_low, where(is_even, *words[:2]), where(is_even, *words[2:]))
    return _times(x.half(0), cast(apply("shift_right", word, (codes & 3) * 8), np.int8))


def _mxfp4(x: _Blocks) -> Value:
    """Its levels are doubled and its scales halved, since every value of its exponent counts as a number."""
    exponents, levels = cast(x.kept(x.bytes(0, 1)), np.uint32), reinterpret(cast(_four_bits(x, 1), np.uint8), FP4)
    halved = where(exponents < 2, (exponents + 1) * (1 << 21), (exponents - 1) * (1 << 23))
    return _times(reinterpret(halved, np.float32), cast(levels, np.float32) * 2)


def _q2_k(x: _Blocks) -> Value:
    both, codes = x.kept(x.bytes(0, 16)), x.codes(16, 64, 2, 32)
    return _times(x.half(80), both & 15, codes) - _spread(_times(x.half(82), both / 16), codes)


def _q3_k(x: _Blocks) -> Value:
    scales = x.kept(cast(x.planes(96, 8, 4, 8) + 16 * x.planes(104, 4, 2, 4), np.int8) - 32)
    return _times(x.half(108), scales, _centred(x.codes(32, 64, 2, 32) + 4 * x.codes(0, 32, 1, 32), 4))


def _with_floors(x: _Blocks, codes: Value) -> Value:
    """Q4_K and Q5_K. Twelve bytes hold eight scales and eight floors, of six bits each. Each is kept in a byte."""
    low_scales, low_floors, rest = (x.bytes(start, 4) for start in (4, 8, 12))
    scales = x.kept(concat([low_scales & 63, (rest & 15) + low_scales / 64 * 16], 1))
    floors = x.kept(concat([low_floors & 63, rest / 16 + low_floors / 64 * 16], 1))
    return _times(x.half(0), scales, codes) - _spread(_times(x.half(2), floors), codes)


def _q6_k(x: _Blocks) -> Value:
    codes = _centred(x.codes(0, 128, 4, 64) + 16 * x.codes(128, 64, 2, 32), 32)
    return _times(x.half(208), x.kept(cast(x.bytes(192, 16), np.int8)), codes)


FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "gguf:q4_0": (32, 18, lambda x: _times(x.half(0), _centred(_four_bits(x, 2), 8))),
    "gguf:q4_1": (32, 20, lambda x: _with_offsets(x, _four_bits(x, 4))),
    "gguf:q5_0": (32, 22, lambda x: _times(x.half(0), _centred(_five_bits(x, 2), 16))),
    "gguf:q5_1": (32, 24, lambda x: _with_offsets(x, _five_bits(x, 4))),
    "gguf:q8_0": (32, 34, partial(_eight_bits, start=2)),
    "gguf:q8_1": (32, 36, partial(_eight_bits, start=4)),
    "gguf:iq4_nl": (32, 18, _iq4_nl),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda x: _with_floors(x, x.codes(16, 128, 4, 32))),
    "gguf:q5_k": (256, 176, lambda x: _with_floors(x, x.codes(48, 128, 4, 32) + 16 * x.codes(16, 32, 1, 32))),
    "gguf:q6_k": (256, 210, _q6_k),
}
"""How many weights a block has, how many bytes, and the function that decodes blocks."""


@operator("DequantizePacked", since=29, choices={"format": FORMATS})
def dequantize_packed(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Value:
    weights, size, decode = FORMATS[format]
    blocks = math.prod(shape) // weights
    if x.dtype != np.uint8 or shape[-1] % weights or not equal(x.count, blocks * size):
        raise GraphError(f"{x.dtype} {describe(x.shape)} does not hold a tensor of shape {tuple(shape)} as {format}")
    if not blocks:
        return full(shape, 0, onnx_dtype(output_dtype))
    floats = decode(_Blocks(reshape(x, (blocks, size)), math.prod(shape[:-1])))
    return cast(reshape(floats, shape), onnx_dtype(output_dtype))
