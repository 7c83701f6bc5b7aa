"""A prefix scan for GPUs, in which a workgroup takes one chunk of one line.

    lane 0      lane 1      lane 2          1. Each lane scans its own few neighbours in registers.
    [a b c d]   [e f g h]   [i j k l]  …
           ╲           ╲           ╲        2. The lanes' totals are scanned in shared memory, doubling the distance
            t0 ───────▶ t1 ───────▶ t2         in each round (Hillis-Steele).
                ╲           ╲               3. Each lane folds in the total before its own, and stores.

No prefix is found by subtracting, so an infinity spoils only what follows it.
"""

from itertools import accumulate

from lahar.shaders.codegen.elements import Elements, KernelSpec, unravel
from lahar.shaders.kernels.scan import Lines
from lahar.shaders.spirv.workgroup import Shared, barrier

LANES = 128


def block_scan(spec: KernelSpec, each: int) -> Elements:
    """A chunk may have at most `each` elements for every lane."""
    lines = Lines(spec)
    elements = Elements(spec, lines.grid.count, LANES)
    k, chunk = elements.k, unravel(elements.k.group, lines.grid)
    offsets = [k.lane * each + i for i in range(each)]
    own = list(accumulate((lines.read(elements, chunk, offset) for offset in offsets), lines.combine))

    # The first half of the array holds the identity, so that a lane may look back past lane 0.
    totals, total = Shared(k, own[0].dtype, 2 * LANES), own[-1]
    totals[k.lane], totals[LANES + k.lane] = [lines.identity(k)], [total]
    barrier(k)
    for distance in (1 << power for power in range(LANES.bit_length() - 1)):
        total = lines.combine(totals[LANES + k.lane - distance][0], total)
        barrier(k)
        totals[LANES + k.lane] = [total]
        barrier(k)

    before = lines.combine(lines.carry(elements, chunk), totals[LANES + k.lane - 1][0])
    lines.write(elements, chunk, {offset: lines.combine(before, x) for offset, x in zip(offsets, own, strict=True)})
    return elements
