"""Nothing escapes the limits by being constant, and no cache falls off a cliff."""

import threading
import tracemalloc

import numpy as np
import onnx
import pytest
import trio

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.ir import primitives
from lahar.graphs.ir.target import MIB
from lahar.scheduler.planning.planner import Planner
from lahar.scheduler.runtime import compiler
from lahar.workers.vulkan import backend
from tests.answers import assert_close, normal, printed_by, until
from tests.graphs.samples import graph_of, only_on, scaling
from tests.graphs.tracing.test_data_dependent import looping

HUGE = 20_000_000
BLOWN_UP = {
    "a range": (lambda b: b.ReduceMax(b.Range(0.0, float(HUGE), 1.0)), HUGE - 1),
    "a broadcast": (lambda b: b.ReduceMax(b.Expand(np.float32([1, 2]), [HUGE // 2, 2]) * 3), 6),
    "a scaled weight": (lambda b: b.ReduceMax(b.Expand(1.0, [1, 5000]) @ b.Expand(2.0, [5000, 4000]) * 3), 30_000),
    "a shape": (lambda b: b.ReduceSum(b.Expand(1.0, b.ReduceMax(b.Range(0, HUGE, 1)) - (HUGE - 8))), 7),
}


@only_on("vulkan")
@pytest.mark.parametrize(("constant", "value"), BLOWN_UP.values(), ids=BLOWN_UP)
def test_what_is_too_large_to_fold_runs_on_the_device(load, constant, value):
    tracemalloc.start()
    try:
        got = load(graph_of(lambda b, x: x + b.Reshape(constant(b), [1]), x=(1,))).run({"x": [0]})["y"]
        assert tracemalloc.get_traced_memory()[1] < 20 * MIB
    finally:
        tracemalloc.stop()
    assert_close(got, np.float32([value]), 0)


@pytest.mark.no_device
@pytest.mark.parametrize("constant", [lambda b: b.Range(0.0, 1e9, 1.0), lambda b: b.Det(b.Expand(2.0, [10**8, 2, 2]))])
def test_a_constant_that_fits_nowhere_is_refused_at_once(constant):
    graph = graph_of(lambda b, x: x + b.ReduceMax(constant(b)), x=(1,))
    with lahar.Runner(graph, "host", memory_limit=300 * MIB) as runner, pytest.raises(lahar.OutOfMemoryError):
        runner.run({"x": [0]})


@pytest.mark.no_device
async def test_closing_the_engine_interrupts_folding(monkeypatch):
    def layers(b, x):
        weight = b.constant(normal(8))
        for _ in range(50):
            weight = b.Sin(weight)
        return x + weight

    begun, closed, calls = threading.Event(), threading.Event(), []
    monkeypatch.setitem(primitives.FUNCTIONS, "sin", lambda x: (calls.append(begun.set()), closed.wait(60), x)[-1])

    async def run(model):
        with pytest.raises(lahar.DisposedError):
            await model.run({"x": normal(8)})

    async with trio.open_nursery() as nursery, lahar.open_engine("host") as engine:
        nursery.start_soon(run, await engine.load(graph_of(layers, x=(8,))))
        await trio.to_thread.run_sync(begun.wait)
        trio.lowlevel.current_trio_token().run_sync_soon(closed.set)
    assert len(calls) == 1


@pytest.mark.no_device
@pytest.mark.parametrize("layers", [pytest.param(352, marks=pytest.mark.slow), 96])
def test_external_data_is_mapped_and_its_pages_are_let_go(tmp_path, layers):
    d, eye = Draft(), np.eye(1024, dtype="f4")
    x = d.input("x", "float32", (1, 1024))
    for number in range(layers):
        x = d.MatMul(x, np.zeros(0, "f4"))
        weight = d.weights[-1]
        weight.dims[:], weight.data_location = eye.shape, onnx.TensorProto.EXTERNAL
        weight.ClearField("raw_data")
        for key, value in {"location": "m.data", "offset": number * eye.nbytes, "length": eye.nbytes}.items():
            weight.external_data.add(key=key, value=str(value))
    (tmp_path / "m.onnx").write_bytes(d.model(y=x).SerializeToString())
    with (tmp_path / "m.data").open("wb") as file:
        file.writelines([eye.data] * layers)
    script = """
        import sys, numpy, onnx, psutil, lahar
        with lahar.Runner(lahar.load(sys.argv[1]), "vulkan") as runner:
            before, x = psutil.Process().memory_info().rss, numpy.arange(1024, dtype="f4")[None]
            assert numpy.array_equal(runner.run({"x": x})["y"], x)
        print(before, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024)
    """
    before, peak = map(int, printed_by(script, tmp_path / "m.onnx").split())
    (tmp_path / "m.data").unlink()
    assert before < 250 * MIB
    assert peak - before * (layers < 352) < 1.25 * layers * eye.nbytes


@only_on("vulkan")
def test_a_fed_offset_that_changes_on_each_run_is_not_traced_again(load, traces):
    table = normal(60, 8)
    runner = load(graph_of(lambda b, at: b.Tanh(b.Slice(table, at, at + 1)), at=(np.int64, 1)))
    for at in range(40):
        assert_close(runner.run({"at": [at]})["y"], np.tanh(table[at : at + 1]))
        if at == 5:
            traces.clear()
    assert traces == []


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *given: made.append(None) or plan(*given))
    return made


@pytest.mark.parametrize(("count", "shrink"), [(12, 32), pytest.param(300, 1, marks=pytest.mark.slow)])
def test_a_long_row_of_ifs_is_warm_whichever_branches_it_takes(count, shrink, monkeypatch, traces, plans, vulkan):
    for module, name in [(compiler, "MOST_PROGRAMS"), (compiler, "MOST_PLANS"), (backend, "MOST_RECORDINGS")]:
        monkeypatch.setattr(module, name, getattr(module, name) // shrink)
    d = Draft()
    x, signs = d.input("x", "float32", (1,)), d.input("signs", "float32", (count,))
    for number in range(count):
        branches = {
            key: onnx.helper.make_graph(
                [onnx.helper.make_node(op, [x, "one"], [f"{key}{number}"])],
                key,
                [],
                [onnx.ValueInfoProto(name=f"{key}{number}")],
            )
            for key, op in {"then_branch": "Add", "else_branch": "Sub"}.items()
        }
        x = d.If(d.Less(d.Mul(x, 0.0), d.Slice(signs, [number], [number + 1])), **branches)
    d.weights.append(onnx.numpy_helper.from_array(np.float32([1]), "one"))
    random = np.random.default_rng(0)
    with lahar.Runner(lahar.load(d.model(y=x)), "vulkan") as runner:
        for turn, signs in enumerate([*[[1] * count, [-1] * count] * 2, *random.choice([-1, 1], (3, count)).tolist()]):
            if turn == 4:
                del traces[:], plans[:]
                vulkan.made.clear()
            assert runner.run({"x": [0], "signs": signs})["y"] == sum(signs)
    assert (traces, plans, vulkan.made["BeginCommandBuffer"]) == ([], [], 0)


@pytest.mark.no_device
async def test_a_loop_whose_model_is_closed_under_it_keeps_its_programs_to_the_end(traces):
    feeds = {"limit": np.array(1e9, "f4"), "most": np.array(40), "x": normal(3)}
    async with lahar.open_engine("host") as engine:
        await (model := await engine.load(lahar.load(looping()))).run(feeds)
        traces.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(model.run, feeds)
            await until(model._executable._running.__len__)
            model.close()
        assert (traces, engine.memory().busy) == ([], 0)


@only_on("host")
def test_one_shape_more_than_the_cache_holds_is_still_mostly_hits(load, plans):
    runner, lengths = load(scaling()), range(1, compiler.MOST_PLANS + 2)
    for length in [*lengths] * 3:
        runner.run({"x": np.ones((1, length), "f4")})
    assert len(plans) < 1.2 * len(lengths)
