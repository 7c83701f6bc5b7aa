"""Attention for few queries over many keys, as in decoding. On a software driver it serves long prompts too.

Each key and value is used about once, so nothing is staged. A *row group* of a few lanes takes as many keys at a time.
Its lanes lie along a head's features, which are neighbours in memory:

               features                                       the lane that has the score of each key
    key 0   | 0 1 2 3 0 1 2 3 … |   partial sums of q·k       key 0  1  2  3
    key 1   | 0 1 2 3 0 1 2 3 … |   ─────────────────────▶        0  1  2  3      mask, scale and exp: a key a lane
      …                             a transposing reduction
    value j | 0 1 2 3 0 1 2 3 … |   times key j's weight, which lane j shuffles to all

The softmax is online, as in gpu/flash_attention.py. A software driver's workgroup is one row group. A GPU's has
several, which take turns at the keys and are merged at the end. Grouped heads are the `height` queries of one
workgroup, so they share every load. With `Attention.parts`, a workgroup takes one part of the keys.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Self

import numpy as np

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.primitives import Attention
from lahar.graphs.ir.sizes import Size, ceil_div, divide
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.attention import are_few_queries
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import compute, maximum_of, minimum_of, where, zero_if_nan
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.codegen.spread import Spread
from lahar.shaders.kernels.attention.hidden_keys import KeyRuns, may_skip
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import F32, Glsl
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import all_reduce, exchanged, from_lane, shuffle

MERGED_AT_ONCE = 8
"""How many accumulators of each lane pass through shared memory together."""


def _row_lanes(target: Target) -> int:
    """Returns the lanes in a row group.

    A software driver's workgroup is one row group, which must fill its subgroup.
    """
    return target.subgroup if target.subgroup_is_simd else min(target.subgroup, 8)


@dataclass(frozen=True)
class FlashDecoding(KernelConfig):
    """A workgroup of `row_groups` takes `height` queries."""

    name = "flash_decoding"
    primitives = (Attention,)

    height: int
    row_groups: int
    skips: bool = False
    """Whether the kernel skips the keys that a mask hides, for a prompt on a software driver (hidden_keys.py)."""

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        target = problem.target
        return target.subgroup_is_simd or (target.subgroup > 1 and are_few_queries(problem.core.inputs[0].shape[-2]))

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        """As many queries as fit a lane's registers, with their outputs, come first."""
        (logits, values), lanes = problem.core.inputs, _row_lanes(problem.target)
        queries, most = logits.shape[-2], max(min(32 * lanes // int(values.shape[-1]), 4), 1)
        even = math.ceil(queries / math.ceil(queries / most)) if isinstance(queries, int) and queries else most
        skips = not are_few_queries(queries) and may_skip(problem)
        for height in (even, 1):
            yield cls(height, 1 if problem.target.subgroup_is_simd else 128 // lanes, skips)

    def cost(self, problem: Problem) -> float:
        """Counts the multiply-adds for each feature of a key. Nothing is staged."""
        return problem.sizes(problem.core.inputs[0].shape[-2])

    def build(self, spec: KernelSpec) -> Elements:
        kernel = _Emitter(spec, self.height, self.row_groups)
        runs = KeyRuns(kernel.elements, spec.step, kernel.batch, self.height, self.skips)
        at_once = kernel.row_lanes * self.row_groups
        with runs.loop(kernel.top, kernel.lowest_maximum) as run:
            start, count = run if self.skips else (kernel.start, kernel.length)
            with kernel.elements.k.loop(ceil_div(count, at_once), ceil_div(kernel.length, at_once)) as iteration:
                first = start + iteration * at_once + kernel.row_group * kernel.row_lanes
                kernel.accumulate_values(first, kernel.update_softmax(first, kernel.score(first)))
        kernel.merge_and_write()
        return kernel.elements


class _Emitter:
    """The kernel under construction. Making one loads the queries, and each public method emits one stage."""

    def __init__(self, spec: KernelSpec, height: int, row_groups: int) -> None:
        core, target = spec.step.core, spec.target
        assert core is not None and isinstance(core.primitive, Attention)
        self._core, self._attention, (self._logits, self._values) = core, core.primitive, core.inputs
        self._qk: Value | None = next(iter(spec.step.matmuls), None)
        *batch, self._queries, self._keys = self._logits.shape
        self.row_lanes, self._row_groups = _row_lanes(target), row_groups
        self._spread = Spread(self.row_lanes, 1, True) if target.uniform_pointers else Spread(self.row_lanes, 4)

        grid = dense((*batch, max(self._attention.parts, 1), ceil_div(self._queries, height)))
        self.elements = Elements(spec, grid.count, self.row_lanes * row_groups, subgroups=True)
        self._k = k = self.elements.k
        *place, self._part, tile = (
            k.assume_below(i, n) for i, n in zip(unravel(k.group, grid), grid.extents, strict=True)
        )
        self.batch, self.top = tuple(place), tile * height
        self._rows = [k.clamp(self.top + i, self._queries) for i in range(height)]
        self.row_group, self._lane = divide(k.lane, self.row_lanes)
        self.length = self._attention.part_length(self._keys)
        self.start = self._part * self.length

        self._lowest = k.constant(float(np.finfo(F32).min), F32)
        self._q = (
            [self._load_features(self._qk.inputs[0], (row,), -1) for row in self._rows] if self._qk is not None else []
        )
        self._maxima = [k.cell(self._lowest) for _ in self._rows]
        self._sums = [k.cell(k.constant(0, F32)) for _ in self._rows]
        self._features = self._indices(self._values.shape[-1])
        self._outputs = [[k.cell(k.constant(0, F32)) for _ in self._features] for _ in self._rows]

    def score(self, first: Size) -> list[dict[Value, Var]]:
        """Returns each query's product with this lane's key, as the `given` values for reading its logit."""
        if self._qk is None:
            return [{} for _ in self._rows]
        partials: list[list[Var]] = [[] for _ in self._rows]
        for j in range(self.row_lanes):
            key = self._load_features(self._qk.inputs[1], (self._key(first + j),), -2)
            for own, query in zip(partials, self._q, strict=True):
                total = self._k.constant(0, F32)
                for a, b in zip(query, key, strict=True):
                    total = a.call(Glsl.Fma, b, total)
                own.append(total)
        return [{self._qk: self._transposed_sum(own)} for own in partials]

    def update_softmax(self, first: Size, scores: list[dict[Value, Var]]) -> list[Var]:
        """Rescales the running state, and gives each query's weight for this lane's key."""
        exists, weights = self._exists(first + self._lane), []
        for row, given, maximum, total, outputs in zip(
            self._rows, scores, self._maxima, self._sums, self._outputs, strict=True
        ):
            logit, old = self.elements.read(self._logits, (*self.batch, row, first + self._lane), given), maximum.get()
            (new,) = all_reduce(maximum_of, [maximum_of(old, where(exists, logit, self._lowest))], self.row_lanes)
            weight, rescale = where(exists, compute("exp", [logit - new], F32), 0), compute("exp", [old - new], F32)
            maximum.set(new)
            total.set(total.get().call(Glsl.Fma, rescale, weight))
            for output in outputs:
                output.set(output.get() * self._without_nan(rescale))
            weights.append(self._without_nan(weight))
        return weights

    def lowest_maximum(self) -> Var:
        return reduce(minimum_of, (x.get() for x in self._maxima))

    def accumulate_values(self, first: Size, weights: list[Var]) -> None:
        totals = [[output.get() for output in outputs] for outputs in self._outputs]
        leader = self._k.lane % self._k.subgroup // self.row_lanes * self.row_lanes
        for j in range(self.row_lanes):
            exists, key = self._exists(first + j), self._key(first + j)
            value = [
                where(exists, self.elements.read(self._values, (*self.batch, key, i), {}), 0) for i in self._features
            ]
            for own, weight in zip(totals, weights, strict=True):
                shared = from_lane(weight, j) if self._k.lanes == self.row_lanes else shuffle(weight, leader + j)
                own[:] = [shared.call(Glsl.Fma, x, total) for x, total in zip(value, own, strict=True)]
        for outputs, own in zip(self._outputs, totals, strict=True):
            for output, total in zip(outputs, own, strict=True):
                output.set(total)

    def merge_and_write(self) -> None:
        """Brings the row groups to one maximum and adds them up. The first then writes, through the fused epilogue."""
        k, core, features = self._k, self._core, self._values.shape[-1]
        across_row_groups = partial(all_reduce, lanes=self._row_groups, stride=self.row_lanes)
        for number, (maximum, total, outputs) in enumerate(zip(self._maxima, self._sums, self._outputs, strict=True)):
            (top,) = across_row_groups(maximum_of, [own := maximum.get()])
            rescale = compute("exp", [own - top], F32) if self._row_groups > 1 else k.constant(1, F32)
            (denominator,) = all_reduce(Var.__add__, [total.get() * rescale], k.lanes)
            scaled = [output.get() * self._without_nan(rescale) for output in outputs]
            sums = [
                x
                for i in range(0, len(scaled), MERGED_AT_ONCE)
                for x in across_row_groups(Var.__add__, scaled[i : i + MERGED_AT_ONCE])
            ]
            row, mine = self.top + number, [(self.top + number, self._queries), (self.row_group, 1)]
            place: Place = (*self.batch, row, self._part) if self._attention.parts else (*self.batch, row)
            if not self._attention.parts:
                sums = [x * self._normalizer(denominator) for x in sums]
            for column, x in enumerate([top, denominator] if self._attention.parts else []):
                self.elements.store(core, (*place, features + column), x, k.inside(*mine, (self._lane, 1)))
            stores = [
                ((*place, i), x, k.inside(*mine, (i, features))) for i, x in zip(self._features, sums, strict=True)
            ]
            if self._attention.parts:  # A vector that overran the features would clobber the two after them.
                for at, x, wanted in stores:
                    self.elements.store(core, at, x, wanted)
            else:
                self.elements.write([(at, {core: x}, wanted) for at, x, wanted in stores])

    def _normalizer(self, denominator: Var) -> Var:
        """Returns 1 / denominator. A denominator is zero if every key is masked, or if there are no keys at all."""
        k = self._k
        if_zero = (
            k.index(self._keys).equals(0).select(k.constant(0, F32), 0 if self._attention.zero_if_masked else math.nan)
        )
        return self._without_nan(denominator.equals(0).select(if_zero, 1 / denominator))

    def _indices(self, count: Size) -> list[Size]:
        """Returns this lane's share of a head's features."""
        return [
            i for run in range(int(ceil_div(count, self._spread.width))) for i in self._spread.indices(run, self._lane)
        ]

    def _load_features(self, matrix: Value, other: Place, axis: int) -> list[Var]:
        """Loads this lane's share of one query or key, with zeros past its end."""
        depth = matrix.shape[axis]
        places = [(i, (*other, i) if axis == -1 else (i, *other)) for i in self._indices(depth)]
        return [
            where(self._k.inside((i, depth)), self.elements.read(matrix, (*self.batch, *place), {}), 0)
            for i, place in places
        ]

    def _key(self, index: Size) -> Size:
        return self._k.once(("key", index), partial(self._k.clamp, index, self._keys))

    def _exists(self, key: Size) -> Var | None:
        return self._k.inside((key, self._keys), *[(key - self.start, self.length)] * bool(self._attention.parts))

    def _transposed_sum(self, partials: list[Var]) -> Var:
        """Gives lane j the row group's sum of `partials[j]`. In each round a lane passes on half of what it has."""
        while half := len(partials) // 2:
            upper = ~(self._k.index(self._lane) & half).equals(0)
            partials = [
                upper.select(b, a) + exchanged(upper.select(a, b), half)
                for a, b in zip(partials, partials[half:], strict=False)
            ]
        return partials[0]

    def _without_nan(self, factor: Var) -> Var:
        return zero_if_nan(factor) if self._attention.zeroes_nan else factor
