"""What an operator may learn of a value's contents while it is traced, and what it may demand of them in each run."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lahar.graphs import arrays
from lahar.graphs.errors import GraphError
from lahar.graphs.primitives import Array, Concat, Gather, Input, Map, Reduce, Reshape, SizeData, View
from lahar.graphs.sizes import Expression, Size, Sizes, Symbol, equal, symbols
from lahar.graphs.values import Value, ancestry, apply, cast, constant, evaluate, make, size_data

SMALL = 256
"""The most elements that count as shape arithmetic, and the most that an input may have if it is to set a shape."""


RANDOM = "#random"


@dataclass
class Facts:
    feeds: Mapping[str, Array]
    """The feeds of this trace whose contents the host has."""
    values: dict[str, Value] = field(default_factory=dict)
    """By name. What an earlier stage worked out for a layer's nth question is under `layer#n`."""
    pinned: dict[str, bytes] = field(default_factory=dict)
    """The inputs whose contents set a shape or a branch. Another run must repeat them to share the program."""
    checks: list[tuple[Value, str]] = field(default_factory=list)
    """A value that is not zero when a run must fail, and the message."""
    random: Value | None = None
    layer: str = ""
    questions: int = 0

    def begin(self, layer: str) -> None:
        self.layer, self.questions = layer, 0


class NeedsData(Exception):
    """A layer cannot be traced until these values have been computed, and the first of them read back."""

    def __init__(self, values: dict[str, Value]) -> None:
        self.values, self.deciding = values, next(iter(values.items()))


class NeedsHost(Exception):
    """A layer has to be computed on the host."""


_facts: ContextVar[Facts] = ContextVar("facts")


@contextmanager
def gathering_facts(feeds: Mapping[str, Array]) -> Iterator[Facts]:
    token = _facts.set(Facts(feeds))
    try:
        yield _facts.get()
    finally:
        _facts.reset(token)


def forbid(fault: Value, message: str) -> None:
    """Fails any run in which an element of `fault` is true."""
    if not fault.folded:
        flag = apply("maximum", arrays.reduce("maximum", cast(fault, np.int32), range(fault.rank)), 0)
        _facts.get().checks.append((flag, f"layer {flag.layer!r}: {message}"))
    elif evaluate(fault).any():
        raise GraphError(message)


def random_words() -> Value:
    """Two uint32: how many times the model has drawn before, and a number that differs from load to load."""
    facts = _facts.get()
    facts.random = facts.random or make(Input(RANDOM), (), (2,), np.uint32)
    return facts.random


def on_host(value: Value) -> Array:
    """The contents, for an operator that NumPy computes."""
    if not value.folded:
        raise NeedsHost
    return evaluate(value)


def decide(value: Value, *carried: Value) -> list[Value]:
    """The same values, the first in a form whose contents can be known: integers as sizes, and others as a feed.

    This ends a stage, and the operator is called again in the next. `carried` is what it should not compute twice.
    """
    facts = _facts.get()
    facts.questions += 1
    names = [f"{facts.layer}#{facts.questions}" + "+" * number for number in range(1 + len(carried))]
    if names[0] in facts.values:
        return [facts.values[name] for name in names]
    if value.folded or isinstance(value.primitive, SizeData):
        return [value, *carried]
    value = arrays.reshape(value, map(int, value.shape))
    raise NeedsData(dict(zip(names, (value, *carried), strict=True)))


def known_sizes(value: Value | Sequence[int]) -> list[Size]:
    """The elements of an attribute or an input that sets a shape, still symbolic where they can be."""
    if not isinstance(value, Value):
        return list(value)
    value = _knowable(value)
    return list(
        value.primitive.elements if isinstance(value.primitive, SizeData) else _contents(value).ravel().tolist()
    )


def known_integers(value: Value | Sequence[int]) -> list[int]:
    return [int(size) for size in known_sizes(value)]


def known(value: Value) -> Array:
    """The contents of a value in this trace. Every size and input that they depend on is guarded."""
    return _contents(_knowable(value))


def _knowable(value: Value) -> Value:
    """What follows from sizes and from small feeds is worked out here. Anything else takes a stage."""
    facts, sources = _facts.get(), ancestry([value], lambda x: x.folded)
    inputs = {x.primitive.name: x for x in sources if isinstance(x.primitive, Input)}
    if f"{facts.layer}#{facts.questions + 1}" not in facts.values and all(
        name in facts.feeds and facts.feeds[name].size <= (SMALL if x is value else 8) for name, x in inputs.items()
    ):
        facts.questions += 1
        return value
    return decide(value)[0]


def _contents(value: Value) -> Array:
    facts, given = _facts.get(), {}
    values: dict[Symbol, int] = {}
    for source in ancestry([value], lambda x: x.folded):
        for size in (*source.shape, *getattr(source.primitive, "elements", getattr(source.primitive, "starts", ()))):
            int(size)
            values |= {symbol: symbol.value for symbol in symbols(size)}
        if isinstance(source.primitive, Input):
            given[source] = facts.feeds[source.primitive.name]
            facts.pinned[source.primitive.name] = given[source].tobytes()
    return evaluate(value, Sizes(values), given)


def _truncating_divide(a: Size, b: Size) -> Size:
    quotient = max(a, -a) // max(b, -b)
    return quotient if (a >= 0) == (b >= 0) else -quotient


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncating_divide,
    "fmod": lambda a, b: a - _truncating_divide(a, b) * b,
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


def fold_sizes(result: Value) -> Value:
    """Works out shape arithmetic, so that it leaves expressions behind and no work for the device."""

    def settled(value: Value) -> bool:
        return value.folded or isinstance(value.primitive, SizeData)

    if settled(result):
        return result
    held: dict[Value, Array] = {}
    for value in ancestry([result], settled):
        if not isinstance(value.count, int) or value.count > SMALL or value.dtype.kind == "f":
            return result
        elements = _on_sizes(value, [] if settled(value) else [held[x] for x in value.inputs])
        if elements is None:
            return result
        held[value] = np.array(elements, object).reshape(Sizes({}).shape(value.shape))
    if any(isinstance(size, Expression) for size in held[result].flat):
        return size_data(list(held[result].flat), result.shape, result.dtype)
    return constant(held[result].astype(np.int64), result.dtype)


def _on_sizes(value: Value, inputs: list[Array]) -> Any:
    """A primitive's result over object arrays of sizes, or None if it cannot be had."""
    shape = Sizes({}).shape(value.shape)
    match value.primitive:
        case _ if value.folded:
            return evaluate(value).tolist()
        case SizeData(elements):
            return elements
        case Map("cast") if value.dtype.itemsize < 4:
            return np.frompyfunc(bool, 1, 1)(*inputs) if value.dtype == bool else None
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
            return value.primitive.evaluate(inputs, shape, Sizes({}))
        case View(starts) if all(isinstance(start, int) for start in starts):
            places = np.arange(inputs[0].size).reshape(inputs[0].shape)
            return inputs[0].ravel()[value.primitive.evaluate([places], shape, Sizes({}))]
    return None
