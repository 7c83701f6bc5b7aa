"""Turns a convolution into a matrix product whose left side is a view: its windows, never stored."""

from lahar.graphs.arrays import copy, matmul, move_axis, pad, reduce, replaced, reshape, slide, transpose
from lahar.graphs.layout import fastest_axis
from lahar.graphs.primitives import Convolution, Pad, Walk
from lahar.graphs.sizes import product
from lahar.graphs.target import Target
from lahar.graphs.values import Value, make, view


def lower_convolution(value: Value, target: Target) -> Value | None:
    if not isinstance(convolution := value.primitive, Convolution):
        return None
    x, filters = value.inputs
    batch, outputs, *positions = value.shape
    groups, (depth, *window), rank = convolution.groups, filters.shape[1:], x.rank

    if depth == 1 and outputs == groups:
        # Depthwise: no sum runs over channels, so there is no matrix to multiply.
        weights = move_axis(copy(move_axis(filters, 0, -1)), -1, 0)
        windows = slide(x, tuple(window), convolution.strides, convolution.dilations)
        terms = windows * reshape(weights, (outputs, *[1] * len(window), *window))
        return reshape(reduce("add", terms, range(rank, terms.rank)), value.shape)

    # Three colours become four, which load as one vector.
    if groups == 1 and depth == 3 and not target.uniform_pointers:
        x, filters, depth = _with_fourth_channel(x), _with_fourth_channel(filters), 4

    # A GPU tests for padding as it stages, which is cheap. A software driver would test in its inner loop.
    if not isinstance(x.primitive, Pad):
        x = _channels_last(x)
    elif target.family == "gpu" and x.inputs[0].shape[1] == x.shape[1]:
        x = make(x.primitive, [_channels_last(x.inputs[0])], x.shape)
    else:
        x = _stored_channels_last(x)
    windows = slide(x, tuple(window), convolution.strides, convolution.dilations)
    walks = [Walk(1, int(depth) if groups > 1 else 0), Walk(0), *map(Walk, range(2, windows.rank)), Walk(1)]
    patches = view(windows, (groups, batch, *positions, *window, depth), walks)
    patches = reshape(patches, (groups, batch * product(positions), product(window) * depth))

    share = outputs // groups
    weights = reshape(filters, (groups, share, depth, product(window)))
    weights = reshape(transpose(weights, (0, 3, 2, 1)), (groups, patches.shape[2], share))
    pixels = transpose(matmul(patches, weights), (1, 0, 2))
    return move_axis(reshape(pixels, (batch, *positions, outputs)), -1, 1)


def _with_fourth_channel(x: Value) -> Value:
    if isinstance(x.primitive, Pad) and not x.folded and x.primitive.fill == 0:
        return make(x.primitive, x.inputs, replaced(x.shape, 1, 4))
    return pad(x, [(0, 1), *[(0, 0)] * (x.rank - 2)])


def _channels_last(x: Value) -> Value:
    """So that the product reads straight runs."""
    return x if x.shape[1] == 1 or fastest_axis(x) == 1 else _stored_channels_last(x)


def _stored_channels_last(x: Value) -> Value:
    return move_axis(copy(move_axis(x, 1, -1)), -1, 1)
