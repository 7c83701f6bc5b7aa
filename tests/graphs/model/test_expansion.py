"""Operators that a user defines with the builder."""

import math

import numpy as np
import onnx
import pytest

import lahar
import lahar.ort
from tests.answers import assert_close, normal
from tests.graphs.samples import only_on

TEXT = """
<ir_version: 10, opset_import: ["": 18, "com.example": 1]>
g (float[n, 4] x, bool flag) => (float[n, 4] y) {
    a = com.example.Rotate<angle = 0.5>(x)
    b = com.example.Rotate(a)
    y = If(flag) <
        then_branch = yes () => (float[n, 4] t) { t = com.example.Rotate<angle = 1.0>(b) },
        else_branch = no () => (float[n, 4] e) { e = Neg(b) }
    >
}
"""
MODEL, X = onnx.parser.parse_model(TEXT), normal(3, 4)
PLAIN = onnx.parser.parse_model(TEXT[: TEXT.index("y = If")].replace(", bool flag", "") + "y = Relu(b) }")


def rotate(b, x, *, angle=0.25):
    assert (x.shape, x.dtype) == (("n", 4), np.float32)
    left, right = b.Split(x, [2, 2], axis=1)
    turned = b.Concat(-right, left, axis=1, name="turned")
    return x * math.cos(angle) + turned * math.sin(angle)


OPERATORS = {"com.example.Rotate": rotate}


def rotated(angle):
    return X * np.float32(np.cos(angle)) + np.hstack([-X[:, 2:], X[:, :2]]) * np.float32(np.sin(angle))


def test_an_operator_is_expanded_in_subgraphs_too_and_saves_like_any_other(load, tmp_path):
    lahar.save(lahar.load(MODEL, operators=OPERATORS), tmp_path / "m.lahar")
    runner = load(tmp_path / "m.lahar")
    assert_close(runner.run({"x": X, "flag": True})["y"], rotated(1.75))
    assert_close(runner.run({"x": X, "flag": False})["y"], -rotated(0.75))
    with pytest.raises(lahar.UnsupportedError, match="Rotate"):
        load(MODEL)


@only_on("vulkan")
def test_it_fuses_and_is_batched(load, caplog):
    runner = load(lahar.load(PLAIN, operators=OPERATORS))
    assert runner.plan({"x": X}).dispatches <= 2
    assert_close(
        np.vstack([x["y"] for x in runner.stream({"x": row[None]} for row in X)]), np.maximum(rotated(0.75), 0)
    )
    assert "one at a time" not in caplog.text


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, x: x, "unexpected keyword argument 'angle'"),
        (lambda b, x, **_: None, "gives nothing for output 0"),
        (lambda b, x, **_: x @ np.ones((5, 5)), "cannot be multiplied"),
        (lambda b, x, **_: b.input("z", "f4", ()), "may not declare an input"),
    ],
)
def test_a_faulty_function_is_a_graph_error_that_names_the_layer(function, message):
    with pytest.raises(lahar.GraphError, match=rf"layer 'a' \(Rotate\).*{message}"):
        lahar.load(PLAIN, operators={"com.example.Rotate": function})
    with pytest.raises(lahar.InputError, match="a dict from names"):
        lahar.load(PLAIN, operators=[function])


@pytest.mark.no_device
def test_a_session_and_the_command_line_take_such_functions(tmp_path, command_line):
    onnx.save(PLAIN, tmp_path / "m.onnx")
    (options := lahar.ort.SessionOptions()).register_operators(OPERATORS)
    expected = np.maximum(rotated(0.75), 0)
    assert_close(lahar.ort.InferenceSession(tmp_path / "m.onnx", options).run(None, {"x": X})[0], expected)
    words = "convert", tmp_path / "m.onnx", tmp_path / "m.lahar", "--operator"
    assert "cannot be found" in command_line(*words, "com.example.Rotate=nowhere:rotate").stderr
    assert command_line(*words, "com.example.Rotate=tests.graphs.model.test_expansion:rotate").returncode == 0
    with lahar.Runner(lahar.load(tmp_path / "m.lahar"), "host") as runner:
        assert_close(runner.run({"x": X})["y"], expected)


@pytest.mark.no_device
def test_a_function_replaces_a_local_function_and_onnxs_domain_may_be_spelt_out():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "com.example": 1]>
        g (float[n, 4] x) => (float[n, 4] y) { a = com.example.Flip(x) y = Relu(a) }
        <domain: "com.example", opset_import: ["": 18]> Flip (x) => (y) { y = Neg(x) }""")
    operators = {"com.example.Flip": lambda b, x: x * 2, "ai.onnx.Relu": lambda b, x: x + 1}
    with lahar.Runner(lahar.load(model, operators=operators), "host") as runner:
        assert_close(runner.run({"x": X}), {"y": X * 2 + 1})
