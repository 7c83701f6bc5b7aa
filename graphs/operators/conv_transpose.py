"""The reverses of sliding a window: transposed convolution, Col2Im and MaxUnpool."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    arange,
    flip,
    full,
    gather,
    merge_axes,
    move_axis,
    pad,
    reduce,
    reshape,
    split_axis,
    transpose,
)
from lahar.graphs.ir.assumptions import assumable
from lahar.graphs.ir.constants import known_integers
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.sizes import Size, ceil_div, equal, product, replaced
from lahar.graphs.ir.values import Value, apply, cast, describe, size_data, where
from lahar.graphs.operators.blocks import pad as pad_or_crop
from lahar.graphs.operators.float_sizes import symbolic_sizes
from lahar.graphs.operators.indexing import checked, scatter_elements
from lahar.graphs.operators.norms import per_channel
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.shapes import as_shape
from lahar.graphs.operators.windows import AUTO_PADS, convolution, window_steps

FEW_TAPS = 16
"""Up to this many taps for each cell are tried without comparing them with the positions, which would add a guard."""


class _Overlap(NamedTuple):
    """Along one axis, tap t of the block at position p lands on cell `p * stride + t * dilation - start` of `size`."""

    taps: Size
    positions: Size
    stride: int
    dilation: int
    start: Size
    size: Size

    def sources(self) -> tuple[Value, Value]:
        """The tap and the position of all that may land on each cell, as (size, most). Those out of range do not."""
        common = math.gcd(self.stride, self.dilation)
        stride, dilation = self.stride // common, self.dilation // common
        cell = arange(self.size, 2, 0) + self.start
        reached = apply("equal", apply("fmod", cell, common), 0) if common > 1 else None
        cell = cell / common
        # The taps that land on a cell are `stride` apart, and their positions `dilation` apart. The fewer are tried.
        by_tap = ceil_div(self.taps, stride) <= max(ceil_div(self.positions, dilation), FEW_TAPS)
        count, step, own = (self.taps, stride, dilation) if by_tap else (self.positions, dilation, stride)
        lowest = cast(apply("fmod", cast(cell, np.int64) * pow(own, -1, step), step), np.int32)
        tried = lowest + arange(ceil_div(count, step), 2, 1) * step
        other = (cell - tried * own) / step
        other = where(reached, other, -1) if reached is not None else other
        return (tried, other) if by_tap else (other, tried)


def _overlap_add(blocks: Value, overlaps: Sequence[_Overlap]) -> Value:
    """(planes, *taps, *positions) becomes (planes, *sizes). Each cell gathers its terms, so each is read once."""
    rank = len(overlaps)
    tap, position, lands = full((), 0, np.int32), full((), 0, np.int32), full((), True, bool)
    for axis, overlap in enumerate(overlaps):
        t, p = (
            reshape(x, replaced(replaced((1,) * 2 * rank, axis, x.shape[0]), rank + axis, x.shape[1]))
            for x in overlap.sources()
        )
        tap, position = tap * overlap.taps + t, position * overlap.positions + p
        lands &= (t >= 0) & (t < overlap.taps) & (p >= 0) & (p < overlap.positions)
    source = where(lands, tap * product(overlap.positions for overlap in overlaps) + position, -1)
    terms = where(source >= 0, gather(merge_axes(blocks, 1, blocks.rank), source, 1), 0)
    return reshape(reduce("add", terms, range(1 + rank, terms.rank)), terms.shape[: 1 + rank])


def _phases(x: Value, filters: Value, strides: Sequence[int], dilations: Sequence[int], group: int) -> Value:
    """(batch, *positions, group, *phases, outputs): an ordinary convolution for each phase of the stride.

    A phase has the taps that land a multiple of the stride apart, so none of the zeros between inputs is multiplied.
    Zero times an infinity is NaN, so the taps are never padded, and the input only if all taps are known to be finite.
    Otherwise each tap is a phase of its own.
    """
    rank, share = x.rank - 2, filters.shape[1]
    is_finite = filters.folded and _is_finite(filters)
    steps: list[int] = []
    for number in reversed(range(rank)):
        axis, size, common = 2 + number, filters.shape[2 + number], math.gcd(strides[number], dilations[number])
        phases = min(strides[number] // common, size)
        taps = size // phases if is_finite and size % phases == 0 else 1
        filters = flip(split_axis(filters, axis, taps, size // taps), axis)
        steps.insert(0, dilations[number] // common)
    counts = filters.shape[3::2]
    # From (group, input, output, taps, phase, taps, phase, ...) to (group, *phases, output, input, *taps).
    filters = split_axis(filters, 0, group, filters.shape[0] // group)
    filters = transpose(filters, (0, *range(4, filters.rank, 2), 2, 1, *range(3, filters.rank, 2)))
    filters = merge_axes(filters, 0, rank + 2)
    widths = [((taps - 1) * step,) * 2 for taps, step in zip(filters.shape[2:], steps, strict=True)]
    result = convolution(pad(x, widths), filters, group=group, dilations=steps)
    return split_axis(move_axis(result, 1, -1), -1, group, *counts, share)


@assumable
def _is_finite(filters: Array) -> bool:
    return bool(np.isfinite(filters).all())


def _interleaved(phases: Value, overlaps: Sequence[_Overlap]) -> Value:
    """Puts the results of `_phases` in their places."""
    rank, batch, channels = len(overlaps), phases.shape[0], phases.shape[len(overlaps) + 1] * phases.shape[-1]
    if all(x.taps == x.stride and (x.stride == 1 or x.dilation == 1) for x in overlaps):
        order = (axis for number in range(rank) for axis in (1 + number, rank + 2 + number))
        sizes = (x.positions * x.stride for x in overlaps)
        whole = move_axis(reshape(transpose(phases, (0, *order, rank + 1, -1)), (batch, *sizes, channels)), -1, 1)
        return _cropped(whole, [x.start for x in overlaps], [x.size for x in overlaps])
    planes = transpose(phases, (0, rank + 1, -1, *range(rank + 2, 2 * rank + 2), *range(1, rank + 1)))
    return reshape(_overlap_add(merge_axes(planes, 0, 3), overlaps), (batch, channels, *(x.size for x in overlaps)))


def _cropped(x: Value, starts: Sequence[Size], sizes: Sequence[Size]) -> Value:
    ends = [start + size - room for start, size, room in zip(starts, sizes, x.shape[2:], strict=True)]
    return pad_or_crop(x, size_data([0, 0, *(-start for start in starts), 0, 0, *ends], (2 * x.rank,)))


@operator("ConvTranspose", choices=AUTO_PADS)
def transposed_convolution(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    expect("filters", filters, (None, None, *(kernel_shape or filters.shape[2:])))
    expect("bias", bias, [filters.shape[1] * group])
    rank = filters.rank - 2
    strides, dilations, pads = window_steps(rank, strides, dilations, pads)
    if len(output_padding) not in (0, rank) or len(output_shape) not in (0, rank, rank + 2):
        raise GraphError(f"its output_padding and output_shape need a size for each of its window's {rank} axes")
    if min((*pads, *output_padding)) < 0:
        raise GraphError("its pads and output_padding cannot be negative")
    if filters.rank != x.rank or not equal(x.shape[1], filters.shape[0]):
        raise GraphError(f"filters {describe(filters.shape)} do not fit {describe(x.shape)}")
    pads = [0] * 2 * rank if auto_pad == "VALID" else pads
    starts: list[Size] = []
    sizes: list[Size] = []
    for axis, (size, window) in enumerate(zip(x.shape[2:], filters.shape[2:], strict=True)):
        whole = (size - 1) * strides[axis] + (window - 1) * dilations[axis] + 1 + (output_padding or [0] * rank)[axis]
        if output_shape or auto_pad.startswith("SAME"):
            sizes.append(output_shape[axis - rank] if output_shape else size * strides[axis])
            excess = max(whole - sizes[-1], 0)
            starts.append(excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2)
        else:
            starts.append(pads[axis])
            sizes.append(whole - pads[axis] - pads[axis + rank])
    phases = _phases(x, filters, strides, dilations, group)
    layout = phases.shape[rank + 2 : -1], phases.shape[1 : rank + 1], strides, dilations, starts, as_shape(sizes)
    result = _interleaved(phases, [_Overlap(*axis) for axis in zip(*layout, strict=True)])
    return result if bias is None else result + per_channel(bias, x.rank)


@operator("Col2Im")
def columns_to_image(
    x: Value,
    shape: Value,
    sizes: Value,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    image, block = symbolic_sizes(shape), known_integers(sizes)
    rank, taps = len(block), product(block)
    strides, dilations, pads = window_steps(rank, strides, dilations, pads)
    positions = [
        (image[i] + pads[i] + pads[i + rank] - dilations[i] * (block[i] - 1) - 1) // strides[i] + 1 for i in range(rank)
    ]
    expect("input", x, (None, None, product(positions)))
    blocks = reshape(x, (x.shape[0] * (x.shape[1] // taps), *block, *as_shape(positions)))
    layout = block, positions, strides, dilations, pads[:rank], as_shape(image)
    result = _overlap_add(blocks, [_Overlap(*axis) for axis in zip(*layout, strict=True)])
    return reshape(result, (x.shape[0], x.shape[1] // taps, *image))


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    rank = len(kernel_shape)
    strides, _, pads = window_steps(rank, strides, (), pads)
    expect("input", x, [None] * (2 + rank))
    expect("indices", indices, x.shape)
    sizes = [(x.shape[2 + i] - 1) * strides[i] - pads[i] - pads[i + rank] + kernel_shape[i] for i in range(rank)]
    whole = as_shape(symbolic_sizes(shape) if shape is not None else (*x.shape[:2], *sizes))
    places = checked(reshape(indices, [x.count]), product(whole), from_end=False)
    flat = scatter_elements(full([product(whole)], 0, x.dtype), places, reshape(x, [x.count]))
    return reshape(flat, whole)
