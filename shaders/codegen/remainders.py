"""Remainders of floats of any size: `fmod`, and what whole quarter turns leave of an angle.

A large quotient has more digits than a float holds, so both work on the significand as an integer. Neither needs a
fused multiply-add, which Vulkan does not promise, or a loop, which would count against Mesa 22's limit.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from lahar.shaders.spirv.assembler import F32, I32, U32, Glsl, Op
from lahar.shaders.spirv.language import Var

SMALL_ANGLE = 6400.0
"""Up to this angle, the number of quarter turns fits in 12 bits."""

HALF_PI = (1.5703125, 4.837512969970703e-4, 7.549533620476723e-8, 2.5633440682570896e-12)
"""Parts that add up to π/2. All but the last have 12 bits, so their products with such a number are exact."""

TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB >> 26
"""2/π, times 2¹⁹⁸."""


def quarter_turns(x: Var) -> list[Var]:
    """Splits a float32 angle into quarter turns, whose lowest two bits are right, and a rest within about ±π/4."""
    (turns, whole), rest, size = _nearest(x * (2 / math.pi)), x, x.call(Glsl.FAbs)
    for part in HALF_PI:  # Cody and Waite's method. It makes an infinity NaN.
        rest = x.k.exact(whole.call(Glsl.Fma, -part, rest))
    usual = turns, rest
    return _rare_branch((size > SMALL_ANGLE) & (size < math.inf), lambda: _payne_hanek(x), usual)


def _payne_hanek(x: Var) -> list[Var]:
    """Multiplies the significand by the 96 bits of 2/π that matter. Those before them would give whole turns.

    The product's two highest words are the quarter turns in fixed point, with 62 bits after the point.
    """
    k, bits = x.k, x.k.op(Op.Bitcast, U32, x)
    significand, shift = bits & 0x7FFFFF | 0x800000, 254 - (bits >> 23 & 255)
    words = [k.constant(TWO_OVER_PI >> 32 * n & 0xFFFFFFFF, U32) for n in range(7)]
    for step in (2, 1):
        words = [((shift & 32 * step) > 0).select(high, low) for low, high in zip(words, words[step:], strict=False)]
    least, middle, most = (low >> (shift & 31) | high << 1 << (31 - (shift & 31)) for low, high in pairwise(words))

    low = significand * middle + _high_product(significand, least)
    carry = (low < significand * middle).select(k.constant(1, U32), 0)
    high = (significand * most + _high_product(significand, middle) + carry).reinterpreted(I32)
    turns, fraction = high + (1 << 29) >> 30, high << 2 >> 2
    rest = (k.op(Op.ConvertSToF, F32, fraction) + k.op(Op.ConvertUToF, F32, low) * 2.0**-32) * (math.pi * 2.0**-31)
    return [(x < 0).select(-each, each) for each in (turns, rest)]


def _high_product(a: Var, b: Var) -> Var:
    k, word = a.k, a.k.module.scalar(U32)
    return k.part(k.pure(Op.UMulExtended, k.module.type(Op.TypeStruct, word, word), a.id, b.id), 1, U32)


def fmod(a: Var, b: Var, divide: Callable[[Var, Var], Var]) -> Var:
    """Computes C's fmod exactly, for denormals too. With a = m·2ⁱ and b = n·2ʲ, that is (m·2ⁱ⁻ʲ mod n)·2ʲ."""
    k, limits, integer = a.k, np.finfo(a.dtype), np.dtype(f"i{a.dtype.itemsize}")
    digits, unsigned = int(limits.nmant), (1 << limits.bits - 1) - 1
    sizes = [k.op(Op.Bitcast, integer, x) & unsigned for x in (a, b)]
    above, below = ((size >> digits > 0).select((size >> digits) - 1, 0) for size in sizes)
    m, n = (size - (exponent << digits) for size, exponent in zip(sizes, (above, below), strict=True))
    gap = (below < above).select(above - below, 0)

    def real(x: Var) -> Var:
        return k.op(Op.ConvertSToF, a.dtype, x)

    reciprocal = divide(k.like(1, a), real(n))

    def times(x: Var, y: Var) -> Var:
        """Returns x·y modulo n, below about n/2 in size. The quotient x·y / n must be about a significand's size.

        The first estimate of that quotient is out by a few, so what it leaves is small though both its terms wrap.
        """
        rest = x * y - _nearest(real(x) * real(y) * (reciprocal * 0.125))[0] * (n << 3)
        return rest - _nearest(real(rest) * reciprocal)[0] * n

    def power_by_squaring() -> list[Var]:
        squarings = int(limits.nexp) - 4
        power = times(k.like(1, n) << (gap >> squarings), k.like(1, n))
        for bit in reversed(range(squarings)):
            power = times(power, power << (gap >> bit & 1))
        return [power]

    is_large = (gap > digits) | (sizes[1] < 1 << digits)
    (power,) = _rare_branch(is_large, power_by_squaring, [k.like(1, n) << (gap & limits.bits - 1)])
    rest = times(m, power)
    rest = (rest < 0).select(rest + n, rest)

    scaled = k.op(Op.Bitcast, integer, real(rest)) + (below + 1 - (int(limits.maxexp) - 1 + digits) << digits)
    size = (scaled < 1 << digits).select(rest << (below & limits.bits - 1), scaled)
    result = k.op(Op.Bitcast, a.dtype, (rest > 0).select(size, 0) | k.op(Op.Bitcast, integer, a) ^ sizes[0])
    infinity = unsigned >> digits << digits
    is_defined = (sizes[0] < infinity) & (sizes[1] > 0) & (sizes[1] <= infinity)
    return is_defined.select((sizes[0] < sizes[1]).select(a, result), math.nan)


def _nearest(x: Var) -> tuple[Var, Var]:
    """Returns the nearest whole number, as an integer and as a float. It must be two bits shorter than a significand.

    Adding a large number pushes the fraction out, and is faster than lavapipe's conversion, which goes lane by lane.
    """
    k, integer = x.k, np.dtype(f"i{x.dtype.itemsize}")
    large = k.like(1.5 * 2.0 ** int(np.finfo(x.dtype).nmant), x)
    return k.op(Op.Bitcast, integer, x + large) - k.op(Op.Bitcast, integer, large), x + large - large


def _rare_branch(condition: Var, compute: Callable[[], Sequence[Var]], usual: Sequence[Var]) -> list[Var]:
    """Returns what `compute` gives where the condition holds, and else `usual`. It branches, unless prefetching."""
    k = condition.k
    if k.prefetched is not None:
        return list(map(condition.select, compute(), usual))

    def branch() -> list[Var]:
        cells = list(map(k.cell, usual))
        with k.when(condition):
            for cell, value in zip(cells, compute(), strict=True):
                cell.set(value)
        return [cell.get() for cell in cells]

    return k.once(("rare branch", condition.id, *(x.id for x in usual)), branch)
