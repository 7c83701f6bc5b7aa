"""The LDLᵀ factorisation of a symmetric matrix with Bunch and Kaufman's pivots, packed as LAPACK's `sytrf` packs it.

D has blocks of one row and of two. Both rows of a larger block have a negative pivot.
"""

import math
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.operators.linalg.matrices import (
    admitted,
    column,
    indices,
    noted,
    reported,
    row,
    swapped,
    transposed,
)
from lahar.graphs.formats.aten.registry import aten, lowers

_GROWTH = (1 + math.sqrt(17)) / 8
"""The threshold between the two sizes of block at which the elements can grow least."""


def _by_block(own: Any, other: Any, diagonal: Any, other_diagonal: Any, coupling: Any) -> Any:
    """One unknown of a symmetric system of two equations, whose coupling is its largest element."""
    first, second = diagonal / coupling, other_diagonal / coupling
    return (second * own - other) / coupling / (first * second - 1)


@lowers(aten.linalg_ldl_factor_ex.default)
def ldl_factor(b: AtenBuilder, a: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> Any:
    (i, j), (*batch, _, size) = indices(b, a), a.shape

    def choose_pivot(k: Any, x: Any) -> tuple[Any, Any]:
        """The row to bring up, and whether it forms a block with the row k."""
        sizes = b.Where(i < k, 0, abs(column(b, x, k)))
        corner, below = row(b, sizes, k), b.Where(i > k, sizes, 0)
        largest, best = b.ReduceMax(below, [-2]), b.ArgMax(below, axis=-2)
        rival = b.Where(i < k, 0, abs(b.GatherElements(x, b.expand(best, (*batch, size, 1)), axis=-1)))
        beside = b.ReduceMax(b.Where(i == best, 0, rival), [-2])
        moves = (corner < _GROWTH * largest) & (corner < _GROWTH * largest * (largest / beside))
        return b.Where(moves, best, k), moves & (b.GatherElements(rival, best, axis=-2) < _GROWTH * beside)

    def eliminate(k: Any, old: Any, pivots: Any, info: Any, is_done: Any) -> list[Any]:
        best, is_block = choose_pivot(k, old)
        last, following = k + b.cast(is_block, np.int64), b.Min(k + 1, b.scalar(size - 1))
        x = b.GatherElements(old, b.expand(swapped(b, i, last, best), a.shape), axis=-2)
        x = b.GatherElements(x, b.expand(swapped(b, j, last, best), a.shape), axis=-1)
        u, v = column(b, x, k), column(b, x, following)
        corner, coupling, far = row(b, u, k), row(b, u, following), row(b, v, following)
        p = b.Where(is_block, _by_block(u, v, corner, far, coupling), b.Where(corner == 0, 0, u / corner))
        q = b.Where(is_block, _by_block(v, u, far, corner, coupling), 0)
        rest = x - p * transposed(b, u) - q * transposed(b, v)
        x = b.Where(i <= last, x, b.Where(j == k, p, b.Where(j == last, q, rest)))
        pivot = b.cast(b.Where(is_block, -1 - best, best + 1), np.int32)
        return [
            b.Where(is_done | (j < k), old, x),
            b.Where(~is_done & (j >= k), pivot, pivots),
            noted(b, info, ~(is_done | is_block | (abs(corner) > 0)), k),
            is_block & ~is_done,
        ]

    matrix = admitted(b, a, size)
    carried = (0, np.int32, (*batch, 1, size)), (0, np.int32, (*batch, 1, 1)), (False, bool, (*batch, 1, 1))
    first = b.Where(i >= j, matrix, transposed(b, matrix)), a.dtype, a.shape
    x, pivots, info, _ = b.loop(size, eliminate, first, *carried)
    x, info = reported(b, a, b.Where(i >= j, x, 0), info, "a matrix is singular" if check_errors else None)
    return x, b.Squeeze(pivots, [-2]), info


@lowers(aten.linalg_ldl_solve.default)
def ldl_solve(b: AtenBuilder, a: Tensor, pivots: Tensor, sides: Tensor, *, hermitian: bool = False) -> Any:
    (i, j), size, shape = indices(b, a), a.shape[-1], b.result.shape
    signed, factors = b.Unsqueeze(b.cast(pivots, np.int64), [-1]), admitted(b, a, size)
    swaps = b.Assert(
        abs(signed) - 1, (signed != 0) & (abs(signed) <= b.scalar(size)), message="a pivot is no row's number"
    )
    in_block = signed < 0
    opens = in_block & (b.Mod(b.CumSum(b.cast(in_block, np.int64), -2), 2) == 1)
    partners = b.Where(opens, i + 1, b.Where(in_block, i - 1, i))
    lasts = b.Max(i, partners)

    def exchanged(x: Any, k: Any) -> Any:
        """A block's exchange of rows belongs to its first row."""
        last = row(b, lasts, k)
        order = swapped(b, i, last, b.Where(row(b, partners, k) < k, last, row(b, swaps, k)))
        return b.GatherElements(x, b.expand(order, shape), axis=-2)

    def forward(k: Any, x: Any) -> list[Any]:
        x = exchanged(x, k)
        return [b.Where(i > row(b, lasts, k), x - column(b, factors, k) * row(b, x, k), x)]

    def backward(number: Any, x: Any) -> list[Any]:
        k = b.scalar(size - 1) - number
        known = b.ReduceSum(b.Where(i > row(b, lasts, k), column(b, factors, k) * x, 0), [-2])
        return [exchanged(b.Where(i == k, x - known, x), k)]

    def of_partner(x: Any, shape: Any) -> Any:
        return b.GatherElements(x, b.expand(partners, shape), axis=-2)

    (x,) = b.loop(size, forward, (sides, a.dtype, shape))
    symmetric = b.Where(i >= j, factors, transposed(b, factors))
    diagonal, coupling = (b.ReduceSum(b.Where(j == wanted, symmetric, 0), [-1]) for wanted in (i, partners))
    paired = _by_block(x, of_partner(x, shape), diagonal, of_partner(diagonal, (*a.shape[:-1], 1)), coupling)
    return b.loop(size, backward, (b.Where(in_block, paired, x / diagonal), a.dtype, shape))[0]
