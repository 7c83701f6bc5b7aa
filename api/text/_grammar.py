"""Says which tokens keep a reply on its way to JSON that fits a schema, through llguidance."""

import json
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import llguidance
import numpy as np
from numpy.typing import NDArray

from lahar.graphs.errors import InputError, UnsupportedError
from lahar.text._markers import encode
from lahar.text._tokenizer import Tokenizer

LARGEST_SCHEMA = 1 << 17
"""In characters of JSON."""
DEEPEST_SCHEMA = 64
MOST_PROPERTIES = 1000
DEEPEST_REFERENCES = 1024
"""For the depths of all `$ref`s added up. Far past this or MOST_PROPERTIES, llguidance overflows the stack."""

_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""One line, as `json.dumps` writes it. A small model that may write whitespace often writes nothing else."""

_ALWAYS_TRUE = (("propertyNames", {"type": "string"}), *(("format", x) for x in ("binary", "password", "path")))
"""Keywords with values that rule out no JSON. Zod and pydantic write them, and llguidance would refuse them."""
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class Grammar:
    """How far one reply has come through its schema."""

    def __init__(self, tokenizer: Tokenizer, schema: Mapping[str, Any], vocabulary: int) -> None:
        """`vocabulary` is the width of the model's logits."""
        grammar = llguidance.LLMatcher.grammar_from_json_schema(_write_schema(schema), overrides=_STYLE)
        self._stop_tokens = [token for token in tokenizer.stop_tokens if token < vocabulary]
        if not self._stop_tokens:
            raise UnsupportedError("this model names no eos_token_id, so it could not end a reply after its JSON")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(_trie_of(tokenizer), grammar, log_level=0, limits=limits)
        self._words = -(-vocabulary // 32)
        if warnings := self._matcher.get_grammar_warnings():
            raise _refusal(warnings[0])
        self.allowed()  # A schema that nothing fits may show that only now.

    def allowed(self) -> NDArray[np.int32]:
        """Token t may come next if bit t % 32 of word t // 32 is set. Once the JSON is whole, only stop tokens may."""
        mask = bytearray(self._matcher.compute_bitmask()[: 4 * self._words].ljust(4 * self._words, b"\0"))
        self._check()
        if self._matcher.is_accepting():
            for token in self._stop_tokens:
                mask[token // 8] |= 1 << token % 8
        return np.frombuffer(mask, np.int32)

    def accept(self, token: int) -> None:
        if not (token in self._stop_tokens and self._matcher.is_accepting()):
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


def _refusal(reason: str) -> InputError:
    if "coerce_one_of" in reason:
        reason = "its oneOf has choices that may overlap. Use anyOf"
    elif "NoExtension" in reason:
        reason = "nothing that this model can write fits it"
    return InputError(f"a reply cannot be held to this schema: {reason.removesuffix('<non-verbose/>').strip()[:300]}")


def _write_schema(schema: object) -> str:
    """Returns a schema as JSON, unless it is past a limit or llguidance would keep it only in part."""
    if not isinstance(schema, Mapping):
        raise InputError(f"schema must be a dict, such as {{'type': 'object'}}, not {type(schema).__name__}")
    too_large = _refusal(f"it is past the limit of {LARGEST_SCHEMA:,} characters")
    size = reference_depths = properties = 0
    for key, value, depth in _walk("", schema, 0):
        size += 1 + len(key) + (len(value) if isinstance(value, str) else 0)
        reference_depths += depth * (key == "$ref")
        properties += _count_properties(value)
        if size > LARGEST_SCHEMA:
            raise too_large
        if properties > MOST_PROPERTIES:
            raise _refusal(f"it is past the limit of {MOST_PROPERTIES:,} properties")
        if reference_depths > DEEPEST_REFERENCES:
            raise _refusal(f"it has too many $refs. Their depths may add up to {DEEPEST_REFERENCES:,}")
        if isinstance(value, int) and abs(value) > 2**53:
            raise _refusal("it has an integer past 2**53, which would be rounded")
        if key == "minProperties" and isinstance(value, int | float) and value > 1:
            raise _refusal("a repeated key would count towards its minProperties. List the keys in `required`")
    without_options = {key: value for key, value in schema.items() if key != "x-guidance"}  # Those can loosen it.
    try:
        text = json.dumps(_pruned(without_options), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"schema is not JSON: {error}") from None
    if len(text) > LARGEST_SCHEMA:
        raise too_large
    return text


def _pruned(schema: object) -> object:
    """Returns a schema, or a list of schemas, without the keywords that are always true. Constants stay as they are."""
    if isinstance(schema, list | tuple):
        return list(map(_pruned, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept = {key: value for key, value in schema.items() if (key, value) not in _ALWAYS_TRUE}
    for key, value in kept.items():
        if key in _HOLD_SCHEMAS:
            kept[key] = _pruned(value)
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            kept[key] = {name: _pruned(inner) for name, inner in value.items()}
    return kept


def _count_properties(schema: object) -> int:
    """Counts the keys that one level of a schema names."""
    named = [schema.get("properties"), schema.get("required")] if isinstance(schema, Mapping) else []
    return len({str(name) for names in named if isinstance(names, Mapping | list | tuple) for name in names})


def _walk(key: str, value: object, depth: int) -> Iterator[tuple[str, object, int]]:
    """Yields each value in a JSON document, with its key and its depth."""
    if depth > DEEPEST_SCHEMA:
        raise _refusal(f"it is nested past the limit of {DEEPEST_SCHEMA}")
    yield key, value, depth
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _walk(str(name), inner, depth + 1)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _walk("", inner, depth + 1)


class _Vocabulary:
    """A tokenizer as llguidance's TokenizerWrapper wants it, with the same bytes for each token as TextStream uses."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend, self.eos_token_id = tokenizer.backend, min(tokenizer.stop_tokens)
        self.tokens = [tokenizer.token_bytes(token) for token in range(max(tokenizer.size, self.eos_token_id + 1))]
        self._special = {t for t in tokenizer.special_tokens | tokenizer.stop_tokens if t < len(self.tokens)}
        self.special_token_ids = sorted(self._special)
        self._token_of_byte = {x[0]: t for t, x in enumerate(self.tokens) if len(x) == 1 and t not in self._special}

    def __call__(self, data: bytes) -> list[int]:
        """Encodes text that the schema dictates, such as a key, so that the model sees it in its usual tokens.

        The newline takes the space that SentencePiece puts first. What the tokenizer would change, or take for a
        special token, is spelled byte by byte.
        """
        ending, end = [], len(data)
        for token in reversed(encode(self._backend, "\n" + data.decode())):
            if token in self._special or not data.endswith(self.tokens[token], 0, end):
                break
            ending.append(token)
            end -= len(self.tokens[token])
        return [self._token_of_byte.get(byte, self.eos_token_id) for byte in data[:end]] + ending[::-1]


_tries: WeakKeyDictionary[Tokenizer, llguidance.LLTokenizer] = WeakKeyDictionary()
_tries_lock = threading.Lock()


def _trie_of(tokenizer: Tokenizer) -> llguidance.LLTokenizer:
    """Returns llguidance's index of the vocabulary, which is built once since that takes a while."""
    with _tries_lock:
        if tokenizer not in _tries:
            wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
            _tries[tokenizer] = llguidance.LLTokenizer(wrapper, slices=llguidance.LLTokenizer.json_slices())
        return _tries[tokenizer]
