"""Whatever a client sends, decoding gives a question or an `InputError`, in bounded time and memory."""

import gzip
import random
import zlib
from collections import Counter

import numpy as np
import psutil
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

import lahar
from benchmarks.serving import resident
from lahar._server import protocol
from lahar._server.bodies import read_body
from lahar.graphs.ir.layers import TensorType
from tests.api.server.test_openai import serving_text
from tests.api.server.test_serve import ask
from tests.api.text import tiny
from tests.fuzzing import MOST_SECONDS, as_json, capped, inputs, mutated, with_a_byte_changed

pytestmark = pytest.mark.no_device

TYPES = {"x": TensorType(np.dtype("f4"), ("n", 2)), "k": TensorType(np.dtype("i1"), (2,))}
SIGNATURE = protocol.Signature(TYPES | {"past": TYPES["k"]}, TYPES, {"k": "past"})
GOOD = {
    "id": "a",
    "parameters": {"sequence_id": 1, "sequence_start": True, "binary_data_output": False},
    "inputs": [
        {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [[1, 2.5], [3, 4]]},
        {"name": "k", "datatype": "INT8", "shape": [2], "parameters": {"binary_data_size": 2}},
    ],
    "outputs": [{"name": "x", "parameters": {"binary_data": True}}],
}
LIMIT = 1 << 20


def test_a_mutated_body_is_a_question_or_an_input_error():
    choose, outcomes = random.Random(0), Counter()
    for _ in inputs(1500):
        text = as_json(mutated(GOOD, choose)).encode()
        text = with_a_byte_changed(text, choose) if choose.random() < 0.2 else text
        length = choose.choice([str(len(text))] * 20 + [None, "0", "-1", "٣", "9" * 30, "7"])
        with capped(body := bytearray(text) + bytes(choose.choice([2, 2, 2, 0, 9]))):
            try:
                question = protocol.decode(body, length, SIGNATURE, LIMIT)
                protocol.encode("m", question, dict.fromkeys(TYPES, np.zeros(2)))
                outcomes["accepted"] += 1
            except lahar.InputError as error:
                outcomes["refused"] += 1
                assert len(str(error).encode()) < 1000
    print(outcomes)
    assert min(outcomes["accepted"], outcomes["refused"]) > outcomes.total() / 50


async def read_in_pieces(data, encoding, size):
    async def receive():
        return {"type": "http.request", "body": (piece := next(pieces, b"")), "more_body": bool(piece)}

    pieces = (data[start : start + size] for start in range(0, len(data), size))
    return await read_body(Request({"type": "http", "headers": [(b"content-encoding", encoding)]}, receive), LIMIT)


async def test_a_mutated_body_that_is_compressed_is_read_whole_or_refused():
    choose, outcomes = random.Random(0), Counter()
    texts = as_json(GOOD).encode(), b"", bytes(LIMIT), bytes(LIMIT + 1), bytes(24 * LIMIT)
    ways = {b"gzip": gzip.compress, b"deflate": zlib.compress}
    good = [(text, encoding, compress(text)) for text in texts for encoding, compress in ways.items()]
    for _ in inputs(100):
        (text, encoding, data), (*_, other) = choose.choices(good, k=2)
        cut = data[: choose.randrange(12, len(data))] if text else b"?"
        with capped(data := choose.choice([data, with_a_byte_changed(data, choose), cut, cut + other, data + other])):
            try:
                body = await read_in_pieces(data, encoding, choose.choice([7, 1000, 1 << 16]))
                assert body == text and len(body) <= LIMIT
                outcomes["read"] += 1
            except HTTPException as error:
                outcomes[error.status_code] += 1
    print(outcomes)
    assert outcomes.keys() == {"read", 400, 413}


SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "array", "items": {"$ref": "#/$defs/b"}, "minItems": 1, "maxItems": 3},
        "c": {"anyOf": [{"type": "string", "pattern": "x+", "maxLength": 2}, {"enum": [1, None]}]},
    },
    "required": ["a"],
    "$defs": {"b": {"type": "number", "minimum": 0, "maximum": 2, "multipleOf": 0.5}},
}
SAMPLING = {"model": "m", "max_tokens": 2, "n": 2, "seed": 1, "temperature": 1, "top_k": 5, "top_p": 0.5, "min_p": 0.1}
MESSAGES = [{"role": "system", "content": "Hi"}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
TOKENS = {"datatype": "INT64", "shape": [1, 2], "data": [1, 1]}
REQUESTS = [
    ("/v1/chat/completions", SAMPLING | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, "stream": True}),
    (
        "/v1/chat/completions",
        {"model": "m", "max_tokens": 9, "messages": MESSAGES[:1]}
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ),
    ("/v1/completions", SAMPLING | {"prompt": [[1, 2], "a"], "logprobs": 1, "stop": ["a"], "repetition_penalty": 2}),
    ("/v1/embeddings", {"model": "e", "input": ["a", [5, 6]], "dimensions": 32, "encoding_format": "base64"}),
    (
        "/v2/models/m/infer",
        {"id": "a", "inputs": [TOKENS | {"name": name} for name in ("input_ids", "attention_mask")]}
        | {"parameters": {"sequence_id": 1, "sequence_start": True, "sequence_end": True}},
    ),
]


@pytest.mark.slow
def test_a_mutated_body_is_answered_or_refused_by_the_whole_server(tmp_path):
    """What decoding lets through goes on to the template, the tokenizer, the grammar and the model."""
    models = f"m={tiny.tiny_decoder(tmp_path / 'm', context_length=64)}", f"e={tiny.tiny_encoder(tmp_path / 'e')}"
    choose, outcomes = random.Random(0), Counter()
    with serving_text(tmp_path, *models, "--device", "host", "--quantize", "none") as server:
        assert [ask(server, path, as_json(good))[0] for path, good in REQUESTS] == [200] * len(REQUESTS)
        times, before = psutil.Process(server.pid).cpu_times, resident(server)
        for _ in inputs(1000):
            path, good = choose.choice(REQUESTS)
            start, (status, answer) = times().user, ask(server, path, body := as_json(mutated(good, choose)))
            assert status in (200, 400, 404) and "server_error" not in str(answer), (answer, body[:1000])
            assert times().user - start < MOST_SECONDS and resident(server) - before < 256 << 20, body[:1000]
            outcomes[path, status] += 1
    print(sorted(outcomes.items()))
