"""Poolings. Regular windows are ONNX's own. The others are gathered, with their taps on an axis of their own."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from torch.utils._sympy.functions import FloorDiv

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.operators.indexing.places import OUT_OF_RANGE, from_start
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number, is_symbolic
from lahar.graphs.model.builder import Result


class _Windows(NamedTuple):
    """Along one axis: where each window starts and ends, as columns, and how long the longest may be."""

    starts: Any
    ends: Any
    taps: Number


def _each(rank: int, numbers: int | Sequence[int]) -> list[int]:
    """One number stands for every axis."""
    return [int(number) for number in np.broadcast_to(numbers, rank)]


def _regular(rank: int, kernel: Any, stride: Any = (), padding: Any = 0) -> dict[str, Any]:
    return {
        "kernel_shape": _each(rank, kernel),
        "strides": _each(rank, stride or kernel),
        "pads": _each(rank, padding) * 2,
    }


def _pooled(b: AtenBuilder, op: str, rank: int, x: Result, *, outputs: int = 1, **attributes: Any) -> list[Any]:
    """ONNX's poolings need a batch axis, and PyTorch's do not."""
    if b.result.rank == rank + 2:
        return list(getattr(b, op)(x, outputs=outputs, **attributes))
    return [b.Squeeze(y, [0]) for y in getattr(b, op)(b.Unsqueeze(x, [0]), outputs=outputs, **attributes)]


def _max_pool(
    rank: int,
    b: AtenBuilder,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """An index counts within its plane. It is that of the first maximum, or of the last NaN."""
    window = _regular(rank, kernel, stride, padding)
    window.update(dilations=_each(rank, dilation), ceil_mode=ceil_mode)
    pool = partial(_pooled, b, "MaxPool", rank)
    if not b.is_used(1):
        return *pool(x, **window), None
    (largest, first), plane = pool(x, outputs=2, **window), x.shape[-rank:]
    numbers = b.reshape(b.cast(b.arange(prod(plane)), np.int32), plane)
    (last_nan,) = pool(b.Where(b.IsNaN(x), numbers, -1), **window)
    return largest, b.Where(last_nan >= 0, b.cast(last_nan, np.int64), b.Mod(first, b.scalar(prod(plane))))


def _average_pool(
    rank: int,
    b: AtenBuilder,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    window = _regular(rank, kernel, stride, padding)
    if x.fake.is_floating_point() and not divisor:
        return _pooled(b, "AveragePool", rank, x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window)[0]
    padded, inside = [], []
    for size, count, taps, step, pad in zip(x.shape[-rank:], b.result.shape[-rank:], *window.values(), strict=False):
        starts = b.arange(count, 1) * step - pad
        padded.append(_Windows(starts, b.Min(starts + taps, b.scalar(size + pad)), taps))
        inside.append(_Windows(b.Max(starts, 0), b.Min(starts + taps, b.scalar(size)), taps))
    return _sums(b, x, inside) / b.widened(divisor or _counts(b, padded if count_include_pad else inside))


def _sums(b: AtenBuilder, x: Tensor, windows: Sequence[_Windows]) -> Any:
    total = b.widened(x)
    for axis, (starts, ends, taps) in enumerate(windows, x.rank - len(windows)):
        places = starts + b.arange(taps)
        is_tap = b.Unsqueeze(places < ends, list(range(2, x.rank - axis + 1)))
        terms = b.Where(is_tap, b.Gather(total, b.Min(places, ends - 1), axis=axis), 0)
        total = b.ReduceSum(terms, [axis + 1], keepdims=0)
    return total


def _counts(b: AtenBuilder, windows: Sequence[_Windows]) -> Any:
    lengths = [b.reshape(ends - starts, [-1] + [1] * n) for n, (starts, ends, _) in enumerate(reversed(windows))]
    return reduce(b.Mul, lengths)


def _adaptive_windows(b: AtenBuilder, x: Tensor, counts: Sequence[Number]) -> list[_Windows]:
    windows = []
    for size, count in zip(x.shape[-len(counts) :], counts, strict=True):
        scaled, divisor = b.arange(count, 1) * b.scalar(size), b.scalar(count)
        taps = FloorDiv(size + 2 * count - 2, count)
        windows.append(_Windows(scaled / divisor, (scaled + b.scalar(size + count - 1)) / divisor, taps))
    return windows


def _even_kernel(x: Tensor, counts: Sequence[Number]) -> list[int] | None:
    """The size of an adaptive pooling's windows, if it is fixed and they do not overlap."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if any(is_symbolic(size) or is_symbolic(count) or size % count for size, count in pairs):
        return None
    return [size // count for size, count in pairs]


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average_pool(b: AtenBuilder, x: Tensor, counts: Sequence[Number]) -> Any:
    if 0 in b.result.shape:
        return b.full(b.result.shape, 0, x.dtype)
    if kernel := _even_kernel(x, counts):
        return _average_pool(len(counts), b, x, kernel)
    windows = _adaptive_windows(b, x, counts)
    return _sums(b, x, windows) / b.widened(_counts(b, windows))


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(b: AtenBuilder, x: Tensor, counts: Sequence[Number]) -> Any:
    if 0 in b.result.shape:
        return [b.full(b.result.shape, 0, x.dtype)] * 2
    if kernel := _even_kernel(x, counts):
        return _max_pool(len(counts), b, x, kernel)
    # A short window repeats its last element.
    places = [b.Min(starts + b.arange(taps), ends - 1) for starts, ends, taps in _adaptive_windows(b, x, counts)]
    return _maxima(b, x, places)


@lowers(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def fractional_max_pool(b: AtenBuilder, x: Tensor, kernel: Any, counts: Sequence[Number], samples: Tensor) -> Any:
    """Each plane has a sample for each axis, which shifts its windows. In two dimensions the width's comes first."""
    rank, places = len(counts), []
    samples = b.reshape(samples, (*x.shape[:-rank], 1, rank))  # type: ignore[assignment]
    for axis, (size, count, taps) in enumerate(zip(x.shape[-rank:], counts, _each(rank, kernel), strict=True)):
        sample, number = b.Gather(samples, [1 - axis if rank == 2 else axis], axis=-1), b.arange(count, 1)
        step = b.cast(size - taps, x.dtype) / b.Max(b.cast(count - 1, x.dtype), 1)
        starts = b.cast((b.cast(number, x.dtype) + sample) * step, np.int64) - b.cast(sample * step, np.int64)
        places.append(b.Where(number < b.scalar(count - 1), starts, b.scalar(size - taps)) + b.arange(taps))
    return _maxima(b, x, places)


def _maxima(b: AtenBuilder, x: Tensor, places: Sequence[Result]) -> Any:
    """The largest of each window, and its index. `places` has each axis's coordinates, as (..., windows, taps)."""
    rank, index = len(places), b.scalar(0)
    planes, taps = x.shape[:-rank], list(range(-rank, 0))
    for axis, (size, own) in enumerate(zip(x.shape[-rank:], places, strict=True)):
        index = index * b.scalar(size) + b.Unsqueeze(own, [n - 2 * rank for n in range(2 * rank) if n % rank != axis])
    firsts = b.reshape(b.arange(prod(planes)) * b.scalar(prod(x.shape[-rank:])), (*planes, *[1] * 2 * rank))
    cells = b.Gather(b.reshape(x, [prod(x.shape)]), firsts + index)
    largest = b.ReduceMax(cells, taps)
    first = b.ReduceMin(b.Where(cells == largest, index, OUT_OF_RANGE), taps, keepdims=0)
    last_nan = b.ReduceMax(b.Where(b.IsNaN(cells), index, -1), taps, keepdims=0)
    return b.Squeeze(largest, taps), b.Where(last_nan >= 0, last_nan, first)


@lowers(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(b: AtenBuilder, x: Tensor, indices: Tensor, sizes: Sequence[Number], *window: Any) -> Any:
    return _unpooled(b, x, indices, len(sizes), "none")


@lowers(aten.max_pool2d_with_indices_backward)
def max_pool_gradient(b: AtenBuilder, gradient: Tensor, x: Tensor, *window_and_indices: Any) -> Any:
    return _unpooled(b, gradient, window_and_indices[-1], 2, "add")


def _unpooled(b: AtenBuilder, x: Tensor, indices: Tensor, rank: int, reduction: str) -> Any:
    planes, shape = x.shape[:-rank], b.result.shape
    rows = (b.reshape(each, (*planes, prod(x.shape[-rank:]))) for each in (from_start(b, indices), x))
    zeros = b.full((*planes, prod(shape[-rank:])), 0, x.dtype)
    return b.reshape(b.ScatterElements(zeros, *rows, axis=-1, reduction=reduction), shape)


lowers(aten.max_pool2d_with_indices)(partial(_max_pool, 2))
lowers(aten.max_pool3d_with_indices)(partial(_max_pool, 3))
lowers(aten.avg_pool2d)(partial(_average_pool, 2))
lowers(aten.avg_pool3d)(partial(_average_pool, 3))
