"""Runs one stage of a model: gets the weights and the memory for its plan, and has the backend execute the plan."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol
from weakref import WeakSet

from lahar.graphs.errors import InputError, LaharError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import Layer
from lahar.graphs.ir.primitives import Epoch
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.target import Target
from lahar.scheduler.chrome_trace import ChromeTraces
from lahar.scheduler.memory.allocator import Need
from lahar.scheduler.memory.bundles import Bundle
from lahar.scheduler.memory.copying import STAGING_BYTES, off_thread_if_large, staging_for
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.memory.weights import ModelWeights
from lahar.scheduler.planning.plan import DetailedPlan, DeviceBindings, ExecutionPlan, Phase
from lahar.scheduler.programs.program_cache import ProgramCache
from lahar.scheduler.progress import Progress
from lahar.scheduler.runtime.compiler import Compiler, PreparedStage
from lahar.scheduler.runtime.device import Device
from lahar.scheduler.runtime.feeds import Data, Feeds
from lahar.scheduler.runtime.jobs import run_concurrently
from lahar.scheduler.runtime.port_io import read_outputs, write_feeds
from lahar.workers import eager
from lahar.workers.backend import Block
from lahar.workers.commands import BlockName
from lahar.workers.eager import apply_or_journal, ensure_task

if TYPE_CHECKING:
    from lahar.scheduler.planning.planner import Planner

NO_BINDINGS = DeviceBindings()
NO_STAGING: Sequence[Block] = ()


class ObservedStage(NamedTuple):
    """What an observer is shown of a stage."""

    plan: DetailedPlan
    planner: "Planner"
    sizes: Sizes


class Observer(Protocol):
    """Watches one run from inside, as the profiler and the autotuner do."""

    async def execute(self, observed: ObservedStage, phase: Phase, blocks: Mapping[BlockName, Block]) -> None:
        """Called in place of `Backend.execute` for each phase of each stage. It must carry out all its commands."""

    def host_layer(self, layer: Layer, start: float, end: float) -> None:
        """Called when the host has computed a layer between two stages."""


class Executor:
    """Executes one model's plans on one device. It owns the model's compiler and its view of the weights."""

    def __init__(
        self,
        name: str,
        on_disk: ProgramCache,
        device: Device,
        chrome_traces: ChromeTraces,
        target: Target,
        queues: int,
        stream_weights: bool,
    ) -> None:
        self.name, self.chrome_traces = name, chrome_traces
        self.backend, self.memory = device.backend, device.tensors.memory
        self.progress = Progress(name, chrome_traces)
        self.weights = ModelWeights(
            device.weights, self.progress, name, streams=stream_weights, cached=on_disk.keeps_weights
        )
        self.compiler = Compiler(on_disk, self.backend, target, self.weights, queues, self.progress, self.memory.budget)
        self._executed: WeakSet[ExecutionPlan] = WeakSet()
        """The plans that have run, and whose kernels the driver has therefore compiled."""

    def has_room(self, prepared: PreparedStage) -> bool:
        """Whether the stage's blocks, and its weights that are not yet uploaded, would be granted without a wait."""
        needs = list(prepared.plan.needs.values())
        for bundle in prepared.bundles:
            if bundle.memory is None:
                needs.append(Need(bundle.size, "weights"))
        return self.memory.has_room(needs)

    async def upload_ahead(self, lease: Lease, epoch: Epoch, bundles: Sequence[Bundle]) -> None:
        """Uploads large weights before their plan is ready, unless that might wait. The run reports any failure."""
        size = sum(bundle.size for bundle in bundles if bundle.memory is None)
        may_wait = any(bundle.derived for bundle in bundles) or not self.memory.has_room([Need(2 * size, "weights")])
        if size <= STAGING_BYTES or may_wait:
            return
        self.weights.hold(lease, bundles)
        try:
            with suppress(LaharError):
                await self.weights.upload(bundles, lease, epoch)
        finally:
            self.weights.release(lease)

    async def execute(
        self,
        lease: Lease,
        epoch: Epoch,
        prepared: PreparedStage,
        arrays: Mapping[str, Array],
        tensors: Mapping[BlockName, Block],
        iterations: Sequence[Sizes],
        observer: Observer | None,
    ) -> dict[str, Data]:
        """Executes a plan once for each of `iterations`, with the parameters as they are in `epoch`.

        The lease is left holding all that was reserved, the outputs that stay on the device included.
        """
        plan, blocks, staging = prepared.plan, dict(tensors), NO_STAGING
        apply_or_journal(self.weights.hold, lease, prepared.bundles)
        try:
            if not (eager.current() and self._reserve_eagerly(lease, epoch, prepared, blocks)):
                await ensure_task()
                # An observer is never preempted, since it has seen the stages so far.
                with nullcontext() if observer else self.memory.preemptible(lease):
                    staging = await self._reserve(lease, epoch, prepared, blocks)
            await off_thread_if_large(plan.feed_bytes, write_feeds, plan, prepared.sizes, arrays, blocks)
            compute = partial(self._stream, epoch, staging) if plan.streams else self._perform
            if plan in self._executed or observer or not self.backend.target.runs_kernels:
                await compute(prepared, blocks, iterations, observer)
            else:  # A driver compiles a kernel when it is first recorded or, as lavapipe does, first run.
                await ensure_task()
                with self.progress.during("first run", "at these sizes; the driver compiles any new kernels"):
                    await compute(prepared, blocks, iterations, observer)
                self._executed.add(plan)
        finally:
            apply_or_journal(self.weights.release, lease)
        return await off_thread_if_large(plan.output_bytes, read_outputs, plan, prepared.sizes, blocks)

    def _reserve_eagerly(
        self, lease: Lease, epoch: Epoch, prepared: PreparedStage, blocks: dict[BlockName, Block]
    ) -> bool:
        """Adds the plan's blocks to `blocks` as `_reserve` does, if that takes no upload, allocation or wait.

        Returns whether it has.
        """
        for number, bundle in enumerate(prepared.bundles):
            if (block := bundle.block(epoch)) is None:
                return False
            blocks["weights", number] = block
        if prepared.plan.streams or (taken := self.memory.reserve_eagerly(lease, prepared.plan.needs.values())) is None:
            return False
        blocks.update(zip(prepared.plan.needs, taken, strict=True))
        return True

    async def _reserve(
        self, lease: Lease, epoch: Epoch, prepared: PreparedStage, blocks: dict[BlockName, Block]
    ) -> list[Block]:
        """Adds the weights' blocks and the plan's own to `blocks`, and returns the staging for streamed weights."""

        async def upload() -> None:
            blocks.update(await self.weights.upload(prepared.bundles, lease, epoch))

        if prepared.plan in self._executed or all(bundle.memory for bundle in prepared.bundles):
            await upload()
        else:  # The driver compiles meanwhile.
            await run_concurrently(upload, partial(self.backend.compile_kernels, prepared.plan.kernels))
        needs = prepared.plan.needs
        staging = staging_for(self.weights.window, self.backend.target) if prepared.plan.streams else []
        reserved = await self.memory.reserve(lease, [*needs.values(), *staging])
        blocks.update(zip(needs, reserved, strict=False))
        return reserved[len(needs) :]

    async def _stream(
        self,
        epoch: Epoch,
        staging: Sequence[Block],
        prepared: PreparedStage,
        blocks: Mapping[BlockName, Block],
        iterations: Sequence[Sizes],
        observer: Observer | None,
    ) -> None:
        """Runs each phase while the next one's weights are copied in."""

        async def load(phase: Phase) -> None:
            with self.chrome_traces.during("copying weights in", model=self.name, weights=len(phase.loads)):
                await self.weights.load(epoch, phase.loads, blocks, *staging)

        phases = prepared.plan.phases
        for sizes in iterations:
            await load(phases[0])
            for number in range(len(phases)):
                ahead = [partial(load, phase) for phase in phases[number + 1 : number + 2]]
                await run_concurrently(partial(self._perform, prepared, blocks, [sizes], observer, number), *ahead)

    async def _perform(
        self,
        prepared: PreparedStage,
        blocks: Mapping[BlockName, Block],
        iterations: Sequence[Sizes],
        observer: Observer | None,
        number: int = 0,
    ) -> None:
        """Executes phase `number` of the plan, or hands it to the observer."""
        plan, phase = prepared.plan, prepared.plan.phases[number]
        if observer:
            assert isinstance(plan, DetailedPlan)
            await observer.execute(ObservedStage(plan, prepared.compiled.planner, prepared.sizes), phase, blocks)
            return
        spans = await self.backend.execute(phase.segments, blocks, (plan, number) if number else plan, iterations)
        for file in self.chrome_traces.files:
            for segment, (worker, start, end) in zip(phase.segments, spans, strict=True):
                file.work(f"worker {worker}{self.backend.label}", self.name, start, end, commands=len(segment.commands))


def bind_tensors(
    feeds: Feeds, keep: tuple[str, ...], into: Mapping[str, DeviceArray], pools: Mapping[BlockName, Block] = {}
) -> tuple[DeviceBindings, Mapping[BlockName, Block]]:
    """Numbers the blocks of a stage's device tensors, after its pools. Returns the plan's bindings, and the blocks."""
    if not (feeds.tensors or into):
        return DeviceBindings(keep=keep) if keep else NO_BINDINGS, pools
    blocks = dict.fromkeys(array.block for array in (*feeds.tensors.values(), *into.values()))
    numbers = {block: number for number, block in enumerate(blocks, len(pools))}
    fed, written = (tuple((name, numbers[x.block]) for name, x in group.items()) for group in (feeds.tensors, into))
    return DeviceBindings(fed, written, keep), {**pools, **{("tensor", n): block for block, n in numbers.items()}}


def destination_error(prepared: PreparedStage, into: Mapping[str, DeviceArray]) -> InputError | None:
    """Returns the error to raise if an output's shape or type differs from its tensor's in `into`, or else None."""
    outputs = prepared.plan.outputs
    shapes = prepared.plan.output_shapes(prepared.sizes.values)
    for (name, port), shape in zip(outputs.items(), shapes, strict=True):
        if (x := into.get(name)) and (x.shape, x.dtype) != (shape, port.dtype):
            return InputError(
                f"output {name!r} is {port.dtype} {shape}, so it cannot be written into {x.dtype} {x.shape}"
            )
    return None
