"""The GEMV for real GPUs, over several stages of its rows and steps of its weights."""

import numpy as np
import pytest

from lahar._cli.sample_graphs import octets
from lahar.shaders.codegen.tensors import Tensors
from lahar.shaders.kernels.gpu import gemv
from tests.answers import as_onnx, assert_agrees, assert_close, kernels_of, normal
from tests.graphs.samples import graph_of, only_on

pytestmark = only_on("discrete", "minimal")


def four_bits(b, x, depth, columns):
    blocks = -(-depth // 32)
    return b.MatMulNBits(x, octets(columns, blocks, 16), normal(columns, blocks), K=depth, N=columns, block_size=32)


@pytest.mark.parametrize(("rows", "depth"), [(1, 4200), pytest.param(5, 1120, marks=pytest.mark.slow)])
def test_quantised_weights_longer_than_a_stage_are_right(load, rows, depth):
    runner = load(graph := graph_of(lambda b, x: four_bits(b, x, depth, 19), x=("n", depth)))
    assert_agrees(runner, as_onnx(graph), feeds := {"x": normal(rows, depth)})
    assert kernels_of(runner, feeds) == ["gemv"]


def test_a_free_depth_reads_nothing_past_its_end(load):
    """What lies there is the next row of A and the next column of B, which are infinite."""
    runner = load(graph_of(lambda b, x, w: b.Gemm(x, w, transB=1), x=(3, "k"), w=(5, "k")))
    for depth in (1101, 1100, 1029):
        x, w = normal(3, depth), normal(5, depth)
        expected = x[:2] @ w[:4].T
        x[2] = w[4] = np.inf
        assert_close(runner.run({"x": x, "w": w})["y"][:2, :4], expected)


@pytest.mark.parametrize("layers", [lambda b, x: x @ normal(2048, 512), lambda b, x: four_bits(b, x, 2048, 16)])
def test_the_loop_multiplies_only_weights_that_were_loaded_a_step_before(load, monkeypatch, cache, layers):
    late, word = [], Tensors._word

    def noted(tensors, one, which):
        late.extend([one] * bool(tensors.loaded))
        return word(tensors, one, which)

    carried, iteration = [], gemv.Pipeline.iteration
    monkeypatch.setattr(Tensors, "_word", noted)
    monkeypatch.setattr(gemv.Pipeline, "iteration", lambda own, n: carried.extend(own._loads) or iteration(own, n))
    assert kernels_of(load(graph_of(layers, x=(1, 2048))), {"x": (1, 2048)}) == ["gemv"]
    assert carried
    assert not late


@pytest.mark.parametrize("rows", [1, pytest.param(7, marks=pytest.mark.slow)])
@pytest.mark.parametrize("quantised", [True, False])
def test_twins_share_one_loop(load, rows, quantised):
    def layers(b, x):
        gate = four_bits(b, x, 1120, 37) if quantised else x @ normal(1120, 37)
        return b.Relu(gate) * (x @ normal(1120, 37, seed=1))

    runner = load(graph := graph_of(layers, x=(rows, 1120)))
    assert_agrees(runner, as_onnx(graph), feeds := {"x": normal(rows, 1120)})
    assert kernels_of(runner, feeds) == ["gemv"] or load.kind == "minimal"
