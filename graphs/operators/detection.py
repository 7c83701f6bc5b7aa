"""The operators of object detectors: NonMaxSuppression and RoiAlign."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    argsort,
    concat,
    full,
    gather,
    insert_axis,
    merge_axes,
    move_axis,
    narrow,
    pad,
    pick,
    reduce,
    reshape,
    scan,
    split_axis,
)
from lahar.graphs.ir.constants import fail_if, known_sizes, read_back
from lahar.graphs.ir.primitives import RoiPool, Suppress
from lahar.graphs.ir.sizes import Size, ceil_div, equal
from lahar.graphs.ir.values import Value, apply, cast, constant, describe, make, where
from lahar.graphs.operators.arithmetic import clip, logical_not
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.operands import expect, expect_single
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.sampling import channels_last
from lahar.graphs.operators.selection import counted_places

FEWEST = 64
"""An attempt at suppression costs two read-backs, so it is not worth making for fewer boxes than this."""

GROWTH = 8
"""Each attempt takes about this many times the candidates of the one before."""

WORTH_CUTTING = 16
"""A class with fewer times the boxes asked for is taken whole. A cutoff would save less than a second attempt costs."""

MOST_SAMPLES = 1 << 26
"""In one cell of a region."""

_ROI_MODES = {"mode": ("avg", "max"), "coordinate_transformation_mode": ("half_pixel", "output_half_pixel")}


def _scalars(*values: Value) -> Value:
    return concat([reshape(cast(x, np.int32), [1]) for x in values], 0)


def _cutoff(scores: Value, least: Size) -> Value:
    """For each row, a score that at least `least` reach, and typically about six times as many.

    The row is dealt into that many hands, and the cutoff is the lowest of their maxima, which takes no sort.
    """
    rounds = ceil_div(scores.shape[1], least)
    hands = split_axis(pad(scores, [(0, rounds * least - scores.shape[1])], -math.inf), 1, rounds, least)
    return pick(reduce("minimum", reduce("maximum", hands, [1]), [2]), 2, 0)


def _corners(boxes: Value, centred: bool) -> Value:
    """As (low, low, high, high). A negative size around a centre is left so, and such a box overlaps nothing."""
    first, second = narrow(boxes, 1, 0, 2), narrow(boxes, 1, 2, 2)
    if centred:
        return concat([first - second * 0.5, first + second * 0.5], 1)
    return concat([apply("minimum", first, second), apply("maximum", first, second)], 1)


class _Candidates(NamedTuple):
    """The boxes that one attempt looks at. A row is one class of one image."""

    places: Value
    """Their flat positions in the scores, by row and then best first."""
    starts: Value
    """Where each row's begin, and where the last row's end."""
    longest: Size
    """The most that one row has."""
    incomplete: Value
    """For each row, 1 if it has eligible boxes that are no candidates."""


def _candidates(scores: Value, threshold: Value | None, least: Size) -> _Candidates:
    """The boxes above the threshold, or only the best in a row that has many. How many they are is read back."""
    rows, count = scores.shape

    def eligible() -> Value:
        """Each reader gets a value of its own, which fusion inlines. One that two steps shared would be stored."""
        return full(scores.shape, True, bool) if threshold is None else scores > threshold

    chosen, everything = eligible(), least * WORTH_CUTTING >= count
    totals = full([rows, 1], count, np.int32) if threshold is None else reduce("add", cast(eligible(), np.int32), [1])
    if not everything:
        chosen &= logical_not(scores < where(totals > least * WORTH_CUTTING, _cutoff(scores, least), -math.inf))
    running = scan("add", cast(reshape(chosen, [scores.count]), np.int32), 0)
    starts = pad(pick(reshape(running, (rows, count)), 1, count - 1), [(1, 0)])
    lengths = narrow(starts, 0, 1, rows) - narrow(starts, 0, 0, rows)
    incomplete = full([rows], 0, np.int32) if everything else cast(lengths < pick(totals, 1, 0), np.int32)
    longest = reduce("maximum", lengths, [0])
    sizes, running, starts, incomplete = read_back(
        _scalars(pick(starts, 0, rows), longest), running, starts, incomplete
    )
    total, most = known_sizes(sizes)
    places = counted_places(running, total)
    places = gather(places, argsort(gather(reshape(scores, [scores.count]), places, 0), descending=True), 0)
    return _Candidates(places if rows == 1 else gather(places, argsort(places / count), 0), starts, most, incomplete)


def _suppressed(candidates: _Candidates, corners: Value, wanted: Size, limit: Value) -> Value | None:
    """The flat positions of the boxes that stay, or None if a row is short of boxes and has more to look at."""
    places, starts, longest, incomplete = candidates
    total, rows = places.shape[0], starts.shape[0] - 1
    result = make(Suppress(min(wanted, longest), longest), [full([total + rows], 0, np.int32), corners, starts, limit])
    kept, counts = narrow(result, 0, 0, total), narrow(result, 0, total, rows)
    short = reduce("maximum", where(counts < wanted, incomplete, 0), [0])
    running = scan("add", cast(kept > 0, np.int32), 0)
    sizes, running, places = read_back(
        _scalars(pick(running, 0, total - 1), short), running, gather(places, kept - 1, 0)
    )
    selected, again = known_sizes(sizes)
    return gather(places, counted_places(running, selected), 0) if equal(again, 0) else None


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Sorts only the best candidates of each class, and tries again with more if those leave a class short."""
    expect("scores", scores, [None] * 3)
    batch, classes, count = scores.shape
    expect("boxes", boxes, (batch, count, 4))
    expect_single("max_output_boxes_per_class", most)
    limit = constant(0, np.float32) if iou_threshold is None else cast(reshape(iou_threshold, ()), np.float32)
    fail_if(logical_not((limit >= 0) & (limit <= 1)), "its iou_threshold must be from 0 to 1")
    wanted = 0 if most is None else min(known_sizes(most)[0], count)
    if wanted <= 0 or equal(scores.count, 0):
        return full((0, 3), 0, np.int64)

    scores, boxes = merge_axes(widened(scores), 0, 2), merge_axes(cast(boxes, np.float32), 0, 2)
    threshold = None if score_threshold is None else cast(reshape(score_threshold, ()), scores.dtype)
    least, places = 2 * max(wanted, FEWEST) + 1, None  # It is odd, so that a grid of anchors is dealt evenly.
    while places is None:
        candidates = _candidates(scores, threshold, least)
        if equal(candidates.places.shape[0], 0):
            return full((0, 3), 0, np.int64)
        numbers = candidates.places / (classes * count) * count + apply("fmod", candidates.places, count)
        corners = _corners(gather(boxes, numbers, 0), bool(center_point_box))
        places, least = _suppressed(candidates, corners, wanted, limit), least * GROWTH + 1

    places = insert_axis(places, 1)
    columns = [places / (classes * count), apply("fmod", places / count, classes), apply("fmod", places, count)]
    return cast(concat(columns, 1), np.int64)


@operator("RoiAlign", since=16, choices=_ROI_MODES)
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
    (regions,), cells = indices.shape, (output_height, output_width)
    if x.rank != 4 or rois.rank != 2 or not all(map(equal, rois.shape, (regions, 4))) or min(cells) < 1:
        raise GraphError(f"regions {describe(rois.shape)} of {cells} cells do not fit {describe(x.shape)}")
    if equal(regions, 0) or equal(x.count, 0):
        return full((regions, x.shape[1], *cells), 0, x.dtype)
    image, centred = widened(x), coordinate_transformation_mode == "half_pixel"
    corners = cast(rois, image.dtype) * spatial_scale - 0.5 * centred
    starts, ends = narrow(corners, 1, 1, 2, -1), narrow(corners, 1, 3, 2, -1)  # From (x, y) to (y, x).
    sizes = (ends - starts if centred else clip(ends - starts, 1)) / constant(cells, image.dtype)
    counts = full(sizes.shape, sampling_ratio, image.dtype) if sampling_ratio > 0 else clip(apply("ceil", sizes), 0)
    samples = pick(counts, 1, 0) * pick(counts, 1, 1)

    most: Size = sampling_ratio**2
    typical = most
    if sampling_ratio <= 0:
        bounded = where(samples <= MOST_SAMPLES, samples, MOST_SAMPLES + 1024)
        fail_if(bounded > MOST_SAMPLES, f"a region is not finite, or has more than {MOST_SAMPLES:,} samples in a cell")
        measures = _scalars(reduce("maximum", bounded, [0]), reduce("add", bounded, [0]) / regions)
        most, typical = (size + 1 for size in known_sizes(read_back(measures)[0]))

    table = concat([insert_axis(field, 1) for field in (starts, sizes, counts)], 1)
    pool = RoiPool(cells, {"avg": "add", "max": "maximum"}[mode], most, typical)
    pooled = move_axis(make(pool, [channels_last(image), checked(indices, x.shape[0], from_end=False), table]), -1, 1)
    samples = reshape(samples, (regions, 1, 1, 1))
    return cast(where(samples > 0, pooled / samples if mode == "avg" else pooled, 0), x.dtype)


operator("RoiAlign", since=10, choices=_ROI_MODES)(
    partial(roi_align, coordinate_transformation_mode="output_half_pixel")
)
