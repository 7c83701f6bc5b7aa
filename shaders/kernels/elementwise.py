"""The kernel for a step with no matmul or reduction: elementwise operators, copies, gathers and concatenations.

It walks the result in the order that it is stored, and each workgroup takes one stretch. With 4 lanes (invocations)
of 2 elements each, the lane that computes an element is:

                    workgroup 0         workgroup 1
                  +-----------------+ +-----------------+
    contiguous    | 0 0 1 1 2 2 3 3 | | 0 0 1 1 2 2 3 3 |    a lane's elements are one vector load
    interleaved   | 0 1 2 3 0 1 2 3 | | 0 1 2 3 0 1 2 3 |    a subgroup's elements are one CPU vector
                  +-----------------+ +-----------------+
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.primitives import (
    Bits,
    Concat,
    Copy,
    FoldBarrier,
    Gather,
    IndexedWeights,
    Iota,
    Map,
    OutputShard,
    Pad,
    PoolRows,
    Reshape,
    SizeData,
    View,
    Words,
)
from lahar.graphs.ir.sizes import ceil_div
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.places import unravel
from lahar.shaders.codegen.spread import Spread
from lahar.shaders.kernels.base import KernelConfig, Problem


@dataclass(frozen=True)
class Elementwise(KernelConfig):
    name = "elementwise"
    primitives = (
        *(Map, View, Reshape, FoldBarrier, Copy, OutputShard, Pad, Concat, Bits, Words, Iota, SizeData),
        *(Gather, PoolRows, IndexedWeights),
    )

    spread: Spread
    """How a workgroup's stretch of the result is divided among its lanes."""

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        """Lavapipe gathers 64-bit elements one by one, so more than four vectors of those only compile for longer."""
        step = problem.step
        most = 4 if any(x.dtype.itemsize == 8 for x in step.tensors) else 8
        share = problem.spread(most if len(step.members) < 16 else 2)
        yield cls(share)
        yield cls(share._replace(each=1))

    def build(self, spec: KernelSpec) -> Elements:
        layout, vector_width = spec.layouts[spec.step.result], spec.target.vector_width
        elements = Elements(spec, ceil_div(layout.count, self.spread.width), self.spread.lanes)
        # The bound is rounded up to whole vectors, so that the last vector is stored like any other.
        k, padded_count = elements.k, ceil_div(layout.count, vector_width) * vector_width
        indices = self.spread.indices(k.group, k.lane)
        elements.write([(unravel(i, layout), {}, k.inside((i, padded_count))) for i in indices])
        return elements
