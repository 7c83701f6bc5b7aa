"""Overlapping requests of one sequence. The server runs in this process, so a test decides when each one goes on."""

import json
import random
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import lahar
from lahar._server import served
from lahar._server.json_worker import JsonWorker
from lahar._server.routes import Routes
from lahar._server.sequences import SequenceOptions
from tests.graphs.samples import graph_of

pytestmark = pytest.mark.no_device

FAULTS = ["run", "encoding", "unknown output", "shape"]


def decoder(b, past, x):
    present = b.Concat(past, x, axis=0)
    return {"present": present, "rows": b.Concat(present, x, axis=0), "total": b.ReduceSum(present, [0])}


class Request:
    """Appends its own number to a sequence. Its run waits for `may_run`, and the JSON worker for `may_encode`."""

    def __init__(self, number, key, output, fault, flags):
        self.number, self.key, self.output, self.fault, self.flags = number, key, output, fault, flags
        self.may_run, self.may_encode, self.leaves, self.done = (trio.Event() for _ in range(4))

    async def send_to(self, application):
        x = {"name": "x", "datatype": "FP32", "shape": [1] * (1 + (self.fault == "shape")), "data": [self.number]}
        body = {
            "id": str(self.number),
            "inputs": [x],
            "outputs": [{"name": "absent" if self.fault == "unknown output" else self.output}],
            "parameters": {"sequence_id": self.key} | {f"sequence_{flag}": True for flag in self.flags},
        }
        messages, replies = [{"type": "http.request", "body": json.dumps(body).encode()}], []

        async def receive():
            return messages.pop() if messages else await self.leaves.wait() or {"type": "http.disconnect"}

        async def send(message):
            replies.append(message)

        await application(
            {"type": "http", "method": "POST", "path": "/v2/models/m/infer", "headers": []}, receive, send
        )
        self.status = replies[0]["status"]
        self.answer = json.loads(replies[1]["body"])["outputs"][0]["data"] if self.status == 200 else None
        self.done.set()

    async def finish(self):
        self.may_run.set()
        self.may_encode.set()
        await self.done.wait()
        return self.answer or self.status


class Server:
    def __init__(self, engine, model, nursery, options):
        routes, self.nursery, self.requests = Routes(engine, None, 99, 1 << 20), nursery, []
        self.sequences, self.application = routes.add("m", model, options).sequences, routes.application()
        nursery.start_soon(self.sequences.expire)

    async def begin(self, key, *flags, output="total", fault=None):
        self.requests.append(request := Request(len(self.requests) + 1, key, output, fault, flags))
        self.nursery.start_soon(request.send_to, self.application)
        await wait_all_tasks_blocked()
        return request

    async def ask(self, key, *flags, **options):
        return await (await self.begin(key, *flags, **options)).finish()


@pytest.fixture
def serve(monkeypatch):
    @asynccontextmanager
    async def serve(device="host", most=9, idle_seconds=600):
        answer = served.run_request

        async def run(model, asked):
            request = server.requests[int(asked.feeds.arrays["x"].item()) - 1]
            await request.may_run.wait()
            if request.fault == "run":
                raise lahar.OutOfMemoryError("no room")
            return await answer(model, asked)

        async def call(worker, encode):
            request = server.requests[int(encode.args[1].id) - 1]
            with trio.CancelScope(shield=True):  # As the real worker's thread is.
                await request.may_encode.wait()
            if request.fault == "encoding":
                raise lahar.LaharError("the worker was lost")
            return encode()

        monkeypatch.setattr(served, "run_request", run)
        monkeypatch.setattr(JsonWorker, "call", call)
        monkeypatch.setattr(served, "INLINE_JSON_ELEMENTS", 1)  # So "rows" goes to the worker, and "total" does not.
        async with lahar.open_engine(device) as engine, trio.open_nursery() as nursery:
            model = await engine.load(graph_of(decoder, past=("length",), x=(1,)))
            server = Server(engine, model, nursery, SequenceOptions({"present": "past"}, most, idle_seconds))
            yield server
            nursery.cancel_scope.cancel()

    return serve


async def test_two_overlapping_starts_that_fail_leave_the_sequence_as_it_was(serve):
    async with serve() as server:
        assert await server.ask(1, "start") == [1]
        first, second = [await server.begin(1, "start", fault="run") for _ in range(2)]
        assert [await first.finish(), await second.finish(), await server.ask(1)] == [413, 413, [1 + 4]]


@pytest.mark.parametrize("flags", [[], ["start"], ["end"]], ids=str)
async def test_a_request_that_fails_or_is_left_after_its_run_changes_nothing(serve, flags):
    async with serve() as server:
        await server.ask(1, "start")
        assert await server.ask(1, *flags, output="rows", fault="encoding") == 500
        left = await server.begin(1, *flags, output="rows")
        for event in (left.may_run, left.leaves):
            event.set()
            await wait_all_tasks_blocked(0.05)
        assert [await left.finish(), await server.ask(1, output="rows")] == [499, [1, 4, 4]]


async def test_a_sequence_keeps_its_place_while_its_end_may_fail_and_a_failed_start_gives_its_own_back(serve):
    async with serve(most=1) as server:
        assert [await server.ask(2, "start", fault="run"), await server.ask(1, "start")] == [413, [2]]
        ending = await server.begin(1, "end", fault="run")
        assert [await server.ask(2, "start"), await ending.finish()] == [503, 413]
        assert [await server.ask(1, "end"), await server.ask(2, "start")] == [[2 + 5], [6]]


async def test_a_sequence_does_not_expire_while_a_request_that_will_fail_is_under_way(serve, mock_clock):
    async with serve(idle_seconds=60) as server:
        await server.ask(1, "start")
        slow = await server.begin(1, "start", fault="run")
        mock_clock.jump(100)
        assert await slow.finish() == 413
        mock_clock.jump(59)
        assert await server.ask(1) == [1 + 3]
        mock_clock.jump(61)
        await wait_all_tasks_blocked()
        assert await server.ask(1) == 400


@pytest.mark.parametrize(("device", "steps"), [("host", 1500), pytest.param("vulkan", 5000, marks=pytest.mark.slow)])
async def test_overlapping_requests_do_what_the_successful_ones_would_do_in_order(serve, device, steps):
    draw = random.Random(0)
    async with serve(device) as server:
        for _ in range(steps):
            pending = [request for request in server.requests if not request.done.is_set()]
            if len(pending) <= draw.randrange(6):
                flags = draw.choice([[]] * 4 + [["start"], ["start"], ["end"], ["start", "end"]])
                fault = draw.choice([None] * 6 + FAULTS)
                output = "rows" if fault == "encoding" else draw.choice(["rows", "total"])
                await server.begin(draw.choice([1, 2]), *flags, output=output, fault=fault)
            else:
                request = draw.choice(pending)
                draw.choice([request.may_run, request.may_encode] * 4 + [request.leaves]).set()
                await wait_all_tasks_blocked(0.001)
        for request in server.requests:
            await request.finish()

        sequences = {}
        for request in server.requests:
            before = [] if "start" in request.flags else sequences.get(request.key)
            if request.fault or before is None or request.status == 499:
                assert request.status != 200
                continue
            rows = [*before, request.number]
            assert request.answer == ([*rows, request.number] if request.output == "rows" else [sum(rows)])
            sequences[request.key] = None if "end" in request.flags else rows
        assert len(server.sequences) == len([*filter(None, sequences.values())])
        assert {request.status for request in server.requests} == {200, 400, 413, 499, 500}
