"""A decoder that mixes states of a fixed size with a growing cache, named as onnxruntime-genai's builder names them."""

import numpy as np
import pytest

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.ir.primitives import LinearAttention
from lahar.scheduler.planning.planner import Planner
from tests.answers import assert_close, normal, onnxruntime_outputs
from tests.graphs.samples import only_on
from tests.graphs.tracing.test_vectorize import together  # noqa: F401

FIRST = {"past.0.conv": (1, 8, 3), "past.0.recurrent": (1, 2, 4, 4), "past_key_values.1.key": (1, 0, 8)}


def hybrid():
    d, microsoft = Draft(), {"domain": "com.microsoft", "outputs": 2}
    x = d.input("x", "float32", ("batch", "tokens", 8))
    past = [d.input(name, "float32", ("batch", *(n or "length" for n in shape[1:]))) for name, shape in FIRST.items()]
    y, conv = d.CausalConvWithState(
        d.Transpose(x, perm=[0, 2, 1]), normal(8, 1, 4) / 3, "", past[0], activation="silu", **microsoft
    )
    y, gates = d.Transpose(y, perm=[0, 2, 1]), d.MatMul(x, normal(8, 2))
    decay, beta = d.LinearAttentionGate(gates, normal(2), np.float32([-0.1, -1]), gates, **microsoft)
    y, recurrent = d.LinearAttention(y, y, x, past[1], decay, beta, q_num_heads=2, kv_num_heads=2, **microsoft)
    keys = d.Concat(past[2], y, axis=1)
    y = d.MatMul(d.Softmax(d.MatMul(y, d.Transpose(keys, perm=[0, 2, 1]))), keys)
    model = d.model(y=y, **{"present.0.conv": conv, "present.0.recurrent": recurrent, "present.1.key": keys})
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


class Reference:
    """One conversation in onnxruntime."""

    def __init__(self, past=None):
        self.past = past or {name: np.zeros(shape, "f4") for name, shape in FIRST.items()}

    def run(self, x):
        y, *present = onnxruntime_outputs(hybrid(), {"x": x} | self.past).values()
        self.past = dict(zip(FIRST, present, strict=True))
        return y


@only_on("vulkan", "discrete", "minimal")
def test_conversations_and_their_forks_share_one_batch(load, together, monkeypatch):  # noqa: F811
    runner = load(hybrid(), max_batch=3, max_delay=0.3)
    states, references = [runner.state(), runner.state()], [Reference(), Reference()]
    for state, reference, prompt in zip(states, references, (normal(1, 5, 8), normal(1, 2, 8)), strict=True):
        assert_close(runner.run({"x": prompt}, state=state)["y"], reference.run(prompt))
    states.append(states[0].fork())
    references.append(Reference(references[0].past))
    plans, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *arguments: plans.append(plan(*arguments)) or plans[-1])
    for step in range(2):
        tokens = normal(3, 1, 1, 8, seed=step)
        futures, runs = together(runner, states, [{"x": x} for x in tokens])
        for future, reference, x in zip(futures, references, tokens, strict=True):
            assert_close(future.result()["y"], reference.run(x))
    assert runs == 1
    assert {sum(isinstance(step.result.primitive, LinearAttention) for step in x.steps) for x in plans} == {1}

    with pytest.raises(lahar.InputError, match="cannot go back to a length of 3"):
        states[0].truncate(3)
    arrays = states[0].arrays()
    assert_close({name: arrays[name] for name in FIRST}, references[0].past)


@only_on("host", "vulkan")
def test_requests_without_a_state_are_joined_along_the_batch(load, caplog):
    feeds = [
        {"x": normal(1, 3, 8, seed=n)} | {name: normal(*shape, seed=n) for name, shape in FIRST.items()}
        for n in range(3)
    ]
    for outputs, own in zip(load(hybrid(), max_batch=3, max_delay=0.3).stream(feeds), feeds, strict=True):
        assert_close(outputs, onnxruntime_outputs(hybrid(), own))
    assert "one at a time" not in caplog.text
