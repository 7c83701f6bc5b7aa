"""Traced values: a primitive applied to other values, with a shape and a type but no contents yet."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lahar.graphs.errors import GraphError
from lahar.graphs.layout import natural_order
from lahar.graphs.primitives import (
    Array,
    Constant,
    DType,
    Input,
    Map,
    Primitive,
    Scalar,
    SizeData,
    Unfolded,
    View,
    Walk,
)
from lahar.graphs.sizes import Expression, Shape, Size, Sizes, equal, product, traced_value

_layer: ContextVar[str] = ContextVar("layer", default="")


@contextmanager
def within_layer(name: str) -> Iterator[None]:
    """Values made inside remember that they come from this layer."""
    token = _layer.set(name)
    try:
        yield
    finally:
        _layer.reset(token)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Value:
    primitive: Primitive
    inputs: tuple[Value, ...]
    shape: Shape
    dtype: DType
    layer: str
    order: tuple[int, ...]
    """The order in which its axes are best stored, slowest first."""
    recipe: bytes | None
    """Set where the contents are the same in every run. Equal recipes give equal contents.

    Such a value is folded: the host evaluates it when it is needed, so a program holds no copy of a weight.
    """

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def folded(self) -> bool:
        return self.recipe is not None

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("divide", other, self)

    def __neg__(self) -> Value:
        return apply("negative", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)


Operand: TypeAlias = Value | Scalar | Expression


def make(primitive: Primitive, inputs: Sequence[Value], shape: Iterable[Size], dtype: DTypeLike | None = None) -> Value:
    """A new value, of its first input's type unless told otherwise."""
    shape, dtype = tuple(shape), inputs[0].dtype if dtype is None else np.dtype(dtype)
    recipe = None
    if all(x.folded for x in inputs) and not isinstance(primitive, Input | Unfolded):
        sizes = (*shape, *getattr(primitive, "starts", ()), *getattr(primitive, "elements", ()))
        if all(isinstance(size, int) for size in sizes):
            recipe = hashlib.blake2s(repr((primitive, shape, dtype.str, [x.recipe for x in inputs])).encode()).digest()
    order = natural_order(primitive, inputs, len(shape))
    return Value(primitive, tuple(inputs), shape, dtype, _layer.get(), order, recipe)


def constant(contents: ArrayLike, dtype: DTypeLike | None = None, *, name: str | None = None) -> Value:
    """Known contents. The `name` of a weight in its graph saves reading it through."""
    array = np.asarray(contents, dtype)
    identity = f"weight {name}" if name else hashlib.blake2s(array.tobytes()).hexdigest()
    return make(Constant(array, identity), (), array.shape, array.dtype)


def size_data(elements: Sequence[Size], shape: Shape, dtype: DTypeLike = np.int64) -> Value:
    return make(SizeData(tuple(elements)), (), shape, dtype)


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Expression):
        return cast(size_data([operand], ()), dtype)
    return operand if isinstance(operand, Value) else constant(np.array(operand).astype(dtype))


def cast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == np.dtype(dtype) else make(Map("cast"), [x], x.shape, dtype)


def apply(function: str, *operands: Operand) -> Value:
    """An elementwise function of operands that broadcast together. Numbers take the type of the values."""
    typed = [x.dtype for x in operands[function == "where" :] if isinstance(x, Value)]
    if len(set(typed)) > 1:
        raise GraphError(f"its inputs must have one type but have {' and '.join(map(str, typed))}")
    values = [as_value(x, typed[0]) for x in operands]
    shape = broadcast_shapes(*(x.shape for x in values))
    dtype = bool if function in ("less", "less_equal", "equal") else typed[0]
    return make(Map(function), [broadcast(x, shape) for x in values], shape, dtype)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return apply("where", condition, a, b)


def describe(shape: Shape) -> str:
    """A shape as it is in this trace, for a message."""
    return str(tuple(map(traced_value, shape)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            # Forms come before values, so that a free axis which happens to be 1 stays free.
            if size == 1 or size == result[axis]:
                continue
            if result[axis] == 1:
                result[axis] = size
            elif equal(size, result[axis]):
                result[axis] = size if isinstance(size, int) else result[axis]
            elif equal(result[axis], 1):
                result[axis] = size
            elif not equal(size, 1):
                raise GraphError(f"shapes {' and '.join(map(describe, shapes))} do not broadcast together")
    return tuple(result)


def broadcast(x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    walks: list[Walk | None] = [None] * (len(shape) - x.rank)
    for axis, (size, wanted) in enumerate(zip(x.shape, shape[len(walks) :], strict=False)):
        walks.append(Walk(axis) if size != 1 and equal(size, wanted) else None)
        if walks[-1] is None and not equal(size, 1):
            break
    else:
        if x.rank <= len(shape):
            return view(x, shape, walks)
    raise GraphError(f"shape {describe(x.shape)} does not broadcast to {describe(shape)}")


def view(x: Value, shape: Iterable[Size], walks: Iterable[Walk | None], starts: Iterable[Size] | None = None) -> Value:
    """A `View` of x. A view of a view becomes one view."""
    shape = tuple(shape)
    walks = tuple(None if size == 1 else walk for size, walk in zip(shape, walks, strict=True))
    starts = (0,) * x.rank if starts is None else tuple(starts)
    if isinstance(inner := x.primitive, View):
        moved = list(inner.starts)
        for start, walk in zip(starts, inner.walks, strict=True):
            if walk:
                moved[walk.axis] += start * walk.step
        walks = tuple(Walk(to.axis, to.step * w.step) if w and (to := inner.walks[w.axis]) else None for w in walks)
        x, starts = x.inputs[0], tuple(moved)
    if shape == x.shape and all(size == 1 or walks[axis] == Walk(axis) for axis, size in enumerate(shape)):
        return x
    return make(View(starts, walks), [x], shape)


def ancestry(results: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """The results and all that they come from, inputs first. What lies behind a `stop` value is left out."""
    order: list[Value] = []
    seen: set[Value] = set()
    pending = [(value, False) for value in reversed(list(results))]
    while pending:
        value, expanded = pending.pop()
        if expanded:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            pending.append((value, True))
            if not stop(value):
                pending.extend((x, False) for x in reversed(value.inputs))
    return order


def evaluate(result: Value, sizes: Sizes | None = None, given: Mapping[Value, Array] | None = None) -> Array:
    """Computes a value with NumPy from those `given`, dropping each intermediate after its last use."""
    sizes, arrays = sizes or Sizes({}), dict(given or {})
    known = set(arrays)
    order = [value for value in ancestry([result], known.__contains__) if value not in known]
    last_use = {x: value for value in order for x in value.inputs}
    with np.errstate(all="ignore"):
        for value in order:
            array = value.primitive.evaluate([arrays[x] for x in value.inputs], sizes.shape(value.shape), sizes)
            arrays[value] = array.astype(value.dtype, copy=False)
            for x in value.inputs:
                if last_use[x] is value:
                    arrays.pop(x, None)
    return arrays[result]
