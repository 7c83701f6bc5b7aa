"""Graph editing: converts a graph to and from a networkx DAG, or extracts the subgraph that computes some values."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, SupportsIndex, TypeAlias

import networkx as nx

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.layers import (
    NEWEST_OPSET,
    UNKNOWN,
    Layer,
    LayerGraph,
    TensorType,
    computes,
    edges,
    layers_of,
    needed_layers,
)
from lahar.graphs.ir.storage.mapped_file import ReadOnAccess, file_of
from lahar.graphs.model.attributes import checked_attributes
from lahar.graphs.model.inference import Inference
from lahar.graphs.operators import is_supported

Parts: TypeAlias = tuple[Iterable[Layer], Mapping[str, TensorType], Mapping[str, str]]
"""The layers, outputs and metadata that a `Graph` is made from."""


def _unshared(value: Any) -> Any:
    return value.copy() if isinstance(value, list | dict | ReadOnAccess) else value


class _FreezableData(MutableMapping[str, Any]):
    """The data of `graph.dag` or of one of its nodes, which `nx.freeze` would leave open to change.

    It gives copies of its lists and dicts, so that those of `nx.DiGraph(graph.dag)` can be edited and are its own.
    """

    def __init__(self) -> None:
        self._data: dict[str, Any] = {}
        self.is_frozen = False

    def __getitem__(self, key: str) -> Any:
        return _unshared(self._data[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __setitem__(self, key: str, value: Any) -> None:
        self._editable()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._editable()[key]

    def _editable(self) -> dict[str, Any]:
        if self.is_frozen:
            raise GraphError("graph.dag is frozen. Edit graph.dag.copy(), and give that to lahar.Graph.from_networkx")
        return self._data

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self._data)


class _Dag(nx.DiGraph):  # type: ignore[type-arg]
    def copy(self, as_view: bool = False) -> Any:
        """Also copies each node's lists and dicts. networkx shares them, so an edit would change the original."""
        dag = super().copy(as_view)
        for data in () if as_view else (dag.graph, *dag.nodes.values()):
            data.update({key: _unshared(value) for key, value in data.items()})
        return dag

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """What is unpickled, or made by the `copy` module, is not frozen."""
        return object.__reduce_ex__(self.copy() if nx.is_frozen(self) else self, protocol)


def to_networkx(graph: LayerGraph) -> "nx.DiGraph[str]":
    dag: Any = _Dag()
    dag.graph, dag.node_attr_dict_factory = _FreezableData(), _FreezableData
    dag.update(edges(graph))
    dag.graph.update(outputs=list(graph.outputs), metadata=dict(graph.metadata))
    dag.graph["wiring"] = {x.name: (x.inputs, tuple(dag.predecessors(x.name))) for x in layers_of(graph)}
    for x in layers_of(graph):
        is_mapped = x.is_a("Constant") and file_of(x.attributes["value"])
        dag.add_node(x.name, op=x.op, inputs=list(x.inputs), outputs=list(x.outputs))
        dag.add_node(
            x.name, attributes=(ReadOnAccess if is_mapped else dict)(x.attributes), domain=x.domain, opset=x.opset
        )
    for data in (dag.graph, *dag.nodes.values()):
        data.is_frozen = True
    frozen: nx.DiGraph[str] = nx.freeze(dag)
    return frozen


def from_networkx(dag: "nx.DiGraph[Any]", outputs: Iterable[str] | None) -> Parts:
    """Does the work of `Graph.from_networkx`, which documents the rules."""
    if not isinstance(dag, nx.DiGraph):
        raise GraphError(f"a networkx.DiGraph is needed, but this is a {type(dag).__name__}")
    results = {node: _names(data.get("outputs", str(node))) for node, data in dag.nodes.items()}
    layers, wiring = [], dag.graph.get("wiring", {})
    for node, data in dag.nodes.items():
        name = str(node)
        if not isinstance(op := data.get("op"), str):
            raise GraphError(f"layer {name!r} needs an `op`, such as 'Relu'")
        inputs = _inputs_of(dag, node, results, wiring)
        given = data.get("attributes", {})
        attributes = checked_attributes(name, op, given.data if isinstance(given, ReadOnAccess) else given)
        domain, opset = data.get("domain", ""), data.get("opset", NEWEST_OPSET)
        layers.append(Layer(name, op, inputs, results[node], attributes, domain, opset))

    if outputs is None:
        read = {name for layer in layers for name in layer.reads}
        unread = [x.outputs[0] for x in layers if x.inputs and x.outputs and read.isdisjoint(x.outputs)]
        outputs = dag.graph.get("outputs", unread)
    graph = LayerGraph(layers, dict.fromkeys(_names(outputs), UNKNOWN), dag.graph.get("metadata"))
    inference = Inference()
    for layer in filter(is_supported, needed_layers(graph)):
        inference.add(layer)
    return (layers_of(graph), {name: inference.type_of(name) for name in graph.outputs}, graph.metadata)


def _inputs_of(
    dag: "nx.DiGraph[Any]", node: Any, results: Mapping[Any, tuple[str, ...]], wiring: Mapping[Any, Any]
) -> tuple[str, ...]:
    """Returns the names that a node reads, from its `inputs` or its edges.

    `results` has each node's outputs, and `wiring` the inputs and predecessors that it had in `graph.dag`.
    """
    data, sources = dag.nodes[node], list(dag.predecessors(node))
    layer, arriving = f"layer {str(node)!r} ({data['op']})", [name for source in sources for name in results[source]]
    if "inputs" not in data and len(arriving) > 1:
        raise GraphError(f"{layer} follows several values, so it needs `inputs` to give their order")
    inputs = _names(data.get("inputs", results[sources[0]] if sources else ()))

    # In a copy of `graph.dag`, the user may have moved an edge and left `inputs` alone. Then the edge decides.
    original_inputs, original_sources = wiring.get(node, (None, ()))
    added = [source for source in sources if source not in original_sources]
    if inputs != original_inputs or not added:
        return inputs
    lost = {name for name in inputs if name and name not in arriving}
    if (len(added), len(lost), len(results[added[0]])) == (1, 1, 1):
        return tuple(results[added[0]][0] if name in lost else name for name in inputs)
    if lost or any(set(inputs).isdisjoint(results[source]) for source in added):
        raise GraphError(f"the edges into {layer} have changed ambiguously, so set its `inputs`")
    return inputs


def select(graph: LayerGraph, names: Iterable[str]) -> Parts:
    """Does the work of `Graph.select`: keeps the layers that `names` need, and infers the new outputs' types."""
    names = _names(names)
    if unknown := [name for name in names if not computes(graph, name)]:
        raise GraphError(f"the graph has no value {unknown[0]!r}")
    layers, inference = needed_layers(graph, names), Inference()
    inference.add_leniently(layers)
    return (layers, {name: graph.outputs.get(name) or inference.type_of(name) for name in names}, graph.metadata)


def _names(given: Iterable[Any]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple("" if name is None else str(name) for name in given)
