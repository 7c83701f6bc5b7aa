"""64-bit integers for a device without them: each is a vector of two words, the low one first, as in memory.

The builder sends every instruction on such a type here, so kernels are written as if the device had it.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from lahar.graphs.primitives import DType
from lahar.shaders.spirv import BOOL, I32, U32, U64, Glsl, Op

if TYPE_CHECKING:
    from lahar.shaders.language import Builder, Var

WORD = 2.0**32

AS_VECTORS = {Op.Select, Op.BitwiseAnd, Op.BitwiseOr, Op.BitwiseXor, Op.Bitcast}
"""These mean the same on a pair."""


def emulate(k: Builder, op: Op, dtype: DType, x: Var, y: Var | None = None) -> Var:
    if y is None:
        return 0 - x if op is Op.SNegate else _convert(op, dtype, x)
    (low, high), (other_low, other_high), pair = _words(x), _words(y), partial(_pair, dtype)
    match op:
        case Op.IAdd:
            return pair(low + other_low, high + other_high + _flag(low + other_low < low))
        case Op.ISub:
            return pair(low - other_low, high - other_high - _flag(low < other_low))
        case Op.IMul:
            word = k.module.scalar(U32)
            both = k.pure(Op.UMulExtended, k.module.type(Op.TypeStruct, word, word), low.id, other_low.id)
            return pair(low * other_low, k.part(both, 1, U32) + low * other_high + high * other_low)
        case Op.UDiv:
            return _quotient(x, y)
        case Op.SDiv:
            size = _quotient(_magnitude(x), _magnitude(y)).viewed(dtype)
            return ((x < 0) ^ (y < 0)).select(-size, size)
        case Op.IEqual:
            return low.equals(other_low) & high.equals(other_high)
        case Op.SLessThan | Op.ULessThan:
            return k.op(op, BOOL, high, other_high) | (high.equals(other_high) & (low < other_low))
        case Op.SLessThanEqual | Op.ULessThanEqual:
            return ~(y < x)

    # A word may be shifted by 31 at most, so what crosses to the other moves in two steps.
    by, far = other_low & 31, (other_low & 32) > 0
    if op is Op.ShiftLeftLogical:
        return far.select(pair(k.like(0, low), low << by), pair(low << by, high << by | low >> 1 >> (31 - by)))
    upper, fill = k.op(op, U32, high, by), high.viewed(I32) >> 31 if op is Op.ShiftRightArithmetic else k.like(0, low)
    return far.select(pair(upper, fill), pair(low >> by | high << 1 << (31 - by), upper))


def _words(x: Var) -> tuple[Var, Var]:
    return x.k.part(x.id, 0, U32), x.k.part(x.id, 1, U32)


def _pair(dtype: DType, low: Var, high: Var) -> Var:
    return low.k.native(Op.CompositeConstruct, dtype, low, high)


def _flag(condition: Var) -> Var:
    return condition.select(condition.k.constant(1, U32), 0)


def _magnitude(x: Var) -> Var:
    return (x < 0).select(-x, x).viewed(U64)


def _quotient(x: Var, y: Var) -> Var:
    """Long division, without sign. The quotient's bits enter `x` as its own leave for the remainder."""
    k = x.k
    moving, remainder = k.cell(x), k.cell(k.like(0, x))
    with k.loop(16):
        bits, rest = moving.get(), remainder.get()
        for _ in range(4):
            rest = rest + rest | bits >> 63
            fits = y <= rest
            bits, rest = bits + bits | fits.select(k.like(1, x), 0), fits.select(rest - y, rest)
        moving.set(bits)
        remainder.set(rest)
    return moving.get()


def _convert(op: Op, dtype: DType, x: Var) -> Var:
    k = x.k
    match op:
        case Op.SConvert | Op.UConvert if dtype.itemsize == 4:
            return _words(x)[0].viewed(dtype)
        case Op.SConvert | Op.UConvert:
            return _pair(dtype, x, x >> 31 if op is Op.SConvert else k.like(0, x))
        case Op.ConvertUToF:
            low, high = (k.op(op, dtype, word) for word in _words(x))
            return high * WORD + low
        case Op.ConvertSToF:
            size = _convert(Op.ConvertUToF, dtype, _magnitude(x))
            return (x < 0).select(-size, size)
    high = (x.call(Glsl.FAbs) * (1 / WORD)).call(Glsl.Floor)
    size = _pair(dtype, *(k.op(Op.ConvertFToU, U32, word) for word in (x.call(Glsl.FAbs) - high * WORD, high)))
    return (x < 0).select(-size, size)
