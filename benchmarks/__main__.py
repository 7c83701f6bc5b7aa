"""Runs the benchmarks, or those that are named, on the best device. What they print is also the report."""

import argparse
import os
import platform
import sys
from contextlib import redirect_stdout
from importlib import import_module
from types import SimpleNamespace

from benchmarks.timing import Unavailable, processor
from lahar.workers.vulkan import discovery

PARTS = [
    "latency",
    "host",
    "torch",
    "pytorch",
    "planning",
    "streaming",
    "budget",
    "serving",
    "decoding",
    "masks",
    "fp16_sums",
    "text",
    "exported_decoders",
    "architectures",
    "scheduling",
    "weights",
    "overheads",
    "operators",
    "startup",
    "drivers",
]
MODULES = {"torch": "torch_compile"}
"""A file named `torch.py` would hide PyTorch from the scripts beside it."""

parser = argparse.ArgumentParser("./dev bench")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
parser.add_argument(
    "--only", metavar="TEXT", default="", help="the operators, or the sections of startup, whose names contain this"
)
parser.add_argument("--plot", metavar="FILE", help="draw the latencies")
parser.add_argument("--report", metavar="FILE", default="benchmark-report.txt", help="by default %(default)s")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no benchmark {unknown.pop()!r}")

with discovery.instance() as instance:
    best = discovery.adapters(instance)[0]
with open(arguments.report, "w", buffering=1, encoding="utf-8") as report:
    terminal = sys.stdout
    with redirect_stdout(
        SimpleNamespace(write=lambda text: (report.write(text), terminal.write(text)), flush=terminal.flush)
    ):
        print(
            f"{best.name}, {best.driver}, {os.cpu_count()} cores of {processor()}, {platform.platform()}\n{best.target}"
        )
        for name in arguments.parts or PARTS:
            try:
                part = import_module(f"benchmarks.{MODULES.get(name, name)}")
                figures = part.measure("vulkan", *[arguments.only] * (name in ("operators", "startup")))
                if name == "latency" and arguments.plot:
                    part.plot(figures, f"{best.driver}, fp32, batch 1", arguments.plot)
            except (ModuleNotFoundError, Unavailable) as reason:
                print(f"{name} is left out: {reason}")
print(f"The report is in {arguments.report}.")
