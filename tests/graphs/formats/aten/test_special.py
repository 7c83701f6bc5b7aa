"""Special functions over their whole range. Eager mode is asked in float64, since its float32 loses digits too."""

import math

import mpmath
import pytest
import torch
from torch import special

from tests.api.torch.compiling import compiled
from tests.graphs.formats.aten.computing import assert_all_as_eager, cases, corners

WIDE = cases([(torch.float32, "host")], [torch.float64])


def named(names):
    return {name: getattr(special, name) for name in names.split()}


def spread(dtype, low, high, count=400):
    """Numbers of both signs, with sizes evenly spaced between two powers of ten."""
    sizes = torch.logspace(low, high, count, dtype=torch.float64).to(dtype)
    return torch.cat([sizes, -sizes, torch.tensor([0, 1, 2, -1, -2, math.inf, -math.inf, math.nan], dtype=dtype)])


@WIDE
def test_functions_that_keep_their_digits_however_small_they_get(dtype, device):
    functions = named(
        """erfc erfcx erfinv ndtri log_ndtr i0 i0e i1 i1e modified_bessel_k0 modified_bessel_k1
        scaled_modified_bessel_k0 scaled_modified_bessel_k1"""
    )
    x = torch.cat([spread(dtype, -30, 30), spread(dtype, -1, 1.9), 1 - spread(dtype, -7, -1, 50)])
    assert_all_as_eager(functions, x, reference=torch.float64, device=device)


NARROW = cases([(torch.float32, "host")], [])
"""For functions that eager mode gets right to fewer digits than float64 has. mpmath judges that type."""


@NARROW
def test_functions_with_zeros(dtype, device):
    functions = named("gammaln digamma bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0 airy_ai sinc")
    functions |= {f"polygamma {n}": lambda x, n=n: special.polygamma(n, x) for n in (2, 3, 7)}
    x = torch.cat([spread(dtype, -20, 0), spread(dtype, 0, 1.5)])
    assert_all_as_eager(functions, x, floor=0.5, reference=torch.float64, device=device)


@NARROW
def test_incomplete_gamma_functions(dtype, device):
    a = torch.cat([torch.logspace(-6, 7, 40), torch.tensor([0, -1, math.inf, math.nan])]).to(dtype)[:, None]
    x = torch.cat([a.T.expand(len(a), -1), a + a.sqrt() * torch.linspace(-4, 4, 17)], 1)
    assert_all_as_eager(named("gammainc gammaincc"), a, x, floor=1e-3, reference=torch.float64, device=device)


@pytest.mark.slow
def test_float64_has_its_own_precision():
    exact = {
        special.gammaln: lambda x: mpmath.loggamma(x).real,
        special.digamma: mpmath.digamma,
        special.airy_ai: mpmath.airyai,
        special.bessel_j0: mpmath.j0,
        special.bessel_j1: mpmath.j1,
        lambda x: special.bessel_y0(x.abs()): lambda x: mpmath.bessely(0, abs(x)),
        lambda x: special.bessel_y1(x.abs()): lambda x: mpmath.bessely(1, abs(x)),
        lambda x: special.gammainc(x * x, x * x + x / 2 + 1): lambda x: mpmath.gammainc(
            x * x, 0, x * x + x / 2 + 1, True
        ),
        lambda x: special.gammaincc(x * x, x.abs()): lambda x: mpmath.gammainc(x * x, abs(x), regularized=True),
    }
    x, functions = spread(torch.float64, -3, 1.45, 40)[:-8], list(exact)
    actual = compiled(lambda x: [function(x) for function in functions], device="host")(x)
    expected = [x.new_tensor([float(function(each)) for each in x.tolist()]) for function in exact.values()]
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-13)


@WIDE
def test_zeta(dtype, device):
    s = torch.tensor([0.5, 1, 1.001, 1.5, 2, 3, 4, 9.5, 30, 200, math.nan], dtype=dtype)[:, None]
    q = torch.tensor([1e-3, 0.3, 1, 2, 7.7, 100, 1e6, 0, -1, -0.25, -3.7, -1000.25, math.nan], dtype=dtype)
    assert_all_as_eager(named("zeta"), s, q, reference=torch.float64, device=device)


@cases([], [torch.float32, torch.float64])
def test_orthogonal_polynomials(dtype, device):
    names = " ".join(name for name in dir(special) if "_polynomial_" in name)
    x = torch.tensor([0, 1, -1, 0.3, -0.8, 0.55, 1.25, -3, math.inf, math.nan], dtype=dtype)[:, None]
    n = torch.tensor([-1, 0, 1, 2, 3.5, 4, 9, 17, 20, math.nan], dtype=dtype)
    assert_all_as_eager(named(names), x, n, floor=10, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.int32], ids=str)
def test_other_types_are_computed_in_float32(dtype):
    x = corners(dtype)
    assert_all_as_eager(named("erfc erfinv gammaln digamma i0e i1e"), x, floor=0.5)
