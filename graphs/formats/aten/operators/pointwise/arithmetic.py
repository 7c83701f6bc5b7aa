"""Casts, arithmetic, signs and roundings."""

import math
from functools import partial
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.numerics import (
    bits,
    checked,
    choose,
    copy_sign,
    elementwise,
    fitting,
    in_result_type,
    is_float,
    like,
    one_layer,
    promoted,
    sign_bit,
    truncated,
)
from lahar.graphs.formats.aten.registry import aten, lowers, prims
from lahar.graphs.formats.aten.types import Number


@lowers(aten._to_copy, prims.convert_element_type)
def convert(b: AtenBuilder, x: Tensor, *dtype: Any, **options: Any) -> Any:
    return x


# Arithmetic


def _is_one(x: Tensor | Number) -> bool:
    return isinstance(x, int | float) and x == 1


def _scaled(b: AtenBuilder, x: Any, alpha: Number) -> Any:
    return x if _is_one(alpha) else x * promoted(b, fitting(b, alpha))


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
        return in_result_type("And", b, x, y)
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
    def euclid(count: Any, going: Any, x: Any, y: Any) -> Any:
        rest = b.Where(going, b.Mod(y, x, fmod=1), 0)
        return rest != 0, rest, b.Where(going, x, y)

    carried = [(first, first.dtype, b.result.shape) for first in (x != 0, abs(x), abs(y))]
    return b.loop(None, euclid, *carried, while_first=True)[2]


@elementwise(aten.lcm.default, operands=2)
def lcm(b: AtenBuilder, x: Any, y: Any) -> Any:
    divisor = gcd(b, x, y)
    return abs(x / b.Where(divisor == 0, 1, divisor) * y)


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
    return x if not is_float(x) else truncated(b, x) if op == "Trunc" else one_layer(op, b, x)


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
