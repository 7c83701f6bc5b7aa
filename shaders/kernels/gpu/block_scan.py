"""A prefix scan for GPUs, in which a workgroup takes one chunk of one line.

    lane 0      lane 1      lane 2          1. Each lane scans its own few neighbours in registers.
    [a b c d]   [e f g h]   [i j k l]  …
           ╲           ╲           ╲        2. The lanes' totals are scanned in shared memory, doubling the distance
            t0 ───────▶ t1 ───────▶ t2         in each round (Hillis-Steele).
                ╲           ╲               3. Each lane combines its own with the total before, and stores.

No prefix is found by subtracting, so an infinity spoils only what follows it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from lahar.graphs.ir.primitives import Scan
from lahar.graphs.passes.lowering.splitting import CHUNK
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.places import unravel
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.scan import Lines, chunk_length
from lahar.shaders.spirv.workgroup import Shared, barrier

LANES = 128


@dataclass(frozen=True)
class BlockScan(KernelConfig):
    name = "block_scan"
    primitives = (Scan,)
    families = ("gpu",)

    each: int
    """How many elements each lane scans. A chunk may have at most `each` × `LANES`."""

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return isinstance(scan := problem.core.primitive, Scan) and scan.may_regroup(problem.core.dtype)

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls(2 if chunk_length(problem) <= 2 * LANES else CHUNK // LANES)

    def cost(self, problem: Problem) -> float:
        """Returns a constant: the rounds of barriers take as long as one lane's walk over this many elements."""
        return 32

    def build(self, spec: KernelSpec) -> Elements:
        lines = Lines(spec)
        elements = Elements(spec, lines.grid.count, LANES)
        k, chunk = elements.k, unravel(elements.k.group, lines.grid)
        offsets = [k.lane * self.each + i for i in range(self.each)]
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
