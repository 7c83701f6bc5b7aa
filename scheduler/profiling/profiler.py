"""Times the steps of one run, and joins the times to what the plans say of each."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from lahar.graphs.graph import Graph, Layer
from lahar.graphs.sizes import Sizes
from lahar.graphs.steps import Step
from lahar.graphs.target import Target
from lahar.scheduler import costs
from lahar.scheduler.budget import Usage
from lahar.scheduler.compiler import Prepared
from lahar.scheduler.execution import Means
from lahar.scheduler.plan import Plan
from lahar.scheduler.profiling.profile import Crossing, Profile, ProfileStep, Tenant
from lahar.workers.memory import Block
from lahar.workers.segments import BlockName, Dispatch, Span


class _Seen(NamedTuple):
    """A stage with a span for each of its commands, or a layer of the host's with one."""

    what: Prepared | Layer
    spans: list[Span]
    usage: Usage


class Profiler:
    """It only takes notes while the run lasts, so that the gaps between stages are the run's own."""

    def __init__(self, means: Means) -> None:
        self._crew, self._pool = means.crew, means.pool
        self._seen: list[_Seen] = []

    async def carry_out(self, prepared: Prepared, blocks: Mapping[BlockName, Block]) -> None:
        spans = await self._crew.measure(prepared.plan._segments, blocks)
        self._seen.append(_Seen(prepared, spans, self._pool.usage()))

    def evaluated(self, layer: Layer, start: float, end: float) -> None:
        self._seen.append(_Seen(layer, [Span(0, start, end)], self._pool.usage()))

    def profile(self) -> Profile:
        origin = min((span.start for seen in self._seen for span in seen.spans), default=0)
        steps: list[ProfileStep] = []
        tenants: list[Tenant] = []
        crossings: list[Crossing] = []
        stages: dict[Plan, _Stage] = {}  # A loop comes back to the same plans.
        for what, spans, usage in self._seen:
            spans = [Span(worker, start - origin, end - origin) for worker, start, end in spans]
            if isinstance(what, Layer):
                step = ProfileStep(name=what.name, operator=what.op, layers=(what.name,), kernel="numpy", worker="host")
                steps.append(replace(step, start=spans[0].start, seconds=spans[0].seconds, **usage._asdict()))
                continue
            stage = stages[what.plan] = stages.get(what.plan) or _Stage(what, self._crew.target)
            tenants += [x._replace(first=x.first + len(steps), last=x.last + len(steps)) for x in stage.tenants]
            crossings += stage.crossings(spans)
            steps += stage.steps(spans, usage, steps[-1].start + steps[-1].seconds if steps else 0)
        peaks = self._pool.peak, self._pool.device_peak, self._pool.host_peak
        seconds = sum(step.seconds for step in steps)
        return Profile(self._crew.name, tuple(steps), seconds, *peaks, tuple(tenants), tuple(crossings))


class _Stage:
    """What is the same in every run of one plan."""

    def __init__(self, prepared: Prepared, target: Target) -> None:
        self._plan, self._copier = prepared.plan, "host" if target.family == "host" else "queue 0"
        commands = [command for segment in self._plan._segments for command in segment.commands]
        self._places = {id(command): place for place, command in enumerate(commands)}
        self.tenants = list(_tenants(prepared, target.allocation_bytes))
        self._steps = list(_described(prepared, self.tenants))

    def steps(self, spans: list[Span], usage: Usage, now: float) -> Iterator[ProfileStep]:
        for step, commands in zip(self._steps, self._plan._parts.steps, strict=True):
            own = [spans[self._places[id(command)]] for command in commands]
            start, now = (own[0].start, own[-1].end) if own else (now, now)
            memory = usage._replace(used=usage.used - self._plan.arena_bytes + step.live_bytes)
            yield replace(step, start=start, seconds=sum(span.seconds for span in own), **memory._asdict())

    def crossings(self, spans: list[Span]) -> Iterator[Crossing]:
        for name, commands in (("upload", self._plan._parts.uploads), ("download", self._plan._parts.downloads)):
            for command in commands:
                span, size = spans[self._places[id(command)]], command.writes[0].size
                yield Crossing(name, self._copier, span.start, span.seconds, size)


def _tenants(prepared: Prepared, block_bytes: int) -> Iterator[Tenant]:
    """An arena of several blocks is shown as one."""
    planner, plan = prepared.planner, prepared.plan
    results = {step.result for step in planner.schedule.steps}
    for x, (first, last) in planner.schedule.lifetimes.items():
        (kind, number), offset, size = plan._parts.tensors[x]
        if kind == "arena":
            name, form = planner.names[x], f"{x.dtype} {prepared.sizes.shape(x.shape)}"
            last = min(last, len(plan.steps) - 1)
            yield Tenant(name, form, number * block_bytes + offset, size, first, last, x in results)
    places = [place for place, step in enumerate(plan.steps) if step.scratch_bytes]
    for place, ((_, number), offset, size) in zip(places, plan._parts.scratch, strict=True):
        name = planner.names[planner.schedule.steps[place].result]
        yield Tenant(name, "scratch", number * block_bytes + offset, size, place, place, True)


def _described(prepared: Prepared, tenants: list[Tenant]) -> Iterator[ProfileStep]:
    planner, plan, sizes = prepared.planner, prepared.plan, prepared.sizes
    schedule, operators = planner.schedule, dict(_operators(planner.stage.layers))
    changes = [0] * (len(plan.steps) + 1)
    for tenant in tenants:
        changes[tenant.first] += tenant.size
        changes[tenant.last + 1] -= tenant.size
    results = {step.result for step in schedule.steps}
    alive = {x: planner.names[x] for x in schedule.lifetimes if x not in results}

    for step, planned, commands, gone, live in zip(
        schedule.steps, plan.steps, plan._parts.steps, schedule.disposed, accumulate(changes), strict=False
    ):
        alive[step.result] = planner.names[step.result]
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
            workgroups=sum(dispatch.groups for dispatch in dispatches),
            worker=planned.worker,
            operations=sum(sizes(costs.operations(x)) for x in step.members),
            bytes=costs.traffic(step, sizes),
            scratch_bytes=planned.scratch_bytes,
            alive=tuple(alive.values()),
            disposed=planned.disposed,
            live_bytes=live,
        )


def _chief_layer(step: Step, sizes: Sizes) -> str:
    if step.core:
        return step.core.layer
    operations = Counter({step.result.layer: 0})
    for x in step.members:
        operations[x.layer] += sizes(costs.operations(x))
    return max(operations, key=operations.__getitem__)


def _operators(layers: Iterable[Layer], prefix: str = "") -> Iterator[tuple[str, str]]:
    """By the names that layers have once the tracer has spliced their branches in."""
    for layer in layers:
        yield prefix + layer.name, layer.op
        for body in layer.attributes.values():
            if isinstance(body, Graph):
                yield from _operators(body._layers, f"{prefix}{layer.name}/")
