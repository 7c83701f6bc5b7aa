"""Continuous batching: runs on different states wait for one another a moment, and then go together.

A run joins and leaves at any step, since nothing but its row numbers ties it to a batch. Each key has one line, whose
batches follow one another. Whoever arrives during one goes in the next.
"""

import logging
from collections.abc import Hashable
from copy import copy
from dataclasses import dataclass, field
from functools import partial

import trio

from lahar.graphs.errors import DisposedError, InputError, OutOfMemoryError
from lahar.graphs.tracing.carry import NotPooled
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.jobs import Job
from lahar.scheduler.state.contents import Outcome
from lahar.scheduler.state.pooled import Pools, Run

logger = logging.getLogger("lahar")


@dataclass(eq=False)
class _Line:
    pools: Pools
    waiting: dict[Job[Outcome], Run] = field(default_factory=dict)
    wake: trio.Event = field(default_factory=trio.Event)


class Gatherer:
    def __init__(self, executable: Executable, max_batch: int, max_delay: float) -> None:
        self._executable, self.max_batch, self._max_delay = executable, max_batch, max_delay
        self._lines: dict[Hashable, _Line] = {}
        self._apart: dict[Hashable, None] = {}
        """The stages whose runs have been found unable to go together."""
        self.states: set[Hashable] = set()
        """The open states. A batch waits for no more runs than there are of those."""

    async def run(self, run: Run) -> Outcome:
        """A run that is cancelled once its batch has begun still waits for that, to give its rows back."""
        pools, request = run.before.pools, run.request
        if self.max_batch == 1 or run.stage in self._apart or not request.is_plain or not request.feeds.arrays:
            return (await pools.run([run]))[0]
        if not (line := self._lines.get(run.key)):
            self._executable.jobs.start(partial(self._serve, run.key))
            line = self._lines[run.key] = _Line(pools)
        line.waiting[place := Job[Outcome]()] = run
        line.wake.set()
        try:
            await place.done.wait()
        except trio.Cancelled:
            if not line.waiting.pop(place, None):
                with trio.CancelScope(shield=True):
                    await place.done.wait()
                if not place.error:
                    place.result().contents.release()
            raise
        return place.result()

    async def _serve(self, key: Hashable) -> None:
        line, batch = self._lines[key], {}
        try:
            while line.waiting:
                # The wait counts from the end of the last batch, so that its members can be back in time for this one.
                with trio.move_on_after(self._max_delay):
                    while len(line.waiting) < min(self.max_batch, len(self.states)):
                        line.wake = trio.Event()
                        await line.wake.wait()
                batch = {place: line.waiting.pop(place) for place in list(line.waiting)[: self.max_batch]}
                await self._attempt(line.pools, batch)
        finally:
            del self._lines[key]
            for place in (*batch, *line.waiting):
                if not place.done.is_set():
                    place.fail(DisposedError("the engine was closed before this could finish"))
            line.waiting.clear()

    async def _attempt(self, pools: Pools, batch: dict[Job[Outcome], Run]) -> None:
        """Halves a batch that does not fit, or that holds a bad run, until the fault is one run's."""
        if not (runs := list(batch.values())):
            return
        try:
            if len(runs) == 1 or runs[0].stage not in self._apart:
                for place, outcome in zip(batch, await pools.run(runs), strict=True):
                    place.succeed(outcome)
                return
        except Exception as error:  # It belongs to the runs' callers.
            if len(runs) == 1 or not isinstance(error, InputError | OutOfMemoryError | NotPooled):
                for place in batch:
                    place.fail(copy(error))
                return
            if isinstance(error, NotPooled) and error.args:
                self._apart[runs[0].stage] = None
                logger.warning("%s runs its states one at a time, because %s", self._executable.name, error)
        halves = list(batch.items())
        await self._attempt(pools, dict(halves[: len(runs) // 2]))
        await self._attempt(pools, dict(halves[len(runs) // 2 :]))
