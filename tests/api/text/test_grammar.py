"""Whatever a model chooses among the allowed tokens, its reply fits the schema, by jsonschema's judgement."""

import json
from functools import reduce

import jsonschema
import llguidance
import numpy as np
import pytest

import lahar
from lahar.text._grammar import LARGEST_SCHEMA, Grammar
from tests.api.text import tiny

pytestmark = pytest.mark.no_device

VOCABULARY = 421
WORD, SMALL = {"type": "string", "maxLength": 4}, {"type": "integer", "minimum": -3, "maximum": 120}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    {"type": "object"},
    closed(name=WORD, another=SMALL, sure={"type": "boolean"}),
    closed(**{"the user": {"enum": ["<|im_end|>", "</s>", "é😀", 'a"\n', None, 1.5]}}),
    {"type": "array", "items": {"anyOf": [WORD, SMALL]}, "minItems": 2, "maxItems": 3},
    {"$defs": {"tree": closed(next={"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]})}, "$ref": "#/$defs/tree"},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    SMALL,
    closed(ages={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": SMALL}),
    {"anyOf": [WORD | {"format": "path"}, closed(propertyNames={"type": "string"})]},
    {"enum": [{"format": "path"}, {"items": {"format": "binary"}}]},
]


@pytest.fixture(scope="module", params=[tiny.byte_level_tokenizer, tiny.sentence_piece_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder, backend = tmp_path_factory.mktemp("tokenizer"), request.param()
    backend.add_tokens(["<|stop|>"])
    tiny.write_json(folder, {"generation_config.json": {"eos_token_id": [2, backend.token_to_id("<|stop|>")]}})
    return tiny.tiny_tokenizer(folder, backend)


def allowed(grammar):
    words = grammar.allowed()
    assert (words.dtype, words.shape) == (np.int32, (14,))
    return [token for token in range(14 * 32) if words[token // 32] >> token % 32 & 1]


def write(tokenizer, schema, seed):
    """A reply from a model that chooses at random, but likes to close what it has opened."""
    grammar, chance, tokens = Grammar(tokenizer, schema, VOCABULARY), np.random.default_rng(seed), []
    liking = np.array([100.0 if set(tokenizer.token_bytes(t)) & set(b'"]}') else 1 for t in range(tokenizer.size)])
    while not tokens or tokens[-1] not in tokenizer.stop_tokens:
        choices = allowed(grammar)
        tokens.append(int(chance.choice(choices, p=liking[choices] / liking[choices].sum())))
        grammar.accept(tokens[-1])
    return tokens[:-1]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_any_reply_that_is_allowed_fits_the_schema(tokenizer, schema):
    texts = {tokenizer.backend.decode(write(tokenizer, schema, seed)) for seed in range(12)}
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
        assert "\n" not in text
    assert len(texts) > 1


def test_a_key_comes_in_its_usual_tokens_and_whole_json_allows_only_stop_tokens(tokenizer):
    tokens = write(tokenizer, schema := {"const": {"the assistant": None}}, seed=0)
    assert tokenizer.backend.encode("the assistant", add_special_tokens=False).ids[-1] in tokens
    grammar = Grammar(tokenizer, schema, VOCABULARY)
    for token in tokens:
        assert not tokenizer.stop_tokens & {*allowed(grammar)}
        grammar.accept(token)
    assert {*allowed(grammar)} == tokenizer.stop_tokens


def test_a_string_can_hold_no_stop_token_and_no_special_one(tokenizer):
    grammar = Grammar(tokenizer, {"type": "string"}, VOCABULARY)
    grammar.accept(tokenizer.backend.token_to_id('"'))
    assert len(inside := allowed(grammar)) > 100
    assert not (tokenizer.stop_tokens | tokenizer.special_tokens) & {*inside}
    with pytest.raises(lahar.InputError):
        grammar.accept(2)


def test_the_vocabulary_is_indexed_once(tokenizer, monkeypatch):
    Grammar(tokenizer, {}, VOCABULARY)
    monkeypatch.setattr(llguidance, "LLTokenizer", None)
    assert allowed(Grammar(tokenizer, SMALL, VOCABULARY))


def test_a_schema_that_would_be_half_kept_or_is_past_a_limit_is_refused(tokenizer):
    circle = {}
    circle["items"] = circle
    chain = {"$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2000)}, "$ref": "#/$defs/0"}
    cases = [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": WORD, "x-guidance": {"lenient": True}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Use anyOf"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "object", "propertyNames": WORD}, "propertyNames"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "rounded"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "#"}, "nothing"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "thing"}, "thing"),
        ("{}", "must be a dict"),
        ({"const": {1, 2}}, "not JSON"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
        (circle, "nested"),
        (reduce(lambda inner, _: {"anyOf": [inner, inner]}, range(30), {}), "characters"),
        ({"description": "a" * LARGEST_SCHEMA}, "characters"),
        ({"required": list(map(str, range(1001)))}, "properties"),
        (chain, r"\$refs"),
    ]
    for schema, says in cases:
        with pytest.raises(lahar.InputError, match=says):
            Grammar(tokenizer, schema, VOCABULARY)
