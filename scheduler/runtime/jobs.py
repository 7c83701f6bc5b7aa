"""Work that the engine carries out for a caller, who may leave at any moment."""

from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Generic, TypeVar

import trio

from lahar.graphs.errors import DisposedError
from lahar.graphs.ir.values import check_interrupted

T = TypeVar("T")


class Outcome(Generic[T]):
    """A result or an error that is yet to come."""

    error: Exception | None = None
    _result: T

    def __init__(self) -> None:
        self.done = trio.Event()

    def succeed(self, result: T) -> None:
        self._result = result
        self.done.set()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done.set()

    def result(self) -> T:
        if self.error:
            raise self.error
        return self._result


class Job(Outcome[T]):
    """Work that runs in a task of the engine's, so a cancelled caller returns at once while the job cleans up."""

    def __init__(self) -> None:
        super().__init__()
        self.scope = trio.CancelScope()

    @trio.lowlevel.enable_ki_protection
    async def perform(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            with self.scope:
                self.succeed(await work())
        except Exception as error:  # It is the caller's to handle.
            self.fail(error)
        finally:
            if not self.done.is_set():
                self.fail(engine_closed())

    async def wait(self) -> T:
        """Returns the job's result. If the caller is cancelled, so is the job."""
        try:
            await self.done.wait()
        except BaseException:
            self.scope.cancel()
            raise
        return self.result()


def engine_closed() -> DisposedError:
    return DisposedError("the engine was closed before this could finish")


async def run_concurrently(*works: Callable[[], Awaitable[None]]) -> None:
    """Runs the works concurrently, each to its end. It then raises the first one's error as it is, not in a group."""
    jobs = [Job[None]() for _ in works]
    async with trio.open_nursery() as nursery:
        for job, work in zip(jobs, works, strict=True):
            nursery.start_soon(job.perform, work)
    for job in jobs:
        job.result()


class Jobs:
    """Starts jobs in an engine's nursery, for as long as the engine is open."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery, self.closed = nursery, False

    def start(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        self.check_open()
        job: Job[T] = Job()
        context = copy_context()
        context.run(check_interrupted.set, self.check_open)  # So closing the engine need not wait for a long compile.
        context.run(self._nursery.start_soon, job.perform, work)
        return job

    def check_open(self) -> None:
        if self.closed:
            raise DisposedError("the engine has been closed")

    def close(self) -> None:
        """Cancels the jobs that still run, and refuses new ones."""
        self.closed = True
        self._nursery.cancel_scope.cancel()
