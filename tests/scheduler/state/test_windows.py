"""Sliding windows: a run writes only its own rows, and the state drops its oldest."""

import random
from copy import copy
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import lahar
from benchmarks.scheduling import counting_runs
from lahar.graphs.ir.primitives import Scatter
from lahar.graphs.ir.sizes import traced_value
from tests.answers import as_onnx, assert_close, normal, onnxruntime_outputs
from tests.graphs.decoders import HEAD, KV_HEADS, Reference, grouped
from tests.graphs.samples import graph_of, only_on
from tests.scheduler.state.test_decoding import batches, decode, on_devices, plans  # noqa: F401
from tests.scheduler.state.test_stages import SIGN, TOTAL, Talk, branch, model_of, step

END = [2**63 - 1]


def sliding(window, layers=2, **options):
    """A decoder with a sliding cache, and a conversation in onnxruntime with its twin, which masks a whole cache."""
    graph, twin = (grouped(layers, window=window, sliding=flag, **options) for flag in (True, False))
    return graph, Reference(twin)


def last_rows(reference, window):
    return {name: x[:, :, -window:] if ".0." in name else x for name, x in reference.cache.items()}


def cropped(window):
    """As `torch.onnx.export` writes a window, which it crops both before and after appending."""

    def layers(b, x, past):
        seen = b.Concat(b.Slice(past, [-window], END, [0]), x, axis=0)
        return {"present": b.Slice(seen, [-window], END, [0]), "y": b.Softmax(x @ b.Transpose(seen)) @ seen}

    return graph_of(layers, x=("new", 8), past=("length", 8))


def attended(x, seen):
    weights = np.exp(np.float64(x) @ seen.T)
    return np.float32(weights / weights.sum(1, keepdims=True) @ seen)


def rows_written(plan):
    return {traced_value(x.result.inputs[2].shape[0]) for x in plan.steps if isinstance(x.result.primitive, Scatter)}


def test_prompts_shorter_and_longer_than_the_window_agree_and_so_does_the_cache(load):
    graph, reference = sliding(8, sinks=True)
    with (runner := load(graph)).state() as state:
        decode(runner, state, reference, 6, 1, 1, 1, 5, 30, 1)
        assert state.length == 45
        assert_close(arrays := state.arrays(), last_rows(reference, 8), 1e-4)
    decode(runner, runner.state(initial=arrays), reference, 1)


@only_on(pytest.param("vulkan", marks=pytest.mark.slow), "host")
@pytest.mark.parametrize("capacity", [8, 11])
def test_a_state_may_start_from_the_empty_buffers_that_onnxruntime_takes(load, capacity):
    graph, reference = sliding(8, 1)
    buffers = {name: np.zeros((1, KV_HEADS, capacity, HEAD), np.float32) for name in reference.cache}
    decode(runner := load(graph), runner.state(initial=buffers), reference, 6, *[1] * 7, 12, 1)


@only_on(pytest.param("vulkan", marks=pytest.mark.slow), "host")
def test_a_padded_batch_slides_each_sequence_by_its_own_length(load):
    graph, twin = sliding(4, 1)[0], grouped(1, window=4, sliding=False)
    runner, reference, mask = load(graph), Reference(twin, batch=2), np.int64([[1] * 7, [1] * 2 + [0] * 5])
    with runner.state() as state:
        for new in (7, 1, 1, 1, 1):
            feeds = reference.feeds(new)
            feeds["attention_mask"][:, :7] = mask
            real = feeds["attention_mask"][:, -new:] == 1
            assert_close(runner.run(feeds, state=state)["logits"][real], reference.run(feeds)["logits"][real], 1e-4)


@only_on("vulkan")
def test_past_its_window_a_token_writes_one_row_and_needs_no_more_memory_or_plans(load, plans):  # noqa: F811
    graph, reference = sliding(70, 1)
    with (runner := load(graph)).state() as state:
        decode(runner, state, reference, 68)
        plans.clear()
        memory = set()
        for length in range(69, 700):
            runner.run({"input_ids": [[7]], "attention_mask": np.ones((1, length), np.int64)}, state=state)
            memory.add((state.nbytes, state._slot.contents.lists[0].pool.size))
    assert max(memory) == (2 * 70 * KV_HEADS * HEAD * 4, 128)
    assert len(plans) <= 14, "about three for each power of two of the mask's length"
    assert all(rows_written(plan) == {1} for plan in plans)


@only_on("vulkan")
def test_a_long_prompt_takes_only_a_window_of_the_pool_and_a_sink_stores_no_scores(load, plans):  # noqa: F811
    graph, reference = sliding(8, 1, sinks=True)
    with (runner := load(graph)).state() as state:
        decode(runner, state, reference, 1100)
        assert state._slot.contents.lists[0].pool.size == 64
    assert max(traced_value(x.count) for step in plans[-1].steps for x in step.results) < 1100**2


@only_on("vulkan", "discrete")
def test_windows_that_are_full_and_not_share_a_batch_and_copy_no_cache(load, batches, plans):  # noqa: F811
    graph, blank = sliding(300, sinks=True)
    runner, talks = load(graph, max_batch=3, max_delay=5), []
    for length in (2, 299, 400):
        (reference := copy(blank)).run(reference.feeds(length))
        talks.append((runner.state(initial=last_rows(reference, 300)), reference))
    for _ in range(3):
        feeds = [reference.feeds(1) for _, reference in talks]
        futures = [runner.submit(own, state=state) for own, (state, _) in zip(feeds, talks, strict=True)]
        for future, own, (_, reference) in zip(futures, feeds, talks, strict=True):
            assert_close(future.result(), reference.run(own), 1e-4)
    assert batches == [3, 3, 3]
    assert plans[-1].summary.arena_bytes < 3 * 300 * KV_HEADS * HEAD * 4 / 2, "half of one cached tensor of each"


def test_random_runs_forks_and_truncations_of_a_cropped_window_agree_with_lists(load):
    runner, dice = load(cropped(5)), random.Random(1)
    talks = [(runner.state(), normal(0, 8))]
    for turn in range(80):
        state, rows = talks[place := dice.randrange(len(talks))]
        match dice.choice(["run", "run", "run", "truncate", "fork", "begin"]):
            case "run":
                x = normal(dice.choice([1, 1, 1, 2, 9]), 8, seed=turn)
                assert_close(runner.run({"x": x}, state=state)["y"], attended(x, np.vstack([rows[-5:], x])), 1e-4)
                rows = np.vstack([rows, x])
            case "truncate" if len(rows) > 5:
                with pytest.raises(lahar.InputError, match="cannot go back"):
                    state.truncate(4)
            case "truncate":
                state.truncate(len(rows := rows[: len(rows) // 2]))
            case "fork":
                talks.append((state.fork(), rows))
            case "begin":
                talks.append((runner.state(), normal(0, 8)))
        talks[place] = state, rows
    for state, rows in talks:
        assert np.array_equal(state.arrays().get("past", rows[:0]), rows[-5:])
        state.close()


@on_devices
def test_long_cropped_windows_share_a_batch_and_write_one_row_each(load, batches, plans):  # noqa: F811
    runner, pasts = load(cropped(100), max_batch=4, max_delay=5), [normal(n, 8) for n in (3, 99, 100, 150)]
    states = [runner.state(initial={"past": past}) for past in pasts]
    for seed in range(3):
        xs = normal(4, 1, 8, seed=seed)
        futures = [runner.submit({"x": x}, state=state) for x, state in zip(xs, states, strict=True)]
        pasts = [np.vstack([past[-100:], x]) for past, x in zip(pasts, xs, strict=True)]
        for future, x, seen in zip(futures, xs, pasts, strict=True):
            assert_close(future.result()["y"], attended(x, seen), 1e-4)
    assert batches == [4, 4, 4]
    assert rows_written(plans[-1]) == {4}


CROP = "Constant<value_ints = [-6]>() end = Constant<value_ints = [1000000]>()"
ACROSS_A_CUT = {
    "cropped before it": f"""
        start = {CROP} seen = Concat<axis = 0>(past_0, x) present_0 = Slice(seen, start, end, first) {SIGN}
        {branch("z", "Abs(x)", "Neg(x)")} more = Concat<axis = 0>(past_1, z) present_1 = Slice(more, start, end, first)
        both = Mul(present_0, present_1) kept = {TOTAL}(both, first) old = {TOTAL}(past_0, first) y = Add(kept, old)""",
    "cropped after it": f"""
        start = {CROP} seen = Concat<axis = 0>(past_0, x) more = Concat<axis = 0>(past_1, x) {SIGN}
        {branch("z", "Abs(seen)", "Neg(more)")} y = {TOTAL}(z, first)
        present_0 = Slice(seen, start, end, first) present_1 = Slice(more, start, end, first)""",
}


@only_on("vulkan")
@pytest.mark.parametrize("name", ACROSS_A_CUT)
def test_windows_slide_in_a_graph_with_stages(load, name):
    runner = load(model := model_of(ACROSS_A_CUT[name]), max_batch=3, max_delay=5)
    talks = [Talk(runner, model, length) for length in (1, 4, 6)]
    for turn in range(4):
        with counting_runs(runner) as runs:
            step(runner, talks, [normal(1, 12, seed=3 * turn + n) for n in range(3)])
    assert len(runs) == 1
    for talk in talks:
        assert_close(talk.state.arrays(), talk.cache, 1e-4)


@pytest.mark.parametrize("rows", [[0, -1, 1], [2]])
def test_rows_that_are_gathered_from_a_window_are_the_right_ones(load, rows):
    def layers(b, x, past):
        seen = b.Concat(kept := b.Slice(past, [-3], END, [0]), x, axis=0)
        return {"present": seen, "y": b.Gather(seen, np.int64(rows)) + 2 * b.Gather(kept, np.int64(rows))}

    runner, past = load(graph_of(layers, x=("new", 8), past=("length", 8))), normal(5, 8)
    with runner.state(initial={"past": past}) as state:
        for x in normal(2, 1, 8):
            kept, past = past[-3:], np.vstack([past[-3:], x])
            assert_close(runner.run({"x": x}, state=state)["y"], past[rows] + 2 * kept[rows])


@pytest.mark.parametrize("stages", [False, True])
def test_an_output_of_the_wrong_fixed_size_is_not_carried(load, stages):
    def layers(b, x, past):
        return {"present": b.Concat(past, x, axis=0), "y": b.Compress(x, x > 0) if stages else x}

    with (runner := load(graph_of(layers, x=("new",), past=(3,)))).state() as state:
        with pytest.raises(lahar.InputError, match=r"'past' must have a size of 3 on axis 0.*'present'"):
            runner.run({"x": [1, 2]}, state=state)
        assert state.arrays() == {}


@only_on("vulkan")
@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=pytest.mark.slow)])
def test_a_quantised_window_stays_in_its_codes_and_is_appended_to(load, bits, plans):  # noqa: F811
    def layers(b, qkv, mask, *pasts, sliding=1):
        lengths, total = b.Cast(b.ReduceSum(mask, [1], keepdims=0) - 1, to=6), b.Cast(b.Gather(b.Shape(mask), 1), to=6)
        scale = b.constant(np.float32([2.0 ** (2 - bits)]))
        y, *presents = b.GroupQueryAttention(
            qkv, None, None, *pasts, lengths, total, *[None] * 5, scale, scale, num_heads=2, kv_num_heads=1,
            k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR", kv_cache_bit_width=bits, local_window_size=4,
            sliding_window_cache=sliding, outputs=3,
        )  # fmt: skip
        return {"y": y, "present_0": presents[0], "present_1": presents[1]}

    dtype, qkv = np.int8 if bits == 8 else np.uint8, normal(1, 7, 64)
    cache = dict.fromkeys(("past_0", "past_1"), (dtype, "batch", 1, "window", 2 * bits))
    shapes = {"qkv": ("batch", "new", 64), "mask": (np.int64, "batch", "total"), **cache}
    feeds = {
        "qkv": qkv,
        "mask": np.ones((1, 7), np.int64),
        **dict.fromkeys(cache, np.zeros((1, 1, 0, 2 * bits), dtype)),
    }
    expected = onnxruntime_outputs(as_onnx(graph_of(partial(layers, sliding=0), **shapes)), feeds)
    with (runner := load(graph_of(layers, **shapes))).state() as state:
        for start, end in pairwise([0, 5, 6, 7]):
            got = runner.run({"qkv": qkv[:, start:end], "mask": np.ones((1, end), np.int64)}, state=state)
            assert_close(got["y"], expected["y"][:, start:end], 1e-4)
        assert rows_written(plans[-1]) == {1}
        assert_close(state.arrays()["past_1"], expected["present_1"][:, :, -4:])
