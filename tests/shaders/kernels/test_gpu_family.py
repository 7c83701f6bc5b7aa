"""The kernels for real GPUs, on a driver that stands in for one."""

import numpy as np
import pytest

import lahar
from lahar._runner import run_observed
from lahar.scheduler.diagnostics import autotune
from lahar.shaders.codegen.tensors import Tensors
from lahar.shaders.kernels.gpu import shared_tile
from lahar.workers.vulkan.backend import VulkanBackend
from tests.answers import as_onnx, assert_agrees, assert_close, kernels_of, normal, onnxruntime_outputs
from tests.graphs.samples import computed, graph_of, only_on

pytestmark = only_on("discrete", "minimal")


@pytest.fixture
def all_candidates(load, monkeypatch):
    """Checks every kernel that could compute each step against NumPy, and gives their names."""
    monkeypatch.setattr(autotune, "ROUNDS", 1)

    def check(layers, precision="fp32", **feeds):
        graph = graph_of(layers, **{name: (None, *x.shape[1:]) for name, x in feeds.items()})
        runner = load(graph, precision=precision)
        outputs, observer = run_observed(runner, feeds, autotune.Autotuner)
        assert_close(outputs, onnxruntime_outputs(as_onnx(graph), feeds), 1e-5 if precision == "fp32" else 2e-3)
        assert [name for contest in observer.results.values() for name in contest.wrong] == []
        return [name for contest in observer.results.values() for name in contest.seconds]

    return check


def test_every_tile_is_right_over_ragged_edges_and_takes_its_epilogue(all_candidates, load):
    names = all_candidates(lambda b, x: b.Relu(x @ normal(44, 148) + normal(148)), x=normal(131, 44))
    assert len(names) == len(shared_tile.TILES) - 2 * (load.kind == "minimal")


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemv_is_right_whichever_way_the_matrix_lies(all_candidates, rows, transposed):
    matrix = normal(37, 150) if transposed else normal(150, 37)
    names = all_candidates(lambda b, x, w: b.Gemm(x, w, transB=transposed), x=normal(rows, 150), w=matrix)
    assert [name.split()[0] for name in names] == ["gemv", "gemv", "shared_tile"]


@pytest.mark.parametrize(
    ("layers", "shape", "count"),
    [
        (lambda b, x: b.Softmax(x), (5, 700), 3),
        (lambda b, x: b.ReduceMax(x, [1]), (2, 45, 13), 2),
        (
            lambda b, x: b.Conv(b.Transpose(x, perm=[0, 3, 1, 2]), normal(8, 1, 3, 3), group=8, pads=[1] * 4),
            (2, 15, 7, 8),
            5,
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
    assert kernels_of(runner, {"x": x}) == ["shared_tile", "reduction"]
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


@pytest.mark.parametrize(
    ("queries", "keys", "size", "features", "kernel"),
    [(70, 67, 40, 36, "flash_attention"), (3, 33, 8, 5, "flash_decoding")],
)
def test_attention_is_one_kernel_in_every_size(load, all_candidates, queries, keys, size, features, kernel):
    kernel = kernel if load.target.subgroup > 1 else "flash_attention"  # The other needs subgroups.
    names = all_candidates(attention, q=normal(2, queries, size), k=normal(2, keys, size), v=normal(2, keys, features))
    assert names[0].split()[0] == kernel and names[-1].split()[0] == "flash_attention"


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
    assert kernels_of(runner, feeds)[-1] == ("gemv" if rows == 1 else "shared_tile")
    assert runner.plan(feeds).dispatches == 1 or load.kind == "minimal"


@pytest.mark.every_target
def test_fp16_uses_cooperative_matrices_where_there_are_any_and_is_refused_where_it_is_lacking(all_candidates, load):
    layers = lambda b, x: b.Relu(x @ normal(44, 76) + normal(76))  # noqa: E731
    if "float16" in load.target.widths:
        names = all_candidates(layers, "fp16", x=normal(67, 44))
        assert sum("cooperative" in name for name in names) == (4 if load.target.matrices else 0)
        assert sum("fp16" in name for name in names) == (0 if load.target.matrices else len(shared_tile.TILES))
    else:
        with pytest.raises(lahar.UnsupportedError, match="has no fp16"):
            all_candidates(layers, "fp16", x=normal(67, 44))


@pytest.mark.parametrize(("rows", "columns"), [(3, 130), (7, 49)])
def test_a_vector_does_not_overrun_a_row_that_a_reshape_joins_to_the_next(load, rows, columns):
    w, v, x = normal(16, columns), normal(rows * columns, 8), normal(rows, 16)
    graph = graph_of(lambda b, x: b.Relu(b.Reshape(x @ w, [1, -1])) @ v, x=x.shape)
    assert_close(load(graph).run({"x": x})["y"], np.maximum(x @ w, 0).reshape(1, -1) @ v)


def test_a_quotient_just_short_of_a_tie_stays_short(load):
    x, z = np.float32([5 / 255]), np.float32([-2.5])
    assert computed(load, lambda b, x, z: b.Round(z / x), x=x, z=z) == -127


@pytest.mark.parametrize(
    ("queries", "keys", "size", "features"), [(70, 67, 40, 36), pytest.param(33, 64, 128, 128, marks=pytest.mark.slow)]
)
def test_attention_in_fp16_is_right_on_tensor_cores(all_candidates, load, queries, keys, size, features):
    if "float16" not in load.target.widths:
        pytest.skip("this device has no fp16")
    q, k = normal(2, queries, size) / 2, normal(2, keys, size) / 2
    names = all_candidates(attention, "fp16", q=q, k=k, v=normal(2, keys, features))
    assert ("cooperative_attention 4" in names) == bool(load.target.matrices)


@pytest.mark.parametrize(("window", "options"), [((5, 5), {"strides": [2, 1]}), ((1, 31), {"dilations": [1, 2]})])
def test_every_block_of_a_depthwise_convolution_is_right(all_candidates, window, options):
    def layers(b, x):
        return b.Relu(b.Conv(x, normal(10, 1, *window), normal(10), group=10, pads=[2, 3, 1, 0], **options))

    *blocks, rival = (name.split()[0] for name in all_candidates(layers, x=normal(2, 10, 9, 70)))
    assert (set(blocks), rival) == ({"depthwise"}, "reduction")


def test_a_kernel_that_the_driver_says_spills_gives_way_to_the_next_and_is_not_tuned(load, monkeypatch):
    w, x = normal(44, 148), normal(131, 44)
    graph = graph_of(lambda b, x: x @ w, x=x.shape)
    (favourite,) = kernels_of(load(graph), {"x": x}, whole=True)
    monkeypatch.setattr(VulkanBackend, "spills", lambda _, kernels: {x: 9 * (x.name == favourite) for x in kernels})
    assert_close((runner := load(graph)).run({"x": x})["y"], x @ w)
    assert kernels_of(runner, {"x": x}, whole=True) != [favourite]
    (contest,) = run_observed(runner, {"x": x}, autotune.Autotuner)[1].results.values()
    assert contest.spilling == [favourite] and favourite not in contest.seconds
