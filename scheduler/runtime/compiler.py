"""An executable's caches of programs and plans. They are filled in a thread, one entry at a time."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import trio

from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.primitives import Epoch
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.target import Target
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.traces import Trace
from lahar.scheduler.memory.budget import Budget
from lahar.scheduler.memory.bundles import Bundle
from lahar.scheduler.memory.weights import ModelWeights
from lahar.scheduler.planning.buckets import Ranges, exactly
from lahar.scheduler.planning.plan import DetailedPlan, DeviceBindings, ExecutionPlan, TensorTooLargeError
from lahar.scheduler.programs.compiled import CompiledProgram
from lahar.scheduler.programs.outline import LazyProgram, Outline
from lahar.scheduler.programs.program_cache import ProgramCache
from lahar.scheduler.progress import Progress
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.runtime.jobs import run_concurrently
from lahar.shaders.kernel import NeedsExactSizes
from lahar.workers.backend import Backend
from lahar.workers.eager import ensure_task
from lahar.workers.eviction import PER_STAGE, victims

MOST_PROGRAMS_PER_STAGE = 16
MOST_PROGRAMS = 256
MOST_PLANS = 128

MOST_PINNED = 3
"""An input whose contents set a shape gets a program for each of this many values. After that it counts as varying."""

Upload: TypeAlias = Callable[[Sequence[Bundle]], Awaitable[None]]
"""Uploads a program's weights. It runs while the program's plan is being made."""


class PreparedStage(NamedTuple):
    """All that running a stage takes: its plan, the feeds' exact sizes, its weights, and where the plan came from."""

    plan: ExecutionPlan
    trace: Trace
    sizes: Sizes
    bundles: tuple[Bundle, ...]
    compiled: CompiledProgram


@dataclass(eq=False)
class _StagePrograms:
    """One stage's programs, and what compiling them has shown about its inputs."""

    depth: int = 0
    """How many stages run before this one."""
    programs: list[CompiledProgram] = field(default_factory=list)
    pinned: dict[str, set[bytes]] = field(default_factory=dict)
    """The inputs whose contents some program depends on, and the contents that have been traced."""
    varying: set[str] = field(default_factory=set)
    """The inputs that the tracer may no longer look into."""


class Compiler:
    """Finds or makes the program and the plan for a stage's feeds.

    1. `find` never waits, so a warm run can call it eagerly. Whatever compiles, places weights or plans holds `_lock`.
    2. A cached plan always matches the present placement of its program's weights. Moving those drops the plans.
    3. Both caches are bounded. Dropping a program drops its plans, and the later stages that only it led to.
    """

    def __init__(
        self,
        on_disk: ProgramCache,
        backend: Backend,
        target: Target,
        weights: ModelWeights,
        queues: int,
        progress: Progress,
        budget: Budget,
    ) -> None:
        self._backend, self.target, self._weights = backend, target, weights
        self._queues, self._progress, self._budget = queues, progress, budget
        self.on_disk = on_disk
        self._programs: list[CompiledProgram] = []
        self._plans: dict[tuple[CompiledProgram, Ranges, DeviceBindings], ExecutionPlan | None] = {}
        """The value is None for a bucket that exceeds a device limit. Its runs get plans for their exact sizes."""
        self._known: WeakKeyDictionary[Stage, _StagePrograms] = WeakKeyDictionary()
        self._stages: WeakValueDictionary[Hashable, Stage] = WeakValueDictionary()
        """One object for each distinct later stage, so that the programs which lead to it share its programs."""
        self._depth, self._lock = 0, trio.Lock()

    def find(
        self, stage: Stage, feeds: Feeds, bindings: DeviceBindings, epoch: Epoch, *, exact: bool = False
    ) -> PreparedStage | None:
        """Returns what `prepare` would if that takes no checking, compiling or planning, and otherwise None."""
        if not (found := self._find_program(stage, feeds)):
            return None
        compiled, sizes = found
        if not (
            (placement := compiled.placement) and placement.current and compiled.assumptions.are_known_to_hold(epoch)
        ):
            return None
        key = compiled, exactly(sizes) if exact else compiled.buckets.around(sizes), bindings
        if plan := self._plans.get(key):
            return PreparedStage(plan, compiled.outline.trace, sizes, placement.bundles, compiled)
        return self.find(stage, feeds, bindings, epoch, exact=True) if key in self._plans else None

    async def prepare(
        self,
        stage: Stage,
        feeds: Feeds,
        bindings: DeviceBindings,
        epoch: Epoch,
        *,
        exact: bool,
        detailed: bool = False,
        upload: Upload | None = None,
    ) -> PreparedStage:
        """Returns the plan for the feeds' bucket or, with `exact`, for their exact sizes. It compiles what it must.

        With `detailed`, the plan is a `DetailedPlan`, and so is never read from disk. `upload` is given the program's
        weights, to work on while a plan is being made.
        """
        while not _serves(prepared := self.find(stage, feeds, bindings, epoch, exact=exact), detailed):
            await ensure_task()
            async with self._lock:
                compiled, sizes = await self._program(stage, feeds, epoch)
                await self._place_weights(compiled, sizes)
                ranges = exactly(sizes) if exact else compiled.buckets.around(sizes)
                if not await self._plan(compiled, sizes, ranges, bindings, detailed, upload):
                    await self._plan(compiled, sizes, exactly(sizes), bindings, detailed, None)
                    exact = True
        assert prepared
        return prepared

    async def program(self, stage: Stage, feeds: Feeds) -> tuple[CompiledProgram, Sizes]:
        """Returns the program whose guards these feeds pass, and their sizes in it. It is compiled if need be."""
        if not (found := self._find_program(stage, feeds)):
            await ensure_task()
            found = self._find_program(stage, feeds)  # Another request may have had it compiled meanwhile.
        if not found:
            async with self._lock:
                found = await self._program(stage, feeds, Epoch.current)
        return found

    async def trace(self, stage: Stage, feeds: Feeds) -> tuple[Trace, Sizes]:
        """Returns the trace of the program for these feeds, without its values, and their sizes in it."""
        compiled, sizes = await self.program(stage, feeds)
        return compiled.outline.trace, sizes

    def is_oversized(self, stage: Stage, feeds: Feeds) -> bool:
        """Whether a program is cached for these feeds, and has a tensor too large for one allocation."""
        return bool((found := self._find_program(stage, feeds)) and found[0].outline.oversized)

    def clear(self) -> None:
        """Drops every program, plan and weight. The model must be closed, and its last run over."""
        self._weights.clear()
        self._forget(self._programs)

    async def _place_weights(self, compiled: CompiledProgram, sizes: Sizes) -> None:
        """Places a program's weights, unless their placement is current. Its plans are dropped if any has moved."""
        if (old := compiled.placement) and old.current:
            return
        streams = self._weights.streams
        arena = await trio.to_thread.run_sync(lambda: compiled.unstreamed.peak_bytes(sizes)) if streams else 0
        new = compiled.placement = self._weights.place(compiled.weights, arena)
        if new.streamed != (old.streamed if old else {}):
            phases = compiled.stream(new.streamed, self._weights.window)
            self._backend.most_stages = max(self._backend.most_stages, phases)
        if old:
            self._weights.forget(old)
            if new.regions != old.regions:
                self._plans = {key: plan for key, plan in self._plans.items() if key[0] is not compiled}

    async def _plan(
        self,
        compiled: CompiledProgram,
        sizes: Sizes,
        ranges: Ranges,
        bindings: DeviceBindings,
        detailed: bool,
        upload: Upload | None,
    ) -> ExecutionPlan | None:
        """Returns a bucket's plan from memory, from disk or newly made. It is None if the bucket exceeds a limit."""
        key = compiled, ranges, bindings
        plan = self._plans.get(key)
        if key in self._plans and not (plan and detailed and not isinstance(plan, DetailedPlan)):
            return plan
        disk_key = compiled.plan_key(ranges, bindings) if self.on_disk.is_on else None
        plan = await trio.to_thread.run_sync(self.on_disk.plan, disk_key, sizes) if disk_key and not detailed else None
        if not plan:
            plan = await self._make_plan(compiled, sizes, ranges, bindings, upload)
            if plan and disk_key and disk_key == compiled.plan_key(ranges, bindings):  # Tuning may have changed it.
                self.on_disk.keep_plan(disk_key, sizes, plan)
        self._plans[key] = plan
        for old in victims(self._plans, MOST_PLANS + PER_STAGE * self._depth):
            del self._plans[old]
        return plan

    async def _make_plan(
        self, compiled: CompiledProgram, sizes: Sizes, ranges: Ranges, bindings: DeviceBindings, upload: Upload | None
    ) -> DetailedPlan | None:
        """Plans in a thread, while the weights are uploaded and the driver compiles the new kernels."""
        bucket = Bucket(dict(zip(sizes.values, ranges, strict=True)))
        # A wide bucket may exceed a limit that its exact sizes keep to, so for a wide one these are no errors.
        too_wide = () if ranges == exactly(sizes) else (NeedsExactSizes, TensorTooLargeError, UnsupportedError)
        made: list[DetailedPlan] = []

        async def plan() -> None:
            with suppress(*too_wide), self._progress.during("planning", f"{compiled.outline.steps:,} steps"):
                made.append(await trio.to_thread.run_sync(compiled.plan, bucket, bindings, self._backend))

        assert compiled.placement
        await run_concurrently(plan, *[partial(upload, compiled.placement.bundles)] if upload else [])
        return made[0] if made else None

    def _find_program(self, stage: Stage, feeds: Feeds) -> tuple[CompiledProgram, Sizes] | None:
        dtypes = _undeclared_types(stage, feeds) if stage.untyped else {}
        for compiled in known.programs if (known := self._known.get(stage)) else ():
            guarded = compiled.outline.guarded
            if compiled.dtypes == dtypes and (sizes := guarded.bind(feeds.shapes, feeds.arrays)):
                return compiled, sizes
        return None

    async def _program(self, stage: Stage, feeds: Feeds, epoch: Epoch) -> tuple[CompiledProgram, Sizes]:
        """Returns a program whose guards and assumptions hold, compiling one if there is none. It needs `_lock`."""
        while found := self._find_program(stage, feeds):
            if await found[0].assumptions.hold(epoch):
                return found
            self._forget([x for x in self._programs if x is found[0]])  # Closing the model may have forgotten it.
        known = self._known.setdefault(stage, _StagePrograms())
        self._find_varying(stage, known, feeds)
        with self._progress.during("compiling", f"{len(stage.layers):,} layers"):
            compiled = await trio.to_thread.run_sync(self._compile, stage, known, feeds, epoch)
        sizes = compiled.outline.guarded.bind(feeds.shapes, feeds.arrays)
        assert sizes, "a program holds for the feeds that it was traced with"
        self._note_program(compiled, known)
        self._programs.append(compiled)
        known.programs.append(compiled)
        self._forget(victims(known.programs, MOST_PROGRAMS_PER_STAGE))
        self._forget(victims(self._programs, MOST_PROGRAMS + PER_STAGE * self._depth))
        return compiled, sizes

    @collecting_seldom()
    def _compile(self, stage: Stage, known: _StagePrograms, feeds: Feeds, epoch: Epoch) -> CompiledProgram:
        """Reads a program from the disk cache, or else builds it. It runs in a thread."""
        dtypes, target, budget = _undeclared_types(stage, feeds), self.target, self._budget.limit
        arrays = {name: array for name, array in feeds.arrays.items() if name in stage.inputs}
        key = self.on_disk.key(target, self._queues, dtypes, list(arrays), sorted(known.varying), stage=stage)
        if found := key and self.on_disk.program(key, feeds.shapes, feeds.arrays, epoch):
            outline, details = found
        else:
            from lahar.scheduler.programs.building import build, is_past_the_budget

            given = stage, feeds.shapes, arrays, dtypes, known.varying
            outline, built = build(*given, target, self._queues, budget, epoch)
            (details := LazyProgram(lambda: built)).get()
            if key and not is_past_the_budget(built[0], budget):
                self.on_disk.keep_program(key, outline, built)
        return CompiledProgram(stage, dtypes, self._sharing_its_next_stage(outline), details, target, epoch)

    def _sharing_its_next_stage(self, outline: Outline) -> Outline:
        """Returns the outline with its next stage replaced by the equal one that other programs already lead to."""
        if not (cut := outline.trace.cut):
            return outline
        shared = replace(cut, rest=self._stages.setdefault(cut.rest.key, cut.rest))
        return replace(outline, trace=replace(outline.trace, cut=shared))

    def _find_varying(self, stage: Stage, known: _StagePrograms, feeds: Feeds) -> None:
        """Marks as varying each pinned input that keeps bringing new contents, and drops the programs that pin it.

        An input that was read back from the device is exempt, since its stage cannot be traced without its contents.
        """
        for name, seen in list(known.pinned.items()):
            fresh = name in feeds.arrays and feeds.arrays[name].tobytes() not in seen
            if fresh and len(seen) >= MOST_PINNED and name not in stage.read_back:
                known.varying.add(name)
                del known.pinned[name]
                self._forget([x for x in known.programs if name in x.outline.trace.pinned])

    def _note_program(self, compiled: CompiledProgram, known: _StagePrograms) -> None:
        """Records the contents that a new program pins, and the later stages that it leads to."""
        for name, contents in compiled.outline.trace.pinned.items():
            if len(seen := known.pinned.setdefault(name, set())) < MOST_PINNED:
                seen.add(contents)
        for later in _later_stages([compiled]):
            self._depth = max(self._depth, self._known.setdefault(later, _StagePrograms(known.depth + 1)).depth)
        self._backend.most_stages = max(self._backend.most_stages, self._depth)

    def _forget(self, programs: list[CompiledProgram]) -> None:
        """Drops these programs, and then the programs of the later stages that nothing leads to any more."""
        while doomed := list(programs):
            for compiled in doomed:
                self._programs.remove(compiled)
                self._known[compiled.stage].programs.remove(compiled)
                if compiled.placement:
                    self._weights.forget(compiled.placement)
            self._plans = {key: plan for key, plan in self._plans.items() if key[0] not in doomed}
            orphans = _later_stages(doomed) - _later_stages(self._programs)
            programs = [compiled for compiled in self._programs if compiled.stage in orphans]


def _serves(prepared: PreparedStage | None, detailed: bool) -> bool:
    return prepared is not None and (not detailed or isinstance(prepared.plan, DetailedPlan))


def _undeclared_types(stage: Stage, feeds: Feeds) -> dict[str, DType]:
    return {name: (feeds.tensors.get(name) or feeds.arrays[name]).dtype for name in stage.untyped}


def _later_stages(programs: Iterable[CompiledProgram]) -> set[Stage]:
    cuts = filter(None, (compiled.outline.trace.cut for compiled in programs))
    return {stage for cut in cuts for stage in cut.stages}
