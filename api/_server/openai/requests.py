"""Decodes and checks the bodies of OpenAI's requests. These are pure functions, so the JSON worker can run them.

No field is dropped in silence. Each is either used, or known to change nothing, or refused by its name.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from lahar._server.errors import FieldError
from lahar._server.protocol import KINDS, parse_json, shown
from lahar.graphs.errors import InputError
from lahar.text._options import Options
from lahar.text._template import MOST_CHARACTERS, Message, read_messages

T = TypeVar("T")
Asked = TypeVar("Asked", "Generation", "Embedding")

Text = str | list[int]
"""A prompt or an input to embed, which a client may have tokenized itself."""

MOST_CHOICES, MOST_INPUTS = 128, 2048
MOST_STOPS, LONGEST_STOP = 16, 1024
LONGEST_SCHEMA, DEEPEST_SCHEMA = 1 << 17, 64
"""The grammar has these limits too. Here they bound what comes back from the JSON worker."""

_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"

_WITHOUT_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    "stream_options.include_obfuscation",
    *("response_format.json_schema.name", "response_format.json_schema.strict"),
    "response_format.json_schema.description",
}
"""The fields that cannot change an answer, whatever they hold."""
_HARMLESS: Mapping[str, tuple[object, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "logit_bias": ({},),
}
"""For fields that are not supported, the values besides null that ask for nothing."""
_NO_LIMIT: Mapping[str, Any] = {"max_tokens": None, "top_k": 0}
"""Clients of llama.cpp and vLLM lift these limits with -1. These are Lahar's ways to say so."""


@dataclass(frozen=True)
class Generation:
    """A request for completions. Each of its prompts gets `n` choices."""

    model: str
    options: Options
    n: int
    stream: bool
    include_usage: bool
    messages: list[Message] | None = None
    """The one prompt of a chat."""
    prompts: tuple[Text, ...] = ()

    @property
    def length(self) -> int:
        """Its characters and token ids."""
        return sum(map(len, self.prompts)) + sum(len(x) for message in self.messages or () for x in message.values())


@dataclass(frozen=True)
class Embedding:
    model: str
    inputs: tuple[Text, ...]
    in_base64: bool
    dimensions: int | None

    @property
    def length(self) -> int:
        return sum(map(len, self.inputs))


def decode_chat(body: bytearray) -> Generation:
    fields = _Fields(parse_json(memoryview(body)))
    messages = _messages(fields.need("messages", list))
    wanted, alternatives = fields.take("logprobs", bool), fields.take("top_logprobs", int)
    if alternatives and not wanted:
        raise FieldError("'top_logprobs' needs 'logprobs' to be true", "top_logprobs")
    older, newer = fields.take_number("max_tokens"), fields.take_number("max_completion_tokens")
    options = {
        "max_tokens": ("max_tokens", older) if newer is None else ("max_completion_tokens", newer),
        "logprobs": ("top_logprobs", (alternatives or 0) if wanted else None),
    }
    return _not_too_long(_generation(fields, options, messages=messages), "messages")


def decode_completion(body: bytearray) -> Generation:
    fields = _Fields(parse_json(memoryview(body)))
    prompts, max_tokens = _texts(fields, "prompt", MOST_CHOICES), fields.take_number("max_tokens")
    options = {
        "max_tokens": ("max_tokens", 16 if max_tokens is None else max_tokens),  # OpenAI's default for this route.
        "logprobs": ("logprobs", fields.take("logprobs", int)),
    }
    return _not_too_long(_generation(fields, options, prompts=prompts), "prompt")


def decode_embedding(body: bytearray) -> Embedding:
    fields = _Fields(parse_json(memoryview(body)))
    model, inputs = fields.need("model", str), _texts(fields, "input", MOST_INPUTS)
    if (encoding := fields.take("encoding_format", str)) not in (None, "float", "base64"):
        raise fields.error("encoding_format", f"must be 'float' or 'base64' but is {shown(encoding)}")
    dimensions = fields.take("dimensions", int)
    fields.refuse_the_rest()
    return _not_too_long(Embedding(model, inputs, encoding == "base64", dimensions), "input")


def check_ids(texts: Sequence[Text], vocabulary: int, field: str) -> None:
    for ids in (text for text in texts if not isinstance(text, str)):
        if not 0 <= min(ids) <= max(ids) < vocabulary:
            raise FieldError(f"the token ids in {field!r} must be from 0 to {vocabulary - 1}", field)


class _Fields:
    """The fields of a JSON object that have not been taken yet. One that is null counts as absent."""

    def __init__(self, given: object, path: str = "") -> None:
        if not isinstance(given, dict):
            problem = f"must be an object but is {shown(given)}"
            raise FieldError(f"{path!r} {problem}", path) if path else InputError(f"the request {problem}")
        self._rest = {key: value for key, value in given.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    def pop(self, key: str) -> Any:
        return self._rest.pop(key, None)

    def take(self, key: str, kind: type[T]) -> T | None:
        if (value := self.pop(key)) is None or type(value) is kind:
            return value
        raise self.error(key, f"must be {KINDS[kind]} but is {shown(value)}")

    def take_number(self, key: str) -> float | None:
        """Some clients write every number with a point, so 40.0 counts as whole."""
        if (value := self.pop(key)) is None or isinstance(value, int | float):
            return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
        raise self.error(key, f"must be a number but is {shown(value)}")

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.take(key, kind)) is None:
            raise self.error(key, "is missing", "missing_required_parameter")
        return value

    def refuse_the_rest(self) -> None:
        for key, value in self._rest.items():
            if self._prefix + key not in _WITHOUT_EFFECT and value not in _HARMLESS.get(self._prefix + key, ()):
                raise self.error(key, "is not supported by this server. Leave it out.", "unsupported_parameter")

    def error(self, key: str, problem: str, code: str | None = None) -> FieldError:
        field = self._prefix + key[:100].encode(errors="backslashreplace").decode()
        return FieldError(f"{field!r} {problem}", field, code)


def _generation(
    fields: _Fields,
    options: Mapping[str, tuple[str, Any]],
    messages: list[Message] | None = None,
    prompts: tuple[Text, ...] = (),
) -> Generation:
    """Reads what the two routes share. `options` has a route's own, each as the name of its field and its value."""
    model, n, most = fields.need("model", str), fields.take("n", int), MOST_CHOICES // (len(prompts) or 1)
    if n is not None and not 1 <= n <= most:
        raise fields.error("n", f"must be from 1 to {most}, for {MOST_CHOICES} choices in all, but is {shown(n)}")
    stream, streaming = (
        fields.take("stream", bool),
        _Fields(fields.take("stream_options", dict) or {}, "stream_options"),
    )
    include_usage = streaming.take("include_usage", bool)
    streaming.refuse_the_rest()
    options = {
        **options,
        **{name: (name, fields.take_number(name)) for name in (*_SAMPLING, "seed")},
        "stop": ("stop", _stops(fields)),
        "schema": ("response_format", _response_schema(fields.pop("response_format"))),
    }
    fields.refuse_the_rest()
    return Generation(model, _checked(options), n or 1, bool(stream), bool(include_usage), messages, prompts)


def _checked(options: Mapping[str, tuple[str, Any]]) -> Options:
    """Tries the options one at a time, so that an error names the request's field."""
    values = {}
    for name, (field, value) in options.items():
        values[name] = _NO_LIMIT[name] if name in _NO_LIMIT and value == -1 else value
        try:
            Options(**{name: values[name]})
        except InputError as error:
            raise FieldError(str(error).replace(name, field, 1)[:300], field) from None
    return Options(**values)


def _stops(fields: _Fields) -> tuple[str, ...]:
    given = fields.pop("stop")
    stops = [] if given is None else given if isinstance(given, list) else [given]
    if len(stops) > MOST_STOPS or not all(isinstance(stop, str) and len(stop) <= LONGEST_STOP for stop in stops):
        raise fields.error("stop", f"must be up to {MOST_STOPS} strings of up to {LONGEST_STOP:,} characters each")
    return tuple(filter(None, stops))


def _response_schema(response_format: object) -> dict[str, Any] | None:
    if response_format is None:
        return None
    fields, schema = _Fields(response_format, "response_format"), None
    match fields.need("type", str):
        case "json_object":
            schema = {"type": "object"}
        case "json_schema":
            inner = _Fields(fields.need("json_schema", dict), "response_format.json_schema")
            schema = inner.need("schema", dict)
            inner.refuse_the_rest()
            if _is_deeper(schema, DEEPEST_SCHEMA):
                raise inner.error("schema", f"is nested past the limit of {DEEPEST_SCHEMA}")
            if len(json.dumps(schema, ensure_ascii=False, separators=(",", ":"))) > LONGEST_SCHEMA:
                raise inner.error("schema", f"is longer than {LONGEST_SCHEMA:,} characters")
        case other if other != "text":
            raise fields.error("type", f"must be 'text', 'json_object' or 'json_schema' but is {shown(other)}")
    fields.refuse_the_rest()
    return schema


def _is_deeper(value: object, depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_is_deeper(x, depth - 1) for x in inner)


def _messages(given: list[object]) -> list[Message]:
    for message in given:
        if isinstance(message, dict):
            message.pop("parsed", None)  # OpenAI's client adds it to a reply, which users then send back.
            message.pop("cache_control", None)  # Every prompt is cached.
    try:
        return read_messages(given)
    except InputError as error:
        raise FieldError(str(error)[:300], "messages") from None


def _texts(fields: _Fields, key: str, most: int) -> tuple[Text, ...]:
    """A string, an array of token ids, or an array of either."""
    if (given := fields.pop(key)) is None:
        raise fields.error(key, "is missing", "missing_required_parameter")
    texts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(texts) > most:
        raise fields.error(key, f"may have up to {most:,} items but has {len(texts):,}")
    for text in texts:
        if not isinstance(text, str) and not (isinstance(text, list) and set(map(type, text)) == {int}):
            raise fields.error(key, f"must be a string, an array of token ids or an array of those, not {shown(text)}")
    return tuple(texts)


def _not_too_long(asked: Asked, field: str) -> Asked:
    if asked.length > MOST_CHARACTERS:
        problem = f"{field!r} has {asked.length:,} characters or token ids, and a request may have {MOST_CHARACTERS:,}"
        raise FieldError(problem, field, "context_length_exceeded")
    return asked
