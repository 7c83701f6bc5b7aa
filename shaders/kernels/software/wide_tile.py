"""Matmul (GEMM, GEMV and implicit-GEMM convolution) for software drivers: a register-tiled CPU microkernel.

There a subgroup is one SIMD vector and a barrier is very slow, so this uses no shared memory. A workgroup is a single
subgroup, which keeps its tile of C = A @ B in accumulators. Lanes are columns. With 4 lanes, a column belongs to lane:

                         B and C, by device address       B and C, by texel or vec4
                           +---------+---------+      +---------+---------+---------+---------+
               row k of B  | 0 1 2 3 | 0 1 2 3 |      | 0 0 0 0 | 1 1 1 1 | 2 2 2 2 | 3 3 3 3 |
      column k of A        +---------+---------+      +---------+---------+---------+---------+
              +---+        +---------+---------+      +---------+---------+---------+---------+
    `height`  | a |        | 0 1 2 3 | 0 1 2 3 |      | 0 0 0 0 | 1 1 1 1 | 2 2 2 2 | 3 3 3 3 |
       rows   | a |        | 0 1 2 3 | 0 1 2 3 |      | 0 0 0 0 | 1 1 1 1 | 2 2 2 2 | 3 3 3 3 |
              +---+        +---------+---------+      +---------+---------+---------+---------+

For each k, a row of B arrives as vectors and each element of A is broadcast to all lanes. So A may be any view, such as
a convolution's im2col windows, and any number of rows wastes little. The left form is for Mesa 26, which turns a load
from a device address that all lanes share into one instruction (`Target.uniform_pointers`).

The K loop is unrolled, because lavapipe spills every accumulator in each iteration. Quantised weights are unpacked in
registers, and their scales multiply the sum of each block, not each weight.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import cycle, groupby
from typing import NamedTuple, Self

from lahar.graphs.ir.primitives import Map, MatMul, Reshape, broadcasts
from lahar.graphs.ir.sizes import Size, ceil_div, multiple_of, product
from lahar.graphs.ir.steps import Step, without_views
from lahar.graphs.ir.values import Value, toposort
from lahar.graphs.passes.matmul import GEMV_ROWS, is_dequantized, matrices_of
from lahar.shaders.codegen.bit_fields import times_power_of_two
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.prologue import sum_prologue
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.assembler import F32, Glsl
from lahar.shaders.spirv.language import Cell, Var
from lahar.shaders.spirv.workgroup import shuffle

MAX_UNROLL_BY_ADDRESS, MAX_UNROLL_BY_TEXEL = 32, 8
"""The most values of k in one iteration, with 8 lanes. More would spill less often, but take longer to compile."""

UNROLLS_FOR_CODES = 128, 96, 64
"""The values of k in an iteration for one row of quantised weights. One block's work would hardly outweigh the loop."""

CHAINS = 4
"""How many independent sums keep a CPU busy. A multiply-add takes about four cycles."""

HEADROOM = 12
"""Codes are divided by 2 to this power and scales multiplied, so that a block's sum cannot overflow early."""

SHALLOW = 128
"""Below this depth, a tile measured slower if its sizes were not in its code."""

DEEP = 256
"""From this depth a tile's scatters are too small a part of its time to be worth pairing."""

ROWS_AT_ONCE_BY_TEXEL = 2
"""With four columns a lane, two rows are eight live accumulators. About eight measured best on lavapipe with AVX2."""


@dataclass(frozen=True)
class WideTile(KernelConfig):
    """The tile is `height` rows by one panel of the packed weights (`panel_width`)."""

    name = "wide_tile"
    primitives = (MatMul,)
    families = ("software",)
    has_prologue = True

    height: int

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        target, (rows, columns), most_rows = problem.target, problem.core.shape[-2:], problem.shape[-2]
        if problem.is_tiny:
            heights = [1]
        elif not target.uniform_pointers:
            heights = [1, 8] if most_rows <= 2 else [16, 8]
        else:
            tallest = min(target.simd_accumulators * target.subgroup // target.panel_width(columns), 12)
            heights = [tallest, 4, 2 * tallest] if isinstance(rows, int) or most_rows > 2 else [1, 2]
            if isinstance(rows, int):
                heights = [math.ceil(rows / math.ceil(rows / most)) for most in heights]
            elif tallest < most_rows <= GEMV_ROWS and is_dequantized(problem.core.inputs[1]):
                heights.insert(0, GEMV_ROWS // 2)  # For a batch of tokens, two even tiles waste no rows.
        return map(cls, heights)

    def granule(self, spec: KernelSpec) -> int:
        """Shares only deep tiles of three rows or more. Others do too little work to hide the arithmetic on sizes."""
        depth = spec.step.matmuls[0].inputs[0].shape[-1]
        long_enough = self.height > 2 and isinstance(depth, int) and depth >= SHALLOW
        return MAX_UNROLL_BY_ADDRESS if spec.target.uniform_pointers and long_enough else 0

    def build(self, spec: KernelSpec) -> Elements:
        tile = _Emitter(spec, self.height)
        for matmul in spec.step.matmuls:
            tile.loop_over_k(matmul)
        tile.write()
        return tile.elements


class _Emitter:
    """The kernel under construction. Making one assigns rows and columns, and each public method emits one stage."""

    def __init__(self, spec: KernelSpec, height: int) -> None:
        target, core = spec.target, spec.step.core
        assert core is not None
        self._step, self._core, (self._a, self._b) = spec.step, core, core.inputs
        self._lanes, self._by_address = target.subgroup, target.uniform_pointers
        self._width = target.panel_width(core.shape[-1])
        self.elements, self._batch, tile_row, tile_column = start_tile(spec, height, self._width, self._lanes)
        self._k = k = self.elements.k
        depth, most = self._a.shape[-1], MAX_UNROLL_BY_ADDRESS if self._by_address else MAX_UNROLL_BY_TEXEL
        self._most_unrolled = most * 8 // max(self._lanes, 8)
        if target.has_scatter and isinstance(depth, int):
            self.elements.tensors.pairs_stores = depth < DEEP
            # With no loop the tile is one long basic block, which takes twice as long to compile.
            self._most_unrolled = min(self._most_unrolled, max(depth // 2, 4))

        # A tile that hangs over an edge computes the last row or vector again, which is cheaper than a bounds test.
        top, rows = tile_row * height, core.shape[-2]
        self._rows = [k.clamp(top + i, rows) for i in range(height)]
        self._columns = self._lane_columns(tile_column)
        # Where a broadcast load is slow, each lane loads A for a different row, and shuffles broadcast it.
        shuffles = not self._by_address and height % self._lanes == 0
        self._shuffled_rows = [k.clamp(top + i + k.lane, rows) for i in range(0, height, self._lanes) if shuffles]
        self._norm = sum_prologue(self.elements, spec.step)
        self._sums: dict[Value, list[list[Cell]]] = {}

    def loop_over_k(self, matmul: Value) -> None:
        """Emits the unrolled main loop, and then the remainder of K, which is a second loop if K is a free size."""
        k, depth, self._b = self._k, self._a.shape[-1], matmul.inputs[1]
        self._factors = _factors(self._b, self._step)
        self._accumulators = self._sums[matmul] = [
            [k.cell(k.constant(0, F32)) for _ in self._columns] for _ in self._rows
        ]
        unroll = _unroll_factor(self._a, self._most_unrolled)
        if self._by_address and len(self._rows) == 1 and is_dequantized(self._b):
            unroll = next((n for n in UNROLLS_FOR_CODES if multiple_of(depth, n)), unroll)
        iterations, remainder = depth // unroll, depth % unroll
        for row in self._rows if self._by_address else ():
            self.elements.hoist_index(self._a, (*self._batch, row, 0))
        if iterations != 0:
            with k.loop(iterations) as iteration:
                self._accumulate([iteration * unroll + i for i in range(unroll)])
        if isinstance(remainder, int):
            self._accumulate([iterations * unroll + i for i in range(remainder)])
        else:
            with k.loop(remainder) as iteration:
                self._accumulate([iterations * unroll + iteration])

    def write(self) -> None:
        """Emits the fused epilogue, such as a bias and an activation, and the stores."""
        core, k = self._core, self._k
        self.elements.write(
            [
                (
                    (*self._batch, row, column),
                    {matmul: sums[i][j].get() for matmul, sums in self._sums.items()},
                    k.inside((column, core.shape[-1])),
                )
                for i, row in enumerate(self._rows)
                for j, column in enumerate(self._columns)
            ]
        )

    def _lane_columns(self, tile_column: Size) -> list[Size]:
        """Returns this lane's columns: its place in each subgroup-wide vector, or the four of one texel."""
        k, lanes, columns = self._k, self._lanes, self._core.shape[-1]
        if not self._by_address:
            return [(tile_column * lanes + k.lane) * 4 + i for i in range(4)]
        vectors = self._width // lanes
        return [k.clamp(tile_column * vectors + i, ceil_div(columns, lanes)) * lanes + k.lane for i in range(vectors)]

    def _accumulate(self, k_indices: list[Size]) -> None:
        """Emits the multiply-adds of the whole tile for these values of k, as straight-line code."""
        rows = range(len(self._rows))
        if self._by_address:
            self._accumulate_rows(rows, k_indices)
            return
        # A texel fetch is a call that spills every register, so all of them come before the arithmetic.
        for index in k_indices:
            self._load_b(index)
            self._load_scales(index)
        for first in rows[::ROWS_AT_ONCE_BY_TEXEL]:
            self._accumulate_rows(rows[first : first + ROWS_AT_ONCE_BY_TEXEL], k_indices)

    def _accumulate_rows(self, rows: range, k_indices: list[Size]) -> None:
        """Emits the multiply-adds of these rows.

        Only their accumulators are live meanwhile, so they fit in registers.
        """
        cells = [cell for row in rows for cell in self._accumulators[row]]
        if self._factors is None:
            totals = self._summed(rows, k_indices, [cell.get() for cell in cells])
            for cell, total in zip(cells, totals, strict=True):
                cell.set(total)
            return
        # A load that is repeated is emitted once, so the values of k that share a scale get the same register.
        for _, block in groupby(k_indices, lambda index: [scale.id for scale in self._load_scales(index)]):
            sums = self._summed(rows, indices := list(block), [self._k.constant(0, F32)] * len(cells))
            for cell, total, scale in zip(cells, sums, cycle(self._load_scales(indices[0]))):
                cell.set(total.call(Glsl.Fma, scale, cell.get()))

    def _summed(self, rows: range, k_indices: list[Size], totals: list[Var]) -> list[Var]:
        """Adds these terms to a total for each row and column. A few totals are each summed in parts."""
        spare = [self._k.constant(0, F32)] * len(totals)
        chains = deque([totals, *[spare] * (min(CHAINS // len(totals), len(k_indices)) - 1)])
        for index in k_indices:
            terms = [(self._load_a(row, index), b) for row in rows for b in self._load_b(index)]
            chains.append([a.call(Glsl.Fma, b, total) for (a, b), total in zip(terms, chains.popleft(), strict=True)])
        return [reduce(Var.__add__, parts) for parts in zip(*chains, strict=True)]

    def _load_a(self, row: int, index: Size) -> Var:
        """Loads A[row, index], which is the same in every lane. `row` counts from the top of the tile."""
        if self._shuffled_rows:
            vector, lane = divmod(row, self._lanes)
            return shuffle(
                self.elements.read(self._a, (*self._batch, self._shuffled_rows[vector], index), self._norm), lane
            )
        return self.elements.read(self._a, (*self._batch, self._rows[row], index), self._norm, exists=True)

    def _load_b(self, index: Size) -> list[Var]:
        """Loads B[index, column] for each of this lane's columns, without the factor that `_load_scales` gives."""
        if self._factors is None:
            return self._row_of_b(index, None)
        return [times_power_of_two(code, -HEADROOM) for code in self._row_of_b(index, self._factors.scales)]

    def _load_scales(self, index: Size) -> list[Var]:
        scales = self._row_of_b(index, self._factors.codes) if self._factors else []
        return [scale * 2.0**HEADROOM for scale in scales]

    def _row_of_b(self, index: Size, left_out: Value | None) -> list[Var]:
        """Loads a row of B with 1 in place of the factor `left_out`. It is loaded once, however many rows of A ask."""
        given = {} if left_out is None else {left_out: self._k.constant(1, F32)}
        return self._k.once(
            ("row of B", self._b, index, left_out),
            lambda: [self.elements.read(self._b, (*self._batch, index, j), given, exists=True) for j in self._columns],
        )


class _Factors(NamedTuple):
    codes: Value
    scales: Value


def _factors(weights: Value, step: Step) -> _Factors | None:
    """Returns the codes and the repeated scales whose product the weights are, if the kernel computes that product."""
    product = without_views(matrices_of(weights))
    if product.primitive != Map("multiply") or product.dtype != F32 or product not in step.members:
        return None
    codes, scales = product.inputs
    apart = broadcasts(scales) and scales not in toposort([codes]) and codes not in toposort([scales])
    return _Factors(codes, scales) if is_dequantized(weights) and apart else None


def _unroll_factor(a: Value, limit: int) -> int:
    """Returns how many values of k one iteration takes.

    It prefers a divisor of A's innermost axes, such as a convolution's channels. The addresses in one iteration then
    differ only by constants, and need no index arithmetic.
    """
    axes = a.inputs[0].shape if isinstance(a.primitive, Reshape) else a.shape
    if multiple_of(axes[-1], limit):
        return limit
    for run in (product(axes[-count:]) for count in (1, 2, 3)):
        if isinstance(run, int) and isinstance(a.shape[-1], int) and 0 < run <= a.shape[-1]:
            best = max(n for n in range(1, limit + 1) if run % n == 0)
            if best > limit // 3:
                return best
    return limit // 2
