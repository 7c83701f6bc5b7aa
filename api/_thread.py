"""Runs an engine in a thread of its own, for callers who do not use trio."""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

import trio

from lahar._future import InterruptibleFuture
from lahar._lender import Lender
from lahar.graphs.errors import DeviceError, DisposedError, LaharError
from lahar.scheduler.engine import Engine, devices_of, engine_for
from lahar.scheduler.mailbox import Mailbox
from lahar.scheduler.runtime.jobs import Begun
from lahar.scheduler.runtime.lone import Lone
from lahar.scheduler.runtime.request import Outputs
from lahar.workers.backend import Backend
from lahar.workers.opening import DeviceChoice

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
    """A daemon thread that runs trio with one open engine, and takes work from any other thread.

    Runners share it by reference counting (`add_user`, `remove_user`), and it stops when the last has gone.
    """

    def __init__(self, device: DeviceChoice, **options: Any) -> None:
        self._process = os.getpid()
        self._users: set[object] = set()
        self._pending: set[Future[Any]] = set()
        self._stopped = trio.Event()
        self._lender: Lender
        self._mailbox: Mailbox
        self._nursery: trio.Nursery
        opened = InterruptibleFuture[Engine]()
        self._thread = threading.Thread(target=self._main, args=[opened, device, options], daemon=True)
        try:
            self._thread.start()
            opened.wait()
        except BaseException:  # After Ctrl-C, nobody will use the engine or close it.
            opened.add_done_callback(lambda _: None if opened.exception() else self.stop())
            raise
        self.engine = opened.result()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no thread behind it."""
        return os.getpid() != self._process

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Starts async work in the engine's thread, and returns a future. Cancelling the future cancels the work.

        Work starts in the order of submission, and with the caller's context variables.
        """
        return self._send(partial(Begun, work), InterruptibleFuture())

    def submit_begun(self, begin: Callable[[], Begun[T]], future: Future[T]) -> None:
        """The same for work that takes its place in a queue before whatever this thread asks for next.

        `begin` does that in the engine's thread, where Ctrl-C cannot part it from the task that will settle it.
        """
        self._send(begin, future, now=self.is_current)

    def run_alone(self, begin: Callable[[], Lone | None], backend: Backend) -> Outputs | None:
        """Runs in the calling thread, unless that would overtake other work or `begin` declines."""
        if self._pending or self.inherited:
            return None
        outcome = self._lender.lend(lambda: None if self._mailbox.waiting else begin(), backend)
        return self.wait(lambda: outcome.result().wait()) if isinstance(outcome, Future) else outcome

    def start(self, work: Callable[[], Awaitable[object]]) -> None:
        """Starts cleanup work without waiting for it. It is skipped if the engine has closed, which cleans up too."""
        with suppress(LaharError):
            self.submit(work)

    def check_may_wait(self) -> None:
        """Raises in the engine's own thread, where waiting for the engine would deadlock."""
        if self.is_current:
            raise DeviceError("a future's callback runs in the engine's thread, so it cannot wait for the engine")

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs async work and blocks for its result. An interrupt such as Ctrl-C cancels the work."""
        return self.wait_begun(partial(Begun, work))

    def wait_begun(self, begin: Callable[[], Begun[T]]) -> T:
        self.check_may_wait()
        future = InterruptibleFuture[T]()
        try:
            self._send(begin, future)
            future.wait()
        except BaseException:
            future.cancel()
            raise
        return future.result()

    def call(self, function: Callable[[], T]) -> T:
        """Calls a plain function in the engine's thread, and blocks for its result."""

        async def work() -> T:
            return function()

        return self.wait(work)

    def add_user(self, user: object) -> None:
        """Keeps the thread running until this token is passed to `remove_user`."""
        self._users.add(user)

    def remove_user(self, user: object) -> None:
        """Stops the thread if this was its last user. It never blocks, because the garbage collector may call it."""
        self._users.discard(user)
        if not self._users:
            self._mailbox.call(self._stopped.set)

    def stop(self) -> None:
        self._users.clear()
        self._mailbox.call(self._stopped.set)

    def join_if_unused(self) -> None:
        if not self._users and not self.is_current:
            self._thread.join()

    def _send(self, begin: Callable[[], Begun[T]], future: Future[T], *, now: bool = False) -> Future[T]:
        if self.inherited:
            raise DeviceError("a runner cannot be used after a fork. Start processes with the 'spawn' method.")
        scope = trio.CancelScope()
        future.add_done_callback(lambda done: done.cancelled() and self._mailbox.call(scope.cancel))
        future.add_done_callback(self._pending.discard)
        try:
            self._pending.add(future)
            if now:
                self._spawn(begin, future, scope)
            elif not self._mailbox.call(copy_context().run, self._spawn, begin, future, scope):
                raise DisposedError("the engine has been closed")
        except BaseException:
            future.cancel()
            raise
        return future

    def _main(self, opened: Future[Engine], device: DeviceChoice, options: dict[str, Any]) -> None:
        """Whatever keeps the engine from opening, trio's own start included, is raised in the thread that waits."""
        try:
            trio.run(self._serve, opened, device, options)
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)

    async def _serve(self, opened: Future[Engine], device: DeviceChoice, options: dict[str, Any]) -> None:
        self._lender = Lender()
        trio.lowlevel.add_instrument(self._lender)
        _running.add(self)
        try:
            async with engine_for(device=device, **options) as engine, trio.open_nursery() as self._nursery:
                self._mailbox = devices_of(engine)[0].tensors.mailbox
                for each in devices_of(engine):
                    each.tensors.download = lambda tensor: self.wait(partial(engine.download, tensor))
                opened.set_result(engine)
                await self._stopped.wait()
                self._nursery.cancel_scope.cancel()
        finally:
            _running.discard(self)

    def _spawn(self, begin: Callable[[], Begun[T]], future: Future[T], scope: trio.CancelScope) -> None:
        if not self._stopped.is_set():
            self._nursery.start_soon(_run_into_future, begin(), future, scope)
        elif future.set_running_or_notify_cancel():
            future.set_exception(DisposedError("the engine has been closed"))


async def _run_into_future(begun: Begun[T], future: Future[T], scope: trio.CancelScope) -> None:
    """Runs the work, and puts its result or its error in the future.

    The future is marked as running only at the end, because a running future cannot be cancelled.
    """
    results: list[T] = []
    failure: BaseException = DisposedError("the engine was closed before this could finish")
    try:
        with scope:
            results.append(await begun.finish())
    except (Exception, SystemExit, KeyboardInterrupt) as error:  # The caller's own code may raise these.
        failure = error
    finally:
        wanted = future.set_running_or_notify_cancel()
        begun.settle(wanted and bool(results))
        if wanted:
            if results:
                future.set_result(*results)
            else:
                future.set_exception(failure)
