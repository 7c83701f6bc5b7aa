"""Quantised operators. Integer products run on the float kernels, in sums short enough to be exact."""

from functools import reduce as fold
from typing import Any

import numpy as np

from lahar.graphs.arrays import (
    arange,
    axis_of,
    gather,
    insert_axis,
    matmul,
    merge_axes,
    move_axis,
    narrow,
    pad,
    pick,
    reduce,
    repeat,
    replaced,
    reshape,
    split_axis,
    transpose,
    unfolded,
)
from lahar.graphs.errors import UnsupportedError
from lahar.graphs.facts import known_sizes
from lahar.graphs.operators.arithmetic import clip, onnx_dtype
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.norms import per_channel
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.transformers import microsoft, refuse
from lahar.graphs.operators.windows import convolution
from lahar.graphs.primitives import DType
from lahar.graphs.sizes import Size, ceil_div, product
from lahar.graphs.values import Value, apply, cast, where

EXACT_TERMS = 256
"""So many products of 8-bit numbers stay below 2²⁴."""


def _beside(x: Value, parameter: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point for the whole tensor, for each slice or for each block, so that it broadcasts to x."""
    if parameter.count == 1:
        return reshape(parameter, ())
    axis = axis_of(x.rank, axis)
    if block:
        return narrow(repeat(parameter, axis, block), axis, 0, x.shape[axis])
    return reshape(parameter, replaced((1,) * x.rank, axis, parameter.count))


def _saturated(x: Value, zero: Value | None, dtype: DType) -> Value:
    x = apply("rint", cast(x, np.float32))
    return cast(
        clip(x + cast(zero, np.float32) if zero else x, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)), dtype
    )


def _centred(x: Value, zero: Value | None, axis: int, block: int = 0) -> Value:
    return cast(x, np.float32) - cast(_beside(x, zero, axis, block), np.float32) if zero else cast(x, np.float32)


@operator("QuantizeLinear")
def quantize(
    x: Value,
    scales: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    working = onnx_dtype(precision) if precision else scales.dtype
    ratio = cast(widened(cast(x, working)) / widened(cast(_beside(x, scales, axis, block_size), working)), working)
    return _saturated(
        ratio, zero and _beside(x, zero, axis, block_size), zero.dtype if zero else onnx_dtype(output_dtype or 2)
    )


@operator("DequantizeLinear")
def dequantize(
    x: Value, scales: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    result = _centred(x, zero, axis, block_size) * cast(_beside(x, scales, axis, block_size), np.float32)
    return cast(result, onnx_dtype(output_dtype) if output_dtype else scales.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> list[Value]:
    low, high = (reshape(apply(f, reduce(f, x, range(x.rank)), 0), ()) for f in ("minimum", "maximum"))
    scale = where(high > low, (high - low) / 255, 1)
    zero = _saturated(-low / scale, None, np.dtype(np.uint8))
    return [_saturated(x / scale, zero, zero.dtype), scale, zero]


def _pieces(size: Size, most: int) -> list[tuple[int, int]]:
    length = int(ceil_div(size, ceil_div(size, most) or 1)) or 1
    return [(start, min(length, int(size) - start)) for start in range(0, int(size) or 1, length)]


@operator("MatMulInteger")
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    a, b = (
        cast(x, np.float32) - cast(zero, np.float32) if zero and zero.rank > 1 else _centred(x, zero, axis)
        for x, zero, axis in [(a, a_zero, -2), (b, b_zero, -1)]
    )
    pieces = _pieces(a.shape[-1], EXACT_TERMS)
    return fold(
        Value.__add__, [cast(matmul(narrow(a, -1, *p), narrow(b, -min(b.rank, 2), *p)), np.int32) for p in pieces]
    )


@operator("ConvInteger")
def integer_convolution(
    x: Value, filters: Value, a_zero: Value | None = None, b_zero: Value | None = None, *, group: int = 1, **window: Any
) -> Value:
    x, filters = split_axis(_centred(x, a_zero, 1), 1, group, filters.shape[1]), _centred(filters, b_zero, 0)
    parts = [
        convolution(merge_axes(narrow(x, 2, *piece), 1, 3), narrow(filters, 1, *piece), group=group, **window)
        for piece in _pieces(filters.shape[1], max(EXACT_TERMS // int(product(filters.shape[2:])), 1))
    ]
    return fold(Value.__add__, [cast(part, np.int32) for part in parts])


@operator("QLinearMatMul")
def quantized_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    sums = cast(integer_matmul(a, b, a_zero, b_zero), np.float32)
    left, right, out = (
        widened(scale if scale.rank > 1 else _beside(sums, scale, axis))
        for scale, axis in [(a_scale, -2), (b_scale, -1), (y_scale, -2)]
    )
    return _saturated(sums * (left * right / out), _beside(sums, y_zero, -2), y_zero.dtype)


@operator("QLinearConv")
def quantized_convolution(
    x: Value,
    x_scale: Value,
    a_zero: Value,
    filters: Value,
    w_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    sums = integer_convolution(x, filters, a_zero, b_zero, **window)
    sums = cast(sums + per_channel(bias, x.rank) if bias else sums, np.float32)
    factor = reshape(x_scale, ()) * _beside(sums, w_scale, 1) / reshape(y_scale, ())
    return _saturated(sums * factor, reshape(y_zero, ()), y_zero.dtype)


def _codes(words: Value, bits: int, count: Size) -> Value:
    """The first `count` codes packed along the last axis, lowest bits first, as uint32."""
    width = 8 * words.dtype.itemsize
    if width % bits:
        flags = split_axis(_codes(words, 1, count * bits), -1, count, bits)
        return pick(reduce("add", apply("shift_left", flags, cast(arange(bits), np.uint32)), [-1]), -1, 0)
    shifted = apply(
        "shift_right", cast(insert_axis(words, -1), np.uint32), cast(arange(width // bits), np.uint32) * bits
    )
    return narrow(merge_axes(shifted & (1 << bits) - 1, words.rank - 1, words.rank + 1), -1, 0, count)


@operator("Unpack", since=29)
def unpack(x: Value, sizes: Value, *, bits: int, axis: int = -1) -> Value:
    return cast(move_axis(_codes(move_axis(x, axis, -1), bits, *known_sizes(sizes)), -1, axis), np.uint8)


@operator("Pack", since=29)
def pack(x: Value, *, bits: int, axis: int = -1, output_type: int = 2) -> Value:
    dtype, codes = onnx_dtype(output_type), cast(insert_axis(move_axis(x, axis, -1), -1), np.uint32)
    flags, width = (
        merge_axes(apply("shift_right", codes, cast(arange(bits), np.uint32)) & 1, x.rank - 1, x.rank + 1),
        8 * dtype.itemsize,
    )
    words = ceil_div(flags.shape[-1], width)
    flags = split_axis(pad(flags, [(0, words * width - flags.shape[-1])]), -1, words, width)
    packed = pick(reduce("add", apply("shift_left", flags, cast(arange(width), np.uint32)), [-1]), -1, 0)
    return cast(move_axis(packed, -1, axis), dtype)


def _unpacked(words: Value, scales: Value, zero: Value | None, bits: int, block: int, count: Size) -> Value:
    """Floats from codes in blocks along the last axis."""
    blocks = scales.shape[-1]
    codes = cast(_codes(words, bits, count), np.float32)
    codes = split_axis(pad(codes, [(0, blocks * block - count)]), -1, blocks, block)
    if zero:
        codes -= insert_axis(cast(zero if zero.dtype.kind == "f" else _codes(zero, bits, blocks), np.float32), -1)
    else:
        codes -= 1 << bits - 1
    return narrow(
        merge_axes(codes * insert_axis(cast(scales, np.float32), -1), words.rank - 1, words.rank + 1), -1, 0, count
    )


@microsoft("MatMulNBits")
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zero: Value | None = None,
    indices: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """The weights stay packed. A GPU unpacks them inside the product, and a software driver into its arena."""
    refuse(g_idx=indices)
    words, scales = (unfolded(reshape(x, (N, x.count // N))) for x in (packed, scales))
    weights = _unpacked(
        words,
        scales,
        zero and unfolded(reshape(zero, (N, zero.count // N))),
        bits,
        block_size,
        scales.shape[1] * block_size,
    )
    result = cast(matmul(widened(a), transpose(narrow(weights, 1, 0, K), (1, 0))), a.dtype)
    return result + bias if bias else result


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis = axis_of(data.rank, gather_axis)
    if axis_of(data.rank, quantize_axis) != data.rank - 1 or axis == data.rank - 1:
        raise UnsupportedError("its blocks must lie along the last axis, and it must gather along another")
    rows, count = checked(indices, data.shape[axis]), data.shape[-1] * (8 // bits)
    words, picked = gather(data, rows, axis), gather(scales, rows, axis)
    return cast(_unpacked(words, picked, zero and gather(zero, rows, axis), bits, block_size, count), scales.dtype)
