"""Accepts connections until a signal comes, and hands each to Hypercorn."""

import logging
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp

from lahar._server.bodies import CHUNK_BYTES, PATIENCE, lingering
from lahar.graphs.errors import InputError

logger = logging.getLogger("lahar")


async def listen(application: ASGIApp, host: str, port: int, announce: Callable[[str], None], *, guarded: bool) -> None:
    """Serves until SIGTERM or SIGINT, and then shuts down gracefully: every accepted request gets its response.

    `announce` is called with the URLs once they are listening. Unless a token is required (`guarded`), listening beyond
    loopback gives a warning. `hypercorn.trio.serve` is not used, since there one connection's error ends them all.
    """
    config, stopping = Config(), trio.Event()
    config.keep_alive_timeout = 75  # Load balancers expect to be the ones who hang up, commonly after a minute.
    config.include_server_header = False
    wrapped = ASGIWrapper(cast(Any, lingering(application)))

    async def end_at_shutdown(client: _Client) -> None:
        await stopping.wait()
        await client.context.terminated.set()

    async def handle_connection(stream: trio.SocketStream) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(end_at_shutdown, client := _Client(stream))
            try:
                await TCPServer(wrapped, config, client.context, ConnectionState({}), cast(Any, client)).run()
            except Exception as error:  # One connection's error must not end the others.
                logger.warning("a connection was dropped after %r", error)
            nursery.cancel_scope.cancel()

    try:
        listeners = await trio.open_tcp_listeners(port, host=host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host!r}, port {port}: {error}") from None
    addresses = [listener.socket.getsockname()[:2] for listener in listeners]
    if not guarded and not all(ip_address(address).is_loopback for address, _ in addresses):
        warnings.warn(f"whoever can reach {host} can use the models. Set LAHAR_TOKEN to prevent that.", stacklevel=1)

    async with trio.open_nursery() as connections:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as accepting:
                await accepting.start(
                    partial(trio.serve_listeners, handle_connection, listeners, handler_nursery=connections)
                )
                announce(" and ".join(f"http://[{a}]:{p}" if ":" in a else f"http://{a}:{p}" for a, p in addresses))
                await anext(signals)
                accepting.cancel_scope.cancel()
        stopping.set()


class _Client:
    """A connection's stream, which ends the connection in two cases where Hypercorn would not.

    For a client who stops reading, Hypercorn would wait for ever, even if cancelled. For one who has hung up between
    requests, it would keep the socket until the keep-alive timeout, so a few clients a second would use up all files.
    """

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream, self.context = stream, WorkerContext(max_requests=None)
        """Once its `terminated` is set, Hypercorn closes the connection as soon as that is idle."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def receive_some(self, most: int) -> bytes:
        data = b""
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            data = await self._stream.receive_some(most)
        if not data:
            await self.context.terminated.set()
        return data

    async def send_all(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            with trio.move_on_after(PATIENCE) as timeout:
                await self._stream.send_all(memoryview(data)[start : start + CHUNK_BYTES])
            if timeout.cancelled_caught:
                await self._stream.aclose()
                raise trio.BrokenResourceError
