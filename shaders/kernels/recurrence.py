"""The kernels for a recurrence. A lane advances one unit of a few sequences, and keeps their gates' sums in registers.

                    units ─▶
                   +-----------+-----------+--
     each gate's   | 0 1 2 3 … | 0 1 2 3 … |        A workgroup's lanes take one panel at a time, for `rows` sequences.
       weights     | 0 1 2 3 … | 0 1 2 3 … |        Each element of a state is broadcast to all of them.
                   +-----------+-----------+--
                      a panel

A time step needs all the units of the one before it. In `PersistentRecurrence`, one workgroup therefore takes all the
panels of its sequences, and loops over time with a barrier for each substep. In `SteppedRecurrence`, each panel has its
own workgroup and each substep its own dispatch, which is faster for a large state.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.recurrence import Recurrence, Substep
from lahar.graphs.ir.sizes import Size, ceil_div, divide
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.lowering.recurrence import panel_width
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.places import unravel
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import F32, Glsl, Op, Scope
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import Shared, barrier, from_lane

ROWS = 1, 2, 3, 4
"""How many sequences may share each weight that is loaded."""

BUSY_LANES = 256
"""About how many lanes keep one core of a GPU loading at its full speed."""

CPU_CORES = 2
"""How many cores a software driver is taken to have. The driver does not tell, and few sequences can use only few."""

LONGEST_LOOP = 200_000
"""The most iterations in one dispatch. That is well inside a GPU's watchdog, and some tens of milliseconds on a CPU."""

LONGEST_SPAN = 1024
"""The most time steps in one dispatch."""

ACQUIRE_RELEASE_BUFFERS = 0x48
"""The memory semantics of a barrier that orders accesses to tensors."""

Parts = dict[tuple[int, int], Var]
"""One unit's values, by part and by row."""


@dataclass(frozen=True)
class SteppedRecurrence(KernelConfig):
    name = "stepped_recurrence"
    primitives = (Recurrence,)

    rows: int

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        return map(cls, ROWS)

    def cost(self, problem: Problem) -> float:
        (times, _, batch, hidden), lanes = problem.shape, panel_width(problem.target)
        groups, substeps = math.ceil(batch / self.rows) * math.ceil(hidden / lanes), _substeps(problem.core)
        return _time(problem, self.rows, groups, lanes, dispatches=1 + (times - 1) * len(substeps))

    def build(self, spec: KernelSpec) -> Elements:
        """The first wave stores the first state, and each of the others runs a substep."""
        result, lanes = spec.step.result, panel_width(spec.target)
        substeps, (steps, batch, _) = _substeps(result), result.inputs[2].shape
        grid = dense((ceil_div(result.inputs[0].shape[2], lanes), ceil_div(batch, self.rows)))
        elements = Elements(spec, grid.count, lanes, waves=1 + steps * len(substeps))
        k = elements.k
        panel, tile = map(k.assume_below, unravel(k.group, grid), grid.extents)
        kernel, unit = _Emitter(spec, elements, tile, self.rows), panel * lanes + k.lane
        with k.when(k.index(k.wave).equals(0)):
            kernel.start(0, unit)
        steps_begun, number = divide(k.wave + len(substeps) - 1, len(substeps))
        for substep in substeps:
            with k.when((k.index(steps_begun) > 0) & k.index(number).equals(substeps.index(substep))):
                kernel.advance(substep, k.clamp(steps_begun - 1, steps), unit)
        return elements


@dataclass(frozen=True)
class PersistentRecurrence(KernelConfig):
    name = "persistent_recurrence"
    primitives = (Recurrence,)

    rows: int
    lanes: int
    span: int
    """How many time steps one dispatch takes."""

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        return any(cls.variants(problem))

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        target, (_, parts, batch, hidden), size = problem.target, problem.shape, problem.core.dtype.itemsize
        if not batch * hidden:
            return
        width = panel_width(target)
        lanes = width if target.subgroup_is_simd else min(math.ceil(hidden / width) * width, BUSY_LANES, target.lanes)
        panels, substeps = math.ceil(hidden / lanes), len(_substeps(problem.core))
        # What one dispatch touches of a tensor should fit one binding.
        bound = target.binding_bytes // (2 * size * batch * hidden * len(problem.core.inputs))
        for rows in ROWS if bound > 1 else ():
            iterations = 1 + substeps * panels * (1 + hidden // _unroll_factor(target, hidden, rows))
            most = ((target.loop_iterations or LONGEST_LOOP) - panels) // iterations
            fits = (
                _reads_state_from_result(target, problem.core)
                or 2 * parts * rows * panels * lanes * size <= target.shared_bytes
            )
            if fits and most > 1:
                yield cls(rows, lanes, min(most, 1 << bound.bit_length() - 1, LONGEST_SPAN))

    def cost(self, problem: Problem) -> float:
        times, _, batch, hidden = problem.shape
        units = math.ceil(hidden / self.lanes) * self.lanes
        return _time(problem, self.rows, math.ceil(batch / self.rows), units, math.ceil((times - 1) / self.span))

    def build(self, spec: KernelSpec) -> Elements:
        # AMD's compiler would unroll the loop over the weights, load all before the loop over time, and spill them.
        result, spec = spec.step.result, spec._replace(target=replace(spec.target, unrolls=False))
        steps, batch, _ = result.inputs[2].shape
        elements = Elements(spec, ceil_div(batch, self.rows), self.lanes, waves=ceil_div(steps, self.span))
        k, start = elements.k, elements.k.wave * self.span
        kernel = (_Emitter if _reads_state_from_result(spec.target, result) else _SharedMemoryEmitter)(
            spec, elements, k.group, self.rows
        )
        with k.loop(kernel.panels) as panel:
            kernel.start(start, panel * self.lanes + k.lane)
        counter = k.cell(k.index(0))
        with k.do_while(self.span, uniform=True) as again:
            step = k.symbol(counter.get(), self.span, varying=False)
            time = k.assume_below(start + step, steps)
            for substep in _substeps(result):
                kernel.synchronize()
                with k.loop(kernel.panels) as number:
                    # Odd steps go backwards, and so begin with the weights that are still in the cache.
                    panel = k.assume_below(number + step % 2 * (kernel.panels - 1 - 2 * number), kernel.panels)
                    kernel.advance(substep, time, panel * self.lanes + k.lane)
            counter.set(following := k.index(step + 1))
            again((following < self.span) & (k.index(time + 1) < k.index(steps)))
        return elements


class _Emitter:
    """Emits what both kernels do for the `rows` sequences of one `tile` of the batch.

    It reads the state from the result.
    """

    def __init__(self, spec: KernelSpec, elements: Elements, tile: Size, rows: int) -> None:
        result = spec.step.result
        assert isinstance(result.primitive, Recurrence)
        self._elements, self._k, self._layout = elements, elements.k, spec.layouts[result]
        self._primitive, (self._weights, self._first, *self._series) = result.primitive, result.inputs
        self._hidden, self._state = int(self._weights.shape[2]), self._primitive.substeps[-1].parts.keys()
        self._batch, self._sequences = result.shape[2], [tile * rows + row for row in range(rows)]
        self._clamped = [self._k.clamp(sequence, self._batch) for sequence in self._sequences]
        self.panels = math.ceil(self._hidden / self._k.lanes)

    def start(self, time: Size, unit: Size) -> None:
        """Makes ready for a dispatch that begins at `time`. At time 0, that stores the first state in the result."""
        with self._k.when(self._k.inside((time, 1))):
            places = product(range(len(self._primitive.parts)), range(len(self._sequences)))
            self._store(0, unit, {(part, row): self._initial(part, row, unit) for part, row in places})

    def synchronize(self) -> None:
        """Orders the stores of a workgroup that is one CPU vector before its later loads."""
        words = Scope.Subgroup, Scope.Subgroup, ACQUIRE_RELEASE_BUFFERS
        self._k.statement(Op.ControlBarrier, *map(self._k.module.word, words))

    def advance(self, substep: Substep, time: Size, unit: Size) -> Parts:
        """Emits one substep of one unit, and stores it in the result."""
        read, primitive = self._elements.read, self._primitive
        sums, new = self._multiply(substep, time, unit), Parts()
        known = [
            *self._state,
            *(x for other in primitive.substeps[: primitive.substeps.index(substep)] for x in other.parts),
        ]
        for row, sequence in enumerate(self._clamped):
            given = {total: sums[gate, row] for gate, total in substep.sums.items()}
            given |= {primitive.parts[part]: self._newest(time, part, row, unit) for part in known}
            for argument, x in zip(primitive.series, self._series, strict=True):
                given[argument] = read(x, (time, sequence, unit), {}, exists=True)
            new |= {(part, row): read(value, (), given) for part, value in substep.parts.items()}
        self._store(time + 1, unit, new)
        return new

    def _initial(self, part: int, row: int, unit: Size) -> Var:
        if part not in self._state:
            return self._k.constant(0, self._first.dtype)
        return self._elements.read(self._first, (part, self._clamped[row], unit), {})

    def _newest(self, time: Size, part: int, row: int, unit: Size) -> Var:
        """Loads the state as the step at `time` finds it, or another part as that step has set it."""
        return self._load(time + (part not in self._state), part, row, unit)

    def _load(self, entry: Size, part: int, row: int, unit: Size) -> Var:
        position = self._layout.position((entry, part, self._clamped[row], unit))
        return self._elements.tensors.load(0, position, exists=True)

    def _store(self, entry: Size, unit: Size, parts: Parts) -> None:
        stores = [
            (
                self._layout.position((entry, part, self._sequences[row], unit)),
                value,
                self._k.inside((unit, self._hidden), (self._sequences[row], self._batch)),
            )
            for (part, row), value in sorted(parts.items(), key=lambda item: item[0][::-1])
        ]
        self._elements.tensors.store(stores, padded=False)

    def _multiply(self, substep: Substep, time: Size, unit: Size) -> dict[tuple[int, int], Var]:
        """Returns the substep's source times each gate's weights, by gate and row."""
        k, target, gates, rows = self._k, self._k.target, list(substep.sums), range(len(self._sequences))
        cells = {(gate, row): k.cell(k.constant(0, self._first.dtype)) for gate in gates for row in rows}
        # A CPU has registers for only some of the sums at once, and LLVM is slow to compile many gates' loads in turn.
        # Where the sums are few, each has several parts, so that a multiply-add need not wait for the one before it.
        at_once = min(len(rows), 2) if target.subgroup_is_simd else len(gates)
        ways = 8 // (at_once * len(rows)) if target.subgroup_is_simd else 1

        def source(row: int, index: Size) -> Var:
            """Where a broadcast load is slow, the lanes load neighbouring elements, and shuffles broadcast those."""
            if not target.subgroup_is_simd or target.uniform_pointers or self._first.dtype.itemsize > 4:
                return self._newest(time, substep.source, row, index)
            lane = int(index % k.lanes)
            return from_lane(self._newest(time, substep.source, row, index - lane + k.lane), lane)

        def accumulate(indices: Sequence[Size]) -> None:
            for first in range(0, len(gates), at_once):
                parts = {(gate, row, 0): cells[gate, row].get() for gate in gates[first:][:at_once] for row in rows}
                keys = [key[:2] for key in parts]
                for number, index in enumerate(indices):
                    for gate, row in keys:
                        a, b = source(row, index), self._weight(gate, index, unit)
                        total = parts.get(key := (gate, row, number % ways))
                        parts[key] = a.call(Glsl.Fma, b, total) if total else a * b
                for gate, row in keys:
                    others = (parts[gate, row, way] for way in range(1, min(ways, len(indices))))
                    cells[gate, row].set(sum(others, parts[gate, row, 0]))

        unroll = _unroll_factor(target, self._hidden, len(rows))
        if self._hidden >= unroll:
            with k.loop(self._hidden // unroll) as iteration:
                accumulate([iteration * unroll + i for i in range(unroll)])
        accumulate(range(self._hidden - self._hidden % unroll, self._hidden))
        return {key: cell.get() for key, cell in cells.items()}

    def _weight(self, gate: int, index: Size, unit: Size) -> Var:
        place = gate, index, unit
        return self._k.once(("weight", place), lambda: self._elements.read(self._weights, place, {}, exists=True))


class _SharedMemoryEmitter(_Emitter):
    """An emitter that also keeps the state in shared memory, and reads it from there.

    Even and odd entries have their own copies, so that a substep overwrites nothing that other lanes still read.
    """

    def __init__(self, spec: KernelSpec, elements: Elements, tile: Size, rows: int) -> None:
        super().__init__(spec, elements, tile, rows)
        self._copies = dense((2, len(self._primitive.parts), rows, self.panels * self._k.lanes))
        self._shared = Shared(self._k, self._first.dtype, int(self._copies.count))

    def start(self, time: Size, unit: Size) -> None:
        super().start(time, unit)
        is_first = self._k.index(time).equals(0)
        for part, row in product(self._state, range(len(self._sequences))):
            value = is_first.select(self._initial(part, row, unit), self._load(time, part, row, unit))
            self._shared[self._copies.position((time % 2, part, row, unit))] = [value]

    def synchronize(self) -> None:
        barrier(self._k, Scope.Subgroup if self._k.lanes == self._k.subgroup else Scope.Workgroup)

    def advance(self, substep: Substep, time: Size, unit: Size) -> Parts:
        for (part, row), value in (new := super().advance(substep, time, unit)).items():
            self._shared[self._copies.position(((time + 1) % 2, part, row, unit))] = [value]
        return new

    def _newest(self, time: Size, part: int, row: int, unit: Size) -> Var:
        position = self._copies.position(((time + (part not in self._state)) % 2, part, row, unit))
        return self._k.once((self._shared, position), lambda: self._shared[position][0])


def _substeps(recurrence: Value) -> tuple[Substep, ...]:
    assert isinstance(recurrence.primitive, Recurrence)
    return recurrence.primitive.substeps


def _reads_state_from_result(target: Target, recurrence: Value) -> bool:
    """Whether the state is faster to read from the result. Lavapipe bounds-checks shared memory, but no address."""
    return target.uniform_pointers and recurrence.dtype == F32


def _unroll_factor(target: Target, hidden: int, rows: int) -> int:
    """Returns how many terms of each sum one iteration takes.

    On lavapipe an iteration costs as much as dozens of terms.
    """
    if target.uniform_pointers:
        return max(hidden // max(math.ceil(hidden / (64 if rows == 1 else 32)), 1), 1)
    return max(target.subgroup, 8) if target.subgroup_is_simd else 8


def _time(problem: Problem, rows: int, groups: int, units: int, dispatches: int) -> float:
    """Estimates the busiest core's time in multiply-adds, if each of `groups` workgroups has so many `units`.

    Loading a weight from the cache takes as long as several multiply-adds, and the rows share that.
    """
    target, (times, _, _, hidden), gates = problem.target, problem.shape, int(problem.core.inputs[0].shape[0])
    cores = CPU_CORES if target.subgroup_is_simd else target.cores
    units = max(math.ceil(groups / cores) * units, 0 if target.subgroup_is_simd else BUSY_LANES)
    loads = (times - 1) * gates * hidden * units
    return loads * (rows + target.machine_balance / 4) + dispatches * target.dispatch_cost / cores
