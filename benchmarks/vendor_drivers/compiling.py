"""Runs on one vendor's driver. It compiles the kernels for a folder of workloads, and prints the statistics as JSON."""

import json
import pickle
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from lahar.graphs.errors import LaharError
from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.passes.program import compile_program
from lahar.graphs.tracing.tracer import trace
from lahar.shaders.launch import Kernels
from lahar.workers.vulkan.backend import VulkanBackend


def picks(backend, precision, stage, shapes, feeds, dtypes):
    """The kernels whose estimated costs are least, and those that a plan has once it knows of their spills."""
    target = replace(backend.target, precision=precision)
    program = compile_program(trace(stage, shapes, feeds, dtypes, target), target)
    kernels, bucket = Kernels(program.layouts, target), Bucket.of(program.guarded.bind(shapes, feeds))
    steps, rounds = {kernels.signature(step): step for step in program.steps}.values(), []
    while not rounds or kernels.learn_spills(backend.spills):
        launches = [(step, kernels.launches(step, bucket, kernels.choose(step, bucket), 1)) for step in steps]
        rounds.append({own[0].kernel: step.result.layer for step, own in launches if own})
    return rounds[0], rounds[-1]


def main(folder, *precisions):
    rows = {}
    with ExitStack() as owner:
        backend = VulkanBackend(owner, "vulkan", 1, 1)
        for path in sorted(Path(folder).iterdir()):
            for precision in precisions:
                try:
                    first, last = picks(backend, precision, *pickle.loads(path.read_bytes()))
                except LaharError:
                    if not path.name.startswith("tests"):  # Some tests are of graphs that must be refused.
                        raise
                    continue
                for kernel, said in backend.pipelines.statistics(layers := first | last).items():
                    place = f"{path.name.rpartition(' ')[0]}, {precision}, {layers[kernel]}"
                    row = {"name": kernel.name, "place": place, "first": kernel in first, "kept": kernel in last}
                    rows.setdefault(kernel.spirv, row | {"said": said})
    print(json.dumps(list(rows.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
