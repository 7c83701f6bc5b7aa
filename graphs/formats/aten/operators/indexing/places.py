"""Turns every way of indexing a tensor into indices along one axis, which a Gather reads or a Scatter writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.types import Number
from lahar.graphs.model.builder import Result

OUT_OF_RANGE = 2**31 - 1


def from_start(b: AtenBuilder, index: Result) -> Any:
    """Makes a negative index fail the run, where ONNX would count it from the end."""
    return b.Where(index < 0, OUT_OF_RANGE, index)


@dataclass(frozen=True)
class Places:
    """Some elements of `x`. Its axes are put in `order`, and `width` of them from `axis` on are merged into one.

    `index` counts along that merged axis, and has any shape. The elements have the shape (*before, *that, *after).
    """

    b: AtenBuilder
    x: Tensor
    index: Result
    order: Sequence[int]
    axis: int
    width: int

    @classmethod
    def along(cls, b: AtenBuilder, x: Tensor, dim: int, index: Result) -> "Places":
        return cls(b, x, index, range(x.rank), dim % (x.rank or 1), min(x.rank, 1))

    @classmethod
    def flat(cls, b: AtenBuilder, x: Tensor, index: Result, order: Sequence[int] | None = None) -> "Places":
        return cls(b, x, index, order or range(x.rank), 0, x.rank)

    @classmethod
    def indexed(cls, b: AtenBuilder, x: Tensor, indices: Sequence[Tensor | None]) -> "Places":
        """Advanced indexing. The indexed axes stay where they are if they are neighbours, and otherwise come first."""
        columns = [column for index in indices for column in _columns(b, index)]
        given = {axis: column for axis, column in enumerate(columns) if column is not None}
        index = merged_index(b, list(given.values()), [x.shape[axis] for axis in given])
        if max(given) - min(given) < len(given):
            return cls(b, x, index, range(x.rank), min(given), len(given))
        return cls(b, x, index, [*given, *(axis for axis in range(x.rank) if axis not in given)], 0, len(given))

    @property
    def _shape(self) -> list[Number]:
        return [self.x.shape[axis] for axis in self.order]

    @property
    def before(self) -> list[Number]:
        return self._shape[: self.axis]

    @property
    def after(self) -> list[Number]:
        return self._shape[self.axis + self.width :]

    def _table(self, x: Result) -> Result:
        table, merged = self.b.permute(x, self.order), prod(self._shape[self.axis : self.axis + self.width])
        return table if self.width == 1 else self.b.reshape(table, (*self.before, merged, *self.after))

    def read(self) -> Any:
        return self.b.Gather(self._table(self.x), self.index, axis=self.axis)

    def broadcast(self, values: Result) -> Any:
        """Gives values the shape of the elements."""
        b = self.b
        return b.Expand(values, b.Concat(b.sizes(self.before), b.Shape(self.index), b.sizes(self.after), axis=0))

    def write(self, values: Result, reduction: str = "none", into: Result | None = None) -> Any:
        """Returns `x`, or else `into`, with a value for each of the elements. They are applied in their order."""
        b, count = self.b, self.b.Size(self.index)
        shape = b.sizes((*self.before, count, *self.after))
        index = b.Expand(b.reshape(self.index, (count, *[1] * len(self.after))), shape)
        table, updates = self._table(self.x if into is None else into), b.Reshape(values, shape, allowzero=1)
        table = b.ScatterElements(table, index, updates, axis=self.axis, reduction=reduction)
        return b.permute(table if self.width == 1 else b.reshape(table, self._shape), np.argsort(self.order).tolist())


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (bool, np.uint8)


def _columns(b: AtenBuilder, index: Tensor | None) -> list[Result | None]:
    """A mask stands for the coordinates of its true elements."""
    if index is None or not is_mask(index):
        return [index]
    coordinates = b.NonZero(index)
    return [b.Gather(coordinates, axis) for axis in range(index.rank)]


def merged_index(b: AtenBuilder, columns: Sequence[Result], sizes: Sequence[Number]) -> Any:
    """The row-major position of some coordinates, which is out of range if any of them is."""
    if len(columns) == 1:
        return columns[0]
    position: Any = None
    for column, size in zip(columns, map(b.scalar, sizes), strict=True):
        column = b.cast(column, np.int64)
        column = b.Where(column < 0, column + size, column)
        fits = (column >= 0) & (column < size)
        if position is None:
            position, all_fit = column, fits
        else:
            position, all_fit = position * size + column, all_fit & fits
    return b.Where(all_fit, position, OUT_OF_RANGE)
