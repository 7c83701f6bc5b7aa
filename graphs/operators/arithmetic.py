"""Elementwise arithmetic, comparisons, logic and casts."""

from functools import partial, reduce

import numpy as np

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.operators.registry import operator
from lahar.graphs.primitives import DType
from lahar.graphs.values import Operand, Value, apply, broadcast, broadcast_shapes, cast, evaluate, where

ONNX_DTYPES = {
    number: np.dtype(name)
    for number, name in {
        1: "float32",
        2: "uint8",
        3: "int8",
        4: "uint16",
        5: "int16",
        6: "int32",
        7: "int64",
        9: "bool",
        10: "float16",
        11: "float64",
        12: "uint32",
        13: "uint64",
    }.items()
}


def onnx_dtype(number: int) -> DType:
    if number not in ONNX_DTYPES:
        raise UnsupportedError(f"ONNX's element type {number} is not supported")
    return ONNX_DTYPES[number]


def _unary(function: str, kinds: str, x: Value) -> Value:
    if x.dtype.kind not in kinds:
        raise GraphError(f"it does not take {x.dtype}")
    return apply(function, x)


def _binary(function: str, kinds: str, a: Value, b: Value) -> Value:
    if a.dtype.kind not in kinds:
        raise GraphError(f"it does not take {a.dtype}")
    return apply(function, a, b)


for _name in ("Exp", "Log", "Sqrt", "Tanh", "Erf", "Floor", "Ceil"):
    operator(_name)(partial(_unary, _name.lower(), "f"))
operator("Round")(partial(_unary, "rint", "f"))
operator("Neg")(partial(_unary, "negative", "fi"))
operator("Abs")(partial(_unary, "absolute", "fiu"))
operator("Add")(partial(_binary, "add", "fiu"))
operator("Sub")(partial(_binary, "subtract", "fiu"))
operator("Mul")(partial(_binary, "multiply", "fiu"))
operator("Div")(partial(_binary, "divide", "fiu"))
operator("Less")(partial(_binary, "less", "fiu"))
operator("LessOrEqual")(partial(_binary, "less_equal", "fiu"))
operator("Equal")(partial(_binary, "equal", "fiub"))
for _name in ("And", "Or", "Xor"):
    operator(_name)(partial(_binary, _name.lower(), "b"))
    operator(f"Bitwise{_name}")(partial(_binary, _name.lower(), "iu"))


@operator("Greater")
def greater(a: Value, b: Value) -> Value:
    return _binary("less", "fiu", b, a)


@operator("GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return _binary("less_equal", "fiu", b, a)


@operator("Not")
def logical_not(x: Value) -> Value:
    return apply("xor", x, True)


@operator("Where")
def choose(condition: Value, a: Value, b: Value) -> Value:
    if condition.dtype != bool:
        raise GraphError(f"its condition must be bool but is {condition.dtype}")
    return where(condition, a, b)


@operator("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@operator("Sign")
def sign(x: Value) -> Value:
    return where(x > 0, cast(x > 0, x.dtype), where(x < 0, -cast(x < 0, x.dtype), x))


@operator("IsNaN")
def is_nan(x: Value) -> Value:
    return logical_not(apply("equal", x, x))


@operator("Pow")
def power(x: Value, y: Value) -> Value:
    if y.folded and y.count == 1 and (exponent := evaluate(y).item()) in (1, 2, 3, 4):
        return broadcast(reduce(Value.__mul__, [x] * int(exponent)), broadcast_shapes(x.shape, y.shape))
    if x.dtype.kind != "f":
        raise UnsupportedError("an integer can be raised only to a constant power from 1 to 4")
    return apply("power", x, cast(y, x.dtype))


@operator("Sum")
def total(*terms: Value) -> Value:
    return reduce(Value.__add__, terms)


@operator("Mean")
def average(*terms: Value) -> Value:
    return total(*terms) / len(terms)


@operator("Max")
def maximum(*terms: Value) -> Value:
    return reduce(partial(apply, "maximum"), terms)


@operator("Min")
def minimum(*terms: Value) -> Value:
    return reduce(partial(apply, "minimum"), terms)


@operator("Clip")
def clip(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


@operator("Cast")
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two attributes concern only 8-bit floats."""
    return cast(x, onnx_dtype(to))


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, like.dtype)
