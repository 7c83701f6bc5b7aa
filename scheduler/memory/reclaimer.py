"""The ways to reclaim memory on a device, in their order. They serve every run, state and upload alike.

The memory manager has already freed idle allocations and waited for other runs. If the work still does not fit:

1. Allocations that are idle are freed, in case it was the driver that ran out.
2. States that are kept only as a cache are evicted, the older half at a time, whenever there are any. If that is
   not enough, their pools shrink before any more are evicted.
3. The requester uses less: exact plans in place of its buckets', and pools with no spare rows.
4. The pools of every model's states shrink to the rows that are in use.
5. Models that may stream their weights keep fewer on the device, again and again.

If the work fails even so, those weights come back. The dispatcher may then try a smaller batch, or another device.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar
from weakref import WeakSet

from lahar.graphs.errors import OutOfMemoryError
from lahar.scheduler.memory.manager import MemoryManager, Preempted
from lahar.scheduler.memory.weights import WeightStore
from lahar.workers.eager import ensure_task

T = TypeVar("T")


class Requester(Protocol):
    """Work that can adapt to a lack of memory, as a run can."""

    def may_retry(self, error: OutOfMemoryError) -> bool:
        """Whether another attempt is safe after this error."""

    def reduce_memory_use(self) -> bool:
        """Returns whether the next attempt will need less than the last."""


Remedy = Callable[[Requester | None], Awaitable[bool]]
"""One way to reclaim memory. It returns whether another attempt is worthwhile."""


class Shrinkable(Protocol):
    """Pools, as far as the reclaimer knows them."""

    async def shrink(self) -> bool:
        """Gives back the memory that it does not need, and returns whether there was any."""


class Reclaimer:
    """Retries work that runs out of memory on one device, reclaiming more before each attempt."""

    def __init__(self, memory: MemoryManager, weights: WeightStore) -> None:
        self._memory, self._weights = memory, weights
        self.pools: WeakSet[Shrinkable] = WeakSet()
        self.evictable: dict[object, Callable[[], None]] = {}
        """The states that are kept only as a cache, oldest first, each with the function that evicts it."""

    async def fit(self, attempt: Callable[[], Awaitable[T]], requester: Requester | None = None) -> T:
        """Repeats `attempt` until it fits, and returns its result. A failed attempt must release what it reserved."""
        untried: list[Remedy] = [self._trim, self._ask_for_less, self._shrink_pools]
        while True:
            try:
                return await attempt()
            except Preempted as preempted:
                await preempted.over.wait()
            except OutOfMemoryError as error:
                await ensure_task()
                if not (
                    (requester is None or requester.may_retry(error)) and await self._make_room(untried, requester)
                ):
                    self._weights.stream_less()
                    raise
                self._memory.trim()  # Or the next attempt would be given the same generous blocks.

    def note_freed(self, size: int) -> None:
        """Notes that a tensor or a state of this size has closed. If it was large, streamed weights may come back."""
        if size > self._memory.budget.shared_bytes:
            self._weights.stream_less()

    async def _make_room(self, untried: list[Remedy], requester: Requester | None) -> bool:
        """Applies the next remedy that has any effect, and returns whether there was one."""
        while untried or self.evictable:
            if self.evictable and untried[:1] not in ([self._trim], [self._shrink_pools]):
                self._evict_older_half()
                untried.insert(0, self._shrink_pools)  # The rows are free now, but their pools still hold them.
                return True
            if await untried.pop(0)(requester):
                return True
        return await self._weights.stream_more()

    async def _trim(self, requester: Requester | None) -> bool:
        return self._memory.trim()

    def _evict_older_half(self) -> None:
        for key in list(self.evictable)[: (len(self.evictable) + 1) // 2]:
            self.evictable.pop(key)()

    async def _ask_for_less(self, requester: Requester | None) -> bool:
        return requester is not None and requester.reduce_memory_use()

    async def _shrink_pools(self, requester: Requester | None) -> bool:
        return any([await pools.shrink() for pools in list(self.pools)])
