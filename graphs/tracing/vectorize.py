"""Gives each value of one run a first axis more, for several runs. JAX calls this vmap.

No run can affect another, since each primitive is only given an axis more. Matmuls with a weight become one matmul.

Runs may differ in their *ragged* sizes, such as the lengths of their caches. An axis that depends on those is as long
as the longest run needs, and each run's own elements come first:

    run 0   [ x x x x x ]       The rest is garbage, so whatever folds such an axis masks it first. A ragged size that
    run 1   [ x x ? ? ? ]       is used as a number is read from a table, with a row for each run.

A primitive that has no rule here, or that would move garbage to the front, raises `NotPooled`, and the runs take
turns.
"""

import math
from dataclasses import replace
from itertools import groupby

import numpy as np

from lahar.graphs.ir import arrays
from lahar.graphs.ir.arrays import arange, insert_axis, merge_axes, move_axis, pick, reshape
from lahar.graphs.ir.primitives import (
    ArgSort,
    Bits,
    Concat,
    Convolution,
    Copy,
    Gather,
    Input,
    Iota,
    Map,
    MatMul,
    Pad,
    Primitive,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    SizeData,
    Softmax,
    View,
    Walk,
)
from lahar.graphs.ir.recurrence import Recurrence
from lahar.graphs.ir.sizes import Shape, Size, Symbol, nonnegative, product, replaced, symbols, terms
from lahar.graphs.ir.steps import zeroes_nan
from lahar.graphs.ir.values import Operand, Value, apply, broadcast, cast, make, view, where
from lahar.graphs.tracing.carry import MOST_RUN_SIZES, RUN_SIZES, NotPooled


class Vectorizer:
    """Takes a trace's values in order. `shared_inputs` are the same for all runs."""

    def __init__(self, runs: Size, ragged: frozenset[Symbol], shared_inputs: set[Value]) -> None:
        self._runs, self._ragged, self._shared_inputs = runs, ragged, shared_inputs
        self.new: dict[Value, Value] = {}
        """A value that is the same for all runs has no axis for them, and so keeps its rank."""
        self.run_sizes: list[Size] = []
        self.table = make(Input(RUN_SIZES), (), (runs, MOST_RUN_SIZES), np.int64)
        self._shares: set[Value] = set()
        """The softmaxes along a ragged axis, and what keeps their garbage harmless to a matmul along it.

        That garbage is zeros, unless the run's own elements are all NaN too, or the run has none. Leaving it unmasked
        lets the two fuse into attention.
        """

    def each(self, x: Value) -> Value:
        """With an axis for the runs, whether or not it needs one."""
        return self.new[x] if self._differs(x) else broadcast(self.new[x], (self._runs, *x.shape))

    def add(self, value: Value) -> None:
        primitive = value.primitive
        if not all(_only_grows(size) for size in value.shape if self._is_ragged(size)):
            raise NotPooled(f"layer {value.layer!r} has an axis that does not grow with the state")
        folds = not isinstance(primitive, Map | View | Copy | Iota) and any(
            self._has_ragged(x.shape) for x in value.inputs
        )
        if isinstance(primitive, Input):
            self.new[value] = value if value in self._shared_inputs else self._remade(value, primitive, [])
        elif value.folded:
            self.new[value] = value
        elif not (folds or self._has_ragged(primitive.sizes) or any(map(self._differs, value.inputs))):
            self.new[value] = make(primitive, [self.new[x] for x in value.inputs], value.shape, value.dtype)
        elif (batched := self._batched(value)) is None:
            raise NotPooled(f"layer {value.layer!r} uses {type(primitive).__name__} in a way that differs between runs")
        else:
            self.new[value] = batched

    def _batched(self, value: Value) -> Value | None:
        """None where there is no rule."""
        inputs, each = value.inputs, [self.each(x) for x in value.inputs]
        ragged = [[axis for axis, size in enumerate(x.shape) if self._is_ragged(size)] for x in inputs]
        match primitive := value.primitive:
            case Map() | Copy() | Bits():
                is_cast = primitive == Map("cast") and value.dtype.kind == "f"
                if inputs[-1] in self._shares and (is_cast or zeroes_nan(value)):
                    self._shares.add(value)
                return self._remade(value, primitive, each)
            case SizeData(elements):
                columns = [insert_axis(self._own(size), 1) for size in elements]
                return cast(reshape(arrays.concat(columns, 1), (self._runs, *value.shape)), value.dtype)
            case View():
                return self._view(value, primitive)
            case Reshape() if self._outline(inputs[0].shape) == self._outline(value.shape):
                self._shares.update([value] * (inputs[0] in self._shares))
                return reshape(each[0], (self._runs, *value.shape))
            case Pad(starts, fill) if all(value.shape[axis] == inputs[0].shape[axis] for axis in ragged[0]):
                moved = self._has_ragged(starts)
                return None if moved else self._remade(value, Pad((0, *starts), fill), each)
            case Concat(axis) if not any(axis in own for own in ragged[:-1]):
                return self._remade(value, Concat(axis + 1), each)
            case Gather(axis):
                return self._gather(value, axis)
            case Reduce(function, axes):
                masked = self._masked(inputs[0], axes, primitive.identity(value.dtype))
                return self._remade(value, Reduce(function, tuple(axis + 1 for axis in axes)), [masked])
            case Softmax(axes):
                self._shares.update([value] * (ragged[0] == list(axes)))
                masked = self._masked(inputs[0], axes, -math.inf)
                return self._remade(value, replace(primitive, axes=tuple(axis + 1 for axis in axes)), [masked])
            case MatMul():
                a, b = inputs
                shared = not self._differs(b) and b.rank - 2 not in ragged[1]
                right = self.new[b] if shared else self._masked(b, [b.rank - 2], 0)
                if a not in self._shares or a.rank - 1 not in ragged[0]:
                    return arrays.matmul(self._masked(a, [a.rank - 1], 0), right)
                return where(self._ends(a.shape[-1], value.rank) > 0, arrays.matmul(each[0], right), 0)
            case Scan(axis=axis, reverse=reverse) if not (reverse and axis in ragged[0]):
                return self._remade(value, replace(primitive, axis=axis + 1), each)
            case ArgSort() if value.rank - 1 not in ragged[0] and not self._has_ragged(primitive.sizes):
                return self._remade(value, primitive, each)
            case Scatter(axis=0, unique=True):  # All runs write into one pool.
                pool, (indices, rows) = self.new[inputs[0]], (merge_axes(x, 0, 2) for x in each[1:])
                return make(primitive, [pool, indices, rows], value.shape)
            case Scatter(axis=axis) if not any(ragged) and inputs[0].shape == value.shape:
                return self._remade(value, replace(primitive, axis=axis + 1), each)
            case Convolution() if not any(ragged) and not self._differs(inputs[1]):
                return reshape(
                    make(primitive, [merge_axes(each[0], 0, 2), self.new[inputs[1]]]), (self._runs, *value.shape)
                )
            case Recurrence() if not any(ragged) and not self._differs(inputs[0]):
                merged = make(
                    primitive, [self.new[inputs[0]], *(merge_axes(move_axis(x, 0, 1), 1, 3) for x in each[1:])]
                )
                return move_axis(reshape(merged, replaced(value.shape, 2, self._runs, value.shape[2])), 2, 0)
        return None

    def _view(self, value: Value, primitive: View) -> Value | None:
        """A slice that starts at a ragged place, as of a table of positions, is a gather."""
        (x,), starts, walks = value.inputs, list(primitive.starts), list(primitive.walks)
        source = self.each(x)
        for axis in (axis for axis, start in enumerate(starts) if self._is_ragged(start)):
            walkers = [(place, walk) for place, walk in enumerate(walks) if walk and walk.axis == axis]
            if len(walkers) > 1:
                return None
            length, step = next(((value.shape[place], walk.step) for place, walk in walkers), (1, 1))
            places = cast(insert_axis(self._own(starts[axis]), 1), np.int32) + arange(length, 2, 1) * step
            source, starts[axis] = self._take(source, axis, places), 0
            for place, _ in walkers:
                walks[place] = Walk(axis)
        moved = [walk and Walk(walk.axis + 1, walk.step) for walk in walks]
        return view(source, (self._runs, *value.shape), [Walk(0), *moved], [0, *starts])

    def _gather(self, value: Value, axis: int) -> Value:
        table, indices = value.inputs
        if self._is_ragged(size := table.shape[axis]):
            last = self._ends(size, indices.rank) - 1
            return self._take(self.each(table), axis, apply("minimum", cast(self.each(indices), np.int32), last))
        if not self._differs(table):
            return move_axis(make(value.primitive, [self.new[table], self.each(indices)]), axis, 0)
        if not self._differs(indices):
            return arrays.gather(self.new[table], self.new[indices], axis + 1)
        return self._take(self.new[table], axis, cast(self.new[indices], np.int32))

    def _take(self, table: Value, axis: int, indices: Value) -> Value:
        """Each run's indices along `axis` of its own table, counting axes without the runs'."""
        size = table.shape[axis + 1]
        places = apply("maximum", apply("minimum", indices, size - 1), 0) + arange(self._runs, indices.rank) * size
        return move_axis(arrays.gather(merge_axes(move_axis(table, 0, axis), axis, axis + 2), places, axis), axis, 0)

    def _masked(self, x: Value, axes: list[int] | tuple[int, ...], fill: Operand) -> Value:
        """With `fill` in place of the garbage along these axes."""
        result = self.each(x)
        for axis in axes:
            if self._is_ragged(size := x.shape[axis]):
                result = where(arange(size, x.rank + 1, axis + 1) < self._ends(size, x.rank), result, fill)
        return result

    def _ends(self, size: Size, rank: int) -> Value:
        """Each run's value of a size, in a shape that broadcasts over that run's tensors of this rank."""
        return reshape(cast(self._own(size), np.int32), (self._runs, *[1] * rank))

    def _own(self, size: Size) -> Value:
        """Each run's value of a size."""
        if size not in self.run_sizes:
            self.run_sizes.append(size)
        if len(self.run_sizes) > MOST_RUN_SIZES:
            raise NotPooled("too many of its sizes differ between runs")
        return pick(self.table, 1, self.run_sizes.index(size))

    def _outline(self, shape: Shape) -> list[Size]:
        """The ragged axes, and the products of the axes between them. A reshape that keeps these moves no garbage."""
        runs = [(ragged, list(sizes)) for ragged, sizes in groupby((n for n in shape if n != 1), self._is_ragged)]
        return [size for ragged, sizes in runs for size in (sizes if ragged else [product(sizes)])]

    def _remade(self, value: Value, primitive: Primitive, inputs: list[Value]) -> Value:
        return make(primitive, inputs, (self._runs, *value.shape), value.dtype)

    def _differs(self, x: Value) -> bool:
        return self.new[x].rank > x.rank

    def _is_ragged(self, size: Size) -> bool:
        return not self._ragged.isdisjoint(symbols(size))

    def _has_ragged(self, sizes: Shape) -> bool:
        return any(map(self._is_ragged, sizes))


def _only_grows(size: Size) -> bool:
    """Whether it is largest where its symbols are, so that the longest run's room is enough for all."""
    plain = all(isinstance(atom, Symbol) for atoms in terms(size) for atom in atoms)
    return plain and nonnegative(size - terms(size).get((), 0))
