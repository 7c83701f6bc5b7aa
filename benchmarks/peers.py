"""The other runtimes. Each takes a model and its feeds, and gives a function that runs it once."""

import os
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.timing import Unavailable


def cpu_session(model):
    """`model` is a path or bytes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # It would spin through the next turn.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnxruntime_cpu(model, feeds):
    session = cpu_session(model.SerializeToString())
    return lambda: session.run(None, feeds)[0]


@cache
def _webgpu_devices():
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]


def onnxruntime_webgpu(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    try:
        options.add_provider_for_devices(_webgpu_devices()[:1], {})
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception as error:
        raise Unavailable(str(error).splitlines()[0][:100]) from error
    if session.get_providers()[0] == "CPUExecutionProvider":
        raise Unavailable("it refuses this driver")
    return lambda: session.run(None, feeds)[0]


def _last_words(process):
    lines = process.stderr.strip().splitlines() or [f"exit status {process.returncode}"]
    return lines[-1][:100]


def ncnn_files(model, feeds, folder):
    """Converts a model with pnnx, and gives the paths of its graph and its weights."""
    if not find_spec("pnnx"):
        raise Unavailable("its converter, pnnx, is not installed")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    program = next(Path(find_spec("pnnx").origin).parent.glob("pnnx*"))
    shapes = ",".join(f"{list(x.shape)}{x.dtype.kind}{8 * x.itemsize}".replace(" ", "") for x in feeds.values())
    command = [program, "model.onnx", f"inputshape={shapes}", "fp16=0"]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if process.returncode or not (folder / "model.ncnn.bin").exists():
        raise Unavailable(f"pnnx fails to convert it: {_last_words(process)}")
    return str(folder / "model.ncnn.param"), str(folder / "model.ncnn.bin")


def ncnn_loaded(files, feeds):
    import ncnn

    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if net.load_param(files[0]) or net.load_model(files[1]):
        raise Unavailable("it cannot load what pnnx made of it")
    if not net.opt.use_vulkan_compute:  # With no driver it falls back to the CPU, and reports success.
        raise Unavailable("it found no Vulkan device")
    # ncnn has no batch axis, and its integers have 32 bits.
    arrays = [x[0] if x.ndim > 1 else x for x in feeds.values()]
    arrays = [x.astype(np.int32) if x.dtype == np.int64 else x for x in arrays]

    def run():
        with net.create_extractor() as extractor:
            for number, array in enumerate(arrays):
                extractor.input(f"in{number}", ncnn.Mat(array))
            return np.array(extractor.extract("out0")[1])

    return run


def ncnn_vulkan(model, feeds):
    with tempfile.TemporaryDirectory() as folder:
        return ncnn_loaded(ncnn_files(model, feeds, Path(folder)), feeds)
