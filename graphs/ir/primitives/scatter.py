"""Scatter, the primitive that writes parts of a tensor in place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives.base import ELEMENT_OPERATIONS, Batch, Node, Primitive
from lahar.graphs.ir.primitives.elementwise import Map
from lahar.graphs.ir.sizes import Size, Sizes


@dataclass(frozen=True)
class Scatter(Primitive):
    """Takes data, int32 indices and updates, and sets data[indices[i, j], j] = updates[i, j], along any `axis`.

    The updates are applied in their order, with `function` or else by replacing, so a repeated index gives the same
    bits on every device. A negative index skips its update. The data may come in any shape that has the result's
    elements. A pass sets `sorted` when it has brought equal indices together along the axis. With `unique`, no
    index is repeated.
    """

    axis: int
    function: str | None
    sorted: bool = False
    unique: bool = False

    overwrites = 0

    @property
    def is_inexact(self) -> bool:
        return self.function is not None and Map(self.function).is_inexact

    def shape(self, inputs: Sequence[Node]) -> None:
        return None

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        data, indices, updates = inputs
        result, wanted = data.reshape(shape).copy(), (indices >= 0) & (indices < shape[self.axis])
        places = list(np.nonzero(wanted))
        places[self.axis] = indices[wanted]
        if self.function:
            getattr(np, self.function).at(result, tuple(places), updates[wanted])
        else:
            result[tuple(places)] = updates[wanted]
        return result

    def operations(self, node: Node) -> Size:
        return node.inputs[2].count if self.function else 0

    def effort(self, node: Node) -> Size:
        return 4 * node.inputs[2].count * ELEMENT_OPERATIONS

    def scratch(self, node: Node) -> Size:
        return node.count * node.dtype.itemsize + node.inputs[2].count * 8 * (node.rank + 1)

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        axis = batch.axis
        apart = all(source == axis for source in batch.sources) and (
            axis is None or (axis != self.axis and node.shape[axis] == node.inputs[1].shape[axis])
        )
        return None if apart else "scatters along the batch"

    def rereads(self, node: Node, position: int) -> bool:
        return position == 0 or (position == 1 and self.sorted)
