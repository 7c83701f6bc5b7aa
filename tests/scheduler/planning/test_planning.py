from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lahar
from lahar.scheduler.model import plans_of
from lahar.scheduler.planning import arena
from lahar.scheduler.planning.arena import Lifetime, Packer
from lahar.scheduler.planning.hazards import Work, synchronize
from lahar.scheduler.planning.verify import verify_ordering
from lahar.scheduler.runtime import compiler
from lahar.workers.commands import Region, Transfer
from tests.answers import assert_close, normal, printed_by
from tests.graphs.samples import chain, graph_of, only_on, rotation


def test_a_plan_says_what_each_step_disposed(load):
    plan = load(chain(3, 64)[0]).plan({"x": (16, 64)})
    assert [(step.layers, step.disposed) for step in plan.steps] == [
        (("h0",), ("x",)),
        (("h1",), ("h0",)),
        (("h2",), ("h1",)),
    ]
    if load.kind == "host":
        assert plan.host_layers == ("h0", "h1", "h2")
        assert {(step.worker, step.scratch_bytes) for step in plan.steps} == {("host", 4096)}
    else:
        assert (plan.arena_bytes, plan.peak_live_bytes, plan.unshared_bytes) == (8192, 8192, 16384)
        assert (plan.dispatches, plan.host_layers) == (3, ())


def test_a_chain_of_64_results_of_16_mib_grows_the_process_by_under_256_mib():
    script = """
        import resource, numpy, psutil, lahar
        from tests.graphs.samples import chain
        graph, matrix = chain(64, 64)
        x = numpy.ones((65536, 64), "f4")
        with lahar.Runner(graph, "vulkan") as runner:
            before = psutil.Process().memory_info().rss
            assert numpy.allclose(runner.run({"x": x})["y"], x[0] @ matrix, atol=1e-3)
        print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 - before)
    """
    assert int(printed_by(script)) < 256 << 20


def test_a_step_that_frees_memory_goes_before_one_that_takes_more(shared_runners):
    def layers(b, x):
        wide = [b.MatMul(x, normal(8, 512, seed=i), name=f"wide{i}") for i in range(4)]
        total = b.Concat(*wide[:2], axis=1) @ normal(1024, 8)
        return {"a": total, **{f"s{i}": b.LogSoftmax(w) @ normal(512, 8) for i, w in enumerate(wide[2:])}}

    with shared_runners("vulkan").load(graph_of(layers, x=(64, 8))) as runner:
        plan = runner.plan({"x": (64, 8)})
    assert plan.peak_live_bytes < 4.1 * 64 * 512 * 4 < plan.unshared_bytes / 1.9


@pytest.mark.no_device
@pytest.mark.parametrize("dense", [0, 48])
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8), st.integers(0, 100)), max_size=30))
def test_tensors_that_live_together_never_overlap(dense, tensors):
    lifetimes, sizes = [Lifetime(first, first + span) for first, span, _ in tensors], [size for *_, size in tensors]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arena, "DENSE", dense)
        offsets = Packer(lifetimes).pack(sizes, 256)
    assert all(offset % 256 + size <= 256 for offset, size in zip(offsets, sizes, strict=True))
    for a, b in combinations(range(len(sizes)), 2):
        if lifetimes[a].first <= lifetimes[b].last and lifetimes[b].first <= lifetimes[a].last and sizes[a] * sizes[b]:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]


BLOCKS = {("arena", 0): 100}
regions = st.builds(Region, st.just(("arena", 0)), st.integers(0, 40), st.integers(1, 9))


@pytest.mark.no_device
@given(
    st.lists(st.builds(Work, st.builds(Transfer, regions, regions), st.integers(0, 2), st.floats(0, 0.7)), max_size=25)
)
def test_any_commands_are_synchronized_into_a_plan_that_verifies(work):
    segments = synchronize(work)
    verify_ordering(segments, BLOCKS)
    for queue in range(3):
        issued = [command for segment in segments if segment.queue == queue for command in segment.commands]
        assert issued == [item.command for item in work if item.queue == queue]


def copy(source, destination):
    return Transfer(Region(("arena", 0), source, 10), Region(("arena", 0), destination, 10))


@pytest.mark.no_device
@pytest.mark.parametrize("queue", [0, 1])
@pytest.mark.parametrize("second", [copy(15, 50), copy(50, 5), copy(50, 19)], ids=["read", "overwrite", "both write"])
def test_verify_catches_each_kind_of_race(second, queue):
    segments = synchronize([Work(copy(0, 10)), Work(second, queue)])
    verify_ordering(segments, BLOCKS)
    with pytest.raises(AssertionError, match="races"):
        verify_ordering([replace(segment, barriers=frozenset(), waits=()) for segment in segments], BLOCKS)


@pytest.mark.no_device
def test_commands_that_do_not_conflict_get_no_barrier():
    (segment,) = synchronize([Work(copy(0, 10)), Work(copy(0, 20)), Work(copy(10, 30)), Work(copy(20, 40))])
    assert segment.barriers == {2}


def branches(b, x):
    ends = [b.Tanh(x @ rotation(32, seed)) @ rotation(32, seed + 9) @ rotation(32) for seed in range(3)]
    return b.Softmax(b.Concat(*ends, axis=1)) @ normal(96, 32) + x


@pytest.mark.parametrize("target", ["", "discrete"])
async def test_branches_spread_over_queues_and_give_the_same_answer(target, monkeypatch):
    monkeypatch.setenv("LAHAR_TARGET", target)
    feeds = {"x": normal(20, 32)}
    async with lahar.open_engine("vulkan", workers=4) as engine:
        one, three = [await engine.load(graph_of(branches, x=("n", 32)), queues=n) for n in (1, 3)]
        (plan,), _ = await plans_of(three, feeds)
        assert {step.worker for step in plan.summary.steps} == {"queue 0", "queue 1", "queue 2"}
        assert 0 < sum(len(segment.waits) for segment in plan.segments) <= 5
        for _ in range(3):
            assert_close(await three.run(feeds), await one.run(feeds), 0)


def test_unseen_shapes_are_neither_traced_nor_confused(load, traces):
    runner = load(graph_of(lambda b, x, z: b.Reshape((x + z) @ np.eye(8), [-1, 2, 4]), x=("n", 8), z=("m", 8)))
    for seed, rows in enumerate((1, 10, 2, 10, 77)):
        x = normal(rows, 8, seed=seed)
        assert_close(runner.run({"x": x, "z": x})["y"], 2 * x.reshape(-1, 2, 4))
    assert len(traces) == 1
    assert_close(runner.run({"x": x, "z": x[:1]})["y"], (x + x[0]).reshape(-1, 2, 4))
    assert len(traces) == 2


def test_an_input_that_sets_a_shape_is_guarded_and_no_other_is_folded(load, traces):
    runner = load(graph_of(lambda b, x, to: b.Reshape(x, to), x=(6,), to=(np.int64, 2)))
    for seed, shape in enumerate([(2, 3), (3, 2), (2, 3), (6, 1)]):
        x = normal(6, seed=seed)
        assert_close(runner.run({"x": x, "to": list(shape)})["y"], x.reshape(shape))
    assert len(traces) == 3
    with pytest.raises(lahar.InputError, match="cannot be reshaped"):
        runner.run({"x": x, "to": [4, 4]})


def test_memory_and_vulkan_objects_stay_bounded_as_shapes_change(vulkan):
    with lahar.Runner(graph_of(lambda b, x: x + x, x=("n", "n")), "vulkan") as runner:
        for n in [*range(1, 501)] * 2:
            assert runner.run({"x": np.ones((n, n), "f4")})["y"].sum() == 2 * n * n
        assert runner.memory().device_peak < 4 * runner.plan({"x": (500, 500)}).arena_bytes
        assert vulkan.alive()["Pipeline"] == 1
        assert sum(vulkan.alive().values()) < 300
    assert vulkan.alive() == {}


@only_on("host")
@pytest.mark.parametrize(("pinned", "stages"), [(99, 1), (compiler.MOST_PINNED, 2)])
def test_programs_and_their_weights_stay_bounded_as_pinned_inputs_change(load, pinned, stages, monkeypatch):
    monkeypatch.setattr(compiler, "MOST_PINNED", pinned)
    runner = load(
        graph_of(
            lambda b, n: b.Range(0.0, n, 1.0) + b.Slice(normal(99), [0], b.Cast(b.Unsqueeze(n, [0]), to="int64")), n=()
        )
    )
    for n in range(2, 60):
        assert_close(runner.run({"n": n})["y"], np.arange(n, dtype="f4") + normal(99)[:n])
    assert max(Counter(x.stage for x in runner._model._executable.executor.compiler._programs).values()) <= 16
    assert len(runner._model._executable.executor.weights._own_bundles()) <= 17 * stages
