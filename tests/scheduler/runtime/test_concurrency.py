"""These tests hold the device back at the point where a worker learns of progress, so none depends on timing."""

import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import lahar
from lahar.scheduler.planning import planner
from lahar.scheduler.programs import building
from lahar.workers.vulkan.queue_worker import QueueWorker
from tests.answers import assert_close, normal, until
from tests.graphs.samples import chain, scaling

X = normal(8, 64)


class Brake:
    """While it is on, a worker hears of a finished segment only through `release`."""

    def __init__(self, monkeypatch, engine):
        (self.worker,), self.on, self.submitted = engine._devices[0].backend.queue_workers, False, []
        self._reach, submit = QueueWorker._reach, QueueWorker._submit
        monkeypatch.setattr(QueueWorker, "_reach", lambda *arguments: self.on or self._reach(*arguments))
        monkeypatch.setattr(
            QueueWorker, "_submit", lambda w, ticket: self.submitted.append(ticket) or submit(w, ticket)
        )

    async def release(self, *, one=False):
        await trio.to_thread.run_sync(self.worker._device.drain)
        self.on = one
        self._reach(self.worker, self.worker._reached + 1 if one else self.worker._submitted)
        await wait_all_tasks_blocked(0.02)


@pytest.fixture
async def braked(monkeypatch, limit):
    """An engine, a warm model of many segments, a warm model of one, and the brake, which is on."""
    monkeypatch.setattr(planner, "SEGMENT_OPERATIONS", 1e5)
    limit(cores=2)  # A larger GPU would take longer segments.
    async with lahar.open_engine("vulkan", workers=1) as engine:
        long, short = await engine.load(chain(20, 64)[0]), await engine.load(scaling())
        for model in (long, short):
            await model.run({"x": X})
        brake = Brake(monkeypatch, engine)
        brake.on = True
        try:
            yield engine, long, short, brake
        finally:
            with trio.CancelScope(shield=True):
                await brake.release()


async def test_a_short_run_waits_only_for_the_segments_in_flight(braked):
    engine, long, short, brake = braked
    finished = []

    async def run(model):
        await model.run({"x": X})
        finished.append(model)

    async with trio.open_nursery() as nursery:
        for model, arrived in [(long, brake.submitted), (short, brake.worker._waiting)]:
            busy = engine.memory().busy
            nursery.start_soon(run, model)
            await until(arrived.__len__)
            await wait_all_tasks_blocked(0.02)
            assert len(brake.submitted) == 2
            assert engine.memory().busy > busy, "a run uploads while the one before it computes"
        for _ in range(3):
            await brake.release(one=True)
        order = list(finished)
        await brake.release()
    assert (order, finished) == ([short], [short, long])


async def test_a_cancelled_run_returns_at_once_and_its_memory_only_when_the_device_has_passed_it(braked):
    engine, long, _, brake = braked
    idle = engine.memory().busy
    async with trio.open_nursery() as nursery:
        nursery.start_soon(long.run, {"x": X})
        await wait_all_tasks_blocked(0.02)
        nursery.cancel_scope.cancel()
    await wait_all_tasks_blocked(0.02)
    assert engine.memory().busy > idle
    await brake.release()
    assert (engine.memory().busy, len(brake.submitted)) == (idle, 2)


async def test_closing_a_model_or_a_tensor_that_a_run_still_reads_is_safe(braked):
    engine, long, _, brake = braked
    await brake.release()
    tensor, results = await engine.upload(X), []
    brake.on = True

    async def run():
        results.append(await long.run({"x": tensor}))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        await wait_all_tasks_blocked(0.1)
        busy = engine.memory().busy
        tensor.close()
        long.close()
        assert engine.memory().busy == busy
        await brake.release()
    assert_close(results[0]["y"], X @ chain(20, 64)[1])
    assert engine.memory().busy == 0


async def test_a_compile_is_shared_leaves_the_loop_free_and_outlives_the_run_that_began_it(monkeypatch, traces):
    begun, go_on, compile_program = threading.Event(), threading.Event(), building.compile_program
    monkeypatch.setattr(building, "compile_program", lambda *a: begun.set() or (go_on.wait(60) and compile_program(*a)))
    async with lahar.open_engine("vulkan") as engine, trio.open_nursery() as nursery:
        model = await engine.load(scaling())
        async with trio.open_nursery() as first:
            first.start_soon(model.run, {"x": X})
            await trio.to_thread.run_sync(begun.wait)
            for rows in range(1, 9):
                nursery.start_soon(model.run, {"x": X[:rows]})
            first.cancel_scope.cancel()
        go_on.set()
        assert_close((await model.run({"x": X}))["y"], 2 * X)
    assert len(traces) == 1


async def test_an_error_leaves_the_engine_as_itself_and_later_use_is_refused(device):
    with pytest.raises(lahar.InputError):
        async with lahar.open_engine(device) as engine:
            model = await engine.load(scaling())
            await model.run({})
    with pytest.raises(lahar.DisposedError):
        await model.run({"x": X})


async def test_closing_the_engine_ends_the_runs_of_other_tasks(device, vulkan):
    async def run(model):
        with pytest.raises(lahar.DisposedError):
            await model.run({"x": X})

    async with trio.open_nursery() as nursery, lahar.open_engine(device) as engine:
        for model in [await engine.load(chain(2, 64)[0], max_batch=size, max_delay=99) for size in (1, 99)]:
            nursery.start_soon(run, model)
        for _ in range(3):
            await trio.lowlevel.checkpoint()
    assert vulkan.alive() == {}


async def test_the_weights_of_a_closed_model_are_waited_for_while_its_last_run_goes_on(braked):
    engine, long, _, brake = braked
    engine.trim()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(long.run, {"x": X})
        await wait_all_tasks_blocked(0.1)
        long.close()
        engine._devices[0].tensors.memory.budget.limit = engine.memory().total
        nursery.start_soon(engine.upload, normal(32, 64))
        await wait_all_tasks_blocked(0.02)
        assert len(engine._devices[0].tensors.memory._queue) == 1
        await brake.release()
