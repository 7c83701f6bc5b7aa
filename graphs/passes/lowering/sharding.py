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
from typing import NamedTuple

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.arrays import copy, narrow
from lahar.graphs.ir.primitives import (
    Concat,
    Corner,
    Gather,
    Input,
    InputShard,
    Iota,
    Map,
    OutputShard,
    PoolRows,
    Reduce,
    View,
)
from lahar.graphs.ir.sizes import LARGEST_SIZE, Size, equal, recording_guards, traced_value
from lahar.graphs.ir.steps import is_view, without_views
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, make, present, toposort, within_layer
from lahar.graphs.passes.common_subexpressions import eliminate_common_subexpressions
from lahar.graphs.passes.lowering.oversize import Oversize, traced_bytes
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

MOST_SHARDS = 4096
"""The most shards of one value. A value that would need more is left whole, and can run only if it is not stored."""

PROGRESS = 0.9
"""One half must keep less than this share of a step's excess. Smaller gains would take too many shards."""


def shard(results: Sequence[Value], target: Target, shrink: int = 1) -> list[Value]:
    """Returns the sharded results. A result past one allocation stands as its first shard, and the others come last.

    Shards are at most the target's `shard_bytes`, divided by `shrink`.
    """
    order = [x for x in toposort(results, lambda x: x.folded) if not x.folded]
    sharder, new = _Sharder(order, target, target.shard_bytes // shrink), dict[Value, Value]()
    for old in order:
        with within_layer(old.layer):
            new[old] = sharder.rewrite(old, tuple(new.get(x, x) for x in old.inputs))

    firsts, others = list[Value](), list[Value]()
    for number, old in enumerate(results):
        with within_layer(old.layer):
            first, *rest = sharder.output(new.get(old, old), number)
        firsts.append(first)
        others += rest
    return eliminate_common_subexpressions([*firsts, *others], target)


class _Halving(NamedTuple):
    """One way to compute a value as two smaller ones."""

    axis: int
    is_contracted: bool
    """Whether `axis` is one that the value sums over or picks from, in its first input. If not, it is the value's."""


class _Sharder:
    """Rewrites a program's values, inputs first.

    It keeps these invariants:

    1. Whatever it returns has the same shape and elements as the value that it was given.
    2. A value that a step will compute has been halved until its step fits, as far as slicing.py has rules for it.
    3. A lazy value (oversize.py) may stay too large, since its readers will slice it.
    4. An input that is changed in place stays whole.
    """

    def __init__(self, order: Sequence[Value], target: Target, shard_bytes: int) -> None:
        self._target, self._shard_bytes, self._oversize = target, shard_bytes, Oversize(target, shard_bytes)
        pools = {x.inputs[0] for x in order if isinstance(x.primitive, PoolRows)}
        self._kept_whole = pools | {x.inputs[place] for x in order if (place := x.primitive.overwrites) is not None}

    def rewrite(self, old: Value, inputs: tuple[Value, ...]) -> Value:
        """Returns the sharded form of a value, given that of its inputs."""
        _check_indices(old)
        value = old if inputs == old.inputs else make(old.primitive, inputs, old.shape, old.dtype)
        if isinstance(value.primitive, Input):
            needs_shards = value not in self._kept_whole and self._oversize.is_too_large(value)
            return self._sharded_feed(value) if needs_shards else value
        if isinstance(value.primitive, View) and self._oversize.excess(value):
            return cropped(value, self._slice)
        if self._oversize.is_lazy(value) or isinstance(value.primitive, PoolRows):
            return value
        return self._halved_to_fit(value)

    # Feeds and outputs, which the host sees in row-major order

    def output(self, value: Value, number: int) -> list[Value]:
        """Returns a result as one tensor if an allocation holds it, and otherwise as shards that the host joins."""
        if not self._oversize.excess(value):
            return [value]
        source = without_views(value)
        if traced_bytes(value) <= self._target.tensor_bytes:
            return [value if source.primitive.overwrites is not None else self._materialized(value)]
        if traced_bytes(value) > self._target.allocation_bytes:
            return self._output_shards(value, number)

        # One allocation holds the result, but a step can only run straight through it, as a concatenation does.
        if not self._oversize.is_lazy(source) and not source.folded:
            return [value]
        return [self._in_row_major_shards(value, self._slice, lambda x, _: self._materialized(x))]

    def _output_shards(self, value: Value, number: int) -> list[Value]:
        shards: list[Value] = []

        def store(part: Value, corner: Corner) -> Value:
            shards.append(make(OutputShard(number, corner), [self._materialized(part)]))
            return shards[-1]

        self._in_row_major_shards(value, self._slice, store)
        return shards

    def _sharded_feed(self, value: Value) -> Value:
        """Returns a feed as a concatenation of shards.

        The host writes each shard of a feed that is past one allocation. A smaller feed may be a device tensor, so it
        arrives whole, and its shards are copies.
        """
        assert isinstance(value.primitive, Input)
        name, arrives_whole = value.primitive.name, traced_bytes(value) <= self._target.allocation_bytes

        def store(part: Value, corner: Corner) -> Value:
            return copy(part) if arrives_whole else make(InputShard(name, corner), (), part.shape, part.dtype)

        return self._in_row_major_shards(value, lambda x, span: narrow(x, *span), store)

    def _in_row_major_shards(
        self, value: Value, cut: Slice, store: Callable[[Value, Corner], Value], corner: Corner | None = None
    ) -> Value:
        """Halves a value along its first axes, and returns the concatenation of what `store` makes of each shard.

        Each shard is thus one range of the elements in row-major order. `corner` is where `value` starts in the whole.
        """
        corner = corner or (0,) * value.rank
        if traced_bytes(value) <= self._shard_bytes:
            return store(value, corner)
        axis = next(axis for axis, size in enumerate(value.shape) if size > 1)
        halves = [
            self._in_row_major_shards(cut(value, span), cut, store, _corner_of(span, corner))
            for span in _half_spans(value, axis)
        ]
        return joined_along(halves, axis)

    def _materialized(self, value: Value) -> Value:
        """Returns a copy of the value that is computed in shards, if it would otherwise read too large a tensor."""
        return self._halved_to_fit(copy(value)) if self._oversize.excess(value) else value

    # Computed values

    def _halved_to_fit(self, value: Value) -> Value:
        """Returns the same value, computed from and into tensors that are small enough, as far as the rules allow."""
        excess = self._oversize.step_excess(value)
        if not 0 < excess <= MOST_SHARDS * self._shard_bytes or not (halving := self._best_halving(value, excess)):
            return value
        first, second = map(self._halved_to_fit, self._halves(value, halving))
        if halving.is_contracted:
            return combined(value, first, second, _half_spans(value.inputs[0], halving.axis)[1])
        return joined_along([first, second], halving.axis)

    def _best_halving(self, value: Value, excess: int) -> _Halving | None:
        """Returns the halving with the least memory traffic, among those that reduce the step's `excess` enough."""
        halvings = [_Halving(axis, is_contracted=False) for axis in range(value.rank)]
        halvings += [_Halving(axis, is_contracted=True) for axis in contracted_axes(value)]
        traffic = {}
        with recording_guards():  # The guards of these trials are dropped, since any choice is right.
            for halving in halvings:
                halves = self._halves(value, halving)
                left = [self._oversize.step_excess(x) for x in halves]
                if halves and max(left) < excess and min(left) < PROGRESS * excess:
                    traffic[halving] = sum(map(self._oversize.traffic, halves))
        return min(traffic, key=traffic.__getitem__, default=None)

    def _halves(self, value: Value, halving: _Halving) -> list[Value]:
        """Returns the two slices or partial results of a halving, or an empty list if it cannot be done."""
        if not halving.is_contracted:
            halves = present(slice_of(value, span, self._slice) for span in _half_spans(value, halving.axis))
            return halves if len(halves) == 2 else []

        # Each partial result is as large as the value, and a gather's needs all the indices. So those must fit first.
        is_gather = isinstance(value.primitive, Gather)
        if self._oversize.is_too_large(value) or (is_gather and self._oversize.excess(value.inputs[1])):
            return []
        return [partial_result(value, span, self._slice) for span in _half_spans(value.inputs[0], halving.axis)]

    def _slice(self, value: Value, span: Span) -> Value:
        """Returns a slice of a value that depends on no oversized tensor, if the rules allow.

        A slice of a value that fits is a plain view. A slice of a weight is a weight of its own, so that all shards
        look alike and share their kernels.
        """
        axis, start, length = span
        if equal(length, value.shape[axis]):
            return value
        is_fixed = isinstance(start, int) and isinstance(length, int)
        is_weights = is_fixed and (value.folded or self._oversize.is_packed_weights(value))
        if not (self._oversize.excess(value) or is_weights or _follows_reductions(value)):
            return narrow(value, *span)
        if value.folded and not is_fixed:  # A weight's size is fixed, so one cut serves up to the next power of two.
            start, rounded = int(start), _next_power_of_two(length)
            covering = self._slice(value, Span(axis, start, min(max(rounded, length), value.shape[axis] - start)))
            return narrow(covering, axis, 0, length)
        if (found := slice_of(value, span, self._slice)) is not None:
            return found
        return copy(narrow(value, *span)) if value.folded else narrow(value, *span)


def _follows_reductions(value: Value, depth: int = 6) -> bool:
    """Whether a value joins the shards' own maxima or sums, with at most some elementwise work after that.

    Such a value is small, but a reader that took it whole would keep all those shards alive. So it is sliced too.
    """
    if isinstance(value.primitive, Concat):
        first = value.inputs[0]
        while isinstance(first.primitive, Map):
            first = first.inputs[0]  # Partial results, combined.
        return isinstance(first.primitive, Reduce)
    is_light = isinstance(value.primitive, Map) or is_view(value)
    return is_light and depth > 0 and any(_follows_reductions(x, depth - 1) for x in value.inputs)


def _next_power_of_two(size: Size) -> int:
    return 1 << (traced_value(size) - 1).bit_length()


def _half_spans(value: Value, axis: int) -> list[Span]:
    """Cuts an axis in two after the largest power of two below its size. An axis of one element gives no spans."""
    size = value.shape[axis]
    first = max(_next_power_of_two(size) // 2, 1)
    return [Span(axis, 0, first), Span(axis, first, size - first)] if size > first else []


def _corner_of(span: Span, corner: Corner) -> Corner:
    """Returns where a span of a shard starts in the whole tensor, given the shard's own corner."""
    return tuple(start + int(span.start) if axis == span.axis else start for axis, start in enumerate(corner))


def _check_indices(value: Value) -> None:
    """Refuses a range or a gather that passes 32 bits. Sharding does not widen the graph's own indices."""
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
