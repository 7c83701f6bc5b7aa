"""Types that the smallest device makes of 32-bit words, beside Python's own integers and NumPy."""

import numpy as np
import pytest

from tests.answers import assert_close
from tests.graphs.samples import computed, graph_of, only_on

pytestmark = only_on("minimal")


def integers(dtype, count, seed):
    """Of every magnitude, and those at which a carry crosses between words."""
    random, info = np.random.default_rng(seed), np.iinfo(dtype)
    spread = random.integers(info.min, info.max, count, dtype, endpoint=True) >> random.integers(
        0, info.bits, count, dtype
    )
    edges = [n for n in (0, 1, -1, 2**31, 2**32 - 1, 2**32, -(2**32), info.min, info.max) if info.min <= n <= info.max]
    return np.where(random.random(count) < 0.3, random.choice(np.array(edges, dtype), count), spread)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_64_bit_arithmetic_is_exact(load, dtype):
    x, y = integers(dtype, 3001, 0), integers(dtype, 3001, 1)
    y[y == 0] = 3

    def layers(b, x, y):
        shifts = [b.BitShift(x, b.Mod(y, 70), direction=way) for way in ("LEFT", "RIGHT")]
        return x + y, x - y, x * y, x / y, b.Mod(x, y), b.Max(x, y), x < y, b.Equal(x, y), b.Abs(x), *shifts

    with np.errstate(over="ignore"):
        quotients = np.array(
            [
                abs(a) // abs(b) * (-1) ** ((a < 0) != (b < 0)) % 2**64
                for a, b in zip(x.tolist(), y.tolist(), strict=True)
            ],
            "u8",
        ).view(dtype)
        expected = (
            x + y,
            x - y,
            x * y,
            quotients,
            x % y,
            np.maximum(x, y),
            x < y,
            x == y,
            abs(x),
            x << y % 70,
            x >> y % 70,
        )
    for got, wanted in zip(computed(load, layers, x=x, y=y).values(), expected, strict=True):
        assert_close(got, wanted)


def test_64_bit_integers_convert_and_reduce(load):
    x = integers(np.int64, 3000, 2)
    floats = (x // 2).astype("f4")
    got = computed(
        load,
        lambda b, x, f: [
            *(b.Cast(x, to=to) for to in ("float32", "int32", "bool")),
            b.Cast(f, to="int64"),
            b.ReduceSum(x),
        ],
        x=x,
        f=floats,
    )
    np.testing.assert_allclose(got.pop("y0"), x.astype("f4"), rtol=2e-7)
    assert_close(got, {"y1": x.astype("i4"), "y2": x != 0, "y3": floats.astype("i8"), "y4": x.sum(keepdims=True)})


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8, np.int16, np.uint16, np.float16])
def test_narrow_elements_keep_their_neighbours_in_a_word(load, dtype):
    x = integers(np.int16, 7 * 13, 3).astype(dtype).reshape(7, 13)
    runner = load(
        graph_of(
            lambda b, x: {"t": b.Transpose(x), "s": b.Slice(x, [1], [12], [1]), "m": b.ReduceMax(x, [1])},
            x=(dtype, "n", 13),
        )
    )
    assert_close(runner.run({"x": x}), {"t": x.T, "s": x[:, 1:12], "m": x.max(1, keepdims=True)}, 0)
    assert runner.plan({"x": x}).host_layers == ()


def test_float64_is_moved_on_the_device_and_computed_on_the_host(load):
    x = np.random.default_rng(0).standard_normal((3, 5))
    runner = load(
        graph_of(
            lambda b, x: b.Mul(b.Concat(b.Transpose(x), np.full((5, 1), np.pi), axis=1), 0.1, name="tenth"),
            x=(np.float64, "n", 5),
        )
    )
    with runner.scope():
        for feed in (x, runner.upload(x)):
            assert_close(runner.run({"x": feed})["y"], np.hstack([x.T, np.full((5, 1), np.pi)]) * 0.1, 0)
    assert runner.plan({"x": x}).host_layers == ("tenth",)


def test_the_last_vector_of_a_64_bit_tensor_does_not_overrun_its_neighbour(load):
    x = np.arange(8)
    got = computed(load, lambda b, x: [x + n for n in range(6)], x=x)
    assert [y.tolist() for y in got.values()] == [(x + n).tolist() for n in range(6)]
    assert load.kind == "host" or load.target.room_for(1) >= 8 * load.target.vector_width
