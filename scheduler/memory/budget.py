"""The budget: how much is allocated, and how much more may be. It is arithmetic only, and counts whole allocations."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.ir.target import MIB

LARGEST_SHARED = 64 * MIB
SHARES = 32
"""A shared allocation takes at most the limit divided by this, so a half-empty one wastes little of a small limit."""


@dataclass
class Budget:
    """The limits on one device's memory, and what has been allocated against them, in bytes."""

    limit: int
    resident_limit: int | None = None
    """A bound on the whole process, which also holds what Lahar did not allocate."""
    total: int = 0
    on_host: int = 0
    """The part of the total that is staging, or that the host backend uses."""
    peak: int = 0
    device_peak: int = 0
    host_peak: int = 0

    @property
    def shared_bytes(self) -> int:
        """The size of the largest allocation that several blocks may share."""
        return min(LARGEST_SHARED, self.limit // SHARES)

    def charge(self, size: int, *, on_host: bool) -> None:
        self.total, self.on_host = self.total + size, self.on_host + size * on_host
        self.peak = max(self.peak, self.total)
        self.device_peak = max(self.device_peak, self.total - self.on_host)
        self.host_peak = max(self.host_peak, self.on_host)

    def refund(self, size: int, *, on_host: bool) -> None:
        self.charge(-size, on_host=on_host)

    def room(self, resident: int | None) -> int:
        """Returns how much more may be allocated. `resident` is the process's size, if allocating adds to it."""
        room = self.limit - self.total
        return room if resident is None or self.resident_limit is None else min(room, self.resident_limit - resident)

    def refusal(
        self, requester: str, needed: int, held: Mapping[str, int], pinned: int, resident: int
    ) -> OutOfMemoryError:
        """Returns the error for a request that cannot fit, which says who holds the memory and what to try.

        `held` has each holder's bytes, and `pinned` is the size of all the allocations that their blocks are in.
        """
        shares = [f"{size:,} held by {name}" for name, size in Counter(held).most_common(5)]
        if between := pinned - sum(held.values()):
            shares.append(f"{between:,} in gaps beside them")
        limit = f"the memory limit is {self.limit:,}"
        advice = f"raise memory_limit. This much takes at least {needed + pinned:,}, and later work may take more"
        if self.resident_limit is not None and needed + pinned <= self.limit:
            limit, advice = f"the process has {resident:,} of its resident_limit of {self.resident_limit:,}", "raise it"
        taken = f" and {pinned:,} are taken ({'; '.join(shares)})" if held else ""
        return OutOfMemoryError(
            f"{requester} cannot fit: that needs {needed:,} bytes, but {limit}{taken}. "
            f"Close what is not needed, use smaller inputs or precision='fp16', or {advice}."
        )
