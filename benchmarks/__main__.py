"""Runs the benchmarks, or those that are named, on the best device. What they print is also the report."""

import argparse
import os
import platform
import sys
from contextlib import redirect_stdout
from importlib import import_module
from types import SimpleNamespace

from benchmarks.timing import Unavailable
from lahar.workers import discovery

PARTS = ["latency", "pytorch", "planning", "streaming", "serving", "decoding", "overheads", "startup", "drivers"]

parser = argparse.ArgumentParser("./dev bench")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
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
        print(f"{best.name}, {best.driver}, {os.cpu_count()} cores, {platform.platform()}\n{best.target}")
        for name in arguments.parts or PARTS:
            try:
                figures = (part := import_module(f"benchmarks.{name}")).measure("vulkan")
                if name == "latency" and arguments.plot:
                    part.plot(figures, f"{best.driver}, fp32, batch 1", arguments.plot)
            except (ModuleNotFoundError, Unavailable) as reason:
                print(f"{name} is left out: {reason}")
print(f"The report is in {arguments.report}.")
