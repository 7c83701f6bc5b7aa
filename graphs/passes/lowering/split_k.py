"""Split-K: a deep matmul with too few tiles to fill a GPU is summed in parts, which a second kernel adds."""

from lahar.graphs.ir.arrays import move_axis, pick, reduce, reshape, split_axis
from lahar.graphs.ir.layout import fastest_axis
from lahar.graphs.ir.primitives import MatMul
from lahar.graphs.ir.sizes import ceil_div, product
from lahar.graphs.ir.values import Value, make
from lahar.graphs.passes.matmul import GEMV_ROWS, is_dequantized
from lahar.graphs.passes.rewrite import Context

DEEP = 1024
"""A matmul with a shorter sum is never split."""


def split_k(value: Value, context: Context) -> Value | None:
    target, matmul = context.target, value.primitive
    if not (isinstance(matmul, MatMul) and target.needs_many_workgroups and value.dtype.itemsize == 4):
        return None
    (a, b), (*batch, rows, columns), depth = value.inputs, value.shape, value.inputs[0].shape[-1]
    if not isinstance(depth, int) or depth < DEEP or depth % 64:
        return None
    # A GEMV's lanes split K among themselves already. For free rows, so small a gain is not worth a second program.
    if depth < 2 * DEEP and (not isinstance(rows, int) or rows <= GEMV_ROWS):
        return None
    if product(batch) * ceil_div(rows, 64) * ceil_div(columns, 64) * 2 > target.cores:
        return None
    # A GEMV's workgroup takes as few as 8 columns, and 1,024 of a column's quantised weights at once.
    is_wide = product(batch) * ceil_div(columns, 8) * 2 > target.cores
    if (is_wide or (is_dequantized(b) and depth < 16 * DEEP)) and rows <= GEMV_ROWS:
        return None
    parts = max(n for n in range(2, 9) if depth % (32 * n) == 0)
    lefts, rights = (split_axis(x, axis, parts, depth // parts) for x, axis in [(a, -1), (b, -2)])
    # A split axis looks like sliding windows, which one lane reduces alone. fp16_tiles.py takes each row's maximum.
    lefts = reshape(a, lefts.shape) if is_dequantized(b) and fastest_axis(a) == a.rank - 1 else lefts
    sums = make(MatMul(packed=matmul.packed), [move_axis(lefts, -2, -3), rights])
    return pick(reduce("add", sums, [-3]), -3, 0)
