"""Operators that write elements at indices. Each is a Scatter, which works in place where it may."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.operators.indexing.places import Places, from_start, is_mask
from lahar.graphs.formats.aten.operators.views import sliced
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number
from lahar.graphs.model.builder import Result

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


@lowers(aten.slice_scatter)
def slice_scatter(b: AtenBuilder, x: Tensor, source: Tensor, dim: int = 0, *bounds: Number) -> Any:
    if source.shape == x.shape:
        return source
    return Places.along(b, x, dim, sliced(b, b.arange(x.shape[dim]), 0, *bounds)).write(b.cast(source, x.dtype))


@lowers(aten.select_scatter)
def select_scatter(b: AtenBuilder, x: Tensor, source: Tensor, dim: int, index: Number) -> Any:
    return Places.along(b, x, dim, b.scalar(index)).write(b.cast(source, x.dtype))


@lowers(aten.index_put.default, aten._unsafe_index_put, aten._index_put_impl)
def index_put(
    b: AtenBuilder, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]) and prod(values.shape) == 1:
        # One value under one mask needs no count of the true elements, which would have to be read back.
        ((axis, mask),) = given
        mask = b.reshape(b.cast(mask, bool), (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
        value = b.reshape(b.cast(values, x.dtype), ())
        return b.Where(mask, (x | value if x.dtype == bool else x + value) if accumulate else value, x)
    places = Places.indexed(b, x, indices)
    return places.write(places.broadcast(b.cast(values, x.dtype)), "add" if accumulate else "none")


@lowers(aten.put)
def put(b: AtenBuilder, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    return Places.flat(b, x, index).write(source, "add" if accumulate else "none")


@lowers(aten.index_copy.default)
def index_copy(b: AtenBuilder, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return Places.along(b, x, dim, from_start(b, index)).write(source)


@lowers(aten.index_fill.int_Tensor, aten.index_fill.int_Scalar)
def index_fill(b: AtenBuilder, x: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Any:
    places = Places.along(b, x, dim, index)
    return places.write(places.broadcast(b.cast(value, x.dtype)))


@lowers(aten.index_add.default)
def index_add(b: AtenBuilder, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Any:
    if alpha != 1:
        scale = b.cast(alpha, x.dtype)
        source = source & scale if x.dtype == bool else source * scale  # type: ignore[assignment]
    return Places.along(b, x, dim, from_start(b, index)).write(source, "add")


@lowers(aten.index_reduce)
def index_reduce(
    b: AtenBuilder, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    return _reduced(b, x, Places.along(b, x, dim, from_start(b, index)).write, source, reduce, include_self)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce)
def scatter(
    b: AtenBuilder,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor | Number,
    reduce: str = "none",
    *,
    include_self: bool = True,
) -> Any:
    """A source may be larger than the index, and then only its corner is used."""
    if 0 in index.shape:
        return x
    if not isinstance(source, Tensor) or not source.rank:
        source = b.full(index.shape, source, x.dtype)
    elif source.shape != index.shape:
        source = b.Slice(source, [0] * source.rank, b.sizes(index.shape or [1]))
    places = from_start(b, index)
    write = partial(_scatter_elements, b, places, dim) if x.rank and index.rank else Places.flat(b, x, places).write
    return _reduced(b, x, write, source, reduce, include_self)


@lowers(aten.scatter_add.default)
def scatter_add(b: AtenBuilder, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return scatter(b, x, dim, index, source, "sum")


def _scatter_elements(b: AtenBuilder, index: Result, dim: int, values: Result, reduction: str, into: Result) -> Any:
    return b.ScatterElements(into, index, values, axis=dim, reduction=reduction)


def _reduced(
    b: AtenBuilder, x: Tensor, write: Callable[..., Any], source: Result, reduce: str, include_self: bool
) -> Any:
    """`write(values, reduction, into)` scatters. Without `include_self`, an element that is written starts afresh."""
    reduction, start = _REDUCTIONS.get(reduce, reduce), x

    def filled(value: Number, dtype: Any) -> Any:
        return b.Expand(b.cast(value, dtype), b.Shape(source))

    if not include_self:
        # Any one of its values does not change a maximum or a minimum.
        start = write(source if reduction in ("max", "min") else filled(reduction == "mul", x.dtype), "none", x)
    result = write(source, reduction, start)
    if reduce != "mean" or x.dtype == bool:
        return result
    counts = b.Max(write(filled(1, np.int32), "add", b.full(x.shape, include_self, np.int32)), 1)
    if x.fake.is_floating_point():
        return b.widened(result) / b.widened(counts)
    result, counts = b.cast(result, np.int64), b.cast(counts, np.int64)
    return (result - b.Mod(result, counts)) / counts
