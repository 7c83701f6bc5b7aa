"""Reductions and running reductions along axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.numerics import like
from lahar.graphs.formats.aten.registry import aten, lowers, prims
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
    return b.widened(b.cast(x, dtype), np.dtype(np.int64) if dtype == bool else dtype)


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
