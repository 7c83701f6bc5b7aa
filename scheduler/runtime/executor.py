"""Runs one stage of a model: finds its plan, gets it weights and memory, and has the backend execute it."""

import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
import trio

from lahar.graphs.errors import InputError
from lahar.graphs.ir.constants import RANDOM
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import Layer, LayerGraph
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.target import Target
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import evaluate_layer
from lahar.scheduler.chrome_trace import TraceRecorder
from lahar.scheduler.memory.allocator import Need
from lahar.scheduler.memory.copying import off_thread_if_large, staging_for
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.manager import MemoryManager
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.memory.weights import ModelWeights, WeightStore
from lahar.scheduler.planning.placement import DeviceBindings
from lahar.scheduler.planning.plan import ExecutionPlan, Phase
from lahar.scheduler.progress import Progress
from lahar.scheduler.runtime.compiler import Compiler, Prepared
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.runtime.jobs import together
from lahar.scheduler.runtime.mapped import read_outputs, write_feeds
from lahar.scheduler.runtime.request import Data, Observer, Request
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import BlockName


class _Run(NamedTuple):
    prepared: Prepared
    blocks: Mapping[BlockName, Block]
    staging: Sequence[Block]
    """For streamed weights."""
    observer: Observer | None
    lease: Lease


class Executor:
    def __init__(
        self,
        name: str,
        graph: LayerGraph,
        backend: Backend,
        memory: MemoryManager,
        weights: WeightStore,
        traces: TraceRecorder,
        target: Target,
        queues: int,
        stream_weights: bool,
    ) -> None:
        self.name, self.backend, self.memory, self.traces = name, backend, memory, traces
        self.progress = Progress(name, traces)
        self.weights = ModelWeights(weights, self.progress, name, stream_weights)
        self.compiler = Compiler(graph, backend, target, self.weights, queues, self.progress)
        self._executed: WeakSet[ExecutionPlan] = WeakSet()
        self._draws, self._entropy = count(), secrets.randbits(32)

    async def prepare(self, request: Request, stage: Stage, feeds: Feeds, bindings: DeviceBindings) -> Prepared:
        """A bucket's plan takes more memory than an exact one, so it is used only where there is room to spare."""
        prepared = await self.compiler.prepare(stage, feeds, bindings, exact=request.exact)
        if not prepared.plan.widened:
            return prepared
        absent = [Need(bundle.size, "weights") for bundle in prepared.bundles if bundle.block is None]
        if not self.memory.has_room([*absent, *prepared.plan.needs.values()]):
            return await self.compiler.prepare(stage, feeds, bindings, exact=True)
        request.widened = True
        return prepared

    async def execute(
        self,
        request: Request,
        prepared: Prepared,
        arrays: Mapping[str, Array],
        tensors: Mapping[BlockName, Block],
        iterations: Sequence[Sizes] = (),
    ) -> dict[str, Data]:
        """Executes a plan once, or once for each of `iterations`.

        The request's lease is left holding all that was reserved, the outputs that stay on the device included.
        """
        plan, lease, blocks = prepared.plan, request.lease, dict(tensors)
        self.weights.hold(lease, prepared.bundles)
        try:
            for bundle in prepared.bundles:
                blocks[bundle.name] = bundle.block or await self.weights.upload(bundle, lease)
            staging = staging_for(self.weights.window, self.backend.target) if plan.streams else []
            reserved = await self.memory.reserve(lease, [*plan.needs.values(), *staging])
            blocks.update(zip(plan.needs, reserved, strict=False))
            run = _Run(prepared, blocks, reserved[len(plan.needs) :], request.observer, lease)
            compute = partial(self._compute, run, arrays, iterations or [prepared.sizes])
            if not request.borrowed.isdisjoint(blocks[plan.outputs[name].region.block] for name in plan.staying):
                request.may_restart = False  # A caller's tensor is about to change.
            await (compute() if plan.placement.changes_feed or iterations else self.memory.retrying(compute))
        finally:
            self.weights.release(lease)
        return await off_thread_if_large(plan.output_bytes, partial(read_outputs, plan, prepared.sizes, blocks))

    async def evaluate(self, request: Request, layer: Layer, inputs: list[Array | None]) -> list[Array]:
        """Computes a layer that the device cannot, with NumPy."""
        start = time.perf_counter()
        results = await trio.to_thread.run_sync(evaluate_layer, layer, inputs, self._random_words())
        if request.observer:
            request.observer.host_layer(layer, start, time.perf_counter())
        for file in self.traces.files:
            file.span("on the host", start, time.perf_counter(), layer=layer.name)
        return results

    def write_feeds(self, prepared: Prepared, arrays: Mapping[str, Array], blocks: Mapping[BlockName, Block]) -> None:
        if RANDOM in prepared.trace.supplied:
            arrays = {**arrays, RANDOM: self._random_words()}
        write_feeds(prepared.plan, arrays, blocks)

    async def _compute(self, run: _Run, arrays: Mapping[str, Array], sizes: Sequence[Sizes]) -> None:
        plan = run.prepared.plan
        await off_thread_if_large(plan.feed_bytes, partial(self.write_feeds, run.prepared, arrays, run.blocks))
        # A driver compiles a kernel when it is first recorded or, as lavapipe does, first run.
        is_new = self.backend.target.runs_kernels and plan not in self._executed and not run.observer
        with self.progress.during("first run", "the driver compiles its kernels") if is_new else nullcontext():
            if plan.streams:
                for each in sizes:
                    await self._stream(run, each)
            else:
                await self._perform(run, 0, sizes)
        self._executed.add(plan)

    async def _stream(self, run: _Run, sizes: Sizes) -> None:
        """Runs each phase while the next one's weights are copied in."""

        async def load(phase: Phase) -> None:
            with self.traces.during("copying weights in", model=self.name, weights=len(phase.loads)):
                await self.weights.load(run.lease, phase.loads, run.blocks, *run.staging)

        phases = run.prepared.plan.phases
        await load(phases[0])
        for number in range(len(phases)):
            ahead = [partial(load, phase) for phase in phases[number + 1 : number + 2]]
            await together(partial(self._perform, run, number, [sizes]), *ahead)

    async def _perform(self, run: _Run, number: int, sizes: Sequence[Sizes]) -> None:
        plan, phase = run.prepared.plan, run.prepared.plan.phases[number]
        if run.observer:
            await run.observer.execute(run.prepared, phase, run.blocks)
            return
        spans = await self.backend.execute(phase.segments, run.blocks, (plan, number) if number else plan, sizes)
        for file in self.traces.files:
            for segment, (worker, start, end) in zip(phase.segments, spans, strict=True):
                file.work(f"worker {worker}{self.backend.label}", self.name, start, end, commands=len(segment.commands))

    def _random_words(self) -> Array:
        return np.array([next(self._draws) % (1 << 32), self._entropy], np.uint32)


def bind_tensors(
    feeds: Feeds, keep: tuple[str, ...], into: Mapping[str, DeviceArray]
) -> tuple[DeviceBindings, dict[BlockName, Block]]:
    """Numbers the blocks of a stage's device tensors, for its plan to name them by."""
    if not (feeds.tensors or into):
        return DeviceBindings(keep=keep), {}
    blocks = dict.fromkeys(array.block for array in (*feeds.tensors.values(), *into.values()))
    numbers = {block: number for number, block in enumerate(blocks)}
    fed, written = (tuple((name, numbers[x.block]) for name, x in group.items()) for group in (feeds.tensors, into))
    return DeviceBindings(fed, written, keep), {("tensor", number): block for block, number in numbers.items()}


def misfit(prepared: Prepared, into: Mapping[str, DeviceArray]) -> InputError | None:
    """The error to raise if an output does not fit the tensor that it is to be written into."""
    outputs = prepared.plan.outputs
    shapes = prepared.plan.output_shapes(prepared.sizes.values)
    for (name, port), shape in zip(outputs.items(), shapes, strict=True):
        if (x := into.get(name)) and (x.shape, x.dtype) != (shape, port.dtype):
            return InputError(
                f"output {name!r} is {port.dtype} {shape}, so it cannot be written into {x.dtype} {x.shape}"
            )
    return None
