"""A model's caches of programs and plans, filled off the trio thread."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import trio

from lahar.graphs.program import compile_program
from lahar.graphs.sizes import Sizes
from lahar.graphs.stages import Stage
from lahar.graphs.target import Target
from lahar.graphs.trace import Trace, trace
from lahar.graphs.values import Value
from lahar.scheduler.feeds import Feeds
from lahar.scheduler.journal import Journal
from lahar.scheduler.plan import Plan, Residents
from lahar.scheduler.planner import Planner
from lahar.scheduler.weights import Bundle, Weights
from lahar.workers.segments import Region

PROGRAMS_FOR_A_STAGE = 16
PROGRAMS = 256
PLANS = 128


@dataclass(frozen=True, eq=False)
class _Compiled:
    stage: Stage
    planner: Planner
    weights: dict[Value, Region]
    bundles: tuple[Bundle, ...]


class Prepared(NamedTuple):
    plan: Plan
    trace: Trace
    sizes: Sizes
    bundles: tuple[Bundle, ...]
    planner: Planner


class Compiler:
    def __init__(self, target: Target, weights: Weights, queues: int, journal: Journal) -> None:
        self._target, self._weights, self._queues, self._journal = target, weights, queues, journal
        self._programs: list[_Compiled] = []
        """Most recently used first."""
        self._plans: OrderedDict[Hashable, Prepared] = OrderedDict()
        self._pinned: WeakKeyDictionary[Stage, list[str]] = WeakKeyDictionary()
        """The inputs whose contents some program depends on."""
        self._lock = trio.Lock()
        self._closed = False

    def key(self, stage: Stage, feeds: Feeds) -> Hashable:
        """Equal for feeds that one program serves at the same sizes. Keys change form as programs are added."""
        pinned = (
            feeds.arrays[name].tobytes() if name in feeds.arrays else None for name in self._pinned.get(stage, ())
        )
        return stage, *feeds.shapes.values(), *pinned

    async def prepare(self, stage: Stage, feeds: Feeds, residents: Residents) -> Prepared:
        if (key := (self.key(stage, feeds), residents)) not in self._plans:
            async with self._lock:
                if (key := (self.key(stage, feeds), residents)) not in self._plans:
                    compiled, sizes = await self._program(stage, feeds)
                    with self._journal.during("planning"):
                        plan = await trio.to_thread.run_sync(compiled.planner.plan, sizes, compiled.weights, residents)
                    prepared = Prepared(plan, compiled.planner.program.trace, sizes, compiled.bundles, compiled.planner)
                    if not self._closed:
                        self._plans[self.key(stage, feeds), residents] = prepared
                    if len(self._plans) > PLANS:
                        self._plans.popitem(last=False)
                    return prepared
        self._plans.move_to_end(key)
        return self._plans[key]

    async def trace(self, stage: Stage, feeds: Feeds) -> Trace:
        async with self._lock:
            return (await self._program(stage, feeds))[0].planner.program.trace

    def close(self) -> None:
        self._closed = True
        self._forget(self._programs)

    async def _program(self, stage: Stage, feeds: Feeds) -> tuple[_Compiled, Sizes]:
        for compiled in self._programs:
            if compiled.stage is stage and (sizes := compiled.planner.program.bind(feeds.shapes, feeds.arrays)):
                self._programs.remove(compiled)
                break
        else:
            with self._journal.during("compiling"):
                planner, sizes = await trio.to_thread.run_sync(self._compile, stage, feeds)
            places = self._weights.place(planner, planner.program.weights)
            regions = {value: region for value, (_, region) in places.items()}
            compiled = _Compiled(stage, planner, regions, tuple(dict.fromkeys(bundle for bundle, _ in places.values())))
            self._pinned[stage] = list(dict.fromkeys([*self._pinned.get(stage, ()), *planner.program.trace.pinned]))
        self._programs.insert(0, compiled)
        self._forget([other for other in self._programs if other.stage is stage][PROGRAMS_FOR_A_STAGE:])
        self._forget(self._programs[0 if self._closed else PROGRAMS :])
        return compiled, sizes

    def _compile(self, stage: Stage, feeds: Feeds) -> tuple[Planner, Sizes]:
        dtypes = {name: x.dtype for group in (feeds.arrays, feeds.tensors) for name, x in group.items()}
        program = compile_program(trace(stage, feeds.shapes, feeds.arrays, dtypes, self._target), self._target)
        sizes = program.bind(feeds.shapes, feeds.arrays)
        assert sizes, "a program holds for the feeds that it was traced with"
        return Planner(stage, program, self._target, self._queues), sizes

    def _forget(self, programs: list[_Compiled]) -> None:
        for compiled in list(programs):
            self._programs.remove(compiled)
            for key in [
                key for key, prepared in self._plans.items() if prepared.trace is compiled.planner.program.trace
            ]:
                del self._plans[key]
            self._weights.store.dispose_after_layer(compiled.planner)
