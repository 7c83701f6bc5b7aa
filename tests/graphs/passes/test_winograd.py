"""Winograd's convolution is used where it pays, and keeps its error bound."""

import numpy as np
import pytest

import lahar
from lahar.graphs.passes import winograd
from tests.answers import as_onnx, assert_agrees, kernels_of, normal
from tests.graphs.samples import graph_of, only_on

on_devices = only_on("vulkan", "discrete", "minimal")

BOUNDS = {2: 2e-6, 4: 1e-5}
"""As docs/accuracy.md states them."""


@pytest.fixture(params=[2, 4])
def tile(request, monkeypatch):
    monkeypatch.setattr(winograd, "_cost", lambda tile, *rest: tile != request.param)
    return request.param


@on_devices
def test_ragged_tiles_and_uneven_padding_are_right_and_take_an_epilogue(load, tile):
    def layers(b, x):
        return b.Relu(b.Conv(x, normal(24, 18, 3, 3), normal(24), pads=[1, 0, 2, 1]))

    runner = load(graph := graph_of(layers, x=("n", 18, "h", "w")))
    for shape in [(2, 18, 9, 11), (1, 18, 2, 2)]:
        assert_agrees(runner, as_onnx(graph), feeds := {"x": normal(*shape)})
    assert kernels_of(runner, feeds).count("winograd") == 2


@on_devices
def test_the_error_is_bounded_by_the_largest_input_nearby(load, tile):
    x, w = normal(1, 16, 14, 14) * 10 ** (3 * normal(1, 1, 14, 14)), normal(16, 16, 3, 3)
    y = load(graph_of(lambda b, x: b.Conv(x, w), x=x.shape)).run({"x": x})["y"]
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    error = abs(y - np.einsum("nchwij,ocij->nohw", windows, w))
    for top, left in np.ndindex(12 // tile, 12 // tile):
        patch = abs(x[0, :, top * tile :, left * tile :][:, : tile + 2, : tile + 2]).max((1, 2))
        bound = BOUNDS[tile] * abs(w).sum((2, 3)) @ patch
        assert (error[0, :, top * tile :, left * tile :][:, :tile, :tile].max((1, 2)) <= bound).all()


@pytest.mark.parametrize(("channels", "side", "used"), [(128, 56, True), (8, 56, False), (512, 2, False)])
@on_devices
def test_it_is_chosen_by_cost(load, channels, side, used):
    graph = graph_of(
        lambda b, x: b.Conv(x, normal(channels, channels, 3, 3), pads=[1] * 4), x=("n", channels, side, side)
    )
    assert ("winograd" in kernels_of(load(graph), {"x": (1, channels, side, side)})) == used


def direct(x, w):
    """The convolution with one pixel of padding, and the sum of its absolute terms."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        return [np.einsum("nchwij,ocij->nohw", f(windows.astype(float)), f(w)) for f in (np.positive, np.abs)]


def assert_as_direct(y, x, w):
    """Each output is judged beside its own terms and no other's, as docs/accuracy.md states."""
    expected, terms = direct(x, w)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(y[~finite], expected[~finite])
    assert (abs(y[finite] - expected[finite]) <= 1e-3 * terms[finite]).all()


@on_devices
def test_one_nan_reaches_nine_outputs_of_each_channel(load, tile):
    x, w = normal(1, 64, 30, 30), normal(64, 64, 3, 3)
    x[0, 5, 13, 14] = np.nan
    runner = load(graph_of(lambda b, x: b.Conv(x, w, pads=[1] * 4), x=x.shape))
    y = runner.run({"x": x})["y"]
    assert np.isnan(y).sum((2, 3)).tolist() == [[9] * 64]
    assert_as_direct(y, x, w)
    assert "winograd" in kernels_of(runner, {"x": x})


@on_devices
def test_an_output_depends_on_no_input_outside_its_window(load, tile):
    random, w = np.random.default_rng(0), normal(18, 17, 3, 3) / 16
    w[:4] *= random.random((4, 17, 3, 3)) < 0.5
    runner = load(graph_of(lambda b, x: b.Conv(x, w, pads=[1] * 4), x=(8, 17, 11, 9)))
    for damage in [np.nan, np.inf, -np.inf, 3e38, -1e30, 1e10]:
        for usual in (1, 1e-15, 0):
            x = normal(8, 17, 11, 9) * np.float32(usual)
            for image in range(8):  # The last images take several, which may leave a tile just one sound output.
                x[image, *random.integers(x.shape[1:], size=(max(image - 3, 1), 3)).T] = damage
            assert_as_direct(runner.run({"x": x})["y"], x, w)


@on_devices
def test_a_large_input_of_any_size_leaves_its_neighbours_precise(load, tile):
    x, w = normal(40, 16, 8, 8), normal(16, 16, 3, 3)
    x[np.arange(40), 3, *np.random.default_rng(0).integers(8, size=(2, 40))] = np.logspace(1, 9, 40)
    assert_as_direct(load(graph_of(lambda b, x: b.Conv(x, w, pads=[1] * 4), x=x.shape)).run({"x": x})["y"], x, w)


@on_devices
def test_outputs_that_are_summed_directly_get_their_epilogue(load, tile):
    def layers(b, x, skip):
        y = b.Relu(b.Conv(b.Neg(x), normal(16, 16, 3, 3), normal(16), pads=[1] * 4) + skip)
        return b.Cast(b.Min(y, np.float32(60000)), to="float16")

    x = normal(2, 16, 7, 10)
    x[0, 2, 3, 4], x[1, 15, 6, 9] = np.inf, 1e20
    graph = graph_of(layers, x=("n", 16, "h", "w"), skip=("n", 16, "h", "w"))
    assert_agrees(load(graph), as_onnx(graph), {"x": x, "skip": normal(2, 16, 7, 10, seed=1)}, 1e-3)


def test_products_that_would_take_too_many_bindings_are_not_made(tile, limit):
    limit(bindings=4, binding_bytes=1 << 17, texels=False, uniform_pointers=False)
    x, w = normal(1, 16, 40, 40), normal(16, 16, 3, 3)
    with lahar.Runner(graph_of(lambda b, x: b.Conv(x, w, pads=[1] * 4), x=x.shape), "vulkan") as runner:
        assert_as_direct(runner.run({"x": x})["y"], x, w)


@only_on("vulkan")
@pytest.mark.parametrize(("side", "used"), [(56, True), (24, False)])
def test_quantised_filters_are_transformed_only_if_they_then_take_less_than_the_picture(load, side, used):
    codes = np.random.default_rng(0).integers(-127, 128, (64, 64, 3, 3), np.int8)
    graph = graph_of(lambda b, x: b.Conv(x, b.DequantizeLinear(codes, np.float32(0.01))), x=(1, 64, side, side))
    assert_agrees(runner := load(graph), as_onnx(graph), feeds := {"x": normal(1, 64, side, side)})
    assert ("winograd" in kernels_of(runner, feeds)) == used
