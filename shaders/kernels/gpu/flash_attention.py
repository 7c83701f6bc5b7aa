"""Flash attention for real GPUs: softmax(Q @ Kᵀ) @ V in one kernel, whose scores never reach global memory.

A workgroup takes `height` queries, and walks along the keys 32 at a time. A row group of 8 lanes shares each query:

                  32 keys                                       head size, in blocks of 32
            +-----------------+                            +-----------------+-----------------+
            | 0 1 2 3 4 5 6 7 | row group 0  P = exp(S-m)  | 0 1 2 3 4 5 6 7 | 0 1 2 3 4 5 6 7 |
    height  | 8 9 ...      15 | row group 1 -------------> | 8 9 ...      15 | 8 9 ...      15 |
            |       ...       |               O += P @ V   |       ...       |       ...       |
            +-----------------+                            +-----------------+-----------------+
          S = Q @ Kᵀ, scaled and masked                               O, the accumulators

A number is the lane that holds four neighbouring columns in registers. Both matmuls use the same two shared-memory
tiles: first for Q and Kᵀ, then for P and V. Each block's loads are in flight while the one before it is multiplied.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.primitives import Attention
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.graphs.passes.attention import FEW_QUERIES
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.kernels.attention.hidden_keys import KeyRuns, may_skip
from lahar.shaders.kernels.attention.online_softmax import OnlineSoftmax
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.gpu.register_tile import RegisterTile
from lahar.shaders.kernels.gpu.staging import STAGING, OperandBlock, fetch
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.assembler import F32
from lahar.shaders.spirv.language import Cell
from lahar.shaders.spirv.workgroup import barrier

SIDE = 32
"""The block size: how many keys, and how many features of a head, are taken at a time."""

LANES_PER_QUERY = SIDE // 4
"""Each lane of a row group holds one four-wide vector of a block."""


@dataclass(frozen=True)
class FlashAttention(KernelConfig):
    """A workgroup of `lanes` invocations computes the output for `height` queries of one head."""

    name = "flash_attention"
    primitives = (Attention,)
    families = ("gpu",)

    height: int
    lanes: int
    skips: bool = False
    """Whether the kernel skips the keys that a mask hides (attention/hidden_keys.py)."""

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return isinstance(attention := problem.core.primitive, Attention) and not attention.parts

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        """The tallest tile that fits a lane's registers, and leaves enough workgroups, comes first."""
        target, (*batch, queries, features) = problem.target, problem.shape
        if queries <= FEW_QUERIES:
            yield from (cls(8, 64), cls(16, 128))
            return
        tallest = max(2 * target.accumulators // max(math.ceil(features / SIDE), 2), 16)
        if (skips := may_skip(problem)) and target.subgroup == 1:
            tallest = min(tallest, 32)  # The softmax of a taller tile would leave no shared memory for skipping.
        heights = [height for height in (64, 32, 16) if height <= tallest]
        filling = [
            height
            for height in heights
            if height < 2 * queries and math.prod(batch) * math.ceil(queries / height) >= 2 * target.cores
        ]
        for height in (*filling, *reversed(heights)):
            yield cls(height, 128, skips)
        yield cls(heights[-1], 128)  # For a driver that spills in all of those, since skipping takes some registers.

    def cost(self, problem: Problem) -> float:
        """Counts the multiply-adds for each feature of a key, and the price of staging it."""
        return problem.shape[-2] + STAGING

    def build(self, spec: KernelSpec) -> Elements:
        kernel = _Emitter(spec, self.height, self.lanes)
        runs = KeyRuns(kernel.elements, spec.step, kernel.batch, self.height, self.skips)
        with runs.loop(kernel.top, kernel.softmax.lowest_maximum) as (start, count):
            fetch(kernel.elements, *kernel.operand_blocks(start, 0))()
            with kernel.elements.k.loop(ceil_div(count, SIDE), ceil_div(kernel.keys, SIDE)) as iteration:
                first_key = start + iteration * SIDE
                kernel.update_softmax(first_key, kernel.multiply_queries_by_keys(first_key))
                kernel.accumulate_values(first_key)
        kernel.normalize_and_write()
        return kernel.elements


class _Emitter:
    """The kernel under construction. Making one sets up the running state, and each public method emits one stage."""

    def __init__(self, spec: KernelSpec, height: int, lanes: int) -> None:
        core = spec.step.core
        assert core is not None
        self._core, self._values, self.keys = core, core.inputs[1], core.inputs[0].shape[-1]
        # Q @ Kᵀ is absent from the step if the logits come from a stored tensor.
        self._queries_and_keys = [x for matmul in spec.step.matmuls for x in matmul.inputs]
        self._qk_blocks = int(ceil_div(self._queries_and_keys[0].shape[-1], SIDE)) if spec.step.matmuls else 0

        tile = start_tile(spec, height, int(core.shape[-1]), lanes, subgroups=spec.target.subgroup > 1)
        self.elements, self.batch, self.top = tile.elements, tile.batch, tile.row * height
        self._k = k = self.elements.k
        self._tiles = tiles = RegisterTile(k, height, SIDE, SIDE, LANES_PER_QUERY, F32)
        self._outputs = [tiles.accumulators() for _ in range(0, int(core.shape[-1]), SIDE)]
        self._queries = [self.top + i for i in tiles.rows]
        self.softmax = OnlineSoftmax(self.elements, spec.step, self.batch, self._queries, LANES_PER_QUERY)

    def operand_blocks(self, first_key: Size, block: int) -> list[OperandBlock]:
        """Returns what to stage for one block of features.

        Q and K's blocks come first, then V's, then the next keys'.
        """
        tiles, batch = self._tiles, self.batch
        if block == self._qk_blocks + len(self._outputs):
            return self.operand_blocks(first_key + SIDE, 0)
        if block >= self._qk_blocks:
            return [OperandBlock(self._values, (*batch, first_key, (block - self._qk_blocks) * SIDE), -2, tiles.b)]
        queries, keys = self._queries_and_keys
        return [
            OperandBlock(queries, (*batch, self.top, block * SIDE), -1, tiles.a),
            OperandBlock(keys, (*batch, block * SIDE, first_key), -2, tiles.b),
        ]

    def multiply_queries_by_keys(self, first_key: Size) -> list[list[Cell]]:
        """Emits S = Q @ Kᵀ for one block of keys, and returns this lane's part of S."""
        scores = self._tiles.accumulators()
        for block in range(self._qk_blocks):
            self._multiply(first_key, block, scores)
        return scores

    def update_softmax(self, first_key: Size, scores: list[list[Cell]]) -> None:
        """Leaves P in the shared tile `a`, and rescales O."""
        tiles, keys = self._tiles, [first_key + j for j in self._tiles.columns]
        updates = self.softmax.update(keys, [[score.get() for score in row] for row in scores])
        for row, (weights, rescale) in enumerate(updates):
            tiles.a[tiles.rows[row], tiles.columns[0]] = weights
            for accumulator in (x for block in self._outputs for x in block[row]):
                accumulator.set(accumulator.get() * rescale)

    def accumulate_values(self, first_key: Size) -> None:
        """Emits O += P @ V, one block of the head's features at a time."""
        for block, accumulators in enumerate(self._outputs, self._qk_blocks):
            self._multiply(first_key, block, accumulators)

    def normalize_and_write(self) -> None:
        """Emits the division of O by the softmax's denominator, the fused epilogue and the stores."""
        k, core, (queries, head_size) = self._k, self._core, self._core.shape[-2:]
        factors = self.softmax.normalizers()
        self.elements.write(
            [
                (
                    (*self.batch, query, number * SIDE + j),
                    {core: accumulator.get() * factor},
                    k.inside((query, queries), (number * SIDE + j, head_size)),
                )
                for number, block in enumerate(self._outputs)
                for query, row, factor in zip(self._queries, block, factors, strict=True)
                for j, accumulator in zip(self._tiles.columns, row, strict=True)
            ]
        )

    def _multiply(self, first_key: Size, block: int, accumulators: list[list[Cell]]) -> None:
        """Multiplies the staged tiles while the next block loads. Barriers keep the reads apart from the writes."""
        barrier(self._k)
        store = fetch(self.elements, *self.operand_blocks(first_key, block + 1))
        self._tiles.multiply(accumulators)
        barrier(self._k)
        store()
