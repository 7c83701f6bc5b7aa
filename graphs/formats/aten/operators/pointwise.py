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
    choose,
    common_type,
    copy_sign,
    elementwise,
    is_float,
    like,
    promoted,
    sign_bit,
    truncated,
)
from lahar.graphs.formats.aten.registry import aten, lowers, prims
from lahar.graphs.formats.aten.types import Number, is_symbolic


def _layer(op: str, b: AtenBuilder, *operands: Any) -> Any:
    return getattr(b, op)(*operands)


def _in_result_type(op: str, b: AtenBuilder, *operands: Tensor | Number) -> Any:
    """For an operator that rounds nothing, and so needs no wider type."""
    return _layer(op, b, *(b.cast(x, b.result.dtype) for x in operands))


@lowers(aten._to_copy, prims.convert_element_type)
def convert(b: AtenBuilder, x: Tensor, *dtype: Any, **options: Any) -> Any:
    return x


# Arithmetic


def _scaled(b: AtenBuilder, x: Any, alpha: Number) -> Any:
    return x if alpha == 1 else x * like(b, alpha, x)


@elementwise(aten.add.Tensor, aten.add.Scalar, prims.add, operands=2)
def add(b: AtenBuilder, x: Any, y: Any, alpha: Number = 1) -> Any:
    return x + _scaled(b, y, alpha)


@elementwise(aten.sub.Tensor, aten.sub.Scalar, prims.sub, operands=2)
def subtract(b: AtenBuilder, x: Any, y: Any, alpha: Number = 1) -> Any:
    return x - _scaled(b, y, alpha)


@elementwise(aten.rsub, operands=2)
def subtract_from(b: AtenBuilder, x: Any, y: Any, alpha: Number = 1) -> Any:
    return y - _scaled(b, x, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar, prims.mul)
def multiply(b: AtenBuilder, x: Tensor, y: Tensor | Number) -> Any:
    if b.result.dtype == bool:
        return _in_result_type("And", b, x, y)
    return x if isinstance(y, int | float) and y == 1 else promoted(b, x) * promoted(b, y)


@elementwise(aten.neg.default, prims.neg)
def negate(b: AtenBuilder, x: Any) -> Any:
    return 0 - x if x.dtype.kind == "u" else -x


@elementwise(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode, prims.div, operands=2)
def divide(b: AtenBuilder, x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    if not is_float(x):
        return x / _divisor(b, y)
    return x / y if rounding_mode is None else truncated(b, b.widened(b.cast(x / y, b.result.dtype)))


@elementwise(aten.floor_divide, operands=2)
def floor_divide(b: AtenBuilder, x: Any, y: Any) -> Any:
    """As Python's `//`, which for floats is the floor of the exact quotient and not of the rounded one."""
    rest = b.Mod(x, y := _divisor(b, y), fmod=1)
    borrow = like(b, _signs_differ(b, rest, y), x)
    if not is_float(x):
        return x / y - borrow
    quotient = (x - rest) / y - borrow
    whole = b.Floor(quotient)
    zero = copy_sign(b, like(b, 0, x), x / y)
    return choose(b, (y == 0, x / y), (quotient == 0, zero), (quotient - whole > 0.5, whole + 1), otherwise=whole)


@elementwise(aten.fmod.Tensor, aten.fmod.Scalar, prims.fmod, operands=2)
def fmod(b: AtenBuilder, x: Any, y: Any) -> Any:
    return b.Mod(x, _divisor(b, y), fmod=1)


@elementwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, prims.remainder, operands=2)
def remainder(b: AtenBuilder, x: Any, y: Any) -> Any:
    rest = fmod(b, x, y)
    return b.Where(_signs_differ(b, rest, y), rest + y, rest)


def _signs_differ(b: AtenBuilder, rest: Any, divisor: Any) -> Any:
    return (rest != 0) & b.Xor(rest < 0, divisor < 0)


def _divisor(b: AtenBuilder, y: Any) -> Any:
    return y


@lowers(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar, prims.pow)
def power(b: AtenBuilder, base: Tensor | Number, exponent: Tensor | Number) -> Any:
    x = promoted(b, base)
    if isinstance(exponent, Tensor) or is_symbolic(exponent):
        return (b.Pow if is_float(x) else partial(_integer_power, b))(x, promoted(b, exponent))
    if exponent == 0:
        return b.expand(like(b, 1, x), b.result.shape)
    if exponent in (-0.5, -1, -2) and is_float(x):
        return 1 / power(b, base, -exponent)
    if exponent in (1, 2, 3, 4) or (not is_float(x) and exponent > 0):
        return _repeated_product(x, int(exponent))
    if not is_float(x):
        raise UnsupportedError("an integer cannot be raised to a negative power")
    return b.Sqrt(x) if exponent == 0.5 else b.Pow(x, like(b, exponent, x))


def _repeated_product(x: Any, times: int) -> Any:
    if times == 1:
        return x
    even = _repeated_product(x * x, times // 2)
    return even * x if times % 2 else even


def _integer_power(b: AtenBuilder, x: Any, y: Any) -> Any:
    """By squaring, for every bit of the exponent, so that it wraps around as eager's does."""
    result, square = like(b, 1, x), x
    for bit in range(int(np.iinfo(y.dtype).max).bit_length()):
        result, square = b.Where(b.BitwiseAnd(y, 1 << bit) == 0, result, result * square), square * square
    return b.Where((y < 0) & (abs(x) != 1), 0, result)


for (
    _name
) in "Exp Expm1 Log Log1p Sqrt Reciprocal Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh".split():  # noqa: SIM905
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
    return b.Log(x) / math.log(base)


@elementwise(aten.atan2.default, prims.atan2, operands=2)
def atan2(b: AtenBuilder, y: Any, x: Any) -> Any:
    angle = b.Atan(choose(b, (y == 0, x * 0), (abs(x) == abs(y), 1), otherwise=abs(y / x)))
    angle = b.Where((y == 0) & b.IsInf(x), 0, angle)
    return copy_sign(b, b.Where(sign_bit(b, x), math.pi - angle, angle), y)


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
    is_ordering = relation not in (operator.eq, operator.ne)
    return relation(*(b.cast(each, np.int32) if dtype == bool and is_ordering else each for each in operands))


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


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: AtenBuilder, x: Tensor, mask: Tensor, value: Tensor | Number) -> Any:
    if isinstance(value, int | float) and math.isfinite(value) and x.dtype != bool:
        limits = (torch.finfo if is_float(x) else torch.iinfo)(x.fake.dtype)
        if not (limits.min or -limits.max) <= value <= limits.max:
            raise UnsupportedError(f"{value} does not fit in {x.dtype}")
    return where(b, mask, value, x)


lowers(aten.maximum.default, prims.maximum)(partial(_in_result_type, "Max"))
lowers(aten.minimum.default, prims.minimum)(partial(_in_result_type, "Min"))


def _ignoring_nan(op: str, b: AtenBuilder, x: Any, y: Any) -> Any:
    return choose(b, (x != x, y), (y != y, x), otherwise=_layer(op, b, x, y))


elementwise(aten.fmax.default, prims.fmax, operands=2)(partial(_ignoring_nan, "Max"))
elementwise(aten.fmin.default, prims.fmin, operands=2)(partial(_ignoring_nan, "Min"))


@lowers(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(b: AtenBuilder, x: Any, min: Tensor | Number = None, max: Tensor | Number = None) -> Any:
    x = x if min is None else _in_result_type("Max", b, x, min)
    return x if max is None else _in_result_type("Min", b, x, max)


lowers(aten.clamp_max.default, aten.clamp_max.Tensor)(partial(_in_result_type, "Min"))


# Logic and bits


def _bitwise(op: str, b: AtenBuilder, *operands: Tensor | Number) -> Any:
    """Logical operators too, whose result is always bool."""
    return _in_result_type(op if b.result.dtype == bool else f"Bitwise{op}", b, *operands)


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
