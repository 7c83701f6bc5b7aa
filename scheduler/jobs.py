"""Work that the engine carries out for a caller, who may leave at any moment."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from lahar.graphs.errors import DisposedError

T = TypeVar("T")


class Job(Generic[T]):
    """It runs in a task of the engine's, so a cancelled caller returns at once while the job tidies up."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self.error: Exception | None = None
        self._result: T

    def succeed(self, result: T) -> None:
        self._result = result
        self.done.set()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done.set()

    @trio.lowlevel.enable_ki_protection
    async def perform(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            with self.scope:
                self.succeed(await work())
        except Exception as error:  # It is the caller's to handle.
            self.fail(error)
        finally:
            if not self.done.is_set():
                self.fail(DisposedError("the engine was closed before this could finish"))

    async def wait(self) -> T:
        try:
            await self.done.wait()
        except BaseException:
            self.scope.cancel()
            raise
        return self.result()

    def result(self) -> T:
        if self.error:
            raise self.error
        return self._result
