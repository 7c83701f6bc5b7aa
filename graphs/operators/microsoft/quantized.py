"""What onnxruntime's quantisers write. A `QLinear` operator dequantises, computes in floats and quantises."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lahar.graphs.ir.arrays import arange, concat, gather, move_axis, reshape
from lahar.graphs.ir.values import Value, cast, where
from lahar.graphs.operators.activations import leaky_relu, sigmoid
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.microsoft.attention import attend_to_projections
from lahar.graphs.operators.microsoft.domain import microsoft, wide_sum
from lahar.graphs.operators.microsoft.norms import normalized_embeddings
from lahar.graphs.operators.norms import flattening_softmax, softmax
from lahar.graphs.operators.operands import expect, expect_broadcast, expect_single
from lahar.graphs.operators.quantization import (
    dequantize,
    dynamic_quantize,
    integer_matmul,
    quantize,
    saturated,
)
from lahar.graphs.operators.recurrent import DIRECTIONS, lstm
from lahar.graphs.operators.windows import AUTO_PADS, average_pool, global_average_pool


def _dequantized(x: Value, scale: Value, zero: Value | None) -> Value:
    """These operators have one scale and one zero point for a whole tensor."""
    expect_single("scale", scale)
    expect_single("zero point", zero)
    return dequantize(x, scale, zero)


def _quantized(x: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    """Without a zero point, the result has the type of the input `like`."""
    zero = None if zero is None else reshape(zero, ())
    return saturated(x / reshape(scale, ()), zero, like.dtype if zero is None else zero.dtype)


def _unary(
    function: Callable[..., Value],
    x: Value,
    scale: Value,
    zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    y = function(_dequantized(move_axis(x, -1, 1) if channels_last else x, scale, zero), **attributes)
    return _quantized(move_axis(y, 1, -1) if channels_last else y, y_scale, y_zero, x)


def _binary(
    function: Callable[[Value, Value], Value],
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Value:
    return _quantized(function(_dequantized(a, a_scale, a_zero), _dequantized(b, b_scale, b_zero)), y_scale, y_zero, a)


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    return (softmax if opset >= 13 else flattening_softmax)(x, axis=axis)


microsoft("QuantizeLinear")(quantize)
microsoft("DequantizeLinear")(dequantize)
microsoft("QLinearAdd")(partial(_binary, Value.__add__))
microsoft("QLinearMul")(partial(_binary, Value.__mul__))
microsoft("QLinearSigmoid")(partial(_unary, sigmoid))
microsoft("QLinearLeakyRelu")(partial(_unary, leaky_relu))
microsoft("QLinearSoftmax")(partial(_unary, _softmax))
microsoft("QLinearAveragePool", choices=AUTO_PADS)(partial(_unary, average_pool))
microsoft("QLinearGlobalAveragePool")(partial(_unary, global_average_pool))


@microsoft("QLinearWhere")
def quantized_where(condition: Value, *operands: Value) -> Value:
    return _binary(partial(where, condition), *operands)


@microsoft("QLinearConcat")
def quantized_concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    parts = [_dequantized(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _quantized(concat(parts, axis), y_scale, y_zero, y_zero)


@microsoft("QGemm")
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    expect("second input", b, (None, None))
    b = move_axis(b, 0, 1) if transB else b
    expect("b_scale", b_scale, (), [1], b.shape[1:])
    expect("first input", a, (None, None))
    sums = integer_matmul(move_axis(a, 0, 1) if transA else a, b, a_zero, b_zero)
    expect_broadcast("bias", bias, sums.shape)
    floats, factor = (
        cast(sums if bias is None else sums + cast(bias, np.int32), np.float32),
        alpha * reshape(a_scale, ()) * b_scale,
    )
    if y_scale is None:
        return floats * factor
    zero = None if y_zero is None else reshape(y_zero, ())
    return saturated(floats * (factor / reshape(y_scale, ())), zero, (a if zero is None else zero).dtype)


@microsoft("MatMulIntegerToFloat")
def integer_matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """The scales broadcast as those of the Mul layers that it stands for."""
    columns = b.shape[-1] if b.rank > 1 else 1
    expect("bias", bias, [columns], [1, columns])
    sums = cast(integer_matmul(a, b, a_zero, b_zero), np.float32)
    return cast(wide_sum(sums * (cast(a_scale, np.float32) * cast(b_scale, np.float32)), bias), a_scale.dtype)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize(a)
    return integer_matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@microsoft("QAttention", only={"do_rotary": 0, "past_present_share_buffer": 0})
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    mixed = integer_matmul_to_float(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    results = attend_to_projections(mixed, (), mask, past, None, num_heads, mask_filter_value, scale, unidirectional)
    return [cast(result, bias.dtype) for result in results]


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Value, segment_ids: Value | None, *inputs: Any, epsilon: float = 1e-12
) -> list[Value]:
    """Its other inputs are three tables, gamma, beta and the mask; then the scales of those five, and their zeros."""
    tensors, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    *tables, gamma, beta = zip(tensors, scales, zeros, strict=True)
    embeddings = [
        _dequantized(gather(table, checked(rows, table.shape[0], from_end=False), 0), scale, zero)
        for (table, scale, zero), rows in zip(tables, (ids, arange(ids.shape[1]), segment_ids), strict=True)
        if table is not None and rows is not None
    ]
    return normalized_embeddings(embeddings, _dequantized(*gamma), _dequantized(*beta), ids, mask, epsilon)[:2]


@microsoft("DynamicQuantizeLSTM", choices=DIRECTIONS)
def dynamic_quantize_lstm(x: Value, w: Value, r: Value, *inputs: Any, **attributes: Any) -> list[Value]:
    """Its other inputs are LSTM's five optional ones, and then a scale and a zero point for each of w and r.

    onnxruntime also rounds the hidden state to 8 bits at each time step, by a range that depends on how it has shared
    the batch among its threads. Here the hidden state keeps its precision.
    """

    def floats(codes: Value, scale: Value, zero: Value) -> Value:
        expect("weights", codes, [None] * 3)
        expect("scales", scale, codes.shape[:1], codes.shape[::2])
        expect("zero points", zero, codes.shape[:1], codes.shape[::2])
        scale, zero = (reshape(each, (codes.shape[0], 1, each.count // codes.shape[0])) for each in (scale, zero))
        return move_axis((cast(codes, np.float32) - cast(zero, np.float32)) * scale, 1, 2)

    w, r = floats(w, *inputs[5:7]), floats(r, *inputs[7:9])
    return lstm(dequantize(*dynamic_quantize(x)), w, r, *inputs[:5], **attributes)
