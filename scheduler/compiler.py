"""A model's caches of programs and plans, filled off the trio thread."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import trio

from lahar.graphs.graph import Graph
from lahar.graphs.primitives import Array
from lahar.graphs.program import compile_program
from lahar.graphs.sizes import Sizes
from lahar.graphs.target import Target
from lahar.graphs.trace import Shapes, Trace, trace
from lahar.graphs.values import Value
from lahar.scheduler.plan import Plan, Residents
from lahar.scheduler.planner import Planner
from lahar.scheduler.weights import Bundle, Weights
from lahar.workers.segments import Region

PROGRAMS = 16
PLANS = 128


@dataclass(frozen=True, eq=False)
class _Compiled:
    planner: Planner
    weights: dict[Value, Region]
    bundles: tuple[Bundle, ...]


class Prepared(NamedTuple):
    plan: Plan
    bundles: tuple[Bundle, ...]


class Compiler:
    def __init__(self, graph: Graph, target: Target, weights: Weights, queues: int) -> None:
        self._graph, self._target, self._weights, self._queues = graph, target, weights, queues
        self._programs: list[_Compiled] = []
        """Most recently used first."""
        self._plans: OrderedDict[Hashable, Prepared] = OrderedDict()
        self._pinned: list[str] = []
        """The inputs whose contents some program depends on."""
        self._lock = trio.Lock()
        self._closed = False

    def key(self, shapes: Shapes, arrays: Mapping[str, Array]) -> Hashable:
        """Equal for feeds that one program serves at the same sizes. Keys change form as programs are added."""
        return *shapes.values(), *(arrays[name].tobytes() if name in arrays else None for name in self._pinned)

    async def prepare(self, shapes: Shapes, arrays: Mapping[str, Array], residents: Residents) -> Prepared:
        if (key := (self.key(shapes, arrays), residents)) not in self._plans:
            async with self._lock:
                if (key := (self.key(shapes, arrays), residents)) not in self._plans:
                    compiled, sizes = await self._program(shapes, arrays)
                    plan = await trio.to_thread.run_sync(compiled.planner.plan, sizes, compiled.weights, residents)
                    prepared = Prepared(plan, compiled.bundles)
                    if not self._closed:
                        self._plans[self.key(shapes, arrays), residents] = prepared
                    if len(self._plans) > PLANS:
                        self._plans.popitem(last=False)
                    return prepared
        self._plans.move_to_end(key)
        return self._plans[key]

    async def trace(self, shapes: Shapes, arrays: Mapping[str, Array]) -> Trace:
        async with self._lock:
            return (await self._program(shapes, arrays))[0].planner.program.trace

    def close(self) -> None:
        self._closed = True
        self._keep(0)

    async def _program(self, shapes: Shapes, arrays: Mapping[str, Array]) -> tuple[_Compiled, Sizes]:
        for compiled in self._programs:
            if sizes := compiled.planner.program.bind(shapes, arrays):
                self._programs.remove(compiled)
                break
        else:
            planner, sizes = await trio.to_thread.run_sync(self._compile, shapes, arrays)
            places = self._weights.place(planner, planner.program.weights)
            regions = {value: region for value, (_, region) in places.items()}
            compiled = _Compiled(planner, regions, tuple(dict.fromkeys(bundle for bundle, _ in places.values())))
            self._pinned += [name for name in planner.program.trace.pinned if name not in self._pinned]
        self._programs.insert(0, compiled)
        self._keep(0 if self._closed else PROGRAMS)
        return compiled, sizes

    def _compile(self, shapes: Shapes, arrays: Mapping[str, Array]) -> tuple[Planner, Sizes]:
        program = compile_program(trace(self._graph, shapes, arrays), self._target)
        sizes = program.bind(shapes, arrays)
        assert sizes, "a program holds for the feeds that it was traced with"
        return Planner(self._graph, program, self._target, self._queues), sizes

    def _keep(self, count: int) -> None:
        while len(self._programs) > count:
            compiled = self._programs.pop()
            for key in [key for key, prepared in self._plans.items() if prepared.bundles is compiled.bundles]:
                del self._plans[key]
            self._weights.store.dispose_after_layer(compiled.planner)
