"""Parameters: weights whose contents may be replaced, while the programs and plans that use them stay as they are.

    weight = Parameter(array)
    y = x @ builder.constant(weight)        any number of graphs may use it, and a device holds it once
    weight.replace(other)                   from any thread; the next run of each repacks what derives from it

A run that is under way keeps the old contents until the end of its present stage.
"""

from typing import ClassVar, NamedTuple

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import DTYPES, Array
from lahar.graphs.ir.mapped_file import frozen


class Snapshot(NamedTuple):
    version: object
    contents: Array


class Parameter:
    """It copies an array that is writeable. Whoever changes a read-only one by other means must call `replace`."""

    latest: ClassVar[object] = object()
    """The newest version of any parameter. While it stays the same, nothing has been replaced."""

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
        self.now = Snapshot(version := object(), frozen(contents))
        Parameter.latest = version


class ParameterRead(Exception):
    """Something asked for a parameter's contents while compiling, and has to do without them."""
