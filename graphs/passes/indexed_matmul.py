"""The indexed matmul of a mixture of experts, in which each row is multiplied by the matrix that its index names.

Operators and exporters write it as `matmul(rows, gather(stack, indices))`. Here that gather becomes `IndexedWeights`,
which the matmul's kernel follows as it loads, so only the chosen matrices are read and none is copied.

Where several rows choose each matrix, as in a prompt, they are first grouped into tiles that share one:

    indices    2 0 2 2 0 2            tile 0: rows 1 4 .   of matrix 0
    places     3 0 4 5 1 6            tile 1: rows 0 2 3   of matrix 2
                                      tile 2: rows 5 . .   of matrix 2

There are as many tiles as the worst choice could need, so no number has to be read back. A gap is filled with row 0,
and its result is never picked up.
"""

import numpy as np

from lahar.graphs.ir.arrays import (
    arange,
    full,
    gather,
    matmul,
    move_axis,
    pick,
    reduce,
    reshape,
    scan,
    scatter,
)
from lahar.graphs.ir.layout import keeps_order
from lahar.graphs.ir.primitives import Gather, IndexedWeights, MatMul, View
from lahar.graphs.ir.sizes import Size
from lahar.graphs.ir.steps import rearranges
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, apply, cast, make, where
from lahar.graphs.passes.matmul import is_dequantized
from lahar.graphs.passes.rewrite import Context

MOST_GROUPED = 1024
"""The most matrices for which rows are grouped. Grouping takes a counter for each row and matrix."""


def index_weights(value: Value, context: Context) -> Value | None:
    if value.primitive != MatMul() or value.rank < 3:
        return None
    a, b = value.inputs
    if found := _stack_and_indices(b):
        return _multiplied(a, *found, context.target)
    if b.shape[-1] == 1 and (found := _stack_and_indices(a)):  # PyTorch multiplies each matrix by a column.
        stack, indices = found
        return move_axis(_multiplied(move_axis(b, -1, -2), move_axis(stack, 1, 2), indices, context.target), -1, -2)
    return None


def _stack_and_indices(matrices: Value) -> tuple[Value, Value] | None:
    """If a batch of matrices is gathered from a stack, and perhaps transposed, returns the stack and the indices."""
    source, batch, transposed = matrices, matrices.shape[:-2], False
    while rearranges(source):
        if not keeps_order(source) and isinstance(source.primitive, View):
            source, transposed = move_axis(source, -1, -2), not transposed
            if source.primitive == Gather(0):
                break
        if not keeps_order(source) or source.inputs[0].shape[-2:] != source.shape[-2:]:
            return None
        source = source.inputs[0]
    if source.primitive != Gather(0) or source.folded or source.inputs[0].rank != 3 or 0 in source.inputs[0].shape:
        return None
    stack, indices = source.inputs
    return move_axis(stack, 1, 2) if transposed else stack, reshape(indices, batch)


def _multiplied(a: Value, stack: Value, indices: Value, target: Target) -> Value:
    count, depth, columns = stack.shape
    height = _tile_height(indices.count, stack, target) if a.shape[-2] == 1 else 1
    if height == 1:
        return matmul(a, make(IndexedWeights(0), [stack, indices]))
    rows = indices.count
    places, sources, owners = _grouped(reshape(indices, [rows]), int(count), height)
    tiles = matmul(gather(reshape(a, (rows, depth)), sources, 0), make(IndexedWeights(0), [stack, owners]))
    return reshape(gather(reshape(tiles, (sources.count, columns)), places, 0), (*a.shape[:-1], columns))


def _tile_height(rows: Size, stack: Value, target: Target) -> int:
    """Chooses how many rows share a tile.

    A tall tile reuses each weight more, but has larger gaps. 1 is no grouping.
    """
    if not isinstance(count := stack.shape[0], int) or count > MOST_GROUPED:
        return 1
    # Each height with the rows that an average matrix must have for it. A CPU's registers hold 6 rows, and it
    # gains less from them where the weights are small to read.
    heights = {6: 5 if is_dequantized(stack) else 2} if target.subgroup_is_simd else {64: 48, 16: 8, 4: 2}
    return next((height for height, least in heights.items() if rows > least * count), 1)


def _grouped(indices: Value, count: int, height: int) -> tuple[Value, Value, Value]:
    """Sorts the rows by counting.

    Returns each row's place, the row at each place of each tile, and each tile's matrix.
    """
    (rows,), indices = indices.shape, apply("maximum", apply("minimum", cast(indices, np.int32), count - 1), 0)
    tiles = (rows + count * (height - 1)) // height
    chooses = apply("equal", reshape(indices, (rows, 1)), arange(count, 2, 1, fold=False))
    so_far = scan("add", cast(chooses, np.int32), 0)
    needed = (pick(so_far, 0, rows - 1) + (height - 1)) / height
    ends = scan("add", needed, 0)
    places = pick(reduce("add", where(chooses, (ends - needed) * height + so_far - 1, 0), [1]), 1, 0)
    sources = scatter(full([tiles * height], 0, np.int32), places, arange(rows, fold=False), 0, unique=True)
    owners = pick(reduce("add", cast(ends <= arange(tiles, 2, fold=False), np.int32), [1]), 1, 0)
    return places, reshape(sources, (tiles, height)), owners
