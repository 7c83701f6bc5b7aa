"""Moves arrays between the host and blocks, through staging where a block cannot be mapped."""

from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

import numpy as np
import trio

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.target import MIB, Target
from lahar.graphs.threads import for_each
from lahar.scheduler.memory.allocator import Need
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import BlockName, Region, Segment, Transfer
from lahar.workers.eager import ensure_task

STAGING_BYTES = 8 * MIB
INLINE_COPY_BYTES = 2 * MIB
"""A copy of no more than this many bytes takes less time than handing it to a thread."""
BYTE = np.dtype(np.uint8)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


async def off_thread_if_large(size: int, copy: Callable[[*Ts], T], *arguments: *Ts) -> T:
    if size <= INLINE_COPY_BYTES:
        return copy(*arguments)
    await ensure_task()
    return await trio.to_thread.run_sync(copy, *arguments)


def staging_for(size: int, target: Target) -> list[Need]:
    """Returns the need for a staging block through which to copy `size` bytes, if the device needs one."""
    return [Need(min(size, STAGING_BYTES), "staging")] if target.staged else []


async def write(backend: Backend, array: Array, block: Block, offset: int, staging: Block | None = None) -> None:
    """Copies an array into a block at `offset`."""
    if staging is None:
        await off_thread_if_large(array.nbytes, lambda: np.copyto(block.array(offset, array.shape, array.dtype), array))
        return
    data = (await off_thread_if_large(array.nbytes, array.ravel)).view(BYTE)
    for start in range(0, data.size, staging.size):
        piece = data[start : start + staging.size]
        await write(backend, piece, staging, 0)
        await transfer(backend, staging, 0, block, offset + start, piece.size)


async def read(backend: Backend, array: Array, block: Block, offset: int, staging: Block | None = None) -> None:
    """Fills a contiguous array from a block at `offset`."""
    if staging is None:
        await off_thread_if_large(array.nbytes, lambda: np.copyto(array, block.array(offset, array.shape, array.dtype)))
        return
    data = array.reshape(-1).view(BYTE)
    for start in range(0, data.size, staging.size):
        piece = data[start : start + staging.size]
        await transfer(backend, block, offset + start, staging, 0, piece.size)
        await read(backend, piece, staging, 0)


async def transfer(backend: Backend, source: Block, start: int, destination: Block, offset: int, size: int) -> None:
    await transfer_all(backend, [(source, start, destination, offset, size)])


async def transfer_all(backend: Backend, copies: Sequence[tuple[Block, int, Block, int, int]]) -> None:
    """Makes copies that do not overlap, each given as (source, start, destination, offset, size).

    They share one submission. On a software driver threads make them, since the driver would use only one core.
    """
    if len(copies) > 1 and not (backend.target.staged or backend.target.needs_many_workgroups):
        await ensure_task()
        await trio.to_thread.run_sync(for_each, _copy, copies, sum(x[-1] for x in copies) // INLINE_COPY_BYTES)
        return
    blocks, commands = dict[BlockName, Block](), []
    for source, start, destination, offset, size in copies:
        read, written = Region(("tensor", len(blocks)), start, size), Region(("tensor", len(blocks) + 1), offset, size)
        blocks |= {read.block: source, written.block: destination}
        commands.append(Transfer(read, written))
    if commands:
        await backend.execute([Segment(tuple(commands))], blocks)


def _copy(copy: tuple[Block, int, Block, int, int]) -> None:
    source, start, destination, offset, size = copy
    np.copyto(destination.array(offset, (size,), BYTE), source.array(start, (size,), BYTE))
