"""The circular and hyperbolic functions and their inverses, in forms that neither overflow nor cancel."""

import math
from collections.abc import Callable
from functools import partial

from lahar.graphs.ir.values import Value, apply, where
from lahar.graphs.operators.activations import in_fp32
from lahar.graphs.operators.registry import operator

_sqrt, _atan, _log1p = (partial(apply, function) for function in ("sqrt", "atan", "log1p"))


def _odd(of_size: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        result = of_size(apply("absolute", x))
        return where(x < 0, -result, where(x > 0, result, x))

    return function


def _half_exp(x: Value) -> Value:
    return apply("exp", x - math.log(2))


def _sinh(x: Value) -> Value:
    rise = apply("expm1", x)
    return where(x < 20, (rise + rise / (rise + 1)) / 2, _half_exp(x))


def _asinh(x: Value) -> Value:
    return where(x < 1e9, _log1p(x + x * x / (1 + _sqrt(1 + x * x))), apply("log", x) + math.log(2))


def _acosh(x: Value) -> Value:
    return where(x < 1e9, _log1p(x - 1 + _sqrt(x - 1) * _sqrt(x + 1)), apply("log", x) + math.log(2))


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "Sin": lambda x: apply("sin", x),
    "Cos": lambda x: apply("cos", x),
    "Tan": lambda x: apply("sin", x) / apply("cos", x),
    "Asin": lambda x: _atan(x / _sqrt((1 - x) * (1 + x))),
    "Acos": lambda x: 2 * _atan(_sqrt((1 - x) / (1 + x))),
    "Atan": lambda x: apply("atan", x),
    "Sinh": _odd(_sinh),
    "Cosh": lambda x: _half_exp(x) + _half_exp(-x),
    "Asinh": _odd(_asinh),
    "Acosh": _acosh,
    "Atanh": _odd(lambda x: _log1p(2 * x / (1 - x)) / 2),
}
for _name, _function in _FUNCTIONS.items():
    operator(_name)(in_fp32(_function))
