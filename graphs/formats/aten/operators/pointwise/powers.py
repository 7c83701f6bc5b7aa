"""Powers, logarithms and trigonometry."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.numerics import (
    bits,
    choose,
    copy_sign,
    elementwise,
    is_float,
    like,
    one_layer,
    power_of_two,
    promoted,
    sign_bit,
)
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers, prims
from lahar.graphs.formats.aten.types import Number, is_symbolic

_EXACT_BITS = 6
"""A float is raised to a whole power of so many bits by multiplying, so that 10 ** 2 is not 100.00001."""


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
    elementwise(getattr(aten, _name.lower()).default, getattr(prims, _name.lower()))(partial(one_layer, _name))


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
