"""The three transforms behind `torch.fft`, which take their axes one after another, and the sum that ends `istft`."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from lahar.graphs.formats.aten.builder import AtenBuilder, Complex, Tensor
from lahar.graphs.formats.aten.operators.complex.arithmetic import widened
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers_complex
from lahar.graphs.formats.aten.types import Number


def _transformed(b: AtenBuilder, pairs: Any, axes: Sequence[int], inverse: bool = False) -> Any:
    for axis in axes:
        pairs = b.DFT(pairs, None, axis, inverse=int(inverse))
    return pairs


def _normalized(b: AtenBuilder, x: Any, sizes: Sequence[Number], normalization: int, inverse: bool = False) -> Any:
    """PyTorch divides by the number of points to the power of 0, ½ or 1. ONNX's inverse has divided by it already."""
    halves, points = 2 * inverse - normalization, b.widened(prod(sizes))
    factor = b.Sqrt(points) if halves % 2 else points
    return x * factor if halves > 0 else x / factor if halves else x


@lowers_complex(aten._fft_c2c.default)
def complex_to_complex(b: AtenBuilder, z: Complex, dim: Sequence[int], normalization: int, forward: bool) -> Any:
    pairs = _transformed(b, b.pairs(widened(b, z)), [axis % z.real.rank for axis in dim], not forward)
    return b.from_pairs(_normalized(b, pairs, [z.real.shape[axis] for axis in dim], normalization, not forward))


@lowers_complex(aten._fft_r2c.default)
def real_to_complex(b: AtenBuilder, x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Any:
    *others, last = (axis % x.rank for axis in dim)
    pairs = _transformed(b, b.DFT(b.Unsqueeze(b.widened(x), [-1]), None, last, onesided=int(onesided)), others)
    return b.from_pairs(_normalized(b, pairs, [x.shape[axis] for axis in dim], normalization))


@lowers_complex(aten._fft_c2r.default)
def complex_to_real(b: AtenBuilder, z: Complex, dim: Sequence[int], normalization: int, length: Number) -> Any:
    *others, last = (axis % z.real.rank for axis in dim)
    pairs = _transformed(b, b.pairs(widened(b, z)), others, inverse=True)
    x = b.Squeeze(b.DFT(pairs, b.scalar(length), last, inverse=1, onesided=1), [-1])
    return _normalized(b, x, [b.result.shape[axis] for axis in dim], normalization, inverse=True)


@decomposes(aten.unfold_backward.default)
def overlap_add(frames: torch.Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Any:
    """Frames that must be broadcast, as the window of `istft` is, would take PyTorch a scatter for each place."""
    if shape and frames.ndim == len(shape) + 1:
        frames = frames.expand(*(-1 if axis == dim % len(shape) else n for axis, n in enumerate(shape)), -1)
    return torch._decomp.decomposition_table[aten.unfold_backward.default](frames, shape, dim, size, step)
