"""Local functions, beside onnxruntime."""

import numpy as np
import onnx
import pytest

import lahar
from tests.answers import assert_agrees, normal
from tests.graphs.samples import only_on

pytestmark = [pytest.mark.no_device, only_on("host")]

FUNCTION = '<domain: "my", opset_import: ["": 18, "my": 1]>'
LEAKY = "f <a: float = 2.0> (p) => (q) { q = LeakyRelu <alpha: float = @a> (p) }"

CASES = {
    "a default attribute": ("y = my.f(x)", LEAKY),
    "a default that one call overrides": ("t = my.f <a = 3.0> (x)  y = my.f(t)", LEAKY),
    "no default, so the operator's own": ("y = my.f(x)", LEAKY.replace("a: float = 2.0", "a")),
    "a default passed on": ("y = my.g(x)", "g <b: float = 5.0> (p) => (q) { q = my.f <a: float = @b> (p) }", LEAKY),
    "nothing passed on, so the inner default": (
        "y = my.g(x)",
        "g <b> (p) => (q) { q = my.f <a: float = @b> (p) }",
        LEAKY,
    ),
    "a default constant": (
        "y = my.f(x)",
        "f <c: tensor = float[1] {4}> (p) => (q) { k = Constant <value: tensor = @c> ()  q = Mul(p, k) }",
    ),
    "a default inside a subgraph": (
        "y = my.f(x, c)",
        """f <a: float = 2.0> (p, c) => (q) { q = If(c) <
            then_branch = yes () => (float[2, 2, 2] r) { r = LeakyRelu <alpha: float = @a> (p) },
            else_branch = no () => (float[2, 2, 2] r) { r = Neg(p) }> }""",
    ),
    "a call inside a subgraph": (
        """y = If(c) <then_branch = yes () => (float[2, 2, 2] r) { r = my.f(x) },
            else_branch = no () => (float[2, 2, 2] r) { r = my.f <a = 7.0> (x) }>""",
        LEAKY,
    ),
    "a loop, called twice": (
        "t = my.f(x, c)  y = my.f(t, c)",
        """f (p, c) => (q) { n = Constant <value_int = 2> ()  q = Loop(n, c, p) <
            body = body (int64 i, bool go, float[2, 2, 2] s) => (bool on, float[2, 2, 2] r) {
                on = Identity(go)  r = Add(s, p) }> }""",
    ),
    "names that the caller has too": (
        "t = Neg(x)  u = my.f(t)  y = Add(u, t)",
        "f (y) => (x) { t = Exp(y)  x = Sin(t) }",
    ),
    "an input left out": ("y = my.f(x)", "f (p, low) => (q) { q = Clip(p, low) }"),
    "an output left out": ('y, "" = my.f(x)', "f (p) => (q, r) { r = Exp(p)  q = Neg(r) }"),
    "an overload": (
        "t = my.f:other(x)  y = my.f(t)",
        LEAKY,
        '<domain: "my", overload: "other", opset_import: ["": 18]> f (p) => (q) { q = Neg(p) }',
    ),
    "an operator's name": ("y = Relu(x)", '<domain: "", opset_import: ["": 18]> Relu (p) => (q) { q = Neg(p) }'),
    "an older opset": ("y = my.f(x)", '<domain: "my", opset_import: ["": 11]> f (p) => (q) { q = Softmax(p) }'),
    "a domain that only the function imports": (
        "y = my.f(x)",
        '<domain: "my", opset_import: ["com.microsoft": 1]> f (p) => (q) { q = com.microsoft.QuickGelu(p) }',
    ),
}
FEEDS = {"x": normal(2, 2, 2) - 0.5, "c": np.array(True)}


def model_of(body, *functions):
    main = f"main (float[2, 2, 2] x, bool c) => (float[2, 2, 2] y) {{ {body} }}"
    functions = [text if text.startswith("<") else FUNCTION + text for text in functions]
    return onnx.parser.parse_model("\n".join(['<ir_version: 10, opset_import: ["": 18, "my": 1]>', main, *functions]))


@pytest.mark.parametrize("name", CASES)
def test_a_function_means_what_it_does_in_onnxruntime(load, name):
    model = model_of(*CASES[name])
    assert_agrees(load(model), model, FEEDS)


def test_a_function_may_return_its_input_and_one_value_twice(load):
    model = model_of("a, b, d = my.f(x)  y = Sum(a, b, d)", "f (p) => (p, q, q) { q = Mul(p, p) }")
    np.testing.assert_allclose(load(model).run(FEEDS)["y"], FEEDS["x"] + 2 * FEEDS["x"] ** 2, rtol=1e-5)


def test_a_wrong_call_is_refused(load):
    with pytest.raises(lahar.GraphError, match="more inputs or outputs than it has"):
        load(model_of("y = my.f(x, x)", LEAKY))
    with pytest.raises(lahar.FormatError, match="nest more than 32 deep"):
        load(model_of("y = my.f(x)", "f (p) => (q) { q = my.f(p) }"))
