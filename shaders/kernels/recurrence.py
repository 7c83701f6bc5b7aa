"""The kernels for a recurrence. A lane advances one unit of a few sequences, and keeps their gates' sums in registers.

                      units ─▶
                  +-----------+-----------+--       A time step needs all units of the one before it. So either one
    each gate's   | 0 1 2 3 … | 0 1 2 3 … |         workgroup takes all panels of its sequences in turn, keeps their
      weights     | 0 1 2 3 … | 0 1 2 3 … |         state in shared memory, and loops over time (`PersistentRecurrence`).
                  +-----------+-----------+--       Or each panel has its own workgroup, and each turn its own dispatch
    `rows` states     a panel                       (`SteppedRecurrence`), which is faster for a large state.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from lahar.graphs.ir.layout import dense
from lahar.graphs.ir.recurrence import Recurrence, Turn
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.graphs.ir.target import Target
from lahar.graphs.passes.lowering.recurrence import panel_width
from lahar.shaders.codegen.elements import Elements, KernelSpec, unravel
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.spirv.assembler import Glsl, Scope
from lahar.shaders.spirv.language import Var
from lahar.shaders.spirv.workgroup import Shared, barrier, from_lane

ROWS = 1, 2, 4
"""How many sequences may share each weight that is loaded."""

BUSY_LANES = 256
"""It takes about so many to keep one core of a GPU loading at its full speed."""

CPU_CORES = 2
"""How many a software driver is taken to have. It does not tell, and few sequences can use few cores."""

LONGEST_LOOP = 200_000
"""The most iterations in one dispatch. That is well inside a GPU's watchdog, and some tens of milliseconds on a CPU."""

Reader = Callable[[int, int, Size], Var]
"""Gives the newest value of a part, for one of the workgroup's sequences and a unit."""


@dataclass(frozen=True)
class SteppedRecurrence(KernelConfig):
    name = "stepped_recurrence"
    primitives = (Recurrence,)

    rows: int

    @classmethod
    def variants(cls, problem: Problem) -> Iterator[Self]:
        return map(cls, ROWS)

    def cost(self, problem: Problem) -> float:
        (steps, _, batch, hidden), lanes = problem.shape, panel_width(problem.target)
        groups = math.ceil(batch / self.rows) * math.ceil(hidden / lanes)
        return _time(problem, self.rows, groups, lanes, steps * len(_recurrence(problem.core.primitive).turns))

    def build(self, spec: KernelSpec) -> Elements:
        result, lanes = spec.step.result, panel_width(spec.target)
        turns, (steps, _, batch, _) = _recurrence(result.primitive).turns, result.shape
        grid = dense((ceil_div(result.inputs[0].shape[2], lanes), ceil_div(batch, self.rows)))
        elements = Elements(spec, grid.count, lanes, waves=steps * len(turns))
        k, time = elements.k, elements.k.wave // len(turns)
        panel, tile = map(k.bounded, unravel(k.group, grid), grid.extents)
        cells = _Emitter(spec, elements, tile, self.rows)

        def newest(part: int, row: int, unit: Size) -> Var:
            return cells.before(time, part, row, unit) if part in cells.state else cells.stored(time, part, row, unit)

        for number, turn in enumerate(turns):
            with k.when(k.inside((k.wave % len(turns) - number, 1)) if len(turns) > 1 else None):
                cells.advance(turn, time, panel * lanes + k.lane, newest)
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
        width, turns = panel_width(target), len(_recurrence(problem.core.primitive).turns)
        lanes = width if target.subgroup_is_simd else min(math.ceil(hidden / width) * width, BUSY_LANES, target.lanes)
        panels = max(math.ceil(hidden / max(lanes, 1)), 1)
        iterations = 1 + turns * panels * (1 + hidden // _unroll_factor(target))
        spans = (
            (target.loop_iterations or LONGEST_LOOP) // (iterations + panels),
            # What one dispatch touches of a tensor should fit one binding.
            target.binding_bytes // max(2 * size * batch * hidden * max(parts, len(problem.core.inputs)), 1),
        )
        for rows in ROWS:
            if lanes and 2 * parts * rows * panels * lanes * size <= target.shared_bytes and min(spans) > 1:
                yield cls(rows, lanes, 1 << min(*spans, 1024).bit_length() - 1)

    def cost(self, problem: Problem) -> float:
        steps, _, batch, hidden = problem.shape
        units = math.ceil(hidden / self.lanes) * self.lanes
        return _time(problem, self.rows, math.ceil(batch / self.rows), units, math.ceil(steps / self.span))

    def build(self, spec: KernelSpec) -> Elements:
        result = spec.step.result
        steps, parts, batch, _ = result.shape
        elements = Elements(spec, ceil_div(batch, self.rows), self.lanes, waves=ceil_div(steps, self.span))
        k, start = elements.k, elements.k.wave * self.span
        cells = _Emitter(spec, elements, k.group, self.rows)
        panels = math.ceil(cells.hidden / self.lanes)
        scope = Scope.Subgroup if self.lanes == k.subgroup else Scope.Workgroup

        # Even and odd time steps have their own copies, so that a turn overwrites nothing that other lanes still read.
        copies = dense((2, parts, self.rows, panels * self.lanes))
        shared, counter = Shared(k, result.dtype, int(copies.count)), k.cell(k.index(0))
        with k.loop(panels) as panel:
            unit = panel * self.lanes + k.lane
            for part in cells.state:
                for row in range(self.rows):
                    shared[copies.position((1, part, row, unit))] = [cells.before(start, part, row, unit)]

        with k.repeat(self.span) as again:
            step = k.name(counter.get(), self.span, varying=False)
            time = k.bounded(start + step, steps)

            def newest(part: int, row: int, unit: Size) -> Var:
                position = copies.position(((step + (part in cells.state)) % 2, part, row, unit))
                return k.once((shared, position), lambda: shared[position][0])

            for turn in _recurrence(result.primitive).turns:
                barrier(k, scope)
                with k.loop(panels) as panel:
                    unit = panel * self.lanes + k.lane
                    for (part, row), value in cells.advance(turn, time, unit, newest).items():
                        shared[copies.position((step % 2, part, row, unit))] = [value]
            counter.set(following := k.index(step + 1))
            again((following < self.span) & (k.index(time + 1) < k.index(steps)))
        return elements


class _Emitter:
    """What both kernels do for the `rows` sequences of one `tile` of the batch."""

    def __init__(self, spec: KernelSpec, elements: Elements, tile: Size, rows: int) -> None:
        result = spec.step.result
        self._elements, self._k, self._layout = elements, elements.k, spec.layouts[result]
        self._primitive, (self._weights, self._first, *self._series) = _recurrence(result.primitive), result.inputs
        self.hidden, self.state = int(self._weights.shape[2]), self._primitive.turns[-1].parts.keys()
        self._batch, self._sequences = result.shape[2], [tile * rows + row for row in range(rows)]
        self._clamped = [self._k.clamp(sequence, self._batch) for sequence in self._sequences]

    def stored(self, time: Size, part: int, row: int, unit: Size) -> Var:
        """What an earlier dispatch left in the result."""
        return self._elements.tensors.load(0, self._layout.position((time, part, self._clamped[row], unit)))

    def before(self, time: Size, part: int, row: int, unit: Size) -> Var:
        """A part of the state that a time step starts from."""
        first = self._elements.read(self._first, (part, self._clamped[row], unit), {})
        return first if time == 0 else self._k.index(time).equals(0).select(first, self.stored(time - 1, part, row, unit))

    def advance(self, turn: Turn, time: Size, unit: Size, newest: Reader) -> dict[tuple[int, int], Var]:
        """Emits one turn of one unit, and stores it in the result. Gives the new values, by part and row."""
        k, read, primitive = self._k, self._elements.read, self._primitive
        sums, new = self._multiply(turn, unit, newest), {}
        known = [*self.state, *(x for other in primitive.turns[: primitive.turns.index(turn)] for x in other.parts)]
        for row, sequence in enumerate(self._clamped):
            given = {total: sums[gate, row] for gate, total in turn.sums.items()}
            given |= {primitive.parts[part]: newest(part, row, unit) for part in known}
            for argument, x in zip(primitive.series, self._series, strict=True):
                given[argument] = read(x, (time, sequence, unit), {})
            new |= {(part, row): read(value, (), given) for part, value in turn.parts.items()}
        stores = [
            (
                self._layout.position((time, part, self._sequences[row], unit)),
                value,
                k.inside((unit, self.hidden), (self._sequences[row], self._batch)),
            )
            for (part, row), value in new.items()
        ]
        self._elements.tensors.store(stores, padded=False)
        return new

    def _multiply(self, turn: Turn, unit: Size, newest: Reader) -> dict[tuple[int, int], Var]:
        """The source times each gate's weights, by gate and row."""
        k, target, gates, rows = self._k, self._k.target, list(turn.sums), range(len(self._sequences))
        cells = {(gate, row): k.cell(k.constant(0, self._first.dtype)) for gate in gates for row in rows}
        # A CPU has registers for only some of the sums at once. Where they are few, each has several parts, so that a
        # multiply-add need not wait for the one before it.
        at_once = max(target.simd_accumulators // len(rows), 1) if target.subgroup_is_simd else len(gates)
        at_once = math.ceil(len(gates) / math.ceil(len(gates) / at_once))
        ways = max(8 // (at_once * len(rows)), 1) if target.subgroup_is_simd else 1

        def source(row: int, index: Size) -> Var:
            """Where a broadcast load is slow, the lanes load neighbouring elements, and shuffles broadcast those."""
            if not target.subgroup_is_simd or target.uniform_pointers or self._first.dtype.itemsize > 4:
                return newest(turn.source, row, index)
            return from_lane(newest(turn.source, row, index - index % k.lanes + k.lane), int(index % k.lanes))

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

        unroll = _unroll_factor(target)
        if self.hidden >= unroll:
            with k.loop(self.hidden // unroll) as iteration:
                accumulate([iteration * unroll + i for i in range(unroll)])
        accumulate(range(self.hidden - self.hidden % unroll, self.hidden))
        return {key: cell.get() for key, cell in cells.items()}

    def _weight(self, gate: int, index: Size, unit: Size) -> Var:
        place = gate, index, unit
        return self._k.once(("weight", place), lambda: self._elements.read(self._weights, place, {}, exists=True))


def _recurrence(primitive: object) -> Recurrence:
    assert isinstance(primitive, Recurrence)
    return primitive


def _unroll_factor(target: Target) -> int:
    """How many terms of each sum one iteration takes. Lavapipe spills every sum in each iteration."""
    return 32 if target.uniform_pointers else max(target.subgroup, 8) if target.subgroup_is_simd else 8


def _time(problem: Problem, rows: int, groups: int, units: int, dispatches: int) -> float:
    """The time that the busiest core takes, in its multiply-adds, if each of `groups` workgroups has so many units.

    Loading a weight from the cache takes as long as several multiply-adds, and the rows share that.
    """
    target, (steps, _, _, hidden), gates = problem.target, problem.shape, int(problem.core.inputs[0].shape[0])
    cores = CPU_CORES if target.subgroup_is_simd else target.cores
    units = max(math.ceil(groups / cores) * units, 0 if target.subgroup_is_simd else BUSY_LANES)
    return steps * gates * hidden * units * (rows + target.balance / 4) + dispatches * target.dispatch_cost / cores
