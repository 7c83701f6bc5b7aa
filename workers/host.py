"""The host backend, which runs the primitives' NumPy evaluations in threads."""

import os
import time
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import trio

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.sizes import NO_SIZES, Sizes
from lahar.graphs.ir.target import HOST
from lahar.graphs.ir.values import Value, evaluate
from lahar.workers.backend import Allocation, Backend, Block
from lahar.workers.commands import BlockName, Evaluation, Region, Segment, Span, Transfer
from lahar.workers.eager import ensure_task


def host_budget() -> int:
    """Returns 80% of the machine's memory. psutil is slow to import, so it is used only where there is no sysconf."""
    if hasattr(os, "sysconf"):
        return int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 0.8)
    import psutil

    return int(psutil.virtual_memory().total * 0.8)


class HostBackend(Backend):
    name, target, in_process_memory, place = "host", HOST, True, "host"

    def __init__(self, workers: int | None) -> None:
        self.workers, self.budget = workers or 2, host_budget()
        self._threads = trio.CapacityLimiter(self.workers)
        self._idle = list(reversed(range(self.workers)))

    def allocate(self, size: int, staging: bool) -> Allocation:
        try:
            return Allocation(size, staging, np.empty(size, np.uint8))
        except MemoryError as error:
            raise OutOfMemoryError(f"the host is out of memory: {error}") from None

    def free(self, allocation: Allocation) -> None:
        allocation.mapped = None

    async def execute(
        self,
        segments: Sequence[Segment],
        blocks: Mapping[BlockName, Block],
        key: Hashable = None,
        sizes: Sequence[Sizes] = (NO_SIZES,),
    ) -> list[Span]:
        assert len(sizes) == 1, "the host's plans are for exact sizes, which their commands hold"
        await ensure_task()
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
    for result, region in zip(step.results, command.writes, strict=True):
        array(result, region)[...] = evaluate(result, command.sizes, given)
