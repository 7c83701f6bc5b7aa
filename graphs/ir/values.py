"""Traced values: a primitive applied to other values, with a shape and a type but no contents yet."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.dtypes import NARROW, Array, DType, Scalar, tag, wide_type
from lahar.graphs.ir.primitives import Constant, Epoch, Map, Parameter, Primitive, Reshape, SizeData, View, Walk
from lahar.graphs.ir.sizes import (
    NO_SIZES,
    Expression,
    Shape,
    Size,
    Sizes,
    equal,
    never_equal,
    product,
    shown,
    traced_value,
)
from lahar.graphs.ir.storage.mapped_file import in_memory

FOLDED_ELEMENTS, FOLDED_GROWTH, FOLDED_OPERATIONS = 1 << 22, 8, 256
"""A folded value has at most max(ELEMENTS, GROWTH × its largest constant) elements, and OPERATIONS for each."""

check_interrupted: ContextVar[Callable[[], None]] = ContextVar("check_interrupted", default=lambda: None)
"""Called between the steps of long work on the host. Whoever started that work makes it raise, to stop it."""

_layer: ContextVar[str] = ContextVar("layer", default="")


class within_layer:
    """Marks the values that are made inside it as coming from one layer. It is too hot to be a generator."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._token = _layer.set(self._name)

    def __exit__(self, *exception: object) -> None:
        _layer.reset(self._token)


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A node of a trace: a primitive applied to other values. Values are compared by identity.

    Never change a value. The class is not frozen only because that would make creating one several times slower.
    """

    primitive: Primitive
    inputs: tuple[Value, ...]
    shape: Shape
    dtype: DType
    layer: str
    order: tuple[int, ...]
    """The order in which the value's axes are best stored, slowest first."""
    recipe: bytes | None
    """A hash of how the value is computed, if its contents are the same in every run. Otherwise None.

    A value with a recipe is *folded*: the host evaluates it when it is needed, so a program holds no copy of a weight.
    Within one graph, equal recipes give equal contents.
    """
    largest_constant: int
    """For a folded value, the number of elements in the largest constant that it comes from."""
    folded: bool = field(init=False)
    replaceable: bool = field(init=False)
    """Whether the value is folded from a parameter. A program may then know its contents only by an `Assumption`."""
    rank: int = field(init=False)

    def __post_init__(self) -> None:
        self.folded, self.rank = self.recipe is not None, len(self.shape)
        if self.inputs:
            self.replaceable = self.folded and any(x.replaceable for x in self.inputs)
        else:
            self.replaceable = isinstance(self.primitive, Constant) and isinstance(self.primitive.source, Parameter)

    @property
    def count(self) -> Size:
        return product(self.shape)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no contents yet. Test for it with `is None`, or choose with `where`")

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


def make(
    primitive: Primitive, inputs: Sequence[Value], shape: Iterable[Size] | None = None, dtype: DTypeLike | None = None
) -> Value:
    """Makes a value. By default it has the shape that its primitive gives, and the type of its first input."""
    shape = primitive.shape(inputs) if shape is None else tuple(shape)
    assert shape is not None, f"{primitive} needs to be given its shape"
    return _make(primitive, tuple(inputs), shape, inputs[0].dtype if dtype is None else np.dtype(dtype), _layer.get())


def with_inputs(value: Value, inputs: Iterable[Value]) -> Value:
    """Returns the same computation, for the same layer, on other inputs of the same shapes and types."""
    return _make(value.primitive, tuple(inputs), value.shape, value.dtype, value.layer)


def _make(primitive: Primitive, inputs: tuple[Value, ...], shape: Shape, dtype: DType, layer: str) -> Value:
    order = primitive.axis_order(inputs, shape)
    for x in inputs:
        if not x.folded:
            return Value(primitive, inputs, shape, dtype, layer, order, None, 0)
    if not primitive.foldable or Expression in map(type, shape + primitive.sizes):
        return Value(primitive, inputs, shape, dtype, layer, order, None, 0)
    recipe = make_recipe(primitive, shape, dtype, [x.recipe for x in inputs])
    largest = max([x.largest_constant for x in inputs], default=0)
    value = Value(primitive, inputs, shape, dtype, layer, order, recipe, largest)
    return value if is_cheap_on_host(value) else replace(value, recipe=None)


def make_recipe(operation: object, shape: Shape, dtype: DType, inputs: Sequence[bytes | None]) -> bytes:
    return hashlib.blake2s(repr((operation, shape, tag(dtype), inputs)).encode()).digest()


def is_cheap_on_host(value: Value) -> bool:
    """Whether NumPy may compute a value outside the memory budget. A constant that is too costly is not folded.

    Rearranging a weight is always cheap. What a few bytes of a file blow up into, such as a huge Range, is not.
    """
    if isinstance(value.primitive, (View, Constant)):
        return True
    allowance = max(FOLDED_ELEMENTS, FOLDED_GROWTH * value.largest_constant)
    elements = max(traced_value(x.count) for x in (value, *value.inputs))
    return elements <= allowance and traced_value(value.primitive.operations(value)) <= FOLDED_OPERATIONS * allowance


def constant(contents: ArrayLike | Parameter, dtype: DTypeLike | None = None, *, name: str | None = None) -> Value:
    """Makes a constant.

    One of more than 8 elements is identified by its `name` in the graph, which saves hashing it.
    """
    if isinstance(contents, Parameter):
        assert name, "a parameter is identified by its name"
        return _constant(Constant(contents, f"parameter {name}", by_name=True))
    array = np.asarray(contents, dtype)
    by_name = bool(name) and array.size > 8
    identity = f"weight {name}" if by_name else hashlib.blake2s(array.tobytes()).hexdigest()
    return _constant(Constant(array, identity, by_name))


def _constant(primitive: Constant) -> Value:
    shape, dtype = primitive.source.shape, primitive.source.dtype
    recipe = make_recipe(primitive.identity, shape, dtype, ())
    return Value(primitive, (), shape, dtype, _layer.get(), tuple(range(len(shape))), recipe, math.prod(shape))


def size_data(elements: Sequence[Size], shape: Shape, dtype: DTypeLike = np.int64) -> Value:
    """Makes a tensor whose elements are these sizes."""
    return make(SizeData(tuple(elements)), (), shape, dtype)


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Expression):
        return size_data([operand], (), dtype) if dtype == np.int32 else cast(size_data([operand], ()), dtype)
    return operand if isinstance(operand, Value) else constant(np.array(operand).astype(dtype))


def cast(x: Value, dtype: DTypeLike) -> Value:
    """Casts a value. A cast to or from a narrow type goes through that type's wide type."""
    if x.dtype == (dtype := np.dtype(dtype)):
        return x
    if x.dtype in NARROW and dtype != wide_type(x.dtype):
        return cast(cast(x, wide_type(x.dtype)), dtype)
    return make(Map("cast"), [cast(x, NARROW[dtype]) if dtype in NARROW else x], dtype=dtype)


def reinterpret(x: Value, dtype: DTypeLike) -> Value:
    """Returns the same bits as another type of the same size."""
    dtype, unsigned = np.dtype(dtype), np.dtype(f"u{x.dtype.itemsize}")
    if x.dtype in NARROW or x.dtype.kind == "f":
        x = make(Map("bits" if x.dtype in NARROW else "reinterpret"), [x], dtype=unsigned)
    if dtype in NARROW or dtype.kind == "f":
        return make(Map(f"as {dtype}" if dtype in NARROW else "reinterpret"), [cast(x, unsigned)], dtype=dtype)
    return cast(x, dtype)


def apply(function: str, *operands: Operand) -> Value:
    """Applies an elementwise function to operands that broadcast together. Plain numbers take the values' type."""
    data = operands[1:] if function == "where" else operands
    typed = [x.dtype for x in data if isinstance(x, Value)]
    if len(set(typed)) > 1:
        raise GraphError(f"its inputs must have one type but have {' and '.join(map(str, typed))}")
    if typed[0] in NARROW and function != "where":
        raise GraphError(f"it does not take {typed[0]}")
    values = [as_value(x, typed[0]) for x in operands]
    shape = broadcast_shapes(*(x.shape for x in values))
    dtype = bool if function in ("less", "less_equal", "equal") else typed[0]
    return make(Map(function), [broadcast(x, shape) for x in values], dtype=dtype)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return apply("where", condition, a, b)


def present(optional: Iterable[Value | None]) -> list[Value]:
    """Returns the optional inputs that were given."""
    return [x for x in optional if x is not None]


def describe(shape: Shape) -> str:
    """Formats a shape as it is in this trace, for a message."""
    return str(tuple(map(shown, shape)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(distinct := set(shapes) - {()}) < 2:
        return distinct.pop() if distinct else ()

    def mismatch() -> GraphError:
        return GraphError(f"shapes {' and '.join(map(describe, shapes))} do not broadcast together")

    if any(never_equal(*set(sizes) - {1}) for sizes in zip_longest(*map(reversed, distinct), fillvalue=1)):
        raise mismatch()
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
                raise mismatch()
    return tuple(result)


def broadcast(x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    if not x.shape and not isinstance(x.primitive, View):
        return make(View((), (None,) * len(shape)), [x], shape)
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
    """Makes a `View` of x. A view of a view becomes one view, and a view that changes nothing is x itself."""
    shape = tuple(shape)
    walks = tuple([None if size == 1 else walk for size, walk in zip(shape, walks, strict=True)])
    starts = (0,) * x.rank if starts is None else tuple(starts)
    if isinstance(inner := x.primitive, View):
        moved = list(inner.starts)
        for start, walk in zip(starts, inner.walks, strict=True):
            if walk:
                moved[walk.axis] += start * walk.step
        walks = tuple([Walk(to.axis, to.step * w.step) if w and (to := inner.walks[w.axis]) else None for w in walks])
        x, starts = x.inputs[0], tuple(moved)
    if shape == x.shape and all(size == 1 or walks[axis] == (axis, 1) for axis, size in enumerate(shape)):
        return x
    return make(View(starts, walks), [x], shape)


def toposort(results: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """Returns the results and all that they come from, inputs first. The inputs of a `stop` value are not visited."""
    order: list[Value] = []
    seen: set[Value] = set()
    path: list[tuple[Value, Iterator[Value]]] = []
    siblings = iter(results)
    while True:
        for value in siblings:
            if value not in seen:
                seen.add(value)
                if value.inputs and not stop(value):
                    path.append((value, siblings))
                    siblings = iter(value.inputs)
                    break
                order.append(value)
        else:
            if not path:
                return order
            value, siblings = path.pop()
            order.append(value)


def sources_of(weights: Iterable[Value]) -> dict[Value, Array | Parameter]:
    """Maps each constant that some folded values come from to its array or parameter."""
    return {x: x.primitive.source for x in toposort(weights) if isinstance(x.primitive, Constant)}


def parameters_of(weights: Iterable[Value]) -> dict[Value, Parameter]:
    found = sources_of(x for x in weights if x.replaceable)
    return {x: source for x, source in found.items() if isinstance(source, Parameter)}


def parameter_contents(weights: Iterable[Value], epoch: Epoch) -> dict[Value, Array]:
    """Returns what `evaluate` must be given, to compute these weights as they are in an epoch."""
    return {x: epoch[parameter].contents for x, parameter in parameters_of(weights).items()}


def evaluate(result: Value, sizes: Sizes | None = None, given: Mapping[Value, Array] | None = None) -> Array:
    """Computes a value with NumPy from those `given`, dropping each intermediate after its last use."""
    return in_memory(evaluate_lazily(result, sizes, given))


def evaluate_lazily(result: Value, sizes: Sizes | None = None, given: Mapping[Value, Array] | None = None) -> Array:
    """Computes a value as `evaluate` does, except that a view of a mapped weight is left in its file."""
    if isinstance(result.primitive, Constant) and not given:
        return result.primitive.array
    sizes, arrays = sizes or NO_SIZES, dict(given or {})
    known = set(arrays)
    order = [value for value in toposort([result], known.__contains__) if value not in known]
    last_use = {x: value for value in order for x in value.inputs}
    with np.errstate(all="ignore"):
        for value in order:
            check_interrupted.get()()
            primitive, inputs = value.primitive, [arrays[x] for x in value.inputs]
            if not (isinstance(primitive, View) or (isinstance(primitive, Reshape) and inputs[0].flags.c_contiguous)):
                inputs = list(map(in_memory, inputs))
            array = primitive.evaluate(inputs, sizes.shape(value.shape), sizes)
            arrays[value] = array.astype(value.dtype, copy=False)
            for x in value.inputs:
                if last_use[x] is value:
                    arrays.pop(x, None)
    return arrays[result]
