"""Runs the benchmarks, or those that are named."""

import argparse
import os

from benchmarks import decoding, drivers, latency, overheads, planning, serving, startup, streaming
from lahar.workers import discovery

PARTS = {
    part.__name__.split(".")[-1]: part
    for part in (latency, planning, streaming, serving, decoding, overheads, startup, drivers)
}

parser = argparse.ArgumentParser("./dev bench")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
parser.add_argument("--plot", metavar="FILE", help="draw the latencies")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no benchmark {unknown.pop()!r}")

with discovery.instance() as instance:
    best = discovery.adapters(instance)[0]
print(f"{best.name}, {best.driver}, {os.cpu_count()} cores")
for name in arguments.parts or PARTS:
    figures = PARTS[name].measure("vulkan")
    if name == "latency" and arguments.plot:
        latency.plot(figures, f"{best.driver}, fp32, batch 1", arguments.plot)
