"""Checks the attributes of the layers that users make themselves."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.dtypes import DTYPES
from lahar.graphs.ir.layers import LayerGraph, declared_shape
from lahar.graphs.ir.primitives import Parameter
from lahar.graphs.ir.storage.immutable import frozen
from lahar.graphs.operators.arithmetic import ONNX_DTYPES


def checked_attributes(name: str, op: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Validates the attributes that a user gave a layer, and converts them to the immutable form that it holds."""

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
            case None | int() | float() | str() | LayerGraph():
                return value
        raise TypeError(f"an attribute cannot be a {type(value).__name__}")

    def type_name(given: Any) -> str:
        if given is None or np.dtype(given).name not in DTYPES:
            raise TypeError(f"a tensor cannot be of type {given}")
        return str(np.dtype(given).name)

    try:
        attributes = dict(attributes)
        if op == "Input":
            declared = {
                "dtype": type_name(attributes["dtype"]),
                "shape": declared_shape(plain(attributes.get("shape"))),
            }
            return declared | {key: attributes[key] for key in attributes.keys() & {"container"}}
        if op == "Constant":
            if isinstance(attributes["value"], Parameter):
                return {"value": attributes["value"]}
            value = np.asarray(attributes["value"])
            return {"value": frozen(value.astype(type_name(value.dtype), copy=False))}
        if op in ("Cast", "BitCast") and not isinstance(to := attributes.get("to", 0), int):
            attributes["to"] = next(number for number, dtype in ONNX_DTYPES.items() if dtype == type_name(to))
        return {key: plain(value) for key, value in attributes.items() if value is not None}
    except KeyError as error:
        raise GraphError(f"layer {name!r} ({op}) needs the attribute {error}") from None
    except (TypeError, ValueError) as error:
        raise GraphError(f"layer {name!r} ({op}): {error}") from None
