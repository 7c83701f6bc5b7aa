"""Graphs from other graphs: a networkx drawing, or a selection."""

from collections.abc import Iterable, Mapping
from typing import Any

import networkx as nx
import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.graph import NEWEST_OPSET, Graph, Layer, declared_shape, frozen
from lahar.graphs.inference import Inference
from lahar.graphs.operators import is_supported
from lahar.graphs.operators.arithmetic import ONNX_DTYPES
from lahar.graphs.primitives import DTYPES
from lahar.graphs.subgraphs import UNKNOWN


def checked_attributes(name: str, op: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as a user gives them, in the immutable form that a layer holds."""

    def plain(value: Any) -> Any:
        match value:
            case np.ndarray():
                return frozen(value)
            case np.generic():
                return value.item()
            case list() | tuple() | range():
                return tuple(map(plain, value))
            case int() if not -(1 << 63) <= value < 1 << 63:
                raise ValueError(f"{value} does not fit in 64 bits")
            case None | int() | float() | str() | Graph():
                return value
        raise TypeError(f"an attribute cannot be a {type(value).__name__}")

    def type_name(given: Any) -> str:
        if given is None or np.dtype(given).name not in DTYPES:
            raise TypeError(f"a tensor cannot be of type {given}")
        return str(np.dtype(given).name)

    try:
        attributes = dict(attributes)
        if op == "Input":
            return {"dtype": type_name(attributes["dtype"]), "shape": declared_shape(plain(attributes.get("shape")))}
        if op == "Constant":
            value = np.asarray(attributes["value"])
            return {"value": frozen(value.astype(type_name(value.dtype), copy=False))}
        if op in ("Cast", "BitCast") and not isinstance(to := attributes.get("to", 0), int):
            attributes["to"] = next(number for number, dtype in ONNX_DTYPES.items() if dtype == type_name(to))
        return {key: plain(value) for key, value in attributes.items() if value is not None}
    except KeyError as error:
        raise GraphError(f"layer {name!r} ({op}) needs the attribute {error}") from None
    except (TypeError, ValueError) as error:
        raise GraphError(f"layer {name!r} ({op}): {error}") from None


def from_networkx(dag: "nx.DiGraph[Any]", outputs: Iterable[str] | None) -> Graph:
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
        original, before = dag.graph.get("wiring", {}).get(node, (None, ()))
        if inputs == original and (added := [source for source in dag.predecessors(node) if source not in before]):
            kept = {value for source in dag.predecessors(node) for value in results[source]}
            lost = {value for value in inputs if value and value not in kept}
            if (len(added), len(lost), len(results[added[0]])) == (1, 1, 1):
                inputs = tuple(results[added[0]][0] if value in lost else value for value in inputs)
            elif lost or any(set(inputs).isdisjoint(results[source]) for source in added):
                raise GraphError(f"the edges into layer {name!r} ({op}) have changed ambiguously, so set its `inputs`")
        attributes = checked_attributes(name, op, data.get("attributes", {}))
        domain, opset = data.get("domain", ""), data.get("opset", NEWEST_OPSET)
        layers.append(Layer(name, op, inputs, results[node], attributes, domain, opset))

    if outputs is None:
        read = {name for layer in layers for name in layer.reads}
        unread = [x.outputs[0] for x in layers if x.inputs and x.outputs and read.isdisjoint(x.outputs)]
        outputs = dag.graph.get("outputs", unread)
    graph = Graph(layers, dict.fromkeys(_names(outputs), UNKNOWN), dag.graph.get("metadata"))
    inference = Inference()
    for layer in filter(is_supported, graph._needed(graph.outputs)):
        inference.add(layer)
    return Graph(graph._layers, {name: inference.type_of(name) for name in graph.outputs}, graph.metadata)


def select(graph: Graph, names: Iterable[str]) -> Graph:
    names = _names(names)
    if unknown := [name for name in names if name not in graph._producers]:
        raise GraphError(f"the graph has no value {unknown[0]!r}")
    layers, inference = graph._needed(names), Inference()
    inference.add_leniently(layers)
    return Graph(layers, {name: graph.outputs.get(name) or inference.type_of(name) for name in names}, graph.metadata)


def _names(given: Iterable[Any]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple("" if name is None else str(name) for name in given)
