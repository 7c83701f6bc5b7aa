"""Makes the plans of one program. Whatever does not depend on sizes is worked out once."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.facts import RANDOM
from lahar.graphs.primitives import Copy, Input
from lahar.graphs.program import Program
from lahar.graphs.sizes import Sizes
from lahar.graphs.stages import Stage
from lahar.graphs.steps import Step
from lahar.graphs.target import Target
from lahar.graphs.values import Value
from lahar.scheduler import costs
from lahar.scheduler.arena import Lifetime, Packer
from lahar.scheduler.hazards import Work, synchronize
from lahar.scheduler.order import schedule
from lahar.scheduler.plan import Parts, Plan, PlanStep, Port, Residents
from lahar.shaders.choice import Design
from lahar.shaders.kernel import Access
from lahar.shaders.launch import Kernels, Launch
from lahar.workers.segments import BlockName, Dispatch, Evaluation, Region, Transfer

SEGMENT_OPERATIONS = 4e9
"""Some tens of milliseconds on a CPU. A GPU gets half as much for each core, far from any watchdog's two seconds."""


class TensorTooLargeError(OutOfMemoryError):
    """One tensor is past the largest allocation that the device makes, whatever the budget."""


def room_for(size: int, target: Target) -> int:
    """Kernels rely on this: a vector load of a tensor's last element, or of an empty tensor, stays inside it."""
    return max(math.ceil(size / target.alignment), 1) * target.alignment


class Planner:
    def __init__(self, stage: Stage, program: Program, target: Target, queues: int) -> None:
        self.stage, self.program, self.target = stage, program, target
        self.schedule = schedule(program, queues)
        self.kernels = Kernels(program.layouts, target)
        self._allowance = SEGMENT_OPERATIONS * (target.cores / 2 if target.family == "gpu" else 1)
        steps = self.schedule.steps
        self._efforts = [costs.effort(step) for step in steps]
        self._scratch = [costs.scratch(step) if target.family == "host" else 0 for step in steps]
        self._tensors = list(self.schedule.lifetimes)
        scratch = [Lifetime(place, place) for place, size in enumerate(self._scratch) if size != 0]
        self._packer = Packer([*self.schedule.lifetimes.values(), *scratch])
        self._bytes = {x: program.layouts[x].count * x.dtype.itemsize for x in self._tensors}
        self.names = _names(stage, self._tensors)
        self._described = [
            (
                step.layers,
                "host" if target.family == "host" else f"queue {queue}",
                tuple(map(self.names.__getitem__, gone)),
            )
            for step, queue, gone in zip(steps, self.schedule.queues, self.schedule.disposed, strict=True)
        ]

    def plan(self, sizes: Sizes, weights: Mapping[Value, Region], residents: Residents) -> Plan:
        target, trace = self.target, self.program.trace
        holders = dict(zip(trace.outputs, self.program.results, strict=False))
        rooms = {x: room_for(sizes(size), target) for x, size in self._bytes.items()}
        for x, room in rooms.items():
            if room > target.allocation_bytes:
                raise TensorTooLargeError(
                    f"tensor {self.names[x]!r} needs {room:,} bytes, but the device allocates at most "
                    f"{target.allocation_bytes:,} in one piece. Use smaller inputs."
                )

        # Kernels use a device tensor where it lies, unless it is to be written while it is still being read.
        numbers = {trace.inputs[name]: number for name, number in residents.feeds}
        written = {} if trace.cut else dict(residents.into)
        kept = [name for name in trace.outputs if name not in trace.cut.read_back] if trace.cut else residents.keep
        written |= {name: -number for number, name in enumerate(kept, 1)}
        numbers |= {holders[name]: number for name, number in written.items() if number not in numbers.values()}
        placed = {x: Region(("tensor", number), 0, rooms[x]) for x, number in numbers.items() if x in rooms}

        scratch = [room_for(sizes(size), target) if size != 0 else 0 for size in self._scratch]
        packed = [0 if x in placed else rooms[x] for x in self._tensors] + [size for size in scratch if size]
        offsets = self._packer.pack(packed, target.allocation_bytes)
        spans = [
            Region(("arena", offset // target.allocation_bytes), offset % target.allocation_bytes, size)
            for offset, size in zip(offsets, packed, strict=True)
        ]
        placed = dict(zip(self._tensors, spans, strict=False)) | placed | dict(weights)

        crossing = _Crossing(target, sizes, placed)
        feeds = {
            name: crossing.port(x, x, inward=True)
            for name, x in (*trace.inputs.items(), (RANDOM, trace.random))
            if x and x in rooms and name not in dict(residents.feeds)
        }
        outputs = {name: crossing.port(x, holders[name], tensor=written.get(name)) for name, x in trace.outputs.items()}
        flags = self.program.results[len(outputs) :]
        checks = tuple((crossing.port(x, x), message) for x, (_, message) in zip(flags, trace.checks, strict=True))
        by_step = list(self._work(sizes, placed))
        work = [item for own in by_step for item in own]

        block_bytes: dict[BlockName, int] = {}
        for block, offset, size in (*spans, *placed.values(), *crossing.regions):
            if size:
                block_bytes[block] = max(block_bytes.get(block, 0), offset + size)
        steps = tuple(PlanStep(*described, size) for described, size in zip(self._described, scratch, strict=True))
        commands = [[item.command for item in own] for own in by_step]
        return Plan(
            steps=steps,
            arena_bytes=sum(size for (kind, _), size in block_bytes.items() if kind == "arena"),
            peak_live_bytes=self._packer.peak(packed),
            unshared_bytes=sum(packed),
            dispatches=sum(isinstance(item.command, Dispatch) for item in work),
            host_layers=tuple(dict.fromkeys(name for step in steps if step.worker == "host" for name in step.layers)),
            _segments=synchronize([*map(Work, crossing.uploads), *work, *map(Work, crossing.downloads)]),
            _block_bytes=block_bytes,
            _feeds=feeds,
            _outputs=outputs,
            _checks=checks,
            _staying=frozenset(written),
            _parts=Parts(crossing.uploads, commands, crossing.downloads, placed, spans[len(self._tensors) :]),
        )

    def dispatches(self, step: Step, sizes: Sizes, placed: Mapping[Value, Region], design: Design) -> list[Dispatch]:
        """Of one step, with another kernel than the plan's."""
        launches = self.kernels.launches(step, sizes, design, math.ceil(sizes(costs.effort(step)) / self._allowance))
        return [self._dispatch(launch, (step.result, *step.operands), placed) for launch in launches]

    def _work(self, sizes: Sizes, placed: Mapping[Value, Region]) -> Iterator[list[Work]]:
        by_form: dict[int, list[Launch]] = {}
        for step, queue, effort in zip(self.schedule.steps, self.schedule.queues, self._efforts, strict=True):
            share = sizes(effort) / self._allowance
            if self.target.family == "host":
                yield [Work(Evaluation(step, sizes, placed[step.result], [placed[x] for x in step.operands]), 0, share)]
                continue
            if (launches := by_form.get(form := self.kernels.form(step))) is None:
                design = self.kernels.choose(step, sizes)
                launches = by_form[form] = self.kernels.launches(step, sizes, design, math.ceil(share))
            tensors = step.result, *step.operands
            yield [Work(self._dispatch(launch, tensors, placed), queue, share / len(launches)) for launch in launches]

    def _dispatch(self, launch: Launch, tensors: tuple[Value, ...], placed: Mapping[Value, Region]) -> Dispatch:
        bindings = []
        for slot in launch.kernel.slots:
            region = placed[tensors[slot.tensor]]
            if slot.tensor in launch.windows and slot.access is not Access.ADDRESS:
                start, length = (n * tensors[slot.tensor].dtype.itemsize for n in launch.windows[slot.tensor])
                skipped = slot.page * self.target.binding_bytes
                size = min(room_for(length - skipped, self.target), self.target.binding_bytes)
                region = Region(region.block, region.offset + start + skipped, size)
            bindings.append(region)
        return Dispatch(launch.kernel, tuple(bindings), launch.constants, launch.groups)


class _Crossing:
    """The ports of a plan, and the transfers behind those that are not where the kernels need them."""

    def __init__(self, target: Target, sizes: Sizes, placed: Mapping[Value, Region]) -> None:
        self._target, self._sizes, self._placed = target, sizes, placed
        self.uploads: list[Transfer] = []
        self.downloads: list[Transfer] = []
        self.regions: list[Region] = []
        self._staged = [0]

    def port(self, value: Value, holder: Value, *, inward: bool = False, tensor: int | None = None) -> Port:
        region = inside = self._placed[holder]
        if tensor is not None:
            region = Region(("tensor", tensor), 0, inside.size)
        elif self._target.staged:
            if self._staged[-1] + inside.size > self._target.allocation_bytes:
                self._staged.append(0)
            region = Region(("staging", len(self._staged) - 1), self._staged[-1], inside.size)
            self._staged[-1] += inside.size
        if region != inside:
            self.regions.append(region)
            if inward:
                self.uploads.append(Transfer(region, inside))
            else:
                self.downloads.append(Transfer(inside, region))
        return Port(region, self._sizes.shape(value.shape), value.dtype)


def _names(stage: Stage, tensors: list[Value]) -> dict[Value, str]:
    """A layer's last tensor bears the name of its result. Any other gets a number after that."""
    results = {layer.name: layer.outputs[0] for layer in stage.layers if layer.outputs}
    lasts = {x.layer: x for x in tensors if not isinstance(x.primitive, Copy)}
    counts: Counter[str] = Counter()
    names = {}
    for x in tensors:
        names[x] = x.primitive.name if isinstance(x.primitive, Input) else results.get(x.layer, x.layer)
        if lasts.get(x.layer) is not x and not isinstance(x.primitive, Input):
            counts[x.layer] += 1
            names[x] += f":{counts[x.layer]}"
    return names
