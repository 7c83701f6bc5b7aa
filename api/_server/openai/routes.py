"""The handlers of OpenAI's routes, and the way of a request from its body to its answer."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import trio
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from lahar._server.bodies import read_body
from lahar._server.errors import FieldError, error_response
from lahar._server.json_worker import JsonWorker
from lahar._server.openai import answers, requests
from lahar._server.openai.answers import Choice, Completion
from lahar._server.openai.embedding import Embedder
from lahar._server.openai.events import Events
from lahar._server.openai.generating import Generator
from lahar._server.openai.requests import Asked, Embedding, Generation
from lahar._server.protocol import shown
from lahar._server.served import INLINE_JSON_BYTES, INLINE_JSON_ELEMENTS, Places, Served
from lahar._server.statistics import Metrics
from lahar._server.tasks import open_nursery, while_connected

T = TypeVar("T")

_SHORT_TEXT = 1 << 16
"""Requests with more characters are tokenized one at a time, which bounds their memory and their cores."""
_ELEMENTS_OF_A_LOGPROB = 8
"""A token's entry takes about as long to encode as this many numbers."""


class OpenAIRoutes:
    """A request names its model in its body. So it holds a place of these routes first, and then one of its model."""

    def __init__(self, metrics: Metrics, max_queue: int, max_body: int) -> None:
        self._metrics, self._max_body, self._created = metrics, max_body, int(time.time())
        self._served: dict[str, Served] = {}
        self._texts: dict[str, Generator | Embedder] = {}
        self._arriving = Places("the queue of requests that are being read", max_queue)
        metrics.pending.labels("").set_function(lambda: self._arriving.taken)
        self._json_worker, self._long_texts = JsonWorker(), trio.CapacityLimiter(1)

    def add(self, served: Served, text: Generator | Embedder) -> None:
        self._served[served.name], self._texts[served.name] = served, text
        served.count_batches_of(text.model)

    def routes(self) -> list[Route]:
        posts = {
            "/v1/chat/completions": partial(self._post, requests.decode_chat, self._complete),
            "/v1/completions": partial(self._post, requests.decode_completion, self._complete),
            "/v1/embeddings": partial(self._post, requests.decode_embedding, self._embed),
        }
        routes = [Route("/v1/models", self._list), Route("/v1/models/{name:path}", self._retrieve)]
        return routes + [Route(path, handler, methods=["POST"]) for path, handler in posts.items()]

    async def _list(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._describe, self._served.values()))})

    async def _retrieve(self, request: Request) -> Response:
        return JSONResponse(self._describe(self._find(request.path_params["name"])))

    def _describe(self, served: Served) -> dict[str, Any]:
        return {"id": served.name, "object": "model", "created": self._created, "owned_by": "lahar"}

    def _find(self, name: str) -> Served:
        if name not in self._served:
            problem = f"there is no text model {shown(name)}. The text models are {list(self._served)}."
            raise FieldError(problem, "model", "model_not_found", 404)
        return self._served[name]

    async def _post(
        self,
        decode: Callable[[bytearray], Asked],
        answer: Callable[[Asked, Events], Awaitable[Response]],
        request: Request,
    ) -> ASGIApp:
        try:
            with self._arriving.place():
                read = partial(decode, body := await read_body(request, self._max_body))
                asked = read() if len(body) <= INLINE_JSON_BYTES else await self._json_worker.call(read)
            served = self._find(asked.model)
        except Exception as error:
            refusal = error_response(request, error)
            self._metrics.requests.labels("", refusal.status_code).inc()
            return refusal

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            work = partial(while_connected, partial(answer, asked, events := Events(send)), request)
            await served.respond(request, work, events.send_response)

        return respond

    async def _complete(self, asked: Generation, events: Events) -> Response:
        if not isinstance(generator := self._texts[asked.model], Generator):
            raise FieldError(f"model {asked.model!r} embeds text, and cannot generate. Use /v1/embeddings.", "model")
        prompts = await self._tokenize(partial(generator.tokenize, asked), asked.length)
        completion = Completion(asked.model, is_chat=bool(asked.messages))
        if asked.stream:
            await _stream(partial(generator.generate, asked, prompts), completion, events, asked.include_usage)
            return Response(b"[DONE]")
        parts: list[list[Choice]] = [[] for _ in range(asked.n * len(prompts))]
        usage = await generator.generate(asked, prompts, lambda part: parts[part.number].append(part))
        logprobs = 0 if asked.options.logprobs is None else usage.completion_tokens * (asked.options.logprobs + 1)
        encode = partial(completion.whole, list(map(_joined, parts)), usage)
        return await self._encode(asked.model, encode, logprobs * _ELEMENTS_OF_A_LOGPROB)

    async def _embed(self, asked: Embedding, events: Events) -> Response:
        if not isinstance(embedder := self._texts[asked.model], Embedder):
            raise FieldError(f"model {asked.model!r} generates text, and has no embeddings", "model")
        inputs = await self._tokenize(partial(embedder.tokenize, asked), asked.length)
        vectors = await embedder.embed(inputs)
        encode = partial(answers.embeddings, asked.model, vectors, asked.in_base64, sum(map(len, inputs)))
        return await self._encode(asked.model, encode, vectors.size // (32 if asked.in_base64 else 1))

    async def _tokenize(self, tokenize: Callable[[], T], length: int) -> T:
        return await trio.to_thread.run_sync(tokenize, limiter=self._long_texts if length > _SHORT_TEXT else None)

    async def _encode(self, model: str, encode: Callable[[], bytes], elements: int) -> Response:
        content = encode() if elements <= INLINE_JSON_ELEMENTS else await self._served[model].json_worker.call(encode)
        return Response(content, media_type="application/json")


def _joined(parts: Sequence[Choice]) -> Choice:
    tokens = None if parts[0].tokens is None else [token for part in parts for token in part.tokens or ()]
    return parts[-1]._replace(text="".join(part.text for part in parts), tokens=tokens)


async def _stream(
    generate: Callable[[Callable[[Choice], None]], Awaitable[answers.Usage]],
    completion: Completion,
    events: Events,
    include_usage: bool,
) -> None:
    """Sends the chunks from a task of its own. So the next token never waits for the last, nor for a slow client."""
    sender, receiver = trio.open_memory_channel[Choice](math.inf)
    begun: set[int] = set()

    def chunks(part: Choice) -> Iterator[bytes]:
        if completion.is_chat and part.number not in begun:
            begun.add(part.number)
            yield completion.chunk(Choice(part.number, "", None, None), with_role=True)
        if part.text or part.tokens or part.finish_reason:
            yield completion.chunk(part, with_role=False)

    async def send_chunks() -> None:
        async for part in receiver:
            await events.send(chunks(part))

    async with open_nursery() as nursery:
        nursery.start_soon(send_chunks)
        with sender:
            usage = await generate(sender.send_nowait)
    if include_usage:
        await events.send([completion.usage_chunk(usage)])
