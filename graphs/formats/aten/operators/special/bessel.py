"""Bessel's functions of orders 0 and 1, and Airy's. Each is a series near 0, and further out a series in 1 / x."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from lahar.graphs.formats.aten.builder import AtenBuilder
from lahar.graphs.formats.aten.numerics import choose, elementwise
from lahar.graphs.formats.aten.operators.special.chebyshev import Series, mp
from lahar.graphs.formats.aten.registry import aten, prims


def _even(function: Callable[[Any], Any], end: float) -> Callable[[Any], Any]:
    """An even function, up to `end`."""
    series = Series(lambda square: function(mp.sqrt(square)), 0, end * end)
    return lambda x: series(x * x)


def _far(function: Callable[[Any], Any], start: float) -> Callable[[Any], Any]:
    """A function that has a limit at infinity, from `start` on."""
    series = Series(lambda u: function(start / u), 0, 1)
    return lambda x: series(start / x)


def _wave(function: Callable[[Any], Any], start: float) -> Callable[[AtenBuilder, Any], tuple[Any, Any]]:
    """The real and imaginary parts of a function that tends to a multiple of exp(ix), from `start` on."""
    amplitude = cache(lambda x: function(x) * mp.expj(-x))
    real, imaginary = _far(lambda x: amplitude(x).real, start), _far(lambda x: amplitude(x).imag, start)

    def parts(b: AtenBuilder, x: Any) -> tuple[Any, Any]:
        p, q, cosine, sine = real(x), imaginary(x), b.Cos(x), b.Sin(x)
        return p * cosine - q * sine, p * sine + q * cosine

    return parts


class _Order:
    """The functions of order n. Y and K are a multiple of log x times J or I, plus an even function over xⁿ."""

    def __init__(self, n: int) -> None:
        self._n, self._sign = n, (-1) ** (n + 1)
        j, y, i, k = (partial(function, n) for function in (mp.besselj, mp.bessely, mp.besseli, mp.besselk))
        self._j = _even(lambda x: j(x) / x**n, 4)
        self._y = _even(lambda x: (y(x) - 2 / mp.pi * mp.log(x / 2) * j(x)) * x**n, 4)
        self._hankel = _wave(lambda x: mp.hankel1(n, x) * mp.sqrt(x), 4)
        self._i = _even(lambda x: i(x) / x**n, 2)
        self._k = _even(lambda x: (k(x) - self._sign * mp.log(x / 2) * i(x)) * x**n, 2)
        self._scaled_i = Series(lambda x: i(x) * mp.exp(-x) / x**n, 0, 8)
        self._far_i = _far(lambda x: i(x) * mp.exp(-x) * mp.sqrt(x), 8)
        self._far_k = _far(lambda x: k(x) * mp.exp(x) * mp.sqrt(x), 2)

    def _times(self, value: Any, x: Any) -> Any:
        return value * x if self._n else value

    def _over(self, value: Any, x: Any) -> Any:
        return value / x if self._n else value

    def _mirrored(self, b: AtenBuilder, value: Any, x: Any) -> Any:
        return b.Where(x < 0, -value, value) if self._n else value

    def j(self, b: AtenBuilder, x: Any) -> Any:
        far = self._hankel(b, abs(x))[0] / b.Sqrt(abs(x))
        return b.Where(abs(x) < 4, self._times(self._j(x), x), self._mirrored(b, far, x))

    def y(self, b: AtenBuilder, x: Any) -> Any:
        near = self._over(self._y(x), x) + 2 / math.pi * b.Log(x / 2) * self._times(self._j(x), x)
        return choose(b, (x == 0, -math.inf), (x < 4, near), otherwise=self._hankel(b, x)[1] / b.Sqrt(x))

    def scaled_i(self, b: AtenBuilder, x: Any) -> Any:
        far = self._far_i(abs(x)) / b.Sqrt(abs(x))
        return b.Where(abs(x) < 8, self._times(self._scaled_i(abs(x)), x), self._mirrored(b, far, x))

    def i(self, b: AtenBuilder, x: Any) -> Any:
        return b.Exp(abs(x)) * self.scaled_i(b, x)

    def k(self, b: AtenBuilder, x: Any, *, scaled: bool = False) -> Any:
        near = self._over(self._k(x), x) + self._sign * b.Log(x / 2) * self._times(self._i(x), x)
        far = self._far_k(x) / b.Sqrt(x)
        near, far = (near * b.Exp(x), far) if scaled else (near, far * b.Exp(-x))
        return choose(b, (x == 0, math.inf), (x < 2, near), otherwise=far)


for _n in (0, 1):
    _order = _Order(_n)
    elementwise(getattr(aten, f"special_bessel_j{_n}"))(_order.j)
    elementwise(getattr(aten, f"special_bessel_y{_n}"))(_order.y)
    elementwise(getattr(aten, f"special_modified_bessel_i{_n}"), aten.special_i1 if _n else aten.i0)(_order.i)
    elementwise(getattr(aten, f"special_i{_n}e"))(_order.scaled_i)
    elementwise(getattr(aten, f"special_modified_bessel_k{_n}"))(_order.k)
    elementwise(getattr(aten, f"special_scaled_modified_bessel_k{_n}"))(partial(_order.k, scaled=True))


@elementwise(aten.special_spherical_bessel_j0, prims.spherical_bessel_j0)
def spherical_j0(b: AtenBuilder, x: Any) -> Any:
    return choose(b, (x == 0, 1), (b.IsInf(x), 0), otherwise=b.Sin(x) / x)


def _airy_argument(phase: Any) -> Any:
    return mp.cbrt(1.5 * phase) ** 2


_AIRY = Series(mp.airyai, -4, 1.5)
_AIRY_DECAY = _far(lambda z: mp.airyai(x := _airy_argument(z)) * mp.exp(z) * mp.root(x, 4), 1.2)
_AIRY_WAVE = _wave(lambda z: mp.mpc(mp.airyai(x := -_airy_argument(z)), -mp.airybi(x)) * mp.root(-x, 4), 5)


@elementwise(aten.special_airy_ai)
def airy(b: AtenBuilder, x: Any) -> Any:
    root = b.Sqrt(abs(x))
    phase = 2 * abs(x) * root / 3
    far = b.Where(x < 0, _AIRY_WAVE(b, phase)[0], _AIRY_DECAY(phase) * b.Exp(-phase)) / b.Sqrt(root)
    return choose(b, (b.IsInf(x), math.nan), ((x > -4) & (x < 1.5), _AIRY(x)), otherwise=far)
