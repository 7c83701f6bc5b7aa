"""A loop whose count is known takes a few submissions, and any other still gives the right answer."""

import numpy as np
import onnx.parser
import pytest

import lahar
from tests.answers import assert_agrees, normal
from tests.graphs.samples import only_on


def looping(body, trips="n", condition="yes", rows="float"):
    """`body` has the iteration `i`, the condition `go`, the carried `h` and the captured `x`."""
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        g (int64 n, float[T, 8] x, float[8] start) => (float[?] last, {rows}[?, ?] rows) {{
            yes = Constant <value = bool {{1}}> ()
            one = Constant <value_ints = [1]> ()
            zero = Constant <value_ints = [0]> ()
            last, rows = Loop({trips}, {condition}, start) <
                body = step (int64 i, bool go, float[?] h) => (bool on, float[?] next, {rows}[?] row) {{ {body} }}
            >
        }}""")


STEP = "t = Gather(x, i)  s = Add(h, t)  next = Tanh(s)"
COUNTED = {
    "passes its condition on": looping(f"{STEP}  row = Mul(next, h)  on = Identity(go)"),
    "has a constant condition": looping(f"{STEP}  row = Neg(h)  on = Identity(yes)"),
    "slices": looping("""a = Unsqueeze(i, zero)  b = Add(a, one)  u = Slice(x, a, b)  t = Squeeze(u, zero)
        s = Add(h, t)  next = Tanh(s)  row = Identity(t)  on = Identity(go)"""),
    "uses its counter as data": looping("f = Cast <to = 1> (i)  next = Add(h, f)  row = Abs(h)  on = Identity(go)"),
    "stacks booleans": looping(f"{STEP}  row = Less(next, h)  on = Identity(go)", rows="bool"),
    "looks up what it computes": looping("""k = ArgMax <keepdims = 0> (h)  t = Gather(x, k)  next = Sub(t, h)
        row = Identity(t)  on = Identity(go)"""),
}
OTHERS = {
    "stops early": looping(f"{STEP}  row = Neg(h)  m = Constant <value_int = 11> ()  on = Less(i, m)"),
    "grows": looping("t = Gather(x, i)  next = Concat <axis = 0> (h, t)  row = Neg(t)  on = Identity(go)"),
    "shrinks late": looping("""a = Unsqueeze(i, zero)  top = Constant <value_ints = [24]> ()  b = Sub(top, a)
        next = Slice(h, zero, b)  row = Gather(x, i)  on = Identity(go)"""),
    "has sizes that depend on data": looping(f"""{STEP}  p = Greater(s, h)  c = Compress(s, p)
        row = ReduceSum(c)  on = Identity(go)"""),
}


def feeds(count, length=None):
    return {"n": np.array(count), "x": normal(length or max(count, 8), 8), "start": normal(8)}


@only_on("vulkan", "discrete", "minimal")
@pytest.mark.parametrize("name", COUNTED)
def test_a_counted_loop_takes_a_few_submissions(load, vulkan, name):
    runner = load(COUNTED[name])
    for count in (100, 3, 4, 37, 100):
        before = vulkan.made["QueueSubmit"]
        assert_agrees(runner, COUNTED[name], feeds(count))
    assert vulkan.made["QueueSubmit"] - before <= 10


@pytest.mark.parametrize("name", OTHERS)
def test_a_loop_that_needs_the_host_between_iterations_is_right_too(load, name):
    runner = load(OTHERS[name])
    for count in (20, 5):
        assert_agrees(runner, OTHERS[name], feeds(count))


def test_a_scan_takes_a_few_submissions_and_leaves_its_inputs_alone(load, vulkan):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g (float[8] a, float[8] b, float[T, 8] x) => (float[8] p, float[8] q, float[T, 8] rows) {
            p, q, rows = Scan(a, b, x) <num_scan_inputs = 1, body = step (float[8] u, float[8] v, float[8] t)
                => (float[8] u2, float[8] v2, float[8] row) { u2 = Identity(v)  v2 = Sub(t, u)  row = Mul(u, v) }>
        }""")
    runner, given = load(model), {"a": normal(8), "b": normal(8, seed=1), "x": normal(150, 8)}
    assert_agrees(runner, model, given)
    with runner.upload(given["a"]) as a:
        before = vulkan.made["QueueSubmit"]
        runner.run(given | {"a": a})
        assert vulkan.made["QueueSubmit"] - before <= 10
        np.testing.assert_array_equal(runner.download(a), given["a"])


def test_a_bad_index_in_one_iteration_fails_the_run(load):
    model = looping("""t = Gather(x, i)  k = Cast <to = 7> (t)  next = Gather(h, k)  row = Neg(h)  on = Identity(go)""")
    runner, given = load(model), feeds(30)
    assert_agrees(runner, model, given)
    given["x"][13, 2] = 8
    with pytest.raises(lahar.InputError, match="index is out of range"):
        runner.run(given)
    with pytest.raises(lahar.InputError, match="out of range"):
        runner.run(feeds(30, 20))


def test_each_iteration_draws_its_own_random_numbers(load):
    rows = load(looping("next = Neg(h)  row = RandomUniformLike(h)  on = Identity(go)")).run(feeds(12))["rows"]
    assert len(np.unique(rows, axis=0)) == 12
