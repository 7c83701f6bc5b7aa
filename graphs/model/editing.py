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
        name = str(node)
        if not isinstance(op := data.get("op"), str):
            raise GraphError(f"layer {name!r} needs an `op`, such as 'Relu'")
        inputs = _inputs_of(dag, node, results)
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


def _inputs_of(dag: "nx.DiGraph[Any]", node: Any, results: Mapping[Any, tuple[str, ...]]) -> tuple[str, ...]:
    """Returns the names that a node reads, from its `inputs` or its edges. `results` has each node's outputs."""
    data, sources = dag.nodes[node], list(dag.predecessors(node))
    layer, arriving = f"layer {str(node)!r} ({data['op']})", [name for source in sources for name in results[source]]
    if "inputs" not in data and len(arriving) > 1:
        raise GraphError(f"{layer} follows several values, so it needs `inputs` to give their order")
    inputs = _names(data.get("inputs", results[sources[0]] if sources else ()))

    # In a copy of `graph.dag`, the user may have moved an edge and left `inputs` alone. Then the edge decides.
    original_inputs, original_sources = dag.graph.get("wiring", {}).get(node, (None, ()))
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
