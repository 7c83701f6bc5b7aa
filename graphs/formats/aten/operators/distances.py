"""Distances between rows. The differences are computed inside the reduction, so a device never stores them."""

from typing import Any

import torch

from lahar.graphs.formats.aten.registry import aten, decomposes


@decomposes(aten._cdist_forward)
def cross_distances(x: Any, y: Any, p: float, compute_mode: int | None) -> Any:
    differences = x.unsqueeze(-2) - y.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if x.shape[-1] else differences.sum(-1)


@decomposes(aten._pdist_forward)
def pair_distances(x: Any, p: float = 2) -> Any:
    """The part of all distances that is above the diagonal, row by row."""
    count = x.shape[0]
    rows, pairs = torch.arange(count), torch.arange(count * (count - 1) // 2)
    row = torch.searchsorted((count - 1 - rows).cumsum(0), pairs, right=True)
    return cross_distances(x, x, p, None).flatten()[pairs + (row + 1) * (row + 2) // 2]
