"""Convolution and pooling: operators that slide a window."""

from collections.abc import Sequence
from dataclasses import dataclass

from lahar.graphs.arrays import arange, concat, gather, mean, merge_axes, pad, reduce, reshape, slide, transpose
from lahar.graphs.errors import GraphError
from lahar.graphs.operators.norms import per_channel
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.primitives import Convolution, extremes
from lahar.graphs.sizes import Shape, Size, ceil_div, equal, product
from lahar.graphs.values import Value, apply, broadcast, cast, constant, describe, make, where

LAST = 2**31 - 1


@dataclass(frozen=True)
class Windows:
    """Where the windows lie, worked out from the attributes that these operators share."""

    shape: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]
    overhang: Shape
    """How far past the padding the last window reaches, under `ceil_mode`."""

    def over(self, x: Value, fill: float = 0) -> Value:
        widths = [(before, after + extra) for (before, after), extra in zip(self.pads, self.overhang, strict=True)]
        return slide(pad(x, widths, fill), self.shape, self.strides, self.dilations)

    def fold(self, function: str, windows: Value) -> Value:
        first = windows.rank - len(self.shape)
        return reshape(reduce(function, windows, range(first, windows.rank)), windows.shape[:first])


def _windows(
    x: Value,
    shape: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
) -> Windows:
    rank = len(shape)
    strides, dilations, pads = tuple(strides or [1] * rank), tuple(dilations or [1] * rank), pads or [0] * 2 * rank
    if x.rank != rank + 2 or min(strides + dilations) < 1 or min(pads) < 0 or len(pads) != 2 * rank:
        raise GraphError(f"a window of {describe(tuple(shape))} with these attributes does not fit {describe(x.shape)}")
    widths: list[tuple[Size, Size]] = []
    overhang: list[Size] = []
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
        widths.append((before, after))
        # A window that would start in the padding after the input is dropped.
        overhang.append(last - room if ceil_mode and last < before + size else 0)
    return Windows(tuple(shape), strides, dilations, tuple(widths), tuple(overhang))


@operator("Conv")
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
    windows = _windows(x, filters.shape[2:], strides, dilations, pads, auto_pad)
    if not equal(x.shape[1], filters.shape[1] * group) or filters.shape[0] % group or x.dtype != filters.dtype:
        raise GraphError(
            f"{filters.dtype} filters {describe(filters.shape)} in {group} group(s) "
            f"do not fit {x.dtype} {describe(x.shape)}"
        )
    shape = (x.shape[0], filters.shape[0], *windows.over(x).shape[2 : x.rank])
    result = make(Convolution(windows.strides, windows.dilations, group), [pad(x, windows.pads), filters], shape)
    return result if bias is None else result + per_channel(bias, x.rank)


@operator("MaxPool")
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
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    cells = windows.over(x, extremes(x.dtype)[0])
    largest = windows.fold("maximum", cells)
    places = windows.over(reshape(arange(x.count), x.shape), LAST)
    best = apply("equal", cells, reshape(largest, largest.shape + (1,) * len(kernel_shape)))
    first = windows.fold("minimum", where(best, places, LAST))
    if storage_order:
        by_column = transpose(
            reshape(arange(x.count), (*x.shape[:2], *x.shape[:1:-1])), (0, 1, *range(x.rank - 1, 1, -1))
        )
        first = gather(reshape(by_column, [x.count]), first, 0)
    return [largest, cast(first, "int64")]


@operator("AveragePool")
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
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = windows.fold("add", windows.over(widened(x)))
    counted = broadcast(constant(1, total.dtype), x.shape[2:])
    counted = pad(pad(counted, windows.pads, count_include_pad), [(0, extra) for extra in windows.overhang])
    if counted.shape == x.shape[2:]:
        return cast(total / product(windows.shape), x.dtype)
    return cast(total / windows.fold("add", slide(counted, windows.shape, windows.strides, windows.dilations)), x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduce("maximum", x, range(2, x.rank))


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return cast(mean(widened(x), range(2, x.rank)), x.dtype)


@operator("LpPool")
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
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = windows.fold("add", windows.over(apply("power", apply("absolute", widened(x)), p)))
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
