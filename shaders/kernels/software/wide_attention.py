"""Flash attention for software drivers that broadcast a load, as wide_tile.py is their matmul. Lanes are queries.

Each element of a key or a value is broadcast to all lanes, so those may lie in any order, or in a state's pool. A lane
has its queries to itself, so the online softmax needs no shuffle. With 4 lanes and 2 vectors, a score belongs to lane:

                         queries
                  +---------+---------+
    a block       | 0 1 2 3 | 0 1 2 3 |      scores = K @ Qᵀ, in registers
    of keys       | 0 1 2 3 | 0 1 2 3 |      their exponentials, in the same registers
                  | 0 1 2 3 | 0 1 2 3 |      outputs += Vᵀ @ those, a feature at a time
                  +---------+---------+

The queries and the outputs do not fit in registers, and stay on the CPU's stack. The scores are never stored.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.primitives import Attention
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.attention import are_few_queries
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.kernels.attention.hidden_keys import KeyRuns, may_skip
from lahar.shaders.kernels.attention.online_softmax import OnlineSoftmax
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import F32, Glsl
from lahar.shaders.spirv.language import Cell, Var
from lahar.shaders.spirv.workgroup import exchanged

VECTORS, TILE_ROWS = 2, 6
"""A lane has `VECTORS` queries, and takes `TILE_ROWS` keys or features at once. That fills AVX2's spare registers."""

LONG_HEAD, SHORT_BLOCK = 64, 4
"""From `LONG_HEAD` features on, only `SHORT_BLOCK` keys leave the loop short enough for a CPU's decoded-code cache."""

MANY_QUERIES = 512
"""From this many queries on, there are enough workgroups even if each takes several tiles."""


@dataclass(frozen=True)
class WideAttention(KernelConfig):
    """A workgroup is one subgroup, which takes `block` keys at a time."""

    name = "wide_attention"
    primitives = (Attention,)
    families = ("software",)

    block: int
    skips: bool = False
    """Whether the kernel skips the keys that a mask hides (attention/hidden_keys.py)."""
    query_tiles: int = 1
    """How many tiles of queries a workgroup takes, one after another. They share one check of the hidden values."""

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return problem.target.uniform_pointers and not are_few_queries(problem.core.shape[-2])

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        """A longer block rescales the outputs less often, but takes longer to compile."""
        choices = (8, 4, 2) if problem.shape[-2] >= MANY_QUERIES else ()
        query_tiles = next((n for n in choices if may_skip(problem, n)), 1)
        is_long = problem.shape[-1] >= LONG_HEAD and not problem.target.has_scatter
        blocks = [SHORT_BLOCK, TILE_ROWS, 2 * TILE_ROWS] if is_long else [TILE_ROWS, 2 * TILE_ROWS]
        return (cls(block, may_skip(problem), query_tiles) for block in blocks)

    def cost(self, problem: Problem) -> float:
        """Counts whole tiles of queries, at about a third of what a query costs in flash_decoding.py."""
        width = VECTORS * problem.target.subgroup
        return problem.sizes(ceil_div(problem.core.shape[-2], width)) * width / 3

    def build(self, spec: KernelSpec) -> Elements:
        assert spec.step.core is not None
        (*heads, queries, keys), lanes = spec.step.core.inputs[0].shape, spec.target.subgroup
        tiles = ceil_div(queries, height := VECTORS * lanes)
        grid = dense((*heads, groups := ceil_div(tiles, self.query_tiles)))
        elements = Elements(spec, grid.count, lanes)
        k = elements.k
        *batch, group = (k.assume_below(i, n) for i, n in zip(unravel(k.group, grid), grid.extents, strict=True))
        runs = KeyRuns(elements, spec.step, tuple(batch), height, self.skips)
        # A workgroup's tiles lie far apart, so that all have about as much to do under a causal mask.
        with (
            k.loop(self.query_tiles) as number_in_group,
            k.when(k.inside((tile := number_in_group * groups + group, tiles))),
        ):
            kernel = _Emitter(spec, elements, tuple(batch), tile := k.assume_below(tile, tiles))
            with runs.loop(tile * height, kernel.softmax.lowest_maximum) as (start, count):
                blocks, rest = count // self.block, count % self.block
                if blocks != 0:
                    with k.loop(blocks, keys // self.block) as block:
                        kernel.attend([k.assume_below(start + block * self.block + i, keys) for i in range(self.block)])
                if rest != 0:
                    with k.loop(rest, self.block) as key:
                        kernel.attend([k.assume_below(start + blocks * self.block + key, keys)])
            kernel.write()
        return elements


class _Emitter:
    """The work for one tile of queries. Making one loads them, and each public method emits one stage."""

    def __init__(self, spec: KernelSpec, elements: Elements, batch: Place, tile: Size) -> None:
        core, self._lanes = spec.step.core, spec.target.subgroup
        assert core is not None
        self._core, (logits, self._values), self._qk = core, core.inputs, spec.step.matmuls
        self.elements, self._batch, self._tile = elements, batch, tile
        self._k, self._queries = k, queries = elements.k, logits.shape[-2]
        own = [k.clamp(self._first(vector) + k.lane, queries) for vector in range(VECTORS)]
        loaded = [self._load(qk.inputs[0], self._rows(vector)) for qk in self._qk for vector in range(VECTORS)]
        self._q = list(zip(*loaded, strict=True))
        self.softmax = OnlineSoftmax(self.elements, spec.step, self._batch, own, 1)
        self._outputs = self._zeros(int(core.shape[-1]))
        for query in own:  # Lavapipe would not move a mask's arithmetic on the query alone out of the loop.
            elements.read(logits, (*batch, query, 0), dict.fromkeys(self._qk, k.constant(0, F32)))

    def attend(self, keys: Sequence[Size]) -> None:
        """Emits the work for a block of keys."""
        scores = self._zeros(len(keys))
        if self._qk:
            self._multiply(scores, lambda n, i: self._read(self._qk[0].inputs[1], i, keys[n]), self._q)
        updates = self.softmax.update(keys, [[x.get() for x in own] for own in zip(*scores, strict=True)])
        weights, rescales = zip(*updates, strict=True)
        for key in keys:  # Their addresses are then known in all the tiles.
            self._read(self._values, key, 0)
        by_key = list(zip(*weights, strict=True))
        self._multiply(self._outputs, lambda i, n: self._read(self._values, keys[n], i), by_key, rescales)

    def write(self) -> None:
        """Emits the division by each query's sum, the fused epilogue and the stores, with lanes along the features."""
        k, features = self._k, len(self._outputs)
        factors = self.softmax.normalizers()
        with k.loop(VECTORS) as vector:  # Stores take too long to compile for each vector to have its own.
            is_first, rows, stores = k.index(vector).equals(0), self._rows(vector), []
            outputs = [is_first.select(a.get(), b.get()) * is_first.select(*factors) for a, b in self._outputs]
            for first in range(0, features, self._lanes):
                own = [outputs[min(first + i, features - 1)] for i in range(self._lanes)]
                for row, x in zip(rows, self._transposed(own), strict=True):
                    place = (*self._batch, row, first + k.lane)
                    stores.append((place, {self._core: x}, k.inside((place[-1], features))))
            self.elements.write(stores)

    def _multiply(
        self,
        sums: list[list[Cell]],
        left: Callable[[int, int], Var],
        right: Sequence[Sequence[Var]],
        rescales: Sequence[Var] = (),
    ) -> None:
        """Emits sums = sums * rescales + left @ right, where each element of `left` is the same in all lanes.

        Each tile is a basic block, behind a test that always passes. LLVM would mix the tiles, and spill their sums.
        """
        k = self._k
        for top in range(0, len(sums), TILE_ROWS):
            with k.when(k.push_constant("first") > -1 - top if len(right) > 1 < len(sums) else None):
                tile = sums[top : top + TILE_ROWS]
                totals = [
                    [x.get() * by for x, by in zip(row, rescales, strict=False)] or [k.constant(0, F32)] * VECTORS
                    for row in tile
                ]
                for i, vectors in enumerate(right):
                    for number, own in enumerate(totals, top):
                        own[:] = [
                            left(number, i).call(Glsl.Fma, x, total) for x, total in zip(vectors, own, strict=True)
                        ]
                for row, own in zip(tile, totals, strict=True):
                    for cell, total in zip(row, own, strict=True):
                        cell.set(total)

    def _first(self, vector: Size) -> Size:
        return (self._tile * VECTORS + vector) * self._lanes

    def _rows(self, vector: Size) -> list[Size]:
        """Returns the query of each lane. A tile that hangs over the end computes the last query again."""
        return [self._k.clamp(self._first(vector) + i, self._queries) for i in range(self._lanes)]

    def _load(self, queries: Value, rows: Sequence[Size]) -> list[Var]:
        """Loads each element of this lane's query.

        Whole rows are loaded and transposed, which is faster than a gather.
        """
        depth, elements = int(queries.shape[-1]), list[Var]()
        for first in range(0, depth, self._lanes):
            elements += self._transposed([self._read(queries, row, first + self._k.lane) for row in rows])
        return elements[:depth]

    def _transposed(self, vectors: list[Var]) -> list[Var]:
        """Transposes a square with a column in each lane. Each round swaps the off-diagonal corners of its blocks."""
        vectors, half = list(vectors), self._lanes
        while half := half // 2:
            upper = ~(self._k.index(self._k.lane) & half).equals(0)
            for i in (i for i in range(self._lanes) if not i & half):
                a, b = vectors[i], vectors[i + half]
                other = exchanged(upper.select(a, b), half)
                vectors[i], vectors[i + half] = upper.select(other, a), upper.select(b, other)
        return vectors

    def _read(self, matrix: Value, row: Size, column: Size) -> Var:
        return self.elements.read(matrix, (*self._batch, row, column), {})

    def _zeros(self, rows: int) -> list[list[Cell]]:
        return [[self._k.cell(self._k.constant(0, F32)) for _ in range(VECTORS)] for _ in range(rows)]
