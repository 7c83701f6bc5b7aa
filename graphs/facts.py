"""What an operator may learn of a value's contents while it is traced, and what it may demand of them in each run."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lahar.graphs import arrays
from lahar.graphs.errors import GraphError, InputError, UnsupportedError
from lahar.graphs.primitives import Array, Concat, Gather, Input, Map, Reduce, Reshape, SizeData, View
from lahar.graphs.sizes import Expression, Size, Sizes, Symbol, equal, symbols
from lahar.graphs.values import Value, ancestry, cast, constant, evaluate, size_data

SMALL = 256
"""The most elements that count as shape arithmetic, and the most that an input may have if it is to set a shape."""


@dataclass
class Facts:
    feeds: Mapping[str, Array]
    """The feeds of this trace whose contents the host has."""
    pinned: dict[str, bytes] = field(default_factory=dict)
    """The inputs whose contents set a shape or a branch. Another run must repeat them to share the program."""
    checks: list[tuple[Value, str]] = field(default_factory=list)
    """A value that is not zero when a run must fail, and the message."""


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
        flag = arrays.reduce("maximum", cast(fault, np.int32), range(fault.rank))
        _facts.get().checks.append((flag, f"layer {flag.layer!r}: {message}"))
    elif evaluate(fault).any():
        raise GraphError(message)


def known_sizes(value: Value | Sequence[int]) -> list[Size]:
    """The elements of an attribute or an input that sets a shape, still symbolic where they can be."""
    if not isinstance(value, Value):
        return list(value)
    return list(value.primitive.elements) if isinstance(value.primitive, SizeData) else known(value).ravel().tolist()


def known_integers(value: Value | Sequence[int]) -> list[int]:
    return [int(size) for size in known_sizes(value)]


def known(value: Value) -> Array:
    """The contents of a value in this trace. Every size and input that they depend on is guarded."""
    facts, given = _facts.get(), {}
    values: dict[Symbol, int] = {}
    for source in ancestry([value], lambda x: x.folded):
        for size in (*source.shape, *getattr(source.primitive, "elements", getattr(source.primitive, "starts", ()))):
            int(size)
            values |= {symbol: symbol.value for symbol in symbols(size)}
        if isinstance(source.primitive, Input):
            name = source.primitive.name
            if int(source.count) > SMALL:
                raise UnsupportedError(f"one of its sizes depends on data computed from input {name!r}")
            if name not in facts.feeds:
                raise InputError(f"the contents of input {name!r} set a size, so it must be given as a NumPy array")
            given[source] = facts.feeds[name]
            facts.pinned[name] = facts.feeds[name].tobytes()
    return evaluate(value, Sizes(values), given)


def _truncating_divide(a: Size, b: Size) -> Size:
    quotient = max(a, -a) // max(b, -b)
    return quotient if (a >= 0) == (b >= 0) else -quotient


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncating_divide,
    "negative": operator.neg,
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
        case Map(function) if function in _ON_SIZES and (function != "cast" or value.dtype.itemsize >= 4):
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
