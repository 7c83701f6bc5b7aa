"""Server-sent events, in which OpenAI's protocol streams an answer."""

from collections.abc import Iterable

from starlette.types import Message, Send

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx holds the events back.
]


class Events:
    """A stream that begins with its first event, so that a request which fails before then gets an error's status."""

    def __init__(self, send: Send) -> None:
        self._send, self._has_begun = send, False

    async def send(self, events: Iterable[bytes]) -> None:
        if not self._has_begun:
            self._has_begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self._send({"type": "http.response.body", "body": b"".join(map(_framed, events)), "more_body": True})

    async def send_response(self, message: Message) -> None:
        """ASGI's `send` for the response that ends a request. Once the stream has begun, its body is the last event."""
        if not self._has_begun:
            await self._send(message)
        elif message["type"] == "http.response.body":
            await self._send({"type": "http.response.body", "body": _framed(message["body"])})


def _framed(event: bytes) -> bytes:
    return b"data: " + event + b"\n\n"
