"""Runs the tasks of one request, which end with its first error or when its client leaves."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import trio
from starlette.requests import ClientDisconnect, Request

T = TypeVar("T")


@asynccontextmanager
async def open_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery that raises its first error and not a group, since a request has only one status."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


async def while_connected(work: Callable[[], Awaitable[T]], request: Request) -> T:
    """Once the body has been read, the only news that can come from a client is that it has left."""
    results: list[T] = []

    async def watch() -> None:
        await request.receive()
        nursery.cancel_scope.cancel()

    async with open_nursery() as nursery:
        nursery.start_soon(watch)
        results.append(await work())
        nursery.cancel_scope.cancel()
    if not results:
        raise ClientDisconnect
    return results[0]
