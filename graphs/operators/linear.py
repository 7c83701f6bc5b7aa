"""Matrix products."""

from lahar.graphs.arrays import matmul, transpose
from lahar.graphs.errors import GraphError
from lahar.graphs.operators.registry import operator
from lahar.graphs.values import Value, broadcast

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
    if (a.rank, b.rank) != (2, 2):
        raise GraphError(f"it takes two matrices, but its inputs have ranks {a.rank} and {b.rank}")
    result = matmul(transpose(a, (1, 0)) if transA else a, transpose(b, (1, 0)) if transB else b)
    result = result if alpha == 1 else alpha * result
    return result if c is None or beta == 0 else result + broadcast(c if beta == 1 else beta * c, result.shape)
