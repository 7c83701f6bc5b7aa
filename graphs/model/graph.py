"""`lahar.Graph`: a graph of layers, with the methods that users inspect and edit it by."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import LayerGraph, layers_of
from lahar.graphs.ir.primitives import Parameter
from lahar.graphs.ir.storage.mapped_file import ReadOnAccess, file_of

if TYPE_CHECKING:
    import networkx as nx  # It is slow to import, so editing.py, which needs it, is imported only where it is used.


class Graph(LayerGraph):
    """A directed acyclic graph of layers. Get one from `load`, a `GraphBuilder` or `from_networkx`."""

    @staticmethod
    def from_networkx(dag: nx.DiGraph[Any], outputs: Iterable[str] | None = None) -> Graph:
        """Makes a graph from nodes that hold `op`, `attributes`, `inputs` and `outputs`, as those of `graph.dag` do.

        A layer's result bears its name unless `outputs` is given. An edge is enough for a layer with one input. In a
        copy of `graph.dag`, rewire a layer by changing either its `inputs` or an edge into it.
        """
        from lahar.graphs.model import editing

        return Graph(*editing.from_networkx(dag, outputs))

    def select(self, names: Iterable[str]) -> Graph:
        """Returns the graph that computes just these values, inner ones included, from the inputs that they need."""
        from lahar.graphs.model import editing

        return Graph(*editing.select(self, names))

    @property
    def constants(self) -> Mapping[str, Array]:
        """The weights and other constants (ONNX's initializers), by name."""
        arrays = {x.outputs[0]: x.attributes["value"] for x in layers_of(self) if x.is_a("Constant")}
        arrays = {name: x.now.contents if isinstance(x, Parameter) else x for name, x in arrays.items()}
        return ReadOnAccess(arrays) if any(map(file_of, arrays.values())) else arrays

    @property
    def constant_bytes(self) -> int:
        return sum(x.attributes["value"].nbytes for x in layers_of(self) if x.is_a("Constant"))

    @cached_property
    def dag(self) -> nx.DiGraph[str]:
        """A frozen networkx graph with a node for each layer."""
        from lahar.graphs.model import editing

        return editing.to_networkx(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "dag"}

    def __repr__(self) -> str:
        return f"<Graph of {len(layers_of(self))} layers from {list(self.inputs)} to {list(self.outputs)}>"
