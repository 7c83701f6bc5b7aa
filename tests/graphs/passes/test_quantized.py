"""Quantised weights stay in 8 or 4 bits on a device, and give the same answers."""

import numpy as np
import pytest

from lahar._cli.sample_graphs import octets
from tests.answers import as_onnx, assert_agrees, kernels_of, normal
from tests.graphs.samples import graph_of, only_on

pytestmark = only_on("vulkan", "discrete", "minimal")


def check(load, layers, x, most_bytes):
    graph = graph_of(layers, x=(x.dtype.type, "n", *x.shape[1:]))
    runner = load(graph)
    assert_agrees(runner, as_onnx(graph), {"x": x})
    (compiled,) = runner._model._executable.executor.compiler._programs
    assert sum(weight.count * weight.dtype.itemsize for weight in compiled.planner.program.weights) <= most_bytes
    return [step.core.primitive for step in compiled.planner.program.steps if step.matmuls]


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize(("dtype", "zero", "weights_zero"), [("u1", 200, 3), ("u1", 0, 128), ("i1", -128, 0)])
def test_integer_matmuls_use_dot_products_where_there_are_any(load, rows, dtype, zero, weights_zero):
    weights, zeros = octets(300, 128).view(dtype), np.array([zero, weights_zero], dtype)
    matmuls = check(load, lambda b, x: b.MatMulInteger(x, weights, *zeros), octets(rows, 300).view(dtype), 45_000)
    assert all(x.packed for x in matmuls) == (load.target.dot_products and load.kind != "vulkan")


@pytest.mark.parametrize(("channels", "group"), [(3, 1), (10, 2), (64, 1)])
def test_an_integer_convolution_pads_with_its_zero_point(load, channels, group):
    filters, options = octets(64, channels // group, 3, 3), {"pads": [1, 2, 0, 1], "strides": [2, 1], "group": group}
    layers = lambda b, x: b.ConvInteger(x, filters, np.uint8(99), np.uint8(17), **options)  # noqa: E731
    check(load, layers, octets(2, channels, 7, 6), 45_000)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("as_bias", [False, True])
def test_an_integer_matmul_may_give_attention_its_logits(load, rows, as_bias):
    def layers(b, x):
        logits = b.Cast(b.MatMulInteger(x, b.constant(octets(16, 12))), to=1) * 2e-5
        return b.Softmax(b.Cast(x, to=1) @ (normal(16, 12) / 999) + logits if as_bias else logits) @ normal(12, 8)

    check(load, layers, octets(rows, 16), 1 << 16)


def dequantized(b, codes, scales, zeros, **options):
    codes = b.constant(codes) if isinstance(codes, np.ndarray) else codes
    return b.DequantizeLinear(codes, b.constant(np.float32(scales)), zeros, **options)


@pytest.mark.parametrize(("dtype", "zero", "group"), [("u1", 99, 1), ("i1", -7, 2)])
def test_a_qdq_convolution_uses_dot_products_where_there_are_any(load, dtype, zero, group):
    def layers(b, x):
        codes, scales = octets(64, 32 // group, 3, 3).view(dtype), abs(normal(64)) / 99 + 0.01
        filters = dequantized(b, codes, scales, octets(64).view(dtype), axis=0)
        return b.Conv(dequantized(b, x, 0.02, np.array(zero, dtype)), filters, normal(64), pads=[1] * 4, group=group)

    matmuls = check(load, layers, octets(2, 32, 5, 6).view(dtype), 23_000 if group == 1 else 38_000)
    assert all(x.packed for x in matmuls) == (load.target.dot_products and load.kind != "vulkan")


@pytest.mark.parametrize(
    ("scales", "weights_scales", "axis", "suits"),
    [
        (0.02, 0.01, 1, True),
        (-0.02, abs(normal(64)) + 0.1, 1, True),
        (0.02, abs(normal(128)) + 0.1, 0, False),
        (abs(normal(128)) + 0.1, 0.01, 1, False),
        (1e-25, 1e25, 1, False),
    ],
    ids=["for each tensor", "for each column", "for each term", "for each of the input's terms", "extreme"],
)
def test_a_qdq_matmul_uses_dot_products_if_its_scales_can_leave_the_sum(load, scales, weights_scales, axis, suits):
    def layers(b, x):
        zeros = np.zeros(np.shape(weights_scales), "i1")
        weights = dequantized(b, octets(128, 64).view("i1"), weights_scales, zeros, axis=axis)
        x = dequantized(b, x, scales, np.full(np.shape(scales), 131, "u1"))
        return b.Transpose(x, perm=[0, 2, 1]) @ weights

    matmuls = check(load, layers, octets(2, 128, 9), 1 << 16)
    assert all(x.packed for x in matmuls) == (suits and load.target.dot_products and load.kind != "vulkan")


def test_a_qdq_sum_that_would_pass_int32_does_not_wrap(load):
    def layers(b, x):
        return dequantized(b, x, 1, np.uint8(0)) @ dequantized(b, np.full((40_000, 4), 255, "u1"), 1, np.uint8(0))

    x = np.full((2, 40_000), 255, "u1")
    (sums,) = load(graph_of(layers, x=(np.uint8, *x.shape))).run({"x": x}).values()
    np.testing.assert_allclose(sums, np.full((2, 4), 40_000 * 255.0**2), rtol=1e-3)


@pytest.mark.parametrize(("dtype", "zeros"), [("i1", np.zeros(64)), ("u1", octets(64))])
def test_a_dequantised_filter_stays_in_bytes_through_a_batch_norm(load, dtype, zeros):
    def layers(b, x):
        codes = b.constant(octets(64, 32, 3, 3).view(dtype))
        filters = b.DequantizeLinear(codes, b.constant(abs(normal(64)) / 99 + 0.01), zeros.astype(dtype), axis=0)
        return b.BatchNormalization(b.Conv(x, filters, pads=[1] * 4), *abs(normal(4, 64)) + 0.5)

    check(load, layers, normal(2, 32, 5, 6), 21_000)


@pytest.mark.parametrize(("levels", "most_bytes"), [(16, 13_000), (256, 21_000)])
@pytest.mark.parametrize("rows", [1, 20])
def test_blocks_take_as_few_bits_as_their_codes_need(load, levels, most_bytes, rows):
    def layers(b, x):
        codes, zeros = octets(256, 64) & levels - 1, octets(8, 64) & levels - 1
        return x @ b.DequantizeLinear(b.constant(codes), b.constant(normal(8, 64)), zeros, axis=0, block_size=32)

    check(load, layers, normal(rows, 256), most_bytes)


@pytest.mark.parametrize(
    "x",
    [normal(3, 7), abs(normal(3, 7)), -abs(normal(3, 7)), np.zeros((3, 7), "f4"), normal(3, 7) * 1e30, normal(99, 384)],
    ids=["mixed", "positive", "negative", "zero", "huge", "large"],
)
def test_a_dynamic_quantizer_finds_both_ends_of_the_range_together(load, x):
    def layers(b, x):
        return dict(zip(("codes", "scale", "zero"), b.DynamicQuantizeLinear(x, outputs=3), strict=True))

    runner = load(graph := graph_of(layers, x=("n", x.shape[1])))
    assert_agrees(runner, as_onnx(graph), {"x": x})
    assert len(kernels_of(runner, {"x": x})) <= 4 + (x.size > 100)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_blocks_sum_is_right_at_both_ends_of_the_range(load, bits):
    def layers(b, x):
        sizes = {"K": 256, "N": 32, "block_size": 32, "bits": bits}
        return b.MatMulNBits(x, octets(32, 8, 4 * bits), normal(32, 8) / 2**bits / 999, **sizes)

    graph = graph_of(layers, x=(1, 256))
    runner = load(graph)
    for size in (3e37, 1e-25):
        assert_agrees(runner, as_onnx(graph), {"x": normal(1, 256) * np.float32(size)})
