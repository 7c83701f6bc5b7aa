"""A stream of items through a model: results in order, with a bounded number read ahead."""

from __future__ import annotations

import threading
import traceback
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self, TypeAlias

import trio

from lahar.graphs.errors import DisposedError, InputError, LaharError
from lahar.scheduler.requests.queue import RequestQueue
from lahar.scheduler.requests.request import Request
from lahar.scheduler.runtime.feeds import Outputs
from lahar.scheduler.runtime.jobs import Job, Jobs, Outcome

Items: TypeAlias = Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]]


class Stream:
    """A model's results for a series of items. Enter it with `async with`, and iterate over it.

    At most `window` items are read ahead of the result that is taken. Leaving the block early cancels them.
    """

    def __init__(
        self,
        items: Items,
        *,
        check: Callable[[Mapping[str, Any]], Request],
        queue: RequestQueue,
        jobs: Jobs,
        window: int,
        return_errors: bool,
    ) -> None:
        if isinstance(items, Mapping) or not isinstance(items, Iterable | AsyncIterable):
            raise InputError(f"a stream takes an iterable of feeds, but this is a {type(items).__name__}")
        self._items, self._check, self._queue, self._jobs = items, check, queue, jobs
        self._window, self._return_errors = window, return_errors
        self._pending: deque[Outcome[Outputs]] = deque()
        """The items that have been read and whose results have not been taken, in order."""
        self._free_places = threading.Semaphore(window)
        """How many more items a blocking source's thread may read ahead."""
        self._changed = trio.lowlevel.ParkingLot()
        self._reader: Job[None] | None = None
        self._ended = self._closed = False
        self._failure: BaseException | None = None

    async def __aenter__(self) -> Self:
        await trio.lowlevel.checkpoint()
        if self._reader or self._closed:
            raise DisposedError("a stream can be entered only once")
        self._reader = self._jobs.start(self._read)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._closed = True
        self._free_places.release()
        if not self._reader:
            return
        self._reader.scope.cancel()
        while self._pending:
            if isinstance(request := self._pending.pop(), Request):
                self._queue.withdraw(request)
        if isinstance(self._items, AsyncIterable):
            with trio.CancelScope(shield=True):
                await self._reader.done.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if not self._reader or self._closed:
            raise DisposedError("a stream's results can be read only inside its `async with` block")
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._pending:
            if self._ended:
                failure, self._failure = self._failure, None
                raise failure or StopAsyncIteration
            await self._changed.park()
        self._make_first_due()
        await self._pending[0].done.wait()
        return self._take()

    def _take(self) -> Any:
        item = self._pending.popleft()
        self._free_places.release()
        self._changed.unpark_all()
        return item.error if self._return_errors and isinstance(item.error, LaharError) else item.result()

    def _make_first_due(self) -> None:
        """Stops the first item from waiting for a batch if the window is full, since no more items can then come."""
        if len(self._pending) >= self._window and isinstance(self._pending[0], Request):
            self._queue.make_due(self._pending[0])

    async def _read(self) -> None:
        """The task that reads the source, and submits each item."""
        self._failure = DisposedError("the engine was closed before the stream ended")
        try:
            if isinstance(self._items, AsyncIterable):
                async for item in self._items:
                    self._add(self._request_or_error(item))
                    while len(self._pending) >= self._window:
                        await self._changed.park()
            else:
                token = trio.lowlevel.current_trio_token()
                # The source may block for ever, so its thread is left behind if the stream ends first.
                await trio.to_thread.run_sync(
                    self._read_blocking, self._items, token, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
                )
            self._failure = None
        except (Exception, SystemExit, KeyboardInterrupt) as error:  # The source's own. It follows its results.
            self._failure = _with_asyncio_hint(error)
        finally:
            self._ended = True
            self._free_places.release()
            self._changed.unpark_all()
            for request in self._pending:
                if isinstance(request, Request):
                    self._queue.make_due(request)

    def _read_blocking(self, items: Iterable[Mapping[str, Any]], token: trio.lowlevel.TrioToken) -> None:
        source: Iterator[Any] = iter(items)
        with suppress(trio.RunFinishedError):
            while self._free_places.acquire() and not (self._closed or self._ended):
                item: Any = next(source, source)
                if item is source:
                    return
                token.run_sync_soon(self._add, self._request_or_error(item))

    def _request_or_error(self, item: Mapping[str, Any]) -> Outcome[Outputs]:
        """Returns the item's request or, if the item is invalid, an outcome that raises at the item's position."""
        try:
            return self._check(item)
        except LaharError as error:
            (refused := Outcome[Outputs]()).fail(error)
            return refused

    def _add(self, item: Outcome[Outputs]) -> None:
        if self._closed:
            return
        if isinstance(item, Request):
            self._queue.submit(item)
        self._pending.append(item)
        self._changed.unpark_all()
        self._make_first_due()


def _with_asyncio_hint(error: BaseException) -> BaseException:
    """Returns the source's error or, if it came from calling asyncio under trio, one that says what to do."""
    modules = (frame.f_globals.get("__package__") for frame, _ in traceback.walk_tb(error.__traceback__))
    if not (isinstance(error, RuntimeError | TypeError) and "asyncio" in modules):
        return error
    explained = InputError(
        "the items need asyncio, so take them with `async for outputs in runner.stream_async(items)`"
    )
    explained.__cause__ = error
    return explained


async def next_results(stream: Stream) -> list[Any]:
    """Waits for the next result, and returns it with all that are ready behind it. The list is empty at the end."""
    async for first in stream:
        results = [first]
        while stream._pending and stream._pending[0].done.is_set() and not stream._pending[0].error:
            results.append(stream._take())
        return results
    return []
