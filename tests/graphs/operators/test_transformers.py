"""onnxruntime's own operators, beside onnxruntime."""

import math
from itertools import product

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import lahar
from tests.answers import assert_close, normal, onnxruntime_outputs
from tests.graphs.operators.microsoft_cases import (
    LOWEST,
    SWEEPS,
    attention,
    case,
    flags,
    gqa,
    mha,
    multimodal_rotary,
    quantized_cache,
    sliding,
)
from tests.graphs.samples import agrees, graph_of, only_on

everywhere = only_on("vulkan", "discrete", "host")
# These operators are built from primitives that other tests run on a software driver's own kernels.
on_gpu_kernels = only_on(pytest.param("vulkan", marks=pytest.mark.slow), "discrete", "host")

X, Z, V = normal(2, 5, 64), normal(2, 5, 64, seed=1), normal(64)
MASK, ANGLES = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]), normal(20, 8)
CACHES, MS = (np.cos(ANGLES), np.sin(ANGLES)), {"domain": "com.microsoft"}
W, BIAS, PAST = normal(64, 192) / 8, normal(192), normal(2, 2, 4, 3, 16)


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


CASES = {
    "Gelu": lambda b, x, z: (b.Gelu(x, **MS), b.FastGelu(x, V), b.BiasGelu(x, V), b.QuickGelu(x)),
    "FusedMatMul": lambda b, x, z: (
        b.FusedMatMul(x, z, transA=1, alpha=0.5),
        b.FusedMatMul(x, z, transB=1, transBatchA=1, transBatchB=1),
    ),
    "Simplified": lambda b, x, z: b.SimplifiedLayerNormalization(x, V, epsilon=1e-5),
    "Skip": lambda b, x, z: b.SkipLayerNormalization(x, z, V, -V, 2 * V, outputs=4)[::3],
    "SkipSimplified": lambda b, x, z: b.SkipSimplifiedLayerNormalization(x, z, V, outputs=4)[::3],
    "Rotary": lambda b, x, z: b.RotaryEmbedding(x, np.array([3]), *CACHES, **MS),
    "Rotary, interleaved and partial": lambda b, x, z: b.RotaryEmbedding(
        x, np.arange(10).reshape(2, 5), *CACHES, interleaved=1, num_heads=2, rotary_embedding_dim=16, **MS
    ),
    "Attention, ends": lambda b, x, z: b.Attention(x, W, BIAS, np.int32([5, 2]), num_heads=4, **MS),
    "Attention, ends and starts": lambda b, x, z: b.Attention(x, W, BIAS, np.int32([5, 4, 1, 0]), num_heads=4, **MS),
    "Attention, flags": lambda b, x, z: b.Attention(x, W, BIAS, MASK, None, normal(2, 4, 5, 5), num_heads=4, **MS),
    "Attention, past": lambda b, x, z: b.Attention(
        x, W, BIAS, None, PAST, num_heads=4, unidirectional=1, outputs=2, **MS
    ),
    "MultiHead": lambda b, x, z: b.MultiHeadAttention(x, z, -z, BIAS, MASK, num_heads=4),
    "MultiHead, past": lambda b, x, z: b.MultiHeadAttention(
        x, z, -z, None, None, None, *PAST, num_heads=4, unidirectional=1, outputs=3
    ),
    "MultiHead, cross": lambda b, x, z: b.MultiHeadAttention(x, *PAST, num_heads=4),
}


@on_gpu_kernels
@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees(load, name):
    agrees(load, CASES[name], x=X, z=Z)


def assert_elements_agree(runner, layer, expected):
    got = runner.run(layer.feeds)
    for name, array in expected.items():
        tolerance = 4e-3 if array.dtype == np.float16 else 3e-5
        np.testing.assert_allclose(got[name], array, tolerance, tolerance, err_msg=f"{name} of {layer}", strict=True)


LARGE = np.full((1, 2, 16), 40000, "f4") + 900 * normal(1, 2, 16)
CORNERS = {
    "no new keys": gqa(2, 1, 5, keys=0, lengths=[5, 3], do_rotary=1),
    "a first prompt's position ids": gqa(1, 4, 0, do_rotary=1, ids=[[0, 0, 1, 2]], qk_output=0, causal=1),
    "a sliding cache of 8 bits": quantized_cache(sliding(1, 3, 4, 9, do_rotary=1), 8, "PER_CHANNEL"),
    "a cache of 4 bits": quantized_cache(gqa(2, 1, 5, lengths=[6, 3]), 4, "PER_TENSOR"),
    "three positions in turns": multimodal_rotary(section=(2, 1, 1), mrope_layout=1, rotary_embedding_dim=8, scale=2.0),
    "three positions in runs": multimodal_rotary((1, 2, 3, 16), (1, 4, 3), interleaved=1),
    "an infinite filter": mha(mask=flags(2, 3), mask_filter_value=-np.inf),
    "more keys than causal queries": mha(2, 5, unidirectional=1),
    "every key masked": attention(mask=np.zeros((2, 5), "i4"), mask_filter_value=LOWEST, unidirectional=1),
    "a residual past fp16": case("SkipSimplifiedLayerNormalization", LARGE, LARGE, V[:16]).in_float16(),
    "a bias past fp16": case("BiasGelu", -LARGE, -LARGE[0, 0]).in_float16(),
}


@on_gpu_kernels
@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_agrees(load, name):
    layer = CORNERS[name]
    assert_elements_agree(load(layer.model), layer, onnxruntime_outputs(layer.model, layer.feeds))


@everywhere
@pytest.mark.slow
@pytest.mark.parametrize("sweep", SWEEPS)
def test_whatever_onnxruntime_accepts_agrees(load, sweep, shared_runners):
    """A device compiles kernels for each layer, so it gets about a dozen. What is refused has no answer to compare."""
    layers, compared = list(sweep()), 0
    layers = layers if load.kind == "host" else layers[:: len(layers) // 12 | 1]
    for layer in layers:
        try:
            expected = onnxruntime_outputs(layer.model, layer.feeds)
        except (Fail, InvalidArgument, RuntimeException):
            continue
        with shared_runners(load.kind).load(lahar.load(layer.model)) as runner:
            assert_elements_agree(runner, layer, expected)
        compared += 1
    assert compared > len(layers) / 2


@on_gpu_kernels
def test_embed_layer_normalization_agrees(load):
    def layers(b, ids, mask):
        tables = [b.constant(normal(rows, 64)) for rows in (30, 9, 2)]
        return b.EmbedLayerNormalization(ids, mask, *tables, b.constant(V), b.constant(-V), mask, outputs=2)

    agrees(load, layers, ids=np.arange(10, dtype="i4").reshape(2, 5), mask=MASK)


@on_gpu_kernels
@pytest.mark.parametrize("options", [{}, {"do_rotary": 1, "local_window_size": 2, "softcap": 2.0, "smooth_softmax": 1}])
@pytest.mark.parametrize(("batch", "new", "past", "packed"), [(2, 5, 0, False), (2, 1, 6, True), (1, 3, 4, False)])
def test_group_query_attention_agrees(load, batch, new, past, packed, options):
    def layers(b, q, k, v, keys, values, lengths, total):
        front = (b.Concat(q, k, v, axis=2), None, None) if packed else (q, k, v)
        caches = CACHES if options else ()
        return b.GroupQueryAttention(
            *front, keys, values, lengths, total, *caches, num_heads=4, kv_num_heads=2, outputs=3, **options
        )

    feeds = {"q": normal(batch, new, 64), "k": normal(batch, new, 32), "v": normal(batch, new, 32, seed=1)}
    feeds |= {"keys": normal(batch, 2, past, 16), "values": normal(batch, 2, past, 16, seed=1)}
    agrees(load, layers, **feeds, lengths=np.full(batch, past + new - 1, "i4"), total=np.array(past + new, "i4"))


def resident(tokens, capacity, window=4):
    """How many rows of a sliding cache hold anything, by the formula in onnxruntime's schema."""
    step = capacity - window + 1
    return tokens if tokens <= capacity else tokens - step * math.ceil((tokens - capacity) / step)


@on_gpu_kernels
@pytest.mark.parametrize("options", [{"do_rotary": 1, "sink": normal(4)}, {"bias": (1, 4), "softcap": 2.0}])
def test_a_sliding_cache_agrees_and_ignores_its_spare_rows(load, options):
    steps = list(product((4, 5, 7), (1, 3, 9), (0, 1, 3, 4, 5, 7, 8, 13)))
    runner = load(sliding(1, 1, 4, 0, **options).model)
    for capacity, new, before in steps if load.kind == "host" else [(7, 3, 7)]:
        layer = sliding(1, new, capacity, before, **options)
        expected = onnxruntime_outputs(layer.model, layer.feeds)
        for past, present in zip(layer.inputs[3:5], "kv", strict=True):
            past[:, :, resident(before, capacity) :] = np.nan
            expected[present][:, :, resident(before + new, capacity) :] = 0
        assert_elements_agree(runner, layer, expected)


@only_on("host")
def test_each_sequence_of_a_batch_slides_by_its_own_length(load):
    layer = sliding(3, 1, 4, 11, lengths=[4, 12, 5], do_rotary=1, bias=(3, 1))
    assert_elements_agree(load(layer.model), layer, onnxruntime_outputs(layer.model, layer.feeds))


@only_on("host")
def test_a_past_shorter_than_its_window_must_hold_every_token(load):
    runner = load(
        (whole := gqa(1, 3, 2, local_window_size=4))._replace(attributes=sliding(1, 3, 2, 2).attributes).model
    )
    y, k, v = onnxruntime_outputs(whole.model, whole.feeds).values()
    assert_close(runner.run(whole.feeds), {"y": y, "k": k[:, :, 1:], "v": v[:, :, 1:]})
    with pytest.raises(lahar.InputError, match="length is out of range"):
        runner.run(sliding(1, 3, 2, 3).feeds)


@on_gpu_kernels
def test_queries_and_keys_are_normalised_before_they_are_rotated(load):
    """onnxruntime has these norms only on GPUs, so it is given queries and keys that NumPy has normalised."""
    weights, plain = normal(2, 16), gqa(1, 3, 4, do_rotary=1)
    layer = gqa(1, 3, 4, do_rotary=1, later=[None, None, *weights], qk_norm_epsilon=0.5, k_norm_epsilon=2.0)
    for x, weight, epsilon in zip(plain.inputs, weights, (0.5, 2.0), strict=False):
        heads = x.reshape(-1, 16)
        heads *= weight / np.sqrt((heads**2).mean(1, keepdims=True) + epsilon)
    assert_elements_agree(load(layer.model), layer, onnxruntime_outputs(plain.model, plain.feeds))


@everywhere
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_block_quantised_weights_agree(load, bits, zeros):
    def layers(b, x, rows):
        zero, scales = [b.constant(codes(40, -(-3 * bits // 8)))] * zeros, b.constant(normal(40, 3))
        table = b.constant(codes(40, 12 * bits))
        return (
            b.MatMulNBits(x, codes(40, 3, 4 * bits), scales, *zero, K=80, N=40, bits=bits, block_size=32),
            b.GatherBlockQuantized(table, rows, scales, *zero, bits=bits, block_size=32),
        )

    agrees(load, layers, x=normal(2, 3, 80), rows=np.array([[3, 39]]))


@everywhere
def test_four_bit_weights_stay_packed(load):
    graph = graph_of(
        lambda b, x: b.MatMulNBits(x, codes(256, 8, 16), normal(256, 8), K=256, N=256, block_size=32), x=(1, 256)
    )
    runner = load(graph)
    before = runner.memory().used
    runner.run({"x": normal(1, 256)})
    assert 0 < runner.memory().used - before < 1.1 * graph.constant_bytes
