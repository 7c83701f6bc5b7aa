"""The QR factorisation by Householder reflections, with LAPACK's signs. A reflection is `1 - tau · v · vᵀ`."""

from typing import Any

from lahar.graphs.formats.aten.builder import AtenBuilder, Carried, Tensor
from lahar.graphs.formats.aten.numerics import copy_sign
from lahar.graphs.formats.aten.operators.linalg.matrices import (
    admitted,
    column,
    indices,
    magnitude,
    row,
    shorter_side,
    transposed,
)
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number


def _reflected(b: AtenBuilder, x: Any, below: Any, tau: Any, i: Any, k: Any) -> Any:
    """The vector v is 0 above the row k, 1 there, and `below` after it."""
    v = b.Where(i == k, 1, below)
    return b.Where((i < k) | (tau == 0), x, x - tau * v * b.ReduceSum(b.Where(i < k, 0, v * x), [-2]))


@lowers(aten.geqrf.default)
def reflections(b: AtenBuilder, a: Tensor) -> Any:
    (i, j), steps = indices(b, a), shorter_side(a)

    def reflect(k: Any, x: Any, taus: Any) -> list[Any]:
        tail = b.Where(i < k, 0, column(b, x, k))
        head, scale = row(b, tail, k), magnitude(b, tail, [-2])
        image = -copy_sign(b, b.ReduceL2(tail / scale, [-2]) * scale, head)
        is_done = ~b.ReduceMax((i > k) & (tail != 0), [-2])
        tau, below = b.Where(is_done, 0, (image - head) / image), tail / (head - image)
        packed = b.Where(is_done | (i < k), x, b.Where(i == k, image, below))
        x = b.Where(j > k, _reflected(b, x, below, tau, i, k), b.Where(j == k, packed, x))
        return [x, b.Where(b.arange(steps) == k, tau, taus)]

    x, taus = b.loop(steps, reflect, (admitted(b, a, steps), a.dtype, a.shape), (0, a.dtype, (*a.shape[:-2], 1, steps)))
    return x, b.Squeeze(taus, [-2])


def _applied(b: AtenBuilder, a: Tensor, vectors: Any, taus: Any, steps: Number, x: Carried, transpose: bool) -> Any:
    """Q · x or Qᵀ · x, where Q is the product of the reflections that are packed in `vectors`, of the shape of a."""
    i, factors = b.arange(a.shape[-2], 1), b.Unsqueeze(taus, [-2])

    def reflect(number: Any, y: Any) -> list[Any]:
        k = number if transpose else b.scalar(steps - 1) - number
        return [_reflected(b, y, column(b, vectors, k), column(b, factors, k), i, k)]

    return b.loop(steps, reflect, x)[0]


@lowers(aten.ormqr.default)
def times_reflections(
    b: AtenBuilder, a: Tensor, taus: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Any:
    first = (x, x.dtype, x.shape) if left else (transposed(b, x), x.dtype, (*x.shape[:-2], x.shape[-1], x.shape[-2]))
    y = _applied(b, a, admitted(b, a, taus.shape[-1]), taus, taus.shape[-1], first, transpose == left)
    return y if left else transposed(b, y)


def _identity(b: AtenBuilder) -> Carried:
    i, j = indices(b, b.result)
    return i == j, b.result.dtype, b.result.shape


@lowers(aten.linalg_householder_product.default)
def householder_product(b: AtenBuilder, a: Tensor, taus: Tensor) -> Any:
    return _applied(b, a, admitted(b, a, taus.shape[-1]), taus, taus.shape[-1], _identity(b), transpose=False)


@lowers(aten.linalg_qr.default)
def qr(b: AtenBuilder, a: Tensor, mode: str = "reduced") -> Any:
    (packed, taus), steps = reflections(b, a), shorter_side(a)
    q = b.full([0], 0, a.dtype) if mode == "r" else _applied(b, a, packed, taus, steps, _identity(b), transpose=False)
    r = b.Trilu(packed, upper=1)
    return q, r if mode == "complete" else b.Slice(r, [0], b.sizes([steps]), [-2])
