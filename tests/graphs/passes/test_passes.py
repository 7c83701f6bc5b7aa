from functools import partial

import numpy as np
import pytest

from lahar.graphs.ir.primitives import Map
from lahar.graphs.ir.target import Target
from lahar.graphs.passes.program import compile_program
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from tests.answers import assert_close, normal
from tests.graphs.samples import agrees, graph_of, only_on


def spelled_out_layer_norm(b, x):
    centred = x - b.ReduceMean(x, [-1])
    return centred / b.Sqrt(b.ReduceMean(centred**2, [-1]) + 1e-5) * normal(24) + normal(24)


def normalized_convolution(b, x, bias=(1, -2) * 4):
    x = b.Conv(x, normal(8, 8, 1, 1), bias)
    return b.BatchNormalization(x, normal(8), normal(8), normal(8), np.ones(8))


@pytest.mark.parametrize(
    "layers",
    [
        lambda b, x: b.Sigmoid(b.Tanh(x * x + 1) - abs(x) / 3) * x,
        lambda b, x: b.Softmax(x),
        lambda b, x: b.LogSoftmax(x / 2, axis=1),
        lambda b, x: b.LayerNormalization(x + 1, normal(24), normal(24)),
        spelled_out_layer_norm,
        lambda b, x: b.Gelu(x @ normal(24, 24) + normal(24)) + x,
        lambda b, x: b.Transpose(b.Relu(x @ normal(24, 40))),
        lambda b, x: b.Relu(b.MaxPool(x, kernel_shape=[3], pads=[1, 1])),
    ],
)
def test_these_are_one_dispatch(shared_runners, layers):
    with shared_runners("vulkan").load(graph_of(layers, x=("batch", 5, 24))) as runner:
        assert runner.plan({"x": (3, 5, 24)}).dispatches == 1


def test_a_convolution_takes_its_norm_residual_and_activation_with_it(shared_runners):
    def layers(b, x):
        first = normalized_convolution(b, x)
        return b.Relu(normalized_convolution(b, first) + first)

    with shared_runners("vulkan").load(graph_of(layers, x=(1, 8, 6, 6))) as runner:
        assert runner.plan({"x": (1, 8, 6, 6)}).dispatches == 3  # The first puts channels last.


def test_a_batch_norm_is_folded_into_the_filters():
    graph = graph_of(partial(normalized_convolution, bias=None), x=(1, 8, 6, 6))
    program = compile_program(trace(Stage.of(graph), {"x": (1, 8, 6, 6)}, {}), Target())
    functions = [x.primitive.function for step in program.steps for x in step.members if isinstance(x.primitive, Map)]
    assert functions == ["add"]


def test_a_scale_is_not_folded_into_a_matmul_that_has_another_reader(load):
    w, x = normal(4, 4), normal(3, 4)
    graph = graph_of(lambda b, x: {"plain": (y := x @ w), "scaled": y * w[0]}, x=(3, 4))
    assert_close(load(graph).run({"x": x}), {"plain": x @ w, "scaled": x @ w * w[0]})


def test_long_chains_of_views_and_functions_compile(load):
    def layers(b, x):
        for _ in range(150):
            x = b.Reshape(b.Transpose(x), [6, 4])
        for _ in range(1500):
            x = x + 1
        return x

    expected = x = np.arange(24, dtype="f4").reshape(6, 4)
    for _ in range(150):
        expected = expected.T.reshape(6, 4)
    assert_close(load(graph_of(layers, x=(6, 4))).run({"x": x})["y"], expected + 1500)


def test_one_row_of_an_empty_matmul_is_empty(load):
    graph = graph_of(lambda b, x: b.Gather(x @ normal(4, 5), -1, axis=1), x=(0, 3, 4))
    assert load(graph).run({"x": normal(0, 3, 4)})["y"].shape == (0, 5)


@only_on("host")
def test_a_long_chain_of_gates_between_a_matmul_and_a_reduction_is_fused(load):
    def layers(b, x):
        y = product = x @ np.eye(8, dtype=np.float32)
        for _ in range(600):
            y = y * b.Sigmoid(y + 9)
        return b.ReduceSum(y, [1]), b.ReduceMax(product, [1])

    agrees(load, layers, 1e-4, x=normal(2, 8))
