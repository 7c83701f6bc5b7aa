"""Tensors whose lengths differ between the runs of a batch, stored as one padded tensor.

A size is *ragged* if it depends on a symbol in which the runs differ, such as the length of their caches. In the
batch's trace that symbol has its largest value among the runs. A ragged axis has *room* for any run, and each run's own
elements come first:

    run 0   [ x x x x x ]       The padding holds anything, even another run's NaN. A ragged size that is needed as a
    run 1   [ x x ? ? ? ]       number is read from a table, which has a row for each run.

Every tensor here has the runs as its first axis. Shapes and axes are those of one run, and do not count that axis.
"""

from collections.abc import Iterable
from functools import reduce
from operator import add, mul

import numpy as np

from lahar.graphs.ir.arrays import arange, full, gather, merge_axes, move_axis, narrow, pad, pick, reshape
from lahar.graphs.ir.primitives import Input
from lahar.graphs.ir.sizes import (
    Atom,
    Division,
    Shape,
    Size,
    Symbol,
    minimum,
    minimum_operands,
    nonnegative,
    product,
    replaced,
    symbols,
    terms,
)
from lahar.graphs.ir.values import Operand, Value, apply, cast, make, where
from lahar.graphs.tracing.traces import MOST_RUN_SIZES, RUN_SIZES, NotStackable


class RaggedSizes:
    """Tells which sizes are ragged, how much room they need, and what they are in each run."""

    def __init__(self, runs: Size, ragged: frozenset[Symbol]) -> None:
        self.runs, self.symbols = runs, ragged
        self.columns: list[Size] = []
        """The sizes that `table` holds."""
        self.table = make(Input(RUN_SIZES), (), (runs, MOST_RUN_SIZES), np.int64)

    def __contains__(self, size: Size) -> bool:
        return not self.symbols.isdisjoint(symbols(size))

    def axes(self, shape: Shape) -> list[int]:
        """Returns the ragged axes of a shape."""
        return [axis for axis, size in enumerate(shape) if size in self]

    def room(self, size: Size) -> Size:
        """Returns a length that no run's size exceeds.

        That is the size itself, unless it can fall as a symbol grows.
        """
        return self._bounds(size)[1]

    def padded(self, shape: Shape) -> Shape:
        """Returns the shape, in the batch, of a tensor that has this shape in each run."""
        return (self.runs, *map(self.room, shape))

    def per_run(self, size: Size, rank: int = 0, dtype: type = np.int32) -> Value:
        """Returns each run's value of a size, shaped to broadcast over a tensor that has `rank` axes in each run."""
        return reshape(cast(self._column(size), dtype), (self.runs, *[1] * rank))

    def masked(self, x: Value, shape: Shape, axes: Iterable[int], fill: Operand) -> Value:
        """Puts `fill` in place of the padding along these axes."""
        for axis in axes:
            if shape[axis] in self:
                room = x.shape[axis + 1]
                inside = arange(room, 2, 1) < self.per_run(
                    shape[axis], 1
                )  # One tensor serves all masks of this length.
                x = where(reshape(inside, (self.runs, *replaced((1,) * len(shape), axis, room))), x, fill)
        return x

    def take(self, x: Value, axis: int, indices: Value) -> Value:
        """Gathers by each run's int32 indices along an axis of its own tensor. No index reaches another run's."""
        size = x.shape[axis + 1]
        places = apply("maximum", apply("minimum", indices, size - 1), 0) + arange(self.runs, indices.rank) * size
        return move_axis(gather(merge_axes(move_axis(x, 0, axis), axis, axis + 2), places, axis), axis, 0)

    def _bounds(self, size: Size) -> tuple[Size, Size]:
        """Returns the least and the most that a size is in any run, by interval arithmetic."""
        if size not in self:
            return size, size
        lowest: Size = 0
        highest: Size = 0
        for atoms, coefficient in terms(size).items():
            scale = coefficient * product(atom.size for atom in atoms if atom.size not in self)
            factors = [self._atom_bounds(atom) for atom in atoms if atom.size in self]
            low, high = (product(factor[side] for factor in factors) for side in range(2))
            if len(factors) > 1 and not all(nonnegative(least) for least, _ in factors):
                low = -(high := product(map(_magnitude, factors)))
            low, high = (low, high) if not factors or scale >= 0 else (high, low)
            lowest, highest = lowest + scale * low, highest + scale * high
        return lowest, highest

    def _atom_bounds(self, atom: Atom) -> tuple[Size, Size]:
        if not isinstance(atom, Division):
            return 0, atom.size
        if operands := minimum_operands(atom):
            return 0, minimum(self.room(operands[0]), operands[1])
        if atom.divisor not in self and atom.divisor > 0:
            low, high = self._bounds(atom.numerator)
            return (0, atom.divisor - 1) if atom.remainder else (low // atom.divisor, high // atom.divisor)
        most = _magnitude(self._bounds(atom.divisor if atom.remainder else atom.numerator))
        return 0 if atom.nonnegative else -most, most

    def _column(self, size: Size) -> Value:
        """Returns a size's value in each run.

        The host computes it if the table has a spare column, and else the device.
        """
        if size not in self:
            return full([self.runs], size, np.int64)
        if size not in self.columns:
            spoken_for = {*self.columns, *(symbol.size for symbol in self.symbols)}
            if size not in spoken_for and len(spoken_for) >= MOST_RUN_SIZES:
                products = (reduce(mul, map(self._atom, atoms), self._column(c)) for atoms, c in terms(size).items())
                return reduce(add, products)
            if len(self.columns) == MOST_RUN_SIZES:
                raise NotStackable(f"more than {MOST_RUN_SIZES} of its inputs' axes differ between runs")
            self.columns.append(size)
        return pick(self.table, 1, self.columns.index(size))

    def _atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Division):
            return self._column(atom.size)
        a, b = self._column(atom.numerator), self._column(atom.divisor)
        rest = apply("fmod", apply("fmod", a, b) + b, b)
        return where(apply("equal", b, 0), 0, rest if atom.remainder else (a - rest) / b)


def resized(x: Value, shape: Shape) -> Value:
    """Adds or drops padding, to give `x` this shape. Two sizes that are equal in every run may differ in their room."""
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            if x.shape[axis] < size:
                x = pad(x, [(0, size - x.shape[axis]), *[(0, 0)] * (x.rank - 1 - axis)])
            x = narrow(x, axis, 0, size)
    return x


def _magnitude(bounds: tuple[Size, Size]) -> Size:
    return bounds[1] if nonnegative(bounds[0]) else max(bounds[1], -bounds[0])
