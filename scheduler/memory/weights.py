"""A model's weights on the device: packed once, and shared by all its programs and plans."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from weakref import WeakSet

import numpy as np
import trio

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.ir.sizes import NO_SIZES
from lahar.graphs.ir.target import MIB
from lahar.graphs.ir.values import Value
from lahar.scheduler.memory import copying
from lahar.scheduler.memory.allocator import Need
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.manager import MemoryManager
from lahar.scheduler.memory.packing import pack
from lahar.scheduler.memory.spill import Spill
from lahar.scheduler.memory.store import TensorStore
from lahar.scheduler.progress import Progress
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import BlockName, Region

BUNDLE_BYTES = 256 * MIB

WINDOWS, LARGEST_WINDOW = 16, 64 * MIB
"""Streamed weights come in a sixteenth of the budget at a time, or this much."""

SHARED_FROM = 64 << 10
"""Where the average weight is smaller, packing is mostly Python, and a second thread would only get in the way."""


@dataclass(eq=False)
class Bundle:
    """Weights that share a block, which they get when a run first needs them."""

    name: BlockName
    lease: Lease
    values: dict[Value, Region] = field(default_factory=dict)
    size: int = 0
    block: Block | None = None
    uploading: trio.Lock = field(default_factory=trio.Lock)
    dropped: trio.Event = field(default_factory=trio.Event)


class WeightStore:
    """The weights of all the models on one device."""

    def __init__(self, backend: Backend, memory: MemoryManager) -> None:
        self.backend, self.memory = backend, memory
        self.models: WeakSet[ModelWeights] = WeakSet()
        self._giving, self._gifts = trio.Lock(), 0

    async def stream_more(self) -> bool:
        """Has a model that may stream give up resident weights. Returns whether the asker should try again."""
        before = self._gifts
        async with self._giving:
            for model in sorted(self.models, key=lambda model: -model.resident_bytes):
                if before == self._gifts:
                    self._gifts += await model.give_way()
        return before != self._gifts

    def stream_less(self) -> None:
        """Lets streamed weights become resident again, as far as they fit."""
        for model in self.models:
            model.take_back()


class ModelWeights:
    """One model's view of its device's store."""

    def __init__(self, store: WeightStore, progress: Progress, owner: str, streams: bool) -> None:
        backend, memory = store.backend, store.memory
        self._backend, self._memory, self._progress, self._owner = backend, memory, progress, owner
        self.forget_programs: Callable[[], None] = lambda: None
        store.models.add(self)
        self._numbers = count()
        self._places: dict[bytes | None, tuple[Bundle, Region]] = {}
        self.store: TensorStore[Bundle] = TensorStore(self._drop)
        """A bundle is held by the cached programs and the runs that use it."""
        self.last_runs: Collection[Lease] | None = None
        """Once the model is closed, the runs that are still going. The weights go when those end."""
        self.streams, self.spill = streams, Spill(backend)
        self._most = memory.budget.limit
        """A bound on the bytes that stay, once a run has found that more would leave it no room."""

    @property
    def resident_bytes(self) -> int:
        return sum(bundle.size for bundle in {bundle for bundle, _ in self._places.values()})

    @property
    def window(self) -> int:
        """How many bytes of weights are copied in at a time."""
        return self._backend.target.room_for(min(self._memory.capacity() // WINDOWS, LARGEST_WINDOW))

    def to_stream(self, values: Sequence[Value], arena: int) -> dict[Value, int]:
        """Which of a new program's weights cannot stay beside its arena, and their bytes."""
        target, memory = self._backend.target, self._memory
        new = [x for x in values if x.recipe not in self._places] if self.streams else []
        sizes = {x: target.room_for(int(x.count) * x.dtype.itemsize) for x in new}
        bundles = {bundle for bundle, _ in self._places.values()}
        promised = sum(bundle.size for bundle in bundles if bundle.block is None) + arena
        promised += sum(need.size for need in copying.staging_for(self.window, target))
        room, most = memory.capacity() - memory.lasting_bytes() - promised, self._most - self.resident_bytes
        if not sizes or sum(sizes.values()) <= min(room, most):
            return {}
        # Room is left for two phases, for a state, and for what the allocator wastes.
        room = min(room - 2 * max(self.window, *sizes.values()) - memory.capacity() // 16, most)
        # Tiny weights stay first, since each copy has its overhead, and then those that would stretch a phase. Of the
        # rest, those that stay are spread evenly, by the golden ratio, so that there is always work to hide a copy.
        ranks = {
            x: (size > SHARED_FROM, -size * (size > self.window), n * 0.618 % 1)
            for n, (x, size) in enumerate(sizes.items())
        }
        for x in sorted(sizes, key=ranks.__getitem__):
            if sizes[x] <= room:
                room -= sizes.pop(x)
        return sizes

    async def give_way(self) -> bool:
        """Lets the programs that are compiled from now on keep only half as much. False if nothing is left to give.

        It waits until the runs that use the present weights have let go of them.
        """
        if not (self.streams and (resident := self.resident_bytes)):
            return False
        self._most, self._places = resident // 2 * (resident > self.window), {}
        self.forget_programs()
        for bundle in list(self.store.alive):
            await bundle.dropped.wait()
        return True

    def take_back(self) -> None:
        if self._most < self._memory.budget.limit:
            self._most = self._memory.budget.limit
            self.forget_programs()

    def hold(self, run: Lease, bundles: Iterable[Bundle]) -> None:
        self.store.hold(run, bundles)

    def release(self, run: Lease) -> None:
        self.store.dispose_after(run)

    async def load(
        self, run: Lease, loads: Mapping[Value, Region], blocks: Mapping[BlockName, Block], *staging: Block
    ) -> None:
        """Copies one phase's streamed weights to their regions."""
        await self.spill.load(loads, blocks, *staging)

    def close(self, last_runs: Collection[Lease]) -> None:
        self.last_runs = last_runs

    def place(self, holder: Hashable, values: Iterable[Value]) -> dict[Value, tuple[Bundle, Region]]:
        """Says where each weight will lie. Nothing is allocated yet."""
        target, bundle, places = self._backend.target, None, {}
        for value in values:
            if value.recipe not in self._places:
                size = target.room_for(int(value.count) * value.dtype.itemsize)
                if size > target.allocation_bytes:
                    raise OutOfMemoryError(
                        f"a weight of layer {value.layer!r} needs {size:,} bytes, but the device allocates at most "
                        f"{target.allocation_bytes:,} in one piece"
                    )
                if bundle is None or bundle.size + size > min(BUNDLE_BYTES, target.allocation_bytes):
                    bundle = Bundle(("weights", next(self._numbers)), Lease(f"the weights of {self._owner}"))
                    bundle.lease.users = partial(self._users, bundle)
                bundle.values[value] = Region(bundle.name, bundle.size, size)
                bundle.size += size
                self._places[value.recipe] = bundle, bundle.values[value]
            places[value] = self._places[value.recipe]
        self.store.hold(holder, (bundle for bundle, _ in places.values()))
        return places

    async def upload(self, bundle: Bundle, run: Lease) -> Block:
        """Fills a bundle that `run` holds. Once begun, an upload is finished for the sake of the runs that share it."""
        self._memory.stall(run)
        async with bundle.uploading:
            if bundle.block is None:
                uploader = Lease(bundle.lease.name, resuming=run.resuming, arrival=run.arrival)
                staged = copying.staging_for(min(bundle.size, self.window), self._backend.target)
                needs = [Need(bundle.size, "weights"), *staged]
                try:
                    block, *staging = await self._memory.reserve(uploader, needs)
                    with (
                        trio.CancelScope(shield=True),
                        self._progress.during("uploading weights", f"{bundle.size / MIB:,.0f} MiB"),
                    ):
                        await self._memory.retrying(partial(self._fill, bundle, block, *staging))
                    self._memory.store.hold(bundle.lease, [block])
                    self._memory.mark_written(block)
                    bundle.block = block
                finally:
                    self._memory.release(uploader)
            return bundle.block

    async def _fill(self, bundle: Bundle, block: Block, staging: Block | None = None) -> None:
        """Through staging, as many neighbours as fit there share one transfer."""
        if staging is None:
            await _pack_all(bundle.values, block, 0)
            return
        for batch in _batches(bundle.values, staging.size):
            (first, (_, start, _)), size = next(iter(batch.items())), sum(region.size for region in batch.values())
            if size <= staging.size:
                await _pack_all(batch, staging, start)
                await copying.transfer(self._backend, staging, 0, block, start, size)
            else:
                await trio.to_thread.run_sync(pack, first, array := np.empty(NO_SIZES.shape(first.shape), first.dtype))
                await copying.write(self._backend, array, block, start, staging)

    def _users(self, bundle: Bundle) -> Iterable[Hashable]:
        return self.store.alive.get(bundle, ()) if self.last_runs is None else self.last_runs

    def _drop(self, bundle: Bundle) -> None:
        for value in bundle.values:
            if self._places.get(value.recipe, (None,))[0] is bundle:
                del self._places[value.recipe]
        bundle.block = None
        bundle.dropped.set()
        self._memory.release(bundle.lease)


def _batches(weights: Mapping[Value, Region], most: int) -> Iterator[dict[Value, Region]]:
    """Runs of weights that come to at most so many bytes, or that are one weight."""
    batch: dict[Value, Region] = {}
    for value, region in weights.items():
        if batch and region.offset + region.size - next(iter(batch.values())).offset > most:
            yield batch
            batch = {}
        batch[value] = region
    yield batch


async def _pack_all(weights: Mapping[Value, Region], block: Block, start: int) -> None:
    """Packs into a mapped block that stands for the bundle from `start` on. NumPy lets two threads share the work."""
    pending, errors = iter(list(weights.items())), []

    def pack_pending() -> None:
        try:
            for value, region in pending:
                pack(value, block.array(region.offset - start, NO_SIZES.shape(value.shape), value.dtype))
        except Exception as error:  # A nursery would wrap it in a group.
            errors.append(error)

    shared = sum(region.size for region in weights.values()) > len(weights) * SHARED_FROM
    async with trio.open_nursery() as nursery:
        for _ in range(1 + shared):
            nursery.start_soon(trio.to_thread.run_sync, pack_pending)
    if errors:
        raise errors[0]
