"""A device's store of weights, and each model's view of it. They decide what is shared, and what is streamed.

A weight is on a device once, whichever models, programs and plans use it. weight_keys.py says which weights are the
same, and bundles.py holds them. Everything here runs in the engine's thread.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from weakref import WeakKeyDictionary, WeakSet

import trio

from lahar.graphs.cache import disk
from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.ir.primitives import Epoch, Parameter
from lahar.graphs.ir.storage.mapped_file import is_readable
from lahar.graphs.ir.target import MIB
from lahar.graphs.ir.values import Value, sources_of
from lahar.scheduler.memory import copying
from lahar.scheduler.memory.bundles import Bundle, Bundles, Uploader, WeightPlacement
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.manager import MemoryManager
from lahar.scheduler.memory.packing import SMALL_WEIGHT
from lahar.scheduler.memory.streaming_file import StreamingFile
from lahar.scheduler.memory.weight_keys import Weight
from lahar.scheduler.progress import Progress
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import BlockName, Region

BUNDLE_BYTES = 256 * MIB

WINDOWS, LARGEST_WINDOW = 16, 64 * MIB
"""Streamed weights are copied in a sixteenth of the budget at a time, or `LARGEST_WINDOW` if that is less."""


class WeightStore:
    """The weights of all the models on one device."""

    def __init__(self, backend: Backend, memory: MemoryManager) -> None:
        self.backend, self.memory, self.bundles = backend, memory, Bundles(backend, memory)
        self.models: WeakKeyDictionary[ModelWeights, None] = WeakKeyDictionary()
        """The device's models, in the order that they were loaded."""
        self._evicting = trio.Lock()
        self._informed: WeakSet[trio.lowlevel.Task] | None = None
        """The tasks that have been told of the latest eviction, if there has been one."""

    async def stream_more(self) -> bool:
        """Has a model that may stream give up half of its resident weights. Returns whether to try again.

        A task may have failed before another made room. So it is first told of that, and evicts only if it asks again.
        """
        task = trio.lowlevel.current_task()
        async with self._evicting:
            if self._informed is not None and task not in self._informed:
                self._informed.add(task)
                return True
            spare = {model: model.evictable() for model in self.models if model.streams}
            if not (evicted := max(spare.values(), key=lambda sizes: sum(sizes.values()), default=None)):
                return False
            self._informed = WeakSet([task])
            for model, sizes in spare.items():
                if not evicted.keys().isdisjoint(sizes):
                    model.keep_half_of(sum(sizes.values()))
            for bundle in evicted:
                self.bundles.retire(bundle)
            for bundle in evicted:
                await bundle.dropped.wait()
            return True

    def stream_less(self) -> None:
        """Lets streamed weights become resident again at their next run, as far as they then fit."""
        self._informed = None
        for model in self.models:
            model.keep_what_fits()

    def compact(self, bundles: Iterable[Bundle]) -> None:
        """Retires those of a closed model's bundles that have weights which no other model uses.

        The other bundles switch to the remaining models' sources, so that the closed model's arrays can be freed.
        """
        for bundle in bundles:
            placements = self.bundles.placements(bundle)
            wanted = {key: x.weights[key] for x in placements for key in x.weights.keys() & bundle.places.keys()}
            bundle.weights |= wanted
            if len(wanted) < len(bundle.places) and _can_be_packed(wanted.values()):
                self.bundles.retire(bundle)


class ModelWeights:
    """One model's view of its device's store."""

    def __init__(self, store: WeightStore, progress: Progress, name: str, *, streams: bool, cached: bool) -> None:
        self._store, self._bundles, self._progress, self._target = store, store.bundles, progress, store.backend.target
        self.name, self.streams, self._cached = name, streams, cached
        self.last_runs: Collection[Lease] | None = None
        """Once the model is closed, the runs that are still going. The weights go when those end."""
        self._placements: dict[WeightPlacement, None] = {}
        self._ever_used: WeakSet[Bundle] = WeakSet()
        self._file = StreamingFile(store.backend)
        self._resident_bound = math.inf
        """The most bytes of weights to keep on the device. It falls each time that other work finds no room."""
        store.models[self] = None

    @property
    def resident_bytes(self) -> int:
        return sum(bundle.size for bundle in self._own_bundles())

    @property
    def window(self) -> int:
        """How many bytes of weights are copied in at a time."""
        return self._target.room_for(min(self._store.memory.capacity() // WINDOWS, LARGEST_WINDOW))

    # What a run needs.

    def hold(self, run: Lease, bundles: Sequence[Bundle]) -> None:
        """Holds bundles for a run until `release`. Once the run has their blocks, no parameter in them changes."""
        self._bundles.store.hold(run, bundles)

    def release(self, run: Lease) -> None:
        self._bundles.release_run(run)

    async def upload(self, bundles: Sequence[Bundle], run: Lease, epoch: Epoch) -> dict[BlockName, Block]:
        """Returns the blocks of the bundles that a run holds, once they all have the contents of its epoch."""
        if not all(x.block(epoch) for x in bundles):
            own = {key: x for placement in self._placements for key, x in placement.weights.items()}
            # More than the cache holds would only push one another out, at every start.
            cached = self._cached and self.resident_bytes <= disk.BOUNDS["weights"] // 2
            await self._bundles.fill(bundles, run, epoch, own, Uploader(self._progress, self.window, cached))
        return {("weights", number): x.memory for number, x in enumerate(bundles) if x.memory}

    async def load(
        self, epoch: Epoch, loads: Mapping[Value, Region], blocks: Mapping[BlockName, Block], *staging: Block
    ) -> None:
        """Copies one phase's streamed weights to their regions."""
        await self._file.load(loads, epoch, blocks, *staging)

    def suggest_streaming(self, error: OutOfMemoryError) -> None:
        """Adds to a run's error that `stream_weights=True` would help, if the weights take much of the memory."""
        if not self.streams and self.resident_bytes > self._store.memory.capacity() // 4:
            error.args = (f"{error} With stream_weights=True, weights need not fit all at once.",)

    def close(self, last_runs: Collection[Lease]) -> None:
        """Notes that the model is closed. Its compiler calls `clear` when the last of these runs has ended."""
        self.last_runs = last_runs

    # What a compiler needs.

    def place(self, weights: Sequence[Weight], arena: int) -> WeightPlacement:
        """Decides where a program's weights will be, given the bytes of its arena. Nothing is allocated yet."""
        by_key = {x.key: x for x in weights}
        bundle_of = self._existing_bundles(by_key.keys())
        absent = {key: x for key, x in by_key.items() if key not in bundle_of}
        streamed = self._to_stream(absent, bundle_of, arena) if self.streams else {}
        bundle_of |= self._pending_bundles({key: x for key, x in absent.items() if key not in streamed})
        resident = {x: bundle_of[x.key] for x in weights if x.key in bundle_of}
        numbers = {bundle: number for number, bundle in enumerate(dict.fromkeys(resident.values()))}
        placement = WeightPlacement(
            owner=self,
            weights={key: by_key[key] for key in bundle_of},
            regions={x: Region(("weights", numbers[home]), *home.places[x.key]) for x, home in resident.items()},
            bundles=tuple(numbers),
            streamed={x: streamed[x.key] for x in weights if x.key in streamed},
        )
        if self.last_runs is None or self.last_runs:  # Otherwise `clear` has been called, and nothing would free these.
            self._placements[placement] = None
            self._bundles.hold(placement)
            self._ever_used.update(placement.bundles)
        return placement

    def forget(self, placement: WeightPlacement) -> None:
        self._placements.pop(placement, None)
        self._bundles.release(placement)

    def clear(self) -> None:
        """Frees all that only this model used."""
        for placement in list(self._placements):
            self.forget(placement)
        self._store.compact(self._ever_used)
        self._ever_used.clear()
        self._file.close()

    # What the store needs.

    def evictable(self) -> dict[Bundle, int]:
        """Returns the bundles with weights that this model could stream and no other must keep, with their bytes."""
        found = {}
        for bundle in self._own_bundles():
            placements = self._bundles.placements(bundle)
            own = bundle.places.keys() & {key for x in placements if x.owner is self for key in x.weights}
            needed = {key: weight for x in placements if not x.owner.streams for key, weight in x.weights.items()}
            if (size := bundle.bytes_of(own - needed.keys())) and _can_be_packed(needed.values()):
                found[bundle] = size
        return found

    def keep_half_of(self, size: int) -> None:
        """Lowers the bound on resident weights to half of `size`, or to 0 once no more than a window is left."""
        most = min(size, self._resident_bound)
        self._resident_bound = most // 2 if most > self.window else 0

    def keep_what_fits(self) -> None:
        """Lifts the bound on resident weights, and has the programs that stream any be placed again."""
        self._resident_bound = math.inf
        for placement in self._placements if self.streams else ():
            placement.current &= not placement.streamed

    def _own_bundles(self) -> dict[Bundle, None]:
        return dict.fromkeys(bundle for placement in self._placements for bundle in placement.bundles)

    def _other_bundles(self) -> list[Bundle]:
        """Returns the bundles that only other models' placements hold."""
        own = self._own_bundles()
        return [x for x in self._bundles.store.alive if x not in own and self._bundles.placements(x)]

    def _existing_bundles(self, keys: Set[bytes]) -> dict[bytes, Bundle]:
        """Finds weights in this model's bundles, and in other models' bundles that are uploaded or about to be."""
        bundle_of = {key: bundle for bundle in self._own_bundles() for key in bundle.places.keys() & keys}
        for bundle in self._other_bundles():
            common = (bundle.places.keys() & keys) - bundle_of.keys()
            if (bundle.memory or self._bundles.runs(bundle)) and _worth_sharing(bundle, common):
                bundle_of |= dict.fromkeys(common, bundle)
        return bundle_of

    def _pending_bundles(self, weights: Mapping[bytes, Weight]) -> dict[bytes, Bundle]:
        """Returns a bundle that is yet to be uploaded for each of these weights.

        If another model has planned some of the weights, those get a bundle to themselves, which that model then joins.
        So neither model has to find room for weights that only the other needs.
        """
        bundle_of: dict[bytes, Bundle] = {}
        for bundle in self._other_bundles():
            common = {key: weights[key] for key in bundle.places if key in weights and key not in bundle_of}
            if len(common) == len(bundle.places):
                bundle_of |= dict.fromkeys(common, bundle)
            elif not bundle.memory and _worth_sharing(bundle, common):
                self._bundles.retire(bundle)
                bundle_of.update(self._new_bundles(common))
        return bundle_of | dict(self._new_bundles({key: x for key, x in weights.items() if key not in bundle_of}))

    def _new_bundles(self, weights: Mapping[bytes, Weight]) -> Iterator[tuple[bytes, Bundle]]:
        bundle, most = None, self._target.allocation_bytes
        for key, weight in weights.items():
            if (size := self._target.room_for(weight.nbytes)) > most:
                raise OutOfMemoryError(
                    f"a weight of layer {weight.value().layer!r} needs {size:,} bytes, but the device allocates at "
                    f"most {most:,} in one piece"
                )
            if bundle is None or bundle.size + size > min(BUNDLE_BYTES, most):
                bundle = Bundle()
            bundle.add(weight, size)
            yield key, bundle

    def _to_stream(
        self, new: Mapping[bytes, Weight], bundle_of: Mapping[bytes, Bundle], arena: int
    ) -> dict[bytes, int]:
        """Returns those of a program's new weights that cannot stay on the device beside its arena, and their bytes."""
        memory, window, own = self._store.memory, self.window, self._own_bundles()
        sizes = {key: self._target.room_for(x.nbytes) for key, x in new.items()}
        promised = sum(bundle.size for bundle in {*own, *bundle_of.values()} if not bundle.memory) + arena
        promised += sum(need.size for need in copying.staging_for(window, self._target))
        room = memory.capacity() - memory.long_lived_bytes() - promised
        most = self._resident_bound
        if sizes and most < math.inf:
            joined = (x.bytes_of([key]) for key, x in bundle_of.items() if x not in own and self._all_stream(x))
            most -= sum(self.evictable().values()) + sum(joined)
        if not sizes or sum(sizes.values()) <= min(room, most):
            return {}
        # Room is left for two phases, for a state, and for what the allocator wastes.
        allowance = min(room - 2 * max(window, *sizes.values()) - memory.capacity() // 16, most)
        return _left_over(sizes, allowance, window)

    def _all_stream(self, bundle: Bundle) -> bool:
        return all(placement.owner.streams for placement in self._bundles.placements(bundle))


def _left_over(sizes: Mapping[bytes, int], allowance: float, window: int) -> dict[bytes, int]:
    """Picks up to `allowance` bytes of weights to stay on the device, and returns the others.

    Tiny weights stay first, since each copy has its overhead, and then those that would stretch a phase past `window`.
    Of the rest, those that stay are spread evenly, by the golden ratio, so that there is always work to hide a copy.
    """
    ranks = {
        key: (size > SMALL_WEIGHT, -size if size > window else 0, position * 0.618 % 1)
        for position, (key, size) in enumerate(sizes.items())
    }
    left_over = dict(sizes)
    for key in sorted(sizes, key=ranks.__getitem__):
        if sizes[key] <= allowance:
            allowance -= left_over.pop(key)
    return left_over


def _worth_sharing(bundle: Bundle, keys: Collection[bytes]) -> bool:
    """Whether a bundle has enough of these weights to share. A few small constants should not tie unrelated models."""
    return bundle.bytes_of(keys) >= min(bundle.size, SMALL_WEIGHT)


def _can_be_packed(weights: Iterable[Weight]) -> bool:
    """Whether the weights can be packed again. If their file has changed, the device has the only copy."""
    sources = sources_of(x.value() for x in weights).values()
    return all(is_readable(x) for x in sources if not isinstance(x, Parameter))
