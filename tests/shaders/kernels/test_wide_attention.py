"""Attention in one kernel, on a software driver that loads by device address."""

import numpy as np
import pytest

from tests.answers import as_onnx, assert_agrees, assert_close, kernels_of, normal
from tests.graphs.samples import graph_of, only_on
from tests.shaders.kernels.test_gpu_family import all_candidates, attention  # noqa: F401

pytestmark = only_on("vulkan")


@pytest.fixture(autouse=True)
def by_address(load):
    if not load.target.uniform_pointers:
        pytest.skip("it needs lavapipe from Mesa 26")


@pytest.mark.parametrize(("queries", "keys", "size", "features"), [(37, 29, 12, 20), (16, 6, 1, 1)])
def test_every_block_is_right_over_ragged_edges(all_candidates, queries, keys, size, features):  # noqa: F811
    names = all_candidates(attention, q=normal(2, queries, size), k=normal(2, keys, size), v=normal(2, keys, features))
    assert names[:2] == ["wide_attention 6 1", "wide_attention 12 1"]


def test_it_keeps_softmaxs_meaning_at_the_ends_of_the_range(load):
    runner = load(graph_of(attention, q=(1, "n", 8), k=(1, "s", 8), v=(1, "s", 8), mask=("n", "s")))
    mask, v, nan = np.zeros((20, 70), "f4"), normal(1, 70, 8), np.full(8, np.nan)
    mask[0], mask[1], mask[2, :69], mask[3, 40], mask[4, 3] = np.finfo("f4").min, -np.inf, -np.inf, 1e30, np.nan
    feeds = {"q": normal(1, 20, 8), "k": normal(1, 70, 8), "v": v, "mask": mask}
    assert_close(runner.run(feeds)["y"][0, :5], np.float32([v[0].mean(0), nan, v[0, 69], v[0, 40], nan]))
    assert kernels_of(runner, feeds) == ["wide_attention"]
    assert not runner.run(feeds | {"k": v[:, :0], "v": v[:, :0], "mask": mask[:, :0]})["y"].any()


def test_it_takes_padded_values_and_keys_as_pytorch_transposes_them(load):
    def layers(b, q, k, v):
        keys = b.Reshape(b.Transpose(b.Reshape(k, [6, -1, 8]), perm=[0, 2, 1]), [2, 3, 8, -1])
        return b.Softmax(q @ (keys * 0.5)) @ b.Pad(v, [0, 0, 1, 0, 0, 0, 1, 0])

    graph = graph_of(layers, q=(2, 3, "n", 8), k=(2, 3, "s", 8), v=(2, 3, "t", 8))
    feeds = {"q": normal(2, 3, 40, 8), "k": normal(2, 3, 15, 8), "v": normal(2, 3, 13, 8)}
    assert_agrees(runner := load(graph), as_onnx(graph), feeds)
    assert kernels_of(runner, feeds) == ["elementwise", "wide_attention"]
