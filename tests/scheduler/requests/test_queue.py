"""What shares a batch, and who waits for whom."""

import numpy as np
import onnx
import pytest
import trio

import lahar
from benchmarks.scheduling import counting_runs
from lahar.scheduler.planning import planner
from lahar.scheduler.state.pool import FIRST_ROWS
from tests.answers import assert_close, normal, onnxruntime_outputs, until
from tests.graphs.samples import graph_of, only_on, rotation, scaling
from tests.scheduler.runtime.test_concurrency import Brake
from tests.scheduler.state.test_state import history

NEVER = 1e6


@only_on("vulkan", "host")
def test_runs_and_the_items_of_streams_share_batches(load):
    runner = load(scaling(1), max_batch=4, max_delay=NEVER)
    with counting_runs(runner) as runs:
        futures = [runner.submit({"x": [[n]]}) for n in (1, 2)]
        streamed = [x["y"].item() for x in runner.stream([{"x": [[3]]}, {"x": [[4]]}], max_delay=NEVER)]
        assert [future.result()["y"].item() for future in futures] + streamed == [2, 4, 6, 8]
    assert [run["args"]["shapes"] for run in runs] == [{"x": [4, 1]}]


@pytest.mark.parametrize("op", ["RandomUniformLike", "RandomNormalLike", "Bernoulli"])
def test_requests_that_draw_share_a_batch_and_draw_what_they_would_alone(load, op):
    graph = graph_of(lambda b, x: x + getattr(b, op)(x, seed=3.0), x=("batch", 50))
    items = [{"x": np.full((2, 50), 0.3 + n / 20, np.float32)} for n in range(6)]
    alone = [outputs["y"] for outputs in map(load(graph).run, items)]
    assert len({(y - item["x"]).round(3).tobytes() for y, item in zip(alone, items, strict=True)}) == 6
    for max_batch, batches in [(12, 1), (4, 3)]:
        with counting_runs(runner := load(graph)) as runs:
            together = [outputs["y"] for outputs in runner.stream(items, max_batch=max_batch, max_delay=NEVER)]
        assert_close(np.stack(together), np.stack(alone), 1e-6)
        assert len(runs) == batches


def test_requests_in_stages_go_together_and_part_where_their_counts_differ(load, caplog):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[1, 6] x) => (float[] y, int64[] places) <float zero = {0}> {
            large = Exp(x) chosen = Greater(x, zero) places = NonZero(chosen) pairs = Transpose(places)
            y = GatherND(large, pairs) }""")
    items = [{"x": normal(1, 6, seed=seed)} for seed in range(9)] + [{"x": -np.ones((1, 6), np.float32)}]
    with counting_runs(runner := load(model)) as runs:
        for outputs, item in zip(runner.stream(items, max_delay=NEVER), items, strict=True):
            assert_close(outputs, onnxruntime_outputs(model, item))
    assert (len(runs), caplog.text) == (1, "")


@pytest.mark.parametrize("max_batch", [1, 3])
def test_a_fed_start_that_keeps_changing_takes_no_cut_and_is_right_at_every_edge(load, max_batch):
    table = normal(20, 3)

    def layers(b, x, at, count):
        return x + b.ReduceSum(b.Slice(table, at, at + count), [0])

    runner = load(graph_of(layers, x=("batch", 3), at=(np.int64, 1), count=(np.int64, 1)), max_batch=max_batch)
    cases = [(at, 2) for at in range(8)] + [(0, 2), (19, 2), (20, 2), (500, 2), (-3, 2), (-1, 2), (2**40, 2), (4, 9)]
    feeds = [{"x": np.ones((1, 3)), "at": [at], "count": [count]} for at, count in cases]
    for future, (at, count) in zip(list(map(runner.submit, feeds)), cases, strict=True):
        assert_close(future.result()["y"], 1 + table[at : at + count].sum(0, keepdims=True))
    assert runner.plan(feeds[5]).dispatches <= 2


def test_conversations_at_different_fed_positions_share_a_batch(load):
    table = normal(40, 4)

    def layers(b, x, at, past):
        present = b.Concat(past, x + b.Slice(table, at, at + 1), axis=0)
        return {"present": present, "y": b.ReduceSum(present, [0])}

    runner = load(graph_of(layers, x=(1, 4), at=(np.int64, 1), past=("length", 4)), max_batch=3, max_delay=0.02)
    states = {start: runner.state() for start in (1, 10, 20)}
    for turn in range(5):
        with counting_runs(runner) as runs:
            futures = [runner.submit({"x": np.zeros((1, 4)), "at": [n + turn]}, state=x) for n, x in states.items()]
            for future, start in zip(futures, states, strict=True):
                assert_close(future.result()["y"], table[start : start + turn + 1].sum(0, keepdims=True))
    assert len(runs) == (3 if load.kind == "host" else 1)


@pytest.mark.parametrize("max_batch", [1, 4])
async def test_tokens_wait_for_one_piece_of_a_prompt_even_if_it_fills_the_pool(monkeypatch, max_batch):
    def layers(b, x, past):
        for _ in range(12):
            x = x @ rotation(64)
        return {"present": (present := b.Concat(past, x, axis=0)), "y": b.ReduceSum(present, [0])}

    async def run(name, rows):
        await model.run({"x": normal(rows, 64)}, state=states[name])
        finished.append(name)

    def braking(segments, *rest):
        brake.on |= len(segments) > 1
        return execute(segments, *rest)

    monkeypatch.setattr(planner, "SEGMENT_OPERATIONS", 5e5)
    async with lahar.open_engine("vulkan", workers=1) as engine:
        model = await engine.load(graph_of(layers, x=("new", 64), past=("length", 64)), max_batch=max_batch)
        states, finished = {name: model.state() for name in ("token", "prompt")}, []
        await run("token", 1)
        brake, execute = Brake(monkeypatch, engine), (backend := engine._devices[0].backend).execute
        monkeypatch.setattr(backend, "execute", braking)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, "prompt", FIRST_ROWS - 1)
            try:
                for tokens in (2, 3, 4):
                    await until(lambda: brake.on and brake.worker._in_flight)
                    nursery.start_soon(run, "token", 1)
                    await until(lambda: len(brake.worker._in_flight) == 2)
                    await brake.release(one=True)  # The prompt's piece.
                    await brake.release(one=True)
                    await until(lambda tokens=tokens: len(finished) == tokens)
            finally:
                await brake.release()
    assert finished == ["token"] * 4 + ["prompt"]


def test_a_fed_shape_that_keeps_changing_keeps_the_meanings_of_0_and_minus_1(load):
    runner, x = load(graph_of(lambda b, x, shape: b.Reshape(x, shape), x=(2, 12), shape=(np.int64, 2))), normal(2, 12)
    for shape in [(1, -1), (2, -1), (3, -1), (4, -1), (6, -1), (-1, 8), (0, -1), (0, 12), (8, 3), (4, -1)]:
        assert_close(runner.run({"x": x, "shape": shape})["y"], x.reshape(shape[0] or 2, shape[1]))
    with pytest.raises(lahar.InputError, match="only one of its sizes"):
        runner.run({"x": x, "shape": [-1, -1]})


@only_on("vulkan")
def test_a_batch_stops_waiting_for_a_state_that_is_closed(load):
    runner = load(history(1), max_batch=4, max_delay=NEVER)
    state, idle = runner.state(), runner.state()
    future = runner.submit({"x": [[3]]}, state=state)
    with pytest.raises(TimeoutError):
        future.result(0.2)
    idle.close()
    assert future.result(60)["y"].tolist() == [3]
