"""Primitives that combine elements along axes: reductions, softmax and prefix scans."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lahar.graphs.ir.dtypes import Array, DType, Scalar, extremes
from lahar.graphs.ir.primitives.base import ELEMENT_OPERATIONS, Batch, Node, Primitive, Role
from lahar.graphs.ir.primitives.elementwise import Map
from lahar.graphs.ir.primitives.movement import (
    inherited_order,
)
from lahar.graphs.ir.sizes import Shape, Size, Sizes


def identity_of(function: str, dtype: DType) -> Scalar:
    """Returns the identity element of add, multiply, maximum or minimum."""
    if function in ("add", "multiply"):
        return int(function == "multiply")
    return extremes(dtype)[function == "minimum"]


def _accumulator(function: str, dtype: DType) -> DType:
    """Returns the type that NumPy should accumulate in.

    Floats are summed in float64, since NumPy sums pairwise only along a contiguous axis, and would elsewhere lose small
    terms.
    """
    return np.dtype(np.float64) if dtype.kind == "f" and function == "add" else dtype


@dataclass(frozen=True)
class Reduce(Primitive):
    """Reduces `axes` with add, multiply, maximum or minimum. The axes stay in the shape, with size 1."""

    function: str
    axes: tuple[int, ...]

    role = Role.REDUCTION

    @property
    def is_inexact(self) -> bool:
        return Map(self.function).is_inexact

    def identity(self, dtype: DType) -> Scalar:
        return identity_of(self.function, dtype)

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(inputs[0].shape))

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        (x,) = inputs
        fold, wide = getattr(np, self.function).reduce, _accumulator(self.function, x.dtype)
        return np.asarray(fold(x, self.axes, wide, keepdims=True, initial=self.identity(x.dtype)))

    def operations(self, node: Node) -> Size:
        return node.inputs[0].count

    def effort(self, node: Node) -> Size:
        return node.inputs[0].count * ELEMENT_OPERATIONS

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "reduces over the batch" if batch.sources[0] in self.axes else None

    def rereads(self, node: Node, position: int) -> bool:
        return False

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        return inherited_order(inputs, len(shape))


@dataclass(frozen=True)
class Softmax(Primitive):
    """The softmax over `axes`. With `zero_if_masked`, a row that is all -inf gives zeros and not NaN."""

    axes: tuple[int, ...]
    zero_if_masked: bool = False

    role = Role.LOWERED

    @property
    def transcendental(self) -> bool:
        return True

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return inputs[0].shape

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        top = inputs[0].max(self.axes, keepdims=True, initial=-np.inf)
        powers = np.exp(inputs[0] - top)
        return np.where(self.zero_if_masked & (top == -np.inf), 0, powers / powers.sum(self.axes, keepdims=True))

    def operations(self, node: Node) -> Size:
        return 5 * node.count

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "reduces over the batch" if batch.sources[0] in self.axes else None

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        return inherited_order(inputs, len(shape))


@dataclass(frozen=True)
class Scan(Primitive):
    """The inclusive prefix scan along `axis`, with one of `Reduce`'s functions. With `reverse` it starts at the end.

    A pass may give it a `chunk`. It then starts afresh at every multiple of that length, from an element of a second
    input, which has one for each chunk in the order of the scan.
    """

    function: str
    axis: int
    reverse: bool = False
    chunk: int | None = None

    role = Role.CORE

    def may_regroup(self, dtype: DType) -> bool:
        """Whether the scan may be computed in chunks.

        A product of floats may not: a later chunk of 0, 2, 2, 2… overflows by itself, and 0 times infinity is NaN.
        """
        return self.function != "multiply" or dtype.kind != "f"

    @property
    def is_inexact(self) -> bool:
        return Map(self.function).is_inexact

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return inputs[0].shape

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        x, *carries = (np.moveaxis(array, self.axis, 0) for array in inputs)
        result, fold = np.empty(shape, x.dtype), getattr(np, self.function)
        x, lines = (array[:: -1 if self.reverse else 1] for array in (x, np.moveaxis(result, self.axis, 0)))
        chunk = self.chunk or max(len(x), 1)
        for number, start in enumerate(range(0, len(x), chunk)):
            folded = fold.accumulate(x[start : start + chunk], 0, _accumulator(self.function, x.dtype))
            lines[start : start + chunk] = fold(carries[0][number], folded) if carries else folded
        return result

    def operations(self, node: Node) -> Size:
        return node.count

    def effort(self, node: Node) -> Size:
        return node.count * ELEMENT_OPERATIONS

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "accumulates along the batch" if batch.axis == self.axis else None

    def rereads(self, node: Node, position: int) -> bool:
        return False
