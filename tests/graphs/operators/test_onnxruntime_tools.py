"""A small CNN, transformer and LSTM, after each of onnxruntime's own tools, against onnxruntime."""

import copy
import tempfile
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization as q
from onnxruntime.quantization import matmul_nbits_quantizer as n_bits
from onnxruntime.transformers.float16 import convert_float_to_float16

import lahar
from benchmarks.drafting import Draft
from benchmarks.operator_cases import Fed, layer
from tests.answers import assert_close, normal, onnxruntime_outputs
from tests.graphs.operators.one_layer import check
from tests.graphs.samples import only_on

LEVELS, TYPE_OF = onnxruntime.GraphOptimizationLevel, onnx.helper.np_dtype_to_tensor_dtype


def weights(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:]) if len(shape) > 2 else shape[0]))


def cnn():
    d = Draft(opset=21)
    x = d.Relu(d.Conv(d.input("x", "f4", (2, 3, 12, 12)), weights(8, 3, 3, 3), weights(8), pads=[1] * 4))
    x = d.Add(x, d.LeakyRelu(d.Conv(x, weights(8, 8, 3, 3), pads=[1] * 4), alpha=0.2))
    x = d.Mul(x, d.Sigmoid(d.Conv(d.GlobalAveragePool(x), weights(8, 8, 1, 1))))
    pools = [getattr(d, op)(x, kernel_shape=[2, 2], strides=[2, 2]) for op in ("AveragePool", "MaxPool")]
    x = d.Tanh(d.Gemm(d.Flatten(d.Concat(*pools, axis=1)), weights(576, 32), weights(32)))
    return d.model(y=(d.Softmax(d.Gemm(x, 4 * weights(32, 10))), "f4", (2, 10))), {"x": normal(2, 3, 12, 12)}


def transformer(fused=False):
    """With `fused`, it has the layers that onnxruntime's transformer optimizer leaves."""
    d, ids = Draft(opset=21), np.random.default_rng(0).integers(0, 100, (2, 9), np.int32)
    d.input("ids", "i4", ids.shape)
    words, positions, norm = normal(100, 64), normal(9, 64), (1 + weights(64), weights(64, seed=1))
    if fused:
        own = {"domain": "com.microsoft"}
        x, _ = d.EmbedLayerNormalization("ids", "", words, positions, "", *norm, outputs=2, **own)
        mixed = d.Attention(x, weights(64, 192), weights(192), num_heads=4, **own)
    else:
        x = d.LayerNormalization(d.Add(d.Gather(words, "ids"), positions), *norm)
        split = [d.Reshape(d.MatMul(x, weights(64, 64, seed=n)), [2, 9, 4, 16]) for n in range(3)]
        queries, keys, values = (
            d.Transpose(y, perm=p) for y, p in zip(split, [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)], strict=True)
        )
        mixed = d.MatMul(d.Softmax(d.Mul(d.MatMul(queries, keys), 0.25)), values)
        mixed = d.Reshape(d.Transpose(mixed, perm=(0, 2, 1, 3)), [2, 9, 64])
    x = d.LayerNormalization(d.Add(x, d.Add(d.MatMul(mixed, weights(64, 64, seed=5)), weights(64))), *norm)
    x = d.MatMul(d.Relu(d.Add(d.MatMul(x, weights(64, 128)), weights(128))), weights(128, 64))
    model = d.model(y=(x, "f4", (2, 9, 64)))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model, {"ids": ids}


def lstm():
    d = Draft(opset=21)
    x = d.input("x", "f4", (7, 2, 32))
    y = d.LSTM(
        x, 8 * weights(2, 64, 32), 4 * weights(2, 64, 16), normal(2, 128) / 4, hidden_size=16, direction="bidirectional"
    )
    y = d.MatMul(d.Reshape(d.Transpose(y, perm=(0, 2, 1, 3)), [7, 2, 32]), weights(32, 32))
    return d.model(y=(y, "f4", (7, 2, 32))), {"x": normal(7, 2, 32)}


MODELS = {"cnn": cnn, "transformer": transformer, "fused": partial(transformer, fused=True), "lstm": lstm}


class Calibration(q.CalibrationDataReader):
    def __init__(self, feeds):
        self._left = [feeds]

    def get_next(self):
        return self._left.pop() if self._left else None


def optimized(source, saved, level=LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath, options.log_severity_level = level, saved, 4
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def static(form, source, saved, feeds, kind="QInt8", **options):
    """With weights in 7 bits, since onnxruntime's own sums saturate otherwise, on CPUs that have only AVX2."""
    kinds = {"activation_type": q.QuantType[kind], "weight_type": q.QuantType["QInt16" if "16" in kind else "QInt8"]}
    q.quantize_static(source, saved, Calibration(feeds), q.QuantFormat[form], reduce_range=True, **kinds, **options)


def dynamic(source, saved, feeds, **options):
    known = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    q.quantize_dynamic(source, saved, reduce_range=True, extra_options=known, **options)


def four_bits(source, saved, feeds, **options):
    kinds = ("MatMul",) if "quant_format" in options else ("MatMul", "Gather")
    quantizer = n_bits.MatMulNBitsQuantizer(onnx.load(source), block_size=32, op_types_to_quantize=kinds, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, saved)


def then_optimized(tool, source, saved, feeds):
    tool(source, f"{saved}.before", feeds)
    optimized(f"{saved}.before", saved)


QDQ, OPERATORS = partial(static, "QDQ"), partial(static, "QOperator", kind="QUInt8")
TOOLS = {
    "qdq": QDQ,
    "qdq by channel": partial(QDQ, per_channel=True),
    "qdq in 16 bits": partial(QDQ, kind="QUInt16", per_channel=True, extra_options={"UseQDQContribOps": True}),
    "qdq, extended": partial(then_optimized, partial(QDQ, kind="QUInt8")),
    "operators": OPERATORS,
    "operators by channel": partial(OPERATORS, per_channel=True),
    "dynamic": dynamic,
    "dynamic by channel": partial(dynamic, per_channel=True),
    "dynamic, extended": partial(then_optimized, dynamic),
    "4 bits": four_bits,
    "4 bits, symmetric": partial(four_bits, is_symmetric=True),
    "4 bits as qdq": partial(four_bits, quant_format=q.QuantFormat.QDQ, is_symmetric=True),
    "extended": lambda source, saved, feeds: optimized(source, saved),
    "float16": lambda source, saved, feeds: onnx.save(
        convert_float_to_float16(onnx.load(source), keep_io_types=True), saved
    ),
}
VARIANTS = "qdq in 16 bits", "qdq, extended", "operators by channel", "dynamic by channel", "4 bits, symmetric"
CASES = [(name, tool) for name in MODELS for tool in TOOLS if name != "fused" or tool.startswith(("dyn", "float"))]


@cache
def converted(name, tool):
    model, feeds = MODELS[name]()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := f"{folder}/in.onnx")
        TOOLS[tool](source, f"{folder}/out.onnx", feeds)
        return onnx.load(f"{folder}/out.onnx"), feeds, onnxruntime_outputs(model, feeds)["y"]


def slow_if_a_variant(name, tool):
    """The transformer takes longest to compile, so only a sweep runs it through every variant of every tool."""
    return pytest.param(name, tool, marks=[pytest.mark.slow] * (name == "transformer" and tool in VARIANTS))


@pytest.mark.parametrize(("name", "tool"), [slow_if_a_variant(*case) for case in CASES])
def test_a_model_is_about_as_close_to_onnxruntime_as_the_tool_left_it_to_the_original(load, name, tool):
    """A last bit can flip a level, and that grows into noise the size of the tool's own. The next test is sharper."""
    model, feeds, original = converted(name, tool)
    got, expected = load(model).run(feeds)["y"], onnxruntime_outputs(model, feeds)["y"]
    assert got.dtype == expected.dtype
    assert np.std(got - expected) <= 1.5 * np.std(original - expected) + 2e-6 * np.std(expected)


@only_on("host")
@pytest.mark.parametrize(("name", "tool"), [case for case in CASES if case[1] != "float16"])
def test_each_layer_is_within_one_level_of_onnxruntimes_given_the_same_inputs(load, name, tool):
    model, feeds = copy.deepcopy(converted(name, tool)[:2])
    listed = {x.name for x in model.graph.output}
    model.graph.output.extend(
        onnx.ValueInfoProto(name=y) for x in model.graph.node for y in x.output if y not in listed
    )
    values = feeds | onnxruntime_outputs(model, feeds)
    for node in (x for x in model.graph.node if x.domain or "Linear" in x.op_type):
        d, fed = Draft(), {x: values[x] for x in node.input if x in values}
        d.nodes, d.weights = [node], [x for x in model.graph.initializer if x.name in node.input]
        alone = d.model(result=node.output[0])
        alone.graph.input.extend(
            onnx.helper.make_tensor_value_info(x, TYPE_OF(a.dtype), a.shape) for x, a in fed.items()
        )
        alone.opset_import.extend(model.opset_import)
        got, expected = load(alone).run(fed)["result"], values[node.output[0]]
        if expected.dtype.kind != "f":
            assert (got.dtype, abs(got.astype(int) - expected).max() <= 1) == (expected.dtype, True), node.op_type
        else:  # onnxruntime rounds the hidden state of this one, and Lahar does not.
            assert_close(got, expected, 1e-2 if node.op_type == "DynamicQuantizeLSTM" else 1e-5)


@pytest.mark.no_device
def test_the_tools_really_write_the_operators_that_are_meant_to_be_tried():
    written = {f"{x.domain}.{x.op_type}" for case in CASES for x in converted(*case)[0].graph.node}
    wanted = """QLinearAdd QLinearMul QLinearConcat QLinearSigmoid QLinearSoftmax QLinearLeakyRelu QLinearAveragePool
        QLinearGlobalAveragePool QGemm QuantizeLinear DequantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul
        QAttention QEmbedLayerNormalization GatherBlockQuantized MatMulNBits FusedConv FusedGemm"""
    assert {f"com.microsoft.{op}" for op in wanted.split()} - written == set()


def microsoft(op, *operands, **attributes):
    return layer(op, *operands, domain="com.microsoft", **attributes)


def codes(dtype, *shape, span=(0, 16)):
    return np.random.default_rng(shape).integers(*span, shape).astype(dtype)


def test_matmul_n_bits_takes_its_blocks_from_g_idx(load):
    """Beside g_idx, onnxruntime's CPU path ignores zero points that are packed. So it gets the same ones as floats."""
    order, zeros = np.random.default_rng(0).permutation(np.arange(128, dtype=np.int32) // 32), codes("u1", 96)

    def case(zero):
        operands = Fed(normal(3, 128)), codes("u1", 24, 4, 16, span=(0, 256)), normal(96), zero, order, normal(24)
        return microsoft("MatMulNBits", *operands, K=128, N=24, block_size=32)

    check(load, case(""), 1e-4)
    check(load, floats := case(zeros.astype("f4")), 1e-4)
    model, feeds = case(zeros[::2] | zeros[1::2] << 4)
    assert_close(load(model).run(feeds), onnxruntime_outputs(*floats), 1e-4)


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 2), (0, 1), (2, 1), (1, 1)])
@pytest.mark.parametrize(("dtype", "span", "zero"), [("int4", (-8, 8), False), ("uint4", (0, 16), True)])
def test_4_bit_tables_are_gathered_along_any_axis(load, dtype, span, zero, gather_axis, quantize_axis):
    shape = [5, 40, 33]
    blocks = [-(-n // 16) if axis == quantize_axis else n for axis, n in enumerate(shape)]
    zeros = [codes(dtype, *blocks, span=span)] * zero
    operands = codes(dtype, *shape, span=span), Fed(np.int64([[4, -1], [0, 2]])), normal(*blocks), *zeros
    check(
        load,
        microsoft(
            "GatherBlockQuantized", *operands, block_size=16, gather_axis=gather_axis, quantize_axis=quantize_axis
        ),
    )


@pytest.mark.parametrize("columns", [1, 12])
def test_integer_matmul_to_float_and_quantized_where(load, columns):
    a, b, zero = codes("u1", 2, 5, 40, span=(0, 256)), codes("i1", 40, 12, span=(-64, 64)), np.uint8([100])
    operands = Fed(a), b, np.float32([0.1]), abs(normal(columns)), zero, codes("i1", columns), normal(12)
    check(load, microsoft("MatMulIntegerToFloat", *operands))
    sides = [(Fed(x), np.float32(scale), np.uint8(9)) for x, scale in [(a, 0.13), (a[0], 0.31)]]
    check(load, microsoft("QLinearWhere", Fed(a % 3 > 0), *sides[0], *sides[1], np.float32(0.17), np.uint8(3)))


@pytest.mark.parametrize(("activation", "numbers"), [("Clip", [-0.5, 0.25]), ("HardSigmoid", [0.3, 0.4]), ("Tanh", [])])
def test_fused_conv_adds_its_residual_before_its_activation(load, activation, numbers):
    operands = Fed(normal(1, 3, 6, 6)), weights(4, 3, 3, 3), normal(4), Fed(normal(1, 4, 4, 4))
    check(
        load,
        microsoft("FusedConv", *operands, activation=activation, **{"activation_params": numbers} if numbers else {}),
    )


@only_on("host")
def test_files_for_one_cpu_and_ort_files_say_how_to_get_a_portable_one(load, tmp_path):
    onnx.save(cnn()[0], source := str(tmp_path / "in.onnx"))
    optimized(source, str(tmp_path / "m.ort"))
    with pytest.raises(lahar.FormatError, match=r"\.ort format.*ends in \.onnx"):
        load(tmp_path / "m.ort")
    d = Draft()  # onnxruntime writes this domain only on some CPUs.
    with pytest.raises(lahar.UnsupportedError, match=r"ORT_ENABLE_ALL.*ORT_ENABLE_EXTENDED"):
        load(d.model(y=d.ReorderInput(d.input("x", "f4", (1, 8, 2, 2)), domain="com.microsoft.nchwc")))
