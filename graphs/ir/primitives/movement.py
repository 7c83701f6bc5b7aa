"""Primitives that move or select elements, and do no arithmetic on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lahar.graphs.ir.dtypes import Array, Scalar, storage_type
from lahar.graphs.ir.primitives.base import Batch, Node, Primitive, Role
from lahar.graphs.ir.sizes import Shape, Size, Sizes, product, replaced

Corner: TypeAlias = tuple[int, ...]
"""The coordinates of a shard's first element in its tensor."""


class Movement(Primitive):
    """The base of the primitives that do no arithmetic, and so give the same bits on every device."""

    only_moves = True

    @property
    def is_inexact(self) -> bool:
        return False

    def operations(self, node: Node) -> Size:
        return 0


class Walk(NamedTuple):
    """Moving one place along an axis of a view moves `step` places along `axis` of its input."""

    axis: int
    step: int = 1


@dataclass(frozen=True)
class View(Movement):
    """A transpose, slice, broadcast or sliding window, or any mix of them.

    The first element is the input's at `starts`. Each axis has a walk, or None where it repeats one element.
    """

    starts: Shape
    walks: tuple[Walk | None, ...]

    role = Role.FREE

    @property
    def sizes(self) -> Shape:
        return self.starts

    def shape(self, inputs: Sequence[Node]) -> None:
        return None

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        (x,) = inputs
        if 0 in shape:
            return np.empty(shape, x.dtype)
        corner = x[tuple(slice(sizes(start), None) for start in self.starts)]
        strides = [x.strides[walk.axis] * walk.step if walk else 0 for walk in self.walks]
        return as_strided(corner.view(storage_type(x.dtype)), shape, strides, writeable=False).view(x.dtype)

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        (source,) = batch.sources
        walkers = [place for place, walk in enumerate(self.walks) if walk and walk.axis == source]
        if source is None:
            whole = batch.axis is None or self.walks[batch.axis] is None
        else:
            whole = walkers == [batch.axis] and self.walks[walkers[0]] == (source, 1) and _keeps_rows(node, batch)
        return None if whole and not any(map(batch.affects, self.starts)) else "slices or slides along the batch"

    def scratch(self, node: Node) -> Size:
        return 0

    def rereads(self, node: Node, position: int) -> bool:
        return broadcasts(node) or slides(node)

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        return _walking_order(self.walks, inputs[0].order)


@lru_cache(maxsize=1024)
def _walking_order(walks: tuple[Walk | None, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    """Sorts the axes of a view by the length of their steps through the input's memory, longest first."""
    place = [(order.index(walk.axis), -abs(walk.step)) if walk else (-1, 0) for walk in walks]
    return tuple(sorted(range(len(walks)), key=place.__getitem__))


class Reshape(Movement):
    role = Role.FREE

    def shape(self, inputs: Sequence[Node]) -> None:
        return None

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return inputs[0].reshape(shape)

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        (source,), axis = batch.sources, batch.axis
        if source is not None and (
            axis is None or product(node.shape[:axis]) != product(node.inputs[0].shape[:source])
        ):
            return "reshapes rows into one another"
        return None

    def scratch(self, node: Node) -> Size:
        return 0

    def rereads(self, node: Node, position: int) -> bool:
        return False

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        """Channels stay last if only the pixels are reshaped, as when an image's patches become tokens.

        Matrices stay transposed if only their batch is reshaped, as PyTorch does to attention's keys.
        """
        (x,) = inputs
        if min(x.rank, len(shape)) > 2 and x.order[-1] == 1 and x.shape[:2] == shape[:2] and not x.folded:
            return (0, *range(2, len(shape)), 1)
        if x.rank > 2 and x.order[-1] == x.rank - 2 and x.shape[-2:] == shape[-2:] and not x.folded:
            return (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
        return tuple(range(len(shape)))


@dataclass(frozen=True)
class FoldBarrier(Reshape):
    """An identity that stops constant folding. So quantised weights stay packed on the device."""

    accuracy_level: int = 0
    """For quantised codes, what a matmul may round its other side to: fp16 at 2, bfloat16 at 3, and bytes at 4."""

    foldable = False


class Copy(Movement):
    """The input, stored in row-major order."""

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return inputs[0].shape

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return inputs[0].copy()

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return None

    def rereads(self, node: Node, position: int) -> bool:
        return False


@dataclass(frozen=True)
class OutputShard(Copy):
    """The part of a program's output that starts at `corner`, where the whole is past one allocation."""

    output: int
    corner: Corner

    foldable = False


@dataclass(frozen=True)
class Pad(Movement):
    """The input placed at `starts`, with `fill` around it."""

    starts: Shape
    fill: Scalar
    _spelling: str = field(init=False, repr=False)
    """The fill's `repr`, which tells -0.0 from 0.0 although the two compare as equal."""

    role = Role.INLINE

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spelling", repr(self.fill))

    @property
    def sizes(self) -> Shape:
        return self.starts

    def shape(self, inputs: Sequence[Node]) -> None:
        return None

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        (x,) = inputs
        result = np.full(shape, self.fill, x.dtype)
        result[tuple(slice(start, start + n) for start, n in zip(sizes.shape(self.starts), x.shape, strict=True))] = x
        return result

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        pads = any(map(batch.affects, self.starts)) or (batch.axis is not None and not _keeps_rows(node, batch))
        return "pads along the batch" if pads else None

    def rereads(self, node: Node, position: int) -> bool:
        return False

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        return inherited_order(inputs, len(shape))


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    role = Role.INLINE

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return replaced(inputs[0].shape, self.axis, sum(x.shape[self.axis] for x in inputs))

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.concatenate(inputs, self.axis)

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "concatenates along the batch" if self.axis == batch.axis else None

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        return inherited_order(inputs[:1], len(shape))


@dataclass(frozen=True)
class Gather(Movement):
    """The first input's slices along `axis` that the second lists. Indices are clamped into range."""

    axis: int

    role = Role.INLINE

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return replaced(inputs[0].shape, self.axis, *inputs[1].shape)

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        table, indices = inputs
        if table.size == 0:
            return np.zeros(shape, table.dtype)
        return np.asarray(np.take(table, indices, self.axis, mode="clip"))

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "indexes along the batch" if self.axis == batch.sources[0] else None

    def rereads(self, node: Node, position: int) -> bool:
        return position == 0

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        return inputs[0].order if inputs[1].rank == 1 and not inputs[0].folded else tuple(range(len(shape)))


class PoolRows(Gather):
    """A gather of a state's rows from its pool (tracing/pooled_state.py). Attention reads them in place."""


class IndexedWeights(Gather):
    """A gather of matrices from a stack (passes/indexed_matmul.py). A matmul reads them in place."""

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        batch = len(shape) - 2
        return (*range(batch), *(axis + batch - 1 for axis in inputs[0].order if axis))


@dataclass(frozen=True)
class Bits(Movement):
    """Unpacks bytes along the last axis into codes of `width` bits, lowest first."""

    width: int

    role, only_moves = Role.INLINE, False

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return (*inputs[0].shape[:-1], inputs[0].shape[-1] * (8 // self.width))

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        shifted = inputs[0][..., None] >> np.arange(0, 8, self.width, dtype=np.uint8)
        return np.asarray(shifted & (1 << self.width) - 1).reshape(shape)

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "unpacks along the batch" if batch.axis == node.rank - 1 else None

    def rereads(self, node: Node, position: int) -> bool:
        return False


class Words(Movement):
    """Packs the low bytes of every four integers along the last axis into an int32, lowest first."""

    role, only_moves = Role.INLINE, False

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return (*inputs[0].shape[:-1], inputs[0].shape[-1] // 4)

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return inputs[0].astype(np.int8, order="C").view(np.int32)

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "packs along the batch" if batch.sources[0] == node.rank - 1 else None

    def rereads(self, node: Node, position: int) -> bool:
        return False


def broadcasts(node: Node) -> bool:
    """Whether a value is a view that repeats elements along some axis."""
    view = node.primitive
    return isinstance(view, View) and any(not w and size != 1 for w, size in zip(view.walks, node.shape, strict=True))


def slides(node: Node) -> bool:
    """Whether a value is a view in which two axes walk along one of the input's, as in windows or a split axis."""
    axes = [walk.axis for walk in node.primitive.walks if walk] if isinstance(node.primitive, View) else []
    return len(set(axes)) < len(axes)


def row_major(node: Node) -> bool:
    """Whether a value's preferred order of axes is row-major, ignoring axes of size 1."""
    axes = [axis for axis in node.order if node.shape[axis] != 1]
    return axes == sorted(axes)


def inherited_order(inputs: Sequence[Node], rank: int) -> tuple[int, ...]:
    """Returns the order of the first input that has an unusual one, such as channels last, or else row-major."""
    usual = tuple(range(rank))
    for x in inputs:
        if not (x.order == usual or x.folded or broadcasts(x) or row_major(x)):
            return x.order
    return usual


def _keeps_rows(node: Node, batch: Batch) -> bool:
    """Whether the batch's axis is as long in the value as in its first input."""
    axis, source = batch.axis, batch.sources[0]
    return axis is not None and source is not None and node.shape[axis] == node.inputs[0].shape[source]
