"""Runs an engine in a thread of its own, for callers who do not use trio."""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

import trio

from lahar.graphs.errors import DeviceError, DisposedError, LaharError
from lahar.scheduler.engine import Engine, open_engine

T = TypeVar("T")

_running: set["EngineThread"] = set()


@atexit.register
def _stop_all() -> None:
    """Drivers crash if the interpreter ends under their work, so cancel it and close the devices first."""
    for thread in _running.copy():
        if not thread.inherited:
            thread.stop()
            thread.join_if_unused()


class EngineThread:
    def __init__(self, device: str | int, **options: Any) -> None:
        self._process = os.getpid()
        self._users: set[object] = set()
        self._stopped = trio.Event()
        self._token: trio.lowlevel.TrioToken
        self._nursery: trio.Nursery
        opened: Future[Engine] = Future()
        self._thread = threading.Thread(target=trio.run, args=[self._serve, opened, device, options], daemon=True)
        self._thread.start()
        self.engine = opened.result()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no thread behind it."""
        return os.getpid() != self._process

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Work starts in the order of submission, and in the caller's context."""
        if self.inherited:
            raise DeviceError("a runner cannot be used after a fork. Start processes with the 'spawn' method.")
        future: Future[T] = Future()
        scope = trio.CancelScope()
        future.add_done_callback(lambda _: future.cancelled() and self._soon(scope.cancel))
        if not self._soon(self._spawn, copy_context(), work, future, scope):
            raise DisposedError("the engine has been closed")
        return future

    def start(self, work: Callable[[], Awaitable[object]]) -> None:
        """For tidying up, which is needless if the engine has gone."""
        with suppress(LaharError):
            self.submit(work)

    def check_may_wait(self) -> None:
        if self.is_current:
            raise DeviceError("a future's callback runs in the engine's thread, so it cannot wait for the engine")

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        self.check_may_wait()
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def call(self, function: Callable[[], T]) -> T:
        async def work() -> T:
            return function()

        return self.wait(work)

    def add_user(self) -> object:
        self._users.add(user := object())
        return user

    def remove_user(self, user: object, tidy: Callable[[], None] = lambda: None) -> None:
        """It never blocks, because the garbage collector may call it anywhere."""
        self._users.discard(user)
        self._soon(tidy)
        if not self._users:
            self._soon(self._stopped.set)

    def stop(self) -> None:
        self._users.clear()
        self._soon(self._stopped.set)

    def join_if_unused(self) -> None:
        if not self._users and not self.is_current:
            self._thread.join()

    def _soon(self, function: Callable[..., object], *arguments: object) -> bool:
        with suppress(trio.RunFinishedError):
            if not self.inherited:
                self._token.run_sync_soon(function, *arguments)
                return True
        return False

    async def _serve(self, opened: Future[Engine], device: str | int, options: dict[str, Any]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        _running.add(self)
        try:
            async with open_engine(device, **options) as engine, trio.open_nursery() as self._nursery:
                opened.set_result(engine)
                await self._stopped.wait()
                self._nursery.cancel_scope.cancel()
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)
        finally:
            _running.discard(self)

    def _spawn(
        self, context: Any, work: Callable[[], Awaitable[T]], future: Future[T], scope: trio.CancelScope
    ) -> None:
        if not self._stopped.is_set():
            context.run(self._nursery.start_soon, _settle, work, future, scope)
        elif future.set_running_or_notify_cancel():
            future.set_exception(DisposedError("the engine has been closed"))


async def _settle(work: Callable[[], Awaitable[T]], future: Future[T], scope: trio.CancelScope) -> None:
    """The future stays pending to the end, because a running one cannot be cancelled."""
    results: list[T] = []
    failure: BaseException = DisposedError("the engine was closed before this could finish")
    try:
        with scope:
            results.append(await work())
    except (Exception, SystemExit, KeyboardInterrupt) as error:  # The caller's, perhaps from a stream's source.
        failure = error
    finally:
        if future.set_running_or_notify_cancel():
            if results:
                future.set_result(*results)
            else:
                future.set_exception(failure)
