"""The system's own driver beside the one that `./dev bench` chose, each in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks import models
from benchmarks.timing import report
from lahar.workers.vulkan.vector_width import VARIABLE


def measure(device):
    if "VK_ICD_FILENAMES" not in os.environ:
        return
    print("the system's driver")
    own = {name: value for name, value in os.environ.items() if name != VARIABLE}  # Each picks its own width.
    system = {name: value for name, value in own.items() if name != "VK_ICD_FILENAMES"}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("resnet18", "minilm"):
            onnx.save(models.model(name), Path(folder, "model.onnx"))
            np.savez(Path(folder, "in.npz"), **models.feeds(name))
            command = [sys.executable, "-m", "lahar", "bench", "model.onnx", "-i", "in.npz", "--batch", "1", "--json"]
            outputs = [subprocess.check_output(command, cwd=folder, env=env) for env in (own, system)]
            chosen, other = (json.loads(output)["batches"][0]["p50_ms"] for output in outputs)
            report(name, other, unit=" ms")
            report(f"{name}, over the chosen driver's time", other / chosen, at_most=2)
