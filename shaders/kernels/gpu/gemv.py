"""GEMV (matrix-vector multiplication) for real GPUs, and any matmul with only a few rows, as in LLM decoding.

Each element of B is used about once, so memory bandwidth is the limit and shared-memory tiles would not help. The lanes
of a row group split K for a few columns, and add up their accumulators at the end. They are laid out so that loads
coalesce. With 2 row groups of 2 lanes, an element of B is read by lane:

             B row-major                 B column-major
           group 0   group 1             group 0 group 1
         +---------+---------+           +-------+-------+
      K  | 0 0 0 0 | 1 1 1 1 |        K  |  0 0  |  2 2  |    Each line is a run of K:
      |  | 2 2 2 2 | 3 3 3 3 |        |  |  1 1  |  3 3  |    4 rows of B on the left,
      v  | 0 0 0 0 | 1 1 1 1 |        v  |  0 0  |  2 2  |    one 16-byte load on the right.
         |   ...   |   ...   |           |  ...  |  ...  |

A lane holds an accumulator for each of its columns in each of `height` rows. Quantized weights are dequantized in
registers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.primitives import MatMul
from lahar.graphs.ir.sizes import Size, ceil_div, divide
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.matmul import GEMV_ROWS, is_dequantized
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import multiply_add, register_type, unless
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.gpu.staging import is_transposed, reader
from lahar.shaders.kernels.prologue import sum_prologue
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import all_reduce

LANES = 128
"""The size of a workgroup, which is the largest that Vulkan guarantees."""


@dataclass(frozen=True)
class Gemv(KernelConfig):
    """A workgroup computes `height` rows, and a row group of `row_lanes` lanes shares each column."""

    name = "gemv"
    primitives = (MatMul,)
    families = ("gpu",)
    has_prologue = True

    height: int
    row_lanes: int

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        """No other kernel for GPUs takes twin matmuls."""
        return problem.shape[-2] <= GEMV_ROWS or len(problem.step.matmuls) > 1

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        """Small row groups come first if K is short, or if the columns alone fill the device."""
        target, (a, b), (*batch, rows, columns) = problem.target, problem.core.inputs, problem.shape
        depth = problem.sizes(a.shape[-1])
        if is_transposed(b):
            short = depth <= 8 * (32 if is_dequantized(b) else target.vector_width)
        else:
            short = depth <= 32 or math.prod(batch) * columns >= 2 * target.cores * 16 * target.vector_width
        for row_lanes in (8, 32) if short else (32, 8):
            yield cls(1 if rows <= 2 else 4, row_lanes)

    def cost(self, problem: Problem) -> float:
        """A core's multiply-adds for each value of k. Nothing is staged."""
        return math.prod(problem.shape) / problem.target.cores

    def build(self, spec: KernelSpec) -> Elements:
        core, vector_width = spec.step.core, spec.target.vector_width
        assert core is not None
        (a, b), (rows, columns), row_groups = core.inputs, core.shape[-2:], LANES // self.row_lanes
        # Whichever way B lies, a lane loads 16 bytes of it and the next lane the next 16. That is 32 weights of 4 bits.
        k_per_lane, columns_per_lane = (
            (32 if is_dequantized(b) else vector_width, 2) if is_transposed(b) else (4, vector_width)
        )
        tile = start_tile(spec, self.height, row_groups * columns_per_lane, LANES, subgroups=spec.target.subgroup > 1)
        elements, batch, k = tile.elements, tile.batch, tile.elements.k
        stride = 1 if is_transposed(b) else row_groups
        row_group, lane_in_row = divide(k.lane, self.row_lanes) if is_transposed(b) else divide(k.lane, stride)[::-1]
        top, left = tile.row * self.height, (tile.column * row_groups + row_group) * columns_per_lane
        outputs = [(top + i, left + j) for i in range(self.height) for j in range(columns_per_lane)]

        norm = sum_prologue(elements, spec.step)

        def read_a(row: Size, index: Size) -> Var:
            return unless(k.inside((index, a.shape[-1])), elements.read(a, (*batch, row, index), norm), 0)

        given: list[dict[Value, Var]] = [{} for _ in outputs]
        for matmul in spec.step.matmuls:
            read_b = reader(elements, matmul.inputs[1], batch, -2)
            accumulators = [k.cell(k.constant(0, register_type(core.dtype))) for _ in outputs]
            with k.loop(ceil_div(a.shape[-1], self.row_lanes * k_per_lane)) as iteration:
                first = (iteration * self.row_lanes + lane_in_row) * k_per_lane
                for (row, column), accumulator in zip(outputs, accumulators, strict=True):
                    total = accumulator.get()
                    for index in (first + i for i in range(k_per_lane)):
                        total = multiply_add(read_a(row, index), read_b(index, column), total)
                    accumulator.set(total)
            totals = all_reduce(Var.__add__, [each.get() for each in accumulators], self.row_lanes, stride)
            for own, total in zip(given, totals, strict=True):
                own[matmul] = total

        # Every lane of a row group has the totals, and the first writes them.
        elements.write(
            [
                ((*batch, row, column), own, k.inside((lane_in_row, 1), (row, rows), (column, columns)))
                for (row, column), own in zip(outputs, given, strict=True)
            ]
        )
        return elements
