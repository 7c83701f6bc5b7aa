"""A pool: the device memory in which many states keep one group of carried tensors, as rows (tracing/carry.py).

Each state lists its rows, and the pool counts how many held lists have each row. Holding or releasing a list costs only
the list's own length, since the free rows are kept as a stack. Whatever looks at the whole pool happens only when it
doubles, or when three quarters of it have come free.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.target import MIB
from lahar.graphs.tracing.carry import Carried
from lahar.scheduler.memory import copying
from lahar.scheduler.memory.allocator import Need
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.runtime.copy_stages import gather_stage, scatter_stage
from lahar.scheduler.runtime.executable import Executable
from lahar.workers.backend import Block

FIRST_ROWS = 64
"""A pool of growing tensors starts with this many rows, if there is room."""

MOVED_AT_ONCE = 4 * MIB
"""Rows are read and written in pieces of this many bytes, or of a 64th of the budget if that is less."""

NO_ROWS = np.zeros(0, np.intp)


@dataclass(eq=False, slots=True)
class Rows:
    """A list of a pool's rows. Creating one holds none of them. While it is held, the pool may renumber it."""

    pool: Pool
    numbers: Array


class _Storage(NamedTuple):
    """The memory of one of a pool's tensors."""

    block: Block
    lease: Lease
    rows: int
    """How many rows the block was made for."""


class Pool:
    """One block for each tensor of a group. The blocks share their row numbers, and so one count for each row.

    1. A row never changes while a state lists it. Runs write only fresh rows, so forks share the old ones.
    2. A row is on the stack of free rows exactly if its count is 0.
    3. Rows move only in `resize`, which renumbers the held lists. No run may be using the pool then.
    """

    def __init__(self, tensors: Sequence[Carried], executable: Executable) -> None:
        self.tensors, self.axis, self._executable = tensors, tensors[0].axis, executable
        self._row_bytes = {x: math.prod(x.row) * x.dtype.itemsize for x in tensors}
        self.row_bytes = sum(self._row_bytes.values())
        self._storage: dict[Carried, _Storage] = {}
        self.arrays: dict[str, DeviceArray] = {}
        self.lists: set[Rows] = set()
        """The lists that are held."""
        self._counts = np.zeros(0, np.int32)
        self._free, self.free_rows = NO_ROWS, 0
        """A stack of the rows that no held list has, and the stack's height."""

    @property
    def size(self) -> int:
        return len(self._counts)

    @property
    def used(self) -> int:
        return self.size - self.free_rows

    def next_free(self, count: int) -> Rows:
        """Returns the top `count` free rows. If they are to be used, no other list may take free rows before them."""
        return Rows(self, self._free[self.free_rows - count : self.free_rows][::-1].copy())

    def hold(self, rows: Rows) -> None:
        self.lists.add(rows)
        counts = self._counts[rows.numbers]
        self._counts[rows.numbers] = counts + 1
        self.free_rows -= len(counts) - int(np.count_nonzero(counts))

    def release(self, rows: Rows) -> None:
        self.lists.remove(rows)
        self._counts[rows.numbers] = counts = self._counts[rows.numbers] - 1
        if not counts.all():
            freed = rows.numbers[counts == 0]
            self._free[self.free_rows : self.free_rows + len(freed)] = freed[::-1]
            self.free_rows += len(freed)

    def recount(self, size: int) -> None:
        """Rebuilds the counts and the stack for a pool of this size. The lowest free row ends up on top."""
        self._counts = np.zeros(size, np.int32)
        for rows in self.lists:
            self._counts[rows.numbers] += 1
        free = np.flatnonzero(self._counts == 0)[::-1]
        self._free, self.free_rows = np.pad(free, (0, size - len(free))), len(free)

    def size_with_headroom(self, least: int) -> int:
        """Returns a size of at least `least` rows: the next power of two, or an eighth more, or no more at all.

        It takes the largest whose growth would leave as much memory free as it uses.
        """
        most = self._executable.backend.target.allocation_bytes // max(*self._row_bytes.values(), 1)
        for size in (max(1 << (least - 1).bit_length(), 2 if self.axis is None else FIRST_ROWS), least + least // 8):
            more = Need(2 * (size - self.size) * self.row_bytes, "tensor")
            if size <= most and (size <= self.size or self._executable.memory.has_room([more])):
                return size
        return least

    # No run may be using the pool during any of these.

    async def resize(self, size: int) -> None:
        """Moves the pool to blocks of `size` rows. If it fails halfway, every held row is still there.

        All tensors move in one submission or, if memory is short, one at a time, which needs little beyond the result.
        """
        if size < self.size:
            await self._compact(size)
        try:
            resized = {x for x, storage in self._storage.items() if storage.rows == size}  # By a call that failed.
            needs = {x: self._need(x, size) for x in self.tensors if x not in resized}
            if self._executable.memory.has_room([Need(sum(x.size for x in needs.values()), "tensor")]):
                with suppress(OutOfMemoryError):
                    await self._move(needs, size)
                    needs = {}
            for tensor, need in needs.items():
                await self._move({tensor: need}, size)
            self.recount(size)
        finally:
            self.arrays = {
                x.pool: DeviceArray(self._storage[x].block, (self.size, *x.row), x.dtype)
                for x in self.tensors
                if self.size
            }

    def clear(self) -> None:
        """Frees the pool's memory. No list may be held."""
        while self._storage:
            _, storage = self._storage.popitem()
            self._executable.memory.release(storage.lease)
        self.recount(0)
        self.arrays = {}

    async def read(self, tensor: Carried, numbers: Array) -> Array:
        """Downloads these rows of one tensor."""
        stage = gather_stage(1 + len(tensor.row), tensor.dtype)
        rows = np.empty((len(numbers), *tensor.row), tensor.dtype)
        for piece in self._pieces(tensor, len(numbers)):
            given = {"rows": numbers[piece].astype(np.int64), "shape": np.array(rows[piece].shape)}
            rows[piece] = (await self._executable.compute(stage, {"x": self.arrays[tensor.pool], **given}))["y"]
        return rows

    async def write(self, tensor: Carried, numbers: Array, rows: Array) -> None:
        """Uploads `rows` to the rows with these numbers."""
        pool = self.arrays[tensor.pool]
        for piece in self._pieces(tensor, len(numbers)):
            given = {"rows": numbers[piece, None].astype(np.int64), "updates": rows[piece]}
            await self._executable.compute(scatter_stage(tensor.dtype), {"x": pool, **given}, {"y": pool})

    def _pieces(self, tensor: Carried, count: int) -> list[slice]:
        most = min(MOVED_AT_ONCE, self._executable.memory.budget.limit // 64)
        step = max(most // (self._row_bytes[tensor] + 8), 1)  # Each row also has its number, as an int64.
        return [slice(start, start + step) for start in range(0, count, step)]

    async def _compact(self, size: int) -> None:
        """Copies the rows from `size` on into free rows before it, and then has the lists use the copies."""
        sources = size + np.flatnonzero(self._counts[size:])
        copies = np.flatnonzero(self._counts[:size] == 0)[: len(sources)]
        for tensor in self.tensors:
            for piece in self._pieces(tensor, len(sources)):
                await self.write(tensor, copies[piece], await self.read(tensor, sources[piece]))
        renumbered = np.arange(self.size)
        renumbered[sources] = copies
        for rows in self.lists:
            rows.numbers = renumbered[rows.numbers]
        self.recount(size)

    @property
    def _name(self) -> str:
        return f"the states of {self._executable.name}"

    def _need(self, tensor: Carried, rows: int) -> Need:
        target, size = self._executable.backend.target, rows * self._row_bytes[tensor]
        if size > target.allocation_bytes:
            raise OutOfMemoryError(
                f"{self._name} need {size:,} bytes for {tensor.input!r}, but the device allocates at most "
                f"{target.allocation_bytes:,} in one piece. Close or reset some of them."
            )
        return Need(target.room_for(size), "tensor")

    async def _move(self, needs: Mapping[Carried, Need], rows: int) -> None:
        """Copies these tensors to new blocks of this many rows, and releases their old blocks."""
        backend, memory, lease = self._executable.backend, self._executable.memory, Lease(self._name)
        try:
            blocks = dict(zip(needs, await memory.reserve(lease, list(needs.values())), strict=True))
            old = {x: self._storage[x] for x in needs if x in self._storage}
            if self.used:
                sizes = {x: backend.target.room_for(self.size * self._row_bytes[x]) for x in old}
                await copying.transfer_all(backend, [(old[x].block, 0, blocks[x], 0, sizes[x]) for x in old])
            for tensor, block in blocks.items():
                memory.store.hold(holder := Lease(self._name), [block])
                self._storage[tensor] = _Storage(block, holder, rows)
            for storage in old.values():
                memory.release(storage.lease)
        finally:
            memory.release(lease)
