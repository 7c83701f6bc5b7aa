"""Lends a sleeping engine to the thread that calls a `Runner`, so that a lone run needs no trip between threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import trio

from lahar.scheduler.runtime.jobs import Job
from lahar.scheduler.runtime.lone import Lone
from lahar.scheduler.runtime.request import Outputs
from lahar.workers.backend import Backend

FALLING_ASLEEP = 1e-3
"""How many seconds a caller waits for the loop, which may still be tidying up after that caller's last run."""

GLANCE = 5e-3
"""How many seconds a caller waits for the device before it looks whether the loop wants the engine back."""


class Lender(trio.abc.Instrument):
    """The engine's loop holds a lock whenever it is awake, and a caller may take that lock while it sleeps.

    If the loop wakes meanwhile, the caller leaves its run behind within a `GLANCE`, and the loop takes that over before
    it does anything else. So a lone run never keeps another caller, a timer or the closing of the engine waiting long.
    Make this in the loop's thread.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Only its owner can release this kind, which `lend` relies on.
        self._lock.acquire()
        self._wanted = False
        self._lent = False
        self._left: tuple[Lone, Future[Job[Outputs]]] | None = None

    def before_io_wait(self, timeout: float) -> None:
        if timeout:
            self._lock.release()

    def after_io_wait(self, timeout: float) -> None:
        if timeout:
            self._wanted = True
            self._lock.acquire()
            self._wanted = self._lent = False
            if self._left:
                (run, job), self._left = self._left, None
                job.set_result(run.hand_over())

    def lend(self, begin: Callable[[], Lone | None], backend: Backend) -> Outputs | Future[Job[Outputs]] | None:
        """Gives the outputs, or the job that the run will become, or None if the run was not begun."""
        if self._wanted or self._lent:
            return None
        begun = False
        try:
            if not self._lock.acquire(timeout=FALLING_ASLEEP) or self._left:
                return None
            self._lent = begun = True
            run = begin()
            while run and (outputs := run.outputs(GLANCE)) is None:
                if self._wanted:
                    self._left = run, Future()
                    return self._left[1]
            return outputs if run else None
        except BaseException:
            if begun:
                backend.drain()  # Ctrl-C may have struck with the device still using blocks that nobody holds.
            raise
        finally:
            self._lent = False
            try:  # noqa: SIM105, since Ctrl-C could strike in `suppress` before the release.
                self._lock.release()
            except RuntimeError:
                pass
