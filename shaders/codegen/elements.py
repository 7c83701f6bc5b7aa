"""Computes one element of a value inside a kernel, by following it back to the step's operands."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.dtypes import NARROW, DType, Scalar, storage_type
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
from lahar.graphs.ir.sizes import Size, below, divide, is_symbol, terms
from lahar.graphs.ir.steps import Step, is_literal
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, evaluate
from lahar.shaders.codegen import bit_fields
from lahar.shaders.codegen.functions import compute, convert, register_type, where
from lahar.shaders.codegen.narrow_casts import decode, encode
from lahar.shaders.codegen.narrow_types import pack
from lahar.shaders.codegen.places import Move, Place, positioning, reshaping, viewing
from lahar.shaders.codegen.tensors import Tensors
from lahar.shaders.spirv.assembler import F32, I32, U64, Glsl, Op
from lahar.shaders.spirv.int64 import Int64Builder
from lahar.shaders.spirv.language import Builder, Var


def _size_as_data(k: Builder, size: Size, dtype: DType) -> Var:
    """Converts a size to an element. An index has only 32 bits, so a 64-bit expression comes from the host whole."""
    if isinstance(size, int):
        return k.constant(size, dtype)
    if dtype.itemsize < 8 or is_symbol(size):
        return convert(k.index(size), dtype)
    low, high = (convert(word, U64) for word in k.wide_index(size))
    return (high << 32 | low).reinterpreted(dtype)


def _zero_point(difference: Value) -> int | None:
    """Returns what a float32 subtraction takes away, if that is one whole number that a code could be."""
    zero = difference.inputs[1]
    zero = zero.inputs[0] if isinstance(zero.primitive, View) else zero
    number = evaluate(zero).item() if difference.dtype == F32 and is_literal(zero) else -1
    return int(number) if number in range(256) else None


def _masked(x: Var, conditions: Sequence[Var | None]) -> Var:
    """Returns a float, or zero unless all the conditions hold.

    Lavapipe takes five instructions to turn a condition into a mask, so each condition is applied by itself. A tile
    then needs a mask for each of its rows and columns, and not for each element.
    """
    k, bits = x.k, x.k.op(Op.Bitcast, I32, x)
    for condition in filter(None, conditions):
        bits &= condition.select(k.index(-1), k.hidden_zero())
    return k.op(Op.Bitcast, F32, bits)


def _literal(value: Value) -> Scalar:
    number: Scalar = evaluate(value).view(storage_type(value.dtype)).item()
    return number


def _move(value: Value) -> Move | None:
    """If a value only shows its input's elements, returns the function from a place in it to the place in its input."""
    match value.primitive:
        case View() as view:
            return viewing(view)
        case Reshape():
            return reshaping(value.shape, value.inputs[0].shape)
        case Copy():
            return tuple
    return None


def _move_back(value: Value) -> Move:
    """Returns the inverse of `_move`, for a reshape or a view that shows each element once."""
    if isinstance(view := value.primitive, View):
        return lambda place: tuple([place[walk.axis] if walk else 0 for walk in view.walks])
    return reshaping(value.inputs[0].shape, value.shape)


class KernelSpec(NamedTuple):
    """What a kernel is built for."""

    step: Step
    layouts: Mapping[Value, Layout]
    target: Target
    pages: Mapping[int, int]
    """For each tensor that is past the binding limit, by its number, how many bindings it gets."""


class Elements:
    """A kernel under construction, of `waves` runs of `groups` workgroups with `lanes` invocations each.

    A kernel's own code only decides which lane computes which place of the core. `read` emits everything that is fused
    before the core, down to the loads, and `write` emits the epilogue and the stores. `k` emits any other instruction.
    """

    def __init__(self, spec: KernelSpec, groups: Size, lanes: int, *, subgroups: bool = False, waves: Size = 1) -> None:
        self.k = Int64Builder(spec.target, groups, lanes, subgroups=subgroups, waves=waves)
        self._step, self._layouts = spec.step, spec.layouts
        self._stored: dict[Value, tuple[int, Callable[[Place], Size]]] = {
            value: (number, positioning(spec.layouts[value]))
            for number, value in enumerate(spec.step.operands, len(spec.step.results))
            if not is_literal(value)
        }
        self._moves = {x: move for x in spec.step.members if not is_literal(x) and (move := _move(x))}
        self._position = positioning(spec.layouts[spec.step.result])
        self._literal, self._zero_point = cache(_literal), cache(_zero_point)
        self._path = [_move_back(moved) for moved in reversed(spec.step.path)]
        stored = [(value.dtype, spec.layouts[value].count) for value in spec.step.tensors]
        self.tensors = Tensors(self.k, stored, spec.pages, len(spec.step.results))

    def read(self, value: Value, place: Place, given: Mapping[Value, Var], *, exists: bool = False) -> Var:
        """Emits the element of a value at one place.

        `given` holds what the kernel has computed by itself for this place, such as its core or its reductions. With
        `exists`, the caller guarantees that lane 0's place is in bounds, which saves a clamp.
        """
        return _ElementReader(self, given, exists).read(value, place)

    def place_in_source(self, value: Value, place: Place, source: Value) -> Place:
        """Returns the place in `source` of an element that only views and gathers bring from there."""
        reading = _ElementReader(self, {}, exists=False)
        while value is not source:
            move = self._moves.get(value)
            value, place = value.inputs[0], move(place) if move else reading.gathered_from(value, place)
        return place

    def hoist_index(self, value: Value, place: Place) -> None:
        """Emits the divisions that an element's index takes, so that a loop which follows need not repeat them."""
        while move := self._moves.get(value):
            value, place = value.inputs[0], move(place)
        for index in [self._stored[value][1](place)] if value in self._stored else place:
            for atom in chain(*terms(index)):
                self.k.index(atom.size)

    def write(self, elements: Sequence[tuple[Place, Mapping[Value, Var], Var | None]]) -> None:
        """Computes and stores the result at each (place in the core, given values, condition)."""
        result, stores = self._step.result, []
        for place, given, condition in elements:
            for move in self._path:
                place = move(place)
            stores.append((self._position(place), self.read(result, place, given), condition))
        # After a reshape, what lies past the end of the core's row is the start of its next, and no padding.
        keeps_rows = all(isinstance(moved.primitive, View) for moved in self._step.path)
        self.tensors.store(stores, padded=keeps_rows and self._layouts[result].extents != result.shape)

    def store(self, result: Value, place: Place, value: Var, condition: Var | None = None) -> None:
        """Stores one element of any result as it is, for a kernel that has no epilogue."""
        stores = [(self._layouts[result].position(place), value, condition)]
        self.tensors.store(stores, padded=False, tensor=self._step.results.index(result))

    def _load(self, operand: Value, place: Place, exists: bool) -> Var:
        """Loads an element of an operand.

        Many elements share one scale or byte, so even its index is computed only once.
        """
        k, (number, position) = self.k, self._stored[operand]

        def load() -> Var:
            return self.tensors.load(number, position(place), exists=exists)

        return k.once((operand, place, exists), load) if k.prefetched is None else load()


class _ElementReader:
    """One call of `Elements.read`, which computes each value at each place only once."""

    def __init__(self, elements: Elements, given: Mapping[Value, Var], exists: bool) -> None:
        self._elements, self._k, self._given, self._exists = elements, elements.k, given, exists
        self._done: dict[tuple[Value, Place], Var] = {}

    def read(self, value: Value, place: Place) -> Var:
        given, elements = self._given, self._elements
        while value not in given and (move := elements._moves.get(value)):
            value, place = value.inputs[0], move(place)
        if value in given:
            return given[value]
        if value in elements._stored:
            return elements._load(value, place, self._exists)
        if is_literal(value):
            return self._k.constant(elements._literal(value), register_type(value.dtype))
        if not (result := self._done.get(key := (value, place))):
            result = self._done[key] = self._compute(value, place)
        return result

    def gathered_from(self, value: Value, place: Place) -> Place:
        """Returns the place in a gather's table that the element at `place` comes from."""
        assert isinstance(value.primitive, Gather)
        k, axis, (table, indices) = self._k, value.primitive.axis, value.inputs
        end, size = axis + indices.rank, table.shape[axis]
        wanted = convert(self.read(indices, place[axis:end]), I32)
        clamped = wanted.call(Glsl.SMin, k.index(size - 1)).call(Glsl.SMax, 0)
        varying = any(map(k.varies, place[axis:end]))
        extent = size if below(0, size) else size + 1  # No index is below an empty axis, so loads must clamp.
        index = k.once(("gather", clamped.id), lambda: k.symbol(clamped, extent, varying=varying))
        return (*place[:axis], index, *place[end:])

    def _other_factor(self, product: Value) -> Value | None:
        """If a kernel has left one factor of a product out, by giving 1 for it, returns the other factor."""
        one, (a, b) = self._k.constant(1, F32), product.inputs
        return a if self._given.get(b) is one else b if self._given.get(a) is one else None

    def _compute(self, value: Value, place: Place) -> Var:
        k, dtype, zero_point = self._k, register_type(value.dtype), self._elements._zero_point
        x = value.inputs[0] if value.inputs else value
        match value.primitive:
            case Map("cast") if x.dtype in NARROW:
                return decode(self.read(x, place), x.dtype)
            case Map("cast") if value.dtype in NARROW:
                return encode(self.read(x, place), value.dtype)
            case Map(function) if function in RELABELLING:
                return self.read(x, place)
            case Map("cast") if value.dtype == F32 and (code := self.read(x, place)).id in k.bit_fields:
                return bit_fields.as_float(code)
            case Map("subtract") if (zero := zero_point(value)) and (code := self.read(x, place)).id in k.bit_fields:
                return bit_fields.as_float(code, minus=zero)
            case Map("multiply") if value.dtype == F32 and (kept := self._other_factor(value)) is not None:
                return self.read(kept, place)
            case Map(function):
                return compute(function, [self.read(x, place) for x in value.inputs], value.dtype)
            case Bits(width):
                byte, which = divide(place[-1], 8 // width)
                return bit_fields.extract_field(self.read(x, (*place[:-1], byte)), which * width, width)
            case Words():
                return pack(
                    [self.read(x, (*place[:-1], 4 * place[-1] + i)) for i in range(4)], np.dtype(np.int8)
                ).reinterpreted(I32)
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
                if k.target.uniform_pointers and len(padded) > 1 and value.dtype == F32 and repr(float(fill)) == "0.0":
                    return _masked(self.read(x, inner), [k.inside(bound) for bound in padded])
                return where(k.inside(*padded), self.read(x, inner), fill)
            case Concat(axis):
                index, result = place[axis], self.read(x, place)
                for before, part in zip(value.inputs, value.inputs[1:], strict=False):
                    index -= before.shape[axis]
                    element = self.read(part, (*place[:axis], index, *place[axis + 1 :]))
                    result = (k.index(index) < 0).select(result, element)
                return result
            case Gather():
                return self.read(x, self.gathered_from(value, place))
        raise UnsupportedError(
            f"layer {value.layer!r} needs {value.primitive}, which no kernel computes element by element"
        )
