"""The elementwise functions, right over the whole range where the shader's own are undefined or overflow."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

import numpy as np

from lahar.graphs.ir.dtypes import DType, Scalar, storage_type
from lahar.shaders.codegen.remainders import fmod, quarter_turns
from lahar.shaders.spirv.assembler import BOOL, F32, I32, PACKED_4X8, U32, Capability, Glsl, Op
from lahar.shaders.spirv.language import Builder, Var

SQRT_HALF_BITS = 0x3F3504F3


def register_type(dtype: DType) -> DType:
    """Returns the type in which a kernel holds an element. Types narrower than 32 bits exist only in memory."""
    dtype = storage_type(dtype)
    return dtype if dtype.itemsize >= 4 or dtype == BOOL else {"f": F32, "i": I32, "u": U32}[dtype.kind]


def convert(x: Var, dtype: DType) -> Var:
    k, kinds = x.k, x.dtype.kind + dtype.kind
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return ~x.equals(0)
    if x.dtype == BOOL:
        return x.select(k.constant(1, dtype), 0)
    if x.dtype == F32 and dtype in (I32, U32) and k.target.uniform_pointers:
        return _truncated(x, dtype)
    if (x.dtype, dtype) == (I32, F32):
        return k.once(("as float", x.id), lambda: k.op(Op.ConvertSToF, dtype, x))
    if "f" in kinds:
        by_kinds = {"ff": Op.FConvert, "fi": Op.ConvertFToS, "fu": Op.ConvertFToU, "if": Op.ConvertSToF}
        return k.op(by_kinds.get(kinds, Op.ConvertUToF), dtype, x)
    if x.dtype.itemsize == dtype.itemsize:
        return x.reinterpreted(dtype)
    if x.dtype == I32 and dtype.itemsize == 8:
        # Mesa 22 miscompiles a comparison of a sign-extended integer with a negative constant, so it must not see one.
        return k.op(Op.UConvert, dtype, x ^ 1 << 31) - (1 << 31)
    return k.op(Op.SConvert if x.dtype.kind == "i" else Op.UConvert, dtype, x)


def _truncated(x: Var, dtype: DType) -> Var:
    """Converts a float's whole part to an integer. From Mesa 26, lavapipe's own conversion goes one lane at a time.

    Adding 1.5 × 2²³ to a small number leaves it in the sum's lowest bits. That is done for each half of the word.
    A float past the type's range stops at its end, as on a GPU. The sums would otherwise lose even its sign.
    """
    least, most = np.iinfo(dtype).min, float(np.nextafter(np.float32(np.iinfo(dtype).max), np.float32(0)))
    x = (x > least).select(x, least)
    whole, magic = (x < most).select(x, most).call(Glsl.Trunc), 1.5 * 2.0**23
    high = whole * 2.0**-16 + magic
    low = whole - (high - magic) * 2.0**16 + magic
    high, low = (x.k.op(Op.Bitcast, I32, half) for half in (high, low))
    result = (high << 16) + low - int(np.float32(magic).view(I32))
    if dtype == I32:  # A sum of quantised products goes straight back. Unsigned bits would have another value there.
        x.k.once(("as float", result.id), lambda: whole + 0.0)
    return result.reinterpreted(dtype)


def wrap(x: Var, dtype: DType) -> Var:
    """Wraps a register's value into the range of a narrower integer type."""
    if dtype.kind not in "iu" or dtype.itemsize >= 4:
        return x
    spare = 32 - 8 * dtype.itemsize
    return x << spare >> spare


def round_to_fp16(x: Var) -> Var:
    """Rounds a float32 to the nearest float16, ties to even. A driver's own conversion may round either way."""
    rounded = x.k.once(("fp16", x.id), lambda: _rounded_to_fp16(x))
    return x.k.once(("fp16", rounded.id), lambda: rounded)


def _rounded_to_fp16(x: Var) -> Var:
    bits = x.k.op(Op.Bitcast, U32, x)
    normal = x.k.op(Op.Bitcast, F32, (bits + 0xFFF + ((bits / 0x2000) & 1)) & 0xFFFFE000)
    tiny = (x * 2.0**24).call(Glsl.RoundEven) * 2.0**-24
    return (_absolute(x) < 2.0**-14).select(tiny, (_absolute(x) < 65520).select(normal, x * math.inf))


def compute(function: str, inputs: Sequence[Var], dtype: DType) -> Var:
    """Emits one of `Map`'s functions. `dtype` is the type of the result in memory."""
    x = inputs[0]
    if function == "cast":
        through = I32 if x.dtype.kind == "f" and dtype.kind == "u" and dtype.itemsize < 4 else x.dtype
        x = wrap(convert(convert(x, through), register_type(dtype)), dtype)
        return round_to_fp16(x) if dtype == np.float16 else x
    if function == "reinterpret":
        if dtype.itemsize == 2:
            return pack_fp16(round_to_fp16(x), x.k.like(0, x)) if x.dtype == F32 else unpack_fp16(x, 0)
        return x.k.op(Op.Bitcast, dtype, x)
    if function in ("shift_left", "shift_right"):
        return wrap(_shift(x, inputs[1], 8 * dtype.itemsize, left=function == "shift_left"), dtype)
    if function in ("subtract", "multiply", "divide") and x.dtype.kind == "f":
        inputs = _hidden_identities(function, *inputs)
    return wrap(_FUNCTIONS[function](*inputs), dtype)


def _hidden_identities(function: str, a: Var, b: Var) -> list[Var]:
    """Hides a zero or a repeated operand from the driver's optimiser.

    Drivers take x * 0, 0 / x and x - x for 0, and x / 0 for anything, whatever they are told of NaN and infinity. So
    such an operand goes through a select on the number of the dispatch's first workgroup, which they cannot know is
    never negative.
    """
    k = a.k
    zeros = () if function == "subtract" else [k.constant(zero, a.dtype).id for zero in (0.0, -0.0)]
    suspects = a.id in zeros, b.id in zeros or (a.id == b.id and function != "multiply")
    return [
        (k.push_constant("first") < 0).select(k.like(3, x), x) if hide else x
        for x, hide in zip((a, b), suspects, strict=True)
    ]


def pack_fp16(low: Var, high: Var) -> Var:
    """Packs two floats, which must already be rounded to fp16, into one word."""
    (word, first), (other, second) = (low.k.fp16_sources.get(x.id, (x, None)) for x in (low, high))
    if (word.id, first, second) == (other.id, 0, 1):
        return word
    if low.k.target.packs_nonfinite:
        return _packed_by_driver(low, high)
    finite = [_absolute(x) < math.inf for x in (low, high)]
    word = _packed_by_driver(finite[0].select(low, 0), finite[1].select(high, 0))
    for x, done, shift in zip((low, high), finite, (0, 16), strict=True):
        infinity = x.k.op(Op.Bitcast, U32, x) >> 16 & 0xFC00
        word = done.select(word, word | _is_nan(x).select(infinity | 0x200, infinity) << shift)
    return word


def _packed_by_driver(low: Var, high: Var) -> Var:
    k = low.k
    return Var(k, _convert_fp16(k, Glsl.PackHalf2x16, k.module.scalar(U32), k.vector([low, high])), U32)


def unpack_fp16(word: Var, which: int) -> Var:
    k = word.k
    half = k.part(_convert_fp16(k, Glsl.UnpackHalf2x16, k.module.vector(F32, 2), word.id), which, F32)
    k.fp16_sources[half.id] = word, which
    return half


def where(condition: Var | None, x: Var, otherwise: Var | Scalar) -> Var:
    """Returns x if the condition holds or is None, and else `otherwise`.

    Two fp16 values of a word are zeroed at once.
    """
    if not condition:
        return x
    if x.id in x.k.fp16_sources and not isinstance(otherwise, Var) and repr(float(otherwise)) == "0.0":
        word, which = x.k.fp16_sources[x.id]
        return unpack_fp16(condition.select(word, 0), which)
    return condition.select(x, otherwise)


def multiply_add(a: Var, b: Var, total: Var) -> Var:
    """Adds one term of a matmul to a total.

    For integers, which are words of four signed bytes, that is a dot product.
    """
    if a.dtype.kind == "f":
        return a.call(Glsl.Fma, b, total)
    k = a.k
    k.module.capabilities |= {Capability.DotProduct, Capability.DotProductInput4x8BitPacked}
    return total + Var(k, k.pure(Op.SDot, k.module.scalar(I32), a.id, b.id, PACKED_4X8), I32)


def _convert_fp16(k: Builder, function: Glsl, type_: int, operand: int) -> int:
    if k.target.preserves_fp16_denormals:
        k.module.capabilities.add(Capability.DenormPreserve)
    return k.pure(Op.ExtInst, type_, k.module.glsl, function, operand)


def _shift(x: Var, by: Var, bits: int, *, left: bool) -> Var:
    """Shifts x. A shift by the type's width or more, or by a negative number, leaves only the sign."""
    fits = by.reinterpreted(np.dtype(f"u{by.dtype.itemsize}")) < bits
    if not left and x.dtype.kind == "i":
        return x >> fits.select(by, bits - 1)
    return fits.select(x << by if left else x >> by, 0)


def _is_nan(x: Var) -> Var:
    return x.k.op(Op.IsNan, BOOL, x)


def zero_if_nan(x: Var) -> Var:
    return _is_nan(x).select(x.k.like(0, x), x)


def maximum_of(a: Var, b: Var) -> Var:
    if a.dtype.kind == "f":
        return ((a < b) | _is_nan(b)).select(b, a)
    return a | b if a.dtype == BOOL else (a < b).select(b, a)


def minimum_of(a: Var, b: Var) -> Var:
    if a.dtype.kind == "f":
        return ((b < a) | _is_nan(b)).select(b, a)
    return a & b if a.dtype == BOOL else (b < a).select(b, a)


def _absolute(x: Var) -> Var:
    return x.call(Glsl.FAbs) if x.dtype.kind == "f" else (x < 0).select(-x, x)


def _divide(a: Var, b: Var) -> Var:
    if a.dtype.kind == "f":
        return a / b if a.k.target.divides_exactly else _corrected_quotient(a, b)
    # Division by 0, and of the lowest integer by -1, is undefined; a software driver may die of it.
    trivial = b.equals(0) | b.equals(-1) if a.dtype.kind == "i" else b.equals(0)
    return trivial.select(a * b, a / (~trivial).select(b, 1))


def _corrected_quotient(a: Var, b: Var) -> Var:
    """Divides on a GPU, whose approximate reciprocal puts 41 / 41 just below 1. A floor or a cast would show that.

    In float32 the significands are divided apart from the exponents, so nothing on the way overflows or is flushed.
    """
    if a.dtype != F32:
        refined = _refined_quotient(a, b)
        return (_absolute(refined) > 0).select(refined, a / b)
    k = a.k
    words = [k.op(Op.Bitcast, I32, x) for x in (a, b)]
    quotient = _refined_quotient(*(k.op(Op.Bitcast, F32, word & 0x807FFFFF | 0x3F800000) for word in words))
    bits = k.op(Op.Bitcast, I32, quotient)
    above, below, own = (word >> 23 & 255 for word in (*words, bits))
    normal = reduce(
        Var.__and__, ((exponent - 1).reinterpreted(U32) < 254 for exponent in (above, below, own + above - below))
    )
    return normal.select(k.op(Op.Bitcast, F32, bits + (above - below << 23)), a / b)


def _refined_quotient(a: Var, b: Var) -> Var:
    """Divides with one Newton step on the exact remainder. It is Dekker's, as Vulkan promises no fused multiply-add."""
    quotient, remainder = a / b, a
    for x, y in product(_halves(quotient), _halves(b)):
        remainder -= x * y
    return quotient + remainder / b


def _halves(x: Var) -> tuple[Var, Var]:
    """Splits x into two floats that add up to it, each with so few bits that the product of two such is exact."""
    spread = x * (2.0 ** (np.finfo(x.dtype).nmant // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high


def _rounded(x: Var, mode: Glsl) -> Var:
    """Rounds to a whole number.

    Lavapipe may leave a float64 past 2²⁴ as it is, so 2⁵² is added to drop the fraction.
    """
    if x.dtype.itemsize < 8:
        return x.call(mode)
    size = _absolute(x)
    whole = size + 2.0**52 - 2.0**52
    if mode is not Glsl.RoundEven:
        down, up = (size < whole).select(whole - 1, whole), (whole < size).select(whole + 1, whole)
        whole = down if mode is Glsl.Trunc else (x < 0 if mode is Glsl.Floor else x > 0).select(up, down)
    return ((size < 2.0**52) & (size > 0)).select((x < 0).select(whole * -1, whole), x)


def _fmod(a: Var, b: Var) -> Var:
    if a.dtype.kind == "f":
        return fmod(a, b, _divide)
    return (~b.equals(0)).select(a - _divide(a, b) * b, 0)


def _polynomial(x: Var, *coefficients: float) -> Var:
    """Evaluates a polynomial by Horner's rule. The coefficient of the highest power comes first."""
    result = x.k.like(coefficients[0], x)
    for coefficient in coefficients[1:]:
        result = result.call(Glsl.Fma, x, coefficient)
    return result


def _exp(x: Var) -> Var:
    return _is_nan(x).select(x, x.call(Glsl.Exp))


def _log(x: Var) -> Var:
    """Computes log(x) from a power of two and a factor between √½ and √2.

    Vulkan's own may have no right digit near 1.
    """
    k, bits = x.k, x.k.op(Op.Bitcast, I32, x)
    denormal = k.op(Op.Bitcast, I32, k.op(Op.ConvertSToF, F32, bits)) - (149 << 23)
    normal = (bits < 1 << 23).select(denormal, bits)
    exponent = normal - SQRT_HALF_BITS >> 23
    factor = k.op(Op.Bitcast, F32, normal - (exponent << 23))
    result = convert(exponent, F32).call(Glsl.Fma, math.log(2), _log_near_one(factor - 1, 9))
    odd = (bits << 1).equals(0).select(k.like(-math.inf, x), x.equals(math.inf).select(x, math.nan))
    return ((bits > 0) & (x < math.inf)).select(result, odd)


def _log_near_one(x: Var, degree: int) -> Var:
    """Computes log(1 + x), by the series of 2 atanh(x / (2 + x))."""
    twice = x / (1 + 0.5 * x)
    return twice * _polynomial(twice * twice, *(2.0 ** (1 - n) / n for n in range(degree, 0, -2)))


def _expm1(x: Var) -> Var:
    series = x * _polynomial(x, *(1 / math.factorial(n) for n in range(8, 0, -1)))
    return (_absolute(x) < 0.5).select(series, _exp(x) - 1)


def _log1p(x: Var) -> Var:
    return (_absolute(x) < 0.5).select(_log_near_one(x, 13), _log(1 + x))


def _sine(x: Var, quarters: int) -> Var:
    """Computes sin(x + quarters * π/2). Vulkan's own sine promises nothing beyond ±π."""
    turns, x = quarter_turns(x)
    sine, cosine = (
        _polynomial(x * x, *((-1) ** (n // 2) / math.factorial(n) for n in range(8 + odd, -1, -2))) for odd in (1, 0)
    )
    quadrant = turns + quarters
    result = (quadrant & 1).equals(0).select(x * sine, cosine)
    return (quadrant & 2).equals(0).select(result, -result)


def _atan(x: Var) -> Var:
    """Computes the arctangent by a series. Vulkan's own may be 4,096 units out in the last place."""
    large = _absolute(x) > 1
    t = large.select(1 / _absolute(x), _absolute(x))
    t = t / (1 + (1 + t * t).call(Glsl.Sqrt))
    angle = 2 * t * _polynomial(t * t, *((-1) ** (n // 2) / n for n in range(17, 0, -2)))
    angle = large.select(math.pi / 2 - angle, angle)
    return (_absolute(x) < 2.0**-12).select(x, (x < 0).select(-angle, angle))


def _sqrt(x: Var) -> Var:
    return (~(x < 0)).select(x.call(Glsl.Sqrt), math.nan)


def _tanh(x: Var) -> Var:
    small = _exp(-2 * _absolute(x))
    size = (1 - small) / (1 + small)
    series = x * _polynomial(x * x, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)
    return (_absolute(x) < 0.3).select(series, (x < 0).select(-size, size))


def _erf(x: Var) -> Var:
    """Computes erf by Abramowitz and Stegun's 7.1.26, within 1.5e-7.

    Near zero a series keeps the relative error small.
    """
    t = 1 / (1 + 0.3275911 * _absolute(x))
    tail = t * _polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
    size = 1 - tail * (-x * x).call(Glsl.Exp)
    series = x * _polynomial(x * x, *(2 / math.sqrt(math.pi) * c for c in (1 / 216, -1 / 42, 1 / 10, -1 / 3, 1)))
    return (_absolute(x) < 0.4).select(series, (x < 0).select(-size, size))


def _power(x: Var, y: Var) -> Var:
    whole = y.call(Glsl.Floor).equals(y)
    odd = whole & ~(y * 0.5).call(Glsl.Floor).equals(y * 0.5)
    size = _exp(y * _log(_absolute(x)))
    size = (y.equals(0) | (_absolute(x).equals(1) & (~_is_nan(y) | (x > 0)))).select(x.k.like(1, x), size)
    real = whole | ~(x < 0) | x.equals(-math.inf)
    return real.select((odd & (x.k.op(Op.Bitcast, I32, x) < 0)).select(size * -1, size), math.nan)


_FUNCTIONS: dict[str, Callable[..., Var]] = {
    "add": Var.__add__,
    "subtract": Var.__sub__,
    "multiply": Var.__mul__,
    "divide": _divide,
    "fmod": _fmod,
    "power": _power,
    "expm1": _expm1,
    "log1p": _log1p,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "atan": _atan,
    "maximum": maximum_of,
    "minimum": minimum_of,
    "negative": Var.__neg__,
    "absolute": _absolute,
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "tanh": _tanh,
    "erf": _erf,
    "floor": lambda x: _rounded(x, Glsl.Floor),
    "ceil": lambda x: _rounded(x, Glsl.Ceil),
    "rint": lambda x: _rounded(x, Glsl.RoundEven),
    "less": Var.__lt__,
    "less_equal": Var.__le__,
    "equal": Var.equals,
    "and": Var.__and__,
    "or": Var.__or__,
    "xor": Var.__xor__,
    "where": Var.select,
}
