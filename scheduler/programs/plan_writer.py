"""Writes plans to disk once their model is idle. A new bucket comes amid warm runs, which writing would slow."""

from collections import deque

import trio

from lahar.graphs.cache import disk, versioned
from lahar.graphs.cache.objects import Writer
from lahar.graphs.ir.sizes import Sizes
from lahar.scheduler.planning.plan import ExecutionPlan

IDLE, LONGEST_WAIT = 0.25, 60
"""A model counts as idle after `IDLE` seconds in which no run ends. Plans wait at most `LONGEST_WAIT` for that."""

MOST_WAITING = 128


class PlanWriter:
    """The plans that wait to be written. It holds nothing of the graph, so it keeps no closed model's weights alive."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, Sizes, ExecutionPlan]] = deque(maxlen=MOST_WAITING)
        self._has_run = self._has_task = False

    def add(self, key: str, sizes: Sizes, plan: ExecutionPlan) -> None:
        self._waiting.append((key, sizes, plan))

    def note_run(self) -> bool:
        """Notes that a run has ended. Returns whether the caller must start `write_when_idle`."""
        self._has_run = True
        if self._has_task or not self._waiting:
            return False
        self._has_task = True
        return True

    async def write_when_idle(self) -> None:
        """Writes the waiting plans once the model is idle, or at once if cancelled, as by closing the engine."""
        try:
            with trio.move_on_after(LONGEST_WAIT):
                while self._has_run:
                    self._has_run = False
                    await trio.sleep(IDLE)
        finally:
            try:
                with trio.CancelScope(shield=True):
                    while self._waiting:
                        await trio.to_thread.run_sync(_write, *self._waiting.popleft())
            finally:
                self._has_task = False


@disk.optional_write()
def _write(key: str, sizes: Sizes, plan: ExecutionPlan) -> None:
    versioned.keep("plans", key, Writer(list(sizes.values)).write(plan))
