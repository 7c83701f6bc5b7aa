"""An executable: one model on one device, with its programs, plans and weights.

The backend keeps the plans' recorded command buffers, since they belong to the memory that they were recorded for.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from lahar.graphs.errors import DisposedError
from lahar.graphs.ir.values import check_interrupted
from lahar.graphs.model.graph import Graph
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.traces import Trace
from lahar.scheduler.chrome_trace import ChromeTraces
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.programs.program_cache import ProgramCache
from lahar.scheduler.runtime.device import Device
from lahar.scheduler.runtime.executor import Executor
from lahar.scheduler.runtime.feeds import Data, Feeds, Outputs, check_feeds
from lahar.scheduler.runtime.jobs import Jobs
from lahar.scheduler.runtime.run import Run
from lahar.workers.backend import Block
from lahar.workers.eager import ensure_task


class Executable:
    """One model on one device. It tracks the runs under way, so that a closed model is freed only after them."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        on_disk: ProgramCache,
        device: Device,
        jobs: Jobs,
        chrome_traces: ChromeTraces,
        *,
        precision: str,
        queues: int,
        stream_weights: bool,
    ) -> None:
        self.name, self.graph, self.device, self.jobs, self.chrome_traces = name, graph, device, jobs, chrome_traces
        self.backend, self.tensors, self.memory = device.backend, device.tensors, device.tensors.memory
        self.stage, self.closed = Stage.of(graph), False
        target, queues = replace(self.backend.target, precision=precision), min(queues, self.backend.workers)
        self.executor = Executor(name, on_disk, device, chrome_traces, target, queues, stream_weights)
        self._running: set[Lease] = set()

    def check(self, feeds: Mapping[str, Any], *, shapes_only: bool = False) -> Feeds:
        """Checks a caller's feeds against the graph's inputs. Any thread may call it."""
        return check_feeds(self.stage.inputs, self.tensors, feeds, shapes_only=shapes_only)

    def check_open(self) -> None:
        self.jobs.check_open()
        if self.closed:
            raise DisposedError(f"{self.name} has been closed")

    def begin(self, lease: Lease, borrowed: Iterable[Block] = ()) -> None:
        """Registers a run. Until `end`, its lease holds these blocks, and closing the model frees nothing."""
        self._running.add(lease)
        self.memory.store.hold(lease, borrowed)

    def end(self, lease: Lease) -> None:
        """Releases a run's lease, and frees a closed model if this was its last run. Calling it twice is safe."""
        self._running.discard(lease)
        self._free_if_over()
        self.memory.release(lease)
        self.save_programs()

    async def compute(self, stage: Stage, given: Mapping[str, Data], into: Mapping[str, DeviceArray] = {}) -> Outputs:
        """Runs one of the stages in copy_stages.py. It reclaims no memory, and the caller must hold the tensors."""
        self.begin(lease := Lease(f"a copy for {self.name}"))
        try:
            run = Run(self.executor, lease)
            run.exact = True
            return (await run.attempt(stage, [Feeds.for_stage(stage, given)], into=into))[0]
        finally:
            self.end(lease)

    async def full_trace(self, feeds: Feeds) -> Trace:
        """Returns the first stage's trace for these feeds, with the values that the program's outline lacks."""
        details = (await self.executor.compiler.program(self.stage, feeds))[0].details
        if not details.is_read:
            await ensure_task()
            await trio.to_thread.run_sync(details.get)
        return details.get()[0].trace

    def close(self) -> None:
        """Forgets the programs and frees the weights, now or when the last run that has begun is over."""
        self.closed = True
        self.executor.weights.close(self._running)
        self._free_if_over()

    def save_programs(self) -> None:
        """Starts writing new programs and plans to disk. Closing the engine waits for the writes.

        They go one after another, so that they leave threads for runs.
        """
        on_disk = self.executor.compiler.on_disk
        if on_disk.plans.note_run():
            with suppress(DisposedError):
                self.jobs.start(on_disk.plans.write_when_idle)
        if unsaved := on_disk.unsaved:
            with suppress(DisposedError):
                self.jobs.start(partial(_save, [unsaved.popleft() for _ in range(len(unsaved))]))

    def _free_if_over(self) -> None:
        if self.closed and not self._running:
            self.executor.compiler.clear()
            self.device.weights.stream_less()


async def _save(writes: Iterable[Callable[[], None]]) -> None:
    check_interrupted.set(lambda: None)  # A job is interrupted when its engine closes, but this one must finish.
    with trio.CancelScope(shield=True):
        for write in writes:
            await trio.to_thread.run_sync(write)
