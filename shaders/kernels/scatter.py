"""Scatter in place, with one lane for each line of updates, which it applies in their order.

    updates     lane 0  lane 1  lane 2          result
      step 0      a       b       c       ─▶    result[indices[0, j], j]      Lines differ in some other axis, so no two
      step 1      d       e       f       ─▶    result[indices[1, j], j]      lanes ever touch the same element.

The result already holds the data, and only the elements that are named are touched. No sum is atomic, so a repeated
index gives the same bits in every run. Long lines are cut into waves, with a barrier between their dispatches.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.primitives import Scatter
from lahar.graphs.ir.sizes import ceil_div, replaced
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import compute, register_type
from lahar.shaders.codegen.places import Place, unravel
from lahar.shaders.codegen.spread import Spread, spread
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import U32, Glsl
from lahar.shaders.spirv.language import Var

WAVE = 16384
"""The most updates of one line in one dispatch. It is far from Mesa 22's limit on iterations, and from a watchdog."""


class Updates:
    """A scatter's updates, cut along its axis into waves of equal length. Both scatter kernels work through this."""

    def __init__(self, spec: KernelSpec, lanes: int, *, lane_per_update: bool) -> None:
        """With `lane_per_update` every update of a wave has a lane, and otherwise every line does."""
        result = self._result = spec.step.result
        assert isinstance(result.primitive, Scatter)
        self._axis, self._function, shape = result.primitive.axis, result.primitive.function, result.inputs[2].shape
        self._layout, self.count = spec.layouts[result], shape[self._axis]
        waves = ceil_div(self.count, WAVE)
        length = ceil_div(self.count, waves)
        grid = dense(replaced(shape, self._axis, length if lane_per_update else 1))

        self.elements = Elements(spec, ceil_div(grid.count, lanes), lanes, waves=waves)
        k, wave, group = self.elements.k, self.elements.k.wave, self.elements.k.group
        self._line = unravel(k.clamp(group * lanes + k.lane, grid.count), grid)
        self.start, self.end = k.index(wave * length), k.index((wave + 1) * length).call(Glsl.SMin, k.index(self.count))
        self.first = self.start + k.index(self._line[self._axis])
        """The number of this lane's first update."""
        inside = k.inside((group * lanes + k.lane, grid.count))
        self.has_work = self.first < self.end if inside is None else inside & (self.first < self.end)

    def index(self, number: Var) -> Var:
        return self._read(1, number)

    def is_in_range(self, index: Var) -> Var:
        return index.reinterpreted(U32) < index.k.index(self._result.shape[self._axis])

    def target(self, index: Var) -> Place:
        return replaced(self._line, self._axis, index.k.clamped_symbol(index, self._result.shape[self._axis]))

    def current(self, target: Place) -> Var:
        """Returns what the result holds at the target, or a dummy if updates replace it."""
        if self._function is None:
            return self.elements.k.constant(0, register_type(self._result.dtype))
        return self.elements.tensors.reload(self._layout.position(target))

    def applied(self, current: Var, number: Var) -> Var:
        update = self._read(2, number)
        return update if self._function is None else compute(self._function, [current, update], self._result.dtype)

    def store(self, target: Place, value: Var) -> None:
        self.elements.store(self._result, target, value)

    def _read(self, position: int, number: Var) -> Var:
        place = replaced(self._line, self._axis, number.k.clamped_symbol(number, self.count))
        return self.elements.read(self._result.inputs[position], place, {})


@dataclass(frozen=True)
class SerialScatter(KernelConfig):
    name = "serial_scatter"
    primitives = (Scatter,)

    lanes: int

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return len(problem.step.results) == 1

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls(problem.target.subgroup if problem.target.subgroup_is_simd else 64)

    def cost(self, problem: Problem) -> float:
        """Counts the updates that a lane applies, one after another."""
        scatter = problem.core.primitive
        assert isinstance(scatter, Scatter)
        return max(problem.sizes(problem.core.inputs[2].shape[scatter.axis]), 1)

    def build(self, spec: KernelSpec) -> Elements:
        updates = Updates(spec, self.lanes, lane_per_update=False)
        k = updates.elements.k
        numbers = k.cell(updates.first)
        with k.when(updates.has_work), k.do_while(WAVE) as again:
            number = numbers.get()
            index = updates.index(number)
            with k.when(updates.is_in_range(index)):
                target = updates.target(index)
                updates.store(target, updates.applied(updates.current(target), number))
            numbers.set(number + 1)
            again(number + 1 < updates.end)
        return updates.elements


@dataclass(frozen=True)
class UniqueScatter(KernelConfig):
    """A scatter with no repeated index, in which each update has a lane. This is how a KV cache is appended to."""

    name = "unique_scatter"
    primitives = (Scatter,)

    spread: Spread

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return isinstance(scatter := problem.core.primitive, Scatter) and scatter.unique

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        yield cls(spread(problem.target, 2))

    def build(self, spec: KernelSpec) -> Elements:
        grid = dense(spec.step.result.inputs[2].shape)
        elements = Elements(spec, ceil_div(grid.count, self.spread.width), self.spread.lanes)
        k = elements.k
        for tensor, result in enumerate(spec.step.results):
            assert isinstance(result.primitive, Scatter) and result.primitive.function is None
            (_, indices, updates), axis = result.inputs, result.primitive.axis
            size, stores = result.shape[axis], []
            for number in self.spread.indices(k.group, k.lane):
                index = elements.read(indices, place := unravel(number, grid), {})
                wanted, inside = index.reinterpreted(U32) < k.index(size), k.inside((number, grid.count))
                target = replaced(place, axis, k.once(("row", index.id), partial(k.clamped_symbol, index, size)))
                position, update = spec.layouts[result].position(target), elements.read(updates, place, {})
                stores.append((position, update, wanted if inside is None else wanted & inside))
            elements.tensors.store(stores, padded=False, tensor=tensor)
        return elements
