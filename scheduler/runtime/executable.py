"""An executable: one model on one backend, with its programs, plans and weights, behind one call that runs it.

`Model`, the batcher, streams, the server, the profiler and the autotuner all make a `Request` and pass it to `run`:

    run           takes a batch in halves if it is too large, and hands kept outputs to the caller
    _run_stages   goes through the graph's stages, of which most graphs have one (staged.py)
    Executor      finds or makes each stage's plan (compiler.py), and executes it (executor.py)

The backend keeps the plans' recorded command buffers, since they belong to the memory that they were recorded for. A
warm run that has the device to itself takes a shorter way (lone.py).
"""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import trio

from lahar.graphs.errors import DisposedError, InputError, OutOfMemoryError
from lahar.graphs.ir.layers import Layer
from lahar.graphs.model.graph import Graph
from lahar.graphs.tracing.batching_proof import BatchAxes, batch_axes
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.traces import Trace
from lahar.scheduler.chrome_trace import TraceRecorder
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceTensors, Tensor
from lahar.scheduler.memory.weights import WeightStore
from lahar.scheduler.planning.placement import DeviceBindings
from lahar.scheduler.planning.plan import ExecutionPlan, Phase
from lahar.scheduler.planning.planner import TensorTooLargeError
from lahar.scheduler.runtime import rows
from lahar.scheduler.runtime.compiler import Prepared
from lahar.scheduler.runtime.executor import Executor
from lahar.scheduler.runtime.feeds import Feeds, check_feeds
from lahar.scheduler.runtime.jobs import Jobs
from lahar.scheduler.runtime.request import Data, Observer, Outputs, Request
from lahar.scheduler.runtime.staged import StagedRun
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import BlockName

logger = logging.getLogger("lahar")


class Executable:
    def __init__(
        self,
        name: str,
        graph: Graph,
        backend: Backend,
        tensors: DeviceTensors,
        weight_store: WeightStore,
        jobs: Jobs,
        traces: TraceRecorder,
        *,
        precision: str,
        queues: int,
        stream_weights: bool,
    ) -> None:
        self.name, self.graph, self.backend, self.jobs, self.traces = name, graph, backend, jobs, traces
        self.tensors, self.memory, self.closed = tensors, tensors.memory, False
        self.weight_store = weight_store
        target, self.stage = replace(backend.target, precision=precision), Stage.of(graph)
        queues = min(queues, backend.workers)
        self.executor = Executor(
            name, graph, backend, tensors.memory, weight_store, traces, target, queues, stream_weights
        )
        self._reasons: set[str] = set()
        self._running: set[Lease] = set()
        self.batch_axes = lru_cache(16)(self._batch_axes)

    def check(self, feeds: Mapping[str, Any], *, copy: bool = False, shapes_only: bool = False) -> Feeds:
        """Checks a caller's feeds against the graph's inputs. It is safe in any thread."""
        return check_feeds(self.stage.inputs, self.tensors, feeds, copy=copy, shapes_only=shapes_only)

    def check_open(self) -> None:
        self.jobs.check_open()
        if self.closed:
            raise DisposedError(f"{self.name} has been closed")

    def request(
        self,
        feeds: Feeds,
        keep: Collection[str] = (),
        into: Mapping[str, Tensor] = {},
        observer: Observer | None = None,
    ) -> Request:
        """Returns a request that holds its tensors. Call it in the engine's thread."""
        return self.checked_request(feeds, keep, into, observer).borrow(self.tensors)

    def checked_request(
        self, feeds: Feeds, keep: Collection[str], into: Mapping[str, Tensor], observer: Observer | None = None
    ) -> Request:
        """Returns a request that has yet to borrow its tensors. It is safe in any thread."""
        return Request(Lease(f"a run of {self.name}"), self.tensors, self.stage, feeds, keep, into, observer)

    async def run(self, request: Request) -> Outputs:
        """Runs the model once. If it is cancelled, it returns only when the device has let go of its memory."""
        start = time.perf_counter()
        self.begin(request.lease)
        try:
            if not request.intact:
                raise DisposedError("a tensor was closed before the run that uses it had begun")
            outputs: Outputs = await self._run_stages(request)
            for name in request.keep:
                self.memory.mark_written(outputs[name].block)
                if holder := request.holders.get(name):
                    self.memory.store.hold(holder, [outputs[name].block])
                else:
                    outputs[name] = self.tensors.adopt(outputs[name], name)
            return outputs | dict(request.destinations)
        except TensorTooLargeError as error:
            if not request.is_plain:
                raise
            too_large = error
        finally:
            self.end(request.lease)
            for file in self.traces.files:
                file.span("run", start, time.perf_counter(), model=self.name, shapes=request.feeds.shapes)
        return await self._run_in_halves(request.feeds, too_large)

    def begin(self, lease: Lease) -> None:
        """From here to `end`, closing the model leaves its programs and weights in place."""
        self._running.add(lease)

    def end(self, lease: Lease) -> None:
        self._running.remove(lease)
        self._free_if_over()
        self.memory.release(lease)
        self.save_programs()

    async def plans(self, feeds: Feeds) -> tuple[list[ExecutionPlan], list[str]]:
        """The plan of each stage, and the layers that the host computes between stages. Finding those takes a run."""
        prepared = await self.executor.compiler.prepare(self.stage, feeds, DeviceBindings(), exact=True)
        self.save_programs()
        if not prepared.trace.cut:
            return [prepared.plan], []
        if len(feeds.arrays) + len(feeds.tensors) < len(feeds.shapes):
            raise InputError("this graph's sizes depend on data, so it must be planned with arrays, not shapes")
        await self.run(self.request(feeds, observer=(collector := _PlanCollector(self.backend))))
        return list(collector.plans), list(collector.host_layers)

    async def trace(self, feeds: Feeds) -> Trace:
        """The trace of the first stage that holds for these feeds."""
        return (await self.executor.compiler.trace(self.stage, feeds))[0]

    def close(self) -> None:
        """Forgets the programs and frees the weights, now or when the last run that has begun is over."""
        self.closed = True
        self.executor.weights.close(self._running)
        self._free_if_over()

    def save_programs(self) -> None:
        """In the background. Closing the engine waits for it."""

        async def save(write: Callable[[], None]) -> None:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(write)

        while unsaved := self.executor.compiler.on_disk.unsaved:
            with suppress(DisposedError):
                self.jobs.start(partial(save, unsaved.popleft()))

    def _free_if_over(self) -> None:
        if self.closed and not self._running:
            self.executor.compiler.clear()

    def _batch_axes(self, trace: Trace) -> BatchAxes | None:
        """Where a trace's rows lie, if they are proven independent. If not, the reason is logged once."""
        found = batch_axes(trace)
        if isinstance(found, str) and found not in self._reasons:
            self._reasons.add(found)
            logger.warning("%s runs its items one at a time, because %s", self.name, found)
        return None if isinstance(found, str) else found

    async def _run_in_halves(self, feeds: Feeds, too_large: TensorTooLargeError) -> Outputs:
        trace = await self.trace(feeds)
        if not (axes := self.batch_axes(trace)) or (total := rows.row_count(feeds, axes)) < 2:
            raise too_large
        halves = [Feeds.of(half) for half in rows.split(feeds.arrays, axes.inputs, [total // 2, total - total // 2])]
        if not all(trace.bind(half.shapes, half.arrays) for half in halves):
            raise too_large
        return rows.join([await self.run(self.request(half)) for half in halves], axes.outputs)

    async def _run_stages(self, request: Request) -> dict[str, Data]:
        """Starts again if the memory manager preempts it, or if it can make do with less memory than it asked for.

        An observer is never preempted, since it would have seen the first attempt.
        """
        given: dict[str, Data] = {**request.feeds.arrays, **request.feeds.tensors, **request.feeds.containers}
        while True:
            try:
                with trio.CancelScope() as scope:
                    request.lease.scope = None if request.observer else scope
                    return await StagedRun(request, self.executor).stages(
                        request.stage, given, request.keep, request.into
                    )
            except OutOfMemoryError as error:
                self.memory.release(request.lease, request.borrowed)
                if isinstance(error, TensorTooLargeError) or not await self._make_do(request):
                    self.weight_store.stream_less()
                    weights = self.executor.weights
                    if not weights.streams and weights.resident_bytes > self.memory.capacity() // 4:
                        error.args = (f"{error} With stream_weights=True, weights need not fit all at once.",)
                    raise
                self.memory.trim()  # Or the next attempt would be given the same generous blocks.
            await self.memory.wait_to_restart(request.lease, request.borrowed)

    async def _make_do(self, request: Request) -> bool:
        """Turns to exact plans, or else to streaming more weights. False if neither is left."""
        if not request.may_restart or (request.observer and request.lease.resuming):
            return False
        if request.widened:
            request.exact, request.widened = True, False
            return True
        return await self.weight_store.stream_more()


class _PlanCollector:
    """An observer that only notes what a run went through."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.plans: dict[ExecutionPlan, None] = {}
        self.host_layers: dict[str, None] = {}

    async def execute(self, prepared: Prepared, phase: Phase, blocks: Mapping[BlockName, Block]) -> None:
        self.plans[prepared.plan] = None
        await self._backend.execute(phase.segments, blocks, key=None if prepared.plan.streams else prepared.plan)

    def host_layer(self, layer: Layer, start: float, end: float) -> None:
        self.host_layers[layer.name] = None
