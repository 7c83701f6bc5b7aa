"""Mod is exact, and the circular functions are accurate, for floats of every size."""

import numpy as np
import pytest

from lahar.shaders.spirv.assembler import Glsl
from lahar.shaders.spirv.language import Var
from tests.answers import assert_close, normal
from tests.graphs.samples import computed, only_on

pytestmark = only_on("vulkan", "discrete", "minimal")


@pytest.fixture(params=["driver's own", "unfused"])
def multiply_add(request, monkeypatch, cache):
    """A driver may round the product of a fused multiply-add by itself."""
    call = Var.call
    if request.param == "unfused":
        monkeypatch.setattr(Var, "call", lambda x, f, *y: x * y[0] + y[1] if f is Glsl.Fma else call(x, f, *y))


def any_floats(dtype, count, seed):
    """Random bits, so every exponent is as likely as another."""
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def test_circular_functions_are_accurate_for_every_float(load, multiply_add):
    near_zeros = np.float32([*np.arange(1, 9000) * np.pi / 2, 16367173 * 2.0**72, 21999384576, 6400, 6400.001])
    x = np.hstack([any_floats("f4", 50_000, 0), near_zeros, -near_zeros, np.float32([0, np.inf, -np.inf, 3.4e38])])
    got = computed(load, lambda b, x: (b.Sin(x), b.Cos(x), b.Tan(x)), x=x)
    with np.errstate(invalid="ignore"):
        for y, function in zip(got.values(), (np.sin, np.cos, np.tan), strict=True):
            np.testing.assert_allclose(y, function(x.astype(float)), rtol=6e-7, atol=1.2e-38)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_mod_is_exact_for_every_pair_of_floats(load, multiply_add, dtype):
    limits = np.finfo(dtype)
    odd = np.array([0, 1, 3, 0.1, 41, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal], dtype)
    pairs = [x.ravel() for x in np.meshgrid(*[np.hstack([odd, -odd])] * 2)]
    with np.errstate(all="ignore"):
        usual = [normal(5000) * 2 ** np.linspace(0, 60, 5000), normal(5000, seed=1)]
        a, b = (np.hstack([any_floats(dtype, 30_000, n), pairs[n], usual[n].astype(dtype)]) for n in range(2))
        truncated, floored = np.fmod(a, b), np.mod(a, b)
    got = computed(load, lambda builder, a, b: [builder.Mod(a, b, fmod=n) for n in (1, 0)], a=a, b=b)
    np.testing.assert_array_equal(got["y0"], truncated)
    assert (np.signbit(got["y0"]) == np.signbit(truncated))[~np.isnan(truncated)].all()
    sound = ~(abs(np.array([b, truncated, floored])) < limits.tiny).any(0)  # The last sum may flush denormals.
    np.testing.assert_array_equal(got["y1"][sound], floored[sound])


def test_a_sine_of_quantised_weights_is_computed_inside_their_matmul(load):
    codes = np.random.default_rng(0).integers(-128, 128, (40, 24), np.int8)

    def layers(b, x):
        return x @ b.Sin(b.DequantizeLinear(codes, np.float32(2**20)))

    assert_close(computed(load, layers, x=(x := normal(33, 40))), x @ np.float32(np.sin(codes * 2.0**20)))
