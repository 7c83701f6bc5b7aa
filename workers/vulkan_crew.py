"""A Vulkan device at work: its queue workers, and the recordings that they replay."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import trio

from lahar.graphs.errors import DeviceLostError
from lahar.workers import memory, timestamps
from lahar.workers.crew import Crew
from lahar.workers.device import open_device
from lahar.workers.host import host_budget
from lahar.workers.memory import Block
from lahar.workers.pipelines import Pipelines
from lahar.workers.queue_worker import IN_FLIGHT, QueueWorker, Ticket
from lahar.workers.recording import Recording, record
from lahar.workers.segments import BlockName, Segment, Span

RECORDINGS = 64


class _Key(NamedTuple):
    work: Hashable
    blocks: tuple[Block, ...]
    families: tuple[int, ...]


class VulkanCrew(Crew):
    """`owner` destroys all of it. Each of `queue_workers` must be serving before anything is executed."""

    def __init__(self, owner: ExitStack, device: str | int, workers: int | None) -> None:
        self._device = owner.enter_context(open_device(device))
        adapter, queues = self._device.adapter, self._device.queues
        self.name, self.target, self.workers = adapter.name, adapter.target, workers or len(queues)
        self.resident = adapter.kind != "discrete"
        self.budget = host_budget() if adapter.kind == "software" else adapter.budget
        self.queue_workers = [QueueWorker(self._device, n, queues[n % len(queues)], owner) for n in range(self.workers)]
        self._clocks = timestamps.clocks(self._device)
        self._pipelines = Pipelines(self._device, owner)
        self._recordings: OrderedDict[_Key, Recording] = OrderedDict()
        """Those not in use, least recently used first."""
        owner.callback(self._forget_all)

    def allocate(self, size: int, staging: bool) -> Block:
        self._device.check()
        return memory.allocate(self._device, size, staging)

    def free(self, block: Block) -> None:
        for key in [key for key in self._recordings if block in key.blocks]:
            self._recordings.pop(key).owner.close()
        block.free()

    async def execute(
        self, segments: Sequence[Segment], blocks: Mapping[BlockName, Block], key: Hashable = None
    ) -> list[Span]:
        self._device.check()
        if not segments:
            return []
        with self._engaging(self.queue_workers, _queues(segments), blocks) as workers:
            entry = _Key(key, tuple(blocks.values()), tuple(worker.queue.family for worker in workers))
            if not (recording := self._recordings.pop(entry, None)):
                recording = await trio.to_thread.run_sync(
                    record, self._device, self._pipelines, segments, blocks, entry.families
                )
            try:
                return await _replay(segments, recording, workers)
            finally:
                self._keep(entry, recording)

    async def measure(self, segments: Sequence[Segment], blocks: Mapping[BlockName, Block]) -> list[Span]:
        self._device.check()
        timed = [worker for worker in self.queue_workers if worker.queue.family in self._clocks]
        if not segments or len(timed) < _queues(segments):
            return await super().measure(segments, blocks)
        with self._engaging(timed, _queues(segments), blocks) as workers:
            families = [worker.queue.family for worker in workers]
            recording = await trio.to_thread.run_sync(
                partial(record, self._device, self._pipelines, segments, blocks, families, timed=True)
            )
            with recording.owner:
                seen = await _replay(segments, recording, workers)
                stamps = [own.read() for own in recording.stamps]

        # Vulkan promises that stamps can be compared only within one queue.
        spans: dict[int, list[Span]] = {}
        for queue in {worker.queue for worker in workers}:
            if own := [place for place, segment in enumerate(segments) if workers[segment.queue].queue is queue]:
                clock = self._clocks[queue.family]
                spans.update(zip(own, clock.spans([stamps[i] for i in own], [seen[i] for i in own]), strict=True))
        return [span for place in sorted(spans) for span in spans[place]]

    @contextmanager
    def _engaging(
        self, among: Sequence[QueueWorker], count: int, blocks: Mapping[BlockName, Block]
    ) -> Iterator[list[QueueWorker]]:
        """The idlest workers, for as long as the device has the blocks."""
        workers = sorted(among, key=lambda worker: worker.runs)[:count]
        for worker in workers:
            worker.runs += 1
        try:
            memory.synchronize(self._device, blocks.values(), "Flush")
            yield workers
            memory.synchronize(self._device, blocks.values(), "Invalidate")
        except DeviceLostError as error:
            self._device.lose(error)
            raise
        finally:
            for worker in workers:
                worker.runs -= 1

    def _keep(self, key: _Key, recording: Recording) -> None:
        if key.work is None or self._recordings.setdefault(key, recording) is not recording:
            recording.owner.close()
        if len(self._recordings) > RECORDINGS:
            self._recordings.popitem(last=False)[1].owner.close()

    def _forget_all(self) -> None:
        while self._recordings:
            self._recordings.popitem()[1].owner.close()


def _queues(segments: Sequence[Segment]) -> int:
    return 1 + max(segment.queue for segment in segments)


async def _replay(segments: Sequence[Segment], recording: Recording, workers: Sequence[QueueWorker]) -> list[Span]:
    await trio.lowlevel.checkpoint_if_cancelled()
    tickets: list[Ticket] = []
    by_queue: list[list[Ticket]] = [[] for _ in workers]
    try:
        for segment, commands in zip(segments, recording.buffers, strict=True):
            if tickets:
                await _unless_failed(tickets[-1], tickets[-1].submitted)
            # A run asks for no more turns than the worker has places, so one that arrives later is next in line.
            for ticket in by_queue[segment.queue][-IN_FLIGHT : 1 - IN_FLIGHT]:
                await _unless_failed(ticket, ticket.passed)
            waits = [tickets[earlier] for earlier in segment.waits]
            tickets.append(workers[segment.queue].enqueue(commands, waits, brief=len(segments) == 1 and segment.brief))
            by_queue[segment.queue].append(tickets[-1])
        for own in filter(None, by_queue):
            await _unless_failed(own[-1], own[-1].passed)
    except BaseException:
        with trio.CancelScope(shield=True):
            for ticket in reversed(tickets):
                ticket.worker.withdraw(ticket)
                await ticket.passed.wait()
        raise
    return [Span(ticket.worker.number, ticket.began, ticket.ended) for ticket in tickets]


async def _unless_failed(ticket: Ticket, event: trio.Event) -> None:
    if not event.is_set():
        await event.wait()
    if ticket.error:
        raise ticket.error
