"""The kernel for a recurrence: a dispatch for each time step, in which a lane advances one unit of one sequence."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.recurrence import Recurrence
from lahar.graphs.ir.sizes import Size, ceil_div, multiple_of
from lahar.shaders.codegen.elements import Elements, KernelSpec, unravel
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import Glsl
from lahar.shaders.spirv.language import Var


@dataclass(frozen=True)
class RecurrenceKernel(KernelConfig):
    name = "recurrence"
    primitives = (Recurrence,)

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls()

    def build(self, spec: KernelSpec) -> Elements:
        result, primitive, target = spec.step.result, spec.step.result.primitive, spec.target
        assert isinstance(primitive, Recurrence)
        (weights, first, *series), (steps, parts, batch, hidden) = result.inputs, result.shape
        lanes = target.subgroup if target.subgroup_is_simd else 64
        grid = (batch, ceil_div(hidden, lanes))
        elements = Elements(spec, batch * grid[1], lanes, waves=steps)
        k, layout, time = elements.k, spec.layouts[result], elements.k.wave
        row, block = (k.bounded(i, n) for i, n in zip(unravel(k.group, dense(grid)), grid, strict=True))
        unit = block * lanes + k.lane

        def before(part: int, which: Size) -> Var:
            earlier = elements.tensors.load(0, layout.position((time - 1, part, row, which)))
            return k.index(time).equals(0).select(elements.read(first, (part, row, which), {}), earlier)

        accumulators = [k.cell(k.constant(0, result.dtype)) for _ in range(int(weights.shape[0]))]
        unroll = 8 if multiple_of(hidden, 8) else 1
        with k.loop(hidden // unroll) as iteration:
            for gate, cell in enumerate(accumulators):
                total = cell.get()
                for other in (iteration * unroll + i for i in range(unroll)):
                    total = before(0, other).call(Glsl.Fma, elements.read(weights, (gate, other, unit), {}), total)
                cell.set(total)

        arguments = [cell.get() for cell in accumulators] + [before(part, unit) for part in range(int(parts))]
        arguments += [elements.read(x, (time, row, unit), {}) for x in series]
        given, inside = dict(zip(primitive.arguments, arguments, strict=True)), k.inside((unit, hidden))
        stores = [
            (layout.position((time, part, row, unit)), elements.read(value, (), given), inside)
            for part, value in enumerate(primitive.cell)
        ]
        elements.tensors.store(stores, padded=False)
        return elements
