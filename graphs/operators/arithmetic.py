"""Elementwise arithmetic, comparisons, logic and casts."""

from functools import partial, reduce

import numpy as np

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.ir.constants import known_sizes
from lahar.graphs.ir.dtypes import BFLOAT16, E8M0, NARROW, DType, limits, wide_type
from lahar.graphs.ir.primitives import SizeData
from lahar.graphs.ir.values import (
    Operand,
    Value,
    apply,
    broadcast,
    broadcast_shapes,
    cast,
    evaluate,
    reinterpret,
    size_data,
    where,
)
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator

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
        16: "bfloat16",
        17: "float8_e4m3fn",
        18: "float8_e4m3fnuz",
        19: "float8_e5m2",
        20: "float8_e5m2fnuz",
        21: "uint4",
        22: "int4",
        23: "float4_e2m1fn",
        24: "float8_e8m0fnu",
        25: "uint2",
        26: "int2",
        27: "float6_e2m3fn",
        28: "float6_e3m2fn",
    }.items()
}

_ROUND_MODES = {"round_mode": ("up", "down", "nearest")}


def onnx_dtype(number: int) -> DType:
    if number not in ONNX_DTYPES:
        raise UnsupportedError(f"ONNX's element type {number} is not supported")
    return ONNX_DTYPES[number]


def _unary(function: str, x: Value) -> Value:
    return apply(function, x)


def _binary(function: str, a: Value, b: Value) -> Value:
    return apply(function, a, b)


for _name in ("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Tanh", "Erf", "Floor", "Ceil"):
    operator(_name)(partial(_unary, _name.lower()))
operator("Round")(partial(_unary, "rint"))
operator("Neg")(partial(_unary, "negative"))
operator("Abs")(partial(_unary, "absolute"))
operator("Add")(partial(_binary, "add"))
operator("Sub")(partial(_binary, "subtract"))
operator("Mul")(partial(_binary, "multiply"))
operator("Div")(partial(_binary, "divide"))
operator("Less")(partial(_binary, "less"))
operator("LessOrEqual")(partial(_binary, "less_equal"))
operator("Equal")(partial(_binary, "equal"))
for _name in ("And", "Or", "Xor"):
    operator(_name)(partial(_binary, _name.lower()))
    operator(f"Bitwise{_name}")(partial(_binary, _name.lower()))


@operator("Greater")
def greater(a: Value, b: Value) -> Value:
    return apply("less", b, a)


@operator("GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return apply("less_equal", b, a)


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
        product = cast(reduce(Value.__mul__, [widened(x)] * int(exponent)), x.dtype)
        return broadcast(product, broadcast_shapes(x.shape, y.shape))
    if x.dtype.kind == "f":
        return cast(apply("power", widened(x), cast(y, widened(x).dtype)), x.dtype)
    # By squaring, which is exact. Past the sixth bit of the exponent, only 0, 1 and -1 have not overflowed.
    whole = cast(y, np.int64 if y.dtype.itemsize == 8 else np.int32)
    result, square = where(whole > 63, x * x, 1), x
    for bit in range(6):
        result, square = where((whole & 1 << bit) > 0, result * square, result), square * square
    exact = (whole >= 0) & apply("equal", cast(whole, y.dtype), y)
    # A root is truncated, so it must not fall short of a whole number. Only a float exponent can take one.
    wide = np.float64 if y.dtype.kind == "f" and not (y.folded and (evaluate(y) % 1 == 0).all()) else np.float32
    return where(exact, result, cast(apply("power", cast(x, wide), cast(y, wide)), x.dtype))


@operator("Sum")
def total(*terms: Value) -> Value:
    return cast(reduce(Value.__add__, map(widened, terms)), terms[0].dtype)


@operator("Mean")
def average(*terms: Value) -> Value:
    return cast(total(*map(widened, terms)) / len(terms), terms[0].dtype)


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


def converted(x: Value, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """ONNX's cast. The last two arguments concern only floats of 8 bits or fewer."""
    if dtype in (x.dtype, BFLOAT16) or dtype not in NARROW or wide_type(dtype).kind != "f":
        return cast(x, dtype)
    x, largest = cast(x, np.float32), float(limits(dtype).max)
    if dtype != E8M0:
        return cast(clip(x, -largest, largest) if saturate else x, dtype)
    bits = reinterpret(x, np.uint32) & 0x7FFFFFFF
    exponent = apply("shift_right", bits + {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}[round_mode], 23)
    least, most = 1 << 22, 254 << 23  # The bits of its extremes, 2⁻¹²⁷ and 2¹²⁷.
    unfit = bits > 0x7F800000 if saturate else (bits < least) | (bits > most)
    return reinterpret(cast(where(unfit, 255, where(bits <= least, 0, clip(exponent, max=254))), np.uint8), E8M0)


@operator("Cast", choices=_ROUND_MODES)
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, onnx_dtype(to), saturate, round_mode)


@operator("CastLike", choices=_ROUND_MODES)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype, saturate, round_mode)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = onnx_dtype(to)
    if len({limits(each).bits if each in NARROW else 8 * each.itemsize for each in (x.dtype, dtype)}) > 1:
        raise GraphError(f"{x.dtype} and {dtype} differ in width")
    return reinterpret(x, dtype)


@operator("BitShift", choices={"direction": ("LEFT", "RIGHT")})
def bit_shift(x: Value, by: Value, *, direction: str) -> Value:
    return apply(f"shift_{direction.lower()}", x, by)


@operator("BitwiseNot")
def bitwise_not(x: Value) -> Value:
    return apply("xor", x, -1)


@operator("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = apply("fmod", a, b)
    if not fmod and isinstance(a.primitive, SizeData) and b.folded and b.count == 1 and (by := known_sizes(b)[0]) > 0:
        # The general case below would guard on whether the remainder is zero.
        return size_data([size - size // by * by for size in a.primitive.elements], rest.shape, a.dtype)
    if fmod or a.dtype.kind == "u":
        return rest
    return where(
        ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, where(apply("equal", rest, 0), 0 * sign(b), rest)
    )


@operator("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (apply("equal", x, np.inf) & bool(detect_positive)) | (apply("equal", x, -np.inf) & bool(detect_negative))
