"""What a caller asks of an executable: one run's feeds, where its outputs go, and who watches it."""

from collections.abc import Collection, Mapping
from copy import copy
from typing import Any, Protocol, Self, TypeAlias

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import Layer
from lahar.graphs.tracing.stages import Stage
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray, DeviceTensors, Tensor
from lahar.scheduler.planning.plan import Phase
from lahar.scheduler.runtime.compiler import Prepared
from lahar.scheduler.runtime.feeds import Feeds
from lahar.workers.backend import Block
from lahar.workers.commands import BlockName

Outputs: TypeAlias = dict[str, Any]
"""NumPy arrays, or tensors for the outputs that stay on the device."""

Data: TypeAlias = Array | DeviceArray


class Observer(Protocol):
    """Watches one run from inside, as the profiler and the autotuner do."""

    async def execute(self, prepared: Prepared, phase: Phase, blocks: Mapping[BlockName, Block]) -> None:
        """Called in place of `Backend.execute` for each phase of each stage. It must carry out all its commands."""

    def host_layer(self, layer: Layer, start: float, end: float) -> None:
        """Called when the host has computed a layer between two stages."""


class Request:
    """Any thread may make one, which checks it.

    From `borrow` on, its lease holds the device tensors that it uses, so the caller may close them. It must then be
    given to `Executable.run`, which releases the lease.
    """

    def __init__(
        self,
        lease: Lease,
        tensors: DeviceTensors,
        stage: Stage,
        feeds: Feeds,
        keep: Collection[str],
        into: Mapping[str, Tensor],
        observer: Observer | None,
    ) -> None:
        self.lease, self.feeds, self.destinations, self.observer = lease, feeds, into, observer
        self.stage = stage
        self.holders: Mapping[str, Lease] = {}
        """The kept outputs that go to a lease of a state's, and not to the caller."""
        self.keep = tuple(name for name in keep if name not in into)
        self.into = {name: tensors.device_array(tensor) for name, tensor in into.items()}
        if len({array.block for array in self.into.values()}) < len(into):
            raise InputError("two outputs cannot be written into the same tensor")
        self.borrowed = {array.block for array in (*feeds.tensors.values(), *self.into.values())}
        """The blocks of the caller's tensors."""
        self.exact = observer is not None
        """Whether it must have plans for its very sizes, and not for their buckets."""
        self.widened = False
        """Whether it has used a bucket's plan, and so would need less memory with exact ones."""
        self.may_restart = True
        """Whether it can start again if memory runs out, since it has changed nothing of the caller's."""
        self.intact = True
        """False if another thread closed one of them before the lease could hold it."""

    def borrow(self, tensors: DeviceTensors) -> Self:
        """Call it in the engine's thread."""
        self.intact = tensors.share(self.lease, [*self.feeds.tensors.values(), *self.into.values()])
        return self

    @property
    def is_plain(self) -> bool:
        """Whether it goes from arrays to arrays, unwatched, so that its rows may be run in other batches."""
        return not (self.borrowed or self.keep or self.observer or self.stage.carry)

    def attempt(
        self, stage: Stage, feeds: Feeds, pools: Mapping[str, DeviceArray] = {}, holders: Mapping[str, Lease] = {}
    ) -> "Request":
        """The same run with a state's inputs and outputs added. This request, never run, holds the caller's tensors."""
        other = copy(self)
        other.lease, other.stage, other.feeds, other.holders = Lease(self.lease.name), stage, feeds, holders
        other.keep, other.into = (*self.keep, *holders), {**self.into, **pools}
        other.borrowed = {array.block for array in (*feeds.tensors.values(), *other.into.values())}
        return other
