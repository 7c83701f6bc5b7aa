"""OpenAI's own client against a real server. The right answers come from onnxruntime, with no cache and no batch."""

import base64
import doctest
import json
import re
import shlex
from contextlib import contextmanager
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import tritonclient.http as triton
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from benchmarks.serving import serving, triton_inputs
from tests.answers import ROOT, assert_close, from_hub
from tests.api.server.test_serve import ask, metric
from tests.api.text import tiny

pytestmark = [
    pytest.mark.no_device,
    pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer"),  # The client warns of its own calls.
]

KEY = "s3cret"
TOKENIZER = tiny.byte_level_tokenizer()
HELLO = [{"role": "user", "content": "Hello there!"}]
HELLO_TOKENS = TOKENIZER.encode("<|im_start|>user\nHello there!<|im_end|>\n<|im_start|>assistant\n").ids


@contextmanager
def serving_text(folder, *arguments, **options):
    """A server with its `client`. Whatever the clients do, it must stay up and log no traceback."""
    with (folder / "log").open("w") as log, serving(*arguments, cwd=folder, stderr=log, **options) as server:
        with openai.OpenAI(base_url=f"http://{server.address}/v1", api_key=KEY, max_retries=0) as server.client:
            yield server
        assert server.poll() in (None, 0)
    assert "Traceback" not in (folder / "log").read_text()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repositories")
    tiny.tiny_decoder(folder / "endless")
    tiny.tiny_decoder(folder / "brief", stop_bias=5.0)
    tiny.tiny_encoder(folder / "embed")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    models = "endless=endless", "brief=brief", "embed=embed"
    with serving_text(folder, *models, "--device", "host", "--quantize", "none") as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


def greedy(folder, prompt, count):
    """The likeliest tokens, and the log probabilities of all tokens in each one's place."""
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and (len(tokens) == len(prompt) or tokens[-1] != tiny.END):
        logits = tiny.decoder_logits(folder, tokens).astype(np.float64)
        tokens.append(int(logits[-1].argmax()))
    logits = logits[len(prompt) - 1 :]
    return tokens[len(prompt) :], logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def chat(client, messages=HELLO, model="endless", **options):
    """Returns the answer or its chunks, which must be valid by the client's own types."""
    answer = client.chat.completions.create(model=model, messages=messages, **{"max_tokens": 8, **options})
    if options.get("stream"):
        return [ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True) for chunk in answer]
    return ChatCompletion.model_validate(answer.to_dict(), strict=True)


def texts(answer):
    assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
    return [choice.text if isinstance(answer, Completion) else choice.message.content for choice in answer.choices]


def streamed_text(chunks, index=0):
    return "".join(x.delta.content for chunk in chunks for x in chunk.choices if x.index == index)


def test_the_models_are_listed_and_keep_their_v2_routes(server, client, folder):
    assert [model.id for model in client.models.list()] == ["endless", "brief", "embed"]
    assert client.models.retrieve("embed").object == "model"
    feeds = {"input_ids": np.int64([HELLO_TOKENS]), "attention_mask": np.ones((1, len(HELLO_TOKENS)), np.int64)}
    with triton.InferenceServerClient(server.address) as other:
        result = other.infer("endless", triton_inputs(feeds), sequence_id=1, sequence_start=True, sequence_end=True)
    assert_close(result.as_numpy("logits")[0], tiny.decoder_logits(folder / "endless", HELLO_TOKENS), 1e-4)


@pytest.mark.parametrize(("model", "reason"), [("endless", "length"), ("brief", "stop")])
def test_a_reply_is_the_models_own_whole_or_streamed(client, folder, model, reason):
    tokens, _ = greedy(folder / model, HELLO_TOKENS, 12)
    options = {"model": model, "temperature": 0, "max_tokens": None, "max_completion_tokens": 12}
    whole, chunks = (
        chat(client, **options),
        chat(client, **options, stream=True, stream_options={"include_usage": True}),
    )
    assert texts(whole) == [streamed_text(chunks)] == [TOKENIZER.decode(tokens)]
    assert whole.choices[0].finish_reason == reason
    *parts, last = chunks
    assert [x.choices[0].finish_reason for x in parts] == [None] * (len(parts) - 1) + [reason]
    assert [x.choices[0].delta.role for x in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert {(x.id, x.model) for x in chunks} == {(last.id, model)} and last.id != whole.id
    assert not last.choices and not any(x.usage for x in parts)
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(HELLO_TOKENS), len(tokens))
        assert usage.total_tokens == len(HELLO_TOKENS) + len(tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == len(HELLO_TOKENS) - 1


def test_a_stream_is_framed_as_server_sent_events(server):
    body = json.dumps({"model": "endless", "prompt": "the", "max_tokens": 3, "stream": True})
    *events, done, end = ask(server, "/v1/completions", body)[1].split(b"\n\n")
    assert (done, end) == (b"data: [DONE]", b"")
    assert json.loads(events[-1].removeprefix(b"data: "))["choices"][0]["finish_reason"] == "length"


def test_parts_and_the_developer_role_are_plain_messages(client, folder):
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": " there!"}]
    messages = [{"role": "developer", "content": "nice"}, {"role": "user", "content": parts}]
    prompt = TOKENIZER.encode("<|im_start|>system\nnice<|im_end|>\n").ids + HELLO_TOKENS
    answer = chat(client, messages, temperature=0)
    assert texts(answer) == [TOKENIZER.decode(greedy(folder / "endless", prompt, 8)[0])]
    assert answer.usage.prompt_tokens == len(prompt)


def test_a_stop_string_ends_the_reply_and_is_left_out(client):
    (full,) = texts(chat(client, seed=3, max_tokens=24))
    stop = next(pair for n in range(4, len(full)) if (pair := full[n : n + 2]).isascii())
    answer, chunks = (chat(client, seed=3, max_tokens=24, stop=["never", stop], stream=x) for x in (False, True))
    assert texts(answer) == [streamed_text(chunks)] == [full.partition(stop)[0]]
    assert answer.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"min_p": 1}, {"top_p": 1e-6}])
def test_each_filter_can_leave_only_the_likeliest_token(client, narrow):
    likeliest = texts(chat(client, temperature=0))
    assert texts(chat(client, temperature=2, seed=1, extra_body=narrow)) == likeliest
    assert texts(chat(client, temperature=2, seed=1)) != likeliest


def test_a_repetition_penalty_changes_the_likeliest_reply(client):
    favouring = chat(client, temperature=0, extra_body={"repetition_penalty": 0.01}, logprobs=True)
    prompt = b"<|im_start|>user\nHello there!<|im_end|>\n<|im_start|>assistant\n"
    assert all(bytes(token.bytes) in prompt for token in favouring.choices[0].logprobs.content)


def test_choices_differ_and_follow_the_seed(client):
    first = chat(client, n=4, seed=7, temperature=1)
    chunks = chat(client, n=4, seed=7, temperature=1, stream=True)
    assert texts(first) == [streamed_text(chunks, index) for index in range(4)]
    assert len({*texts(first), *texts(chat(client, n=4, seed=8, temperature=1))}) == 8
    assert texts(chat(client, seed=7, temperature=1)) == texts(first)[:1]
    assert len({*texts(chat(client, n=2, temperature=1))}) == 2
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (len(HELLO_TOKENS), 32)


def test_chat_logprobs_are_the_models_own(client, folder):
    tokens, logprobs = greedy(folder / "endless", HELLO_TOKENS, 60)
    options = {
        "temperature": 0,
        "max_tokens": 60,
        "logprobs": True,
        "top_logprobs": 20,
    }  # So the JSON worker writes it.
    (choice,), chunks = chat(client, **options).choices, chat(client, **options, stream=True)
    streamed = [x for chunk in chunks if chunk.choices[0].logprobs for x in chunk.choices[0].logprobs.content]
    for content in (choice.logprobs.content, streamed):
        assert b"".join(bytes(x.bytes) for x in content).decode(errors="replace") == TOKENIZER.decode(tokens)
        assert_close(np.array([x.logprob for x in content]), logprobs.max(1), 1e-4)
        assert_close(
            np.array([[y.logprob for y in x.top_logprobs] for x in content]), -np.sort(-logprobs)[:, :20], 1e-4
        )
        assert [x.top_logprobs[0].token for x in content] == [x.token for x in content]
    assert chat(client).choices[0].logprobs is None
    assert chat(client, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_completions_take_strings_lists_and_token_ids(client, folder):
    prompts = ["the user asks", "café"]
    ids = [TOKENIZER.encode(prompt).ids for prompt in prompts]
    wanted = [TOKENIZER.decode(greedy(folder / "endless", x, 16)[0]) for x in ids]
    for prompt, count in [(prompts[0], 1), (prompts, 2), (ids[0], 1), (ids, 2)]:
        answer = client.completions.create(model="endless", prompt=prompt, temperature=0, n=2)
        assert texts(Completion.model_validate(answer.to_dict())) == [x for x in wanted[:count] for _ in range(2)]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, ids[:count])), 32 * count)
    parts = [x.choices[0] for x in client.completions.create(model="endless", prompt=ids, temperature=0, stream=True)]
    assert ["".join(x.text for x in parts if x.index == index) for index in range(2)] == wanted


def test_completion_logprobs_are_the_models_own(client, folder):
    prompt = "café"
    _, logprobs = greedy(folder / "endless", ids := TOKENIZER.encode(prompt).ids, 16)
    for given in (prompt, ids):
        (choice,) = client.completions.create(model="endless", prompt=given, temperature=0, logprobs=2).choices
        found = choice.logprobs
        assert_close(np.array(found.token_logprobs), logprobs.max(1), 1e-4)
        assert_close(np.array([list(x.values()) for x in found.top_logprobs]), -np.sort(-logprobs)[:, :2], 1e-4)
        whole = [(x, offset) for x, offset in zip(found.tokens, found.text_offset, strict=True) if "\\x" not in x]
        assert whole and all((prompt + choice.text).startswith(x, offset) for x, offset in whole)


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_tame: bool


def test_a_reply_is_held_to_its_response_format(client):
    answer = client.chat.completions.parse(model="endless", messages=HELLO, response_format=Pet, n=3, seed=1)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Pet] * 3
    with client.chat.completions.stream(model="endless", messages=HELLO, response_format=Pet, seed=1) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == answer.choices[0].message.parsed
    assert texts(chat(client, [*HELLO, answer.choices[0].message, *HELLO]))
    assert texts(chat(client, response_format={"type": "json_object"}))[0].startswith(('{"', "{}"))


def test_embeddings_are_the_models_own_in_both_encodings(client, folder):
    inputs = ["one sentence", "", "another " * 99, *map(str, range(300))]  # The JSON worker writes so many floats.
    wanted = tiny.encoder_embeddings(folder / "embed", inputs[:5])
    floats = client.embeddings.create(model="embed", input=inputs, encoding_format="float", dimensions=tiny.WIDTH)
    CreateEmbeddingResponse.model_validate(floats.to_dict(), strict=True)
    assert [x.index for x in floats.data] == list(range(len(inputs)))
    assert_close(np.float32([x.embedding for x in floats.data[:5]]), wanted)
    coded = client.embeddings.create(model="embed", input=inputs[:5], encoding_format="base64")
    assert_close(np.array([np.frombuffer(base64.b64decode(x.embedding), "<f4") for x in coded.data]), wanted)
    ids = tiny.word_piece_tokenizer().encode(inputs[0]).ids
    for given in (inputs[0], ids, [ids]):
        answer = client.embeddings.create(model="embed", input=given)
        assert_close(np.float32([x.embedding for x in answer.data]), wanted[:1])
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == len(ids)


LONG = [{"role": "user", "content": "x" * 200_000}]
REFUSED = {
    "tools": ("chat", {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "unsupported_parameter"),
    "large": ("chat", {"messages": LONG, "logit_bias": {"1": 1}}, "logit_bias", "unsupported_parameter"),
    "long chat": ("chat", {"messages": LONG, "stream": True}, "messages", "context_length_exceeded"),
    "long prompt": ("complete", {"prompt": [[1], [1] * 256], "stream": True}, "prompt", "context_length_exceeded"),
    "empty prompt": ("complete", {"prompt": ""}, "prompt", None),
    "unknown token": ("complete", {"prompt": [tiny.PIECES]}, "prompt", None),
    "negative token": ("embed", {"input": [-1]}, "input", None),
    "many tokens": ("embed", {"input": [5] * 49}, "input", "context_length_exceeded"),
    "dimensions": ("embed", {"dimensions": 8}, "dimensions", "unsupported_parameter"),
    "an encoder": ("chat", {"model": "embed"}, "model", None),
    "a decoder": ("embed", {"model": "endless"}, "model", None),
    "schema": (
        "chat",
        {"stream": True, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}},
        "response_format",
        None,
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_gets_400_and_names_its_field(client, case):
    route, fields, field, code = REFUSED[case]
    create, good = {
        "chat": (client.chat.completions.create, {"model": "endless", "messages": HELLO}),
        "complete": (client.completions.create, {"model": "endless"}),
        "embed": (client.embeddings.create, {"model": "embed", "input": "one"}),
    }[route]
    with pytest.raises(openai.BadRequestError) as caught:
        create(**good | fields)
    assert (caught.value.type, caught.value.param, caught.value.code) == ("invalid_request_error", field, code)


def test_a_reply_ends_with_the_context(client):
    answer = client.completions.create(model="endless", prompt=[5] * 253, max_tokens=1000)
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 256)


def test_every_error_under_v1_has_openais_body(server, client):
    for call in (lambda: chat(client, model="absent"), lambda: client.models.retrieve("owner/absent")):
        with pytest.raises(openai.NotFoundError, match="'endless', 'brief'") as caught:
            call()
        assert caught.value.code == "model_not_found"
    half_a_pair = json.dumps({"model": "endless", "prompt": "\ud800"})
    requests = {
        404: ("/v1/files",),
        405: ("/v1/completions",),
        415: ("/v1/embeddings", "{}", {"Content-Encoding": "br"}),
    }
    for wanted, request in [*requests.items(), *((400, ("/v1/completions", x)) for x in ("{", "[]", half_a_pair))]:
        status, body = ask(server, *request)
        assert (status, list(body["error"])) == (wanted, ["message", "type", "param", "code"])
    assert metric(server, "lahar_requests_total", model="", status="415") == 1


@pytest.mark.slow
def test_the_manuals_sessions_give_what_it_shows(tmp_path):
    page = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
    arguments = shlex.split(re.search(r"(?m)^lahar serve (smol=.*)", page)[1])
    from_hub(arguments[0].partition("=")[2], "config.json")
    with serving_text(tmp_path, *arguments) as server:
        sessions = doctest.DocTestParser().get_doctest(page.replace("localhost:8000", server.address), {}, "", "", 0)
        failed, tried = doctest.DocTestRunner().run(sessions)
    assert tried and not failed
