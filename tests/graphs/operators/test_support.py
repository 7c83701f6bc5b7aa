"""Loading a model names all that Lahar lacks for it."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.ir.layers import NEWEST_OPSET, Layer
from lahar.graphs.operators.registry import OLDEST_OPSET, OPERATORS, find_operator
from tests.graphs.operators.microsoft_cases import gqa, quantized_cache
from tests.graphs.samples import only_on

pytestmark = pytest.mark.no_device


def refusal(load, model):
    with pytest.raises(lahar.UnsupportedError) as raised:
        load(model)
    return str(raised.value)


@only_on("host")
def test_operators_attributes_and_types_are_listed_together(load):
    d = Draft(opset=29)
    x = d.input("x", "float32", (2,))
    model = d.model(
        cast=d.Cast(x, to=onnx.TensorProto.COMPLEX64),
        constant=d.Identity(np.ones(2, np.complex128)),
        packed=d.DequantizePacked(np.zeros(66, np.uint8), format="gguf:iq2_xxs", shape=[256]),
        words=d.Identity(d.input("text", object, (1,))),
        attribute=d.Relu(x, slope=2),
        operator=d.Frob(x),
    )
    message = refusal(load, model)
    for feature in [
        "Cast with to=complex64",
        "complex128",
        "DequantizePacked with format='gguf:iq2_xxs'",
        "string",
        "Relu with the attribute 'slope'",
        "Frob",
    ]:
        assert f"{feature} (layer " in message


@only_on("host")
def test_unsupported_options_and_optional_inputs_are_listed(load):
    message = refusal(load, gqa(1, 1, 4, k_quant_type="PER_TOKEN", later=[*[None] * 4, np.int32([1])]).model)
    assert "GroupQueryAttention with k_quant_type='PER_TOKEN'" in message
    assert "GroupQueryAttention with the input 'query_seqlens'" in message


@only_on("host")
def test_a_cache_of_fp8_is_refused_by_name(load):
    layer = quantized_cache(gqa(1, 1, 4), 8, "PER_TENSOR")
    layer.inputs[3:5] = (past.view(ml_dtypes.float8_e4m3fn) for past in layer.inputs[3:5])
    assert "(GroupQueryAttention): a cache that is quantised to FP8" in refusal(load, layer.model)


def test_every_attribute_in_a_schema_is_known():
    """So that one which is written at its default is not refused."""
    schemas = [schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft"]
    for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1):
        schemas += [onnx.defs.get_schema(op, opset) for _, op in OPERATORS if onnx.defs.has(op, opset)]
    unknown = set()
    for schema in schemas:
        opset = max(schema.since_version, OLDEST_OPSET)
        if found := find_operator(Layer("", schema.name, (), (), domain=schema.domain, opset=opset)):
            unknown |= {(schema.name, x) for x in schema.attributes if not found.takes(x) and x not in found.only}
    assert unknown == set()


@only_on("host")
@pytest.mark.parametrize(
    ("domain", "op", "sentence"),
    [
        ("", "StringConcat", "Strings are outside Lahar's job"),
        ("", "ImageDecoder", "Decoding images is outside Lahar's job"),
        ("ai.onnx.preview.training", "Adam", "Training is outside Lahar's job"),
        ("ai.onnx.ml", "TreeEnsemble", "(ai.onnx.ml) is outside Lahar's job"),
        ("com.example", "Rotate", "operators={'com.example.Rotate': function}"),
    ],
)
def test_a_refusal_says_whether_it_is_on_purpose_or_how_to_get_past_it(load, domain, op, sentence):
    d = Draft()
    message = refusal(load, d.model(y=getattr(d, op)(d.input("x", "float32", (2,)), domain=domain)))
    assert sentence in message
    assert ("outside" in message) != ("operators=" in message)
