"""Reductions and running reductions along axes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.numerics import bits, doublings, is_float, like, ordered
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers, prims
from lahar.graphs.formats.aten.types import Number

Axes: TypeAlias = int | Sequence[int] | None
"""None and an empty list stand for all axes. PyTorch lets a tensor of rank 0 have the axis 0 or -1."""


def axes_of(x: Tensor, dim: Axes) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis % x.rank for axis in listed] if x.rank else []


def _count(x: Tensor, dim: Axes) -> Number:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


def _terms(b: AtenBuilder, x: Tensor) -> Any:
    """PyTorch converts the terms to the result's type, and then accumulates in a wider one."""
    dtype = b.result.dtype
    return b.widened(b.cast(x, dtype), np.dtype(np.int64) if dtype == np.bool_ else dtype)


@lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum)
def total(b: AtenBuilder, x: Tensor, dim: Axes = None, keepdim: bool = False, **dtype: Any) -> Any:
    return b.ReduceSum(_terms(b, x), axes_of(x, dim), keepdims=int(keepdim))


@lowers(aten.prod.default, aten.prod.dim_int, prims.prod)
def product(b: AtenBuilder, x: Tensor, dim: Axes = None, keepdim: bool = False, **dtype: Any) -> Any:
    return b.ReduceProd(_terms(b, x), axes_of(x, dim), keepdims=int(keepdim))


@lowers(aten.mean.default, aten.mean.dim)
def mean(b: AtenBuilder, x: Tensor, dim: Axes = None, keepdim: bool = False, **dtype: Any) -> Any:
    return b.ReduceSum(b.widened(x), axes_of(x, dim), keepdims=int(keepdim)) / b.widened(_count(x, dim))


@lowers(aten.var_mean.correction)
def variance_and_mean(
    b: AtenBuilder, x: Tensor, dim: Axes = None, *, correction: Number = None, keepdim: bool = False
) -> Any:
    centre = mean(b, x, dim, keepdim=True)
    squares = b.ReduceSumSquare(b.widened(x) - centre, axes_of(x, dim), keepdims=int(keepdim))
    freedom = b.Relu(like(b, _count(x, dim) - (1 if correction is None else correction), squares))
    return squares / freedom, b.reshape(centre, b.result.shape)


@lowers(aten.var.correction)
def variance(b: AtenBuilder, *arguments: Any, **keywords: Any) -> Any:
    return variance_and_mean(b, *arguments, **keywords)[0]


@lowers(aten.std_mean.correction)
def deviation_and_mean(b: AtenBuilder, *arguments: Any, **keywords: Any) -> Any:
    square, centre = variance_and_mean(b, *arguments, **keywords)
    return b.Sqrt(square), centre


@lowers(aten.std.correction)
def deviation(b: AtenBuilder, *arguments: Any, **keywords: Any) -> Any:
    return b.Sqrt(variance(b, *arguments, **keywords))


@lowers(aten.logsumexp.default)
def log_sum_exp(b: AtenBuilder, x: Tensor, dim: Axes, keepdim: bool = False) -> Any:
    return b.ReduceLogSumExp(b.widened(x), axes_of(x, dim), keepdims=int(keepdim))


@decomposes(aten.linalg_vector_norm)
def vector_norm(x: Any, ord: Number = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = x.abs() if x.is_complex() else x
    dtype = (dtype or x.dtype).to_real()
    if ord == 0:
        result = (x != 0).sum(dim, keepdim)
    elif ord in (math.inf, -math.inf):
        result = (torch.amax if ord > 0 else torch.amin)(x.abs(), [] if dim is None else dim, keepdim)
    elif all(statically_known_true(x.shape[axis] == 1) for axis in (dim or range(x.ndim)) if x.ndim):
        result = x.abs().sum(dim, keepdim)
    else:
        result = power_sum(x, ord, dim, keepdim, dtype=torch.promote_types(dtype, torch.float32)) ** (1 / ord)
    return result.to(dtype)


@decomposes(aten.linalg__powsum)
def power_sum(x: Any, ord: Number = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    sizes = x if ord == 2 and not x.is_complex() else x.abs()
    dtype = (dtype or x.dtype).to_real()
    return (sizes.to(torch.promote_types(dtype, torch.float32)) ** ord).sum(dim, keepdim).to(dtype)


@decomposes(aten.dist)
def distance(x: Any, y: Any, p: Number = 2) -> Any:
    return vector_norm(x - y, p)


@lowers(aten.hash_tensor)
def xor_sum(b: AtenBuilder, x: Tensor, dim: Axes = None, *, keepdim: bool = False, mode: int = 0) -> Any:
    """Each bit of the result is the parity of a sum."""
    if mode:
        raise UnsupportedError(f"it has no mode {mode}")
    words = b.cast(bits(b, b.cast(x, np.float64)) if is_float(x) else b.cast(x, np.int64), np.uint64)
    places = np.arange(64, dtype=np.uint64)
    sums = b.BitShift(b.Unsqueeze(words, [-1]), places, direction="RIGHT")
    sums = b.ReduceSum(sums, axes_of(x, dim), keepdims=int(keepdim), noop_with_empty_axes=1)
    return b.ReduceSum(b.BitShift(b.BitwiseAnd(sums, 1), places, direction="LEFT"), [-1], keepdims=0)


def _extreme(op: str, b: AtenBuilder, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Any:
    return getattr(b, f"Reduce{op}")(x, axes_of(x, dim), keepdims=int(keepdim))


def _extreme_place(op: str, b: AtenBuilder, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None or not x.rank:
        return b.reshape(getattr(b, f"Arg{op}")(b.reshape(x, [_count(x, None)])), b.result.shape)
    return getattr(b, f"Arg{op}")(x, axis=dim, keepdims=int(keepdim))


def _extreme_and_place(op: str, b: AtenBuilder, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return _extreme(op, b, x, dim, keepdim), _extreme_place(op, b, x, dim, keepdim)


for _op, _name in (("Max", "max"), ("Min", "min")):
    lowers(getattr(aten, _name).default, getattr(aten, f"a{_name}"), getattr(prims, f"a{_name}"))(
        partial(_extreme, _op)
    )
    lowers(getattr(aten, f"arg{_name}"))(partial(_extreme_place, _op))
    lowers(getattr(aten, _name).dim)(partial(_extreme_and_place, _op))


def _truth(op: str, b: AtenBuilder, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Any:
    """Here an empty list stands for no axis."""
    truths = b.cast(x, bool)
    return truths if dim == [] else getattr(b, op)(truths, axes_of(x, dim), keepdims=int(keepdim))


lowers(aten.any.default, aten.any.dim, aten.any.dims)(partial(_truth, "ReduceMax"))
lowers(aten.all.default, aten.all.dim, aten.all.dims)(partial(_truth, "ReduceMin"))


def _running(op: str, b: AtenBuilder, x: Tensor, dim: int, **dtype: Any) -> Any:
    return getattr(b, op)(_terms(b, x), np.int64(dim)) if x.rank else x


lowers(aten.cumsum.default)(partial(_running, "CumSum"))
lowers(aten.cumprod.default)(partial(_running, "CumProd"))


@lowers(aten.logcumsumexp.default, aten._logcumsumexp)
def running_log_sum_exp(b: AtenBuilder, x: Tensor, dim: int) -> Any:
    return b.LogCumSumExp(b.widened(x), axis=dim) if x.rank else x


def running_extreme(b: AtenBuilder, beats: Callable[[Any, Any], Any], x: Any, size: Number) -> tuple[Any, Any]:
    """The last of the best elements so far along the last axis, and its place. It is Hillis and Steele's scan."""
    own = b.arange(size)
    places = b.Expand(own, b.Shape(x))
    for distance in doublings(size):
        earlier, its_place = (b.Gather(each, b.Max(own - distance, 0), axis=-1) for each in (x, places))
        wins = beats(earlier, x) | ((earlier != earlier) & (x == x))
        x, places = b.Where(wins, earlier, x), b.Where(wins, its_place, places)
    return x, places


def _running_extreme(beats: Callable[[Any, Any], Any], b: AtenBuilder, x: Tensor, dim: int) -> Any:
    if not x.rank:
        return x, b.constant(0)
    last = b.MoveAxis(ordered(b, x), source=dim, destination=-1)
    return [b.MoveAxis(y, source=-1, destination=dim) for y in running_extreme(b, beats, last, x.shape[dim])]


lowers(aten.cummax.default)(partial(_running_extreme, operator.gt))
lowers(aten.cummin.default)(partial(_running_extreme, operator.lt))
