"""A bucket: a range of values for each free size, and interval arithmetic over it."""

from collections.abc import Mapping
from typing import TypeAlias

from lahar.graphs.ir.sizes import Atom, Division, Expression, Size, Sizes, Symbol

Interval: TypeAlias = tuple[int, int]
"""The least and the greatest value, both included."""


class Bucket(Sizes):
    """Stands in for `Sizes` where one plan is to serve many sizes. Calling a bucket gives a size's upper bound.

    The bounds are safe, but not tight for a size that both rises and falls with a symbol, such as n - n // 2.
    """

    def __init__(self, ranges: Mapping[Symbol, Interval]) -> None:
        super().__init__({symbol: high for symbol, (_, high) in ranges.items()})
        self.ranges = ranges
        self._bounds: dict[Expression, Interval] = {}

    @classmethod
    def of(cls, sizes: Sizes) -> "Bucket":
        """Returns the bucket that holds these sizes and no others."""
        return cls({symbol: (value, value) for symbol, value in sizes.values.items()})

    def __call__(self, size: Size) -> int:
        return size if isinstance(size, int) else self.bounds(size)[1]

    def simplified(self, size: Size) -> Size:
        """Returns a plain number if the size is the same throughout the bucket, and otherwise the size as it is."""
        low, high = self.bounds(size)
        return low if low == high else size

    def bounds(self, size: Size) -> Interval:
        if isinstance(size, int):
            return size, size
        if (known := self._bounds.get(size)) is None:
            lowest = highest = 0
            for atoms, coefficient in size.terms.items():
                low = high = coefficient
                for least, most in map(self.atom_bounds, atoms):
                    corners = low * least, low * most, high * least, high * most
                    low, high = min(corners), max(corners)
                lowest, highest = lowest + low, highest + high
            known = self._bounds[size] = lowest, highest
        return known

    def atom_bounds(self, atom: Atom) -> Interval:
        if isinstance(atom, Division):
            return _divided(self.bounds(atom.numerator), self.bounds(atom.divisor))[atom.remainder]
        assert isinstance(atom, Symbol)
        return self.ranges[atom]


def _divided(numerator: Interval, divisor: Interval) -> tuple[Interval, Interval]:
    """Returns bounds on the quotient and on the remainder. As in `Sizes`, a divisor of zero makes both zero."""
    (low, high), (least, most) = numerator, divisor
    if least == most == 0:
        return (0, 0), (0, 0)
    remainder = min(least + 1, 0), max(most - 1, 0)
    if least <= 0 <= most:
        largest = max(-low, high)
        return (-largest * (low < 0 or least < 0), largest), remainder
    quotients = [a // b for a in numerator for b in divisor]
    if least == most and len(set(quotients)) == 1:
        remainder = low % least, high % least
    return (min(quotients), max(quotients)), remainder
