"""Elementwise arithmetic, comparisons, logic and casts."""

from functools import partial, reduce

import numpy as np

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.operators.registry import operator
from lahar.graphs.primitives import DType, Map
from lahar.graphs.values import Operand, Value, apply, broadcast, broadcast_shapes, cast, evaluate, make, where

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


for _name in ("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Tanh", "Erf", "Floor", "Ceil"):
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


@operator("Not", since=1)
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
    if x.dtype.kind == "f":
        return apply("power", x, cast(y, x.dtype))
    # By squaring, which is exact. Past the sixth bit of the exponent, only 0, 1 and -1 have not overflowed.
    whole = cast(y, np.int64 if y.dtype.itemsize == 8 else np.int32)
    result, square = where(whole > 63, x * x, 1), x
    for bit in range(6):
        result, square = where((whole & 1 << bit) > 0, result * square, result), square * square
    exact = (whole >= 0) & apply("equal", cast(whole, y.dtype), y)
    return where(exact, result, cast(apply("power", cast(x, np.float32), cast(y, np.float32)), x.dtype))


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


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = onnx_dtype(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise GraphError(f"{x.dtype} and {dtype} differ in width")
    unsigned = np.dtype(f"u{dtype.itemsize}")
    bits = make(Map("reinterpret"), [x], x.shape, unsigned) if x.dtype.kind == "f" else cast(x, unsigned)
    return make(Map("reinterpret"), [bits], x.shape, dtype) if dtype.kind == "f" else cast(bits, dtype)


@operator("BitShift")
def bit_shift(x: Value, by: Value, *, direction: str) -> Value:
    return _binary(f"shift_{direction.lower()}", "iu", x, by)


@operator("BitwiseNot")
def bitwise_not(x: Value) -> Value:
    return apply("xor", x, -1)


@operator("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = _binary("fmod", "fiu", a, b)
    if fmod or a.dtype.kind == "u":
        return rest
    return where(
        ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, where(apply("equal", rest, 0), 0 * sign(b), rest)
    )


@operator("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (apply("equal", x, np.inf) & bool(detect_positive)) | (apply("equal", x, -np.inf) & bool(detect_negative))
