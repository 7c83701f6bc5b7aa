"""A lease: the name under which a run, a model's weights or a tensor holds blocks in the engine's store."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count

import trio

from lahar.workers.backend import Block

_arrivals = count()


class Lease:
    """A holder of blocks. `name` says whose it is, for the message of an `OutOfMemoryError`."""

    fully_reserved: bool = False
    """True while its run has all the memory that it needs, and so will release it soon without anyone's help."""
    users: Callable[[], Iterable[Hashable]] | None = None
    """If set, the lease lasts as long as the holders that this returns, as a bundle's does for its programs and runs.
    """
    resuming: bool = False
    """Whether its run has finished a stage, and holds that stage's results."""
    scope: trio.CancelScope | None = None
    """Set while its run waits for memory and may be preempted. Cancelling the scope preempts the run."""
    restart: trio.Event | None = None
    """Set from when its run is preempted until the run has released its memory. The run then waits for this event."""
    eager_blocks: Sequence[Block] = ()
    """The blocks that its run has reserved eagerly, which the allocator still counts as free."""

    def __init__(self, name: str) -> None:
        self.name, self.arrival = name, next(_arrivals)

    @property
    def rank(self) -> tuple[bool, int]:
        """Orders the leases that wait for memory. A resuming run goes first, since others may need what it holds."""
        return not self.resuming, self.arrival

    @property
    def preemptible(self) -> bool:
        return self.resuming and not self.fully_reserved and self.scope is not None and self.restart is None


def will_release_soon(holder: Hashable) -> bool:
    """Whether a holder will let go of its blocks without anyone's help, so that it is worth waiting for."""
    if not isinstance(holder, Lease):
        return False
    if holder.users:
        return all(map(will_release_soon, holder.users()))
    return holder.fully_reserved or holder.restart is not None
