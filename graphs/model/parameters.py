"""Puts parameters, the weights whose contents may be replaced, into graphs. It is for Lahar's own front ends."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.layers import Layer, layers_of
from lahar.graphs.ir.primitives import Parameter
from lahar.graphs.model.graph import Graph


def with_parameters(graph: Graph, names: Collection[str]) -> tuple[Graph, dict[str, Parameter]]:
    """Returns the graph with some of its constants made into new parameters, and those parameters by name."""
    constants = graph.constants
    if absent := set(names) - constants.keys():
        raise GraphError(f"the graph has no constant {min(absent)!r}")
    parameters = {name: Parameter(constants[name]) for name in names}

    def changed(layer: Layer) -> Layer:
        parameter = parameters.get(layer.outputs[0]) if layer.is_a("Constant") else None
        return replace(layer, attributes={"value": parameter}) if parameter else layer

    return Graph(map(changed, layers_of(graph)), graph.outputs, graph.metadata), parameters


def with_inputs_bound(graph: Graph, parameters: Mapping[str, Parameter]) -> Graph:
    """Returns the graph with these parameters in place of the inputs that have their names."""

    def bound(layer: Layer) -> Layer:
        parameter = parameters.get(layer.outputs[0]) if layer.is_a("Input") else None
        return replace(layer, op="Constant", attributes={"value": parameter}) if parameter else layer

    return Graph(map(bound, layers_of(graph)), graph.outputs, graph.metadata)
