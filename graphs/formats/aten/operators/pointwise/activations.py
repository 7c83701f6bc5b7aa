"""Activation functions. Those that ONNX has stay whole, so that they fuse as they do in its models."""

from functools import partial
from typing import Any

from lahar.graphs.formats.aten.builder import AtenBuilder
from lahar.graphs.formats.aten.numerics import elementwise, like
from lahar.graphs.formats.aten.operators.pointwise.logic import clamp
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number


def _whole(op: str, b: AtenBuilder, x: Any, **attributes: Any) -> Any:
    return getattr(b, op)(x, **attributes)


for _name, _op in {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "gelu": "Gelu",
    "mish": "Mish",
    "hardswish": "HardSwish",
}.items():
    elementwise(getattr(aten, _name).default)(partial(_whole, _op))


@elementwise(aten.silu)
def silu(b: AtenBuilder, x: Any) -> Any:
    return x * b.Sigmoid(x)


@elementwise(aten.hardsigmoid)
def hard_sigmoid(b: AtenBuilder, x: Any) -> Any:
    return b.Clip(x + 3, 0, 6) / 6


@lowers(aten.hardtanh)
def hard_tanh(b: AtenBuilder, x: Any, min_val: Number = -1, max_val: Number = 1) -> Any:
    return clamp(b, x, min_val, max_val)


@elementwise(aten.leaky_relu)
def leaky_relu(b: AtenBuilder, x: Any, negative_slope: Number = 0.01) -> Any:
    return b.Where(x > 0, x, x * like(b, negative_slope, x))


@elementwise(aten.elu)
def elu(b: AtenBuilder, x: Any, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Any:
    def times(x: Any, factor: Number) -> Any:
        return x if factor == 1 else x * like(b, factor, x)

    return b.Where(x < 0, times(b.Expm1(times(x, input_scale)), alpha * scale), times(x, scale))


@elementwise(aten.softplus)
def softplus(b: AtenBuilder, x: Any, beta: Number = 1, threshold: Number = 20) -> Any:
    if beta == 1:
        return b.Where(x > like(b, threshold, x), x, b.Softplus(x))
    scaled = x * (factor := like(b, beta, x))
    return b.Where(scaled > like(b, threshold, x), x, b.Softplus(scaled) / factor)
