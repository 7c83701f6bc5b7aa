"""The clients of `chats`, through `lahar serve` on loopback. Some stream, and some hang up before the end."""

import json
import signal
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import islice
from unittest.mock import patch

import trio

from lahar._cli.serve import serve
from lahar._server import listening, routes
from tests.soak import chats


def ask(trial, known, address, number, choose):
    exchange, way = choose.choice(known), choose.choices(["whole", "stream", "leave", "never read"], [3, 3, 1, 1])[0]
    body = {"model": "m", "messages": exchange.messages, "stream": way in ("stream", "leave"), **exchange.options}
    with closing(HTTPConnection(address, timeout=300)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        if way == "never read":
            time.sleep(choose.uniform(0, 0.05))
            trial.count("left")
            return
        with connection.getresponse() as response:
            lines = (line.removeprefix(b"data: ") for line in response if line.strip() not in (b"", b"data: [DONE]"))
            answers = list(map(json.loads, islice(lines, choose.randrange(10) if way == "leave" else None)))
    if answers and "error" in answers[-1]:
        trial.refuse(answers[-1]["error"]["message"])
    else:
        parts = [(choice.get("delta") or choice.get("message") or {}) for x in answers for choice in x["choices"]]
        trial.count(chats.check(exchange, "".join(part.get("content") or "" for part in parts), way != "leave"))


def soak(trial, conversations=chats.CONVERSATIONS):
    """The server runs in this thread, and the clients start once it listens."""

    async def listen(application, host, port, announce, *, listen=listening.listen, **options):
        async def visit(url):
            act = partial(ask, trial, known, url.removeprefix("http://"))
            await trio.to_thread.run_sync(trial.on_threads, act, chats.CLIENTS)
            await chats.assert_no_reply_is_left(made.call_args.args[0])
            signal.raise_signal(signal.SIGTERM)

        async with trio.open_nursery() as nursery:
            await listen(application, host, port, partial(nursery.start_soon, visit), **options)

    with chats.repository() as folder, trial.watching_the_driver():
        known = chats.exchanges(folder, conversations)
        with patch.object(listening, "listen", listen), patch.object(routes, "Routes", wraps=routes.Routes) as made:
            serve(
                [f"m={folder}"], port=0, max_body=1 << 20, quantize="none", device=["vulkan"], memory_limit=chats.BUDGET
            )
