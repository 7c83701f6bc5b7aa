"""`interpolate`. It is ONNX's Resize where that samples at PyTorch's positions, and otherwise gathers its own taps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import pi
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch._C import DispatchKey

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number, number_of


class _Axis(NamedTuple):
    number: int
    size: Number
    count: Number
    """The size that it is given."""
    scale: float | None
    """The caller's factor, unless that is just `count / size`."""


def _axes(b: AtenBuilder, x: Tensor, scales: Sequence[Any]) -> list[_Axis]:
    """One overload takes a list of scales, and the other takes them one by one."""
    listed = [*(scales[0] if scales and isinstance(scales[0], Sequence) else scales), *[None] * 3]
    return [
        _Axis(number, size, count, scale if scale and sympy.Rational(scale) * size != count else None)
        for number, (size, count, scale) in enumerate(zip(x.shape[2:], b.result.shape[2:], listed, strict=False), 2)
    ]


def _resized(b: AtenBuilder, x: Any, axes: Sequence[_Axis], **attributes: Any) -> Any:
    return b.Resize(x, sizes=b.sizes(axis.count for axis in axes), axes=[axis.number for axis in axes], **attributes)


def _quotient(b: AtenBuilder, up: Number, down: Number) -> Any:
    """The float32 nearest to a ratio of sizes. A GPU's division may be an ulp off, which would pick other pixels."""
    scaled, divisor = b.cast(b.cast(up, np.float32) * 2.0**38, np.int64), b.scalar(down)
    return b.cast(2 * (scaled / divisor) + b.Sign(b.Mod(scaled, divisor)), np.float32) * 2.0**-39


def _nearest(centred: bool, b: AtenBuilder, x: Tensor, counts: Any, *scales: Any) -> Any:
    axes = _axes(b, x, scales)
    if all(axis.scale is None and _only_repeats(axis) for axis in axes):
        return _resized(b, x, axes, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    result = x
    for number, size, count, scale in axes:
        step = ratio = _quotient(b, size, count)
        if scale:
            ignores_scale = not centred and _is_vectorized(b, x) & (sympy.Eq(count, size) | sympy.Eq(count, 2 * size))
            step = b.Where(b.scalar(ignores_scale), ratio, 1 / scale)
        places = b.cast((b.cast(b.arange(count), np.float32) + centred / 2) * step, np.int64)
        result = b.Gather(result, b.Min(places, b.scalar(size - 1)), axis=number)
    return result


def _only_repeats(axis: _Axis) -> bool:
    """PyTorch multiplies by the factor's reciprocal in float32. If that was rounded down, it may fall a pixel short."""
    factor = sympy.sympify(axis.count) / axis.size
    return bool(factor.is_Integer) and float(np.float32(1 / int(factor))) * int(factor) >= 1


def _is_vectorized(b: AtenBuilder, x: Tensor) -> Any:
    """Whether PyTorch takes its kernel for channels-last tensors, which has a shortcut for the sizes 1× and 2×."""
    is_channels_last = sympy.And(x.rank > 3 and number_of(x.fake.stride(1)) == 1, x.shape[1] > 3)
    return sympy.Or(is_channels_last, x.rank == 4 and sum(b.result.shape[2:]) <= 128)


def _triangle(b: AtenBuilder, distance: Any) -> Any:
    return b.Max(1 - distance, 0)


def _cubic(a: float, b: AtenBuilder, t: Any) -> Any:
    return b.Where(t < 1, ((a + 2) * t - (a + 3)) * t * t + 1, b.Where(t < 2, a * (((t - 5) * t + 8) * t - 4), 0))


def _lanczos(b: AtenBuilder, distance: Any) -> Any:
    angle = distance * pi
    return b.Where(distance == 0, 1, b.Where(distance < 3, 3 * b.Sin(angle) * b.Sin(angle / 3) / (angle * angle), 0))


@dataclass(frozen=True)
class _Filter:
    weight: Callable[[AtenBuilder, Any], Any]
    """Of a tap at some distance."""
    reach: int
    as_resize: dict[str, Any] | None
    antialias: bool = False

    def __call__(self, b: AtenBuilder, x: Tensor, counts: Any, align_corners: bool, *scales: Any) -> Any:
        if not x.fake.is_floating_point():
            raise UnsupportedError("it interpolates integers, which PyTorch does in fixed point")
        axes = _axes(b, x, scales)
        if self.as_resize and (not self.antialias if align_corners else not any(axis.scale for axis in axes)):
            return _resized(
                b,
                x,
                axes,
                coordinate_transformation_mode="align_corners" if align_corners else "half_pixel",
                antialias=self.antialias,
                exclude_outside=self.antialias,
                **self.as_resize,
            )
        result = b.widened(x)
        for axis in reversed(axes):
            step = self._step(b, axis, align_corners)
            centres = (b.widened(b.arange(axis.count, 1)) + 0.5) * step
            places, weights = (self._wide_taps if self.antialias else self._taps)(b, axis, centres, step)
            weights = b.Unsqueeze(weights, list(range(2, x.rank - axis.number + 1)))
            cells = b.Gather(result, b.Clip(places, 0, b.scalar(axis.size - 1)), axis=axis.number)
            result = b.ReduceSum(b.Where(weights == 0, 0, cells * weights), [axis.number + 1], keepdims=0)
        return result

    def _step(self, b: AtenBuilder, axis: _Axis, align_corners: bool) -> Any:
        """How far apart the results are, in the input."""
        size, count = b.widened(axis.size), b.widened(axis.count)
        if align_corners:
            step = b.Where(count > 1, (size - 1) / b.Max(count - 1, 1), 0)
        else:
            step = b.widened(1 / axis.scale) if axis.scale else size / count
        return b.Where(size == count, 1, step) if self.antialias or self.reach == 1 else step

    def _taps(self, b: AtenBuilder, axis: _Axis, centres: Any, step: Any) -> tuple[Any, Any]:
        """Each result's places and weights. A place outside the input stands for the edge."""
        places = b.cast(b.Floor(centres - 0.5), np.int64) + np.arange(1 - self.reach, 1 + self.reach)
        return places, self.weight(b, abs(b.widened(places) - (centres - 0.5)))

    def _wide_taps(self, b: AtenBuilder, axis: _Axis, centres: Any, step: Any) -> tuple[Any, Any]:
        """The filter widens as the image shrinks, and leaves out what is past the edge."""
        width = b.Max(step, 1)
        first, end = (b.cast(centres + side * self.reach * width + 0.5, np.int64) for side in (-1, 1))
        bound = b.scalar(axis.size) / b.Max(b.scalar(axis.count - 1), 1)  # Within 1 of the step, whatever gave that.
        places = b.Max(first, 0) + b.arange(2 * self.reach * (bound + 1) + 1)
        weights = self.weight(b, abs(b.widened(places) - centres + 0.5) / width)
        weights = b.Where(places < b.Min(end, b.scalar(axis.size)), weights, 0)
        total = b.ReduceSum(weights, [1])
        return places, weights / b.Where(total == 0, 1, total)


_LINEAR = _Filter(_triangle, 1, {"mode": "linear"})
_UPSAMPLINGS: dict[str, Callable[..., Any]] = {
    **{f"upsample_nearest{rank}d": partial(_nearest, False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, True) for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _LINEAR),
    "upsample_bicubic2d": _Filter(partial(_cubic, -0.75), 2, {"mode": "cubic"}),
    "_upsample_bilinear2d_aa": replace(_LINEAR, antialias=True),
    "_upsample_bicubic2d_aa": _Filter(partial(_cubic, -0.5), 2, {"mode": "cubic", "cubic_coeff_a": -0.5}, True),
    "_upsample_lanczos2d_aa": _Filter(_lanczos, 3, None, True),
}
_OPERATORS = {getattr(aten, name): lowering for name, lowering in _UPSAMPLINGS.items() if hasattr(aten, name)}
for _operator, _lowering in _OPERATORS.items():
    lowers(_operator)(_lowering)


@contextmanager
def upsamplings_kept_whole() -> Iterator[None]:
    """While it traces, PyTorch's dispatcher breaks these operators down before any table of decompositions is asked."""
    keys = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
    originals = {overload: dict(overload.py_kernels) for x in _OPERATORS for overload in (x.default, x.vec)}

    def install(overload: Any, kernels: dict[Any, Any]) -> None:
        overload.py_kernels.clear()
        overload.py_kernels.update(kernels)
        overload._dispatch_cache.clear()

    try:
        for x in _OPERATORS:
            install(x.default, {key: kernel for key, kernel in originals[x.default].items() if key not in keys})
            install(x.vec, originals[x.vec] | dict.fromkeys(keys, partial(_with_sizes, x.default)))
        yield
    finally:
        for overload, kernels in originals.items():
            install(overload, kernels)


def _with_sizes(operator: Any, x: torch.Tensor, counts: Any, *rest: Any) -> Any:
    """Turns a call that may give only scale factors into one of the overload that takes the result's sizes."""
    *align_corners, scales = rest
    counts = torch._decomp.decompositions.upsample_compute_output_size(x.shape, counts, scales)
    return operator(x, counts, *align_corners, *scales or ())
