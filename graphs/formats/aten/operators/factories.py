"""Operators that make a tensor from numbers."""

from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers, prims
from lahar.graphs.formats.aten.types import Number, as_array, is_symbolic


@lowers(aten.full.default, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
@lowers(prims.full, prims.full_like, prims.fill, prims.scalar_tensor)
def full(b: AtenBuilder, *arguments: Any, **options: Any) -> Any:
    """Each of these operators has the value as its last argument."""
    value = b.cast(arguments[-1], b.result.dtype)
    return b.expand(value, b.result.shape) if b.result.rank else value


@lowers(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
@lowers(aten.empty.memory_format, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty)
@lowers(aten.new_empty_strided, prims.empty, prims.empty_strided, prims.empty_permuted)
def zeros(b: AtenBuilder, *arguments: Any, **options: Any) -> Any:
    return full(b, 0)


@lowers(aten.ones.default, aten.ones_like, aten.new_ones)
def ones(b: AtenBuilder, *arguments: Any, **options: Any) -> Any:
    return full(b, 1)


@lowers(aten.arange)
def arange(b: AtenBuilder, *bounds: Number, **options: Any) -> Any:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return progression(b, start=start, step=step)


@lowers(prims.iota)
def progression(b: AtenBuilder, *length: Number, start: Number, step: Number, **options: Any) -> Any:
    """PyTorch counts fractions in float64. Not every device has that type, so it serves only where the host counts."""
    (count,) = b.result.shape
    if not b.result.fake.is_floating_point() or all(map(_is_whole, (start, step))):
        dtype: Any = np.int64
    else:
        dtype = np.float32 if any(map(is_symbolic, (count, start, step))) and b.result.dtype != "f8" else np.float64
    numbers = b.cast(b.arange(count), dtype)
    numbers = numbers if step == 1 else numbers * b.cast(step, dtype)
    return numbers if start == 0 else numbers + b.cast(start, dtype)


def _is_whole(number: Number) -> bool:
    return bool(number.is_integer) if is_symbolic(number) else float(number).is_integer() and abs(number) < 2**40


@lowers(aten.linspace)
def linspace(b: AtenBuilder, *bounds_and_steps: Any, **options: Any) -> Any:
    """One rounding can change an integer that is made from the result, so PyTorch itself computes this constant."""
    if not all(isinstance(x, int | float) for x in bounds_and_steps):
        raise UnsupportedError("it gives integers, between bounds that depend on the call")
    with unset_fake_temporarily():
        return b.constant(as_array(torch.linspace(*bounds_and_steps, dtype=b.result.fake.dtype, device="cpu")))


@decomposes(aten.linspace)
def varying_linspace(*bounds_and_steps: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if all(isinstance(x, int | float) for x in bounds_and_steps) or (dtype and not dtype.is_floating_point):
        return NotImplemented
    return torch._refs.linspace(*bounds_and_steps, dtype=dtype, **options)


@lowers(aten.eye)
def eye(b: AtenBuilder, *sizes: Number, **options: Any) -> Any:
    rows, columns = b.result.shape
    return b.arange(rows, 1) == b.arange(columns)


@lowers(aten.tril)
def tril(b: AtenBuilder, x: Tensor, diagonal: Number = 0) -> Any:
    return b.Trilu(x, b.scalar(diagonal), upper=0)


@lowers(aten.triu)
def triu(b: AtenBuilder, x: Tensor, diagonal: Number = 0) -> Any:
    return b.Trilu(x, b.scalar(diagonal), upper=1)


@lowers(aten.tril_indices)
def tril_indices(b: AtenBuilder, rows: int, columns: int, offset: int = 0, **options: Any) -> Any:
    return b.constant(np.stack(np.tril_indices(rows, offset, columns)))


@lowers(aten.triu_indices)
def triu_indices(b: AtenBuilder, rows: int, columns: int, offset: int = 0, **options: Any) -> Any:
    return b.constant(np.stack(np.triu_indices(rows, offset, columns)))
