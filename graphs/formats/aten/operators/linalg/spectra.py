"""Singular values, symmetric eigenvalues and the pseudo-inverse by Jacobi's method.

Singular vectors and eigenvectors are refused: their signs are arbitrary, and a program may rely on LAPACK's.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Carried, Tensor
from lahar.graphs.formats.aten.operators.linalg.matrices import admitted, indices, magnitude, shorter_side, transposed
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number, is_symbolic

LARGEST = 128
"""A sweep has a step for each row, and about ten sweeps are needed."""

MOST_SWEEPS = 40


def _jacobi(
    b: AtenBuilder, size: Number, measure: Callable[..., Any], turn: Callable[..., Any], *carried: Carried
) -> Any:
    """Rotates pairs of rows until none is coupled. Step k pairs each row i with the row k - i, modulo their number.

    `measure(partners, *tensors)` gives columns: each row's diagonal element, its coupling to its partner, and the
    coupling that is lost in rounding. `turn(rotate, *tensors)` gives the next tensors.
    """
    numbers, floor = b.arange(size), float(np.finfo(carried[0][1]).eps) ** 3

    def step(k: Any, has_turned: Any, *tensors: Any) -> list[Any]:
        partners = b.Mod(k + b.scalar(size) - numbers, b.scalar(size))
        own, coupling, noise = measure(partners, *tensors)
        turns = (abs(coupling) > noise + floor) & b.Unsqueeze(partners != numbers, [-1])
        gap = (b.Gather(own, partners, axis=-2) - own) / 2
        scale = b.Max(abs(gap), abs(coupling))
        gap, coupling = gap / scale, coupling / scale
        tangent = coupling / (abs(gap) + b.Sqrt(gap * gap + coupling * coupling))
        is_rising = (gap > 0) | ((gap == 0) & b.Unsqueeze(partners > numbers, [-1]))
        tangent = b.Where(turns, b.Where(is_rising, tangent, -tangent), 0)
        secant = b.Sqrt(1 + tangent * tangent)
        sine, half = tangent / secant, tangent / (1 + secant)

        def rotate(x: Any) -> Any:  # A cosine that rounds to 1 would make every row grow.
            return x - sine * (b.Gather(x, partners, axis=-2) + half * x)

        return [has_turned | b.ReduceMax(turns, keepdims=0), *turn(rotate, *tensors)]

    def sweep(number: Any, has_turned: Any, *tensors: Any) -> list[Any]:
        return b.loop(size, step, (False, bool, ()), *((x, *old[1:]) for x, old in zip(tensors, carried, strict=True)))

    has_turned, first, *rest = b.loop(MOST_SWEEPS, sweep, (True, bool, ()), *carried, while_first=True)
    return b.Assert(first, ~has_turned, message="Jacobi's method does not converge"), *rest


def _normalized(b: AtenBuilder, a: Tensor, triangle: str | None = None) -> tuple[Any, Any]:
    """Matrices whose largest element is 1, and what they were divided by. A symmetric one is read off one triangle."""
    x, (i, j) = admitted(b, a, shorter_side(a), LARGEST), indices(b, a)
    if triangle:
        x = b.Where(i >= j if triangle.upper() == "L" else i <= j, x, transposed(b, x))
    scale = magnitude(b, x, [-2, -1])
    return b.Assert(x / scale, abs(x) < math.inf, message="a matrix has an element that is not finite"), scale


def _orthogonal_rows(b: AtenBuilder, a: Tensor, x: Any, with_rotation: bool) -> tuple[bool, Any]:
    """Rotates the rows of x, or of its transpose if that has fewer. Returns which, then the rows and rotation."""
    *batch, rows, columns = a.shape
    if is_symbolic(excess := sympy.sympify(rows - columns)):
        hints = [size if isinstance(size, int) else size.node.hint for size in a.fake.shape[-2:]]
        if None in hints:
            raise UnsupportedError("its shape depends on data")
        is_tall = hints[0] > hints[1]
        x = b.Assert(x, b.scalar(rows - columns if is_tall else columns - rows) >= 0, message="its longer side changed")
    else:
        is_tall = bool(excess > 0)
    x, rows, columns = (transposed(b, x), columns, rows) if is_tall else (x, rows, columns)

    def measure(partners: Any, x: Any, *rotation: Any) -> tuple[Any, ...]:
        squares = b.ReduceSum(x * x, [-1])
        noise = b.Sqrt(squares) * b.Gather(b.Sqrt(squares), partners, axis=-2) * (4 * float(np.finfo(a.dtype).eps))
        return squares, b.ReduceSum(x * b.Gather(x, partners, axis=-2), [-1]), noise

    carried = [
        (x, a.dtype, (*batch, rows, columns)),
        (b.arange(rows, 1) == b.arange(rows), a.dtype, (*batch, rows, rows)),
    ]
    return is_tall, _jacobi(b, rows, measure, lambda rotate, *xs: map(rotate, xs), *carried[: 1 + with_rotation])


def _sorted(b: AtenBuilder, a: Tensor, values: Any, descending: bool) -> Any:
    return b.TopK(b.Squeeze(values, [-1]), b.sizes([shorter_side(a)]), largest=int(descending), outputs=2)[0]


def _refuse_vectors(b: AtenBuilder, *places: int) -> None:
    if any(map(b.is_used, places)):
        raise UnsupportedError("its vectors might not have LAPACK's signs")


@lowers(aten._linalg_svd.default)
def singular_values(b: AtenBuilder, a: Tensor, *what_to_compute: bool, driver: str | None = None) -> Any:
    _refuse_vectors(b, 0, 2)
    if 0 in a.shape:
        return None, b.full((*a.shape[:-2], shorter_side(a)), 0, a.dtype), None
    x, scale = _normalized(b, a)
    _, (rows,) = _orthogonal_rows(b, a, x, with_rotation=False)
    return None, _sorted(b, a, b.ReduceL2(rows, [-1]) * scale, descending=True), None


@lowers(aten.linalg_pinv.atol_rtol_tensor)
def pseudo_inverse(
    b: AtenBuilder, a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Any:
    if 0 in a.shape:
        return transposed(b, a)
    x, scale = _normalized(b, a, "L" if hermitian else None)
    is_tall, (rows, rotation) = _orthogonal_rows(b, a, x, with_rotation=True)
    absolute = b.Unsqueeze(b.widened(0 if atol is None else atol), [-2, -1])
    default = b.Where(absolute > 0, 0, b.widened(sympy.Max(*a.shape[-2:])) * float(np.finfo(a.dtype).eps))
    relative = default if rtol is None else b.Unsqueeze(b.widened(rtol), [-2, -1])
    values = b.ReduceL2(rows, [-1])
    is_kept = values > b.Max(absolute / scale, relative * b.ReduceMax(values, [-2]))
    inverse = transposed(b, b.Where(is_kept, rows / values / values, 0)) @ rotation / scale
    return transposed(b, inverse) if is_tall else inverse


@lowers(aten._linalg_eigh.default)
def symmetric_eigenvalues(b: AtenBuilder, a: Tensor, triangle: str = "L", compute_v: bool = True) -> Any:
    _refuse_vectors(b, 1)
    if 0 in a.shape:
        return b.full(b.result.shape, 0, a.dtype), None
    (x, scale), size = _normalized(b, a, triangle), a.shape[-1]

    def picked(x: Any, columns: Any) -> Any:
        return b.GatherElements(x, b.expand(b.Unsqueeze(columns, [-1]), (*a.shape[:-1], 1)), axis=-1)

    def measure(partners: Any, x: Any) -> tuple[Any, ...]:
        own, coupling = picked(x, b.arange(size)), picked(x, partners)
        noise = (abs(own) + abs(b.Gather(own, partners, axis=-2))) * float(np.finfo(a.dtype).eps)
        return own, (coupling + b.Gather(coupling, partners, axis=-2)) / 2, noise

    (x,) = _jacobi(b, size, measure, lambda rotate, x: [rotate(transposed(b, rotate(x)))], (x, a.dtype, a.shape))
    return _sorted(b, a, picked(x, b.arange(size)) * scale, descending=False), None
