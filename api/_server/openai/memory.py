"""Shares the engine's memory among requests that each fit alone, but may not fit together."""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from lahar.graphs.errors import OutOfMemoryError

T = TypeVar("T")

_TRIES_BESIDE_OTHERS = 4
"""Work that has failed so often gets the engine to itself. So it ends, or learns that it can never fit."""


class MemoryQueue:
    """Nobody knows how long a reply will grow, so all work starts at once until some of it runs out of memory.

    From then on, only as many run as did fit. Each success lets one more try, and an idle engine forgets the limit.
    """

    def __init__(self) -> None:
        self._running, self._started, self._most = 0, 0, math.inf
        self._front = trio.StrictFIFOLock()
        """Held by the work that is next to start, which alone waits in `_for_an_end`."""
        self._for_an_end = trio.lowlevel.ParkingLot()

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Calls `work` until it fits. It must free its memory when it fails, and go on from there at its next call.

        Raises OutOfMemoryError only if the work has failed with no other beside it.
        """
        if not (self._running or self._front.locked()):
            self._most = math.inf
        for _ in range(_TRIES_BESIDE_OTHERS):
            async with self._front:
                while self._running >= self._most:
                    await self._for_an_end.park()
            began_alone, number = not self._running, self._started + 1
            try:
                return await self._try(work)
            except OutOfMemoryError:
                if began_alone and self._started == number:
                    raise
                self._most = max(self._running, 1)
        async with self._front:
            while self._running:
                await self._for_an_end.park()
            return await self._try(work)

    async def _try(self, work: Callable[[], Awaitable[T]]) -> T:
        self._running, self._started = self._running + 1, self._started + 1
        try:
            result = await work()
            self._most += 1
            return result
        finally:
            self._running -= 1
            self._for_an_end.unpark()
