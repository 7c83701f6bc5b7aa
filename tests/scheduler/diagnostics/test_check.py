import numpy as np
import pytest

import lahar
from lahar._runner import run_observed
from lahar.graphs.ir.target import HOST
from lahar.graphs.passes.program import compile_program
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from lahar.scheduler.diagnostics.agreement import disagreement
from lahar.scheduler.diagnostics.check import Checker
from lahar.shaders.codegen import functions
from tests.answers import as_onnx, assert_close, normal, onnxruntime_outputs
from tests.graphs.samples import graph_of, only_on, rotation
from tests.graphs.tracing.test_data_dependent import looping


def checked(runner, feeds):
    outputs, checker = run_observed(runner, feeds, Checker)
    return outputs, checker.steps


def network(b, x):
    x = b.Tanh(b.Conv(x, normal(19, 3, 3, 3) / 5, pads=[1] * 4))  # Channels last, in rows that are padded.
    x = b.Sqrt(b.Softmax(b.MaxPool(x, kernel_shape=[2, 2]), axis=1), name="root")
    return b.Flatten(b.GlobalAveragePool(x)) @ rotation(19)


GRAPH, FEEDS = graph_of(network, x=("n", 3, 6, 5)), {"x": normal(2, 3, 6, 5)}


@only_on("vulkan", "discrete")
def test_a_sound_device_passes_at_every_step_and_gives_the_outputs(load):
    outputs, steps = checked(runner := load(GRAPH), FEEDS)
    assert_close(outputs, onnxruntime_outputs(as_onnx(GRAPH), FEEDS))
    assert steps == len(runner.plan(FEEDS).steps) > 3

    feeds = {"limit": np.array(1e9, "f4"), "most": np.array(3), "x": normal(3)}
    outputs, steps = checked(runner := load(looping()), feeds)
    assert_close(outputs, onnxruntime_outputs(looping(), feeds))
    assert steps == len(runner.profile(feeds).steps)


@only_on("vulkan", "discrete")
def test_the_step_of_a_kernel_that_is_one_percent_out_is_named(load, monkeypatch, cache):
    sqrt = functions._FUNCTIONS["sqrt"]
    monkeypatch.setitem(functions._FUNCTIONS, "sqrt", lambda x: sqrt(x) * 1.01)
    runner = load(GRAPH)
    place = next(place for place, step in enumerate(runner.plan(FEEDS).steps) if "root" in step.layers)
    runner.run(FEEDS)
    busy = runner.memory().busy
    with pytest.raises(lahar.DeviceError, match=rf"step {place} \(kernel .*'root'.* values are wrong, and the one at"):
        checked(runner, FEEDS)
    assert runner.memory().busy == busy


@only_on("host")
def test_the_host_is_not_checked_against_itself(load):
    with pytest.raises(lahar.InputError, match="on the host itself"):
        checked(load(GRAPH), FEEDS)


f2, f4, i8 = np.float16, np.float32, np.int64
CASES = {
    "float32": (lambda b, x: -x, f4([1, 2]), f4([-1.00001, -2]), f4([-1.001, -2])),
    "float16": (lambda b, x: -x, f2([1, 2]), f2([-1.002, -2]), f2([-1.02, -2])),
    "tiny": (lambda b, x: -x, f4([1e-9, 0]), f4([-1e-9, 1e-40]), f4([0, 0])),
    "beside a mask": (lambda b, x: -x, f4([3e38, 3e38, 1]), f4([-3e38, -3e38, -1]), f4([-3e38, -3e38, -2])),
    "not finite": (lambda b, x: -x, f4([np.nan, np.inf, 1]), f4([np.nan, -np.inf, -1]), f4([np.nan, -np.inf, np.nan])),
    "an integer": (lambda b, x: -x, i8([2**60]), i8([-(2**60)]), i8([1 - 2**60])),
    "a sum that cancels": (lambda b, x: b.ReduceSum(x), f4([1e4, 1e-3, -1e4]), f4([0.00098]), f4([1])),
    "on an edge": (lambda b, x: b.Floor(x / 3), f4([6, 7]), f4([1, 2]), f4([2, 1])),
    "a comparison": (lambda b, x: x / 3 < 2, f4([6, 7]), np.bool_([1, 0]), np.bool_([0, 1])),
    "exactly on an edge": (lambda b, x: b.Floor(x), f4([2, 7]), f4([2, 7]), f4([1, 7])),
}


@pytest.mark.no_device
@pytest.mark.parametrize(("function", "x", "rounded", "wrong"), CASES.values(), ids=CASES)
def test_rounding_is_forgiven_and_nothing_else(function, x, rounded, wrong):
    stage = Stage.of(graph_of(function, x=(x.dtype.type, len(x))))
    program = compile_program(trace(stage, {"x": x.shape}, {}), HOST)
    (step,), sizes = program.steps, program.guarded.bind({"x": x.shape}, {})
    assert disagreement(step, sizes, {step.operands[0]: x}, rounded) is None
    assert disagreement(step, sizes, {step.operands[0]: x}, wrong).startswith("1 of its")
