"""Computes a slice of a value from slices of its inputs, with one rule for each primitive. sharding.py uses it."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from lahar.graphs.ir.arrays import concat, copy, full, gather, merge_axes, narrow, reshape
from lahar.graphs.ir.primitives import (
    ArgSort,
    Attention,
    Bits,
    Concat,
    Convolution,
    Copy,
    FoldBarrier,
    Gather,
    Iota,
    Map,
    MatMul,
    Pad,
    Reduce,
    Reshape,
    Scan,
    View,
    Walk,
    Words,
)
from lahar.graphs.ir.sizes import Size, equal, product, replaced, traced_value
from lahar.graphs.ir.values import Value, apply, cast, make, present, view, where


class Span(NamedTuple):
    """A range of `length` elements along one axis."""

    axis: int
    start: Size
    length: Size

    def along(self, axis: int) -> "Span":
        return self._replace(axis=axis)


Slice: TypeAlias = Callable[[Value, Span], Value]
"""The function through which the rules get a slice of an input. It may apply the rules again."""


def slice_of(value: Value, span: Span, cut: Slice) -> Value | None:
    """Returns a slice of the value that is computed from slices of its inputs, or None if no rule gives one."""
    (axis, start, length), inputs, last = span, value.inputs, value.rank - 1
    shape = replaced(value.shape, axis, length)

    def remade(*spans: Span | None) -> Value:
        parts = [x if own is None else cut(x, own) for x, own in zip(inputs, spans, strict=True)]
        return make(value.primitive, parts, shape, value.dtype)

    match value.primitive:
        case Copy() if value.folded:  # A shard of a weight.
            return copy(narrow(inputs[0], *span))
        case Map() | Copy() | FoldBarrier():
            return remade(*[span] * len(inputs))
        case View():
            stack = _columns_of_stack(value, span, cut)
            return cropped(narrow(value, *span), cut) if stack is None else stack
        case Reshape():
            return _reshaped(value, span, cut)
        case Iota():
            return make(Iota(), (), shape, value.dtype) + start
        case Pad(starts, fill):
            if not (inner := _overlap(span, starts[axis], inputs[0].shape[axis])):
                return full(shape, fill, value.dtype)
            x, before = cut(inputs[0], inner), starts[axis] + inner.start - start
            return x if x.shape == shape else make(Pad(replaced(starts, axis, before), fill), [x], shape)
        case Concat(joined) if joined == axis:
            offsets = (sum(x.shape[axis] for x in inputs[:place]) for place in range(len(inputs)))
            overlaps = [(x, _overlap(span, offset, x.shape[axis])) for x, offset in zip(inputs, offsets, strict=True)]
            return joined_along([cut(x, own) for x, own in overlaps if own], axis)
        case Concat():
            return remade(*[span] * len(inputs))
        case Gather(first):
            end = first + inputs[1].rank
            if first <= axis < end:
                return remade(None, span.along(axis - first))
            return remade(span if axis < first else span.along(axis - end + first + 1), None)
        case Bits(width) if axis == last:
            each = 8 // width
            return remade(Span(axis, start // each, length // each)) if start % each == 0 == length % each else None
        case Words() if axis == last:
            return remade(Span(axis, 4 * start, 4 * length))
        case Bits() | Words() | Reduce():
            return remade(span)
        case Scan(axis=along) if along != axis:
            return remade(span)
        case ArgSort() if axis != last:
            return remade(span)
        case Attention(parts=parts) if parts:
            return None if axis >= last - 1 else remade(span, span if axis < last - 2 else None)
        case MatMul() | Attention():
            return remade(None if axis == last else span, None if axis == last - 1 else span)
        case Convolution(strides, dilations) if axis > 1:  # Neighbouring slices both read the halo between them.
            stride, window = strides[axis - 2], (inputs[1].shape[axis] - 1) * dilations[axis - 2] + 1
            return remade(Span(axis, start * stride, (length - 1) * stride + window), None)
        case Convolution(groups=groups) if axis == 0 or groups == 1:
            return remade(span, None) if axis == 0 else remade(None, span.along(0))
    return None


def contracted_axes(value: Value) -> list[int]:
    """Returns the axes of the first input that the value sums over, or picks from."""
    match value.primitive:
        case Reduce(axes=axes):
            return list(axes)
        case MatMul():
            return [value.rank - 1]
        case Gather(axis):
            return [axis]
    return []


def partial_result(value: Value, span: Span, cut: Slice) -> Value:
    """Returns the value as it would be if one of its `contracted_axes` had only this span."""
    x = cut(value.inputs[0], span)
    match value.primitive:
        case MatMul():
            return make(value.primitive, [x, cut(value.inputs[1], span.along(span.axis - 1))], dtype=value.dtype)
        case Gather(axis):
            return gather(x, cast(value.inputs[1], np.int32) - span.start, axis)
    return make(value.primitive, [x], dtype=value.dtype)


def combined(value: Value, first: Value, second: Value, span: Span) -> Value:
    """Returns the value from two partial results. The second is for `span`, and the first for all before that span."""
    match value.primitive:
        case Reduce(function):
            return apply(function, first, second)
        case Gather(axis):
            table, indices = value.inputs
            indices = reshape(cast(indices, np.int32), (*indices.shape, *[1] * (table.rank - axis - 1)))
            return where(indices < span.start, first, second)
    return first + second


def cropped(value: Value, cut: Slice) -> Value:
    """Returns the same view, taken of only the part of its input that it shows."""
    if not isinstance(primitive := value.primitive, View):
        return value
    x, firsts, lasts = value.inputs[0], list(primitive.starts), list(primitive.starts)
    for walk, size in zip(primitive.walks, value.shape, strict=True):
        if walk:
            (lasts if walk.step > 0 else firsts)[walk.axis] += walk.step * (size - 1)
    starts = list(primitive.starts)
    for axis, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        part = cut(x, Span(axis, first, last + 1 - first))
        if not (isinstance(part.primitive, View) and part.inputs[0] is x):  # That would be no smaller.
            x, starts[axis] = part, starts[axis] - first
    return view(x, value.shape, primitive.walks, starts)


def joined_along(parts: list[Value], axis: int) -> Value:
    """Returns one flat concatenation, even if some parts are themselves concatenations along that axis."""
    return concat([x for part in parts for x in (part.inputs if part.primitive == Concat(axis) else [part])], axis)


def _columns_of_stack(stack: Value, span: Span, cut: Slice) -> Value | None:
    """Slices the columns of a stack of packed matrices, whose rows in memory are every matrix's columns in turn.

    Returns None unless `stack` is a view that splits its input's first axis into the matrices and the span's axis.
    """
    assert isinstance(stack.primitive, View)
    (rows,), walks, (matrices, *_), columns = stack.inputs, stack.primitive.walks, stack.shape, stack.shape[span.axis]
    splits = [(axis, walk.step) for axis, walk in enumerate(walks) if walk and walk.axis == 0]
    if splits != [(0, columns), (span.axis, 1)] or rows.shape[0] != matrices * columns:
        return None

    def chosen(x: Value) -> Value | None:
        """Returns x with only the rows that hold the span's columns, or None if its primitive mixes rows."""
        shape, primitive = replaced(x.shape, 0, matrices * span.length), x.primitive
        if isinstance(primitive, View) and primitive.walks[0] is None:
            return make(primitive, x.inputs, shape)
        if x.folded:
            source = x.inputs[0] if primitive == Copy() else x
            return copy(reshape(cut(reshape(source, replaced(x.shape, 0, matrices, columns)), span.along(1)), shape))
        keeps_rows = all(source.shape[:1] == x.shape[:1] for source in x.inputs) and x.rank > 1
        if isinstance(primitive, View):
            first, *others = primitive.walks
            keeps_rows &= first == Walk(0) and not any(walk and walk.axis == 0 for walk in others)
        inputs = (
            present(map(chosen, x.inputs)) if keeps_rows and isinstance(primitive, Map | View | Reshape | Bits) else []
        )
        return make(primitive, inputs, shape, x.dtype) if inputs and len(inputs) == len(x.inputs) else None

    if (fewer := chosen(rows)) is None:
        return None
    shape = replaced(stack.shape, span.axis, span.length)
    return view(fewer, shape, (Walk(0, int(span.length)), *walks[1:]), stack.primitive.starts)


def _overlap(span: Span, offset: Size, size: Size) -> Span | None:
    """Returns the part of a span that covers `size` elements from `offset` on, counted from that offset."""
    start, end = max(span.start - offset, 0), min(size, span.start + span.length - offset)
    return Span(span.axis, start, end - start) if start < end else None


def _reshaped(value: Value, span: Span, cut: Slice) -> Value | None:
    """Slices a reshape, if the span's axis is the first of a run of axes that the reshape regroups.

    Such a slice is one range of the run's elements, in the input as in the result.
    """
    x, axis = value.inputs[0], span.axis

    def boundary(end: int) -> int | None:
        """Returns the last input axis that has as many elements before it as axis `end` of the value has, or None."""
        before = product(value.shape[:end])
        places = [n for n in range(x.rank + 1) if traced_value(product(x.shape[:n]) - before) == 0]
        return places[-1] if places and equal(product(x.shape[: places[-1]]), before) else None

    if (first := boundary(axis)) is None:
        return None
    end, source_end = next((n, found) for n in range(axis + 1, value.rank + 1) if (found := boundary(n)))
    inner, row = product(value.shape[axis + 1 : end]), product(x.shape[first + 1 : source_end])

    def elements(start: Size, stop: Size) -> Value:
        """Returns a range of the run: part of one row, whole rows, or else a concatenation of those."""
        low, high = start // row, (stop + row - 1) // row
        aligned = equal(start, low * row), equal(stop, high * row)
        if all(aligned) or equal(high - low, 1):
            rows = merge_axes(cut(x, Span(first, low, high - low)), first, source_end)
            return rows if all(aligned) else cut(rows, Span(first, start - low * row, stop - start))
        middle = (high - 1 if aligned[0] else low + 1) * row
        return joined_along([elements(start, middle), elements(middle, stop)], first)

    shape = replaced(value.shape, axis, span.length)
    if inner == row:
        return reshape(cut(x, span.along(first)), shape)
    inner, row = int(inner), int(row)
    return reshape(elements(span.start * inner, (span.start + span.length) * inner), shape)
