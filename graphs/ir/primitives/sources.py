"""Primitives with no inputs: feeds, constants, and what follows from sizes alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives.base import Batch, Node, Role
from lahar.graphs.ir.primitives.movement import Corner, Movement
from lahar.graphs.ir.primitives.parameter import Parameter, ParameterRead
from lahar.graphs.ir.sizes import Shape, Sizes

_hidden = ContextVar("hidden", default=False)


@contextmanager
def hiding_parameters() -> Iterator[None]:
    """Inside this block, reading a parameter's contents raises `ParameterRead`."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


@dataclass(frozen=True)
class Input(Movement):
    name: str

    role, foldable = Role.SUPPLIED, False

    def shape(self, inputs: Sequence[Node]) -> None:
        return None

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        raise LookupError(f"input {self.name!r} was not given")

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return None


@dataclass(frozen=True)
class InputShard(Input):
    """The part of a feed that starts at `corner`, where the whole is past one allocation."""

    corner: Corner


@dataclass(frozen=True, eq=False)
class Constant(Movement):
    source: Array | Parameter = field(repr=False)
    """The array or parameter, which identifies the constant. Read the contents through `array`."""
    identity: str
    """Text that is equal for two constants of one graph only if their contents are."""
    by_name: bool = field(default=False, repr=False)
    """Whether `identity` comes from the constant's name in its graph. If not, it is a hash of the contents."""

    role = Role.SUPPLIED

    @property
    def array(self) -> Array:
        """The contents. Every read goes through here, so that no program depends on a parameter's contents unawares."""
        if isinstance(self.source, Parameter):
            if _hidden.get():
                raise ParameterRead(self.identity)
            return self.source.now.contents
        return self.source

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return self.source.shape

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return self.array

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return None


@dataclass(frozen=True)
class SizeData(Movement):
    """Sizes as the elements of a tensor, in row-major order."""

    elements: Shape

    role, only_moves = Role.FREE, False

    @property
    def sizes(self) -> Shape:
        return self.elements

    def shape(self, inputs: Sequence[Node]) -> None:
        return None

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.array([size % 2**64 for size in sizes.shape(self.elements)], np.uint64).view(np.int64).reshape(shape)

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "uses the size of the batch as data" if any(map(batch.affects, self.elements)) else None


class Iota(Movement):
    """The vector 0, 1, 2 and so on."""

    role, only_moves = Role.FREE, False

    def shape(self, inputs: Sequence[Node]) -> None:
        return None

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.arange(shape[0])

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return None if batch.axis is None else "counts along the batch"
