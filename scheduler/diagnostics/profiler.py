"""Times the steps of one run, and joins the times to what the plans say of each."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from lahar.graphs.ir.layers import Layer, LayerGraph, layers_of
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.tracing.subgraphs import opened_name
from lahar.scheduler.diagnostics.measurements import ArenaSlot, ProfileStep, TimedTransfer
from lahar.scheduler.diagnostics.profile import Profile
from lahar.scheduler.memory.manager import Usage
from lahar.scheduler.planning import costs
from lahar.scheduler.planning.plan import DetailedPlan, Phase
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.executor import ObservedStage
from lahar.workers.backend import Block
from lahar.workers.commands import BlockName, Dispatch, Span


class _Timed(NamedTuple):
    """A stage with a span for each of its commands, or a host layer with its one span."""

    what: ObservedStage | Layer
    spans: list[Span]
    usage: Usage


class Profiler:
    """An observer that times every command. It only takes notes during the run, so it adds no gaps between stages."""

    def __init__(self, executable: Executable) -> None:
        self._backend, self._memory = executable.backend, executable.memory
        self._timed: list[_Timed] = []

    async def execute(self, observed: ObservedStage, phase: Phase, blocks: Mapping[BlockName, Block]) -> None:
        if phase is observed.plan.phases[0]:
            self._timed.append(_Timed(observed, [], self._memory.usage()))
        self._timed[-1].spans.extend(await self._backend.measure(phase.segments, blocks))

    def host_layer(self, layer: Layer, start: float, end: float) -> None:
        self._timed.append(_Timed(layer, [Span(0, start, end)], self._memory.usage()))

    def profile(self) -> Profile:
        origin = min((span.start for seen in self._timed for span in seen.spans), default=0)
        steps: list[ProfileStep] = []
        slots: list[ArenaSlot] = []
        transfers: list[TimedTransfer] = []
        stages: dict[DetailedPlan, _Stage] = {}  # A loop comes back to the same plans.
        for what, spans, usage in self._timed:
            spans = [Span(worker, start - origin, end - origin) for worker, start, end in spans]
            if isinstance(what, Layer):
                step = ProfileStep(name=what.name, operator=what.op, layers=(what.name,), kernel="numpy", worker="host")
                steps.append(replace(step, start=spans[0].start, seconds=spans[0].seconds, **usage._asdict()))
                continue
            stage = stages[what.plan] = stages.get(what.plan) or _Stage(what, self._backend.target)
            slots += [x._replace(first=x.first + len(steps), last=x.last + len(steps)) for x in stage.slots]
            transfers += stage.transfers(spans)
            steps += stage.steps(spans, usage, steps[-1].start + steps[-1].seconds if steps else 0)
        peaks = self._memory.budget.peak, self._memory.budget.device_peak, self._memory.budget.host_peak
        seconds = sum(step.seconds for step in steps)
        return Profile(self._backend.name, tuple(steps), seconds, *peaks, tuple(slots), tuple(transfers))


class _Stage:
    """The parts of a profile that are the same in every run of one plan."""

    def __init__(self, observed: ObservedStage, target: Target) -> None:
        self._plan, self._copier = observed.plan, "queue 0" if target.runs_kernels else "host"
        commands = [command for segment in self._plan.segments for command in segment.commands]
        self._places = {id(command): place for place, command in enumerate(commands)}
        self.slots = list(_slots(observed, target.allocation_bytes))
        self._steps = list(_described(observed, self.slots))

    def steps(self, spans: list[Span], usage: Usage, now: float) -> Iterator[ProfileStep]:
        for step, commands in zip(self._steps, self._plan.steps.values(), strict=True):
            own = [spans[self._places[id(command)]] for command in commands]
            start, now = (own[0].start, own[-1].end) if own else (now, now)
            memory = usage._replace(used=usage.used - self._plan.summary.arena_bytes + step.live_bytes)
            yield replace(step, start=start, seconds=sum(span.seconds for span in own), **memory._asdict())

    def transfers(self, spans: list[Span]) -> Iterator[TimedTransfer]:
        for name, commands in (("upload", self._plan.uploads), ("download", self._plan.downloads)):
            for command in commands:
                span, size = spans[self._places[id(command)]], command.writes[0].size
                yield TimedTransfer(name, self._copier, span.start, span.seconds, size)


def _slots(observed: ObservedStage, block_bytes: int) -> Iterator[ArenaSlot]:
    """Yields the place and the lifetime of each tensor in the arena. An arena of several blocks is shown as one."""
    planner, plan = observed.planner, observed.plan
    results = {x for step in plan.steps for x in step.results}
    regions = plan.placement.regions
    replaced = {
        old: place
        for place, step in enumerate(plan.steps)
        for new, old in step.overwrites.items()
        if regions[old] == regions[new]
    }
    for x, (first, last) in planner.schedule.lifetimes.items():
        (kind, number), offset, size = regions[x]
        if kind == "arena":
            name, form = planner.names[x], f"{x.dtype} {observed.sizes.shape(x.shape)}"
            last = replaced[x] - 1 if x in replaced else min(last, len(plan.steps) - 1)
            yield ArenaSlot(name, form, number * block_bytes + offset, size, first, last, x in results)
    for place, (step, ((_, number), offset, size)) in enumerate(plan.placement.scratch.items()):
        yield ArenaSlot(planner.names[step.result], "scratch", number * block_bytes + offset, size, place, place, True)


def _described(observed: ObservedStage, slots: list[ArenaSlot]) -> Iterator[ProfileStep]:
    """Yields each step of a plan with all that is known of it before it is timed."""
    planner, plan, sizes = observed.planner, observed.plan, observed.sizes
    schedule, operators = planner.schedule, dict(_operators(planner.stage.layers))
    changes = [0] * (len(plan.steps) + 1)
    for slot in slots:
        changes[slot.first] += slot.size
        changes[slot.last + 1] -= slot.size
    results = {x for step in schedule.steps for x in step.results}
    arriving: list[list[Value]] = [[] for _ in changes]  # Feeds, and streamed weights.
    for x in (x for x in schedule.lifetimes if x not in results):
        arriving[schedule.lifetimes[x].first].append(x)
    alive: dict[Value, str] = {}

    for step, planned, commands, new, gone, live in zip(
        schedule.steps,
        plan.summary.steps,
        plan.steps.values(),
        arriving,
        schedule.disposed,
        accumulate(changes),
        strict=False,
    ):
        alive.update((x, planner.names[x]) for x in (*new, *step.results))
        for x in gone:
            del alive[x]
        dispatches = [command for command in commands if isinstance(command, Dispatch)]
        name = layer = _chief_layer(step, sizes)
        while layer and layer not in operators:  # A Scan's own layers are named after it.
            layer = layer.rpartition("/")[0]
        yield ProfileStep(
            name=name,
            operator=operators.get(layer, "Identity"),
            layers=planned.layers,
            kernel=dispatches[0].kernel.name if dispatches else "numpy" if commands else "none",
            dispatches=len(dispatches),
            workgroups=sum(dispatch.groups * math.prod(dispatch.planes) for dispatch in dispatches),
            worker=planned.worker,
            operations=sum(sizes(x.primitive.operations(x)) for x in step.members),
            bytes=costs.traffic(step, sizes),
            scratch_bytes=planned.scratch_bytes,
            alive=tuple(alive.values()),
            disposed=planned.disposed,
            live_bytes=live,
        )


def _chief_layer(step: Step, sizes: Sizes) -> str:
    if step.core is not None:
        return step.core.layer
    operations = Counter({step.result.layer: 0})
    for x in step.members:
        operations[x.layer] += sizes(x.primitive.operations(x))
    return max(operations, key=operations.__getitem__)


def _operators(layers: Iterable[Layer]) -> Iterator[tuple[str, str]]:
    """Yields each layer's name and operator. A subgraph's layers have the names that the tracer gives them."""
    for layer in layers:
        yield layer.name, layer.op
        for key, body in layer.attributes.items():
            if isinstance(body, LayerGraph):
                yield from _operators(replace(x, name=opened_name(layer.name, key, x)) for x in layers_of(body))
