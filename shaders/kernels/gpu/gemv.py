"""GEMV (matrix-vector multiplication) for real GPUs, and any matmul with only a few rows, as in LLM decoding.

Each element of B is used about once, so memory bandwidth is the limit and B goes straight to registers. The lanes of a
row group split K for a few columns, and add up their accumulators at the end. They are laid out so that loads coalesce.
With 2 row groups of 2 lanes, an element of B is read by lane:

             B row-major                 B column-major
           group 0   group 1             group 0 group 1
         +---------+---------+           +-------+-------+
      K  | 0 0 0 0 | 1 1 1 1 |        K  |  0 0  |  2 2  |    Each line is a run of K:
      |  | 2 2 2 2 | 3 3 3 3 |        |  |  1 1  |  3 3  |    4 rows of B on the left,
      v  | 0 0 0 0 | 1 1 1 1 |        v  |  0 0  |  2 2  |    one 16-byte load on the right.
         |   ...   |   ...   |           |  ...  |  ...  |

A lane holds an accumulator for each of its columns in each of `height` rows. It loads the next step's weights while it
dequantizes and multiplies these. The rows of A come through shared memory, several steps of them at a time, because a
wait for them in global memory would be a wait for those weights too.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.layout import is_transposed
from lahar.graphs.ir.primitives import MatMul
from lahar.graphs.ir.sizes import Size, ceil_div, divide, multiple_of
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.matmul import GEMV_ROWS, is_dequantized
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import multiply_add, register_type, where
from lahar.shaders.codegen.pipelining import Pipeline
from lahar.shaders.codegen.places import Place
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.prologue import sum_prologue
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.language import Builder, Cell, Var
from lahar.shaders.spirv.workgroup import Shared, all_reduce, barrier

LANES = 128
"""The size of a workgroup, which is the largest that Vulkan guarantees."""

STAGED_ELEMENTS = 2048
"""How many elements of A are in shared memory at a time."""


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
        """Takes a matmul of few rows, and any twins, which no other kernel for GPUs takes."""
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
        k_per_lane, columns_per_lane = _work_per_lane(problem.step, target)
        room = max(target.accumulators, 32) // (columns_per_lane * len(problem.step.matmuls))
        height = 1 if rows <= 2 else min(4, room)
        for row_lanes in (8, 32) if short else (32, 8):
            yield cls(height, min(row_lanes, STAGED_ELEMENTS // (height * k_per_lane)))

    def cost(self, problem: Problem) -> float:
        """Counts one core's multiply-adds for each value of k. B is not staged."""
        return math.prod(problem.shape) / problem.target.cores

    def build(self, spec: KernelSpec) -> Elements:
        core, matmuls = spec.step.core, spec.step.matmuls
        assert core is not None
        (a, b), row_groups = core.inputs, LANES // self.row_lanes
        k_per_lane, columns_per_lane = _work_per_lane(spec.step, spec.target)
        tile = start_tile(spec, self.height, row_groups * columns_per_lane, LANES, subgroups=spec.target.subgroup > 1)
        elements, batch, k = tile.elements, tile.batch, tile.elements.k
        stride = 1 if is_transposed(b) else row_groups
        row_group, lane_in_row = divide(k.lane, self.row_lanes) if is_transposed(b) else divide(k.lane, stride)[::-1]
        top, left = tile.row * self.height, (tile.column * row_groups + row_group) * columns_per_lane
        depth, k_per_step, own = a.shape[-1], self.row_lanes * k_per_lane, range(columns_per_lane)
        steps, start_in_step = ceil_div(depth, k_per_step), lane_in_row * k_per_lane

        def read_weights(step: Size) -> list[list[Var]]:
            """Loads this lane's weights for a step.

            A run past the end of K is skipped, so only a straddling one needs zeros.
            """
            run = [step * k_per_step + start_in_step + i for i in range(k_per_lane)]
            exist = [None if multiple_of(depth, k_per_lane) else k.inside((index, depth)) for index in run]
            return [
                [where(x, elements.read(b, (*batch, i, left + j), {}), 0) for i, x in zip(run, exist, strict=True)]
                for b in (matmul.inputs[1] for matmul in matmuls)
                for j in own
            ]

        pipeline, norm = Pipeline(k, elements.tensors, steps, read_weights), sum_prologue(elements, spec.step)
        most, dtype = STAGED_ELEMENTS // self.height // k_per_step, register_type(core.dtype)
        steps_per_stage = min(most, steps) if isinstance(steps, int) else most
        stage = _StagedRows(k, self.height, steps_per_stage * k_per_step, dtype)
        accumulators = [[k.cell(k.constant(0, dtype)) for _ in matmuls * len(own)] for _ in range(self.height)]
        with k.loop(steps) as step:
            step_in_stage = step % steps_per_stage
            with k.when(k.inside((step_in_stage, 1))):
                barrier(k)
                stage.fill(elements, a, (*batch, top, step * k_per_step), norm)
                barrier(k)
            with pipeline.iteration(step), k.when(k.inside((step * k_per_step + start_in_step, depth))):
                _multiply(stage, step_in_stage * k_per_step + start_in_step, read_weights(step), accumulators)

        group = RowGroup(self.row_lanes, stride, lane_in_row)
        write_row_group_sums(elements, spec.step, (*batch, top, left), accumulators, group)
        return elements


class RowGroup(NamedTuple):
    """The `lanes` invocations that split K for the same columns. They lie `stride` apart, and this one is `member`."""

    lanes: int
    stride: int
    member: Size


def write_row_group_sums(
    elements: Elements, step: Step, corner: Place, accumulators: list[list[Cell]], group: RowGroup
) -> None:
    """Adds up a row group's accumulators, and has its first lane write the block of outputs that starts at `corner`.

    Each row of `accumulators` holds the columns of the step's first matmul, and then those of its twin.
    """
    k, (*batch, top, left), matmuls = elements.k, corner, step.matmuls
    (rows, columns), width = matmuls[0].shape[-2:], len(accumulators[0]) // len(matmuls)
    for i, totals in enumerate(accumulators):
        sums = all_reduce(Var.__add__, [total.get() for total in totals], group.lanes, group.stride)
        elements.write(
            [
                (
                    (*batch, top + i, left + j),
                    dict(zip(matmuls, sums[j::width], strict=True)),
                    k.inside((group.member, 1), (top + i, rows), (left + j, columns)),
                )
                for j in range(width)
            ]
        )


def _work_per_lane(step: Step, target: Target) -> tuple[int, int]:
    """Returns how many values of k a lane takes in each iteration, and how many columns of each matmul.

    Whichever way B lies, a lane loads 16 bytes of it and the next lane the next 16. That is 32 weights of 4 bits.
    """
    if is_transposed(b := step.matmuls[0].inputs[1]):
        return 32 if is_dequantized(b) else target.vector_width, 2 // len(step.matmuls)
    return 4, min(target.vector_width, target.accumulators // 2 // len(step.matmuls))


class _StagedRows:
    """A stretch of each of A's rows in shared memory. Indexing it by row and column reads four elements."""

    def __init__(self, k: Builder, height: int, length: int, dtype: DType) -> None:
        self._k, self._length, self._vectors = k, length, height * length // 4
        self._shared = Shared(k, dtype, int(self._padded(self._vectors)), 4)

    def fill(self, elements: Elements, a: Value, corner: Place, given: Mapping[Value, Var]) -> None:
        """Stores A's rows from `corner` on, with zeros past the end of K. The caller places the barriers."""
        k, (*batch, top, first), vectors = self._k, corner, {}
        for number in (start + k.lane for start in range(0, self._vectors, LANES)):
            row, column = divide(4 * number, self._length) if 4 * self._vectors > self._length else (0, 4 * number)
            vectors[number] = [
                where(k.inside((index, a.shape[-1])), elements.read(a, (*batch, top + row, index), given), 0)
                for index in (first + column + i for i in range(4))
            ]
        for number, values in vectors.items():
            with k.when(k.inside((number, self._vectors))):
                self._shared[self._padded(number)] = values

    def __getitem__(self, place: tuple[Size, Size]) -> list[Var]:
        return self._shared[self._padded((place[0] * self._length + place[1]) // 4)]

    @staticmethod
    def _padded(number: Size) -> Size:
        """Leaves a gap after every eight vectors, so that lanes that each read several have no bank conflicts."""
        return number + number // 8


def _multiply(stage: _StagedRows, first: Size, columns: list[list[Var]], accumulators: list[list[Cell]]) -> None:
    """Adds the products of a run of each column with the same run of each row, four values of k at a time."""
    for start in range(0, len(columns[0]), 4):
        for row, totals in enumerate(accumulators):
            activations = stage[row, first + start]
            for column, accumulator in zip(columns, totals, strict=True):
                total = accumulator.get()
                for a, b in zip(activations, column[start : start + 4], strict=True):
                    total = multiply_add(a, b, total)
                accumulator.set(total)
