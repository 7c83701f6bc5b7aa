"""Resize, an axis at a time. Positions are exact fractions, so no rounding picks the wrong neighbour.

Sizes stay symbolic throughout, so one set of kernels serves images of every size.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce as fold
from typing import NamedTuple

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, full, gather, insert_axis, pick, reduce, repeat, reshape
from lahar.graphs.ir.constants import known
from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.sizes import Size, ceil_div, equal, replaced
from lahar.graphs.ir.values import Value, apply, as_value, cast, evaluate, where
from lahar.graphs.operators.arithmetic import clip
from lahar.graphs.operators.float_sizes import PRECISION, Ratio, symbolic_ratios, symbolic_sizes
from lahar.graphs.operators.operands import distinct_axes
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.shapes import as_shape

FLOAT32 = PRECISION["float32"]

_MODES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
        *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
    ),
}


class _Axis(NamedTuple):
    number: int
    size: Size
    wanted: Size
    scale: Ratio


class _Positions(NamedTuple):
    """Output i lies at `floor[i] + rest[i] / unit` in the input."""

    floor: Value
    rest: Value
    unit: Size


def _scaled(number: int, size: Size, scale: Ratio) -> _Axis:
    """The new size is the float32 product, floored, as in onnxruntime."""
    stored = scale.rounded(FLOAT32)
    wanted = size if stored.up == stored.down else stored.times(Ratio(size)).rounded(FLOAT32).floor()
    if wanted >= 1 << 31:
        raise GraphError(f"its scale makes axis {number} longer than any tensor can be")
    if isinstance(stored.up, int) and isinstance(stored.down, int):
        # The simple fraction that the float was most likely meant to be.
        exact = Fraction(stored.up, stored.down)
        simple = exact.limit_denominator(4096)
        scale = Ratio(*(simple if np.float32(simple) == np.float32(exact) else exact).as_integer_ratio())
    elif max(scale) >= 1 << FLOAT32:
        scale = stored
    return _Axis(number, size, wanted, scale)


def _scales(scales: Value | Sequence[float] | None) -> list[Ratio]:
    ratios = symbolic_ratios(scales) if isinstance(scales, Value) else None
    if ratios is None:
        numbers = known(scales).tolist() if isinstance(scales, Value) else scales or ()
        ratios = [Ratio(*Fraction(number if math.isfinite(number) else 0).as_integer_ratio()) for number in numbers]
    if any(ratio.up <= 0 for ratio in ratios):
        raise GraphError("its scales must be positive and finite")
    return ratios


def _axes(
    x: Value, listed: Sequence[int], scales: Value | Sequence[float] | None, sizes: Value | None, policy: str
) -> list[_Axis]:
    if sizes is None or sizes.count == 0:
        return [_scaled(n, x.shape[n], scale) for n, scale in zip(listed, _scales(scales), strict=True)]
    wanted = zip(listed, as_shape(symbolic_sizes(sizes)), strict=True)
    axes = [_Axis(n, x.shape[n], size, Ratio(size, x.shape[n])) for n, size in wanted]
    if policy == "stretch":
        return axes
    up, down = axes[0].scale
    for _, _, _, other in axes:
        if (other.up * down < up * other.down) == (policy == "not_larger"):
            up, down = other
    return [_Axis(n, size, (2 * up * size + down) // (2 * down), Ratio(up, down)) for n, size, _, _ in axes]


def _line(mode: str, axis: _Axis) -> tuple[Size, Size, Size]:
    """(a, b, d), such that output i lies at (a * i + b) / d in the input."""
    _, size, wanted, (up, down) = axis
    if mode == "asymmetric":
        return down, 0, up
    if mode == "tf_half_pixel_for_nn":
        return 2 * down, down, 2 * up
    if mode == "half_pixel_symmetric":
        return 2 * down, down - up + size * up - wanted * down, 2 * up
    if mode == "half_pixel" or (mode == "pytorch_half_pixel" and wanted > 1):
        return 2 * down, down - up, 2 * up
    return (size - 1, 0, wanted - 1) if wanted > 1 else (0, 0, 1)


def _exact_positions(mode: str, axis: _Axis) -> _Positions:
    a, b, d = _line(mode, axis)
    wide = a * axis.wanted + max(b, -b) + 2 * d * axis.size >= 1 << 30
    position = cast(arange(axis.wanted), np.int64 if wide else np.int32) * a + b
    rest = apply("fmod", position, d)
    rest = where(rest < 0, rest + d, rest)
    return _Positions(cast((position - rest) / d, np.int32), rest, d)


def _cropped_positions(axis: _Axis, start: Value, end: Value) -> tuple[_Positions, Value]:
    """The positions in a crop, and which are outside the input. The corners are data, so these are floats."""
    last = axis.size - 1
    if axis.wanted > 1:
        position = start * last + cast(arange(axis.wanted), start.dtype) * (end - start) * last / (axis.wanted - 1)
    else:
        position = full([axis.wanted], 0.5 * (start + end) * last, start.dtype)
    inside = (position >= 0) & (position <= last)
    position = where(inside, position, 0)
    floor = apply("floor", position)
    return _Positions(cast(floor, np.int32), position - floor, 1), inside


def _repeats(transformation: str, mode: str, axis: _Axis) -> int | None:
    """How many times each element is repeated, if that is all that taking the nearest does."""
    times, down = axis.scale
    if not isinstance(times, int) or down != 1 or axis.wanted != times * axis.size:
        return None
    from_corner = transformation == "asymmetric" and mode in ("floor", "opset_10")
    return times if from_corner or (transformation == "half_pixel" and mode.startswith("round")) else None


def _nearest(x: Value, axis: _Axis, positions: _Positions, mode: str) -> Value:
    floor, rest, unit = positions
    if mode == "opset_10":
        mode = "ceil" if axis.scale.up < axis.scale.down else "floor"
    later = {"ceil": rest > 0, "round_prefer_floor": 2 * rest > unit, "round_prefer_ceil": 2 * rest >= unit}
    return gather(x, floor if mode == "floor" else floor + cast(later[mode], np.int32), axis.number)


def cubic_weight(distance: Value, a: float) -> Value:
    t = apply("absolute", distance)
    return where(t < 1, ((a + 2) * t - (a + 3)) * t * t + 1, where(t < 2, a * (((t - 5) * t + 8) * t - 4), 0))


class _Filter(NamedTuple):
    cubic_a: float | None
    """None for a linear filter."""
    antialias: bool
    exclude_outside: bool

    def interpolate(self, x: Value, axis: _Axis, positions: _Positions) -> Value:
        number, along = axis.number, replaced((1,) * x.rank, axis.number, axis.wanted)
        reach = 1 if self.cubic_a is None else 2
        if self.antialias and axis.scale.up < axis.scale.down:
            # The filter widens as the image shrinks, so its taps are an axis to reduce over.
            wide = ceil_div(reach * axis.scale.down, axis.scale.up)
            taps = arange(2 * wide, 2, 1) + 1 - wide
            columns = _Positions(insert_axis(positions.floor, 1), insert_axis(positions.rest, 1), positions.unit)
            weights = self._weight(axis, columns, taps, x.dtype, axis.scale)
            weights = reshape(weights / reduce("add", weights, [1]), replaced(along, number, axis.wanted, 2 * wide))
            shares = where(apply("equal", weights, 0), 0, gather(x, columns.floor + taps, number) * weights)
            return pick(reduce("add", shares, [number + 1]), number + 1, 0)
        each = {
            tap: self._weight(axis, positions, full((), tap, np.int32), x.dtype, Ratio(1))
            for tap in range(1 - reach, 1 + reach)
        }
        total = fold(Value.__add__, each.values())
        terms = [gather(x, positions.floor + tap, number) * reshape(w / total, along) for tap, w in each.items()]
        return fold(Value.__add__, terms)

    def _weight(self, axis: _Axis, positions: _Positions, tap: Value, dtype: DType, squeeze: Ratio) -> Value:
        distance = cast(tap, dtype) - cast(positions.rest, dtype) / positions.unit
        distance = distance if squeeze == (1, 1) else distance * squeeze.up / squeeze.down
        if self.cubic_a is None:
            weight = clip(1 - apply("absolute", distance), 0)
        else:
            weight = cubic_weight(distance, self.cubic_a)
        source = positions.floor + tap
        return where((source < 0) | (source >= axis.size), 0, weight) if self.exclude_outside else weight


@operator("Resize", since=11, choices=_MODES)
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
    listed = distinct_axes(x.rank, axes or range(x.rank))
    targets = _axes(x, listed, scales, sizes, keep_aspect_ratio_policy)
    wanted = {axis.number: axis.wanted for axis in targets}
    if 0 in wanted.values():
        return full((wanted.get(number, size) for number, size in enumerate(x.shape)), 0, x.dtype)
    if any(equal(axis.size, 0) and axis.wanted > 0 for axis in targets):
        raise GraphError("an empty axis cannot be resized to a longer one")
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    if not cropping and coordinate_transformation_mode != "tf_half_pixel_for_nn":
        targets = [axis for axis in targets if not equal(*axis.scale)]
    if cropping and (roi is None or roi.rank != 1 or not equal(roi.count, 2 * len(listed))):
        raise GraphError(f"to crop, it needs a roi of {2 * len(listed)} numbers")

    interpolation = _Filter(cubic_coeff_a if mode == "cubic" else None, bool(antialias), bool(exclude_outside))
    working = x.dtype if mode == "nearest" or not targets else np.promote_types(x.dtype, np.float32)
    result, inside = cast(x, working), []
    # Axes that shrink go first, so that nothing in between is larger than both the input and the output.
    for axis in sorted(targets, key=lambda axis: axis.scale.up > axis.scale.down):
        if cropping and roi is not None:
            corners = [pick(roi, 0, listed.index(axis.number) + side) for side in (0, len(listed))]
            if all(corner.folded for corner in corners) and _is_whole(axis, *corners):
                continue
            positions, within = _cropped_positions(axis, *map(widened, corners))
            inside.append(reshape(within, replaced((1,) * x.rank, axis.number, axis.wanted)))
        elif mode == "nearest" and (times := _repeats(coordinate_transformation_mode, nearest_mode, axis)):
            result = repeat(result, axis.number, times)
            continue
        else:
            positions = _exact_positions(coordinate_transformation_mode, axis)
        if mode == "nearest":
            result = _nearest(result, axis, positions, nearest_mode)
        else:
            result = interpolation.interpolate(result, axis, positions)
    if inside:
        result = where(fold(Value.__and__, inside), result, as_value(extrapolation_value, working))
    if working != x.dtype and x.dtype.kind != "f":
        result = clip(apply("rint", result), int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max))
    return cast(result, x.dtype)


def _is_whole(axis: _Axis, start: Value, end: Value) -> bool:
    """Whether a crop leaves an axis as it is, as it usually does the batch and the channels."""
    return (evaluate(start).item(), evaluate(end).item()) == (0, 1) and equal(axis.wanted, axis.size)


@operator("Resize", since=10, choices=_MODES)
@operator("Upsample", choices=_MODES)
def upsample(x: Value, scales: Value | Sequence[float], *, mode: str = "nearest") -> Value:
    """These opsets do not say which neighbour is nearest. onnxruntime rounds up where an axis shrinks, else down."""
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="opset_10")
