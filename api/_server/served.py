"""One model behind the server: its queue, its batches, and the way of a request through them."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from weakref import WeakKeyDictionary

import trio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from lahar._server import protocol
from lahar._server.bodies import read_body
from lahar._server.statistics import Metrics, Statistics
from lahar._signature import output_types
from lahar.scheduler.batcher import Batcher, Item, _Batch
from lahar.scheduler.model import Model
from lahar.scheduler.run import Outputs

MAX_DELAY = 0.002


class Served:
    def __init__(self, name: str, model: Model, metrics: Metrics, max_batch: int, max_queue: int) -> None:
        self.name, self._model, self._max_queue = name, model, max_queue
        self.statistics = Statistics(name, metrics)
        self.metadata = {
            "name": name,
            "versions": [protocol.VERSION],
            "platform": "lahar",
            "inputs": protocol.describe(model.graph.inputs),
            "outputs": protocol.describe(output_types(model.graph)),
        }
        self._batcher = _TimedBatcher(model, max_batch, self.statistics)
        self._pending = 0
        metrics.pending.labels(name).set_function(lambda: self._pending)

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
        question = protocol.decode(body, request.headers.get(protocol.JSON_LENGTH), self._model.graph, max_body)
        del body
        item, queued = self._batcher.add(self._model._check(question.feeds)), perf_counter()
        try:
            await _wait(item, request)
        finally:
            self._batcher.withdraw(item)
        ran = perf_counter()
        content, headers = protocol.encode(self.name, question, item.result())
        running = self._batcher.seconds[item]
        self.statistics.spent(
            compute_input=queued - received,
            queue=ran - queued - running,
            compute_infer=running,
            compute_output=perf_counter() - ran,
        )
        return Response(content, headers=headers)


async def _wait(item: Item, request: Request) -> None:
    """Once the body has been read, the only news that can come from a client is that it has left."""

    async def watch() -> None:
        await request.receive()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        await item.done.wait()
        nursery.cancel_scope.cancel()
    if not item.done.is_set():
        raise ClientDisconnect


class _TimedBatcher(Batcher):
    def __init__(self, model: Model, max_batch: int, statistics: Statistics) -> None:
        super().__init__(model._joining, model._engine._start, max_batch, MAX_DELAY)
        self._graph, self._statistics = model.graph, statistics
        self.seconds: WeakKeyDictionary[Item, float] = WeakKeyDictionary()
        """How long each item's batch ran."""

    async def _run(self, batch: _Batch, items: list[Item]) -> list[Outputs] | None:
        start = perf_counter()
        if results := await super()._run(batch, items):
            seconds = perf_counter() - start
            self.seconds.update(dict.fromkeys(items, seconds))
            self._statistics.executed(sum(map(self._rows, items)), seconds)
        return results

    def _rows(self, item: Item) -> int:
        """Along the first free axis of the first input. `item.rows` is that only for an item that may be joined."""
        for name, (_, shape) in list(self._graph.inputs.items())[:1]:
            for size, declared in zip(item.feeds.shapes[name], shape or [None], strict=False):
                if not isinstance(declared, int):
                    return size
        return 1
