"""Packs a weight into the form that its kernels read. One that is slow to pack is kept on disk, packed."""

import mmap
import time
from collections.abc import Iterator, Mapping

import numpy as np
import trio

from lahar.graphs.cache import disk
from lahar.graphs.cache.fingerprints import digest, sample
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.mapped_file import copy_into
from lahar.graphs.ir.primitives import Constant, Copy, Epoch
from lahar.graphs.ir.sizes import NO_SIZES
from lahar.graphs.ir.target import MIB
from lahar.graphs.ir.values import Value, evaluate_lazily, parameter_contents, toposort
from lahar.scheduler.memory import copying
from lahar.shaders.cache import GENERATOR
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import Region

SMALL_WEIGHT = 64 << 10
"""For a smaller weight, the Python around each copy costs more than its bytes do."""

SLOW_PACKING = 300 * MIB
"""Bytes a second. An entry is read and checked at about twice this rate, so it would gain little on faster packing."""


def pack(weight: Value, packed: Array, epoch: Epoch) -> None:
    """Fills a contiguous array of the weight's shape and type, from the parameters as they are in `epoch`."""
    if weight.replaceable:
        _compute(weight, packed, parameter_contents([weight], epoch))
    elif packed.nbytes < SMALL_WEIGHT:
        _compute(weight, packed)
    else:
        _pack_or_read(weight, packed)


async def pack_into(
    backend: Backend, weights: Mapping[Value, Region], epoch: Epoch, block: Block, staging: Block | None = None
) -> None:
    """Packs weights into their regions of a block. Through staging, neighbours that fit there share one transfer."""
    if staging is None:
        await _pack_all(weights, epoch, block, 0)
        return
    for batch in _batches(weights, staging.size):
        (first, (_, start, _)), size = next(iter(batch.items())), sum(region.size for region in batch.values())
        if size <= staging.size:
            await _pack_all(batch, epoch, staging, start)
            await copying.transfer(backend, staging, 0, block, start, size)
        else:
            array = np.empty(NO_SIZES.shape(first.shape), first.dtype)
            await trio.to_thread.run_sync(pack, first, array, epoch)
            await copying.write(backend, array, block, start, staging)


def _batches(weights: Mapping[Value, Region], most: int) -> Iterator[dict[Value, Region]]:
    """Runs of adjacent weights that come to at most so many bytes, or that are one weight."""
    batch: dict[Value, Region] = {}
    start = end = 0
    for value, (_, offset, size) in weights.items():
        if batch and (offset != end or offset + size - start > most):
            yield batch
            batch = {}
        start, end = start if batch else offset, offset + size
        batch[value] = weights[value]
    yield batch


async def _pack_all(weights: Mapping[Value, Region], epoch: Epoch, block: Block, start: int) -> None:
    """Packs into a mapped block that stands for the regions from `start` on. NumPy lets two threads share the work."""
    pending, errors = iter(list(weights.items())), []

    def pack_pending() -> None:
        try:
            for value, region in pending:
                pack(value, block.array(region.offset - start, NO_SIZES.shape(value.shape), value.dtype), epoch)
        except Exception as error:  # A nursery would wrap it in a group.
            errors.append(error)

    shared = sum(region.size for region in weights.values()) > len(weights) * SMALL_WEIGHT
    async with trio.open_nursery() as nursery:
        for _ in range(1 + shared):
            nursery.start_soon(trio.to_thread.run_sync, pack_pending)
    if errors:
        raise errors[0]


def _pack_or_read(weight: Value, packed: Array) -> None:
    """An entry is found by samples of its sources, and starts with their digests (graphs/cache/fingerprints.py)."""
    sources = [x.primitive.array for x in toposort([weight]) if isinstance(x.primitive, Constant)]
    key, data = repr([GENERATOR, weight.recipe, *map(sample, sources)]), packed.reshape(-1).view(np.uint8)
    if (entry := disk.read("weights", key)) and entry[: -data.size] == b"".join(map(digest, sources)):
        data[:] = np.frombuffer(entry[-data.size :], np.uint8)
        return
    data[:: mmap.PAGESIZE] = 0  # The first touch of each page is slow, whatever is written there.
    start = time.thread_time()
    _compute(weight, packed)
    if (time.thread_time() - start) * SLOW_PACKING > max(data.size, sum(array.nbytes for array in sources)):
        disk.keep("weights", key, *map(digest, sources), data.data)


def _compute(weight: Value, packed: Array, given: Mapping[Value, Array] | None = None) -> None:
    """A final copy is skipped, since writing the elements out packs them anyway."""
    copy_into(packed, evaluate_lazily(weight.inputs[0] if isinstance(weight.primitive, Copy) else weight, None, given))
