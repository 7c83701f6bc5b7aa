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
from lahar.graphs.errors import DeviceError, DisposedError, LaharError
from lahar.scheduler.engine import Engine, devices_of, engine_for
from lahar.scheduler.mailbox import Mailbox
from lahar.scheduler.requests.queue import RequestQueue
from lahar.scheduler.requests.request import Request
from lahar.scheduler.runtime.feeds import Outputs
from lahar.scheduler.runtime.jobs import engine_closed
from lahar.workers.opening import DeviceChoice

T = TypeVar("T")

LOCK_TIMEOUT = 1e-3
"""How many seconds a caller waits for `EngineLock`. The loop may still be cleaning up after that caller's last run."""

_running: set["EngineThread"] = set()


@atexit.register
def _stop_all() -> None:
    """Closes every engine at exit, because drivers crash if the interpreter ends while they are working."""
    for thread in _running.copy():
        if not thread.is_forked_copy:
            thread.stop()
            thread.join_if_unused()


class EngineLock(trio.abc.Instrument):
    """Lets a caller's thread run a request eagerly (workers/eager.py) while the engine's trio loop sleeps.

    1. The loop holds the lock whenever it is awake, so an eager run never overlaps with any of the loop's work.
    2. If the loop wakes during an eager run, the caller stops and releases the lock within a few milliseconds. So no
       other caller, timer or closing of the engine waits long.
    3. The loop takes over an unfinished eager run before it does anything else.

    It must be created inside the loop, which then owns the lock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Only its owner can release an RLock, so `start` may always try to.
        self._lock.acquire()
        self._wanted = self._taken = False
        self._take_over: Callable[[], None] | None = None
        """Hands the loop an eager run that its caller has left unfinished."""

    def before_io_wait(self, timeout: float) -> None:
        if timeout:
            self._lock.release()

    def after_io_wait(self, timeout: float) -> None:
        if timeout:
            self._wanted = True
            self._lock.acquire()
            take_over, self._take_over, self._wanted, self._taken = self._take_over, None, False, False
            if take_over:
                take_over()

    def start(self, queue: RequestQueue, request: Request, mailbox: Mailbox) -> bool:
        """Tries to start the request in this thread, and returns whether it has.

        If the request has started but not ended, the caller must wake the loop, which then takes it over.
        """
        if self._wanted or self._taken:
            return False
        try:
            if not self._lock.acquire(timeout=LOCK_TIMEOUT) or self._take_over or mailbox.waiting:
                return False
            self._taken = True
            if not (eager_run := queue.eager(request, self._may_block)):
                return False
            self._take_over = partial(queue.take_over, request, eager_run)  # First, in case of Ctrl-C.
            if eager_run.start():
                self._take_over = None
            return True
        finally:
            self._taken = False
            try:  # noqa: SIM105, since Ctrl-C could strike in `suppress` before the release.
                self._lock.release()
            except RuntimeError:
                pass

    def _may_block(self) -> bool:
        return not self._wanted


class EngineThread:
    """A daemon thread that runs trio with one open engine, and takes work from any other thread.

    Runners share it by reference counting (`add_user`, `remove_user`), and it stops when the last has gone.
    """

    def __init__(self, device: DeviceChoice, **options: Any) -> None:
        self._process = os.getpid()
        self._users: set[object] = set()
        self._pending: set[Future[Any]] = set()
        self._stopped = trio.Event()
        self._lock: EngineLock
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
    def is_forked_copy(self) -> bool:
        """Whether this object was copied into a forked child, where its thread does not exist."""
        return os.getpid() != self._process

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Starts async work in the engine's thread, and returns a future. Cancelling the future cancels the work.

        Work starts in the order of submission, and with the caller's context variables.
        """
        return self._send_work(work, InterruptibleFuture())

    def run(self, queue: RequestQueue, request: Request) -> Outputs:
        """Blocks until a request ends, and returns its outputs. If this raises, the caller must `withdraw` it.

        The request starts in the calling thread, unless it would then overtake work that was sent earlier.
        """
        started = not (self._pending or self.is_forked_copy) and self._lock.start(queue, request, self._mailbox)
        if started and request.done.is_set():
            return request.result()
        return _wait_for_future(
            lambda future: self._send(partial(_notify_when_done, queue, request, future, submit=not started), future)
        )

    def submit_request(self, queue: RequestQueue, request: Request, future: Future[Outputs]) -> None:
        """Queues a request, ahead of whatever this thread sends next. The future reports how it ends."""
        future.add_done_callback(lambda done: self.withdraw(queue, request) if done.cancelled() else None)
        self._send(partial(_notify_when_done, queue, request, future, submit=True), future, now=self.is_current)

    def withdraw(self, queue: RequestQueue, request: Request) -> None:
        self._mailbox.call(queue.withdraw, request, now=True)

    def submit_cleanup(self, work: Callable[[], Awaitable[object]]) -> None:
        """Starts work without waiting for it. It is skipped if the engine has closed, since closing cleans up too."""
        with suppress(LaharError):
            self.submit(work)

    def check_may_wait(self) -> None:
        """Raises in the engine's own thread, where waiting for the engine would deadlock."""
        if self.is_current:
            raise DeviceError("a future's callback runs in the engine's thread, so it cannot wait for the engine")

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs async work and blocks for its result. An interrupt such as Ctrl-C cancels the work."""
        self.check_may_wait()
        return _wait_for_future(lambda future: self._send_work(work, future))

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

    def trim_soon(self) -> None:
        self._mailbox.call(self.engine.trim)

    def stop(self) -> None:
        self._users.clear()
        self._mailbox.call(self._stopped.set)

    def join_if_unused(self) -> None:
        if not self._users and not self.is_current:
            self._thread.join()

    def _send_work(self, work: Callable[[], Awaitable[T]], future: Future[T]) -> Future[T]:
        scope = trio.CancelScope()
        future.add_done_callback(lambda done: done.cancelled() and self._mailbox.call(scope.cancel))
        self._send(partial(copy_context().run, self._spawn, work, future, scope), future)
        return future

    def _send(self, begin: Callable[[], None], future: Future[Any], *, now: bool = False) -> None:
        """Has the engine's thread call `begin`, which must make sure that the future ends."""
        if self.is_forked_copy:
            raise DeviceError("a runner cannot be used after a fork. Start processes with the 'spawn' method.")
        future.add_done_callback(self._pending.discard)
        try:
            self._pending.add(future)
            if not self._mailbox.call(begin, now=now):
                raise DisposedError("the engine has been closed")
        except BaseException:
            future.cancel()
            raise

    def _main(self, opened: Future[Engine], device: DeviceChoice, options: dict[str, Any]) -> None:
        """The thread's body. An error that keeps trio or the engine from starting goes to the `opened` future."""
        try:
            trio.run(self._serve, opened, device, options)
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)

    async def _serve(self, opened: Future[Engine], device: DeviceChoice, options: dict[str, Any]) -> None:
        self._lock = EngineLock()
        trio.lowlevel.add_instrument(self._lock)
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

    def _spawn(self, work: Callable[[], Awaitable[T]], future: Future[T], scope: trio.CancelScope) -> None:
        if not self._stopped.is_set():
            self._nursery.start_soon(_run_into_future, work, future, scope)
        elif future.set_running_or_notify_cancel():
            future.set_exception(DisposedError("the engine has been closed"))


def _wait_for_future(send: Callable[[Future[T]], object]) -> T:
    """Passes a new future to `send`, and waits for its result. An interrupt such as Ctrl-C cancels the future."""
    future = InterruptibleFuture[T]()
    try:
        send(future)
        future.wait()
    except BaseException:
        future.cancel()
        raise
    return future.result()


async def _run_into_future(work: Callable[[], Awaitable[T]], future: Future[T], scope: trio.CancelScope) -> None:
    """Runs the work, and puts its result or its error in the future.

    The future is marked as running only at the end, because a running future cannot be cancelled.
    """
    results: list[T] = []
    failure: BaseException = engine_closed()
    try:
        with scope:
            results.append(await work())
    except (Exception, SystemExit, KeyboardInterrupt) as error:  # The caller's own code may raise these.
        failure = error
    finally:
        if future.set_running_or_notify_cancel():
            if results:
                future.set_result(*results)
            else:
                future.set_exception(failure)


def _notify_when_done(queue: RequestQueue, request: Request, future: Future[Outputs], *, submit: bool) -> None:
    """Puts the request's result in the future when it ends, or withdraws it if the future was cancelled."""

    def tell() -> None:
        if not future.set_running_or_notify_cancel():
            queue.withdraw(request)
        elif request.error:
            future.set_exception(request.error)
        else:
            future.set_result(request.result())

    if request.done.is_set():
        tell()
        return
    request.on_done = tell
    if submit:
        queue.submit(request)
