"""Ctrl-C and cancellation, at every moment: a call that raises has changed nothing, and nothing is left held."""

import asyncio
import gc
import signal
import sys
import time
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import lahar
from lahar.scheduler.state import slot
from lahar.workers.vulkan.queue_worker import POLL_INTERVAL, QueueWorker
from tests.graphs.samples import graph_of

pytestmark = [pytest.mark.no_device, pytest.mark.timeout(120)]

CARRY, ONE = {"present": "past", "next": "steps"}, np.ones((1, 4), np.float32)


def layers(b, x, past, steps):
    present = b.Concat(past, x, axis=0)
    return {"present": present, "next": steps + 1, "y": b.ReduceSum(present, [0], keepdims=0), "before": steps}


GRAPH = graph_of(layers, x=("new", 4), past=("length", 4), steps=(1,))
"""One tensor of its state grows, and the other is replaced."""


def is_interrupted(moment, action):
    """Raises KeyboardInterrupt at one of the places where Python looks for signals, and says whether it got that far.

    Those are the start of a Python function and the end of any other. None means that a finalizer swallowed it.
    """
    moments = count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code is not here and next(moments) == moment:
            raise KeyboardInterrupt

    here, swallowed = sys._getframe().f_code, []
    sys.unraisablehook, hook = swallowed.append, sys.unraisablehook
    try:
        sys.setprofile(profile)
        action()
        return None if swallowed else False
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook


def steps_of(runner, state):
    """Runs once more, and returns how many runs the state had had."""
    outputs = runner.run({"x": ONE}, state=state)
    assert outputs["y"].tolist() == [outputs["before"].item() + 1] * 4
    return int(outputs["before"].item())


@pytest.fixture
def runner(device):
    with lahar.Runner(GRAPH, device) as runner:
        with runner.state(CARRY) as state:
            for _ in range(4):
                steps_of(runner, state)
        used = runner.memory().used
        yield runner
        gc.collect()
        assert runner.memory().used == used
        assert not any(x.open_slots for x in runner._model._states_by_device.values())


def at_every_moment(runner, action, steps_after, warm=4):
    """`steps_after` says how many runs the state may have had, once the action was interrupted or was not."""
    ends = 0
    for moment in count():
        with runner.state(CARRY) as state:
            for _ in range(warm):
                steps_of(runner, state)
            runner.memory()
            time.sleep(0.0005)  # The engine falls asleep, which opens the warm path.
            interrupted = is_interrupted(moment, lambda: action(state))
            assert steps_of(runner, state) - warm in steps_after[bool(interrupted)], moment
        if (ends := ends + (interrupted is False)) == 3:
            break
    return moment


@pytest.mark.parametrize("device", ["vulkan", "host"], indirect=True)
@pytest.mark.parametrize("warm", [0, 4])
def test_a_run_that_is_interrupted_has_not_advanced_its_state(runner, warm):
    assert at_every_moment(runner, lambda state: runner.run({"x": ONE}, state=state), [[1], [0]], warm) > 50


@pytest.mark.parametrize("device", ["vulkan"], indirect=True)
def test_the_same_holds_while_a_warm_run_is_handed_to_the_engine(runner, monkeypatch):
    def never_in_time(worker, value, seconds):
        if seconds != POLL_INTERVAL:
            return wait_inline(worker, value, seconds)
        runner._thread._lock._wanted = handed[0] = True
        return False

    wait_inline, handed = QueueWorker._wait_for, [False]
    monkeypatch.setattr(QueueWorker, "_wait_for", never_in_time)
    at_every_moment(runner, lambda state: runner.run({"x": ONE}, state=state), [[1], [0]], 2)
    assert handed[0]


def upload_in_a_scope(runner):
    with runner.scope():
        runner.upload(ONE)


@pytest.mark.parametrize("device", ["vulkan"], indirect=True)
@pytest.mark.parametrize(
    ("action", "steps_after"),
    [
        (lambda runner, state: state.fork().close(), [[0], [0]]),
        (lambda runner, state: state.reset(), [[-2], [-2, 0]]),
        (lambda runner, state: (state.arrays(), state.nbytes, state.length), [[0], [0]]),
        (lambda runner, state: runner.state(CARRY).close(), [[0], [0]]),
        (lambda runner, state: runner.submit({"x": ONE}, state=state), [[1], [0]]),
        (lambda runner, state: runner.run({"x": runner.upload(ONE).view((1, 4))}, state=state), [[1], [0]]),
        (lambda runner, state: upload_in_a_scope(runner), [[0], [0]]),
    ],
    ids=["fork", "reset", "read", "open", "submit", "tensors", "scope"],
)
def test_whatever_else_is_interrupted_leaves_the_state_working(runner, action, steps_after):
    at_every_moment(runner, lambda state: action(runner, state), steps_after, 2)


def test_a_close_that_is_interrupted_can_be_repeated():
    for moment in count():
        runner = lahar.Runner(GRAPH, "host")
        runner.submit({"x": ONE}, state=runner.state(CARRY))
        interrupted = is_interrupted(moment, runner.close)
        runner.close()
        assert not runner._thread._thread.is_alive()
        if interrupted is False:
            break


@pytest.mark.parametrize("device", ["vulkan"], indirect=True)
@pytest.mark.timeout(120, method="thread")  # The other method needs the timer.
def test_a_thousand_real_signals_leave_the_state_right(runner):
    steps, handler = 0, signal.signal(signal.SIGALRM, signal.default_int_handler)
    with runner.state(CARRY) as state:
        for seconds in np.random.default_rng(0).uniform(1e-5, 1e-3, 1000):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, seconds)
                for _ in range(100):  # A finalizer may swallow the signal.
                    before = runner.run({"x": ONE}, state=state)["before"]
                    steps += 1
                    assert before == steps - 1
                signal.setitimer(signal.ITIMER_REAL, 0)
        assert steps_of(runner, state) == steps  # It also waits for the last run that was withdrawn.
    signal.signal(signal.SIGALRM, handler)


@pytest.mark.parametrize("queued", [0, 2])
def test_an_asyncio_task_that_is_cancelled_after_its_run_has_ended_has_not_advanced_its_state(
    runner, queued, monkeypatch
):
    async def main(state):
        first, *later = [asyncio.create_task(runner.run_async({"x": ONE}, state=state)) for _ in range(1 + queued)]
        await asyncio.sleep(0)
        while len(runner._submitted) > queued:  # This blocks the loop, so the task does not hear of the end.
            time.sleep(0.005)  # noqa: ASYNC251
        time.sleep(0.03)  # noqa: ASYNC251
        first.cancel()
        return [(await task)["before"].item() for task in later]

    monkeypatch.setattr(slot, "ACKNOWLEDGEMENT_TIMEOUT", 0.01)
    with runner.state(CARRY) as state:
        steps_of(runner, state)
        assert asyncio.run(main(state)) == [1, 2][:queued]
        assert steps_of(runner, state) == 1 + queued


@pytest.mark.parametrize("blocking", ["run", "close"])
def test_a_blocking_call_in_the_event_loop_does_not_wait_for_ever_on_that_loops_tasks(blocking, monkeypatch):
    async def main(runner, state):
        tasks = [asyncio.create_task(runner.run_async({"x": ONE}, state=state)) for _ in range(2)]
        await asyncio.sleep(0)
        assert runner.close() is None if blocking == "close" else steps_of(runner, state) == 2
        assert [(await task)["before"].item() for task in tasks] == [0, 1]

    monkeypatch.setattr(slot, "ACKNOWLEDGEMENT_TIMEOUT", 0.01)
    with lahar.Runner(GRAPH, "host") as runner:
        asyncio.run(main(runner, runner.state(CARRY)))


def test_a_runner_whose_loading_is_interrupted_does_not_keep_the_engine_open():
    kept = []
    with lahar.Runner(GRAPH, "host") as runner:
        for moment in count():
            if is_interrupted(moment, lambda: kept.append(runner.load(GRAPH))) is False:
                break
        kept.pop().close()
        kept.clear()
        gc.collect()
    assert not runner._thread._thread.is_alive()


def test_outputs_that_are_dropped_are_freed_without_the_cycle_collector(runner):
    feeds = {"x": ONE, "past": ONE, "steps": [0]}
    gc.disable()
    try:
        for _ in range(5):
            runner.run(feeds, keep=["y"])
            runner.submit(feeds, keep=["y"]).result()
        assert len(runner.memory().tensors) <= 1  # The engine's thread may still be letting go of the last.
    finally:
        gc.enable()


def test_a_state_holds_only_its_present_contents_once_its_run_has_returned():
    with lahar.Runner(GRAPH, "host") as runner, runner.state(CARRY) as state:
        for _ in range(2):
            runner.run({"x": np.ones((10_000, 4))}, state=state)
        assert runner.memory().used < 1.1 * state.nbytes
