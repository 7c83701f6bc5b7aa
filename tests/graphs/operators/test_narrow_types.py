"""bfloat16, and the floats and integers of 8 bits or fewer, against `ml_dtypes` and ONNX's reference."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.ir.dtypes import BFLOAT16, E8M0, NARROW, limits, storage_type
from lahar.graphs.operators.gguf import FORMATS
from tests.answers import assert_close, kernels_of, normal
from tests.graphs.samples import computed, graph_of, only_on

FLOATS = [dtype for dtype, wide in NARROW.items() if wide.kind == "f" and dtype != E8M0]
on_devices = only_on("vulkan", "discrete", "minimal")


def every_value(dtype):
    return np.arange(1 << limits(dtype).bits).astype(storage_type(dtype)).view(dtype)


def assert_same(got, expected):
    assert got.dtype == expected.dtype
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_value_widens_exactly_and_moves_unchanged(load, dtype):
    x = every_value(dtype)
    got = computed(
        load,
        lambda b, x: [b.Cast(x, to=NARROW[dtype]), b.Concat(b.Slice(x, [-1], [-99999], [0], [-1]), x, axis=0)],
        x=x,
    )
    assert_same(got["y0"], x.astype(NARROW[dtype]))
    assert got["y1"].tobytes() == x[::-1].tobytes() + x.tobytes()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@np.errstate(all="ignore")
def test_floats_round_to_the_nearest_even_at_every_tie_and_extreme(load, dtype):
    values = np.unique(every_value(dtype).astype(np.float32))
    ties = values[:-1] / 2 + values[1:] / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), values * 1.05])
    x = np.concatenate([x[np.isfinite(x)], np.float32([-0.0, 3.4e38, -3.4e38, np.inf, -np.inf, 1e-30, -1e-30])])
    x = np.append(x, np.float32(np.nan)) if limits(dtype).bits >= 8 else x
    got = computed(load, lambda b, x: [b.Cast(x, to=dtype, saturate=saturate) for saturate in (0, 1)], x=x)
    most = np.inf if dtype == BFLOAT16 else float(limits(dtype).max)
    assert_same(got["y0"], x.astype(dtype))
    assert_same(got["y1"], x.clip(-most, most).astype(dtype))


def test_an_operator_computes_in_float32_and_rounds_once(load):
    x, scale = normal(5, 64).astype(BFLOAT16), normal(64).astype(BFLOAT16)
    got = computed(load, lambda b, x: b.LayerNormalization(x, scale, outputs=2), x=x)
    wide = x.astype(np.float32)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * scale.astype("f4")
    assert (got["y0"].dtype, got["y1"].dtype) == (BFLOAT16, np.float32)
    np.testing.assert_allclose(got["y0"].astype(np.float32), expected, rtol=2**-8, atol=1e-6)


def test_types_that_numpy_cannot_tell_apart_get_kernels_and_constants_of_their_own(load):
    bits, kinds = np.arange(8, dtype=np.uint8), [dtype for dtype in FLOATS if limits(dtype).bits == 8]
    got = computed(
        load,
        lambda b, x: [b.Cast(b.constant(bits.view(t)), to="f4") + b.Cast(b.BitCast(x, to=t), to="f4") for t in kinds],
        x=bits,
    )
    assert [y.tolist() for y in got.values()] == [(2 * bits.view(t).astype("f4")).tolist() for t in kinds]


def weight_bytes(runner):
    (compiled,) = runner._model._executable.executor.compiler._programs
    return sum(weight.count * weight.dtype.itemsize for weight in compiled.planner.program.weights)


@on_devices
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "float4_e2m1fn", "float8_e4m3fn", "bfloat16"])
def test_narrow_weights_stay_packed_before_a_matmul_and_a_gather(load, name, rows):
    dtype, random = np.dtype(getattr(ml_dtypes, name)), np.random.default_rng(0)
    levels = every_value(dtype)[abs(every_value(dtype).astype("f4")) < 16]
    codes, scales = random.choice(levels, (256, 96)), abs(normal(8, 96)) + np.float32(0.5)
    matrix = codes.astype("f4") * (1 if dtype == BFLOAT16 else np.repeat(scales, 32, 0))

    def floats(b, codes, scales, axis):
        if dtype == BFLOAT16:
            return b.Cast(b.constant(codes), to="f4")
        return b.DequantizeLinear(b.constant(codes), b.constant(scales), axis=axis, block_size=32)

    x, ids = normal(rows, 256), random.integers(0, 96, (rows, 2))
    product = load(graph_of(lambda b, x: x @ floats(b, codes, scales, 0), x=x.shape))
    lookup = load(graph_of(lambda b, x: b.Gather(floats(b, codes.T, scales.T, 1), x), x=(np.int64, rows, 2)))
    assert_close(product.run({"x": x})["y"], x @ matrix, 1e-4)
    assert_close(lookup.run({"x": ids})["y"], matrix.T[ids])
    assert max(map(weight_bytes, (product, lookup))) <= 1.35 * codes.size * limits(dtype).bits / 8 + 2 * scales.nbytes
    packed = np.zeros((96, 8, 16), np.uint8)
    n_bits = load(
        graph_of(lambda b, x: b.MatMulNBits(x, b.constant(packed), scales.T, K=256, N=96, block_size=32), x=x.shape)
    )
    assert kernels_of(product, {"x": x}) == kernels_of(n_bits, {"x": x})


@pytest.mark.parametrize("name", FORMATS)
def test_each_gguf_format_decodes_as_onnxs_reference_does(load, name):
    weights, size, _ = FORMATS[name]
    data, d = np.random.default_rng(0).integers(0, 256, 6 * size, np.uint8), Draft(opset=29)
    model = d.model(y=d.DequantizePacked(d.input("x", "u1", data.shape), format=name, shape=[3, 2 * weights]))
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, {"x": data})
    np.testing.assert_allclose(load(model).run({"x": data})["y"], expected, rtol=1e-6, atol=1e-37)


def test_feeds_and_device_tensors_may_be_narrow(load):
    runner, x = load(graph_of(lambda b, x: x + 1.5, x=(ml_dtypes.bfloat16, "n"))), np.float32([1, 2, 300])
    with runner.upload(x.astype(BFLOAT16)) as tensor:
        for feed in (x, x.tolist(), tensor):
            assert_same(runner.run({"x": feed})["y"], np.array([2.5, 3.5, 302], BFLOAT16))
    with pytest.raises(lahar.InputError, match="cannot hold its value 8"):
        load(graph_of(lambda b, x: b.Identity(x), x=(ml_dtypes.int4, "n"))).run({"x": [7, 8]})


@only_on("host")
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_weights_are_read_from_external_data(load, dtype, tmp_path):
    d, weights = Draft(opset=29), np.resize(every_value(dtype), 5001)
    model = d.model(y=d.Gather(weights, d.input("i", "i8", ("n",))))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert load(tmp_path / "m.onnx").run({"i": [5000, 3]})["y"].tobytes() == weights[[5000, 3]].tobytes()


def test_a_result_has_the_type_of_its_own_input_beside_narrow_ones(load):
    def layers(b, x, wide):
        rows, heads = b.Reshape(x, [1, 4, 4]), {"q_num_heads": 1, "kv_num_heads": 1}
        mean, ones = b.Reshape(b.Slice(wide, [0], [1], [2]), [4]), b.constant(np.ones(4, "f4"))
        return {
            "state": b.LinearAttention(rows, rows, rows, wide, update_rule="linear", outputs=2, **heads)[1],
            "values": b.Attention(x, x, wide, None, x, wide, outputs=3)[2],
            "mean": b.BatchNormalization(rows, ones, ones, mean, ones, momentum=0.5, training_mode=1, outputs=3)[1],
            "wide norm": b.RMSNormalization(x, wide),
            "narrow norm": b.RMSNormalization(wide, x),
        }

    x, wide = np.ones((1, 1, 4, 4), BFLOAT16), np.full((1, 1, 4, 4), 1001, "f4")
    got = load(graph_of(layers, x=(BFLOAT16.type, *x.shape), wide=wide.shape)).run({"x": x, "wide": wide})
    assert_same(got.pop("narrow norm"), x)
    expected = {"state": wide + 4, "values": np.tile(wide, (2, 1)), "mean": np.full(4, 501, "f4"), "wide norm": wide}
    assert_close(got, expected)


def test_a_quantised_matmul_takes_8_bit_floats(load):
    dtype, one = ml_dtypes.float8_e4m3fn, np.float32(1)
    x, w, zero = normal(3, 4).astype(dtype), normal(4, 5).astype(dtype), np.zeros((), dtype)

    def layers(b, x):
        return b.QLinearMatMul(x, *map(b.constant, (one * 2, zero, w, one, zero, one / 4, zero)))

    assert_same(computed(load, layers, x=x), (8 * x.astype("f4") @ w.astype("f4")).astype(dtype))


def test_bytes_that_pass_through_an_8_bit_float_are_rounded_before_a_matmul(load):
    def layers(b, x):
        codes, one = b.Cast(x, to=onnx.TensorProto.FLOAT8E5M2, saturate=0), b.constant(np.float32(1))
        return b.DequantizeLinear(codes, one * 0.5) @ b.DequantizeLinear(b.constant(np.eye(4, dtype="i1")), one * 2)

    assert computed(load, layers, x=np.int8([[100, -77, 45, 3]])).tolist() == [[96, -80, 48, 3]]
