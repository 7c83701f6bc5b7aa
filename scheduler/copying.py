"""Moves arrays between the host and blocks, through staging where a block cannot be mapped."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import trio

from lahar.graphs.primitives import Array
from lahar.graphs.target import MIB, Target
from lahar.scheduler.budget import Need
from lahar.workers.crew import Crew
from lahar.workers.memory import Block
from lahar.workers.segments import Region, Segment, Transfer

STAGING_BYTES = 8 * MIB
BYTE = np.dtype(np.uint8)

T = TypeVar("T")


async def off_thread_if_large(size: int, copy: Callable[[], T]) -> T:
    """A small copy takes less time than handing it to a thread."""
    return await trio.to_thread.run_sync(copy) if size > 2 * MIB else copy()


def staging_for(size: int, target: Target) -> list[Need]:
    return [Need(min(size, STAGING_BYTES), staging=True)] if target.staged else []


async def write(crew: Crew, array: Array, block: Block, offset: int, staging: Block | None = None) -> None:
    if staging is None:
        await off_thread_if_large(array.nbytes, lambda: np.copyto(block.array(offset, array.shape, array.dtype), array))
        return
    data = (await off_thread_if_large(array.nbytes, array.ravel)).view(BYTE)
    for start in range(0, data.size, staging.size):
        piece = data[start : start + staging.size]
        await write(crew, piece, staging, 0)
        await _transfer(crew, staging, 0, block, offset + start, piece.size)


async def read(crew: Crew, array: Array, block: Block, offset: int, staging: Block | None = None) -> None:
    """Fills a contiguous array."""
    if staging is None:
        await off_thread_if_large(array.nbytes, lambda: np.copyto(array, block.array(offset, array.shape, array.dtype)))
        return
    data = array.reshape(-1).view(BYTE)
    for start in range(0, data.size, staging.size):
        piece = data[start : start + staging.size]
        await _transfer(crew, block, offset + start, staging, 0, piece.size)
        await read(crew, piece, staging, 0)


async def _transfer(crew: Crew, source: Block, start: int, destination: Block, offset: int, size: int) -> None:
    transfer = Transfer(Region(("tensor", 0), start, size), Region(("tensor", 1), offset, size))
    await crew.execute([Segment((transfer,))], {("tensor", 0): source, ("tensor", 1): destination})
