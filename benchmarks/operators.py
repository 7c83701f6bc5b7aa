"""Each operator that is not elementwise, at a realistic size and at ten times it, beside onnxruntime's CPU path.

Times are of warm runs, upload and readback included. Memory is the engine's peak on the device, weights included. The
first result is timed from the ONNX model, with every kernel still to compile.
"""

import os
import tempfile
import time
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import onnxruntime

import lahar
from benchmarks.operator_cases import CASES
from benchmarks.timing import check, in_turns, seconds

FACTOR = 10
SLOWER, GRACE_SECONDS, LARGER = 20, 1e-3, 10
GROWTH_SLACK = 2
"""A job that outgrows the CPU's caches may take this much longer for each element, and still be linear."""


class Row(NamedTuple):
    seconds: float
    peer_seconds: float
    peak_bytes: int
    job_bytes: int
    """Of the inputs, weights and outputs."""
    first_seconds: float

    def misses(self, smaller):
        found = {
            "time": self.seconds > SLOWER * self.peer_seconds + GRACE_SECONDS,
            "memory": self.peak_bytes > LARGER * self.job_bytes,
        }
        if smaller:
            # onnxruntime's growth stands for the job's where that is not linear, as a sort's is not.
            growth = max(FACTOR, self.peer_seconds / smaller.peer_seconds)
            found["growth"] = self.seconds / smaller.seconds > GROWTH_SLACK * growth
        return [name for name, missed in found.items() if missed]

    def __str__(self):
        return (
            f"{self.seconds * 1e3:,.1f} | {self.peer_seconds * 1e3:,.2f} | {self.seconds / self.peer_seconds:.1f}× | "
            f"{self.peak_bytes / 2**20:,.1f} | {self.peak_bytes / self.job_bytes:.1f}× | {self.first_seconds:.2f}"
        )


def measure(device, only=""):
    names = [name for name in CASES if only.lower() in name.lower()]
    if not names:
        raise SystemExit(f"no operator's name contains {only!r}")
    print("| Operator | Size | Lahar, ms | onnxruntime, ms | Ratio | Peak, MiB | Over I/O | First result, s | Missed |")
    print("|---" * 9 + "|")
    missed = 0
    for name in names:
        smaller = None
        for factor in (1, FACTOR):
            row = race(name, *CASES[name](factor), device)
            misses, smaller = row.misses(smaller), row
            missed += bool(misses)
            print(f"| {name} | {factor}× | {row} | {', '.join(misses).upper()} |", flush=True)
    print(
        f"{missed} of {2 * len(names)} rows miss a target: {SLOWER}× onnxruntime's time plus a millisecond, "
        f"{LARGER}× the inputs and outputs in memory, or growth in proportion to the job."
    )


def race(name, model, feeds, device):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # It would spin through the next turn.
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    expected = session.run(None, feeds)

    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "LAHAR_CACHE"), empty)
        with patch.dict(os.environ, caches):
            start = time.perf_counter()
            with lahar.Runner(lahar.load(model), device) as runner:
                answers = runner.run(feeds)
                first = time.perf_counter() - start
                for answer, wanted in zip(answers.values(), expected, strict=True):
                    check_answer(name, answer, wanted)
                contenders = {"Lahar": lambda: runner.run(feeds), "onnxruntime": lambda: session.run(None, feeds)}
                once = sum(map(seconds, contenders.values()))
                times = in_turns(contenders, rounds=9 if once < 0.03 else 3 if once < 1 else 1)
                peak = runner.memory().device_peak

    weights = sum(len(weight.raw_data) for weight in model.graph.initializer)
    return Row(*times.values(), peak, weights + sum(x.nbytes for x in (*feeds.values(), *expected)), first)


def check_answer(name, answer, expected):
    """Integers must be equal, except that bytes, which are rounded from floats, may differ by one."""
    if (answer.shape, answer.dtype) != (expected.shape, expected.dtype):
        raise SystemExit(f"{name} is wrong: it gives {answer.dtype} {answer.shape}, not {expected.shape}")
    if expected.dtype.kind == "f":
        check(name, answer, expected)
    elif np.abs(answer.astype(np.int64) - expected).max() > (expected.dtype == np.uint8):
        raise SystemExit(f"{name} is wrong: its integers differ")
