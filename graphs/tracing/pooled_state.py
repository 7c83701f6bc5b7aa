"""Rewrites a trace so that its carried inputs are read from pools, and its carried outputs written there (carry.py).

    present = Concat(past, new)        pool' = Scatter(pool, fresh, new)      in place
                                ──▶    present = PoolRows(pool', rows)        never stored, if attention reads it

A sliding window concatenates only the last rows of `past`, or keeps only the last rows of the result. It is written in
the same way, and its state then drops rows from the front of its list. Any other output is written whole, to fresh
rows, by the last stage. So is a window that is shorter than the new rows, which would not all be worth a place.

The layers are traced with a *placeholder* for each tensor that is in a pool. Neither `past` nor an appended `present`
crosses a cut. They stay in their pool, and the next stage has placeholders for them in turn.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple
from weakref import proxy

from lahar.graphs.ir.arrays import concat, copy, gather, insert_axis, move_axis, narrow, pick, reshape
from lahar.graphs.ir.primitives import Concat, Gather, Input, PoolRows, Role, Scatter, View, Walk
from lahar.graphs.ir.sizes import Shape, Size, Symbol, equal, replaced, symbols
from lahar.graphs.ir.steps import is_view
from lahar.graphs.ir.values import Value, broadcast, make, size_data, toposort, view, with_inputs, within_layer
from lahar.graphs.tracing.carry import Carried, GroupInputs, NotPooled
from lahar.graphs.tracing.stages import COUNT, Cut, Stage, with_pools
from lahar.graphs.tracing.traces import Pooling, Trace


class Appending(NamedTuple):
    """How a carried output extends its input. The output is the last rows of `joined`, or Concat(kept, *parts)."""

    kept: Value
    """The input, or its last rows."""
    parts: tuple[Value, ...]
    joined: Value


def appended(past: Value, present: Value, axis: int | None) -> Appending | None:
    """Returns how `present` extends `past`, or None if `present` is made in another way."""
    joined = present if axis is None else _unsliced(present, axis)
    if joined is past:
        return Appending(past, (), past)
    if axis is not None and joined.primitive == Concat(axis) and _unsliced(joined.inputs[0], axis) is past:
        return Appending(joined.inputs[0], joined.inputs[1:], joined)
    return None


def _unsliced(x: Value, axis: int) -> Value:
    """If `x` is the last rows of another value along an axis, returns that value. Otherwise returns `x`."""
    if not isinstance(x.primitive, View) or not axis < x.rank == x.inputs[0].rank:
        return x
    (source,), length = x.inputs, x.shape[axis]
    walks = tuple(None if size == 1 else Walk(place) for place, size in enumerate(x.shape))
    last_rows = View(replaced((0,) * x.rank, axis, source.shape[axis] - length), walks)
    return source if x.primitive == last_rows and x.shape == replaced(source.shape, axis, length) else x


class PooledState:
    """Keeps a stage's state in pools. The layers are traced on `placeholders`, which `rewrite` then removes."""

    def __init__(self, stage: Stage, inputs: Mapping[str, Value]) -> None:
        self._stage = stage
        self._groups = [_Group(GroupInputs.of(n), group, stage, inputs) for n, group in enumerate(stage.carry)]
        self._tensors = [tensor for group in self._groups for tensor in group.tensors]
        self._by_source = {name: x for tensor in self._tensors for name, x in tensor.placeholders.items()}
        self.placeholders = {name: self._by_source[source] for name, source in stage.placeholders.items()}

    def rewrite(self, trace: Trace) -> Trace:
        """Returns the trace with pools in place of its carried inputs and outputs."""
        cut, groups, tensors = trace.cut, self._groups, self._tensors
        outputs = trace.outputs | {
            name: self._by_source[x] for name, x in (cut.passed if cut else {}).items() if x in self._by_source
        }
        pools = {tensor.carried.pool: tensor.pool for tensor in tensors}

        # Find what the stage does to each tensor and each group, and then turn that into reads and writes of pools.
        for tensor in tensors:
            tensor.find_present(outputs, cut)
        for group in groups:
            group.find_change()
        new = _Rewriter(tensors).rewrite([*outputs.values(), *(flag for flag, _ in trace.checks)])

        # What is in a pool is no output. The next stage reads it from there, unless the host needs its contents.
        if cut:
            pooled = {x: name for tensor in tensors for name, x in tensor.placeholders.items()}
            pooled |= {tensor.present: tensor.carried.appended for tensor in tensors if tensor.grows}
            placeholders = {
                name: pooled[x] for name, x in outputs.items() if x in pooled and name not in cut.rest.read_back
            }
            unwanted = placeholders.keys() - cut.read_back - set(cut.layer.reads if cut.layer else ())
            cut = self._carry_across(cut, placeholders)
        else:
            unwanted = {tensor.carried.output for tensor in tensors}
        outputs = {name: new[x] for name, x in outputs.items() if name not in unwanted}
        return replace(
            trace,
            outputs=outputs | {x.carried.pool: x.pool for x in tensors if x.pool is not pools[x.carried.pool]},
            checks=tuple((new[flag], message) for flag, message in trace.checks),
            supplied=trace.supplied | {name: x for group in groups for name, x in group.supplied.items()},
            cut=cut,
            pooling=Pooling(pools, *zip(*(group.change for group in groups), strict=True)),
            ragged=self._ragged(trace, () if cut else outputs.values(), pools.values()),
        )

    def _carry_across(self, cut: Cut, placeholders: dict[str, str]) -> Cut:
        """Returns the cut with a next stage that has the pools, these placeholders and each group's counts of rows."""
        counts = {group.names.length: group.length for group in self._groups}
        counts |= {group.names.capacity: group.capacity for group in self._groups}
        counts |= {group.names.added: group.change.written for group in self._groups}
        counts |= {group.names.dropped: group.change.dropped for group in self._groups}
        rest = replace(cut.rest, inputs={name: x for name, x in cut.rest.inputs.items() if name not in placeholders})
        fixed = {name: size if isinstance(size, int) else None for name, size in counts.items()}
        return replace(
            cut,
            rest=with_pools(rest, self._stage.carry, placeholders, fixed),
            passed={name: x for name, x in cut.passed.items() if x not in self._by_source},
            size_values=cut.size_values | {name: size_data([size], (1,), COUNT) for name, size in counts.items()},
        )

    def _ragged(self, trace: Trace, *common: Iterable[Value]) -> frozenset[Symbol]:
        """Returns the symbols in which the runs of a batch may differ.

        Those are the states' lengths, and every other size that does not decide a read-back, a count of written rows,
        or the shape of a value in `common`.
        """
        if not (lengths := _symbols((group.length,) for group in self._groups)):
            return lengths
        deciding = (trace.inputs[name].shape for name in self._stage.read_back & trace.inputs.keys())
        counts = tuple(group.change.written for group in self._groups)
        alike = _symbols([*(x.shape for values in common for x in values), *deciding, counts])
        return lengths | _symbols([*(x.shape for x in trace.inputs.values()), *trace.symbolic_feeds.values()]) - alike


class _Change(NamedTuple):
    """What a run does to a tensor's list of rows."""

    appends: bool
    """Whether the written rows go after the old ones, and not in their place."""
    written: Size
    dropped: Size


class _Group:
    """The carried tensors that grow alike, and so share their lists of rows, while a trace is rewritten."""

    def __init__(self, names: GroupInputs, group: Iterable[Carried], stage: Stage, inputs: Mapping[str, Value]) -> None:
        self.names, (self.capacity,), (self.length,) = names, inputs[names.capacity].shape, inputs[names.length].shape
        self.earlier = _Change(True, *(inputs[x].shape[0] if x in inputs else 0 for x in (names.added, names.dropped)))
        """What the run's earlier stages have done to the group's list of rows."""
        sources = set(stage.placeholders.values())
        self.tensors = [
            _CarriedTensor(x, proxy(self), x.appended in sources) for x in group
        ]  # A cycle would keep weights.

    def find_change(self) -> None:
        """Finds the change that the group's tensors have in common, and makes the inputs that list their rows."""
        change, *others = [x.change() for x in self.tensors if x.has_present] or [_Change(True, 0, 0)]
        if not all(all(map(equal, other, change)) for other in others):
            raise NotPooled("tensors that grew alike no longer do")
        self.change = change
        self.rows = make(Input(self.names.rows), (), [self.length + change.written * change.appends], COUNT)
        self.fresh = make(Input(self.names.fresh), (), [change.written], COUNT)
        self.supplied = {self.names.rows: self.rows, self.names.fresh: self.fresh}


class _CarriedTensor:
    """One carried tensor while a trace is rewritten.

    `pool` starts as the pool before the run, and `write` updates it.
    """

    def __init__(self, carried: Carried, group: _Group, was_appended: bool) -> None:
        self.carried, self.group = carried, group
        self.pool = make(Input(carried.pool), (), (group.capacity, *carried.row), carried.dtype)
        spans: dict[str, tuple[Size, Size]] = {carried.input: (0, group.length)}
        if was_appended:
            _, count, dropped = group.earlier
            spans[carried.appended] = dropped, group.length + count - dropped
        self.placeholders = {x: make(Input(x), (), carried.shape(n), carried.dtype) for x, (_, n) in spans.items()}
        self.starts: dict[Value, Size] = {self.placeholders[name]: start for name, (start, _) in spans.items()}
        """The values that are read from the pool, and the place of each one's first row in the list."""
        self.past = self.present = self.placeholders[carried.input]
        self.appending: Appending | None = Appending(self.past, (), self.past)
        """What this stage appends, or None if it writes the tensor whole."""
        self.has_present = False
        """Whether the tensor's new value is known by the end of this stage."""

    @property
    def grows(self) -> bool:
        """Whether this stage appends anything to the tensor."""
        return bool(self.appending and self.appending.parts)

    def find_present(self, outputs: Mapping[str, Value], cut: Cut | None) -> None:
        """Looks for the tensor's new value among the stage's outputs, and notes whether it is made by appending."""
        name, axis = self.carried.output, self.carried.axis
        for layer in reversed(cut.rest.layers if cut else ()):
            if layer.is_a("Identity") and layer.outputs[0] == name:
                name = layer.inputs[0]
        if (earlier := self.placeholders.get(self.carried.appended)) is not None:
            self.present, self.has_present = earlier, True
        elif (present := outputs.get(name)) is not None:
            present = self.past if self.carried.may_be_omitted and 0 in present.shape else present
            if (found := appended(self.past, present, axis)) and self._row_count(*found.parts) > self._row_count(
                present
            ):
                found = None
            if (found and found.parts) or not cut:
                self.present, self.appending, self.has_present = present, found, True
                if found:
                    self.starts |= dict.fromkeys(
                        [found.kept, found.joined], self.group.length - self._row_count(found.kept)
                    )

    def change(self) -> _Change:
        shape, length = self.present.shape, self._row_count(self.present)
        wanted = self.carried.shape(length)
        if self.present.dtype != self.carried.dtype or len(shape) != len(wanted) or not all(map(equal, shape, wanted)):
            raise NotPooled(f"output {self.carried.output!r} changes its shape along more than one axis")
        if self.carried.appended in self.placeholders:
            return self.group.earlier
        if not self.appending:
            return _Change(False, length, 0)
        count = self._row_count(*self.appending.parts)
        return _Change(True, count, self.group.length + count - length)

    def row_numbers(self, x: Value) -> Value:
        """Returns the pool's row numbers for a value in `starts`."""
        return narrow(self.group.rows, 0, self.starts[x], self._row_count(x))

    def read(self, like: Value, numbers: Value) -> Value:
        """Gathers these rows from the pool, in the shape of `like`."""
        rows, axis = make(PoolRows(0), [self.pool, numbers]), self.carried.axis
        return reshape(pick(rows, 0, 0) if axis is None else move_axis(rows, 0, axis), like.shape)

    def write(self, value: Value) -> None:
        """Scatters a value's rows into the group's fresh rows of the pool."""
        count = self.group.change.written
        rows = insert_axis(value, 0) if self.carried.axis is None else move_axis(value, self.carried.axis, 0)
        rows = reshape(rows, (count, *self.carried.row))
        indices = broadcast(reshape(self.group.fresh, (count, *[1] * len(self.carried.row))), rows.shape)
        self.pool = make(Scatter(0, None, unique=True), [self.pool, indices, rows], self.pool.shape)

    def _row_count(self, *values: Value) -> Size:
        """Returns how many rows of the pool these values would fill."""
        axis = self.carried.axis
        return sum(1 if axis is None or axis >= x.rank else x.shape[axis] for x in values)


class _Rewriter:
    """Rewrites a trace's values to read and write pools.

    Whatever comes after a pool's write reads that pool as written, so that the write can be done in place.
    """

    def __init__(self, tensors: list[_CarriedTensor]) -> None:
        self._tensors, self._new, self._read = tensors, dict[Value, Value](), set[_CarriedTensor]()
        self._pooled = {x: (tensor, tensor.row_numbers(x)) for tensor in tensors for x in tensor.starts}
        """The values that are some rows of a pool, with the numbers of those rows."""

    def rewrite(self, results: list[Value]) -> dict[Value, Value]:
        """Returns the new form of each result, and leaves each tensor with its pool as written."""
        joins = {x.appending.joined: x.appending.parts for x in self._tensors if x.appending and x.grows}
        changed, pooled = self._new.keys(), self._pooled.keys()
        for value in toposort(results, lambda x: x.folded):
            if value.folded or (
                value not in joins and changed.isdisjoint(value.inputs) and pooled.isdisjoint(value.inputs)
            ):
                continue
            with within_layer(value.layer):
                if value in joins:
                    self._append(self._pooled[value][0], joins[value])
                elif not (value in self._pooled or self._select_rows(value)):
                    self._new[value] = with_inputs(value, map(self._rewritten, value.inputs))
        new = {x: self._rewritten(x) for x in results}
        for tensor in self._tensors:
            if not tensor.appending:
                with within_layer(tensor.present.layer):
                    tensor.write(_stored(new[tensor.present]))
        return new

    def _rewritten(self, x: Value) -> Value:
        if x not in self._pooled:
            return self._new.get(x, x)
        tensor, numbers = self._pooled[x]
        self._read.add(tensor)
        return tensor.read(x, numbers)

    def _append(self, tensor: _CarriedTensor, parts: Iterable[Value]) -> None:
        assert tensor.carried.axis is not None
        more = concat(list(map(self._rewritten, parts)), tensor.carried.axis)
        tensor.write(_stored(more) if tensor in self._read else more)

    def _select_rows(self, x: Value) -> bool:
        """If `x` takes some rows of a pooled value, selects their row numbers, which copies nothing.

        Returns whether so.
        """
        if not x.inputs or (source := x.inputs[0]) not in self._pooled:
            return False
        tensor, numbers = self._pooled[source]
        if (axis := tensor.carried.axis) is None:
            return False
        match x.primitive:
            case Gather(along) if along == axis and x.inputs[1].rank == 1 and source.shape[axis] > 0:
                self._pooled[x] = tensor, gather(numbers, self._rewritten(x.inputs[1]), 0)
            case View(starts, walks) if starts[axis] != 0 and all(walk.step > 0 for walk in walks if walk):
                start, rest = starts[axis], source.shape[axis] - starts[axis]
                last_rows = x if _unsliced(x, axis) is source else narrow(source, axis, start, rest)
                self._pooled[last_rows] = tensor, narrow(numbers, 0, start, rest)
                self._new[x] = view(self._rewritten(last_rows), x.shape, walks, replaced(starts, axis, 0))
            case _:
                return False
        return True


def _stored(rows: Value) -> Value:
    """Returns rows that have memory of their own, since no kernel may read the pool that it writes them to."""
    source = rows
    while is_view(source):
        source = source.inputs[0]
    return rows if source.primitive.role is Role.STORED else copy(rows)


def _symbols(shapes: Iterable[Shape]) -> frozenset[Symbol]:
    return frozenset().union(*(symbols(size) for shape in shapes for size in shape))
