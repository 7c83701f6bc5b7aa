"""The online softmax of the flash attention kernels, which see a query's scores one block of keys at a time.

Each query keeps its running maximum m and running sum. When m rises, the sum and the output so far are rescaled to
match. m starts at the lowest finite float and not at -inf, since -inf minus itself is NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from lahar.graphs.ir.primitives import Attention
from lahar.graphs.ir.sizes import Size
from lahar.graphs.ir.steps import Step
from lahar.shaders.codegen.elements import Elements
from lahar.shaders.codegen.functions import compute, maximum_of, minimum_of, where, zero_if_nan
from lahar.shaders.codegen.places import Place
from lahar.shaders.spirv.assembler import F32
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import all_reduce


class OnlineSoftmax:
    """The running maxima and sums of `queries`, whose keys this lane shares with a group of `row_lanes` neighbours."""

    def __init__(self, elements: Elements, step: Step, batch: Place, queries: Sequence[Size], row_lanes: int) -> None:
        assert step.core is not None and isinstance(step.core.primitive, Attention)
        self._elements, self._k, self._batch = elements, elements.k, batch
        self._queries, self._row_lanes = queries, row_lanes
        self._attention, self._logits, self._qk = step.core.primitive, step.core.inputs[0], step.matmuls
        self._lowest = self._k.constant(float(np.finfo(F32).min), F32)
        self._maxima = [self._k.cell(self._lowest) for _ in queries]
        # A running sum covers only this lane's keys. The row group adds them up once, at the end.
        self._sums = [self._k.cell(self._k.constant(0, F32)) for _ in queries]

    def update(
        self, keys: Sequence[Size], scores: list[list[Var]], rounded: Callable[[list[Var]], list[Var]] = list
    ) -> list[tuple[list[Var], Var]]:
        """Takes a block of Q @ Kᵀ. Returns each query's weights for these keys, and the factor for its output.

        Whatever lies between that matmul and the softmax, such as a scale and a mask, is applied here. If the weights
        are `rounded`, it is the rounded ones that are summed, so that they still come to one.
        """
        exist = [self._k.inside((key, self._logits.shape[-1])) for key in keys]
        logits = [
            [
                self._elements.read(self._logits, (*self._batch, query, key), dict.fromkeys(self._qk, score))
                for key, score in zip(keys, row, strict=True)
            ]
            for query, row in zip(self._queries, scores, strict=True)
        ]
        olds = [x.get() for x in self._maxima]
        own = [
            reduce(maximum_of, (where(exists, x, self._lowest) for exists, x in zip(exist, row, strict=True)), old)
            for row, old in zip(logits, olds, strict=True)
        ]
        results = []
        for number, new in enumerate(all_reduce(maximum_of, own, self._row_lanes)):
            powers = (compute("exp", [x - new], F32) for x in logits[number])
            weights = rounded([where(exists, x, 0) for exists, x in zip(exist, powers, strict=True)])
            rescale = compute("exp", [olds[number] - new], F32)
            self._maxima[number].set(new)
            self._sums[number].set(sum(weights, self._sums[number].get() * rescale))
            results.append((list(map(self._without_nan, weights)), self._without_nan(rescale)))
        return results

    def lowest_maximum(self) -> Var:
        """Returns the lowest running maximum among this lane's queries."""
        exist = [self._k.inside((query, self._logits.shape[-2])) for query in self._queries]
        own = (where(exists, x.get(), math.inf) for exists, x in zip(exist, self._maxima, strict=True))
        return reduce(minimum_of, own)

    def normalizers(self) -> list[Var]:
        """Returns what each query's output is multiplied by in the end."""
        k, fully_masked = self._k, 0 if self._attention.zero_if_masked else math.nan
        # A denominator is zero if every key is masked, or if there are no keys, which always gives zeros.
        if_zero = k.index(self._logits.shape[-1]).equals(0).select(k.constant(0, F32), fully_masked)
        denominators = all_reduce(Var.__add__, [each.get() for each in self._sums], self._row_lanes)
        return [self._without_nan(x.equals(0).select(if_zero, 1 / x)) for x in denominators]

    def _without_nan(self, factor: Var) -> Var:
        return zero_if_nan(factor) if self._attention.zeroes_nan else factor
