"""A lease: the name under which a run, a model's weights or a tensor holds blocks in the engine's store."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count

import trio

from lahar.workers.backend import Block

_arrivals = count()


class Lease:
    """`name` says who holds it, for `OutOfMemoryError`."""

    fully_reserved: bool = False
    """True while its run has all the memory that it needs, and so will release it soon without anyone's help."""
    users: Callable[[], Iterable[Hashable]] | None = None
    """If set, it is released when all of these have been. Weights are held for the programs and runs that use them."""
    resuming: bool = False
    """Whether its run has finished a stage, and holds that stage's results."""
    scope: trio.CancelScope | None = None
    """Set while its run waits for memory and may be preempted, which cancelling this does."""
    restart: trio.Event | None = None
    """Set from the moment that its run is preempted until it has let go. The run then waits for this event."""
    eager_blocks: Sequence[Block] = ()
    """The blocks that its run has taken eagerly, which the allocator still takes to be free."""

    def __init__(self, name: str) -> None:
        self.name, self.arrival = name, next(_arrivals)

    @property
    def rank(self) -> tuple[bool, int]:
        """Its place in the queue. A resuming run goes first, since others may be waiting for what it holds."""
        return not self.resuming, self.arrival

    @property
    def preemptible(self) -> bool:
        return self.resuming and not self.fully_reserved and self.scope is not None and self.restart is None


def will_release_soon(holder: Hashable) -> bool:
    """Whether it is worth waiting for a holder to let go."""
    if not isinstance(holder, Lease):
        return False
    if holder.users:
        return all(map(will_release_soon, holder.users()))
    return holder.fully_reserved or holder.restart is not None
