"""Activation functions. None overflows on the way to a result that is in range."""

import math

from lahar.graphs.operators.arithmetic import clip
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.values import Value, apply, cast, where


@operator("Relu")
def relu(x: Value) -> Value:
    return apply("maximum", x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return where(x < 0, alpha * x, x)


@operator("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return where(x < 0, slope * x, x)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, alpha * apply("expm1", x), x)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return gamma * elu(x, alpha=alpha)


@operator("Sigmoid")
def sigmoid(x: Value) -> Value:
    small = apply("exp", -apply("absolute", x))
    return where(x < 0, small, 1) / (1 + small)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(alpha * x + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + apply("absolute", x))


@operator("Softplus")
def softplus(x: Value) -> Value:
    return relu(x) + apply("log1p", apply("exp", -apply("absolute", x)))


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    wide = widened(x)
    if approximate == "tanh":
        return cast(wide * sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide * wide * wide)), x.dtype)
    return cast(0.5 * wide * (1 + apply("erf", wide * math.sqrt(0.5))), x.dtype)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return cast(alpha * elu(widened(x) / alpha), x.dtype)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = x if x.dtype.kind == "f" else cast(x, "float64")
    return cast(where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, 0)), x.dtype)


@operator("Mish")
def mish(x: Value) -> Value:
    return x * apply("tanh", softplus(x))


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return cast(widened(x) * sigmoid(alpha * widened(x)), x.dtype)


@operator("SwiGLU")
def swish_gate(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return cast(swish(widened(gate), alpha=alpha) * widened(x), x.dtype)


@operator("GeGLU")
def gelu_gate(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return cast(gelu(widened(gate), approximate=approximate) * widened(x), x.dtype)
