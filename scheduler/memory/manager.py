"""The memory manager, which grants blocks to leases and queues those that must wait. Each device has one.

It joins three parts. The allocator knows where blocks are placed, the budget knows how much may be allocated, and the
store knows which leases hold each block. Its own state is:

    _needs      what each block that is held was asked for
    _queue      the requests that wait, in the order of `Lease.rank`
    _restarts   for a lease that others were preempted for, the event on which they wait

It keeps these invariants:

1. The total of all allocations never passes the limit. Idle allocations are freed before anyone has to wait.
2. A block returns to the allocator when its last lease is released, and not before. So closing a tensor or a model
   that a run still reads is safe.
3. A request gets all its blocks or none, and only the head of the queue is served. So a large request is not starved
   by small ones, and two requests never hold half of what each needs.
4. The head waits only while memory is about to be released, so every wait ends. If the memory is held by other runs
   that wait between two stages, the youngest is preempted: it drops its results and starts again later.
5. Hence `OutOfMemoryError` means that the request cannot fit beside the models and tensors that are open.

Only `reserve_eagerly`, `release` and `reset` may be called outside the engine's thread, by an eager run.
"""

import time
from bisect import insort
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from lahar.graphs.errors import LaharError, OutOfMemoryError
from lahar.scheduler.chrome_trace import ChromeTraces
from lahar.scheduler.memory.allocator import Allocator, Need
from lahar.scheduler.memory.budget import Budget
from lahar.scheduler.memory.lease import Lease, will_release_soon
from lahar.scheduler.memory.store import TensorStore
from lahar.workers.backend import Backend, Block
from lahar.workers.eager import apply_or_journal, ensure_task


class Preempted(Exception):
    """The run's results were needed by an older run. It may start again once `over` is set."""

    def __init__(self, over: trio.Event) -> None:
        self.over = over


class Usage(NamedTuple):
    """Bytes, as in the fields of `engine.memory()` with these names."""

    used: int
    busy: int
    free: int
    total: int


@dataclass(eq=False)
class _Waiter:
    """A request in the queue. `outcome` is None until it has been granted or refused."""

    lease: Lease
    needs: Sequence[Need]
    outcome: list[Block] | LaharError | None = None
    served: trio.Event = field(default_factory=trio.Event)


class MemoryManager:
    """Grants one device's blocks to leases. The module's docstring has its invariants."""

    def __init__(self, backend: Backend, budget: Budget, chrome_traces: ChromeTraces) -> None:
        self.budget, self._backend, self._chrome_traces = budget, backend, chrome_traces
        self.store: TensorStore[Block] = TensorStore(self._dispose)
        self._allocator = Allocator(backend, budget)
        self._needs: dict[Block, Need] = {}
        self._queue: list[_Waiter] = []
        self._restarts: dict[Lease, trio.Event] = {}

    async def reserve(self, lease: Lease, needs: Sequence[Need]) -> list[Block]:
        """Waits for a block for each need, and returns them. From then on the lease is fully reserved."""
        await ensure_task()
        if lease.restart is not None:
            await trio.lowlevel.checkpoint_if_cancelled()
        waiter, lease.fully_reserved = _Waiter(lease, needs), False
        insort(self._queue, waiter, key=lambda other: other.lease.rank)
        try:
            self._serve()
            if waiter.outcome is None:
                with self._chrome_traces.during("waiting for memory", who=lease.name, bytes=sum(x.size for x in needs)):
                    await waiter.served.wait()
        finally:
            if waiter.outcome is None:
                self._queue.remove(waiter)
                self._serve()
        if isinstance(waiter.outcome, LaharError):
            raise waiter.outcome
        assert waiter.outcome is not None
        return waiter.outcome

    def take(self, lease: Lease, need: Need) -> Block:
        """Returns a block at once, ahead of the queue, or raises OutOfMemoryError."""
        if (blocks := self._grant(lease, [need])) is None:
            raise self._refusal(lease, need.size, lambda _: True)
        return blocks[0]

    def reserve_eagerly(self, lease: Lease, needs: Collection[Need]) -> list[Block] | None:
        """Returns the blocks that `reserve` would give an eager run, or None if `reserve` would wait or allocate."""
        if self._queue:
            return None
        taken = [*lease.eager_blocks]
        for need in needs:
            if not (block := self._allocator.find(need, taken)):
                return None
            taken.append(block)
        lease.eager_blocks, blocks = taken, taken[len(lease.eager_blocks) :]
        apply_or_journal(self._account_for_eager, lease, needs, blocks)
        return blocks

    def has_room(self, needs: Sequence[Need]) -> bool:
        """Whether `reserve` is likely to grant these without a wait."""
        return not self._queue and (
            all(map(self._allocator.find, needs)) or self._headroom_after(needs) + self._allocator.idle_bytes() >= 0
        )

    def release(self, lease: Lease, keeping: Collection[Block] | None = None) -> None:
        """Ends a lease or, with `keeping`, cuts it down to those blocks. Calling it twice is safe."""
        lease.eager_blocks = [block for block in lease.eager_blocks if block in keeping] if keeping else ()
        apply_or_journal(self._release, lease, keeping)

    def reset(self, lease: Lease, keeping: Collection[Block]) -> None:
        """Takes a lease back to how it was before its run's first stage."""
        lease.restart, lease.resuming = None, False
        self.release(lease, keeping)
        apply_or_journal(self._wake_preempted, lease)
        apply_or_journal(self.stall, lease)

    @contextmanager
    def preemptible(self, lease: Lease) -> Iterator[None]:
        """Inside, a run that waits between two stages may be made to give up its results, which raises `Preempted`."""
        try:
            with trio.CancelScope() as lease.scope:
                yield
        finally:
            lease.scope = None
        if lease.restart is not None:
            raise Preempted(lease.restart)

    def stall(self, lease: Lease) -> None:
        """Says that a lease's run is about to wait for something else, so that nobody goes on waiting for it."""
        lease.fully_reserved = False
        self._serve()

    def mark_written(self, block: Block) -> None:
        """Says that a block now shows in the process's resident memory."""
        self._allocator.mark_written(block)

    def trim(self) -> bool:
        """Frees the idle allocations, and returns whether there were any."""
        trimmed = self._allocator.trim()
        self.report()
        return trimmed

    def capacity(self) -> int:
        """Returns how many bytes could be allocated if every present allocation were freed."""
        return self.budget.total + self._headroom_after([Need(1, "weights")]) + 1

    def long_lived_bytes(self) -> int:
        """Returns the bytes that models and tensors hold, which are not worth waiting for."""
        return sum(
            block.size for block, holders in self.store.alive.items() if not all(map(will_release_soon, holders))
        )

    def usage(self) -> Usage:
        busy, total = sum(block.size for block in self._needs), self.budget.total
        return Usage(sum(need.size for need in self._needs.values()), busy, total - busy, total)

    def report(self) -> None:
        """Writes the memory's present usage to the traces that are being recorded."""
        for file in self._chrome_traces.files:
            usage = self.usage()
            file.counter(f"memory{self._backend.label}", time.perf_counter(), busy=usage.busy, free=usage.free)

    def close(self) -> None:
        for lease in {lease for leases in self.store.alive.values() for lease in leases}:
            self.store.dispose_after(lease)
        self.trim()

    def _serve(self) -> None:
        """Answers the waiting requests in order, until one has to go on waiting."""
        while self._queue:
            waiter = self._queue[0]
            try:
                waiter.outcome = self._admit(waiter.lease, waiter.needs)
            except LaharError as error:
                waiter.outcome = error
            if waiter.outcome is None:
                return
            waiter.lease.fully_reserved = not isinstance(waiter.outcome, LaharError)
            self._queue.pop(0).served.set()

    def _admit(self, lease: Lease, needs: Sequence[Need]) -> list[Block] | None:
        """Returns the blocks, or None if they are worth waiting for. Otherwise it raises OutOfMemoryError."""
        if (blocks := self._grant(lease, needs)) is not None:
            return blocks

        def may_yield(holder: Hashable) -> bool:
            return isinstance(holder, Lease) and holder.preemptible and holder.arrival != lease.arrival

        def stays(holder: Hashable) -> bool:
            return not (will_release_soon(holder) or may_yield(holder))

        needed, alive = sum(need.size for need in needs), self.store.alive
        staying = sum(block.size for block, holders in alive.items() if any(map(stays, holders)))
        if needed + staying <= self.budget.limit:
            if any(all(map(will_release_soon, holders)) for holders in alive.values()):
                return None
            if victims := [x for holders in alive.values() for x in holders if isinstance(x, Lease) and may_yield(x)]:
                self._preempt(max(victims, key=lambda victim: victim.arrival), lease)
                return None
            if self._allocator.trim():  # The process may shrink by more than the budget expects.
                return self._admit(lease, needs)
        raise self._refusal(lease, needed, stays)

    def _preempt(self, victim: Lease, favoured: Lease) -> None:
        assert victim.scope is not None
        victim.scope.cancel()
        victim.restart = self._restarts.setdefault(favoured, trio.Event())

    def _wake_preempted(self, favoured: Lease) -> None:
        if favoured in self._restarts:
            self._restarts.pop(favoured).set()

    def _grant(self, lease: Lease, needs: Sequence[Need]) -> list[Block] | None:
        """Returns all the blocks, allocating if the budget allows, or None if there is no room for them now."""
        blocks = [self._allocator.take(need) for need in needs]
        missing = [need for need, block in zip(needs, blocks, strict=True) if block is None]
        if missing and self._headroom_after(missing) + self._allocator.idle_bytes() < 0:
            self._give_back(blocks)
            # What was found may have been too generous, and so have left no room for the rest.
            return self._grant(lease, needs) if any(blocks) and self._allocator.trim() else None
        try:
            for place, need in enumerate(needs if missing else ()):
                if blocks[place] is None:
                    self._allocator.trim(until=lambda: self._headroom_after(missing) >= 0)
                    # The allocation for an earlier need may have room for this one too.
                    blocks[place] = self._allocator.take(need) or self._allocator.grow(
                        need, self._headroom_after(missing)
                    )
                    missing.remove(need)
        except LaharError:
            self._give_back(blocks)
            raise
        granted = list(filter(None, blocks))
        self._account_for(lease, needs, granted)
        return granted

    def _account_for(self, lease: Lease, needs: Iterable[Need], blocks: list[Block]) -> None:
        self._needs.update(zip(blocks, needs, strict=True))
        self.store.hold(lease, blocks)
        self.report()

    def _account_for_eager(self, lease: Lease, needs: Iterable[Need], blocks: list[Block]) -> None:
        self._account_for(lease, needs, [self._allocator.cut(block) for block in blocks])
        lease.eager_blocks, lease.fully_reserved = (), True

    def _release(self, lease: Lease, keeping: Collection[Block] | None) -> None:
        if self.store.dispose_after(lease, keeping or ()):
            self.report()
        if keeping is None:
            self._wake_preempted(lease)
        self._serve()

    def _headroom_after(self, needs: Sequence[Need]) -> int:
        """Returns what would be left of the budget after new allocations of exactly these sizes."""
        resident = None
        if self.budget.resident_limit is not None:
            inside = [need.size for need in needs if self._backend.in_process_memory or need.kind == "staging"]
            elsewhere = sum(need.size for need in needs) - sum(inside)
            resident = _process_rss() + self._allocator.unwritten_bytes() - elsewhere if inside else None
        return self.budget.room(resident) - sum(need.size for need in needs)

    def _give_back(self, blocks: Iterable[Block | None]) -> None:
        for block in filter(None, blocks):
            self._allocator.release(block)

    def _dispose(self, block: Block) -> None:
        if self._backend.target.runs_kernels:  # On the host, part of an arena only stands for arrays that NumPy makes.
            self._allocator.mark_written(block)
        del self._needs[block]
        self._allocator.release(block)

    def _refusal(self, requester: Lease, needed: int, counts: Callable[[Hashable], bool]) -> OutOfMemoryError:
        """Returns the error for a request that cannot fit. It names the holders for which `counts` is true."""
        held: Counter[str] = Counter()
        pinned = set()
        for block, holders in self.store.alive.items():
            if names := [(x is requester, x.name) for x in holders if isinstance(x, Lease) and counts(x)]:
                held[min(names)[1]] += block.size
                pinned.add(block.allocation)
        return self.budget.refusal(requester.name, needed, held, sum(x.size for x in pinned), _process_rss())


def _process_rss() -> int:
    import psutil  # Only `resident_limit` needs it, and it is slow to import.

    return psutil.Process().memory_info().rss
