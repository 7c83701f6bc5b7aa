"""The pools of one group of carried tensors, and the count of how many states list each row (tracing/carry.py)."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.tracing.carry import Carried
from lahar.scheduler.memory import copying
from lahar.scheduler.memory.allocator import Need
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.manager import MemoryManager
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.workers.backend import Backend, Block

FIRST_ROWS = 64
"""A pool of growing tensors starts with so many, if there is room."""


class Pool:
    def __init__(self, tensors: Sequence[Carried], backend: Backend, memory: MemoryManager, owner: str) -> None:
        self.tensors, self._backend, self._memory, self._name = tensors, backend, memory, f"the states of {owner}"
        self._row_bytes = {x: math.prod(x.row) * x.dtype.itemsize for x in tensors}
        self._blocks: dict[Carried, tuple[Block, Lease, int]] = {}
        """Each tensor's block, the lease on it, and how many rows it was made for."""
        self._users = np.zeros(0, np.int32)
        self.free: Array = np.zeros(0, np.int32)
        """The rows that no state lists, lowest first, so that the highest can be given back."""
        self.arrays: dict[str, DeviceArray] = {}
        self.shapes = {x.pool: (1, *x.row) for x in tensors}

    @property
    def row_bytes(self) -> int:
        return sum(self._row_bytes.values())

    def hold(self, rows: Array) -> None:
        self._users[rows] += 1
        self._find_free()

    def release(self, rows: Array) -> None:
        self._users[rows] -= 1
        self._find_free()

    def recount(self, lists: Iterable[Array]) -> None:
        self._users[:] = 0
        for rows in lists:
            self._users[rows] += 1
        self._find_free()

    def fits(self, fresh: int) -> bool:
        return bool(self.arrays) and len(self.free) >= fresh

    def least(self, fresh: int) -> int:
        """The fewest rows that hold those in use where they are, and so many more."""
        used = np.flatnonzero(self._users)
        return max(int(used[-1]) + 1 if used.size else 1, used.size + fresh)

    def generous(self, fresh: int) -> int:
        """Twice the rows that there are, or as near to that as leaves room for as much again."""
        least, most = self.least(fresh), self._backend.target.allocation_bytes // max(*self._row_bytes.values(), 1)
        first = 2 if self.tensors[0].axis is None else FIRST_ROWS
        for rows in (max(1 << (least - 1).bit_length(), first), least + least // 8):
            if rows <= most and self._memory.has_room([Need(2 * (rows - len(self._users)) * self.row_bytes, "tensor")]):
                return rows
        return least

    def is_roomy(self) -> bool:
        return len(self._users) > max(4 * self.least(0), FIRST_ROWS * (self.tensors[0].axis is not None))

    async def resize(self, rows: int) -> None:
        """No run may be using it. Tensors move one at a time, so that this needs little memory beyond the result.

        If it fails halfway, all that the states hold is still there.
        """
        self._set_rows(min(rows, len(self._users)))
        try:
            for tensor in self.tensors:
                if tensor not in self._blocks or self._blocks[tensor][2] != rows:
                    await self._move(tensor, rows)
            self._set_rows(rows)
        finally:
            complete = len(self._blocks) == len(self.tensors) and len(self._users)
            self.arrays = {
                x.pool: DeviceArray(self._blocks[x][0], (len(self._users), *x.row), x.dtype)
                for x in (self.tensors if complete else ())
            }
            self.shapes |= {name: x.shape for name, x in self.arrays.items()}

    async def shrink(self) -> None:
        if self._users.any():
            await self.resize(self.least(0))
        else:
            self.clear()

    def clear(self) -> None:
        """No state may list a row."""
        while self._blocks:
            self._memory.release(self._blocks.popitem()[1][1])
        self._set_rows(0)
        self.arrays = {}

    async def _move(self, tensor: Carried, rows: int) -> None:
        target, lease, size = self._backend.target, Lease(self._name), rows * self._row_bytes[tensor]
        if size > target.allocation_bytes:
            raise OutOfMemoryError(
                f"{self._name} need {size:,} bytes for {tensor.input!r}, but the device allocates at most "
                f"{target.allocation_bytes:,} in one piece. Close or reset some of them."
            )
        try:
            (block,) = await self._memory.reserve(lease, [Need(target.room_for(size), "tensor")])
            if old := self._blocks.get(tensor):
                kept = target.room_for(len(self._users) * self._row_bytes[tensor])
                await self._memory.retrying(partial(copying.transfer, self._backend, old[0], 0, block, 0, kept))
            self._memory.store.hold(holder := Lease(self._name), [block])
            self._blocks[tensor] = block, holder, rows
            if old:
                self._memory.release(old[1])
        finally:
            self._memory.release(lease)

    def _set_rows(self, rows: int) -> None:
        self._users = np.pad(self._users[:rows], (0, max(rows - len(self._users), 0)))
        self._find_free()

    def _find_free(self) -> None:
        self.free = np.flatnonzero(self._users == 0).astype(np.int32)
