"""From a new process to the first result."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import lahar
from benchmarks import models, peers
from benchmarks.timing import in_turns, report

LAHAR = (
    "import sys, numpy, lahar; lahar.Runner(lahar.load(sys.argv[1]), sys.argv[3]).run(dict(numpy.load(sys.argv[2])))"
)
NCNN = (
    "import sys, numpy; from benchmarks import peers; peers.ncnn_loaded(sys.argv[1:3], dict(numpy.load(sys.argv[3])))()"
)


def process(script, *arguments, cold=False):
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "LAHAR_CACHE"), empty)
        # pip compiles what it installs, but a checkout has only the bytecode that Python is allowed to write.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (caches if cold else {})
        subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True, env=environment)


def measure(device):
    with tempfile.TemporaryDirectory() as name:
        folder, model, feeds = Path(name), models.model("resnet18"), models.feeds("resnet18")
        onnx.save(model, folder / "resnet.onnx")
        np.savez(inputs := folder / "in.npz", **feeds)
        print("the first ResNet-18 result, with all caches empty")
        contenders = {
            "Lahar": partial(process, LAHAR, folder / "resnet.onnx", inputs, device, cold=True),
            "ncnn": partial(process, NCNN, *peers.ncnn_files(model, feeds, folder), inputs, cold=True),
        }
        times = in_turns(contenders, 1)
        for contender, taken in times.items():
            report(contender, taken, unit=" s")
        report("Lahar's time over ncnn's", times["Lahar"] / times["ncnn"], at_most=0.5)

        print("a second process, from a .lahar file to MiniLM's first result")
        lahar.save(lahar.load(models.model("minilm")), folder / "minilm.lahar")
        np.savez(inputs, **models.feeds("minilm"))
        second = partial(process, LAHAR, folder / "minilm.lahar", inputs, device)
        second()
        report("Lahar", in_turns({"Lahar": second}, 3)["Lahar"], at_most=2, unit=" s")
