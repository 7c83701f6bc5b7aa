"""Flash attention in fp16 on tensor cores. Each subgroup takes as many queries as a cooperative matrix has rows.

Its queries Q and its output O stay in matrices for the whole kernel. The workgroup stages 32 keys and values at a time,
and the loads of the next 32 are in flight meanwhile. Lanes cannot reach into a matrix, so each subgroup has a scratch
tile in shared memory, which no other touches:

               Q @ Kᵀ    +-------------------------------+    a row group's lanes    +---------------+---------------+
    K  ------------->    |       S, fp32, 32 keys        |    ------------------>    |    P, fp16    |    factors    |
                         +-------------------------------+    online softmax         +---------------+---------------+
    V  ------------------------------------------------------------------------>       O = O * factors + P @ V
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from lahar.graphs.ir.primitives import Attention
from lahar.graphs.ir.sizes import Size, ceil_div, divide
from lahar.graphs.passes.attention import FEW_QUERIES
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import pack_fp16, unpack_fp16
from lahar.shaders.kernels.attention.hidden_keys import KeyRuns, may_skip
from lahar.shaders.kernels.attention.online_softmax import OnlineSoftmax
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.gpu.matrices import SPEEDUP, Matrices, padded_tile, pitch
from lahar.shaders.kernels.gpu.staging import STAGING, OperandBlock, fetch, is_fp16
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.assembler import F16, F32, U32, Scope
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import Shared, barrier

KEYS = 32
WIDEST_HEAD = 128
"""The most features in a head, since Q, O and the prefetched keys and values all lie in registers."""


@dataclass(frozen=True)
class CooperativeAttention(KernelConfig):
    name = "cooperative_attention"
    primitives = (Attention,)
    families = ("gpu",)

    subgroups: int
    skips: bool = False
    """Whether the kernel skips the keys that a mask hides (attention/hidden_keys.py)."""

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        """Queries, keys and values must all be in fp16, and narrow enough.

        The softmax's weights are rounded to fp16, so the result must be too, unless fp16 was asked for.
        """
        step, target, (logits, values) = problem.step, problem.target, problem.core.inputs
        if not (step.matmuls and target.matrices and target.attends_in_matrices):
            return False
        if target.precision != "fp16" and step.result.dtype != F16:
            return False
        queries, keys = step.matmuls[0].inputs
        narrow = max(int(queries.shape[-1]), int(values.shape[-1])) <= WIDEST_HEAD
        fits = narrow and target.subgroup <= 4 * target.matrices[0] and problem.sizes(logits.shape[-2]) > FEW_QUERIES
        return fits and all(is_fp16(operand, step) for operand in (queries, keys, values))

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield from (cls(4, may_skip(problem)), cls(4))

    def cost(self, problem: Problem) -> float:
        """Counts the multiply-adds for each feature of a key and the price of staging it, at tensor cores' speed."""
        return (problem.shape[-2] + STAGING) / SPEEDUP

    def build(self, spec: KernelSpec) -> Elements:
        kernel = _Emitter(spec, self.subgroups)
        k = kernel.elements.k
        runs = KeyRuns(kernel.elements, spec.step, kernel.batch, kernel.height, self.skips)
        with runs.loop(kernel.top, kernel.softmax.lowest_maximum) as (start, count):
            fetch(kernel.elements, *kernel.operand_blocks(start))()
            with k.loop(ceil_div(count, KEYS), ceil_div(kernel.keys, KEYS)) as iteration:
                barrier(k)
                store = fetch(kernel.elements, *kernel.operand_blocks(start + (iteration + 1) * KEYS))
                kernel.multiply_queries_by_keys()
                kernel.update_softmax(start + iteration * KEYS)
                kernel.accumulate_values()
                barrier(k)
                store()
        kernel.normalize_and_write()
        return kernel.elements


class _Emitter:
    """The kernel under construction. Making one loads the queries, and each public method emits one stage."""

    def __init__(self, spec: KernelSpec, subgroups: int) -> None:
        core, target = spec.step.core, spec.target
        assert core is not None and target.matrices
        (queries, self._keys), (m, self._n, self._step) = spec.step.matmuls[0].inputs, target.matrices
        self._core, self.keys, height = core, self._keys.shape[-1], subgroups * m
        depth, features = (int(ceil_div(x.shape[-1], 16)) * 16 for x in (queries, core))
        tile = start_tile(spec, height, features, subgroups * target.subgroup, subgroups=True)
        self.elements, self.batch, top = tile.elements, tile.batch, tile.row * height
        self.top, self.height = top, height
        self._k = k = self.elements.k
        self._matrices = matrices = Matrices(k)

        # A row group shares each query, and each of its lanes takes a run of neighbouring columns.
        subgroup, lane = divide(k.lane, target.subgroup)
        self._row_lanes = target.subgroup // m
        self._row, self._lane = divide(lane, self._row_lanes)
        self._query = top + subgroup * m + self._row
        self.softmax = OnlineSoftmax(self.elements, spec.step, self.batch, [self._query], self._row_lanes)

        starts = [KEYS * pitch(depth, F16), features * pitch(KEYS, F16), height * pitch(KEYS, F32)]
        shared = Shared(k, U32, max(sum(starts), height * pitch(depth, F16)), 4)
        self._k_tile = padded_tile(shared, 0, KEYS, depth, F16)
        self._v_tile = padded_tile(shared, starts[0], features, KEYS, F16)
        self._scratch = padded_tile(shared, sum(starts[:2]) + subgroup * m * pitch(KEYS, F32), m, KEYS, F32)
        self._weights = replace(self._scratch, dtype=F16)

        q_tile = padded_tile(shared, 0, height, depth, F16)
        fetch(self.elements, OperandBlock(queries, (*self.batch, top, 0), -1, q_tile))()
        barrier(k)
        self._q = {index: matrices.load_a(q_tile, subgroup * m, index) for index in range(0, depth, self._step)}
        barrier(k)
        self._outputs = {column: matrices.accumulator() for column in range(0, features, self._n)}

    def operand_blocks(self, first_key: Size) -> list[OperandBlock]:
        return [
            OperandBlock(self._keys, (*self.batch, 0, first_key), -2, self._k_tile, flipped=True),
            OperandBlock(self._core.inputs[1], (*self.batch, first_key, 0), -2, self._v_tile, flipped=True),
        ]

    def multiply_queries_by_keys(self) -> None:
        """Leaves S in the scratch tile."""
        matrices = self._matrices
        for column in range(0, KEYS, self._n):
            scores = matrices.accumulator()
            for index, queries in self._q.items():
                matrices.multiply_add(scores, queries, matrices.load_b(self._k_tile, column, index))
            matrices.store(scores, self._scratch, column)
        barrier(self._k, Scope.Subgroup)

    def update_softmax(self, first_key: Size) -> None:
        """Replaces S in the scratch tile by P and the factors that rescale O."""
        columns = self._lane_columns(KEYS)
        scores = [x for column in columns[::4] for x in self._scratch[self._row, column]]
        ((weights, rescale),) = self.softmax.update([first_key + j for j in columns], [scores], _in_fp16)
        barrier(self._k, Scope.Subgroup)
        for number in range(0, len(columns), 8):
            self._weights[self._row, columns[number]] = weights[number : number + 8]
        for column in self._lane_columns(16)[::4]:
            self._scratch[self._row, KEYS // 2 + column] = [rescale] * 4
        barrier(self._k, Scope.Subgroup)

    def accumulate_values(self) -> None:
        matrices = self._matrices
        matrices.scale(list(self._outputs.values()), self._scratch, KEYS // 2)
        for index in range(0, KEYS, self._step):
            weights = matrices.load_a(self._weights, 0, index)
            for column, output in self._outputs.items():
                matrices.multiply_add(output, weights, matrices.load_b(self._v_tile, column, index))

    def normalize_and_write(self) -> None:
        """Emits the division of O by the softmax's denominator, the fused epilogue and the stores."""
        k, core, (queries, features) = self._k, self._core, self._core.shape[-2:]
        (factor,) = self.softmax.normalizers()
        for left in range(0, int(features), 16):
            for column in range(0, 16, self._n):
                self._matrices.store(self._outputs[left + column], self._scratch, column)
            barrier(k, Scope.Subgroup)
            self.elements.write(
                [
                    (
                        (*self.batch, self._query, left + column + j),
                        {core: x * factor},
                        k.inside((self._query, queries), (left + column + j, features)),
                    )
                    for column in self._lane_columns(16)[::4]
                    for j, x in enumerate(self._scratch[self._row, column])
                ]
            )
            barrier(k, Scope.Subgroup)

    def _lane_columns(self, count: int) -> list[Size]:
        """Returns this lane's share of `count` columns."""
        return [self._lane * (count // self._row_lanes) + j for j in range(count // self._row_lanes)]


def _in_fp16(weights: list[Var]) -> list[Var]:
    return [unpack_fp16(word, which) for word in map(pack_fp16, weights[::2], weights[1::2]) for which in range(2)]
