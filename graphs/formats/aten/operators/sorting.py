"""Operators that sort, search sorted rows, or find distinct elements. None compares all pairs."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.numerics import checked, common_type, doublings, like, ordered
from lahar.graphs.formats.aten.operators.reductions import running_extreme
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers
from lahar.graphs.formats.aten.types import Number, is_symbolic, number_of

_FEW = 32
"""So many candidates are tried one by one, and not sorted."""


def as_rows(b: AtenBuilder, x: Tensor, dim: int | None) -> tuple[Any, Number]:
    """Moves an axis to the end, or with None flattens the tensor. Also gives that axis's size."""
    if dim is None or not x.rank:
        return b.reshape(ordered(b, x), [size := math.prod(x.shape)]), size
    return b.MoveAxis(ordered(b, x), source=dim, destination=-1), x.shape[dim]


def _sorted(b: AtenBuilder, rows: Any, count: Number) -> Any:
    """The lowest elements of each row, and their places. Equal ones keep their order, and NaN comes last."""
    return b.TopK(rows, b.sizes([count]), largest=0, outputs=2)


def _picked(b: AtenBuilder, rows: Sequence[Any], places: Any) -> list[Any]:
    return [b.reshape(b.GatherElements(x, places, axis=-1), b.result.shape) for x in rows]


@lowers(aten.topk.default)
def top_k(b: AtenBuilder, x: Tensor, k: Number, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not x.rank:
        return x, b.constant(0)
    return b.TopK(ordered(b, x), b.sizes([k]), axis=dim, largest=int(largest), outputs=2)


@lowers(aten.sort.default, aten.sort.stable)
def sort(b: AtenBuilder, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return top_k(b, x, x.shape[dim] if x.rank else 1, dim, descending)


@lowers(aten.kthvalue.default)
def kth_value(b: AtenBuilder, x: Tensor, k: Number, dim: int = -1, keepdim: bool = False) -> Any:
    lowest = _sorted(b, as_rows(b, x, dim)[0], k)
    return [b.reshape(b.Gather(each, np.int64(-1), axis=-1), b.result.shape) for each in lowest]


def _median(skips_nan: bool, b: AtenBuilder, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two middle elements. Unless NaN is skipped, the first NaN."""
    rows, size = as_rows(b, x, dim)
    if size == 0:
        return b.cast(math.nan, x.dtype)
    numbers = b.ReduceSum(b.cast(rows == rows, np.int32), [-1])
    middle = b.Relu(numbers - 1) / 2
    places = middle if skips_nan else b.Where(numbers < like(b, size, numbers), numbers, middle)
    results = _picked(b, _sorted(b, rows, size), places)
    return results[0] if dim is None else results


lowers(aten.median.default, aten.median.dim)(partial(_median, False))
lowers(aten.nanmedian.default, aten.nanmedian.dim)(partial(_median, True))


def _starts_run(b: AtenBuilder, rows: Any, size: Number) -> Any:
    """Whether each element differs from the one before it in its row."""
    places = b.arange(size)
    return (rows != b.Gather(rows, b.Relu(places - 1), axis=-1)) | (places == 0)


@lowers(aten.mode.default)
def mode(b: AtenBuilder, x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """The lowest of the most frequent values, and the last place that has it."""
    rows, size = as_rows(b, x, dim)
    values, order = _sorted(b, rows, size)
    places = b.arange(size)
    starts, _ = running_extreme(b, operator.gt, b.Where(_starts_run(b, values, size), places, 0), size)
    return _picked(b, (values, order), b.ArgMax(places - starts, axis=-1))


# Searches


def _bisect(b: AtenBuilder, is_before: Callable[[Any], Any], size: Number) -> Any:
    """The first place below `size` for which `is_before` is false, or else `size`. It probes where PyTorch does."""
    low, high = b.cast(0, np.int32), b.cast(size, np.int32)
    last = b.Relu(high - 1)
    for _ in doublings(size + 1):
        middle = low + (high - low) / 2
        rises = is_before(b.Min(middle, last)) & (low < high)
        low, high = b.Where(rises, middle + 1, low), b.Where(rises, high, middle)
    return low


def bin_of(b: AtenBuilder, edges: Any, size: Number, x: Any, *, right: bool) -> Any:
    """How many edges are below x, or with `right` not above it. The edges are one vector, or a row for each of x's."""

    def is_before(place: Any) -> Any:
        if len(edges.shape) == 1:
            edge = b.Gather(edges, place)
        else:
            edge = b.GatherElements(edges, b.Expand(place, b.Shape(x)), axis=-1)
        return ~(edge > x if right else edge >= x)

    return b.Expand(_bisect(b, is_before, size), b.Shape(x))


@lowers(aten.searchsorted)
def search_sorted(
    b: AtenBuilder,
    rows: Tensor,
    x: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Any:
    edges, wanted = (ordered(b, b.cast(each, common_type(rows, x))) for each in (rows, x))
    if sorter is not None:
        edges = b.GatherElements(edges, checked(b, sorter, sorter < 0, "a sorter's index is negative"), axis=-1)
    return bin_of(b, edges, rows.shape[-1], wanted, right=right or side == "right")


@lowers(aten.bucketize)
def bucketize(b: AtenBuilder, x: Tensor | Number, boundaries: Tensor, **options: Any) -> Any:
    return search_sorted(b, boundaries, x, **options)


@lowers(aten.isin)
def is_in(
    b: AtenBuilder, x: Tensor | Number, among: Tensor | Number, *, assume_unique: bool = False, invert: bool = False
) -> Any:
    size, dtype = math.prod(getattr(among, "shape", ())), common_type(x, among)
    wanted, candidates = b.cast(x, dtype), b.reshape(b.cast(among, dtype), [size])
    if not is_symbolic(size) and size <= _FEW:
        found = b.ReduceMax(b.Unsqueeze(wanted, [-1]) == candidates, [-1], keepdims=0)
    else:
        candidates, _ = _sorted(b, candidates, size)
        place = _bisect(b, lambda place: b.Gather(candidates, place) < wanted, size - 1)
        found = b.Gather(candidates, place) == wanted
    return ~found if invert else found


# Distinct elements


def differences(b: AtenBuilder, rows: Any) -> Any:
    """Each element less the one before it."""
    return b.Slice(rows, [1], [np.iinfo(np.int64).max], [-1]) - b.Slice(rows, [0], [-1], [-1])


def _runs(b: AtenBuilder, starts: Any, size: Number) -> tuple[Any, Any, Any]:
    """`starts` marks where runs start. Gives each run's first place, each element's run, and each run's length."""
    firsts = b.Compress(b.arange(size), starts)
    lengths = differences(b, b.Concat(firsts, b.sizes([size]), axis=0))
    return firsts, b.CumSum(b.cast(starts, np.int64), np.int64(0)) - 1, lengths


@lowers(aten._unique2, aten._unique)
def unique(
    b: AtenBuilder, x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    flat, size = as_rows(b, x, None)
    values, order = _sorted(b, flat, size)
    firsts, runs, counts = _runs(b, _starts_run(b, values, size), size)
    inverse = b.reshape(b.ScatterElements(runs, order, runs), x.shape)
    return _asked_for(b, b.Gather(values, firsts), inverse, counts)


@lowers(aten.unique_consecutive)
def unique_consecutive(
    b: AtenBuilder, x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    rows, size = as_rows(b, x, dim)
    starts, is_flat = _starts_run(b, rows, size), dim is None or x.rank < 2
    firsts, runs, counts = _runs(b, starts if is_flat else b.ReduceMax(starts, range(x.rank - 1), keepdims=0), size)
    values = b.Gather(rows, firsts) if is_flat else b.Gather(x, firsts, axis=dim)
    return _asked_for(b, values, b.reshape(runs, x.shape) if is_flat else runs, counts)


@lowers(aten.unique_dim)
def unique_slices(b: AtenBuilder, x: Tensor, dim: int, *options: bool) -> Any:
    values, _, inverse, counts = b.Unique(x, axis=dim % x.rank, outputs=4)
    return _asked_for(b, values, inverse, counts)


@decomposes(aten.unique_consecutive)
def _consecutive_from_start(x: Any, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    """PyTorch works out a wrong shape for the axis -1, here and below."""
    return aten.unique_consecutive(x, inverse, counts, x.ndim - 1) if dim == -1 and x.ndim else NotImplemented


@decomposes(aten.unique_dim)
def _slices_from_start(x: Any, dim: int, *options: bool) -> Any:
    return aten.unique_dim(x, x.ndim - 1, *options) if dim == -1 and x.ndim else NotImplemented


def _asked_for(b: AtenBuilder, *results: Any) -> list[Any]:
    """Each result that the caller did not ask for is empty."""
    shapes = [tuple(map(number_of, fake.shape)) for fake in b.node.meta["val"]]
    return [b.full([0], 0, np.int64) if shape == (0,) else x for x, shape in zip(results, shapes, strict=False)]
