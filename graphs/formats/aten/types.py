"""PyTorch's element types, sizes and tensors, in NumPy's terms."""

from collections.abc import Set
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch
from torch.utils._pytree import tree_leaves

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.dtypes import BFLOAT16, PLAIN_DTYPES, Array, DType

Number: TypeAlias = Any
"""A Python number or, if it depends on the call, a sympy expression. Comparing one of those with `<` raises."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): np.dtype(name) for name in PLAIN_DTYPES}
DTYPES[torch.bfloat16] = BFLOAT16
TORCH_DTYPES = {dtype: own for own, dtype in DTYPES.items()}


def numpy_dtype(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise UnsupportedError(f"it has a tensor of type {dtype}")
    return DTYPES[dtype]


def number_of(x: Any) -> Number:
    """Turns a SymInt into its expression. Code that compared the SymInt would assume a size that nothing checks."""
    if not isinstance(x, SYMBOLIC):
        return x
    if (expression := x.node.expr).free_symbols:
        return expression
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(x)](expression)


def is_symbolic(x: object) -> bool:
    return isinstance(x, sympy.Basic) and bool(x.free_symbols)


def symbols_of(number: Any) -> Set[sympy.Symbol]:
    return getattr(number_of(number), "free_symbols", frozenset())


def has_complex(nest: Any) -> bool:
    """Whether there is a complex tensor or number in a nest of lists, tuples and dicts."""
    return any(x.is_complex() if isinstance(x, torch.Tensor) else isinstance(x, complex) for x in tree_leaves(nest))


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor enters and leaves a graph as a real one, with a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj())


def check_plain(tensor: torch.Tensor) -> None:
    """Raises unless the tensor is a strided array in the host's memory, whose parts have a type of Lahar's."""
    numpy_dtype(tensor.dtype.to_real())
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("it has a sparse or nested tensor")
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"it has a tensor on {tensor.device}, and Lahar takes those on the CPU")


class _Memory:
    """Shows NumPy a tensor's memory, and keeps the tensor alive for as long as the array is."""

    def __init__(self, tensor: torch.Tensor, writeable: bool) -> None:
        self.tensor, size = tensor, tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr() if writeable else tensor.const_data_ptr(), not writeable),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
            "typestr": f"|V{size}",
            "descr": [("", f"|V{size}")],  # This is the default, but NumPy 2.1.0 crashes without it.
        }


def as_array(tensor: torch.Tensor, *, writeable: bool = False) -> Array:
    """A view of a tensor. `tensor.numpy()` would always count as a write, and forbid resizing the tensor ever after."""
    if not tensor.numel():
        return np.empty(tensor.shape, numpy_dtype(tensor.dtype))
    return np.asarray(_Memory(tensor.resolve_neg(), writeable)).view(numpy_dtype(tensor.dtype))
