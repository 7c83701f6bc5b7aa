"""A model's weights on the device: packed once, and shared by all its programs and plans."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np
import trio

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.primitives import Array, Copy
from lahar.graphs.sizes import Sizes
from lahar.graphs.target import MIB
from lahar.graphs.values import Value, evaluate
from lahar.scheduler import copying
from lahar.scheduler.budget import Holder, Need, Pool
from lahar.scheduler.planner import room_for
from lahar.scheduler.store import TensorStore
from lahar.workers.crew import Crew
from lahar.workers.memory import Block
from lahar.workers.segments import BlockName, Region

BUNDLE_BYTES = 256 * MIB


@dataclass(eq=False)
class Bundle:
    """Weights that share a block, which they get when a run first needs them."""

    name: BlockName
    holder: Holder
    values: dict[Value, Region] = field(default_factory=dict)
    size: int = 0
    block: Block | None = None
    uploading: trio.Lock = field(default_factory=trio.Lock)


def _contents(weight: Value) -> Array:
    """Writing a view is itself the copy that packs it."""
    return evaluate(weight.inputs[0] if isinstance(weight.primitive, Copy) else weight)


class Weights:
    def __init__(self, crew: Crew, pool: Pool, owner: str) -> None:
        self._crew, self._pool, self._owner = crew, pool, owner
        self._numbers = count()
        self._places: dict[bytes | None, tuple[Bundle, Region]] = {}
        self.store: TensorStore[Bundle] = TensorStore(self._drop)
        """A bundle is held by the cached programs and the runs that use it."""

    def place(self, holder: Hashable, values: Iterable[Value]) -> dict[Value, tuple[Bundle, Region]]:
        """Says where each weight will lie. Nothing is allocated yet."""
        target, bundle, places = self._crew.target, None, {}
        for value in values:
            if value.recipe not in self._places:
                size = room_for(int(value.count) * value.dtype.itemsize, target)
                if size > target.allocation_bytes:
                    raise OutOfMemoryError(
                        f"a weight of layer {value.layer!r} needs {size:,} bytes, but the device allocates at most "
                        f"{target.allocation_bytes:,} in one piece"
                    )
                if bundle is None or bundle.size + size > min(BUNDLE_BYTES, target.allocation_bytes):
                    bundle = Bundle(("weights", next(self._numbers)), Holder(f"the weights of {self._owner}"))
                    bundle.holder.on_behalf_of = partial(self._users, bundle)
                bundle.values[value] = Region(bundle.name, bundle.size, size)
                bundle.size += size
                self._places[value.recipe] = bundle, bundle.values[value]
            places[value] = self._places[value.recipe]
        self.store.hold(holder, (bundle for bundle, _ in places.values()))
        return places

    async def upload(self, bundle: Bundle, *, resuming: bool) -> Block:
        """The caller must hold the bundle. Once begun, an upload is finished for the sake of the runs that share it."""
        async with bundle.uploading:
            if bundle.block is None:
                uploader = Holder(bundle.holder.name)
                needs = [Need(bundle.size, reusable=False), *copying.staging_for(bundle.size, self._crew.target)]
                try:
                    block, *staging = await self._pool.reserve(uploader, needs, resuming=resuming)
                    with trio.CancelScope(shield=True), self._pool.journal.during("uploading weights"):
                        await self._pool.retrying(partial(self._fill, bundle, block, *staging))
                    self._pool.store.hold(bundle.holder, [block])
                    self._pool.written(block)
                    bundle.block = block
                finally:
                    self._pool.let_go(uploader)
            return bundle.block

    async def _fill(self, bundle: Bundle, block: Block, staging: Block | None = None) -> None:
        def write_all() -> None:
            for value, region in bundle.values.items():
                np.copyto(block.array(region.offset, Sizes({}).shape(value.shape), value.dtype), _contents(value))

        if staging is None:
            await trio.to_thread.run_sync(write_all)
            return
        for value, region in bundle.values.items():
            array = await trio.to_thread.run_sync(_contents, value)
            await copying.write(self._crew, array, block, region.offset, staging)

    def _users(self, bundle: Bundle) -> Iterable[Hashable]:
        return self.store.alive.get(bundle, ())

    def _drop(self, bundle: Bundle) -> None:
        for value in bundle.values:
            if self._places.get(value.recipe, (None,))[0] is bundle:
                del self._places[value.recipe]
        bundle.block = None
        self._pool.let_go(bundle.holder)
