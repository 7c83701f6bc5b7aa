"""Puts the operands of a matmul into the form that its kernels read fastest."""

import numpy as np

from lahar.graphs.ir.arrays import copy, move_axis, narrow, pad, reduce, reshape
from lahar.graphs.ir.layout import fastest_axis
from lahar.graphs.ir.primitives import Bits, FoldBarrier, IndexedWeights, Map, MatMul, Pad, Reshape, View
from lahar.graphs.ir.sizes import ceil_div
from lahar.graphs.ir.values import Value, broadcast, make, toposort
from lahar.graphs.passes.rewrite import Context

DEEPEST = 1 << 17
"""The longest sum that a matmul kernel takes. A longer one becomes a reduction, which is then split."""

GEMV_ROWS = 8
"""On a GPU, a matmul with no more rows reads each weight about once, and is not tiled."""

DEQUANTIZING = Map | View | Reshape | Pad | Bits
"""The primitives that dequantise packed weights."""


def matrices_of(weights: Value) -> Value:
    """Returns the stack that an indexed matmul chooses its weights from, or any other matmul's weights as they are."""
    return weights.inputs[0] if isinstance(weights.primitive, IndexedWeights) else weights


def with_matrices(weights: Value, matrices: Value) -> Value:
    """Returns the same weights, with `matrices` in place of what `matrices_of` gives for them."""
    indexed = isinstance(weights.primitive, IndexedWeights)
    return make(weights.primitive, [matrices, weights.inputs[1]]) if indexed else broadcast(matrices, weights.shape)


def is_dequantized(value: Value) -> bool:
    """Whether a value is computed element by element from packed weights and constants alone."""
    value = matrices_of(value)
    sources = toposort([value], lambda x: x.folded or not isinstance(x.primitive, DEQUANTIZING))
    return (
        not value.folded
        and all(x.folded or isinstance(x.primitive, DEQUANTIZING) for x in sources)
        and any(isinstance(x.primitive, FoldBarrier) and x.dtype.kind in "iu" for x in sources)
    )


def prepare_matmul(value: Value, context: Context) -> Value | None:
    """Stores a matmul's right side in its kernel's best layout. A matmul that has no kernel becomes a reduction."""
    target = context.target
    if not isinstance(value.primitive, MatMul) or not target.runs_kernels:
        return None
    (a, b), packed = value.inputs, value.primitive.packed
    wide_enough = b.shape[-1] != 1 or (b.folded and target.uniform_pointers)
    has_kernel = packed or (value.dtype in (np.float16, np.float32) and wide_enough)
    if not has_kernel or a.shape[-1] == 0 or a.shape[-1] > DEEPEST:
        terms = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        return reshape(reduce("add", terms, [-2]), value.shape)

    if value.primitive.scores and target.subgroup_is_simd:
        return None

    # Only one copy is kept of a right side that is repeated over the batch.
    b, shape, width = matrices_of(b), b.shape, target.panel_width(b.shape[-1])
    for axis, walk in enumerate(b.primitive.walks[:-2] if isinstance(b.primitive, View) else ()):
        b = b if walk else narrow(b, axis, 0, 1)
    in_fp16 = target.precision == "fp16" or b.dtype == np.float16
    if b.folded and target.matrices and in_fp16 and not (packed or target.subgroup_is_simd):
        b = _by_columns(b)
    elif b.folded and (shape[-1] >= width or target.uniform_pointers):
        b = _in_panels(b, width)
    elif target.subgroup_is_simd and is_dequantized(b) and fastest_axis(b) != b.rank - 1:
        b = _dequantized_from_panels(b, width)
    elif fastest_axis(b) != b.rank - 1 and (b.folded or target.subgroup_is_simd):
        b = copy(b)
    if b is matrices_of(value.inputs[1]):
        return None
    return make(MatMul(packed=packed), [a, with_matrices(value.inputs[1], b)], value.shape)


def _dequantized_from_panels(weights: Value, width: int) -> Value:
    """Returns the same matrix with its codes and scales stored in panels, which a kernel unpacks by the vector.

    Each source has a row for each column of each matrix. A lane's four neighbouring bytes stay together, as one word.
    """
    new: dict[Value, Value] = {}
    columns = weights.count // weights.shape[-2]
    for value in toposort([weights], lambda x: x.folded):
        if isinstance(value.primitive, FoldBarrier) and value.rank == 2 and value.shape[0] == columns:
            (rows, count), each = value.shape, max(4 // value.dtype.itemsize, 1)
            panels, words = ceil_div(rows, width), ceil_div(count, each)
            whole = pad(value.inputs[0], [(0, panels * width - rows), (0, words * each - count)])
            packed = move_axis(copy(move_axis(reshape(whole, (panels, width, words, each)), 1, 2)), 2, 1)
            source = narrow(narrow(reshape(packed, (panels * width, words * each)), 0, 0, rows), 1, 0, count)
            new[value] = make(FoldBarrier(), [source], value.shape)
        elif not value.folded:
            new[value] = make(value.primitive, [new.get(x, x) for x in value.inputs], value.shape, value.dtype)
    return new[weights]


def _by_columns(weights: Value) -> Value:
    """Returns the same matrix stored a column at a time, as tensor cores take it: in vectors of 8 fp16 values."""
    depth = weights.shape[-2]
    columns = pad(move_axis(weights, -1, -2), [(0, -depth % 8)])
    return move_axis(narrow(copy(columns), -1, 0, depth), -1, -2)


def _in_panels(weights: Value, width: int) -> Value:
    """Returns the same matrix stored a panel of columns at a time, so that a workgroup reads one straight run."""
    *rest, columns = weights.shape
    panels = ceil_div(columns, width)
    whole = pad(weights, [(0, panels * width - columns)])
    if panels == 1:
        packed = copy(whole)
    else:
        split = reshape(whole, (*rest, panels, width))
        packed = reshape(move_axis(copy(move_axis(split, -2, -3)), -3, -2), whole.shape)
    return narrow(packed, len(rest), 0, columns)
