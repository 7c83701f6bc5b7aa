"""A decoder's token takes few dispatches: a norm is a matmul's prologue, and keys and values are appended together."""

from itertools import pairwise

import numpy as np
import pytest

import lahar
from benchmarks.plans import planning_with
from lahar.graphs.ir.arrays import matmul, merge_axes, move_axis, reduce, reshape, split_axis
from lahar.graphs.ir.primitives import Input, Map, Reshape, View
from lahar.graphs.ir.sizes import NO_SIZES
from lahar.graphs.ir.target import HOST, Target
from lahar.graphs.ir.values import constant, evaluate, make, toposort
from lahar.graphs.passes.fusion.fuse import fuse
from lahar.graphs.passes.fusion.reshapes import cancel_reshape
from lahar.graphs.passes.rewrite import rewriting
from lahar.scheduler.planning.planner import Planner
from tests.answers import as_onnx, assert_agrees
from tests.graphs.samples import graph_of, only_on

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def rms_norm(b, x, width):
    return x * b.Reciprocal(b.Sqrt(b.ReduceMean(b.Pow(x, np.float32(2)), [-1]) + 1e-6)) * noise(width)


def layer_norm(b, x, width):
    return b.LayerNormalization(x, noise(width), noise(width))


def gated(b, x, width):
    return b.Sigmoid(b.MatMul(x, noise(width, 40) / 8)) * b.MatMul(x, noise(width, 40))


def projected(b, x, width):
    return b.MatMul(x, noise(width, 75)) + noise(75)


@pytest.mark.parametrize(
    ("norm", "product", "width"),
    [
        (rms_norm, gated, 96),
        (layer_norm, projected, 203),
        pytest.param(rms_norm, projected, 4100, marks=pytest.mark.slow),
        pytest.param(layer_norm, gated, 5, marks=pytest.mark.slow),
    ],
)
def test_a_matmul_of_one_row_normalises_that_row_itself(load, norm, product, width):
    graph = graph_of(lambda b, x: product(b, norm(b, x, width), width), x=(1, 1, width))
    runner, x = load(graph), noise(1, 1, width)
    for row in (x, x + 30, x * 1e12, x * 0):
        assert_agrees(runner, as_onnx(graph), {"x": row}, 1e-4)
    x[0, 0, -1] = np.nan
    assert np.isnan(runner.run({"x": x})["y"]).all()
    assert load.kind in ("host", "minimal") or runner.plan({"x": x}).dispatches == 1


@pytest.mark.parametrize("family", ["software", "gpu"])
@pytest.mark.parametrize(("rows", "columns", "steps"), [(1, 64, 1), (2, 64, 2), (1, 1 << 18, 2)])
def test_a_norm_keeps_its_own_step_where_repeating_it_would_cost_more(family, rows, columns, steps):
    x = make(Input("x"), (), (rows, 64), np.dtype(np.float32))
    y = matmul(x / reduce("add", x * x, [1]), constant(np.zeros((64, columns), np.float32)))
    assert len(fuse([y], Target(family, bindings=16))) == steps


def test_a_norm_that_the_epilogue_reads_too_is_stored(load):
    def block(b, x):
        normed = layer_norm(b, x, 48)
        return normed + b.MatMul(normed, noise(48, 48))

    graph = graph_of(block, x=(1, 48))
    assert_agrees(load(graph), as_onnx(graph), {"x": noise(1, 48)}, 1e-4)


@pytest.mark.parametrize("scaled", [0, 1])
def test_a_sum_that_a_twin_s_weights_follow_from_is_stored(load, scaled):
    def block(b, x):
        normed, weights = rms_norm(b, x, 32), [b.constant(noise(32, 8)) for _ in range(2)]
        weights[scaled] /= b.ReduceSum(x * x)
        return b.Sigmoid(b.MatMul(normed, weights[0])) * b.MatMul(normed, weights[1])

    graph = graph_of(block, x=(1, 32))
    assert_agrees(load(graph), as_onnx(graph), {"x": noise(1, 32)}, 1e-4)


def test_a_prologue_ends_before_its_ways_to_the_row_multiply():
    x = make(Input("x"), (), (4, 4, 4), np.dtype(np.float32))
    mixed = x / reduce("add", x * x, [0, 1, 2])
    for number in range(12):
        mixed += move_axis(mixed, number % 2, 2)
    *_, last = fuse([matmul(reshape(mixed, (1, 64)), constant(noise(64, 8)))], Target("software", bindings=16))
    assert sum(x.primitive == Map("add") for x in last.members) <= 4


@only_on("vulkan", "discrete")
@pytest.mark.parametrize(("follows", "appends"), [(False, 1), (True, 2)], ids=["apart", "one after the other"])
def test_keys_and_values_are_appended_in_one_dispatch_unless_one_follows_from_the_other(load, follows, appends):
    def cache(b, x, past_keys, past_values):
        keys = b.Concat(past_keys, x * 2, axis=0)
        values = b.Concat(past_values, b.ReduceMax(keys, [0]) if follows else -x, axis=0)
        return {"y": b.ReduceSum(keys * values, [0]), "keys": keys, "values": values}

    runner = load(graph_of(cache, x=(1, 20), past_keys=("n", 20), past_values=("n", 20)))
    rows, plans = noise(5, 20), []
    values = np.maximum.accumulate(2 * rows) if follows else -rows
    with (
        planning_with(lambda *given, plan=Planner.plan: plans.append(plan(*given)) or plans[-1]),
        runner.state(carry={"keys": "past_keys", "values": "past_values"}) as state,
    ):
        for row, expected in zip(rows, np.cumsum(2 * rows * values, 0), strict=True):
            np.testing.assert_allclose(runner.run({"x": row[None]}, state=state)["y"][0], expected, 1e-5, 1e-5)
    assert sum(bool(step.overwrites) for step in plans[-1].steps) == appends


def test_keys_and_values_are_appended_apart_once_they_outgrow_half_the_bindings_each(limit):
    def cache(b, x, past_keys, past_values):
        keys, values = b.Concat(past_keys, x, axis=0), b.Concat(past_values, -2 * x, axis=0)
        return {"y": b.ReduceSum(values, [0]) + b.ReduceSum(keys, [0]), "k": keys, "v": values}

    limit(binding_bytes=1 << 14, bindings=16)
    graph = graph_of(cache, x=("new", 64), past_keys=("n", 64), past_values=("n", 64))
    rows = np.rint(noise(500, 64))
    with lahar.Runner(graph, "vulkan") as runner, runner.state({"k": "past_keys", "v": "past_values"}) as state:
        for start, end in pairwise([0, 1, 2, 499, 500]):
            sums = runner.run({"x": rows[start:end]}, state=state)["y"]
            np.testing.assert_array_equal(sums, -rows[:end].sum(0, keepdims=True))


@pytest.mark.parametrize("seed", range(40))
def test_a_view_that_undoes_a_reshape_shows_the_same_elements_without_it(seed):
    random = np.random.default_rng(seed)
    array = np.arange(48, dtype=np.float32).reshape(random.permutation([2, 2, 3, 4, 1]))
    x = make(Input("x"), (), array.shape, array.dtype)
    start, end = sorted(random.choice(6, 2, replace=False).tolist())
    parts = random.permutation(array.shape[start:end]).tolist() if seed % 2 else array.shape[start:end]
    shown = move_axis(split_axis(merge_axes(x, start, end), start, *parts), *random.integers(0, 5, 2).tolist())
    (result,) = rewriting(cancel_reshape, on=View)([shown], HOST)
    np.testing.assert_array_equal(*(evaluate(y, NO_SIZES, {x: array}) for y in (result, shown)))
    assert seed % 2 or not any(y.primitive == Reshape() for y in toposort([result]))
