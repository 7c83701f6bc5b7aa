"""fp16 matmul (GEMM) and implicit-GEMM convolution on tensor cores, through cooperative matrices (WMMA in CUDA).

A workgroup computes a `height` × `width` tile of C = A @ B, and takes `depth` of K in each iteration. The tile is
divided among `down` × `across` subgroups (warps). Each holds its part as fp32 accumulator matrices, shown as [ ], of
the m × n that the device multiplies in one instruction:

                                            width
                               +-------------------------------+
                        depth  |   B, fp16, in shared memory   |
                 depth         +-------------------------------+
            +-------------+    +---------------+---------------+
            |             |    |  subgroup 0   |  subgroup 1   |
            |  A, fp16,   |    |    [ ] [ ]    |    [ ] [ ]    |
            |  in shared  |    |    [ ] [ ]    |    [ ] [ ]    |
    height  |   memory    |    +---------------+---------------+
            |             |    |  subgroup 2   |  subgroup 3   |
            |             |    |    [ ] [ ]    |    [ ] [ ]    |
            |             |    |    [ ] [ ]    |    [ ] [ ]    |
            +-------------+    +---------------+---------------+
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.primitives import MatMul
from lahar.graphs.ir.sizes import ceil_div, divide
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.gpu.matrices import SPEEDUP, Matrices, padded_tile, pitch
from lahar.shaders.kernels.gpu.staging import OperandBlock, fetch, multiplies_fp16, tiled_cost
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.assembler import F16, F32, U32, Scope
from lahar.shaders.spirv.workgroup import Shared, barrier

TILES = [
    # height and width, in matrices; subgroups down and across.
    (8, 8, 2, 2),
    (8, 8, 2, 4),
    (4, 4, 2, 2),
    (2, 2, 2, 2),
]


@dataclass(frozen=True)
class CooperativeTile(KernelConfig):
    name = "cooperative_tile"
    primitives = (MatMul,)
    families = ("gpu",)

    height: int
    width: int
    depth: int
    down: int
    across: int

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return bool(problem.target.matrices) and len(problem.step.matmuls) == 1 and multiplies_fp16(problem)

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        target = problem.target
        assert target.matrices
        m, n, depth = target.matrices
        for height, width, down, across in TILES:
            # Where subgroups are of 16, a lane has half the registers.
            if down * across * target.subgroup <= target.lanes and (height < 8 or target.subgroup != 16):
                yield cls(height * m, width * n, 2 * depth, down, across)

    def cost(self, problem: Problem) -> float:
        return tiled_cost(problem, self.height, self.width) / SPEEDUP

    def build(self, spec: KernelSpec) -> Elements:
        tile = _Emitter(spec, self.height, self.width, self.depth, self.down, self.across)
        tile.loop_over_k()
        tile.write()
        return tile.elements


class _Emitter:
    """The kernel under construction. Making one divides up the tile, and each public method emits one stage."""

    def __init__(self, spec: KernelSpec, height: int, width: int, depth: int, down: int, across: int) -> None:
        core, target = spec.step.core, spec.target
        assert core is not None and target.matrices
        self._core, (m, n, self._step), lanes = core, target.matrices, down * across * target.subgroup
        self.elements, self._batch, tile_row, tile_column = start_tile(spec, height, width, lanes, subgroups=True)
        self._k = k = self.elements.k
        self._top, self._left = tile_row * height, tile_column * width
        self._matrices = Matrices(k)

        # Where this subgroup's accumulator matrices start, within the tile.
        subgroup, self._lane = divide(k.lane, target.subgroup)
        self._rows = [subgroup // across * (height // down) + i for i in range(0, height // down, m)]
        self._columns = [subgroup % across * (width // across) + j for j in range(0, width // across, n)]
        self._accumulators = [[self._matrices.accumulator() for _ in self._columns] for _ in self._rows]

        # Once the operands are done with, their memory takes one row of matrices from each subgroup at a time.
        operands, each = (height + width) * pitch(depth, F16), m * pitch(width // across, F32)
        shared = Shared(k, U32, max(operands, each * down * across), 4)
        self._a = padded_tile(shared, 0, height, depth, F16)
        self._b = padded_tile(shared, height * self._a.pitch, width, depth, F16)
        self._results = padded_tile(shared, subgroup * each, m, width // across, F32)

    def loop_over_k(self) -> None:
        """Emits the main loop. It is double buffered: iteration i prefetches tile i while it multiplies tile i - 1."""
        k, (a, b), depth = self._k, self._core.inputs, self._a.columns
        k_tiles = ceil_div(a.shape[-1], depth)
        with k.loop(k_tiles + 1) as iteration:
            start = k.clamp(iteration, k_tiles) * depth
            store = fetch(
                self.elements,
                OperandBlock(a, (*self._batch, self._top, start), -1, self._a),
                OperandBlock(b, (*self._batch, start, self._left), -2, self._b, flipped=True),
            )
            with k.when(k.index(iteration) > 0):
                self._multiply_shared_tiles()
            barrier(k)
            store()
            barrier(k)

    def write(self) -> None:
        """Emits the fused epilogue and the stores. No subgroup waits for another here."""
        k, results, (rows, columns) = self._k, self._results, self._core.shape[-2:]
        vectors, in_a_row = results.rows * results.columns // 4, results.columns // 4
        for top, accumulators in zip(self._rows, self._accumulators, strict=True):
            for number, accumulator in enumerate(accumulators):
                self._matrices.store(accumulator, results, number * results.columns // len(accumulators))
            barrier(k, Scope.Subgroup)
            with k.loop(ceil_div(vectors, k.subgroup)) as iteration:
                i, j = divide(vector := iteration * k.subgroup + self._lane, in_a_row)
                row, left = self._top + top + i, self._left + self._columns[0] + 4 * j
                with k.when(k.inside((vector, vectors))):
                    self.elements.write(
                        [
                            ((*self._batch, row, left + n), {self._core: x}, k.inside((row, rows), (left + n, columns)))
                            for n, x in enumerate(results[i, 4 * j])
                        ]
                    )
            barrier(k, Scope.Subgroup)

    def _multiply_shared_tiles(self) -> None:
        matrices = self._matrices
        for index in range(0, self._a.columns, self._step):
            lefts = [matrices.load_a(self._a, i, index) for i in self._rows]
            for number, j in enumerate(self._columns):
                b = matrices.load_b(self._b, j, index)
                for a, accumulators in zip(lefts, self._accumulators, strict=True):
                    matrices.multiply_add(accumulators[number], a, b)
