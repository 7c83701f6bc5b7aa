"""MoE and QMoE, against onnxruntime where it has the variant, and otherwise against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import lahar
from benchmarks import experts
from benchmarks.operator_cases import Fed, layer
from tests.answers import assert_agrees, assert_close, normal, onnxruntime_outputs
from tests.graphs.operators.one_layer import check, with_free_axes
from tests.graphs.samples import only_on

EXPERTS, HIDDEN, INNER = 4, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = {**SWIGLU, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.9}
FP4, FP8, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu


def weights(columns, depth, seed=0):
    return normal(EXPERTS, columns, depth, seed=seed) / np.float32(depth**0.5)


def fed(tokens):
    return Fed(normal(1, tokens, HIDDEN)), Fed(normal(tokens, EXPERTS))


def moe(op, *operands, **attributes):
    operands = ["" if x is None else x for x in operands]
    return layer(op, *operands, opset=24, domain="com.microsoft", **{"k": 2} | attributes)


def packed(codes, bits):
    flags = codes[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    return np.packbits(flags.reshape(*codes.shape[:-1], -1), -1, bitorder="little")


def codes_of(bits, *shape):
    return np.random.default_rng([bits, *shape]).integers(1 << bits, size=shape, dtype=np.uint8)


def integers(columns, depth, bits, block, has_zeros):
    """Packed codes, scales and zero points, and the floats that they stand for."""
    codes, blocks = codes_of(bits, EXPERTS, columns, depth), depth // (block or depth)
    scales = normal(EXPERTS, columns, blocks) / np.float32(depth**0.5 * 2 ** (bits - 2))
    zeros = codes_of(bits, EXPERTS, columns, blocks) if has_zeros else np.full(scales.shape, 1 << bits - 1)
    floats = (np.float32(codes) - np.float32(zeros).repeat(depth // blocks, 2)) * scales.repeat(depth // blocks, 2)
    scales, zeros = (x if block else x[..., 0] for x in (scales, zeros))
    return packed(codes, bits), scales, packed(zeros, bits) if has_zeros else None, floats


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def by_hand(feeds, expert, shares_of=lambda logits, best: softmax(logits[best])):
    """`expert(e, row)` is one expert's network."""
    x, logits = (np.float64(each) for each in feeds.values())
    rows = []
    for row, own in zip(x[0], logits, strict=True):
        best = np.argsort(-own)[:2]
        rows.append(sum(share * expert(e, row) for e, share in zip(best, shares_of(own, best), strict=True)))
    return np.float32([rows])


def interleaved(fc1, fc2):
    return lambda e, row: fc2[e] @ (silu(fc1[e, 0::2] @ row) * (fc1[e, 1::2] @ row))


def check_by_hand(load, case, *reference):
    model, feeds = case
    assert_close(load(model).run(feeds)["y0"], by_hand(feeds, *reference), 2e-5)


@pytest.mark.parametrize(
    ("attributes", "tokens"),
    [
        ({}, 1),
        ({"activation_type": "gelu", "k": 1}, 3),
        ({"activation_type": "silu", "k": 4, "normalize_routing_weights": 1}, 2),
        ({"activation_type": "identity"}, 0),
        ({**GPT_OSS, "normalize_routing_weights": 1}, 1),
        (GPT_OSS, 37),
    ],
)
def test_moe_agrees_with_onnxruntime(load, attributes, tokens):
    width = 2 * INNER if "swiglu_fusion" in attributes else INNER
    operands = weights(width, HIDDEN), normal(EXPERTS, width), weights(HIDDEN, INNER), normal(EXPERTS, HIDDEN)
    case = moe("MoE", *fed(tokens), *operands, **attributes)
    if tokens:
        check(load, case, 2e-5, free=tokens > 1)
    else:
        assert load(case[0]).run(case[1])["y0"].shape == (1, 0, HIDDEN)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "tokens"),
    [(4, 32, False, 1), (4, 16, True, 21), (4, 0, True, 2), (8, 0, False, 1), (2, 32, True, 3)],
)
def test_qmoe_agrees_with_onnxruntime(load, bits, block, has_zeros, tokens):
    (fc1, scales1, zeros1, _), (fc2, scales2, zeros2, _) = (
        integers(*shape, bits, block, has_zeros) for shape in [(2 * INNER, HIDDEN), (HIDDEN, INNER)]
    )
    operands = fc1, scales1, normal(EXPERTS, 2 * INNER), fc2, scales2, normal(EXPERTS, HIDDEN), None, None, None
    sizes = {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    check(load, moe("QMoE", *fed(tokens), *operands, zeros1, zeros2, **GPT_OSS, **sizes), 2e-5)


@pytest.mark.parametrize("normalizes", [0, 1])
def test_the_router_settles_ties_and_extremes_as_onnxruntime_does(load, normalizes):
    """Each expert answers with its own unit vector, so the result shows the shares."""
    logits = np.float32([[1, 1, 1, 1], [0, 3, 3, 3], [0, -200, -300, -400], [-np.inf, 1, -np.inf, -np.inf]])
    logits = np.concatenate([logits, np.float32([[np.nan, 1, 2, 3], [np.inf, 1, 2, 3], [1e30, -1e30, 1e30, 0]])])
    x, units = Fed(normal(len(logits), HIDDEN)), np.eye(EXPERTS, HIDDEN, dtype=np.float32)
    floats = weights(INNER, HIDDEN), None, 0 * weights(HIDDEN, INNER), units
    check(load, moe("MoE", x, Fed(logits), *floats, normalize_routing_weights=normalizes))

    (fc1, scales1, *_), (fc2, scales2, *_) = integers(INNER, HIDDEN, 4, 0, False), integers(HIDDEN, INNER, 4, 0, False)
    codes = fc1, scales1, None, fc2, 0 * scales2, units, *[None] * 6
    check(load, moe("QMoE", x, Fed(logits), *codes, normalize_routing_weights=normalizes))
    given = normal(*logits.shape) * np.float32(np.arange(len(logits)) != 1)[:, None]
    logits = np.nan_to_num(logits)
    check(load, moe("QMoE", x, Fed(logits), *codes, Fed(given), normalize_routing_weights=normalizes))


def test_weights_with_the_older_shapes_mean_the_same_bytes(load):
    fc1, fc2 = weights(INNER, HIDDEN).reshape(-1, HIDDEN, INNER), weights(HIDDEN, INNER).reshape(-1, INNER, HIDDEN)
    check(load, moe("MoE", *fed(2), fc1, None, fc2), 2e-5)


@only_on("host")
def test_codes_with_those_shapes_are_refused_as_prepacked(load):
    (fc1, scales1, *_), (fc2, scales2, *_) = (integers(*n, 4, 0, False) for n in [(INNER, HIDDEN), (HIDDEN, INNER)])
    operands = *fed(1), fc1.reshape(EXPERTS, HIDDEN, -1), scales1, None, fc2.reshape(EXPERTS, INNER, -1), scales2
    with pytest.raises(lahar.UnsupportedError, match="prepacked for CUDA"):
        load(moe("QMoE", *operands)[0])


@pytest.mark.parametrize(
    ("attributes", "activated"),
    [
        ({"activation_type": "silu"}, lambda g, u: silu(g) * u),
        ({"activation_type": "relu2"}, lambda g, u: np.maximum(g, 0) ** 2 * u),
        ({"activation_type": "swiglu", "activation_beta": 2.0}, lambda g, u: silu(g) * (u + 2)),
        ({"activation_type": "geglu", "swiglu_fusion": 1, "swiglu_limit": 0.1}, lambda g, u: gelu(g) * u),
        (
            {"activation_type": "swiglu", "swiglu_fusion": 2, "swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda g, u: np.minimum(silu(g), 0.5) * np.clip(u, -0.5, 0.5),
        ),
    ],
)
def test_gated_layouts_that_onnxruntimes_cpu_lacks(load, attributes, activated):
    gate, up, down = weights(INNER, HIDDEN), weights(INNER, HIDDEN, 1), weights(HIDDEN, INNER)
    if fusion := attributes.get("swiglu_fusion"):
        operands = np.stack([gate, up], 3 - fusion).reshape(EXPERTS, -1, HIDDEN), None, down
    else:
        operands = gate, None, down, None, up
    case = moe("MoE", *fed(2), *operands, normalize_routing_weights=1, **attributes)
    check_by_hand(load, case, lambda e, row: down[e] @ activated(gate[e] @ row, up[e] @ row))


def test_the_sparse_mixer_shares_only_among_near_ties(load):
    def shares(logits, best):
        for rank, expert in enumerate(best):
            near = (logits[expert] - logits) / np.maximum(abs(logits), logits[expert]) <= 0.02
            near[best[:rank]] = False
            yield softmax(np.where(near, logits, -np.inf))[expert]

    logits = np.float32([[1, 2, 0.5, 1.99], [5, 3, 2.97, 2.98], [-1, -1.01, -3, -1.015], [4, 3, 2, 1]])
    fc1, fc2 = weights(2 * INNER, HIDDEN), weights(HIDDEN, INNER)
    case = moe("MoE", fed(4)[0], Fed(logits), fc1, None, fc2, use_sparse_mixer=1, **SWIGLU)
    check_by_hand(load, case, interleaved(fc1, fc2), shares)


def test_projections_may_have_widths_of_their_own_such_as_three_bits(load):
    fc1, scales1, _, floats1 = integers(2 * INNER, HIDDEN, 3, 32, False)
    fc2, scales2, _, floats2 = integers(HIDDEN, INNER, 8, 32, False)
    sizes = {"block_size": 32, "fc1_expert_weight_bits": 3, "fc2_expert_weight_bits": 8, "weights_prepacked": 0}
    case = moe("QMoE", *fed(2), fc1, scales1, None, fc2, scales2, **SWIGLU, **sizes)
    check_by_hand(load, case, interleaved(floats1, floats2))


def float_codes(kind, columns, depth):
    """Weights, scales and global scales, and the floats that they stand for."""
    factors = np.float32([0.5, 0.3, 0.2, 0.1]) / np.float32(depth**0.5)
    if kind.endswith("fp4"):
        codes, block = codes_of(4, EXPERTS, columns, depth), 32 if kind == "fp4" else 16
        scales = (abs(normal(EXPERTS, columns, depth // block)) + 0.1).astype(E8M0 if kind == "fp4" else FP8)
        floats = np.float32(codes.view(FP4)) * np.float32(scales).repeat(block, 2) * factors[:, None, None]
        return packed(codes.mT, 4), scales, factors, floats
    codes = (3 * normal(EXPERTS, columns, depth)).astype(FP8)
    if kind == "fp8":
        return codes, None, factors, np.float32(codes) * factors[:, None, None]
    scales = normal(EXPERTS, -(-columns // 48), -(-depth // 48)) / 20
    return codes, scales, None, np.float32(codes) * scales.repeat(48, 1).repeat(48, 2)[:, :columns, :depth]


@pytest.mark.parametrize(("kind", "tokens"), [("fp4", 1), ("nvfp4", 9), ("fp8", 2), ("fp8 blocks", 1)])
def test_experts_of_four_and_eight_bit_floats(load, kind, tokens):
    fc1, scales1, global1, floats1 = float_codes(kind, 2 * INNER, HIDDEN)
    fc2, scales2, global2, floats2 = float_codes(kind, HIDDEN, INNER)
    operands = fc1, scales1, None, fc2, scales2, *[None] * 8, global1, global2
    blocks = {"block_size": 48} if kind == "fp8 blocks" else {}
    case = moe("QMoE", *fed(tokens), *operands, quant_type=kind.split()[0], **SWIGLU, **blocks)
    check_by_hand(load, case, interleaved(floats1, floats2))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (ml_dtypes.bfloat16, 8e-3)])
def test_experts_of_sixteen_bit_floats(load, dtype, tolerance):
    fc1, fc2 = weights(2 * INNER, HIDDEN).astype(dtype), weights(HIDDEN, INNER).astype(dtype)
    halves = [Fed(x.array.astype(dtype)) for x in fed(3)]
    model, feeds = moe("MoE", *halves, fc1, None, fc2, normalize_routing_weights=1, **SWIGLU)
    y = load(model).run(feeds)["y0"]
    assert y.dtype == dtype
    assert_close(np.float32(y), by_hand(feeds, interleaved(np.float64(fc1), np.float64(fc2))), tolerance)


def test_requests_share_a_batch(load):
    model, _ = moe("MoE", *fed(1), weights(2 * INNER, HIDDEN), None, weights(HIDDEN, INNER), **SWIGLU)
    for x in with_free_axes(model).graph.input:
        x.type.tensor_type.shape.dim[0].dim_param = "tokens"
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    requests = [{"x0": normal(n, 1, HIDDEN), "x1": normal(n, EXPERTS)} for n in (1, 7, 2, 12)]
    for feeds, outputs in zip(requests, load(model).stream(requests, max_batch=4), strict=True):
        assert_close(outputs, onnxruntime_outputs(model, feeds), 2e-5)


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"quant_type": "wfp4afp8"}, lahar.UnsupportedError, "QMoE with quant_type='wfp4afp8'"),
        ({"weights_prepacked": 1}, lahar.UnsupportedError, "QMoE with weights_prepacked=1"),
        ({"activation_type": "mish"}, lahar.UnsupportedError, "activation_type='mish'"),
        ({"dropout": 1}, lahar.GraphError, "dropout"),
        ({"k": 5}, lahar.GraphError, "its k, 5"),
        ({"swiglu_fusion": 0}, lahar.GraphError, "swiglu_fusion"),
        ({"block_size": 16}, lahar.GraphError, "2 blocks of scales"),
        ({"fc1_expert_weight_bits": 8}, lahar.GraphError, "fc1 weights"),
        ({"quant_type": "fp8"}, lahar.GraphError, "fc1 weights must be float8_e4m3fn"),
    ],
)
def test_what_does_not_fit_is_refused_at_load(change, error, message):
    (fc1, scales1, *_), (fc2, scales2, *_) = (integers(*n, 4, 32, False) for n in [(64, HIDDEN), (HIDDEN, INNER)])
    model, _ = moe("QMoE", *fed(1), fc1, scales1, None, fc2, scales2, **SWIGLU | change)
    with pytest.raises(error, match=message):
        lahar.Runner(lahar.load(model), "host")


@pytest.mark.slow
@pytest.mark.no_device
@only_on("vulkan")
@pytest.mark.parametrize(("count", "hidden", "inner"), [(128, 2048, 768), (32, 2880, 2880)], ids=["Qwen3", "gpt-oss"])
def test_a_layer_of_a_real_models_size(load, count, hidden, inner):
    runner = load(model := experts.mixture(count, True, hidden, inner))
    for tokens in (1, 3 * count):
        assert_agrees(runner, model, experts.feeds_of(tokens, count, hidden=hidden), 1e-4)
