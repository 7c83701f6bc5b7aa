"""A plan: a program in one bucket of sizes, down to offsets and barriers. It is plain data and owns no memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.formulas import compile_shapes
from lahar.graphs.ir.primitives import Corner
from lahar.graphs.ir.sizes import Shape, Symbol
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value
from lahar.scheduler.memory.allocator import Need
from lahar.shaders.kernel import Kernel
from lahar.workers.commands import BlockName, Command, Dispatch, Region, Segment


class TensorTooLargeError(OutOfMemoryError):
    """One tensor is larger than the device's largest allocation, and cannot be sharded."""


class DeviceBindings(NamedTuple):
    """The feeds and outputs of a run that are device tensors. Those that exist already have their block's number.

    A state's pools are not listed. They have the first numbers, in their order.
    """

    feeds: tuple[tuple[str, int], ...] = ()
    into: tuple[tuple[str, int], ...] = ()
    keep: tuple[str, ...] = ()


class Placement(NamedTuple):
    """Where a plan keeps each of its values."""

    regions: dict[Value, Region]
    """The region of every stored value, weights included."""
    scratch: dict[Step, Region]
    """The scratch space of each step that needs any."""
    written: dict[str, int]
    """The number of the tensor that each output ends in, if it stays on the device. New tensors count from -1 down."""
    results: tuple[Value, ...]
    """The values that must be intact when the last step is over."""
    peak_bytes: int
    unshared_bytes: int


@dataclass(frozen=True)
class PlanStep:
    """One step of a `Plan`."""

    layers: tuple[str, ...]
    """The layers that the step computes, wholly or in part."""
    worker: str
    """`host`, or `queue 0`, `queue 1` and so on among the queues of one run."""
    disposed: tuple[str, ...]
    """The tensors that the step is the last to read."""
    scratch_bytes: int


class Port(NamedTuple):
    """Where an array enters or leaves a run. It is stored in row-major order, from the start of the region."""

    region: Region
    shape: Shape
    dtype: DType
    shards: Mapping[Corner, "Port"] = {}
    """If the array is too large for one allocation, the ports of its shards, which stand in for this one."""

    @property
    def size(self) -> int:
        return sum(port.size for port in self.shards.values()) or self.region.size


@dataclass(frozen=True, eq=False)
class Plan:
    """What `model.plan` reports."""

    steps: tuple[PlanStep, ...] = field(repr=False)
    arena_bytes: int
    """What a run leases for its inputs, intermediates and outputs."""
    peak_live_bytes: int
    """The most bytes that are alive at any one step."""
    unshared_bytes: int
    """What the run would need if no memory were reused."""
    dispatches: int
    host_layers: tuple[str, ...]
    """The layers that the host computes in every run."""


class Phase(NamedTuple):
    """What the device does without the host. A plan has one, unless weights are streamed (streaming.py)."""

    loads: Mapping[Value, Region]
    """The weights that must be copied in before the phase, and their regions."""
    segments: tuple[Segment, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    """What a run carries out."""

    segments: tuple[Segment, ...]
    block_bytes: dict[BlockName, int]
    """How many bytes of each block the plan uses."""
    feeds: dict[str, Port]
    outputs: dict[str, Port]
    checks: tuple[tuple[Port, str | None], ...]
    """The flag and the message of each of the trace's checks."""
    device_outputs: frozenset[str]
    """The outputs that are left on the device."""
    widened: bool
    """Whether the plan's bucket holds more than one set of sizes, so that a run may lease more than it needs."""
    phases: tuple[Phase, ...]

    @cached_property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(x.kernel for part in self.segments for x in part.commands if isinstance(x, Dispatch)))

    @cached_property
    def streams(self) -> bool:
        """Whether any weights are copied in for each run."""
        return any(phase.loads for phase in self.phases)

    @cached_property
    def needs(self) -> dict[BlockName, Need]:
        """The blocks that a run must lease: all but the weights' and those of the tensors that exist already."""
        return {
            (kind, number): Need(size, kind)
            for (kind, number), size in self.block_bytes.items()
            if kind in ("arena", "staging") or number < 0
        }

    @cached_property
    def output_shapes(self) -> Callable[[Mapping[Symbol, int]], tuple[tuple[int, ...], ...]]:
        """A function from the values of the free sizes to the shape of each output."""
        return compile_shapes(port.shape for port in self.outputs.values())

    @cached_property
    def flags(self) -> dict[BlockName, Array]:
        """The checks' flags, as numbers of 32-bit words in each block, so that one lookup reads them all."""
        regions = [port.region for port, _ in self.checks]
        blocks = {region.block for region in regions}
        return {block: np.array([x.offset // 4 for x in regions if x.block == block]) for block in blocks}

    @cached_property
    def feed_bytes(self) -> int:
        return sum(port.size for port in self.feeds.values())

    @cached_property
    def output_bytes(self) -> int:
        """The size of the outputs that the host reads."""
        return sum(port.size for name, port in self.outputs.items() if name not in self.device_outputs)


@dataclass(frozen=True, eq=False)
class DetailedPlan(ExecutionPlan):
    """A plan as the planner makes it, with what only the profiler and the other observers of a run need."""

    summary: Plan
    uploads: Sequence[Command]
    steps: Mapping[Step, Sequence[Command]]
    """Each step's commands. With `uploads` and `downloads`, these are the commands that the segments hold."""
    downloads: Sequence[Command]
    placement: Placement

    def without_details(self) -> ExecutionPlan:
        """Returns the plan as it goes to disk.

        The result refers to no value or step of the program's, unless weights are streamed or the host computes.
        """
        plan = ExecutionPlan(*(getattr(self, x.name) for x in fields(ExecutionPlan)))
        return replace(plan, phases=tuple(x._replace(steps=()) for x in self.phases))


def combine_plans(plans: Sequence[Plan], host_layers: Sequence[str]) -> Plan:
    """Returns one summary for the plans of a run's stages. Its arena and peak are those of the largest stage."""
    return replace(
        max(plans, key=lambda plan: plan.arena_bytes),
        steps=tuple(step for plan in plans for step in plan.steps),
        unshared_bytes=sum(plan.unshared_bytes for plan in plans),
        dispatches=sum(plan.dispatches for plan in plans),
        host_layers=tuple(dict.fromkeys([*(name for plan in plans for name in plan.host_layers), *host_layers])),
    )
