"""Parameters compile as constants do, and a program is compiled again only if what it assumed of them has failed."""

import itertools

import numpy as np
import pytest

import lahar
from lahar.graphs.cache import fingerprints
from lahar.graphs.ir.dtypes import BFLOAT16
from lahar.graphs.ir.primitives import Parameter
from tests.answers import as_onnx, assert_close, kernels_of, normal, onnxruntime_outputs
from tests.graphs.samples import graph_of, only_on

IMAGE, TOKENS = normal(1, 32, 32, 32), normal(16, 64)


def convolution(b, x, filters, scale, bias, mean, variance):
    return b.BatchNormalization(b.Conv(x, filters, pads=[1] * 4), scale, bias, mean, b.Abs(variance))


def attention(b, x, *weights):
    q, k, v = (b.Gemm(x, b.Transpose(w), bias) for w, bias in zip(weights[:3], weights[3:], strict=True))
    return b.Softmax(q @ b.Transpose(k) / 64) @ v


def in_bfloat16(b, x, weight):
    return b.Cast(b.Cast(x, to="bfloat16") @ b.Transpose(weight), to="float32")


def upsampling(b, x, filters):
    return b.ConvTranspose(x, filters, strides=[2, 2])


def quantized(b, x, codes, scales):
    return x @ b.DequantizeLinear(codes, b.Abs(scales) / 64, axis=1)


MODELS = {
    convolution: (IMAGE, [(np.float32, 32, 32, 3, 3), *[(np.float32, 32)] * 4]),
    attention: (TOKENS, [(np.float32, 64, 64)] * 3 + [(np.float32, 64)] * 3),
    in_bfloat16: (TOKENS, [(BFLOAT16, 128, 64)]),
    upsampling: (IMAGE[..., :4, :4], [(np.float32, 32, 4, 4, 4)]),
    quantized: (TOKENS, [(np.int8, 64, 64), (np.float32, 64)]),
}
"""Each one's input, and its weights' types and shapes."""


def weights_for(model, seed):
    return [
        (normal(*shape, seed=10 * seed + number) * (20 if dtype == np.int8 else 1)).astype(dtype)
        for number, (dtype, *shape) in enumerate(MODELS[model][1])
    ]


def graph_with(model, weights):
    return graph_of(lambda b, x: model(b, x, *(b.constant(w) for w in weights)), x=MODELS[model][0].shape)


def replace_all(parameters, weights):
    for parameter, array in zip(parameters, weights, strict=True):
        parameter.replace(array)


def precision_on(load, precision):
    if precision == "fp16" and "float16" not in load.target.widths:
        pytest.skip("this device has no fp16 storage")
    return precision


@only_on("vulkan", "discrete")
@pytest.mark.parametrize(
    ("model", "precision"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case == (attention, "fp16")))  # Its kernel compiles slowly.
        for case in itertools.product(MODELS, ["fp32", "fp16"])
    ],
)
def test_parameters_get_the_kernels_the_memory_and_the_answer_of_constants(load, traces, model, precision):
    feeds, precision = {"x": MODELS[model][0]}, precision_on(load, precision)
    parameters, weights = list(map(Parameter, weights_for(model, 0))), weights_for(model, 1)
    with load(graph_with(model, weights), precision=precision) as fixed:
        answer, kernels, used = fixed.run(feeds)["y"], kernels_of(fixed, feeds, whole=True), fixed.memory().used
    (runner := load(graph_with(model, parameters), precision=precision)).run(feeds)
    traces.clear()
    replace_all(parameters, weights)
    np.testing.assert_array_equal(runner.run(feeds)["y"], answer)
    assert (kernels_of(runner, feeds, whole=True), runner.memory().used, traces) == (kernels, used, [])


@only_on("vulkan", "discrete")
def test_bfloat16_parameters_take_two_bytes_each(load):
    weight = Parameter(normal(512, 64).astype(BFLOAT16))
    (runner := load(graph_with(in_bfloat16, [weight]))).run({"x": TOKENS})
    assert runner.memory().used == weight.nbytes


@only_on("vulkan", "discrete")
@pytest.mark.parametrize(
    ("model", "precision", "changed"),
    [
        (convolution, "fp32", 0),
        (convolution, "fp32", 1),
        (convolution, "fp16", 0),
        (upsampling, "fp32", 0),
        (quantized, "fp32", 1),
    ],
)
def test_extreme_contents_get_the_answer_of_constants_and_leave_no_weights_behind(load, model, precision, changed):
    feeds, precision = {"x": MODELS[model][0]}, precision_on(load, precision)
    parameters = list(map(Parameter, weights_for(model, 0)))
    runner = load(graph_with(model, parameters), precision=precision)
    for extreme in [1e36, 1e-38, np.inf, np.nan, 0, 1e6]:
        replace_all(parameters, weights := weights_for(model, 0))
        runner.run(feeds)
        used, weights[changed].flat[1] = runner.memory().used, extreme
        replace_all(parameters, weights)
        with load(graph_with(model, weights), precision=precision) as fixed:
            answer = fixed.run(feeds)["y"]
        np.testing.assert_array_equal(runner.run(feeds)["y"], answer)
    replace_all(parameters, weights_for(model, 0))
    runner.run(feeds)
    assert runner.memory().used == used


@only_on("vulkan")
def test_a_failed_assumption_compiles_once(load, traces):
    parameters = list(map(Parameter, weights_for(convolution, 0)))
    runner, counts = load(graph_with(convolution, parameters)), []
    for scale in (1, 2, 1e30, 1e31, 1e31):
        parameters[1].replace(np.full(32, scale, np.float32))
        runner.run({"x": IMAGE})
        counts.append(len(traces))
    assert counts == [1, 1, 2, 2, 2]


@only_on("vulkan")
def test_a_program_from_disk_serves_only_parameters_that_meet_its_assumptions(load, cache, traces, monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_LAYERS", 0)
    counts, precision = [], precision_on(load, "fp16")
    for seed, factor in enumerate([1, 1, 1e9, 1e9, 1]):
        weights = weights_for(convolution, seed)
        weights[0] *= factor
        with lahar.Runner(graph_with(convolution, map(Parameter, weights)), "vulkan", precision=precision) as runner:
            expected = onnxruntime_outputs(as_onnx(graph_with(convolution, weights)), {"x": IMAGE})
            assert_close(runner.run({"x": IMAGE}), expected, 1e-2)
        counts.append(len(traces))
    assert counts == [1, 1, 2, 2, 2]
