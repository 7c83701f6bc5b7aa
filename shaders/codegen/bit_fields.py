"""Makes floats of the codes in a packed word, in two instructions each: no shift, and no conversion.

In a float between 2ⁿ and 2ⁿ⁺¹, one bit of the mantissa is worth exactly 1. If a code starts at that bit, the float is
2ⁿ plus the code. One `and` both picks the code and sets n, from a word whose exponent bits were all set beforehand:

    word | ones    s 11111111 ...dddd cccc bbbb aaaa
    mask           0 10010010 ...0000 0000 1111 0000
    result         0 10010010 ...0000 0000 bbbb 0000    = 2¹⁹ + b

Subtracting 2ⁿ is exact, and can take a constant zero point with it.
"""

import math

from lahar.graphs.ir.sizes import Size
from lahar.shaders.spirv.assembler import F32, Op
from lahar.shaders.spirv.language import BitField, Var

EXPONENT, ONE = 0x7F800000, 0x3F800000
"""The bits of a float's exponent, and those of 1.0."""


def extract_field(byte: Var, start: Size, width: int) -> Var:
    """Returns some bits of a byte as an unsigned integer, and notes in `k.bit_fields` where in a word they are."""
    k = byte.k
    code = byte >> k.index(start) & (1 << width) - 1
    if isinstance(start, int) and (field := k.bit_fields.get(byte.id)):
        k.bit_fields[code.id] = field._replace(start=field.start + start, width=width)
    return code


def as_float(code: Var, minus: int = 0) -> Var:
    """Converts a code that is in `k.bit_fields` to a float, less a zero point."""
    field = code.k.bit_fields[code.id]
    result = _emit(field := field._replace(zero=field.zero + minus), 0)
    code.k.bit_fields[result.id] = field
    return result


def times_power_of_two(x: Var, power: int) -> Var:
    """Multiplies by 2 ** power, which costs nothing if x came from `as_float`."""
    return _emit(field, power) if (field := x.k.bit_fields.get(x.id)) else x * 2.0**power


def _emit(field: BitField, power: int) -> Var:
    word, start, width, zero = field
    word, start = (word >> 16, start - 16) if start >= 16 else (word, start)  # A mantissa has only 23 bits.
    # Mesa would move a constant that it can see past each mask, which takes an instruction more for each code.
    ones, n = word.k.hidden_zero() | EXPONENT, 23 - start
    biased = (word | ones) & ((1 << width) - 1 << start | ONE + (n + power << 23))
    return word.k.op(Op.Bitcast, F32, biased) - math.ldexp((1 << n) + zero, power)
