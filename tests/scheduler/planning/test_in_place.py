"""A step overwrites its operand exactly when nobody else needs that, and `verify` can tell."""

from dataclasses import replace

import numpy as np
import pytest

import lahar
from lahar._runner import run_observed, with_model
from lahar.scheduler.diagnostics.check import Checker
from lahar.scheduler.model import plans_of
from lahar.scheduler.planning.verify import verify
from lahar.workers.commands import Transfer
from tests.answers import assert_close, normal, segments_of
from tests.graphs.samples import graph_of, only_on

X, ROW, AT = normal(50, 8), normal(1, 8), np.array([[7]])
INPUTS = {"x": ("n", "width"), "at": (np.int64, 1, 1), "row": (1, "width")}
FEEDS = {"x": X, "at": AT, "row": ROW}


def with_row(x, at, row):
    return np.concatenate([x[:at], row, x[at + 1 :]])


def plan_of(runner, feeds):
    return with_model(runner, lambda model: plans_of(model, feeds))[0][0]


@only_on("vulkan", "discrete")
def test_one_row_into_64_mib_writes_that_row_and_nothing_else(load):
    runner, table = load(graph_of(lambda b, *x: b.ScatterND(*x), **INPUTS)), np.ones((16384, 1024), "f4")
    with runner.upload(table) as tensor:
        runner.run({"x": tensor, "at": [[9000]], "row": (row := normal(1, 1024))}, into={"y": tensor})
        assert np.array_equal(runner.download(tensor), with_row(table, 9000, row))
    (plan,) = runner._model._executable.executor.compiler._plans.values()
    commands = [command for segment in plan.segments for command in segment.commands]
    assert plan.summary.arena_bytes < 8192 > sum(x.source.size for x in commands if isinstance(x, Transfer))
    assert sum(x.groups * x.kernel.lanes for x in commands if not isinstance(x, Transfer)) < 2048


def test_a_tensor_is_left_as_it_was_unless_it_is_the_destination_of_a_run_that_succeeds(load):
    graph = graph_of(
        lambda b, x, at, row: b.ScatterND(x, at, row, reduction="add"), x=X.shape, at=(np.int64, 2, 1), row=(2, 8)
    )
    runner, rows = load(graph), normal(2, 8)
    expected = X + np.eye(50, dtype="f4")[:, [3, 4]] @ rows
    with runner.scope():
        feeds, other = {"x": runner.upload(X), "at": [[3], [4]], "row": rows}, runner.empty(X.shape)
        assert_close(runner.run(feeds)["y"], expected)
        assert_close(runner.download(runner.run(feeds, keep=["y"])["y"]), expected)
        assert_close(runner.download(runner.run(feeds, into={"y": other})["y"]), expected)
        assert_close(runner.download(runner.run(feeds | {"x": 2 * X}, into={"y": other})["y"]), expected + X)
        with pytest.raises(lahar.InputError, match="out of range"):
            runner.run(feeds | {"at": [[3], [50]]}, into={"y": feeds["x"]})
        assert_close(runner.download(feeds["x"]), X, 0)
        runner.run(feeds, into={"y": feeds["x"]})
        assert_close(runner.download(feeds["x"]), expected)


CASES = {
    "a chain": (
        lambda b, x, at, row: {"y": b.ScatterND(b.ScatterND(x, at, row), at + 1, -row)},
        {"y": with_row(with_row(X, 7, ROW), 8, -ROW)},
        0,
    ),
    "read before": (
        lambda b, x, at, row: {"y": b.ScatterND(x, at, row), "sum": b.ReduceSum(x, [1])},
        {"y": with_row(X, 7, ROW), "sum": X.sum(1, keepdims=True)},
        0,
    ),
    "read after": (
        lambda b, x, at, row: {"y": (y := b.ScatterND(x, at, row)), "change": y - x},
        {"y": with_row(X, 7, ROW), "change": with_row(X, 7, ROW) - X},
        1,
    ),
    "its own updates": (
        lambda b, x, at, row: {"y": b.ScatterND(x, [[1], [0]], b.Slice(x, [0], [2]))},
        {"y": X[[1, 0, *range(2, 50)]]},
        1,
    ),
    "a weight": (lambda b, x, at, row: {"y": b.ScatterND(b.constant(X), at, row)}, {"y": with_row(X, 7, ROW)}, 0),
}


@only_on("vulkan", "host")
@pytest.mark.parametrize(("layers", "expected", "copies"), CASES.values(), ids=CASES)
def test_an_operand_is_copied_only_if_it_is_still_needed(load, layers, expected, copies):
    runner = load(graph_of(layers, **INPUTS))
    for _ in range(2):
        assert_close(runner.run(FEEDS), expected)
    with runner.upload(X) as tensor:
        outputs = runner.run(FEEDS | {"x": tensor}, into={"y": tensor})
        assert_close(outputs | {"y": runner.download(tensor)}, expected)
    transfers = [x for segment in segments_of(runner, FEEDS) for x in segment.commands if isinstance(x, Transfer)]
    assert sum(x.source.block == x.destination.block for x in transfers) == copies * (load.kind != "host")


@only_on("vulkan")
def test_one_tensor_fed_twice_is_not_overwritten_under_its_other_name(load):
    graph = graph_of(
        lambda b, x, at, row, z: {"y": (y := b.ScatterND(x, at, row)), "change": y - z}, **INPUTS, z=X.shape
    )
    with (runner := load(graph)).upload(X) as tensor:
        outputs = runner.run(FEEDS | {"x": tensor, "z": tensor}, into={"y": tensor})
    assert_close(outputs["change"], with_row(X, 7, ROW) - X)


@only_on("vulkan")
def test_verify_catches_an_operand_that_is_overwritten_too_soon_or_not_copied(load):
    plan = plan_of(load(graph_of(CASES["read after"][0], **INPUTS)), FEEDS)
    step = next(step for step in plan.steps if step.overwrites)
    regions = plan.placement.regions | {step.result: plan.placement.regions[step.overwrites[step.result]]}
    with pytest.raises(AssertionError, match="has been overwritten"):
        verify(replace(plan, placement=plan.placement._replace(regions=regions)))
    with pytest.raises(AssertionError, match="nor starts by copying"):
        verify(replace(plan, steps={**plan.steps, step: plan.steps[step][1:]}))


@only_on("vulkan")
def test_verify_catches_two_results_of_one_step_in_one_place(load):
    plan = plan_of(load(graph_of(lambda b, x: b.TopK(x, [3], outputs=2)[1], x=(2, 2000))), {"x": normal(2, 2000)})
    keys, payload = next(step.results for step in plan.steps if len(step.results) == 2)
    regions = plan.placement.regions | {payload: plan.placement.regions[keys]}
    with pytest.raises(AssertionError, match="as it writes its results"):
        verify(replace(plan, placement=plan.placement._replace(regions=regions)))


@only_on("vulkan", "discrete")
def test_the_check_against_the_host_and_the_profile_understand_both_kinds_of_step(load):
    def layers(b, x, at, row):
        return b.TopK(b.Reshape(b.CumSum(b.ScatterND(x, at, row, reduction="add"), 0), [-1]), [3], outputs=2)[0]

    runner, table = load(graph_of(layers, **INPUTS)), with_row(X, 7, X[7] + ROW)
    outputs, checker = run_observed(runner, FEEDS, Checker)
    assert_close(outputs["y"], np.sort(table.cumsum(0), None)[:-4:-1])
    profile = runner.profile(FEEDS)
    assert checker.steps == len(profile.steps)
    assert max(step.live_bytes for step in profile.steps) == runner.plan(FEEDS).peak_live_bytes
