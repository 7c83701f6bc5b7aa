"""An executable's caches of programs and plans. They are filled in a thread, one entry at a time."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import trio

from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.ir.constants import recording_assumptions
from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.layers import LayerGraph
from lahar.graphs.ir.primitives import Epoch, recording_reads
from lahar.graphs.ir.sizes import Sizes, traced_value
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.program import Program, compile_program
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from lahar.graphs.tracing.traces import Trace
from lahar.scheduler.memory.budget import Budget
from lahar.scheduler.memory.weights import Bundle, Claim, ModelWeights
from lahar.scheduler.planning.buckets import Ranges, exactly
from lahar.scheduler.planning.placement import DeviceBindings, TensorTooLargeError
from lahar.scheduler.planning.plan import ExecutionPlan
from lahar.scheduler.planning.planner import Planner
from lahar.scheduler.planning.streaming import with_streamed
from lahar.scheduler.progress import Progress
from lahar.scheduler.runtime.assumptions import CheckedAssumptions
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.runtime.program_cache import ProgramCache
from lahar.shaders.kernel import Kernel, NeedsExactSizes
from lahar.shaders.launch import on_built
from lahar.workers.backend import Backend
from lahar.workers.eager import in_task
from lahar.workers.eviction import PER_STAGE, surplus

PROGRAMS_FOR_A_STAGE = 16
PROGRAMS = 256
PLANS = 128

MOST_PINNED = 3
"""An input that sets a shape gets a program for each of so many values. After that, it counts as varying."""


@dataclass(eq=False)
class _Compiled:
    stage: Stage
    dtypes: dict[str, DType]
    """Of the inputs for which the stage declares none."""
    unstreamed: Planner
    planner: Planner
    """The one in use, which differs if weights are streamed."""
    keys: dict[Value, bytes]
    """What the device's store knows each weight by."""
    assumptions: CheckedAssumptions
    claim: Claim | None = None
    """Where the weights are placed, as all its plans assume."""


class Prepared(NamedTuple):
    """A plan for some feeds, with their exact sizes, what the plan was made from, and the weights that it needs."""

    plan: ExecutionPlan
    trace: Trace
    sizes: Sizes
    bundles: tuple[Bundle, ...]
    planner: Planner


@dataclass(eq=False)
class _Known:
    """What has been learnt of one stage."""

    depth: int = 0
    """How many cuts lie before it."""
    programs: list[_Compiled] = field(default_factory=list)
    pinned: dict[str, set[bytes]] = field(default_factory=dict)
    """The inputs whose contents some program depends on, and the contents that have been traced."""
    varying: set[str] = field(default_factory=set)
    """The inputs that the tracer may no longer look into."""


class Compiler:
    def __init__(
        self,
        graph: LayerGraph,
        backend: Backend,
        target: Target,
        weights: ModelWeights,
        queues: int,
        progress: Progress,
        budget: Budget,
    ) -> None:
        self._backend, self.target, self._weights = backend, target, weights
        self._queues, self._progress, self._budget = queues, progress, budget
        self.on_disk = ProgramCache(graph, (target, queues))
        self._programs: list[_Compiled] = []
        self._plans: dict[tuple[_Compiled, Ranges, DeviceBindings], ExecutionPlan | None] = {}
        """None for a bucket that passes a limit of the device's. Its runs get plans for their exact sizes."""
        self._known: WeakKeyDictionary[Stage, _Known] = WeakKeyDictionary()
        self._stages: WeakValueDictionary[Hashable, Stage] = WeakValueDictionary()
        """One of each kind of later stage, so that the programs which lead to it share its programs."""
        self._depth, self._lock = 0, trio.Lock()

    def find(
        self, stage: Stage, feeds: Feeds, bindings: DeviceBindings, epoch: Epoch, *, exact: bool = False
    ) -> Prepared | None:
        """As `prepare`, if there is nothing to check, compile or plan."""
        if not (found := self._find_program(stage, feeds)):
            return None
        compiled, sizes = found
        if not ((claim := compiled.claim) and claim.current and compiled.assumptions.are_known_to_hold(epoch)):
            return None
        key = compiled, exactly(sizes) if exact else compiled.planner.buckets.around(sizes), bindings
        if plan := self._plans.get(key):
            return Prepared(plan, compiled.planner.program.trace, sizes, claim.bundles, compiled.planner)
        return self.find(stage, feeds, bindings, epoch, exact=True) if key in self._plans else None

    async def prepare(
        self, stage: Stage, feeds: Feeds, bindings: DeviceBindings, epoch: Epoch, *, exact: bool
    ) -> Prepared:
        """The plan for the feeds' bucket or, with `exact`, for their very sizes."""
        while not (prepared := self.find(stage, feeds, bindings, epoch, exact=exact)):
            await in_task()
            async with self._lock:
                compiled, sizes = await self._program(stage, feeds, epoch)
                self._place(compiled, sizes)
                ranges = exactly(sizes) if exact else compiled.planner.buckets.around(sizes)
                if not await self._plan(compiled, sizes, ranges, bindings):
                    await self._plan(compiled, sizes, exactly(sizes), bindings)
                    exact = True
        return prepared

    async def trace(self, stage: Stage, feeds: Feeds) -> tuple[Trace, Sizes]:
        """The trace that holds for these feeds, and their sizes in it."""
        if not (found := self._find_program(stage, feeds)):
            await in_task()
            found = self._find_program(stage, feeds)  # Another request may have had it compiled meanwhile.
        if not found:
            async with self._lock:
                found = await self._program(stage, feeds, Epoch.current)
        return found[0].planner.program.trace, found[1]

    def is_oversized(self, stage: Stage, feeds: Feeds) -> bool:
        """Whether the program for these feeds, if there is one, has a tensor that is too large to be whole."""
        return bool((found := self._find_program(stage, feeds)) and found[0].planner.program.oversized)

    def clear(self) -> None:
        """For a closed model, whose last run has ended."""
        self._weights.clear()
        self._forget(self._programs)

    def _place(self, compiled: _Compiled, sizes: Sizes) -> None:
        """Places a program's weights, unless they are placed. Its plans are kept if that changes nothing for them."""
        if (old := compiled.claim) and old.current:
            return
        unstreamed = compiled.unstreamed
        arena = unstreamed.peak_bytes(sizes) if self._weights.streams else 0
        new = compiled.claim = self._weights.place(compiled.keys, arena)
        if not new.streamed:
            compiled.planner = unstreamed
        elif not old or new.streamed != old.streamed:
            schedule = with_streamed(unstreamed.schedule, new.streamed, self._weights.window)
            compiled.planner = Planner(compiled.stage, unstreamed.program, schedule, self.target)
            compiled.planner.kernels = unstreamed.kernels
            self._backend.most_cuts = max(self._backend.most_cuts, len(schedule.streamed))
        if old:
            self._weights.forget(old)
            if new.regions != old.regions:
                self._plans = {key: plan for key, plan in self._plans.items() if key[0] is not compiled}

    async def _plan(
        self, compiled: _Compiled, sizes: Sizes, ranges: Ranges, bindings: DeviceBindings
    ) -> ExecutionPlan | None:
        if (key := (compiled, ranges, bindings)) not in self._plans:
            bucket, plan = Bucket(dict(zip(sizes.values, ranges, strict=True))), None
            limits = () if ranges == exactly(sizes) else (NeedsExactSizes, TensorTooLargeError, UnsupportedError)
            with suppress(*limits), self._progress.during("planning", f"{len(compiled.planner.program.steps):,} steps"):
                async with self._backend.precompiling() as offer:
                    plan = await trio.to_thread.run_sync(self._plan_without_spills, compiled, bucket, bindings, offer)
            self._plans[key] = plan
            for old in surplus(self._plans, PLANS + PER_STAGE * self._depth):
                del self._plans[old]
        return self._plans[key]

    def _plan_without_spills(
        self, compiled: _Compiled, bucket: Bucket, bindings: DeviceBindings, offer: Callable[[Kernel], None]
    ) -> ExecutionPlan:
        """A whole plan's kernels are tried at once, so that they compile in parallel. Seldom does one spill."""
        on_built.set(offer)  # Trio gives each call in a thread a context of its own.
        assert compiled.claim
        while True:
            plan = compiled.planner.plan(bucket, compiled.claim.regions, bindings)
            if not compiled.planner.kernels.learn(self._backend.spills):
                return plan

    def _find_program(self, stage: Stage, feeds: Feeds) -> tuple[_Compiled, Sizes] | None:
        dtypes = _undeclared_types(stage, feeds) if stage.untyped else {}
        for compiled in known.programs if (known := self._known.get(stage)) else ():
            guarded = compiled.planner.program.guarded
            if compiled.dtypes == dtypes and (sizes := guarded.bind(feeds.shapes, feeds.arrays)):
                return compiled, sizes
        return None

    async def _program(self, stage: Stage, feeds: Feeds, epoch: Epoch) -> tuple[_Compiled, Sizes]:
        while found := self._find_program(stage, feeds):
            if await found[0].assumptions.hold(epoch):
                return found
            self._forget([x for x in self._programs if x is found[0]])  # Closing the model may have forgotten it.
        known = self._known.setdefault(stage, _Known())
        self._find_varying(stage, known, feeds)
        with self._progress.during("compiling", f"{len(stage.layers):,} layers"):
            planner, sizes = await trio.to_thread.run_sync(self._compile, stage, known, feeds, epoch)
            with trio.CancelScope(shield=True):  # A cancelled run still leaves its program to the next.
                keys = await self._weights.keys(planner.program.weights)
        assumptions = CheckedAssumptions(planner.program.assumptions, epoch)
        compiled = _Compiled(stage, _undeclared_types(stage, feeds), planner, planner, keys, assumptions)
        self._note(compiled, known)
        self._programs.append(compiled)
        known.programs.append(compiled)
        self._forget(surplus(known.programs, PROGRAMS_FOR_A_STAGE))
        self._forget(surplus(self._programs, PROGRAMS + PER_STAGE * self._depth))
        return compiled, sizes

    @collecting_seldom()
    def _compile(self, stage: Stage, known: _Known, feeds: Feeds, epoch: Epoch) -> tuple[Planner, Sizes]:
        dtypes = _undeclared_types(stage, feeds)
        arrays = {name: array for name, array in feeds.arrays.items() if name in stage.inputs}
        key = self.on_disk.key(stage, (list(dtypes.values()), list(arrays), sorted(known.varying)))
        if not (found := key and self.on_disk.find(key, feeds, epoch)):
            from lahar.scheduler.planning.order import schedule  # It imports networkx, which takes long.

            with recording_reads() as read, recording_assumptions(epoch) as assumptions:
                traced = trace(stage, feeds.shapes, arrays, dtypes, self.target, known.varying)
                program = compile_program(traced, self.target, self._budget.limit)
            program = replace(program, assumptions=tuple(assumptions))
            found = program, schedule(program, self._queues)
            if key and not (program.oversized and self._is_past_the_budget(program)):
                self.on_disk.keep(key, *found, read)
        program, order = found
        if cut := program.trace.cut:
            shared = replace(cut, rest=self._stages.setdefault(cut.rest.key, cut.rest))
            program = replace(program, trace=replace(program.trace, cut=shared))
        sizes = program.guarded.bind(feeds.shapes, feeds.arrays)
        assert sizes, "a program holds for the feeds that it was traced with"
        return Planner(stage, program, order, self.target), sizes

    def _is_past_the_budget(self, program: Program) -> bool:
        """Then it may have been left unsharded, and is of no use to a process with a larger budget."""
        sizes = (traced_value(layout.count) * x.dtype.itemsize for x, layout in program.layouts.items())
        return max(sizes) > self._budget.limit

    def _find_varying(self, stage: Stage, known: _Known, feeds: Feeds) -> None:
        """Gives up on the inputs that keep bringing new contents. What was itself read back has no other way in."""
        for name, seen in list(known.pinned.items()):
            fresh = name in feeds.arrays and feeds.arrays[name].tobytes() not in seen
            if fresh and len(seen) >= MOST_PINNED and name not in stage.read_back:
                known.varying.add(name)
                del known.pinned[name]
                self._forget([x for x in known.programs if name in x.planner.program.trace.pinned])

    def _note(self, compiled: _Compiled, known: _Known) -> None:
        for name, contents in compiled.planner.program.trace.pinned.items():
            if len(seen := known.pinned.setdefault(name, set())) < MOST_PINNED:
                seen.add(contents)
        for later in _later_stages([compiled]):
            self._depth = max(self._depth, self._known.setdefault(later, _Known(known.depth + 1)).depth)
        self._backend.most_cuts = max(self._backend.most_cuts, self._depth)

    def _forget(self, programs: list[_Compiled]) -> None:
        """Drops these, and then the programs of the later stages that nothing leads to any more."""
        while doomed := list(programs):
            for compiled in doomed:
                self._programs.remove(compiled)
                self._known[compiled.stage].programs.remove(compiled)
                if compiled.claim:
                    self._weights.forget(compiled.claim)
            self._plans = {key: plan for key, plan in self._plans.items() if key[0] not in doomed}
            orphans = _later_stages(doomed) - _later_stages(self._programs)
            programs = [compiled for compiled in self._programs if compiled.stage in orphans]


def _undeclared_types(stage: Stage, feeds: Feeds) -> dict[str, DType]:
    return {name: (feeds.tensors.get(name) or feeds.arrays[name]).dtype for name in stage.untyped}


def _later_stages(programs: Iterable[_Compiled]) -> set[Stage]:
    cuts = filter(None, (compiled.planner.program.trace.cut for compiled in programs))
    return {stage for cut in cuts for stage in cut.stages}
