"""Tells which weights of different models are the same, so that a device holds them once.

A weight's key is its recipe, with each constant standing for its contents and not for its name. Hashing all contents
would slow every start, so an array is known by a sample, and is read in full only if an open model has a like one.

    an array that cannot change     shared with any equal array, wherever that came from
    one that its owner could edit   hashed for each model, and shared only with the same memory and the same hash
    a parameter                     shared only with itself
"""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from lahar.graphs.cache.fingerprints import SAMPLED, digest, sample
from lahar.graphs.errors import FormatError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.mapped_file import is_immutable, place_in_file
from lahar.graphs.ir.primitives import Constant, Parameter
from lahar.graphs.ir.values import Value, make_recipe, toposort

_numbers = count()


@dataclass(eq=False)
class _Source:
    """A large array that cannot change. Equal arrays have the same number, and no number is ever used for another."""

    array: Array
    number: int = field(default_factory=_numbers.__next__)

    @cached_property
    def digest(self) -> bytes:
        return digest(self.array)

    def is_stored_with(self, other: "_Source") -> bool:
        place = place_in_file(self.array)
        return self.array is other.array or (place is not None and place == place_in_file(other.array))


class Sources:
    """The arrays that one model's weights come from. It holds on to them, so that none can pass its id to another."""

    def __init__(self, lock: threading.Lock) -> None:
        """The models of one device have one lock, since each compiles in a thread of its own."""
        self._lock = lock
        self._identities: dict[int, tuple[Array, Hashable]] = {}
        self._by_sample: defaultdict[Hashable, list[_Source]] = defaultdict(list)

    def keys(self, weights: Sequence[Value], others: Iterable["Sources"]) -> dict[Value, bytes]:
        """Returns a key for each weight. Among this model and the `others`, equal keys mean equal contents."""
        keys: dict[Value, bytes] = {}
        with self._lock:
            models = {self, *others}
            for x in toposort(weights):
                what = self._identity(x.primitive, models) if isinstance(x.primitive, Constant) else x.primitive
                keys[x] = make_recipe(what, x.shape, x.dtype, [keys[source] for source in x.inputs])
        return {x: keys[x] for x in weights}

    def _identity(self, constant: Constant, models: Iterable["Sources"]) -> Hashable:
        if isinstance(array := constant.source, Parameter):
            return "parameter", id(array)  # A bundle that has this key keeps the parameter alive.
        if not constant.by_name:
            return constant.identity
        if id(array) not in self._identities:
            self._identities[id(array)] = array, self._identify(array, models)
        return self._identities[id(array)][1]

    def _identify(self, array: Array, models: Iterable["Sources"]) -> Hashable:
        if not is_immutable(array):
            return array.ctypes.data, digest(array)
        sampled, source = sample(array), _Source(array)
        if array.size <= SAMPLED:
            return sampled
        if same := _equal(source, [x for model in models for x in model._by_sample.get(sampled, ())]):
            source.number = same.number
        self._by_sample[sampled].append(source)
        return source.number


def _equal(source: _Source, candidates: Sequence[_Source]) -> _Source | None:
    """A candidate whose file has changed equals nothing, since its contents can no longer be read."""
    for is_same in (source.is_stored_with, lambda other: other.digest == source.digest):
        for other in candidates:
            with suppress(FormatError):
                if is_same(other):
                    return other
    return None
