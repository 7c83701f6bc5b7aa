"""Takes a batch from the queue to its commit: picks a device, joins the feeds, runs, and splits the outputs again.

One request cannot fail the others. A batch that holds a bad request, or does not fit, is halved until the failing
request runs alone. A single request whose tensors are too large for the device has its rows halved.
"""

import math
import time
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from operator import attrgetter

from lahar.graphs.errors import DeviceError, OutOfMemoryError
from lahar.graphs.ir.primitives import Epoch
from lahar.graphs.tracing.batching_proof import batch_axes
from lahar.graphs.tracing.traces import NotStackable
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.requests import concatenating
from lahar.scheduler.requests.joining import BatchKind, Classifier
from lahar.scheduler.requests.request import Request
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Feeds, Outputs
from lahar.scheduler.runtime.jobs import engine_closed
from lahar.scheduler.runtime.replicas import Replicas
from lahar.scheduler.runtime.run import Run
from lahar.scheduler.runtime.stacks import CannotShareBatch
from lahar.scheduler.state.states import States
from lahar.workers.eager import ensure_task

_SEED = attrgetter("seed")
"""Mapping this over the requests makes no Python call, as a comprehension would on every warm run."""


class Dispatcher:
    """Runs one model's batches, on any of its devices."""

    def __init__(self, replicas: Replicas) -> None:
        self.replicas, self.classifier = replicas, Classifier(replicas.first)
        self.states = {x.executable: States(x.executable) for x in replicas.all}
        self.on_batch: Callable[[Sequence[Request], float], None] | None = None
        """If set, it is called with each batch that succeeds and the seconds that the batch took."""

    async def perform(self, requests: Sequence[Request], kind: BatchKind | None = None) -> None:
        """Runs the requests as one batch, and ends each with its outputs or its error, unless this is cancelled."""
        start, first = time.perf_counter(), requests[0]
        try:
            if first.executable and len(requests) == 1:  # It runs under its own lease, which its commit releases.
                results = await self._run(first.executable, first.lease, requests, [first.feeds])
            elif first.executable:
                results = await self._join_and_run(requests, kind, first.executable)
            else:
                results = await self.replicas.run(partial(self._join_and_run, requests, kind), _element_count(requests))
        except Exception as error:  # It belongs to the requests' callers.
            failure = error
        else:
            seconds = time.perf_counter() - start
            if self.on_batch:
                self.on_batch(requests, seconds)
            for request, outputs in zip(requests, results, strict=True):
                request.seconds = seconds
                self.end(request, outputs)
            return
        await self._recover(requests, kind, failure)

    def end(self, request: Request, result: Outputs | Exception | None = None) -> None:
        """Ends a request with its outputs or its error. With neither, it was withdrawn or the engine is closing."""
        request.end(engine_closed() if result is None else result)
        if request.turn and request.withdrawn and request.executable:  # Its state may have been closed since.
            self.states[request.executable].release_unused()

    async def _join_and_run(
        self, requests: Sequence[Request], kind: BatchKind | None, executable: Executable
    ) -> list[Outputs]:
        """Runs the requests under a new lease, concatenated or stacked as their kind says. Returns their outputs."""
        axes = kind.axes if kind and len(requests) > 1 else None
        members = [request.feeds for request in requests]
        if kind and axes:
            members = [Feeds.of(concatenating.join([feeds.arrays for feeds in members], axes.inputs))]
            if not kind.trace.bind(members[0].shapes, members[0].arrays):
                raise CannotShareBatch  # The proof does not cover a batch of this size.
        executable.begin(lease := Lease(requests[0].lease.name))
        try:
            results = await self._run(executable, lease, requests, members)
        finally:
            executable.end(lease)
        return concatenating.split(results[0], axes.outputs, [x.rows for x in requests]) if axes else results

    async def _run(
        self, executable: Executable, lease: Lease, requests: Sequence[Request], members: Sequence[Feeds]
    ) -> list[Outputs]:
        """Returns the outputs for each of `members`, which the run stacks if there are several."""
        first, start = requests[0], time.perf_counter()
        if executable.chrome_traces.files or first.observer:
            await ensure_task()
        run = Run(executable.executor, lease, list(map(_SEED, requests)), first.borrowed, first.observer, first.epoch)
        try:
            if first.turn:
                turns = [request.turn for request in requests if request.turn]
                results = await self.states[executable].run(run, turns, members, first.keep, first.into)
            else:
                attempt = partial(run.attempt, executable.stage, members, first.keep, first.into)
                results = await executable.device.reclaimer.fit(attempt, run)
        finally:
            for file in executable.chrome_traces.files:
                file.span("run", start, time.perf_counter(), model=executable.name, shapes=members[0].shapes)
        if not first.is_batchable:
            await _hand_over_tensors(first, executable, results[0])
        return results

    async def _recover(self, requests: Sequence[Request], kind: BatchKind | None, error: Exception) -> None:
        """Handles a batch's error: retries in smaller parts if those may succeed, and otherwise fails every request."""
        first, size = requests[0], (len(requests) + 1) // 2
        if kind and isinstance(error, NotStackable):
            self.classifier.never_batch(kind.trace, str(error))
            size = 1
        if len(requests) > 1 and not isinstance(error, DeviceError):
            for place in range(0, len(requests), size):
                if part := [request for request in requests[place : place + size] if not request.withdrawn]:
                    await self.perform(part, kind)
        elif (
            isinstance(error, OutOfMemoryError) and first.is_batchable and not first.turn and self._is_oversized(first)
        ):
            self.end(first, await self._run_in_halves(first, error))
        else:
            for request in requests:
                self.end(request, error if request is first else copy(error))

    def _is_oversized(self, request: Request) -> bool:
        executables = (replica.executable for replica in self.replicas.all)
        return any(x.executor.compiler.is_oversized(x.stage, request.feeds) for x in executables)

    async def _run_in_halves(self, request: Request, too_large: OutOfMemoryError) -> Outputs | Exception:
        """Runs a request's rows in two halves and joins the outputs. Returns the error if it cannot be halved."""
        await ensure_task()
        feeds, trace = request.feeds, await self.replicas.first.full_trace(request.feeds)
        if isinstance(axes := batch_axes(trace), str) or (total := concatenating.row_count(feeds, axes)) < 2:
            return too_large
        halves = [
            Feeds.of(half) for half in concatenating.split(feeds.arrays, axes.inputs, [total // 2, total - total // 2])
        ]
        if not all(trace.bind(half.shapes, half.arrays) for half in halves):
            return too_large
        parts = [Request(request.lease.name, half, None, request.seed) for half in halves]
        epoch = request.epoch or Epoch.current
        for part in parts:
            part.epoch = epoch
            await self.perform([part])
            if part.error:
                return part.error
        return concatenating.join([part.result() for part in parts], axes.outputs)


def _element_count(requests: Sequence[Request]) -> int:
    """Returns how many elements are fed, at least 1, as a measure of a batch's work."""
    return 1 + sum(math.prod(shape) for request in requests for shape in request.feeds.shapes.values())


async def _hand_over_tensors(request: Request, executable: Executable, outputs: Outputs) -> None:
    """Puts the caller's tensors in place of the outputs that stay on the device."""
    for name in request.keep:
        await ensure_task()  # A new tensor outlasts the run, so the run's journal must be applied first.
        assert request.context is not None
        executable.memory.mark_written(outputs[name].block)
        outputs[name] = request.context.run(executable.tensors.adopt, outputs[name], name)
    outputs.update(request.destinations)
