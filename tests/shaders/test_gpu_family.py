"""The kernels for real GPUs, on a driver that stands in for one."""

from functools import partial

import numpy as np
import pytest

import lahar
from lahar.scheduler import tuner
from lahar.shaders import choice
from lahar.shaders.language import Var
from lahar.shaders.tensors import Tensors
from tests.answers import as_onnx, assert_agrees, assert_close, kernels_of, normal, onnxruntime_outputs
from tests.graphs.samples import computed, graph_of, only_on

pytestmark = only_on("discrete", "minimal")


@pytest.fixture
def all_candidates(load, monkeypatch):
    """Checks every kernel that could compute each step against NumPy, and gives their names."""
    monkeypatch.setattr(tuner, "ROUNDS", 1)

    def check(layers, precision="fp32", **feeds):
        graph = graph_of(layers, **{name: (None, *x.shape[1:]) for name, x in feeds.items()})
        runner = load(graph, precision=precision)
        outputs, examiner = runner._thread.wait(partial(runner._model._examine, feeds, tuner.Tuner))
        assert_close(outputs, onnxruntime_outputs(as_onnx(graph), feeds), 1e-5 if precision == "fp32" else 2e-3)
        assert [name for contest in examiner.contests.values() for name in contest.wrong] == []
        return [name for contest in examiner.contests.values() for name in contest.seconds]

    return check


def test_every_tile_is_right_over_ragged_edges_and_takes_its_epilogue(all_candidates, load):
    names = all_candidates(lambda b, x: b.Relu(x @ normal(44, 148) + normal(148)), x=normal(131, 44))
    assert len(names) == len(choice.SHARED_TILES) - (load.kind == "minimal")


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("transposed", [0, 1])
def test_matrix_vector_is_right_whichever_way_the_matrix_lies(all_candidates, rows, transposed):
    matrix = normal(37, 150) if transposed else normal(150, 37)
    names = all_candidates(lambda b, x, w: b.Gemm(x, w, transB=transposed), x=normal(rows, 150), w=matrix)
    assert [name.split()[0] for name in names] == ["matrix_vector", "matrix_vector", "shared_tile"]


@pytest.mark.parametrize(
    ("layers", "shape", "count"),
    [
        (lambda b, x: b.Softmax(x), (5, 700), 3),
        (lambda b, x: b.ReduceMax(x, [1]), (2, 45, 13), 2),
        (
            lambda b, x: b.Conv(b.Transpose(x, perm=[0, 3, 1, 2]), normal(8, 1, 3, 3), group=8, pads=[1] * 4),
            (2, 5, 7, 8),
            3,
        ),
    ],
)
def test_every_way_of_reducing_is_right(all_candidates, layers, shape, count):
    assert len(all_candidates(layers, x=normal(*shape))) == count


def test_a_nan_in_any_lane_reaches_the_rows_maximum(load):
    x = np.where(np.eye(130, dtype=bool), np.float32("nan"), normal(130, 130))
    assert np.isnan(load(graph_of(lambda b, x: b.ReduceMax(x, [1]), x=x.shape)).run({"x": x})["y"]).all()


def test_a_deep_product_with_few_tiles_is_summed_in_parts(load):
    w, x = normal(2304, 40), normal(20, 2304)
    runner = load(graph_of(lambda b, x: b.Relu(x @ w), x=("n", 2304)))
    assert_close(runner.run({"x": x})["y"], np.maximum(x @ w, 0))
    assert kernels_of(runner, {"x": x}) == ["shared_tile", "rows"]
    weights = runner.memory().used
    assert kernels_of(runner, {"x": (4000, 2304)}) == ["shared_tile"]
    assert runner.memory().used == weights


def test_a_convolution_pads_as_it_stages_and_loads_16_bytes_at_a_time(load, monkeypatch, cache):
    widths, original = set(), Tensors._load
    monkeypatch.setattr(Tensors, "_load", lambda *given: widths.add(given[3]) or original(*given))
    graph = graph_of(
        lambda b, x: b.Transpose(
            b.Conv(b.Transpose(x, perm=[0, 3, 1, 2]), normal(64, 8, 3, 3), pads=[1] * 4), perm=[0, 2, 3, 1]
        ),
        x=("n", "h", "w", 8),
    )
    assert_agrees(runner := load(graph), as_onnx(graph), feeds := {"x": normal(2, 5, 6, 8)})
    assert (kernels_of(runner, feeds), widths) == (["shared_tile"], {4})


def attention(b, q, k, v, mask=None):
    scores = q @ b.Transpose(k, perm=[0, 2, 1]) * 0.3
    return b.Softmax(scores if mask is None else scores + mask) @ v


@pytest.mark.parametrize(("queries", "keys", "size", "features"), [(70, 67, 40, 36), (1, 33, 8, 5)])
def test_attention_is_one_kernel_in_every_size(all_candidates, queries, keys, size, features):
    names = all_candidates(attention, q=normal(2, queries, size), k=normal(2, keys, size), v=normal(2, keys, features))
    assert {name.split()[0] for name in names} == {"attention"}


def test_attention_keeps_softmaxs_meaning_at_the_ends_of_the_range(load):
    graph = graph_of(attention, q=(1, 5, 8), k=(1, "s", 8), v=(1, "s", 8), mask=(5, "s"))
    mask, v = np.zeros((5, 70), "f4"), normal(1, 70, 8)
    mask[0], mask[1], mask[2, :69], mask[3, 40], mask[4, 3] = np.finfo("f4").min, -np.inf, -np.inf, 1e30, np.nan
    runner, nan = load(graph), np.full(8, np.nan)
    y = runner.run({"q": normal(1, 5, 8), "k": normal(1, 70, 8), "v": v, "mask": mask})["y"]
    assert_close(y[0], np.float32([v[0].mean(0), nan, v[0, 69], v[0, 40], nan]))
    assert not runner.run({"q": normal(1, 5, 8), "k": v[:, :0], "v": v[:, :0], "mask": mask[:, :0]})["y"].any()


def test_attention_stores_no_scores_even_with_shared_heads(load):
    graph = graph_of(lambda b, q, k, v: b.Attention(q, k, v), q=(1, 4, "n", 16), k=(1, 2, "n", 16), v=(1, 2, "n", 16))
    plan = load(graph).plan({"q": (1, 4, 2000, 16), "k": (1, 2, 2000, 16), "v": (1, 2, 2000, 16)})
    assert plan.dispatches == 1
    assert plan.arena_bytes == 12 * 2000 * 16 * 4


@pytest.mark.parametrize("rows", [1, 20])
def test_four_bit_weights_are_unpacked_inside_the_product(load, rows):
    packed = np.random.default_rng(0).integers(0, 256, (70, 5, 16), np.uint8)
    graph = graph_of(lambda b, x: b.MatMulNBits(x, packed, normal(70 * 5), K=160, N=70, block_size=32), x=("n", 160))
    assert_agrees(runner := load(graph), as_onnx(graph), feeds := {"x": normal(rows, 160)})
    assert kernels_of(runner, feeds)[-1] == ("matrix_vector" if rows == 1 else "shared_tile")
    assert runner.plan(feeds).dispatches == 1 or load.kind == "minimal"


def test_half_floats_use_cooperative_matrices_where_there_are_any(all_candidates, load):
    layers = lambda b, x: b.Relu(x @ normal(44, 76) + normal(76))  # noqa: E731
    if load.kind == "minimal":
        with pytest.raises(lahar.UnsupportedError, match="has no fp16"):
            all_candidates(layers, "fp16", x=normal(67, 44))
    elif "float16" in load.target.widths:
        names = all_candidates(layers, "fp16", x=normal(67, 44))
        assert sum("cooperative" in name for name in names) == (3 if load.target.matrices else 0)


@pytest.mark.parametrize(("rows", "columns"), [(3, 130), (7, 49)])
def test_a_vector_does_not_overrun_a_row_that_a_reshape_joins_to_the_next(load, rows, columns):
    w, v, x = normal(16, columns), normal(rows * columns, 8), normal(rows, 16)
    graph = graph_of(lambda b, x: b.Relu(b.Reshape(x @ w, [1, -1])) @ v, x=x.shape)
    assert_close(load(graph).run({"x": x})["y"], np.maximum(x @ w, 0).reshape(1, -1) @ v)


def test_a_quotient_just_short_of_a_tie_stays_short(load):
    x, z = np.float32([5 / 255]), np.float32([-2.5])
    assert computed(load, lambda b, x, z: b.Round(z / x), x=x, z=z) == -127


def test_whole_quotients_are_whole_where_division_multiplies_by_a_reciprocal(load, monkeypatch, cache):
    divide = Var.__truediv__
    monkeypatch.setattr(
        Var, "__truediv__", lambda a, b: a * divide(a.k.like(1, a), b) if a.dtype == "f4" else divide(a, b)
    )
    x = np.arange(1, 2000, dtype="f4")
    got = computed(load, lambda b, x, z: (b.Floor(z / x), b.Mod(z, x, fmod=1)), x=x, z=x * (1 + x % 7))
    assert_close(got, {"y0": 1 + x % 7, "y1": 0 * x}, 0)
