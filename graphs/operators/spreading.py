"""The reverses of sliding a window: transposed convolution, Col2Im and MaxUnpool."""

from collections.abc import Sequence

from lahar.graphs.arrays import (
    arange,
    flip,
    full,
    insert_axis,
    merge_axes,
    move_axis,
    narrow,
    pad,
    reshape,
    split_axis,
    transpose,
)
from lahar.graphs.errors import GraphError
from lahar.graphs.facts import known_integers, known_sizes
from lahar.graphs.operators.blocks import pad as pad_or_crop
from lahar.graphs.operators.indexing import scatter_elements
from lahar.graphs.operators.norms import per_channel
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.windows import convolution
from lahar.graphs.sizes import Size, ceil_div, equal, product
from lahar.graphs.values import Value, apply, cast, describe, size_data


def _spread(x: Value, filters: Value, strides: Sequence[int], dilations: Sequence[int], group: int) -> Value:
    """The uncropped result. Each phase of the stride is an ordinary convolution, so no zero is multiplied."""
    rank, share = x.rank - 2, filters.shape[1]
    for number in reversed(range(rank)):
        axis, size, stride, dilation = 2 + number, filters.shape[2 + number], strides[number], dilations[number]
        spaced = merge_axes(
            pad(insert_axis(move_axis(filters, axis, -1), -1), [(0, dilation - 1)]), filters.rank - 1, filters.rank + 1
        )
        span = (size - 1) * dilation + 1
        taps = ceil_div(span, stride)
        whole = move_axis(pad(narrow(spaced, -1, 0, span), [(0, taps * stride - span)]), -1, axis)
        filters = flip(split_axis(whole, axis, taps, stride), axis)
    # From (group, input, output, taps, phase, taps, phase, ...) to (group, *phases, output, input, *taps).
    filters = split_axis(filters, 0, group, filters.shape[0] // group)
    filters = transpose(filters, (0, *range(4, filters.rank, 2), 2, 1, *range(3, filters.rank, 2)))
    filters = merge_axes(filters, 0, rank + 2)
    result = convolution(pad(x, [(n - 1, n - 1) for n in filters.shape[2:]]), filters, group=group)
    result = split_axis(move_axis(result, 1, -1), -1, group, *strides, share)
    interleaved = (axis for number in range(rank) for axis in (1 + number, rank + 2 + number))
    sizes = (size * stride for size, stride in zip(result.shape[1:], strides, strict=False))
    return move_axis(
        reshape(transpose(result, (0, *interleaved, rank + 1, -1)), (x.shape[0], *sizes, group * share)), -1, 1
    )


def _cropped(x: Value, starts: Sequence[Size], sizes: Sequence[Size]) -> Value:
    ends = [start + size - room for start, size, room in zip(starts, sizes, x.shape[2:], strict=True)]
    return pad_or_crop(x, size_data([0, 0, *(-start for start in starts), 0, 0, *ends], (2 * x.rank,)))


@operator("ConvTranspose")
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
    rank = x.rank - 2
    if filters.rank != x.rank or not equal(x.shape[1], filters.shape[0]):
        raise GraphError(f"filters {describe(filters.shape)} do not fit {describe(x.shape)}")
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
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
    result = _cropped(_spread(x, filters, strides, dilations, group), starts, sizes)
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
    image, block = known_sizes(shape), known_integers(sizes)
    rank, taps = len(block), product(block)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    positions = [
        (image[i] + pads[i] + pads[i + rank] - dilations[i] * (block[i] - 1) - 1) // strides[i] + 1 for i in range(rank)
    ]
    planes = reshape(x, (x.shape[0] * (x.shape[1] // taps), taps, *positions))
    identity = reshape(cast(apply("equal", arange(taps, 2, 0), arange(taps, 2, 1)), x.dtype), (taps, 1, *block))
    result = _cropped(_spread(planes, identity, strides, dilations, 1), pads[:rank], image)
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
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    sizes = [(x.shape[2 + i] - 1) * strides[i] - pads[i] - pads[i + rank] + kernel_shape[i] for i in range(rank)]
    whole = tuple(known_sizes(shape)) if shape else (*x.shape[:2], *sizes)
    flat = scatter_elements(full([product(whole)], 0, x.dtype), reshape(indices, [x.count]), reshape(x, [x.count]))
    return reshape(flat, whole)
