"""The other runtimes. Each takes a model and its feeds, and gives a function that runs it once."""

import os
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx

from benchmarks.timing import Unavailable


def onnxruntime_cpu(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # It would spin through the next turn.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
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


def ncnn_files(model, feeds, folder):
    """Converts a model with pnnx, and gives the paths of its graph and its weights."""
    if len(feeds) > 1:
        raise Unavailable("pnnx cannot convert it")
    if not find_spec("pnnx"):
        raise Unavailable("its converter, pnnx, is not installed")
    onnx.save(model, folder / "model.onnx")
    program = next(Path(find_spec("pnnx").origin).parent.glob("pnnx*"))
    shape = str(list(next(iter(feeds.values())).shape)).replace(" ", "")
    subprocess.run([program, "model.onnx", f"inputshape={shape}", "fp16=0"], cwd=folder, capture_output=True)
    if not (folder / "model.ncnn.bin").exists():
        raise Unavailable("pnnx cannot convert it")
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
    (array,) = feeds.values()

    def run():
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(array[0]))
            return np.array(extractor.extract("out0")[1])

    return run


def ncnn_vulkan(model, feeds):
    with tempfile.TemporaryDirectory() as folder:
        return ncnn_loaded(ncnn_files(model, feeds, Path(folder)), feeds)
