"""Models that are larger than the budget. The tests' `verify` follows streamed weights too."""

import errno
import io
import tempfile

import numpy as np
import onnx
import pytest
import trio

import lahar
from lahar._runner import run_observed
from lahar.scheduler.diagnostics.check import Checker
from lahar.scheduler.engine import devices_of
from tests.answers import assert_close, normal, onnxruntime_outputs, until
from tests.graphs.decoders import Reference, spelled_out
from tests.graphs.samples import discrete_only_under_validation, graph_of

MIB = 1 << 20
MATRICES = [normal(256, 256, seed=seed) / 16 for seed in range(32)]
"""8 MiB in all."""


def layers(b, x):
    weights = [b.constant(matrix) for matrix in MATRICES]
    for matrix in [*weights, weights[0]]:  # The first is needed again at the end, as a tied embedding is.
        x = b.Tanh(x @ matrix) + x
    return x


GRAPH = graph_of(layers, x=("n", 256))


def expected(x):
    x = x.astype(float)
    for matrix in [*MATRICES, MATRICES[0]]:
        x = np.tanh(x @ matrix) + x
    return {"y": x.astype(np.float32)}


def resident(runner):
    return runner._model._executable.executor.weights.resident_bytes


def test_without_the_option_the_error_suggests_it(device):
    runner = lahar.Runner(GRAPH, device, memory_limit=4 * MIB)
    with runner, pytest.raises(lahar.OutOfMemoryError, match="stream_weights=True"):
        runner.run({"x": normal(2, 256)})


def test_it_changes_nothing_for_a_model_that_fits(device):
    seen = []
    for option in (False, True):
        with lahar.Runner(GRAPH, device, memory_limit=24 * MIB, stream_weights=option) as runner:
            y, plan = runner.run({"x": normal(2, 256)})["y"], runner.plan({"x": (2, 256)})
            seen.append((y.tobytes(), plan.steps, plan.arena_bytes, runner.memory()))
    assert seen[0] == seen[1]


@discrete_only_under_validation
def test_as_many_weights_stay_as_can_and_concurrent_runs_of_any_size_are_right(device):
    with lahar.Runner(GRAPH, device, memory_limit=5 * MIB, stream_weights=True) as runner:
        assert_close(runner.run({"x": normal(2, 256)}), expected(normal(2, 256)), 1e-3)
        assert 2.5 * MIB < resident(runner) < 5 * MIB
        feeds = [normal(rows, 256) for rows in (1, 3, 2, 600, 5, 2, 600, 9)]
        futures = [runner.submit({"x": x}) for x in feeds]
        for future, x in zip(futures, feeds, strict=True):
            assert_close(future.result(), expected(x), 1e-3)
        assert resident(runner) < 2.5 * MIB, "the large runs made room for themselves"
        assert runner.memory().peak <= 5 * MIB
        assert runner.memory().used <= resident(runner)
        with pytest.raises(lahar.OutOfMemoryError) as raised:
            runner.run({"x": normal(6000, 256)})
        assert "stream_weights" not in str(raised.value)


def test_a_profile_shows_the_weights_coming_and_going(device):
    with lahar.Runner(GRAPH, device, memory_limit=3 * MIB, stream_weights=True) as runner:
        profile = runner.profile(feeds := {"x": normal(2, 256)})
        if device != "host":
            assert_close(run_observed(runner, feeds, Checker)[0], expected(feeds["x"]), 1e-3)
    slots = [slot for slot in profile._slots if "(weight)" in slot.name]
    assert len(slots) >= 20
    assert sum(slot.last - slot.first > 6 for slot in slots) <= 1
    assert {slot.name for slot in slots} <= {name for step in profile.steps for name in step.disposed}
    assert all(step.seconds > 0 for step in profile.steps)


def test_a_state_grows_into_the_room_of_weights(device):
    reference = Reference(graph := spelled_out(layers=6))
    with lahar.Runner(graph, device, memory_limit=graph.constant_bytes * 3 // 4, stream_weights=True) as runner:
        with runner.state() as state:
            for new in (3, 1, 1, *[8] * 12, 1):
                feeds = reference.feeds(new, 0)
                assert_close(runner.run(feeds, state=state), reference.run(feeds), 1e-3)
        assert resident(runner) < graph.constant_bytes / 2


def test_a_state_that_could_be_grown_can_be_read_and_given_as_initial(device):
    def appending(b, x, past):
        return {"present": (present := b.Concat(past, layers(b, x), axis=0)), "y": b.ReduceSum(present, [0])}

    graph, past, x = graph_of(appending, x=("n", 256), past=("length", 256)), normal(900, 256), normal(1, 256)
    with lahar.Runner(graph, device, memory_limit=4 * MIB, stream_weights=True) as runner:
        with runner.state() as state:
            runner.run({"x": x}, state=state)
        runner.run({"x": x}, state=(state := runner.state(initial={"past": past})))
        assert_close(state.arrays(), {"past": np.vstack([past, expected(x)["y"]])}, 1e-3)


def test_a_feed_that_cannot_fit_is_refused_though_there_are_no_weights_to_stream(device):
    runner = lahar.Runner(graph_of(lambda b, x: x + x, x=("n",)), device, memory_limit=MIB, stream_weights=True)
    with runner, pytest.raises(lahar.OutOfMemoryError):
        runner.run({"x": normal(MIB)})


def test_a_loop_streams_its_weights_in_every_iteration(device):
    products = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(16))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[2, 256] x, int64 n) => (float[] y) {{
        y = Loop(n, "", x) <body = step (int64 i, bool go, float[2, 256] h0) => (bool on, float[2, 256] z) {{
            on = Identity(go) {products} z = Tanh(h16) }}> }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(MATRICES[:16]))
    feeds = {"x": normal(2, 256), "n": np.array(5)}
    with lahar.Runner(lahar.load(model), device, memory_limit=3 * MIB, stream_weights=True) as runner:
        assert_close(runner.run(feeds), onnxruntime_outputs(model, feeds), 1e-3)


async def test_cancelled_runs_leave_nothing_behind(device):
    async with lahar.open_engine(device, memory_limit=3 * MIB) as engine:
        model, x = await engine.load(GRAPH, stream_weights=True), normal(2, 256)
        await model.run({"x": x})
        idle = engine.memory().busy
        for delay in np.linspace(0, 0.01, 12):
            with trio.move_on_after(delay):
                await model.run({"x": x})
        assert_close(await model.run({"x": x}), expected(x), 1e-3)
        await until(lambda: engine.memory().busy == idle)


@pytest.mark.no_device
def test_a_full_disk_fails_the_run_and_no_later_one(monkeypatch):
    class Filling(io.BufferedRandom):
        room = MIB

        def write(self, data):
            if self.tell() + len(data) > Filling.room:
                super().write(data[:100])
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    make = tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: Filling(make(buffering=0, dir=dir)))
    with lahar.Runner(GRAPH, "host", memory_limit=3 * MIB, stream_weights=True) as runner:
        with pytest.raises(lahar.OutOfMemoryError, match=r"No space left on device\. Make room"):
            runner.run({"x": normal(2, 256)})
        Filling.room = 100 * MIB
        assert_close(runner.run({"x": normal(2, 256)}), expected(normal(2, 256)), 1e-3)


def test_after_a_run_that_can_never_fit_the_weights_come_back_and_nothing_is_compiled(device, traces):
    with lahar.Runner(GRAPH, device, memory_limit=12 * MIB, stream_weights=True) as runner:
        runner.run({"x": normal(9, 256)})
        with pytest.raises(lahar.OutOfMemoryError):
            runner.run({"x": normal(12000, 256)})
        traces.clear()
        assert_close(runner.run({"x": normal(9, 256)}), expected(normal(9, 256)), 1e-3)
        assert (resident(runner), traces) == (8 * MIB, [])


def test_weights_give_way_to_another_model_and_what_that_one_shares_stays():
    def others(b, x):
        for matrix in [MATRICES[0], *(-x for x in MATRICES[:23])]:
            x = x @ matrix
        return x

    x = normal(2, 256)
    with lahar.Runner(GRAPH, "host", memory_limit=10 * MIB, stream_weights=True) as runner:
        runner.run({"x": x})
        other = runner.load(graph_of(others, x=("n", 256)))
        for _ in range(2):
            wanted = np.linalg.multi_dot([x, MATRICES[0], *(-matrix for matrix in MATRICES[:23])])
            assert_close(other.run({"x": x})["y"], wanted, 1e-3)
            assert_close(runner.run({"x": x}), expected(x), 1e-3)
        assert 7 * MIB < runner.memory().used < 10 * MIB, "all of the other's 6 MiB, and some of its own"


async def test_askers_at_one_time_halve_the_weights_once_and_are_refused_when_none_are_left():
    async with lahar.open_engine("host", memory_limit=16 * MIB) as engine:
        model, store, answers = await engine.load(GRAPH, stream_weights=True), devices_of(engine)[0].weights, []

        async def ask():
            answers.append(await store.stream_more())

        async def resident_bytes():
            assert_close(await model.run({"x": normal(2, 256)}), expected(normal(2, 256)), 1e-3)
            return engine.memory().used

        assert await resident_bytes() == 8 * MIB
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(ask)
        assert (answers, engine.memory().used) == ([True] * 3, 0)
        assert await resident_bytes() == 4 * MIB
        while await store.stream_more():
            await resident_bytes()
        assert await resident_bytes() == 0
        store.stream_less()
        assert await resident_bytes() == 8 * MIB
