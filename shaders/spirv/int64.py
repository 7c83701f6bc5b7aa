"""Emulates int64 on a device without it. Each is a vector of two 32-bit words, the low one first, as in memory.

Every instruction on such a type is replaced by instructions on words, so kernels are written as if the device had it.
"""

from functools import partial

from lahar.graphs.ir.dtypes import DType
from lahar.shaders.spirv.assembler import BOOL, I32, U32, U64, Glsl, Op
from lahar.shaders.spirv.language import Builder, Var

WORD_RANGE = 2.0**32

WORDWISE_OPS = {Op.Select, Op.BitwiseAnd, Op.BitwiseOr, Op.BitwiseXor, Op.Bitcast}
"""These instructions act on each word by itself, so they need no emulation."""

MASKING_OPS = {Op.BitwiseAnd, Op.BitwiseOr, Op.BitwiseXor, Op.ShiftRightLogical, Op.ShiftRightArithmetic, Op.UDiv}
"""With a constant, Mesa may turn these into a mask on one word and a join of the two (`Target.joins_words`)."""


class Int64Builder(Builder):
    """A builder that emulates 64-bit integers where the device lacks them, and leaves them alone elsewhere."""

    def op(self, op: Op, dtype: DType, *operands: Var) -> Var:
        if dtype.itemsize < 8 and operands[0].dtype.itemsize < 8:
            return self.native(op, dtype, *operands)
        if op not in WORDWISE_OPS and (self.module.is_emulated(dtype) or self.module.is_emulated(operands[0].dtype)):
            return _emulate(self, op, dtype, *operands)
        if op in MASKING_OPS and dtype.itemsize == 8 and not self.target.joins_words:
            never = self.push_constant("first") < 0  # The driver cannot know that, so it sees no constant.
            operands = tuple(never.select(self.like(3, x), x) for x in operands)
        return self.native(op, dtype, *operands)


def _emulate(k: Builder, op: Op, dtype: DType, x: Var, y: Var | None = None) -> Var:
    """Emits `op` on 64-bit operands as instructions on their words."""
    if y is None:
        return 0 - x if op is Op.SNegate else _convert(op, dtype, x)
    (low, high), (other_low, other_high), pair = _words(x), _words(y), partial(_pair, dtype)
    match op:
        case Op.IAdd:
            return pair(low + other_low, high + other_high + _carry(low + other_low < low))
        case Op.ISub:
            return pair(low - other_low, high - other_high - _carry(low < other_low))
        case Op.IMul:
            word = k.module.scalar(U32)
            both = k.pure(Op.UMulExtended, k.module.type(Op.TypeStruct, word, word), low.id, other_low.id)
            return pair(low * other_low, k.part(both, 1, U32) + low * other_high + high * other_low)
        case Op.UDiv:
            return _divide_unsigned(x, y)
        case Op.SDiv:
            magnitude = _divide_unsigned(_magnitude(x), _magnitude(y)).reinterpreted(dtype)
            return ((x < 0) ^ (y < 0)).select(-magnitude, magnitude)
        case Op.IEqual:
            return low.equals(other_low) & high.equals(other_high)
        case Op.SLessThan | Op.ULessThan:
            return k.op(op, BOOL, high, other_high) | (high.equals(other_high) & (low < other_low))
        case Op.SLessThanEqual | Op.ULessThanEqual:
            return ~(y < x)

    # What is left is a shift. Shifting a word by 32 is undefined, so bits that cross to the other move in two steps.
    shift, past_32 = other_low & 31, (other_low & 32) > 0
    if op is Op.ShiftLeftLogical:
        return past_32.select(
            pair(k.like(0, low), low << shift), pair(low << shift, high << shift | low >> 1 >> (31 - shift))
        )
    upper = k.op(op, U32, high, shift)
    fill = high.reinterpreted(I32) >> 31 if op is Op.ShiftRightArithmetic else k.like(0, low)
    return past_32.select(pair(upper, fill), pair(low >> shift | high << 1 << (31 - shift), upper))


def _words(x: Var) -> tuple[Var, Var]:
    return x.k.part(x.id, 0, U32), x.k.part(x.id, 1, U32)


def _pair(dtype: DType, low: Var, high: Var) -> Var:
    return low.k.native(Op.CompositeConstruct, dtype, low, high)


def _carry(condition: Var) -> Var:
    """Returns 1 where the condition holds and 0 elsewhere, as a carry or a borrow."""
    return condition.select(condition.k.constant(1, U32), 0)


def _magnitude(x: Var) -> Var:
    return (x < 0).select(-x, x).reinterpreted(U64)


def _divide_unsigned(x: Var, y: Var) -> Var:
    """Divides by shifting and subtracting, 4 bits in each iteration.

    As the dividend's bits shift out into the remainder, the quotient's bits shift in behind them.
    """
    k = x.k
    dividend, remainder = k.cell(x), k.cell(k.like(0, x))
    with k.loop(16):
        bits, rest = dividend.get(), remainder.get()
        for _ in range(4):
            rest = rest + rest | bits >> 63
            fits = y <= rest
            bits, rest = bits + bits | fits.select(k.like(1, x), 0), fits.select(rest - y, rest)
        dividend.set(bits)
        remainder.set(rest)
    return dividend.get()


def _convert(op: Op, dtype: DType, x: Var) -> Var:
    """Emits a conversion to or from an emulated integer. The last case is from a float."""
    k = x.k
    match op:
        case Op.SConvert | Op.UConvert if dtype.itemsize == 4:
            return _words(x)[0].reinterpreted(dtype)
        case Op.SConvert | Op.UConvert:
            return _pair(dtype, x, x >> 31 if op is Op.SConvert else k.like(0, x))
        case Op.ConvertUToF:
            low, high = (k.op(op, dtype, word) for word in _words(x))
            return high * WORD_RANGE + low
        case Op.ConvertSToF:
            magnitude = _convert(Op.ConvertUToF, dtype, _magnitude(x))
            return (x < 0).select(-magnitude, magnitude)
    high = (x.call(Glsl.FAbs) * (1 / WORD_RANGE)).call(Glsl.Floor)
    magnitude = _pair(
        dtype, *(k.op(Op.ConvertFToU, U32, word) for word in (x.call(Glsl.FAbs) - high * WORD_RANGE, high))
    )
    return (x < 0).select(-magnitude, magnitude)
