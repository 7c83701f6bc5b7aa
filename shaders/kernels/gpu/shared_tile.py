"""Matmul (GEMM) and implicit-GEMM convolution for real GPUs: shared-memory tiles, and a register tile in each lane.

A workgroup computes a `height` × `width` tile of C = A @ B, and takes `depth` of K in each iteration. Its lanes form a
grid that is `across` wide and repeats over the tile. With 4 lanes, 2 across, an accumulator is held by lane:

                                          width
                               +-------------------------------------+
                        depth  |         B, in shared memory         |
                 depth         +-------------------------------------+
            +-------------+    +------------------+------------------+
            |             |    | 0 0 0 0  1 1 1 1 | 0 0 0 0  1 1 1 1 |
            |    A, in    |    | 2 2 2 2  3 3 3 3 | 2 2 2 2  3 3 3 3 |
    height  |   shared    |    +------------------+------------------+
            |   memory    |    | 0 0 0 0  1 1 1 1 | 0 0 0 0  1 1 1 1 |
            |             |    | 2 2 2 2  3 3 3 3 | 2 2 2 2  3 3 3 3 |
            +-------------+    +------------------+------------------+

For a convolution, A is an im2col view of the padded input. The windows are gathered as the tile is loaded, so the
im2col matrix is never stored. An 8-bit matmul is one of words, each with four values of k (passes/quantized/).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from lahar.graphs.ir.primitives import MatMul
from lahar.graphs.ir.sizes import ceil_div
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import register_type
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.gpu.register_tile import RegisterTile
from lahar.shaders.kernels.gpu.staging import OperandBlock, fetch, multiplies_fp16, tiled_cost
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.assembler import F16
from lahar.shaders.spirv.workgroup import barrier

TILES = [
    # height, width, depth, lanes, lanes across. None takes more than the 16 KiB that every device has.
    (128, 128, 16, 256, 16),
    (128, 64, 16, 128, 8),
    (128, 32, 16, 128, 8),
    (64, 64, 16, 128, 16),
    (64, 64, 32, 256, 16),
    (32, 32, 32, 128, 8),
    (16, 32, 32, 64, 8),
]


@dataclass(frozen=True)
class SharedTile(KernelConfig):
    name = "shared_tile"
    primitives = (MatMul,)
    families = ("gpu",)

    height: int
    width: int
    depth: int
    lanes: int
    across: int
    fp16: bool = False
    """Whether operands that are stored as fp16 stay so in shared memory, which halves the reads from there."""

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return len(problem.step.matmuls) == 1

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        target = problem.target
        tiles = [cls(*tile) for tile in TILES]
        tiles = [x for x in tiles if x.height * x.width <= x.lanes * target.accumulators and x.lanes <= target.lanes]
        if multiplies_fp16(problem) and not target.matrices:
            yield from (replace(x, depth=32, across=min(x.across, x.width // 8), fp16=True) for x in tiles)
            yield min(tiles, key=lambda x: x.cost(problem))
        else:
            yield from tiles

    def cost(self, problem: Problem) -> float:
        return tiled_cost(problem, self.height, self.width) * (0.5 if self.fp16 else 1)

    def build(self, spec: KernelSpec) -> Elements:
        core = spec.step.core
        assert core is not None
        (a, b), (rows, columns) = core.inputs, core.shape[-2:]
        elements, batch, tile_row, tile_column = start_tile(spec, self.height, self.width, self.lanes)
        k, top, left = elements.k, tile_row * self.height, tile_column * self.width
        k_tiles, dtype = ceil_div(a.shape[-1], self.depth), F16 if self.fp16 else register_type(core.dtype)
        tiles = RegisterTile(k, self.height, self.width, self.depth, self.across, dtype)
        accumulators = tiles.accumulators()

        # Double buffering through registers: iteration i prefetches tile i while it multiplies tile i - 1, which hides
        # the latency of global memory. That takes one iteration more than there are tiles.
        with k.loop(k_tiles + 1) as iteration:
            start = k.clamp(iteration, k_tiles) * self.depth
            parts = (
                OperandBlock(a, (*batch, top, start), -1, tiles.a),
                OperandBlock(b, (*batch, start, left), -2, tiles.b),
            )
            store = fetch(elements, *parts)
            with k.when(k.index(iteration) > 0):
                tiles.multiply(accumulators)
            barrier(k)
            store()
            barrier(k)

        elements.write(
            [
                ((*batch, top + i, left + j), {core: accumulator.get()}, k.inside((top + i, rows), (left + j, columns)))
                for i, row in zip(tiles.rows, accumulators, strict=True)
                for j, accumulator in zip(tiles.columns, row, strict=True)
            ]
        )
        return elements
