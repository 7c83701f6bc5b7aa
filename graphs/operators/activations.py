"""Activation functions. None overflows on the way to a result that is in range."""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

from lahar.graphs.ir.values import Value, apply, cast, where
from lahar.graphs.operators.arithmetic import clip
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator

Attributes = ParamSpec("Attributes")
Activation = Callable[Concatenate[Value, Attributes], Value]

_APPROXIMATIONS = {"approximate": ("none", "tanh")}


def in_fp32(function: Activation[Attributes]) -> Activation[Attributes]:
    """Computes a function of fp16 in fp32, as onnxruntime does, so that its steps and attributes are not rounded."""

    @wraps(function)
    def wide(x: Value, /, *arguments: Attributes.args, **attributes: Attributes.kwargs) -> Value:
        return cast(function(widened(x), *arguments, **attributes), x.dtype)

    return wide


@operator("Relu")
def relu(x: Value) -> Value:
    return apply("maximum", x, 0)


@operator("LeakyRelu")
@in_fp32
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return where(x < 0, alpha * x, x)


@operator("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return where(x < 0, slope * x, x)


@operator("Elu")
@in_fp32
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, alpha * apply("expm1", x), x)


@operator("Selu")
@in_fp32
def selu(x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return gamma * elu(x, alpha=alpha)


@operator("Sigmoid")
@in_fp32
def sigmoid(x: Value) -> Value:
    small = apply("exp", -apply("absolute", x))
    return where(x < 0, small, 1) / (1 + small)


@operator("HardSigmoid")
@in_fp32
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(alpha * x + beta, 0, 1)


@operator("HardSwish")
@in_fp32
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Softsign")
@in_fp32
def softsign(x: Value) -> Value:
    return x / (1 + apply("absolute", x))


@operator("Softplus")
@in_fp32
def softplus(x: Value) -> Value:
    return relu(x) + apply("log1p", apply("exp", -apply("absolute", x)))


@operator("Gelu", choices=_APPROXIMATIONS)
@in_fp32
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


@operator("Celu")
@in_fp32
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return alpha * elu(x / alpha)


@operator("ThresholdedRelu")
@in_fp32
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


@operator("Shrink")
@in_fp32
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = x if x.dtype.kind == "f" else cast(x, "float64")
    return cast(where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, 0)), x.dtype)


@operator("Mish")
@in_fp32
def mish(x: Value) -> Value:
    return x * apply("tanh", softplus(x))


@operator("Swish")
@in_fp32
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * sigmoid(alpha * x)


@operator("SwiGLU")
def swish_gate(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return cast(swish(widened(gate), alpha=alpha) * widened(x), x.dtype)


@operator("GeGLU", choices=_APPROXIMATIONS)
def gelu_gate(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return cast(gelu(widened(gate), approximate=approximate) * widened(x), x.dtype)


def _affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return alpha * x + beta


def _scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * apply("tanh", beta * x)


def _parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * softplus(beta * x)


ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "Affine": _affine,
    "Clip": clip,
    "Elu": elu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": hard_swish,
    "LeakyRelu": leaky_relu,
    "ParametricSoftplus": _parametric_softplus,
    "Relu": relu,
    "ScaledTanh": _scaled_tanh,
    "Selu": selu,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": softsign,
    "Tanh": lambda x: apply("tanh", x),
    "ThresholdedRelu": thresholded_relu,
}
"""Those that a recurrent or a fused layer may name."""


def parameters_of(activation: str) -> list[str]:
    return list(inspect.signature(ACTIVATIONS[activation]).parameters)[1:]


def activate(activation: str, x: Value, *parameters: float) -> Value:
    return ACTIVATIONS[activation](x, **dict(zip(parameters_of(activation), parameters, strict=False)))
