"""Finds the function for a layer, and calls it."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from lahar.graphs.errors import GraphError, OutOfMemoryError, UnsupportedError
from lahar.graphs.ir.layers import NEWEST_OPSET, Layer
from lahar.graphs.ir.values import Value
from lahar.graphs.operators.input_types import check_types
from lahar.graphs.operators.operands import check_bounds, is_known_tensor
from lahar.graphs.operators.widening import in_wide_types

OLDEST_OPSET = 7

Function = TypeVar("Function", bound=Callable[..., Any])


class Operator(NamedTuple):
    since: int
    function: Callable[..., Any]
    signature: inspect.Signature
    only: Mapping[str, Any]
    unsupported_inputs: Mapping[int, str]
    choices: Mapping[str, Collection[str | int]]

    def takes(self, attribute: str) -> bool:
        parameters = self.signature.parameters
        return attribute in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(
    name: str,
    *,
    since: int = OLDEST_OPSET,
    domain: str = "",
    only: Mapping[str, Any] = {},
    unsupported_inputs: Mapping[int, str] = {},
    choices: Mapping[str, Collection[str | int]] = {},
) -> Callable[[Function], Function]:
    """Makes a function the meaning of an operator from opset `since` on.

    Inputs arrive by position and attributes by keyword, so one parameter serves for what moved from an attribute to an
    input between opsets. A parameter named `outputs` receives the number of the layer's outputs. The types that the
    inputs may have are in input_types.py.

    What the function leaves out is declared here, so that loading a model can report it. `only` has the attributes
    that are supported at one value, their default. `unsupported_inputs` names optional inputs by their position. The
    function receives neither. `choices` has the attributes that it does receive, but knows only some values of.
    """

    def register(function: Function) -> Function:
        versions = OPERATORS.setdefault((domain, name), [])
        versions.append(Operator(since, function, inspect.signature(function), only, unsupported_inputs, choices))
        versions.sort(key=lambda version: -version.since)
        return function

    return register


def find_operator(layer: Layer) -> Operator | None:
    """Returns None for a layer of a newer opset too, since its operator may have changed."""
    if layer.opset > NEWEST_OPSET:
        return None
    for found in OPERATORS.get((layer.domain, layer.op), ()):
        if found.since <= layer.opset:
            return found
    return None


def _check_required(found: Operator, layer: Layer) -> None:
    """An input may be left out only if its parameter takes None."""
    positional = [x for x in found.signature.parameters.values() if x.kind <= x.VAR_POSITIONAL]
    positional += [x for x in positional if x.kind is x.VAR_POSITIONAL] * len(layer.inputs)
    for name, parameter in zip(layer.inputs, positional, strict=False):
        if not name and parameter.annotation is Value:
            raise GraphError(f"its input {parameter.name!r} cannot be left out")


def call(layer: Layer, inputs: Sequence[Any]) -> list[Any]:
    """Each input and result is a `Value`, the `Items` of a sequence, or None for an optional that is absent."""
    found = find_operator(layer)
    assert found, "check_supported comes first"
    if "" in layer.inputs:
        _check_required(found, layer)
    check_types(layer, inputs)
    inputs = [x for place, x in enumerate(inputs) if place not in found.unsupported_inputs]
    attributes = {name: value for name, value in layer.attributes.items() if name not in found.only}
    wanted = max((place + 1 for place, name in enumerate(layer.outputs) if name), default=1)
    if "outputs" in found.signature.parameters:
        attributes["outputs"] = len(layer.outputs)

    def compute(operands: Sequence[Any]) -> list[Any]:
        result = found.function(*operands, **attributes)
        return list(result) if isinstance(result, list | tuple) else [result]

    try:
        results = in_wide_types(layer, inputs, compute)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        # Operators are written for well-formed layers. This is how they fail on the others.
        raise GraphError(f"its inputs and attributes do not fit the operator: {error}") from error
    except MemoryError as error:
        raise OutOfMemoryError(f"the host has no room for a constant that it makes: {error}") from None
    if len(results) < wanted:
        raise UnsupportedError(f"it has {wanted} outputs, but only the first {len(results)} can be computed")
    check_bounds(filter(is_known_tensor, results), layer.name)
    return results
