"""Lets the engine's trio tasks read from an asyncio iterator, in the loop that it belongs to.

One asyncio task reads all the items, since a generator's timeouts and context variables belong to the task that runs
it. It hands them over as a chain of futures, each of which holds an item and the next future.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

import trio

from lahar.graphs.errors import DisposedError

T = TypeVar("T")

Link: TypeAlias = "Future[tuple[Any, Link] | None]"
"""One future of the chain. Its result is an item and the next future, or None when the items have ended."""


@asynccontextmanager
async def read_for_trio(items: AsyncIterable[T]) -> AsyncIterator[AsyncIterator[T]]:
    """Yields an iterator with which a trio task can read these items.

    An item is read only when trio asks for one, and none is read once the block has been left.
    """
    asked, link = asyncio.Semaphore(0), Future[Any]()
    reader = asyncio.create_task(_read(items, asked, link))
    followed = _follow(link, partial(asyncio.get_running_loop().call_soon_threadsafe, asked.release))
    del link  # Or it would keep the whole chain alive.
    try:
        yield followed
    finally:
        reader.cancel()
        await asyncio.wait([reader])


async def _read(items: AsyncIterable[T], asked: asyncio.Semaphore, link: Link) -> None:
    """The asyncio side: puts one item in the chain each time that `asked` is released."""
    try:
        async with aclosing(items) if isinstance(items, AsyncGenerator) else nullcontext():
            await asked.acquire()
            async for item in items:
                full, link = link, Future()
                full.set_result((item, link))
                await asked.acquire()
        link.set_result(None)
    except asyncio.CancelledError:
        link.set_exception(DisposedError("the reading of the stream's items was cancelled"))
        raise
    except BaseException as error:  # The source's own. The stream raises it after the results before it.
        link.set_exception(error)


async def _follow(link: Link, ask: Callable[[], object]) -> AsyncIterator[Any]:
    """The trio side: asks for an item, waits for its link, and yields it."""
    token = trio.lowlevel.current_trio_token()

    def wake(done: trio.Event, _: Link) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    while True:
        ask()
        link.add_done_callback(partial(wake, done := trio.Event()))
        await done.wait()
        if (found := link.result()) is None:
            return
        item, link = found
        yield item
