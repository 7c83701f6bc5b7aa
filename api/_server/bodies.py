"""Reads requests' bodies within limits of size and time, and discards those that are refused."""

import zlib

import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lahar._server.protocol import shown

PIECE, PATIENCE = 1 << 18, 10
"""A client has so many seconds to send, or to take, each so many bytes."""

SILENCE = 2
"""After so many seconds without a byte, a client whose request was refused is taken to have stopped sending."""

_WINDOWS = {"identity": None, "deflate": zlib.MAX_WBITS, "gzip": zlib.MAX_WBITS | 16}


async def read_body(request: Request, limit: int) -> bytearray:
    """The limit holds both before and after decompression."""

    def check(size: int) -> None:
        if size > limit:
            raise HTTPException(413, f"the body is larger than the {limit:,} bytes that --max-body allows")

    check(int(request.headers.get("Content-Length", 0)))
    if (encoding := request.headers.get("Content-Encoding", "identity").lower()) not in _WINDOWS:
        raise HTTPException(415, f"Content-Encoding must be one of {list(_WINDOWS)} but is {shown(encoding)}")
    inflater = zlib.decompressobj(window) if (window := _WINDOWS[encoding]) else None
    body, received = bytearray(), 0
    with trio.move_on_after(PATIENCE) as patience:
        async for chunk in request.stream():
            if received % PIECE + len(chunk) >= PIECE:
                patience.relative_deadline = PATIENCE
            received += len(chunk)
            try:
                body += inflater.decompress(chunk, limit + 1 - len(body)) if inflater else chunk
            except zlib.error as error:
                raise HTTPException(400, f"the body is not in {encoding}: {error}") from None
            check(max(received, len(body)))
            if inflater and inflater.unused_data:
                raise HTTPException(400, f"the body goes on after the end of its {encoding} data")
    if patience.cancelled_caught:
        raise HTTPException(408, f"the body stalled after {received:,} bytes")
    if inflater and not inflater.eof:
        raise HTTPException(400, f"the body's {encoding} data is cut short")
    return body


def lingering(application: ASGIApp) -> ASGIApp:
    """Sends an early answer at once, but ends it only when the rest of the request has been thrown away.

    Most clients read nothing until they have sent everything, and would see a broken connection in its place.
    """

    async def linger(scope: Scope, receive: Receive, send: Send) -> None:
        arrived = trio.Event()

        async def take() -> Message:
            if not (message := await receive()).get("more_body"):
                arrived.set()
            return message

        async def discard(waiting: trio.CancelScope) -> None:
            latest = trio.current_time() + PATIENCE
            while True:
                waiting.deadline = min(trio.current_time() + SILENCE, latest)
                await take()

        async def give(message: Message) -> None:
            if arrived.is_set() or message["type"] != "http.response.body":
                await send(message)
                return
            async with trio.open_nursery() as nursery:
                # It goes on to the very end, since Hypercorn blocks once its queue is full.
                nursery.start_soon(discard, waiting := trio.CancelScope())
                await send({**message, "more_body": True})
                with waiting:
                    await arrived.wait()
                await send({"type": "http.response.body"})
                nursery.cancel_scope.cancel()

        await application(scope, take, give)

    return linger
