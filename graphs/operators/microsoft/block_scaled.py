"""Weights with a scale for each block of a row, and the matmuls by such weights of FP4 or FP8.

The weights keep their own bits on the device, as MatMulNBits's do, and the matmul unpacks them in its registers.
"""

import ml_dtypes
import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    fold_barrier,
    insert_axis,
    matmul,
    merge_axes,
    narrow,
    pad,
    pick,
    reshape,
    split_axis,
    transpose,
)
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.graphs.ir.values import Value, cast, reinterpret
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.operands import expect, expect_single
from lahar.graphs.operators.packed import unpacked_codes
from lahar.graphs.operators.quantization import saturated

FP4, FP8 = np.dtype(ml_dtypes.float4_e2m1fn), np.dtype(ml_dtypes.float8_e4m3fn)


def fp4_codes(words: Value) -> Value:
    """The two codes in each byte of the last axis, the one in its low bits first."""
    return reinterpret(cast(unpacked_codes(words, 4, 2 * words.shape[-1]), np.uint8), FP4)


def scaled_by_block(codes: Value, scales: Value, block_size: Size, zeros: Value | None = None) -> Value:
    """Codes as float32, less their block's zero point and times its scale. The last block of a row may be short."""
    blocks, count = scales.shape[-1], codes.shape[-1]
    floats = split_axis(pad(cast(codes, np.float32), [(0, blocks * block_size - count)]), -1, blocks, block_size)
    centred = floats if zeros is None else floats - insert_axis(zeros, -1)
    scaled = centred * insert_axis(cast(scales, np.float32), -1)
    return narrow(merge_axes(scaled, codes.rank - 1, codes.rank + 1), -1, 0, count)


def _check(weights: Value, per_byte: int, scales: Value, bias: Value | None, block_size: int) -> None:
    if block_size < 1:
        raise GraphError(f"its block_size must be positive, but is {block_size}")
    expect("weights", weights, (None, None))
    expect("scales", scales, (weights.shape[0], ceil_div(weights.shape[1] * per_byte, block_size)))
    expect("bias", bias, weights.shape[:1])


def _product(a: Value, codes: Value, scales: Value, block_size: int) -> Value:
    """`a` times the transpose of the scaled codes, in float32. A scale for a whole row is applied once, to the sum."""
    expect("input", a, (*a.shape[:-1], codes.shape[1]))
    if scales.shape[1] == 1:
        return matmul(a, transpose(cast(codes, np.float32), (1, 0))) * pick(cast(scales, np.float32), 1, 0)
    return matmul(a, transpose(scaled_by_block(codes, scales, block_size), (1, 0)))


def _with_bias(sums: Value, bias: Value | None, like: Value) -> Value:
    return cast(sums if bias is None else sums + cast(bias, np.float32), like.dtype)


@microsoft("MatMulBlockQuantizedFp4Weight")
def matmul_fp4(
    a: Value,
    packed: Value,
    scales: Value,
    global_scale: Value,
    input_scale: Value | None = None,
    bias: Value | None = None,
    *,
    block_size: int = 16,
) -> Value:
    """NVFP4: each byte has two weights, the first in its low bits, and each scale is the bits of an FP8.

    `input_scale` changes no result, since the activations are not quantised.
    """
    _check(packed, 2, scales, bias, block_size)
    expect_single("weight_scale_2", global_scale)
    codes = fp4_codes(fold_barrier(packed))
    sums = _product(cast(a, np.float32), codes, reinterpret(fold_barrier(scales), FP8), block_size)
    return _with_bias(sums * reshape(global_scale, ()), bias, a)


@microsoft("MatMulBlockQuantizedFp8Weight")
def matmul_fp8(
    a: Value,
    weights: Value,
    scales: Value,
    input_scale: Value | None = None,
    bias: Value | None = None,
    *,
    block_size: int = 128,
) -> Value:
    """With an `input_scale`, the activations are first rounded to FP8 at that scale."""
    _check(weights, 1, scales, bias, block_size)
    expect_single("a_scale", input_scale)
    if weights.dtype != FP8:
        raise GraphError(f"its weights must be {FP8}, but are {weights.dtype}")
    x = cast(a, np.float32)
    if input_scale is not None:
        x = cast(saturated(x / reshape(input_scale, ()), None, FP8), np.float32) * reshape(input_scale, ())
    codes = reinterpret(fold_barrier(reinterpret(weights, np.uint8)), FP8)
    return _with_bias(_product(x, codes, fold_barrier(scales), block_size), bias, a)
