"""A state's length, and going back to an earlier one."""

import random

import numpy as np
import onnx
import pytest
import trio

import lahar
from tests.answers import assert_close, normal
from tests.graphs.decoders import Reference, grouped, spelled_out
from tests.graphs.samples import graph_of
from tests.scheduler.state.test_state import counter, history


def test_random_runs_forks_and_truncations_agree_with_lists(load):
    runner, dice = load(history()), random.Random(0)
    talks = [(runner.state(), normal(0, 4)), (runner.state(initial={"past": normal(5, 4)}), normal(5, 4))]
    for turn in range(80):
        state, rows = talks[place := dice.randrange(len(talks))]
        assert state.length == len(rows)
        match dice.choice(["run", "run", "truncate", "fork"]):
            case "run":
                rows = np.vstack([rows, x := normal(dice.choice([1, 1, 20]), 4, seed=turn)])
                assert_close(runner.run({"x": x}, state=state)["y"], rows.sum(0), 1e-4)
            case "truncate":
                state.truncate(n := dice.randint(0, len(rows)))
                rows = rows[:n]
            case "fork":
                talks.append((state.fork(), rows))
        talks[place] = state, rows
    for state, rows in talks:
        assert np.array_equal(state.arrays().get("past", rows[:0]), rows)
        state.close()


@pytest.mark.parametrize("export", [grouped, spelled_out])
def test_a_decoder_goes_on_from_a_prefix_of_its_prompt(load, export):
    runner, reference = load(graph := export(1)), Reference(graph)
    with runner.state() as state:
        runner.run(prompt := reference.feeds(9), state=state)
        state.truncate(4)
        reference.run({name: x[:, :4] for name, x in prompt.items()})
        assert_close(runner.run(token := reference.feeds(1), state=state), reference.run(token), 1e-4)
        assert state.length == 5


def with_a_total(b, x, past, total):
    return {"present": b.Concat(past, x, axis=0), "next": total + b.ReduceSum(x, [0], keepdims=0), "y": total}


def with_a_window(b, x, past):
    return {"present": b.Slice(b.Concat(past, x, axis=0), [-4], [2**31], [0]), "y": x}


def at_two_rates(b, x, past, more):
    return {"present": b.Concat(past, x, axis=0), "next": b.Concat(more, x, x, axis=0), "y": x}


@pytest.mark.parametrize(
    ("graph", "carry", "length"),
    [
        (graph_of(with_a_total, x=("new", 4), past=("length", 4), total=(4,)), {"next": "total"}, 6),
        (graph_of(with_a_window, x=("new", 4), past=("length", 4)), {}, 4),
        (graph_of(at_two_rates, x=("new", 4), past=("length", 4), more=("other", 4)), {"next": "more"}, 12),
    ],
    ids=["total", "window", "rates"],
)
def test_a_state_that_cannot_go_back_says_so_and_is_unchanged(load, graph, carry, length):
    with (runner := load(graph)).state({"present": "past"} | carry) as state:
        for seed in range(2):
            runner.run({"x": normal(3, 4, seed=seed)}, state=state)
        before = state.arrays()
        if carry:  # Its length counts every run, so this asks for no change.
            state.truncate(length)
        with pytest.raises(lahar.InputError, match="cannot go back"):
            state.truncate(3)
        assert state.length == length
        assert_close(state.arrays(), before, 0)


def only_a_total(b, x, past):
    return {"present": past + b.ReduceSum(x, [0], keepdims=0), "y": x}


def with_a_clock(b, x, past, time):
    return {"present": b.Concat(past, x, axis=0), "next": time + 1, "y": x}


def beside_a_longer_one(b, x, z, past, more):
    return {"present": b.Concat(past, x, axis=0), "next": b.Concat(more, z, axis=0), "y": x}


WINDOW = graph_of(with_a_window, x=("new", 4), past=("length", 4))


@pytest.mark.parametrize(
    ("graph", "carry", "runs", "length"),
    [
        (graph_of(only_a_total, x=("new", 4), past=(4,)), {}, [{"x": 1}], 0),
        (WINDOW, {}, [{"x": 4}, {"x": 1}], 4),
        (WINDOW, {}, [{"x": 3}, {"x": 3}], 4),
        (
            graph_of(with_a_clock, x=("new", 4), past=("length", 4), time=(1,)),
            {"next": "time"},
            [{"x": 2}, {"x": 0}],
            2,
        ),
        (
            graph_of(beside_a_longer_one, x=("new", 4), z=("heard", 4), past=("length", 4), more=("other", 4)),
            {"next": "more"},
            [{"x": 1, "z": 5}, {"x": 1, "z": 0}],
            5,
        ),
    ],
    ids=["fixed", "full window", "overfilled window", "mixed", "shorter tensor"],
)
def test_a_run_that_the_length_does_not_count_is_not_taken_to_be_undone(load, graph, carry, runs, length):
    with (runner := load(graph)).state({"present": "past"} | carry) as state:
        state.truncate(0)
        for rows in runs:
            runner.run({name: normal(count, 4) for name, count in rows.items()}, state=state)
        assert state.length == length
        with state.fork() as fork, pytest.raises(lahar.InputError, match=r"cannot go back.*reset\(\)"):
            fork.truncate(length)
        state.reset()
        state.truncate(0)


def test_a_tensor_that_runs_leave_alone_keeps_its_length(load):
    def layers(b, x, past, heard):
        return {"present": (made := b.Concat(past, x, axis=0)), "same": heard, "y": b.Concat(made, heard, axis=0)}

    runner = load(graph_of(layers, x=("new", 1), past=("length", 1), heard=("frames", 1)))
    with runner.state({"present": "past", "same": "heard"}, {"heard": np.full((5, 1), 9, np.float32)}) as state:
        runner.run({"x": [[1], [2], [3]]}, state=state)
        state.truncate(1)
        assert runner.run({"x": [[4]]}, state=state)["y"].ravel().tolist() == [1, 4, 9, 9, 9, 9, 9]


@pytest.mark.no_device
def test_length_and_truncate_come_after_the_runs_that_were_submitted_and_refuse_what_is_no_length():
    with lahar.Runner(history(1), "host") as runner, runner.state() as state:
        for number in range(20):
            runner.submit({"x": [[number]]}, state=state)
        assert state.length == 20
        runner.submit({"x": [[20]]}, state=state)
        state.truncate(21)
        for wrong, message in [(22, "length of 21"), (-1, "whole number"), (1.0, "whole number"), (None, "whole")]:
            with pytest.raises(lahar.InputError, match=message):
                state.truncate(wrong)
        with runner.load(counter()) as other, other.state({"next": "total"}) as fixed:
            other.run({"x": [1, 2]}, state=fixed)
            assert fixed.length == 0


async def test_under_trio_they_are_plain_calls_that_a_cancelled_run_does_not_hold_up(device):
    async with lahar.open_engine(device) as engine:
        state = (model := await engine.load(history(1))).state()
        await model.run({"x": [[1], [2], [4]]}, state=state)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: model.run({"x": np.ones((500, 1))}, state=state))
            while state._slot.is_idle:
                await trio.lowlevel.checkpoint()
            with pytest.raises(lahar.InputError, match="has not ended"):
                state.truncate(1)
            nursery.cancel_scope.cancel()
        state.truncate(2)
        assert (state.length, (await model.run({"x": [[8]]}, state=state))["y"].item()) == (2, 11)


def test_a_run_that_adds_nothing_does_not_keep_a_state_from_going_back(load):
    with (runner := load(history())).state(initial={"past": normal(5, 4)}) as state:
        runner.run({"x": normal(0, 4)}, state=state)
        state.truncate(2)
        assert_close(state.arrays()["past"], normal(5, 4)[:2])


@pytest.mark.no_device
def test_before_its_first_run_a_states_length_is_not_that_of_its_cross_attention():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[n] x, float[p] past_0, float[e] past_1) => (float[] y, float[q] present_0, float[e] present_1) {
            present_0 = Concat<axis = 0>(past_0, x) present_1 = Identity(past_1) y = Neg(x) }""")
    own, cross = {"past_0": normal(3)}, {"past_1": normal(50)}
    with lahar.Runner(lahar.load(model), "host") as runner:
        assert [runner.state(initial=x).length for x in (own | cross, cross, own)] == [3, 0, 3]


@pytest.mark.no_device
def test_a_state_whose_growing_axis_only_a_run_can_tell_refuses_to_be_emptied_before_it():
    graph = graph_of(lambda b, x, past: {"present": b.Concat(past, x, axis=0)}, x=("new", 4), past=("length", "width"))
    with lahar.Runner(graph, "host") as runner, runner.state(initial={"past": normal(3, 4)}) as state:
        with pytest.raises(lahar.InputError, match="before its first run"):
            state.truncate(0)
        runner.run({"x": normal(1, 4)}, state=state)
        state.truncate(0)
        assert state.arrays()["past"].shape == (0, 4)
