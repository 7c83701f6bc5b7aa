"""Hashes that tell graphs and weights apart, for the caches on disk.

Hashing all of a model's weights can take longer than what a cache saves. So an entry is found by *samples* of the
arrays, which are cheap, and is believed only if the *digests* still hold of those arrays that it was really made from.
"""

import hashlib
from typing import Any

import numpy as np

from lahar.graphs.ir.dtypes import Array, tag
from lahar.graphs.ir.layers import LayerGraph, layers_of
from lahar.graphs.ir.mapped_file import in_memory, pieces
from lahar.graphs.ir.primitives import Parameter

SAMPLED = 256
"""An array with no more elements is its own sample."""


def sample(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    """The type, the shape, and the elements in the middle."""
    start = max(array.size - SAMPLED, 0) // 2
    elements = array.reshape(-1) if array.flags.c_contiguous else in_memory(array).flat
    return tag(array.dtype), array.shape, _bytes(in_memory(elements[start : start + SAMPLED]))


def digest(array: Array) -> bytes:
    summed = hashlib.sha256()
    for piece in pieces(array):
        summed.update(piece)
    return summed.digest()


def _bytes(array: Array) -> bytes:
    return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()


class Fingerprint:
    """A hash of a graph's structure and of a sample of each weight, and its layers and arrays in a fixed order."""

    def __init__(self, graph: LayerGraph) -> None:
        self.parts: list[object] = []
        """What a cache may refer to by number, and so need not hold."""
        self._hash, self._firsts = hashlib.sha256(), dict[int, int]()
        self._add(graph)
        self.key = self._hash.hexdigest()

    def _add(self, graph: LayerGraph) -> None:
        self._hash.update(repr([len(layers_of(graph)), dict(graph.outputs)]).encode())
        for x in layers_of(graph):
            self._note(x)
            attributes = {name: self._attribute(value, x.is_a("Constant")) for name, value in x.attributes.items()}
            self._hash.update(repr((x.name, x.op, x.inputs, x.outputs, attributes, x.domain, x.opset)).encode())

    def _note(self, part: object) -> None:
        """A cache has one number for a part that occurs twice, as tied weights do. So which those are is hashed too."""
        self._hash.update(self._firsts.setdefault(id(part), len(self.parts)).to_bytes(8))
        self.parts.append(part)

    def _attribute(self, value: Any, is_weight: bool) -> object:
        if isinstance(value, LayerGraph):
            self._add(value)
            return LayerGraph
        if isinstance(value, Parameter):
            self._note(value)
            return Parameter, tag(value.dtype), value.shape
        if isinstance(value, np.ndarray):
            self._note(value)
            *form, contents = sample(value)
            self._hash.update(contents if is_weight or value.size <= SAMPLED else _bytes(value))
            return form, len(contents)
        return [self._attribute(item, False) for item in value] if isinstance(value, tuple | list) else value
