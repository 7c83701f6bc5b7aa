"""What the factorisations share. Each step updates a whole stack of matrices, under masks of rows and columns."""

from typing import Any

import numpy as np
import sympy
import torch

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.types import Number, is_symbolic

MOST_STEPS = 512
"""A step eliminates one column and rewrites the whole matrix, so past this size LAPACK's blocks are far faster."""


def admitted(b: AtenBuilder, a: Tensor, steps: Number, most: int = MOST_STEPS) -> Any:
    """Gives the matrices, but refuses a type that LAPACK lacks, or too many steps. A symbolic count fails its run."""
    if a.dtype not in (np.float32, np.float64):
        raise UnsupportedError(f"it has matrices of type {a.fake.dtype}")
    message = f"it has a matrix of more than {most} rows and columns"
    if is_symbolic(steps):
        return b.Assert(a, b.scalar(steps) <= most, message=message)
    if steps > most:
        raise UnsupportedError(message)
    return a


def shorter_side(a: Tensor) -> Number:
    size = sympy.Min(*a.shape[-2:])
    return size if is_symbolic(size) else int(size)


def indices(b: AtenBuilder, a: Tensor) -> tuple[Any, Any]:
    """The number of each element's row, and of its column."""
    return b.arange(a.shape[-2], 1), b.arange(a.shape[-1])


def row(b: AtenBuilder, a: Any, k: Any) -> Any:
    return b.Gather(a, b.sizes([k]), axis=-2)


def column(b: AtenBuilder, a: Any, k: Any) -> Any:
    return b.Gather(a, b.sizes([k]), axis=-1)


def transposed(b: AtenBuilder, a: Any) -> Any:
    return b.MoveAxis(a, source=-1, destination=-2)


def magnitude(b: AtenBuilder, a: Any, axes: list[int]) -> Any:
    """A divisor that keeps squares in range: the largest absolute value, or 1 if all are zero."""
    largest = b.ReduceMax(abs(a), axes)
    return b.Where(largest > 0, largest, 1)


def reported(b: AtenBuilder, a: Tensor, factors: Any, info: Any, message: str | None) -> tuple[Any, Any]:
    """The factors, and LAPACK's `info`: the number from 1 of the first step that failed. A message fails the run."""
    return b.Assert(factors, info == 0, message=message) if message else factors, b.reshape(info, a.shape[:-2])


def noted(b: AtenBuilder, info: Any, fails: Any, k: Any) -> Any:
    return b.Where((info == 0) & fails, b.cast(k, np.int32) + 1, info)


def swapped(b: AtenBuilder, numbers: Any, first: Any, second: Any) -> Any:
    return b.Where(numbers == first, second, b.Where(numbers == second, first, numbers))


def by_columns(a: torch.Tensor) -> torch.Tensor:
    """Lays matrices out as LAPACK does, and so as eager mode returns them."""
    return a.mT.contiguous().mT
