"""Four bits lose less than plain rounding does, and mean in onnxruntime what they mean in Lahar."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lahar
import lahar.text
from lahar.text._graphs import graph_of
from lahar.text._graphs.blocks import BLOCK, rounded
from lahar.text._graphs.quantization import in_four_bits
from lahar.text._repository import find
from tests.answers import as_onnx, normal, onnxruntime_outputs
from tests.api.text.tiny import encoder_embeddings, tiny_encoder

pytestmark = pytest.mark.no_device


def restored(codes, scales, bits, depth):
    digits = (codes if bits == 8 else np.stack([codes & 15, codes >> 4], -1)).reshape(len(codes), -1)
    return ((digits.astype(np.float64) - 2 ** (bits - 1)) * scales.repeat(BLOCK, 1))[:, :depth]


def plainly_rounded(matrix, bits):
    """Q4_0's rule: the largest weight of a block gets the lowest code."""
    half, result = 2 ** (bits - 1), np.zeros(matrix.shape)
    for row, start in np.ndindex(len(matrix), -(-matrix.shape[1] // BLOCK)):
        block = matrix[row, (columns := slice(start * BLOCK, (start + 1) * BLOCK))].astype(np.float64)
        if scale := block[abs(block).argmax()] / -half:
            result[row, columns] = np.rint(block / scale).clip(-half, half - 1) * scale
    return result


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(1, 130), st.sampled_from([4, 8]), st.integers(-30, 30), st.integers(0, 99))
def test_no_row_loses_more_than_with_plain_rounding(rows, depth, bits, power, seed):
    random = np.random.default_rng(seed)
    matrix = np.float32(random.standard_t(3, (rows, depth)) * 10.0**power * random.integers(2, size=(rows, 1)))
    importance = 10 ** random.uniform(-4, 0, depth)
    ours, plain = restored(*rounded(matrix, bits, importance), bits, depth), plainly_rounded(matrix, bits)
    lost, plainly_lost, energy = (np.square(x - matrix) @ importance for x in (ours, plain, np.zeros(matrix.shape)))
    assert (lost <= plainly_lost + 1e-6 * energy).all()


def network(loud):
    """An embedding with these channels far louder than the rest, a Gemm of a ragged depth, and a tied output."""
    b, table = lahar.GraphBuilder(), normal(200, 64, seed=1)
    table[:, loud] *= 30
    tied = b.constant(table)
    x = b.Reshape(b.Gather(tied, b.input("input_ids", "int64", (1, "new"))), [-1, 64])
    hidden = x @ (weights := normal(64, 40, seed=2))
    y = b.Gemm(hidden, normal(64, 40, seed=3), normal(64, seed=4), transB=1)
    return b.build({"hidden": hidden, "logits": y @ b.Transpose(tied)}), table, weights


def run(graph):
    with lahar.Runner(graph, "host") as runner:
        return runner.run({"input_ids": np.arange(200)[None]})


def test_onnxruntime_reads_the_quantised_graph_as_lahar_does():
    graph, table, _ = network([])
    small = in_four_bits(graph, 100)
    assert not {"MatMul", "Gemm", "Gather"} & {layer["op"] for layer in small.dag.nodes.values()}
    assert [x.size for x in small.constants.values()].count(table.size) == 1
    found, exact = run(small)["logits"], run(graph)["logits"]
    expected = onnxruntime_outputs(as_onnx(small), {"input_ids": np.arange(200)[None]})["logits"]
    np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max())
    assert np.linalg.norm(found - exact) < 0.15 * np.linalg.norm(exact)


def test_the_weights_of_loud_channels_lose_far_less():
    graph, table, weights = network([3, 40])
    blind = restored(*rounded(weights.T, 4, np.ones(64)), 4, 64).T
    error = run(in_four_bits(graph, 100))["hidden"] - table @ weights
    assert np.linalg.norm(error) < 0.6 * np.linalg.norm(table @ (blind - weights))


def test_an_encoder_gets_one_product_for_its_attention_and_keeps_its_positions_exact(tmp_path):
    graph = graph_of(find(tiny_encoder(tmp_path)), "int4")
    assert [x.shape for x in graph.constants.values() if x.dtype == np.float32].count((64, 32)) == 1
    assert [layer["op"] for layer in graph.dag.nodes.values()].count("MatMulNBits") == 1
    with lahar.text.load(tmp_path, quantize="int4", device="host") as model:
        texts = ["one sentence", "another"]
        assert (model.embed(texts) * encoder_embeddings(tmp_path, texts)).sum(1).min() > 0.99
