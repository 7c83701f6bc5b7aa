"""Greedy non-maximum suppression. A workgroup walks down one list of boxes, a block at a time, with a lane for each.

    the list   [ earlier blocks │ lane 0  lane 1  lane 2 … │ later blocks ]
    kept       [ 0 3 4 9 ] ─▶ 1. Each lane tests its box against those kept so far.
                           ◀─ 2. The first lane still alive is kept, the others test against it, and so on.

So only pairs with a kept box are ever tested, and the walk stops once enough are kept. Every lane stores each kept box,
so a lane only reloads what it has stored itself. Long lists are cut into waves, with a barrier between dispatches.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.primitives import Suppress
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import compute
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import Glsl
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import all_reduce

UNROLL = 8
ITERATIONS = 32768
"""About the most iterations in one dispatch. That is below Mesa 22's limit, and far from a watchdog."""


@dataclass(frozen=True)
class SuppressKernel(KernelConfig):
    name = "suppress"
    primitives = (Suppress,)

    lanes: int

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        target = problem.target
        yield cls(target.subgroup if target.subgroup_is_simd else max(target.subgroup, 64))

    def build(self, spec: KernelSpec) -> Elements:
        lanes = self.lanes
        result, primitive = spec.step.result, spec.step.result.primitive
        assert isinstance(primitive, Suppress)
        _, boxes, starts, threshold = result.inputs
        count, lists, tests = boxes.shape[0], starts.shape[0] - 1, ceil_div(primitive.most, UNROLL)
        blocks = ceil_div(ITERATIONS, 1 + tests + lanes)
        waves = ceil_div(primitive.longest, blocks * lanes)
        elements = Elements(spec, lists, lanes, subgroups=spec.target.subgroup > 1, waves=waves)
        k, wave, number = elements.k, elements.k.wave, elements.k.group
        start, end = (elements.read(starts, (number + side,), {}) for side in range(2))

        def least(x: Var) -> Var:
            return all_reduce(lambda a, b: a.call(Glsl.SMin, b), [x], lanes)[0]

        limit, most = elements.read(threshold, (), {}), k.index(primitive.most)
        stop = (start + k.index((wave + 1) * blocks * lanes)).call(Glsl.SMin, end)
        # The reduction keeps any lane from going on, and storing a new count, before all have loaded the old one.
        block = k.cell(start + k.index(wave * blocks * lanes))
        kept = k.cell(least(elements.tensors.reload(count + number)))

        def box(index: Var) -> list[Var]:
            row = k.clamped_symbol(index, count)
            return [elements.read(boxes, (row, side), {}) for side in range(4)]

        def slot(offset: Var) -> Size:
            return k.clamped_symbol(start + offset, count)

        def first_alive(alive: Var) -> Var:
            """Returns the first lane that is alive, or `lanes` if there is none."""
            return least(alive.select(k.index(k.lane), lanes))

        with k.when((block.get() < stop) & (kept.get() < most)), k.do_while(blocks) as next_block:
            base, earlier = block.get(), kept.get()
            mine = box(base + k.index(k.lane))
            alive, tested = k.cell(base + k.index(k.lane) < end), k.cell(k.index(0))
            first = k.cell(k.index(0))

            # 1. Test this lane's box against those that are kept so far, until no lane is alive.
            with k.when(earlier > 0), k.do_while(tests) as again:
                offset, stays = tested.get(), alive.get()
                for i in range(UNROLL):  # Past the last kept box, that one is tested again.
                    other = elements.tensors.reload(slot((offset + i).call(Glsl.SMin, earlier - 1))) - 1
                    stays &= ~_overlaps(mine, box(other), limit)
                alive.set(stays)
                tested.set(offset + UNROLL)
                first.set(winner := first_alive(stays))
                again((offset + UNROLL < earlier) & (winner < lanes))

            # 2. Keep the first lane that is alive, test the later lanes against its box, and so on.
            with k.when(first.get() < lanes), k.do_while(lanes) as again:
                winner, total = first.get(), kept.get() + 1
                elements.store(result, (slot(total - 1),), base + winner + 1)
                elements.store(result, (count + number,), total, k.inside((k.lane, 1)))
                kept.set(total)
                stays = alive.get() & (winner < k.index(k.lane)) & ~_overlaps(mine, box(base + winner), limit)
                alive.set(stays)
                first.set(winner := first_alive(stays))
                again((winner < lanes) & (total < most))

            block.set(base + lanes)
            next_block((base + lanes < stop) & (kept.get() < most))
        return elements


def _overlaps(a: list[Var], b: list[Var], limit: Var) -> Var:
    """Whether two boxes' IoU is above the limit. It never is if a box is empty, inside out or NaN."""
    height, width = (
        (a[i + 2] < b[i + 2]).select(a[i + 2], b[i + 2]) - (a[i] < b[i]).select(b[i], a[i]) for i in range(2)
    )
    areas = [(x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)]
    iou = compute("divide", [height * width, areas[0] + areas[1] - height * width], limit.dtype)
    return (height > 0) & (width > 0) & (iou > limit)
