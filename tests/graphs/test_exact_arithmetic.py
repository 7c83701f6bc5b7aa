"""A layer's own arithmetic happens in the graph's order, and in the width that it declares, on every driver."""

import os

import numpy as np
import pytest

from benchmarks.drafting import Draft
from lahar.shaders.spirv.language import Var
from tests.answers import assert_close, normal, onnxruntime_outputs
from tests.graphs.samples import agrees, computed, graph_of, only_on

LOWEST, TINY = float(np.finfo("f4").min), float(np.finfo("f4").tiny)
EXTREMES = [LOWEST, -LOWEST, np.inf, -np.inf, 1e-8, -1e-12, 2.0**-24, 2.0**23, -(2.0**23), 2.0**31, 65504.0]
PLAIN = [0.0, 1.0, -1.0, 0.5, 3.0, 255.0, 0.1]
EYE = np.eye(8, dtype="f4")
GRAPHS = int(os.environ.get("LAHAR_GRAPHS", 30))


def extreme_graph(seed):
    """Eight chains of correctly rounded operations, some after a matmul that is exact. Also names every value."""
    random, d, chains = np.random.default_rng(seed), Draft(opset=18), []
    x = d.input("x", "float32", ("n", 8))

    def pick(options):
        return options[random.integers(len(options))]

    for number in range(8):
        chain = [d.MatMul(x, EYE[random.permutation(8)]) if number == 0 else x]
        for _ in range(4):
            constants = [pick(pick([EXTREMES, PLAIN])) for _ in range(8)]
            other = pick([constants[0], constants[0], np.float32(constants), pick(chain)])
            match pick(["Add", "Add", "Sub", "Sub", "Mul", "Mul", "Div", "Cast", "Where"]):
                case "Cast":
                    chain.append(d.Cast(d.Cast(chain[-1], to=10), to=1))
                case "Where":
                    chain.append(d.Where(d.Less(chain[-1], other), x, chain[-1]))
                case op:
                    chain.append(getattr(d, op)(*pick([(chain[-1], other), (chain[-1], other), (other, chain[-1])])))
        chains.append(chain[1:])
    everything = d.model(**{f"y{n}_{step}": y for n, chain in enumerate(chains) for step, y in enumerate(chain)})
    return d.model(first=chains[0][-1], rest=d.Concat(*(chain[-1] for chain in chains[1:]), axis=1)), everything


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 4)) for n in range(GRAPHS)])
def test_a_random_graph_of_extreme_constants_gives_onnxruntimes_very_values(load, seed):
    x = np.float32([*PLAIN, 1 - 2.0**-24, -3, 1e-8, 2.0**23, 41, -0.1, 1e30, 2.5, 70000]).repeat(8).reshape(-1, 8)
    model, everything = extreme_graph(seed)
    steps = np.array(list(onnxruntime_outputs(everything, {"x": (x := np.vstack([x, normal(8, 8)]))}).values()))
    steps = steps.reshape(8, 4, *x.shape)
    got = np.hstack(list(load(model).run({"x": x}).values()))
    # Vulkan may flush denormals, and then the rest of that element's chain differs.
    sound = np.hstack(~((steps != 0) & (abs(steps) < TINY)).any(1))
    assert sound.mean() > 0.7
    np.testing.assert_array_equal(got[sound], np.hstack(steps[:, -1])[sound])


def test_an_epsilon_survives_beside_one(load):
    def layers(b, x):
        return b.Log((1 - x) + 1e-8), b.Log(((-x @ EYE) + 1) + 1e-8), b.Log((-x @ EYE + np.ones(8, "f4")) * 3 + 1e-8)

    for got in computed(load, layers, x=np.ones((2, 8), "f4")).values():
        np.testing.assert_allclose(got, -18.420681, rtol=1e-6)


def test_zero_and_a_value_itself_are_no_shortcut(load):
    x = np.float32([0, 2, -np.inf, np.nan])
    got = computed(load, lambda b, x: b.Concat(x * 0, x / 0, 0 / x, x - x, x / x, axis=0), x=x)
    with np.errstate(all="ignore"):
        assert_close(got, np.hstack([x * 0, x / 0, 0 / x, x - x, x / x]), 0)


def test_a_scale_is_not_folded_into_weights_that_it_would_take_out_of_range(load):
    got = computed(
        load, lambda b, x, z: (x @ (EYE * 1e30) * 1e30, z @ (EYE * 1e-30) * 1e-30), x=EYE * 1e-30, z=EYE * 1e30
    )
    assert_close(got, {"y0": EYE * 1e30, "y1": EYE * 1e-30})


def test_what_overflows_fp16_is_stored_as_an_infinity_and_spares_its_neighbour(load):
    x = np.float32([1e6, 0.5, -np.inf, 65520, np.nan, 2, 65519, np.inf, 1])
    with np.errstate(over="ignore"):
        assert_close(computed(load, lambda b, x: b.Cast(x, to="float16"), x=x), x.astype("f2"), 0)


def test_a_mask_of_the_lowest_float_cast_to_fp16_leaves_attention_finite(load):
    def layers(b, q, mask):
        bias = b.Cast(b.Cast((1 - mask) * LOWEST, to="float16"), to="float32")
        return b.Softmax(q @ b.Transpose(q) + bias) @ q

    agrees(load, layers, q=normal(4, 8), mask=np.float32([1, 1, 0, 0]))


@only_on("discrete")
def test_a_quotient_is_correctly_rounded_where_the_driver_multiplies_by_a_rough_reciprocal(load, monkeypatch, cache):
    divide = Var.__truediv__

    def rough(a, b):
        return a * (divide(a.k.like(1, a), b) * (1 - 2.0**-23)) if a.dtype == "f4" else divide(a, b)

    monkeypatch.setattr(Var, "__truediv__", rough)
    x, whole = (
        abs(normal(2000, 9)) * np.float32(10) ** np.arange(-20, 20, 0.02, "f4")[:, None],
        np.arange(1, 2000, dtype="f4"),
    )

    def layers(b, x, whole, multiple):
        scaled = b.Cast(x / b.ReduceMax(x, [1]) * 255, to="uint8")
        return scaled, x / 3, b.Floor(multiple / whole), b.Mod(multiple, whole, fmod=1)

    got = computed(load, layers, x=x, whole=whole, multiple=whole * (1 + whole % 7))
    scaled = (x / x.max(1, keepdims=True) * 255).astype("u1")
    assert_close(got, {"y0": scaled, "y1": x / 3, "y2": 1 + whole % 7, "y3": 0 * whole}, 0)


def test_sizes_that_become_data_have_their_declared_width(load):
    def layers(b, x):
        n, ones = b.Shape(x), b.Cast(b.Slice(x, [0], [1]), to="int64")
        narrow = b.Cast(n, to="int32")
        return {
            "square": n * n,
            "beside data": ones - n * n * n,
            "float": b.Cast(n * n, to="float32"),
            "wrapped": b.Cast(narrow * narrow, to="int64"),
            "compared": narrow * narrow < 0,
            "unsigned": b.Cast(-n, to="uint32") / 2,
            "range": b.Range(b.Squeeze(n * n), b.Squeeze(n * n) + 2, 1),
        }

    runner = load(graph_of(layers, x=("n",)))
    for length in (3, 50_000, 70_000):
        n, narrow = np.int64([length]), np.int32([length])
        expected = [n * n, 1 - n**3, np.float32(n * n), np.int64(narrow * narrow), narrow * narrow < 0]
        expected += [np.uint32(-n) // 2, n * n + [0, 1]]
        for got, wanted in zip(runner.run({"x": np.ones(length, "f4")}).values(), expected, strict=True):
            assert_close(got, wanted, 0)


@pytest.mark.no_device
def test_a_huge_element_does_not_excuse_an_error_in_the_small_ones():
    with pytest.raises(AssertionError, match="Mismatched elements: 1 / 4"):
        assert_close(np.float32([LOWEST, LOWEST, 1, 2.001]), np.float32([LOWEST, LOWEST, 1, 2]))


def test_pads_of_the_two_zeros_share_no_kernel(load):
    def layers(b, x):
        return {name: b.Reciprocal(b.Pad(x, [1, 0], np.float32(zero))) for name, zero in [("up", 0.0), ("down", -0.0)]}

    outputs = load(graph_of(layers, x=(1,))).run({"x": [2]})
    assert [x.tolist() for x in outputs.values()] == [[np.inf, 0.5], [-np.inf, 0.5]]
