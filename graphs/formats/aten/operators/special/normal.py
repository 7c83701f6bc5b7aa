"""The error function's complement and inverse, which give the normal distribution's tails and quantiles."""

import math
from typing import Any

from lahar.graphs.formats.aten.builder import AtenBuilder
from lahar.graphs.formats.aten.numerics import choose, copy_sign, elementwise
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


def _inverse_erfc(log_tail: Any) -> Any:
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_tail, mp.sqrt(-log_tail))


_CENTRE = Series(lambda w: mp.erfinv(x := mp.sqrt(-mp.expm1(-w))) / x, 0, 4)
"""erfinv(x) / x, as a function of Giles's variable w = -log(1 - x²)."""
_TAILS = Series(lambda v: _inverse_erfc(-mp.exp(v)) / mp.exp(v / 2), math.log(4), math.log(750))


def _inverse_erf(b: AtenBuilder, x: Any, tail: Any) -> Any:
    """`tail` is 1 - |x|, which the caller may know better than x does."""
    depth = -b.Log(tail)
    far = b.Where(tail == 0, math.inf, b.Sqrt(depth) * _TAILS(b.Log(depth)))
    return b.Where(depth < 4, x * _CENTRE(depth - b.Log1p(abs(x))), copy_sign(b, far, x))


@elementwise(aten.erfinv.default, prims.erf_inv)
def erfinv(b: AtenBuilder, x: Any) -> Any:
    return _inverse_erf(b, x, 1 - abs(x))


@elementwise(aten.special_ndtri, prims.ndtri)
def ndtri(b: AtenBuilder, p: Any) -> Any:
    return math.sqrt(2) * _inverse_erf(b, 2 * p - 1, 2 * b.Min(p, 1 - p))
