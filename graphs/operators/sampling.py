"""Operators that read an image at positions which are data."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold
from itertools import product as combinations

import numpy as np

from lahar.graphs.arrays import (
    arange,
    concat,
    full,
    gather,
    insert_axis,
    matmul,
    merge_axes,
    move_axis,
    pick,
    reduce,
    reshape,
)
from lahar.graphs.facts import decide, known_sizes
from lahar.graphs.operators.arithmetic import clip
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.norms import per_channel
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.resize import cubic_weight
from lahar.graphs.sizes import Size, product
from lahar.graphs.values import Value, apply, cast, where

Border = Callable[[Value, Size], Value]


def _corners(x: Value, images: Value, places: Sequence[Value], mode: str, border: Border | None = None) -> list[Value]:
    """The weighted neighbours of each position, channels last. Those outside are zero, unless `border` moves them."""
    table, taps = merge_axes(move_axis(x, 1, -1), 0, x.rank - 1), []
    for place, size in zip(places, x.shape[2:], strict=True):
        floor = apply("rint" if mode == "nearest" else "floor", place)
        fraction = place - floor
        weights = {0: 1 - fraction, 1: fraction} if mode != "nearest" else {0: full((), 1, x.dtype)}
        if mode == "cubic":
            weights = {tap: cubic_weight(tap - fraction, -0.75) for tap in range(-1, 3)}
        spots = [border(floor + tap, size) if border else floor + tap for tap in weights]
        taps.append(list(zip(spots, weights.values(), strict=True)))
    terms = []
    for corner in combinations(*taps):
        row, inside = images, full((), True, bool)
        for (spot, _), size in zip(corner, x.shape[2:], strict=True):
            inside &= (spot >= 0) & (spot < size)
            row = row * size + cast(where(inside, spot, 0), np.int32)
        weight = fold(Value.__mul__, [weight for _, weight in corner])
        terms.append(where(insert_axis(inside, -1), gather(table, row, 0) * insert_axis(weight, -1), 0))
    return terms


@operator("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    image, mode = cast(x, np.float64 if x.dtype == np.float64 else np.float32), mode.removeprefix("bi")

    def border(place: Value, size: Size) -> Value:
        if padding_mode == "reflection":
            low, span = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
            turned = apply("fmod", apply("absolute", place - low), 2 * span)
            place = where(turned > span, 2 * span - turned, turned) + low
        return clip(place, 0, size - 1)

    places = []
    for number, size in enumerate(x.shape[2:]):
        unit = cast(pick(grid, -1, x.rank - 3 - number), image.dtype) + 1
        place = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        places.append(place if padding_mode == "zeros" or mode == "cubic" else border(place, size))
    terms = _corners(image, arange(x.shape[0], x.rank - 1), places, mode, None if padding_mode == "zeros" else border)
    return cast(move_axis(fold(Value.__add__, terms), -1, 1), x.dtype)


@operator("AffineGrid")
def affine_grid(theta: Value, sizes: Value, *, align_corners: int = 0) -> Value:
    space = known_sizes(sizes)[2:]
    matrix = reshape(theta, (theta.shape[0], *[1] * len(space), *theta.shape[1:]))
    result = pick(matrix, -1, len(space))
    for axis, size in enumerate(space):
        steps = 2 * cast(arange(size, len(space) + 2, axis + 1), theta.dtype)
        unit = steps / max(size - 1, 1) - 1 if align_corners else (steps + 1) / size - 1
        result += unit * pick(matrix, -1, len(space) - 1 - axis)
    return result


@operator("RoiAlign", since=16)
def roi_align(
    x: Value,
    rois: Value,
    indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Works on (regions, height, width, samples down, samples across, channels)."""
    centred = coordinate_transformation_mode == "half_pixel"
    corners = reshape(widened(rois) * spatial_scale - 0.5 * centred, (rois.shape[0], 1, 1, 1, 1, 4))
    starts, cells = [pick(corners, -1, 1 - axis) for axis in range(2)], (output_height, output_width)
    spans = [pick(corners, -1, 3 - axis) - start for axis, start in enumerate(starts)]
    sizes = [(span if centred else clip(span, 1)) / count for span, count in zip(spans, cells, strict=True)]
    counts = [
        full(size.shape, sampling_ratio, size.dtype) if sampling_ratio > 0 else apply("ceil", size) for size in sizes
    ]
    most: list[Size] = [sampling_ratio] * 2
    if sampling_ratio <= 0:
        highest = [reduce("maximum", cast(count, np.int32), [0]) for count in counts]
        most = known_sizes(decide(clip(concat(highest, 0), 1))[0])

    places, used, inside = [], full((), True, bool), full((), True, bool)
    for axis, size in enumerate(x.shape[2:]):
        cell, sample = (
            cast(arange(n, 5, at), corners.dtype) for n, at in [(cells[axis], 1 + axis), (most[axis], 3 + axis)]
        )
        place = starts[axis] + cell * sizes[axis] + (sample + 0.5) * sizes[axis] / counts[axis]
        used, inside = used & (sample < counts[axis]), inside & (place >= -1) & (place <= size)
        places.append(clip(place, 0, size - 1))
    images = reshape(checked(indices, x.shape[0]), (rois.shape[0], 1, 1, 1, 1))
    terms = _corners(widened(x), images, places, "linear")
    samples = where(
        insert_axis(inside, -1), fold(lambda a, b: apply("add" if mode == "avg" else "maximum", a, b), terms), 0
    )
    if mode == "avg":
        result = reduce("add", where(insert_axis(used, -1), samples, 0), [3, 4]) / insert_axis(
            clip(counts[0] * counts[1], 1), -1
        )
    else:
        result = reduce("maximum", where(insert_axis(used, -1), samples, -math.inf), [3, 4])
        result = where(result > -math.inf, result, 0)
    return cast(move_axis(pick(pick(result, 3, 0), 3, 0), -1, 1), x.dtype)


operator("RoiAlign", since=10)(partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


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
    (batch, channels, *space), window, positions = x.shape, filters.shape[2:], offset.shape[2:]
    rank, images = len(space), batch * offset_group
    shifts = reshape(widened(offset), (images, *window, rank, *positions))
    places = []
    for axis in range(rank):
        tap, position = (
            arange(window[axis], 1 + 2 * rank, 1 + axis),
            arange(positions[axis], 1 + 2 * rank, 1 + rank + axis),
        )
        regular = (
            tap * (dilations or [1] * rank)[axis]
            + position * (strides or [1] * rank)[axis]
            - (pads or [0] * rank)[axis]
        )
        places.append(pick(shifts, 1 + rank, axis) + cast(regular, shifts.dtype))
    image = reshape(widened(x), (images, channels // offset_group, *space))
    patches = fold(Value.__add__, _corners(image, arange(images, 1 + 2 * rank), places, "linear"))
    if mask:
        patches *= reshape(widened(mask), (*patches.shape[:-1], 1))
    depth = filters.shape[1] * product(window)
    patches = reshape(move_axis(patches, -1, 1), (batch, group, depth, product(positions)))
    result = matmul(reshape(widened(filters), (group, filters.shape[0] // group, depth)), patches)
    result = cast(reshape(result, (batch, filters.shape[0], *positions)), x.dtype)
    return result + per_channel(bias, x.rank) if bias else result
