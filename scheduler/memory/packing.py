"""Packs weights into the form that their kernels read, or reads them from disk as an earlier process packed them.

Both work on a *batch* at a time: some megabytes of neighbouring weights, which make one cache entry and one transfer.
"""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import trio

from lahar.graphs.cache import versioned
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Copy, Epoch, Parameter
from lahar.graphs.ir.sizes import NO_SIZES
from lahar.graphs.ir.storage.mapped_file import copy_into, is_doubtful
from lahar.graphs.ir.values import Value, evaluate_lazily, parameter_contents, sources_of
from lahar.scheduler.memory import copying
from lahar.scheduler.memory.weight_keys import Weight
from lahar.workers.backend import Backend, Block

SMALL_WEIGHT = 64 << 10
"""For a smaller weight, the Python around each copy costs more than its bytes do."""

Places: TypeAlias = Mapping[Weight, tuple[int, int]]
"""The offset and the size of each weight in a block."""


def pack(weight: Value, packed: Array, epoch: Epoch) -> None:
    """Fills a contiguous array of the weight's shape and type, from the parameters as they are in `epoch`.

    A final copy is skipped, since writing the elements out packs them anyway.
    """
    source = weight.inputs[0] if isinstance(weight.primitive, Copy) else weight
    copy_into(packed, evaluate_lazily(source, None, parameter_contents([weight], epoch)))


async def pack_into(
    backend: Backend,
    weights: Places,
    epoch: Epoch,
    block: Block,
    staging: Block | None = None,
    *,
    cached: bool,
) -> None:
    """Fills the weights' places in a block. With `cached`, they are read from the disk cache or else added to it."""
    batches, errors = iter(list(_batches(weights, staging.size if staging else copying.STAGING_BYTES))), []

    def fill_in_place() -> None:
        try:
            for batch in batches:
                start, size = _extent(batch)
                _fill(batch, block.array(start, (size,), copying.BYTE), epoch, cached)
        except Exception as error:  # A nursery would wrap it in a group.
            errors.append(error)

    if staging is None:
        async with trio.open_nursery() as nursery:  # NumPy and reading let two threads share the work.
            for _ in range(1 + (sum(x.nbytes for x in weights) > copying.STAGING_BYTES)):
                nursery.start_soon(trio.to_thread.run_sync, fill_in_place)
        if errors:
            raise errors[0]
        return
    for batch in batches:
        start, size = _extent(batch)
        if size <= staging.size:
            await trio.to_thread.run_sync(_fill, batch, staging.array(0, (size,), copying.BYTE), epoch, cached)
            await copying.transfer(backend, staging, 0, block, start, size)
        else:
            await trio.to_thread.run_sync(_fill, batch, data := np.empty(size, copying.BYTE), epoch, cached)
            await copying.write(backend, data, block, start, staging)


def _batches(weights: Places, most: int) -> Iterator[Places]:
    """Yields groups of adjacent weights that take at most `most` bytes. A larger weight is a group by itself."""
    batch: dict[Weight, tuple[int, int]] = {}
    start = end = 0
    for weight, (offset, size) in weights.items():
        if batch and (offset != end or offset + size - start > most):
            yield batch
            batch = {}
        start, end = start if batch else offset, offset + size
        batch[weight] = weights[weight]
    yield batch


def _extent(batch: Places) -> tuple[int, int]:
    """Returns a batch's offset and size."""
    return next(iter(batch.values()))[0], sum(size for _, size in batch.values())


def _fill(batch: Places, data: Array, epoch: Epoch, cached: bool) -> None:
    """Fills `data` with a batch's packed weights, from the disk cache if they are there."""
    key = cached and all(x.is_persistent for x in batch) and repr([(x.key, size) for x, (_, size) in batch.items()])
    if key and versioned.read("weights", key, data.data):
        return
    start = 0
    for weight, (_, size) in batch.items():
        value, end = weight.value(), start + weight.nbytes
        pack(value, data[start:end].view(value.dtype).reshape(NO_SIZES.shape(value.shape)), epoch)
        data[end : (start := start + size)] = 0  # What was there before must not reach the disk.
    sources = sources_of(x.value() for x in batch).values() if key else ()
    if key and not any(is_doubtful(x) for x in sources if not isinstance(x, Parameter)):
        versioned.keep("weights", key, data.data)
