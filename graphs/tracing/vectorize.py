"""Gives each value of one run a first axis more, for several runs. JAX calls this vmap.

No run can affect another, since each primitive is only given an axis more. Matmuls with a weight become one matmul.

Where runs differ in length, their tensors are padded (ragged.py). Two rules keep the padding out of every answer:

- A primitive that combines elements along a ragged axis first masks the padding with a value that has no effect.
- A primitive that moves elements by a ragged distance becomes a gather, by indices from each run's own sizes.

An opaque primitive, such as a user's kernel, is applied to each run by itself. That needs sizes that all runs
share, and otherwise raises `NotStackable`, so that the runs take turns.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lahar.graphs.ir import arrays
from lahar.graphs.ir.arrays import arange, insert_axis, merge_axes, move_axis, narrow, pick, reshape
from lahar.graphs.ir.dtypes import extremes
from lahar.graphs.ir.primitives import (
    ArgSort,
    Bits,
    Concat,
    Convolution,
    Copy,
    Gather,
    Input,
    Iota,
    LinearAttention,
    Map,
    MatMul,
    Pad,
    Reduce,
    Reshape,
    RoiPool,
    Scan,
    Scatter,
    SizeData,
    Softmax,
    View,
    Walk,
    identity_of,
)
from lahar.graphs.ir.recurrence import Recurrence
from lahar.graphs.ir.sizes import Shape, Size, Symbol, product, replaced, symbols
from lahar.graphs.ir.steps import zeroes_nan
from lahar.graphs.ir.values import Operand, Value, apply, broadcast, cast, make, toposort, view, where
from lahar.graphs.tracing.ragged import RaggedSizes, resized
from lahar.graphs.tracing.traces import NotStackable


class Vectorizer:
    """Builds the batch's form of each value of a trace. `shared_inputs` are the same for all runs.

    Values must be added inputs first.
    """

    def __init__(self, runs: Size, ragged: frozenset[Symbol], shared_inputs: set[Value]) -> None:
        self._runs, self._ragged, self._shared_inputs = runs, RaggedSizes(runs, ragged), shared_inputs
        self.new: dict[Value, Value] = {}
        """The batch's form of each value.

        A value that is the same for all runs has no axis for them, and keeps its rank.
        """
        self.run_sizes, self.table = self._ragged.columns, self._ragged.table
        self._probabilities: set[Value] = set()
        """The softmaxes along a ragged axis, and their casts and reshapes, whose padding is harmless to a matmul.

        That padding is zeros, unless the run's own elements are all NaN too, or the run has none. Leaving it unmasked
        lets the softmax and the matmul fuse into attention.
        """
        self._slices: dict[tuple[Value, int], Value] = {}
        """Each run's slice of a value, made once.

        An opaque primitive's results are one step only if they share inputs.
        """

    def batched(self, x: Value) -> Value:
        """Returns the batch's form of a value, with an axis for the runs whether or not it needs one."""
        return self.new[x] if self._has_runs_axis(x) else broadcast(self.new[x], (self._runs, *x.shape))

    def add(self, value: Value) -> None:
        """Works out `new[value]`. The value's inputs must have been added."""
        if value.folded or value in self._shared_inputs:
            self.new[value] = value
        elif self._is_shared(value):
            inputs = tuple(self.new[x] for x in value.inputs)
            same = inputs == value.inputs
            self.new[value] = value if same else make(value.primitive, inputs, value.shape, value.dtype)
        elif isinstance(value.primitive, Scatter) and value.primitive.unique:  # All runs write into one pool.
            pool, *written = value.inputs
            merged = [merge_axes(self.batched(x), 0, 2) for x in written]
            self.new[value] = make(value.primitive, [self.new[pool], *merged], value.shape)
        else:
            self.new[value] = resized(self._apply_rule(value), self._ragged.padded(value.shape))

    def _is_shared(self, value: Value) -> bool:
        """Whether one tensor serves all the runs, each taking as much of it as it needs."""
        primitive = value.primitive
        if (
            isinstance(primitive, Input)
            or any(map(self._has_runs_axis, value.inputs))
            or self._ragged.axes(primitive.sizes)
        ):
            return False
        moves = not isinstance(primitive, Map | View | Copy) and any(self._ragged.axes(x.shape) for x in value.inputs)
        return not moves and self._are_monotonic(value.shape)

    def _apply_rule(self, value: Value) -> Value:
        """Returns the batch's form of a value that differs between runs, by the rule for its primitive."""
        inputs, operands, ragged = value.inputs, [self.batched(x) for x in value.inputs], self._ragged
        match primitive := value.primitive:
            case Input():
                return self._input(value)
            case Iota():
                return broadcast(cast(arange(ragged.room(value.count)), value.dtype), ragged.padded(value.shape))
            case SizeData(elements):
                columns = arrays.concat([ragged.per_run(size, 1, np.int64) for size in elements], 1)
                return cast(reshape(columns, (self._runs, *value.shape)), value.dtype)
            case Map() | Copy() | Bits():
                is_cast = primitive == Map("cast") and value.dtype.kind == "f"
                if inputs[-1] in self._probabilities and (is_cast or zeroes_nan(value)):
                    self._probabilities.add(value)
                return make(primitive, operands, dtype=value.dtype)
            case View():
                return self._view(value, primitive)
            case Reshape():
                return self._reshape(value)
            case Pad():
                return self._pad(value, primitive)
            case Concat(axis):
                return self._concat(value, axis)
            case Gather(axis):
                return self._gather(value, axis)
            case Scatter():
                return self._scatter(value, primitive)
            case Reduce(function, axes):
                masked = self._masked(inputs[0], axes, identity_of(function, value.dtype))
                return make(Reduce(function, tuple(axis + 1 for axis in axes)), [masked])
            case Softmax(axes):
                if ragged.axes(value.shape) == list(axes):
                    self._probabilities.add(value)
                masked = self._masked(inputs[0], axes, -math.inf)
                return make(replace(primitive, axes=tuple(axis + 1 for axis in axes)), [masked])
            case Scan(function, axis, reverse):
                masked = self._masked(inputs[0], [axis] if reverse else [], identity_of(function, value.dtype))
                return make(replace(primitive, axis=axis + 1), [masked])
            case ArgSort():
                return self._sort(value, primitive)
            case MatMul():
                return self._matmul(value)
            case Convolution():
                return self._convolution(value, primitive)
            case Recurrence() if not ragged.axes(inputs[0].shape):
                if self._has_runs_axis(inputs[0]):
                    return self._one_by_one(value)
                batches = [merge_axes(move_axis(x, 0, 1), 1, 3) for x in operands[1:]]
                merged = make(primitive, [self.new[inputs[0]], *batches])
                return move_axis(reshape(merged, replaced(merged.shape, 2, self._runs, operands[1].shape[2])), 2, 0)
            case LinearAttention() if not any(ragged.axes(x.shape) for x in inputs):
                merged = make(primitive, [merge_axes(x, 0, 2) for x in operands])
                return reshape(merged, (self._runs, *value.shape))
            case RoiPool() if not ragged.axes((*inputs[0].shape[1:], *primitive.sizes)):
                return self._regions(value, primitive)
        if any(map(ragged.axes, (primitive.sizes, value.shape, *(x.shape for x in inputs)))):
            raise NotStackable(
                f"layer {value.layer!r} uses {type(primitive).__name__} on sizes that differ between runs"
            )
        return self._one_by_one(value)

    # Moving elements

    def _input(self, value: Value) -> Value:
        """A feed is as long as the longest run's. Its shape says so only if one growing symbol sets each axis."""
        if not self._are_monotonic(value.shape) or any(
            len(symbols(size) & self._ragged.symbols) > 1 for size in value.shape
        ):
            raise NotStackable("the length of a carried tensor does not simply grow with the length that it had")
        return make(value.primitive, [], self._ragged.padded(value.shape), value.dtype)

    def _view(self, value: Value, primitive: View) -> Value:
        """A slice that starts at a ragged place, as of a table of positions, is a gather."""
        source, (_, *shape) = self.batched(value.inputs[0]), self._ragged.padded(value.shape)
        starts, walks = primitive.starts, list(primitive.walks)
        for axis, start in reversed(list(enumerate(starts))):
            steps = {place: walk.step for place, walk in enumerate(walks) if walk and walk.axis == axis}
            if start not in self._ragged and self._are_monotonic(value.shape[place] for place in steps):
                continue
            indices = self._ragged.per_run(start, len(steps))
            for number, (place, step) in enumerate(steps.items(), 1):
                indices += arange(shape[place], indices.rank, number) * step
            # The gather replaces this axis of the source by one axis for each walk along it.
            source, starts = self._ragged.take(source, axis, indices), replaced(starts, axis, *[0] * len(steps))
            walks = [Walk(w.axis + len(steps) - 1, w.step) if w and w.axis > axis else w for w in walks]
            for number, place in enumerate(steps):
                walks[place] = Walk(axis + number)
        moved = [walk and Walk(walk.axis + 1, walk.step) for walk in walks]
        return view(source, (self._runs, *shape), [Walk(0), *moved], [0, *starts])

    def _reshape(self, value: Value) -> Value:
        """Where the padding would end up between a run's elements, each element is gathered from its old place."""
        (x,), ragged = value.inputs, self._ragged
        before, after = ([product(shape[:axis]) for axis in ragged.axes(shape)] for shape in (x.shape, value.shape))
        if before == after and self._are_monotonic(x.shape + value.shape):
            if x in self._probabilities:
                self._probabilities.add(value)
            return reshape(self.batched(x), (self._runs, *value.shape))

        # The axes that the two shapes share at either end stay as they are.
        first = _common_length(x.shape, value.shape)
        last = _common_length(x.shape[first:][::-1], value.shape[first:][::-1])
        old, new = (shape[first : len(shape) - last] for shape in (x.shape, value.shape))
        position = place = ragged.per_run(0, len(new))
        for axis, size in enumerate(new):
            position = position * ragged.per_run(size, len(new)) + arange(ragged.room(size), 1 + len(new), 1 + axis)
        for axis in reversed(range(len(old))):
            length, stride = ragged.per_run(old[axis], len(new)), product(map(ragged.room, old[axis + 1 :]))
            place += (apply("fmod", position, length) if axis else position) * stride
            position /= length
        flat = merge_axes(self.batched(x), 1 + first, 1 + first + len(old))
        return ragged.take(flat, first, broadcast(place, ragged.padded(new)))

    def _pad(self, value: Value, primitive: Pad) -> Value:
        (x,), ragged, shape = value.inputs, self._ragged, self._ragged.padded(value.shape)
        source, starts = self.batched(x), list(primitive.starts)
        for axis, (start, size) in enumerate(zip(primitive.starts, x.shape, strict=True)):
            if start in ragged or (size in ragged and size != value.shape[axis]):
                indices = arange(shape[axis + 1], 2, 1) - ragged.per_run(start, 1)
                inside = (indices >= 0) & (indices < ragged.per_run(size, 1))
                inside = reshape(inside, (self._runs, *replaced((1,) * x.rank, axis, shape[axis + 1])))
                source, starts[axis] = where(inside, ragged.take(source, axis, indices), primitive.fill), 0
        return source if source.shape == shape else make(Pad((0, *starts), primitive.fill), [source], shape)

    def _concat(self, value: Value, axis: int) -> Value:
        """The parts are joined with their padding, and a gather then skips the padding of all but the last."""
        parts = [self._resized_to(x, replaced(value.shape, axis, x.shape[axis])) for x in value.inputs]
        joined, lengths = make(Concat(axis + 1), parts), [x.shape[axis] for x in value.inputs[:-1]]
        indices = places = arange(self._ragged.room(value.shape[axis]), 2, 1)
        for number in self._ragged.axes(tuple(lengths)):
            gap = self._ragged.room(lengths[number]) - self._ragged.per_run(lengths[number], 1)
            indices += where(places < self._ragged.per_run(sum(lengths[: number + 1]), 1), 0, gap)
        return joined if indices is places else self._ragged.take(joined, axis, indices)

    def _gather(self, value: Value, axis: int) -> Value:
        (table, indices), ragged = value.inputs, self._ragged
        if (size := table.shape[axis]) in ragged:
            clamped = apply("minimum", cast(self.batched(indices), np.int32), ragged.per_run(size, indices.rank) - 1)
            return ragged.take(self.batched(table), axis, clamped)
        if not self._has_runs_axis(table):
            return move_axis(make(value.primitive, [self.new[table], self.batched(indices)]), axis, 0)
        if not self._has_runs_axis(indices):
            return arrays.gather(self.new[table], self.new[indices], axis + 1)
        return ragged.take(self.new[table], axis, cast(self.new[indices], np.int32))

    def _scatter(self, value: Value, primitive: Scatter) -> Value:
        """The padding of the indices is made negative, so that its updates are skipped."""
        (data, indices, updates), axis = value.inputs, primitive.axis
        shape = self._ragged.padded(indices.shape)
        if not self._are_monotonic(indices.shape):  # Their room may then be more than the data's.
            shape = replaced(tuple(map(min, shape, self._ragged.padded(value.shape))), axis + 1, shape[axis + 1])
        places, rows = (resized(self.batched(x), shape) for x in (indices, updates))
        places = self._ragged.masked(places, indices.shape, range(indices.rank), -1)
        return make(replace(primitive, axis=axis + 1), [self.batched(data), places, rows], self.batched(data).shape)

    # Combining elements

    def _sort(self, value: Value, primitive: ArgSort) -> Value:
        """The padding ties with what sorts last, and so stays behind it, since the sort is stable."""
        (x,), keep = value.inputs, primitive.keep
        lowest, highest = extremes(x.dtype)
        last = lowest if primitive.descending else math.nan if x.dtype.kind == "f" else highest
        masked = self._masked(x, [x.rank - 1], last)
        kept = keep if self._are_monotonic([keep]) else masked.shape[-1]
        return make(replace(primitive, keep=kept), [masked], dtype=value.dtype)

    def _matmul(self, value: Value) -> Value:
        (a, b), depth = value.inputs, value.inputs[0].shape[-1]
        if not (self._has_runs_axis(b) or self._ragged.axes((depth, *b.shape))):
            return arrays.matmul(self.batched(a), self.new[b])
        shape = (*a.shape[:-2], depth, b.shape[-1])
        right = self._ragged.masked(self._resized_to(b, shape), shape, [b.rank - 2], 0)
        if a in self._probabilities and depth in self._ragged:
            return where(self._ragged.per_run(depth, value.rank) > 0, arrays.matmul(self.batched(a), right), 0)
        return arrays.matmul(self._masked(a, [a.rank - 1], 0), right)

    def _convolution(self, value: Value, primitive: Convolution) -> Value:
        """With shared filters the runs are more images.

        Otherwise each run's windows are multiplied by its filters.
        """
        (x, filters), groups = value.inputs, primitive.groups
        if not (self._has_runs_axis(filters) or self._ragged.axes((x.shape[1], *filters.shape))):
            images = self._masked(x, range(2, x.rank), 0)  # Winograd's form would spread a NaN over a whole tile.
            merged = make(primitive, [merge_axes(images, 0, 2), self.new[filters]])
            return reshape(merged, (*images.shape[:2], *merged.shape[1:]))
        (batch, outputs, *positions), depth = value.shape, product(filters.shape[1:])
        windows = arrays.slide(x, filters.shape[2:], primitive.strides, primitive.dilations)
        windows = arrays.transpose(windows, [0, 1, *range(x.rank, windows.rank), *range(2, x.rank)])
        patches = reshape(windows, (batch, groups, depth, product(positions)))
        result = reshape(arrays.matmul(reshape(filters, (groups, outputs // groups, depth)), patches), value.shape)
        for part in toposort([result], self.new.__contains__):
            if part not in self.new:
                self.add(part)
        return self.batched(result)

    def _regions(self, value: Value, primitive: RoiPool) -> Value:
        """The runs' images and regions are pooled as one list. A region of zeros takes no samples."""
        images, numbers, regions = value.inputs
        stack, last = self.batched(images), self._ragged.per_run(images.shape[0], 1) - 1
        own = (
            apply("maximum", apply("minimum", self.batched(numbers), last), 0) + arange(self._runs, 2) * stack.shape[1]
        )
        table = resized(self._masked(regions, [0], 0), (*own.shape, *regions.shape[1:]))
        pooled = make(primitive, [merge_axes(x, 0, 2) for x in (stack, own, table)])
        return reshape(pooled, (*own.shape, *pooled.shape[1:]))

    def _one_by_one(self, value: Value) -> Value:
        """Applies the primitive to each run.

        Their number is rounded up to a power of two, so that programs are few.
        """
        count, shape = 1, self._ragged.padded(value.shape)[1:]
        while count < self._runs:
            count *= 2
        inputs = ([self._of_run(x, run) for x in value.inputs] for run in range(count))
        results = [insert_axis(make(value.primitive, own, shape, value.dtype), 0) for own in inputs]
        return narrow(arrays.concat(results, 0), 0, 0, self._runs)

    def _of_run(self, x: Value, run: int) -> Value:
        if not self._has_runs_axis(x):
            return self.new[x]
        return self._slices.setdefault((x, run), pick(self.new[x], 0, run % self._runs))

    # Reading what has been added

    def _masked(self, x: Value, axes: Iterable[int], fill: Operand) -> Value:
        return self._ragged.masked(self.batched(x), x.shape, axes, fill)

    def _resized_to(self, x: Value, shape: Shape) -> Value:
        """Returns `batched(x)`, with the room of a shape that equals x's in every run."""
        return resized(self.batched(x), self._ragged.padded(shape))

    def _has_runs_axis(self, x: Value) -> bool:
        return self.new[x].rank > x.rank

    def _are_monotonic(self, sizes: Iterable[Size]) -> bool:
        """Whether these sizes never fall as a ragged symbol grows, and so are their own room."""
        return all(self._ragged.room(size) == size for size in sizes)


def _common_length(a: Shape, b: Shape) -> int:
    return next((axis for axis, (m, n) in enumerate(zip(a, b, strict=False)) if m != n), min(len(a), len(b)))
