"""Bundles of weights on a device: who holds each, and how it gets and keeps its contents.

    model 1 ── program ── placement ──┬──▶ bundle ── block    A plan names a weight by its bundle and its offset there.
    model 2 ── program ── placement ──┴──▶ bundle ── block    A bundle gets its block when a run first needs it.
                                run ───────▶

Invariants:

1. A bundle lives while a placement or a run holds it, and its weights never move.
2. To change what is resident, a bundle is *retired*: the placements that hold it let go and become out of date. Their
   programs are placed and planned again at their next run, but not compiled again.
3. A plan can always run. If its bundles have gone meanwhile, they are uploaded again, for that run alone.
4. A run gets a bundle's block only with the parameters' contents of its own epoch. For another epoch the parameters
   are repacked in place, and only while every run that holds the bundle is waiting for an upload itself.
5. One run at a time repacks, and it does all its bundles. So runs of two epochs cannot keep undoing each other's work.
"""

from collections.abc import AsyncIterator, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import trio

from lahar.graphs.ir.primitives import Epoch, Parameter
from lahar.graphs.ir.target import MIB
from lahar.scheduler.memory import copying
from lahar.scheduler.memory.allocator import Need
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.manager import MemoryManager
from lahar.scheduler.memory.packing import pack_into
from lahar.scheduler.memory.store import TensorStore
from lahar.scheduler.memory.weight_keys import Weight
from lahar.scheduler.progress import Progress
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import Region


@dataclass(eq=False)
class Bundle:
    """Weights that share a block. Each is known by its key (weight_keys.py)."""

    lease: Lease = field(default_factory=partial(Lease, "weights"))
    size: int = 0
    places: dict[bytes, tuple[int, int]] = field(default_factory=dict)
    """Each weight's offset and size."""
    weights: dict[bytes, Weight] = field(default_factory=dict)
    derived: dict[Parameter, list[bytes]] = field(default_factory=dict)
    """The keys of the weights that are computed from each parameter."""
    memory: Block | None = None
    """The bundle's block, once it has been uploaded."""
    versions: dict[Parameter, object] = field(default_factory=dict)
    """The version of each parameter whose contents are in `memory`."""
    uploading: trio.Lock = field(default_factory=trio.Lock)
    dropped: trio.Event = field(default_factory=trio.Event)
    is_repacking: bool = False
    """True while a run waits to repack the bundle and then does. No other run may begin to read it meanwhile."""
    _checked_epoch: int | None = None
    """The number of the last epoch that was found to have these versions."""

    def block(self, epoch: Epoch) -> Block | None:
        """Returns the bundle's block if a run of this epoch may read it now, and otherwise None."""
        if self._checked_epoch != epoch.number:
            if self.stale(epoch):
                return None
            self._checked_epoch = epoch.number
        return None if self.is_repacking else self.memory

    def stale(self, epoch: Epoch) -> list[Parameter]:
        """Returns the parameters whose contents in this epoch differ from those in `memory`."""
        return [x for x in self.derived if epoch[x].version is not self.versions.get(x)]

    def add(self, weight: Weight, size: int) -> None:
        self.places[weight.key], self.weights[weight.key] = (self.size, size), weight
        self.size += size
        for parameter in weight.parameters:
            self.derived.setdefault(parameter, []).append(weight.key)

    def bytes_of(self, keys: Iterable[bytes]) -> int:
        return sum(self.places[key][1] for key in keys)

    def set_versions(self, versions: Mapping[Parameter, object]) -> None:
        self.versions.update(versions)
        self._checked_epoch = None


class Uploader(NamedTuple):
    """What an upload needs to know of the model whose run has started it."""

    progress: Progress
    window: int
    """The most bytes of staging memory to take."""
    cached: bool
    """Whether packed weights are read from the disk cache, and written to it."""


class Owner(Protocol):
    """The model that a placement belongs to."""

    name: str
    streams: bool
    last_runs: Collection[Lease] | None


@dataclass(eq=False)
class WeightPlacement:
    """Where one program's weights are placed."""

    owner: Owner
    weights: dict[bytes, Weight]
    """The resident weights, by their keys."""
    regions: dict[Weight, Region]
    """Each resident weight's region. Blocks are numbered as in `bundles`, so no plan depends on what else is loaded."""
    bundles: tuple[Bundle, ...]
    streamed: dict[Weight, int]
    """The weights that are copied in for each run, and their bytes."""
    current: bool = True
    """False once the program should be placed again."""


class Bundles:
    """All the bundles on one device."""

    def __init__(self, backend: Backend, memory: MemoryManager) -> None:
        self._backend, self._memory = backend, memory
        self.store: TensorStore[Bundle] = TensorStore(self._drop)
        self._waiting: set[Lease] = set()
        """The runs that hold bundles, but will not read them before all are up to date."""
        self._repacking, self._repackers = trio.Lock(), trio.lowlevel.ParkingLot()

    def placements(self, bundle: Bundle) -> list[WeightPlacement]:
        return [x for x in self.store.alive.get(bundle, ()) if isinstance(x, WeightPlacement)]

    def runs(self, bundle: Bundle) -> list[Lease]:
        return [x for x in self.store.alive.get(bundle, ()) if isinstance(x, Lease)]

    def hold(self, placement: WeightPlacement) -> None:
        self.store.hold(placement, placement.bundles)
        self._rename(placement.bundles)

    def release(self, placement: WeightPlacement, keeping: Collection[Bundle] = ()) -> None:
        """Has a placement let go of its bundles, except for `keeping`, and marks it as out of date."""
        self.store.dispose_after(placement, keeping)
        self._rename(placement.bundles)
        placement.bundles, placement.current = tuple(x for x in placement.bundles if x in keeping), False

    def retire(self, bundle: Bundle) -> None:
        """Has every placement let go of a bundle, which is freed when the runs that hold it have ended."""
        for placement in self.placements(bundle):
            self.release(placement, keeping=set(placement.bundles) - {bundle})

    def release_run(self, run: Lease) -> None:
        self.store.dispose_after(run)
        if self._repackers:
            self._repackers.unpark_all()

    async def fill(
        self,
        bundles: Sequence[Bundle],
        run: Lease,
        epoch: Epoch,
        own: Mapping[bytes, Weight],
        uploader: Uploader,
    ) -> None:
        """Uploads a run's bundles, or repacks their stale weights. A bundle that is begun is finished, for other runs.

        The run's `own` weights are preferred, since the file behind another model's may have changed.
        """
        self._waiting.add(run)
        self._repackers.unpark_all()
        try:
            self._memory.stall(run)
            async with self._repacking if any(x.derived for x in bundles) else nullcontext():
                for bundle in bundles:
                    async with bundle.uploading:
                        if not bundle.block(epoch):
                            async with self._without_readers(bundle):
                                await self._pack(bundle, run, epoch, own, uploader)
        finally:
            self._waiting.remove(run)

    @asynccontextmanager
    async def _without_readers(self, bundle: Bundle) -> AsyncIterator[None]:
        """Waits until no run is reading the bundle, and keeps new runs from reading it inside the block."""
        bundle.is_repacking = True
        try:
            while bundle.memory and not self._waiting.issuperset(self.runs(bundle)):
                await self._repackers.park()
            yield
        finally:
            bundle.is_repacking = False

    async def _pack(
        self, bundle: Bundle, run: Lease, epoch: Epoch, own: Mapping[bytes, Weight], uploader: Uploader
    ) -> None:
        """Packs all of a bundle's weights into a new block or, if it has a block, only the stale ones in place."""
        stale = bundle.stale(epoch)
        keys = {key for x in stale for key in bundle.derived[x]} if bundle.memory else bundle.places.keys()
        places = {own.get(key, bundle.weights[key]): place for key, place in bundle.places.items() if key in keys}
        size, lease = bundle.bytes_of(keys), Lease(bundle.lease.name)
        lease.resuming, lease.arrival = run.resuming, run.arrival
        needs = [] if bundle.memory else [Need(size, "weights")]
        needs += copying.staging_for(min(size, uploader.window), self._backend.target)
        try:
            reserved = await self._memory.reserve(lease, needs) if needs else []
            block, *staging = [bundle.memory, *reserved] if bundle.memory else reserved
            bundle.set_versions(dict.fromkeys(stale))  # If packing fails, it leaves neither the old nor the new.
            with trio.CancelScope(shield=True), uploader.progress.during("uploading weights", f"{size / MIB:,.0f} MiB"):
                await pack_into(self._backend, places, epoch, block, *staging, cached=uploader.cached)
            bundle.lease.users = partial(self._users, bundle)
            self._memory.store.hold(bundle.lease, [block])
            self._memory.mark_written(block)
            bundle.memory = block
            bundle.set_versions({x: epoch[x].version for x in stale})
        finally:
            self._memory.release(lease)

    def _rename(self, bundles: Iterable[Bundle]) -> None:
        """Names each bundle's lease after the models that use it, for the message of an OutOfMemoryError."""
        for bundle in bundles:
            if names := {placement.owner.name for placement in self.placements(bundle)}:
                bundle.lease.name = f"the weights of {' and '.join(sorted(names, key=lambda x: (len(x), x)))}"

    def _users(self, bundle: Bundle) -> Iterator[Hashable]:
        """Yields the holders of a bundle. A closed model's last runs stand for its placements, which go with them."""
        for holder in self.store.alive.get(bundle, ()):
            last_runs = holder.owner.last_runs if isinstance(holder, WeightPlacement) else None
            yield from [holder] if last_runs is None else last_runs

    def _drop(self, bundle: Bundle) -> None:
        bundle.memory = bundle.lease.users = None
        bundle.dropped.set()
        self._memory.release(bundle.lease)
