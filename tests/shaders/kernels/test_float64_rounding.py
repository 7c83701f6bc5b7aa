import numpy as np

from tests.graphs.samples import graph_of


def test_a_float64_of_any_size_is_rounded(load):
    random = np.random.default_rng(0)
    edges = [0, 0.3, 0.5, 1.5, 2.5, 2**24 + 0.5, 2**31 + 0.75, 2**52 - 0.5, 2**52 + 1, 1e300, np.inf, np.nan]
    x = np.concatenate([edges, random.uniform(1, 2, 2000) * 2.0 ** random.integers(-5, 56, 2000)])
    x = np.concatenate([x, -x])
    graph = graph_of(lambda b, x: {"floor": b.Floor(x), "ceil": b.Ceil(x), "rint": b.Round(x)}, x=(np.float64, "n"))
    for name, y in load(graph).run({"x": x}).items():
        np.testing.assert_array_equal(y, getattr(np, name)(x), name)


def test_a_float64_remainder_is_exact_for_a_large_quotient(load):
    x = np.arange(-2500.0, 2500) * (2**29 + 12345)
    graph = graph_of(lambda b, x: b.Mod(x, np.array(3.0), fmod=1), x=(np.float64, "n"))
    np.testing.assert_array_equal(load(graph).run({"x": x})["y"], np.fmod(x, 3))
