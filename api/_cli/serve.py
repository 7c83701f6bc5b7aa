"""The command `lahar serve`."""

import os
import re
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

import lahar
from lahar._cli.terminal import (
    AllowKernels,
    Devices,
    MemoryLimit,
    Operators,
    Precision,
    Quantize,
    StreamWeights,
    progress,
    progress_in_lines,
    size,
)
from lahar.graphs.errors import InputError

if TYPE_CHECKING:
    from lahar.text._decoder import Decoder
    from lahar.text._encoder import Encoder


def serve(
    models: Annotated[
        list[str], typer.Argument(metavar="NAME=MODEL", help="Such as digits=digits.onnx or chat=owner/repo.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    token: Annotated[
        str | None, typer.Option("--token", "--api-key", envvar="LAHAR_TOKEN", help="A bearer token to demand.")
    ] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="The most rows that are joined. 1 turns batching off.")] = 32,
    max_queue: Annotated[int, typer.Option(min=1, help="The most unanswered requests, for each model.")] = 256,
    max_body: Annotated[int, typer.Option(parser=size, metavar="SIZE", help="The largest request.")] = "64MiB",  # type: ignore[assignment]
    carry: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:OUTPUT=INPUT", help="What a sequence keeps. By default, present… for past…."),
    ] = None,
    max_sequences: Annotated[int, typer.Option(min=1, help="The most sequences or replies, for each model.")] = 64,
    sequence_timeout: Annotated[float, typer.Option(min=0.01, help="The idle seconds that end a sequence.")] = 60,
    quantize: Quantize = None,
    device: Devices = None,
    memory_limit: MemoryLimit = None,
    stream_weights: StreamWeights = False,
    precision: Precision = "fp32",
    operator: Operators = None,
    allow_kernels: AllowKernels = False,
) -> None:
    """Serve models over HTTP, with the Open Inference Protocol. Text models get OpenAI's routes too."""
    import trio

    from lahar._cli.source import Source
    from lahar.text._repository import names_repository

    try:
        from lahar._server.listening import listen
        from lahar._server.openai.embedding import Embedder
        from lahar._server.openai.generating import Generator
        from lahar._server.openai.memory import MemoryQueue
        from lahar._server.routes import Routes
        from lahar._server.sequences import SequenceOptions
        from lahar._server.served import MAX_DELAY
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Serving needs Lahar's `serve` extra: in its clone, pip install '.[serve]'")
    # typer takes an empty variable for an absent one, which would leave the server open by mistake.
    token = os.getenv("LAHAR_TOKEN") if token is None else token
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise InputError("the token must be one or more ASCII characters, with no spaces")
    sources, read = _named(models), {}
    if quantize and not any(map(names_repository, sources.values())):
        raise InputError("--quantize is for a model that is given as a repository or a folder, and these are files")
    for name, source in sources.items():
        if names_repository(source):
            read[name] = _read_text_model(source, quantize)
        else:
            read[name] = _Read(Source(source, operator, allow_kernels).read().graph)
    graphs = {name: x.graph for name, x in read.items()}
    devices = device or ["auto"]
    carries = _carries(carry or [], graphs)

    async def main() -> None:
        async with lahar.open_engine(devices[0] if len(devices) == 1 else devices, memory_limit=memory_limit) as engine:
            routes, memory, served = Routes(engine, token, max_queue, max_body), MemoryQueue(), []
            load = partial(
                engine.load,
                precision=precision,
                max_batch=max_batch,
                max_delay=MAX_DELAY,
                stream_weights=stream_weights,
            )
            for name, (graph, decoder, encoder) in read.items():
                text: Generator | Embedder | None = None
                if decoder:
                    text = Generator(decoder, await load(decoder.graph), memory, max_sequences)
                elif encoder:
                    text = Embedder(encoder, await load(encoder.graph), memory)
                options = SequenceOptions(carries[name], max_sequences, sequence_timeout)
                served.append(routes.add(name, await load(graph), options, text))
            announce = partial(print, f"Serving {', '.join(graphs)} on {engine.device} at", flush=True)
            for each in served:
                trio.lowlevel.spawn_system_task(each.sequences.expire)  # It ends with the program.
            await listen(routes.application(), host, port, announce, guarded=token is not None)

    with progress_in_lines():
        trio.run(main)


class _Read(NamedTuple):
    graph: "lahar.Graph"
    """For the /v2 routes. A decoder's or an encoder's own graph has more layers, and shares its weights with this."""
    decoder: "Decoder | None" = None
    encoder: "Encoder | None" = None


def _read_text_model(source: str, quantize: str | None) -> _Read:
    from lahar.text._graphs import graph_of
    from lahar.text._model import require_text_extra
    from lahar.text._repository import find

    require_text_extra()
    from lahar.text._decoder import Decoder
    from lahar.text._encoder import Encoder

    with progress("Loading"):
        graph = graph_of(repository := find(source), quantize)
        if repository.is_decoder:
            return _Read(graph, decoder=Decoder(repository, graph))
        return _Read(graph, encoder=Encoder(repository, graph))


def _named(models: list[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for model in models:
        if not (match := re.fullmatch(r"(\w[\w.-]*)=(.+)", model, re.ASCII)):
            raise InputError(f"{model!r} is not NAME=MODEL, with a name of letters, digits, '_', '.' and '-'")
        name, source = match.groups()
        if name in sources or name == "stats":
            raise InputError(f"the name {name!r} is taken by {'another model' if name in sources else 'a route'}")
        sources[name] = source
    return sources


def _carries(given: list[str], graphs: dict[str, "lahar.Graph"]) -> dict[str, dict[str, str]]:
    from lahar.graphs.tracing.carry import usual_carry
    from lahar.scheduler.state.pairs import carried_pairs

    carries: dict[str, dict[str, str]] = {}
    for pair in given:
        if not (match := re.fullmatch(r"([^:]+):(.+)=(.+)", pair)) or match[1] not in graphs:
            raise InputError(f"{pair!r} is not NAME:OUTPUT=INPUT, where the name is one of {list(graphs)}")
        if (other := carries.setdefault(match[1], {}).setdefault(match[2], match[3])) != match[3]:
            raise InputError(f"output {match[2]!r} cannot be carried to both {other!r} and {match[3]!r}")
    return {
        name: dict(carried_pairs(graph, carries[name])) if name in carries else usual_carry(graph)
        for name, graph in graphs.items()
    }
