"""The two ways in which an ATen operator gets its meaning: as layers, or as other ATen operators."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

aten, prims = torch.ops.aten, torch.ops.prims

LOWERINGS: dict[Any, Callable[..., Any]] = {}
COMPLEX_LOWERINGS: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def lowers(*operators: Any) -> Callable[[Function], Function]:
    """Registers a function of an `AtenBuilder` and the operators' own arguments, which adds their layers.

    It gets a `Tensor` for each tensor, and a `Number` for each size or scalar. It may return a wider type than the
    operator has, since the reader casts its result, and None for one of several results that is not used. It raises
    `UnsupportedError` for what it cannot do.

    Another library's operator is given by its name, since it exists only once that library has been imported.
    """
    return _registers_in(LOWERINGS, operators)


def lowers_complex(*operators: Any) -> Callable[[Function], Function]:
    """As `lowers`, for a complex operand or result, which is a `Complex`. No other function gets those."""
    return _registers_in(COMPLEX_LOWERINGS, operators)


def decomposes(*operators: Any) -> Callable[[Function], Function]:
    """Registers a function of PyTorch's tensors, to be traced in the operators' place. It may return NotImplemented."""
    return _registers_in(DECOMPOSITIONS, operators)


def overloads(operator: Any) -> list[Any]:
    """`aten.add` stands for all its overloads that write to no argument, and `aten.add.Tensor` for itself."""
    if not isinstance(operator, torch._ops.OpOverloadPacket):
        return [operator]
    return [x for x in operator.op_overloads() if not x._schema.is_mutable]


def _registers_in(table: dict[Any, Callable[..., Any]], operators: tuple[Any, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update((overload, function) for operator in operators for overload in overloads(operator))
        return function

    return register
