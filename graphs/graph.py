"""The graph of layers: immutable, checked, and free of any file format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.primitives import Array, DType

NEWEST_OPSET = 29


class TensorType(NamedTuple):
    """A free axis is a name or None. The whole shape is None where even the rank is not declared."""

    dtype: DType | None
    shape: tuple[int | str | None, ...] | None


def declared_shape(shape: object) -> tuple[int | str | None, ...] | None:
    if shape is None:
        return None
    if not isinstance(shape, tuple) or not all(size is None or isinstance(size, int | str) for size in shape):
        raise ValueError(f"a shape is a sequence of whole numbers, names and None, but this is {shape!r}")
    return tuple(None if isinstance(size, int) and size < 0 else size for size in shape)


def frozen(array: Array) -> Array:
    """The array, or a copy if anyone could still write to it."""
    if array.flags.writeable or (isinstance(array.base, np.ndarray) and array.base.flags.writeable):
        array = array.copy()
        array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False)
class Layer:
    """An ONNX operator, or one of two sources: Input (with `dtype` and `shape`) and Constant (with `value`).

    An optional input or output that is left out has the empty name.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    opset: int = NEWEST_OPSET

    def __post_init__(self) -> None:
        if self.is_a("Input") or self.is_a("Constant"):
            keys = {"value"} if self.is_a("Constant") else {"dtype", "shape"}
            if self.inputs or len(self.outputs) != 1 or self.attributes.keys() != keys:
                raise GraphError(f"{self} must have no inputs, one output, and the attributes {sorted(keys)}")
            if self.is_a("Input"):
                declared_shape(self.attributes["shape"])
            elif not isinstance(self.attributes["value"], np.ndarray):
                raise GraphError(f"the value of {self} must be an array")

    def is_a(self, op: str) -> bool:
        return self.op == op and not self.domain

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.op})"

    @property
    def reads(self) -> list[str]:
        """Its inputs, and whatever its subgraphs take from around it."""
        bodies = [body for body in self.attributes.values() if isinstance(body, Graph)]
        return [name for name in self.inputs if name] + [name for body in bodies for name in body._captures]


class _Dag(nx.DiGraph):  # type: ignore[type-arg]
    def copy(self, as_view: bool = False) -> Any:
        """networkx would share each node's lists and attributes, so that editing the copy changed the original."""
        dag = super().copy(as_view)
        for data in () if as_view else (dag.graph, *dag.nodes.values()):
            data.update({key: value.copy() for key, value in data.items() if isinstance(value, list | dict)})
        return dag


class Graph:
    """A directed acyclic graph of layers. Get one from `load`, a `GraphBuilder` or `from_networkx`."""

    def __init__(
        self,
        layers: Iterable[Layer],
        outputs: Mapping[str, TensorType],
        metadata: Mapping[str, str] | None = None,
        *,
        nested: bool = False,
    ) -> None:
        """A `nested` graph is the body of a layer, and may read values that it does not compute."""
        layers = list(layers)
        self._outputs, self._metadata = dict(outputs), dict(metadata or {})
        if not all(isinstance(text, str) for entry in self._metadata.items() for text in entry):
            raise GraphError("the keys and values of metadata must be text")
        self._producers: dict[str, Layer] = {}
        for layer in layers:
            for name in filter(None, layer.outputs):
                if name in self._producers:
                    raise GraphError(f"{name!r} is computed by both {self._producers[name]} and {layer}")
                self._producers[name] = layer

        readers = dict.fromkeys(outputs, "the graph's outputs") | {n: str(x) for x in layers for n in x.reads}
        self._captures = tuple(name for name in readers if name not in self._producers)
        if self._captures and not nested:
            name = self._captures[0]
            raise GraphError(f"{name!r} is needed by {readers[name]}, but is no input, constant or layer's result")
        self._layers = self._sorted(layers)

    @staticmethod
    def from_networkx(dag: nx.DiGraph[Any], outputs: Iterable[str] | None = None) -> Graph:
        """A graph from nodes that hold `op`, `attributes`, `inputs` and `outputs`, as those of `graph.dag` do.

        A layer's result bears its name unless `outputs` is given. An edge is enough for a layer with one input. In a
        copy of `graph.dag`, rewire a layer by changing either its `inputs` or an edge into it.
        """
        from lahar.graphs.editing import from_networkx

        return from_networkx(dag, outputs)

    def select(self, names: Iterable[str]) -> Graph:
        """The graph that computes just these values, inner ones included, from the inputs that they need."""
        from lahar.graphs.editing import select

        return select(self, names)

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        return MappingProxyType(self._outputs)

    @property
    def metadata(self) -> Mapping[str, str]:
        return MappingProxyType(self._metadata)

    @property
    def constants(self) -> Mapping[str, Array]:
        return {x.outputs[0]: x.attributes["value"] for x in self._layers if x.is_a("Constant")}

    @property
    def constant_bytes(self) -> int:
        return sum(array.nbytes for array in self.constants.values())

    @cached_property
    def dag(self) -> nx.DiGraph[str]:
        """A frozen networkx graph with a node for each layer."""
        dag = _Dag(self._edges(self._layers), outputs=list(self.outputs), metadata=dict(self.metadata))
        dag.graph["wiring"] = {x.name: (x.inputs, tuple(dag.predecessors(x.name))) for x in self._layers}
        for x in self._layers:
            dag.add_node(x.name, op=x.op, inputs=list(x.inputs), outputs=list(x.outputs))
            dag.add_node(x.name, attributes=dict(x.attributes), domain=x.domain, opset=x.opset)
        nx.freeze(dag)
        return dag

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "dag"}

    def __repr__(self) -> str:
        return f"<Graph of {len(self._layers)} layers from {list(self.inputs)} to {list(self.outputs)}>"

    @cached_property
    def _inputs(self) -> dict[str, TensorType]:
        return {
            x.outputs[0]: TensorType(x.attributes["dtype"] and np.dtype(x.attributes["dtype"]), x.attributes["shape"])
            for x in self._layers
            if x.is_a("Input")
        }

    def _needed(self, names: Iterable[str]) -> list[Layer]:
        """The layers that these values come from, in order."""
        wanted, needed = set(names), []
        for layer in reversed(self._layers):
            if not wanted.isdisjoint(layer.outputs):
                needed.append(layer)
                wanted.update(layer.reads)
        return needed[::-1]

    def _edges(self, layers: Iterable[Layer]) -> nx.DiGraph[str]:
        dag: nx.DiGraph[str] = nx.DiGraph()
        for layer in layers:
            dag.add_node(layer.name)
            dag.add_edges_from((self._producers[n].name, layer.name) for n in layer.reads if n in self._producers)
        return dag

    def _sorted(self, layers: list[Layer]) -> tuple[Layer, ...]:
        places = {layer.name: place for place, layer in enumerate(layers)}
        if len(places) < len(layers):
            twice = next(layer for place, layer in enumerate(layers) if places[layer.name] != place)
            raise GraphError(f"two layers are named {twice.name!r}")
        dag = self._edges(layers)
        try:
            return tuple(layers[places[name]] for name in nx.lexicographical_topological_sort(dag, places.__getitem__))
        except nx.NetworkXUnfeasible:
            cycle = [edge[0] for edge in nx.find_cycle(dag)]
            raise GraphError(f"the layers form a cycle: {' -> '.join(map(repr, [*cycle, cycle[0]]))}") from None
