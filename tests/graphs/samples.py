"""Small graphs that many tests use."""

import numpy as np
import pytest

import lahar
from tests.answers import as_onnx, assert_agrees

KINDS = ("vulkan", "discrete", "minimal", "host")


def graph_of(function, **shapes):
    """`function` takes the builder and the inputs, and gives `y` or a dict. A shape may begin with a type."""
    b = lahar.GraphBuilder()
    inputs = [
        b.input(name, shape[0], shape[1:]) if shape and isinstance(shape[0], type) else b.input(name, "float32", shape)
        for name, shape in shapes.items()
    ]
    outputs = function(b, *inputs)
    return b.build(outputs if isinstance(outputs, dict) else {"y": outputs})


def _suiting(function, feeds):
    """A graph with every axis free, and the feeds as arrays."""
    feeds = {name: np.float32(x) if isinstance(x, list) else x for name, x in feeds.items()}

    def named(b, *inputs):
        results = function(b, *inputs)
        return {f"y{n}": y for n, y in enumerate(results)} if isinstance(results, tuple | list) else results

    return graph_of(named, **{name: (x.dtype.type, *[None] * x.ndim) for name, x in feeds.items()}), feeds


def computed(load, function, **feeds):
    graph, feeds = _suiting(function, feeds)
    outputs = load(graph).run(feeds)
    return outputs["y"] if list(outputs) == ["y"] else outputs


def agrees(load, function, tolerance=1e-5, **feeds):
    """Checks a function against onnxruntime, and that no layer of it falls to the host."""
    graph, feeds = _suiting(function, feeds)
    assert_agrees(runner := load(graph), as_onnx(graph), feeds, tolerance)
    assert load.kind == "host" or runner.plan(feeds).host_layers == ()


def scaling(width=None):
    """y = 2x."""
    return graph_of(lambda b, x: 2 * x, x=("batch", width))


def rotation(width, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((width, width)))[0].astype(np.float32)


def chain(length, width):
    """`length` products that cannot fuse, and the one matrix that they come to."""
    matrix = rotation(width)

    def layers(b, x):
        weights = b.constant(matrix)
        for number in range(length):
            x = b.MatMul(x, weights, name=f"h{number}")
        return x

    return graph_of(layers, x=("batch", width)), np.linalg.matrix_power(matrix.astype(float), length).astype(np.float32)


def only_on(*kinds):
    return pytest.mark.parametrize("load", kinds, indirect=True)


discrete_only_under_validation = pytest.mark.parametrize(
    "device", ["vulkan", pytest.param("discrete", marks=pytest.mark.validation), "host"], indirect=True
)
"""For a test of large matmuls. Mesa 22 takes four times as long as Mesa 26 over a GPU's kernels for those."""
