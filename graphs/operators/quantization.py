"""ONNX's quantised operators. packed.py has those whose codes share bytes."""

from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    axis_of,
    matmul,
    narrow,
    pick,
    reduce,
    repeat,
    reshape,
)
from lahar.graphs.ir.dtypes import DType, limits, wide_type
from lahar.graphs.ir.sizes import ceil_div, equal, replaced
from lahar.graphs.ir.values import Value, apply, cast, constant, where
from lahar.graphs.operators.arithmetic import clip, converted, onnx_dtype
from lahar.graphs.operators.input_types import CODES
from lahar.graphs.operators.norms import per_channel
from lahar.graphs.operators.operands import expect, expect_broadcast
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.windows import AUTO_PADS, convolution


def beside(x: Value, parameter: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point for the whole tensor, for each slice or for each block, so that it broadcasts to x."""
    if parameter.rank == 0 or (not block and equal(parameter.count, 1)):
        return reshape(parameter, ())
    axis = axis_of(x.rank, axis)
    if block:
        expect("scales and zero points", parameter, replaced(x.shape, axis, ceil_div(x.shape[axis], block)))
        return narrow(repeat(parameter, axis, block), axis, 0, x.shape[axis])
    upright = replaced((1,) * x.rank, axis, x.shape[axis])
    expect("scales and zero points", parameter, [x.shape[axis]], upright)
    return reshape(parameter, upright)


def saturated(x: Value, zero: Value | None, dtype: DType, saturate: int = 1) -> Value:
    x, shift = cast(x, np.float32), None if zero is None else cast(zero, np.float32)
    if wide_type(dtype).kind == "f":
        return converted(x if shift is None else x + shift, dtype, saturate)
    x = apply("rint", x) if shift is None else apply("rint", x) + shift
    return cast(clip(x, int(limits(dtype).min), int(limits(dtype).max)), dtype)


def _centred(x: Value, zero: Value | None, axis: int, block: int = 0) -> Value:
    return (
        cast(x, np.float32) - cast(beside(x, zero, axis, block), np.float32)
        if zero is not None
        else cast(x, np.float32)
    )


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
    working = onnx_dtype(precision) if precision else _float_type(scales)
    above, below = (cast(each, working) for each in (x, beside(x, scales, axis, block_size)))
    wide = np.promote_types(wide_type(working), np.float32)
    ratio = cast(cast(above, wide) / cast(below, wide), working)
    dtype = zero.dtype if zero is not None else onnx_dtype(output_dtype or 2)
    if dtype not in CODES or (output_dtype and dtype != onnx_dtype(output_dtype)):
        raise GraphError(
            f"its output_dtype must be a quantised type, and its zero point's, but is {onnx_dtype(output_dtype)}"
        )
    return saturated(ratio, None if zero is None else beside(x, zero, axis, block_size), dtype, saturate)


def _float_type(scales: Value) -> DType:
    return scales.dtype if scales.dtype.itemsize > 1 and wide_type(scales.dtype).kind == "f" else np.dtype(np.float32)


@operator("DequantizeLinear")
def dequantize(
    x: Value, scales: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    result = _centred(x, zero, axis, block_size) * cast(beside(x, scales, axis, block_size), np.float32)
    return cast(result, onnx_dtype(output_dtype) if output_dtype else _float_type(scales))


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> list[Value]:
    # The greatest of -x and of x, so that one reduction finds both ends of the range.
    signs = reshape(constant([-1, 1], x.dtype), (2, *[1] * x.rank))
    ends = apply("maximum", reshape(reduce("maximum", x * signs, range(1, signs.rank)), (2,)), 0)
    below, above = pick(ends, 0, 0), pick(ends, 0, 1)
    scale = where(above + below > 0, (above + below) / 255, 1)
    zero = saturated(below / scale, None, np.dtype(np.uint8))
    return [saturated(x / scale, zero, zero.dtype), scale, zero]


def _for_matrices(x: Value, parameter: Value, axis: int) -> Value:
    """As `beside`, but a stack of matrices may have other scales or zero points for each."""
    if parameter.rank < 2:
        return beside(x, parameter, axis)
    expect_broadcast("scales and zero points", parameter, x.shape)
    return parameter


def _factor(x: Value, zero: Value | None, axis: int) -> Value:
    """An 8-bit operand less its zero point. Passes know this form, and multiply such numbers quickly."""
    if zero is None:
        return cast(x, np.int32)
    return cast(x, np.int32) - cast(_for_matrices(x, zero, axis), np.int32)


@operator("MatMulInteger")
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul(_factor(a, a_zero, -2), _factor(b, b_zero, -1))


@operator("ConvInteger", choices=AUTO_PADS)
def integer_convolution(
    x: Value, filters: Value, a_zero: Value | None = None, b_zero: Value | None = None, **window: Any
) -> Value:
    return convolution(_factor(x, a_zero, 1), _factor(filters, b_zero, 0), **window)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    if any(wide_type(x.dtype).kind == "f" for x in (a, b, a_zero, b_zero)):  # The 8-bit floats.
        sums = matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))
    else:
        sums = cast(integer_matmul(a, b, a_zero, b_zero), np.float32)
    left, right, out = (
        cast(_for_matrices(sums, scale, axis), np.float32)
        for scale, axis in [(a_scale, -2), (b_scale, -1), (y_scale, -2)]
    )
    return saturated(sums * (left * right / out), _for_matrices(sums, y_zero, -2), y_zero.dtype)


@operator("QLinearConv", choices=AUTO_PADS)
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
    expect("bias", bias, filters.shape[:1])
    sums = integer_convolution(x, filters, a_zero, b_zero, **window)
    sums = cast(sums + per_channel(cast(bias, np.int32), x.rank) if bias is not None else sums, np.float32)
    factor = reshape(x_scale, ()) * beside(sums, w_scale, 1) / reshape(y_scale, ())
    return saturated(sums * factor, reshape(y_zero, ()), y_zero.dtype)
