"""Operators that pad, crop or move blocks of an image."""

from collections.abc import Sequence

from lahar.graphs.errors import GraphError
from lahar.graphs.ir import arrays
from lahar.graphs.ir.arrays import arange, gather, narrow, reshape, transpose
from lahar.graphs.ir.constants import known, known_integers
from lahar.graphs.ir.sizes import Size, ceil_div, equal
from lahar.graphs.ir.values import Value, apply, cast, size_data, where
from lahar.graphs.operators.float_sizes import symbolic_sizes
from lahar.graphs.operators.operands import distinct_axes
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.shapes import as_shape

_ORDERS = {"mode": ("DCR", "CRD")}


def extend(x: Value, axis: int, before: Size, after: Size, mode: str) -> Value:
    """Pads an axis with its own elements."""
    size, places = x.shape[axis], arange(before + x.shape[axis] + after) - before
    if equal(size, 0):
        raise GraphError(f"an empty axis cannot be padded in mode {mode!r}")
    if mode == "edge" or (mode == "reflect" and equal(size, 1)):
        return gather(x, places, axis)
    period = {"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}[mode]
    places = apply("fmod", places + ceil_div(before, period) * period, period)
    return gather(x, where(places < size, places, period - (mode == "symmetric") - places), axis)


@operator("Pad", choices={"mode": ("constant", "edge", "reflect", "wrap")})
def pad(
    x: Value,
    pads: Value | Sequence[int],
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    amounts = symbolic_sizes(pads)
    listed = range(x.rank) if axes is None else distinct_axes(x.rank, known_integers(axes))
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, before, after in zip(listed, amounts[: len(listed)], amounts[len(listed) :], strict=True):
        (total,) = as_shape([before + x.shape[axis] + after])
        kept = x.shape[axis] + min(0, before) + min(0, after)  # In this order, only a sign is guarded.
        x = narrow(x, axis, -min(0, before), kept) if kept >= 0 else narrow(x, axis, 0, 0)
        widths[axis] = (max(before, 0), max(after, 0)) if kept >= 0 else (0, total)
        if mode != "constant" and widths[axis] != (0, 0):
            x, widths[axis] = extend(x, axis, *widths[axis], mode), (0, 0)
    if not isinstance(value, Value) or value.folded:
        return arrays.pad(x, widths, known(value).item() if isinstance(value, Value) else value or 0)
    inside = arrays.pad(arrays.full(x.shape, 1, "int32"), widths)
    return where(cast(inside, bool), arrays.pad(x, widths), reshape(value, ()))


@operator("SymmetricPad", domain="lahar", since=1)
def symmetric_pad(x: Value, pads: Value) -> Value:
    """Pad in mode `reflect`, but repeating the element at the edge."""
    return pad(x, pads, mode="symmetric")


@operator("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    amounts: list[Size] = [0] * (2 * x.rank)
    for axis, size in zip(distinct_axes(x.rank, axes or range(x.rank)), as_shape(symbolic_sizes(shape)), strict=True):
        more = size - x.shape[axis]
        amounts[axis] = more // 2 if more >= 0 else -(-more // 2)
        amounts[axis + x.rank] = more - amounts[axis]
    return pad(x, size_data(amounts, (len(amounts),)))


@operator("DepthToBlocks", domain="lahar", since=1, choices=_ORDERS)
def depth_to_blocks(x: Value, *, block: Sequence[int], mode: str = "DCR") -> Value:
    """DepthToSpace, with blocks of (height, width)."""
    (batch, channels, height, width), (down, across) = x.shape, block
    depth = channels // (down * across)
    if mode == "DCR":
        x = transpose(reshape(x, (batch, down, across, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = transpose(reshape(x, (batch, depth, down, across, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(x, (batch, depth, height * down, width * across))


@operator("BlocksToDepth", domain="lahar", since=1, choices=_ORDERS)
def blocks_to_depth(x: Value, *, block: Sequence[int], mode: str = "DCR") -> Value:
    """SpaceToDepth, with blocks of (height, width)."""
    (batch, channels, height, width), (down, across) = x.shape, block
    x = reshape(x, (batch, channels, height // down, down, width // across, across))
    x = transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return arrays.merge_axes(x, 1, 4)


@operator("DepthToSpace", choices=_ORDERS)
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return depth_to_blocks(x, block=[blocksize] * 2, mode=mode)


@operator("SpaceToDepth", choices=_ORDERS)
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return blocks_to_depth(x, block=[blocksize] * 2, mode=mode)
