"""Takes a batch from the queue to its commit: picks a device, joins the feeds, runs, and parts the outputs again.

One request cannot fail the others. A batch that holds a bad request, or does not fit, is halved until the fault is
alone. A single request whose tensors are too large for the device has its rows halved.
"""

import math
import time
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial

from lahar.graphs.errors import InputError, OutOfMemoryError
from lahar.graphs.tracing.carry import NotPooled
from lahar.graphs.tracing.stacking import NotStackable
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.planning.planner import TensorTooLargeError
from lahar.scheduler.requests import rows
from lahar.scheduler.requests.joining import Kind, Sorter
from lahar.scheduler.requests.padding import trim
from lahar.scheduler.requests.request import Request
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Feeds, Outputs
from lahar.scheduler.runtime.jobs import engine_closed
from lahar.scheduler.runtime.replicas import Replicas
from lahar.scheduler.runtime.run import Run
from lahar.scheduler.runtime.stacks import Disagreement
from lahar.scheduler.state.states import States
from lahar.workers.eager import book, in_task


class Dispatcher:
    def __init__(self, replicas: Replicas) -> None:
        self.replicas, self.sorter = replicas, Sorter(replicas.first)
        self.states = {x.executable: States(x.executable) for x in replicas.each}
        self.on_batch: Callable[[Sequence[Request], float], None] | None = None
        """Is told of each batch that succeeds, and how many seconds it ran."""

    async def perform(self, requests: Sequence[Request], kind: Kind | None = None) -> None:
        """Ends each of the requests, unless it is cancelled."""
        live = [request for request in requests if not request.withdrawn]
        if not live:
            return
        start = time.perf_counter()
        try:
            results = await self._on_best_device(live, kind)
        except Exception as error:  # It belongs to the requests' callers.
            if len(live) == 1 or not isinstance(error, _SPLITTING):
                for number, request in enumerate(live):
                    self.end(request, copy(error) if number else error)
                return
            if kind and isinstance(error, NotStackable):
                self.sorter.keep_apart(kind.trace, str(error))
            size = 1 if isinstance(error, NotStackable) else (len(live) + 1) // 2
        else:
            seconds = time.perf_counter() - start
            if self.on_batch:
                self.on_batch(live, seconds)
            for request, outputs in zip(live, results, strict=True):
                request.seconds = seconds
                self.end(request, trim(outputs, request.unpadded) if request.unpadded else outputs)
            return
        for place in range(0, len(live), size):
            await self.perform(live[place : place + size], kind)

    def end(self, request: Request, result: Outputs | Exception | None = None) -> None:
        """With no result, the request was withdrawn or the engine is closing."""
        request.end(engine_closed() if result is None else result)
        if request.turn and request.withdrawn and request.executable:  # Its state may have been closed since.
            self.states[request.executable].tidy()

    async def _on_best_device(self, requests: Sequence[Request], kind: Kind | None) -> list[Outputs]:
        first = requests[0]
        try:
            if first.executable:
                return await self._run(requests, kind, first.executable)
            work = 1 + sum(math.prod(shape) for request in requests for shape in request.feeds.shapes.values())
            return await self.replicas.run(partial(self._run, requests, kind), work)
        except TensorTooLargeError as error:
            if len(requests) > 1 or first.turn or not first.is_plain:
                raise
            return [await self._in_halves(first, error)]

    async def _run(self, requests: Sequence[Request], kind: Kind | None, executable: Executable) -> list[Outputs]:
        first, members, alone = requests[0], [request.feeds for request in requests], len(requests) == 1
        axes = kind.axes if kind and not alone else None
        if kind and axes:
            members = [Feeds.of(rows.join([feeds.arrays for feeds in members], axes.inputs))]
            if not kind.trace.bind(members[0].shapes, members[0].arrays):
                raise Disagreement  # The proof does not cover a batch of this size.
        if executable.traces.files or first.observer:
            await in_task()

        lease, start = first.lease if alone else Lease(first.lease.name), time.perf_counter()
        run = Run(executable.executor, lease, [request.seed for request in requests], first.borrowed, first.observer)
        book(executable.begin, lease)
        try:
            if turns := [request.turn for request in requests if request.turn]:
                results = await self.states[executable].run(run, turns, members, first.keep, first.into)
            else:
                results = await executable.fit(
                    run, partial(run.attempt, executable.stage, members, first.keep, first.into)
                )
            if not first.is_plain:
                await _hand_over_tensors(first, executable, results[0])
        finally:
            book(executable.end, lease)
            for file in executable.traces.files:
                file.span("run", start, time.perf_counter(), model=executable.name, shapes=members[0].shapes)
        return rows.split(results[0], axes.outputs, [request.rows for request in requests]) if axes else results

    async def _in_halves(self, request: Request, too_large: TensorTooLargeError) -> Outputs:
        await in_task()
        feeds, trace = request.feeds, await self.replicas.first.trace(request.feeds)
        if not (axes := self.sorter.axes(trace)) or (total := rows.row_count(feeds, axes)) < 2:
            raise too_large
        halves = [Feeds.of(half) for half in rows.split(feeds.arrays, axes.inputs, [total // 2, total - total // 2])]
        if not all(trace.bind(half.shapes, half.arrays) for half in halves):
            raise too_large
        parts = [Request(request.lease.name, half, request.executable, request.seed) for half in halves]
        return rows.join([(await self._on_best_device([part], None))[0] for part in parts], axes.outputs)


_SPLITTING = InputError, OutOfMemoryError, Disagreement, NotPooled, NotStackable
"""The errors that a part of a batch may not have."""


async def _hand_over_tensors(request: Request, executable: Executable, outputs: Outputs) -> None:
    """Puts the caller's tensors in place of the outputs that stay on the device."""
    for name in request.keep:
        await in_task()  # A new tensor outlasts the run, so it must be in the accounts.
        assert request.context
        executable.memory.mark_written(outputs[name].block)
        outputs[name] = request.context.run(executable.tensors.adopt, outputs[name], name)
    outputs.update(request.destinations)
