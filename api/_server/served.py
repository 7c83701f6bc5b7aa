"""One model behind the server: its queue, its batches, and the way of a request through them."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple

import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from lahar._server import protocol
from lahar._server.bodies import read_body
from lahar._server.errors import error_response
from lahar._server.json_worker import JsonWorker
from lahar._server.sequences import SequenceOptions, Sequences
from lahar._server.statistics import Metrics, Statistics
from lahar._server.tasks import while_connected
from lahar._signature import output_types
from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.scheduler.model import Model, make_request, queue_of, run_request
from lahar.scheduler.requests import request as requests
from lahar.scheduler.requests.concatenating import declared_rows
from lahar.scheduler.runtime.feeds import Outputs
from lahar.scheduler.state.state import State

MAX_DELAY = 0.002

INLINE_JSON_BYTES, INLINE_JSON_ELEMENTS = 128 << 10, 8 << 10
"""A request or an answer up to this size takes only milliseconds, so it is handled on the event loop."""


class _Run(NamedTuple):
    outputs: Outputs
    seconds: float


class Places:
    """The bound of a queue. A request holds a place for as long as it holds a body or an answer in memory."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most, self.taken = name, most, 0

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.taken >= self._most:
            problem = f"{self._name} is full, with {self.taken} requests. Try again later."
            raise HTTPException(503, problem, {"Retry-After": "1"})
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1


class Served:
    def __init__(self, name: str, model: Model, metrics: Metrics, max_queue: int, options: SequenceOptions) -> None:
        outputs = output_types(model.graph)
        protocol.check_servable(name, {**model.graph.inputs, **outputs})
        self.name, self._model, self._places = name, model, Places(f"the queue of model {name!r}", max_queue)
        self.statistics = Statistics(name, metrics)
        self.metadata = {
            "name": name,
            "versions": [protocol.VERSION],
            "platform": "lahar",
            "inputs": protocol.describe(model.graph.inputs),
            "outputs": protocol.describe(outputs),
        }
        self.count_batches_of(model)
        self._signature = protocol.Signature(dict(model.graph.inputs), outputs, options.carry)
        self.sequences = Sequences(model, options)
        self.json_worker = JsonWorker()
        metrics.pending.labels(name).set_function(lambda: self._places.taken)
        metrics.sequences.labels(name).set_function(lambda: len(self.sequences))

    def count_batches_of(self, model: Model) -> None:
        def count(batch: Sequence[requests.Request], seconds: float) -> None:
            self.statistics.executed(sum(1 if x.turn else declared_rows(graph, x.feeds) for x in batch), seconds)

        graph, queue_of(model).dispatcher.on_batch = model.graph, count

    async def respond(self, request: Request, work: Callable[[], Awaitable[Response]], send: Send) -> None:
        """Does a request's work, and sends its response or its error. The request has a place until that is sent."""
        start = perf_counter()
        with ExitStack() as held:
            try:
                held.enter_context(self._places.place())
                response = await work()
            except Exception as error:
                held.close()
                response = error_response(request, error)
            self.statistics.answered(response.status_code, perf_counter() - start)
            await response(request.scope, request.receive, send)

    async def infer(self, request: Request, max_body: int) -> Response:
        body = await read_body(request, max_body)
        received = perf_counter()
        question = await self._decode(body, request.headers.get(protocol.JSON_LENGTH), max_body)
        del body
        decoding = perf_counter() - received
        response = await while_connected(partial(self._answer, question), request)
        self.statistics.spent(compute_input=decoding)
        return response

    async def _answer(self, question: protocol.Question) -> Response:
        queued, step = perf_counter(), question.sequence
        if step and not step.feeds_state:
            # The JSON worker can be lost after the run, and a client can leave while it writes.
            may_be_large = protocol.declared_json_elements(question, self._signature) > INLINE_JSON_ELEMENTS
            async with self.sequences.turn(step, on_fork=may_be_large) as state:
                run = await self._run(question.feeds, state)
                return await self._encode(question, run, queued, inline=not may_be_large)
        if step and step.id in self.sequences:
            raise InputError(
                f"sequence {protocol.shown(step.id)} is open and carries {list(self._signature.carry.values())}. "
                "Leave out those inputs, or the 'sequence_id'."
            )
        return await self._encode(question, await self._run(question.feeds), queued)

    async def _run(self, feeds: Mapping[str, Array], state: State | None = None) -> _Run:
        request = make_request(self._model, feeds, state=state)
        return _Run(await run_request(self._model, request), request.seconds)

    async def _decode(self, body: bytearray, json_length: str | None, max_body: int) -> protocol.Question:
        decode = partial(protocol.decode, body, json_length, self._signature, max_body)
        is_small = protocol.json_bytes(body, json_length) <= INLINE_JSON_BYTES
        return decode() if is_small else await self.json_worker.call(decode)

    async def _encode(self, question: protocol.Question, run: _Run, queued: float, inline: bool = False) -> Response:
        """Encodes the outputs and records the request's timings. With `inline` it never waits for the JSON worker."""
        ran, wanted = perf_counter(), {name: run.outputs[name] for name in question.outputs}
        encode = partial(protocol.encode, self.name, replace(question, feeds={}), wanted)
        if inline or protocol.json_elements(question, wanted) <= INLINE_JSON_ELEMENTS:
            content, headers = encode()
        else:
            content, headers = await self.json_worker.call(encode)
            await trio.lowlevel.checkpoint_if_cancelled()  # The worker finishes a call even if the client has left.
        self.statistics.spent(
            queue=ran - queued - run.seconds, compute_infer=run.seconds, compute_output=perf_counter() - ran
        )
        return Response(content, headers=headers)
