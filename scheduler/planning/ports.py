"""Where a run's feeds and outputs cross between the host and the device, and the transfers that this takes."""

from collections.abc import Mapping

from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.scheduler.planning.plan import Port
from lahar.workers.commands import Region, Transfer


class Ports:
    """The host reads and writes the arena itself if it can be mapped, and otherwise a staging block."""

    def __init__(self, target: Target, regions: Mapping[Value, Region]) -> None:
        self._target, self._regions = target, regions
        self.uploads: list[Transfer] = []
        self.downloads: list[Transfer] = []
        self._staged = [0]
        """How much of each staging block is taken."""

    def feed(self, value: Value) -> Port:
        inside = self._regions[value]
        if (outside := self._on_host(inside)) != inside:
            self.uploads.append(Transfer(outside, inside))
        return Port(outside, value.shape, value.dtype)

    def output(self, value: Value, holder: Value, tensor: int | None = None) -> Port:
        """`holder` is the stored value that has its elements. With `tensor`, it goes to that device tensor."""
        inside = self._regions[holder]
        outside = self._on_host(inside) if tensor is None else Region(("tensor", tensor), 0, inside.size)
        if outside != inside:
            self.downloads.append(Transfer(inside, outside))
        return Port(outside, value.shape, value.dtype)

    def _on_host(self, inside: Region) -> Region:
        if not self._target.staged:
            return inside
        if self._staged[-1] + inside.size > self._target.allocation_bytes:
            self._staged.append(0)
        self._staged[-1] += inside.size
        return Region(("staging", len(self._staged) - 1), self._staged[-1] - inside.size, inside.size)
