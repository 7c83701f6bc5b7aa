"""Shards the tensors that are too large for the device, so that no kernel, binding or allocation meets one.

A value is halved until it and its operands fit, and becomes a concatenation of its shards. That is never stored: each
reader is halved too, and a slice of a concatenation is only the shards that it overlaps (slicing.py).

    relu(x @ w)     becomes     concat(relu(x @ w[:, :n]), relu(x @ w[:, n:]))

Each halving takes the axis along which the halves read least. So a matmul divides its weights, a convolution its rows,
and a reader follows its input's shards. Where only a contracted axis helps, the halves' results are combined. Shards
are a power of two long, but for the last, so those of different tensors line up and share their kernels.

A primitive that has no rule reads its operands whole, and the planner refuses any that is past one allocation.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.arrays import copy, narrow
from lahar.graphs.ir.primitives import (
    Concat,
    Corner,
    Gather,
    IndexedWeights,
    Input,
    InputShard,
    Iota,
    Map,
    MatMul,
    OutputShard,
    Pad,
    PoolRows,
    Reduce,
    View,
    Words,
    broadcasts,
    slides,
)
from lahar.graphs.ir.sizes import LARGEST_SIZE, equal, recording_guards, traced_value
from lahar.graphs.ir.steps import is_free, is_view, without_views
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, make, present, toposort, within_layer
from lahar.graphs.passes.common_subexpressions import eliminate_common_subexpressions
from lahar.graphs.passes.lowering.slicing import (
    Slice,
    Span,
    combined,
    contracted_axes,
    cropped,
    joined_along,
    partial_result,
    slice_of,
)
from lahar.graphs.passes.matmul import DEQUANTIZING

MOST_SHARDS = 4096
"""A value that would need more is left whole. It can then run only if it is never stored."""

PROGRESS = 0.9
"""A halving must leave less than this part of what is too large. Smaller gains would take too many shards."""

UNPACKING_OPERANDS = 5
"""A matmul's left side, indices, codes, scales and zero points. With fewer bindings, weights may be stored unpacked."""


def shard(results: Sequence[Value], target: Target, shrink: int = 1) -> list[Value]:
    """The results, and then the other shards of those that are past one allocation."""
    order = [x for x in toposort(results, lambda x: x.folded) if not x.folded]
    sharder, new = _Sharder(order, target, target.shard_bytes // shrink), dict[Value, Value]()
    for old in order:
        with within_layer(old.layer):
            new[old] = sharder.rewrite(old, tuple(new.get(x, x) for x in old.inputs))
    outputs = []
    for number, old in enumerate(results):
        with within_layer(old.layer):
            outputs.append(sharder.output(new.get(old, old), number))
    return eliminate_common_subexpressions(
        [*(own[0] for own in outputs), *(x for own in outputs for x in own[1:])], target
    )


def _bytes(value: Value) -> int:
    """In this trace, with no guard. Any sharding is right, and the program guards the sizes of what it stores."""
    return traced_value(value.count) * value.dtype.itemsize


class _Sharder:
    def __init__(self, order: Sequence[Value], target: Target, shard_bytes: int) -> None:
        self._target, self._shard_bytes = target, shard_bytes
        self._is_weights, self._is_logits = cache(self._follows_weights), cache(self._follows_scores)
        self._pools = {x.inputs[0] for x in order if isinstance(x.primitive, PoolRows)}
        self._pools.update(x.inputs[place] for x in order if (place := x.primitive.overwrites) is not None)
        """A state's pools, and all else that is changed in place."""
        self._largest: dict[Value, int] = {}

    def rewrite(self, old: Value, inputs: tuple[Value, ...]) -> Value:
        _check_indices(old)
        value = old if inputs == old.inputs else make(old.primitive, inputs, old.shape, old.dtype)
        if isinstance(value.primitive, Input):
            return self._input(value) if value not in self._pools and self._is_large(value) else value
        if isinstance(value.primitive, View) and self._excess(value):
            return cropped(value, self._cut)
        return value if self._is_lazy(value) or isinstance(value.primitive, PoolRows) else self._fit(value)

    def output(self, value: Value, number: int) -> list[Value]:
        """A result as one tensor if an allocation holds it, and otherwise as shards that the host puts together."""
        if not self._excess(value):
            return [value]
        if _bytes(value) <= self._target.tensor_bytes:
            return [value if without_views(value).primitive.overwrites is not None else self._computed(value)]
        if _bytes(value) > self._target.allocation_bytes:
            shards: list[Value] = []
            self._by_rows(value, self._cut, partial(self._output_shard, shards, number))
            return shards
        if not self._is_lazy(source := without_views(value)) and not source.folded:
            return [value]
        return [self._by_rows(value, self._cut, lambda x, _: self._computed(x))]

    def _output_shard(self, shards: list[Value], number: int, value: Value, corner: Corner) -> Value:
        shards.append(make(OutputShard(number, corner), [self._computed(value)]))
        return shards[-1]

    def _input(self, value: Value) -> Value:
        """The host writes each shard of a feed that is past one allocation. Any other may be a device tensor."""
        assert isinstance(value.primitive, Input)
        name, is_whole = value.primitive.name, _bytes(value) <= self._target.allocation_bytes

        def stored(x: Value, corner: Corner) -> Value:
            return copy(x) if is_whole else make(InputShard(name, corner), (), x.shape, x.dtype)

        return self._by_rows(value, lambda x, span: narrow(x, *span), stored)

    def _by_rows(
        self, value: Value, cut: Slice, finish: Callable[[Value, Corner], Value], corner: Corner | None = None
    ) -> Value:
        """Halves a value along its first axes, so that each shard is one range of its elements in row-major order."""
        corner = corner or (0,) * value.rank
        if _bytes(value) <= self._shard_bytes:
            return finish(value, corner)
        axis = next(axis for axis, size in enumerate(value.shape) if size > 1)
        halves = [self._by_rows(cut(value, span), cut, finish, _moved(corner, span)) for span in _halved(value, axis)]
        return joined_along(halves, axis)

    def _computed(self, value: Value) -> Value:
        return self._fit(copy(value)) if self._excess(value) else value

    def _fit(self, value: Value) -> Value:
        """The same value, computed from and into tensors that are small enough, as far as the rules allow."""
        if not 0 < (excess := self._excess(*_step(value))) <= MOST_SHARDS * self._shard_bytes:
            return value
        costs = {}
        with recording_guards():  # They are dropped, since any choice is right.
            for way in [*((n, False) for n in range(value.rank)), *((n, True) for n in contracted_axes(value))]:
                halves = self._halves(value, *way)
                left = [self._excess(*_step(x)) for x in halves]
                if halves and max(left) < excess and min(left) < PROGRESS * excess:
                    costs[way] = sum(map(self._traffic, halves))
        if not costs:
            return value
        axis, contracted = min(costs, key=costs.__getitem__)
        first, second = map(self._fit, self._halves(value, axis, contracted))
        if contracted:
            return combined(value, first, second, _halved(value.inputs[0], axis)[1])
        return joined_along([first, second], axis)

    def _halves(self, value: Value, axis: int, contracted: bool) -> list[Value]:
        """Partial results are combined whole, so a value is halved along its own axes until they would fit."""
        if not contracted:
            halves = present(slice_of(value, span, self._cut) for span in _halved(value, axis))
            return halves if len(halves) == 2 else []
        if self._is_large(value) or (isinstance(value.primitive, Gather) and self._excess(value.inputs[1])):
            return []
        return [partial_result(value, span, self._cut) for span in _halved(value.inputs[0], axis)]

    def _cut(self, value: Value, span: Span) -> Value:
        """A slice. Of what fits, it is a view. Of a weight, it is a weight of its own, so that shards look alike."""
        axis, start, length = span
        if equal(length, value.shape[axis]):
            return value
        is_fixed = isinstance(start, int) and isinstance(length, int)
        is_weights = is_fixed and (value.folded or self._is_weights(value))
        if not (self._excess(value) or is_weights or _follows_reductions(value)):
            return narrow(value, *span)
        if value.folded and not is_fixed:  # A weight has a fixed size, so it is cut for all lengths in an octave.
            start, octave = int(start), 1 << (traced_value(length) - 1).bit_length()
            covering = self._cut(value, Span(axis, start, min(max(octave, length), value.shape[axis] - start)))
            return narrow(covering, axis, 0, length)
        if (found := slice_of(value, span, self._cut)) is not None:
            return found
        return copy(narrow(value, *span)) if value.folded else narrow(value, *span)

    def _follows_weights(self, value: Value) -> bool:
        """Whether it is packed or indexed weights, or follows from them alone. A matmul works those out for itself."""
        if value.folded or not isinstance(value.primitive, DEQUANTIZING | Words):
            return isinstance(value.primitive, IndexedWeights)
        return all(x.folded or self._is_weights(x) for x in value.inputs)

    def _follows_scores(self, value: Value) -> bool:
        """Whether it is on the way to attention's logits, which its kernel works out for itself."""
        if isinstance(value.primitive, MatMul):
            return value.primitive.scores
        moves = isinstance(value.primitive, Map) or is_view(value)
        return moves and not value.folded and any(map(self._is_logits, value.inputs))

    def _is_lazy(self, value: Value) -> bool:
        """Whether it is left as it is until a reader slices it."""
        if value.folded:
            return is_view(value)
        moves = is_free(value) or isinstance(value.primitive, Concat | Pad | Iota)
        return self._is_weights(value) | self._is_logits(value) | moves

    def _is_large(self, value: Value) -> bool:
        """Whether it might be stored, and would then be too large."""
        source = without_views(value)
        if broadcasts(value) or slides(value) or isinstance(source.primitive, PoolRows | IndexedWeights):
            return False
        if self._is_weights(value) and self._target.max_operands >= UNPACKING_OPERANDS:
            return False
        return _bytes(value) > self._shard_bytes

    def _excess(self, *values: Value) -> int:
        """The bytes of the largest tensor behind each value, through lazy ones, if that tensor is too large."""
        for x in toposort(values, lambda x: x in self._largest or not self._is_lazy(x)):
            if x not in self._largest:
                behind = [self._largest[source] for source in x.inputs] if self._is_lazy(x) else []
                self._largest[x] = max([_bytes(x) * self._is_large(x), *behind])
        return sum(self._largest[x] for x in values)

    def _traffic(self, value: Value) -> int:
        """The bytes that computing a value writes and reads. Each tensor also counts whole, however little is read."""
        total, behind = _bytes(value), toposort(value.inputs, lambda x: not self._is_lazy(x))
        for reader in [value, *filter(self._is_lazy, behind)]:
            for size in (_bytes(x) for x in reader.inputs if not self._is_lazy(x)):
                total += size + (min(size, _bytes(reader)) if is_view(reader) else size)
        return total


def _step(value: Value) -> tuple[Value, ...]:
    """What the device holds to compute a value."""
    return (value,) if value.folded else (value, *value.inputs)


def _follows_reductions(value: Value, depth: int = 6) -> bool:
    """Whether it is shards' own maxima or sums, or little more. Taken whole, it would keep all those shards alive."""
    if isinstance(value.primitive, Concat):
        first = value.inputs[0]
        while isinstance(first.primitive, Map):
            first = first.inputs[0]  # Partial results, combined.
        return isinstance(first.primitive, Reduce)
    is_light = isinstance(value.primitive, Map) or is_view(value)
    return is_light and depth > 0 and any(_follows_reductions(x, depth - 1) for x in value.inputs)


def _halved(value: Value, axis: int) -> list[Span]:
    size = value.shape[axis]
    first = max((1 << (traced_value(size) - 1).bit_length()) // 2, 1)
    return [Span(axis, 0, first), Span(axis, first, size - first)] if size > first else []


def _moved(corner: Corner, span: Span) -> Corner:
    return tuple(start + int(span.start) * (axis == span.axis) for axis, start in enumerate(corner))


def _check_indices(value: Value) -> None:
    """Shards are indexed from their own starts, but a graph's own indices have 32 bits."""
    match value.primitive:
        case Iota() if value.count > LARGEST_SIZE:
            count = value.count
        case Gather(axis) if value.inputs[0].shape[axis] > LARGEST_SIZE:
            count = value.inputs[0].shape[axis]
        case _:
            return
    raise UnsupportedError(
        f"layer {value.layer!r} numbers {traced_value(count):,} elements, but an index can reach only {LARGEST_SIZE:,}"
    )
