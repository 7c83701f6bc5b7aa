"""Solves, inverses and determinants, from the factorisations."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from lahar.graphs.formats.aten.operators.linalg.matrices import by_columns
from lahar.graphs.formats.aten.registry import aten, decomposes


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand_as(a)


@decomposes(aten.triangular_solve.default)
def triangular_solve(sides: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    x = solve_triangular(a.mT if transpose else a, sides, upper=upper != transpose, unitriangular=unit)
    return by_columns(x), a.expand(*x.shape[:-2], -1, -1).mT.clone(memory_format=torch.contiguous_format).mT


@decomposes(*[aten.cholesky.default] if hasattr(aten, "cholesky") else [])  # PyTorch 2.14 has dropped it.
def cholesky(a: Tensor, upper: bool = False) -> Any:
    return torch.linalg.cholesky_ex(a, upper=upper, check_errors=True)[0]


@decomposes(aten.cholesky_solve.default)
def cholesky_solve(sides: Tensor, factor: Tensor, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    return by_columns(solve_triangular(lower.mT, solve_triangular(lower, sides, upper=False), upper=True))


@decomposes(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    info = (factor.diagonal(0, -2, -1).ne(0).cumprod(-1).sum(-1) + 1) % (factor.shape[-1] + 1)
    aten._linalg_check_errors(info.int(), "cholesky_inverse", is_matrix=factor.ndim == 2)
    inverse = solve_triangular(factor.mT if upper else factor, _identity(factor), upper=False)
    return (inverse.mT @ inverse).mT


@decomposes(aten.linalg_lu.default)
def lu(a: Tensor, *, pivot: bool = True) -> Any:
    return tuple(torch.lu_unpack(*torch.linalg.lu_factor_ex(a, pivot=pivot)[:2]))


@decomposes(aten.linalg_lu_solve.default)
def lu_solve(lu: Tensor, pivots: Tensor, sides: Tensor, *, left: bool = True, adjoint: bool = False) -> Any:
    if not left:
        return lu_solve(lu, pivots, sides.mT, adjoint=not adjoint).mT
    x = sides.expand(*torch.broadcast_shapes(lu.shape[:-2], sides.shape[:-2]), -1, -1)
    if not x.numel():
        return x.clone()
    order = torch.lu_unpack(lu, pivots, unpack_data=False)[0].argmax(-1 if adjoint else -2)[..., None].expand_as(x)
    if adjoint:
        x = solve_triangular(lu.mT, solve_triangular(lu.mT, x, upper=False), upper=True, unitriangular=True)
        return by_columns(x.gather(-2, order))
    x = solve_triangular(lu, x.gather(-2, order), upper=False, unitriangular=True)
    return by_columns(solve_triangular(lu, x, upper=True))


@decomposes(aten._linalg_solve_ex.default)
def solve(a: Tensor, sides: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    lu, pivots, info = torch.linalg.lu_factor_ex(a, check_errors=check_errors)
    are_vectors = sides.ndim == 1 or (sides.ndim == a.ndim - 1 and sides.shape == a.shape[:-1])
    x = lu_solve(lu, pivots, sides[..., None] if are_vectors else sides, left=left)
    return x.squeeze(-1).contiguous() if are_vectors else x, lu, pivots, info


@decomposes(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    lu, pivots, info = torch.linalg.lu_factor_ex(a, check_errors=check_errors)
    return lu_solve(lu, pivots, _identity(a)), info


def _determinant_factors(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers whose product is the determinant, and the LU factorisation. Eager mode too factors the transpose."""
    lu, pivots, _ = torch.linalg.lu_factor_ex(a.mT if a.is_contiguous() else a)
    diagonal = lu.diagonal(0, -2, -1)
    return torch.where(pivots == torch.arange(1, a.shape[-1] + 1), diagonal, -diagonal), lu, pivots


@decomposes(aten._linalg_det.default)
def determinant(a: Tensor) -> Any:
    factors, lu, pivots = _determinant_factors(a)
    return factors.prod(-1), lu, pivots


@decomposes(aten._linalg_slogdet.default)
def log_determinant(a: Tensor) -> Any:
    factors, lu, pivots = _determinant_factors(a)
    return factors.sign().prod(-1), factors.abs().log().sum(-1), lu, pivots
