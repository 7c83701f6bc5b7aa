"""Operators that read elements at indices."""

from collections.abc import Sequence
from typing import Any

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.operators.indexing.places import Places, from_start
from lahar.graphs.formats.aten.registry import aten, lowers


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: AtenBuilder, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return Places.indexed(b, x, indices).read()


@lowers(aten.index_select.default)
def index_select(b: AtenBuilder, x: Tensor, dim: int, index: Tensor) -> Any:
    picked = Places.along(b, x, dim, from_start(b, index)).read()
    return picked if x.rank and index.rank else b.reshape(picked, b.result.shape)


@lowers(aten.take)
def take(b: AtenBuilder, x: Tensor, index: Tensor) -> Any:
    return Places.flat(b, x, index).read()


@lowers(aten.gather.default)
def gather(b: AtenBuilder, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if 0 in index.shape:
        return b.full(index.shape, 0, x.dtype)
    if not (x.rank and index.rank):
        return take(b, x, from_start(b, index))
    return b.GatherElements(x, from_start(b, index), axis=dim)
