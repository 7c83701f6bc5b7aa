"""Pools, transposed convolutions and Col2Im: their work follows the data, whatever the attributes say."""

import numpy as np
import pytest

from benchmarks.operator_cases import CASES, Fed, layer, normal, weights
from tests.answers import assert_close
from tests.graphs.operators.one_layer import check, operations, with_free_axes
from tests.graphs.samples import only_on


@only_on("host")
@pytest.mark.parametrize("op", ["AveragePool", "MaxPool", "LpPool"])
def test_a_window_far_larger_than_the_input_costs_what_the_input_does(load, op):
    case = layer(op, normal(1, 8, 7, 7), kernel_shape=[1280] * 2, strides=[1280] * 2, ceil_mode=1)
    check(load, case)
    assert operations(load, case) < 10 * 8 * 7 * 7


@only_on("host")
@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("MaxPool, 13 x 13", 2 * 13 * 512 * 20 * 20),
        ("Conv, dilated", 2 * 256 * 64 * 33 * 33),
        ("Col2Im", 4 * 40 * 49 * 720),
        ("ConvTranspose, dilated", 2 * 9 * 64 * 64 * 56 * 56),
    ],
)
def test_no_zero_and_no_shared_term_is_computed(load, name, most):
    assert operations(load, CASES[name](1)) <= most


@only_on("vulkan")
def test_large_windows_agree_with_onnxruntime(load):
    window = {"kernel_shape": [19, 5], "strides": [3, 2], "pads": [9, 2, 8, 1], "ceil_mode": 1}
    check(load, layer("AveragePool", normal(1, 2, 7, 9), **window), free=True)
    check(load, layer("Col2Im", normal(1, 12, 20), [9, 11], [2, 3], strides=[2, 2], dilations=[1, 1], pads=[0] * 4))


@only_on("host")
def test_a_wide_reflection_does_not_overflow(load):
    x = normal(60000)
    model, feeds = layer("Pad", x, [50000, 0], mode="reflect")
    assert_close(load(model).run(feeds)["y0"], np.pad(x.array, (50000, 0), "reflect"), 0)


@only_on("host")
@pytest.mark.parametrize("size", range(1, 8))
def test_taps_that_only_meet_padding_change_nothing(load, size):
    attributes = {"dilations": [3, 4], "pads": [6, 9, 7, 4], "strides": [1, 2]}
    check(load, layer("Conv", normal(1, 2, size, size), weights(3, 2, 5, 4), **attributes), free=size % 2)


def _sides(random, rank, most):
    return random.integers(1, most + 1, rank).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_pools_agree_with_onnxruntime(load, seed):
    random, rank = np.random.default_rng(seed), 1 + seed % 2
    kernel, dilations = _sides(random, rank, 30 if seed % 5 else 4), _sides(random, rank, 2)
    pads = [int(random.integers(n // 2, n)) for n in kernel * 2]
    spans = [(n - 1) * d + 1 - pads[i] - pads[i + rank] for i, (n, d) in enumerate(zip(kernel, dilations, strict=True))]
    x = Fed(normal(2, 2, *(max(n, 2) + int(random.integers(0, 9)) for n in spans)).array.round(1))
    op, extra = [("MaxPool", {"outputs": 2}), ("LpPool", {}), ("AveragePool", {"count_include_pad": seed // 3 % 2})][
        seed % 3
    ]
    window = {"kernel_shape": kernel, "dilations": dilations, "pads": pads, "strides": _sides(random, rank, 5)}
    check(load, layer(op, x, **window, ceil_mode=seed // 6 % 2, **extra), free=seed % 4 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_transposed_convolutions_agree_with_onnxruntime(load, seed):
    random, rank, group = np.random.default_rng(seed), 1 + seed % 2, 1 + seed // 2 % 2
    strides, dilations = _sides(random, rank, 6), _sides(random, rank, 1 if seed % 3 == 0 else 6)
    attributes = {"strides": strides, "dilations": dilations, "pads": random.integers(0, 2, 2 * rank).tolist()}
    attributes["output_padding"] = [int(random.integers(n)) for n in strides]
    x, filters = normal(2, 4, *(n + 2 for n in _sides(random, rank, 5))), weights(4, 3, *_sides(random, rank, 7))
    check(load, layer("ConvTranspose", x, filters, group=group, **attributes), free=seed % 5 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_col2im_adds_each_block_in_its_place(load, seed):
    random, rank = np.random.default_rng(seed), 1 + seed // 2 % 3
    block, positions, strides, dilations = (np.array(_sides(random, rank, n)) for n in (5, 5, 4, 4))
    block[0] += 80 * (seed % 3 == 0)
    pads = random.integers(0, 2, 2 * rank)
    image = (positions + 1) * strides + (block - 1) * dilations + 1 - pads[:rank] - pads[rank:]
    x = normal(2, 2 * block.prod(), (positions + 2).prod())
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    padded = np.zeros((2, 2, *(image + pads[:rank] + pads[rank:])))
    for tap in np.ndindex(*block):
        cells = map(slice, tap * dilations, tap * dilations + (positions + 1) * strides + 1, strides)
        padded[:, :, *cells] += x.array.reshape(2, 2, *block, *(positions + 2))[:, :, *tap]
    model, feeds = layer("Col2Im", x, image, block, **attributes)
    got = load(with_free_axes(model) if seed % 4 == 0 else model).run(feeds)["y0"]
    assert_close(got, np.float32(padded[:, :, *map(slice, pads[:rank], pads[:rank] + image)]))
