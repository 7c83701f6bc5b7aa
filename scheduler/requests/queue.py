"""A model's queue. Runs, streams and HTTP requests all go through it, and share its batches.

    submit ─▶ its state's turn ─▶ _arrive ─▶ _classify ─▶ _add_to_batch ─▶ _start_due_batches ─▶ Dispatcher.perform
                                     └── a request that can join no other ───────────────────────────▲

    _unclassified   the requests whose kind (joining.py) is not known until something has been compiled, oldest first
    _filling        for each kind, the batch that can still take requests
    _full           the batches that can take no more, oldest first. Each kind with states has a line of its own, and
                    all batches without states share the line under None.
    _running        the batches that waited here and have started. Only these count as keeping a device busy.

It keeps these invariants:

1. Requests share a batch only if they are of one kind, and the batch has no more rows than any of them allows.
2. A full batch starts as soon as a device can take it. Any other waits until its oldest request is due, and goes on
   filling for as long as every device is busy: with a batch of its own kind, or with any two.
3. A batch with states waits only for batches of its own kind, so tokens never queue behind a prompt. It counts as full
   once every open state is in it or busy elsewhere. Its delay starts again when the batch before it ends, since that
   batch's states may be about to submit their next tokens.
4. Every request ends exactly once. A withdrawn request leaves its batch, and a batch that is left empty is cancelled.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import trio

from lahar.graphs.errors import DisposedError
from lahar.scheduler.requests.dispatcher import Dispatcher
from lahar.scheduler.requests.joining import BatchKind
from lahar.scheduler.requests.request import Request
from lahar.scheduler.runtime.jobs import Job
from lahar.workers.eager import Eager, apply_or_journal


@dataclass(eq=False)
class _Batch:
    """Requests that will run together. `kind` is None for a request that runs alone, and `job` is set at the start."""

    kind: BatchKind | None
    requests: dict[Request, None]
    rows: int = 0
    limit: float = math.inf
    """The least `max_batch` among its requests."""
    opened: float = field(default_factory=time.perf_counter)
    job: Job[None] | None = None

    @property
    def first(self) -> Request:
        return next(iter(self.requests))


class RequestQueue:
    """Joins one model's requests into batches, and starts them. The module's docstring has its invariants."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self._executable = dispatcher, dispatcher.replicas.first
        self._jobs = self._executable.jobs
        self._unclassified: deque[tuple[Request, Callable[[], Awaitable[BatchKind | Exception | None]]]] = deque()
        self._batches: dict[Request, _Batch | None] = {}
        """The batch of each request that has arrived and not ended, or None while the request is unclassified."""
        self._filling: dict[BatchKind | None, _Batch] = {}
        self._full: defaultdict[BatchKind | None, deque[_Batch]] = defaultdict(deque)
        self._running: set[_Batch] = set()
        self._wake: trio.Event | None = None
        """Wakes the `_serve` task. It is None while no batch waits, since that task then does not exist."""

    # What callers use

    def submit(self, request: Request) -> None:
        """Queues a request. One with a state first waits for the earlier operations on that state."""
        if not request.admit():
            return
        if request.turn:
            request.turn.slot.join(request.turn, partial(self._arrive, request))
        else:
            self._arrive(request)

    def eager(self, request: Request, may_block: Callable[[], bool] = lambda: False) -> Eager[None] | None:
        """Returns the request's run as an eager coroutine, or None if it must wait in the queue through `submit`.

        The caller starts the coroutine. Unless it ends at once, pass it to `take_over` before anything else happens in
        the engine.
        """
        self._jobs.check_open()
        if (
            self._may_join(request)
            or not request.executable
            or (request.turn and not request.turn.slot.may_run_eagerly)
        ):
            return None
        return Eager(partial(self._run_at_once, request), may_block)

    def take_over(self, request: Request, eager_run: Eager[None]) -> None:
        """Continues in a task an eager run that has to wait, or cleans up after one that Ctrl-C has interrupted."""
        if eager_run.is_waiting:
            self._start(_Batch(None, {request: None}), eager_run.take_over())
            return
        # Ctrl-C has interrupted the run, perhaps with the device still using blocks that nobody holds.
        assert request.executable
        eager_run.close()
        request.executable.backend.drain()
        if request.turn:
            request.turn.slot.repair(request.turn)

    def make_due(self, request: Request) -> None:
        """Makes a request due now, because no others are coming to join it."""
        if request.deadline > -math.inf:
            request.deadline = -math.inf
            self._wake_server()

    def withdraw(self, request: Request) -> None:
        """Cancels a request at any point, and leaves its state as it was. The rest of its batch goes on."""
        request.withdrawn, batch = True, self._batches.get(request)
        if request.turn:
            request.turn.slot.undo(request.turn)
        if batch and batch.job:
            if all(other.withdrawn for other in batch.requests):
                batch.job.scope.cancel()
        elif batch or request not in self._batches:
            self._remove_from_batch(request)
            self.dispatcher.end(request)
        if request.turn and (request.done.is_set() or not request.into):  # Later runs must not race it for a tensor.
            request.turn.slot.leave(request.turn)

    # From arrival to a batch

    async def _run_at_once(self, request: Request) -> None:
        """Does what `submit` would do for a request that has nothing to wait for."""
        if not request.admit():
            return
        if turn := request.turn:
            turn.slot.forget_previous()
            apply_or_journal(turn.slot.join, turn, lambda: None)
        await self.dispatcher.perform([request])

    def _may_join(self, request: Request) -> bool:
        """Whether the request could share a batch with another, now or after a delay."""
        if request.turn and request.executable and len(self.dispatcher.states[request.executable].open_slots) < 2:
            return False
        return (request.max_batch > 1 and request.is_batchable) or request.padded is not None

    def _arrive(self, request: Request) -> None:
        """Starts a request that can join no other, and classifies the rest. Its state's turn has come by now."""
        request.deadline = min(request.deadline, trio.current_time() + request.max_delay)
        if self._jobs.closed or not self._may_join(request):
            self._start(_Batch(None, {request: None}))
            return
        self._batches[request] = None
        # A warm request is classified on the spot, so that it never waits while another's trace is compiled.
        classifying = Eager(partial(self._classify, request))
        is_known, rest = classifying.start(), classifying.take_over()  # Its hold on the state is kept either way.
        if is_known:
            self._add_to_batch(request, classifying.result)
            return
        self._unclassified.append((request, rest))
        if len(self._unclassified) == 1:
            self._jobs.start(self._classify_backlog)

    async def _classify(self, request: Request) -> BatchKind | Exception | None:
        states = self.dispatcher.states[request.executable] if request.executable else None
        try:
            return await self.dispatcher.classifier.kind_of(request, states)
        except Exception as error:  # It is this request's alone.
            return error

    async def _classify_backlog(self) -> None:
        """Classifies the unclassified requests in one task, so that those which waited for one trace share a batch."""
        try:
            while self._unclassified:
                request, rest = self._unclassified[0]
                self._add_to_batch(request, await rest())
                self._unclassified.popleft()
        finally:
            self._abandon([request for request, _ in self._unclassified])
            self._unclassified.clear()

    def _add_to_batch(self, request: Request, kind: BatchKind | Exception | None) -> None:
        """Puts a classified request in the batch that is filling for its kind, or ends it if it has failed."""
        if request.withdrawn or isinstance(kind, Exception):
            self._remove_from_batch(request)
            self.dispatcher.end(request, kind if isinstance(kind, Exception) else None)
            return
        if request.turn and not kind:
            self._start(_Batch(None, {request: None}))
            return
        line = kind if request.turn else None  # The key in `_full`.
        if (batch := self._filling.pop(kind, None)) and batch.rows + request.rows > min(batch.limit, request.max_batch):
            self._full[line].append(batch)
            batch = None
        self._batches[request] = batch = batch or _Batch(kind, {})
        batch.requests[request] = None
        batch.rows, batch.limit = batch.rows + request.rows, min(batch.limit, request.max_batch)
        if kind and batch.rows < batch.limit:
            self._filling[kind] = batch
        else:
            self._full[line].append(batch)
        if self._wake is None and self._spawn(self._serve, [request]):
            self._wake = trio.Event()
        self._wake_server()

    def _remove_from_batch(self, request: Request) -> None:
        if batch := self._batches.pop(request, None):
            del batch.requests[request]
            batch.rows -= request.rows
            self._wake_server()

    # From a batch to its start

    def _wake_server(self) -> None:
        if self._wake is not None:
            self._wake.set()

    async def _serve(self) -> None:
        """The task that starts each waiting batch when its time comes. It ends when no batch waits."""
        for states in self.dispatcher.states.values():
            states.on_close = self._wake_server
        try:
            while self._filling or self._full:
                self._wake = trio.Event()
                due = self._start_due_batches()
                if self._filling or self._full:
                    with trio.move_on_at(due):
                        await self._wake.wait()
        finally:
            self._wake = None
            for states in self.dispatcher.states.values():
                states.on_close = None  # The cycle would keep a closed model's weights in the host's memory.
            self._abandon([request for batch in self._waiting() for request in batch.requests])

    def _start_due_batches(self) -> float:
        """Starts the batches that are full or due and that a device can take. Returns when the next will be due."""
        now, due = trio.current_time(), math.inf
        for kind, batch in list(self._filling.items()):
            if not batch.requests:
                del self._filling[kind]
                continue
            deadline = -math.inf if self._has_all_states(batch) else min(x.deadline for x in batch.requests)
            if deadline > now:
                due = min(due, deadline)
            elif self._may_start(batch, deadline):
                self._start_waiting(self._filling.pop(kind))
        for key, line in list(self._full.items()):
            while line and (not line[0].requests or self._may_start(line[0], -math.inf)):
                self._start_waiting(line.popleft())
            if not line:
                del self._full[key]
        return due

    def _start_waiting(self, batch: _Batch) -> None:
        """Starts a batch that has waited in the queue, unless all its requests have been withdrawn."""
        if batch.requests:
            for file in self._executable.chrome_traces.files:
                details = {"model": self._executable.name, "items": len(batch.requests)}
                file.span("batching", batch.opened, time.perf_counter(), **details)
            self._running.add(batch)
            self._start(batch)

    def _waiting(self) -> Iterator[_Batch]:
        return chain(self._filling.values(), *self._full.values())

    def _has_all_states(self, batch: _Batch) -> bool:
        """Whether every open state is in this batch, or busy with one of another kind."""
        if not (batch.first.turn and (executable := batch.first.executable)):
            return False
        others = (x for x in chain(self._running, self._waiting()) if x.kind != batch.kind and x.requests)
        elsewhere = sum(len(x.requests) for x in others if x.first.turn and x.first.executable is executable)
        return batch.rows + elsewhere >= len(self.dispatcher.states[executable].open_slots)

    def _may_start(self, batch: _Batch, deadline: float) -> bool:
        """Whether the devices can take this batch now. A `deadline` of -inf means that waiting would not fill it."""
        same_kind = sum(other.kind == batch.kind for other in self._running)
        if batch.first.turn:
            return not same_kind
        devices = [replica.device.backend for replica in self.dispatcher.replicas.usable()]
        running = sum(not other.first.turn for other in self._running)
        if deadline == -math.inf:  # One batch for each worker, and one more that is ready when a worker comes free.
            return running < sum(device.workers + 1 for device in devices)
        return running < 2 * len(devices) and same_kind < len(devices)

    def _start(self, batch: _Batch, rest: Callable[[], Awaitable[None]] | None = None) -> None:
        """Starts a task for the batch. If its run began eagerly, `rest` is what remains of that run."""
        requests = list(batch.requests)
        self._batches.update(dict.fromkeys(requests, batch))
        batch.job = self._spawn(partial(self._perform, batch, rest), requests)

    async def _perform(self, batch: _Batch, rest: Callable[[], Awaitable[None]] | None) -> None:
        """A batch's task: runs it, and makes sure that each of its requests ends."""
        error = None
        try:
            if rest:
                await rest()
            elif requests := [request for request in batch.requests if not request.withdrawn]:
                await self.dispatcher.perform(requests, batch.kind)
        except Exception as fault:  # A fault of Lahar's own. The callers are the only ones who can be told.
            error = fault
        finally:
            self._running.discard(batch)
            for request in batch.requests:
                del self._batches[request]
                self.dispatcher.end(request, error)
            if batch.kind and batch.first.turn and (following := self._filling.get(batch.kind)):
                for request in following.requests:
                    request.deadline = trio.current_time() + request.max_delay
            self._wake_server()

    def _spawn(self, work: Callable[[], Awaitable[None]], requests: list[Request]) -> Job[None] | None:
        """Starts a task for these requests or, if the engine has closed, ends them."""
        try:
            return self._jobs.start(work)
        except DisposedError:
            self._abandon(requests)
            return None

    def _abandon(self, requests: list[Request]) -> None:
        for request in requests:
            self._batches.pop(request, None)
            self.dispatcher.end(request)
