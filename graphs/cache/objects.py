"""Writes programs and plans as a table of plain data for msgpack, and reads them back. Unlike pickle, it runs no code.

Each object is one row, after the rows of its parts. A row is a number, text, bytes or None as it is, or else a list of
a kind and the parts' row numbers. Only the kinds that the reader names can be made:

    0  "add"
    1  ["Map", 0]
    2  4
    3  ["tuple", 2, 2]

Objects that the reader has already, such as a graph's layers and weights, take the first numbers and have no rows.
"""

import dataclasses
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import Enum
from functools import cache
from operator import attrgetter
from typing import Any
from uuid import UUID

import msgpack
import numpy as np

from lahar.graphs.cache.unpacking import unpack
from lahar.graphs.ir.layers import LayerGraph, layers_of
from lahar.graphs.ir.sizes import Division, Expression, Symbol, division
from lahar.graphs.ir.values import Value, toposort

_PARTS: dict[type, tuple[str, Callable[[Any], Iterable[object]]]] = {
    tuple: ("tuple", iter),
    list: ("list", iter),
    frozenset: ("frozenset", lambda items: sorted(items, key=repr)),
    set: ("set", lambda items: sorted(items, key=repr)),
    dict: ("dict", lambda mapping: (*mapping, *mapping.values())),
    int: ("int", lambda number: [str(number)]),
    UUID: ("UUID", lambda identity: [identity.hex]),
    np.dtype: ("dtype", lambda dtype: [dtype.name]),
    np.generic: ("scalar", lambda number: [np.array(number)]),
    np.ndarray: ("array", lambda array: [array.tobytes(), array.dtype, array.shape]),
    Symbol: ("Symbol", attrgetter("name", "value")),
    Division: ("Division", attrgetter("numerator", "divisor", "remainder")),
    Expression: ("Expression", lambda size: [dict(size.terms)]),
    LayerGraph: ("LayerGraph", lambda graph: [layers_of(graph), dict(graph.outputs)]),
}
"""The kind of each type that is no dataclass or named tuple, and how to take it apart."""

_MAKERS: dict[str, Callable[..., object]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "frozenset": lambda *items: frozenset(items),
    "set": lambda *items: set(items),
    "dict": lambda *items: dict(zip(items, items[len(items) // 2 :], strict=False)),
    "int": int,
    "UUID": UUID,
    "dtype": np.dtype,
    "scalar": lambda array: array[()],
    "array": lambda data, dtype, shape: np.frombuffer(data, dtype).reshape(shape),
    "Symbol": lambda name, value: Symbol(name, value=value),
    "Division": lambda numerator, divisor, remainder: division(numerator, divisor, remainder=remainder),
    "Expression": Expression,
    "LayerGraph": lambda layers, outputs: LayerGraph(layers, outputs, nested=True),
}

ROWS_AT_A_TIME = 128
"""Writing is done beside runs. Between so many rows it lets go of the GIL, for which they would wait 5 ms at a time."""

_PLAIN = {str, bytes, bool, float, type(None)}


class Writer:
    def __init__(self, known: Sequence[object] = ()) -> None:
        self._rows: list[object] = []
        self._first = len(known)
        self._numbers = {id(thing): number for number, thing in enumerate(known)}
        self._equals: dict[Hashable, int] = {}
        self._kept: list[object] = []
        """An object that died could pass its id on to another."""

    def write(self, thing: object) -> bytes:
        """The rows that an object adds to those written so far, and its number. They are read in the same order."""
        number = self._add(thing)
        data: bytes = msgpack.packb([self._rows, number])
        self._first, self._rows = self._first + len(self._rows), []
        return data

    def _add(self, thing: Any) -> int:
        """Gives an object's number, and adds its rows if it has none yet."""
        if (number := self._numbers.get(id(thing))) is None:
            if type(thing) is Value and any(id(x) not in self._numbers for x in thing.inputs):
                for earlier in toposort(thing.inputs, lambda x: id(x) in self._numbers):  # Too deep for recursion.
                    self._add(earlier)
            number = self._numbers[id(thing)] = self._add_row(thing)
            self._kept.append(thing)
        return number

    def _add_row(self, thing: Any) -> int:
        kind: Any = type(thing)
        key: Hashable
        number = self._first + len(self._rows)
        if kind in _PLAIN or (kind is int and abs(thing) < 1 << 63):
            row, key = thing, (kind, repr(thing) if kind is float else thing)
        else:
            name, parts, has_identity = _form(kind)
            row = (name, *map(self._add, parts(thing)))
            number, key = self._first + len(self._rows), None if has_identity else row
        if key is not None and (earlier := self._equals.setdefault(key, number)) != number:
            return earlier
        self._rows.append(row)
        if not len(self._rows) % ROWS_AT_A_TIME:
            time.sleep(1e-5)
        return number


@cache
def _form(kind: Any) -> tuple[str, Callable[[Any], Iterable[object]], bool]:
    """The kind's name, how to take one apart, and whether two with the same parts must stay two."""
    name, has_identity = kind.__name__, kind.__hash__ in (None, object.__hash__)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.init]
        parts = attrgetter(*names) if len(names) > 1 else lambda thing: [getattr(thing, only) for only in names]
        return name, parts, has_identity
    if issubclass(kind, Enum):
        return name, lambda member: [member.value], False
    if hasattr(kind, "_fields"):
        return name, iter, False
    return *next(_PARTS[base] for base in kind.__mro__ if base in _PARTS), has_identity


class Reader:
    def __init__(self, known: Sequence[object] = ()) -> None:
        self._objects: list[Any] = list(known)

    def read(self, data: bytes | memoryview, classes: Iterable[type]) -> Any:
        """Returns what `Writer.write` was given. `classes` are the dataclasses, named tuples and enums in it."""
        makers: Mapping[str, Callable[..., object]] = _MAKERS | {kind.__name__: kind for kind in classes}
        objects = list(self._objects)  # A failure must not shift the numbers of a second attempt.
        numbered = objects.__getitem__
        rows, number = unpack(data)
        for row in rows:
            objects.append(makers[row[0]](*map(numbered, row[1:])) if type(row) is tuple else row)
        self._objects = objects
        return objects[number]
