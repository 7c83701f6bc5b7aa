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


def measure(device):
    if "VK_ICD_FILENAMES" not in os.environ:
        return
    print("the system's driver")
    chosen_by = "VK_ICD_FILENAMES", "LP_NATIVE_VECTOR_WIDTH", "MESA_SHADER_CACHE_DIR"
    system = {name: value for name, value in os.environ.items() if name not in chosen_by}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("resnet18", "minilm"):
            onnx.save(models.model(name), Path(folder, "model.onnx"))
            np.savez(Path(folder, "in.npz"), **models.feeds(name))
            command = [sys.executable, "-m", "lahar", "bench", "model.onnx", "-i", "in.npz", "--batch", "1", "--json"]
            outputs = [subprocess.check_output(command, cwd=folder, env=env) for env in (os.environ, system)]
            chosen, other = (json.loads(output)["batches"][0]["p50_ms"] for output in outputs)
            report(name, other, unit=" ms")
            report(f"{name}, over the chosen driver's time", other / chosen, at_most=2)
