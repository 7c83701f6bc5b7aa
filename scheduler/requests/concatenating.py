"""Concatenates the feeds of several requests along their batch axes, and splits the outputs again."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import LayerGraph
from lahar.graphs.tracing.batching_proof import BatchAxes
from lahar.scheduler.runtime.feeds import Feeds


def row_count(feeds: Feeds, axes: BatchAxes) -> int:
    name, axis = next(iter(axes.inputs.items()))
    return feeds.shapes[name][axis]


def declared_rows(graph: LayerGraph, feeds: Feeds) -> int:
    """Returns the fed size of the first input's first free axis, or 1 if it has none."""
    for name, (_, shape) in list(graph.inputs.items())[:1]:
        for size, declared in zip(feeds.shapes.get(name, ()), shape or [None], strict=False):
            if not isinstance(declared, int):
                return size
    return 1


def batch_key(feeds: Feeds, axes: BatchAxes) -> Hashable:
    """Returns a key that is equal for feeds which can be concatenated.

    Their batched inputs must agree on every other axis, and their other inputs must be identical.
    """
    return tuple(
        (*array.shape[: axes.inputs[name]], *array.shape[axes.inputs[name] + 1 :])
        if name in axes.inputs
        else (array.shape, hashlib.blake2b(array.ravel().view(np.uint8).data).digest())
        for name, array in feeds.arrays.items()
    )


def join(items: Sequence[Mapping[str, Array]], axes: Mapping[str, int]) -> dict[str, Array]:
    """Concatenates each array along its axis in `axes`. An array with no such axis is taken from the first item."""
    return {
        name: np.concatenate([item[name] for item in items], axes[name]) if name in axes else first
        for name, first in items[0].items()
    }


def split(arrays: Mapping[str, Array], axes: Mapping[str, int], counts: Sequence[int]) -> list[dict[str, Array]]:
    """Cuts the arrays into parts of `counts` rows. Parts are copies, so keeping one does not keep the whole batch."""
    return [
        {
            name: array[(*[slice(None)] * axes[name], slice(end - count, end))].copy() if name in axes else array
            for name, array in arrays.items()
        }
        for count, end in zip(counts, accumulate(counts), strict=True)
    ]
