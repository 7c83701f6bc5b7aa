"""Convolution and pooling: operators that slide a window."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce as fold
from typing import NamedTuple

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    arange,
    concat,
    gather,
    insert_axis,
    mean,
    merge_axes,
    move_axis,
    narrow,
    pad,
    reduce,
    reshape,
    transpose,
)
from lahar.graphs.ir.dtypes import Scalar, extremes
from lahar.graphs.ir.primitives import Convolution, Walk
from lahar.graphs.ir.sizes import Size, ceil_div, equal, product, replaced
from lahar.graphs.ir.values import Value, apply, cast, describe, make, view, where
from lahar.graphs.operators.arithmetic import clip
from lahar.graphs.operators.norms import per_channel
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator

LAST = 2**31 - 1

SMALL_WINDOW = 16
"""A pool with more taps is done an axis at a time, which adds the window's sides where one pass multiplies them."""

AUTO_PADS = {"auto_pad": ("", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")}
"""The `choices` of every operator with a window."""


class Side(NamedTuple):
    """Where the windows lie along one axis."""

    size: Size
    taps: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    overhang: Size
    """How far past the padding the last window reaches, under `ceil_mode`."""
    positions: Size

    @property
    def padding(self) -> tuple[Size, Size]:
        return self.before, self.after + self.overhang

    def without_idle_taps(self) -> tuple[int, "Side"]:
        """Leaves out the taps at either end that only ever meet padding. Also gives the first that is left."""
        first, side, step = 0, self, self.dilation
        while side.taps > 1 and side.before > (side.positions - 1) * side.stride and side.before >= step:
            first, side = first + 1, side._replace(taps=side.taps - 1, before=side.before - step)
        while side.taps > 1 and (side.taps - 1) * step >= side.before + side.size and side.after >= step:
            side = side._replace(taps=side.taps - 1, after=side.after - step)
        return first, side

    def taps_inside(self, with_padding: bool) -> Value:
        """How many taps of each window are in the input, or else in the padded input."""
        first, end = (
            (0, self.before + self.size + self.after) if with_padding else (self.before, self.before + self.size)
        )
        starts = arange(self.positions) * self.stride
        skipped, reached = (
            clip((limit + self.dilation - 1 - starts) / self.dilation, 0, self.taps) for limit in (first, end)
        )
        return reached - skipped


def _cells(x: Value, sides: Mapping[int, Side], fill: Scalar) -> Value:
    """The windows along some axes. Those axes become positions, and each adds an axis of taps at the end."""
    if len(sides) == 1:
        ((axis, side),) = sides.items()
        if side.taps > SMALL_WINDOW and side.taps > side.size:
            # Most of such a window is padding. So every cell of the input is taken, and masked if it is no tap.
            offset = arange(side.size) + side.before - arange(side.positions, x.rank + 1, axis) * side.stride
            is_tap = (offset >= 0) & (offset / side.dilation < side.taps)
            is_tap &= apply("equal", apply("fmod", offset, side.dilation), 0)
            return where(is_tap, insert_axis(move_axis(x, axis, -1), axis), fill)
    padded = pad(x, [sides[axis].padding if axis in sides else (0, 0) for axis in range(x.rank)], fill)
    shape = [sides[axis].positions if axis in sides else size for axis, size in enumerate(x.shape)]
    walks = [Walk(axis, sides[axis].stride if axis in sides else 1) for axis in range(x.rank)]
    taps = [Walk(axis, side.dilation) for axis, side in sides.items()]
    return view(padded, [*shape, *(side.taps for side in sides.values())], walks + taps)


def _passes(sides: Sequence[Side]) -> list[dict[int, Side]]:
    """The axes that each pass of a pool covers."""
    if product(side.taps for side in sides) <= SMALL_WINDOW:
        return [dict(enumerate(sides, 2))]
    return [{axis: side} for axis, side in enumerate(sides, 2)]


def _folded(function: str, cells: Value, rank: int) -> Value:
    return reshape(reduce(function, cells, range(rank, cells.rank)), cells.shape[:rank])


def _sums(x: Value, sides: Sequence[Side]) -> Value:
    for axes in _passes(sides):
        x = _folded("add", _cells(x, axes, 0), x.rank)
    return x


def window_steps(
    rank: int, strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The three attributes, checked and with their defaults, for a window with `rank` axes."""
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank) or min((*strides, *dilations)) < 1:
        raise GraphError(f"each of its window's {rank} axes needs a positive stride and dilation, and two pads")
    return strides, dilations, pads


def window_sides(
    x: Value,
    shape: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[Side]:
    rank = len(shape)
    strides, dilations, pads = window_steps(rank, strides, dilations, pads)
    if x.rank != rank + 2 or min(pads) < 0 or min(shape) < 1:
        raise GraphError(f"a window of {describe(tuple(shape))} with these attributes does not fit {describe(x.shape)}")
    sides = []
    for axis, (size, stride, dilation) in enumerate(zip(x.shape[2:], strides, dilations, strict=True)):
        span = (shape[axis] - 1) * dilation + 1
        before: Size = 0
        after: Size = 0
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = max((ceil_div(size, stride) - 1) * stride + span - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        elif auto_pad != "VALID":
            before, after = pads[axis], pads[axis + rank]
        room = before + size + after - span
        last = ceil_div(room, stride) * stride
        # A window that would start in the padding after the input is dropped.
        overhang = last - room if ceil_mode and last < before + size else 0
        positions = (room + overhang) // stride + 1
        if positions < 0:
            # `int` records that the error holds only for this very window, which may have been fed.
            raise GraphError(f"a window of {tuple(map(int, shape))} does not fit in {describe(x.shape[2:])}")
        sides.append(Side(size, shape[axis], stride, dilation, before, after, overhang, positions))
    return sides


def check_filters(x: Value, filters: Value, bias: Value | None, group: int, kernel_shape: Sequence[int]) -> None:
    expect("filters", filters, (None, None, *(kernel_shape or filters.shape[2:])))
    expect("bias", bias, filters.shape[:1])
    if group < 1 or filters.shape[0] % group:
        raise GraphError(f"filters {describe(filters.shape)} do not divide into {group} groups")
    if x.rank != filters.rank or not equal(x.shape[1], filters.shape[1] * group):
        raise GraphError(f"filters {describe(filters.shape)} in {group} group(s) do not fit {describe(x.shape)}")


@operator("Conv", choices=AUTO_PADS)
def convolution(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    check_filters(x, filters, bias, group, kernel_shape)
    sides = window_sides(x, filters.shape[2:], strides, dilations, pads, auto_pad)
    for number, side in enumerate(sides):
        if side.dilation > 1:  # Atrous pyramids dilate past the edges of a small feature map.
            first, sides[number] = side.without_idle_taps()
            filters = narrow(filters, 2 + number, first, sides[number].taps)
    shape = (x.shape[0], filters.shape[0], *(side.positions for side in sides))
    primitive = Convolution(tuple(side.stride for side in sides), tuple(side.dilation for side in sides), group)
    result = make(primitive, [pad(x, [side.padding for side in sides]), filters], shape)
    return result if bias is None else result + per_channel(bias, x.rank)


@operator("MaxPool", choices=AUTO_PADS)
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> list[Value]:
    sides = window_sides(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    largest, first = x, reshape(arange(x.count), x.shape)
    for axes in _passes(sides):
        cells = _cells(largest, axes, extremes(x.dtype)[0])
        largest = _folded("maximum", cells, x.rank)
        best = apply("equal", cells, reshape(largest, largest.shape + (1,) * len(axes)))
        first = _folded("minimum", where(best, _cells(first, axes, LAST), LAST), x.rank)
    if storage_order:
        by_column = transpose(
            reshape(arange(x.count), (*x.shape[:2], *x.shape[:1:-1])), (0, 1, *range(x.rank - 1, 1, -1))
        )
        first = gather(reshape(by_column, [x.count]), first, 0)
    return [largest, cast(first, "int64")]


@operator("AveragePool", choices=AUTO_PADS)
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    sides = window_sides(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = _sums(widened(x), sides)
    if all(side.overhang == 0 and (count_include_pad or side.padding == (0, 0)) for side in sides):
        return cast(total / math.prod(kernel_shape), x.dtype)
    counts = [
        reshape(
            cast(side.taps_inside(bool(count_include_pad)), total.dtype), replaced((1,) * x.rank, axis, side.positions)
        )
        for axis, side in enumerate(sides, 2)
    ]
    return cast(total / fold(Value.__mul__, counts), x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduce("maximum", x, range(2, x.rank))


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return cast(mean(widened(x), range(2, x.rank)), x.dtype)


@operator("LpPool", choices=AUTO_PADS)
def lp_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    sides = window_sides(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = _sums(apply("power", apply("absolute", widened(x)), p), sides)
    return cast(apply("power", total, 1 / p), x.dtype)


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return cast(
        apply("power", reduce("add", apply("power", apply("absolute", widened(x)), p), range(2, x.rank)), 1 / p),
        x.dtype,
    )


@operator("GlobalMomentsPool", domain="lahar", since=1)
def global_moments_pool(x: Value) -> Value:
    """(batch, channels, 2): each channel's mean, and its population variance."""
    flat = merge_axes(widened(x), 2, x.rank)
    centred = flat - (centre := mean(flat, [2]))
    return cast(concat([centre, mean(centred * centred, [2])], 2), x.dtype)
