"""Blocks of 32 values of k as eight words of signed bytes, and their integer dot products.

Codes are never moved within their word. A shift and a mask take every second 4-bit code of a word as four bytes, so the
activations are put in that order too:

    codes          7 6 5 4 3 2 1 0
    first word     . 6 . 4 . 2 . 0        meets activations 6, 4, 2 and 0
    second word    . 7 . 5 . 3 . 1        meets activations 7, 5, 3 and 1
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from lahar.graphs.ir.primitives import QuantizingMatMul
from lahar.shaders.codegen.functions import compute, convert, multiply_add
from lahar.shaders.spirv.assembler import F32, I32, U32, Glsl, Op
from lahar.shaders.spirv.language import Var

LEAST = QuantizingMatMul.LEAST
EACH_BYTE = 0x01010101
INFINITY, TWO_TO_23 = 0x7F800000, 0x4B000000
"""Infinity and 2²³, as the bits of a float32."""


class Activations(NamedTuple):
    words: Sequence[Var]
    scale: Var
    total: Var
    """The sum of the bytes."""


class Weights(NamedTuple):
    words: Sequence[Var]
    scale: Var
    zero: Var | int
    """The zero point: an `int` if all blocks have the same whole number, and otherwise this block's own float."""
    bits: int
    """The width of each code as it was stored, which sets the order of the codes in the words."""


def quantize(values: Sequence[Var], bits: int) -> Activations:
    """Rounds a block as `QuantizingMatMul` does, in the order that suits codes of so many bits."""
    k, each = values[0].k, 8 // bits
    largest = _largest_magnitude(values)
    size = k.op(Op.Bitcast, F32, largest.call(Glsl.SMax, k.op(Op.Bitcast, I32, k.constant(LEAST, F32))))
    factor = compute("divide", [k.like(127, size), size], F32)
    # Adding 2²³ rounds to a whole number, ties to even, and leaves that in the lowest bits.
    rounded = [k.op(Op.Bitcast, I32, x * factor + (2.0**23 + 128)) for x in values]
    runs = (rounded[start : start + 4 * each] for start in range(0, len(values), 4 * each))
    words = [_word(run[first::each]) for run in runs for first in range(each)]
    total = reduce(lambda total, word: multiply_add(word, k.index(EACH_BYTE), total), words, k.index(0))
    return Activations(words, (largest < INFINITY).select(size * (1 / 127), math.nan), total)


def _largest_magnitude(values: Sequence[Var]) -> Var:
    """Returns the bits of the largest magnitude. Floats are compared as integers, since their maximum may drop NaN.

    A signed comparison finds the largest positive float, and an unsigned one the largest negative float.
    """
    words = [x.k.op(Op.Bitcast, I32, x) for x in values]
    signed, unsigned = (
        reduce(lambda a, b: (a < b).select(b, a), [word.reinterpreted(dtype) for word in words]) for dtype in (I32, U32)
    )
    return signed.call(Glsl.SMax, unsigned & 0x7FFFFFFF)


def _word(rounded: Sequence[Var]) -> Var:
    """Packs four bytes, given as the bits of floats that are 2²³ + 128 + a byte. Only the first exponent is left in."""
    return reduce(lambda high, low: (high << 8) + low, reversed(rounded)) - TWO_TO_23 ^ 0x80 * EACH_BYTE


def unpack(packed: Sequence[Var], scale: Var, zero: Var | int, bits: int) -> Weights:
    """Unpacks a block of weights from the words of its unsigned codes, as they are stored."""
    if bits == 8:
        return Weights([word ^ 0x80 * EACH_BYTE for word in packed], scale, zero - 128, bits)
    mask = ((1 << bits) - 1) * EACH_BYTE
    words = [word.reinterpreted(U32) >> shift & mask for word in packed for shift in range(0, 8, bits)]
    return Weights(words, scale, zero, bits)


def add_product(a: Activations, b: Weights, total: Var) -> Var:
    """Adds the product of two blocks to a total.

    That takes eight dot products, a conversion and two float instructions, or three if the block has its own zero
    point.
    """
    whole = a.total * (-b.zero if isinstance(b.zero, int) else 0)
    for left, right in zip(a.words, b.words, strict=True):
        whole = multiply_add(left, right, whole)
    centred = convert(whole, F32)
    if not isinstance(b.zero, int):
        centred = multiply_add(convert(a.total, F32), -b.zero, centred)
    return multiply_add(centred, a.scale * b.scale, total)
