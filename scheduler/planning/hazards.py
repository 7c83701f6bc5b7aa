"""Cuts commands into segments, with a barrier or a wait wherever two of them conflict and nowhere else."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from lahar.workers.commands import BlockName, Command, Region, Segment

MOST_COMMANDS = 256
"""The most commands in one segment on a CPU. A faster device takes more."""


class Work(NamedTuple):
    """A command, with the queue that takes it."""

    command: Command
    queue: int = 0
    share: float = 0
    """The fraction of one segment's bound on work that the command takes."""


class _History:
    """For each byte of a block: the command that last wrote it, and the last of each queue to read it since."""

    def __init__(self) -> None:
        self._edges = [0]
        self._spans: list[tuple[dict[int, int], dict[int, int]]] = [({}, {})]

    def access(self, region: Region, writes: bool, queue: int, number: int) -> list[tuple[int, int]]:
        """Notes an access, and returns the (queue, number) of the commands that must come before it."""
        first, end = self._split(region.offset), self._split(region.offset + region.size)
        before: list[tuple[int, int]] = []
        for writer, readers in self._spans[first:end]:
            before += writer.items()
            if writes:
                before += readers.items()
            else:
                readers[queue] = number
        if writes:
            self._edges[first:end], self._spans[first:end] = [region.offset], [({queue: number}, {})]
        return before

    def _split(self, offset: int) -> int:
        place = bisect_left(self._edges, offset)
        if place == len(self._edges) or self._edges[place] != offset:
            writer, readers = self._spans[place - 1]
            self._edges.insert(place, offset)
            self._spans.insert(place, (writer, dict(readers)))
        return place


@dataclass
class _Queue:
    """A queue's open segment, and what the queue is known to have waited for."""

    commands: list[Command] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    barriers: set[int] = field(default_factory=set)
    waits: tuple[int, ...] = ()
    share: float = 0
    last_barrier: int = 0
    awaited: dict[int, int] = field(default_factory=dict)


def synchronize(work: Iterable[Work], most_commands: int = MOST_COMMANDS) -> tuple[Segment, ...]:
    """Cuts the commands into segments. A segment waits only for segments that come before it in the result."""
    histories: defaultdict[BlockName, _History] = defaultdict(_History)
    queues: defaultdict[int, _Queue] = defaultdict(_Queue)
    segments: list[Segment] = []
    segment_of: dict[int, int] = {}

    def close(which: int) -> None:
        if (queue := queues[which]).commands:
            segment_of.update(dict.fromkeys(queue.numbers, len(segments)))
            brief = len(queue.commands) <= 8 and queue.share < 0.002
            repeats = max(int(1 / max(queue.share, len(queue.commands) / most_commands)), 1)
            commands, barriers = tuple(queue.commands), frozenset(queue.barriers)
            segments.append(Segment(commands, barriers, which, queue.waits, brief, repeats))
            queues[which] = _Queue(last_barrier=queue.last_barrier, awaited=queue.awaited)

    for number, (command, which, share) in enumerate(work):
        latest: dict[int, int] = {}
        for writes, regions in ((True, command.writes), (False, command.reads)):
            for region in regions:
                if writes or region.block[0] != "weights":
                    for other, earlier in histories[region.block].access(region, writes, which, number):
                        if earlier != number:
                            latest[other] = max(earlier, latest.get(other, 0))

        own, waits = latest.pop(which, -1), {}
        for other, earlier in latest.items():
            if earlier not in segment_of:
                close(other)
            if segment_of[earlier] > queues[which].awaited.get(other, -1):
                waits[other] = segment_of[earlier]
        if waits or queues[which].share + share > 1 or len(queues[which].commands) == most_commands:
            close(which)
            queues[which].waits = tuple(waits.values())
            queues[which].awaited.update(waits)

        queue = queues[which]
        if own >= queue.last_barrier:
            queue.barriers.add(len(queue.commands))
            queue.last_barrier = number
        queue.commands.append(command)
        queue.numbers.append(number)
        queue.share += share

    for which in list(queues):
        close(which)
    return tuple(segments)
