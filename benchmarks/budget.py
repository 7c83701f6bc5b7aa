"""Models that are larger than the memory limit, with their weights streamed."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import lahar
from benchmarks.drafting import Draft
from benchmarks.timing import TOOLS, check, in_turns, report, seconds

MIB, WIDTH = 1 << 20, 2048
"""A layer's weights take 16 MiB."""


def matrix(number):
    return np.random.default_rng(number).random((WIDTH, WIDTH), np.float32) / 128 - np.float32(1 / 256)


def write(folder, layers):
    """As ONNX with external data, a layer at a time. Gives an input, and NumPy's answer for it."""
    d, x = Draft(), np.random.default_rng(0).standard_normal((256, WIDTH), np.float32)
    value, y = d.input("x", "float32", ("rows", WIDTH)), x[:4]
    with Path(folder, "weights").open("wb") as file:
        for number in range(layers):
            d.weights.append(
                tensor := onnx.TensorProto(name=f"m{number}", data_type=1, dims=[WIDTH] * 2, data_location=1)
            )
            for key, entry in {"location": "weights", "offset": file.tell(), "length": 4 * WIDTH**2}.items():
                tensor.external_data.add(key=key, value=str(entry))
            file.write((weights := matrix(number)).data)
            value, y = d.Add(d.Tanh(d.MatMul(value, tensor.name)), value), np.tanh(y @ weights) + y
    onnx.save(d.model(y=value), Path(folder, "model.onnx"))
    return x, y


def measure(device):
    print("weights past the budget")
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        x, expected = write(folder, 32)
        graph = lahar.load(Path(folder, "model.onnx"))
        with (
            lahar.Runner(graph, device) as whole,
            lahar.Runner(graph, device, memory_limit=128 * MIB, stream_weights=True) as streamed,
        ):
            for runner in (whole, streamed):
                check("a model of 512 MiB", runner.run({"x": x})["y"][:4], expected)
            times = in_turns({"whole": partial(whole.run, {"x": x}), "streamed": partial(streamed.run, {"x": x})}, 9)
        report("512 MiB of weights, 256 rows, with no limit", 1e3 * times["whole"], unit=" ms")
        report("under a limit of 128 MiB, over that", times["streamed"] / times["whole"], at_most=1.5)
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        x, expected = write(folder, 256)
        np.save(Path(folder, "x.npy"), x[:4])
        found = json.loads(subprocess.check_output([sys.executable, "-m", __name__, folder, device]))
        check("a model of 4 GiB", np.load(Path(folder, "y.npy")), expected, 1e-2)
        report("4 GiB of weights under 512 MiB: the first run", found["first"], unit=" s")
        report("a later one, of 4 rows", found["later"], unit=" s")
        report("the process's anonymous memory at its highest", found["anonymous"] / MIB, at_most=1024, unit=" MiB")


def _run_large(folder, device):
    """Memory that is shared but has no file, as a software driver's is, counts as anonymous."""
    highest = [0]

    def watch():
        while True:
            lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
            highest[0] = max(highest[0], sum(int(x[1]) << 10 for x in lines if x[0] in ("RssAnon:", "RssShmem:")))
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    graph, feeds = lahar.load(Path(folder, "model.onnx")), {"x": np.load(Path(folder, "x.npy"))}
    with lahar.Runner(graph, device, memory_limit=512 * MIB, stream_weights=True) as runner:
        first = seconds(lambda: np.save(Path(folder, "y.npy"), runner.run(feeds)["y"]))
        print(json.dumps({"first": first, "later": seconds(partial(runner.run, feeds)), "anonymous": highest[0]}))


if __name__ == "__main__":
    _run_large(*sys.argv[1:])
