"""Every field of OpenAI's requests is used, harmless or refused by name, and no body gives another kind of error."""

import codecs
import json
import pickle
import random
from collections import Counter

import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

import lahar
from lahar._server.errors import FieldError
from lahar._server.openai.requests import decode_chat, decode_completion, decode_embedding
from lahar.text._options import Options
from tests.fuzzing import as_json, capped, inputs, mutated

pytestmark = pytest.mark.no_device

HI = [{"role": "user", "content": "Hi"}]
LEAST = {decode_chat: {"messages": HI}, decode_completion: {"prompt": "Hi"}, decode_embedding: {"input": "Hi"}}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def decoded(decode, **fields):
    return decode(bytearray(json.dumps({"model": "m", **LEAST[decode], **fields}).encode()))


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}


@pytest.mark.parametrize(
    ("decode", "official"),
    [
        (decode_chat, CompletionCreateParamsStreaming),
        (decode_completion, CompletionCreateParams.__args__[0]),
        (decode_embedding, EmbeddingCreateParams),
    ],
)
def test_each_official_field_may_be_null(decode, official):
    optional = official.__annotations__.keys() - {"model", *LEAST[decode]}
    assert len(optional) > 2
    assert decoded(decode, **dict.fromkeys(optional)) == decoded(decode)


def test_fields_that_ask_for_nothing_change_nothing():
    chat = {"tools": [], "tool_choice": "auto", "logit_bias": {}, "modalities": ["text"], "parallel_tool_calls": True}
    chat |= {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto", "stop": [""], "n": 1}
    chat |= {"response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0, "stream": False}
    assert decoded(decode_chat, **chat) == decoded(decode_chat)
    assert decoded(decode_completion, echo=False, best_of=1, suffix="") == decoded(decode_completion)


def test_numbers_may_be_written_as_other_servers_take_them():
    assert decoded(decode_chat, max_tokens=5.0, top_k=40.0, seed=1.0).options == Options(max_tokens=5, top_k=40, seed=1)
    for decode in (decode_chat, decode_completion):
        assert decoded(decode, max_tokens=-1, top_k=-1).options == Options(top_k=0)


def test_options_arrive_under_their_own_names():
    sampling = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2, "seed": -4}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1}
    others = {"max_tokens": 9, "max_completion_tokens": 5, "logprobs": True, "top_logprobs": 2, "stop": "x"}
    asked = decoded(decode_chat, **sampling, **others, response_format=held_to({"type": "null"}))
    assert asked.options == Options(**sampling, max_tokens=5, logprobs=2, stop=["x"], schema={"type": "null"})
    assert decoded(decode_completion).options.max_tokens == 16


def test_a_body_may_begin_with_a_byte_order_mark_and_hold_a_whole_reply():
    reply = {"role": "assistant", "content": "{}", "refusal": None, "annotations": [], "parsed": {"a": 1}}
    reply |= {"cache_control": {"type": "ephemeral"}}
    body = codecs.BOM_UTF8 + json.dumps({"model": "m", "messages": [reply]}).encode()
    assert decode_chat(bytearray(body)).messages == [{"role": "assistant", "content": "{}"}]


@pytest.mark.parametrize(
    ("decode", "fields", "words"),
    [
        (decode_chat, {"tools": [TOOL]}, "'tools' is not supported"),
        (decode_chat, {"tool_choice": "required"}, "'tool_choice' is not supported"),
        (decode_chat, {"logit_bias": {"1": 5}}, "'logit_bias' is not supported"),
        (decode_chat, {"web_search_options": {}}, "'web_search_options' is not supported"),
        (decode_chat, {"modalities": ["audio"]}, "'modalities' is not supported"),
        (decode_chat, {"guided_regex": "a+"}, "'guided_regex' is not supported"),
        (decode_chat, {"messages": [{"role": "user", "content": [IMAGE]}]}, "content[0] has the type 'image_url'"),
        (decode_chat, {"messages": [HI[0] | {"tool_calls": [TOOL]}]}, "messages[0].tool_calls is not supported"),
        (decode_chat, {"messages": []}, "at least one message"),
        (decode_chat, {"model": None}, "'model' is missing"),
        (decode_chat, {"max_completion_tokens": 0}, "max_completion_tokens must be"),
        (decode_chat, {"max_tokens": 1.5}, "max_tokens must be a whole number"),
        (decode_chat, {"max_tokens": True}, "max_tokens must be a whole number"),
        (decode_chat, {"top_logprobs": 21, "logprobs": True}, "top_logprobs must be"),
        (decode_chat, {"top_logprobs": 2}, "needs 'logprobs'"),
        (decode_chat, {"temperature": float("nan")}, "temperature must be"),
        (decode_chat, {"stream": "yes"}, "must be true or false"),
        (decode_chat, {"n": 0}, "from 1 to 128"),
        (decode_chat, {"stop": ["x"] * 17}, "up to 16 strings"),
        (decode_chat, {"response_format": {"type": "xml"}}, "'response_format.type' must be"),
        (decode_chat, {"response_format": held_to({"const": "x" * 300_000})}, "is longer than"),
        (decode_completion, {"suffix": "end"}, "'suffix' is not supported"),
        (decode_completion, {"echo": True}, "'echo' is not supported"),
        (decode_completion, {"best_of": 2}, "'best_of' is not supported"),
        (decode_completion, {"n": 65, "prompt": ["a", "b"]}, "from 1 to 64"),
        (decode_completion, {"prompt": ["a"] * 129}, "up to 128 items"),
        (decode_completion, {"prompt": []}, "must be a string"),
        (decode_completion, {"prompt": [1, True]}, "must be a string"),
        (decode_completion, {"prompt": "a" * 5_000_000}, "5,000,000 characters"),
        (decode_embedding, {"input": ["a"] * 2049}, "up to 2,048 items"),
        (decode_embedding, {"encoding_format": "int8"}, "'float' or 'base64'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_refusal_names_its_field_even_after_the_json_worker(decode, fields, words):
    with pytest.raises(FieldError) as caught:
        decoded(decode, **fields)
    error = pickle.loads(pickle.dumps(caught.value))
    assert words in str(error)
    assert error.field.partition(".")[0] == next(iter(fields))


@pytest.mark.parametrize(
    "fields", [{"top_p": "?"}, {"stop": "?"}, {"tools": "?"}, {"response_format": held_to({"a": "?"})}]
)
def test_any_depth_of_nesting_is_an_input_error(fields):
    body = json.dumps({"model": "m", "messages": HI, **fields})
    for depth in [100, 600, *range(900, 1001), 100_000]:
        with pytest.raises(lahar.InputError):
            decode_chat(bytearray(body.replace('"?"', "[" * depth + "]" * depth).encode()))


def test_a_mutated_body_is_a_request_or_an_input_error():
    shared = {"model": "m", "n": 2, "stop": ["a"], "seed": 1, "top_p": 0.5, "stream_options": {"include_usage": True}}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, *HI]
    good = {
        decode_chat: shared | {"messages": parts, "response_format": held_to({}), "logprobs": True, "tools": []},
        decode_completion: shared | {"prompt": [[1, 2], [3]], "logprobs": 1, "max_tokens": 2},
        decode_embedding: {"model": "m", "input": ["a", "b"], "dimensions": 2, "encoding_format": "float"},
    }
    choose, outcomes = random.Random(0), Counter()
    for _ in inputs(1500):
        decode = choose.choice(list(good))
        with capped(body := bytearray(as_json(mutated(good[decode], choose)).encode())):
            try:
                pickle.dumps(decode(body))  # As the JSON worker does.
                outcomes["accepted"] += 1
            except lahar.InputError as error:
                outcomes["refused"] += 1
                assert len(str(error).encode()) < 1000
    print(outcomes)
    assert min(outcomes["accepted"], outcomes["refused"]) > outcomes.total() / 20
