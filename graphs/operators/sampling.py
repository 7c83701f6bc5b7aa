"""Operators that read an image at positions which are data."""

from collections.abc import Callable, Sequence
from functools import reduce as fold

import numpy as np

from lahar.graphs.ir.arrays import (
    arange,
    copy,
    gather,
    insert_axis,
    matmul,
    merge_axes,
    move_axis,
    pick,
    reduce,
    reshape,
    transpose,
)
from lahar.graphs.ir.layout import fastest_axis
from lahar.graphs.ir.sizes import Size, product, replaced
from lahar.graphs.ir.values import Value, apply, as_value, broadcast, cast, where
from lahar.graphs.operators.arithmetic import clip
from lahar.graphs.operators.float_sizes import symbolic_sizes
from lahar.graphs.operators.norms import per_channel
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.resize import cubic_weight
from lahar.graphs.operators.windows import check_filters, window_sides

Border = Callable[[Value, Size], Value]


def channels_last(x: Value) -> Value:
    """Stored so, because a position's channels are then read as one run."""
    moved = move_axis(x, 1, -1)
    return moved if x.shape[1] == 1 or fastest_axis(x) == 1 else copy(moved)


def _neighbours(place: Value, size: Size, mode: str, border: Border | None) -> tuple[Value, Value]:
    """Along one axis, the index and the weight of each position's neighbours, on a new last axis. Outside is -1."""
    count = {"nearest": 1, "linear": 2, "cubic": 4}[mode]
    taps = cast(arange(count) - (count - 1) // 2, place.dtype)
    place = broadcast(insert_axis(place, -1), (*place.shape, count))
    floor = apply("rint" if mode == "nearest" else "floor", place)
    fraction = place - floor
    weight = cubic_weight(taps - fraction, -0.75) if mode == "cubic" else where(taps > 0, fraction, 1 - fraction)
    spot = border(floor + taps, size) if border is not None else floor + taps
    return cast(where((spot >= 0) & (spot < size), spot, -1), np.int32), weight


def _sample(x: Value, images: Value, places: Sequence[Value], mode: str, border: Border | None = None) -> Value:
    """The image at each position, channels last. What lies outside is zero, unless `border` moves it inside."""
    table, positions, rank = merge_axes(channels_last(x), 0, x.rank - 1), places[0].shape, len(places)
    tables = [_neighbours(place, size, mode, border) for place, size in zip(places, x.shape[2:], strict=True)]
    shape = (*positions, *(spots.shape[-1] for spots, _ in tables), x.shape[1])

    def spread(each: Value, axis: int) -> Value:
        """Broadcast before the axes are combined, so that nothing is stored for each combination of neighbours."""
        return broadcast(reshape(each, (*positions, *replaced((1,) * rank, axis, each.shape[-1]), 1)), shape)

    def first_channel(each: Value) -> Value:
        return pick(each, -1, 0)

    spots, weights = ([spread(each[kind], axis) for axis, each in enumerate(tables)] for kind in (0, 1))
    row = first_channel(broadcast(reshape(images, images.shape + (1,) * (rank + 1)), shape))
    for spot, size in zip(spots, x.shape[2:], strict=True):
        row = row * size + first_channel(spot)
    terms = gather(table, row, 0)
    terms = terms if mode == "nearest" else terms * fold(Value.__mul__, weights)
    terms = where(fold(Value.__and__, [spot >= 0 for spot in spots]), terms, 0)
    return reshape(reduce("add", terms, range(len(positions), len(shape) - 1)), (*positions, x.shape[1]))


@operator(
    "GridSample",
    choices={
        "mode": ("nearest", "linear", "cubic", "bilinear", "bicubic"),
        "padding_mode": ("zeros", "border", "reflection"),
    },
)
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    expect("grid", grid, (x.shape[0], *[None] * (x.rank - 2), x.rank - 2))
    mode, only_picks = mode.removeprefix("bi"), mode == "nearest" and x.dtype.kind != "f"
    working = np.float32 if only_picks else np.promote_types(x.dtype, np.float32)
    image = x if mode == "nearest" else cast(x, working)

    def border(place: Value, size: Size) -> Value:
        if padding_mode == "reflection":
            low, span = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
            turned = apply("fmod", apply("absolute", place - low), 2 * span)
            place = where(turned > span, 2 * span - turned, turned) + low
        return clip(place, 0, size - 1)

    places = []
    for number, size in enumerate(x.shape[2:]):
        unit = cast(pick(grid, -1, x.rank - 3 - number), working) + 1
        place = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if padding_mode == "border" and mode != "cubic":  # Past the edge, both neighbours are the edge's pixel.
            place = clip(place, -0.5, as_value(size, place.dtype) - 0.5)
        places.append(border(place, size) if padding_mode == "reflection" and mode != "cubic" else place)
    result = _sample(image, arange(x.shape[0], x.rank - 1), places, mode, None if padding_mode == "zeros" else border)
    return cast(move_axis(result, -1, 1), x.dtype)


@operator("AffineGrid")
def affine_grid(theta: Value, sizes: Value, *, align_corners: int = 0) -> Value:
    batch, _, *space = symbolic_sizes(sizes)
    expect("theta", theta, (batch, len(space), len(space) + 1))
    matrix = reshape(widened(theta), (theta.shape[0], *[1] * len(space), *theta.shape[1:]))
    result = pick(matrix, -1, len(space))
    for axis, size in enumerate(space):
        steps = 2 * cast(arange(size, len(space) + 2, axis + 1), matrix.dtype)
        unit = steps / max(size - 1, 1) - 1 if align_corners else (steps + 1) / size - 1
        result += unit * pick(matrix, -1, len(space) - 1 - axis)
    return cast(result, theta.dtype)


@operator("DeformConv")
def deformable_convolution(
    x: Value,
    filters: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    check_filters(x, filters, bias, group, kernel_shape)
    (batch, channels, *space), window = x.shape, filters.shape[2:]
    sides = window_sides(x, window, strides, dilations, pads, "NOTSET")
    rank, taps, positions = len(space), product(window), tuple(side.positions for side in sides)
    expect("offset", offset, (batch, offset_group * taps * rank, *positions))
    expect("mask", mask, (batch, offset_group * taps, *positions))
    # The samples are laid out as (batch, *positions, *window, offset group, channel), which is the matmul's order.
    axes, by_position = 2 + 2 * rank, (0, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank), 1)
    shifts = reshape(widened(offset), (batch, offset_group, *window, rank, *positions))
    places = []
    for axis, side in enumerate(sides):
        regular = (
            arange(window[axis], axes, 1 + rank + axis) * side.dilation
            + arange(positions[axis], axes, 1 + axis) * side.stride
            - side.before
        )
        places.append(transpose(pick(shifts, 2 + rank, axis), by_position) + cast(regular, shifts.dtype))
    image = reshape(widened(x), (batch * offset_group, channels // offset_group, *space))
    patches = _sample(image, arange(batch, axes, 0) * offset_group + arange(offset_group, axes, -1), places, "linear")
    if mask is not None:
        factors = reshape(widened(mask), (batch, offset_group, *window, *positions))
        patches *= insert_axis(transpose(factors, by_position), -1)
    rows, depth, share = batch * product(positions), filters.shape[1], filters.shape[0] // group
    patches = merge_axes(move_axis(reshape(patches, (rows, taps, group, depth)), 2, 0), 2, 4)
    weights = merge_axes(transpose(reshape(widened(filters), (group, share, depth, taps)), (0, 3, 2, 1)), 1, 3)
    result = reshape(move_axis(matmul(patches, weights), 0, 1), (batch, *positions, filters.shape[0]))
    result = cast(move_axis(result, -1, 1), x.dtype)
    return result + per_channel(bias, x.rank) if bias is not None else result
