"""Lowers a 3×3 convolution by Winograd's method, where that costs less than the implicit GEMM.

F(4×4, 3×3) does a quarter of the multiplications, but its weights are four times as large, and it moves the image
through memory twice more. F(2×2, 3×3) lies in between. fp16 convolutions are left alone. So are quantised
ones, whose weights should stay small, unless the transformed weights would be smaller than the transformed image.

The plain filters are kept too. The output transform sums directly whatever a NaN or a huge input would have spoilt.
"""

import numpy as np

from lahar.graphs.ir.arrays import copy, matmul, move_axis, reshape, transpose
from lahar.graphs.ir.assumptions import assumable
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Convolution, Pad, WinogradInput, WinogradOutput
from lahar.graphs.ir.primitives.winograd import matrices
from lahar.graphs.ir.sizes import Size, ceil_div, product, traced_value
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, constant, make
from lahar.graphs.passes.im2col import channels_last
from lahar.graphs.passes.quantized.weights import is_quantized
from lahar.graphs.passes.rewrite import Context

FEWEST_CHANNELS = 16
"""With fewer channels, the transforms take longer than all the multiplications."""

MOST_CHANNELS = 2048
"""With more channels, the direct sums of one tile would pass Mesa 22's limit on a kernel's loops."""

LARGEST_WEIGHT = 2.0**40

TOLERATED_SLOWDOWN = 2
"""An image of a new size is compiled anew if a convolution would cost this many times what the best tile does."""


def use_winograd(value: Value, context: Context) -> Value | None:
    target = context.target
    if value.primitive != Convolution((1, 1), (1, 1), 1) or value.dtype != np.float32 or target.precision != "fp32":
        return None
    (x, filters), (batch, outputs, height, width) = value.inputs, value.shape
    if not (target.runs_kernels and filters.folded and filters.shape[2:] == (3, 3)):
        return None
    channels = int(filters.shape[1])
    if min(channels, outputs) < FEWEST_CHANNELS or channels > MOST_CHANNELS:
        return None
    if is_quantized(filters) and ceil_div(height, 4) * ceil_div(width, 4) < max(channels, outputs):
        return None
    tile = _cheapest({tile: _cost(tile, height, width, channels, int(outputs), target) for tile in (1, 2, 4)})
    if tile == 1 or not _fits_bindings(value, tile, target) or not _is_moderate(filters):
        return None

    whole = (batch, channels, ceil_div(height, tile) * tile + 2, ceil_div(width, tile) * tile + 2)
    padding = Pad((0,) * x.rank, 0)
    if isinstance(x.primitive, Pad) and x.primitive.fill == 0 and x.inputs[0].shape[:2] == x.shape[:2]:
        padding, x = x.primitive, x.inputs[0]
    x = channels_last(x)
    # Each transform pads for itself, since a Pad with two readers would be stored.
    image, same_image = (move_axis(x if x.shape == whole else make(padding, [x], whole), 1, -1) for _ in range(2))
    patches = make(WinogradInput(tile), [image])
    points, *tiles, _ = patches.shape
    transform = constant(np.kron(*[matrices(tile).filters] * 2), np.float32)
    taps = reshape(transpose(filters, (2, 3, 1, 0)), (9, channels * outputs))
    weights = copy(reshape(matmul(transform, taps), (points, channels, outputs)))
    products = reshape(matmul(reshape(patches, (points, product(tiles), channels)), weights), (points, *tiles, outputs))
    inputs = [products, same_image, copy(move_axis(filters, 0, -1))]
    return move_axis(make(WinogradOutput(tile), inputs, (batch, height, width, outputs)), -1, 1)


@assumable
def _is_moderate(filters: Array) -> bool:
    return bool(filters.min() > -LARGEST_WEIGHT and filters.max() < LARGEST_WEIGHT)


def _fits_bindings(convolution: Value, tile: int, target: Target) -> bool:
    """Whether the tensors fit. A transform reaches all over its patches or products, through the spare bindings."""
    (batch, outputs, height, width), filters = convolution.shape, convolution.inputs[1]
    rows = (tile + 2) ** 2 * batch * ceil_div(height, tile) * ceil_div(width, tile)
    widest = ceil_div(max(outputs, filters.shape[1]), 16) * 16
    return 4 * filters.count <= target.binding_bytes and 4 * rows * widest <= target.tensor_bytes


def _cheapest(costs: dict[int, Size]) -> int:
    """Returns the best tile for this image. The guards let other sizes keep that tile unless they would lose much."""
    cheapest_first = sorted(costs, key=lambda tile: traced_value(costs[tile]))
    return next(
        tile for tile in cheapest_first if all(costs[tile] <= TOLERATED_SLOWDOWN * cost for cost in costs.values())
    )


def _cost(tile: int, height: Size, width: Size, channels: int, outputs: int, target: Target) -> Size:
    """Estimates one image's time in multiply-adds.

    The batch is left out, so all batches share one form of the weights.
    """
    tiles, points = ceil_div(height, tile) * ceil_div(width, tile), (tile + 2) ** 2
    moved = points * channels * outputs + (2 * points * tiles * (channels + outputs) if tile > 1 else 0)
    return (
        points * tiles * channels * outputs
        + target.machine_balance * moved
        + (3 if tile > 1 else 1) * target.dispatch_cost
    )
