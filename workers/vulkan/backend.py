"""The Vulkan backend: a device, its queue workers, and the recordings that they replay."""

from collections.abc import AsyncIterator, Callable, Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import trio

from lahar.graphs.errors import DeviceLostError
from lahar.graphs.ir.sizes import NO_SIZES, Sizes
from lahar.shaders.kernel import Kernel
from lahar.workers import eager
from lahar.workers.backend import Allocation, Backend, Block
from lahar.workers.commands import BlockName, Segment, Span
from lahar.workers.eager import book, in_task
from lahar.workers.eviction import PER_STAGE, surplus
from lahar.workers.host import host_budget
from lahar.workers.vulkan import memory, statistics, timestamps
from lahar.workers.vulkan.device import Device, open_device
from lahar.workers.vulkan.pipelines import Pipelines
from lahar.workers.vulkan.precompiling import Precompiler
from lahar.workers.vulkan.queue_worker import IN_FLIGHT, QueueWorker, Ticket
from lahar.workers.vulkan.recording import Recording, record
from lahar.workers.vulkan.size_table import TableMemory
from lahar.workers.vulkan.vendors import compiles_at_dispatch

RECORDINGS = 64

QUEUES = 2
"""How many are opened unless more are asked for. Runs that share a GPU only slow one another, and NVIDIA's driver,
which offers 24, runs out after about 170 in all."""


class _Key(NamedTuple):
    """A recording can be replayed for the same plan on the same memory, by queues of the same families."""

    work: Hashable
    blocks: tuple[Block, ...]
    families: tuple[int, ...]
    copies: int = 1


class VulkanBackend(Backend):
    """`owner` destroys all of it. Each of `queue_workers` must be serving before anything is executed."""

    place = "device"

    def __init__(self, owner: ExitStack, device: str | int, workers: int | None, branches: int) -> None:
        """By default there is a worker for each queue that is opened: enough for `branches`, if there are so many."""
        self._device = owner.enter_context(open_device(device, workers or max(branches, QUEUES)))
        adapter, queues = self._device.adapter, self._device.queues
        self.name, self.target, self.workers = adapter.name, adapter.target, workers or len(queues)
        self.resident = adapter.kind != "discrete"
        self.budget = host_budget() if adapter.kind == "software" else adapter.budget
        self.queue_workers = [QueueWorker(self._device, n, queues[n % len(queues)], owner) for n in range(self.workers)]
        self._clocks = timestamps.clocks(self._device)
        tables = TableMemory(self._device, owner.enter_context(ExitStack()))
        self.pipelines = Pipelines(self._device, owner)
        self._record = partial(record, self._device, self.pipelines, tables)
        self._recordings: dict[_Key, Recording] = {}
        """Those not in use."""
        owner.callback(self._forget_all)

    @property
    def lost(self) -> bool:
        return self._device.lost is not None

    def allocate(self, size: int, staging: bool) -> Allocation:
        self._device.check()
        return memory.allocate(self._device, size, staging)

    def free(self, allocation: Allocation) -> None:
        assert isinstance(allocation, memory.VulkanAllocation)
        for key in [key for key in self._recordings if any(block.allocation is allocation for block in key.blocks)]:
            self._recordings.pop(key).owner.close()
        allocation.free()

    async def execute(
        self,
        segments: Sequence[Segment],
        blocks: Mapping[BlockName, Block],
        key: Hashable = None,
        sizes: Sequence[Sizes] = (NO_SIZES,),
    ) -> list[Span]:
        self._device.check()
        if not segments:
            return []
        copies = min(segments[0].repeats, 1 << (len(sizes) - 1).bit_length()) if len(segments) == 1 else 1
        workers, used = _idlest(self.queue_workers, segments), tuple(blocks.values())
        entry = _Key(key, used, tuple([worker.queue.family for worker in workers]), copies)
        with _Engagement(self._device, workers, used):
            if recording := self._recordings.get(entry):
                book(self._recordings.pop, entry)
            else:
                await in_task()
                recording = await trio.to_thread.run_sync(self._record, segments, blocks, entry.families, copies)
            try:
                for start in range(0, len(sizes), copies):
                    spans = await _replay(segments, recording.filled(sizes[start : start + copies]), workers)
                return spans
            finally:
                book(self._keep, entry, recording)

    def spills(self, kernels: Sequence[Kernel]) -> dict[Kernel, int]:
        return {kernel: statistics.spills(said) for kernel, said in self.pipelines.statistics(kernels).items()}

    @asynccontextmanager
    async def precompiling(self) -> AsyncIterator[Callable[[Kernel], None]]:
        if not compiles_at_dispatch(self._device.adapter):
            yield lambda kernel: None
            return
        with _Engagement(self._device, self.queue_workers[:1], ()):
            async with Precompiler(self._device, self.queue_workers, self._record) as precompiler:
                yield precompiler.offer

    def drain(self) -> None:
        self._device.drain()

    async def measure(self, segments: Sequence[Segment], blocks: Mapping[BlockName, Block]) -> list[Span]:
        self._device.check()
        timed = [worker for worker in self.queue_workers if worker.queue.family in self._clocks]
        if not segments or len(timed) < _queues(segments):
            return await super().measure(segments, blocks)
        with _Engagement(self._device, workers := _idlest(timed, segments), blocks.values()):
            families = [worker.queue.family for worker in workers]
            recording = await trio.to_thread.run_sync(partial(self._record, segments, blocks, families, timed=True))
            with recording.owner:
                seen = await _replay(segments, recording.filled([NO_SIZES]), workers)
                stamps = [own.read() for own in recording.stamps]

        # Vulkan promises that stamps can be compared only within one queue.
        spans: dict[int, list[Span]] = {}
        for queue in {worker.queue for worker in workers}:
            if own := [place for place, segment in enumerate(segments) if workers[segment.queue].queue is queue]:
                clock = self._clocks[queue.family]
                spans.update(zip(own, clock.spans([stamps[i] for i in own], [seen[i] for i in own]), strict=True))
        return [span for place in sorted(spans) for span in spans[place]]

    def _keep(self, key: _Key, recording: Recording) -> None:
        if key.work is None or self._recordings.setdefault(key, recording) is not recording:
            recording.owner.close()
        for old in surplus(self._recordings, RECORDINGS + PER_STAGE * self.most_cuts):
            self._recordings.pop(old).owner.close()

    def _forget_all(self) -> None:
        while self._recordings:
            self._recordings.popitem()[1].owner.close()


@dataclass(slots=True)
class _Engagement:
    """Counts a run among these workers', and shows each side what the other wrote to its blocks."""

    device: Device
    workers: Sequence[QueueWorker]
    blocks: Collection[Block]

    def __enter__(self) -> None:
        memory.synchronize(self.device, self.blocks, "Flush")
        book(self._count, 1)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        book(self._count, -1)
        if error is None:
            memory.synchronize(self.device, self.blocks, "Invalidate")
        elif isinstance(error, DeviceLostError):
            self.device.lose(error)

    def _count(self, change: int) -> None:
        for worker in self.workers:
            worker.runs += change


def _idlest(workers: Sequence[QueueWorker], segments: Sequence[Segment]) -> Sequence[QueueWorker]:
    return (workers if segments[0].pinned else sorted(workers, key=attrgetter("runs")))[: _queues(segments)]


def _queues(segments: Sequence[Segment]) -> int:
    return 1 + max([segment.queue for segment in segments])


async def _replay(segments: Sequence[Segment], buffers: Sequence[Any], workers: Sequence[QueueWorker]) -> list[Span]:
    """A run queues no more segments than a worker keeps in flight, so a later run is next in line."""
    if len(segments) > 1:
        await in_task()
    if not eager.current():
        await trio.lowlevel.checkpoint_if_cancelled()
    tickets: list[Ticket] = []
    by_queue: list[list[Ticket]] = [[] for _ in workers]
    try:
        for segment, commands in zip(segments, buffers, strict=True):
            own, ahead = by_queue[segment.queue], 1 if segment.pinned else IN_FLIGHT
            if tickets:
                await _unless_failed(tickets[-1], tickets[-1].submitted)
            if len(own) >= ahead:
                await _unless_failed(own[-ahead], own[-ahead].finished)
            waits = [tickets[earlier] for earlier in segment.waits]
            tickets.append(workers[segment.queue].enqueue(commands, waits, brief=len(segments) == 1 and segment.brief))
            own.append(tickets[-1])
        for own in filter(None, by_queue):
            await _unless_failed(own[-1], own[-1].finished)
    except (Exception, trio.Cancelled):
        await in_task()
        with trio.CancelScope(shield=True):
            for ticket in reversed(tickets):
                ticket.worker.withdraw(ticket)
                await ticket.finished.wait()
        raise
    return [Span(ticket.worker.number, ticket.began, ticket.ended) for ticket in tickets]


async def _unless_failed(ticket: Ticket, event: trio.Event) -> None:
    if not event.is_set():
        await in_task()
        await event.wait()
    if ticket.error:
        raise ticket.error
