"""Parameters: weights whose contents may be replaced, while the programs and plans that use them stay as they are.

    weight = Parameter(array)
    y = x @ builder.constant(weight)        any number of graphs may use it, and a device holds it once
    weight.replace(other)                   from any thread; the next run of each repacks what derives from it

A run sees every parameter as it was in the epoch in which the run began, through all its stages and loops.
"""

import threading
from typing import ClassVar, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import DTYPES, Array
from lahar.graphs.ir.storage.immutable import frozen


class Snapshot(NamedTuple):
    version: object
    contents: Array


class Epoch:
    """The time between two replacements of any parameter, and all parameters' contents in that time.

    An epoch keeps the contents that have been replaced since it ended. So a run holds one, and a cache only its number.
    """

    current: ClassVar["Epoch"]

    def __init__(self, number: int) -> None:
        self.number = number
        self._replaced: WeakKeyDictionary[Parameter, Snapshot] = WeakKeyDictionary()
        _epochs.add(self)

    def __getitem__(self, parameter: "Parameter") -> Snapshot:
        now = parameter.now  # It is read first, in case another thread is replacing it.
        return self._replaced.get(parameter, now)


_epochs: WeakSet[Epoch] = WeakSet()
_replacing = threading.Lock()
Epoch.current = Epoch(0)


class Parameter:
    """A weight that can be replaced. A writeable array is copied, and a read-only one is kept as it is.

    Whoever changes a read-only array by other means must do so between runs, and then call `replace`.
    """

    def __init__(self, contents: Array) -> None:
        if contents.dtype.name not in DTYPES or not contents.dtype.isnative:
            raise InputError(f"a parameter cannot be of type {contents.dtype}")
        self.dtype, self.shape, self.nbytes = contents.dtype, contents.shape, contents.nbytes
        self.now = Snapshot(object(), frozen(contents))

    def replace(self, contents: Array) -> None:
        if (contents.dtype, contents.shape) != (self.dtype, self.shape):
            raise InputError(
                f"the parameter is {self.dtype} {self.shape}, so it cannot become {contents.dtype} {contents.shape}"
            )
        new = Snapshot(object(), frozen(contents))
        with _replacing:
            for epoch in _epochs:
                epoch._replaced.setdefault(self, self.now)
            self.now, Epoch.current = new, Epoch(Epoch.current.number + 1)


class ParameterRead(Exception):
    """Something asked for a parameter's contents while compiling, and has to do without them."""
