"""The NumPy worker: the primitives' own evaluations, in a thread."""

import time
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import psutil
import trio

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.primitives import Array
from lahar.graphs.target import HOST
from lahar.graphs.values import Value, evaluate
from lahar.workers.crew import Crew
from lahar.workers.memory import Block
from lahar.workers.segments import BlockName, Evaluation, Region, Segment, Span, Transfer


def host_budget() -> int:
    return int(psutil.virtual_memory().total * 0.8)


class HostCrew(Crew):
    name, target, resident = "host", HOST, True

    def __init__(self, workers: int | None) -> None:
        self.workers, self.budget = workers or 2, host_budget()
        self._threads = trio.CapacityLimiter(self.workers)
        self._idle = list(reversed(range(self.workers)))

    def allocate(self, size: int, staging: bool) -> Block:
        try:
            return Block(size, staging, mapped=np.empty(size, np.uint8))
        except MemoryError as error:
            raise OutOfMemoryError(f"the host is out of memory: {error}") from None

    def free(self, block: Block) -> None:
        block.free()

    async def execute(
        self, segments: Sequence[Segment], blocks: Mapping[BlockName, Block], key: Hashable = None
    ) -> list[Span]:
        return [await trio.to_thread.run_sync(self._work, each, blocks, limiter=self._threads) for each in segments]

    def _work(self, segment: Segment, blocks: Mapping[BlockName, Block]) -> Span:
        worker, start = self._idle.pop(), time.perf_counter()
        try:
            _run(segment, blocks)
            return Span(worker, start, time.perf_counter())
        finally:
            self._idle.append(worker)


def _run(segment: Segment, blocks: Mapping[BlockName, Block]) -> None:
    for command in segment.commands:
        if isinstance(command, Transfer):
            source, destination = (blocks[r.block].array(r.offset, (r.size,), np.dtype(np.uint8)) for r in command)
            destination[...] = source
        else:
            assert isinstance(command, Evaluation)
            _evaluate(command, blocks)


def _evaluate(command: Evaluation, blocks: Mapping[BlockName, Block]) -> None:
    def array(value: Value, region: Region) -> Array:
        return blocks[region.block].array(region.offset, command.sizes.shape(value.shape), value.dtype)

    step = command.step
    given = {value: array(value, region) for value, region in zip(step.operands, command.reads, strict=True)}
    array(step.result, command.result)[...] = evaluate(step.result, command.sizes, given)
