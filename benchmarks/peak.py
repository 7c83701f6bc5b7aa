"""How fast the device can multiply and add at all, and how much of that a model needs."""

from contextlib import contextmanager
from functools import partial

import numpy as np

from benchmarks.plans import planning_with
from lahar.graphs.ir.primitives import MatMul
from lahar.scheduler.planning.planner import Planner
from lahar.shaders.codegen.tensors import Tensors
from lahar.shaders.kernel import Kernel
from lahar.shaders.spirv.assembler import F32, Glsl
from lahar.shaders.spirv.language import Builder
from lahar.workers.commands import Dispatch, Region, Segment

SUMS, UNROLL, TURNS = 12, 64, 64


def multiply_adds(runner):
    """A function that keeps the runner's device busy with nothing else, and its floating-point operations."""
    backend = runner._thread.engine._devices[0].backend
    lanes, groups = (backend.target.subgroup, 4096) if backend.target.family == "software" else (128, 16384)
    k = Builder(backend.target, groups, lanes)
    tensors = Tensors(k, [(F32, lanes)] * 2, {})
    x = tensors.load(1, k.lane)
    cells = [k.cell(x + number) for number in range(SUMS)]
    with k.loop(TURNS):
        sums = [cell.get() for cell in cells]
        for _ in range(UNROLL):
            # Each sum takes another as a factor. Independent chains would be compiled one after the other.
            for i in range(SUMS):
                sums[i] = sums[(i + 1) % SUMS].call(Glsl.Fma, x, sums[i])
        for cell, total in zip(cells, sums, strict=True):
            cell.set(total)
    tensors.store([(k.lane, sum(cell.get() for cell in cells), None)], padded=False)

    kernel = Kernel("peak", k.module.assemble(lanes), tuple(tensors.slots), (), (), groups, lanes, 1, k.subgroup)
    regions = tuple(Region(("tensor", 0), 1024 * slot.tensor, 1024) for slot in kernel.slots)
    segments = [Segment((Dispatch(kernel, regions, (0,) * len(k.parameters), groups),))]
    memory = runner.upload(np.full(512, 0.5, np.float32))

    def run():
        runner._thread.wait(partial(backend.execute, segments, {("tensor", 0): memory._block}, key=kernel))

    return run, 2 * SUMS * UNROLL * TURNS * lanes * groups


@contextmanager
def counting_matmuls():
    """Gives a list of the floating-point operations in each matrix product and convolution that is planned."""
    counts, plan = [], Planner.plan

    def counted(planner, sizes, *rest):
        products = [
            step.core
            for step in planner.program.steps
            if step.core is not None and isinstance(step.core.primitive, MatMul)
        ]
        counts.extend(2 * sizes(x.count * x.inputs[0].shape[-1]) for x in products)
        return plan(planner, sizes, *rest)

    with planning_with(counted):
        yield counts
