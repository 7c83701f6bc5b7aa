"""Elementwise arithmetic, comparisons, logic and casts."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np
import torch

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.numerics import (
    bits,
    checked,
    choose,
    common_type,
    copy_sign,
    elementwise,
    is_float,
    iterate,
    like,
    ordered,
    power_of_two,
    promoted,
    sign_bit,
    truncated,
)
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers, prims
from lahar.graphs.formats.aten.types import Number, is_symbolic
from lahar.graphs.model.builder import GraphBuilder

_EXACT_BITS = 6
"""A float is raised to a whole power of so many bits by multiplying, so that 10 ** 2 is not 100.00001."""


def _layer(op: str, b: AtenBuilder, *operands: Any) -> Any:
    return getattr(b, op)(*operands)


def _in_result_type(op: str, b: AtenBuilder, *operands: Tensor | Number) -> Any:
    """For an operator that rounds nothing, and so needs no wider type."""
    return _layer(op, b, *(b.cast(x, b.result.dtype) for x in operands))


@lowers(aten._to_copy, prims.convert_element_type)
def convert(b: AtenBuilder, x: Tensor, *dtype: Any, **options: Any) -> Any:
    return x


# Arithmetic


def _is_one(x: Tensor | Number) -> bool:
    return isinstance(x, int | float) and x == 1


def _scaled(b: AtenBuilder, x: Any, alpha: Number) -> Any:
    return x if _is_one(alpha) else x * promoted(b, _fitting(b, alpha))


@elementwise(aten.add.Tensor, aten.add.Scalar, prims.add, operands=2)
def add(b: AtenBuilder, x: Any, y: Any, alpha: Number = 1) -> Any:
    return x + _scaled(b, y, alpha)


@elementwise(aten.sub.Tensor, aten.sub.Scalar, prims.sub, operands=2)
def subtract(b: AtenBuilder, x: Any, y: Any, alpha: Number = 1) -> Any:
    return x - _scaled(b, y, alpha)


@elementwise(aten.rsub, operands=2)
def subtract_from(b: AtenBuilder, x: Any, y: Any, alpha: Number = 1) -> Any:
    return y - _scaled(b, x, alpha)


def _factor(b: AtenBuilder, y: Tensor | Number) -> Any:
    """As `promoted`, except that PyTorch does not round a single factor or divisor to a short float."""
    return b.widened(y) if is_float(b.result) and math.prod(getattr(y, "shape", ())) == 1 else promoted(b, y)


@lowers(aten.mul.Tensor, aten.mul.Scalar, prims.mul)
def multiply(b: AtenBuilder, x: Tensor, y: Tensor | Number) -> Any:
    if b.result.dtype == np.bool_:
        return _in_result_type("And", b, x, y)
    return x if _is_one(y) else promoted(b, x) * _factor(b, y)


@elementwise(aten.neg.default, prims.neg)
def negate(b: AtenBuilder, x: Any) -> Any:
    return 0 - x if x.dtype.kind == "u" else -x


@elementwise(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode, prims.div)
def divide(b: AtenBuilder, x: Any, divisor: Tensor | Number, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return floor_divide(b, x, divisor)
    quotient = x if _is_one(divisor) else x / _nonzero(b, _factor(b, divisor))
    return truncated(b, promoted(b, quotient)) if rounding_mode and is_float(x) else quotient


@elementwise(aten.floor_divide)
def floor_divide(b: AtenBuilder, x: Any, divisor: Tensor | Number) -> Any:
    """As Python's `//`, which for floats is the floor of the exact quotient and not of the rounded one."""
    y = _nonzero(b, _factor(b, divisor))
    rest = b.Mod(x, y, fmod=1)
    borrow = like(b, _signs_differ(b, rest, y), x)
    if not is_float(x):
        return x / y - borrow
    quotient = (x - rest) / y - borrow
    whole = b.Floor(quotient)
    zero = copy_sign(b, like(b, 0, x), x / y)
    return choose(b, (y == 0, x / y), (quotient == 0, zero), (quotient - whole > 0.5, whole + 1), otherwise=whole)


@elementwise(aten.fmod.Tensor, aten.fmod.Scalar, prims.fmod, operands=2)
def fmod(b: AtenBuilder, x: Any, y: Any) -> Any:
    return b.Mod(x, _nonzero(b, y), fmod=1)


@elementwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, prims.remainder, operands=2)
def remainder(b: AtenBuilder, x: Any, y: Any) -> Any:
    rest = fmod(b, x, y)
    return b.Where(_signs_differ(b, rest, y), rest + y, rest)


def _signs_differ(b: AtenBuilder, rest: Any, divisor: Any) -> Any:
    return (rest != 0) & b.Xor(rest < 0, divisor < 0)


def _nonzero(b: AtenBuilder, y: Any) -> Any:
    """Checks a divisor of integers, unless it is a constant."""
    given = b.node.args[1]
    is_safe = is_float(y) or (isinstance(given, int) and np.array(given).astype(y.dtype) != 0)
    return y if is_safe else checked(b, y, y == 0, "an integer is divided by zero")


@elementwise(aten.gcd.default, prims.gcd, operands=2)
def gcd(b: AtenBuilder, x: Any, y: Any) -> Any:
    def euclid(b: GraphBuilder, count: Any, going: Any, x: Any, y: Any) -> Any:
        rest = b.Where(going, b.Mod(y, x, fmod=1), 0)
        return rest != 0, rest, b.Where(going, x, y)

    return iterate(b, euclid, x != 0, abs(x), abs(y))[2]


@elementwise(aten.lcm.default, operands=2)
def lcm(b: AtenBuilder, x: Any, y: Any) -> Any:
    divisor = gcd(b, x, y)
    return abs(x / b.Where(divisor == 0, 1, divisor) * y)


@lowers(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar, prims.pow)
def power(b: AtenBuilder, base: Tensor | Number, exponent: Tensor | Number) -> Any:
    x = promoted(b, base)
    if isinstance(exponent, Tensor) or is_symbolic(exponent):
        return (_float_power if is_float(x) else _integer_power)(b, x, promoted(b, exponent))
    if exponent == 0:
        return b.full(b.result.shape, 1, x.dtype)
    if not is_float(x) and exponent < 0:
        raise UnsupportedError("an integer cannot be raised to a negative power")
    if not is_float(x) or exponent in range(1 << _EXACT_BITS):
        return _repeated_product(x, int(exponent))
    if exponent in (-0.5, -1, -2):
        return 1 / power(b, base, -exponent)
    if exponent == 0.5 and b.result.dtype == np.float16:  # Here PyTorch calls pow, which differs at -0 and -inf.
        return abs(b.Sqrt(b.Where(x == -math.inf, math.inf, x)))
    return b.Sqrt(x) if exponent == 0.5 else b.Pow(x, promoted(b, exponent))


@decomposes(aten.pow.Tensor_Scalar)
def _power_of_bools(x: Any, exponent: Number) -> Any:
    """PyTorch's tracing takes this for int64, though it is bool."""
    return x | (not exponent) if x.dtype == torch.bool and isinstance(exponent, bool) else NotImplemented


def _repeated_product(x: Any, times: int) -> Any:
    if times == 1:
        return x
    even = _repeated_product(x * x, times // 2)
    return even * x if times % 2 else even


def _by_squaring(b: AtenBuilder, x: Any, times: Any, bit_count: int) -> Any:
    result = like(b, 1, x)
    for bit in range(bit_count):
        result, x = b.Where(b.BitwiseAnd(times, 1 << bit) == 0, result, result * x), x * x
    return result


def _integer_power(b: AtenBuilder, x: Any, y: Any) -> Any:
    return b.Where((y < 0) & (abs(x) != 1), 0, _by_squaring(b, x, y, int(np.iinfo(y.dtype).max).bit_length()))


def _float_power(b: AtenBuilder, x: Any, y: Any) -> Any:
    times = b.cast(abs(y), np.int32)
    product = _by_squaring(b, x, times, _EXACT_BITS)
    is_whole = (abs(y) < 1 << _EXACT_BITS) & (b.Floor(y) == y)
    return b.Where(is_whole, b.Where(y < 0, 1 / product, product), b.Pow(x, y))


_UNARY = "Exp Expm1 Log Log1p Sqrt Reciprocal Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
for _name in _UNARY.split():
    elementwise(getattr(aten, _name.lower()).default, getattr(prims, _name.lower()))(partial(_layer, _name))


@elementwise(aten.rsqrt.default, prims.rsqrt)
def rsqrt(b: AtenBuilder, x: Any) -> Any:
    return 1 / b.Sqrt(x)


@elementwise(aten.log2.default, prims.log2)
def log2(b: AtenBuilder, x: Any) -> Any:
    return _logarithm(b, x, 2)


@elementwise(aten.log10.default, prims.log10)
def log10(b: AtenBuilder, x: Any) -> Any:
    return _logarithm(b, x, 10)


def _logarithm(b: AtenBuilder, x: Any, base: int) -> Any:
    """It is whole at each power of the base, and on the right side of that number nearby, for a floor's sake."""
    rough, limits = b.Log(x) / math.log(base), np.finfo(x.dtype)
    lowest, highest = (int(math.log(limit, base) - 1e-9) for limit in (limits.tiny, limits.max))
    whole = b.Where(b.IsNaN(rough), 0, b.Clip(b.Round(rough), lowest, highest))
    powers = np.array([float(base) ** n for n in range(lowest, highest + 1)], x.dtype)
    nearest = b.Gather(powers, b.cast(whole, np.int32) - lowest)
    return choose(b, (x > nearest, b.Max(rough, whole)), (x == nearest, whole), otherwise=b.Min(rough, whole))


@elementwise(aten.exp2.default, prims.exp2)
def exp2(b: AtenBuilder, x: Any) -> Any:
    whole = b.Round(x := b.Clip(x, -4096, 4096))
    return _times_power_of_two(b, b.Exp((x - whole) * math.log(2)), whole)


@lowers(aten.ldexp.Tensor)
def ldexp(b: AtenBuilder, x: Tensor, exponent: Tensor) -> Any:
    if is_float(x) and not is_float(exponent):
        return _times_power_of_two(b, promoted(b, x), b.widened(exponent))
    return promoted(b, x) * exp2(b, promoted(b, exponent))


def _times_power_of_two(b: AtenBuilder, x: Any, exponent: Any) -> Any:
    """In three steps, since the power alone may be out of range."""
    most = np.finfo(x.dtype).maxexp - 2
    for _ in range(3):
        part = b.Clip(exponent, -most, most)
        x, exponent = x * power_of_two(b, part, x.dtype), exponent - part
    return x


@elementwise(aten.frexp.Tensor, prims.frexp)
def frexp(b: AtenBuilder, x: Any) -> Any:
    """A denormal's bits, read as an integer and converted, are the same number with a higher exponent."""
    limits, word = np.finfo(x.dtype), bits(b, x)
    unit, size = 1 << limits.nmant, b.BitwiseAnd(word, np.iinfo(word.dtype).max)
    normal = b.Where(size < unit, bits(b, like(b, size, x)), size)
    exponent = normal / unit + limits.minexp - b.Where(size < unit, like(b, limits.nmant - limits.minexp, size), 0)
    fraction = b.BitCast(b.BitwiseAnd(normal, unit - 1) - limits.minexp * unit, to=x.dtype)
    is_ordinary = (size != 0) & (abs(x) < math.inf)
    return b.Where(is_ordinary, copy_sign(b, fraction, x), x), b.Where(is_ordinary, exponent, 0)


@elementwise(aten.hypot.default, prims.hypot, operands=2)
def hypot(b: AtenBuilder, x: Any, y: Any) -> Any:
    """A power of two keeps the squares in range, and rounds nothing."""
    size, far = b.Max(abs(x), abs(y)), 2.0 ** (np.finfo(x.dtype).maxexp // 3)
    scale = choose(b, (size > far, far**-2), (size < 1 / far, far**2), otherwise=like(b, 1, x))
    u, v = x * scale, y * scale
    return b.Where(b.IsInf(x) | b.IsInf(y), math.inf, b.Sqrt(u * u + v * v) / scale)


@elementwise(aten.atan2.default, prims.atan2, operands=2)
def atan2(b: AtenBuilder, y: Any, x: Any) -> Any:
    angle = b.Atan(choose(b, ((y == 0) & (x == 0), 0), (abs(x) == abs(y), 1), otherwise=abs(y / x)))
    return copy_sign(b, b.Where(sign_bit(b, x), math.pi - angle, angle), y)


@elementwise(aten.angle)
def phase(b: AtenBuilder, x: Any) -> Any:
    return b.Where(b.IsNaN(x), x, like(b, x < 0, x) * math.pi)


# Signs and roundings


@elementwise(aten.abs.default, prims.abs)
def absolute(b: AtenBuilder, x: Any) -> Any:
    return abs(x)


@elementwise(aten.sign.default, aten.sgn.default, prims.sign)
def sign(b: AtenBuilder, x: Any) -> Any:
    """Unlike ONNX's, it is 0 for NaN."""
    return like(b, x > 0, x) - like(b, x < 0, x)


@lowers(aten.signbit.default, prims.signbit)
def signbit(b: AtenBuilder, x: Tensor) -> Any:
    return sign_bit(b, x) if is_float(x) else b.cast(x, np.int64) < 0


elementwise(aten.copysign.Tensor, aten.copysign.Scalar, operands=2)(copy_sign)


def _rounded(op: str, b: AtenBuilder, x: Tensor) -> Any:
    return x if not is_float(x) else truncated(b, x) if op == "Trunc" else _layer(op, b, x)


for _name in ("Floor", "Ceil", "Round", "Trunc"):
    lowers(getattr(aten, _name.lower()).default, getattr(prims, _name.lower()))(partial(_rounded, _name))


@elementwise(aten.round.decimals)
def round_to(b: AtenBuilder, x: Any, decimals: int) -> Any:
    scale = 10.0 ** abs(decimals)
    return b.Round(x / scale) * scale if decimals < 0 else b.Round(x * scale) / scale


@lowers(aten.nextafter.default, prims.nextafter)
def next_after(b: AtenBuilder, start: Tensor, goal: Tensor) -> Any:
    x, y = b.cast(start, b.result.dtype), b.cast(goal, b.result.dtype)
    word, other = bits(b, x), bits(b, y)
    size, other_size = (b.BitwiseAnd(each, np.iinfo(word.dtype).max) for each in (word, other))
    shrinks = b.Xor(word < 0, other < 0) | (other_size < size)
    stepped = choose(b, (size == 0, other - other_size + 1), (shrinks, word - 1), otherwise=word + 1)
    is_reached = (word == other) | (b.BitwiseOr(size, other_size) == 0)
    return choose(b, (b.IsNaN(x), x), (b.IsNaN(y) | is_reached, y), otherwise=b.BitCast(stepped, to=x.dtype))


# Comparisons and choices


def _compare(relation: Any, b: AtenBuilder, x: Tensor | Number, y: Tensor | Number) -> Any:
    dtype = common_type(x, y)
    operands = [b.cast(each, dtype) for each in (x, y)]
    return relation(*(each if relation in (operator.eq, operator.ne) else ordered(b, each) for each in operands))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _operators = getattr(aten, _name).Tensor, getattr(aten, _name).Scalar, getattr(prims, _name)
    lowers(*_operators)(partial(_compare, getattr(operator, _name)))


@lowers(aten.isnan.default)
def is_nan(b: AtenBuilder, x: Tensor) -> Any:
    return x != x


@lowers(aten.isinf.default)
def is_infinite(b: AtenBuilder, x: Tensor) -> Any:
    return b.IsInf(x) if is_float(x) else x != x


@lowers(aten.where.self, prims.where)
def where(b: AtenBuilder, condition: Tensor, x: Tensor | Number, y: Tensor | Number) -> Any:
    return b.Where(b.cast(condition, bool), b.cast(x, b.result.dtype), b.cast(y, b.result.dtype))


def _fitting(b: AtenBuilder, x: Tensor | Number) -> Tensor | Number:
    """Refuses a number that is out of the result's range, for the operators in which PyTorch does."""
    if isinstance(x, int | float) and math.isfinite(x) and b.result.dtype != np.bool_:
        limits = (torch.finfo if is_float(b.result) else torch.iinfo)(b.result.fake.dtype)
        if not (limits.min or -limits.max) <= x <= limits.max:
            raise UnsupportedError(f"{x} does not fit in {b.result.dtype}")
    return x


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: AtenBuilder, x: Tensor, mask: Tensor, value: Tensor | Number) -> Any:
    return where(b, mask, _fitting(b, value), x)


lowers(aten.maximum.default, prims.maximum)(partial(_in_result_type, "Max"))
lowers(aten.minimum.default, prims.minimum)(partial(_in_result_type, "Min"))


def _ignoring_nan(op: str, b: AtenBuilder, x: Any, y: Any) -> Any:
    return choose(b, (x != x, y), (y != y, x), otherwise=_layer(op, b, x, y))


elementwise(aten.fmax.default, prims.fmax, operands=2)(partial(_ignoring_nan, "Max"))
elementwise(aten.fmin.default, prims.fmin, operands=2)(partial(_ignoring_nan, "Min"))


@lowers(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(b: AtenBuilder, x: Any, min: Tensor | Number = None, max: Tensor | Number = None) -> Any:
    x = x if min is None else _in_result_type("Max", b, x, _fitting(b, min))
    return x if max is None else _in_result_type("Min", b, x, _fitting(b, max))


@lowers(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(b: AtenBuilder, x: Tensor, max: Tensor | Number) -> Any:
    return clamp(b, x, max=max)


# Logic and bits


def _bitwise(op: str, b: AtenBuilder, *operands: Tensor | Number) -> Any:
    """Logical operators too, whose result is always bool."""
    return _in_result_type(op if b.result.dtype == np.bool_ else f"Bitwise{op}", b, *operands)


for _name in ("And", "Or", "Xor", "Not"):
    _bits, _logic = (f"{kind}_{_name.lower()}" for kind in ("bitwise", "logical"))
    lowers(getattr(aten, _bits), getattr(prims, _bits), getattr(aten, _logic))(partial(_bitwise, _name))


@elementwise(aten.bitwise_left_shift, aten.__lshift__.Tensor, aten.__lshift__.Scalar, prims.shift_left, operands=2)
def shift_left(b: AtenBuilder, x: Any, by: Any) -> Any:
    return b.BitShift(x, by, direction="LEFT")


@elementwise(
    aten.bitwise_right_shift, aten.__rshift__.Tensor, aten.__rshift__.Scalar, prims.shift_right_arithmetic, operands=2
)
def shift_right(b: AtenBuilder, x: Any, by: Any) -> Any:
    return b.BitShift(x, by, direction="RIGHT")
