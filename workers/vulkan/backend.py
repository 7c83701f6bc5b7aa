"""The Vulkan backend: a device, its queue workers, and the recordings that they replay."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import trio

from lahar.graphs.errors import DeviceLostError
from lahar.graphs.ir.sizes import NO_SIZES, Sizes
from lahar.shaders.kernel import Kernel
from lahar.workers.backend import Allocation, Backend, Block
from lahar.workers.commands import BlockName, Dispatch, Segment, Span
from lahar.workers.eager import apply_or_journal, ensure_task
from lahar.workers.eviction import PER_STAGE, victims
from lahar.workers.host import host_budget
from lahar.workers.vulkan import memory, statistics, timestamps
from lahar.workers.vulkan.device import open_device, queues_for
from lahar.workers.vulkan.pipelines import Pipelines
from lahar.workers.vulkan.precompiling import Precompiler
from lahar.workers.vulkan.queue_worker import IN_FLIGHT, QueueWorker, Ticket
from lahar.workers.vulkan.recording import Recording, record
from lahar.workers.vulkan.size_table import TableMemory
from lahar.workers.vulkan.vendors import is_lavapipe

MOST_RECORDINGS = 64

_RUNS = attrgetter("runs")

_Key = tuple[Hashable, tuple[Block, ...], tuple[int, ...], int]
"""What a recording is for: the work, its blocks, its queues' families, and the number of copies."""


class VulkanBackend(Backend):
    """One open Vulkan device. Closing `owner` destroys it. Its `queue_workers` must be serving before any work."""

    place = "device"

    def __init__(self, owner: ExitStack, device: str | int, workers: int | None, branches: int) -> None:
        """By default there is a worker for each queue that is opened: enough for `branches`, if the device has them."""
        self._device = owner.enter_context(open_device(device, queues_for(workers, branches)))
        adapter, queues = self._device.adapter, self._device.queues
        self.name, self.target, self.workers = adapter.name, adapter.target, workers or len(queues)
        self.in_process_memory = adapter.kind != "discrete"
        self.budget = host_budget() if adapter.kind == "software" else adapter.budget
        self.queue_workers = [QueueWorker(self._device, n, queues[n % len(queues)], owner) for n in range(self.workers)]
        self._clocks = timestamps.clocks(self._device)
        self._tables = TableMemory(self._device, owner.enter_context(ExitStack()))
        self.pipelines = Pipelines(self._device, owner)
        self._precompiler = Precompiler(
            self._device, self.pipelines, self._tables, owner, dispatches=is_lavapipe(adapter)
        )
        self._recordings: dict[_Key, Recording] = {}
        """The recordings that no run is using."""
        self._coherent = True
        """Whether all memory so far needs no flushing."""
        owner.callback(self._forget_all)

    @property
    def lost(self) -> bool:
        return self._device.lost is not None

    def allocate(self, size: int, staging: bool) -> Allocation:
        self._device.check()
        allocation = memory.allocate(self._device, size, staging)
        self._coherent &= allocation.coherent
        return allocation

    def free(self, allocation: Allocation) -> None:
        assert isinstance(allocation, memory.VulkanAllocation)
        for key in [key for key in self._recordings if any(block.allocation is allocation for block in key[1])]:
            self._recordings.pop(key).owner.close()
        allocation.free()

    async def execute(
        self,
        segments: Sequence[Segment],
        blocks: Mapping[BlockName, Block],
        key: Hashable = None,
        sizes: Sequence[Sizes] = (NO_SIZES,),
    ) -> list[Span]:
        """Finds or makes the recording, writes the sizes to its table, and has the workers submit it."""
        self._device.check()
        if not segments:
            return []
        first, used = segments[0], tuple(blocks.values())
        workers, families = _idlest(self.queue_workers, segments)
        copies = 1
        if len(sizes) > 1 and len(segments) == 1:  # A loop. Powers of two let loops of similar length share recordings.
            copies = min(first.repeats, 1 << (len(sizes) - 1).bit_length())
        recording = self._recordings.get(entry := (key, used, families, copies))
        apply_or_journal(self._begin_use, workers, entry)
        try:
            if not recording:
                await ensure_task()
                recording = await trio.to_thread.run_sync(self._record, segments, blocks, families, copies)
            if not self._coherent:
                memory.synchronize(self._device, used, "Flush")
            if len(segments) == len(sizes) == 1:
                recording.table.fill(sizes[0], 0)
                spans = [await workers[-1].perform(recording.buffers[0], brief=first.brief)]
            else:
                for start in range(0, len(sizes), copies):
                    spans = await _replay(segments, recording.filled(sizes[start : start + copies]), workers)
            if not self._coherent:
                memory.synchronize(self._device, used, "Invalidate")
            return spans
        except DeviceLostError as error:
            self._device.lose(error)
            raise
        finally:
            apply_or_journal(self._end_use, workers, entry, recording)

    def spills(self, kernels: Sequence[Kernel]) -> dict[Kernel, int]:
        return {kernel: statistics.spills(reported) for kernel, reported in self.pipelines.statistics(kernels).items()}

    def precompile(self, kernel: Kernel) -> None:
        self._precompiler.offer(kernel, busy=any(map(_RUNS, self.queue_workers)))

    async def compile_kernels(self, kernels: Sequence[Kernel]) -> None:
        await ensure_task()
        await trio.to_thread.run_sync(self._precompiler.prepare, dict.fromkeys(kernels))

    def drain(self) -> None:
        self._device.drain()

    async def measure(self, segments: Sequence[Segment], blocks: Mapping[BlockName, Block]) -> list[Span]:
        """Times each command with timestamp queries, or on the host if the queues have no clocks."""
        self._device.check()
        timed = [worker for worker in self.queue_workers if worker.queue.family in self._clocks]
        if not segments or len(timed) < _queues(segments):
            return await super().measure(segments, blocks)
        workers, families = _idlest(timed, segments)
        self._begin_use(workers)
        try:
            recording = await trio.to_thread.run_sync(partial(self._record, segments, blocks, families, timed=True))
            with recording.owner:
                memory.synchronize(self._device, blocks.values(), "Flush")
                seen = await _replay(segments, recording.filled([NO_SIZES]), workers)
                memory.synchronize(self._device, blocks.values(), "Invalidate")
                stamps = [own.read() for own in recording.stamps]
        except DeviceLostError as error:
            self._device.lose(error)
            raise
        finally:
            self._end_use(workers)

        # Vulkan promises that stamps can be compared only within one queue.
        spans: dict[int, list[Span]] = {}
        for queue in {worker.queue for worker in workers}:
            if own := [place for place, segment in enumerate(segments) if workers[segment.queue].queue is queue]:
                clock = self._clocks[queue.family]
                spans.update(zip(own, clock.spans([stamps[i] for i in own], [seen[i] for i in own]), strict=True))
        return [span for place in sorted(spans) for span in spans[place]]

    def _record(
        self,
        segments: Sequence[Segment],
        blocks: Mapping[BlockName, Block],
        families: Sequence[int],
        copies: int = 1,
        *,
        timed: bool = False,
    ) -> Recording:
        commands = (command for segment in segments for command in segment.commands)
        self._precompiler.finish({command.kernel for command in commands if isinstance(command, Dispatch)})
        return record(self._device, self.pipelines, self._tables, segments, blocks, families, copies, timed=timed)

    def _begin_use(self, workers: Sequence[QueueWorker], key: _Key | None = None) -> None:
        """Counts a run on each of these workers, and takes its recording out of the cache, so no other run uses it."""
        for worker in workers:
            worker.runs += 1
        if key:
            self._recordings.pop(key, None)

    def _end_use(self, workers: Sequence[QueueWorker], key: _Key | None = None, used: Recording | None = None) -> None:
        """Undoes `_begin_use`, and caches the run's recording. One with no key, or a duplicate, is destroyed."""
        for worker in workers:
            worker.runs -= 1
        if key and used and (key[0] is None or self._recordings.setdefault(key, used) is not used):
            used.owner.close()
        for old in victims(self._recordings, MOST_RECORDINGS + PER_STAGE * self.most_stages):
            self._recordings.pop(old).owner.close()

    def _forget_all(self) -> None:
        while self._recordings:
            self._recordings.popitem()[1].owner.close()


def _idlest(workers: Sequence[QueueWorker], segments: Sequence[Segment]) -> tuple[list[QueueWorker], tuple[int, ...]]:
    """Returns a worker for each of the segments' queues, and each worker's queue family."""
    ranked = list(workers) if segments[0].on_first_worker else sorted(workers, key=_RUNS)
    if len(segments) == 1 and not segments[0].queue:
        return ranked[:1], (ranked[0].queue.family,)
    return (chosen := ranked[: _queues(segments)]), tuple(worker.queue.family for worker in chosen)


def _queues(segments: Sequence[Segment]) -> int:
    return 1 + max(segment.queue for segment in segments)


async def _replay(segments: Sequence[Segment], buffers: Sequence[Any], workers: Sequence[QueueWorker]) -> list[Span]:
    """Submits the segments' command buffers in order, and waits for them all.

    A run queues no more segments than a worker keeps in flight, so a later run is next in line.
    """
    await ensure_task()
    await trio.lowlevel.checkpoint_if_cancelled()
    tickets: list[Ticket] = []
    by_queue: list[list[Ticket]] = [[] for _ in workers]
    try:
        for segment, commands in zip(segments, buffers, strict=True):
            own, ahead = by_queue[segment.queue], 1 if segment.on_first_worker else IN_FLIGHT
            if tickets:
                await _unless_failed(tickets[-1], tickets[-1].submitted)
            if len(own) >= ahead:
                await _unless_failed(own[-ahead], own[-ahead].finished)
            waits = [tickets[earlier] for earlier in segment.waits]
            tickets.append(workers[segment.queue].enqueue(commands, waits))
            own.append(tickets[-1])
        for own in filter(None, by_queue):
            await _unless_failed(own[-1], own[-1].finished)
    except BaseException:
        for ticket in reversed(tickets):
            await ticket.worker.cancel_or_wait(ticket)
        raise
    return [Span(ticket.worker.number, ticket.began, ticket.ended) for ticket in tickets]


async def _unless_failed(ticket: Ticket, event: trio.Event) -> None:
    if not event.is_set():
        await event.wait()
    if ticket.error:
        raise ticket.error
