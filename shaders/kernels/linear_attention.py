"""Linear attention. A head's state S stays in registers while the kernel loops over the tokens.

The columns of S never affect one another, so each belongs to one row group. The lanes of a row group divide the rows
among them, and all-reduce k @ S and q @ S. With row groups of two lanes, and two columns for each:

                   v ─▶
              +-----+-----+--
       k, q   | 0 0 | 1 1 |         Lanes 0 and 2 are a row group, and so are lanes 1 and 3.
        │     | 2 2 | 3 3 |
        ▼     | 0 0 | 1 1 |         A single token's time goes into loading and storing S. So where a subgroup loads as
              | 2 2 | 3 3 |         one CPU vector, its lanes then take neighbouring columns, each a whole one.

S is loaded once and stored once, whatever the number of tokens. A pass cuts a very long prompt into chunks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Self

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.primitives import LinearAttention
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.graphs.ir.values import Value
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import where
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.codegen.spread import Spread
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import Glsl
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import all_reduce

LONGEST_COLUMN = 256
"""The most rows that one lane of a software driver takes. More would take too long to compile."""

INDEPENDENT_SUMS = 4
"""How many sums a lane adds to in turn, so that a multiply-add need not wait for the one before it."""

StatePart = list[list[Var]]
"""A lane's part of S, by row and then by column."""


@dataclass(frozen=True)
class LinearAttentionKernel(KernelConfig):
    name = "linear_attention"
    primitives = (LinearAttention,)

    rows: Spread
    """How the rows of S are dealt to the lanes of a row group."""
    columns: Spread
    """How a workgroup's columns are dealt to its row groups."""
    one_token: bool
    """Whether there is never more than one token, so that the kernel needs no loop."""

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        target, primitive = problem.target, problem.core.primitive
        assert isinstance(primitive, LinearAttention)
        (_, tokens, _, size), subgroup = problem.sizes.shape(problem.core.inputs[2].shape), target.subgroup
        if target.uniform_pointers and tokens == 1 and size <= LONGEST_COLUMN and not primitive.transposed:
            yield cls(Spread(1, 1), Spread(subgroup, 1), True)
        elif target.subgroup_is_simd:
            yield cls(Spread(subgroup, 1 if target.uniform_pointers else 4), Spread(1, 4), tokens == 1)
        else:
            for width, lanes in product((4, 2, 1), (1, 2, 4, 8, 16, 32, 64)):
                yield cls(Spread(lanes, 4), Spread(max(max(subgroup, 32) // lanes, 1), width), tokens == 1)

    def cost(self, problem: Problem) -> float:
        """Ranks the variants for a GPU.

        A lane's part of S should leave half of its accumulators to k and q. A row group that is wider than a subgroup
        needs barriers, which are worse than some crowding. Beyond that, wide loads and few shuffles win.
        """
        target, size = problem.target, int(problem.core.inputs[2].shape[3])
        held = math.ceil(size / self.rows.width) * self.rows.each * max(self.columns.each, 2)
        crowding = max(2 * held / target.accumulators, 1)
        return crowding + 4 * (self.rows.lanes > target.subgroup) + 1 / self.columns.each + self.rows.lanes / 256

    def build(self, spec: KernelSpec) -> Elements:
        head = _Emitter(spec, self.rows, self.columns)
        k, keep, tokens = head.elements.k, head.primitive.keep, head.tokens
        cells = [[k.cell(x) for x in row] for row in head.load_state()]
        with k.loop(1 if self.one_token else tokens) as token:
            state = head.update([[cell.get() for cell in row] for row in cells], token)
            head.store_result(state, token)
            if keep != 1:
                with k.when(k.inside((token + keep - tokens, keep))):
                    head.store_state(state, token + keep - tokens)
            for row, values in zip(cells, state, strict=True):
                for cell, value in zip(row, values, strict=True):
                    cell.set(value)
        if keep == 1:
            head.store_state([[cell.get() for cell in row] for row in cells], 0)
        return head.elements


class _Emitter:
    """The kernel under construction. Making one assigns rows and columns, and each public method emits one stage."""

    def __init__(self, spec: KernelSpec, rows: Spread, columns: Spread) -> None:
        first = spec.step.result
        assert isinstance(first.primitive, LinearAttention)
        self.primitive, self._spec = first.primitive, spec
        self._state, self._queries, self._keys, self._values = first.inputs[:4]
        self._decay, self._rate = self.primitive.gates(first.inputs)
        (batch, self.tokens, heads, self._width), self._size = self._values.shape, int(self._keys.shape[3])

        grid, lanes = dense((batch, heads, ceil_div(self._width, columns.width))), rows.lanes * columns.lanes
        shuffles = rows.lanes > 1 and spec.target.subgroup > 1 and lanes % spec.target.subgroup == 0
        self.elements = Elements(spec, grid.count, lanes, subgroups=shuffles)
        self._k = k = self.elements.k
        self._batch, self._head, block = map(k.assume_below, unravel(k.group, grid), grid.extents)
        self._row_group = rows.lanes, columns.lanes
        self._member = k.lane // columns.lanes
        runs = range(int(ceil_div(self._size, rows.width)))
        self._rows = [row for run in runs for row in rows.indices(run, self._member)]
        self._columns = columns.indices(block, k.lane % columns.lanes)

    def load_state(self) -> StatePart:
        return [
            [self._in_row(self._state, (self._batch, *self._in_state(row, column)), row) for column in self._columns]
            for row in self._rows
        ]

    def update(self, state: StatePart, token: Size) -> StatePart:
        """Returns S after one more token."""
        place, read = (self._batch, token, self._head), self.elements.read
        keys, update = self._vector(self._keys, token), [read(self._values, (*place, j), {}) for j in self._columns]
        factor = None
        if self._decay is not None and self._decay.shape[3] == 1:
            factor = read(self._decay, (*place, 0), {})  # It is applied last, so that k @ S changes no register.
        elif self._decay is not None:
            state = [[x * own for x in row] for row, own in zip(state, self._vector(self._decay, token), strict=True)]
        if self._rate is not None:
            rate, recalled = read(self._rate, (*place, 0), {}), self._times(keys, state)
            update = [rate * (v - (x * factor if factor else x)) for v, x in zip(update, recalled, strict=True)]
        return [
            [key.call(Glsl.Fma, u, x * factor if factor else x) for x, u in zip(row, update, strict=True)]
            for row, key in zip(state, keys, strict=True)
        ]

    def store_result(self, state: StatePart, token: Size) -> None:
        """Emits scale * q @ S for each query of the head. The first lane of a row group stores it."""
        if not any(result.primitive.result_index == 0 for result in self._spec.step.results):
            return
        with self._k.loop(self._queries.shape[3] // self._size) as query:
            sums = self._times(self._vector(self._queries, token, query * self._size), state)
            stores = [
                (
                    (self._batch, token, self._head, query * self._width + column),
                    total * self.primitive.scale,
                    self._k.inside((column, self._width), (self._member, 1)),
                )
                for column, total in zip(self._columns, sums, strict=True)
            ]
            self._store(0, stores)

    def store_state(self, state: StatePart, slot: Size) -> None:
        places = product(range(len(self._rows)), range(len(self._columns)))
        stores = [
            (
                (self._batch, slot, *self._in_state(self._rows[i], self._columns[j])),
                state[i][j],
                self._k.inside((self._rows[i], self._size), (self._columns[j], self._width)),
            )
            for i, j in sorted(places, key=lambda place: place[self.primitive.transposed])
        ]
        self._store(1, stores)

    def _times(self, vector: Sequence[Var], state: StatePart) -> list[Var]:
        """Returns vector @ S, for this lane's columns."""
        ways, sums = min(max(INDEPENDENT_SUMS // len(self._columns), 1), len(state)), []
        for column in zip(*state, strict=True):
            parts = [x * y for x, y in zip(vector[:ways], column, strict=False)]
            for row in range(ways, len(state)):
                parts[row % ways] = vector[row].call(Glsl.Fma, column[row], parts[row % ways])
            sums.append(reduce(Var.__add__, parts))
        return all_reduce(Var.__add__, sums, *self._row_group)

    def _vector(self, x: Value, token: Size, start: Size = 0) -> list[Var]:
        """Loads a token's elements for this lane's rows."""
        return [self._in_row(x, (self._batch, token, self._head, start + row), row) for row in self._rows]

    def _in_row(self, x: Value, place: Place, row: Size) -> Var:
        """Loads an element that belongs to a row of S, or gives zero if S has no such row."""
        inside = self._k.inside((row, self._size))
        return where(inside, self.elements.read(x, place, {}, exists=inside is None and x is not self._state), 0)

    def _in_state(self, row: Size, column: Size) -> Place:
        return (self._head, column, row) if self.primitive.transposed else (self._head, row, column)

    def _store(self, output: int, elements: Sequence[tuple[Place, Var, Var | None]]) -> None:
        """Stores in one of the primitive's results, if the step has that result."""
        for tensor, result in enumerate(self._spec.step.results):
            if result.primitive.result_index == output:
                position = self._spec.layouts[result].position
                stores = [(position(place), value, condition) for place, value, condition in elements]
                self.elements.tensors.store(stores, padded=False, tensor=tensor)
