"""The error function's complement and inverse, which give the normal distribution's tails and quantiles."""

import math
from typing import Any

from lahar.graphs.formats.aten.builder import AtenBuilder
from lahar.graphs.formats.aten.numerics import choose, elementwise
from lahar.graphs.formats.aten.operators.special.chebyshev import Series, mp
from lahar.graphs.formats.aten.registry import aten, prims

_SCALED_TAIL = Series(lambda u: mp.erfc(3 / u - 3) * mp.exp((3 / u - 3) ** 2) / u, 0, 1)


def _scaled_tail(x: Any) -> Any:
    """erfcx(|x|)."""
    u = 3 / (abs(x) + 3)
    return u * _SCALED_TAIL(u)


@elementwise(aten.special_erfcx, prims.erfcx)
def erfcx(b: AtenBuilder, x: Any) -> Any:
    tail = _scaled_tail(x)
    return choose(b, (x < 0, 2 * b.Exp(x * x) - tail), (x == 0, 1), otherwise=tail)


@elementwise(aten.erfc.default, prims.erfc)
def erfc(b: AtenBuilder, x: Any) -> Any:
    tail = b.Exp(-x * x) * _scaled_tail(x)
    return choose(b, (x < 0, 2 - tail), (x == 0, 1), otherwise=tail)


def _slope(w: Any) -> Any:
    """erfinv(x) / x, where w = -log(1 - x²)."""
    x = mp.sqrt(-mp.expm1(-w))
    return mp.findroot(lambda y: mp.log(mp.erfc(y) * (1 + x)) + w, mp.sqrt(w)) / x


_CENTRE = Series(_slope, 0, 4)
_TAILS = Series(lambda v: _slope(mp.exp(v)) / mp.exp(v / 2), math.log(4), math.log(750))


def _inverse_erf(b: AtenBuilder, x: Any, room: Any) -> Any:
    """`room` is 1 - x², which the caller may know better than x does. The variable w is that of Giles's erfinv."""
    w = -b.Log(room)
    return x * choose(b, (w < 4, _CENTRE(w)), (w == math.inf, w), otherwise=b.Sqrt(w) * _TAILS(b.Log(w)))


@elementwise(aten.erfinv.default, prims.erf_inv)
def erfinv(b: AtenBuilder, x: Any) -> Any:
    return _inverse_erf(b, x, (1 - x) * (1 + x))


@elementwise(aten.special_ndtri, prims.ndtri)
def ndtri(b: AtenBuilder, p: Any) -> Any:
    return math.sqrt(2) * _inverse_erf(b, 2 * p - 1, 4 * p * (1 - p))
