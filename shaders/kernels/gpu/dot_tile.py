"""Matmul of quantised weights by integer dot products, for one row or many. ggml calls these MMVQ and MMQ.

K is cut into blocks of 32. A workgroup rounds its `height` rows of A to bytes itself, a block in each lane, and keeps
them in shared memory for all its columns. B goes straight to registers, still packed. The lanes of a row group take
turns along K for `columns` columns, and add up their accumulators at the end. With 8 lanes, 2 rows, and row groups of
2 lanes with 2 columns each:

                                                 B, a block of one column is multiplied by lane
                                               +-----+-----+-----+-----+
                                       step 0  | 0 0 | 2 2 | 4 4 | 6 6 |
      A, a block is rounded by lane            | 1 1 | 3 3 | 5 5 | 7 7 |
         step 0  step 1                step 1  | 0 0 | 2 2 | 4 4 | 6 6 |
       +-------+-------+-----                  | 1 1 | 3 3 | 5 5 | 7 7 |
       | 0   1 | 2   3 | the next              |     the next stage    |
       | 4   5 | 6   7 | stage
       +-------+-------+-----

A lane holds an accumulator for each of its columns in every row. It loads the next step's weights while it multiplies.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Self

from lahar.graphs.ir.primitives import QuantizingMatMul
from lahar.graphs.ir.sizes import Size, ceil_div, divide
from lahar.graphs.ir.steps import is_literal
from lahar.graphs.ir.values import Value, evaluate
from lahar.graphs.passes.quantized.activations import BLOCK, BlockWeights, block_weights
from lahar.shaders.codegen.byte_blocks import Activations, Weights, add_product, quantize, unpack
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.pipelining import Pipeline
from lahar.shaders.codegen.places import Place
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.gpu.gemv import RowGroup, write_row_group_sums
from lahar.shaders.kernels.prologue import sum_prologue
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.assembler import F32, I32, Op
from lahar.shaders.spirv.language import Builder, Var
from lahar.shaders.spirv.workgroup import Shared, barrier

ROUNDING, LOADING, MULTIPLYING, WRITING = 220, 24, 11, 4
"""About how many instructions it takes to round a block of A, load one of B, multiply two, and write an output."""

BUSY = 512
"""How many lanes keep a core busy."""


@dataclass(frozen=True)
class DotTile(KernelConfig):
    name = "dot_tile"
    primitives = (QuantizingMatMul,)
    families = ("gpu",)
    has_prologue = True

    height: int
    lanes: int
    row_lanes: int
    columns: int

    @property
    def width(self) -> int:
        return self.lanes // self.row_lanes * self.columns

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        """For a few rows memory is the limit, so a row group loads a whole cache line of each column at a time."""
        target, rows, matmuls = problem.target, problem.shape[-2], len(problem.step.matmuls)
        height = min(1 << (rows - 1).bit_length(), 16, target.accumulators // 2)
        lanes, groups = (128, (32, 16, 8)) if rows <= 8 else (min(256, target.lanes), (4, 8))
        for row_lanes, columns in product(groups, (4, 2, 1)):
            fits = height * columns * matmuls <= target.accumulators and columns * matmuls <= 4
            if fits and height * row_lanes <= lanes and columns * matmuls > 1:
                yield cls(height, lanes, row_lanes, columns)

    def cost(self, problem: Problem) -> float:
        """Counts one lane's instructions, times the number of rounds in which the device gets through all lanes."""
        (*batch, rows, columns), blocks = problem.shape, problem.sizes(problem.core.inputs[0].shape[-1]) // BLOCK
        in_loop = math.ceil(blocks / self.row_lanes) * (LOADING + MULTIPLYING * self.height)
        after_loop = self.height * (2 * math.log2(self.row_lanes) + WRITING)
        rounding = ROUNDING * self.height * blocks / self.lanes
        each_lane = len(problem.step.matmuls) * self.columns * (in_loop + after_loop) + rounding
        lanes = math.prod(batch) * math.ceil(rows / self.height) * math.ceil(columns / self.width) * self.lanes
        return each_lane * max(lanes / (BUSY * problem.target.cores), 1)

    def build(self, spec: KernelSpec) -> Elements:
        core, matmuls = spec.step.core, spec.step.matmuls
        assert core is not None
        a = core.inputs[0]
        tile = start_tile(spec, self.height, self.width, self.lanes, subgroups=spec.target.subgroup > 1)
        elements, batch, k = tile.elements, tile.batch, tile.elements.k
        row_group, lane_in_row = divide(k.lane, self.row_lanes)
        top, left = tile.row * self.height, tile.column * self.width + row_group * self.columns
        blocks = a.shape[-1] // BLOCK
        steps, steps_per_stage = ceil_div(blocks, self.row_lanes), self.lanes // self.height // self.row_lanes

        def read_weights(step: Size) -> list[Weights]:
            start = (step * self.row_lanes + lane_in_row) * BLOCK
            places = [(*batch, start, left + j) for j in range(self.columns)]
            return [_read_block(elements, matmul.inputs[1], place) for matmul in matmuls for place in places]

        pipeline, norm = Pipeline(k, elements.tensors, steps, read_weights), sum_prologue(elements, spec.step)
        stages = {
            bits: _StagedRows(k, self.height, bits) for bits in sorted({_parts(x.inputs[1]).bits for x in matmuls})
        }
        accumulators = [[k.cell(k.constant(0, F32)) for _ in matmuls * self.columns] for _ in range(self.height)]
        with k.loop(steps) as step:
            step_in_stage = step % steps_per_stage
            with k.when(k.inside((step_in_stage, 1))):
                barrier(k)
                for stage in stages.values():
                    stage.fill(elements, a, (*batch, top, step * self.row_lanes), norm)
                barrier(k)
            with pipeline.iteration(step), k.when(k.inside((step * self.row_lanes + lane_in_row, blocks))):
                weights, block = read_weights(step), step_in_stage * self.row_lanes + lane_in_row
                for row, totals in enumerate(accumulators):
                    activations = {bits: stage[row, block] for bits, stage in stages.items()}
                    for b, total in zip(weights, totals, strict=True):
                        total.set(add_product(activations[b.bits], b, total.get()))

        group = RowGroup(self.row_lanes, 1, lane_in_row)
        write_row_group_sums(elements, spec.step, (*batch, top, left), accumulators, group)
        return elements


class _StagedRows:
    """Rounded blocks of A in shared memory, one for each lane. Indexing it by row and block reads one.

    A block past A's last row is never written, and the sums that are made from it are never stored.
    """

    def __init__(self, k: Builder, height: int, bits: int) -> None:
        self._k, self._bits, self._blocks = k, bits, k.lanes // height
        self._halves, self._factors = [Shared(k, I32, k.lanes, 4) for _ in range(2)], Shared(k, I32, k.lanes, 2)

    def fill(self, elements: Elements, a: Value, corner: Place, given: Mapping[Value, Var]) -> None:
        """Rounds and stores the blocks from `corner` on, whose last coordinate counts blocks.

        The caller adds the barriers.
        """
        k, (*batch, top, first), (row, block) = self._k, corner, divide(self._k.lane, self._blocks)
        row, start = top + row, (first + block) * BLOCK
        with k.when(k.inside((row, a.shape[-2]), (start, a.shape[-1]))):
            values = [elements.read(a, (*batch, row, start + i), given) for i in range(BLOCK)]
            words, scale, total = quantize(values, self._bits)
            self._halves[0][k.lane], self._halves[1][k.lane] = words[:4], words[4:]
            self._factors[k.lane] = [k.op(Op.Bitcast, I32, scale), total]

    def __getitem__(self, place: tuple[Size, Size]) -> Activations:
        lane = place[0] * self._blocks + place[1]
        scale, total = self._factors[lane]
        return Activations([x for half in self._halves for x in half[lane]], self._k.op(Op.Bitcast, F32, scale), total)


def _parts(b: Value) -> BlockWeights:
    parts = block_weights(b)
    assert parts, "quantize_activations takes no other weights"
    return parts


def _read_block(elements: Elements, b: Value, start: Place) -> Weights:
    """Loads the block of B that starts at a place and runs along K."""
    parts = _parts(b)
    *rest, first = place = elements.place_in_source(b, start, parts.product)
    codes = [elements.read(parts.codes, (*rest, first + i), {}) for i in range(0, BLOCK, 32 // parts.bits)]
    words, zero = [elements.k.bit_fields[code.id].word for code in codes], parts.zeros.inputs[0]
    is_whole = is_literal(zero) and evaluate(zero).item() in range(256)
    centre = int(evaluate(zero).item()) if is_whole else elements.read(parts.zeros, place, {})
    return unpack(words, elements.read(parts.scales, place, {}), centre, parts.bits)
