"""Clients of OpenAI's routes that overlap, leave, stall or fail, and the server's mechanisms that they share."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from lahar.text._reply import CHUNK
from tests.answers import python
from tests.api.server.test_openai import HELLO, KEY, chat, serving_text, texts
from tests.api.server.test_serve import after, ask, connect, metric, pending, refuses_connections, wait_for
from tests.api.text import tiny

pytestmark = pytest.mark.no_device

CONTEXT = 1 << 14

WATCHED = """
import gc, signal, socket, lahar
from lahar._server import listening
from lahar.scheduler.state.states import States
from lahar.text._reply import Reply

def report(*_):
    print(sum(len(x.open_slots) for x in gc.get_objects() if type(x) is States), flush=True)

def advance(reply, outputs, advance=Reply.advance):
    if reply.prompt_tokens == 3 and reply.completion_tokens == 2:
        raise lahar.DeviceError("the driver refused")
    if reply.prompt_tokens == 5 and reply.completion_tokens in shortages:
        shortages.remove(reply.completion_tokens)
        raise lahar.OutOfMemoryError("it cannot fit")
    return advance(reply, outputs)

def with_small_buffer(stream, wrap=listening._Client):
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return wrap(stream)

shortages = [0, 1, 9]
signal.signal(signal.SIGUSR1, report)
Reply.advance, listening._Client = advance, with_small_buffer
"""
"""The server prints its open states on request, soon waits for a reader, and fails after a prompt of three tokens.
Its first replies to prompts of five tokens run out of memory."""

RESUMING = """
import sys
from lahar.text._reply import Reply

def enter(reply, enter=Reply.__enter__):
    if reply.completion_tokens:
        print("resumed", file=sys.stderr, flush=True)
    return enter(reply)

Reply.__enter__ = enter
"""
"""The server logs each reply that goes on after it has given up its state."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repositories")
    tiny.tiny_decoder(folder / "m", context_length=CONTEXT)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving_text(folder, "m=m", "--quantize", "none", "--max-sequences", 6, program=after(WATCHED)) as server:
        yield server


def open_states(server):
    server.send_signal(signal.SIGUSR1)
    ask(server, "/v2/health/live")  # Python runs a handler only once the event loop wakes.
    return int(server.stdout.readline())


def runs(server):
    return metric(server, "lahar_batch_rows_count", model="m")


def rows(server):
    return metric(server, "lahar_batch_rows_sum", model="m")


def begin(connection, headers=None, **fields):
    body = json.dumps({"model": "m", "messages": HELLO, **fields})
    connection.request("POST", "/v1/chat/completions", body, headers or {})
    return connection


def begin_unread(connection, headers=None, **fields):
    """Asks for a stream that is longer than the sockets hold."""
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect((connection.host, connection.port))
    return begin(connection, headers, max_tokens=40, stream=True, logprobs=True, top_logprobs=20, **fields)


def test_clients_share_batches_and_each_gets_the_reply_that_it_gets_alone(server):
    def reply(seed):
        return texts(chat(server.client, model="m", seed=seed, max_tokens=40))

    alone, before = list(map(reply, range(6))), (runs(server), rows(server))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(reply, range(6))) == alone
    assert rows(server) - before[1] == 240
    assert runs(server) - before[0] < 120


def test_choices_run_together_up_to_max_sequences(server):
    before = runs(server)
    assert len({*texts(chat(server.client, model="m", n=12, max_tokens=20))}) == 12
    assert 240 / 6 <= runs(server) - before < 240 / 2
    assert open_states(server) == 0


def test_choices_read_their_prompt_once(server):
    before = rows(server)
    assert ask(server, "/v1/completions", json.dumps({"model": "m", "prompt": [9] * (CHUNK + 1), "n": 5}))[0] == 200
    assert rows(server) - before == 1 + 5 * 16, "the prompt's first chunk is one run, and each token another"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_generation_and_frees_its_states(server, stream):
    left, before = metric(server, "lahar_requests_total", model="m", status="499"), runs(server)
    with connect(server) as connection:
        begin(connection, n=8, stream=stream)
        wait_for(lambda: runs(server) > before + 3)
        assert open_states(server) == 6
    wait_for(lambda: metric(server, "lahar_requests_total", model="m", status="499") == left + 1)
    assert (pending(server, "m"), open_states(server)) == (0, 0)
    chat(server.client, model="m")  # It comes after any run that was under way.
    before = rows(server)
    chat(server.client, model="m")
    assert rows(server) == before + 8


def test_a_client_that_leaves_stops_the_reading_of_its_prompt(server):
    before = rows(server)
    with connect(server) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"model": "m", "prompt": [7] * (CONTEXT - 1), "n": 2}))
        wait_for(lambda: rows(server) > before)
    wait_for(lambda: not pending(server, "m"))
    assert rows(server) - before < CONTEXT // CHUNK
    assert open_states(server) == 0


def test_a_reply_that_gives_up_its_state_goes_on_unchanged(server):
    asked = {"model": "m", "prompt": [[40 + n] * 5 for n in range(6)], "seed": 1, "frequency_penalty": 1}
    (status, interrupted), (_, calm) = (ask(server, "/v1/completions", json.dumps(asked)) for _ in range(2))
    assert (status, interrupted["choices"], open_states(server)) == (200, calm["choices"], 0)


@pytest.mark.slow
def test_replies_that_outgrow_the_memory_together_wait_and_are_unchanged(folder):
    def replies(prompts):
        asked = {"model": "m", "prompt": prompts, "seed": 1, "max_tokens": 60, "frequency_penalty": 1}
        return [choice["text"] for choice in ask(server, "/v1/completions", json.dumps(asked))[1]["choices"]]

    prompts = [[40 + n] for n in range(32)]
    options = "--device", "host", "--quantize", "none", "--memory-limit", "512KiB"
    tiny.tiny_decoder(folder / "tight" / "m", layers=2)
    with serving_text(folder / "tight", "m=m", *options, program=after(RESUMING)) as server:
        alone = [text for prompt in prompts for text in replies([prompt])]
        assert replies(prompts) == alone
        assert ask(server, "/v1/completions", json.dumps({"model": "m", "prompt": [9] * 250}))[0] == 413
        assert replies(prompts[:1]) == alone[:1]
    assert "resumed" in (folder / "tight" / "log").read_text()


def test_a_client_that_does_not_read_holds_up_nobody(server):
    with connect(server) as connection:
        before = rows(server)
        begin_unread(connection, n=6)
        wait_for(lambda: rows(server) == before + 240)
        assert (pending(server, "m"), open_states(server)) == (1, 0)
        assert texts(chat(server.client, model="m"))
    wait_for(lambda: not pending(server, "m"))


def test_a_failure_is_an_error_body_even_midway_through_a_stream(server):
    asked = {"model": "m", "prompt": [[40] * 3, [40] * 4], "max_tokens": CONTEXT}
    status, body = ask(server, "/v1/completions", json.dumps(asked))
    assert (status, body["error"]["message"], body["error"]["type"]) == (500, "the driver refused", "server_error")
    status, events = ask(server, "/v1/completions", json.dumps(asked | {"stream": True}))
    assert (status, json.loads(events.rpartition(b"data: ")[2])) == (200, body)
    with pytest.raises(openai.APIError, match="the driver refused"), pytest.warns(DeprecationWarning):
        list(server.client.completions.create(**asked, stream=True))
    assert (metric(server, "lahar_requests_total", model="m", status="500"), open_states(server)) == (3, 0)


NUMBERS = [{"type": "number", "minimum": n + 0.123456, "maximum": 977 * n + 1.654321} for n in range(1500)]
LARGE_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"anyOf": NUMBERS}}}


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"messages": [{"role": "user", "content": "the user asks " * 150_000}]}, 400),
        ({"response_format": LARGE_SCHEMA, "n": 2, "max_tokens": 1}, 200),
    ],
    ids=["tokenizing", "compiling a schema"],
)
def test_health_checks_are_answered_meanwhile(server, fields, status):
    body, waits = json.dumps({"model": "m", "messages": HELLO, **fields}), []
    with ThreadPoolExecutor(1) as pool:
        start, answer = time.perf_counter(), pool.submit(ask, server, "/v1/chat/completions", body)
        while not answer.done():
            asked = time.perf_counter()
            assert ask(server, "/v2/health/live")[0] == 200
            waits.append(time.perf_counter() - asked)
            time.sleep(0.01)
    assert answer.result()[0] == status
    assert max(waits) < (time.perf_counter() - start) / 3


def test_the_key_the_queue_and_shutdown_hold_for_openais_routes(tmp_path):
    tiny.tiny_decoder(tmp_path / "m")
    options = "--api-key", KEY, "--max-queue", 1, "--max-body", 1000, "--device", "host", "--quantize", "none"
    with serving_text(tmp_path, "m=m", *options, program=after(WATCHED)) as server, ExitStack() as stack:
        client, key = server.client, {"Authorization": f"Bearer {KEY}"}
        with pytest.raises(openai.AuthenticationError) as caught:
            client.with_options(api_key="wrong").models.list()
        assert caught.value.code == "invalid_api_key"
        paths = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/models/m", "/v2", "/metrics"
        assert {ask(server, path, "{}")[0] for path in paths} == {401}
        assert ask(server, "/v2/health/ready")[0] == 200
        assert ask(server, "/v1/completions", " " * 1001, key)[0] == 413

        with connect(server) as connection:
            connection.request("POST", "/v1/completions", None, key | {"Content-Length": 9})
            wait_for(lambda: ask(server, "/v1/completions", "{}", key)[0] == 503)
        wait_for(lambda: ask(server, "/v1/completions", "{}", key)[0] == 400)

        response = begin_unread(stack.enter_context(connect(server)), key).getresponse()
        with pytest.raises(openai.InternalServerError, match="the queue of model 'm' is full"):
            chat(client, model="m")
        server.send_signal(signal.SIGTERM)
        wait_for(lambda: refuses_connections(server))
        assert response.read().endswith(b'"length"}],"usage":null}\n\ndata: [DONE]\n\n')
        assert server.wait(30) == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m={folder}/m", "pip install '.[text,convert]'"),
        ("m={folder}/m/onnx/model.onnx", "cannot listen on"),
        ("m={folder}/m/onnx/model.onnx --quantize int4", "--quantize is for"),
    ],
)
def test_only_a_text_model_needs_the_text_extra(folder, line, words):
    without = "import sys; sys.modules.update(dict.fromkeys(['tokenizers', 'jinja2', 'llguidance', 'huggingface_hub']))"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        process = python(
            after(without)[1], "serve", *line.format(folder=folder).split(), "--device", "host", "--port", port
        )
    assert process.returncode == 1
    assert words in process.stderr
    assert "Traceback" not in process.stderr
