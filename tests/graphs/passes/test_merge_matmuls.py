"""Three projections of one input become one matmul, and each still gives its own numbers."""

import numpy as np
import pytest

from tests.answers import as_onnx, assert_agrees, assert_close, kernels_of, normal
from tests.graphs.operators.test_gguf import program_of, tame_blocks
from tests.graphs.samples import graph_of, only_on

pytestmark = only_on("vulkan", "discrete", "minimal")

WQ, WK, WV = normal(32, 48), normal(32, 16), normal(32, 16, seed=1)


def heads(b, x):
    return b.Transpose(b.Reshape(x, [0, 0, -1, 8]), perm=[0, 2, 1, 3])


def plain(b, x):
    return x @ WQ, x @ WK, x @ WV


def some_biased(b, x):
    return x @ WQ + normal(48), x @ WK, normal(16) + x @ WV


def scaled_after_heads(b, x):
    return heads(b, x @ WQ + normal(48)) * 0.35, heads(b, x @ WK) * -2, heads(b, x @ WV + normal(16))


def biased_after_scale(b, x):
    return x @ WQ * 3 + normal(48), x @ WK + normal(16), x @ WV * 2


def biased_along_another_axis(b, x):
    return b.Transpose(x @ WQ, perm=[0, 2, 1]) + normal(5), x @ WK, x @ WV


def biased_by_head(b, x):
    return x @ WQ, heads(b, x @ WK) + normal(8), x @ WV


def activated(b, x):
    return b.Relu(x @ WQ), b.Tanh(x @ WK + normal(16)), x @ WV


def read_twice(b, x):
    q, k, v = x @ WQ, x @ WK + normal(16), x @ WV
    return q, q + normal(48), k * 2, k * 3, v * v


MERGED = (
    plain,
    some_biased,
    scaled_after_heads,
    biased_after_scale,
    biased_along_another_axis,
    biased_by_head,
    read_twice,
)


@pytest.mark.parametrize(("projections", "matmuls"), [*((x, 1) for x in MERGED), (activated, 3)])
def test_three_projections_are_one_matmul_unless_that_costs_dispatches(load, projections, matmuls):
    graph = graph_of(lambda b, x: {f"y{n}": y for n, y in enumerate(projections(b, x))}, x=("n", 5, 32))
    runner, feeds = load(graph), {"x": normal(3, 5, 32)}
    assert_agrees(runner, as_onnx(graph), feeds)
    assert sum(len(step.matmuls) for step in program_of(runner).steps) == matmuls


def test_one_projections_infinities_stay_out_of_the_others(load):
    def layers(b, x):
        return {"q": (x @ WQ + np.full(48, np.inf, "f4")) * 0, "k": x @ WK, "v": x @ WV * np.float32(np.inf)}

    x = normal(7, 32)
    expected = {"q": np.full((7, 48), np.nan, "f4"), "k": x @ WK, "v": x @ WV * np.float32(np.inf)}
    assert_close(load(graph_of(layers, x=("n", 32))).run({"x": x}), expected)


def test_self_attention_projects_in_one_dispatch(load):
    def layers(b, x):
        q, k, v = (heads(b, x @ (normal(32, 32, seed=n) / 6) + normal(32, seed=n)) for n in range(3))
        return b.Softmax(q * 0.35 @ b.Transpose(k, perm=[0, 1, 3, 2])) @ v

    runner, feeds = load(graph := graph_of(layers, x=(2, "n", 32))), {"x": normal(2, 9, 32)}
    assert_agrees(runner, as_onnx(graph), feeds)
    assert load.kind != "discrete" or kernels_of(runner, feeds) == ["shared_tile", "flash_attention"]


def four_bits(b, x, columns, seed, zeros=False, **attributes):
    random, attributes = np.random.default_rng(seed), {"block_size": 32, "bits": 4} | attributes
    blocks = 64 // attributes["block_size"]
    codes = random.integers(0, 256, (columns, blocks, 8 * attributes["bits"] // blocks), np.uint8)
    points = random.integers(0, 256, (columns, 1), np.uint8) if zeros else None
    return b.MatMulNBits(x, codes, normal(columns, blocks, seed=seed), points, K=64, N=columns, **attributes)


@pytest.mark.parametrize(
    ("common", "last", "matmuls"),
    [
        ({}, {}, 1),
        ({"zeros": True}, {}, 1),
        *(
            pytest.param({}, unlike, 3, marks=pytest.mark.slow)
            for unlike in ({"zeros": True}, {"bits": 8}, {"block_size": 16}, {"accuracy_level": 1})
        ),
    ],
    ids=str,
)
def test_three_packed_projections_are_one_matmul_if_they_are_packed_alike(load, common, last, matmuls):
    def layers(b, x):
        q, k = four_bits(b, x, 64, 0, **common) + normal(64), four_bits(b, x, 24, 1, **common)
        return {"q": q, "k": k, "v": four_bits(b, x, 24, 2, **common | last)}

    runner = load(graph := graph_of(layers, x=(1, 64)))
    assert_agrees(runner, as_onnx(graph), {"x": normal(1, 64)})
    assert sum(len(step.matmuls) for step in program_of(runner).steps) == matmuls


def test_codes_that_a_format_reads_several_times_are_merged_into_one_tensor(load):
    data, weights = tame_blocks("gguf:iq4_nl", [24, 64])

    def layers(b, x):
        parts = (b.DequantizePacked(b.constant(x), format="gguf:iq4_nl", shape=[8, 64]) for x in np.split(data, 3))
        return b.Concat(*(b.Gemm(x, part, transB=1) for part in parts), axis=1)

    runner, x = load(graph_of(layers, x=(1, 64))), normal(1, 64)
    assert_close(runner.run({"x": x})["y"], np.float32(np.float64(x) @ weights.T))
    program = program_of(runner)
    assert (sum(len(step.matmuls) for step in program.steps), len(program.weights)) == (1, 2)
