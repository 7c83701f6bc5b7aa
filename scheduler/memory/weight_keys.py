"""Tells which weights are the same, so that a device holds them once and a later process finds them packed.

A weight's key is its recipe, with each constant standing for its contents and not for its name.

    an array that cannot change     known by its digest, in any model and any process
    one that somebody could edit    shared only with the same memory and the same digest
    a parameter                     shared only with itself
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lahar.graphs.cache.digests import digests
from lahar.graphs.ir.primitives import Constant, Parameter
from lahar.graphs.ir.storage.immutable import is_immutable
from lahar.graphs.ir.values import Value, make_recipe, toposort


class WeightKey(NamedTuple):
    digest: bytes
    is_persistent: bool
    """Whether the key stands for the same contents for ever and in other processes, so that it may go to disk."""


@dataclass(frozen=True, eq=False)
class Weight:
    """A folded value that a program stores, as the device's store knows it."""

    key: bytes
    is_persistent: bool
    nbytes: int
    parameters: tuple[Parameter, ...]
    """The parameters that the weight is computed from."""
    value: Callable[[], Value]
    """Returns the value that the weight is packed from. That may mean reading its program from disk."""


def weight_keys(weights: Sequence[Value]) -> list[WeightKey]:
    """Returns each weight's key. It reads the weights whose digests are not known yet."""
    values, keys = toposort(weights), dict[Value, WeightKey]()
    named = [x.primitive.source for x in values if isinstance(x.primitive, Constant) and x.primitive.by_name]
    contents = digests(x for x in named if not isinstance(x, Parameter))

    def identify(constant: Constant) -> tuple[Hashable, bool]:
        if isinstance(source := constant.source, Parameter):
            return ("parameter", id(source)), False  # A bundle that has this key keeps the parameter alive.
        if not constant.by_name:
            return constant.identity, True
        if is_immutable(source):
            return contents[id(source)], True
        return (source.ctypes.data, contents[id(source)]), False

    for x in values:
        what, is_persistent = (
            identify(x.primitive)
            if isinstance(x.primitive, Constant)
            else (x.primitive, bool(x.primitive.has_stable_repr))
        )
        inputs = [keys[source] for source in x.inputs]
        digest = make_recipe(what, x.shape, x.dtype, [key.digest for key in inputs])
        keys[x] = WeightKey(digest, is_persistent and all(key.is_persistent for key in inputs))
    return [keys[x] for x in weights]
