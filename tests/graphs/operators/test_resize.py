"""Resize: its sizes, its neighbours, and one program for every width."""

import itertools

import numpy as np
import pytest

import lahar
from benchmarks.drafting import Draft
from benchmarks.operator_cases import Fed, layer, normal
from tests.answers import assert_agrees, iota
from tests.graphs.operators.one_layer import check, with_free_axes
from tests.graphs.samples import only_on

CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}


@only_on("host")
@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize(("size", "scale", "wanted"), [(4500, 1333 / 4500, 1333), (10, 0.7, 7), (49, 1 / 49, 1)])
def test_the_new_size_is_the_float32_product_floored(load, size, scale, wanted, free):
    assert int(np.float32(size) * np.float32(scale)) == wanted
    model, feeds = layer("Resize", normal(size), "", np.float32([scale]))
    assert load(with_free_axes(model) if free else model).run(feeds)["y0"].shape == (wanted,)


@only_on("host")
def test_nearest_in_opset_10_rounds_up_only_where_an_axis_shrinks(load):
    model, feeds = layer("Resize", Fed(iota(10)), np.float32([0.6]), opset=10)
    assert load(model).run(feeds)["y0"].tolist() == [0, 2, 4, 5, 7, 9]
    check(load, layer("Resize", Fed(iota(10, 7)), np.float32([0.6, 1.5]), opset=10))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_crop_takes_corners_of_any_size(load, mode):
    roi = np.float32([0, 0, 1e-8, 3e-10, 1, 1, 0.9, 1.2])
    check(load, layer("Resize", normal(1, 2, 9, 11), roi, "", [1, 2, 4, 6], mode=mode, **CROP))


@only_on("host")
def test_a_crop_that_is_fed_is_not_traced_again(load, traces):
    model, feeds = layer("Resize", normal(9, 11), Fed(np.zeros(4, "f4")), "", [4, 6], mode="linear", **CROP)
    runner = load(model)
    for corner in (0.1, 0.25, -0.3):
        assert_agrees(runner, model, feeds | {"x1": np.float32([corner, 0, 0.8, 1 - corner])})
    assert len(traces) == 1


@only_on("host")
@pytest.mark.parametrize("scale", [np.inf, np.nan, 0, -1, 1e30])
def test_a_scale_that_gives_no_size_is_refused(load, scale):
    model, feeds = layer("Resize", normal(5), "", np.float32([scale]))
    with pytest.raises(lahar.GraphError, match="scale"):
        load(model).run(feeds)


def _width(d):
    return d.Cast(d.Shape("x", start=1), to=1)


def _to(d, width, **attributes):
    return d.Resize("x", "", "", d.Concat([2], d.Cast(width, to=7), axis=0), mode="linear", **attributes)


SIZED = {
    "floor": lambda d: _to(d, d.Floor(d.Mul(_width(d), 1.5))),
    "ceil": lambda d: _to(d, d.Mul(d.Ceil(d.Div(_width(d), 7.0)), 3.0)),
    "round": lambda d: _to(d, d.Round(d.Sub(d.Mul(_width(d), 0.7), 0.5))),
    "scale": lambda d: d.Resize("x", "", np.float32([1, 0.7]), mode="linear"),
    "computed scale": lambda d: d.Resize(
        "x", "", d.Concat(np.float32([1]), d.Div(61.0, _width(d)), axis=0), mode="linear"
    ),
    "antialias": lambda d: _to(d, np.float32([100]), antialias=1),
    "aspect ratio": lambda d: d.Resize("x", "", "", [9, 64], mode="linear", keep_aspect_ratio_policy="not_smaller"),
    "range": lambda d: d.Range(0.0, d.Squeeze(d.Div(_width(d), 8.0)), 0.3),
    "another operator": lambda d: d.Pad("x", d.Cast(d.Mul(_width(d), np.float32([0, 0.1, 0, -0.3])), to=7)),
}


@only_on("host")
@pytest.mark.parametrize("name", SIZED)
def test_sizes_computed_in_floats_share_a_few_programs(load, traces, name):
    d = Draft(opset=19)
    d.input("x", "float32", (2, "width"))
    runner = load(model := d.model(y=SIZED[name](d)))
    for width in range(130, 250, 10):
        assert_agrees(runner, model, {"x": normal(2, width).array}, 1e-4)
    assert len(traces) <= 4


@only_on("vulkan", pytest.param("minimal", marks=pytest.mark.slow))
def test_symbolic_sizes_reach_the_kernels(load):
    d = Draft(opset=19)
    d.input("x", "float32", (2, "width"))
    runner = load(model := d.model(a=SIZED["round"](d), b=SIZED["antialias"](d)))
    for width in (130, 171):
        assert_agrees(runner, model, {"x": normal(2, width).array}, 1e-4)


@pytest.mark.slow
@only_on("host")
@pytest.mark.parametrize("name", ["floor", "ceil", "round", "scale", "computed scale", "range", "another operator"])
def test_sizes_round_as_float32_does_at_every_width(load, name):
    d = Draft(opset=19)
    d.input("x", "float32", (2, "width"))
    runner = load(model := d.model(y=d.Shape(SIZED[name](d))))
    for width in [*range(3, 300), *range(300, 70000, 997)]:
        assert_agrees(runner, model, {"x": np.zeros((2, width), "f4")})


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"])
@pytest.mark.parametrize(("mode", "antialias"), [("nearest", 0), *itertools.product(["linear", "cubic"], [0, 1])])
def test_resize_agrees_with_onnxruntime(load, mapping, mode, antialias):
    attributes = {"coordinate_transformation_mode": mapping, "mode": mode, "antialias": antialias}
    for free, scales in enumerate([[0.37, 1.7], [2.2, 0.13]]):
        case = layer("Resize", normal(1, 2, 29, 47), "", np.float32([1, 1, *scales]), **attributes)
        check(load, case, 1e-4, free=free)
