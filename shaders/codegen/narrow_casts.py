"""Casts between the bits of a narrow type, such as bfloat16, float8 or int4, and its wide type, in integer arithmetic.

They give what `ml_dtypes` gives: ties round to even, and a number that is too large becomes what infinity does.
"""

import numpy as np

from lahar.graphs.ir.dtypes import BFLOAT16, E8M0, DType, limits, storage_type, wide_type
from lahar.shaders.codegen.functions import convert, register_type
from lahar.shaders.spirv.assembler import F32, U32, Glsl, Op
from lahar.shaders.spirv.language import Var

INFINITY, NAN = 0x7F800000, 0x7FC00000
"""As the bits of a float32."""


def decode(code: Var, dtype: DType) -> Var:
    if (wide := wide_type(dtype)) != F32:
        spare = 32 - int(limits(dtype).bits)
        return code.reinterpreted(register_type(wide)) << spare >> spare
    return code.k.op(Op.Bitcast, F32, code << 16 if dtype == BFLOAT16 else _float32_bits(code, dtype))


def _float32_bits(code: Var, dtype: DType) -> Var:
    k, info = code.k, limits(dtype)
    if dtype == E8M0:  # It is an exponent alone, and its least value is a denormal in float32.
        return (code > 0).select((code < 255).select(code << 23, NAN), 1 << 22)
    size = code & (1 << info.bits - 1) - 1
    normal = (size << 23 - info.nmant) + (126 + info.minexp << 23)
    denormal = k.op(Op.Bitcast, U32, convert(size, F32) * float(info.smallest_subnormal))
    bits: Var = (size < 1 << info.nmant).select(denormal, normal) | code >> info.bits - 1 << 31
    values = np.arange(1 << info.bits, dtype=np.uint8).view(dtype).astype(F32)
    for odd in np.flatnonzero(~np.isfinite(values)).tolist():
        bits = (~code.equals(odd)).select(bits, int(values[odd].view(U32)))
    return bits


def encode(x: Var, dtype: DType) -> Var:
    k, info = x.k, limits(dtype)
    if wide_type(dtype) != F32:
        return x.reinterpreted(U32) & (1 << int(info.bits)) - 1
    bits = k.op(Op.Bitcast, U32, x)
    if dtype == E8M0:  # Cast rounds to it in several ways, and does that itself. Only powers of two come here.
        return bits >> 23 & 255

    @np.errstate(all="ignore")
    def code_of(number: float) -> int:
        return int(np.array(number, F32).astype(dtype).view(storage_type(dtype)))

    def signed(number: float) -> Var:
        return negative.select(k.constant(code_of(-number), U32), code_of(number))

    size, negative, dropped = bits & 0x7FFFFFFF, bits >> 31 > 0, 23 - info.nmant
    code = (size + ((1 << dropped - 1) - 1) + (size >> dropped & 1) >> dropped) - (126 + info.minexp << info.nmant)
    if dtype != BFLOAT16:
        denormal = convert((x.call(Glsl.FAbs) * (1 / float(info.smallest_subnormal))).call(Glsl.RoundEven), U32)
        code = (size < 127 + info.minexp << 23).select(denormal, code)
    finite = code.equals(0).select(signed(0.0), code | bits >> 31 << info.bits - 1)
    return (size > INFINITY).select(signed(np.nan), (code > code_of(info.max)).select(signed(np.inf), finite))
