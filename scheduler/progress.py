"""Says what a model is busy with while its first run is being prepared, once that has taken a while."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from lahar.scheduler.chrome_trace import ChromeTraces

LOG_INTERVAL = 1.0
"""How many seconds pass before the first log line, and between two lines."""

logger = logging.getLogger("lahar.progress")


class Progress:
    """Logs one model's slow phases. Phases in close succession count as one, so many short ones are reported too."""

    def __init__(self, model: str, chrome_traces: ChromeTraces) -> None:
        self._model, self._chrome_traces = model, chrome_traces
        self._began = self._ended = self._last_logged = -LOG_INTERVAL
        self._phases = 0

    @contextmanager
    def during(self, phase: str, what: str) -> Iterator[None]:
        """Logs now and then for as long as the block lasts. The phase also shows in the engine's traces."""
        if not self._phases and time.monotonic() - self._ended > LOG_INTERVAL / 10:
            self._began = self._last_logged = time.monotonic()
        self._phases += 1
        scope = trio.CancelScope()
        if logger.isEnabledFor(logging.INFO):
            trio.lowlevel.spawn_system_task(self._report, f"{phase} ({what})", scope)
        try:
            with self._chrome_traces.during(phase):
                yield
        finally:
            scope.cancel()
            self._phases, self._ended = self._phases - 1, time.monotonic()

    async def _report(self, doing: str, scope: trio.CancelScope) -> None:
        with scope:
            while True:
                await trio.sleep(max(self._last_logged + LOG_INTERVAL - time.monotonic(), 0))
                if (now := time.monotonic()) >= self._last_logged + LOG_INTERVAL:
                    self._last_logged = now
                    logger.info("%s: %s, %.0f s so far", self._model, doing, now - self._began)
