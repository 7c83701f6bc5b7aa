"""RoiAlign's sums and maxima. A workgroup takes a run of one region's result, and loops over that region's samples.

    one region    cell 0: [ channels … ]  cell 1: [ channels … ]  …      Neighbouring lanes are channels of one cell,
                          └ lanes ─────────────┘                         so they load each corner as one run.

So a small region costs little beside a large one. Very large cells are cut into waves, with a barrier between their
dispatches, and the result holds the accumulators in between.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple, Self

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.primitives import RoiPool, identity_of
from lahar.graphs.ir.sizes import Size, ceil_div, product
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import compute, convert
from lahar.shaders.codegen.places import unravel
from lahar.shaders.codegen.spread import Spread, spread
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import I32, Glsl
from lahar.shaders.spirv.language import Var

WAVE = 16384
"""The most samples of one cell in one dispatch. It is far from Mesa 22's limit on iterations."""


class _Axis(NamedTuple):
    """One region, down or across an image of `size`."""

    size: Size
    start: Var
    cell: Var
    samples: Var

    def corners(self, cell: Size, sample: Var) -> tuple[Var, list[tuple[Size, Var]]]:
        """Returns whether a sample is in the image, and the index and the weight of its two neighbours."""
        k, dtype = sample.k, self.start.dtype
        offset = compute("divide", [(convert(sample, dtype) + 0.5) * self.cell, self.samples], dtype)
        place, size = (
            self.start + convert(k.index(cell), dtype) * self.cell + offset,
            convert(k.index(self.size), dtype),
        )
        inside = (k.like(-1, place) <= place) & (place <= size)
        place = (place > 0).select((place < size - 1).select(place, size - 1), 0)
        floor = place.call(Glsl.Floor)
        indices = [(convert(floor, I32) + i).call(Glsl.UMin, k.last_index(self.size)) for i in range(2)]
        names = [k.once(("corner", x.id), partial(k.symbol, x, self.size, varying=k.varies(cell))) for x in indices]
        return inside, [(names[0], 1 - (place - floor)), (names[1], place - floor)]


@dataclass(frozen=True)
class RoiPoolKernel(KernelConfig):
    name = "roi_pool"
    primitives = (RoiPool,)

    spread: Spread
    """How a run of a region's result is divided among a workgroup's lanes."""

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls(spread(problem.target, 4))

    def build(self, spec: KernelSpec) -> Elements:
        result, primitive = spec.step.result, spec.step.result.primitive
        assert isinstance(primitive, RoiPool)
        images, numbers, regions = result.inputs
        inner, layout = dense(result.shape[1:]), spec.layouts[result]
        grid = (result.shape[0], ceil_div(inner.count, self.spread.width))
        elements = Elements(spec, product(grid), self.spread.lanes, waves=ceil_div(primitive.most, WAVE))
        k, wave = elements.k, elements.k.wave
        region, run = (k.assume_below(i, n) for i, n in zip(unravel(k.group, dense(grid)), grid, strict=True))
        indices = self.spread.indices(run, k.lane)
        places = [unravel(index, inner) for index in indices]
        number = elements.read(numbers, (region,), {}).call(Glsl.UMin, k.last_index(images.shape[0]))
        image = k.symbol(number, images.shape[0], varying=False)
        down, across = (
            _Axis(images.shape[1 + i], *(elements.read(regions, (region, field, i), {}) for field in range(3)))
            for i in range(2)
        )

        def combine(a: Var, b: Var) -> Var:
            return compute(primitive.function, [a, b], result.dtype)

        identity = k.constant(identity_of(primitive.function, result.dtype), result.dtype)
        accumulators = [k.cell(identity) for _ in places]
        if wave != 0:
            with k.when(k.index(wave) > 0):
                for place, accumulator in zip(places, accumulators, strict=True):
                    accumulator.set(elements.tensors.reload(k.clamp(layout.position((region, *place)), layout.count)))

        first, width = k.index(wave * WAVE), convert(across.samples, I32)
        end = (convert(down.samples, I32) * width).call(Glsl.SMin, first + WAVE)
        with k.when(first < end):
            row, column = k.cell(first / width.call(Glsl.SMax, 1)), k.cell(compute("fmod", [first, width], I32))
            with k.do_while(WAVE) as again:
                y, x = row.get(), column.get()
                for (cell_y, cell_x, channel), accumulator in zip(places, accumulators, strict=True):
                    (has_row, rows), (has_column, columns) = down.corners(cell_y, y), across.corners(cell_x, x)
                    terms = [
                        tall * wide * elements.read(images, (image, i, j, channel), {})
                        for i, tall in rows
                        for j, wide in columns
                    ]
                    total = accumulator.get()
                    accumulator.set(combine(total, (has_row & has_column).select(reduce(combine, terms), 0)))
                row.set((x + 1 < width).select(y, y + 1))
                column.set((x + 1 < width).select(x + 1, 0))
                again(y * width + x + 1 < end)

        stores = [
            (layout.position((region, *place)), accumulator.get(), k.inside((index, inner.count)))
            for index, place, accumulator in zip(indices, places, accumulators, strict=True)
        ]
        elements.tensors.store(stores, padded=False)
        return elements
