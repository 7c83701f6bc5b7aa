"""Elementwise functions at extreme arguments, beside NumPy in float64."""

import numpy as np

from tests.answers import normal
from tests.graphs.samples import computed, only_on

pytestmark = only_on("vulkan", "discrete", "minimal")

NEAR_ONE = np.float32(1 + normal(2000) * np.logspace(-7, -1, 2000))


def test_a_logarithm_is_precise_near_one_and_for_every_exponent(load):
    x = np.hstack(
        [NEAR_ONE, np.float32([*np.logspace(-45, 38.5, 2000), 1, 0, -0.0, -1, -1e-40, np.inf, -np.inf, np.nan])]
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(computed(load, lambda b, x: b.Log(x), x=x), np.log(x.astype(float)), 4e-7)


def test_a_base_near_one_takes_a_large_exponent(load):
    x = NEAR_ONE[NEAR_ONE != 1]
    y = np.float32(np.linspace(-10, 10, x.size) / np.log(x.astype(float)))
    np.testing.assert_allclose(computed(load, lambda b, x, z: b.Pow(x, z), x=x, z=y), x.astype(float) ** y, 5e-6)


def test_odd_functions_keep_the_sign_of_zero_and_the_least_arguments(load):
    def layers(b, x):
        names = "Sin", "Tan", "Asin", "Atan", "Sinh", "Tanh", "Asinh", "Atanh"
        return [*(getattr(b, name)(x) for name in names), b.Pow(x, np.float32(5))]

    x = np.float32([0, -0.0, 2e-38, -2e-38])
    *odd, power = computed(load, layers, x=x).values()
    assert [y.tobytes() for y in odd] == [x.tobytes()] * len(odd)
    assert power.tobytes() == (x * 0).tobytes()


def test_a_float_becomes_its_whole_part_at_every_magnitude(load):
    def layers(b, x):
        signed, unsigned = b.Cast(x, to="int32"), b.Cast(b.Abs(x) * 1.5, to="uint32")
        return signed, unsigned, b.Cast(signed, to="float32")

    edges = np.float32([0.0, 0.999, *(2.0**n + step for n in range(31) for step in (-1, -0.5, 0, 0.5, 1)), 2**31 - 128])
    x = np.hstack([edges, -edges, np.float32([-(2**31)]), np.float32(normal(2000) * np.logspace(-2, 8, 2000))])
    expected = np.int32(x), np.uint32(abs(x) * 1.5), np.float32(np.int32(x))
    assert [y.tobytes() for y in computed(load, layers, x=x).values()] == [y.tobytes() for y in expected]


def test_an_unsigned_whole_part_that_is_taken_for_signed_wraps(load):
    x = np.float32([7.5, 2**31, 3e9])
    y = computed(load, lambda b, x: b.Cast(b.Cast(b.Cast(x, to="uint32"), to="int32"), to="float32"), x=x)
    assert y.tolist() == [7, -(2**31), 3e9 - 2**32]


def test_a_float_below_all_integers_becomes_the_least(load):
    """ONNX leaves that open, but processors agree on it, and a mask that is cast must keep its sign."""
    x = np.float32([-(2**32), -1e20, np.finfo(np.float32).min, -np.inf])
    assert computed(load, lambda b, x: b.Cast(x, to="int32"), x=x).tolist() == [-(2**31)] * 4
