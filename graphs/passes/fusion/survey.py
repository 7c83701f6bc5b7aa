"""The forward half of fusion, which classifies each value by what it is computed from."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from lahar.graphs.ir.primitives import (
    Custom,
    FoldBarrier,
    IndexedWeights,
    Map,
    PoolRows,
    QuantizingMatMul,
    Reduce,
    Role,
    View,
    Walk,
)
from lahar.graphs.ir.sizes import Shape
from lahar.graphs.ir.steps import is_literal, is_view, rearranges, without_views
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, toposort
from lahar.graphs.passes.matmul import DEQUANTIZING

LONGEST_PATH = 6
"""The most views that fusion looks through. A longer chain would make the index arithmetic too long."""
MOST_INDEX_OPERATIONS = 4
MOST_SCALAR_OPERATIONS = 8

_INDEX_ARITHMETIC = {"add", "subtract", "multiply", "cast"}
CHEAP_FUNCTIONS = _INDEX_ARITHMETIC | {"divide", "minimum", "maximum", "rint", "where", "equal", "less"}
_ON_MASKS = CHEAP_FUNCTIONS | {"less_equal", "and", "or", "xor"}
_ON_NORMS = _INDEX_ARITHMETIC | {"divide", "sqrt"}
_ON_POOLED = {"multiply", "where", "cast"}


class Rows(NamedTuple):
    """What the reductions of one step have in common: their input's shape, and the axes that they reduce."""

    shape: Shape
    axes: tuple[int, ...]


class Survey:
    """What is known of each value from its inputs alone."""

    def __init__(self, order: Sequence[Value], results: Collection[Value], target: Target) -> None:
        self.stored = set(results)
        """The values that must be stored, whoever reads them."""
        self.rows: dict[Value, Rows] = {}
        """The reductions, and the values that are computed from them once for each row."""
        self.epilogues: dict[Value, Value] = {}
        """Maps each core, and each value that follows from one with no reduction since, to the last such core."""
        self.norms: set[Value] = set()
        """The sums of a whole tensor, and what follows from those by a norm's arithmetic."""
        self.pooled: set[Value] = set()
        """A state's rows, also when scaled or masked. Attention computes these as it loads them."""
        self.dequantized: set[Value] = set()
        """The values that follow from packed or indexed weights alone. A matmul computes these as it loads them."""
        self.codes: set[Value] = set()
        """The dequantised values that are never stored, since a matmul's kernel multiplies their codes directly."""
        self.indices: dict[Value, int] = {}
        """Integers that follow from sizes and positions alone, with their count of operations.

        Each reader computes them.
        """
        self.scalars: dict[Value, int] = {}
        """Single numbers that follow cheaply from one other, with their count of operations.

        Each reader computes them.
        """
        self.masks: set[Value] = set()
        """Matrices that follow from row and column vectors by cheap functions. Attention computes these itself."""

        values = [value for value in order if not value.folded]
        self._find_dequantized(values if target.runs_kernels else ())
        self._find_rows(values)
        self._find_epilogues(values)
        self._find_norms(values)
        self._find_pooled(values)
        self._find_stored(values)
        self._find_indices(values)
        self._find_scalars([value for value in values if is_map_of(value, CHEAP_FUNCTIONS)])
        self._find_masks([value for value in values if is_map_of(value, _ON_MASKS)])

    def broadcasts_rows(self, value: Value) -> bool:
        """Whether a value repeats each row's reduced number along that row."""
        if not isinstance(view := value.primitive, View) or not (rows := self.rows.get(value.inputs[0])):
            return False
        walks = tuple(None if size == 1 else Walk(axis) for axis, size in enumerate(value.inputs[0].shape))
        return value.shape == rows.shape and view.walks == walks

    def _find_dequantized(self, values: Sequence[Value]) -> None:
        for value in values:
            follows = not self.dequantized.isdisjoint(value.inputs) and isinstance(value.primitive, DEQUANTIZING)
            follows = follows and all(x.folded or x in self.dequantized for x in value.inputs)
            if follows or isinstance(value.primitive, FoldBarrier | IndexedWeights):
                self.dequantized.add(value)
        weights = [value.inputs[1] for value in values if isinstance(value.primitive, QuantizingMatMul)]
        self.codes = self.dequantized.intersection(toposort(weights, lambda x: x not in self.dequantized))

    def _find_rows(self, values: Sequence[Value]) -> None:
        for value in values:
            if isinstance(value.primitive, Reduce):
                self.rows[value] = Rows(value.inputs[0].shape, value.primitive.axes)
            elif isinstance(value.primitive, Map) and (rows := [self.rows[x] for x in value.inputs if x in self.rows]):
                self.rows[value] = rows[0]

    def _find_epilogues(self, values: Sequence[Value]) -> None:
        latest: dict[Value, int] = defaultdict(lambda: -1)  # The place of the last core or reduction behind each.
        slices = {x for x in values if is_view(x) and not rearranges(x)}
        sliced = set(map(without_views, slices))  # Stored, whatever else reads them.
        for place, value in enumerate(values):
            if value.primitive.role in (Role.CORE, Role.REDUCTION):
                latest[value] = place
            elif isinstance(value.primitive, Map) or (
                is_view(value) and (value not in slices or self.broadcasts_rows(value))
            ):
                latest[value] = max([latest[x] for x in value.inputs])
            if latest[value] >= 0 and (core := values[latest[value]]).primitive.role is Role.CORE:
                self.epilogues[value] = core
                latest[value] = -1 if value in sliced else latest[value]

    def _find_norms(self, values: Sequence[Value]) -> None:
        for value in values:
            if isinstance(value.primitive, Reduce):
                if value.primitive.function == "add" and value.count == 1 and value.dtype == np.float32:
                    self.norms.add(value)
            elif not self.norms.isdisjoint(value.inputs) and (is_view(value) or is_map_of(value, _ON_NORMS)):
                self.norms.add(value)

    def _find_pooled(self, values: Sequence[Value]) -> None:
        for value in values:
            follows = not self.pooled.isdisjoint(value.inputs) and value not in self.epilogues
            if (follows and (is_view(value) or is_map_of(value, _ON_POOLED))) or isinstance(value.primitive, PoolRows):
                self.pooled.add(value)

    def _find_stored(self, values: Sequence[Value]) -> None:
        """Marks what is overwritten or read by a user's kernel, and cuts chains of views at `LONGEST_PATH`."""
        depths: dict[Value, int] = defaultdict(int)
        for value in values:
            if (position := value.primitive.overwrites) is not None:
                self.stored.add(value.inputs[position])
            if isinstance(value.primitive, Custom):
                self.stored.update(value.inputs)
            if is_view(value) and value not in self.dequantized and value not in self.pooled:
                depths[value] = (depths[value.inputs[0]] + 1) % LONGEST_PATH
                if not depths[value]:
                    self.stored.add(value)

    def _find_indices(self, values: Sequence[Value]) -> None:
        for value in values:
            computes = value.dtype.kind == "i" and is_map_of(value, _INDEX_ARITHMETIC)
            if not (computes or value.primitive.role is Role.FREE):
                continue
            inputs = [x for x in value.inputs if not is_literal(x.inputs[0] if x.folded and is_view(x) else x)]
            if all(map(self.indices.__contains__, inputs)):
                cost = computes + sum(self.indices[x] for x in inputs)
                if cost <= MOST_INDEX_OPERATIONS and value not in self.stored:
                    self.indices[value] = cost

    def _find_scalars(self, values: Sequence[Value]) -> None:
        elsewhere = {*self.stored, *self.rows, *self.epilogues, *self.indices, *self.dequantized}
        for value in values:
            if value not in elsewhere and value.count == 1:
                sources = [without_views(x) for x in value.inputs if not is_literal(x)]
                if len(sources) == 1 and (cost := self.scalars.get(sources[0], 0) + 1) <= MOST_SCALAR_OPERATIONS:
                    self.scalars[value] = cost

    def _find_masks(self, values: Sequence[Value]) -> None:
        for value in values:
            is_matrix = value.rank > 1 and 1 not in value.shape[-2:]
            sources = (is_literal(x) or _repeats_a_vector(x) or without_views(x) in self.masks for x in value.inputs)
            if is_matrix and value not in self.stored and all(sources):
                self.masks.add(value)


def is_map_of(value: Value, functions: Collection[str]) -> bool:
    """Whether a value is one of these elementwise functions of its inputs."""
    return isinstance(value.primitive, Map) and value.primitive.function in functions


def _repeats_a_vector(value: Value) -> bool:
    return isinstance(view := value.primitive, View) and None in view.walks[-2:]
