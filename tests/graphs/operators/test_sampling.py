"""GridSample and DeformConv."""

import numpy as np
import pytest

from benchmarks.operator_cases import Fed, layer, normal, uniform, weights
from tests.graphs.operators.one_layer import check
from tests.graphs.samples import only_on


@only_on("host", "vulkan")
def test_sampling_the_nearest_integer_keeps_all_its_bits(load):
    x, grid = np.int64([[[[2**40 + 1, 2**24 + 1]]]]), np.float32([[[[0.9, 0], [-0.9, 0], [3, 0]]]])
    model, feeds = layer("GridSample", Fed(x), Fed(grid), mode="nearest")
    assert load(model).run(feeds)["y0"].ravel().tolist() == [2**24 + 1, 2**40 + 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("linear", 2), ("cubic", 2), ("linear", 3)])
def test_grid_sample_agrees_with_onnxruntime(load, mode, rank, padding_mode):
    x, grid = normal(2, 9, *(7, 5, 6)[:rank]), uniform(2, *(4, 9, 3)[:rank], rank, low=-1.6, high=1.6)
    for corners in (0, 1):
        case = layer("GridSample", x, grid, mode=mode, padding_mode=padding_mode, align_corners=corners)
        check(load, case, free=corners)


@pytest.mark.slow
@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 3), (6, 2)])
def test_deformable_convolution_agrees_with_onnxruntime(load, group, offset_group):
    offsets, mask = normal(2, offset_group * 12, 4, 7), uniform(2, offset_group * 6, 4, 7)
    operands = normal(2, 12, 9, 8), weights(6, 12 // group, 3, 2), offsets, weights(6), mask
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [0, 1, 0, 0], "opset": 22}
    check(load, layer("DeformConv", *operands, group=group, offset_group=offset_group, **window))
