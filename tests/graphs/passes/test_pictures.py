"""The layers of vision and diffusion models, on pictures of any size."""

import numpy as np
import pytest

import lahar
from benchmarks import dynamo_models, exports
from benchmarks.timing import Unavailable
from tests.answers import as_onnx, assert_agrees, assert_close, kernels_of, normal
from tests.graphs.samples import agrees, graph_of, only_on


def group_norm(b, x, groups):
    """As PyTorch exports it."""
    grouped = b.InstanceNormalization(b.Reshape(x, [0, groups, -1]), 1 + normal(groups) / 9, normal(groups))
    return b.Reshape(grouped, b.Shape(x))


def block(b, x):
    x = group_norm(b, b.Conv(x, normal(64, 4, 1, 1) / 2), 8)
    x = b.Conv(b.Resize(x * b.Sigmoid(x), None, np.float32([1, 1, 2, 2])), normal(64, 64, 3, 3) / 24, pads=[1] * 4)
    return x / b.ReduceL2(x, [2, 3])


@only_on("vulkan")
def test_a_new_picture_size_compiles_no_kernel(load):
    graph = graph_of(block, x=("n", 4, "height", "width"))
    runner, first = load(graph), {"x": normal(1, 4, 16, 16)}
    kernels = dynamo_models.kernels(runner, first)
    for shape in [(2, 4, 5, 6), (1, 4, 23, 9), (1, 4, 100, 120)]:
        assert dynamo_models.kernels(runner, {"x": shape}) == kernels
    assert_agrees(runner, as_onnx(graph), {"x": normal(2, 4, 5, 6)}, 1e-4)


@pytest.mark.parametrize(("shape", "groups"), [((2, 12, 5, 7), 3), ((1, 8, 9), 8), ((2, 6, 4, 3), 4)])
def test_a_group_norm_as_pytorch_exports_it_keeps_its_digits_far_from_zero(load, shape, groups):
    x = normal(*shape) + normal(shape[1], *[1] * (len(shape) - 2)) + 300
    rows = x.astype(float).reshape(shape[0], groups, -1)
    expected = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    expected = expected * (1 + normal(groups) / 9)[:, None] + normal(groups)[:, None]
    runner = load(graph_of(lambda b, x: group_norm(b, x, groups), x=("n", shape[1], *[None] * (len(shape) - 2))))
    assert_close(runner.run({"x": x})["y"], np.float32(expected).reshape(shape), 1e-4)


@only_on("vulkan")
def test_a_group_norm_stores_no_picture_of_its_own(load):
    """There are three: the convolution's, the result, and that in row-major order."""
    graph = graph_of(lambda b, x: group_norm(b, b.Conv(x, normal(32, 4, 1, 1)), 8), x=(1, 4, "height", "width"))
    plan = load(graph).plan({"x": (1, 4, 128, 128)})
    assert plan.unshared_bytes < 3.3 * 32 * 128 * 128 * 4


@pytest.mark.parametrize("transformation", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("nearest", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@only_on("host")
def test_upsampling_by_whole_numbers_picks_the_same_neighbours_as_onnxruntime(load, transformation, nearest):
    options = {"coordinate_transformation_mode": transformation, "nearest_mode": nearest}
    agrees(load, lambda b, x: b.Resize(x, None, np.float32([1, 1, 2, 3]), **options), x=normal(1, 2, 5, 4))


@only_on("vulkan")
def test_upsampling_by_whole_numbers_needs_no_indices(load):
    graph = graph_of(lambda b, x: b.Resize(x, None, np.float32([1, 1, 2, 2])), x=(1, 8, "height", "width"))
    assert kernels_of(load(graph), {"x": (1, 8, 9, 9)}) == ["elementwise"]


def exported(name):
    try:
        folder = exports.folder(name)
    except Unavailable as reason:
        pytest.skip(str(reason))
    return lahar.load(folder / "model.onnx"), dynamo_models.examples(folder)


@pytest.mark.slow
@pytest.mark.no_device
@only_on("vulkan", "discrete")
@pytest.mark.parametrize("name", exports.ENCODERS)
def test_dynamos_exports_agree_with_eager_pytorch_at_each_size(load, name):
    graph, examples = exported(name)
    runner = load(graph)
    for feeds, expected in examples:
        assert_close(runner.run(feeds)["output"], expected, 1e-4)


@pytest.mark.slow
@pytest.mark.no_device
def test_a_vae_agrees_with_eager_pytorch_where_its_activations_pass_the_binding_limit(limit):
    limit(binding_bytes=4 << 20, bindings=4)
    graph, (*_, (feeds, expected)) = exported("dynamo/vae")
    with lahar.Runner(graph, "vulkan") as runner:
        assert_close(runner.run(feeds)["output"], expected, 1e-4)
