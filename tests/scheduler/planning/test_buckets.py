"""One plan and one recording serve a range of shapes, and give the answers that exact ones would."""

import random

import numpy as np
import pytest

import lahar
from benchmarks.drafting import Draft
from lahar.scheduler.planning.planner import Planner
from lahar.workers.vulkan import backend
from tests.answers import as_onnx, assert_agrees, assert_close, normal
from tests.graphs.samples import KINDS, chain, graph_of, only_on, rotation, scaling


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *given: made.append(plan(*given)) or made[-1])
    return made


def scores(b, x):
    """Its arena grows with the square of the length."""
    return b.Softmax(x @ b.Transpose(x)) @ x


@pytest.mark.parametrize(
    "order", [sorted, lambda x: sorted(x, reverse=True), lambda x: random.Random(0).sample(x, 200)]
)
def test_200_lengths_in_any_order_make_about_20_recordings(order, vulkan, plans, monkeypatch):
    monkeypatch.setattr(backend, "is_lavapipe", lambda adapter: False)  # Empty dispatches would count too.
    graph, matrix = chain(3, 64)
    with lahar.Runner(graph, "vulkan", workers=1) as runner:
        for length in order(list(range(1, 201))):
            assert_close(runner.run({"x": (x := normal(length, 64))})["y"], x @ matrix)
    assert len(plans) <= 21
    assert vulkan.made["CreateCommandPool"] <= 23


@pytest.mark.parametrize("function", [lambda b, x: x @ rotation(16) @ rotation(16, 1), scores])
def test_a_buckets_arena_is_within_30_percent_of_the_exact_one_and_plan_reports_the_exact(function, vulkan):
    graph, busy = graph_of(function, x=("n", 16)), []
    with lahar.Runner(graph, "vulkan") as runner, lahar.Runner(graph, "vulkan") as fresh:
        runner.run({"x": normal(300, 16)})
        memory = runner._model._executable.memory
        weights, reserve = runner.memory().used, memory.reserve
        memory.reserve = lambda lease, needs: (
            busy.append(sum(x.size for x in needs if x.kind == "arena")) or reserve(lease, needs)
        )
        for length in range(3, 260, 3):
            runner.submit({"x": normal(length, 16)}).result()
            exact = runner.plan({"x": (length, 16)})
            assert exact.arena_bytes <= busy[-1] <= 1.3 * exact.arena_bytes
            assert exact.arena_bytes == fresh.plan({"x": (length, 16)}).arena_bytes
        assert runner.memory().used == weights


def test_a_run_launches_only_the_workgroups_of_its_own_size(plans):
    with lahar.Runner(scaling(4096), "vulkan") as runner:
        for rows in (1, 103, 128):
            runner.run({"x": normal(rows, 4096)})
            (recording,) = [
                x for key, x in runner._thread.engine._devices[0].backend._recordings.items() if key[0] is plans[-1]
            ]
            (dispatch,) = [x for x in plans[-1].segments[0].commands if hasattr(x, "kernel")]
            if rows > 1:
                launched = recording.table._allocation.mapped[recording.table.count_of(dispatch, 0)[1] :][:12].view(
                    "u4"
                )
                assert launched.tolist() == [dispatch.groups * rows // 128, 1, 1]
    assert len(plans) == 2


def lstm(b, x):
    return b.LSTM(b.Unsqueeze(x, [1]), normal(1, 32, 16) / 4, normal(1, 32, 8) / 4, hidden_size=8, outputs=2)[0]


def image(b, x):
    x = b.Conv(b.Reshape(x, [1, 4, -1, 4]), normal(8, 4, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")
    return b.MaxPool(x, kernel_shape=[2, 2], pads=[0, 0, 1, 1])


def shrinking(b, x):
    """One tensor gets smaller as the input gets larger, and is empty from 60 rows on."""
    return b.Concat(x, b.Slice(normal(60, 16), b.Shape(x, end=1), [60], [0]) + 1, axis=0)


FUNCTIONS = {
    "scores": scores,
    "lstm": lstm,
    "image": image,
    "shrinking": shrinking,
    "scan": lambda b, x: b.CumSum(b.Abs(x), 0),
    "sort": lambda b, x: b.TopK(b.Reshape(x, [-1]), b.Shape(x, end=1), outputs=2)[0],
    "mean": lambda b, x: x - b.ReduceMean(x, [0]),
    "scatter": lambda b, x: b.ScatterElements(normal(5, 16), b.Cast(b.Abs(x), to=7), x, reduction="max"),
    "found": lambda b, x: b.NonZero(x > 0.5),
}


@only_on(*KINDS[:3])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_lengths_that_share_a_bucket_are_each_right(load, name):
    runner = load(graph := graph_of(FUNCTIONS[name], x=("n", 16)))
    for length in (50, 64, 53, 59, 60, 61, 33, 40, 35, 5, 6, 130, 160, 131):
        assert_agrees(runner, as_onnx(graph), {"x": normal(length, 16)}, 1e-4)


def test_a_tensor_that_is_smaller_than_its_bucket_leaves_its_neighbours_alone(device):
    with lahar.Runner(graph_of(lambda b, x: b.Slice(x, [-1], [-999], [0], [-1]), x=("n", 64)), device) as runner:
        for rows in (2, 103, 104, 105):
            tensors = [runner.upload(normal(rows, 64, seed=seed)) for seed in range(9)]
            for x in tensors[::2]:
                runner.run({"x": x}, into={"y": x})
            for seed, x in enumerate(tensors):
                assert_close(runner.download(x), normal(rows, 64, seed=seed)[:: 1 if seed % 2 else -1])


def test_under_a_tight_budget_a_run_gets_its_exact_size(device):
    with lahar.Runner(scaling(1024), device) as runner:
        runner.run({"x": normal(103, 1024)})
        limit = runner.memory().peak
    with lahar.Runner(scaling(1024), device, memory_limit=limit) as runner:
        for rows in (1, 103, 7, 103):
            assert_close(runner.run({"x": (x := normal(rows, 1024))})["y"], 2 * x)


def test_a_later_stage_is_not_starved_by_the_bucket_of_an_earlier_one():
    d = Draft()
    x = d.Neg(d.input("x", "float32", ("n", 256)))
    model = d.model(y=d.Tile(x, d.Cast(d.ReduceMax(d.Slice(x, [0, 0], [1, 2]), axes=[0], keepdims=0), to=7)))
    feeds, limit = {"x": np.full((103, 256), -3, "f4")}, 1 << 20
    while True:  # The least limit under which an exact run fits.
        with lahar.Runner(lahar.load(model), "vulkan", memory_limit=limit) as runner:
            try:
                runner.run(feeds)
                break
            except lahar.OutOfMemoryError:
                limit += 8192
    with lahar.Runner(lahar.load(model), "vulkan", memory_limit=limit) as runner:
        runner.run({"x": feeds["x"][:4]})
        runner.trim()
        assert_agrees(runner, model, feeds)


def test_a_bucket_that_passes_a_limit_of_the_devices_gives_way_to_exact_plans(limit, monkeypatch):
    monkeypatch.setenv("LAHAR_TARGET", "discrete")
    limit(allocation_bytes=110 * 1024, binding_bytes=32 * 1024)
    with lahar.Runner(graph_of(lambda b, x: x - b.ReduceMax(x), x=("n", 256)), "vulkan") as runner:
        for rows in (3, 33, 35, 104, 109):
            assert_close(runner.run({"x": (x := normal(rows, 256))})["y"], x - x.max())


def test_a_weight_past_the_binding_limit_does_not_stand_in_a_buckets_way(limit, monkeypatch, plans):
    monkeypatch.setenv("LAHAR_TARGET", "discrete")
    limit(binding_bytes=64 * 1024)
    weight = normal(256, 160)
    with lahar.Runner(graph_of(lambda b, x: x @ weight, x=("n", 256)), "vulkan") as runner:
        for rows in (3, *range(33, 41)):
            assert_close(runner.run({"x": (x := normal(rows, 256))})["y"], x @ weight, 1e-4)
    assert len(plans) <= 3
