"""Runs a plan a step at a time, and compares each step's result with the host's."""

from collections.abc import Iterable, Mapping

import numpy as np
import trio

from lahar.graphs.errors import DeviceError, InputError
from lahar.graphs.graph import Layer
from lahar.graphs.primitives import Array
from lahar.graphs.values import Value
from lahar.scheduler import copying
from lahar.scheduler.agreement import disagreement
from lahar.scheduler.budget import Holder
from lahar.scheduler.compiler import Prepared
from lahar.scheduler.execution import Means
from lahar.workers.memory import Block
from lahar.workers.segments import BlockName, Command, Dispatch, alone


class Checker:
    """The host starts each step from the device's own tensors, so errors do not add up along the graph.

    It takes weights from the graph, so a bad upload shows at the first step that reads it.
    """

    def __init__(self, means: Means) -> None:
        if means.crew.target.family == "host":
            raise InputError("a check compares a Vulkan device with the host, but this would run on the host itself")
        self._crew, self._pool = means.crew, means.pool
        self.agreed = 0

    async def carry_out(self, prepared: Prepared, blocks: Mapping[BlockName, Block]) -> None:
        parts, holder = prepared.plan._parts, Holder("a check")
        largest = max((region.size for x, region in parts.tensors.items() if not x.folded), default=1)

        async def execute(commands: Iterable[Command]) -> None:
            await self._crew.execute([alone(command) for command in commands], blocks)

        async def read(x: Value) -> Array:
            layout, region = prepared.planner.program.layouts[x], parts.tensors[x]
            stored = np.empty([prepared.sizes(layout.extents[axis]) for axis in layout.order], x.dtype)
            await copying.read(self._crew, stored, blocks[region.block], region.offset, *staging)
            return np.asarray(stored.transpose(np.argsort(layout.order))[*map(slice, prepared.sizes.shape(x.shape))])

        try:
            staging = [self._pool.take(holder, need) for need in copying.staging_for(largest, self._crew.target)]
            await execute(parts.uploads)
            for step, commands in zip(prepared.planner.schedule.steps, parts.steps, strict=True):
                operands = {x: await read(x) for x in step.operands if not x.folded}
                await execute(commands)
                result = await read(step.result)
                if difference := await trio.to_thread.run_sync(disagreement, step, prepared.sizes, operands, result):
                    assert isinstance(commands[0], Dispatch)
                    raise DeviceError(
                        f"step {self.agreed} (kernel {commands[0].kernel.name}, for {', '.join(map(repr, step.layers))}"
                        f") is the first that differs from the host: {difference}. "
                        f"The device is {self._crew.name}. Try a newer driver, or another device."
                    )
                self.agreed += 1
            await execute(parts.downloads)
        finally:
            self._pool.let_go(holder)

    def evaluated(self, layer: Layer, start: float, end: float) -> None:
        """The host agrees with itself. It counts, so that steps have the numbers that a profile gives them."""
        self.agreed += 1
