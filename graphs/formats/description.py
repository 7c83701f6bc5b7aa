"""A graph as plain maps and lists, with its arrays set apart: the first part of a `.lahar` file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lahar.graphs.errors import FormatError, UnsupportedError
from lahar.graphs.ir.dtypes import DTYPES, PLAIN_DTYPES, Array, DType
from lahar.graphs.ir.layers import (
    CONTAINERS,
    Layer,
    TensorType,
    container_of,
    declared_type,
    layers_of,
    type_attributes,
)
from lahar.graphs.ir.primitives import Parameter
from lahar.graphs.model.graph import Graph

DEEPEST = 32
"""How far subgraphs and lists may nest in attributes."""


def describe_graph(graph: Graph) -> tuple[dict[str, Any], list[Array], int]:
    """The description, the arrays, and the oldest version of the format that can hold them."""
    arrays: list[Array] = []
    types: list[TensorType] = []
    described = _describe_body(graph, arrays, types, 0)
    listed = [{"dtype": _type_name(array.dtype, "a constant"), "shape": array.shape} for array in arrays]
    dtypes = {x.dtype.name for x in (*types, *arrays) if x.dtype is not None}  # type: ignore[attr-defined]
    version = 1 if dtypes <= PLAIN_DTYPES and not any(map(container_of, types)) else 2
    return {"graph": described, "arrays": listed}, arrays, version


def _describe_body(graph: Graph, arrays: list[Array], types: list[TensorType], depth: int) -> dict[str, Any]:
    """It adds the graph's arrays and declared types to the lists."""
    for side, declared in {"input": graph.inputs, "output": graph.outputs}.items():
        types.extend(declared.values())
        for name, (dtype, _) in declared.items():
            _type_name(dtype, f"{side} {name!r}")
    return {
        "layers": [
            {
                "name": x.name,
                "op": x.op,
                "domain": x.domain,
                "opset": x.opset,
                "inputs": x.inputs,
                "outputs": x.outputs,
                "attributes": {key: _describe(x.attributes[key], arrays, types, depth) for key in sorted(x.attributes)},
            }
            for x in layers_of(graph)
        ],
        "outputs": [{"name": name, **type_attributes(declared)} for name, declared in graph.outputs.items()],
        "metadata": dict(sorted(graph.metadata.items())),
    }


def _describe(value: Any, arrays: list[Array], types: list[TensorType], depth: int) -> Any:
    if depth > DEEPEST:
        raise FormatError(f"the graph's attributes nest more than {DEEPEST} deep")
    if isinstance(value, np.ndarray | Parameter):
        arrays.append(value.now.contents if isinstance(value, Parameter) else value)
        return {"array": len(arrays) - 1}
    if isinstance(value, Graph):
        return {"graph": _describe_body(value, arrays, types, depth + 1)}
    return [_describe(item, arrays, types, depth + 1) for item in value] if isinstance(value, tuple) else value


def _type_name(dtype: DType | None, owner: str) -> str | None:
    if dtype is not None and dtype.name not in DTYPES:
        raise UnsupportedError(f"{owner} is of type {dtype}, which a .lahar file cannot hold")
    return None if dtype is None else dtype.name


def rebuild_graph(description: Any, next_array: Callable[[DType, tuple[int, ...]], Array]) -> Graph:
    """Raises ValueError at anything that `describe_graph` does not write. Lists must be tuples."""
    match description:
        case {"graph": graph, "arrays": tuple(entries)}:
            arrays = [next_array(*_array_type(entry)) for entry in entries]
            return _graph(graph, arrays, 0)
    raise ValueError("it needs a graph and a list of arrays")


def _array_type(entry: Any) -> tuple[DType, tuple[int, ...]]:
    match entry:
        case {"dtype": str(dtype), "shape": tuple(shape)} if dtype in DTYPES and len(shape) <= 64:
            if all(type(size) is int and size >= 0 for size in shape):
                return np.dtype(dtype), shape
    raise ValueError("an array needs a known type and a shape")


def _graph(entry: Any, arrays: Sequence[Array], depth: int) -> Graph:
    match entry:
        case {"layers": tuple(layers), "outputs": tuple(outputs), "metadata": dict(metadata)}:
            _texts((*metadata, *metadata.values()))
            rebuilt = [_layer(layer, arrays, depth) for layer in layers]
            return Graph(rebuilt, dict(map(_output, outputs)), metadata, nested=depth > 0)
    raise ValueError("a graph needs layers, outputs and metadata")


def _output(entry: Any) -> tuple[str, TensorType]:
    match entry:
        case {"name": str(name), "dtype": dtype, "shape": _} if dtype is None or dtype in DTYPES:
            if entry.get("container", "sequence") in CONTAINERS:
                return name, declared_type(entry)
    raise ValueError("an output needs a name, a known type and a shape")


def _layer(entry: Any, arrays: Sequence[Array], depth: int) -> Layer:
    match entry:
        case {
            "name": str(name),
            "op": str(op),
            "domain": str(domain),
            "opset": int(opset),
            "inputs": tuple(inputs),
            "outputs": tuple(outputs),
            "attributes": dict(attributes),
        }:
            _texts((*inputs, *outputs, *attributes))
            attributes = {key: _attribute(value, arrays, depth) for key, value in attributes.items()}
            if (domain, op) == ("", "Input") and attributes.get("dtype") not in DTYPES | {None if depth else "bool"}:
                raise ValueError(f"input {name!r} needs a known type")
            return Layer(name, op, inputs, outputs, attributes, domain, opset)
    raise ValueError("a layer needs a name, op, domain, opset, inputs, outputs and attributes")


def _attribute(value: Any, arrays: Sequence[Array], depth: int) -> Any:
    if depth > DEEPEST:
        raise ValueError(f"its attributes nest more than {DEEPEST} deep")
    match value:
        case None | int() | float() | str():
            return value
        case {"array": int(number)} if 0 <= number < len(arrays):
            return arrays[number]
        case {"graph": graph}:
            return _graph(graph, arrays, depth + 1)
        case tuple() if type(value) is tuple:
            return tuple(_attribute(item, arrays, depth + 1) for item in value)
    raise ValueError("an attribute is of no known kind")


def _texts(names: Sequence[Any]) -> None:
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a name is not text")
