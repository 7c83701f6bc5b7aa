"""Sequences and optionals, in control flow and as inputs and outputs, against onnxruntime."""

import numpy as np
import onnx
import pytest

import lahar
from tests.answers import assert_close, normal, onnxruntime_outputs
from tests.graphs.samples import graph_of, only_on


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}')


def agree(runner, model, feeds):
    got, expected = runner.run(feeds), onnxruntime_outputs(model, feeds)
    assert list(got) == list(expected)
    for a, b in zip(got.values(), expected.values(), strict=True):
        assert type(a) is type(b)
        for pair in zip(a, b, strict=True) if isinstance(b, list) else [] if b is None else [(a, b)]:
            assert_close(*pair)


@only_on("vulkan", "discrete")
def test_an_unbind_costs_nothing(load):
    def unbound(b, x):
        parts = b.SplitToSequence(x, axis=1, keepdims=0)
        return b.SequenceAt(parts, 0) * b.SequenceAt(b.SequenceErase(parts), -1)

    runner, x = load(graph_of(unbound, x=("n", 3, 5))), normal(4, 3, 5)
    assert_close(runner.run({"x": x})["y"], x[:, 0] * x[:, 1])
    assert (runner.plan({"x": x.shape}).dispatches, runner.plan({"x": x.shape}).host_layers) == (1, ())


APPENDING = """(float[n] x, int64 count) => (float[] y, seq(float[]) all, int64 length) {
    empty = SequenceEmpty()
    last, all = Loop(count, "", x, empty) <body = step (int64 i, bool go, float[n] a, seq(float[]) s)
        => (bool on, float[n] b, seq(float[]) t) { on = Identity(go) b = Sin(a) t = SequenceInsert(s, b) }>
    more = SequenceInsert(all, x)
    y = ConcatFromSequence<axis = 0, new_axis = 1>(more)
    length = SequenceLength(all)
}"""


def test_a_loop_appends_to_a_sequence_and_is_not_traced_again_as_that_grows(load, traces):
    runner = load(model := parsed(APPENDING))
    for count in (0, 1, 3):
        agree(runner, model, {"x": normal(4), "count": np.array(count)})
    traces.clear()
    agree(runner, model, {"x": normal(4), "count": np.array(60)})
    assert len(traces) <= 1


@pytest.mark.parametrize("sizes", [[], [2], [3, 1, 4]])
def test_a_fed_sequence_is_mapped_and_given_back(load, sizes):
    model = parsed("""(seq(float[n]) xs, float k) => (seq(float[]) ys, float z, seq(float[n]) same) {
        ys = SequenceMap(xs, k) <body = each (float[n] a, float b) => (float[n] c) { c = Mul(a, b) }>
        z = Neg(k)
        same = Identity(xs)
    }""")
    agree(load(model), model, {"xs": [normal(n) for n in sizes], "k": np.array(3, "f4")})


@pytest.mark.parametrize("flag", [False, True])
def test_a_traced_sequence_outlasts_a_cut_and_goes_through_branches_and_into_a_loop(load, flag):
    model = parsed("""(float[3, 2] x, bool flag) => (float[] y, float[] total, seq(float[]) mapped) {
        rows = SplitToSequence<keepdims = 0>(x)
        mapped = SequenceMap(rows) <body = each (float[2] a) => (float[2] c) { c = Abs(a) }>
        where = NonZero(x)
        chosen = If(flag) <
            then_branch = a () => (seq(float[]) p) { p = SequenceErase(rows) },
            else_branch = b () => (seq(float[]) q) { f = Cast<to = 1>(where) m = ReduceMax(f) r = Mul(m, x)
                q = SplitToSequence<keepdims = 0>(r) }>
        y = ConcatFromSequence<axis = 0>(chosen)
        n = SequenceLength(chosen)
        zero = Constant<value = float[2] {0, 0}>()
        total = Loop(n, "", zero) <body = step (int64 i, bool go, float[2] s) => (bool on, float[2] t) {
            on = Identity(go) row = SequenceAt(chosen, i) t = Add(s, row) }>
    }""")
    agree(load(model), model, {"x": normal(3, 2), "flag": np.array(flag)})


OPTIONAL = """(float[2] x, optional(float[2]) bias) => (float[2] y, optional(float[2]) same) {
    has = OptionalHasElement(bias)
    y = If(has) <then_branch = a () => (float[2] p) { b = OptionalGetElement(bias) p = Add(x, b) },
        else_branch = b () => (float[2] q) { q = Neg(x) }>
    same = Identity(bias)
}"""


def test_an_optional_input_may_be_given_or_none_or_left_out(load):
    runner, x = load(model := parsed(OPTIONAL)), normal(2)
    for more in ({"bias": x + 1}, {"bias": None}, {}):
        agree(runner, model, {"x": x} | more)
    items = [{"x": x, "bias": bias} for bias in (x, None, -x)]
    assert [outputs["y"].tolist() for outputs in runner.stream(items)] == [(2 * x).tolist(), (-x).tolist(), [0, 0]]


@only_on("host")
def test_misuse_gets_a_clear_error(load):
    runner = load(
        parsed(
            "(seq(float[2]) xs, int64 i) => (float[2] y, seq(float[2]) s) { y = SequenceAt(xs, i) s = Identity(xs) }"
        )
    )
    for feeds, options, message in [
        ({"xs": normal(3, 2), "i": 0}, {}, "takes a list of arrays"),
        ({"xs": [normal(2), normal(3)], "i": 0}, {}, r"'xs\[1\]' must have shape \(2\)"),
        ({"xs": [normal(2)], "i": 1}, {}, "position 1 is out of range for a sequence of 1"),
        ({"xs": [normal(2)], "i": 0}, {"keep": ["s"]}, "cannot stay on the device"),
    ]:
        with pytest.raises(lahar.InputError, match=message):
            runner.run(feeds, **options)
    given = [normal(2)]
    assert not np.shares_memory(runner.run({"xs": given, "i": 0})["s"][0], given[0])
