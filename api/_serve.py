"""The command `lahar serve`."""

import os
import re
import sys
from functools import partial
from typing import Annotated

import trio
import typer

from lahar._terminal import Device, MemoryLimit, Precision, progress, size
from lahar.graphs.errors import InputError
from lahar.graphs.graph import Graph
from lahar.graphs.loading import load
from lahar.scheduler.engine import open_engine


def serve(
    models: Annotated[list[str], typer.Argument(metavar="NAME=MODEL", help="Such as digits=digits.onnx.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    token: Annotated[str | None, typer.Option(envvar="LAHAR_TOKEN", help="A bearer token to demand.")] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="The most rows that are joined. 1 turns batching off.")] = 32,
    max_queue: Annotated[int, typer.Option(min=1, help="The most unanswered requests, for each model.")] = 256,
    max_body: Annotated[int, typer.Option(parser=size, metavar="SIZE", help="The largest request.")] = "64MiB",  # type: ignore[assignment]
    device: Device = "auto",
    memory_limit: MemoryLimit = None,
    precision: Precision = "fp32",
) -> None:
    """Serve models over HTTP, with the Open Inference Protocol."""
    try:
        from lahar._server.listening import listen
        from lahar._server.routes import Routes
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Serving needs Lahar's `serve` extra: in its clone, pip install '.[serve]'")
    # typer takes an empty variable for an absent one, which would leave the server open by mistake.
    token = os.getenv("LAHAR_TOKEN") if token is None else token
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise InputError("the token must be one or more ASCII characters, with no spaces")
    graphs = _load(models)

    async def main() -> None:
        async with open_engine(device, memory_limit=memory_limit) as engine:
            routes = Routes(engine, token, max_body)
            for name, graph in graphs.items():
                routes.add(name, await engine.load(graph, precision=precision), max_batch, max_queue)
            announce = partial(print, f"Serving {', '.join(graphs)} on {engine.device} at", flush=True)
            await listen(routes.application(), host, port, announce, guarded=token is not None)

    trio.run(main)


def _load(models: list[str]) -> dict[str, Graph]:
    sources: dict[str, str] = {}
    for model in models:
        if not (match := re.fullmatch(r"(\w[\w.-]*)=(.+)", model, re.ASCII)):
            raise InputError(f"{model!r} is not NAME=MODEL, with a name of letters, digits, '_', '.' and '-'")
        name, source = match.groups()
        if name in sources or name == "stats":
            raise InputError(f"the name {name!r} is taken by {'another model' if name in sources else 'a route'}")
        sources[name] = source
    with progress("Loading"):
        return {name: load(source) for name, source in sources.items()}
