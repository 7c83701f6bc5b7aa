"""Operators that read an image at given positions, or add patches up into one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback)
def grid_sample(b: AtenBuilder, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    mode_name, padding_name = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return b.GridSample(x, grid, mode=mode_name, padding_mode=padding_name, align_corners=align_corners)


@lowers(aten.col2im)
def col2im(b: AtenBuilder, x: Tensor, sizes: Sequence[Number], kernel: Any, *window: Any) -> Any:
    dilations, pads, strides = (np.broadcast_to(numbers, 2).tolist() for numbers in window)
    columns = b.cast(x, np.int32) if x.dtype == bool else b.widened(x)
    columns = columns if x.rank == 3 else b.Unsqueeze(columns, [0])
    image = b.Col2Im(columns, b.sizes(sizes), b.sizes(kernel), dilations=dilations, pads=pads * 2, strides=strides)
    return image if x.rank == 3 else b.Squeeze(image, [0])
