"""Embeddings, and bags of them."""

from typing import Any

import numpy as np
import torch

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.operators.indexing.masks import how_many_up_to
from lahar.graphs.formats.aten.operators.indexing.places import OUT_OF_RANGE, from_start
from lahar.graphs.formats.aten.operators.views import END, sliced
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers

_SUM, _MEAN, _MAX = range(3)


@lowers(aten.embedding)
def embedding(b: AtenBuilder, table: Tensor, indices: Tensor, *for_training: Any) -> Any:
    return b.Gather(table, from_start(b, indices))


@decomposes(aten.embedding_renorm)
def embedding_renorm(table: torch.Tensor, indices: torch.Tensor, max_norm: float, norm_type: float) -> torch.Tensor:
    norms = torch.linalg.vector_norm(rows := table[indices], norm_type, -1, keepdim=True)
    return table.index_put([indices], torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    b: AtenBuilder,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    """The other three results serve only the gradient. Padding goes into one more bag, which is then dropped."""
    (count,), (bags, width) = indices.shape, b.result.shape
    if bags == 0:
        return b.full((0, width), 0, table.dtype), None, None, None
    bag = how_many_up_to(b, from_start(b, offsets), count) - 1
    bag = b.Where((bag >= 0) & (bag < b.scalar(bags)), bag, OUT_OF_RANGE)  # The offsets must cover every index.
    bag = b.Unsqueeze(b.Where(indices == padding, b.scalar(bags), bag), [1])
    rows, places = b.widened(embedding(b, table, indices)), b.expand(bag, (count, width))
    rows = rows if weights is None else rows * b.Unsqueeze(b.widened(weights), [1])
    result = b.expand(b.widened(0), (bags + 1, width))
    if mode == _MAX:  # A bag starts from its first row, and PyTorch passes over NaN in any other.
        result = b.ScatterElements(result, *(sliced(b, x, 0, -1, -END, -1) for x in (places, rows)))
        rows = b.Where(b.IsNaN(rows), -np.inf, rows)
    result = b.ScatterElements(result, places, rows, reduction="max" if mode == _MAX else "add")
    if mode == _MEAN:
        ones = b.full((count, 1), 1, np.int32)
        sizes = b.ScatterElements(b.full((bags + 1, 1), 0, np.int32), bag, ones, reduction="add")
        result = result / b.widened(b.Max(sizes, 1))
    return sliced(b, result, 0, 0, -1), None, None, None
