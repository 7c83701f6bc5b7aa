"""Runs a plan one step at a time, for the observers that look at each step's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import trio

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import Layer
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value
from lahar.scheduler.diagnostics.agreement import disagreement
from lahar.scheduler.memory import copying
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.planning.plan import Phase
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.executor import ObservedStage
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import BlockName, Command, single_command_segment


@dataclass(frozen=True)
class PausedRun:
    """A plan between two of its steps."""

    backend: Backend
    observed: ObservedStage
    blocks: Mapping[BlockName, Block]
    staging: Sequence[Block]

    async def execute(self, commands: Iterable[Command]) -> None:
        await self.backend.execute([single_command_segment(command) for command in commands], self.blocks)

    async def check_step(self, step: Step, commands: Sequence[Command]) -> str | None:
        """Runs commands that compute a step, and says how the result differs from the host's, if it does.

        The host starts from the device's own tensors, so errors do not add up along the graph. It takes weights from
        the graph, so a bad upload shows at the first step that reads it.
        """
        operands = {x: await self._read(x) for x in step.operands if not x.folded}
        for x in () if step.overwrites else step.results:
            block, offset, size = self.observed.plan.placement.regions[x]
            # What an earlier kernel left there must not pass for an answer.
            await copying.write(self.backend, np.full(size, 0xFF, np.uint8), self.blocks[block], offset, *self.staging)
        await self.execute(commands)
        results = [await self._read(x) for x in step.results]
        return await trio.to_thread.run_sync(disagreement, step, self.observed.sizes, operands, *results)

    async def _read(self, x: Value) -> Array:
        observed, sizes = self.observed, self.observed.sizes
        layout, region = observed.planner.program.layouts[x], observed.plan.placement.regions[x]
        stored = np.empty([sizes(layout.extents[axis]) for axis in layout.order], x.dtype)
        await copying.read(self.backend, stored, self.blocks[region.block], region.offset, *self.staging)
        return np.asarray(stored.transpose(np.argsort(layout.order))[*map(slice, sizes.shape(x.shape))])


class Stepper(ABC):
    """An observer that runs the model one step at a time, and hands each step to `take`."""

    def __init__(self, executable: Executable) -> None:
        if not executable.backend.target.runs_kernels:
            raise InputError("this compares a Vulkan device's kernels with the host, but would run on the host itself")
        self._backend, self._memory = executable.backend, executable.memory
        self.steps = 0
        """How many steps are done. The host's layers count, so that steps have the numbers that a profile gives them.
        """

    @abstractmethod
    async def run_step(self, paused: PausedRun, step: Step, commands: Sequence[Command]) -> None:
        """Executes one step, and does with it whatever the subclass is for."""

    async def execute(self, observed: ObservedStage, phase: Phase, blocks: Mapping[BlockName, Block]) -> None:
        plan, lease = observed.plan, Lease("a run in single steps")
        largest = max((region.size for x, region in plan.placement.regions.items() if not x.folded), default=1)
        try:
            staging = [self._memory.take(lease, need) for need in copying.staging_for(largest, self._backend.target)]
            paused = PausedRun(self._backend, observed, blocks, staging)
            await paused.execute(plan.uploads if phase is plan.phases[0] else ())
            for step in phase.steps:
                await self.run_step(paused, step, plan.steps[step])
                self.steps += 1
            await paused.execute(plan.downloads if phase is plan.phases[-1] else ())
        finally:
            self._memory.release(lease)

    def host_layer(self, layer: Layer, start: float, end: float) -> None:
        self.steps += 1
