"""A warm run stays in its caller's thread, and gives way to whatever else the engine must do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import lahar
from lahar.scheduler.runtime.jobs import Jobs
from lahar.workers.vulkan.queue_worker import QueueWorker
from tests.answers import assert_close, normal, until
from tests.graphs.samples import chain, graph_of, scaling

X = normal(8, 64)


@pytest.fixture
def jobs(monkeypatch):
    started, start = [], Jobs.start
    monkeypatch.setattr(Jobs, "start", lambda *given: started.append(None) or start(*given))
    return started


class Slow:
    """While it is on, nobody who waits in place sees the device finish. `entered` tells that somebody has tried."""

    def __init__(self, monkeypatch):
        self.on, self.entered, wait = False, threading.Event(), QueueWorker._wait_for

        def wait_inline(*given):
            if self.on:
                self.entered.set()
            return not self.on and wait(*given)

        monkeypatch.setattr(QueueWorker, "_wait_for", wait_inline)


def warm(runner, jobs, feeds, **options):
    """Runs until a run needs no job. The engine's thread may take a moment to fall asleep."""
    for _ in range(200):
        jobs.clear()
        outputs = runner.run(feeds, **options)
        if not jobs:
            return outputs
    pytest.fail("no run took the warm path")


@pytest.mark.parametrize("target", ["", "discrete"])
def test_a_warm_run_is_one_submission_from_its_callers_thread_at_any_length_of_its_bucket(
    target, monkeypatch, jobs, vulkan
):
    monkeypatch.setenv("LAHAR_TARGET", target)
    graph, matrix = chain(40, 64)
    with lahar.Runner(graph, "vulkan") as runner:
        runner.run({"x": X})
        warm(runner, jobs, {"x": normal(104, 64)})
        calls, memory = [], runner.memory()
        vulkan.before = lambda name: calls.append((name, threading.current_thread()))
        for length in (103, 128, 111):
            assert_close(warm(runner, jobs, {"x": (x := normal(length, 64))})["y"], x @ matrix, 1e-4)
            assert {name for name, _ in calls} <= {"QueueSubmit", "WaitSemaphores", "GetSemaphoreCounterValue"}
            assert [thread for name, thread in calls if name == "QueueSubmit"][-1] is threading.current_thread()
        assert runner.memory() == memory


def test_device_tensors_and_checks_work_on_the_warm_path(jobs):
    graph = graph_of(lambda b, x, i: b.Gather(x, i) + 1, x=(4, 64), i=(np.int64, 4))
    with lahar.Runner(graph, "vulkan") as runner, runner.upload(X[:4]) as x, runner.empty((4, 64)) as y:
        assert warm(runner, jobs, {"x": x, "i": [3, 2, 1, 0]}, into={"y": y}) == {"y": y}
        assert_close(runner.download(y), X[3::-1] + 1)
        with pytest.raises(lahar.InputError, match="out of range"):
            runner.run({"x": x, "i": [3, 2, 1, 4]}, into={"y": y})
        with pytest.raises(lahar.InputError, match="cannot be written into"):
            runner.run({"x": x, "i": [3, 2, 1, 0]}, into={"y": y.view((64, 4))})


@pytest.mark.parametrize("meanwhile", ["run", "close the model"])
def test_a_slow_lone_run_is_taken_over_when_another_thread_needs_the_engine(meanwhile, monkeypatch, jobs):
    (graph, matrix), slow = chain(2, 64), Slow(monkeypatch)
    with lahar.Runner(scaling(), "vulkan") as other, ThreadPoolExecutor(1) as pool:
        runner = other.load(graph)
        warm(runner, jobs, {"x": X})
        slow.on = True
        while not slow.entered.wait(0.05):
            future = pool.submit(runner.run, {"x": X})
        if meanwhile == "run":
            assert_close(other.run({"x": -X})["y"], -2 * X)
        runner.close()
        assert_close(future.result()["y"], X @ matrix)
        assert other.memory().used == 0


def test_an_interrupt_at_any_call_leaves_the_engine_sound(jobs, vulkan):
    def interrupt(name):
        if name == victim and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    with lahar.Runner(scaling(), "vulkan") as runner:
        for victim in ("QueueSubmit", "WaitSemaphores"):  # noqa: B007
            warm(runner, jobs, {"x": X})
            vulkan.before = interrupt
            with pytest.raises(KeyboardInterrupt):
                for _ in range(200):
                    runner.run({"x": X})
            vulkan.before = lambda name: None
            assert_close(runner.submit({"x": -X}).result()["y"], -2 * X)
            assert runner.memory().used == 0


def test_many_threads_that_come_and_go_get_their_own_answers():
    def work(seed):
        for turn in range(150):
            x = normal(33 + turn % 7, 64, seed=seed)
            assert_close(runner.run({"x": x})["y"], 2 * x)
            threading.Event().wait(0.0004 * (turn % 4))

    with lahar.Runner(scaling(), "vulkan") as runner, ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
        assert runner.memory().used == 0


async def test_under_trio_a_lone_run_needs_no_task_unless_it_must_wait_and_can_then_be_cancelled(monkeypatch, jobs):
    slow, reach = Slow(monkeypatch), QueueWorker._reach
    monkeypatch.setattr("lahar.workers.vulkan.queue_worker.INLINE_WAIT", 30)
    monkeypatch.setattr(QueueWorker, "_reach", lambda *given: slow.on or reach(*given))
    async with lahar.open_engine("vulkan", workers=1) as engine:
        model = await engine.load(scaling())
        await model.run({"x": X})
        jobs.clear()
        with trio.testing.assert_checkpoints():
            assert_close((await model.run({"x": -X}))["y"], -2 * X)
        assert not jobs

        slow.on, (worker,) = True, engine._devices[0].backend.queue_workers
        monkeypatch.setattr("lahar.workers.vulkan.queue_worker.INLINE_WAIT", 0.001)
        with trio.move_on_after(0.02) as scope:
            await model.run({"x": X})
        busy = engine.memory().busy
        await trio.to_thread.run_sync(engine._devices[0].backend.drain)
        slow.on = False
        reach(worker, worker._submitted)
        assert scope.cancelled_caught and busy, "its memory is held for as long as the device may use it"
        await until(lambda: not engine.memory().busy)
