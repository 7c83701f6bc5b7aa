"""Layers with their neighbours fused in: a bias, a scale, a transpose or an activation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import matmul, move_axis, reshape
from lahar.graphs.ir.values import Value, cast
from lahar.graphs.operators.activations import ACTIVATIONS, activate, gelu, swish
from lahar.graphs.operators.linear import gemm
from lahar.graphs.operators.microsoft.domain import microsoft, wide_sum
from lahar.graphs.operators.operands import expect, expect_broadcast
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.windows import AUTO_PADS, convolution


@microsoft("Gelu")
@microsoft("BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    expect("bias", bias, x.shape[-1:])
    return cast(gelu(wide_sum(x, bias)), x.dtype)


@microsoft("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    expect("bias", bias, x.shape[-1:])
    return cast(gelu(wide_sum(x, bias), approximate="tanh"), x.dtype)


microsoft("QuickGelu")(partial(swish, alpha=1.702))


@microsoft("FusedMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = (move_axis(x, 0, -2) if moved else x for x, moved in [(a, transBatchA), (b, transBatchB)])
    if transA and b.rank == 1 < a.rank:  # Beside a vector, onnxruntime swaps the sizes and moves no element.
        a, transA = reshape(a, move_axis(a, -1, -2).shape), 0
    a, b = (move_axis(x, -1, -2) if moved and x.rank > 1 else x for x, moved in [(a, transA), (b, transB)])
    return matmul(a, b) if alpha == 1 else cast(alpha * matmul(widened(a), widened(b)), a.dtype)


@microsoft("FusedConv", choices={"activation": ACTIVATIONS, **AUTO_PADS})
def fused_convolution(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = convolution(x, filters, bias, **window)
    expect_broadcast("residual", residual, y.shape)
    y = y if residual is None else y + residual
    return activate(activation, y, *activation_params) if activation else y


@microsoft("FusedGemm", choices={"activation": ACTIVATIONS})
def fused_gemm(a: Value, b: Value, c: Value | None = None, *, activation: str = "", **attributes: Any) -> Value:
    keys = [f"activation_{key}" for key in ("alpha", "beta", "gamma")]
    parameters = [attributes.pop(key) for key in keys if key in attributes]
    y = gemm(a, b, c, **attributes)
    if y.dtype.kind != "f" and activation not in ("", "Relu"):
        raise GraphError(f"its activation, {activation}, does not take {y.dtype}")
    return activate(activation, y, *parameters) if activation else y
