"""The classical orthogonal polynomials. Their degree is data, so their recurrences are loops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder
from lahar.graphs.formats.aten.numerics import choose, elementwise, like
from lahar.graphs.formats.aten.registry import aten


def _degree(b: AtenBuilder, n: Any) -> Any:
    """PyTorch truncates a degree. One that int64 cannot hold counts as negative, and a negative one gives 0."""
    return b.cast(b.Where(abs(n) < 2.0**63, n, -1), np.int64)


def _recurrence(b: AtenBuilder, x: Any, n: Any, linear: Any, following: Callable[..., Any], unless: Any) -> Any:
    """From 1 and `linear`, `following(k, x, p, q)` gives degree k + 1 from p of degree k - 1 and q of degree k.

    The loop does not wait for an element where `unless` is true, or one that has become NaN.
    """

    def step(count: Any, going: Any, x: Any, n: Any, p: Any, q: Any) -> Any:
        r = b.Where(going, following(b.Cast(count + 1, to=x.dtype), x, p, q), q)
        return going & (count + 2 < n) & ~b.IsNaN(r), x, n, q, r

    carried = [(first, first.dtype, b.result.shape) for first in ((n > 1) & ~unless, x, n, like(b, 1, x), linear)]
    last = b.loop(None, step, *carried, while_first=True)[-1]
    return choose(b, (n < 0, 0), (n == 0, 1), otherwise=last)


def _alternating(b: AtenBuilder, n: Any, value: Any) -> Any:
    return b.Where(b.BitwiseAnd(n, 1) == 0, value, -value)


_KINDS: dict[str, tuple[Callable[[Any], Any], str, float, int, int]] = {
    "t": (lambda x: x, "Cos", 0, 0, 0),
    "u": (lambda x: x + x, "Sin", 1, 1, 1),
    "v": (lambda x: x + x - 1, "Cos", 0.5, 0, 2),
    "w": (lambda x: x + x + 1, "Sin", 0.5, 2, 0),
}
"""For each kind of Chebyshev's: the polynomial of degree 1; f and c in its form f((n + c) θ) / f(c θ), where x = cos θ;
and how much its size grows with each degree at 1 and at -1."""


def _chebyshev(kind: str, shifted: bool, b: AtenBuilder, x: Any, degree: Any) -> Any:
    linear, name, offset, at_one, at_minus_one = _KINDS[kind]
    x, n, wave = x + x - 1 if shifted else x, _degree(b, degree), getattr(b, name)
    count, angle = like(b, n, x), b.Acos(x)
    closed = choose(
        b,
        (x == 1, 1 + at_one * count),
        (x == -1, _alternating(b, n, 1 + at_minus_one * count)),
        otherwise=wave((count + offset) * angle) / wave(offset * angle),
    )
    is_closed = (abs(x) <= 1) & (n > 16)
    return b.Where(is_closed, closed, _recurrence(b, x, n, linear(x), lambda k, x, p, q: (x + x) * q - p, is_closed))


for _kind in _KINDS:
    for _prefix in ("", "shifted_"):
        _operator = getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}")
        elementwise(_operator, operands=2)(partial(_chebyshev, _kind, bool(_prefix)))


def _hermite(scale: int, b: AtenBuilder, x: Any, degree: Any) -> Any:
    """PyTorch gives NaN past a degree at which most values have overflowed."""
    n = _degree(b, degree)
    too_high = n > (128 if x.dtype == np.float32 else 512)
    value = _recurrence(b, x, n, scale * x, lambda k, x, p, q: scale * x * q - scale * k * p, too_high)
    return b.Where(too_high, math.nan, value)


elementwise(aten.special_hermite_polynomial_h, operands=2)(partial(_hermite, 2))
elementwise(aten.special_hermite_polynomial_he, operands=2)(partial(_hermite, 1))


@elementwise(aten.special_laguerre_polynomial_l, operands=2)
def laguerre(b: AtenBuilder, x: Any, degree: Any) -> Any:
    def following(k: Any, x: Any, p: Any, q: Any) -> Any:
        return ((k + k + (1 - x)) * q - k * p) / (k + 1)

    return _recurrence(b, x, _degree(b, degree), 1 - x, following, x == 0)


@elementwise(aten.special_legendre_polynomial_p, operands=2)
def legendre(b: AtenBuilder, x: Any, degree: Any) -> Any:
    n = _degree(b, degree)
    value = _recurrence(b, x, n, x, lambda k, x, p, q: ((k + k + 1) * x * q - k * p) / (k + 1), abs(x) == 1)
    return b.Where((x == -1) & (n > 0), _alternating(b, n, like(b, 1, x)), value)
