"""Computes only the part of a value that is wanted, as when a graph keeps just the last position's logits.

Going backwards, each value notes the slice that all its readers want, if they agree, and passes the matching slice on
to its inputs. Going forwards, those values are made again at that size. Slices pass through elementwise work, through
reductions and softmaxes along other axes, through the rows of a matmul, and through the reshapes around that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lahar.graphs.ir.arrays import narrow, reshape
from lahar.graphs.ir.primitives import Map, MatMul, Reduce, Reshape, Softmax, View
from lahar.graphs.ir.sizes import Size, product, replaced
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, make, view, with_inputs, within_layer
from lahar.graphs.passes.rewrite import SortedResults


class Position(NamedTuple):
    """One index along the middle part of an axis that is seen as (outer, length, inner).

    The slice at that index keeps outer × inner elements of the axis.
    """

    axis: int
    outer: Size
    length: Size
    inner: Size
    start: Size

    def of(self, x: Value) -> Value:
        split = reshape(x, replaced(x.shape, self.axis, self.outer, self.length, self.inner))
        return reshape(narrow(split, self.axis + 1, self.start, 1), self.shape(x))

    def shape(self, x: Value) -> tuple[Size, ...]:
        return replaced(x.shape, self.axis, self.outer * self.inner)


def push_down_slices(results: Sequence[Value], target: Target) -> list[Value]:
    results = SortedResults.of(results)
    order = results.unfolded
    wanted: dict[Value, Position | None] = dict.fromkeys(results)
    input_needs: dict[Value, list[Position | None]] = {}
    """For each value that is made again, what it needs of each of its inputs."""
    for value in reversed(order):
        position = wanted[value]
        needs = _needs_of_inputs(value, position) if position else _position_shown_by(value)
        if not needs:
            for x in value.inputs:
                wanted[x] = None
            continue
        input_needs[value] = needs
        for x, need in zip(value.inputs, needs, strict=True):
            wanted[x] = need if wanted.get(x, need) == need else None
    if not any(isinstance(x.primitive, MatMul) for x in input_needs):
        return results

    new: dict[Value, Value] = {}
    for value in order:
        with within_layer(value.layer):
            inputs = [new.get(x, x) for x in value.inputs]
            if needs := input_needs.get(value):
                done = [x in input_needs and wanted[x] is not None for x in value.inputs]
                inputs = [
                    need.of(x) if need and not was else x for x, need, was in zip(inputs, needs, done, strict=True)
                ]
                new[value] = _remade(value, inputs, wanted[value], needs[0])
            elif tuple(inputs) != value.inputs:
                new[value] = with_inputs(value, inputs)
    return [new.get(x, x) for x in results]


def _position_shown_by(value: Value) -> list[Position | None] | None:
    """If a view shows one index of just one axis of its input, returns that position. Otherwise returns None."""
    if not isinstance(primitive := value.primitive, View):
        return None
    x, walked = value.inputs[0], {walk.axis for walk in primitive.walks if walk}
    axes = [axis for axis, size in enumerate(x.shape) if size != 1 and axis not in walked]
    return [Position(axes[0], 1, x.shape[axes[0]], 1, primitive.starts[axes[0]])] if len(axes) == 1 else None


def _needs_of_inputs(value: Value, position: Position) -> list[Position | None] | None:
    """Returns the slice of each input that a slice of the value needs, or None if the value must be computed whole."""
    axis = position.axis
    match value.primitive:
        case Map():
            return [position] * len(value.inputs)
        case Reduce(axes=axes) | Softmax(axes=axes) if axis not in axes:
            return [position]
        case MatMul() if axis == value.rank - 2:
            return [position, None]
        case View(starts, walks):
            if (walk := walks[axis]) is None:
                return [None]
            whole = walk.step == 1 and starts[walk.axis] == 0 and value.inputs[0].shape[walk.axis] == value.shape[axis]
            if whole and sum(other is not None and other.axis == walk.axis for other in walks) == 1:
                return [position._replace(axis=walk.axis)]
        case primitive if primitive == Reshape() and 0 not in value.shape:
            before, shape = product(value.shape[:axis]) * position.outer, value.inputs[0].shape
            after = product(value.shape[axis + 1 :]) * position.inner
            for other, size in enumerate(shape):
                outer, inner = before // product(shape[:other]), after // product(shape[other + 1 :])
                if (
                    outer * product(shape[:other]) == before
                    and inner * product(shape[other + 1 :]) == after
                    and outer * position.length * inner == size
                ):
                    return [Position(other, outer, position.length, inner, position.start)]
    return None


def _remade(value: Value, inputs: list[Value], position: Position | None, need: Position | None) -> Value:
    """Makes a value again from sliced inputs, at the size of its own slice."""
    shape = position.shape(value) if position else value.shape
    if isinstance(primitive := value.primitive, View):
        starts = replaced(primitive.starts, need.axis, 0) if need else primitive.starts
        return view(inputs[0], shape, primitive.walks, starts)
    return reshape(inputs[0], shape) if primitive == Reshape() else make(primitive, inputs, shape, value.dtype)
