"""Distances between rows, and the losses for which PyTorch has no decomposition, or one that checks nothing."""

from typing import Any

import torch

from lahar.graphs.formats.aten.builder import AtenBuilder
from lahar.graphs.formats.aten.numerics import checked, elementwise, like, promoted
from lahar.graphs.formats.aten.registry import aten, decomposes

_NONE, _MEAN = 0, 1
"""PyTorch's numbers for a loss's `reduction`."""


@elementwise(aten.binary_cross_entropy, operands=2)
def binary_cross_entropy(b: AtenBuilder, x: Any, target: Any, weight: Any = None, reduction: int = _MEAN) -> Any:
    x = checked(b, x, ~((b.Min(x, target) >= 0) & (b.Max(x, target) <= 1)), "a probability is not from 0 to 1")
    losses = (target - 1) * b.Max(b.Log1p(-x), -100) - target * b.Max(b.Log(x), -100)
    losses = losses if weight is None else losses * promoted(b, weight)
    if reduction == _NONE:
        return losses
    total = b.ReduceSum(losses, keepdims=0)
    return total / like(b, b.Size(x), total) if reduction == _MEAN else total


@decomposes(aten._cdist_forward)
def cross_distances(x: Any, y: Any, p: float, compute_mode: int | None) -> Any:
    """The differences are computed inside the reduction, so a device never stores them."""
    differences = x.unsqueeze(-2) - y.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if x.shape[-1] else differences.sum(-1)


@decomposes(aten._pdist_forward)
def pair_distances(x: Any, p: float = 2) -> Any:
    """The part of all distances that is above the diagonal, row by row."""
    count = x.shape[0]
    rows, pairs = torch.arange(count), torch.arange(count * (count - 1) // 2)
    row = torch.searchsorted((count - 1 - rows).cumsum(0), pairs, right=True)
    return cross_distances(x, x, p, None).flatten()[pairs + (row + 1) * (row + 2) // 2]
