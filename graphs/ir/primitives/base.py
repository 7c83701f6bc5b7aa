"""What every primitive must say of itself. Tracing, planning, batching and profiling know it only by these answers.

The defaults fail closed: without its answers a primitive is not evaluated or batched, and nothing is fused into it.
Device code lives elsewhere. Each kernel in shaders/kernels/ names the primitives that it computes, and one that is
FREE or INLINE needs a case in shaders/codegen/elements.py too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple, Protocol

from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.sizes import Expression, Shape, Size, Sizes, symbols

ELEMENT_OPERATIONS = 32
"""About what moving one element through memory costs, in arithmetic operations."""


class Node(Protocol):
    """A traced value, as a primitive sees it. `Value` implements this."""

    @property
    def primitive(self) -> Primitive: ...
    @property
    def inputs(self) -> Sequence[Node]: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def order(self) -> tuple[int, ...]: ...
    @property
    def rank(self) -> int: ...
    @property
    def count(self) -> Size: ...
    @property
    def folded(self) -> bool: ...


class Role(Enum):
    """How a primitive takes part in a step."""

    SUPPLIED = auto()
    """A feed or a weight, which no step computes."""
    FREE = auto()
    """Index arithmetic only, so every reader computes it again."""
    INLINE = auto()
    """Any one element can be computed by itself, inside the kernel that reads it."""
    REDUCTION = auto()
    """The primitive reduces rows. Several reductions over the same rows can share a kernel."""
    CORE = auto()
    """A kernel is built around the primitive, and takes the elementwise work that follows as its epilogue."""
    STORED = auto()
    """The primitive ends a step, and is that step's result."""
    LOWERED = auto()
    """A pass replaces the primitive by others before any kernel is chosen."""


class Batch(NamedTuple):
    """Which axes hold the rows of a batch, in one value and its inputs.

    The batching proof gives one to `mixes_rows`.
    """

    size: Expression
    axis: int | None
    """The value's axis that grows with the batch, if it has one."""
    sources: Sequence[int | None]
    """The batch's axis in each of the value's inputs, or None for an input that has none."""

    def affects(self, size: Size) -> bool:
        """Whether a size depends on the size of the batch."""
        return self.size.symbol in symbols(size)


@dataclass(frozen=True)
class Primitive:
    """Two primitives that are equal compute the same from the same inputs, so a primitive holds all its parameters.

    A subclass that adds none needs no `@dataclass` of its own, which would take most of a millisecond to import.
    """

    role: ClassVar[Role] = Role.STORED

    overwrites: ClassVar[int | None] = None
    """For a primitive that works in place, the position of the input that its result starts as."""

    only_moves: ClassVar[bool] = False
    """Whether the primitive only copies elements, and so works in a type that the device cannot compute in."""

    foldable: ClassVar[bool] = True
    """Whether the primitive is computed once, on the host, when all its inputs are constant."""

    has_stable_repr: ClassVar[bool] = True
    """Whether `repr` identifies the primitive in any process, so that its kernels can be cached on disk."""

    def shape(self, inputs: Sequence[Node]) -> Shape | None:
        """Returns the result's shape, or None if whoever makes the value must give the shape, as for a reshape."""
        raise NotImplementedError(f"{self} has no rule for its shape")

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        """Computes the result with NumPy, for the host backend, constant folding and checks.

        The caller sets its type.
        """
        raise NotImplementedError(f"{self} has no evaluation")

    def operations(self, node: Node) -> Size:
        """Counts the arithmetic that a profile reports: two for each multiply-add, and one for any other operation."""
        raise NotImplementedError(f"{self} has no cost")

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        """Says how one row of a batch can affect another here, as the end of a sentence. Returns None if it cannot."""
        return f"uses {type(self).__name__}, which is not known to keep rows apart"

    # The answers below are optional. Their defaults are right for any primitive, if not the fastest.

    @property
    def sizes(self) -> Shape:
        """The primitive's parameters that may be symbolic."""
        return ()

    @property
    def result_index(self) -> int:
        """For a primitive with several results, which of them this value is."""
        return 0

    @property
    def call(self) -> Primitive:
        """The primitive without its `result_index`. Values with the same call and inputs are stored by one step."""
        return self

    @property
    def is_inexact(self) -> bool:
        """Whether a float result may differ in its last bits from one device to another."""
        return True

    @property
    def transcendental(self) -> bool:
        """Whether the primitive needs a function that Vulkan has only for 32-bit floats."""
        return False

    def effort(self, node: Node) -> Size:
        """Estimates the time beyond storing the result, in arithmetic operations.

        It sets how much a submission holds.
        """
        return self.operations(node)

    def scratch(self, node: Node) -> Size:
        """Returns the bytes that `evaluate` allocates."""
        return node.count * node.dtype.itemsize

    def rereads(self, node: Node, position: int) -> bool:
        """Whether a kernel reads an input's elements many times, so that the input is better stored than inlined."""
        return True

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        """Returns the order in which the result's axes are best stored, slowest first."""
        return tuple(range(len(shape)))
