"""Matmuls by weights of FP4 or FP8, with a scale for each block of a row.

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
from lahar.graphs.ir.primitives import Bits
from lahar.graphs.ir.sizes import ceil_div
from lahar.graphs.ir.values import Value, cast, make, reinterpret
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.operands import expect, expect_single
from lahar.graphs.operators.quantization import saturated

FP4, FP8 = np.dtype(ml_dtypes.float4_e2m1fn), np.dtype(ml_dtypes.float8_e4m3fn)


def _check(weights: Value, per_byte: int, scales: Value, bias: Value | None, block_size: int) -> None:
    if block_size < 1:
        raise GraphError(f"its block_size must be positive, but is {block_size}")
    expect("weights", weights, (None, None))
    expect("scales", scales, (weights.shape[0], ceil_div(weights.shape[1] * per_byte, block_size)))
    expect("bias", bias, weights.shape[:1])


def _product(a: Value, codes: Value, scales: Value, block_size: int) -> Value:
    """`a` times the transpose of the scaled codes, in float32. A scale for a whole row is applied once, to the sum."""
    (_, depth), (_, blocks), codes = codes.shape, scales.shape, cast(codes, np.float32)
    expect("input", a, (*a.shape[:-1], depth))
    if blocks == 1:
        return matmul(a, transpose(codes, (1, 0))) * pick(cast(scales, np.float32), 1, 0)
    whole = split_axis(pad(codes, [(0, blocks * block_size - depth)]), 1, blocks, block_size)
    weights = merge_axes(whole * insert_axis(cast(scales, np.float32), 2), 1, 3)
    return matmul(a, transpose(narrow(weights, 1, 0, depth), (1, 0)))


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
    codes = reinterpret(cast(make(Bits(4), [fold_barrier(packed)], dtype=np.uint32), np.uint8), FP4)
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
