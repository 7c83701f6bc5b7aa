"""Elements of 8 and 16 bits, as parts of 32-bit words. Every device can load and store those, four at a time."""

from collections.abc import Sequence
from functools import reduce

from lahar.graphs.primitives import DType
from lahar.shaders.functions import convert, from_halves, nearest_half, register_type, to_halves
from lahar.shaders.language import Var
from lahar.shaders.spirv import BOOL, F16, U32


def extract(word: Var, part: Var | int, dtype: DType) -> Var:
    bits = 8 * dtype.itemsize
    if dtype == F16:
        return from_halves(word, part) if isinstance(part, int) else from_halves(word >> part * bits, 0)
    number = word.viewed(U32 if dtype == BOOL else register_type(dtype)) << 32 - bits - part * bits >> 32 - bits
    return convert(number, register_type(dtype))


def pack(values: Sequence[Var], dtype: DType) -> Var:
    """A word with these as its lowest parts, and the others zero."""
    if dtype == F16:
        low, high = (*map(nearest_half, values), values[0].k.like(0, values[0]))[:2]
        return to_halves(low, high)
    bits = 8 * dtype.itemsize
    return reduce(Var.__or__, ((convert(x, U32) & (1 << bits) - 1) << bits * n for n, x in enumerate(values)))
