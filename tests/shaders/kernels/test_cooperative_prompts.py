"""Cooperative matrices serve fp16 models unasked, and quantised weights where fp16 activations are permitted."""

import ml_dtypes
import numpy as np
import pytest

from benchmarks import experts
from benchmarks.plans import planning_with
from lahar._runner import run_observed
from lahar.scheduler.diagnostics import autotune
from lahar.scheduler.planning.planner import Planner
from tests.answers import assert_close, kernels_of, normal, onnxruntime_outputs
from tests.graphs.operators.test_gguf import decoded, tame_blocks
from tests.graphs.samples import graph_of, only_on
from tests.shaders.kernels.test_dot_tile import Layer

pytestmark = only_on("discrete")

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def with_matrices(load):
    if not load.target.matrices:
        pytest.skip("this driver has no cooperative matrices")


def quantized(depth, columns, bits=4, block=32, size=0.01, zeros=False, dtype=np.float32, **options):
    """A graph of MatMulNBits, and its weights in float64."""
    random, blocks = np.random.default_rng(0), -(-depth // block)
    codes = random.integers(1 << bits, size=(columns, blocks, block))
    scales = (random.uniform(0.5, 1, (columns, blocks)) * size).astype(dtype)
    zero = random.integers(1 << bits, size=scales.shape).astype(dtype) if zeros else None
    packed = (codes.reshape(columns, blocks, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    options |= {"K": depth, "N": columns, "bits": bits, "block_size": block}
    graph = graph_of(lambda b, x: b.MatMulNBits(x, packed, scales, zero, **options), x=(dtype, "n", depth))
    weights = (codes - (zero[..., None] if zeros else 1 << bits - 1)) * scales[..., None].astype(float)
    return graph, weights.reshape(columns, -1)[:, :depth].T


def assert_each_row_close(got, expected, tolerance=1e-3):
    for row, wanted in zip(got, expected.astype(got.dtype), strict=True):
        assert_close(row, wanted, tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 160, "columns": 70, "accuracy_level": 4},
        pytest.param({"depth": 150, "columns": 70, "bits": 8, "block": 16, "accuracy_level": 2}, marks=SLOW),
        pytest.param({"depth": 256, "columns": 130, "bits": 2, "zeros": True, "accuracy_level": 3}, marks=SLOW),
        pytest.param({"depth": 4096, "columns": 64, "block": 128, "zeros": True, "accuracy_level": 4}, marks=SLOW),
    ],
)
def test_a_prompt_keeps_its_precision_in_each_row_however_large_or_small(load, options):
    graph, weights = quantized(**options)
    runner, x = load(graph), normal(67, len(weights))
    x *= np.float32([1, 1e6, 1e35, 1e-7, 1e-28, 0, *[1] * 61])[:, None]
    x[6, 9], x[7, 3], x[8, -1] = 3e5, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_each_row_close(runner.run({"x": x})["y"], x @ weights)
    assert kernels_of(runner, {"x": x}).count("cooperative_tile") == 1


def test_a_workgroup_shares_the_maximum_of_each_part_of_a_split_row(load):
    graph, weights = quantized(2048, 20, accuracy_level=4)
    runner, x = load(graph), normal(12, 2048)
    assert_close(runner.run({"x": x})["y"], np.float32(x @ weights), 1e-3)
    assert kernels_of(runner, {"x": x}) == ["reduction", "elementwise", "cooperative_tile", "reduction"]


@SLOW
def test_every_tile_unpacks_weights_and_the_check_allows_for_their_rounding(load, monkeypatch):
    monkeypatch.setattr(autotune, "ROUNDS", 1)
    graph, weights = quantized(192, 140, size=30.0, accuracy_level=4)
    outputs, observer = run_observed(load(graph), {"x": (x := normal(131, 192))}, autotune.Autotuner)
    assert_close(outputs["y"], np.float32(x @ weights), 1e-3)
    assert [name for contest in observer.results.values() for name in contest.wrong] == []
    assert sum("cooperative" in name for contest in observer.results.values() for name in contest.seconds) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"accuracy_level": 0},
        {"accuracy_level": 1},
        {"accuracy_level": 2, "size": 1e-7},
        {"accuracy_level": 2, "size": 1e4},
    ],
)
def test_float32_stays_unless_less_is_permitted_and_the_weights_fit(load, options):
    graph, weights = quantized(160, 70, **options)
    runner, x = load(graph), normal(20, 160)
    assert_close(runner.run({"x": x})["y"], np.float32(x @ weights))
    assert kernels_of(runner, {"x": x}) == ["shared_tile"]


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, "fp32"), pytest.param(np.float32, "fp16", marks=SLOW)])
def test_fp16_activations_need_no_permission_and_no_scales(load, dtype, precision):
    graph, weights = quantized(160, 70, dtype=dtype)
    runner, x = load(graph, precision=precision), normal(20, 160).astype(dtype)
    assert_close(runner.run({"x": x})["y"], (x @ weights).astype(dtype), 2e-3)
    assert kernels_of(runner, {"x": x}) == ["elementwise"] * (precision == "fp16") + ["cooperative_tile"]


@SLOW
def test_a_prompt_goes_through_quantised_experts_on_matrices(load):
    model, feeds = experts.mixture(4, True, 64, 96), experts.feeds_of(70, 4, hidden=64)
    expected = onnxruntime_outputs(model, feeds)
    model.graph.node[0].attribute.add(name="accuracy_level", i=4, type="INT")
    assert_close((runner := load(model)).run(feeds), expected, 3e-3)
    assert {x for x in kernels_of(runner, feeds) if x.endswith(("tile", "gemv"))} == {"cooperative_tile"}


@SLOW
@pytest.mark.parametrize("name", ["gguf:q4_k", "gguf:q6_k", "gguf:iq4_nl", "gguf:mxfp4", "bfloat16"])
def test_other_packed_weights_go_through_them_when_fp16_is_asked_for(load, name):
    if name == "bfloat16":
        weights = np.float32(data := normal(40, 256).astype(ml_dtypes.bfloat16))
        unpacking = lambda b, x: b.Cast(x, to="float32")  # noqa: E731
    else:
        data, _ = tame_blocks(name, [40, 256])
        if name == "gguf:mxfp4":
            data[::17] = 118 + data[::17] % 8  # Exponents such as a model has.
        weights = decoded(name, data, [40, 256])
        unpacking = lambda b, x: b.DequantizePacked(x, format=name, shape=[40, 256])  # noqa: E731
    graph = graph_of(lambda b, x: b.Gemm(x, unpacking(b, b.constant(data)), transB=1), x=("n", 256))
    runner, x = load(graph, precision="fp16"), np.float32(halves(20, 256))
    assert_close(runner.run({"x": x})["y"], np.float32(np.float64(x) @ weights.T), 1e-3)
    assert kernels_of(runner, {"x": x}) == ["elementwise", "cooperative_tile"]


def halves(*shape):
    return normal(*shape).astype(np.float16)


def test_an_fp16_matmul_uses_them_unasked_and_sums_in_float32(load):
    x, w = halves(20, 44), halves(44, 76)
    x[0, :2], w[:2] = 6e4, [[100], [-100]]  # These two terms would overflow an fp16 sum.
    x[0, 2:] = 0
    runner = load(graph_of(lambda b, x: x @ w, x=(np.float16, "n", 44)))
    assert_close(runner.run({"x": x})["y"], np.float16(x.astype(float) @ w), 1e-3)
    assert kernels_of(runner, {"x": x}) == ["cooperative_tile"]


def test_a_float32_matmul_of_widened_activations_keeps_its_weights_in_float32(load):
    layer, x = Layer(64, 40, level=0), halves(20, 64)
    runner = load(graph_of(lambda b, x: layer(b, b.Cast(x, to="float32")), x=(np.float16, "n", 64)))
    assert_close(runner.run({"x": x})["y"], np.float32(x @ layer.weights))


def test_float32_attention_over_widened_operands_keeps_its_softmax_in_float32(load):
    def layers(b, *operands):
        return b.Attention(*(b.Cast(x, to="float32") for x in operands), scale=1.0)

    q, k, v = halves(3, 1, 1, 40, 16)
    runner = load(graph_of(layers, **dict.fromkeys("qkv", (np.float16, *q.shape))))
    powers = np.exp(q.astype(float) @ k.mT)
    assert_close(runner.run({"q": q, "k": k, "v": v})["y"], np.float32(powers / powers.sum(-1, keepdims=True) @ v))


def test_an_fp16_convolution_uses_them_unasked(load):
    x, w = halves(2, 8, 7, 6), halves(12, 8, 3, 3)
    runner = load(graph_of(lambda b, x: b.Conv(x, w, pads=[1] * 4), x=(np.float16, *x.shape)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    assert_close(runner.run({"x": x})["y"], np.float16(np.einsum("nchwij,ocij->nohw", windows, w.astype(float))), 1e-3)
    assert "cooperative_tile" in kernels_of(runner, {"x": x})


@SLOW
def test_an_fp16_decoder_attends_on_them_unasked_even_over_a_states_rows(load):
    def layers(b, q, k, v, past_k, past_v):
        return dict(zip("ykv", b.Attention(q, k, v, None, past_k, past_v, is_causal=1, outputs=3), strict=True))

    new, past = (np.float16, 1, 1, "n", 16), (np.float16, 1, 1, "past", 16)
    runner = load(
        graph_of(
            lambda *given: {f"new_{n}": x for n, x in layers(*given).items()},
            q=new,
            k=new,
            v=new,
            past_k=past,
            past_v=past,
        )
    )
    q, k, v = halves(3, 1, 1, 40, 16)
    powers = np.exp(q.astype(float) @ k.mT / 4) * np.tri(40)
    expected, plans = np.float16(powers / powers.sum(-1, keepdims=True) @ v), []
    with (
        planning_with(lambda *given, plan=Planner.plan: plans.append(plan(*given)) or plans[-1]),
        runner.state(carry={"new_k": "past_k", "new_v": "past_v"}) as state,
    ):
        for rows in np.s_[:, :, :20], np.s_[:, :, 20:]:
            y = runner.run({"q": q[rows], "k": k[rows], "v": v[rows]}, state=state)["new_y"]
            assert_close(y, expected[rows], 2e-3)
    commands = [x for segment in plans[-1].segments for x in segment.commands if hasattr(x, "kernel")]
    assert any(x.kernel.name.startswith("cooperative_attention") for x in commands)
