"""Finds the function for a layer, and calls it."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.graph import Graph, Layer
from lahar.graphs.primitives import DTYPES
from lahar.graphs.values import Value

OLDEST_OPSET = 7

Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])


class Operator(NamedTuple):
    since: int
    function: Callable[..., Value | Sequence[Value]]
    signature: inspect.Signature


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(name: str, *, since: int = OLDEST_OPSET, domain: str = "") -> Callable[[Function], Function]:
    """Makes a function the meaning of an operator from opset `since` on.

    Inputs arrive by position and attributes by keyword, so one parameter serves for what moved from an attribute to an
    input between opsets. A parameter named `outputs` receives the number of the layer's outputs.
    """

    def register(function: Function) -> Function:
        versions = OPERATORS.setdefault((domain, name), [])
        versions.append(Operator(since, function, inspect.signature(function)))
        versions.sort(key=lambda version: -version.since)
        return function

    return register


def _find(layer: Layer) -> Operator | None:
    return next((found for found in OPERATORS.get((layer.domain, layer.op), ()) if found.since <= layer.opset), None)


def is_supported(layer: Layer) -> bool:
    return layer.is_a("Input") or layer.is_a("Constant") or _find(layer) is not None


def check_supported(layers: Iterable[Layer]) -> None:
    """Names every operator that Lahar lacks, in one error."""
    missing, pending = defaultdict(list), list(layers)
    for layer in pending:
        for body in layer.attributes.values():
            pending += body._needed(body.outputs) if isinstance(body, Graph) else []
        if not is_supported(layer):
            old = f" in opset {layer.opset}" if (layer.domain, layer.op) in OPERATORS else ""
            missing[f"{layer.domain}.{layer.op}".lstrip(".") + old].append(layer.name)
    if missing:
        listed = [
            f"{op} (layer {names[0]!r}{f' and {len(names) - 1} more' if names[1:] else ''})"
            for op, names in sorted(missing.items())
        ]
        raise UnsupportedError(f"these operators are not supported: {', '.join(listed)}")


def call(layer: Layer, inputs: Sequence[Value | None]) -> list[Value]:
    found = _find(layer)
    assert found, "check_supported comes first"
    parameters, attributes = found.signature.parameters, dict(layer.attributes)
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if unknown := [name for name in attributes if name not in parameters and not open_ended]:
        raise UnsupportedError(f"its attribute {unknown[0]!r} is not supported")
    if odd := [x.dtype for x in inputs if x is not None and x.dtype.name not in DTYPES]:
        raise UnsupportedError(f"tensors of {odd[0]} are not supported")
    wanted = max((place + 1 for place, name in enumerate(layer.outputs) if name), default=1)
    if "outputs" in parameters:
        attributes["outputs"] = len(layer.outputs)
    try:
        result = found.function(*inputs, **attributes)
    except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
        # Operators are written for well-formed layers. This is how they fail on the others.
        raise GraphError(f"its inputs and attributes do not fit the operator: {error}") from error
    results = [result] if isinstance(result, Value) else list(result)
    if len(results) < wanted:
        raise UnsupportedError(f"it has {wanted} outputs, but only the first {len(results)} can be computed")
    return results
