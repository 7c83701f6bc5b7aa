"""Operators that rearrange elements. A graph has no memory to share, so a view and its copy are the same."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, lowers, prims
from lahar.graphs.formats.aten.types import Number, number_of
from lahar.graphs.model.builder import Result

END = 2**63 - 1


@lowers(aten.alias, aten.alias_copy, aten.detach, aten.detach_copy, aten.clone, prims.clone, prims.view_of)
@lowers(aten.lift, aten.lift_fresh, aten.lift_fresh_copy, aten._lazy_clone, prims.copy_strided)
def alias(b: AtenBuilder, x: Tensor, *strides: Any, memory_format: Any = None) -> Any:
    return x


@lowers(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.squeeze, aten.squeeze_copy)
@lowers(prims.reshape, prims.squeeze, prims.split_dim, prims.collapse, prims.collapse_view)
def view(b: AtenBuilder, x: Tensor, *sizes_or_axes: Any) -> Any:
    return x if x.shape == b.result.shape else b.reshape(x, b.result.shape)


@lowers(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype)
def view_as_type(b: AtenBuilder, x: Tensor, dtype: torch.dtype) -> Any:
    """Between types of different widths, the last axis shrinks or grows. The low bytes come first."""
    old, new = (np.dtype(f"u{each.dtype.itemsize}") for each in (x, b.result))
    bits = b.cast(x, old) if x.dtype == bool else b.BitCast(x, to=old)
    narrow, wide = sorted((old.itemsize, new.itemsize))
    shifts = np.arange(0, 8 * wide, 8 * narrow, dtype=f"u{wide}")
    if new.itemsize < old.itemsize:
        parts = b.BitShift(b.Unsqueeze(bits, [-1]), shifts, direction="RIGHT")
        bits = b.reshape(b.cast(parts, new), b.result.shape)
    elif new.itemsize > old.itemsize:
        parts = b.reshape(b.cast(bits, new), (*b.result.shape, len(shifts)))
        bits = b.ReduceSum(b.BitShift(parts, shifts, direction="LEFT"), [-1], keepdims=0)
    return bits if dtype == torch.bool else b.BitCast(bits, to=b.result.dtype)


@lowers(aten.unsqueeze, aten.unsqueeze_copy)
def unsqueeze(b: AtenBuilder, x: Tensor, dim: int) -> Any:
    return b.Unsqueeze(x, [dim])


@lowers(aten.permute, aten.permute_copy, prims.transpose)
def permute(b: AtenBuilder, x: Tensor, dims: Sequence[int]) -> Any:
    return b.permute(x, (dim % x.rank for dim in dims))


@lowers(aten.transpose.int, aten.transpose_copy, aten.t, aten.t_copy)
def transpose(b: AtenBuilder, x: Tensor, dim0: int = 0, dim1: int = -1) -> Any:
    axes = list(range(x.rank or 1))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return b.permute(x, axes)


@lowers(aten.expand, aten.expand_copy)
def expand(b: AtenBuilder, x: Tensor, *sizes: Any, implicit: bool = False) -> Any:
    return x if x.shape == b.result.shape else b.expand(x, b.result.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(b: AtenBuilder, x: Tensor, shape: Sequence[Number], dims: Sequence[int]) -> Any:
    added = [axis for axis in range(len(shape)) if axis not in dims]
    return b.expand(b.Unsqueeze(x, added) if added else x, shape)


@lowers(aten.copy.default)
def copy(b: AtenBuilder, x: Tensor, source: Tensor | Number, non_blocking: bool = False) -> Any:
    return source if getattr(source, "shape", None) == x.shape else b.full(x.shape, source, x.dtype)


@lowers(aten.repeat)
def repeat(b: AtenBuilder, x: Tensor, repeats: Sequence[Number]) -> Any:
    added = list(range(len(repeats) - x.rank))
    return b.Tile(b.Unsqueeze(x, added) if added else x, b.sizes(repeats))


def sliced(b: AtenBuilder, x: Result, dim: int, start: Number = None, end: Number = None, step: Number = 1) -> Any:
    """`x[start:end:step]` along an axis."""
    bounds = 0 if start is None else start, END if end is None else end
    return b.Slice(x, *(b.sizes([number]) for number in (*bounds, dim, step)))


@lowers(aten.slice.Tensor, aten.slice_copy)
def slice_axis(b: AtenBuilder, x: Tensor, dim: int = 0, *bounds: Number) -> Any:
    return x if x.shape == b.result.shape else sliced(b, x, dim, *bounds)


@lowers(aten.narrow_copy)
def narrow(b: AtenBuilder, x: Tensor, dim: int, start: Number, length: Number) -> Any:
    return sliced(b, sliced(b, x, dim, start), dim, 0, length)


@lowers(aten.select.int, aten.select_copy)
def select(b: AtenBuilder, x: Tensor, dim: int, index: Number) -> Any:
    return b.Gather(x, b.scalar(index), axis=dim)


@lowers(aten.split.Tensor, aten.split_copy, aten.unsafe_split, aten.split_with_sizes, aten.split_with_sizes_copy)
@lowers(aten.unsafe_split_with_sizes)
def split(b: AtenBuilder, x: Tensor, sizes: Any, dim: int = 0) -> Any:
    lengths = [number_of(part.shape[dim]) for part in b.node.meta["val"]]
    return b.Split(x, b.sizes(lengths), axis=dim, outputs=len(lengths)) if lengths else []


@lowers(aten.unbind.int, aten.unbind_copy)
def unbind(b: AtenBuilder, x: Tensor, dim: int = 0) -> Any:
    return [select(b, x, dim, index) if b.is_used(index) else None for index in range(len(b.node.meta["val"]))]


@lowers(aten.cat.default, prims.cat)
def cat(b: AtenBuilder, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """A tensor of shape (0,) is ignored, whatever the others' rank."""
    parts = [b.cast(x, b.result.dtype) for x in tensors if x.shape != (0,)] or tensors[:1]
    return b.Concat(*parts, axis=dim) if len(parts) > 1 else parts[0]


@lowers(aten.flip, prims.rev)
def flip(b: AtenBuilder, x: Tensor, dims: Sequence[int]) -> Any:
    if not (x.rank and dims) or 0 in x.shape:
        return x
    return b.Slice(x, [-1] * len(dims), [-END] * len(dims), list(dims), [-1] * len(dims))


@lowers(aten.roll)
def roll(b: AtenBuilder, x: Tensor, shifts: Sequence[Number], dims: Sequence[int] = ()) -> Any:
    if not x.rank or 0 in x.shape:
        return x
    shape = x.shape if dims else (prod(x.shape),)
    rolled = x if dims else b.reshape(x, shape)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        cut = b.Mod(b.scalar(-shift), b.scalar(shape[dim]))
        rolled = b.Concat(sliced(b, rolled, dim, cut), sliced(b, rolled, dim, 0, cut), axis=dim)
    return rolled if dims else b.reshape(rolled, x.shape)


@lowers(aten.unfold, aten.unfold_copy)
def unfold(b: AtenBuilder, x: Tensor, dim: int, size: Number, step: Number) -> Any:
    if not x.rank:
        return b.expand(x, [size])
    dim %= x.rank
    windows = b.Gather(x, b.arange(b.result.shape[dim], 1) * b.scalar(step) + b.arange(size), axis=dim)
    return b.MoveAxis(windows, source=dim + 1, destination=-1)
