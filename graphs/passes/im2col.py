"""Lowers a convolution to an implicit GEMM: im2col is a view of the input's windows, which is never stored."""

from lahar.graphs.ir.arrays import copy, move_axis, pad, reduce, reshape, slide, transpose
from lahar.graphs.ir.layout import fastest_axis
from lahar.graphs.ir.primitives import Convolution, MatMul, Pad, Walk
from lahar.graphs.ir.sizes import product, replaced
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, make, view
from lahar.graphs.passes.rewrite import Context


def lower_convolution(value: Value, context: Context) -> Value | None:
    target = context.target
    if not isinstance(convolution := value.primitive, Convolution) or not target.runs_kernels:
        return None
    x, filters = value.inputs
    outputs, depth, *window = filters.shape
    if depth != 1 or outputs != convolution.groups:
        return as_matmul(value, target, MatMul())

    # Depthwise: no sum runs over channels, so there is no matrix to multiply.
    weights = move_axis(copy(move_axis(filters, 0, -1)), -1, 0)
    windows = slide(x, tuple(window), convolution.strides, convolution.dilations)
    terms = windows * reshape(weights, (outputs, *[1] * len(window), *window))
    return reshape(reduce("add", terms, range(x.rank, terms.rank)), value.shape)


def as_matmul(value: Value, target: Target, matmul: MatMul) -> Value:
    """Returns a convolution as `matmul` of the input's patches and the filters, with channels last in memory."""
    convolution = value.primitive
    assert isinstance(convolution, Convolution)
    (x, filters), (batch, outputs, *positions) = value.inputs, value.shape
    groups, (depth, *window) = convolution.groups, filters.shape[1:]

    # Three colours become four, which load as one vector.
    if groups == 1 and depth == 3 and not target.uniform_pointers:
        x, filters, depth = _with_fourth_channel(x), _with_fourth_channel(filters), 4

    # A software driver reads the patches one element at a time, so a few planes, such as colours, may stay planes.
    planar = target.uniform_pointers and groups * depth <= 4 and fastest_axis(x) != 1
    # A GPU tests for padding as it stages, which is cheap. A software driver would test in its inner loop.
    if planar:
        x = copy(x) if isinstance(x.primitive, Pad) else x
    elif not isinstance(x.primitive, Pad):
        x = channels_last(x)
    elif target.stages_operands and x.inputs[0].shape[1] == x.shape[1]:
        x = make(x.primitive, [channels_last(x.inputs[0])], x.shape)
    else:
        x = _stored_channels_last(x)
    windows = slide(x, tuple(window), convolution.strides, convolution.dilations)
    walks = [Walk(1, int(depth) if groups > 1 else 0), Walk(0), *map(Walk, range(2, windows.rank)), Walk(1)]
    patches = view(windows, (groups, batch, *positions, *window, depth), walks)
    patches = move_axis(patches, -1, 2 + len(positions)) if planar else patches
    patches = reshape(patches, (groups, batch * product(positions), product(window) * depth))

    share = outputs // groups
    weights = reshape(filters, (groups, share, depth, product(window)))
    weights = reshape(transpose(weights, (0, 2, 3, 1) if planar else (0, 3, 2, 1)), (groups, patches.shape[2], share))
    pixels = transpose(make(matmul, [patches, weights]), (1, 0, 2))
    return move_axis(reshape(pixels, (batch, *positions, outputs)), -1, 1)


def _with_fourth_channel(x: Value) -> Value:
    if isinstance(x.primitive, Pad) and not x.folded and x.primitive.fill == 0:
        return make(x.primitive, x.inputs, replaced(x.shape, 1, 4))
    return pad(x, [(0, 1), *[(0, 0)] * (x.rank - 2)])


def channels_last(x: Value) -> Value:
    """Returns the same images in NHWC order in memory, so that a matmul reads neighbouring addresses."""
    return x if x.shape[1] == 1 or fastest_axis(x) == 1 else _stored_channels_last(x)


def _stored_channels_last(x: Value) -> Value:
    return move_axis(copy(move_axis(x, 1, -1)), -1, 1)
