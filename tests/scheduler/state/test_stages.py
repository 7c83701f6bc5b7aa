"""States of graphs that run in stages: their caches stay in pools, and their runs share batches while they agree."""

import numpy as np
import onnx
import pytest

from benchmarks.scheduling import counting_runs
from lahar.scheduler.runtime.executor import Executor
from tests.answers import assert_close, normal, onnxruntime_outputs
from tests.graphs.samples import only_on

SIGN = "total = ReduceSum<keepdims = 0>(x) positive = Greater(total, zero)"
TOTAL = "ReduceSum<keepdims = 0>"


def branch(name, yes, no):
    return f"""{name} = If(positive) <then_branch = a () => ({name}_a) {{ {name}_a = {yes} }},
                                      else_branch = b () => ({name}_b) {{ {name}_b = {no} }}>"""


BODIES = {
    "appended before the cut": f"""
        present_0 = Concat<axis = 0>(past_0, x) present_1 = Concat<axis = 0>(past_1, x) {SIGN}
        {branch("z", "Add(present_0, present_1)", "Neg(present_1)")} y = {TOTAL}(z, first)""",
    "appended on both sides": f"""
        made = Concat<axis = 0>(past_0, x) mean = ReduceMean(made, first) {SIGN}
        {branch("z", "Add(x, mean)", "Neg(x)")}
        present_1 = Concat<axis = 0>(past_1, z) both = Mul(made, present_1) y = {TOTAL}(both, first)
        present_0 = Identity(made)""",
    "appended in the branches": f"""
        {SIGN} twice = Add(x, x) {branch("present_0", "Concat<axis = 0>(past_0, x)", "Concat<axis = 0>(past_0, twice)")}
        present_1 = Concat<axis = 0>(past_1, x) y = {TOTAL}(present_0, first)""",
    "with a long tensor across two cuts": f"""
        present_0 = Concat<axis = 0>(past_0, x) long = Tanh(present_0) size = Shape<end = 1>(past_0) {SIGN}
        {branch("z", "Abs(x)", "Neg(x)")} largest = ReduceMax<keepdims = 0>(z) large = Greater(largest, one)
        w = If(large) <then_branch = c () => (wa) {{ wa = Neg(long) }}, else_branch = d () => (wb) {{ wb = Abs(long) }}>
        present_1 = Concat<axis = 0>(past_1, z) both = Mul(w, present_1) sum = {TOTAL}(both, first)
        count = Cast<to = 1>(size) y = Add(sum, count)""",
}
APART = {
    "read by a Loop": f"""
        present_0 = Concat<axis = 0>(past_0, x) start = {TOTAL}(x, first)
        y = Loop(two, , start) <body = g (int64 i, bool go, float[12] s) => (bool on, float[12] t) {{
            on = Identity(go) sum = {TOTAL}(present_0, first) t = Add(s, sum) }}>
        present_1 = Concat<axis = 0>(past_1, x)""",
    "appended in one branch alone": f"""
        present_0 = Concat<axis = 0>(past_0, x) {SIGN}
        {branch("present_1", "Concat<axis = 0>(past_1, x)", "Neg(past_1)")} y = {TOTAL}(present_1, first)""",
}


def model_of(body):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[n, 12] x, float[p, 12] past_0, float[p, 12] past_1) => (float[12] y, float[] present_0, float[]
        present_1) <float zero = {{0}}, float one = {{1}}, int64 two = {{2}}, int64[1] first = {{0}}> {{ {body} }}""")


class Talk:
    """A state, and the same conversation in onnxruntime."""

    def __init__(self, runner, model, length):
        self.model, self.cache = model, {f"past_{n}": normal(length, 12, seed=length + n) for n in range(2)}
        self.state = runner.state(initial=self.cache if length else None)

    def expect(self, x):
        outputs = onnxruntime_outputs(self.model, {"x": x} | self.cache)
        self.cache = {name: outputs.pop(name.replace("past", "present")) for name in self.cache}
        return outputs


def step(runner, talks, xs):
    futures = [runner.submit({"x": x}, state=talk.state) for talk, x in zip(talks, xs, strict=True)]
    for future, talk, x in zip(futures, talks, xs, strict=True):
        assert_close(future.result(), talk.expect(x), 1e-4)


@pytest.mark.parametrize("name", [*BODIES, *APART])
def test_conversations_that_branch_at_random_are_right(load, name):
    runner = load(model := model_of((BODIES | APART)[name]), max_batch=4, max_delay=0.02)
    talks = [Talk(runner, model, length) for length in (0, 1, 9, 62)]
    for turn in range(5):
        step(runner, talks, [normal(3 if turn == 1 else 1, 12, seed=4 * turn + n) for n in range(4)])
    for talk in talks:
        assert_close(talk.state.arrays(), talk.cache, 1e-4)


@only_on("vulkan")
@pytest.mark.parametrize("name", BODIES)
def test_conversations_share_one_run_whether_or_not_their_branches_agree(load, name, caplog):
    runner = load(model := model_of(BODIES[name]), max_batch=4, max_delay=5)
    talks, x = [Talk(runner, model, length) for length in (2, 3, 9, 30)], np.full((1, 12), 0.5, np.float32)
    step(runner, talks, [x] * 4)
    for signs in ([1, 1, 1, 1], [1, -1, -1, 1]):
        with counting_runs(runner) as runs:
            step(runner, talks, [sign * x for sign in signs])
        assert len(runs) == 1
    assert "one at a time" not in caplog.text


@only_on("vulkan", "discrete")
def test_a_token_copies_no_cache_across_a_cut(load, monkeypatch):
    runner = load(model := model_of(BODIES["appended on both sides"]))
    talk, leased, execute = Talk(runner, model, 4000), [], Executor.execute
    step(runner, [talk], [normal(1, 12)])
    monkeypatch.setattr(Executor, "execute", lambda *given: leased.append(given[3].plan.needs) or execute(*given))
    step(runner, [talk], [normal(1, 12)])
    kept = [need.size for needs in leased for need in needs.values() if need.kind == "tensor"]
    assert len(leased) == 2
    assert sum(kept) < talk.cache["past_0"].nbytes / 8
