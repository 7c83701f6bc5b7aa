"""DequantizePacked, which reads the blocks of llama.cpp's GGUF formats. They stay packed on the device.

Each function takes a row of bytes for each block, and gives a row of numbers.
"""

from collections.abc import Callable, Sequence

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, concat, fold_barrier, gather, narrow, repeat, reshape
from lahar.graphs.ir.sizes import equal, product
from lahar.graphs.ir.values import Value, apply, cast, constant, describe, reinterpret
from lahar.graphs.operators.arithmetic import onnx_dtype
from lahar.graphs.operators.registry import operator


def _bytes(x: Value, start: int, count: int, dtype: str = "u1") -> Value:
    return cast(cast(narrow(x, 1, start, count), dtype), np.int32)


def _half(x: Value, start: int) -> Value:
    return reinterpret(cast(_bytes(x, start, 1) + 256 * _bytes(x, start + 1, 1), np.uint16), np.float16)


def _planes(x: Value, start: int, count: int, bits: int, group: int) -> Value:
    """The codes in some bytes. Each group of bytes gives first all its lowest codes, then the next, and so on."""
    groups = reshape(_bytes(x, start, count), (x.shape[0], count // group, 1, group))
    codes = apply("shift_right", groups, arange(8 // bits, 2, 0) * bits) & (1 << bits) - 1
    return reshape(codes, (x.shape[0], count * 8 // bits))


def _times(*factors: Value) -> Value:
    """From the left, in float32. A factor with fewer columns has each for several neighbours of the next."""
    result = cast(factors[0], np.float32)
    for factor in factors[1:]:
        result = repeat(result, 1, factor.shape[1] // result.shape[1]) * cast(factor, np.float32)
    return result


def _looked_up(levels: Sequence[float], codes: Value) -> Value:
    return gather(constant(levels, np.float32), codes, 0)


def _five_bits(x: Value, start: int) -> Value:
    return 16 * _planes(x, start, 4, 1, 1) + _planes(x, start + 4, 16, 4, 16)


def _mxfp4(x: Value) -> Value:
    """Its levels are doubled, to be whole. Every value of its exponent counts as a number."""
    levels, halved = [0, 1, 2, 3, 4, 6, 8, 12], [2.0**n for n in range(-128, 128)]
    return _looked_up(halved, _bytes(x, 0, 1)) * _looked_up([*levels, *(-n for n in levels)], _planes(x, 1, 16, 4, 16))


def _q2_k(x: Value) -> Value:
    scales, floors = _bytes(x, 0, 16) & 15, _bytes(x, 0, 16) / 16
    return _times(_half(x, 80), scales, _planes(x, 16, 64, 2, 32)) - repeat(_times(_half(x, 82), floors), 1, 16)


def _q3_k(x: Value) -> Value:
    scales = _planes(x, 96, 8, 4, 8) + 16 * _planes(x, 104, 4, 2, 4) - 32
    return _times(_half(x, 108), scales, _planes(x, 32, 64, 2, 32) + 4 * _planes(x, 0, 32, 1, 32) - 4)


def _with_floors(x: Value, codes: Value) -> Value:
    """Q4_K and Q5_K. Twelve bytes hold eight scales and eight floors, of six bits each."""
    low_scales, low_floors, rest = (_bytes(x, start, 4) for start in (4, 8, 12))
    scales = concat([low_scales & 63, (rest & 15) + low_scales / 64 * 16], 1)
    floors = concat([low_floors & 63, rest / 16 + low_floors / 64 * 16], 1)
    return _times(_half(x, 0), scales, codes) - repeat(_times(_half(x, 2), floors), 1, 32)


def _q6_k(x: Value) -> Value:
    codes = _planes(x, 0, 128, 4, 64) + 16 * _planes(x, 128, 64, 2, 32) - 32
    return _times(_half(x, 208), _bytes(x, 192, 16, "i1"), codes)


_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

FORMATS: dict[str, tuple[int, int, Callable[[Value], Value]]] = {
    "gguf:q4_0": (32, 18, lambda x: _times(_half(x, 0), _planes(x, 2, 16, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda x: _times(_half(x, 0), _planes(x, 4, 16, 4, 16)) + _times(_half(x, 2))),
    "gguf:q5_0": (32, 22, lambda x: _times(_half(x, 0), _five_bits(x, 2) - 16)),
    "gguf:q5_1": (32, 24, lambda x: _times(_half(x, 0), _five_bits(x, 4)) + _times(_half(x, 2))),
    "gguf:q8_0": (32, 34, lambda x: _times(_half(x, 0), _bytes(x, 2, 32, "i1"))),
    "gguf:q8_1": (32, 36, lambda x: _times(_half(x, 0), _bytes(x, 4, 32, "i1"))),
    "gguf:iq4_nl": (32, 18, lambda x: _times(_half(x, 0), _looked_up(_IQ4_LEVELS, _planes(x, 2, 16, 4, 16)))),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda x: _with_floors(x, _planes(x, 16, 128, 4, 32))),
    "gguf:q5_k": (256, 176, lambda x: _with_floors(x, _planes(x, 48, 128, 4, 32) + 16 * _planes(x, 16, 32, 1, 32))),
    "gguf:q6_k": (256, 210, _q6_k),
}
"""The weights and the bytes in a block, and the way from these to those."""


@operator("DequantizePacked", since=29, choices={"format": FORMATS})
def dequantize_packed(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Value:
    weights, size, decode = FORMATS[format]
    blocks = product(shape) // weights
    if x.dtype != np.uint8 or shape[-1] % weights or not equal(x.count, blocks * size):
        raise GraphError(f"{x.dtype} {describe(x.shape)} does not hold a tensor of shape {tuple(shape)} as {format}")
    return cast(reshape(decode(fold_barrier(reshape(x, (blocks, size)))), shape), onnx_dtype(output_dtype))
