"""Activation functions. None overflows on the way to a result that is in range."""

import math

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.facts import known
from lahar.graphs.operators.arithmetic import clip
from lahar.graphs.operators.registry import operator
from lahar.graphs.values import Value, apply, broadcast, constant, where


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
    return where(x < 0, alpha * (apply("exp", x) - 1), x)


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
    small = apply("exp", -apply("absolute", x))
    # 1 + small would round away most of a very small value, so there the logarithm's series takes over.
    return relu(x) + where(small < 0.01, small * (1 - small * (1 / 2 - small / 3)), apply("log", 1 + small))


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


@operator("Dropout")
def dropout(x: Value, ratio: object = None, training_mode: Value | None = None, *, seed: int = 0) -> list[Value]:
    if training_mode is not None and known(training_mode):
        raise UnsupportedError("training mode is not supported")
    return [x, broadcast(constant(True), x.shape)]
