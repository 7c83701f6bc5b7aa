"""The gamma function's logarithm and its derivatives, Hurwitz's zeta function, and the incomplete gamma functions."""

import math
from functools import partial
from typing import Any

import numpy as np

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.numerics import choose, elementwise, like, promoted
from lahar.graphs.formats.aten.operators.special.chebyshev import Series, mp
from lahar.graphs.formats.aten.registry import aten, lowers, prims

_LARGE = 8
_WITHOUT_ZEROS = Series(lambda v: mp.loggamma(mp.exp(v)) / (mp.expm1(v) * (mp.exp(v) - 2)), 0, math.log(_LARGE + 1))
_STIRLING = Series(lambda u: mp.loggamma(1 / u) + (1 / u - 0.5) * mp.log(u) + 1 / u, 0, 1 / _LARGE)
"""What log Γ(x) has beyond (x - ½) log x - x, as a function of 1 / x."""
_PSI = Series(lambda u: mp.digamma(1 / u) + mp.log(u), 0, 1)
_CURVATURE = Series(lambda s: (mp.expm1(s) - s) / s**2, -1, 1)


def _log_factorial(b: AtenBuilder, x: Any) -> Any:
    """log Γ(1 + x) for x ≥ 0. It keeps its digits at the zeros 0 and 1."""
    large = (x + 0.5) * (b.Log(x) - 1) + (_STIRLING(1 / x) + 0.5)
    return b.Where(x < _LARGE, x * (x - 1) * _WITHOUT_ZEROS(b.Log1p(x)) + 0, large)


@elementwise(aten.lgamma.default, prims.lgamma)
def lgamma(b: AtenBuilder, x: Any) -> Any:
    base = _log_factorial(b, b.Where(x < 1, abs(x), x - 1))
    reflected = -b.Log(b.Sin(math.pi * abs(x - b.Round(x))) / math.pi) - base
    return choose(b, (b.IsInf(x), math.inf), (x < 0, reflected), (x < 1, base - b.Log(x)), otherwise=base)


@elementwise(aten.digamma.default, prims.digamma)
def digamma(b: AtenBuilder, x: Any) -> Any:
    """Both sides of 0 follow from ψ(1 + |x|)."""
    base = b.Log1p(abs(x)) + _PSI(1 / (1 + abs(x)))
    reflected = b.Where(x == b.Round(x), math.nan, base - math.pi / b.Tan(math.pi * (x - b.Round(x))))
    return b.Where(x < 0, reflected, base - 1 / x)


def _hurwitz(b: AtenBuilder, s: Any, q: Any) -> Any:
    """ζ(s, q) for s > 1 and q > 0: some terms of the sum, and then as many of Euler and Maclaurin's for its tail."""
    count = 5 if s.dtype == np.float32 else 10
    end = q + count
    last = b.Pow(end, -s)
    total, term = b.Pow(end, 1 - s) / (s - 1) + last / 2, last * s / end
    for n in range(2, 2 * count + 1, 2):
        total = total + term * float(mp.bernoulli(n) / mp.factorial(n))
        term = term * (s + (n - 1)) / end * (s + n) / end
    for n in reversed(range(count)):
        total = total + b.Pow(q + n, -s)
    return total


@elementwise(aten.special_zeta, prims.zeta, operands=2)
def zeta(b: AtenBuilder, s: Any, q: Any) -> Any:
    """For q < 0, the terms before 0 are a difference of two more such sums. All three lie along a new axis."""
    starts = b.Where(q > 0, q, q - b.Floor(q)), b.Ceil(q) - q, 1 - q
    sums = _hurwitz(b, b.Unsqueeze(s, [-1]), b.Concat(*(b.Unsqueeze(x, [-1]) for x in starts), axis=-1))
    after, before, beyond = (b.Gather(sums, n, axis=-1) for n in range(3))
    across = b.Where(b.Mod(s, 2, fmod=1) == 0, after + before - beyond, after - before + beyond)
    cases = (s == 1, math.inf), ((s < 1) | (q == math.inf), math.nan), (q > 0, after), (q == b.Floor(q), math.inf)
    return choose(b, *cases, (s != b.Floor(s), math.nan), otherwise=across)


@lowers(aten.polygamma)
def polygamma(b: AtenBuilder, n: int, tensor: Tensor) -> Any:
    x = promoted(b, tensor)
    if n < 0:
        raise UnsupportedError("its order is negative")
    if n == 0:
        return digamma(b, x)
    if n > 1:
        return like(b, float((-1) ** (n + 1) * mp.factorial(n)), x) * zeta(b, like(b, n + 1, x), x)
    # PyTorch rounds the angle first, so its poles are finite.
    base, pole = _hurwitz(b, like(b, 2, x), b.Where(x < 0.5, 1 - x, x)), math.pi / b.Sin(math.pi * x)
    return b.Where(x < 0.5, pole * pole - base, base)


def _excess(b: AtenBuilder, s: Any) -> Any:
    """exp(s) - 1 - s."""
    return b.Where(abs(s) < 1, s * s * _CURVATURE(s), b.Expm1(s) - s)


def _near_zero(b: AtenBuilder, a: Any, x: Any, log_lead: Any) -> tuple[Any, Any]:
    """P and Q for x < 1, by the power series. `log_lead` is the logarithm of xᵃ / Γ(1 + a)."""
    total, lead = like(b, 0, x), b.Exp(log_lead)
    for n in range(11 if x.dtype == np.float32 else 19, 0, -1):
        total = (total + a / (a + n)) * x / -n
    return lead * (1 + total), -b.Expm1(log_lead) - lead * total


def _smaller_part(b: AtenBuilder, a: Any, x: Any, log_lead: Any) -> Any:
    """For x ≥ 1: P if x < a, and otherwise Q.

    With t = x eˢ, either is xᵃ e⁻ˣ / Γ(a) times the integral of exp((a - x) s - x (eˢ - 1 - s)) on one side of 0. That
    falls steadily, so Gauss and Legendre's rule takes the same few nodes whatever a is.
    """
    depth, count = (18, 32) if x.dtype == np.float32 else (38, 64)
    bound = b.Sqrt(2 * depth / x) + depth / x
    reach = b.Min(depth / abs(x - a), b.Where(x < a, bound, b.Log1p(bound)))
    nodes, weights = np.polynomial.legendre.leggauss(count)
    s = b.Unsqueeze(b.Where(x < a, -reach, reach), [-1]) * ((nodes + 1) / 2)
    heights = b.Exp(b.Unsqueeze(a - x, [-1]) * s - b.Unsqueeze(x, [-1]) * _excess(b, s))
    ratio = b.Where(x < a / 2, b.Log(x / a), b.Log1p((x - a) / a))
    factor = b.Where(a < _LARGE, a * b.Exp(log_lead - x), b.Sqrt(a) * b.Exp(-a * _excess(b, ratio) - _STIRLING(1 / a)))
    return factor * reach * b.ReduceSum(heights * (weights / 2), [-1], keepdims=0)


def _incomplete(upper: bool, b: AtenBuilder, a: Any, x: Any) -> Any:
    log_lead = a * b.Log(x) - _log_factorial(b, a)
    smaller = _smaller_part(b, a, x, log_lead)
    return choose(
        b,
        ((a < 0) | (x < 0) | ((a == 0) & ~(x > 0)) | (b.IsInf(a) & b.IsInf(x)), math.nan),
        ((a == 0) | b.IsInf(x), float(not upper)),
        ((x == 0) | b.IsInf(a), float(upper)),
        (x < 1, _near_zero(b, a, x, log_lead)[upper]),
        (x >= a if upper else x < a, smaller),
        otherwise=1 - smaller,
    )


elementwise(aten.igamma, prims.igamma, operands=2)(partial(_incomplete, False))
elementwise(aten.igammac, prims.igammac, operands=2)(partial(_incomplete, True))
