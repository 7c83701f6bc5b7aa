"""Winograd's convolution is used where it pays, and keeps its error bound."""

import numpy as np
import pytest

from lahar.graphs.passes import winograd
from tests.answers import as_onnx, assert_agrees, kernels_of, normal
from tests.graphs.samples import graph_of, only_on

pytestmark = only_on("vulkan", "discrete")

BOUNDS = {2: 2e-6, 4: 1e-5}
"""As docs/operators.md states them."""


@pytest.fixture(params=[2, 4])
def tile(request, monkeypatch):
    monkeypatch.setattr(winograd, "_cost", lambda tile, *rest: tile != request.param)
    return request.param


def test_ragged_tiles_and_uneven_padding_are_right_and_take_an_epilogue(load, tile):
    def layers(b, x):
        return b.Relu(b.Conv(x, normal(24, 18, 3, 3), normal(24), pads=[1, 0, 2, 1]))

    runner = load(graph := graph_of(layers, x=("n", 18, "h", "w")))
    for shape in [(2, 18, 9, 11), (1, 18, 2, 2)]:
        assert_agrees(runner, as_onnx(graph), feeds := {"x": normal(*shape)})
    assert kernels_of(runner, feeds).count("winograd") == 2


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
def test_it_is_chosen_by_cost(load, channels, side, used):
    graph = graph_of(
        lambda b, x: b.Conv(x, normal(channels, channels, 3, 3), pads=[1] * 4), x=("n", channels, side, side)
    )
    assert ("winograd" in kernels_of(load(graph), {"x": (1, channels, side, side)})) == used
