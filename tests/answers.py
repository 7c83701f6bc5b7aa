"""Independent answers, and comparing with them."""

import subprocess
import sys
import textwrap
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import trio

from benchmarks import models
from benchmarks.drafting import Draft
from lahar._runner import with_model
from lahar.scheduler.model import plans_of

ROOT = Path(__file__).parent.parent


def onnxruntime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def as_onnx(graph):
    """So that onnxruntime can say what a graph from the builder should give."""
    d = Draft(opset=21)
    for name, (dtype, shape) in graph.inputs.items():
        d.input(name, dtype, shape)
    d.weights += [onnx.numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    for name, x in graph.dag.nodes.items():
        if x["op"] not in ("Input", "Constant"):
            attributes = {
                key: onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                for key, value in x["attributes"].items()
            }
            node = onnx.helper.make_node(x["op"], x["inputs"], x["outputs"], name, None, x["domain"], **attributes)
            d.nodes.append(node)
    model = d.model()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in graph.outputs)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def assert_close(got, expected, tolerance=1e-5):
    """Floats element by element, and all else exactly. Takes arrays or dicts of them.

    An element may be out by `tolerance` of its own size. A sum that cancels is only as good as its terms, so an element
    that is unusually small is judged as a usual one: 16 times the lower quartile, which for normal data is about the
    largest. A few huge elements, such as a mask's, therefore excuse nothing.
    """
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        for name in expected:
            assert_close(got[name], expected[name], tolerance)
        return
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        if np.array_equal(got, expected):
            return
        sizes = np.nan_to_num(abs(expected).astype(np.float64), posinf=0)
        usual = min(16 * np.quantile(sizes[sizes > 0], 0.25, method="lower"), sizes.max()) if sizes.any() else 0
        with np.errstate(invalid="ignore"):
            right = (abs(got.astype(np.float64) - expected) <= tolerance * np.maximum(sizes, usual)) | (got == expected)
        if not (right := right | (np.isnan(got) & np.isnan(expected))).all():
            np.testing.assert_array_equal(np.where(right, expected, got), expected, f"a usual element is {usual:.3g}")
    else:
        np.testing.assert_array_equal(got, expected)


def assert_agrees(runner, model, feeds, tolerance=1e-5):
    assert_close(runner.run(feeds), onnxruntime_outputs(model, feeds), tolerance)


def segments_of(runner, feeds):
    """Of the plans of all its stages. A shape may stand for an array."""
    plans, _ = with_model(runner, lambda model: plans_of(model, feeds))
    return [segment for plan in plans for segment in plan.segments]


def kernels_of(runner, feeds, *, whole=False):
    """The name of each dispatch's kernel, with its options if `whole`."""
    commands = [command for segment in segments_of(runner, feeds) for command in segment.commands]
    return [x.kernel.name if whole else x.kernel.name.split()[0] for x in commands if hasattr(x, "kernel")]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def iota(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def from_hub(repository, file):
    return models.from_hub(repository, file) or pytest.skip(f"the hub cannot be reached for {repository}")


def python(script, *arguments, **options):
    """Runs a script in a new process, and gives the finished process."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, **options)


def printed_by(script, *arguments, **options):
    process = python(script, *arguments, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


async def until(condition):
    """For what happens in a thread or on the device, which trio's own test helpers cannot wait for."""
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


class VulkanCalls:
    """Watches the calls into Vulkan. `before` may raise in a call's place."""

    def __init__(self, call):
        self._call, self.made, self.before = call, Counter(), lambda name: None
        self._lock = threading.Lock()

    def __call__(self, name, *arguments):
        self.before(name)
        result = self._call(name, *arguments)
        with self._lock:
            self.made[name] += 1
        return result

    def alive(self):
        """Descriptor sets and command buffers go with their pools."""
        with self._lock:
            made = Counter({name.replace("ComputePipelines", "Pipeline"): n for name, n in self.made.items()})
        counts = {name[6:]: made[name] - made[f"Destroy{name[6:]}"] for name in made if name.startswith("Create")}
        counts["Memory"] = made["AllocateMemory"] - made["FreeMemory"]
        return {kind: count for kind, count in counts.items() if count}
