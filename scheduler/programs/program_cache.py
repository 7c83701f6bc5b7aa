"""All that compiling a graph has found, on disk, so that a later process need not even import the compiler.

    a mark          that the graph has passed its check at load
    first states    what a state starts as, for the feeds that pass some guards
    programs        in three parts: the guards; the rest of the outline; the values, steps and schedule
    plans           with their kernels, for one program, bucket and placing of its weights

Keys cover the graph's fingerprint, the target and Lahar's source. Where guards decide, a key has several entries.
A part of a program is unpacked only when it is needed. Layers and arrays in an entry are references to the graph's own.
A parameter counts only by its type and shape, so a program's assumptions are checked against the reader's parameters.
"""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from itertools import count
from typing import TypeVar

import msgpack

from lahar.graphs.cache import disk, versioned
from lahar.graphs.cache.fingerprints import Fingerprint, is_worth_caching
from lahar.graphs.cache.objects import Reader, Writer
from lahar.graphs.cache.unpacking import unpack
from lahar.graphs.collector import collecting_seldom
from lahar.graphs.ir.assumptions import Assumption
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.layers import CONTAINERS, Layer, LayerGraph, TensorType
from lahar.graphs.ir.layout import Layout
from lahar.graphs.ir.primitives import Epoch, Primitive, Walk
from lahar.graphs.ir.recurrence import Substep
from lahar.graphs.ir.sizes import Guard, Sizes
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value
from lahar.graphs.tracing.carry import Carried
from lahar.graphs.tracing.first_state import FirstState
from lahar.graphs.tracing.stages import Cut, LoopBody, Stage
from lahar.graphs.tracing.traces import Pooling, Stacking, Trace
from lahar.scheduler.planning.arena import Lifetime
from lahar.scheduler.planning.buckets import Footprint
from lahar.scheduler.planning.plan import DetailedPlan, ExecutionPlan, Phase, Port
from lahar.scheduler.planning.schedule import Schedule
from lahar.scheduler.programs.outline import LazyProgram, Outline, ScheduledProgram
from lahar.scheduler.programs.plan_writer import PlanWriter
from lahar.shaders.kernel import Access, Kernel, Slot, Window
from lahar.workers.commands import Dispatch, Region, Segment, Transfer

T = TypeVar("T")

ENTRIES_PER_KEY = 8
"""How many entries with different guards one key may have."""

_IN_PROGRAMS = (
    *(Assumption, LoopBody, Carried, Cut, FirstState, Footprint, Guard, Layer, Layout, Lifetime, Outline, Pooling),
    *(Schedule, Stacking, Stage, Step, TensorType, Substep, Trace, Value, Walk, *CONTAINERS.values()),
)
_IN_PLANS = Access, Dispatch, ExecutionPlan, Kernel, Phase, Port, Region, Segment, Slot, Transfer, Window


class ProgramCache:
    """One graph's entries on disk. If the graph is too small to be worth any, nothing is found and nothing is kept."""

    def __init__(self, graph: LayerGraph) -> None:
        """This reads the graph's weights, unless their digests are known."""
        self._fingerprint = Fingerprint(graph) if versioned.is_on() and is_worth_caching(graph) else None
        self._parts = self._fingerprint.parts if self._fingerprint else []
        self.unsaved: deque[Callable[[], None]] = deque()
        """Functions that each write one entry. Writing takes a good part of compiling's time, so it waits for the run.
        """
        self.plans = PlanWriter()
        self._writing = threading.Lock()
        """Keeps two entries of one key from both taking its first free number."""

    @property
    def is_on(self) -> bool:
        return self._fingerprint is not None

    @property
    def keeps_weights(self) -> bool:
        """Whether packed weights may be cached on disk.

        They may not if the graph's arrays can be edited, since a small constant's key has its contents as they were at
        tracing.
        """
        return self._fingerprint is not None and not self._fingerprint.editable

    def key(self, *settings: object, stage: Stage | None = None) -> str | None:
        """Returns an entry's key, or None with no cache. `settings` are all that decides it, beside graph and stage."""
        if not self._fingerprint:
            return None
        return repr([self._fingerprint.key, settings, stage and disk.digest(Writer(self._parts).write(stage))])

    def is_marked(self, key: str) -> bool:
        return versioned.read("programs", key) is not None

    def mark(self, key: str) -> None:
        versioned.keep("programs", key, b"")

    def first_states(self, key: str) -> Iterator[FirstState]:
        return self._entries(key, lambda data: Reader(self._parts).read(data, _classes()))

    def keep_first_state(self, key: str, first: FirstState) -> None:
        self.unsaved.append(partial(self._write, key, [first]))

    def program(
        self, key: str, shapes: Shapes, arrays: Mapping[str, Array], epoch: Epoch
    ) -> tuple[Outline, LazyProgram] | None:
        """Returns the first program under this key whose guards and assumptions hold, if there is one."""

        def parse(guards: bytes, rest: bytes, details: bytes) -> tuple[Outline, LazyProgram] | None:
            if (reader := Reader(self._parts)).read(guards, _classes()).bind(shapes, arrays):
                return reader.read(rest, _classes()), LazyProgram(partial(_read_details, reader, details))
            return None

        for outline, program in self._entries(key, parse):
            if outline.assumptions:
                # An assumption names a function of some operator or pass, which registers it on import.
                import_module("lahar.scheduler.programs.building")
            if all(x.holds(epoch) for x in outline.assumptions):
                return outline, program
        return None

    def keep_program(self, key: str, outline: Outline, details: ScheduledProgram) -> None:
        self.unsaved.append(partial(self._write, key, [outline.guarded, outline, details]))

    @collecting_seldom()
    def plan(self, key: str, sizes: Sizes) -> ExecutionPlan | None:
        """Returns the plan under this key, if there is one. `sizes` has the program's symbols, which plans refer to."""
        return versioned.load("plans", key, lambda data: Reader(list(sizes.values)).read(data, _IN_PLANS))

    def keep_plan(self, key: str, sizes: Sizes, plan: DetailedPlan) -> None:
        self.plans.add(key, sizes, plan.without_details())

    @disk.optional_write()
    def _write(self, key: str, parts: Sequence[object]) -> None:
        if self._fingerprint and self._fingerprint.holds():
            entry = msgpack.packb(list(map(Writer(self._parts).write, parts)))
            with self._writing:
                free = next(n for n in count() if n == ENTRIES_PER_KEY or not versioned.has("programs", f"{key} {n}"))
                versioned.keep(
                    "programs", f"{key} {free if free < ENTRIES_PER_KEY else secrets.randbelow(ENTRIES_PER_KEY)}", entry
                )

    def _entries(self, key: str, parse: Callable[..., T | None]) -> Iterator[T]:
        """Yields what `parse` makes of the parts of each entry, unless that is None."""
        for number in range(ENTRIES_PER_KEY):
            if found := versioned.load("programs", f"{key} {number}", lambda data: parse(*unpack(data))):
                yield found


@collecting_seldom()
def _read_details(reader: Reader, data: bytes) -> ScheduledProgram:
    from lahar.graphs.passes.program import Program

    found: ScheduledProgram = reader.read(data, [Program, *_classes()])
    return found


def _classes() -> Iterable[type]:
    return [*_IN_PROGRAMS, *_subclasses(Primitive)]


def _subclasses(kind: type[Primitive]) -> Iterable[type]:
    return [kind, *(below for child in kind.__subclasses__() for below in _subclasses(child))]
