"""Where a run's feeds and outputs cross between the host and the device, and the transfers that this takes."""

from collections import defaultdict
from collections.abc import Mapping

from lahar.graphs.ir.primitives import Corner, Input, InputShard, OutputShard, Primitive
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.scheduler.planning.plan import Port
from lahar.workers.commands import Region, Transfer


class Ports:
    """Collects one plan's ports. The host uses the arena itself if that can be mapped, and otherwise staging."""

    def __init__(self, target: Target, regions: Mapping[Value, Region]) -> None:
        self._target, self._regions = target, regions
        self.uploads: list[Transfer] = []
        self.downloads: list[Transfer] = []
        self._staged = [0]
        """How much of each staging block is taken."""
        self._fed_shards: defaultdict[Primitive, dict[Corner, Value]] = defaultdict(dict)
        self._output_shards: defaultdict[int, dict[Corner, Value]] = defaultdict(dict)
        for x in regions:
            if isinstance(shard := x.primitive, InputShard):
                self._fed_shards[Input(shard.name)][shard.corner] = x
            elif isinstance(shard, OutputShard):
                self._output_shards[shard.output][shard.corner] = x

    def has_feed(self, value: Value) -> bool:
        """Whether some step reads the feed."""
        return value in self._regions or value.primitive in self._fed_shards

    def feed(self, value: Value) -> Port:
        if shards := self._fed_shards.get(value.primitive):
            return _joined(value, {corner: self.feed(x) for corner, x in shards.items()})
        inside = self._regions[value]
        if (outside := self._on_host(inside)) != inside:
            self.uploads.append(Transfer(outside, inside))
        return Port(outside, value.shape, value.dtype)

    def output(self, value: Value, stored: Value, tensor: int | None = None) -> Port:
        """Returns the port of an output whose elements are in `stored`. With `tensor`, it goes to that tensor."""
        if isinstance(first := stored.primitive, OutputShard):
            shards = self._output_shards[first.output]
            return _joined(value, {corner: self._output(x, x, None) for corner, x in shards.items()})
        return self._output(value, stored, tensor)

    def _output(self, value: Value, stored: Value, tensor: int | None) -> Port:
        inside = self._regions[stored]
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


def _joined(value: Value, shards: Mapping[Corner, Port]) -> Port:
    return next(iter(shards.values()))._replace(shape=value.shape, shards=shards)
