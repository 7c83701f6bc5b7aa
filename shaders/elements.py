"""Computes one element of a value inside a kernel, by following it back to the step's operands."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lahar.graphs.layout import Layout, dense
from lahar.graphs.primitives import Concat, Copy, Gather, Iota, Map, Pad, Reshape, SizeData, View
from lahar.graphs.sizes import Shape, Size, divide
from lahar.graphs.steps import Step, is_literal
from lahar.graphs.target import Target
from lahar.graphs.values import Value, evaluate
from lahar.shaders.functions import compute, convert, register_type
from lahar.shaders.language import Builder, Var
from lahar.shaders.spirv import I32, Glsl
from lahar.shaders.tensors import Tensors

Place: TypeAlias = tuple[Size, ...]
"""The coordinates of an element."""


def unravel(position: Size, layout: Layout) -> Place:
    """The inverse of `layout.position`. A position past the end overruns the slowest axis."""
    place: list[Size] = [0] * len(layout.order)
    axes = [axis for axis in layout.order if layout.extents[axis] != 1]
    for axis in reversed(axes[1:]):
        position, place[axis] = divide(position, layout.extents[axis])
    if axes:
        place[axes[0]] = position
    return tuple(place)


def _reshaped(place: Place, shape: Shape, other: Shape) -> Place:
    """The same element's place in another shape. Axes that the two share at either end are left alone."""
    if shape and other and shape[-1] == other[-1]:
        return (*_reshaped(place[:-1], shape[:-1], other[:-1]), place[-1])
    if shape and other and shape[0] == other[0]:
        return (place[0], *_reshaped(place[1:], shape[1:], other[1:]))
    return unravel(dense(shape).position(place), dense(other))


class Job(NamedTuple):
    """What a kernel is built for."""

    step: Step
    layouts: Mapping[Value, Layout]
    target: Target
    pages: Mapping[int, int]


class Elements:
    """A kernel under construction, of `groups` workgroups with `lanes` invocations each."""

    def __init__(self, job: Job, groups: Size, lanes: int, *, subgroups: bool = False) -> None:
        self.k = Builder(job.target, groups, lanes, subgroups=subgroups)
        self._step, self._layouts = job.step, job.layouts
        self._numbers = {value: number for number, value in enumerate(job.step.operands, 1)}
        stored = [job.step.result, *job.step.operands]
        self.tensors = Tensors(self.k, [(value.dtype, job.layouts[value].count) for value in stored], job.pages)

    def read(self, value: Value, place: Place, given: Mapping[Value, Var], *, exists: bool = False) -> Var:
        """`given` holds what the kernel has worked out by itself for this place: its product or its reductions."""
        return _Reading(self, given, exists).read(value, place)

    def write(self, elements: Sequence[tuple[Place, Mapping[Value, Var], Var | None]]) -> None:
        """Computes and stores the result at each (place in the core, given values, condition)."""
        result, stores = self._step.result, []
        for place, given, condition in elements:
            for moved in reversed(self._step.path):
                if isinstance(moved.primitive, View):
                    place = tuple(place[walk.axis] if walk else 0 for walk in moved.primitive.walks)
                else:
                    place = _reshaped(place, moved.inputs[0].shape, moved.shape)
            stores.append((self._layouts[result].position(place), self.read(result, place, given), condition))
        # After a reshape, what lies past the end of the core's row is the start of its next, and no padding.
        keeps_rows = all(isinstance(moved.primitive, View) for moved in self._step.path)
        self.tensors.store(stores, padded=keeps_rows and self._layouts[result].extents != result.shape)


class _Reading:
    def __init__(self, elements: Elements, given: Mapping[Value, Var], exists: bool) -> None:
        self._elements, self._k, self._given, self._exists = elements, elements.k, given, exists
        self._done: dict[tuple[Value, Place], Var] = {}

    def read(self, value: Value, place: Place) -> Var:
        if value in self._given:
            return self._given[value]
        if (value, place) not in self._done:
            self._done[value, place] = self._compute(value, place)
        return self._done[value, place]

    def _compute(self, value: Value, place: Place) -> Var:
        k, dtype, elements = self._k, register_type(value.dtype), self._elements
        if is_literal(value):
            return k.constant(evaluate(value).item(), dtype)
        if number := elements._numbers.get(value):
            return elements.tensors.load(number, elements._layouts[value].position(place), exists=self._exists)
        x = value.inputs[0] if value.inputs else value
        match value.primitive:
            case Map(function):
                return compute(function, [self.read(x, place) for x in value.inputs], value.dtype)
            case Copy():
                return self.read(x, place)
            case Reshape():
                return self.read(x, _reshaped(place, value.shape, x.shape))
            case View(starts, walks):
                source = list(starts)
                for coordinate, walk in zip(place, walks, strict=True):
                    if walk:
                        source[walk.axis] += coordinate * walk.step
                return self.read(x, tuple(source))
            case Iota():
                return convert(k.index(place[0]), dtype)
            case SizeData(sizes):
                position, result = k.index(dense(value.shape).position(place)), k.constant(0, dtype)
                for number, size in enumerate(sizes):
                    element = k.constant(size, dtype) if isinstance(size, int) else convert(k.index(size), dtype)
                    result = position.equals(number).select(element, result)
                return result
            case Pad(starts, fill):
                inner = tuple(coordinate - start for coordinate, start in zip(place, starts, strict=True))
                padded = [
                    (i, size) for i, size, whole in zip(inner, x.shape, value.shape, strict=True) if size != whole
                ]
                inside = k.inside(*padded)
                return inside.select(self.read(x, inner), fill) if inside else self.read(x, inner)
            case Concat(axis):
                index, result = place[axis], self.read(x, place)
                for before, part in zip(value.inputs, value.inputs[1:], strict=False):
                    index -= before.shape[axis]
                    element = self.read(part, (*place[:axis], index, *place[axis + 1 :]))
                    result = (k.index(index) < 0).select(result, element)
                return result
            case Gather(axis):
                end, size = axis + value.inputs[1].rank, x.shape[axis]
                wanted = convert(self.read(value.inputs[1], place[axis:end]), I32)
                clamped = wanted.call(Glsl.SMin, k.index(size - 1)).call(Glsl.SMax, 0)
                varying = any(map(k.varies, place[axis:end]))
                index = k.once(("gather", clamped.id), lambda: k.name(clamped, size, varying=varying))
                return self.read(x, (*place[:axis], index, *place[end:]))
        raise AssertionError(f"{value} cannot be computed element by element")
