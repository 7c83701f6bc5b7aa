"""Pads the items of a stream to common lengths, and trims their outputs again."""

from collections.abc import Mapping

import numpy as np

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.layers import container_of
from lahar.graphs.model.graph import Graph
from lahar.scheduler.runtime.feeds import Feeds


class Padding:
    """Pads named axes with zeros to multiples, so that items of similar length can be joined."""

    def __init__(self, graph: Graph, multiples: Mapping[str, int]) -> None:
        self._multiples = {
            name: [multiples.get(size, 1) if isinstance(size, str) else 1 for size in declared.shape]
            for name, declared in graph.inputs.items()
            if declared.shape and not container_of(declared) and any(size in multiples for size in declared.shape)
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
    """Cuts each output down to the shape that it would have had without padding."""
    return {name: np.array(array[tuple(slice(max(n, 0)) for n in shapes[name])]) for name, array in outputs.items()}
