"""A run on a state gives the same answer in a batch as alone, whatever the other states hold."""

import numpy as np
import pytest

from tests.answers import assert_close, normal
from tests.graphs.samples import graph_of, only_on
from tests.scheduler.state.test_decoding import batches  # noqa: F401

ZERO, FIRST, LAST = np.float32(0), np.int64([0]), np.int64([-1])


def attention(b, x, keys, then=lambda shares: shares, logits=lambda scores: scores):
    return then(b.Softmax(logits(x @ b.Transpose(keys)))) @ keys + x


def masked(b, x, past, _):
    """The mask hides every key of some states, and its garbage hides none."""
    visible = b.Transpose(b.Slice(past, [0], [1], [1])) > 1
    hidden = np.float32(-np.inf)
    return attention(b, x, past, lambda p: b.Where(visible, p, ZERO), lambda s: b.Where(visible, s, hidden))


def length(b, x):
    return b.Cast(b.Shape(x, end=1), to=1)


FUNCTIONS = {
    "attention to the past": lambda b, x, past, present: attention(b, x, past),
    "with NaN made zero": lambda b, x, past, _: attention(b, x, past, lambda p: b.Where(b.IsNaN(p), ZERO, p)),
    "with shares masked": masked,
    "reductions": lambda b, x, past, _: b.Concat(
        *(getattr(b, f"Reduce{x}")(past, [0]) for x in ("Sum", "Prod", "Max", "Min", "L2", "SumSquare")), axis=0
    ),
}
MORE = {
    "attention to the present": lambda b, x, past, present: attention(b, x, present),
    "in half precision": lambda b, x, past, _: attention(b, x, past, lambda p: b.Cast(b.Cast(p, to=10), to=1)),
    "shares as integers": lambda b, x, past, _: attention(b, x, past, lambda p: b.Cast(b.Cast(p, to=9), to=1)),
    "the operator": lambda b, x, past, _: b.Attention(*(b.Unsqueeze(v, [0, 1]) for v in (x, past, past))),
    "means": lambda b, x, past, present: b.ReduceMean(present, [0]) + b.ReduceSum(past, [0]) / length(b, present),
    "logarithms": lambda b, x, past, present: (
        b.ReduceLogSumExp(present, [0]) + b.ReduceMax(b.LogSoftmax(present, axis=0), [0])
    ),
    "places": lambda b, x, past, present: (
        b.ArgMax(present, axis=0) * 100 + b.ArgMin(present, axis=0, select_last_index=1)
    ),
    "running sums": lambda b, x, past, present: b.Gather(b.CumSum(present, np.int64(0)), LAST),
    "ends": lambda b, x, past, present: b.Gather(present, FIRST) + b.Slice(present, LAST, [2**31], [0]),
    "backwards": lambda b, x, past, present: b.Transpose(b.Slice(present, LAST, [-(2**31)], [0], LAST)) @ present,
    "a gram matrix": lambda b, x, past, _: b.Transpose(past) @ past,
    "self-attention": lambda b, x, past, _: b.ReduceSum(attention(b, past, past), [0]),
    "a norm": lambda b, x, past, present: b.ReduceMax(b.MeanVarianceNormalization(present, axes=[0]), [0]),
    "growing outputs": lambda b, x, past, _: b.Softmax(past, axis=0),
}


def pasts(seed):
    """Of unlike lengths. The first lies where the others' garbage is read from."""
    random, arrays = np.random.default_rng(seed), []
    for rows, odd in zip((5, 0, 3, 1, 9, 2), (np.nan, 0, 2, -1, np.inf, -np.inf), strict=True):
        arrays.append(x := random.standard_normal((rows, 4), np.float32))
        x[:1, seed % 4] = odd
    arrays[0][0, 0] = 3
    return arrays


@only_on("vulkan", "discrete", "minimal")
@pytest.mark.parametrize("name", [*FUNCTIONS, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)])
def test_other_states_change_no_answer(load, name, batches, shared_runners):  # noqa: F811
    def layers(b, x, past):
        return {"present": (present := b.Concat(past, x, axis=0)), "y": (FUNCTIONS | MORE)[name](b, x, past, present)}

    graph = graph_of(layers, x=(2, 4), past=("length", 4))
    runner = load(graph, max_batch=6, max_delay=0.2)
    with shared_runners("host").load(graph) as alone:
        for seed in (1, 2):
            states, xs = [runner.state(initial={"past": past}) for past in pasts(seed)], normal(6, 2, 4, seed=seed)
            futures = [runner.submit({"x": x}, state=state) for x, state in zip(xs, states, strict=True)]
            for future, x, past, state in zip(futures, xs, pasts(seed), states, strict=True):
                assert_close(
                    future.result()["y"], alone.run({"x": x, "past": past})["y"], 1e-3 if "half" in name else 1e-4
                )
                state.close()
    assert max(batches) >= 5 or name == "growing outputs"
