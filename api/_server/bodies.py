"""Reads request bodies within limits of size and time, and drains those of requests that are refused."""

import zlib

import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lahar._server.protocol import shown

CHUNK_BYTES = 1 << 18
PATIENCE = 10
"""The timeout, in seconds, for a client to send or receive each CHUNK_BYTES. It stops slow clients holding memory."""

DRAIN_IDLE_SECONDS = 2
"""Draining a refused request ends after this many seconds without a byte."""

_ENCODINGS = {"identity": None, "deflate": zlib.MAX_WBITS, "gzip": zlib.MAX_WBITS | 16}
"""zlib's `wbits` for each Content-Encoding."""


async def read_body(request: Request, limit: int) -> bytearray:
    """Reads and decompresses a request's body. `limit` bounds its bytes both before and after decompression."""

    def check(size: int) -> None:
        if size > limit:
            raise HTTPException(413, f"the body is larger than the {limit:,} bytes that --max-body allows")

    check(int(request.headers.get("Content-Length", 0)))
    if (encoding := request.headers.get("Content-Encoding", "identity").lower()) not in _ENCODINGS:
        raise HTTPException(415, f"Content-Encoding must be one of {list(_ENCODINGS)} but is {shown(encoding)}")
    inflater = zlib.decompressobj(wbits) if (wbits := _ENCODINGS[encoding]) else None
    body, received = bytearray(), 0
    with trio.move_on_after(PATIENCE) as timeout:
        async for chunk in request.stream():
            if received % CHUNK_BYTES + len(chunk) >= CHUNK_BYTES:
                timeout.relative_deadline = PATIENCE
            received += len(chunk)
            try:
                body += inflater.decompress(chunk, limit + 1 - len(body)) if inflater else chunk
            except zlib.error as error:
                raise HTTPException(400, f"the body is not in {encoding}: {error}") from None
            check(max(received, len(body)))
            if inflater and inflater.unused_data:
                raise HTTPException(400, f"the body goes on after the end of its {encoding} data")
    if timeout.cancelled_caught:
        raise HTTPException(408, f"the body stalled after {received:,} bytes")
    if inflater and not inflater.eof:
        raise HTTPException(400, f"the body's {encoding} data is cut short")
    return body


def lingering(application: ASGIApp) -> ASGIApp:
    """Adds a lingering close: an early response is sent at once, but ends only when the request has been drained.

    Most clients read nothing until they have sent everything, so they would see a reset connection and not the error.
    """

    async def linger(scope: Scope, receive: Receive, send: Send) -> None:
        request_ended = trio.Event()

        async def receive_and_note_end() -> Message:
            if not (message := await receive()).get("more_body"):
                request_ended.set()
            return message

        async def drain(waiting: trio.CancelScope) -> None:
            latest = trio.current_time() + PATIENCE
            while True:
                waiting.deadline = min(trio.current_time() + DRAIN_IDLE_SECONDS, latest)
                await receive_and_note_end()

        async def send_and_drain(message: Message) -> None:
            if request_ended.is_set() or message["type"] != "http.response.body":
                await send(message)
                return
            async with trio.open_nursery() as nursery:
                # Draining goes on until the response has ended, since Hypercorn blocks once its queue is full.
                nursery.start_soon(drain, waiting := trio.CancelScope())
                await send({**message, "more_body": True})
                with waiting:
                    await request_ended.wait()
                await send({"type": "http.response.body"})
                nursery.cancel_scope.cancel()

        await application(scope, receive_and_note_end, send_and_drain)

    return linger
