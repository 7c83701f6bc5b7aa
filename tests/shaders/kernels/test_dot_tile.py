"""Matmuls whose model lets activations be rounded to bytes, on a stand-in for a GPU with integer dot products."""

from contextlib import ExitStack

import numpy as np
import onnx
import pytest

import lahar
from benchmarks import experts
from lahar._cli.sample_graphs import octets
from lahar._runner import run_observed
from lahar.scheduler.diagnostics import autotune
from tests.answers import as_onnx, assert_agrees, assert_close, kernels_of, normal
from tests.graphs.samples import graph_of, only_on

pytestmark = only_on("discrete")


@pytest.fixture
def gpu(load, limit, monkeypatch):
    """Loads a graph on a device that has dot products and, unless `limits` say so, no cooperative matrices."""
    if not load.target.dot_products:
        pytest.skip("this driver has no integer dot products")
    monkeypatch.setenv("LAHAR_TARGET", "discrete")
    with ExitStack() as stack:

        def open_runner(graph, precision="fp32", **limits):
            limit(**{"matrices": None, **limits})
            return stack.enter_context(lahar.Runner(graph, "vulkan", precision=precision))

        yield open_runner


class Layer:
    """MatMulNBits with random weights, and its answer by hand."""

    def __init__(self, depth, columns, bits=4, block=32, zeros=None, level=4, seed=0):
        random, blocks = np.random.default_rng(seed), -(-depth // block)
        packed, scales = random.integers(0, 256, (columns, blocks, block * bits // 8), "u1"), normal(columns, blocks)
        centres = np.full((columns, blocks), 1 << bits - 1)
        self.inputs = [packed, scales]
        if zeros == "packed":
            self.inputs.append(octets(columns, -(-blocks * bits // 8)))
            centres = self._codes(self.inputs[-1], bits)[:, :blocks]
        elif zeros == "floats":
            self.inputs.append(centres := normal(columns, blocks, seed=1) + 8)
        weights = (self._codes(packed, bits) - np.float64(centres[..., None])) * scales[..., None]
        self.weights = weights.reshape(columns, -1)[:, :depth].T
        self.attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}

    @staticmethod
    def _codes(packed, bits):
        return (packed[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1).reshape(*packed.shape[:-1], -1)

    def __call__(self, b, x):
        return b.MatMulNBits(x, *self.inputs, **self.attributes)

    def answer(self, x):
        return np.float32(rounded(x) @ self.weights)


def rounded(x):
    blocks = np.float32(x).reshape(len(x), -1, 32)
    largest = np.where(blocks.any(2, keepdims=True), abs(blocks).max(2, keepdims=True), 1)
    return (np.rint(blocks * (127 / largest)) * np.float64(largest) / 127).reshape(x.shape)


def run(gpu, layers, x, **options):
    """The answer, and the kernels that gave it."""
    runner = gpu(graph_of(layers, x=(x.dtype.type, "n", x.shape[1])), **options)
    return runner.run({"x": x})["y"], kernels_of(runner, {"x": x})


@pytest.mark.parametrize(("rows", "bits", "zeros"), [(1, 4, None), (3, 8, "packed"), (37, 4, "packed")])
def test_it_agrees_with_onnxruntime_which_rounds_alike(gpu, rows, bits, zeros):
    runner = gpu(graph := graph_of(Layer(576, 150, bits, zeros=zeros), x=("n", 576)))
    assert_agrees(runner, as_onnx(graph), feeds := {"x": normal(rows, 576)})
    assert kernels_of(runner, feeds) == ["dot_tile"]


@pytest.mark.parametrize(
    ("rows", "layer"),
    [
        (1, Layer(4256, 9, bits=8)),
        (2, Layer(160, 33, bits=2, block=64, zeros="floats")),
        pytest.param(8, Layer(32, 5, zeros="floats"), marks=pytest.mark.slow),
        pytest.param(20, Layer(2304, 40, block=128), marks=pytest.mark.slow),
        pytest.param(512, Layer(2048, 1000), marks=pytest.mark.slow),
    ],
    ids=["two stages", "a short last block", "one block", "split-K", "a prompt"],
)
def test_any_bits_and_blocks_of_weights_meet_blocks_of_32_activations(gpu, rows, layer):
    y, kernels = run(gpu, layer, x := normal(rows, len(layer.weights)))
    assert_close(y, layer.answer(x))
    assert kernels[0] == "dot_tile"


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 7, 21])
@pytest.mark.parametrize("limits", [{}, {"subgroup": 1, "accumulators": 16, "lanes": 128}], ids=["large", "small"])
def test_every_variant_is_right_over_ragged_edges(gpu, monkeypatch, rows, limits):
    monkeypatch.setattr(autotune, "ROUNDS", 1)
    layer, x = Layer(1120, 271), normal(rows, 1120)
    runner = gpu(graph_of(lambda b, x: b.Relu(layer(b, x)), x=("n", 1120)), **limits)
    outputs, observer = run_observed(runner, {"x": x}, autotune.Autotuner)
    assert_close(outputs["y"], np.maximum(layer.answer(x), 0))
    (contest,) = observer.results.values()
    assert not contest.wrong
    assert len(contest.seconds) > 1


def test_extreme_rows_keep_their_meaning_and_to_themselves(gpu):
    layer, x = Layer(96, 8), normal(8, 96)
    layer.inputs[1] /= 256
    x[0, 40], x[1, 0], x[2, 95] = np.nan, np.inf, -np.inf
    x[3], x[4], x[5], x[6], x[7, :32] = 0, x[4] * 3e37, x[5] * 1e-30, -abs(x[6]), 1e-42
    y, _ = run(gpu, layer, x)
    assert np.isnan(y[:3]).all()
    x[7, :32] = 0
    for got, row in zip(y[3:], x[3:], strict=True):
        assert_close(got, np.float32(rounded(row[None]) @ layer.weights / 256)[0])


def test_a_gated_units_projections_are_one_dispatch_even_in_unlike_bits(gpu):
    gate, up, x = Layer(96, 20), Layer(96, 20, bits=8, seed=1), normal(2, 96)
    y, kernels = run(gpu, lambda b, x: b.Relu(gate(b, x)) * up(b, x), x)
    assert_close(y, np.maximum(gate.answer(x), 0) * up.answer(x))
    assert kernels == ["dot_tile"]


def test_an_epilogue_with_many_operands_leaves_room_for_the_codes(gpu):
    layer, x, biases = Layer(64, 8, zeros="packed"), normal(2, 64), normal(7, 8)
    y, _ = run(gpu, lambda b, x: sum(biases, layer(b, x)), x)
    assert_close(y, layer.answer(x) + biases.sum(0))


@pytest.mark.parametrize(
    ("layer", "rows", "limits"),
    [
        (Layer(64, 8, level=3), 1, {}),
        (Layer(64, 8, block=16), 1, {}),
        (Layer(72, 8), 1, {}),
        (Layer(64, 8), 1, {"dot_products": False}),
        (Layer(64, 8), 1, {"bindings": 4}),
    ],
    ids=["a lower level", "short blocks", "a ragged depth", "no dot products", "few bindings"],
)
def test_other_matmuls_round_nothing(gpu, layer, rows, limits):
    y, kernels = run(gpu, layer, x := normal(rows, len(layer.weights)), **limits)
    assert_close(y, np.float32(x @ layer.weights))
    assert "dot_tile" not in kernels


def test_many_rows_are_left_to_cooperative_matrices_where_there_are_any(gpu, load):
    runner = gpu(graph_of(Layer(64, 8), x=("n", 64)), matrices=load.target.matrices)
    rounds = ["dot_tile" in kernels_of(runner, {"x": normal(rows, 64)}) for rows in (8, 9, 1)]
    assert rounds == [True, not load.target.matrices, True]


@pytest.mark.parametrize("tokens", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_each_chosen_expert_takes_rounded_activations(gpu, tokens):
    model, feeds = experts.mixture(4, quantized=True, hidden=64, inner=96), experts.feeds_of(tokens, 4, hidden=64)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    assert_agrees(runner := gpu(lahar.load(model)), model, feeds)
    assert "dot_tile" in (kernels := kernels_of(runner, feeds))
    assert not {"gemv", "shared_tile"} & set(kernels)


@pytest.mark.slow
def test_activations_that_are_stored_as_fp16_are_rounded_from_that(gpu):
    layer, x = Layer(64, 8), normal(3, 64)
    y, kernels = run(gpu, lambda b, x: layer(b, b.Relu(x)), x, precision="fp16")
    assert_close(y, layer.answer(np.float16(np.maximum(x, 0))))
    assert kernels[-1] == "dot_tile"


def test_a_norm_of_one_row_takes_no_dispatch_of_its_own(gpu):
    layer, x, gains = Layer(96, 20), normal(1, 96), normal(96)
    runner = gpu(graph_of(lambda b, x: layer(b, b.RMSNormalization(x, gains)), x=x.shape))
    assert_close(runner.run({"x": x})["y"], layer.answer(x / np.sqrt((x * x).mean() + 1e-5) * gains))
    assert kernels_of(runner, {"x": x}) == ["dot_tile"]


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"allocation_bytes": 1 << 16}], ids=["in windows", "in shards"])
def test_weights_past_the_devices_limits_are_rounded_against_too(gpu, limits):
    layer, x = Layer(512, 600), normal(2, 512)
    y, kernels = run(gpu, layer, x, binding_bytes=1 << 15, **limits)
    assert_close(y, layer.answer(x))
    assert kernels.count("dot_tile") > 1
