"""The sub-allocator, which cuts blocks out of a few large allocations. Drivers may allow as few as 4,096 of those.

    a shared allocation   [ tensor | tensor |  gap  | tensor |     gap     ]   at most `shared_bytes`
    a dedicated one       [ a large arena                         ........ ]   one block, of at least half its size

Each kind of block has allocations of its own, so a tensor that lasts never pins the memory of an arena that passes.
A request takes the smallest gap that fits, and ties always fall the same way. So a run that repeats gets the very
blocks that its commands were recorded for.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from lahar.graphs.errors import OutOfMemoryError
from lahar.scheduler.memory.budget import Budget
from lahar.workers.backend import Allocation, Backend, Block
from lahar.workers.commands import BlockKind

GROWTH = 3
"""A new shared allocation has room for this many times the number of blocks that its kind has now."""


class Need(NamedTuple):
    """A request for one block."""

    size: int
    """The block's bytes, which are a multiple of the target's alignment."""
    kind: BlockKind


@dataclass(eq=False)
class _Slab:
    """An allocation, and its gaps. Neighbouring gaps are always merged."""

    allocation: Allocation
    kind: BlockKind
    number: int
    ends: dict[int, int] = field(default_factory=dict)
    """Where each gap ends, by its start."""
    starts: dict[int, int] = field(default_factory=dict)
    """Where each gap starts, by its end."""
    written: int = 0
    """The bytes from this offset on have never been written, and so do not yet show in the process's resident memory.
    """

    @property
    def idle(self) -> bool:
        return self.ends.get(0) == self.allocation.size


_Gap = tuple[int, int, int, _Slab]
"""A gap as its size, its slab's number, its start and its slab, so that gaps sort by size."""


def _around(block: Block, gap: _Gap) -> list[_Gap]:
    """Returns what is left of a gap once a block is cut from it."""
    size, number, start, slab = gap
    if block.allocation is not slab.allocation or not start <= block.offset < start + size:
        return [gap]
    end = block.offset + block.size
    return [(block.offset - start, number, start, slab), (start + size - end, number, end, slab)]


class Allocator:
    """Cuts blocks from allocations. It charges each allocation to the budget, but its caller must check for room."""

    def __init__(self, backend: Backend, budget: Budget) -> None:
        self._backend, self._budget = backend, budget
        self._slabs: dict[Allocation, _Slab] = {}
        self._gaps: defaultdict[BlockKind, list[_Gap]] = defaultdict(list)
        """The gaps of each kind of block, smallest first."""
        self._found: dict[Need, Block | None] = {}
        """What `find` has answered since the gaps last changed. Eager runs change no gap, and ask the same again."""
        self._blocks: Counter[BlockKind] = Counter()
        self._numbers = count()

    def find(self, need: Need, taken: Iterable[Block] = ()) -> Block | None:
        """Returns the block that `take` would give after the blocks `taken`, or None. It changes nothing."""
        gaps = self._gaps[need.kind]
        for block in taken:
            if self._slabs[block.allocation].kind == need.kind:
                gaps = sorted(piece for gap in gaps for piece in _around(block, gap) if piece[0])
        if gaps is not self._gaps[need.kind]:
            return self._best_fit(need, gaps)
        return self._found.get(need) or self._found.setdefault(need, self._best_fit(need, gaps))

    def take(self, need: Need) -> Block | None:
        """Returns a block from an existing allocation, or None if none has room."""
        return (block := self.find(need)) and self.cut(block)

    def cut(self, block: Block) -> Block:
        """Takes the block that `find` has returned."""
        slab = self._slabs[block.allocation]
        if (start := block.offset + block.size) < (end := self._remove_gap(slab, block.offset)):
            self._add_gap(slab, start, end)
        self._blocks[slab.kind] += 1
        return block

    def grow(self, need: Need, spare: int) -> Block:
        """Returns a block from a new allocation, which is larger than the need by at most an eighth of `spare`."""
        # Shapes that grow leave smaller allocations behind. A few small ones stay, and with them their recordings.
        outgrown = [slab for slab in self._idle() if slab.kind == need.kind and slab.allocation.size < need.size]
        while sum(slab.allocation.size for slab in outgrown) > min(2 * need.size, self._budget.shared_bytes):
            self._free(outgrown.pop())
        try:
            allocation = self._backend.allocate(self._with_headroom(need, spare // 8), need.kind == "staging")
        except OutOfMemoryError:
            self.trim()
            allocation = self._backend.allocate(need.size, need.kind == "staging")
        self._budget.charge(allocation.size, on_host=self._on_host(allocation))
        slab = self._slabs[allocation] = _Slab(allocation, need.kind, next(self._numbers))
        self._add_gap(slab, 0, allocation.size)
        return self.cut(self._block(slab, 0, need.size))

    def release(self, block: Block) -> None:
        """Gives a block back. An allocation that is left idle is kept for reuse, unless it held weights."""
        slab, start, end = self._slabs[block.allocation], block.offset, block.offset + block.size
        if start in slab.starts:
            self._remove_gap(slab, start := slab.starts[start])
        if end in slab.ends:
            end = self._remove_gap(slab, end)
        self._add_gap(slab, start, end)
        self._blocks[slab.kind] -= 1
        if slab.kind == "weights" and slab.idle:
            self._free(slab)

    def trim(self, until: Callable[[], bool] = lambda: False) -> bool:
        """Frees idle allocations, oldest first, until `until()` is true. Returns whether there were any."""
        idle = self._idle()
        for slab in idle:
            if not until():
                self._free(slab)
        return bool(idle)

    def idle_bytes(self) -> int:
        return sum(slab.allocation.size for slab in self._idle())

    def mark_written(self, block: Block) -> None:
        slab = self._slabs[block.allocation]
        slab.written = max(slab.written, block.offset + block.size)

    def unwritten_bytes(self) -> int:
        """Returns how much the process will grow as what has been allocated comes into use."""
        slabs = self._slabs.values()
        return sum(
            x.allocation.size - x.written for x in slabs if self._backend.in_process_memory or x.allocation.staging
        )

    def _best_fit(self, need: Need, gaps: list[_Gap]) -> Block | None:
        for place in range(bisect_left(gaps, (need.size,)), len(gaps)):
            _, _, start, slab = gaps[place]
            if slab.allocation.size <= max(self._budget.shared_bytes, 2 * need.size):
                return self._block(slab, start, need.size)
        return None

    def _with_headroom(self, need: Need, extra: int) -> int:
        """Returns the size to allocate: with room for more blocks like this one, or for a slightly larger one."""
        most = min(need.size + extra, self._backend.target.allocation_bytes)
        copies = min(GROWTH * self._blocks[need.kind], min(self._budget.shared_bytes, most) // need.size)
        if copies > 1:
            return copies * need.size
        rounded = need.size + -need.size % (1 << max(need.size.bit_length() - 4, 0))
        return rounded if rounded <= most and need.kind != "weights" else need.size

    def _block(self, slab: _Slab, start: int, size: int) -> Block:
        dedicated = slab.allocation.size > self._budget.shared_bytes
        return Block(slab.allocation, start, slab.allocation.size if dedicated else size)

    def _add_gap(self, slab: _Slab, start: int, end: int) -> None:
        self._found.clear()
        slab.ends[start], slab.starts[end] = end, start
        insort(self._gaps[slab.kind], (end - start, slab.number, start, slab))

    def _remove_gap(self, slab: _Slab, start: int) -> int:
        self._found.clear()
        end, gaps = slab.ends.pop(start), self._gaps[slab.kind]
        del slab.starts[end], gaps[bisect_left(gaps, (end - start, slab.number, start))]
        return end

    def _idle(self) -> list[_Slab]:
        return [slab for slab in self._slabs.values() if slab.idle]

    def _free(self, slab: _Slab) -> None:
        self._remove_gap(slab, 0)
        del self._slabs[slab.allocation]
        self._budget.refund(slab.allocation.size, on_host=self._on_host(slab.allocation))
        self._backend.free(slab.allocation)

    def _on_host(self, allocation: Allocation) -> bool:
        return allocation.staging or self._backend.place == "host"
