"""Approximates smooth functions by Chebyshev series, which are fitted to mpmath's values when they are first needed.

So no table of coefficients is kept, and a series has just as many terms as its type's precision calls for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mpmath
import numpy as np

from lahar.graphs.ir.dtypes import Array

mp = mpmath.mp.clone()
"""A context of our own, since a program may set the precision of mpmath's."""
mp.dps = 25

_NODES = 40


@dataclass(frozen=True)
class Series:
    """A function from `low` to `high`. Its error is a few roundings of the largest value that it takes there."""

    function: Callable[[Any], Any]
    low: float
    high: float

    @cached_property
    def coefficients(self) -> Array:
        angles = [mp.pi * (n + 0.5) / _NODES for n in range(_NODES)]
        values = [
            self.function(self.low + (1 + mp.cos(angle)) / 2 * (mp.mpf(self.high) - self.low)) for angle in angles
        ]
        sums = [mp.fdot(values, [mp.cos(degree * angle) for angle in angles]) for degree in range(_NODES)]
        return np.array([float(total * (2 if degree else 1) / _NODES) for degree, total in enumerate(sums)])

    def __call__(self, x: Any) -> Any:
        """Adds the layers of Clenshaw's recurrence."""
        sizes = abs(self.coefficients)
        degree = np.flatnonzero(sizes > sizes.max() * np.finfo(x.dtype).eps / 16)[-1]
        first, *others, latest = self.coefficients[: degree + 1].tolist()
        twice, earlier = (x - (self.low + self.high) / 2) * (4 / (self.high - self.low)), 0.0
        for coefficient in reversed(others):
            latest, earlier = twice * latest + (coefficient - earlier), latest
        return twice * 0.5 * latest + (first - earlier)
