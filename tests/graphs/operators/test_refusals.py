"""A layer whose types, shapes or attributes do not fit together is refused, and at load if that can be told."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import lahar
from benchmarks.drafting import Draft
from benchmarks.operator_cases import Fed, layer
from lahar.graphs.ir.arrays import narrow, pad
from lahar.graphs.ir.layers import NEWEST_OPSET, Layer
from lahar.graphs.ir.values import constant
from lahar.graphs.operators import registry
from lahar.graphs.operators.arithmetic import ONNX_DTYPES
from lahar.graphs.operators.input_types import SIGNATURES, check_types
from lahar.graphs.operators.operands import Unknown
from tests.answers import assert_close, normal, onnxruntime_outputs
from tests.graphs.operators import microsoft_cases
from tests.graphs.operators.microsoft_cases import codes
from tests.graphs.samples import only_on

pytestmark = pytest.mark.no_device

IMAGE, ROWS, STEPS = Fed(normal(1, 4, 5, 5)), Fed(normal(2, 32)), Fed(normal(3, 2, 5))
INTEGERS, BYTES, HEADS = Fed(np.int32([[1, 2], [3, 4]])), Fed(codes(2, 8)), Fed(normal(1, 2, 3, 8))
FILTERS, GATES = normal(6, 4, 3, 3), (normal(1, 16, 5), normal(1, 16, 4))
PACKED = {"K": 32, "N": 3, "block_size": 16, "domain": "com.microsoft"}
MICROSOFT, EIGHT_BITS = {"domain": "com.microsoft"}, normal(4, 32).astype(ml_dtypes.float8_e4m3fn)


def wrong(cause, op, *operands, **attributes):
    return pytest.param(cause, layer(op, *operands, **attributes)[0], id=f"{op}: {cause}")


SHAPES = [
    wrong("packed weights", "MatMulNBits", ROWS, codes(0, 2, 8), normal(3, 2), **PACKED),
    wrong("packed weights", "MatMulNBits", ROWS, codes(3, 2, 4), normal(3, 2), **PACKED),
    wrong("scales", "MatMulNBits", ROWS, codes(3, 2, 8), normal(3, 1), **PACKED),
    wrong("zero points", "MatMulNBits", ROWS, codes(3, 2, 8), normal(3, 2), codes(3, 0), **PACKED),
    wrong("g_idx", "MatMulNBits", ROWS, codes(3, 2, 8), normal(3, 2), "", np.zeros(16, "i4"), **PACKED),
    wrong("bias", "MatMulNBits", ROWS, codes(3, 2, 8), normal(3, 2), "", "", normal(1), **PACKED),
    wrong("scales", "GatherBlockQuantized", codes(5, 16), INTEGERS, normal(4, 2), block_size=16, **MICROSOFT),
    wrong("scales", "GatherBlockQuantized", EIGHT_BITS, INTEGERS, normal(4, 1), block_size=16, **MICROSOFT),
    wrong("zero points", "GatherBlockQuantized", EIGHT_BITS, INTEGERS, normal(4, 1), EIGHT_BITS[:, :1], **MICROSOFT),
    wrong("scales", "DequantizeLinear", BYTES, normal(2, 3), block_size=2),
    wrong("scales", "DequantizeLinear", Fed(codes(2, 1)), normal(3)),
    wrong("input", "Unpack", BYTES, np.array(40), bits=4, opset=29),
    wrong("filters", "Conv", IMAGE, FILTERS, kernel_shape=[5, 5]),
    wrong("bias", "Conv", IMAGE, FILTERS, normal(1)),
    wrong("bias", "ConvTranspose", IMAGE, normal(4, 3, 2, 2), normal(1)),
    wrong("stride", "ConvTranspose", IMAGE, normal(4, 3, 2, 2), strides=[2, 2, 2]),
    wrong("offset", "DeformConv", IMAGE, FILTERS, normal(1, 18, 2, 2)),
    wrong("weights", "LSTM", STEPS, *GATES, hidden_size=8),
    wrong("weights", "LSTM", STEPS, *GATES, hidden_size=4, direction="bidirectional"),
    wrong("weights", "GRU", STEPS, *GATES, hidden_size=4),
    wrong("lengths", "LSTM", STEPS, *GATES, "", np.int32([3]), hidden_size=4),
    wrong("peepholes", "LSTM", STEPS, *GATES, "", "", "", "", normal(0, 12), hidden_size=4),
    wrong("scale", "BatchNormalization", IMAGE, *[normal(1)] * 4),
    wrong("scale", "InstanceNormalization", IMAGE, normal(1), normal(4)),
    wrong("scale", "LayerNormalization", Fed(normal(3, 1)), normal(4)),
    wrong("beta", "SkipLayerNormalization", ROWS, ROWS, normal(32), normal(1), **MICROSOFT),
    wrong("weights", "Attention", STEPS, normal(5, 8), normal(8), num_heads=1, qkv_hidden_sizes=[4] * 3, **MICROSOFT),
    wrong("bias", "MultiHeadAttention", STEPS, STEPS, STEPS, normal(10), num_heads=1, **MICROSOFT),
    wrong("mask", "Attention", HEADS, HEADS, HEADS, normal(3, 4), opset=23),
    wrong("past value", "Attention", HEADS, HEADS, HEADS, "", HEADS, opset=23),
    wrong("sines", "RotaryEmbedding", HEADS, normal(9, 4), normal(5, 4), np.int64([[0, 1, 8]]), opset=23),
    wrong("even", "RotaryEmbedding", HEADS, *[normal(1, 3, 4)] * 2, rotary_embedding_dim=5, opset=23),
    wrong("past", "CausalConvWithState", STEPS, normal(2, 1, 4), "", normal(3, 2, 1), opset=27),
    wrong("weights", "NegativeLogLikelihoodLoss", ROWS, np.int64([0, 31]), normal(8)),
    wrong("values", "OneHot", INTEGERS, np.array(5), normal(1)),
    wrong("grid", "GridSample", IMAGE, normal(1, 2, 2, 1)),
    wrong("update", "TensorScatter", HEADS, normal(1, 1, 2, 8), opset=24),
    wrong("lengths", "ReverseSequence", STEPS, np.int64([2])),
    wrong("boxes", "NonMaxSuppression", Fed(normal(1, 2, 5)), normal(1, 1, 2), np.array(5)),
    wrong("from 0 to 1", "NonMaxSuppression", Fed(normal(1, 2, 4)), normal(1, 1, 2), np.array(5), 1.1),
    wrong("empty", "ArgMax", Fed(normal(2, 0)), axis=1),
    wrong("empty", "Resize", Fed(normal(1, 0)), "", "", np.int64([1, 3])),
    wrong("all differ", "Unsqueeze", ROWS, np.int64([0, 0])),
    wrong("left out", "Add", ROWS, ""),
    wrong("left out", "Max", ROWS, "", ROWS),
    wrong("from 0 to 8", "RotaryEmbedding", HEADS, normal(9, 4), normal(9, 4), np.int64([[0, 1, -1]]), opset=23),
]

TYPES = [
    *(wrong("does not take int32", op, INTEGERS) for op in ("Sigmoid", "LeakyRelu", "Softmax", "Reciprocal", "Sin")),
    wrong("does not take int32", "Mean", INTEGERS, INTEGERS),
    wrong("does not take bool", "ReduceSum", Fed(np.ones(3, bool))),
    wrong("does not take float32", "Not", ROWS),
    wrong("does not take float32", "Reshape", ROWS, np.float32([64])),
    wrong("does not take int8", "Gather", normal(300), Fed(np.int8([5]))),
    wrong("does not take int8", "MatMulNBits", ROWS, codes(3, 2, 8).view("i1"), normal(3, 2), **PACKED),
    wrong("does not take int64", "DequantizeLinear", BYTES, np.array(2)),
    wrong("does not take int32", "QuantizeLinear", ROWS, 0.5, np.array(0, "i4")),
    wrong("does not take uint4", "Pack", codes(4).astype(ml_dtypes.uint4), bits=4, opset=29),
    wrong("one type", "Sum", Fed(np.float16([1])), np.float32([1e6])),
    wrong("one type", "Add", np.array([7], ml_dtypes.int4), Fed(np.int8([100]))),
    wrong("one type", "Pad", INTEGERS, np.int64([1] * 4), 0.5),
]

ATTRIBUTES = [
    wrong("approximate='fast'", "Gelu", ROWS, approximate="fast"),
    wrong("auto_pad='SAME'", "Conv", IMAGE, FILTERS, auto_pad="SAME"),
    wrong("p=3", "LpNormalization", ROWS, p=3),
    wrong("mode='crd'", "DepthToSpace", IMAGE, blocksize=2, mode="crd"),
    wrong("mode='bilinear'", "Upsample", IMAGE, np.float32([1, 1, 2, 2]), mode="bilinear", opset=9),
    wrong("policy='fit'", "Resize", IMAGE, "", "", np.int64([1, 4, 2, 3]), keep_aspect_ratio_policy="fit"),
    wrong("padding_mode='wrap'", "GridSample", IMAGE, normal(1, 2, 2, 2), padding_mode="wrap"),
    wrong("mode='ring'", "TensorScatter", HEADS, HEADS, mode="ring", opset=24),
    wrong("activation='relu'", "CausalConvWithState", STEPS, normal(2, 1, 4), activation="relu", opset=27),
    wrong("activation 'cube'", "RNN", STEPS, normal(1, 4, 5), normal(1, 4, 4), activations=["Cube"]),
    wrong("keepdims=2", "ReduceSum", ROWS, keepdims=2),
    wrong("axis=0.5", "Softmax", ROWS, axis=0.5),
    wrong(r"strides=\(1.5", "Conv", IMAGE, FILTERS, strides=[1.5, 1.5]),
]


@only_on("host")
@pytest.mark.parametrize(("cause", "model"), SHAPES + TYPES)
def test_operands_that_do_not_fit_are_refused_at_load(load, cause, model):
    with pytest.raises(lahar.GraphError, match=rf"\): .*{cause}"):
        load(model)


@only_on("host")
@pytest.mark.parametrize(("cause", "model"), ATTRIBUTES)
def test_an_attribute_with_no_meaning_is_refused_at_load(load, cause, model):
    with pytest.raises(lahar.UnsupportedError, match=cause):
        load(model)


@only_on("host")
@pytest.mark.parametrize("place", ["after a free axis", "after no shape", "after a size from data", "in a branch"])
def test_short_weights_are_refused_at_load_whatever_is_known_of_the_data(load, place):
    d = Draft(21)
    x = d.input("x", "float32", None if place == "after no shape" else ("rows", "columns"))
    x = d.Compress(x, d.input("wanted", bool, (2,)), axis=0) if place == "after a size from data" else x
    y = d.MatMulNBits(x, codes(0, 2, 8), normal(3, 2), **PACKED)
    if place == "in a branch":
        branch = onnx.helper.make_graph([d.nodes.pop()], "branch", [], [onnx.ValueInfoProto(name=y)])
        y = d.If(d.input("taken", bool, ()), then_branch=branch, else_branch=branch)
    (model := d.model(y=y)).opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(lahar.GraphError, match=r"packed weights must be \(3, 2, 8\).* but is \(0, 2, 8\)"):
        load(model)


@only_on("host")
def test_loading_refuses_nothing_that_some_feeds_suit(load):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[n] a, float[n] b, float[2, 3] c, bool taken) => (float[n] sum, float[?] fifth, float[?, ?] either) {
            longer = Concat<axis = 0>(a, a)
            sum = Add(longer, b)
            five = Constant<value_ints = [5]>()
            fifth = Gather(b, five)
            either = If(taken) <
                then_branch = then () => (float[?, ?] y) { y = Squeeze(c, five) },
                else_branch = else () => (float[?, ?] y) { y = Neg(c) }>
        }""")
    a, b, c = normal(3), normal(6), normal(2, 3)
    got = load(model).run({"a": a, "b": b, "c": c, "taken": False})
    assert_close(got, {"sum": np.tile(a, 2) + b, "fifth": b[5:], "either": -c})


@only_on("host")
@pytest.mark.parametrize(
    "function",
    [lambda x: narrow(x, 1, 2, 3), lambda x: narrow(x, 0, 1, 3, -1), lambda x: pad(x, [(0, -1)])],
    ids=["past the end", "before the start", "padding that crops"],
)
def test_an_operator_that_would_read_outside_its_input_is_refused(load, monkeypatch, function):
    monkeypatch.setitem(registry.OPERATORS, ("", "Careless"), [])
    registry.operator("Careless")(function)
    with pytest.raises(lahar.GraphError, match=r"(pass the end of shape|read element .* of) \(3, 4\)"):
        load(layer("Careless", Fed(normal(3, 4)))[0])


@only_on("host")
@pytest.mark.parametrize("sweep", microsoft_cases.SWEEPS, ids=lambda sweep: sweep.__name__)
def test_an_operand_cut_short_is_refused_or_means_what_it_does_to_onnxruntime(load, sweep):
    """No axis is cut to 1, since Lahar broadcasts some that onnxruntime does not."""
    cases, random = [x for x in sweep() if x.inputs[0].dtype != "f2" and "s" not in x.outputs], np.random.default_rng(0)
    for number in random.choice(len(cases), 12):
        case = cases[number]
        long = [
            (n, a) for n, x in enumerate(case.inputs) if x is not None for a in np.flatnonzero(np.array(x.shape) > 2)
        ]
        place, axis = long[random.integers(len(long))]
        inputs = [np.delete(x, 0, axis) if n == place else x for n, x in enumerate(case.inputs)]
        case = case._replace(inputs=inputs)
        try:
            got = load(case.model).run(case.feeds)
        except lahar.LaharError:
            continue
        assert_close(got, onnxruntime_outputs(case.model, case.feeds), 1e-4)


def test_every_operator_has_a_signature_that_takes_the_types_of_its_schema():
    types = {f"tensor({onnx.TensorProto.DataType.Name(number).lower()})": x for number, x in ONNX_DTYPES.items()}
    schemas = {(x.domain, x.name): x for x in get_all_operator_schema() if x.domain == "com.microsoft"}
    schemas |= {("", op): onnx.defs.get_schema(op, NEWEST_OPSET) for _, op in registry.OPERATORS if onnx.defs.has(op)}
    with_subgraphs, refused = {"If", "Loop", "Scan", "SequenceMap", "FlexAttention"}, set()
    for domain, op in [key for key in registry.OPERATORS if key[1] not in with_subgraphs]:
        assert (f"{domain}.{op}" if domain == "com.microsoft" else op) in SIGNATURES
        for place, entry in enumerate(schemas[domain, op].inputs if (domain, op) in schemas else ()):
            for name in types.keys() & set(entry.types):
                inputs = [*[Unknown()] * place, constant(np.zeros((), types[name]))]
                try:
                    check_types(Layer("", op, ("x",) * len(inputs), (), domain=domain), inputs)
                except lahar.GraphError:
                    refused.add((op, entry.name))
    quantised_pages = {("PagedAttention", "key_cache"), ("PagedAttention", "value_cache")}
    assert refused == {*quantised_pages, ("QLinearConcat", "inputs"), ("Col2Im", "input")}


SCAN = """g (float[2] s, float[n, 2] a, float[m, 2] b) => (float[2] y) {{
    y = Scan<{}, body = g (float[2] t, float[2] p, float[2] q) => (float[2] u) {{ u = Sum(t, p, q) }}>(s, a, b) }}"""
LOOP = """g (float[2] s, float[n, 2] a, float[m, 2] b) => (float[2] y) {{
    n = Constant<{}>() go = Constant<value = bool {{1}}>()
    y = Loop(n, go, s) <
        body = g (int64 i, bool c, float[2] t) => (bool[2] d, float[2] u) {{ d = Less(t, t) u = Neg(t) }}> }}"""


@only_on("host")
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SCAN.format("num_scan_inputs = 2"), r"one length, but have \(2, 3\)"),
        (SCAN.format("num_scan_inputs = 0"), "num_scan_inputs from 1 to 3"),
        (SCAN.format("num_scan_inputs = 2, scan_input_axes = [0]"), "needs an axis"),
        (LOOP.format("value_ints = [1, 2]"), "one integer"),
        (LOOP.format("value_float = 2.5"), "one integer"),
        (LOOP.format("value_int = 2"), "condition must be a single"),
    ],
    ids=["lengths", "count", "axes", "two counts", "float count", "two conditions"],
)
def test_a_loop_or_scan_that_is_malformed_names_the_cause(load, text, cause):
    runner = load(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'))
    with pytest.raises(lahar.LaharError, match=cause):
        runner.run({"s": normal(2), "a": normal(2, 2), "b": normal(3, 2)})


@only_on("host")
@pytest.mark.parametrize("domain", ["lahar", "lahar.internal"])
def test_the_layers_of_a_counted_loop_cannot_be_in_a_graph(load, domain):
    with pytest.raises(lahar.UnsupportedError, match="RepeatRow"):
        load(layer("RepeatRow", ROWS, np.array(2), domain=domain)[0])
    with pytest.raises(lahar.UnsupportedError, match="SetRow"):
        lahar.GraphBuilder().SetRow(1, 2, 3, domain=domain)
