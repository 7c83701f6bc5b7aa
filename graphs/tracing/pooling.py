"""Rewrites a trace so that its carried inputs are read from pools, and its carried outputs written there (carry.py).

    present = Concat(past, new)        pool' = Scatter(pool, fresh, new)      in place
                                ──▶    present = PoolRows(pool', rows)        never stored, if attention reads it

An output that is no such concatenation is written whole, to fresh rows, by the last stage.

The layers are traced with a *stand-in* for each tensor that is in a pool. Neither `past` nor an appended `present`
crosses a cut. They stay in their pool, and the next stage has stand-ins for them in turn.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from lahar.graphs.ir.arrays import concat, copy, insert_axis, move_axis, narrow, pick, reshape
from lahar.graphs.ir.layers import TensorType
from lahar.graphs.ir.primitives import Concat, Input, PoolRows, Scatter
from lahar.graphs.ir.sizes import Shape, Size, Symbol, equal, symbols
from lahar.graphs.ir.values import Value, broadcast, make, size_data, toposort, within_layer
from lahar.graphs.tracing.carry import Carried, Carry, GroupInputs, NotPooled
from lahar.graphs.tracing.stages import Cut, Stage
from lahar.graphs.tracing.traces import Pooling, Trace

COUNT = np.dtype(np.int32)


def pooled_stage(stage: Stage, carry: Carry, fixed: Iterable[tuple[str, int, int]]) -> Stage:
    """The form of a first stage that keeps its state in pools. `fixed` gives sizes to free axes of its other inputs."""
    carried = {x.input: x.input for group in carry for x in group}
    inputs = {name: declared for name, declared in stage.inputs.items() if name not in carried}
    for name, axis, size in fixed:
        dtype, shape = inputs[name]
        inputs[name] = TensorType(dtype, shape and (*shape[:axis], size, *shape[axis + 1 :]))
    counts: dict[str, int | None] = {}
    for number, group in enumerate(carry):
        names = GroupInputs.of(number)
        counts |= {names.capacity: None, names.length: 1 if group[0].axis is None else None}
    return _with_pools(replace(stage, inputs=inputs), carry, carried, counts)


def appended(past: Value, present: Value, axis: int | None) -> list[Value] | None:
    """What is appended to `past` to make `present`, or None if it is made in another way."""
    if present is past:
        return []
    appends = axis is not None and present.primitive == Concat(axis) and present.inputs[0] is past
    return list(present.inputs[1:]) if appends else None


class PooledState:
    """A stage's state while the stage is traced. The layers get `stand_ins`, and `rewrite` then removes those."""

    def __init__(self, stage: Stage, inputs: Mapping[str, Value]) -> None:
        self._stage = stage
        self._groups = [_Group(GroupInputs.of(n), group, stage, inputs) for n, group in enumerate(stage.carry)]
        self._tensors = [tensor for group in self._groups for tensor in group.tensors]
        self._made = {name: x for tensor in self._tensors for name, x in tensor.stand_ins.items()}
        self.stand_ins = {name: self._made[source] for name, source in stage.stand_ins.items()}

    def rewrite(self, trace: Trace) -> Trace:
        cut, groups, tensors = trace.cut, self._groups, self._tensors
        outputs = trace.outputs | {
            name: self._made[x] for name, x in (cut.passed if cut else {}).items() if x in self._made
        }
        pools = {tensor.carried.pool: tensor.pool for tensor in tensors}
        for tensor in tensors:
            tensor.find_present(outputs, cut)
        for group in groups:
            group.settle()
        new = _rewrite([*outputs.values(), *(flag for flag, _ in trace.checks)], tensors)

        if cut:
            pooled = {x: name for tensor in tensors for name, x in tensor.stand_ins.items()}
            pooled |= {tensor.present: tensor.carried.appended for tensor in tensors if tensor.parts}
            stand_ins = {
                name: pooled[x] for name, x in outputs.items() if x in pooled and name not in cut.rest.read_back
            }
            unwanted = stand_ins.keys() - cut.read_back - set(cut.layer.reads if cut.layer else ())
            cut = self._carry_across(cut, stand_ins)
        else:
            unwanted = {tensor.carried.output for tensor in tensors}
        outputs = {name: new[x] for name, x in outputs.items() if name not in unwanted}
        return replace(
            trace,
            outputs=outputs | {x.carried.pool: x.pool for x in tensors if x.pool is not pools[x.carried.pool]},
            checks=tuple((new[flag], message) for flag, message in trace.checks),
            supplied=trace.supplied | {name: x for group in groups for name, x in group.supplied.items()},
            cut=cut,
            pooling=Pooling(pools, tuple(x.appends for x in groups), tuple(x.count for x in groups)),
            ragged=self._ragged(trace, () if cut else outputs.values(), pools.values()),
        )

    def _carry_across(self, cut: Cut, stand_ins: dict[str, str]) -> Cut:
        counts = {group.names.length: group.length for group in self._groups}
        counts |= {group.names.capacity: group.capacity for group in self._groups}
        counts |= {group.names.added: group.count for group in self._groups}
        rest = replace(cut.rest, inputs={name: x for name, x in cut.rest.inputs.items() if name not in stand_ins})
        fixed = {name: size if isinstance(size, int) else None for name, size in counts.items()}
        return replace(
            cut,
            rest=_with_pools(rest, self._stage.carry, stand_ins, fixed),
            passed={name: x for name, x in cut.passed.items() if x not in self._made},
            measured=cut.measured | {name: size_data([size], (1,), COUNT) for name, size in counts.items()},
        )

    def _ragged(self, trace: Trace, *common: Iterable[Value]) -> frozenset[Symbol]:
        """The states' lengths, and all other sizes but those that runs must have in common."""
        if not (lengths := _symbols((group.length,) for group in self._groups)):
            return lengths
        deciding = (trace.inputs[name].shape for name in self._stage.read_back & trace.inputs.keys())
        counts = tuple(group.count for group in self._groups)
        alike = _symbols([*(x.shape for values in common for x in values), *deciding, counts])
        return lengths | _symbols([*(x.shape for x in trace.inputs.values()), *trace.contents.values()]) - alike


def _with_pools(stage: Stage, carry: Carry, stand_ins: dict[str, str], counts: Mapping[str, int | None]) -> Stage:
    """`counts` are the inputs that give numbers of rows. Those that are None may vary."""
    inputs = stage.inputs | {name: TensorType(COUNT, (count,)) for name, count in counts.items()}
    measures = stage.measures | dict.fromkeys(counts, (1,))
    return replace(stage, inputs=inputs, measures=measures, carry=carry, stand_ins=stand_ins)


class _Group:
    def __init__(self, names: GroupInputs, group: Iterable[Carried], stage: Stage, inputs: Mapping[str, Value]) -> None:
        self.names, (self.capacity,), (self.length,) = names, inputs[names.capacity].shape, inputs[names.length].shape
        self.added = inputs[names.added].shape[0] if names.added in inputs else 0
        earlier = set(stage.stand_ins.values())
        self.tensors = [_Tensor(x, self, x.appended in earlier) for x in group]

    def settle(self) -> None:
        """Finds whether it is appended to and how many rows are written, and makes the inputs that list the rows."""
        changes = [tensor.change() for tensor in self.tensors if tensor.is_settled]
        (self.appends, self.count), *others = changes or [(True, 0)]
        if not all(appends == self.appends and equal(count, self.count) for appends, count in others):
            raise NotPooled("tensors that grew alike no longer do")
        self.rows = make(Input(self.names.rows), (), [self.length + self.count * self.appends], COUNT)
        self.fresh = make(Input(self.names.fresh), (), [self.count], COUNT)
        self.supplied = {self.names.rows: self.rows, self.names.fresh: self.fresh}


class _Tensor:
    """One carried tensor while the trace is rewritten. `pool` is its pool before the run's write, and then after."""

    def __init__(self, carried: Carried, group: _Group, was_appended: bool) -> None:
        self.carried, self.group = carried, group
        self.pool = make(Input(carried.pool), (), (group.capacity, *carried.row), carried.dtype)
        lengths = {carried.input: group.length} | (
            {carried.appended: group.length + group.added} if was_appended else {}
        )
        self.stand_ins = {name: make(Input(name), (), carried.shape(n), carried.dtype) for name, n in lengths.items()}
        self.past = self.present = self.stand_ins[carried.input]
        self.parts: list[Value] | None = []
        """What this stage appends, or None if it writes the tensor whole."""
        self.is_settled = False
        """Whether it is known by now what the run makes of it."""

    def find_present(self, outputs: Mapping[str, Value], cut: Cut | None) -> None:
        name, axis = self.carried.output, self.carried.axis
        for layer in reversed(cut.rest.layers if cut else ()):
            if layer.is_a("Identity") and layer.outputs[0] == name:
                name = layer.inputs[0]
        if (earlier := self.stand_ins.get(self.carried.appended)) is not None:
            self.present, self.is_settled = earlier, True
        elif (present := outputs.get(name)) is not None:
            present = self.past if self.carried.may_be_omitted and 0 in present.shape else present
            if (parts := appended(self.past, present, axis)) or not cut:
                self.present, self.parts, self.is_settled = present, parts, True

    def change(self) -> tuple[bool, Size]:
        """Whether it is appended to, and how many rows are written."""
        axis, shape = self.carried.axis, self.present.shape
        length = 1 if axis is None or axis >= len(shape) else shape[axis]
        wanted = self.carried.shape(length)
        if self.present.dtype != self.carried.dtype or len(shape) != len(wanted) or not all(map(equal, shape, wanted)):
            raise NotPooled(f"output {self.carried.output!r} changes its shape along more than one axis")
        return (False, length) if self.parts is None else (True, length - self.group.length)

    def read(self, like: Value) -> Value:
        axis = self.carried.axis
        rows = make(PoolRows(0), [self.pool, narrow(self.group.rows, 0, 0, 1 if axis is None else like.shape[axis])])
        return reshape(pick(rows, 0, 0) if axis is None else move_axis(rows, 0, axis), like.shape)

    def write(self, value: Value) -> None:
        rows = insert_axis(value, 0) if self.carried.axis is None else move_axis(value, self.carried.axis, 0)
        rows = reshape(rows, (self.group.count, *self.carried.row))
        indices = broadcast(reshape(self.group.fresh, (self.group.count, *[1] * len(self.carried.row))), rows.shape)
        self.pool = make(Scatter(0, None, unique=True), [self.pool, indices, rows], self.pool.shape)


def _rewrite(results: list[Value], tensors: list[_Tensor]) -> dict[Value, Value]:
    """Whatever comes after a pool's write reads that pool as written, so that the write can be done in place."""
    stand_ins, new = {x: tensor for tensor in tensors for x in tensor.stand_ins.values()}, dict[Value, Value]()
    appending = {tensor.present: tensor for tensor in tensors if tensor.parts}
    read: set[Value] = set()

    def now(x: Value) -> Value:
        if x in stand_ins:
            read.add(x)
        return stand_ins[x].read(x) if x in stand_ins else new[x]

    for value in toposort(results, lambda x: x.folded):
        with within_layer(value.layer):
            if tensor := appending.get(value):
                assert tensor.parts and tensor.carried.axis is not None
                more = concat(list(map(now, tensor.parts)), tensor.carried.axis)
                tensor.write(copy(more) if tensor.past in read else more)  # A kernel must not read what it changes.
                new[value] = tensor.read(value)
            elif value.folded or value in stand_ins or (inputs := tuple(map(now, value.inputs))) == value.inputs:
                new[value] = value
            else:
                new[value] = make(value.primitive, inputs, value.shape, value.dtype)
    new |= {x: tensor.read(x) for x, tensor in stand_ins.items()}
    for tensor in tensors:
        if tensor.parts is None:
            with within_layer(tensor.present.layer):
                tensor.write(copy(new[tensor.present]))
    return new


def _symbols(shapes: Iterable[Shape]) -> frozenset[Symbol]:
    return frozenset().union(*(symbols(size) for shape in shapes for size in shape))
