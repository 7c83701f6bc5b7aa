"""The batcher, which joins items into batches where that is proven not to change an answer.

    add ─▶ _arrivals ─▶ _sort ─▶ _filling, _waiting ─▶ _launch ─▶ _perform ─▶ Replicas.run

    _arrivals   items whose trace has not been looked up yet, oldest first
    _filling    for each trace and set of other axes, the batch that can still take items
    _waiting    the batches that have not started, oldest first
    _running    the batches that have started: at most one for each worker, and one to be ready when a worker is
    _wake       set while the `_gather` task exists, which is only while something arrives or waits

It keeps these invariants:

1. Items share a batch only if one trace holds for each and for the whole, and its rows are proven independent
   (graphs/tracing/batching_proof.py). Any other item is a batch of its own.
2. A batch that is full starts when there is a place. Any other waits until its oldest item is due, and goes on filling
   for as long as every device is busy: with a batch of its own kind, or with any two.
3. Every item that is not withdrawn ends exactly once, with its own outputs or an error.
4. One item cannot fail the others. A batch that holds a bad item, or does not fit, is halved until the fault is alone.
5. A withdrawn item leaves its batch, and a batch that is left empty is cancelled.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial

import trio

from lahar.graphs.errors import DisposedError, InputError, OutOfMemoryError
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.tracing.batching_proof import BatchAxes
from lahar.graphs.tracing.traces import Trace
from lahar.scheduler.batching.padding import trim
from lahar.scheduler.runtime import rows
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.runtime.jobs import Job
from lahar.scheduler.runtime.replicas import Replicas
from lahar.scheduler.runtime.request import Outputs


class Item(Job[Outputs]):
    """One caller's feeds, on their way through a batch."""

    def __init__(self, feeds: Feeds, deadline: float, padded: Feeds | None) -> None:
        super().__init__()
        self.feeds, self.deadline, self.padded = feeds, deadline, padded
        self.unpadded: Shapes | None = None
        """What to trim its outputs to."""
        self.rows = 1
        self.batch: _Batch | None = None


@dataclass(eq=False)
class _Batch:
    trace: Trace
    axes: BatchAxes | None
    kind: Hashable
    items: dict[Item, None] = field(default_factory=dict)
    rows: int = 0
    full: bool = False
    opened: float = field(default_factory=time.perf_counter)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Batcher:
    """`on_batch` is told of the items of each batch that succeeds, and how many seconds it ran."""

    def __init__(
        self,
        replicas: Replicas,
        max_batch: int,
        max_delay: float,
        on_batch: Callable[[Sequence[Item], float], None] = lambda items, seconds: None,
    ) -> None:
        self._replicas, self._executable = replicas, replicas.first
        self._max_batch, self._max_delay, self._on_batch = max_batch, max_delay, on_batch
        self._arrivals: deque[Item] = deque()
        self._filling: dict[Hashable, _Batch] = {}
        self._waiting: list[_Batch] = []
        self._running: set[_Batch] = set()
        self._wake: trio.Event | None = None

    def add(self, feeds: Feeds, padded: Feeds | None = None) -> Item:
        item = Item(feeds, trio.current_time() + self._max_delay, padded)
        if self._wake is None:
            self._executable.jobs.start(self._gather)
            self._wake = trio.Event()
        self._arrivals.append(item)
        self._wake.set()
        return item

    async def run(self, feeds: Feeds) -> Outputs:
        item = self.add(feeds)
        try:
            return await item.wait()
        finally:
            self.withdraw(item)

    def hurry(self, item: Item) -> None:
        """Makes an item due now, because no others are coming to join it."""
        if item.deadline > -math.inf and self._wake is not None:
            item.deadline = -math.inf
            self._wake.set()

    def withdraw(self, item: Item) -> None:
        """Cancels an item. The rest of its batch goes on."""
        item.scope.cancel()
        if batch := item.batch:
            batch.items.pop(item, None)
            batch.rows -= item.rows
            item.batch = None
            if not batch.items:
                batch.scope.cancel()
                self.hurry(item)

    async def _gather(self) -> None:
        try:
            while self._arrivals or self._waiting:
                self._wake = trio.Event()
                while self._arrivals:
                    await self._sort(self._arrivals[0])
                    self._arrivals.popleft()
                due = self._launch()
                if self._waiting:
                    with trio.move_on_at(due):
                        await self._wake.wait()
        finally:
            self._wake = None
            _fail([*self._arrivals, *(item for batch in self._waiting for item in batch.items)])

    async def _sort(self, item: Item) -> None:
        try:
            trace = await self._pad(item) or await self._executable.trace(item.feeds)
        except Exception as error:  # It is this item's alone.
            item.fail(error)
            return
        if item.scope.cancel_called:
            return
        axes = self._executable.batch_axes(trace) if self._max_batch > 1 else None
        key = (trace, rows.batch_key(item.feeds, axes)) if axes else None
        item.rows = rows.row_count(item.feeds, axes) if axes else self._max_batch
        batch = self._filling.get(key)
        if not batch or batch.full or not batch.items or batch.rows + item.rows > self._max_batch:
            if batch:
                batch.full = True
            self._waiting.append(batch := _Batch(trace, axes, key))
            self._filling[key] = batch
        batch.items[item], item.batch = None, batch
        batch.rows += item.rows
        batch.full = batch.rows >= self._max_batch

    async def _pad(self, item: Item) -> Trace | None:
        """Takes the padded feeds, if one trace holds both for them and for the item as it came."""
        if item.padded is None:
            return None
        try:
            trace = await self._executable.trace(item.padded)
        except InputError:
            return None
        if not trace.is_whole or not (sizes := trace.bind(item.feeds.shapes, item.feeds.arrays)):
            return None
        item.feeds, item.unpadded = item.padded, {name: sizes.shape(x.shape) for name, x in trace.outputs.items()}
        return trace

    def _launch(self) -> float:
        """Starts the batches that should go, and says when the next will be due."""
        now, due, waiting = trio.current_time(), math.inf, []
        for batch in self._waiting:
            if batch.items and not self._has_place(batch):
                waiting.append(batch)
            elif batch.items:
                deadline = now if batch.full else min(item.deadline for item in batch.items)
                if deadline <= now:
                    self._executable.jobs.start(partial(self._perform, batch))
                    self._running.add(batch)
                    batch.full = True
                else:
                    waiting.append(batch)
                    due = min(due, deadline)
        self._waiting = waiting
        self._filling = {key: batch for key, batch in self._filling.items() if batch.items and not batch.full}
        return due

    def _has_place(self, batch: _Batch) -> bool:
        devices = [replica.device.backend for replica in self._replicas.working()]
        if batch.full or any(item.deadline == -math.inf for item in batch.items):
            return len(self._running) < sum(device.workers + 1 for device in devices)
        alike = sum(other.kind == batch.kind for other in self._running)
        return len(self._running) < 2 * len(devices) and alike < len(devices)

    async def _perform(self, batch: _Batch) -> None:
        for file in self._executable.traces.files:
            file.span(
                "batching", batch.opened, time.perf_counter(), model=self._executable.name, items=len(batch.items)
            )
        try:
            with batch.scope:
                await self._attempt(batch, list(batch.items))
        finally:
            _fail(list(batch.items))
            self._running.remove(batch)
            if self._wake is not None:
                self._wake.set()

    async def _attempt(self, batch: _Batch, items: list[Item]) -> None:
        """Halves a batch that does not fit, or that holds a bad item, until the fault is one item's."""
        if not (items := [item for item in items if item in batch.items]):
            return
        start = time.perf_counter()
        try:
            results = await self._run(batch, items)
        except Exception as error:  # It belongs to the items' callers.
            if len(items) == 1 or not isinstance(error, InputError | OutOfMemoryError):
                _fail(items, error)
                return
            results = None
        if results is None:
            await self._attempt(batch, items[: len(items) // 2])
            await self._attempt(batch, items[len(items) // 2 :])
            return
        self._on_batch(items, time.perf_counter() - start)
        for item, outputs in zip(items, results, strict=True):
            item.batch = None
            item.succeed(trim(outputs, item.unpadded) if item.unpadded else outputs)

    async def _run(self, batch: _Batch, items: list[Item]) -> list[Outputs] | None:
        """None if the proof that rows are independent does not cover a batch of this size."""
        if len(items) == 1:
            return [await self._replicas.run(items[0].feeds)]
        assert batch.axes
        feeds = Feeds.of(rows.join([item.feeds.arrays for item in items], batch.axes.inputs))
        if not batch.trace.bind(feeds.shapes, feeds.arrays):
            return None
        return rows.split(await self._replicas.run(feeds), batch.axes.outputs, [item.rows for item in items])


def _fail(items: list[Item], error: Exception | None = None) -> None:
    """Each caller gets an error of its own to raise."""
    error = error or DisposedError("the engine was closed before this could finish")
    for number, item in enumerate(items):
        if not item.done.is_set():
            item.fail(copy(error) if number else error)
