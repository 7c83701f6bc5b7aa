"""Replaces the layers of a user's own operators with what that user's functions build from Lahar's."""

import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, TypeAlias

from lahar.graphs.errors import GraphError, InputError, LaharError
from lahar.graphs.ir.layers import Layer, layers_of, nested_layers
from lahar.graphs.model.builder import GraphBuilder, Result
from lahar.graphs.model.graph import Graph
from lahar.graphs.model.inference import Inference

Operators: TypeAlias = Mapping[str, Callable[..., Any]]
"""A user's operators, by domain and name. Each is a function of a builder, the layer's inputs and its attributes."""


def checked_operators(operators: Operators) -> Operators:
    """Validates a user's operators, and keys them by `Layer.full_op`, which does not spell out ONNX's own domain."""
    if not isinstance(operators, Mapping) or not all(isinstance(k, str) and callable(f) for k, f in operators.items()):
        raise InputError("operators must be a dict from names, such as 'com.example.Rotate', to functions")
    return {re.sub(r"^ai\.onnx\.(?=\w+$)", "", name): function for name, function in operators.items()}


def expand(graph: Graph, operators: Operators) -> Graph:
    return _expanded(graph, operators, Inference(), nested=False)


def _expanded(graph: Graph, operators: Operators, around: Inference, *, nested: bool) -> Graph:
    """Expands a graph and its subgraphs. Types are inferred on the way, so that a function can ask for its inputs'."""
    if not any(layer.full_op in operators for layer in nested_layers(graph)):
        return graph
    inference, layers = copy(around), list[Layer]()
    for layer in layers_of(graph):
        bodies = {key: body for key, body in layer.attributes.items() if isinstance(body, Graph)}
        bodies = {key: _expanded(body, operators, inference, nested=True) for key, body in bodies.items()}
        layer = replace(layer, attributes={**layer.attributes, **bodies})
        if layer.full_op in operators:
            layers += _Expansion(layer, inference).layers(operators[layer.full_op])
        else:
            inference.add_leniently([layer])
            layers.append(layer)
    return Graph(layers, graph.outputs, graph.metadata, nested=nested)


class _Expansion(GraphBuilder):
    """The builder for one layer's expansion. Every name that it makes starts with that layer's name."""

    def __init__(self, layer: Layer, inference: Inference) -> None:
        super().__init__()
        self._layer, self._inference = layer, inference

    def layers(self, function: Callable[..., Any]) -> list[Layer]:
        layer = self._layer
        try:
            made = function(self, *(Result(self, name) if name else None for name in layer.inputs), **layer.attributes)
            made = made if isinstance(made, list | tuple) else [made]
            for place, name in enumerate(layer.outputs):
                if name and (place >= len(made) or made[place] is None):
                    raise GraphError(f"the function gives nothing for output {place}")
                if name:
                    self._append(
                        Layer(self._fresh("output"), "Identity", (self._operand(made[place], None).name,), (name,))
                    )
        except LaharError as error:
            raise type(error)(f"{layer}: {error}") from error
        except Exception as error:  # It is the user's own code, and may raise anything.
            raise GraphError(f"{layer}: its function raised {type(error).__name__}: {error}") from error
        if any(x.is_a("Input") for x in self._layers):
            raise GraphError(f"{layer}: its function may not declare an input")
        return self._layers

    def _unused(self, name: str) -> str:
        return super()._unused(f"{self._layer.name}/{name}")

    def _fresh(self, stem: str) -> str:
        return super()._fresh(f"{self._layer.name}/{stem}")
