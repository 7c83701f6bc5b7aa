"""`./dev vendors`: what the vendors' own compilers say of Lahar's kernels. It fails if one that is kept spills."""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.timing import Unavailable
from benchmarks.vendor_drivers import GPUS, compiled, hot_loops, under, workloads
from lahar.workers.vulkan.statistics import SPILLS, spills

QUICK = "rx7900", "irisxe", "m1"

COLUMNS = (
    *("VGPRs", "Number of GPRs", "Registers used", "GPRs", "Max live registers"),
    *("Subgroups per SIMD", "Max warps/SM", "Max Waves Per Core", "Threads", "Max dispatch width"),
    *("Spilled SGPRs", *SPILLS),
)
"""Each driver's own names for registers, for occupancy and for spills."""


def summarize(gpu, rows):
    """Prints the range of each statistic for each kernel generator, and gives the kernels that still spill."""
    kept = [row for row in rows if row["kept"]]
    columns = [name for name in COLUMNS if name in kept[0]["said"]]
    if not set(columns) & set(SPILLS):
        sys.exit(f"{gpu}'s driver has no statistic that is known to count spills: {list(kept[0]['said'])}")
    print(f"\n{gpu:<24}{'kernels':>8}{''.join(f'{name:>20}' for name in columns)}")
    for generator in sorted({row["name"].split()[0] for row in kept}):
        own = [row["said"] for row in kept if row["name"].split()[0] == generator]
        ranges = (" to ".join(dict.fromkeys(f"{f(x[name] for x in own):g}" for f in (min, max))) for name in columns)
        print(f"  {generator:<22}{len(own):>8}{''.join(f'{text:>20}' for text in ranges)}")
    spilling = [row for row in rows if spills(row["said"])]
    for row in spilling:
        fate = "SPILLS" if row["kept"] else "is replaced, since it spills"
        print(f"  {row['name']} {fate} {spills(row['said'])}: {row['place']}")
    return [row for row in spilling if row["kept"]]


def show_loops(gpus, quick):
    """A quick run installs no llama.cpp, and a full one goes on if that cannot be had."""
    for gpu in filter(hot_loops.GPUS.__contains__, gpus):
        try:
            hot_loops.measure(gpu, 1 if quick else None, beside_ggml=not quick)
        except Unavailable as reason:
            print(f"  Without ggml, since {reason}")
            hot_loops.measure(gpu, beside_ggml=False)


def main():
    parser = argparse.ArgumentParser("./dev vendors")
    parser.add_argument("gpus", nargs="*", help=f"any of {', '.join(GPUS)}")
    parser.add_argument("--quick", action="store_true", help=f"only the built-in graphs, on {', '.join(QUICK)}")
    parser.add_argument("--loops", action="store_true", help="only the hot loops, beside ggml's")
    parser.add_argument("--json", metavar="FILE", type=Path, help="every statistic of every kernel")
    arguments = parser.parse_args()
    if unknown := set(arguments.gpus) - set(GPUS):
        parser.error(f"there is no GPU {unknown.pop()!r}")
    gpus, results, spilling = arguments.gpus or (QUICK if arguments.quick else GPUS), {}, []
    if arguments.loops:
        show_loops(gpus, arguments.quick)
        return
    under("rx7900", "true")  # The drivers are fetched once, before there are threads.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        workloads.write_samples(folder)
        if not arguments.quick:
            workloads.write_prompts(folder)
            workloads.write_models(folder)
            workloads.write_tests(folder)
        for gpu, process in zip(gpus, pool.map(lambda gpu: compiled(gpu, folder, "fp32", "fp16"), gpus), strict=True):
            results[gpu] = json.loads(process.stdout)
            spilling += summarize(gpu, results[gpu])
    show_loops(gpus, arguments.quick)
    if arguments.json:
        arguments.json.write_text(json.dumps(results), encoding="utf-8")
    if spilling:
        sys.exit(f"{len(spilling)} kernels spill")


if __name__ == "__main__":
    try:
        main()
    except Unavailable as reason:
        sys.exit(str(reason))
