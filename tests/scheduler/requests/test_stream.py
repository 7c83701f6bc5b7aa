import itertools
import sys
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import lahar
from lahar.scheduler.runtime.run import Run
from tests.answers import assert_close, normal, until
from tests.graphs.samples import graph_of, scaling

NEVER = 1e6


@pytest.fixture
def batches(monkeypatch):
    """The shape of the first input in each run."""
    seen, perform = [], Run.attempt
    monkeypatch.setattr(
        Run, "attempt", lambda *given: seen.append(next(iter(given[2][0].shapes.values()))) or perform(*given)
    )
    return seen


def streamed(runner, *xs, **options):
    results = runner.stream(({"x": x} for x in xs), **{"max_delay": NEVER} | options)
    return [result["y"].tolist() if isinstance(result, dict) else type(result) for result in results]


def test_each_item_gets_its_own_rows_of_a_batch(load, batches):
    assert streamed(load(scaling()), [[1]], [[2], [3]], [[4]]) == [[[2]], [[4], [6]], [[8]]]
    assert batches == [(4, 1)]


def test_max_batch_counts_rows_and_order_is_kept_across_shapes(load, batches):
    xs = [normal(rows, 2 + number % 3, seed=number) for number, rows in enumerate([1, 3, 0, 2, 9] * 12)]
    assert streamed(load(scaling()), *xs, max_batch=5) == [(2 * x).tolist() for x in xs]
    assert {rows for rows, _ in batches} <= {0, 1, 2, 3, 4, 5, 9}
    assert len(batches) < len(xs)


def test_padding_never_leaks_unless_it_is_asked_for(load, batches):
    runner = load(graph_of(lambda b, x: b.ReduceMax(x, [1], keepdims=0), x=("batch", "length")))
    assert streamed(runner, [[-3, -1]], [[-5, -4, -2]]) == [[-1], [-2]]
    assert sorted(batches) == [(1, 2), (1, 3)]


def test_pad_groups_similar_lengths_and_trims_the_outputs(load, batches):
    runner = load(graph_of(lambda b, x: x + b.ReduceSum(x, [1]), x=("batch", "length")))
    xs = [np.ones((1, length), "f4") for length in (3, 9, 4, 12, 1)]
    assert streamed(runner, *xs, pad={"length": 4}) == [(x + x.size).tolist() for x in xs]
    assert sorted(batches) == [(2, 12), (3, 4)]
    with pytest.raises(lahar.InputError, match="'width', but the named axes"):
        runner.stream([], pad={"width": 4})


def test_inputs_without_a_batch_axis_must_be_equal_to_be_joined(load, batches):
    runner = load(graph_of(lambda b, x, scale: x * scale, x=("batch", 1), scale=()))
    results = runner.stream([{"x": [[1]], "scale": scale} for scale in (2, 3, 2)], max_delay=NEVER)
    assert [result["y"].item() for result in results] == [2, 3, 2]
    assert sorted(batches) == [(1, 1), (2, 1)]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_inputs_without_a_batch_axis_may_be_of_types_that_numpy_lacks(dtype, load, batches):
    graph = graph_of(lambda b, x, scale: x * b.Cast(scale, to=onnx.TensorProto.FLOAT), x=("batch", 1), scale=(dtype, 1))
    items = [{"x": [[5]], "scale": np.array([scale], dtype)} for scale in (2, 3, 2)]
    assert [result["y"].item() for result in load(graph).stream(items, max_delay=NEVER)] == [10, 15, 10]
    assert sorted(batches) == [(1, 1), (2, 1)]


def test_pad_leaves_an_optional_input_with_the_same_axis_alone(load):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        add (float[batch, length] x, optional(float[1, length]) bias) => (float[batch, length] y) {
            element = OptionalGetElement(bias)
            y = Add(x, element)
        }
    """)
    items = [{"x": [[1, 2, 3]], "bias": [[10, 20, 30]]}]
    assert [r["y"].tolist() for r in load(lahar.load(model)).stream(items, pad={"length": 4})] == [[[11, 22, 33]]]


def test_rows_that_are_not_independent_go_singly_and_the_log_says_why(load, batches, caplog):
    runner = load(graph_of(lambda b, x: x / b.ReduceMax(x, name="largest"), x=("batch", 2)))
    assert streamed(runner, [[1, 2]], [[2, 8]]) == [[[0.5, 1]], [[0.25, 1]]]
    assert batches == [(1, 2), (1, 2)]
    assert caplog.text.count("layer 'largest' reduces over the batch") == 1


def test_a_batch_size_that_the_proof_does_not_cover_is_not_joined(load):
    runner = load(graph_of(lambda b, x: b.Slice(x, [0], [2]) * 2, x=("batch", 1)))
    assert streamed(runner, *[[[n]] for n in range(5)]) == [[[2 * n]] for n in range(5)]


def test_a_bad_item_fails_at_its_own_position(load):
    runner = load(graph_of(lambda b, x: b.Gather(np.float32([5, 6]), x), x=(np.int64, "batch")))
    xs = [0], [[1]], [1], [7], [0]
    assert streamed(runner, *xs, errors="return") == [[5], lahar.InputError, [6], lahar.InputError, [5]]
    results = runner.stream({"x": x} for x in xs[2:])
    assert next(results)["y"] == 6
    with pytest.raises(lahar.InputError, match="out of range"):
        next(results)


def test_a_sources_own_error_comes_after_its_results(load):
    def source():
        yield {"x": [[1]]}
        raise ZeroDivisionError

    results = load(scaling()).stream(source())
    assert next(results)["y"] == 2
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_source_may_reuse_its_array(load):
    def source(buffer):
        for buffer[0, 0] in range(200):
            yield {"x": buffer}

    assert [r["y"].item() for r in load(scaling()).stream(source(np.zeros((1, 1), "f4")))] == list(range(0, 400, 2))


def test_a_batch_that_does_not_fit_is_split(device, batches):
    xs = [normal(1, 20_000, seed=seed) for seed in range(16)]
    with lahar.Runner(scaling(), device, memory_limit=1 << 20) as runner:
        assert streamed(runner, *xs) == [(2 * x).tolist() for x in xs]
        assert (batches[0], runner.memory().peak <= 1 << 20) == ((16, 20_000), True)


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_an_endless_source_is_read_only_so_far_ahead_and_leaving_is_clean(device, asynchronous):
    counter = itertools.count()
    source = ({"x": [[number]]} for number in counter)

    class Endless:
        def __aiter__(self):
            return self

        async def __anext__(self):
            return next(source)

    async with lahar.open_engine(device) as engine:
        model = await engine.load(scaling())
        async with model.stream(Endless() if asynchronous else source, max_batch=4, max_delay=NEVER) as results:
            for number in range(50):
                assert (await anext(results))["y"] == 2 * number
            await wait_all_tasks_blocked(0.1)
        await until(lambda: not engine._jobs._nursery.child_tasks)
        assert 50 <= next(counter) <= 50 + 3 * 4
        assert engine.memory().busy == 0


def test_a_blocking_source_holds_back_no_result(load):
    answered = threading.Semaphore(0)

    def source():
        for number in range(3):
            yield {"x": [[number]]}
            assert answered.acquire(timeout=60)

    assert [answered.release() or r["y"].item() for r in load(scaling()).stream(source())] == [0, 2, 4]


async def test_a_lone_run_waits_for_max_delay_and_no_longer(mock_clock, batches):
    async with lahar.open_engine("host") as engine, trio.open_nursery() as nursery:
        model = await engine.load(scaling(), max_batch=8, max_delay=10)
        await model._executable.full_trace(
            model._executable.check({"x": [[1]]})
        )  # So that no thread is at work as the clock jumps.
        for jump, expected in [(6, []), (3.9, []), (0.2, [(3, 1)])]:
            nursery.start_soon(model.run, {"x": [[1]]})
            await wait_all_tasks_blocked(0.1)
            mock_clock.jump(jump)
            await wait_all_tasks_blocked(0.1)
            assert batches == expected


def test_one_bad_request_does_not_fail_its_batch(load, batches):
    runner = load(scaling(2), max_batch=2, max_delay=NEVER)
    first, bad, last = (runner.submit({"x": x}) for x in ([[1, 2]], [[1, 2, 3]], [[3, 4]]))
    assert (first.result()["y"].tolist(), last.result()["y"].tolist()) == ([[2, 4]], [[6, 8]])
    assert isinstance(bad.exception(), lahar.InputError)
    assert batches == [(2, 2)]


async def test_a_cancelled_run_does_not_disturb_its_batch(device, monkeypatch):
    launched, go_on, perform = trio.Event(), trio.Event(), Run.attempt

    async def held(*given):
        launched.set()
        await go_on.wait()
        return await perform(*given)

    async def impatient():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(model.run, {"x": [[1]]})
            await launched.wait()
            nursery.cancel_scope.cancel()
        go_on.set()

    monkeypatch.setattr(Run, "attempt", held)
    async with lahar.open_engine(device) as engine, trio.open_nursery() as nursery:
        model = await engine.load(scaling(), max_batch=2, max_delay=NEVER)
        nursery.start_soon(impatient)
        assert_close((await model.run({"x": [[5]]}))["y"], np.float32([[10]]))


def test_an_item_that_padding_would_take_past_a_guard_runs_unpadded(load):
    runner = load(graph_of(lambda b, x: b.Slice(x, [-6], [99], [1]), x=("batch", "length")))
    assert streamed(runner, [[1, 2, 3]], pad={"length": 8}) == [[[1, 2, 3]]]


def test_a_source_that_exits_ends_its_own_stream_and_not_the_engine(load):
    runner = load(scaling())
    with pytest.raises(SystemExit):
        list(runner.stream(map(sys.exit, [3])))
    assert streamed(runner, [[1]]) == [[[2]]]


async def test_a_batch_goes_on_filling_while_the_device_is_busy(batches, monkeypatch):
    run, gate = Run.attempt, trio.Event()

    async def held_up(*given):
        await gate.wait()
        return await run(*given)

    async def items():
        for number in range(9):
            yield {"x": [[number]]}
            await trio.sleep(0.02)
        gate.set()

    async with lahar.open_engine("host", workers=24) as engine:
        model = await engine.load(scaling())
        await model.run({"x": [[0]]})
        monkeypatch.setattr(Run, "attempt", held_up)
        async with model.stream(items(), max_delay=0) as results:
            assert [result["y"].item() async for result in results] == list(range(0, 18, 2))
    assert len(batches) <= 3
