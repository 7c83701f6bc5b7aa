"""Joins the feeds of several items into a batch, and parts the outputs again."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from lahar.graphs.errors import InputError
from lahar.graphs.graph import Graph
from lahar.graphs.independence import BatchAxes
from lahar.graphs.primitives import Array
from lahar.graphs.trace import Shapes
from lahar.scheduler.feeds import Feeds


def row_count(feeds: Feeds, axes: BatchAxes) -> int:
    name, axis = next(iter(axes.inputs.items()))
    return feeds.shapes[name][axis]


def kinship(feeds: Feeds, axes: BatchAxes) -> Hashable:
    """Equal for items that can be joined."""
    return tuple(
        (*array.shape[: axes.inputs[name]], *array.shape[axes.inputs[name] + 1 :])
        if name in axes.inputs
        else (array.shape, hashlib.blake2b(array.ravel().data).digest())
        for name, array in feeds.arrays.items()
    )


def join(items: Sequence[Mapping[str, Array]], axes: Mapping[str, int]) -> dict[str, Array]:
    return {
        name: np.concatenate([item[name] for item in items], axes[name]) if name in axes else first
        for name, first in items[0].items()
    }


def part(arrays: Mapping[str, Array], axes: Mapping[str, int], counts: Sequence[int]) -> list[dict[str, Array]]:
    """Copies, so that keeping one part does not keep the whole batch."""
    return [
        {
            name: array[(*[slice(None)] * axes[name], slice(end - count, end))].copy() if name in axes else array
            for name, array in arrays.items()
        }
        for count, end in zip(counts, accumulate(counts), strict=True)
    ]


class Padding:
    """Pads named axes with zeros to multiples, so that items of similar length can be joined."""

    def __init__(self, graph: Graph, multiples: Mapping[str, int]) -> None:
        self._multiples = {
            name: [multiples.get(size, 1) if isinstance(size, str) else 1 for size in declared.shape]
            for name, declared in graph.inputs.items()
            if declared.shape and any(size in multiples for size in declared.shape)
        }
        named = sorted({size for _, shape in graph.inputs.values() for size in shape or () if isinstance(size, str)})
        if unknown := [name for name in multiples if name not in named]:
            raise InputError(f"pad names the axis {unknown[0]!r}, but the named axes of the inputs are {named}")

    def pad(self, feeds: Feeds) -> Feeds:
        if feeds.tensors:
            raise InputError("pad works on arrays, not on device tensors")
        arrays = dict(feeds.arrays)
        for name, multiples in self._multiples.items():
            array = arrays[name]
            arrays[name] = np.zeros([n + -n % m for n, m in zip(array.shape, multiples, strict=True)], array.dtype)
            arrays[name][tuple(map(slice, array.shape))] = array
        return Feeds.of(arrays)


def trim(outputs: Mapping[str, Array], shapes: Shapes) -> dict[str, Array]:
    return {name: np.array(array[tuple(slice(max(n, 0)) for n in shapes[name])]) for name, array in outputs.items()}
