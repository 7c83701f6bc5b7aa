"""Graph editing: converts a graph to and from a networkx DAG, or extracts the subgraph that computes some values."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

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


class _Dag(nx.DiGraph):  # type: ignore[type-arg]
    def copy(self, as_view: bool = False) -> Any:
        """Also copies each node's lists and dicts. networkx shares them, so an edit would change the original."""
        dag = super().copy(as_view)
        for data in () if as_view else (dag.graph, *dag.nodes.values()):
            data.update(
                {key: value.copy() for key, value in data.items() if isinstance(value, list | dict | ReadOnAccess)}
            )
        return dag


def to_networkx(graph: LayerGraph) -> "nx.DiGraph[str]":
    dag = _Dag(edges(graph), outputs=list(graph.outputs), metadata=dict(graph.metadata))
    dag.graph["wiring"] = {x.name: (x.inputs, tuple(dag.predecessors(x.name))) for x in layers_of(graph)}
    for x in layers_of(graph):
        is_mapped = x.is_a("Constant") and file_of(x.attributes["value"])
        dag.add_node(x.name, op=x.op, inputs=list(x.inputs), outputs=list(x.outputs))
        dag.add_node(
            x.name, attributes=(ReadOnAccess if is_mapped else dict)(x.attributes), domain=x.domain, opset=x.opset
        )
    nx.freeze(dag)
    return dag


def from_networkx(dag: "nx.DiGraph[Any]", outputs: Iterable[str] | None) -> Parts:
    """Does the work of `Graph.from_networkx`, which documents the rules."""
    if not isinstance(dag, nx.DiGraph):
        raise GraphError(f"a networkx.DiGraph is needed, but this is a {type(dag).__name__}")
    results = {node: _names(data.get("outputs", str(node))) for node, data in dag.nodes.items()}
    layers = []
    for node, data in dag.nodes.items():
        name, sources = str(node), [results[source] for source in dag.predecessors(node)]
        if not isinstance(op := data.get("op"), str):
            raise GraphError(f"layer {name!r} needs an `op`, such as 'Relu'")
        if "inputs" not in data and sum(map(len, sources)) > 1:
            raise GraphError(f"layer {name!r} ({op}) follows several values, so it needs `inputs` to give their order")
        inputs = _names(data.get("inputs", sources[0] if sources else ()))
        # In a copy of `graph.dag`, the user may have moved an edge and left `inputs` alone. Then the edge decides.
        original, before = dag.graph.get("wiring", {}).get(node, (None, ()))
        if inputs == original and (added := [source for source in dag.predecessors(node) if source not in before]):
            kept = {value for source in dag.predecessors(node) for value in results[source]}
            lost = {value for value in inputs if value and value not in kept}
            if (len(added), len(lost), len(results[added[0]])) == (1, 1, 1):
                inputs = tuple(results[added[0]][0] if value in lost else value for value in inputs)
            elif lost or any(set(inputs).isdisjoint(results[source]) for source in added):
                raise GraphError(f"the edges into layer {name!r} ({op}) have changed ambiguously, so set its `inputs`")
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
