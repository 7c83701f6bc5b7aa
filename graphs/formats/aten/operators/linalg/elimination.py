"""Gaussian elimination: triangular solves, and the LU and Cholesky factorisations, a column in each step."""

import math
from typing import Any

import numpy as np

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.operators.linalg.matrices import (
    admitted,
    column,
    indices,
    noted,
    reported,
    row,
    shorter_side,
    swapped,
    transposed,
)
from lahar.graphs.formats.aten.registry import aten, lowers


@lowers(aten.linalg_solve_triangular.default)
def solve_triangular(
    b: AtenBuilder, a: Tensor, given: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    *batch, rows, columns = b.result.shape
    size, matrix, sides = a.shape[-1], admitted(b, a, a.shape[-1]), given
    if not left:
        matrix, sides, upper, rows, columns = transposed(b, matrix), transposed(b, given), not upper, columns, rows
    i = b.arange(size, 1)

    def substitute(number: Any, x: Any) -> list[Any]:
        k = b.scalar(size - 1) - number if upper else number
        factors = column(b, matrix, k)
        solved = row(b, x, k) if unitriangular else row(b, x, k) / row(b, factors, k)
        return [b.Where(i == k, solved, b.Where(i < k if upper else i > k, x - factors * solved, x))]

    (x,) = b.loop(size, substitute, (sides, a.dtype, (*batch, rows, columns)))
    return x if left else transposed(b, x)


@lowers(aten.linalg_cholesky_ex.default)
def cholesky(b: AtenBuilder, a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    """It reads one triangle only. A matrix that is not positive-definite stays as the failing step found it."""
    (i, j), matrix = indices(b, a), admitted(b, a, a.shape[-1])

    def eliminate(k: Any, x: Any, info: Any) -> list[Any]:
        pivot = row(b, below := column(b, x, k), k)
        root, info = b.Sqrt(pivot), noted(b, info, ~(pivot > 0), k)
        factors = b.Where(i == k, root, below / root)
        following = b.Where(j == k, factors, x - factors * transposed(b, factors))
        return [b.Where((j >= k) & (info == 0), following, x), info]

    first = transposed(b, matrix) if upper else matrix
    x, info = b.loop(a.shape[-1], eliminate, (first, a.dtype, a.shape), (0, np.int32, (*a.shape[:-2], 1, 1)))
    lower = b.Where(i >= j, x, 0)
    message = "a matrix is not positive-definite" if check_errors else None
    return reported(b, a, transposed(b, lower) if upper else lower, info, message)


@lowers(aten.linalg_lu_factor_ex.default)
def lu_factor(b: AtenBuilder, a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    if not pivot:
        raise UnsupportedError("it does not pivot")
    (i, j), steps, batch = indices(b, a), shorter_side(a), a.shape[:-2]

    def eliminate(k: Any, x: Any, pivots: Any, info: Any) -> list[Any]:
        sizes = abs(column(b, x, k))
        best = b.ArgMax(b.Where(i < k, -1, b.Where(b.IsNaN(sizes), math.inf, sizes)), axis=-2)
        x = b.GatherElements(x, b.expand(swapped(b, i, k, best), a.shape), axis=-2)
        below, top = column(b, x, k), row(b, x, k)
        corner = column(b, top, k)
        factors = b.Where(corner == 0, below, below / corner)
        x = b.Where((i > k) & (j >= k), b.Where(j == k, factors, x - factors * top), x)
        return [x, b.Where(b.arange(steps) == k, b.cast(best, np.int32) + 1, pivots), noted(b, info, corner == 0, k)]

    carried = (0, np.int32, (*batch, 1, steps)), (0, np.int32, (*batch, 1, 1))
    x, pivots, info = b.loop(steps, eliminate, (admitted(b, a, steps), a.dtype, a.shape), *carried)
    x, info = reported(b, a, x, info, "a matrix is singular" if check_errors else None)
    return x, b.Squeeze(pivots, [-2]), info


@lowers(aten.lu_unpack.default)
def lu_unpack(b: AtenBuilder, lu: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    (i, j), steps, rows = indices(b, lu), shorter_side(lu), lu.shape[-2]
    permutation = lower = upper = b.constant(np.zeros(0, lu.dtype))
    if unpack_data:
        lower = b.Slice(b.Where(i > j, lu, b.cast(i == j, lu.dtype)), [0], b.sizes([steps]), [-1])
        upper = b.Slice(b.Where(i <= j, lu, 0), [0], b.sizes([steps]), [-2])
    if unpack_pivots:
        admitted(b, lu, steps)
        swaps = b.cast(pivots, np.int64) - 1
        swaps = b.Assert(swaps, (swaps >= 0) & (swaps < b.scalar(rows)), message="a pivot is no row's number")
        first = b.arange(rows), np.int64, (*pivots.shape[:-1], rows)
        (places,) = b.loop(steps, lambda k, places: [swapped(b, places, k, column(b, swaps, k))], first)
        permutation = b.Unsqueeze(places, [-1]) == b.arange(rows)
    return permutation, lower, upper
