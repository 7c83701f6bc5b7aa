"""Copies a run's feeds into mapped memory and its outputs out of it, where the plan's ports say."""

from collections.abc import Iterator, Mapping

import numpy as np

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Corner
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.tracing.carry import NotAppended
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.planning.plan import ExecutionPlan, Port
from lahar.scheduler.runtime.feeds import Data
from lahar.workers.backend import Block
from lahar.workers.commands import BlockName

WORD = np.dtype(np.int32)


def write_feeds(
    plan: ExecutionPlan, sizes: Sizes, arrays: Mapping[str, Array], blocks: Mapping[BlockName, Block]
) -> None:
    for name, ((block, offset, _), _, dtype, shards) in plan.feeds.items():
        if shards:
            for part, mapped in _shard_views(arrays[name], shards, sizes, blocks):
                mapped[...] = part
        else:
            blocks[block].array(offset, arrays[name].shape, dtype)[...] = arrays[name]


def read_outputs(plan: ExecutionPlan, sizes: Sizes, blocks: Mapping[BlockName, Block]) -> dict[str, Data]:
    """Returns a run's outputs: copies of those that the host reads, and device arrays for those that stay.

    If one of the run's checks has failed, it raises InputError, or NotAppended for the check on a state's rows.
    """
    if plan.checks and any_check_failed(plan, blocks):
        message = next(text for (x, *_), text in plan.checks if blocks[x.block].array(x.offset, (), WORD))
        raise InputError(message) if message else NotAppended
    outputs: dict[str, Data] = {}
    for (name, ((block, offset, _), _, dtype, shards)), shape in zip(
        plan.outputs.items(), plan.output_shapes(sizes.values), strict=True
    ):
        if name in plan.device_outputs:
            outputs[name] = DeviceArray(blocks[block], shape, dtype)
        elif shards:
            outputs[name] = whole = np.empty(shape, dtype)
            for part, mapped in _shard_views(whole, shards, sizes, blocks):
                part[...] = mapped
        else:
            outputs[name] = blocks[block].array(offset, shape, dtype).copy()
    return outputs


def _shard_views(
    whole: Array, shards: Mapping[Corner, Port], sizes: Sizes, blocks: Mapping[BlockName, Block]
) -> Iterator[tuple[Array, Array]]:
    """Yields each shard's part of an array, with the mapped memory for that shard."""
    for corner, ((block, offset, _), shape, dtype, _) in shards.items():
        mapped = blocks[block].array(offset, sizes.shape(shape), dtype)
        yield whole[tuple(slice(start, start + n) for start, n in zip(corner, mapped.shape, strict=True))], mapped


def any_check_failed(plan: ExecutionPlan, blocks: Mapping[BlockName, Block]) -> bool:
    """Whether the device has set the flag of any of the plan's checks."""
    return any(
        np.count_nonzero(blocks[block].array(0, (plan.block_bytes[block] // 4,), WORD)[words])
        for block, words in plan.flags.items()
    )
