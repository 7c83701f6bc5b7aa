"""One model behind the server: its queue, its batches, and the way of a request through them."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple, TypeVar

import trio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from lahar._server import protocol
from lahar._server.bodies import read_body
from lahar._server.json_worker import JsonWorker
from lahar._server.sequences import SequenceOptions, Sequences
from lahar._server.statistics import Metrics, Statistics
from lahar._signature import output_types
from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.scheduler.model import Model, answer, make_request, queue_of
from lahar.scheduler.requests import request as requests
from lahar.scheduler.requests.concatenating import declared_rows
from lahar.scheduler.runtime.feeds import Outputs
from lahar.scheduler.runtime.jobs import Outcome
from lahar.scheduler.state.state import State

T = TypeVar("T")

MAX_DELAY = 0.002

INLINE_JSON_BYTES, INLINE_JSON_ELEMENTS = 128 << 10, 8 << 10
"""A request or an answer up to this size takes only milliseconds, so it is handled on the event loop."""


class _Run(NamedTuple):
    outputs: Outputs
    seconds: float


class Served:
    def __init__(self, name: str, model: Model, metrics: Metrics, max_queue: int, options: SequenceOptions) -> None:
        outputs = output_types(model.graph)
        protocol.check_servable(name, {**model.graph.inputs, **outputs})
        self.name, self._model, self._max_queue = name, model, max_queue
        self.statistics = Statistics(name, metrics)
        self.metadata = {
            "name": name,
            "versions": [protocol.VERSION],
            "platform": "lahar",
            "inputs": protocol.describe(model.graph.inputs),
            "outputs": protocol.describe(outputs),
        }
        queue_of(model).dispatcher.on_batch = self._count
        self._signature = protocol.Signature(dict(model.graph.inputs), outputs, options.carry)
        self.sequences = Sequences(model, options)
        self._json_worker = JsonWorker()
        self._pending = 0
        metrics.pending.labels(name).set_function(lambda: self._pending)
        metrics.sequences.labels(name).set_function(lambda: len(self.sequences))

    @contextmanager
    def place(self) -> Iterator[None]:
        """A request holds one from before its body is read until its answer is sent, which bounds their memory."""
        if self._pending >= self._max_queue:
            problem = f"the queue of model {self.name!r} is full, with {self._pending} requests. Try again later."
            raise HTTPException(503, problem, {"Retry-After": "1"})
        self._pending += 1
        try:
            yield
        finally:
            self._pending -= 1

    async def infer(self, request: Request, max_body: int) -> Response:
        body = await read_body(request, max_body)
        received = perf_counter()
        question = await self._decode(body, request.headers.get(protocol.JSON_LENGTH), max_body)
        del body
        decoding = perf_counter() - received
        response = await _while_connected(partial(self._answer, question), request)
        self.statistics.spent(compute_input=decoding)
        return response

    async def _answer(self, question: protocol.Question) -> Response:
        queued, step = perf_counter(), question.sequence
        if step and not step.feeds_state:
            # The JSON worker can be lost after the run, and a client can leave while it writes.
            may_be_large = protocol.declared_json_elements(question, self._signature) > INLINE_JSON_ELEMENTS
            async with self.sequences.turn(step, on_fork=may_be_large) as state:
                run = await self._run(question.feeds, state)
                return await self._respond(question, run, queued, inline=not may_be_large)
        if step and step.id in self.sequences:
            raise InputError(
                f"sequence {protocol.shown(step.id)} is open and carries {list(self._signature.carry.values())}. "
                "Leave out those inputs, or the 'sequence_id'."
            )
        return await self._respond(question, await self._run(question.feeds), queued)

    async def _run(self, feeds: Mapping[str, Array], state: State | None = None) -> _Run:
        request = make_request(self._model, feeds, state=state)
        return _Run(await answer(self._model, request), request.seconds)

    async def _decode(self, body: bytearray, json_length: str | None, max_body: int) -> protocol.Question:
        decode = partial(protocol.decode, body, json_length, self._signature, max_body)
        is_small = protocol.json_bytes(body, json_length) <= INLINE_JSON_BYTES
        return decode() if is_small else await self._json_worker.call(decode)

    async def _respond(self, question: protocol.Question, run: _Run, queued: float, inline: bool = False) -> Response:
        """Encodes the outputs and records the request's timings. With `inline` it never waits for the JSON worker."""
        ran, wanted = perf_counter(), {name: run.outputs[name] for name in question.outputs}
        encode = partial(protocol.encode, self.name, replace(question, feeds={}), wanted)
        if inline or protocol.json_elements(question, wanted) <= INLINE_JSON_ELEMENTS:
            content, headers = encode()
        else:
            content, headers = await self._json_worker.call(encode)
            await trio.lowlevel.checkpoint_if_cancelled()  # The worker finishes a call even if the client has left.
        self.statistics.spent(
            queue=ran - queued - run.seconds, compute_infer=run.seconds, compute_output=perf_counter() - ran
        )
        return Response(content, headers=headers)

    def _count(self, batch: Sequence[requests.Request], seconds: float) -> None:
        self.statistics.executed(
            sum(1 if x.turn else declared_rows(self._model.graph, x.feeds) for x in batch), seconds
        )


async def _while_connected(work: Callable[[], Awaitable[T]], request: Request) -> T:
    """Once the body has been read, the only news that can come from a client is that it has left."""
    job = Outcome[T]()

    async def watch() -> None:
        await request.receive()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        try:
            job.succeed(await work())
        except Exception as error:  # Raised below, so that the nursery does not wrap it in a group.
            job.fail(error)
        nursery.cancel_scope.cancel()
    if not job.done.is_set():
        raise ClientDisconnect
    return job.result()
