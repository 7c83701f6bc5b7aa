"""Scatter in place for GPUs, after a stable sort has brought equal indices together. Every update has a lane.

    indices    [ 2  2  2  5  7  7 ]      The lane at the head of each segment (^) folds that segment in order, in a
                 ^────┘   ^  ^──┘        register, and stores once. The other lanes do nothing.

So no sum is atomic, and the result has the same bits as applying the updates one by one.
"""

from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.kernels.scatter import WAVE, Updates

LANES = 64


def segmented_scatter(spec: KernelSpec) -> Elements:
    updates = Updates(spec, LANES, lane_each=True)
    k, first = updates.elements.k, updates.first
    index = updates.index(first)
    is_head = first.equals(updates.start) | ~updates.index(first - 1).equals(index)
    with k.when(updates.busy & is_head & updates.is_wanted(index)):
        target = updates.target(index)
        numbers, accumulator = k.cell(first), k.cell(updates.current(target))
        with k.repeat(WAVE) as again:
            number = numbers.get()
            accumulator.set(total := updates.applied(accumulator.get(), number))
            numbers.set(number + 1)
            more = (number + 1 < updates.end) & updates.index(number + 1).equals(index)
            with k.when(~more):
                updates.store(target, total)
            again(more)
    return updates.elements
