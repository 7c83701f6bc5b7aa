"""From a new process to its first result."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import lahar
from benchmarks import models, peers, smollm2
from benchmarks.timing import Unavailable, report

FEEDS = "import sys, numpy; feeds = dict(numpy.load(sys.argv[1])); "
LAHAR = "import lahar; runner = lahar.Runner(lahar.load(sys.argv[2]), sys.argv[3]); runner.run(feeds)"
ONNXRUNTIME = "import onnxruntime; session = onnxruntime.InferenceSession(sys.argv[2]); session.run(None, feeds)"
NCNN = "from benchmarks import peers; run = peers.ncnn_loaded(sys.argv[2:], feeds); run()"


def to_first_result(script, *arguments, cold=False):
    """The seconds until a new process has a result. With `cold`, the caches of Lahar and of the driver are empty."""
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "LAHAR_CACHE"), empty)
        # pip compiles what it installs, but a checkout has only the bytecode that Python is allowed to write.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (caches if cold else {})
        command = [sys.executable, "-c", f"{FEEDS}{script}; import time; print(time.time())", *arguments]
        start = time.time()
        return float(subprocess.run(command, check=True, capture_output=True, env=environment).stdout) - start


def measure(device):
    with tempfile.TemporaryDirectory() as name:
        folder, inputs = Path(name), Path(name, "in.npz")
        print("the first ResNet-18 result, with all caches empty")
        onnx.save(model := models.model("resnet18"), folder / "resnet.onnx")
        np.savez(inputs, **(feeds := models.feeds("resnet18")))
        ours = to_first_result(LAHAR, inputs, folder / "resnet.onnx", device, cold=True)
        theirs = to_first_result(NCNN, inputs, *peers.ncnn_files(model, feeds, folder), cold=True)
        report("Lahar", ours, unit=" s")
        report("ncnn", theirs, unit=" s")
        report("Lahar's time over ncnn's", ours / theirs, at_most=0.5)

        print("MiniLM's first result")
        onnx.save(models.model("minilm"), folder / "minilm.onnx")
        np.savez(inputs, **models.feeds("minilm"))
        beside_onnxruntime(inputs, folder / "minilm.onnx", device)

        for export in smollm2.EXPORTS:
            print(f"SmolLM2's first token, from the {export} export")
            try:
                path = smollm2.exported(export)
            except Unavailable as reason:
                print(f"  left out: {reason}")
                continue
            np.savez(inputs, **smollm2.first_feeds(lahar.load(path).inputs, [1]))
            beside_onnxruntime(inputs, path, device)


def beside_onnxruntime(*arguments):
    report("Lahar, with all caches empty", to_first_result(LAHAR, *arguments, cold=True), unit=" s")
    contenders = [partial(to_first_result, script, *arguments) for script in (LAHAR, ONNXRUNTIME)]
    rounds = [[start() for start in contenders] for _ in range(8)]
    ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    report("Lahar, in a second process", ours, unit=" s")
    report("onnxruntime", theirs, unit=" s")
    report("Lahar's time over onnxruntime's", ours / theirs, at_most=2)
