"""Resize, an axis at a time. Positions are exact fractions, so no rounding picks the wrong neighbour."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from lahar.graphs.arrays import arange, axis_of, gather, replaced, reshape
from lahar.graphs.errors import GraphError
from lahar.graphs.facts import known, known_sizes
from lahar.graphs.operators.arithmetic import clip
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.shapes import as_shape
from lahar.graphs.sizes import Size, equal
from lahar.graphs.values import Value, apply, as_value, cast, where


class _Scale(NamedTuple):
    up: Size
    down: Size


def _fraction(number: float) -> Fraction:
    """The simple fraction that a float32 was most likely meant to be."""
    simple = Fraction(number).limit_denominator(4096)
    return simple if np.float32(simple) == np.float32(number) else Fraction(number)


def _line(mode: str, size: Size, wanted: Size, scale: _Scale, roi: Sequence[Fraction]) -> tuple[Size, Size, Size]:
    """(a, b, d), such that output i lies at (a * i + b) / d in the input."""
    up, down = scale
    if mode == "asymmetric":
        return down, 0, up
    if mode == "tf_half_pixel_for_nn":
        return 2 * down, down, 2 * up
    if mode == "half_pixel_symmetric":
        return 2 * down, down - up + size * up - wanted * down, 2 * up
    if mode == "half_pixel" or (mode == "pytorch_half_pixel" and wanted > 1):
        return 2 * down, down - up, 2 * up
    if mode == "tf_crop_and_resize":
        unit = math.lcm(*(end.denominator for end in roi))
        start, end = (int(end * unit) * (size - 1) for end in roi)
        return (end - start, start * (wanted - 1), unit * (wanted - 1)) if wanted > 1 else (0, start + end, 2 * unit)
    if mode not in ("align_corners", "pytorch_half_pixel"):
        raise GraphError(f"there is no coordinate_transformation_mode {mode!r}")
    return (size - 1, 0, wanted - 1) if wanted > 1 else (0, 0, 1)


def cubic_weight(distance: Value, a: float) -> Value:
    t = apply("absolute", distance)
    return where(t < 1, ((a + 2) * t - (a + 3)) * t * t + 1, where(t < 2, a * (((t - 5) * t + 8) * t - 4), 0))


def _sizes(
    x: Value, axes: Sequence[int], scales: Value | Sequence[float] | None, sizes: Value | None, policy: str
) -> list[tuple[Size, _Scale]]:
    if sizes is None or sizes.count == 0:
        factors = [_fraction(f) for f in (known(scales).tolist() if isinstance(scales, Value) else scales or ())]
        if min(factors) <= 0:
            raise GraphError("its scales must be positive")
        ratios = [_Scale(factor.numerator, factor.denominator) for factor in factors]
        return [(x.shape[axis] * up // down, _Scale(up, down)) for axis, (up, down) in zip(axes, ratios, strict=True)]
    pairs = list(zip(as_shape(known_sizes(sizes)), (x.shape[axis] for axis in axes), strict=True))
    if policy == "stretch":
        return [(wanted, _Scale(wanted, size)) for wanted, size in pairs]
    ratio = (min if policy == "not_larger" else max)(Fraction(int(wanted), int(size)) for wanted, size in pairs)
    return [(math.floor(ratio * int(size) + 0.5), _Scale(ratio.numerator, ratio.denominator)) for _, size in pairs]


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | Sequence[float] | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    listed = [axis_of(x.rank, axis) for axis in axes or range(x.rank)]
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    ends = [_fraction(end) for end in known(roi).tolist()] if cropping and roi else []
    targets = _sizes(x, listed, scales, sizes, keep_aspect_ratio_policy)
    result = x if mode == "nearest" or x.dtype.name == "float64" else cast(x, np.float32)
    outside = []
    for number, (axis, (wanted, scale)) in enumerate(zip(listed, targets, strict=True)):
        size, along = x.shape[axis], replaced((1,) * x.rank, axis, wanted)
        if not cropping and coordinate_transformation_mode != "tf_half_pixel_for_nn" and equal(*scale):
            continue
        a, b, d = _line(coordinate_transformation_mode, size, wanted, scale, ends[number :: len(listed)])
        wide = max(a, -a) * wanted + max(b, -b) + 2 * d * size >= 1 << 30
        position = cast(arange(wanted), np.int64 if wide else np.int32) * a + b
        if cropping:
            outside.append(reshape((position < 0) | (position > (size - 1) * d), along))
        rest = apply("fmod", position, d)
        rest = where(rest < 0, rest + d, rest)
        floor = cast((position - rest) / d, np.int32)
        if mode == "nearest":
            later = {
                "floor": rest < 0,
                "ceil": rest > 0,
                "round_prefer_floor": 2 * rest > d,
                "round_prefer_ceil": 2 * rest >= d,
            }
            result = gather(result, floor + cast(later[nearest_mode], np.int32), axis)
            continue

        squeeze = min(int(scale.up) / int(scale.down), 1) if antialias else 1
        reach, fraction = math.ceil((2 if mode == "cubic" else 1) / squeeze), cast(rest, result.dtype) / d
        weights = {}
        for tap in range(1 - reach, 1 + reach):
            distance = (tap - fraction) * squeeze
            weight = (
                cubic_weight(distance, cubic_coeff_a) if mode == "cubic" else clip(1 - apply("absolute", distance), 0)
            )
            weights[tap] = where((floor + tap < 0) | (floor + tap >= size), 0, weight) if exclude_outside else weight
        total = reduce(Value.__add__, weights.values())
        terms = [gather(result, floor + tap, axis) * reshape(weight / total, along) for tap, weight in weights.items()]
        result = reduce(Value.__add__, terms)
    if outside:
        result = where(reduce(Value.__or__, outside), as_value(extrapolation_value, result.dtype), result)
    if result.dtype != x.dtype and x.dtype.kind != "f":
        result = clip(apply("rint", result), int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max))
    return cast(result, x.dtype)


@operator("Resize", since=10)
@operator("Upsample")
def upsample(x: Value, scales: Value | Sequence[float], *, mode: str = "nearest") -> Value:
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
