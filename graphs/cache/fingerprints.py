"""The hash by which a graph is known on disk, and which graphs are worth being known there."""

import hashlib
from typing import Any
from weakref import WeakSet

import numpy as np

from lahar.graphs.cache.digests import digests
from lahar.graphs.ir.dtypes import Array, tag
from lahar.graphs.ir.layers import LayerGraph, layers_of, nested_layers
from lahar.graphs.ir.primitives import Parameter
from lahar.graphs.ir.storage.immutable import is_immutable
from lahar.graphs.ir.storage.mapped_file import is_doubtful

FEWEST_LAYERS = 64
"""A program may build any number of smaller graphs, and each compiles in a few milliseconds."""

FEWEST_WITH_PARAMETERS = 16
"""A graph with parameters serves other weights too, as when each block of a transformer is a graph of its own."""

from_files: WeakSet[LayerGraph] = WeakSet()
"""The graphs that were loaded by a path. However small, another process is likely to load them again."""

run_once: WeakSet[LayerGraph] = WeakSet()
"""The graphs that no process will run again, whose weights would only crowd others out of the cache."""


def is_worth_caching(graph: LayerGraph) -> bool:
    if graph in run_once:
        return False
    layers = list(nested_layers(graph))
    has_parameters = (isinstance(x.attributes.get("value"), Parameter) for x in layers)
    return (
        graph in from_files
        or len(layers) >= FEWEST_LAYERS
        or (len(layers) >= FEWEST_WITH_PARAMETERS and any(has_parameters))
    )


class Fingerprint:
    """A hash of a graph's layers and of its weights' contents. A parameter counts only by its type and shape."""

    def __init__(self, graph: LayerGraph) -> None:
        self.parts: list[object] = []
        """The layers, arrays and parameters in a fixed order. An entry refers to them by number, and holds none."""
        self.editable: list[Array] = []
        """The arrays whose contents could change unnoticed. A program shares and keeps those weights differently."""
        self._arrays, self._parameters = list[Array](), dict[Parameter, int]()
        structure = repr(self._graph(graph)).encode()
        self._digests = digests(self._arrays)
        self.key = hashlib.sha256(structure + b"".join(self._digests[id(x)] for x in self._arrays)).hexdigest()

    def holds(self) -> bool:
        """Whether all that has been read of the graph's arrays is surely what was hashed."""
        return not any(map(is_doubtful, self._arrays)) and digests(self.editable).items() <= self._digests.items()

    def _graph(self, graph: LayerGraph) -> object:
        described: list[object] = [dict(graph.outputs)]
        for x in layers_of(graph):
            self.parts.append(x)
            attributes = [(name, self._attribute(x.attributes[name])) for name in sorted(x.attributes)]
            described.append((x.name, x.op, x.inputs, x.outputs, attributes, x.domain, x.opset))
        return described

    def _attribute(self, value: Any) -> object:
        """Graphs, arrays and parameters become dicts, which no plain attribute is."""
        if isinstance(value, np.ndarray):
            self.parts.append(value)
            self._arrays.append(value)
            if editable := not is_immutable(value):
                self.editable.append(value)
            return {tag(value.dtype): (value.shape, editable)}
        if isinstance(value, Parameter):
            self.parts.append(value)  # One that occurs twice, as tied weights do, has the same number both times.
            return {self._parameters.setdefault(value, len(self._parameters)): (tag(value.dtype), value.shape)}
        if isinstance(value, LayerGraph):
            return {"graph": self._graph(value)}
        return [self._attribute(item) for item in value] if isinstance(value, tuple | list) else value
