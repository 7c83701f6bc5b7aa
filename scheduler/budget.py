"""The pool of memory that all models share, and the limits that it keeps."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import psutil
import trio

from lahar.graphs.errors import LaharError, OutOfMemoryError
from lahar.scheduler.journal import Journal
from lahar.scheduler.store import TensorStore
from lahar.workers.crew import Crew
from lahar.workers.memory import Block

CACHED_BLOCKS = 128

T = TypeVar("T")


@dataclass(eq=False)
class Holder:
    """Something that holds blocks in the store."""

    name: str
    passing: bool = False
    """Whether it will let go without anyone's help, as a run does once it has all its memory."""
    on_behalf_of: Callable[[], Iterable[Hashable]] | None = None
    """If set, it lets go when all of these have."""


def _stays(holder: Hashable) -> bool:
    if not isinstance(holder, Holder):
        return True
    return any(map(_stays, holder.on_behalf_of())) if holder.on_behalf_of else not holder.passing


class Need(NamedTuple):
    size: int
    staging: bool = False
    reusable: bool = True
    """Whether the block may be somewhat larger than asked, and is worth keeping afterwards."""


class Usage(NamedTuple):
    used: int
    busy: int
    free: int
    total: int


@dataclass(eq=False)
class _Waiter:
    holder: Holder
    needs: Sequence[Need]
    outcome: list[Block] | LaharError | None = None
    served: trio.Event = field(default_factory=trio.Event)


def _resident() -> int:
    return psutil.Process().memory_info().rss


class Pool:
    def __init__(self, crew: Crew, memory_limit: int | None, resident_limit: int | None) -> None:
        self._crew, self._limit, self._resident_limit = crew, memory_limit or crew.budget, resident_limit
        self.journal = Journal()
        self.store: TensorStore[Block] = TensorStore(self._release)
        self.busy: dict[Block, Need] = {}
        self.cached: list[Block] = []
        """Oldest first."""
        self.peak = self.device_peak = self.host_peak = 0
        self._total = self._staging = self._most_cached = 0
        self._untouched: set[Block] = set()
        self._waiters: deque[_Waiter] = deque()

    async def reserve(self, holder: Holder, needs: Sequence[Need], *, resuming: bool = False) -> list[Block]:
        """All of the blocks at once, first come, first served. From then on the holder is passing.

        A run that is `resuming` after a stage goes first, since those who wait may be waiting for what it holds.
        """
        waiter, holder.passing = _Waiter(holder, needs), False
        self._waiters.insert(0 if resuming else len(self._waiters), waiter)
        try:
            self._serve()
            if waiter.outcome is None:
                with self.journal.during("waiting for memory", who=holder.name, bytes=sum(x.size for x in needs)):
                    await waiter.served.wait()
        finally:
            if waiter.outcome is None:
                self._waiters.remove(waiter)
                self._serve()
        if isinstance(waiter.outcome, LaharError):
            raise waiter.outcome
        assert waiter.outcome is not None
        return waiter.outcome

    def take(self, holder: Holder, need: Need) -> Block:
        """A block now, or an error."""
        if (blocks := self._grant(holder, [need])) is None:
            raise self._refusal(holder, need.size, lambda _: True)
        return blocks[0]

    def let_go(self, holder: Holder) -> None:
        if self.store.dispose_after_layer(holder):
            self.report()
        self._serve()

    def stall(self, holder: Holder) -> None:
        """The holder is about to wait for something, so nobody may go on waiting for it."""
        holder.passing = False
        self._serve()

    def trim(self) -> None:
        while self.cached:
            self._free(self.cached.pop())
        self.report()

    def usage(self) -> Usage:
        busy, free = sum(block.size for block in self.busy), sum(block.size for block in self.cached)
        return Usage(sum(need.size for need in self.busy.values()), busy, free, busy + free)

    def report(self) -> None:
        """Tells the traces that are being recorded how the memory stands."""
        for file in self.journal.files:
            usage = self.usage()
            file.counter("memory", time.perf_counter(), busy=usage.busy, free=usage.free)

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """If the driver itself runs out of memory, gives it the cache back and tries once more."""
        try:
            return await attempt()
        except OutOfMemoryError:
            self.trim()
            return await attempt()

    def close(self) -> None:
        for holder in {holder for holders in self.store.alive.values() for holder in holders}:
            self.store.dispose_after_layer(holder)
        self.trim()

    def _serve(self) -> None:
        while self._waiters:
            waiter = self._waiters[0]
            try:
                waiter.outcome = self._grant(waiter.holder, waiter.needs) or self._worth_waiting(waiter)
            except LaharError as error:
                waiter.outcome = error
            if waiter.outcome is None:
                return
            waiter.holder.passing = not isinstance(waiter.outcome, LaharError)
            self._waiters.popleft().served.set()

    def _worth_waiting(self, waiter: _Waiter) -> list[Block] | None:
        needed = sum(need.size for need in waiter.needs)
        if not needed:
            return []
        coming = sum(block.size for block, holders in self.store.alive.items() if not any(map(_stays, holders)))
        if not coming and self.cached:  # The process may shrink by more than the accounts show.
            self.trim()
            return self._grant(waiter.holder, waiter.needs) or self._worth_waiting(waiter)
        if not coming or needed > self._limit - sum(block.size for block in self.busy) + coming:
            raise self._refusal(waiter.holder, needed, _stays)
        return None

    def _grant(self, holder: Holder, needs: Sequence[Need]) -> list[Block] | None:
        spare, found = self.cached[::-1], {}
        for number, need in enumerate(needs):
            fits = [b for b in spare if b.staging == need.staging and need.size <= b.size <= 2 * need.size]
            if fits and need.reusable:
                # Ties always fall the same way, so a run that repeats gets the blocks that it was recorded for.
                found[number] = min(fits, key=lambda block: (block.size, id(block)))
                spare.remove(found[number])
        missing = [need for number, need in enumerate(needs) if number not in found]
        if missing and self._room(missing) + sum(block.size for block in spare) < sum(need.size for need in missing):
            if not found:
                return None
            self.trim()  # The cached blocks may be too generous.
            return self._grant(holder, needs)

        self.cached = spare[::-1]
        blocks = []
        try:
            for number, need in enumerate(needs):
                blocks.append(found.pop(number) if number in found else self._allocate(missing))
                self.busy[blocks[-1]] = need
        except LaharError:
            self.cached += found.values()
            for block in blocks:
                self._release(block)
            raise
        self.store.hold(holder, blocks)
        self.report()
        return blocks

    def _allocate(self, missing: list[Need]) -> Block:
        """Allocates the first of `missing`, and leaves room for the rest."""
        # Shapes that keep changing leave blocks behind. Keep no more than the largest block's worth, twice over.
        self._most_cached = max(self._most_cached, 2 * missing[0].size * missing[0].reusable)
        wanted = sum(need.size for need in missing)
        while self.cached and (self._room(missing) < wanted or sum(b.size for b in self.cached) > self._most_cached):
            self._free(self.cached.pop(0))
        spare, (size, staging, reusable) = self._room(missing) - wanted, missing.pop(0)
        # Rounding up by at most an eighth lets the next shapes use the block too, if memory is plentiful.
        rounded = size + -size % (1 << max(size.bit_length() - 4, 0))
        if reusable and spare > 8 * size and rounded <= self._crew.target.allocation_bytes:
            size = rounded
        try:
            block = self._crew.allocate(size, staging)
        except OutOfMemoryError:
            self.trim()
            block = self._crew.allocate(size, staging)
        self._untouched.add(block)
        self._total, self._staging = self._total + size, self._staging + size * self._on_host(block)
        self.peak = max(self.peak, self._total)
        self.device_peak = max(self.device_peak, self._total - self._staging)
        self.host_peak = max(self.host_peak, self._staging)
        return block

    def _room(self, needs: Sequence[Need]) -> int:
        """How much more may be allocated for these needs."""
        room = self._limit - self._total
        if self._resident_limit is not None and (self._crew.resident or any(need.staging for need in needs)):
            # Memory does not show in the process until it is written.
            unseen = sum(block.size for block in self._untouched if self._crew.resident or block.staging)
            elsewhere = 0 if self._crew.resident else sum(need.size for need in needs if not need.staging)
            room = min(room, self._resident_limit - _resident() - unseen + elsewhere)
        return room

    def written(self, block: Block) -> None:
        self._untouched.discard(block)

    def _on_host(self, block: Block) -> bool:
        return block.staging or self._crew.target.family == "host"

    def _release(self, block: Block) -> None:
        if self._crew.target.family != "host":  # There, part of an arena stands for arrays that NumPy makes.
            self.written(block)
        if self.busy.pop(block).reusable:
            self.cached.append(block)
        else:
            self._free(block)
        if len(self.cached) > CACHED_BLOCKS:
            self._free(self.cached.pop(0))

    def _free(self, block: Block) -> None:
        self._total, self._staging = self._total - block.size, self._staging - block.size * self._on_host(block)
        self.written(block)
        self._crew.free(block)

    def _refusal(self, asker: Holder, needed: int, counts: Callable[[Hashable], bool]) -> OutOfMemoryError:
        held: dict[str, int] = {}
        for block, holders in self.store.alive.items():
            if names := [h.name for h in holders if isinstance(h, Holder) and counts(h) and h is not asker]:
                held[min(names)] = held.get(min(names), 0) + block.size
        largest = sorted(held.items(), key=lambda item: -item[1])[:5]
        taken, holding = sum(held.values()), "; ".join(f"{size:,} held by {name}" for name, size in largest)
        limit, advice = f"the memory limit is {self._limit:,}", f"raise memory_limit to at least {needed + taken:,}"
        if self._resident_limit is not None and needed + taken <= self._limit:
            limit, advice = (
                f"the process has {_resident():,} of its resident_limit of {self._resident_limit:,}",
                "raise it",
            )
        return OutOfMemoryError(
            f"{asker.name} cannot fit: that needs {needed:,} bytes, but {limit}"
            f"{f' and {taken:,} are taken ({holding})' if held else ''}. "
            f"Close what is not needed, use smaller inputs or precision='fp16', or {advice}."
        )
