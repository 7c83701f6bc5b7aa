"""Operators that read an image at given positions, or add patches up into one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(b: AtenBuilder, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """A coordinate that is not finite gives NaN, zero or a pixel at the edge, as in PyTorch's kernels for the CPU."""
    kind, outside = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    places, nan_unless_finite = grid, grid * 0
    if outside != "zeros":
        places = b.Where(b.IsNaN(grid if outside == "border" else nan_unless_finite), -1 if x.rank == 4 else 1, grid)
    result = b.GridSample(x, places, mode=kind, padding_mode=outside, align_corners=align_corners)
    if kind == "cubic" or (x.rank, kind, outside) == (4, "linear", "zeros"):
        return result + b.Unsqueeze(b.ReduceSum(nan_unless_finite, [-1], keepdims=0), [1])
    return result


@lowers(aten.col2im)
def col2im(b: AtenBuilder, x: Tensor, sizes: Sequence[Number], kernel: Any, *window: Any) -> Any:
    dilations, pads, strides = (np.broadcast_to(numbers, 2).tolist() for numbers in window)
    columns = b.cast(x, np.int32) if x.dtype == bool else b.widened(x)
    columns = columns if x.rank == 3 else b.Unsqueeze(columns, [0])
    image = b.Col2Im(columns, b.sizes(sizes), b.sizes(kernel), dilations=dilations, pads=pads * 2, strides=strides)
    return image if x.rank == 3 else b.Squeeze(image, [0])
