"""What an operator may ask of the trace that it runs in: a value's contents, a check on data, or random words.

Some inputs must be known while an operator is traced, such as a Reshape's shape. Constants and shape arithmetic are
folded here. A small feed is read and *pinned*, so that the program serves only those contents. If that feed keeps
changing, its elements become symbolic sizes. Any other value ends the stage, so that it can be computed and read back.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir import arrays
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.layers import RESERVED
from lahar.graphs.ir.primitives import Concat, Gather, Input, Map, Reduce, Reshape, SizeData, View
from lahar.graphs.ir.sizes import (
    LARGEST_SIZE,
    NO_SIZES,
    Expression,
    Shape,
    Size,
    Sizes,
    Symbol,
    divide,
    equal,
    is_symbol,
    symbols,
    terms,
)
from lahar.graphs.ir.values import (
    Value,
    apply,
    cast,
    constant,
    evaluate,
    is_cheap_on_host,
    make,
    size_data,
    toposort,
)

SMALL = 256
"""The most elements that count as shape arithmetic, and the most that an input may have if it is to set a shape."""


RANDOM = "#random"
"""The name of the input through which a run supplies its random words."""

Check: TypeAlias = tuple[Value, str | None]
"""A value that is not zero when a run must fail, and the error's message.

A check with no message guards the assumption that the run only appends to its state. If such a check fails, the state
leaves its pools and the run starts again.
"""


@dataclass
class TraceState:
    """What one trace has been given, and has gathered so far."""

    feeds: Mapping[str, Array]
    """The feeds of this trace whose contents the host has."""
    varying: Mapping[str, Array] = field(default_factory=dict)
    """The feeds whose contents keep changing, and so may not be pinned."""
    symbolic_feeds: dict[str, Shape] = field(default_factory=dict)
    """The elements of each varying feed that sets a shape. Elements that can be sizes are symbols."""
    values: dict[str, Value] = field(default_factory=dict)
    """The traced values by name. A layer's nth read-back from an earlier stage is named `layer#`, `RESERVED` and n."""
    pinned: dict[str, bytes] = field(default_factory=dict)
    """The inputs whose contents set a shape or a branch. Another run must repeat them to share the program."""
    checks: list[Check] = field(default_factory=list)
    random: Value | None = None
    on_host: bool = False
    """Whether NumPy is computing a single layer, whose inputs are all constants."""
    pooled: bool = False
    """Whether state is kept in a pool, where appending to it copies nothing."""
    layer: str = ""
    read_backs: int = 0
    """How many values the current layer has asked to know. The count names the next read-back."""

    @property
    def has_read_feeds(self) -> bool:
        return bool(self.pinned or self.symbolic_feeds)

    def begin(self, layer: str) -> None:
        self.layer, self.read_backs = layer, 0


class NeedsData(Exception):
    """A layer cannot be traced until these values have been computed, and the first of them read back."""

    def __init__(self, values: dict[str, Value]) -> None:
        self.values, self.deciding = values, next(iter(values.items()))


class NeedsHost(Exception):
    """A layer has to be computed on the host."""


_state: ContextVar[TraceState] = ContextVar("state")


@contextmanager
def tracing(feeds: Mapping[str, Array]) -> Iterator[TraceState]:
    token = _state.set(TraceState(feeds))
    try:
        yield _state.get()
    finally:
        _state.reset(token)


def fail_if(fault: Value, message: str | None) -> Value:
    """Makes any run fail in which an element of `fault` is true. Returns a scalar that is true in such a run."""
    if not fault.folded:
        flag = apply("maximum", arrays.reduce("maximum", cast(fault, np.int32), range(fault.rank)), 0)
        _state.get().checks.append((flag, message and f"layer {flag.layer!r}: {message}"))
        return arrays.reshape(flag, ()) > 0
    if evaluate(fault).any():
        raise GraphError(message)
    return constant(False)


def is_pooled() -> bool:
    """Whether the trace keeps a state in pools."""
    return _state.get().pooled


def may_assume_appending(otherwise: Value) -> bool:
    """Whether an operator may write its cache's update as a plain concatenation.

    `otherwise` is true in a run whose update is not a concatenation. Such a run starts again without pools.
    """
    if not is_pooled() or (otherwise.folded and evaluate(otherwise).any()):
        return False
    fail_if(otherwise, None)
    return True


def first_failed_check(earlier: Value) -> Value:
    """Returns the number of the first check that fails, counted from 1, or `earlier` if that is not 0.

    The trace's checks are rewritten to test this number. So if a stage runs many times, and each time takes the number
    from the time before, a failure is still seen at the end.
    """
    checks, number = _state.get().checks, earlier
    for place, (flag, _) in enumerate(checks, 1):
        number = apply("where", apply("equal", number, 0) & (arrays.reshape(flag, ()) > 0), place, number)
    checks[:] = [(cast(apply("equal", number, place), np.int32), text) for place, (_, text) in enumerate(checks, 1)]
    return number


def random_words() -> Value:
    """Returns two uint32: the number of this draw in the model's series, and a number that differs for each load."""
    state = _state.get()
    if state.random is None:
        state.random = make(Input(RANDOM), (), (2,), np.uint32)
    return state.random


def on_host(value: Value) -> Array:
    """Returns a value's contents, for an operator that NumPy computes. Raises `NeedsHost` if a run must do that."""
    if not (_state.get().on_host or arrays.copy(value).folded):
        raise NeedsHost
    return evaluate(value)


def read_back(value: Value, *carried: Value) -> list[Value]:
    """Ends the stage, so that `value` is computed and read back. The next stage calls the operator again.

    In that second call this function returns `value` and `carried`. An integer `value` has become symbolic sizes, and
    any other a feed. `carried` is what the operator should not compute twice.
    """
    state = _state.get()
    state.read_backs += 1
    names = [f"{state.layer}#{RESERVED}{state.read_backs}" + "+" * number for number in range(1 + len(carried))]
    if names[0] in state.values:
        return [state.values[name] for name in names]
    if value.folded or isinstance(value.primitive, SizeData):
        return [value, *carried]
    value = arrays.reshape(value, map(int, value.shape))
    raise NeedsData(dict(zip(names, (value, *carried), strict=True)))


def known_sizes(value: Value | Sequence[int]) -> list[Size]:
    """Returns the elements of an attribute or of an input that sets a shape, still symbolic where they can be."""
    if not isinstance(value, Value):
        return list(value)
    value = _knowable(value)
    return list(
        value.primitive.elements if isinstance(value.primitive, SizeData) else _contents(value).ravel().tolist()
    )


def known_integers(value: Value | Sequence[int]) -> list[int]:
    return [int(size) for size in known_sizes(value)]


def known(value: Value) -> Array:
    """Returns the contents of a value in this trace. Every size and feed that the contents depend on is guarded."""
    return _contents(_knowable(value))


def _knowable(value: Value) -> Value:
    """Returns a form of the value that the host can evaluate from sizes and small feeds, or else ends the stage."""
    if value.folded and value.count > SMALL and not arrays.copy(value).folded:
        raise GraphError(f"an input that sets a shape has {value.count:,} elements")
    state, sources = _state.get(), toposort([value], lambda x: x.folded)
    inputs = {x.primitive.name: x for x in sources if isinstance(x.primitive, Input)}
    is_cheap = all(x.folded or is_cheap_on_host(x) for x in sources)
    was_read_back = f"{state.layer}#{RESERVED}{state.read_backs + 1}" in state.values
    if is_cheap and not was_read_back and (found := _from_feeds(value, inputs)) is not None:
        state.read_backs += 1
        return found
    return read_back(value)[0]


def _from_feeds(value: Value, inputs: Mapping[str, Value]) -> Value | None:
    """Returns a form of the value that needs only sizes and small feeds, or None if one of its `inputs` is not such."""
    feeds = _state.get().feeds
    if not all(name in feeds and feeds[name].size <= (SMALL if x is value else 8) for name, x in inputs.items()):
        return _as_sizes(value, inputs)

    # To evaluate a condition would pin each size in it, such as a loop's counter. Folding guards only the comparison.
    is_condition = value.dtype == bool and value.count == 1
    return folded if is_condition and (folded := _as_sizes(value, inputs)) is not None else value


def _as_sizes(value: Value, inputs: Mapping[str, Value]) -> Value | None:
    """Returns `value` as expressions in the elements of small integer feeds, or None if it is no such arithmetic."""
    state, given = _state.get(), dict[Value, Sequence[Size]]()
    for name, x in inputs.items():
        array = state.varying.get(name, state.feeds.get(name))
        if array is None or array.dtype.kind not in "iu" or not 0 < array.size <= 8:
            return None
        given[x] = numbers = array.ravel().tolist()
        if name in state.varying:
            elements = (
                Symbol(f"{name}[{i}]", value=n).size if 0 <= n <= LARGEST_SIZE else n for i, n in enumerate(numbers)
            )
            given[x] = state.symbolic_feeds.setdefault(name, tuple(elements))
    if (sizes := fold_sizes(value, given)) is value:
        return None
    state.pinned.update((name, state.feeds[name].tobytes()) for name in inputs if name not in state.varying)
    return sizes


def _contents(value: Value) -> Array:
    """Evaluates a value on the host, and pins each size and feed that the value depends on."""
    if value.folded:
        return evaluate(value)
    state, given = _state.get(), {}
    values: dict[Symbol, int] = {}
    for source in toposort([value], lambda x: x.folded):
        for size in (*source.shape, *source.primitive.sizes):
            int(size)
            values |= {symbol: symbol.value for symbol in symbols(size)}
        if isinstance(source.primitive, Input):
            given[source] = state.feeds[source.primitive.name]
            state.pinned[source.primitive.name] = given[source].tobytes()
    return evaluate(value, Sizes(values), given)


def _truncating_divide(a: Size, b: Size) -> Size:
    quotient, _ = divide(max(a, -a), max(b, -b))
    return quotient if (a >= 0) == (b >= 0) else -quotient


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncating_divide,
    "fmod": lambda a, b: 0 if b == 0 else a - _truncating_divide(a, b) * b,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "negative": operator.neg,
    "absolute": lambda size: max(size, -size),
    "maximum": max,
    "minimum": min,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": equal,
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda size: size,
}


def fold_sizes(result: Value, given: Mapping[Value, Sequence[Size]] = {}) -> Value:
    """Folds shape arithmetic into size expressions, so that the device has no work to do for it.

    Returns `result` itself if it is not such arithmetic.

    `given` has the elements of the inputs that it may depend on.
    """

    def settled(value: Value) -> bool:
        return value.folded or isinstance(value.primitive, SizeData)

    if settled(result):
        return result
    held: dict[Value, Array] = {}
    for value in toposort([result], settled):
        if Expression in map(type, value.shape) or value.count > SMALL or value.dtype.kind == "f":
            return result
        elements = given.get(value) or _on_sizes(value, [] if settled(value) else [held[x] for x in value.inputs])
        if elements is None:
            return result
        if value.dtype.kind in "iu" and isinstance(value.primitive, Map | Reduce):
            elements = [_wrapped(size, value.dtype) for size in np.array(elements, object).flat]
        held[value] = np.array(elements, object).reshape(NO_SIZES.shape(value.shape))
    if any(isinstance(size, Expression) for size in held[result].flat):
        return size_data(list(held[result].flat), result.shape, result.dtype)
    return constant(held[result].astype(result.dtype))


def _wrapped(size: Size, dtype: DType) -> Size:
    """Wraps an exact result into an integer type's range. That records a guard, unless the result cannot overflow."""
    small = all(abs(coefficient) < 2**16 and len(atoms) < 3 for atoms, coefficient in terms(size).items())
    if is_symbol(size) or (dtype == np.int64 and small):
        return size
    span, lowest = 256**dtype.itemsize, int(np.iinfo(dtype).min)
    return size if lowest <= size < lowest + span else size - span * int((size - lowest) // span)


def _on_sizes(value: Value, inputs: list[Array]) -> Any:
    """Evaluates a primitive on object arrays of sizes. Returns None if the primitive cannot be evaluated so."""
    shape = NO_SIZES.shape(value.shape)
    match value.primitive:
        case _ if value.folded:
            return evaluate(value).tolist()
        case SizeData(elements):
            return elements
        case Map("cast") if value.dtype == bool:
            return np.frompyfunc(bool, 1, 1)(*inputs)
        case Map() if value.dtype.itemsize < 4 and value.dtype != bool:
            return None
        case Map("and" | "or" | "xor") if value.dtype != bool:
            return None
        case Map(function) if function in _ON_SIZES:
            return np.frompyfunc(_ON_SIZES[function], len(inputs), 1)(*inputs)
        case Reduce(function, axes) if inputs[0].size:
            result = inputs[0]
            for axis in axes:
                result = np.frompyfunc(_ON_SIZES[function], 2, 1).reduce(result, axis, keepdims=True)
            return result
        case Gather(axis) if inputs[0].size:
            return np.take(inputs[0], inputs[1].astype(np.int64), axis, mode="clip")
        case Reshape() | Concat():
            return value.primitive.evaluate(inputs, shape, NO_SIZES)
        case View(starts) if all(isinstance(start, int) for start in starts):
            places = np.arange(inputs[0].size).reshape(inputs[0].shape)
            return inputs[0].ravel()[value.primitive.evaluate([places], shape, NO_SIZES)]
    return None
