"""Direct depthwise convolution, and pools: a reduction over sliding windows, with no sum across channels.

A lane keeps a block of outputs in registers, for a few neighbouring channels. Their windows overlap, and it loads each
input and each weight once for all the outputs that need it. For a 3×3 window and a block of 2×4, that is 33 loads, and
not 144:

    x x x x x x
    x x x x x x        w w w        o o o o
    x x x x x x   *    w w w   =    o o o o
    x x x x x x        w w w

A larger window is taken a part at a time, in a loop, so that its weights need not all be in registers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as cartesian_product
from typing import Self

from lahar.graphs.ir.layout import Layout
from lahar.graphs.ir.primitives import Reduce, slides
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import register_type, where
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.codegen.spread import Spread, spread
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.reduction import accumulate, reduced_extents, reductions

BLOCKS = [(2, 4), (1, 4), (1, 2), (1, 1)]
MOST_UNROLLED = 9


@dataclass(frozen=True)
class Depthwise(KernelConfig):
    """A lane computes a block of `height` × `width` outputs."""

    name = "depthwise"
    primitives = (Reduce,)

    spread: Spread
    """How the fastest axis, which is usually the channels', and the blocks are divided among a workgroup's lanes."""
    height: int
    width: int

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        """Whether the step has one reduction, over windows of a fixed size, with one result for each window.

        A split axis counts as windows that do not overlap. The kernel reads each term through `Elements`, so it is
        right for any such reduction, and overlap only decides how many loads it saves.
        """
        step, window = problem.step, reduced_extents(problem.core)
        fixed = all(isinstance(size, int) and size > 0 for size in window)
        alone = len(reductions(step)) == 1 and step.result.count == problem.core.count
        return fixed and alone and any(map(slides, step.members))

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        """The largest block that fits a lane's registers, and leaves enough workgroups, comes first."""
        target, count = problem.target, math.prod(problem.shape)
        if problem.is_tiny:
            yield cls(problem.spread(1), 1, 1)
            return
        share = spread(target, 1) if target.subgroup_is_simd else Spread(64, 4)
        blocks = [(height, width) for height, width in BLOCKS if 8 * height * width <= target.accumulators]
        filling = [block for block in blocks if count >= 2 * target.cores * share.width * math.prod(block)]
        for block in (*filling, *reversed(blocks)):
            yield cls(share, *block)

    def cost(self, problem: Problem) -> float:
        """Returns half of a plain reduction's cost, since neighbouring windows share their loads."""
        return 0.5

    def build(self, spec: KernelSpec) -> Elements:
        core = spec.step.core
        assert core is not None and isinstance(core.primitive, Reduce)
        source, axes = core.inputs[0], core.primitive.axes
        window = Layout(source.order, tuple(n if axis in axes else 1 for axis, n in enumerate(source.shape)))
        slower = [axis for axis in reversed(source.order) if core.shape[axis] != 1][1:]
        block = [dict(zip(slower, (self.width, self.height), strict=False)).get(axis, 1) for axis in range(source.rank)]
        grid = Layout(source.order, tuple(map(ceil_div, core.shape, block)))
        elements = Elements(spec, ceil_div(grid.count, self.spread.width), self.spread.lanes)
        k = elements.k

        outputs: list[tuple[Place, list[tuple[Size, Size]]]] = []
        for offset in cartesian_product(*map(range, block)):
            for number in self.spread.indices(k.group, k.lane):
                place = tuple(i * n + j for i, n, j in zip(unravel(number, grid), block, offset, strict=True))
                bounds = [(place[axis], core.shape[axis]) for axis, n in enumerate(block) if n > 1]
                outputs.append((place, [(number, grid.count), *bounds]))

        identity = k.constant(core.primitive.identity(core.dtype), register_type(core.dtype))
        accumulators, unrolled = [k.cell(identity) for _ in outputs], _unrolled(window)
        with k.loop(ceil_div(window.count, unrolled)) as iteration:
            totals = [accumulator.get() for accumulator in accumulators]
            taps = [(tap, unravel(tap, window)) for tap in (iteration * unrolled + i for i in range(unrolled))]
            for (tap, shift), (number, (start, _)) in cartesian_product(taps, enumerate(outputs)):
                place = tuple(i + j for i, j in zip(start, shift, strict=True))
                more = accumulate(elements, spec.step, core, totals[number], place, {})
                totals[number] = where(k.inside((tap, window.count)), more, totals[number])
            for accumulator, total in zip(accumulators, totals, strict=True):
                accumulator.set(total)

        elements.write(
            [
                (place, {core: x.get()}, k.inside(*bounds))
                for (place, bounds), x in zip(outputs, accumulators, strict=True)
            ]
        )
        return elements


def _unrolled(window: Layout) -> int:
    """Returns how many taps one iteration takes: all, or a row of the window, or an even share of a long row."""
    sides = [int(window.extents[axis]) for axis in window.order if window.extents[axis] != 1]
    most = next(n for n in (int(window.count), sides[-1], 0) if n <= MOST_UNROLLED)
    return most or int(ceil_div(sides[-1], ceil_div(sides[-1], MOST_UNROLLED)))
