"""Cuts commands into segments, with a barrier or a wait wherever two of them conflict and nowhere else."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lahar.workers.commands import BlockName, Command, Region, Segment

MOST_COMMANDS = 256
"""The most commands in one segment on a CPU. A faster device takes more."""


BRIEF_COMMANDS, BRIEF_SHARE = 8, 0.002
"""A segment is brief if it has no more commands than this, and less than this share of the bound on work."""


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
    """The position of each of `commands` among those of all queues."""
    barriers: set[int] = field(default_factory=set)
    waits: tuple[int, ...] = ()
    share: float = 0
    last_barrier: int = 0
    """The number of the last command with a barrier. All of this queue's commands before it are over."""
    awaited: dict[int, int] = field(default_factory=dict)
    """For each other queue, its latest segment that this queue has waited for."""

    def segment(self, queue: int, most_commands: int) -> Segment:
        brief = len(self.commands) <= BRIEF_COMMANDS and self.share < BRIEF_SHARE
        repeats = max(int(1 / max(self.share, len(self.commands) / most_commands)), 1)
        return Segment(tuple(self.commands), frozenset(self.barriers), queue, self.waits, brief, repeats)


def _conflicts(histories: Mapping[BlockName, _History], command: Command, queue: int, number: int) -> dict[int, int]:
    """Notes a command's accesses. Returns for each queue the number of the latest command that it must follow."""
    latest: dict[int, int] = {}
    for writes, regions in ((True, command.writes), (False, command.reads)):
        for region in regions:
            if writes or region.block[0] != "weights":
                for other, earlier in histories[region.block].access(region, writes, queue, number):
                    if earlier != number:
                        latest[other] = max(earlier, latest.get(other, 0))
    return latest


def synchronize(work: Iterable[Work], most_commands: int = MOST_COMMANDS) -> tuple[Segment, ...]:
    """Cuts the commands into segments. A segment waits only for segments that come before it in the result."""
    histories: defaultdict[BlockName, _History] = defaultdict(_History)
    queues: defaultdict[int, _Queue] = defaultdict(_Queue)
    segments: list[Segment] = []
    segment_of: dict[int, int] = {}

    def close(which: int) -> None:
        if (queue := queues[which]).commands:
            segment_of.update(dict.fromkeys(queue.numbers, len(segments)))
            segments.append(queue.segment(which, most_commands))
            queues[which] = _Queue(last_barrier=queue.last_barrier, awaited=queue.awaited)

    for number, (command, which, share) in enumerate(work):
        # A conflict on the same queue takes a barrier. One on another queue takes a wait, which starts a new segment.
        latest = _conflicts(histories, command, which, number)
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
