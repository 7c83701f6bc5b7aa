"""Small sessions, made by Lahar or by onnxruntime. A test that is marked `both` expects the same of each."""

import numpy as np
import onnx
import onnxruntime
import pytest

import lahar.ort

WEIGHTED = """<ir_version: 10, opset_import: ["": 18]>
g (float[n, 2] x, float[2] w) => (float[n, 2] y, float[n, 2] z) <float[2] w = {2, 3}> { y = Mul(x, w) z = Neg(x) }"""
X = np.float32([[1, 2], [3, 4]])
both = pytest.mark.parametrize("ort", [lahar.ort, onnxruntime], ids=["lahar", "onnxruntime"])


def weighted(ort, options=None):
    model = onnx.parser.parse_model(WEIGHTED)
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return ort.InferenceSession(model.SerializeToString(), options)


def session_of(ort, text, options=None):
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": 25]> {text}')
    return ort.InferenceSession(model.SerializeToString(), options)


def iota(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def attributes(thing):
    return {name: value for name in dir(thing) if name[0] != "_" and not callable(value := getattr(thing, name))}
