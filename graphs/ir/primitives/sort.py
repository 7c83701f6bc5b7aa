"""Sorting and top-k: the primitive that operators use, and the one that a pass lowers it to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lahar.graphs.ir.dtypes import Array, extremes
from lahar.graphs.ir.primitives.base import ELEMENT_OPERATIONS, Batch, Node, Primitive, Role
from lahar.graphs.ir.sizes import Shape, Size, Sizes, ceil_div


@dataclass(frozen=True)
class ArgSort(Primitive):
    """The indices of the first `keep` elements of the last axis, in sorted order.

    The sort is stable, NaN is the largest float, and the two zeros are equal.
    """

    descending: bool
    keep: Size

    role = Role.LOWERED

    @property
    def sizes(self) -> Shape:
        return (self.keep,)

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return (*inputs[0].shape[:-1], self.keep)

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        (x,) = inputs
        if not self.descending:
            return np.argsort(x, kind="stable")[..., : shape[-1]]
        from_the_end = np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        return np.asarray(x.shape[-1] - 1 - from_the_end[..., : shape[-1]])

    def operations(self, node: Node) -> Size:
        return node.inputs[0].count * ELEMENT_OPERATIONS

    def scratch(self, node: Node) -> Size:
        return 8 * (node.inputs[0].count + node.count)

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "sorts along the batch" if node.rank - 1 in (batch.axis, *batch.sources) else None


@dataclass(frozen=True)
class Merge(Primitive):
    """One level of a merge sort along the last axis, of integer keys and optionally a payload that moves with them.

    The keys consist of ascending runs of length `run`. Each block of `fan_in` runs, or with None the whole axis, is
    merged stably into one. With `keep`, only so many of each block are kept, and the last block is first filled up with
    the highest key and a payload of 0. It has a result for each input, and `output` says which this value is.
    """

    run: int
    fan_in: int | None
    keep: Size | None
    output: int = 0

    @property
    def sizes(self) -> Shape:
        return () if self.keep is None else (self.keep,)

    @property
    def result_index(self) -> int:
        return self.output

    @property
    def call(self) -> Primitive:
        return replace(self, output=0)

    def blocks(self, length: Size) -> tuple[Size, Size]:
        """Returns how many blocks an axis of this length has, and the length of one block."""
        return (ceil_div(length, self.run * self.fan_in), self.run * self.fan_in) if self.fan_in else (1, length)

    def shape(self, inputs: Sequence[Node]) -> Shape:
        *batch, length = inputs[0].shape
        return (*batch, length if self.keep is None else self.blocks(length)[0] * self.keep)

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        *batch, length = inputs[0].shape
        blocks, block = map(int, self.blocks(length))
        widths = [(0, 0)] * len(batch) + [(0, blocks * block - length)]
        keys, *payload = (
            np.pad(x, widths, constant_values=np.array(fill, x.dtype)).reshape(*batch, blocks, block)
            for x, fill in zip(inputs, [extremes(inputs[0].dtype)[1], 0], strict=False)
        )
        order = np.argsort(keys, kind="stable")[..., : None if self.keep is None else sizes(self.keep)]
        merged = np.take_along_axis([keys, *payload][self.output], order, -1)
        return merged.reshape(*batch, blocks * order.shape[-1])[..., : shape[-1]]

    def operations(self, node: Node) -> Size:
        """Each key is looked for in every run of its block. The comparisons are counted with the last result."""
        keys = node.inputs[0]
        runs = self.fan_in or ceil_div(keys.shape[-1], self.run)
        return keys.count * runs * self.run.bit_length() * (self.output == len(node.inputs) - 1)

    def effort(self, node: Node) -> Size:
        return self.operations(node) * ELEMENT_OPERATIONS

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "sorts along the batch" if node.rank - 1 in (batch.axis, *batch.sources) else None

    def rereads(self, node: Node, position: int) -> bool:
        return position == 0
