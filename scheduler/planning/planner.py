"""The planner, which turns one program into a plan for each bucket of sizes that it meets (buckets.py).

A plan makes room for every tensor's upper bound in the bucket, and picks its kernels for those bounds. How much each
kernel then computes is left symbolic, so a run does only the work of its own sizes.

What does not depend on sizes is worked out once, and is the planner's whole state:

    schedule    the order of the steps, the queue of each, and the lifetime of each tensor (order.py)
    kernels     each step's kernels, built when a plan first needs them (shaders/launch.py)
    _placer     which lifetimes overlap (placement.py)

Planning is pure: it touches no device, and a plan names its memory only by block and offset. So it runs in a thread,
and one plan serves any number of runs at once. Every plan keeps these invariants, which `verify.py` checks by other
means:

1. A tensor's bytes are not written again until its last consumer has read them. That consumer may itself overwrite
   them, if its step works in place.
2. Any two commands that touch the same bytes, one of them to write, have a barrier or a wait between them.
3. Every access lies inside its block.

A segment also holds a bounded amount of work, so that other runs get their turn and no watchdog fires.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, pairwise

from lahar.graphs.collector import collecting_seldom
from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.ir.primitives import Copy, Custom, Input
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.program import Program
from lahar.graphs.tracing.stages import Stage
from lahar.scheduler.planning import costs
from lahar.scheduler.planning.arena import peak_bytes
from lahar.scheduler.planning.hazards import MOST_COMMANDS, Work, synchronize
from lahar.scheduler.planning.placement import Placer
from lahar.scheduler.planning.plan import (
    DetailedPlan,
    DeviceBindings,
    Phase,
    Placement,
    Plan,
    PlanStep,
    Port,
    TensorTooLargeError,
)
from lahar.scheduler.planning.ports import Ports
from lahar.scheduler.planning.schedule import Schedule
from lahar.shaders.custom import custom_launches
from lahar.shaders.kernel import Access, Launch
from lahar.shaders.kernels.base import KernelConfig
from lahar.shaders.launch import Kernels
from lahar.workers.commands import BlockName, Dispatch, Evaluation, Region, Segment, Transfer

SEGMENT_OPERATIONS = 4e9
"""The bound on a segment's work, which is some tens of milliseconds on a CPU and far from a watchdog's 2 s.

It is scaled by `Target.relative_speed`.
"""

SERIAL_ITERATIONS = 250_000
"""How many of a kernel's iterations may follow one another in a submission.

At a microsecond each, that is an eighth of a watchdog's time.
"""


MOST_SPEED = 16
"""A faster device's segments may have up to this many times `MOST_COMMANDS`.

A run on pools always gets the most, so that a token is one submission.
"""


class Planner:
    """Makes one program's plans. The module's docstring has their invariants."""

    def __init__(self, stage: Stage, program: Program, schedule: Schedule, target: Target) -> None:
        self.stage, self.program, self.schedule, self.target = stage, program, schedule, target
        self.kernels = Kernels(program.layouts, target)
        self.names = _names(stage, list(self.schedule.lifetimes))
        self._placer = Placer(program, self.schedule, target)
        self._allowance = SEGMENT_OPERATIONS * target.relative_speed
        self._efforts = [costs.effort(step) for step in self.schedule.steps]
        self._bytes = {x: program.layouts[x].count * x.dtype.itemsize for x in self.schedule.lifetimes}
        self._described = [
            (step.layers, f"queue {queue}" if target.runs_kernels else "host", tuple(self.names[x] for x in gone))
            for step, queue, gone in zip(self.schedule.steps, self.schedule.queues, self.schedule.disposed, strict=True)
        ]

    @collecting_seldom()
    def plan(self, bucket: Bucket, weights: Mapping[Value, Region], bindings: DeviceBindings) -> DetailedPlan:
        """Places the tensors, opens the ports, builds each step's commands, and cuts those into segments."""
        placement = self._placer.place(bucket, self._measure(bucket), weights, bindings)
        ports = Ports(self.target, placement.regions)
        feeds, outputs, checks = self._open_ports(ports, placement, bindings)
        work = dict(zip(self.schedule.steps, self._work(bucket, placement.regions), strict=True))
        phases = tuple(self._phases(work, ports, placement.regions))
        segments = tuple(segment for phase in phases for segment in phase.segments)
        block_bytes = _block_bytes(placement, ports)
        return DetailedPlan(
            segments=segments,
            block_bytes=block_bytes,
            feeds=feeds,
            outputs=outputs,
            checks=checks,
            device_outputs=frozenset(placement.written),
            widened=any(low < high for low, high in bucket.ranges.values()),
            summary=self._summary(placement, block_bytes, segments),
            phases=phases,
            uploads=ports.uploads,
            steps={step: [item.command for item in own] for step, own in work.items()},
            downloads=ports.downloads,
            placement=placement,
        )

    def dispatches(
        self, step: Step, bucket: Bucket, regions: Mapping[Value, Region], config: KernelConfig
    ) -> list[Dispatch]:
        """Returns the dispatches of one step with another kernel than the plan's, for autotuning."""
        launches = self.kernels.launches(step, bucket, config, math.ceil(bucket(costs.effort(step)) / self._allowance))
        return [self._dispatch(launch, step, regions) for launch in launches]

    def peak_bytes(self, sizes: Sizes) -> int:
        """Estimates the size of a run's arena, without planning it."""
        padded_bytes = (self.target.room_for(sizes(size)) for size in self._bytes.values())
        scratch = 0 if self.target.runs_kernels else max(map(sizes, map(costs.scratch, self.schedule.steps)), default=0)
        return peak_bytes(list(self.schedule.lifetimes.values()), padded_bytes) + scratch

    def _phases(
        self, work: Mapping[Step, list[Work]], ports: Ports, regions: Mapping[Value, Region]
    ) -> Iterator[Phase]:
        """Cuts each phase's commands into segments.

        A phase with streamed weights may follow the last on another queue, so its segments start with a barrier. So do
        those of a run on pools, which other runs share.
        """
        streamed, pooled = self.schedule.streamed, bool(self.program.trace.pooling)
        for (start, loads), (end, _) in pairwise([*streamed, (None, ())]):
            steps = self.schedule.steps[start:end]
            before, after = ports.uploads if start == 0 else (), ports.downloads if end is None else ()
            commands = [*map(Work, before), *chain(*(work[step] for step in steps)), *map(Work, after)]
            speed = MOST_SPEED if pooled else min(max(self.target.relative_speed, 1), MOST_SPEED)
            segments = synchronize(commands, int(MOST_COMMANDS * speed))
            if pooled or loads:
                segments = tuple(replace(x, barriers=x.barriers | {0}, on_first_worker=pooled) for x in segments)
            yield Phase({x: regions[x] for x in loads}, segments, steps)

    def _measure(self, bucket: Bucket) -> dict[Value, int]:
        """Returns each tensor's aligned size at the bucket's upper bounds, or raises TensorTooLargeError."""
        padded_bytes = {x: self.target.room_for(bucket(size)) for x, size in self._bytes.items()}
        for x, room in padded_bytes.items():
            if room > self.target.allocation_bytes:
                raise TensorTooLargeError(
                    f"tensor {self.names[x]!r} needs {room:,} bytes, but the device allocates at most "
                    f"{self.target.allocation_bytes:,} in one piece. It is not sharded, since a layer needs it whole "
                    "or it is far past the memory limit. Use smaller inputs."
                )
        return padded_bytes

    def _open_ports(
        self, ports: Ports, placement: Placement, bindings: DeviceBindings
    ) -> tuple[dict[str, Port], dict[str, Port], tuple[tuple[Port, str | None], ...]]:
        """Returns the ports of the array feeds that some step reads, of the outputs, and of the checks."""
        trace, stored_outputs, on_device = self.program.trace, self._placer.stored_outputs, dict(bindings.feeds)
        inputs = trace.inputs | trace.supplied
        feeds = {name: ports.feed(x) for name, x in inputs.items() if ports.has_feed(x) and name not in on_device}
        outputs = {
            name: ports.output(x, stored_outputs[name], placement.written.get(name))
            for name, x in trace.outputs.items()
        }
        messages: dict[Value, str | None] = {}  # Layers that check the same thing share a flag, and the first is named.
        for flag, (_, message) in zip(self.program.results[len(outputs) :], trace.checks, strict=False):
            messages.setdefault(flag, message)
        for name in trace.pooling.pools if trace.pooling else ():
            outputs.pop(name, None)
        return feeds, outputs, tuple((ports.output(flag, flag), message) for flag, message in messages.items())

    def _work(self, bucket: Bucket, regions: Mapping[Value, Region]) -> Iterator[list[Work]]:
        """Yields each step's commands. Steps with one signature, as in a transformer's blocks, share their launches."""
        by_signature: dict[int, list[Launch]] = {}
        for step, queue, effort in zip(self.schedule.steps, self.schedule.queues, self._efforts, strict=True):
            share = bucket(effort) / self._allowance
            if not self.target.runs_kernels:
                writes, reads = ([regions[x] for x in values] for values in (step.results, step.operands))
                yield [Work(Evaluation(step, bucket, writes, reads), 0, share)]
                continue
            if (launches := by_signature.get(signature := self.kernels.signature(step))) is None:
                launches = by_signature[signature] = self._launches(step, bucket, math.ceil(share))
            each = max(share / len(launches), self._serial_share(launches[0], bucket)) if launches else 0
            moves = [(regions[old], regions[new]) for new, old in step.overwrites.items()]
            copies = [Work(Transfer(old, new), queue) for old, new in moves if old != new]
            yield copies + [Work(self._dispatch(launch, step, regions), queue, each) for launch in launches]

    def _serial_share(self, launch: Launch, bucket: Bucket) -> float:
        """Returns the share of a segment that a kernel's sequential iterations take, whatever the number of cores."""
        serial = self.target.needs_many_workgroups and launch.kernel.waves != 1
        return bucket(launch.kernel.iterations) / SERIAL_ITERATIONS if serial else 0

    def _launches(self, step: Step, bucket: Bucket, pieces: int) -> list[Launch]:
        if isinstance(custom := step.result.primitive, Custom):
            return custom_launches(step, custom, bucket, self.target)
        return self.kernels.launches(step, bucket, self.kernels.choose(step, bucket), pieces)

    def _dispatch(self, launch: Launch, step: Step, regions: Mapping[Value, Region]) -> Dispatch:
        """Binds a launch to the regions of its step's tensors, or to the parts of them that its windows select."""
        bindings, tensors = [], step.tensors
        for slot in launch.kernel.slots:
            region = regions[tensors[slot.tensor]]
            if slot.tensor in launch.windows and slot.access is not Access.ADDRESS:
                start, length = (n * tensors[slot.tensor].dtype.itemsize for n in launch.windows[slot.tensor])
                skipped = slot.page * self.target.binding_bytes
                size = min(self.target.room_for(length - skipped), self.target.binding_bytes)
                region = Region(region.block, region.offset + start + skipped, size)
            bindings.append(region._replace(size=launch.lengths[slot.tensor]) if launch.lengths else region)
        return Dispatch(
            kernel=launch.kernel,
            bindings=tuple(bindings),
            constants=launch.constants,
            groups=launch.groups,
            results=len(step.results),
            sizes=launch.sizes,
            limits=launch.limits,
            planes=launch.planes,
        )

    def _summary(self, placement: Placement, block_bytes: Mapping[BlockName, int], segments: Iterable[Segment]) -> Plan:
        scratch = [region.size for region in placement.scratch.values()] or [0] * len(self._described)
        steps = tuple(PlanStep(*described, size) for described, size in zip(self._described, scratch, strict=True))
        return Plan(
            steps=steps,
            arena_bytes=sum(size for (kind, _), size in block_bytes.items() if kind == "arena"),
            peak_live_bytes=placement.peak_bytes,
            unshared_bytes=placement.unshared_bytes,
            dispatches=sum(isinstance(command, Dispatch) for segment in segments for command in segment.commands),
            host_layers=tuple(dict.fromkeys(name for step in steps if step.worker == "host" for name in step.layers)),
        )


def _block_bytes(placement: Placement, ports: Ports) -> dict[BlockName, int]:
    ends: dict[BlockName, int] = {}
    for block, offset, size in chain(
        placement.regions.values(), placement.scratch.values(), *ports.uploads, *ports.downloads
    ):
        ends[block] = max(ends.get(block, 0), offset + size)
    return ends


def _names(stage: Stage, tensors: list[Value]) -> dict[Value, str]:
    """Names the tensors for reports. A layer's last tensor has the name of its output, and the others add a number."""
    results = {layer.name: layer.outputs[0] for layer in stage.layers if layer.outputs}
    lasts = {x.layer: x for x in tensors if not (x.folded or isinstance(x.primitive, Copy))}
    counts: Counter[str] = Counter()
    names = {}
    for x in tensors:
        names[x] = x.primitive.name if isinstance(x.primitive, Input) else results.get(x.layer, x.layer)
        names[x] += " (weight)" * x.folded
        if lasts.get(x.layer) is not x and not isinstance(x.primitive, Input):
            counts[names[x]] += 1
            names[x] += f":{counts[names[x]]}"
    return names
