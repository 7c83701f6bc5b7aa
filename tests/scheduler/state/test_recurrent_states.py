"""A decoder that mixes states of a fixed size with a growing cache, named as onnxruntime-genai's builder names them."""

import numpy as np
import pytest

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.ir.primitives import LinearAttention
from lahar.scheduler.planning.planner import Planner
from tests.answers import assert_close, normal, onnxruntime_outputs
from tests.graphs.samples import KINDS, only_on
from tests.graphs.tracing.test_vectorize import together  # noqa: F401

RECURRENT = {"past.0.conv": (1, 32, 3), "past.0.recurrent": (1, 2, 16, 16)}
CACHE = dict.fromkeys(["past_key_values.1.key", "past_key_values.1.value"], (1, 2, 0, 16))
FIRST = RECURRENT | CACHE


def hybrid(attends=True):
    d, microsoft = Draft(), {"domain": "com.microsoft", "outputs": 2}
    x = d.input("x", "float32", ("batch", "tokens", 32))
    past = [d.input(name, "float32", ("batch", *shape[1:])) for name, shape in RECURRENT.items()]
    y, conv = d.CausalConvWithState(
        d.Transpose(x, perm=[0, 2, 1]), normal(32, 1, 4) / 6, "", past[0], activation="silu", **microsoft
    )
    y, gates = d.Transpose(y, perm=[0, 2, 1]), d.MatMul(x, normal(32, 2) / 2)
    decay, beta = d.LinearAttentionGate(gates, normal(2), np.float32([-0.1, -1]), gates, **microsoft)
    y, recurrent = d.LinearAttention(y, y, x, past[1], decay, beta, q_num_heads=2, kv_num_heads=2, **microsoft)
    present = {"present.0.conv": conv, "present.0.recurrent": recurrent}
    if attends:
        mask = d.input("mask", "int64", ("batch", "total"))
        cache = [d.input(name, "float32", ("batch", 2, "past", "head")) for name in CACHE]
        lengths = d.Cast(d.Sub(d.ReduceSum(mask, np.int64([1]), keepdims=0), np.int64(1)), to=6)
        total = d.Cast(d.Gather(d.Shape(mask), np.int64(1)), to=6)
        y, present["present.1.key"], present["present.1.value"] = d.GroupQueryAttention(
            y, y, y, *cache, lengths, total, num_heads=2, kv_num_heads=2, **microsoft | {"outputs": 3}
        )
    model = d.model(y=y, **present)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


class Reference:
    """One conversation in onnxruntime."""

    def __init__(self, past=None):
        self.past = past or {name: np.zeros(shape, "f4") for name, shape in FIRST.items()}

    def feeds(self, x):
        return {"x": x, "mask": np.ones((1, self.past["past_key_values.1.key"].shape[2] + x.shape[1]), np.int64)}

    def run(self, x):
        y, *present = onnxruntime_outputs(hybrid(), self.feeds(x) | self.past).values()
        self.past = dict(zip(FIRST, present, strict=True))
        return y


@only_on(*KINDS)
def test_conversations_start_as_zeros_and_share_one_batch_with_their_forks(load, together, monkeypatch):  # noqa: F811
    runner = load(hybrid(), max_batch=3, max_delay=0.3)
    states, references = [runner.state(), runner.state()], [Reference(), Reference()]
    for state, reference, prompt in zip(states, references, (normal(1, 5, 32), normal(1, 2, 32)), strict=True):
        assert_close(runner.run(reference.feeds(prompt), state=state)["y"], reference.run(prompt))
    states.append(states[0].fork())
    references.append(Reference(references[0].past))
    plans, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *arguments: plans.append(plan(*arguments)) or plans[-1])
    for step in range(2):
        tokens = normal(3, 1, 1, 32, seed=step)
        futures, runs = together(runner, states, list(map(Reference.feeds, references, tokens)))
        for future, reference, x in zip(futures, references, tokens, strict=True):
            assert_close(future.result()["y"], reference.run(x))
    if load.kind != "host":
        assert runs == 1
        # A pool that grows or shrinks has a plan too, which only copies rows.
        assert max(sum(isinstance(step.result.primitive, LinearAttention) for step in x.steps) for x in plans) == 1

    with pytest.raises(lahar.InputError, match="cannot go back to a length of 3"):
        states[0].truncate(3)
    assert [state.length for state in states] == [7, 4, 7]
    arrays = states[0].arrays()
    assert_close({name: arrays[name] for name in FIRST}, references[0].past)


@only_on("host", "vulkan")
def test_requests_without_a_state_are_joined_along_the_batch(load, caplog):
    model = hybrid(attends=False)
    feeds = [
        {"x": normal(1, 3, 32, seed=n)} | {name: normal(*shape, seed=n) for name, shape in RECURRENT.items()}
        for n in range(3)
    ]
    for outputs, own in zip(load(model, max_batch=3, max_delay=0.3).stream(feeds), feeds, strict=True):
        assert_close(outputs, onnxruntime_outputs(model, own))
    assert "one at a time" not in caplog.text
