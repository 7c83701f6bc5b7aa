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
from lahar.graphs.tracing.ragged import NotStackable
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.planning.planner import TensorTooLargeError
from lahar.scheduler.requests import rows
from lahar.scheduler.requests.joining import Kind, Sorter
from lahar.scheduler.requests.request import Request
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Feeds, Outputs
from lahar.scheduler.runtime.jobs import engine_closed
from lahar.scheduler.runtime.replicas import Replicas
from lahar.scheduler.runtime.run import Run
from lahar.scheduler.runtime.stacks import Disagreement
from lahar.scheduler.state.states import States
from lahar.workers.eager import in_task


class Dispatcher:
    def __init__(self, replicas: Replicas) -> None:
        self.replicas, self.sorter = replicas, Sorter(replicas.first)
        self.states = {x.executable: States(x.executable) for x in replicas.each}
        self.on_batch: Callable[[Sequence[Request], float], None] | None = None
        """Is told of each batch that succeeds, and how many seconds it ran."""

    async def perform(self, requests: Sequence[Request], kind: Kind | None = None) -> None:
        """Ends each of the requests, unless it is cancelled."""
        start, first = time.perf_counter(), requests[0]
        try:
            if first.executable:
                results = await self._run(requests, kind, first.executable)
            else:
                results = await self.replicas.run(partial(self._run, requests, kind), _work(requests))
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
        """With no result, the request was withdrawn or the engine is closing."""
        request.end(engine_closed() if result is None else result)
        if request.turn and request.withdrawn and request.executable:  # Its state may have been closed since.
            self.states[request.executable].tidy()

    async def _run(self, requests: Sequence[Request], kind: Kind | None, executable: Executable) -> list[Outputs]:
        first = requests[0]
        members, seeds, turns, lease = [first.feeds], [first.seed], [first.turn] if first.turn else [], first.lease
        axes = None
        if kind and len(requests) > 1:
            members, seeds, lease, axes = (
                _joined(requests, kind),
                [x.seed for x in requests],
                Lease(lease.name),
                kind.axes,
            )
            turns = [request.turn for request in requests if request.turn]
        if executable.traces.files or first.observer:
            await in_task()

        run, start = Run(executable.executor, lease, seeds, first.borrowed, first.observer), time.perf_counter()
        if is_own := lease is not first.lease or not first.executable:  # A request's own has begun with it.
            executable.begin(lease)
        try:
            if turns:
                results = await self.states[executable].run(run, turns, members, first.keep, first.into)
            else:
                attempt = partial(run.attempt, executable.stage, members, first.keep, first.into)
                results = await executable.device.room.fit(attempt, run)
            if not first.is_plain:
                await _hand_over_tensors(first, executable, results[0])
        finally:
            if is_own:
                executable.end(lease)
            for file in executable.traces.files:
                file.span("run", start, time.perf_counter(), model=executable.name, shapes=members[0].shapes)
        return rows.split(results[0], axes.outputs, [request.rows for request in requests]) if axes else results

    async def _recover(self, requests: Sequence[Request], kind: Kind | None, error: Exception) -> None:
        """Goes on in smaller parts, where those may not have the error."""
        first, size = requests[0], (len(requests) + 1) // 2
        if kind and isinstance(error, NotStackable):
            self.sorter.keep_apart(kind.trace, str(error))
            size = 1
        if len(requests) > 1 and isinstance(
            error, InputError | OutOfMemoryError | Disagreement | NotPooled | NotStackable
        ):
            for place in range(0, len(requests), size):
                if part := [request for request in requests[place : place + size] if not request.withdrawn]:
                    await self.perform(part, kind)
        elif isinstance(error, TensorTooLargeError) and first.is_plain and not first.turn:
            self.end(first, await self._in_halves(first, error))
        else:
            for request in requests:
                self.end(request, error if request is first else copy(error))

    async def _in_halves(self, request: Request, too_large: TensorTooLargeError) -> Outputs | Exception:
        await in_task()
        feeds, trace = request.feeds, await self.replicas.first.trace(request.feeds)
        if not (axes := self.sorter.axes(trace)) or (total := rows.row_count(feeds, axes)) < 2:
            return too_large
        halves = [Feeds.of(half) for half in rows.split(feeds.arrays, axes.inputs, [total // 2, total - total // 2])]
        if not all(trace.bind(half.shapes, half.arrays) for half in halves):
            return too_large
        parts = [Request(request.lease.name, half, None, request.seed) for half in halves]
        for part in parts:
            await self.perform([part])
            if part.error:
                return part.error
        return rows.join([part.result() for part in parts], axes.outputs)


def _work(requests: Sequence[Request]) -> int:
    return 1 + sum(math.prod(shape) for request in requests for shape in request.feeds.shapes.values())


def _joined(requests: Sequence[Request], kind: Kind) -> list[Feeds]:
    """One set of feeds if they are concatenated, and else each request's, for the run to stack."""
    if not kind.axes:
        return [request.feeds for request in requests]
    feeds = Feeds.of(rows.join([request.feeds.arrays for request in requests], kind.axes.inputs))
    if not kind.trace.bind(feeds.shapes, feeds.arrays):
        raise Disagreement  # The proof does not cover a batch of this size.
    return [feeds]


async def _hand_over_tensors(request: Request, executable: Executable, outputs: Outputs) -> None:
    """Puts the caller's tensors in place of the outputs that stay on the device."""
    for name in request.keep:
        await in_task()  # A new tensor outlasts the run, so it must be in the accounts.
        assert request.context
        executable.memory.mark_written(outputs[name].block)
        outputs[name] = request.context.run(executable.tensors.adopt, outputs[name], name)
    outputs.update(request.destinations)
