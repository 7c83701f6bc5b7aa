"""A prefix scan in which each lane walks along one line, or one chunk of a line, by itself.

               the scanned axis ─▶
    lane 0    [ carry │ a  a+b  a+b+c  … ]      The accumulator stays in a register.
    lane 1    [ carry │ …                ]      If the axis is not the fastest, neighbouring lanes load neighbours.

It has no barrier, so it suits software drivers, and a GPU too where lines are short or many.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.layout import dense, fastest_axis
from lahar.graphs.ir.primitives import Scan, identity_of
from lahar.graphs.ir.sizes import Size, ceil_div, replaced
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import compute, register_type
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.language import Builder, Var


class Lines:
    """The chunks of a scan's lines, numbered in row-major order. Both scan kernels read and write through this."""

    def __init__(self, spec: KernelSpec) -> None:
        core = spec.step.core
        assert core is not None and isinstance(core.primitive, Scan)
        self._core, self._scan, self.length = core, core.primitive, core.shape[core.primitive.axis]
        self.chunk = self._scan.chunk or self.length
        self.grid = dense(
            replaced(core.shape, self._scan.axis, ceil_div(self.length, self.chunk) if self._scan.chunk else 1)
        )

    def combine(self, a: Var, b: Var) -> Var:
        return compute(self._scan.function, [a, b], self._core.dtype)

    def identity(self, k: Builder) -> Var:
        return k.constant(identity_of(self._scan.function, self._core.dtype), register_type(self._core.dtype))

    def carry(self, elements: Elements, chunk: Place) -> Var:
        """Returns the total that a chunk starts from."""
        return elements.read(self._core.inputs[1], chunk, {}) if self._scan.chunk else self.identity(elements.k)

    def read(self, elements: Elements, chunk: Place, offset: Size) -> Var:
        """Reads an element of a chunk.

        Past the end of the line the value is arbitrary, but reaches no stored result.
        """
        return elements.read(self._core.inputs[0], self._place(elements.k, chunk, offset), {})

    def write(self, elements: Elements, chunk: Place, totals: Mapping[Size, Var], *ranges: tuple[Size, Size]) -> None:
        """Stores the totals at some offsets, through the step's epilogue, if they exist and `ranges` hold."""
        k, start = elements.k, chunk[self._scan.axis] * self.chunk
        elements.write(
            [
                (
                    self._place(elements.k, chunk, offset),
                    {self._core: total},
                    k.inside((start + offset, self.length), *ranges),
                )
                for offset, total in totals.items()
            ]
        )

    def _place(self, k: Builder, chunk: Place, offset: Size) -> Place:
        index = chunk[self._scan.axis] * self.chunk + offset
        if self._scan.reverse:
            index = k.clamp(self.length - 1 - index, self.length)
        return replaced(chunk, self._scan.axis, index)


def chunk_length(problem: Problem) -> int:
    """Returns the most elements that one chunk of a scan has."""
    scan = problem.core.primitive
    assert isinstance(scan, Scan)
    return scan.chunk or problem.shape[scan.axis]


@dataclass(frozen=True)
class SerialScan(KernelConfig):
    name = "serial_scan"
    primitives = (Scan,)

    lanes: int

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls(problem.target.subgroup if problem.target.subgroup_is_simd else 64)

    def cost(self, problem: Problem) -> float:
        """Counts the elements that a lane walks over, or 1 if enough lines fill the device with loads that coalesce."""
        core, scan = problem.core, problem.core.primitive
        assert isinstance(scan, Scan)
        lines = math.prod(replaced(problem.shape, scan.axis))
        hidden = fastest_axis(core.inputs[0]) != scan.axis and lines >= 64 * problem.target.cores
        return 1 if hidden else chunk_length(problem)

    def build(self, spec: KernelSpec) -> Elements:
        lines = Lines(spec)
        elements = Elements(spec, ceil_div(lines.grid.count, self.lanes), self.lanes)
        k, number = elements.k, elements.k.group * self.lanes + elements.k.lane
        chunk = unravel(k.clamp(number, lines.grid.count), lines.grid)
        accumulator = k.cell(lines.carry(elements, chunk))
        with k.loop(lines.chunk) as offset:
            accumulator.set(total := lines.combine(accumulator.get(), lines.read(elements, chunk, offset)))
            lines.write(elements, chunk, {offset: total}, (number, lines.grid.count))
        return elements
