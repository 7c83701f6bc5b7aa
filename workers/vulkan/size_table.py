"""The size table: the small buffer through which one recording serves a whole bucket of sizes.

    [ sizes of a dispatch | sizes of another | … | x, 1, 1 | x, 1, 1 | … ]
      read by kernels, as uniform buffers          read by vkCmdDispatchIndirect

Dispatches that need the same numbers share them, so repeated layers do not make the table longer. It belongs to its
recording, as the command buffers do, and lies outside the budget like them. The host writes it before submitting, which
needs no barrier.
"""

import struct
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from lahar.graphs.ir.formulas import Formula, listed
from lahar.graphs.ir.sizes import Size, Sizes, Symbol
from lahar.workers.backend import Block
from lahar.workers.commands import Dispatch
from lahar.workers.vulkan import memory, vk
from lahar.workers.vulkan.device import Device

SMALLEST, SHARED = 256, 256 << 10
"""The least bytes of a table, which every alignment divides, and of an allocation that tables share."""


class TableMemory:
    """Room for one device's tables, in powers of two, cut from a few allocations that last. Any thread may use it."""

    def __init__(self, device: Device, owner: ExitStack) -> None:
        self.device, self._owner, self._lock = device, owner, threading.Lock()
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._rest: Block | None = None

    def borrow(self, borrower: ExitStack, size: int) -> Block:
        size = max(1 << (size - 1).bit_length(), SMALLEST)
        with self._lock:
            block = self._free[size].pop() if self._free[size] else self._cut(size)
        borrower.callback(self._free[size].append, block)
        return block

    def _cut(self, size: int) -> Block:
        if not self._rest or self._rest.size < size:
            allocation = memory.allocate_table(self.device, max(size, SHARED))
            self._owner.callback(allocation.free)
            self._rest = Block(allocation, 0, allocation.size)
        rest, self._rest = self._rest, Block(self._rest.allocation, self._rest.offset + size, self._rest.size - size)
        return rest._replace(size=size)


class SizeTable:
    """One recording's table, in `copies` that follow one another, for as many iterations of a loop."""

    def __init__(self, room: TableMemory, owner: ExitStack, dispatches: Iterable[Dispatch], copies: int) -> None:
        self._device = device = room.device
        self._alignment = max(device.adapter.properties["minUniformBufferOffsetAlignment"], 16)
        self._formula, self._format, self._words = Formula(), ["="], list[str]()
        self._length = 0
        self._sizes: dict[tuple[Size, ...], int] = {}
        self._counts: dict[tuple[int, tuple[Size, ...]], int] = {}
        for dispatch in dispatches:
            if dispatch.sizes and dispatch.sizes not in self._sizes:
                self._sizes[dispatch.sizes] = self._append([self._word(size) for size in dispatch.sizes])
            if dispatch.limits and (dispatch.groups, dispatch.limits) not in self._counts:
                least = f"min{listed(map(self._formula.size, (dispatch.groups, *dispatch.limits)))}"
                self._counts[dispatch.groups, dispatch.limits] = self._append([f"max({least}, 0)", "1", "1"])

        self._held: list[Mapping[Symbol, int] | None] = [None] * copies
        if self._length:
            self._block = room.borrow(owner, self._length * copies)
            self._allocation = memory.allocation_of(self._block)
            pack = self._formula.constant(struct.Struct("".join(self._format)).pack_into)
            self._formula.add(f"{pack}(table, offset, {', '.join(self._words)})")
            self._write = self._formula.function("values, table, offset")

    def sizes_of(self, dispatch: Dispatch, copy: int) -> tuple[vk.Handle, int, int]:
        """The buffer, offset and range of a dispatch's uniform buffer."""
        offset = self._start(copy) + self._sizes[dispatch.sizes]
        return self._allocation.buffer, offset, -(-len(dispatch.sizes) // 4) * 16

    def count_of(self, dispatch: Dispatch, copy: int) -> tuple[vk.Handle, int]:
        """The buffer and offset of a dispatch's number of workgroups."""
        return self._allocation.buffer, self._start(copy) + self._counts[dispatch.groups, dispatch.limits]

    def fill(self, sizes: Sizes, copy: int) -> None:
        """Writes the words for these sizes to one copy of the table, unless it has them already."""
        if self._length and self._held[copy] != sizes.values:
            self._held[copy] = None  # In case the write is interrupted.
            self._write(sizes.values, self._allocation.mapped, self._start(copy))
            memory.synchronize(self._device, [self._block], "Flush")
            self._held[copy] = sizes.values

    def _start(self, copy: int) -> int:
        return self._block.offset + copy * self._length

    def _word(self, size: Size) -> str:
        return f"{self._formula.size(size)} & 0xFFFFFFFF"

    def _append(self, words: list[str]) -> int:
        padding, offset = -4 * len(words) % self._alignment, self._length
        self._format.append(f"{len(words)}I{padding}x")
        self._words += words
        self._length += 4 * len(words) + padding
        return offset
