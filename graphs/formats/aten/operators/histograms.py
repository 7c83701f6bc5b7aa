"""Operators that sum elements into bins or segments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.numerics import checked, like
from lahar.graphs.formats.aten.operators.sorting import as_rows, bin_of, differences
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number


def _tally(b: AtenBuilder, bins: Any, count: Any, weights: Any) -> Any:
    """Adds up each bin's weights. The bin `count`, which is one past the last, is dropped."""
    totals = b.ScatterElements(b.full([count + 1], 0, weights.dtype), bins, weights, reduction="add")
    return b.Slice(totals, [0], [-1])


@lowers(aten.bincount)
def bin_count(b: AtenBuilder, x: Tensor, weights: Tensor | None = None, minlength: Number = 0) -> Any:
    bins = checked(b, b.cast(x, np.int64), x < 0, "bincount is given a negative number")
    count = b.Max(b.ReduceMax(bins, keepdims=0) + 1, b.scalar(minlength))
    return _tally(b, bins, count, b.full(x.shape, 1, np.int64) if weights is None else b.cast(weights, b.result.dtype))


def _limits(b: AtenBuilder, x: Any, given: Sequence[Number] | None, margin: float) -> tuple[Any, Any]:
    """The range of a histogram of a vector. It is that of the data if none is given, and is widened if it is empty."""
    if given is None and x.shape == (0,):
        given = (0, 1) if margin < 1 else (0, 0)
    low, high = [like(b, n, x) for n in given] if given else (b.ReduceMin(x, keepdims=0), b.ReduceMax(x, keepdims=0))
    fault = ~((low <= high) & (low > -math.inf) & (high < math.inf))
    spare = checked(b, like(b, low == high, x) * margin, fault, "a histogram's range is not finite or is reversed")
    return low - spare, high + spare


@lowers(aten.histc.default)
def even_histogram(b: AtenBuilder, x: Tensor, bins: int = 100, min: Number = 0, max: Number = 0) -> Any:
    flat = b.widened(as_rows(b, x, None)[0])
    low, high = _limits(b, flat, None if min == max else (min, max), 1)
    places = b.Min(b.cast((flat - low) * bins / (high - low), np.int32), bins - 1)
    ones = b.full([math.prod(x.shape)], 1, np.int32)
    return _tally(b, b.Where((low <= flat) & (flat <= high), places, bins), bins, ones)


def _even_edges(b: AtenBuilder, x: Any, bins: int, limits: Sequence[Number] | None) -> Any:
    """As `linspace`, which counts from the nearer end."""
    low, high = _limits(b, x, limits, 0.5)
    step, places = (high - low) / bins, np.arange(bins + 1, dtype=x.dtype)
    return b.Where(places < (bins + 1) // 2, low + step * places, high - step * (bins - places))


def _histogram(b: AtenBuilder, columns: Sequence[Any], edges: Sequence[Any], weight: Any, density: bool) -> Any:
    """Of points that have a coordinate in each of the columns."""
    shape, dtype = b.result.shape, b.result.dtype
    bins, inside, volumes = b.cast(0, np.int32), b.cast(True, bool), b.cast(1, dtype)
    for x, own, count in zip(columns, edges, shape, strict=True):
        size = like(b, count, bins)
        bins = bins * size + b.Min(bin_of(b, own, count + 1, x, right=True), size) - 1
        inside = inside & (b.Gather(own, 0) <= x) & (x <= b.Gather(own, -1))
        volumes = b.Unsqueeze(volumes, [-1]) * differences(b, own)
    weights = b.Expand(b.cast(1, np.int32), b.Shape(bins)) if weight is None else as_rows(b, weight, None)[0]
    totals = _tally(b, b.Where(inside, bins, like(b, math.prod(shape), bins)), math.prod(shape), weights)
    totals = b.reshape(b.cast(totals, dtype), shape)
    return totals / b.ReduceSum(totals, keepdims=0) / volumes if density else totals


@lowers(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def histogram(
    b: AtenBuilder, x: Tensor, bins: Tensor | int = 100, *, range: Any = None, weight: Any = None, density: bool = False
) -> Any:
    flat, _ = as_rows(b, x, None)
    edges = bins if isinstance(bins, Tensor) else _even_edges(b, flat, bins, range)
    return _histogram(b, [flat], [edges], weight, density), edges


def _columns(b: AtenBuilder, x: Tensor, count: int) -> list[Any]:
    return [b.reshape(b.Gather(x, column, axis=-1), [math.prod(x.shape[:-1])]) for column in range(count)]


@lowers(aten._histogramdd_bin_edges)
def grid_edges(b: AtenBuilder, x: Tensor, bins: Sequence[int], *, range: Any = None, **unused: Any) -> Any:
    columns = enumerate(_columns(b, x, len(bins)))
    return [_even_edges(b, column, bins[n], range and range[2 * n : 2 * n + 2]) for n, column in columns]


@lowers(aten._histogramdd_from_bin_cts, aten._histogramdd_from_bin_tensors)
def grid_histogram(
    b: AtenBuilder, x: Tensor, bins: Sequence[Any], *, range: Any = None, weight: Any = None, density: bool = False
) -> Any:
    edges = bins if isinstance(bins[0], Tensor) else grid_edges(b, x, bins, range=range)
    return _histogram(b, _columns(b, x, len(bins)), edges, weight, density)


_SEGMENT_REDUCTIONS = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("mul", 1),
    "max": ("max", -math.inf),
    "min": ("min", math.inf),
}


@lowers(aten.segment_reduce)
def reduce_segments(
    b: AtenBuilder,
    x: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Number = None,
    **unused: Any,
) -> Any:
    """Each element finds its segment among the offsets. One that is in none goes to a spare segment at the end."""
    axis %= x.rank
    size, count, trailing = x.shape[axis], b.result.shape[axis], (1,) * (x.rank - 1 - axis)
    if offsets is None:
        lengths = b.cast(lengths, np.int64)
        if not unsafe:
            fault = (lengths < 0) | (b.ReduceSum(lengths, [-1]) != b.scalar(size))
            lengths = checked(b, lengths, fault, "the lengths of the segments do not add up")
        offsets = b.Pad(b.CumSum(lengths, np.int64(-1)), [1, 0], None, [-1])
    offsets = b.cast(offsets, np.int64)
    found = bin_of(b, offsets, count + 1, b.expand(b.arange(size), x.shape[: axis + 1]), right=True)
    segments = b.reshape(b.Where(found > 0, found - 1, like(b, count, found)), (*x.shape[: axis + 1], *trailing))
    reduction, identity = _SEGMENT_REDUCTIONS[reduce.removeprefix("a")]
    start = b.expand(
        b.widened(identity if initial is None else initial), (*x.shape[:axis], count + 1, *x.shape[axis + 1 :])
    )
    totals = b.ScatterElements(start, b.expand(segments, x.shape), b.widened(x), axis=axis, reduction=reduction)
    totals = b.Slice(totals, [0], [-1], [axis])
    if reduce != "mean":
        return totals
    sizes = b.widened(b.reshape(differences(b, offsets), (*b.result.shape[: axis + 1], *trailing)))
    return totals / (sizes if initial is None else b.Max(sizes, 1))
