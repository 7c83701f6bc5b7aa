"""Runs a plan one step at a time, for those who look at each step's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import trio

from lahar.graphs.errors import InputError
from lahar.graphs.graph import Layer
from lahar.graphs.primitives import Array
from lahar.graphs.steps import Step
from lahar.graphs.values import Value
from lahar.scheduler import copying
from lahar.scheduler.agreement import disagreement
from lahar.scheduler.budget import Holder
from lahar.scheduler.compiler import Prepared
from lahar.scheduler.execution import Means
from lahar.workers.crew import Crew
from lahar.workers.memory import Block
from lahar.workers.segments import BlockName, Command, alone


@dataclass(frozen=True)
class Paused:
    """A plan between two of its steps."""

    crew: Crew
    prepared: Prepared
    blocks: Mapping[BlockName, Block]
    staging: Sequence[Block]

    async def execute(self, commands: Iterable[Command]) -> None:
        await self.crew.execute([alone(command) for command in commands], self.blocks)

    async def fault(self, step: Step, commands: Sequence[Command]) -> str | None:
        """Runs commands that compute a step, and says how the result differs from the host's, if it does.

        The host starts from the device's own tensors, so errors do not add up along the graph. It takes weights from
        the graph, so a bad upload shows at the first step that reads it.
        """
        operands = {x: await self._read(x) for x in step.operands if not x.folded}
        block, offset, size = self.prepared.plan._parts.tensors[step.result]
        # What an earlier kernel left there must not pass for an answer.
        await copying.write(self.crew, np.full(size, 0xFF, np.uint8), self.blocks[block], offset, *self.staging)
        await self.execute(commands)
        result = await self._read(step.result)
        return await trio.to_thread.run_sync(disagreement, step, self.prepared.sizes, operands, result)

    async def _read(self, x: Value) -> Array:
        prepared, sizes = self.prepared, self.prepared.sizes
        layout, region = prepared.planner.program.layouts[x], prepared.plan._parts.tensors[x]
        stored = np.empty([sizes(layout.extents[axis]) for axis in layout.order], x.dtype)
        await copying.read(self.crew, stored, self.blocks[region.block], region.offset, *self.staging)
        return np.asarray(stored.transpose(np.argsort(layout.order))[*map(slice, sizes.shape(x.shape))])


class Stepper(ABC):
    def __init__(self, means: Means) -> None:
        if means.crew.target.family == "host":
            raise InputError("this compares a Vulkan device's kernels with the host, but would run on the host itself")
        self._crew, self._pool = means.crew, means.pool
        self.steps = 0
        """How many are done. The host's layers count, so that steps have the numbers that a profile gives them."""

    @abstractmethod
    async def take(self, paused: Paused, step: Step, commands: Sequence[Command]) -> None:
        """It must leave the step's result in place."""

    async def carry_out(self, prepared: Prepared, blocks: Mapping[BlockName, Block]) -> None:
        parts, holder = prepared.plan._parts, Holder("a run in single steps")
        largest = max((region.size for x, region in parts.tensors.items() if not x.folded), default=1)
        try:
            staging = [self._pool.take(holder, need) for need in copying.staging_for(largest, self._crew.target)]
            paused = Paused(self._crew, prepared, blocks, staging)
            await paused.execute(parts.uploads)
            for step, commands in zip(prepared.planner.schedule.steps, parts.steps, strict=True):
                await self.take(paused, step, commands)
                self.steps += 1
            await paused.execute(parts.downloads)
        finally:
            self._pool.let_go(holder)

    def evaluated(self, layer: Layer, start: float, end: float) -> None:
        self.steps += 1
