"""The kernels for sort and top-k, scan and scatter, beside NumPy."""

import numpy as np
import pytest

from lahar.graphs.passes.lowering import sort
from lahar.shaders.kernels import scatter
from tests.answers import assert_close, kernels_of, normal
from tests.graphs.samples import computed, graph_of, only_on

SLOW = pytest.mark.slow


def awkward(dtype, *shape):
    """Many ties, and the type's ends. For floats also NaN, both zeros and denormals."""
    random, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype.kind == "f":
        odd = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).min, np.finfo(dtype).smallest_normal]
    else:
        odd = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    usual = random.integers(0, 100, shape).astype(dtype) - (dtype.kind != "u") * dtype.type(50)
    return np.where(
        random.random(shape) < 0.002 + 3 / max(shape[-1], 1), random.choice(np.array(odd, dtype), shape), usual
    )


def check_top_k(runner, x, k, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaN is last, and the zeros are one.
    indices = np.argsort(-ranks if largest else ranks, kind="stable")[..., :k]
    assert_close(runner.run({"x": x}), {"values": np.take_along_axis(x, indices, -1), "indices": indices}, 0)


def top_k(dtype, k, largest):
    def layers(b, x):
        count = [k] if k else b.Shape(x, start=1)
        return dict(zip(["values", "indices"], b.TopK(x, count, largest=largest, outputs=2), strict=True))

    return graph_of(layers, x=(dtype, "rows", "length"))


def test_the_top_50_of_a_vocabulary_take_few_dispatches_and_no_tables(load):
    runner = load(top_k(np.float32, 50, 1))
    weights = runner.memory().used
    check_top_k(runner, x := awkward("f4", 2, 50257), 50, True)
    check_top_k(runner, np.sort(normal(2, 50001)), 50, True)  # All lie in the last chunks, one of which is short.
    check_top_k(runner, np.zeros_like(x), 50, True)
    # With four bindings, fusion stops early. On a CPU, two narrow merges take half the time of one wide one.
    most = 14 if load.kind == "minimal" else 8 if load.target.needs_many_workgroups else 10
    assert runner.plan({"x": x}).dispatches <= most
    fixed = load(graph_of(lambda b, x: b.TopK(x, [50], outputs=2)[0], x=x.shape))
    assert runner.memory().used == weights
    assert fixed.plan({"x": x}).dispatches <= most
    assert not fixed._model._executable.executor.weights.resident_bytes


def test_a_whole_axis_is_sorted_stably_at_any_length(load):
    runner = load(top_k(np.float32, None, 0))
    for shape in [(3, 1), (3, 64), (3, 65), (2, 1500), (0, 9), (2, 0)]:
        check_top_k(runner, awkward("f4", *shape), shape[1], False)


@SLOW
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize(("k", "largest"), [(3, 0), (100, 1), (None, 1)])
def test_every_type_is_sorted_through_many_levels(load, dtype, k, largest):
    runner = load(top_k(dtype, k, largest))
    for shape in [(5, 200), (7, 5001), (1, 70_001)]:
        check_top_k(runner, awkward(dtype, *shape), k or shape[1], largest)


@only_on("vulkan")
def test_narrow_merges_sort_too(load, monkeypatch):
    monkeypatch.setattr(sort, "FEW", 0)
    check_top_k(load(top_k(np.int64, 20, 1)), awkward("i8", 3, 250), 20, True)


def test_a_cumulative_sum_of_a_vocabulary_takes_three_dispatches(load):
    runner, x = load(graph_of(lambda b, x: b.CumSum(x, -1), x=("rows", "length"))), abs(normal(2, 50257))
    x[1, 40_000] = np.inf
    np.testing.assert_allclose(runner.run({"x": x})["y"], x.cumsum(1, np.float64), rtol=1e-5)
    assert runner.plan({"x": x}).dispatches <= 3


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "exclusive", "reverse"),
    [
        (np.int64, (3, 2050), 1, 1, 1),
        (np.int32, (70, 5), 0, 0, 0),
        pytest.param(np.int32, (1_100_000,), 0, 1, 0, marks=SLOW),
        pytest.param(np.float16, (2, 1025, 3), 1, 0, 1, marks=SLOW),
        pytest.param(np.float32, (40, 5000), 0, 1, 1, marks=SLOW),
        pytest.param(np.float32, (3, 0), 1, 1, 0, marks=SLOW),
    ],
)
def test_a_scan_runs_either_way_along_any_axis(load, dtype, shape, axis, exclusive, reverse):
    x = np.random.default_rng(0).integers(-3, 4, shape).astype(dtype) * dtype(2**40 if dtype is np.int64 else 1)
    terms = np.flip(x, axis) if reverse else x
    expected = terms.cumsum(axis, dtype) - terms * dtype(exclusive)
    got = computed(load, lambda b, x: b.CumSum(x, axis, exclusive=exclusive, reverse=reverse), x=x)
    assert_close(got, np.flip(expected, axis) if reverse else expected, 0)


@pytest.mark.parametrize("length", [3001, pytest.param(70_000, marks=SLOW)])
@pytest.mark.parametrize("reverse", [0, pytest.param(1, marks=SLOW)])
def test_a_running_product_of_floats_is_taken_in_order(load, length, reverse):
    x, way = (
        np.stack([np.float32([0, *[2] * (length - 1)]), np.sign(normal(length))]),
        slice(None, None, 1 - 2 * reverse),
    )
    assert_close(computed(load, lambda b, x: b.CumProd(x, 1, reverse=reverse), x=x[:, way]), x.cumprod(1)[:, way], 0)


def scattered(data, indices, updates, axis, reduction):
    """One update after another, as ONNX's specification has it."""
    result, places = data.copy(), list(np.indices(indices.shape))
    places[axis] = indices
    if reduction == "none":
        result[tuple(x.ravel() for x in places)] = updates.ravel()
    else:
        {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction].at(
            result, tuple(places), updates
        )
    return result


@pytest.mark.parametrize(
    ("dtype", "shape", "count", "axis", "reduction"),
    [
        (np.float32, (20, 7), (40_000, 5), 0, "add"),
        (np.int8, (3, 30), (2, 100), 1, "none"),
        *(
            pytest.param(dtype, shape, count, axis, reduction, marks=SLOW)
            for dtype in (np.float32, np.int64, np.uint8)
            for shape, count, axis in [((9,), (300,), 0), ((4, 6, 5), (3, 20, 4), 1), ((5, 4), (5, 0), 1)]
            for reduction in ("none", "add", "mul", "max", "min")
        ),
    ],
)
def test_repeated_indices_give_the_very_bits_of_one_update_after_another(load, dtype, shape, count, axis, reduction):
    assert max(count) < 1000 or max(count) > 2 * scatter.WAVE
    data, updates = (
        (normal(*x) * 9).astype("i2" if dtype is not np.float32 else dtype).astype(dtype) for x in (shape, count)
    )
    indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], count)
    got = computed(
        load, lambda b, *x: b.ScatterElements(*x, axis=axis, reduction=reduction), x=data, i=indices, u=updates
    )
    with np.errstate(all="ignore"):
        assert_close(got, scattered(data, indices, updates, axis, reduction), 0)


@only_on("discrete")
def test_a_gpu_sorts_the_rows_of_a_scatter_once_for_all_columns(load):
    graph = graph_of(lambda b, *x: b.ScatterND(*x, reduction="add"), x=(10, 40), i=(np.int64, 300, 1), u=(300, 40))
    feeds = {"x": normal(10, 40), "i": np.random.default_rng(0).integers(0, 10, (300, 1)), "u": normal(300, 40)}
    expected = scattered(feeds["x"], np.broadcast_to(feeds["i"], (300, 40)), feeds["u"], 0, "add")
    assert_close((runner := load(graph)).run(feeds)["y"], expected, 0)
    assert kernels_of(runner, feeds)[-2:] == ["bitonic_sort", "segmented_scatter"]
    assert runner.plan(feeds).unshared_bytes < 1.3 * sum(x.nbytes for x in feeds.values())
