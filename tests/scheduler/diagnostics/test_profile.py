import time
from itertools import combinations, pairwise

import numpy as np
import pytest

import lahar
from benchmarks.drafting import Draft
from tests.answers import normal
from tests.graphs.samples import chain, graph_of, only_on, rotation
from tests.graphs.tracing.test_data_dependent import inner, looping


def assert_no_overlap_on_a_worker(profile):
    for worker in {step.worker for step in profile.steps}:
        for a, b in pairwise(step for step in profile.steps if step.worker == worker):
            assert 0 <= a.start <= a.start + a.seconds <= b.start + 1e-9


def test_each_step_has_its_costs_its_tensors_and_the_allocators_bytes(load):
    runner, feeds = load(chain(3, 64)[0]), {"x": normal(32, 64)}
    start = time.perf_counter()
    profile = runner.profile(feeds)
    assert 0 < profile.seconds < time.perf_counter() - start
    plan, memory, tensor = runner.plan(feeds), runner.memory(), 32 * 64 * 4

    assert [(x.name, x.operator, x.layers) for x in profile.steps] == [
        (name, "MatMul", planned.layers) for name, planned in zip(["h0", "h1", "h2"], plan.steps, strict=True)
    ]
    assert [(x.alive, x.disposed) for x in profile.steps[:2]] == [(("h0",), ("x",)), (("h1",), ("h0",))]
    for step, planned in zip(profile.steps, plan.steps, strict=True):
        assert (step.worker, step.scratch_bytes) == (planned.worker, planned.scratch_bytes)
        assert step.kernel == "numpy" if load.kind == "host" else "tile" in step.kernel and step.workgroups
        assert (step.operations, step.bytes) == (2 * 32 * 64 * 64, 2 * tensor + 64 * 64 * 4)
        assert step.operations_a_second * step.seconds == pytest.approx(step.operations)
        assert step.live_bytes == 2 * tensor + step.scratch_bytes == plan.peak_live_bytes
        assert memory.used + step.live_bytes <= step.used <= step.busy == step.total - step.free
    assert sum(step.dispatches for step in profile.steps) == plan.dispatches
    assert (profile.peak, profile.device_peak, profile.host_peak) == (memory.peak, memory.device_peak, memory.host_peak)
    assert_no_overlap_on_a_worker(profile)


@only_on("vulkan", "host")
def test_operations_and_bytes_are_those_counted_by_hand(load):
    def layers(b, x, ids):
        return {
            "conv": b.Relu(b.Conv(x, normal(8, 4, 3, 3)), name="relu"),
            "rows": b.Gather(normal(1000, 16), ids, name="lookup"),
        }

    graph = graph_of(layers, x=(1, 4, 10, 10), ids=(np.int32, 5))
    steps = load(graph).profile({"x": normal(1, 4, 10, 10), "ids": np.arange(5, dtype="i4")}).steps
    (conv,) = [step for step in steps if "relu" in step.layers]
    assert (conv.operator, conv.operations) == ("Conv", 8 * 8 * 8 * (2 * 4 * 3 * 3 + 1))
    assert conv.bytes == 4 * (4 * 10 * 10 + 8 * 4 * 3 * 3 + 8 * 8 * 8)
    assert max(step.bytes for step in steps if step.name == "lookup") == 4 * (5 + 2 * 5 * 16), "not the whole table"


def test_a_step_of_several_dispatches_is_one_step(limit):
    graph, feeds = graph_of(lambda b, x: -x, x=("n",)), {"x": normal(100_000)}
    with lahar.Runner(graph, "vulkan") as runner:
        (whole,) = runner.profile(feeds).steps
    limit(groups=4)
    with lahar.Runner(graph, "vulkan") as runner:
        (cut,) = runner.profile(feeds).steps
    assert (whole.dispatches, cut.dispatches, cut.workgroups) == (1, -(-whole.workgroups // 4), whole.workgroups)
    assert cut.dispatches > 1


def test_branches_show_on_their_queues_and_tensors_alive_together_lie_apart():
    def layers(b, x):
        return b.Concat(*(x @ rotation(64, n) @ rotation(64, n + 1) for n in (0, 2)), axis=0)

    with lahar.Runner(graph_of(layers, x=("n", 64)), "vulkan", workers=2, queues=2) as runner:
        profile, plan = runner.profile({"x": normal(64, 64)}), runner.plan({"x": (64, 64)})
    assert {step.worker for step in profile.steps} == {"queue 0", "queue 1"}
    assert all(step.seconds > 0 for step in profile.steps)
    assert_no_overlap_on_a_worker(profile)
    assert sum(x.size for x in profile._slots) == plan.unshared_bytes
    for a, b in combinations(profile._slots, 2):
        assert a.last < b.first or b.last < a.first or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_every_turn_of_a_loop_is_there(load):
    profile = load(looping()).profile({"limit": np.float32(1e9), "most": np.array(5), "x": normal(3)})
    assert sum(step.operator == "ReduceSum" for step in profile.steps) == 5
    assert profile.steps[-1].start > profile.steps[0].start
    assert_no_overlap_on_a_worker(profile)


@only_on("vulkan")
def test_the_branch_taken_and_a_layer_on_the_host_are_named(load):
    d, yes, no = Draft(), inner(10), inner(20)
    x = d.input("x", "float32", (50, 2, 2))
    branches = {"then_branch": yes.model(a=yes.Exp(x)).graph, "else_branch": no.model(b=no.Tanh(x)).graph}
    runner = load(d.model(y=d.Neg(d.Det(d.If(d.Greater(d.ReduceSum(x), 0.0), **branches)))))
    steps = runner.profile({"x": abs(normal(50, 2, 2))}).steps
    assert [(step.operator, step.worker) for step in steps] == [
        ("ReduceSum", "queue 0"),
        ("Exp", "queue 0"),
        ("Det", "host"),
        ("Neg", "queue 0"),
    ]
    assert all(a.start < b.start for a, b in pairwise(steps))


def test_an_empty_run_has_a_profile_and_bad_feeds_an_error(load):
    runner = load(graph_of(lambda b, x: -x, x=("n",)))
    (step,) = runner.profile({"x": normal(0)}).steps
    assert (step.operations, step.bytes_a_second) == (0, 0)
    with pytest.raises(lahar.InputError, match="'x' is missing"):
        runner.profile({})
