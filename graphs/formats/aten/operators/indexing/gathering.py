"""Operators that read elements at indices."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch.fx import Node

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.operators.indexing.places import Places, from_start, is_mask, merged_index
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number, is_symbolic, number_of

_KEEP_A_VECTOR = {
    aten.alias,
    aten.clone,
    aten.expand,
    aten.permute,
    aten.slice,
    aten.squeeze,
    aten.unsqueeze,
    aten.view,
}
"""If one of these gives as many elements as a vector has, it gives all of them in their order."""


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: AtenBuilder, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """An index that only counts along a free axis becomes a slice, which the batching proof can follow.

    transformers makes its masks with `mask[arange(batch)[:, None, None, None], keys]`.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    for axis, own in {} if any(map(is_mask, indices)) else given.items():
        if (
            is_symbolic(x.shape[axis])
            and is_symbolic(count := prod(own.shape))
            and _counts_to(b.node.args[1][axis], count)
        ):
            place = own.shape.index(count) - own.rank
            if all(y.rank < -place or y.shape[place] == 1 for other, y in given.items() if other != axis):
                return _read_with_slice(b, x, given, axis, place)
    return Places.indexed(b, x, indices).read()


def _counts_to(node: Node, count: Number) -> bool:
    """Whether a node is `arange(count)`, perhaps with more axes of size 1."""
    if [size for size in map(number_of, node.meta["val"].shape) if size != 1] != [count]:
        return False
    operator = getattr(node.target, "overloadpacket", None)
    if operator is aten.arange:
        return len(node.args) == 1 or (node.args[0] == 0 and node.args[2:] in ((), (1,)))
    return operator in _KEEP_A_VECTOR and node.target is not aten.view.dtype and _counts_to(node.args[0], count)


def _read_with_slice(b: AtenBuilder, x: Tensor, given: dict[int, Tensor], counted: int, place: int) -> Any:
    """Indexes `x` with `given`, where the index of the axis `counted` is an `arange`.

    No other index varies along the same axis of the indices. That axis is `place`, which counts from their end.
    """
    others = {axis: index for axis, index in given.items() if axis != counted}
    before = range(min(given) if max(given) - min(given) < len(given) else 0)
    after = [axis for axis in range(len(before), x.rank) if axis not in given]
    picked: Any = x
    if others:
        index = merged_index(b, list(others.values()), [x.shape[axis] for axis in others])
        picked = Places(b, x, index, [*before, counted, *others, *after], len(before) + 1, len(others)).read()
    if (count := given[counted].shape[place]) != x.shape[counted]:
        wanted, size = b.scalar(count), b.scalar(x.shape[counted])
        fits = (wanted == size) | (wanted < size)  # Only a test for equality makes the tracer take two sizes for one.
        picked = b.Slice(
            b.Assert(picked, fits, message="an index is out of range"), [0], b.sizes([count]), [len(before)]
        )
    order = list(range(b.result.rank))  # The result's axes, with the counted one where `picked` has it.
    order.insert(len(before), order.pop(place - len(after)))
    return b.permute(b.reshape(picked, [b.result.shape[axis] for axis in order]), map(order.index, sorted(order)))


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
    if (vector := _repeated_vector(b, x, dim)) is not None:
        return b.Gather(vector, from_start(b, index))
    return b.GatherElements(x, from_start(b, index), axis=dim)


def _repeated_vector(b: AtenBuilder, x: Tensor, dim: int) -> Any:
    """Returns the vector along `dim` that the node's first operand was expanded from, or None if there is none.

    Gathering from the vector needs no coordinate on the other axes, one of which may be the batch's.
    """
    if b.node.args[0].target is not aten.expand.default or (source := x.viewed) is None:
        return None
    size, axis = x.shape[dim], dim % x.rank - x.rank
    is_vector = source.rank >= -axis and source.shape[axis] == size == prod(source.shape)
    return b.reshape(source, [size]) if is_vector else None
