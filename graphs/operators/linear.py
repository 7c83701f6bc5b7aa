"""Matrix products, and the determinant."""

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import gather, matmul, move_axis, pick, reshape
from lahar.graphs.ir.constants import on_host
from lahar.graphs.ir.values import Value, broadcast, cast, constant
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator

operator("MatMul")(matmul)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if b.rank != 2:
        raise GraphError(f"its second input must be a matrix, but has rank {b.rank}")
    left = move_axis(a, -1, -2) if transA and a.rank > 1 else a
    right = move_axis(b, 0, 1) if transB else b
    if a.dtype.kind != "f" and (alpha % 1 or beta % 1):  # Integers would truncate such factors.
        left, right, c = cast(left, np.float64), cast(right, np.float64), None if c is None else cast(c, np.float64)
    # In fp16 the matmul may overflow before alpha scales it. Widening doubles the weights, so only then is it done.
    result = matmul(left, right) if alpha == 1 else alpha * matmul(widened(left), widened(right))
    if c is not None and beta != 0:
        c = c if alpha == beta == 1 else widened(c)
        result = (result if beta == 1 else widened(result)) + broadcast(c if beta == 1 else beta * c, result.shape)
    return cast(result, a.dtype)


@operator("GroupedMatMul", since=29)
def grouped_matmul(x: Value, weights: Value, indices: Value, bias: Value | None = None, *, transB: int = 0) -> Value:
    expect("weights", weights, [None] * 3)
    count, depth, columns = (weights := move_axis(weights, 1, 2) if transB else weights).shape
    expect("bias", bias, (count, columns))
    expect("input", x, (None, depth))
    expect("indices", indices, (x.shape[0], None))
    groups = checked(indices, count, from_end=False)
    result = pick(matmul(reshape(x, (x.shape[0], 1, 1, depth)), gather(weights, groups, 0)), 2, 0)
    return result if bias is None else result + gather(bias, groups, 0)


@operator("Det")
def determinant(x: Value) -> Value:
    return constant(np.linalg.det(on_host(x).astype(np.float64)), x.dtype)
