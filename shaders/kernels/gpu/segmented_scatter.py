"""Scatter in place for GPUs, after a stable sort has brought equal indices together. Every update has a lane.

    indices    [ 2  2  2  5  7  7 ]      The lane at the head of each segment (^) reduces that segment in order, in a
                 ^────┘   ^  ^──┘        register, and stores once. The other lanes do nothing.

So no sum is atomic, and the result has the same bits as applying the updates one by one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.primitives import Scatter
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.scatter import WAVE, Updates

LANES = 64


@dataclass(frozen=True)
class SegmentedScatter(KernelConfig):
    name = "segmented_scatter"
    primitives = (Scatter,)
    families = ("gpu",)

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return isinstance(scatter := problem.core.primitive, Scatter) and scatter.sorted

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls()

    def build(self, spec: KernelSpec) -> Elements:
        updates = Updates(spec, LANES, lane_per_update=True)
        k, first = updates.elements.k, updates.first
        index = updates.index(first)
        is_head = first.equals(updates.start) | ~updates.index(first - 1).equals(index)
        with k.when(updates.has_work & is_head & updates.is_in_range(index)):
            target = updates.target(index)
            numbers, accumulator = k.cell(first), k.cell(updates.current(target))
            with k.do_while(WAVE) as again:
                number = numbers.get()
                accumulator.set(total := updates.applied(accumulator.get(), number))
                numbers.set(number + 1)
                more = (number + 1 < updates.end) & updates.index(number + 1).equals(index)
                with k.when(~more):
                    updates.store(target, total)
                again(more)
        return updates.elements
