"""Runs on states of unlike lengths share one batch, and each gets the answer that onnxruntime gives it alone."""

import json
import shutil

import numpy as np
import pytest

import lahar
from tests.answers import as_onnx, assert_close, normal, onnxruntime_outputs
from tests.graphs.model.test_kernels import rows as users_kernel
from tests.graphs.samples import graph_of, only_on
from tests.graphs.tracing.layers_on_rows import END, LAYERS, ints, shape

on_devices = only_on("vulkan", "discrete", "minimal")
DELAY = 0.3
QUICK = "merged axes", "joined", "padded to a multiple", "scattered", "summed backwards", "the largest half"


@pytest.fixture
def together(tmp_path, caplog):
    """Submits one run on each state. Gives their futures, all done, and how many times the model ran for them."""

    def together(runner, states, feeds):
        with runner.trace(path := tmp_path / "trace.json"):
            futures = [runner.submit(own, state=state) for own, state in zip(feeds, states, strict=True)]
            for future in futures:
                future.exception()
        assert "one at a time" not in caplog.text
        events = json.loads(path.read_text())["traceEvents"]
        runs = [x["args"]["shapes"] for x in events if (x["ph"], x["name"]) == ("b", "run")]
        return futures, sum(feeds[0].keys() <= shapes.keys() for shapes in runs)

    return together


def appending(function):
    def layers(b, x, past):
        return {"present": (present := b.Concat(past, x, axis=0)), "y": function(b, present, x)}

    return graph_of(layers, x=(2, 4), past=("length", 4))


def check_among_others(runner, together, lengths, tolerance=1e-4):
    """Takes two steps, and gives the model's runs in the second. In the first, some states may be set up too late.

    The first state and the last hold NaN and infinities. The others' padding is read from the first.
    """
    pasts = [normal(length, 4, seed=seed) for seed, length in enumerate([3, *lengths, 7])]
    pasts[0][:], pasts[-1][:] = np.nan, [np.inf, -np.inf, np.inf, 1e30]
    states, model = [runner.state(initial={"past": past}) for past in pasts], as_onnx(runner.graph)
    for step in range(2):
        xs = normal(len(pasts), 2, 4, seed=step)
        futures, count = together(runner, states, [{"x": x} for x in xs])
        for number in range(1, len(pasts) - 1):
            expected = onnxruntime_outputs(model, {"x": xs[number], "past": pasts[number]})
            assert_close(futures[number].result()["y"], expected["y"], tolerance)
            pasts[number] = expected["present"]
    return count


@on_devices
@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in LAYERS])
def test_each_kind_of_layer_runs_as_one_batch(load, together, name):
    runner = load(appending(LAYERS[name]), max_batch=6, max_delay=DELAY)
    assert check_among_others(runner, together, [5, 0, 9, 2]) == 1


def chain(seed):
    """A random graph of three layers. Each is followed by a tanh, which keeps the numbers small."""
    names = np.random.default_rng(seed).choice(list(LAYERS), 3)

    def layers(b, t, x):
        for name in names:
            t = b.Tanh(LAYERS[name](b, t, x) / 4)
        return t

    return appending(layers)


@on_devices
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 16))])
def test_random_graphs_give_the_same_batched_alone_and_in_onnxruntime(load, together, seed):
    graph, lengths = chain(seed), np.random.default_rng(seed).integers(0, 8, 3)
    batching = load(graph, max_batch=5, max_delay=DELAY)
    assert check_among_others(batching, together, lengths, 1e-3) < 5, "a guard may part some lengths, but not all"
    runner, feeds = load(graph), {"x": normal(2, 4), "past": normal(lengths[0], 4)}
    with runner.state(initial={"past": feeds["past"]}) as state:
        expected = onnxruntime_outputs(as_onnx(graph), feeds)["y"]
        assert_close(runner.run({"x": feeds["x"]}, state=state)["y"], expected, 1e-3)


@on_devices
@pytest.mark.parametrize(
    "new, size, lengths",
    [(1, 4, [0, 1, 4, 7]), (2, 4, [0, 1, 4, 3]), pytest.param(1, 70, [71, 90, 72, 80], marks=pytest.mark.slow)],
)
def test_sliding_windows_share_a_batch_and_short_ones_need_not_be_full(load, together, new, size, lengths):
    def layers(b, x, past):
        present = b.Slice(b.Concat(past, x, axis=0), ints(-size), ints(END), ints(0))
        return {"present": present, "y": b.ReduceSum(present, ints(0))}

    runner = load(graph_of(layers, x=("new", 3), past=("length", 3)), max_batch=4, max_delay=DELAY)
    windows = [normal(length, 3) for length in lengths]
    states = [runner.state(initial={"past": window}) for window in windows]
    for step in range(4):
        xs = normal(4, new, 3, seed=step)
        futures, count = together(runner, states, [{"x": x} for x in xs])
        windows = [np.concatenate([window, x])[-size:] for window, x in zip(windows, xs, strict=True)]
        for future, state, window in zip(futures, states, windows, strict=True):
            assert_close(future.result()["y"], window.sum(0, keepdims=True))
            assert_close(state.arrays()["past"], window)
        assert count == 1 or step == 0


@on_devices
def test_a_bad_index_fails_its_own_run_and_padding_fails_none(load, together):
    """The first state's rows are all bad indices, and the others' padding is read from there."""
    graph = appending(lambda b, t, x: b.Gather(np.float32([10, 20, 30]), b.Cast(t, to=7)))
    runner, x = load(graph, max_batch=3, max_delay=DELAY), np.ones((2, 4), np.float32)
    states = [runner.state(initial={"past": np.full((n, 4), i, np.float32)}) for n, i in [(2, 99), (1, 0), (5, 2)]]
    (bad, *good), _ = together(runner, states, [{"x": x}] * 3)
    with pytest.raises(lahar.InputError, match="out of range"):
        bad.result()
    assert [future.result()["y"][:, 0].tolist() for future in good] == [[10, 20, 20], [30] * 5 + [20, 20]]
    assert together(runner, states[1:], [{"x": x}] * 2)[1] == 1


@on_devices
@pytest.mark.skipif(not shutil.which("glslangValidator"), reason="there is no glslangValidator")
def test_a_users_kernel_is_run_for_each_state_of_a_batch(load, together):
    def layers(b, t, x):
        y, counts = users_kernel(b, x, b.ReduceSum(t, ints(0), keepdims=0))
        return y + b.Cast(b.Unsqueeze(counts, ints(1)), to=1)

    runner, pasts = load(appending(layers), max_batch=3, max_delay=DELAY), [normal(n, 4) for n in (1, 5, 2)]
    states, xs = [runner.state(initial={"past": past}) for past in pasts], normal(3, 2, 4)
    for step in (1, 2):
        futures, count = together(runner, states, [{"x": x} for x in xs])
        for future, past, x in zip(futures, pasts, xs, strict=True):
            assert_close(future.result()["y"], x / 2 + past.sum(0) + step * x.sum(0) + x.size)
    assert count == 1


@on_devices
def test_states_whose_lengths_are_sums_of_two_take_turns(load, caplog):
    """No run is the longest in both, so the batch's row numbers would be shorter than its program expects."""

    def layers(b, x, past_a, past_b):
        both = b.Concat(past_a, past_b, axis=0)
        return {"present_a": both, "present_b": b.Concat(past_b, x, axis=0), "y": b.ReduceSum(both, ints(0))}

    runner = load(graph_of(layers, x=(2, 4), past_a=("a", 4), past_b=("b", 4)), max_batch=2, max_delay=DELAY)
    pasts = [{"past_a": normal(a, 4), "past_b": normal(b, 4)} for a, b in [(5, 1), (1, 6)]]
    states = [runner.state(initial=own) for own in pasts]
    for step in range(2):
        futures = [runner.submit({"x": np.zeros((2, 4), np.float32)}, state=state) for state in states]
        for future, own in zip(futures, pasts, strict=True):
            assert_close(future.result()["y"][0], own["past_a"].sum(0) + (step + 1) * own["past_b"].sum(0))
    assert "one at a time" in caplog.text


def reshaped_keys(b, q, keys, values, mask):
    """As Dynamo writes attention at opset 20. It transposes the keys between two reshapes, one with a -1."""
    length = b.Shape(keys, start=2, end=3)
    turned = b.Transpose(b.Reshape(keys, shape(b, -1, length, 8)), perm=[0, 2, 1])
    scores = q @ (b.Reshape(turned, shape(b, 1, 2, 8, length)) * 8**-0.5)
    shares = b.Softmax(scores + b.Where(mask, np.float32(0), np.float32(-np.inf)))
    return b.Where(b.IsNaN(shares), np.float32(0), shares) @ values


def padded_mask(b, q, keys, values, mask):
    """The mask is padded to the keys' length, by nothing."""
    missing = b.Shape(keys, start=2, end=3) - b.Shape(mask, start=3)
    return b.Attention(q, keys, values, b.Pad(mask, shape(b, *[0] * 7, missing)))


@on_devices
@pytest.mark.parametrize("attention", [reshaped_keys, padded_mask, lambda b, *operands: b.Attention(*operands)])
def test_attention_as_dynamo_exports_it(load, together, attention):
    def layers(b, x, mask, past_key, past_value):
        keys, values = b.Concat(past_key, x, axis=2), b.Concat(past_value, -x, axis=2)
        return {"present_key": keys, "present_value": values, "y": attention(b, x, keys, values, mask)}

    cache = 1, 2, "past", 8
    graph = graph_of(layers, x=(1, 2, 1, 8), mask=(bool, 1, 1, 1, "total"), past_key=cache, past_value=cache)
    runner, pasts = load(graph, max_batch=3, max_delay=DELAY), [normal(1, 2, n, 8) for n in (6, 0, 11)]
    states = [runner.state(initial={"past_key": past, "past_value": -past}) for past in pasts]
    for step in range(2):
        xs = normal(3, 1, 2, 1, 8, seed=step)
        pasts = [np.concatenate([past, x], 2) for past, x in zip(pasts, xs, strict=True)]
        masks = [np.arange(keys.shape[2]).reshape(1, 1, 1, -1) % 3 < 2 for keys in pasts]
        futures, count = together(runner, states, [{"x": x, "mask": mask} for x, mask in zip(xs, masks, strict=True)])
        for future, keys, x, mask in zip(futures, pasts, xs, masks, strict=True):
            powers = np.exp(x @ keys.mT / np.float32(8**0.5)) * mask
            assert_close(future.result()["y"], powers / powers.sum(-1, keepdims=True) @ -keys, 1e-4)
    assert count == 1
