"""MatMulInteger and ConvInteger are exact at any depth."""

import numpy as np
import pytest

from benchmarks.operator_cases import Fed, layer, octets
from tests.graphs.operators.one_layer import check, with_free_axes
from tests.graphs.samples import only_on


def highest(*shape):
    return np.full(shape, 255, np.uint8)


def bright(*shape):
    """Large enough that a float32 sum of their products soon loses bits."""
    return octets(*shape).array | 192


@only_on("host", "vulkan")
def test_one_window_may_have_more_products_than_a_float_can_sum(load):
    model, feeds = layer("ConvInteger", Fed(highest(1, 1, 1025)), highest(1, 1, 1025))
    assert load(model).run(feeds)["y0"].tolist() == [[[66_650_625]]]


@only_on("host", "vulkan")
def test_a_deep_matmul_is_exact_in_a_few_dispatches(load):
    a, b = bright(3, 25088), bright(25088, 5)
    model, feeds = layer("MatMulInteger", Fed(a), b)
    runner = load(model)
    assert runner.run(feeds)["y0"].tolist() == (a.astype(int) @ b).tolist()
    assert runner.plan(feeds).dispatches <= 32


@only_on("host")
def test_a_free_depth_is_not_traced_again_and_its_sum_wraps(load, traces):
    runner = load(with_free_axes(layer("MatMulInteger", octets(2, 1), octets(1, 2))[0]))
    for depth in (300, 4099, 70001):
        a, b = bright(2, depth), bright(depth, 2)
        assert runner.run({"x0": a, "x1": b})["y0"].tolist() == (a.astype(int) @ b).astype("i4").tolist()
    assert len(set(map(str, traces))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("zeros", ["none", "fed", "lowest", "middle"])
@pytest.mark.parametrize(("left", "right"), [((2, 3, 1100), (1100, 4)), ((9001,), (2, 9001, 3)), ((2, 1025), (1025,))])
def test_the_extremes_of_each_type_multiply_exactly(load, dtype, zeros, left, right):
    limits = np.iinfo(dtype)
    zero = np.array({"none": 0, "middle": limits.min + 128}.get(zeros, limits.min), dtype)
    end = limits.max if limits.max - int(zero) > int(zero) - limits.min else limits.min
    a, b = ((octets(*shape).array % 16 == 0).astype(dtype) ^ np.array(end, dtype) for shape in (left, right))
    model, feeds = layer("MatMulInteger", Fed(a), b, *{"none": [], "fed": [Fed(zero)] * 2}.get(zeros, [zero] * 2))
    assert load(model).run(feeds)["y0"].tolist() == ((a.astype(int) - zero) @ (b.astype(int) - zero)).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 140, 6, 5), (4, 70, 3, 3), {"group": 2, "pads": [1, 0, 1, 2]}),
        ((1, 2, 30, 41), (3, 2, 19, 21), {"strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        ((1, 3, 4, 900), (3, 1, 2, 300), {"group": 3, "dilations": [2, 3], "pads": [0, 5, 1, 0]}),
    ],
)
def test_integer_convolutions_agree_with_onnxruntime(load, image, filters, attributes):
    zeros = Fed(np.array(3, np.uint8)), np.uint8(1)
    check(load, layer("ConvInteger", Fed(bright(*image)), bright(*filters), *zeros, **attributes))


@only_on("host", "vulkan")
def test_the_mean_of_integers_does_not_overflow(load):
    check(load, layer("ReduceMean", Fed(np.int32([2**31 - 1, 2**31 - 3, 2**30]))))
