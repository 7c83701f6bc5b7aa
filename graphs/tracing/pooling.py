"""Rewrites a trace so that its carried inputs are read from pools, and its carried outputs written there (carry.py).

    present = Concat(past, new)        pool' = Scatter(pool, fresh, new)      in place
                                ──▶    present = PoolRows(pool', rows)        never stored, if attention reads it

An output that is no such concatenation is written whole, to fresh rows.
"""

from dataclasses import replace

import numpy as np

from lahar.graphs.ir.arrays import concat, copy, insert_axis, move_axis, narrow, pick, reshape
from lahar.graphs.ir.primitives import Concat, Input, PoolRows, Scatter
from lahar.graphs.ir.sizes import Shape, Size, Symbol, equal, symbols
from lahar.graphs.ir.values import Value, broadcast, make, toposort, within_layer
from lahar.graphs.tracing.carry import Carried, Carry, GroupInputs, NotPooled, is_placeholder
from lahar.graphs.tracing.traces import Pooling, Trace


def stand_ins(carry: Carry, inputs: dict[str, Value]) -> dict[str, Value]:
    """The carried inputs, for the layers to be traced with."""
    return {
        x.input: make(Input(x.input), (), x.shape(inputs[GroupInputs.of(number).length].shape[0]), x.dtype)
        for number, group in enumerate(carry.groups)
        for x in group
    }


def pool_state(trace: Trace, carry: Carry, pasts: dict[str, Value]) -> Trace:
    """`pasts` are the stand-ins that it was traced with."""
    if trace.cut:
        raise NotPooled("it runs in stages")
    groups = [_Group(GroupInputs.of(number), group, trace, pasts) for number, group in enumerate(carry.groups)]
    tensors = [tensor for group in groups for tensor in group.tensors]
    new = _rewrite([*trace.outputs.values(), *(flag for flag, _ in trace.checks)], tensors)

    carried = {tensor.carried.output for tensor in tensors}
    outputs = {name: new[x] for name, x in trace.outputs.items() if name not in carried}
    lengths = frozenset().union(*(symbols(group.length) for group in groups))
    pools = tuple(trace.inputs[tensor.carried.pool] for tensor in tensors)
    shared = _symbols([*(x.shape for x in (*outputs.values(), *pools)), tuple(group.count for group in groups)])
    ragged = lengths | _symbols([x.shape for x in trace.inputs.values()]) - shared if lengths else lengths
    return replace(
        trace,
        outputs=outputs | {x.carried.pool: x.pool for x in tensors if x.pool not in pools},
        checks=tuple((new[flag], message) for flag, message in trace.checks),
        supplied=trace.supplied | {name: x for group in groups for name, x in group.supplied.items()},
        pooling=Pooling(pools, tuple(x.appends for x in groups), tuple(x.count for x in groups), tuple(sorted(ragged))),
    )


def appended(past: Value, present: Value, axis: int | None) -> list[Value] | None:
    """What is appended to `past` to make `present`, or None if it is made in another way."""
    if present is past:
        return []
    appends = axis is not None and present.primitive == Concat(axis) and present.inputs[0] is past
    return list(present.inputs[1:]) if appends else None


class _Group:
    def __init__(self, names: GroupInputs, group: tuple[Carried, ...], trace: Trace, pasts: dict[str, Value]) -> None:
        self.length = 1 if group[0].axis is None else trace.inputs[names.length].shape[0]
        self.tensors = []
        for x in group:
            past, present = pasts[x.input], trace.outputs[x.output]
            present = past if is_placeholder(x.output, present.shape, trace.inputs) else present
            self.tensors.append(_Tensor(x, self, past, present, trace.inputs[x.pool]))
        (self.appends, self.count), *others = (tensor.change() for tensor in self.tensors)
        if not all(appends == self.appends and equal(count, self.count) for appends, count in others):
            raise NotPooled("tensors that grew alike no longer do")
        self.rows = make(Input(names.rows), (), [self.length + self.count * self.appends], np.int32)
        self.fresh = make(Input(names.fresh), (), [self.count], np.int32)
        self.supplied = {names.rows: self.rows, names.fresh: self.fresh}


class _Tensor:
    """One carried tensor while the trace is rewritten. `pool` is its pool before the run's write, and then after."""

    def __init__(self, carried: Carried, group: _Group, past: Value, present: Value, pool: Value) -> None:
        self.carried, self.group, self.past, self.present, self.pool = carried, group, past, present, pool
        self.parts = appended(past, present, carried.axis)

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
    pasts, new = {tensor.past: tensor for tensor in tensors}, dict[Value, Value]()
    appending = {tensor.present: tensor for tensor in tensors if tensor.parts}
    read: set[Value] = set()

    def now(x: Value) -> Value:
        if x in pasts:
            read.add(x)
        return pasts[x].read(x) if x in pasts else new[x]

    for value in toposort(results, lambda x: x.folded):
        with within_layer(value.layer):
            if tensor := appending.get(value):
                assert tensor.parts and tensor.carried.axis is not None
                more = concat(list(map(now, tensor.parts)), tensor.carried.axis)
                tensor.write(copy(more) if tensor.past in read else more)  # A kernel must not read what it changes.
                new[value] = tensor.read(value)
            elif value.folded or value in pasts or (inputs := tuple(map(now, value.inputs))) == value.inputs:
                new[value] = value
            else:
                new[value] = make(value.primitive, inputs, value.shape, value.dtype)
    new |= {past: tensor.read(past) for past, tensor in pasts.items()}
    for tensor in tensors:
        if tensor.parts is None:
            with within_layer(tensor.present.layer):
                tensor.write(copy(new[tensor.present]))
    return new


def _symbols(shapes: list[Shape]) -> frozenset[Symbol]:
    return frozenset().union(*(symbols(size) for shape in shapes for size in shape))
