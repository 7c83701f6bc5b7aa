"""Packs and unpacks 8-bit and 16-bit elements (bool, int8, fp16 and so on) in 32-bit words.

Every device can load and store words, whereas 8-bit and 16-bit storage are optional features.
"""

from collections.abc import Sequence
from functools import reduce

from lahar.graphs.ir.dtypes import DType
from lahar.shaders.codegen.functions import convert, pack_fp16, register_type, round_to_fp16, unpack_fp16
from lahar.shaders.spirv.assembler import BOOL, F16, U32
from lahar.shaders.spirv.language import BitField, Var


def extract(word: Var, part: Var | int, dtype: DType) -> Var:
    """Unpacks element number `part` of a word, counted from the low end, and widens it to its register type."""
    bits = 8 * dtype.itemsize
    if dtype == F16:
        return unpack_fp16(word, part) if isinstance(part, int) else unpack_fp16(word >> part * bits, 0)
    number = word.reinterpreted(U32 if dtype == BOOL else register_type(dtype)) << 32 - bits - part * bits >> 32 - bits
    if dtype.kind == "u" and isinstance(part, int):
        word.k.bit_fields[number.id] = BitField(word, part * bits, bits)
    return convert(number, register_type(dtype))


def pack(values: Sequence[Var], dtype: DType) -> Var:
    """Packs the values into one word, from the low end. Any bits left over are zero."""
    if dtype == F16:
        low, high = (*map(round_to_fp16, values), values[0].k.like(0, values[0]))[:2]
        return pack_fp16(low, high)
    bits = 8 * dtype.itemsize
    return reduce(Var.__or__, ((convert(x, U32) & (1 << bits) - 1) << bits * n for n, x in enumerate(values)))
