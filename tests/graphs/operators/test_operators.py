"""Faults that runtimes are prone to, each with its right value."""

import math

import numpy as np
import pytest

import lahar
from benchmarks.drafting import Draft
from tests.answers import assert_agrees, assert_close, iota, normal
from tests.graphs.samples import computed, graph_of

INF, NAN = math.inf, math.nan


def exactly(got, expected):
    np.testing.assert_allclose(got, expected, rtol=2e-6, atol=0)
    assert got.shape == np.shape(expected)


def test_tanh_does_not_overflow(load):
    exactly(computed(load, lambda b, x: b.Tanh(x), x=[-1000, -89, 0, 89, 1000]), [-1, -1, 0, 1, 1])


def test_pow_is_defined_where_onnx_defines_it(load):
    got = computed(load, lambda b, x, p: x**p, x=[-2, -2, 0, 576, -4, 0, 1], p=[2, 3, 0, 0.5, 1.5, -1, NAN])
    exactly(got, [4, -8, 1, 24, NAN, INF, 1])


@pytest.mark.parametrize(
    ("op", "truth"),
    {
        "Exp": np.exp,
        "Log": np.log,
        "Sqrt": np.sqrt,
        "Tanh": np.tanh,
        "Erf": np.vectorize(math.erf),
        "Relu": lambda x: np.maximum(x, 0),
        "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "Softplus": lambda x: np.logaddexp(x, 0),
        "Expm1": np.expm1,
        "Log1p": np.log1p,
        "Atan": np.arctan,
        "Asin": np.arcsin,
        "Acos": np.arccos,
        "Sinh": np.sinh,
        "Cosh": np.cosh,
        "Asinh": np.arcsinh,
        "Acosh": np.arccosh,
        "Atanh": np.arctanh,
        "Round": np.rint,
        "Sign": np.sign,
    }.items(),
)
def test_a_function_is_right_over_the_whole_range(load, op, truth):
    sizes = np.float32([*np.geomspace(1e-20, 80, 300), 0, 0.5, 1.5, 2.5, 1000, 3e38, INF, NAN])
    x = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        expected = truth(x.astype(float)).astype(np.float32)
    got = computed(load, lambda b, x: getattr(b, op)(x), x=x)
    np.testing.assert_allclose(got, expected, rtol=3e-5, atol=5e-7 if op == "Log" else 1e-36)


def test_sine_and_cosine_are_right_far_beyond_pi(load):
    x = np.float32(np.linspace(-1, 1, 999) ** 5 * 1e4)
    assert_close(computed(load, lambda b, x: (b.Sin(x), b.Cos(x)), x=x), {"y0": np.sin(x), "y1": np.cos(x)}, 1e-6)


def test_a_cast_to_float16_rounds_even_when_it_is_fused(load):
    x = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 0.1, 1e-7, -3e-5, 65519, 65520, -INF, NAN])
    with np.errstate(over="ignore"):
        exactly(computed(load, lambda b, x: b.Cast(b.Cast(x, to="f2"), to="f4"), x=x), x.astype("f2").astype("f4"))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8"])
def test_a_widened_integer_compares_rightly_with_any_constant(load, dtype):
    x, limits = np.array([0, 3, -7, -(2**31), 2**31 - 1]).astype(dtype), [-(2**40), -5, 2, 2**31, 2**40]
    got = computed(load, lambda b, x: [b.Cast(x, to="int64") < limit for limit in limits], x=x)
    assert [y.tolist() for y in got.values()] == [(x.astype(int) < limit).tolist() for limit in limits]


def test_resize_computes_no_index_in_floats(load):
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    got = computed(load, lambda b, x: b.Resize(x, scales=[1.0, 1.0, 300.0], **attributes), x=iota(1, 1, 72))
    exactly(got.ravel(), np.arange(72 * 300) // 300)


def test_softmax_starts_from_the_lowest_value(load):
    exactly(computed(load, lambda b, x: b.Softmax(x), x=np.full(2, np.finfo("f4").min)), [0.5, 0.5])


def test_softmax_before_opset_13_flattens(load):
    d = Draft(opset=11)
    model = d.model(y=d.Softmax(d.input("x", "float32", (1, 2, 2)), axis=1))
    exactly(load(model).run({"x": np.zeros((1, 2, 2))})["y"], np.full((1, 2, 2), 0.25))


def test_int64_is_not_narrowed(load):
    got = computed(load, lambda b, x, z: x - z, x=np.array([2**32 + 5, 2**31]), z=np.array([1, -1]))
    assert got.tolist() == [4294967300, 2147483649]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_and_divide_as_their_type_does(load, dtype):
    limits = np.iinfo(dtype)
    x, z = np.array([limits.max, limits.min + 7, 7, 9], dtype), np.array([3, 2, 2, 0], dtype)
    got = computed(load, lambda b, x, z: {"wraps": x + z < x, "quotient": x / z}, x=x, z=z)
    assert got["wraps"].tolist() == [True, False, False, False]
    assert got["quotient"].tolist()[:3] == [limits.max // 3, (limits.min + 7 + (limits.min < 0)) // 2, 3]


def test_a_window_wholly_in_padding_is_dropped(load):
    attributes = {"kernel_shape": [3], "strides": [3], "pads": [1, 1], "ceil_mode": 1}
    exactly(computed(load, lambda b, x: b.MaxPool(x, **attributes), x=iota(1, 1, 5)), [[[1, 4]]])


def test_an_average_does_not_count_cells_past_the_padding(load):
    attributes = {"kernel_shape": [7], "strides": [3], "pads": [3, 3], "ceil_mode": 1, "count_include_pad": 1}
    got = computed(load, lambda b, x: b.AveragePool(x, **attributes), x=np.ones((1, 1, 9), "f4"))
    exactly(got, [[[4 / 7, 1, 6 / 7, 1 / 2]]])


def test_uneven_padding_goes_at_the_end(load):
    ones = np.ones((1, 1, 3, 3))
    got = computed(load, lambda b, x: b.Conv(x, ones, strides=[2, 2], auto_pad="SAME_UPPER"), x=iota(1, 1, 4, 4))
    exactly(got.ravel(), [45, 39, 66, 50])


def test_slices_take_negative_steps(load):
    exactly(computed(load, lambda b, x: b.Slice(x, [9], [0], [0], [-3]), x=iota(10)), [9, 6, 3])
    exactly(computed(load, lambda b, x: b.Slice(x, [-1], [2**63 - 1], [0], [-1]), x=iota(10)), [])


def test_empty_tensors_flow_through(load):
    def layers(b, x, z):
        return {"sum": x + z, "total": b.ReduceSum(x, [1]), "joined": b.Concat(x, z, axis=1), "dot": x @ b.Transpose(x)}

    x, z = iota(2, 0), iota(2, 1)
    expected = {"sum": x, "total": 0 * z, "joined": z, "dot": np.zeros((2, 2), "f4")}
    assert_close(computed(load, layers, x=x, z=z), expected)


def test_gather_takes_negative_indices_and_refuses_those_out_of_range(load):
    runner = load(graph_of(lambda b, i: b.Gather(np.float32([10, 20, 30]), i, name="pick"), i=(np.int64, "n")))
    for index in (3, -4, 2**32, -(2**62)):
        with pytest.raises(lahar.InputError, match="'pick': an index is out of range: it must be from -3 to 2"):
            runner.run({"i": [0, index]})
    exactly(runner.run({"i": [-1, -3]})["y"], [30, 10])


def test_concat_takes_more_inputs_than_there_are_bindings(load):
    feeds = {f"x{number}": [number] for number in range(32)}
    exactly(computed(load, lambda b, *parts: b.Concat(*parts, axis=0), **feeds), iota(32))


def test_a_view_keeps_its_base_alive(load):
    def layers(b, x):
        return {"a": (a := -x), "y": b.Reshape(b.Reshape(a, [2, 2]), [4]) + 2 * abs(a)}

    assert_close(computed(load, layers, x=iota(4) + 1), {"a": -iota(4) - 1, "y": iota(4) + 1})


def test_an_output_may_be_an_input_a_constant_a_size_or_another_output(load):
    def layers(b, x):
        return {"same": x, "fixed": iota(3), "sizes": b.Shape(x), "once": (y := -x), "twice": y}

    x = iota(2, 5)
    expected = {"same": x, "fixed": iota(3), "sizes": np.array([2, 5]), "once": -x, "twice": -x}
    assert_close(computed(load, layers, x=x), expected)


def test_a_long_reduction_loses_no_term(load):
    got = computed(load, lambda b, x: {"sum": b.ReduceSum(x), "soft": b.Softmax(x)}, x=np.ones((1, 600_001), "f4"))
    exactly(got["sum"], [[600_001]])
    exactly(got["soft"], np.full((1, 600_001), 1 / 600_001))


def test_a_deep_product_loses_no_term(load):
    got = computed(load, lambda b, x, w: x @ w, x=np.ones((1, 600_000), "f4"), w=np.ones((600_000, 2), "f4"))
    exactly(got, [[600_000] * 2])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 1), (1, 1)),
        ((7, 13), (13, 5)),
        ((50, 97), (97, 70)),
        ((1, 64), (64, 130)),
        ((2, 3, 5, 36), (36, 33)),
        ((2, 1, 9, 4), (3, 4, 17)),
        ((6,), (2, 6, 3)),
        ((2, 5, 6), (6,)),
    ],
)
def test_products_have_right_ragged_edges(load, left, right):
    x, w = normal(*left), normal(*right, seed=1)
    assert_close(computed(load, lambda b, x, w: x @ w, x=x, w=w), x @ w)
    assert_close(load(graph_of(lambda b, x: x @ w, x=left)).run({"x": x})["y"], x @ w)


@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 3, 11, 9), (10, 3, 3, 3), {"pads": [1] * 4}),
        ((1, 16, 13, 10), (40, 16, 3, 3), {"pads": [1] * 4}),
        ((1, 8, 12, 12), (33, 8, 1, 1), {"strides": [2, 2]}),
        ((1, 6, 10, 10), (4, 3, 2, 3), {"group": 2, "dilations": [2, 1], "pads": [0, 2, 1, 0]}),
        ((2, 20, 9, 9), (20, 1, 3, 3), {"group": 20, "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 4, 7, 7), (8, 1, 7, 7), {"group": 4, "pads": [3] * 4}),
        ((2, 5, 31), (7, 5, 4), {"strides": [3]}),
        ((1, 2, 5, 6, 4), (3, 2, 2, 3, 2), {"pads": [1] * 6}),
    ],
)
def test_convolutions_agree_with_onnxruntime_at_changing_sizes(load, image, filters, attributes):
    d, channels = Draft(), filters[0]
    x = d.Conv(
        d.input("x", "float32", ["n", image[1], *"abc"[: len(image) - 2]]),
        normal(*filters),
        normal(channels),
        **attributes,
    )
    x = d.BatchNormalization(x, *(normal(channels, seed=seed) for seed in (1, 2, 3)), 1 + normal(channels) ** 2)
    runner = load(model := d.model(y=d.Relu(x)))
    assert_agrees(runner, model, {"x": normal(*image)})
    assert_agrees(runner, model, {"x": normal(3, image[1], *(n + 2 for n in image[2:]))})
