"""Gathers items into batches, where that cannot change an answer."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache, partial

import trio

from lahar.graphs.errors import DisposedError, InputError, OutOfMemoryError
from lahar.graphs.independence import BatchAxes, batch_axes
from lahar.graphs.trace import Shapes, Trace
from lahar.scheduler import rows
from lahar.scheduler.execution import Means
from lahar.scheduler.feeds import Feeds
from lahar.scheduler.jobs import Job
from lahar.scheduler.planner import TensorTooLargeError
from lahar.scheduler.run import Outputs, Run

logger = logging.getLogger("lahar")

KNOWN_SHAPES = 1024


class Joining:
    """What is known of one model about which feeds may be joined."""

    def __init__(self, means: Means) -> None:
        self.means = means
        self._traces: dict[Hashable, Trace] = {}
        self._reasons: set[str] = set()
        self.axes = lru_cache(16)(self._axes)

    async def trace(self, feeds: Feeds) -> Trace:
        compiler, stage = self.means.compiler, self.means.stage
        if not (trace := self._traces.get(compiler.key(stage, feeds))):
            trace = await compiler.trace(stage, feeds)
            if len(self._traces) >= KNOWN_SHAPES:
                self._traces.clear()
            self._traces[compiler.key(stage, feeds)] = trace
        return trace

    async def run(self, feeds: Feeds) -> Outputs:
        """Runs arrays. If a tensor would be larger than the device can allocate, it takes the rows in halves."""
        try:
            return await Run(self.means, feeds).perform()
        except TensorTooLargeError:
            trace = await self.trace(feeds)
            if not (axes := self.axes(trace)) or (count := rows.row_count(feeds, axes)) < 2:
                raise
            halves = [Feeds.of(half) for half in rows.part(feeds.arrays, axes.inputs, [count // 2, count - count // 2])]
            if not all(trace.bind(half.shapes, half.arrays) for half in halves):
                raise
        return rows.join([await self.run(half) for half in halves], axes.outputs)

    def _axes(self, trace: Trace) -> BatchAxes | None:
        found = batch_axes(trace)
        if isinstance(found, str) and found not in self._reasons:
            self._reasons.add(found)
            logger.warning("%s runs its items one at a time, because %s", self.means.name, found)
        return None if isinstance(found, str) else found


class Item(Job[Outputs]):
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
    items: dict[Item, None] = field(default_factory=dict)
    rows: int = 0
    full: bool = False
    opened: float = field(default_factory=time.perf_counter)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Batcher:
    """A batch leaves when it is full or its oldest item is due, and goes on filling while the workers are busy."""

    def __init__(
        self,
        joining: Joining,
        start: Callable[[Callable[[], Awaitable[None]]], object],
        max_batch: int,
        max_delay: float,
    ) -> None:
        self._joining, self._start, self._max_batch, self._max_delay = joining, start, max_batch, max_delay
        self._arrivals: deque[Item] = deque()
        self._filling: dict[Hashable, _Batch] = {}
        self._waiting: list[_Batch] = []
        self._places = joining.means.crew.workers + 1
        self._wake: trio.Event | None = None
        """Set while `_gather` runs."""

    def add(self, feeds: Feeds, padded: Feeds | None = None) -> Item:
        item = Item(feeds, trio.current_time() + self._max_delay, padded)
        if self._wake is None:
            self._start(self._gather)
            self._wake = trio.Event()
        self._arrivals.append(item)
        self._wake.set()
        return item

    def hurry(self, item: Item) -> None:
        """No company is coming for this item."""
        if item.deadline > -math.inf and self._wake is not None:
            item.deadline = -math.inf
            self._wake.set()

    def withdraw(self, item: Item) -> None:
        """The rest of its batch goes on, if there is any."""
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
            trace = await self._pad(item) or await self._joining.trace(item.feeds)
        except Exception as error:  # It is this item's alone.
            item.fail(error)
            return
        if item.scope.cancel_called:
            return
        axes = self._joining.axes(trace) if self._max_batch > 1 else None
        key = (trace, rows.kinship(item.feeds, axes)) if axes else None
        item.rows = rows.row_count(item.feeds, axes) if axes else self._max_batch
        batch = self._filling.get(key)
        if not batch or batch.full or not batch.items or batch.rows + item.rows > self._max_batch:
            if batch:
                batch.full = True
            self._waiting.append(batch := _Batch(trace, axes))
            self._filling[key] = batch
        batch.items[item], item.batch = None, batch
        batch.rows += item.rows
        batch.full = batch.rows >= self._max_batch

    async def _pad(self, item: Item) -> Trace | None:
        """Takes the padded feeds, if one trace holds both for them and for the item as it came."""
        if item.padded is None:
            return None
        try:
            trace = await self._joining.trace(item.padded)
        except InputError:
            return None
        if trace.cut or not (sizes := trace.bind(item.feeds.shapes, item.feeds.arrays)):
            return None
        item.feeds, item.unpadded = item.padded, {name: sizes.shape(x.shape) for name, x in trace.outputs.items()}
        return trace

    def _launch(self) -> float:
        """Starts the batches that should go, and says when the next will be due."""
        now, due, waiting = trio.current_time(), math.inf, []
        for batch in self._waiting:
            if batch.items and not self._places:
                waiting.append(batch)
            elif batch.items:
                deadline = now if batch.full else min(item.deadline for item in batch.items)
                if deadline <= now:
                    self._start(partial(self._perform, batch))
                    self._places, batch.full = self._places - 1, True
                else:
                    waiting.append(batch)
                    due = min(due, deadline)
        self._waiting = waiting
        self._filling = {key: batch for key, batch in self._filling.items() if batch.items and not batch.full}
        return due

    async def _perform(self, batch: _Batch) -> None:
        means = self._joining.means
        for file in means.pool.journal.files:
            file.span("batching", batch.opened, time.perf_counter(), model=means.name, items=len(batch.items))
        try:
            with batch.scope:
                await self._attempt(batch, list(batch.items))
        finally:
            _fail(list(batch.items))
            self._places += 1
            if self._wake is not None:
                self._wake.set()

    async def _attempt(self, batch: _Batch, items: list[Item]) -> None:
        """Halves a batch that does not fit, or that holds a bad item, until the fault is one item's."""
        items = [item for item in items if item in batch.items]
        try:
            results = await self._run(batch, items) if items else []
        except Exception as error:  # It belongs to the items' callers.
            if len(items) == 1 or not isinstance(error, InputError | OutOfMemoryError):
                _fail(items, error)
                return
            results = None
        if results is None:
            await self._attempt(batch, items[: len(items) // 2])
            await self._attempt(batch, items[len(items) // 2 :])
            return
        for item, outputs in zip(items, results, strict=True):
            item.batch = None
            item.succeed(rows.trim(outputs, item.unpadded) if item.unpadded else outputs)

    async def _run(self, batch: _Batch, items: list[Item]) -> list[Outputs] | None:
        """None if the proof that rows are independent does not cover a batch of this size."""
        if len(items) == 1:
            return [await self._joining.run(items[0].feeds)]
        assert batch.axes
        feeds = Feeds.of(rows.join([item.feeds.arrays for item in items], batch.axes.inputs))
        if not batch.trace.bind(feeds.shapes, feeds.arrays):
            return None
        return rows.part(await self._joining.run(feeds), batch.axes.outputs, [item.rows for item in items])


def _fail(items: list[Item], error: Exception | None = None) -> None:
    """Each caller gets an error of its own to raise."""
    error = error or DisposedError("the engine was closed before this could finish")
    for number, item in enumerate(items):
        if not item.done.is_set():
            item.fail(copy(error) if number else error)
