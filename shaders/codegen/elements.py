"""Computes one element of a value inside a kernel, by following it back to the step's operands."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.dtypes import NARROW, DType, storage_type
from lahar.graphs.ir.layout import Layout, dense
from lahar.graphs.ir.primitives import (
    RELABELLING,
    Bits,
    Concat,
    Copy,
    Gather,
    Iota,
    Map,
    Pad,
    Reshape,
    SizeData,
    View,
    Words,
)
from lahar.graphs.ir.sizes import Shape, Size, below, divide, is_symbol
from lahar.graphs.ir.steps import Step, is_literal
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, evaluate
from lahar.shaders.codegen import bit_fields
from lahar.shaders.codegen.functions import compute, convert, register_type, unless
from lahar.shaders.codegen.narrow_casts import decode, encode
from lahar.shaders.codegen.narrow_types import pack
from lahar.shaders.codegen.tensors import Tensors
from lahar.shaders.spirv.assembler import F32, I32, U64, Glsl
from lahar.shaders.spirv.int64 import Int64Builder
from lahar.shaders.spirv.language import Builder, Var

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


def _size_as_data(k: Builder, size: Size, dtype: DType) -> Var:
    """Indices have 32 bits, which is enough for any one axis, but not for what a graph may compute from its axes."""
    if isinstance(size, int):
        return k.constant(size, dtype)
    if dtype.itemsize < 8 or is_symbol(size):
        return convert(k.index(size), dtype)
    low, high = (convert(word, U64) for word in k.wide_index(size))
    return (high << 32 | low).viewed(dtype)


def _zero_point(difference: Value) -> int | None:
    """What a float32 subtraction takes away, if that is one whole number that a code could be."""
    zero = difference.inputs[1]
    zero = zero.inputs[0] if isinstance(zero.primitive, View) else zero
    number = evaluate(zero).item() if difference.dtype == F32 and is_literal(zero) else -1
    return int(number) if number in range(256) else None


class KernelSpec(NamedTuple):
    """What a kernel is built for."""

    step: Step
    layouts: Mapping[Value, Layout]
    target: Target
    pages: Mapping[int, int]
    """For each tensor that is past the binding limit, by its number, how many bindings it gets."""


class Elements:
    """A kernel under construction, of `waves` runs of `groups` workgroups with `lanes` invocations each."""

    def __init__(self, spec: KernelSpec, groups: Size, lanes: int, *, subgroups: bool = False, waves: Size = 1) -> None:
        self.k = Int64Builder(spec.target, groups, lanes, subgroups=subgroups, waves=waves)
        self._step, self._layouts = spec.step, spec.layouts
        self._numbers = {value: number for number, value in enumerate(spec.step.operands, len(spec.step.results))}
        stored = [(value.dtype, spec.layouts[value].count) for value in spec.step.tensors]
        self.tensors = Tensors(self.k, stored, spec.pages, len(spec.step.results))

    def read(self, value: Value, place: Place, given: Mapping[Value, Var], *, exists: bool = False) -> Var:
        """`given` holds what the kernel has worked out by itself for this place: its core or its reductions."""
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

    def store(self, result: Value, place: Place, value: Var, condition: Var | None = None) -> None:
        """Stores one element of any result as it is, for a kernel that has no epilogue."""
        stores = [(self._layouts[result].position(place), value, condition)]
        self.tensors.store(stores, padded=False, tensor=self._step.results.index(result))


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
            return k.constant(evaluate(value).view(storage_type(value.dtype)).item(), dtype)
        if (number := elements._numbers.get(value)) is not None:
            return elements.tensors.load(number, elements._layouts[value].position(place), exists=self._exists)
        x = value.inputs[0] if value.inputs else value
        match value.primitive:
            case Map("cast") if x.dtype in NARROW:
                return decode(self.read(x, place), x.dtype)
            case Map("cast") if value.dtype in NARROW:
                return encode(self.read(x, place), value.dtype)
            case Map(function) if function in RELABELLING:
                return self.read(x, place)
            case Map("cast") if value.dtype == F32 and (code := self.read(x, place)).id in k.fields:
                return bit_fields.as_float(code)
            case Map("subtract") if (zero := _zero_point(value)) and (code := self.read(x, place)).id in k.fields:
                return bit_fields.as_float(code, minus=zero)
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
            case Bits(width):
                byte, which = divide(place[-1], 8 // width)
                return bit_fields.cut(self.read(x, (*place[:-1], byte)), which * width, width)
            case Words():
                return pack(
                    [self.read(x, (*place[:-1], 4 * place[-1] + i)) for i in range(4)], np.dtype(np.int8)
                ).viewed(I32)
            case Iota():
                return convert(k.index(place[0]), dtype)
            case SizeData(sizes):
                position, result = k.index(dense(value.shape).position(place)), k.constant(0, dtype)
                for number, size in enumerate(sizes):
                    result = position.equals(number).select(_size_as_data(k, size, dtype), result)
                return result
            case Pad(starts, fill):
                inner = tuple(coordinate - start for coordinate, start in zip(place, starts, strict=True))
                padded = [
                    (i, size) for i, size, whole in zip(inner, x.shape, value.shape, strict=True) if size != whole
                ]
                return unless(k.inside(*padded), self.read(x, inner), fill)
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
                extent = size if below(0, size) else size + 1  # No index is below an empty axis, so loads must clamp.
                index = k.once(("gather", clamped.id), lambda: k.name(clamped, extent, varying=varying))
                return self.read(x, (*place[:axis], index, *place[end:]))
        raise UnsupportedError(
            f"layer {value.layer!r} needs {value.primitive}, which no kernel computes element by element"
        )
