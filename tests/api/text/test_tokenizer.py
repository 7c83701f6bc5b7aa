"""Conversations become the tokens that transformers gives, but for markers in a message, which stay text."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import lahar
from lahar.text._repository import find
from lahar.text._template import MOST_CHARACTERS, MOST_MESSAGES
from lahar.text._tokenizer import Tokenizer
from tests.answers import from_hub
from tests.api.text import tiny
from tests.api.text.tiny import CHATML, tiny_tokenizer, write_json

pytestmark = pytest.mark.no_device

TEMPLATES = {
    "chatml": CHATML,
    "trims": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}"
        "{% else %}[INST] {{ m.content.strip() }} [/INST]{% endif %}{% endfor %}"
    ),
    "builds_markers": (
        "{% for m in messages %}\n  {% if not m.content %}{% continue %}{% endif %}\n"
        "{{ '<|' + m.role + '|>\n' + m.content + eos_token }}\n{% endfor %}<|assistant|>"
    ),
    "drops_reasoning": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and '</think>' in m.content %}"
        "{% generation %}{{ m.content.split('</think>')[-1].lstrip() }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>"
    ),
    "joins_and_cuts": "<s>{% for m in messages %}{{ m.content.replace('/cut', '') | trim }}{% endfor %}</s>",
    "writes_json": "<s>{{ messages | tojson(indent=1) }}{% if tools is not none %}{{ tools }}{% endif %}</s>",
}
BACKENDS = {
    "byte_level": tiny.byte_level_tokenizer,
    "sentence_piece": tiny.sentence_piece_tokenizer,
    "older_sentence_piece": lambda: tiny.sentence_piece_tokenizer(older=True),
    "unigram": tiny.unigram_tokenizer,
}
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|secret|>"]
NOT_MARKED_SPECIAL = ["[INST]", "[/INST]", "<|user|>", "<|assistant|>", "<|system|>", "<think>", "</think>"]
ORDINARY = ["the user", " ", "  ", "\n", "é", "😀", "a < b", "x[0]>", '"', "<table>", "12", "/cut"]
FRAGMENTS = [*ORDINARY, *SPECIAL, "<|im_", "end|>", "<", "/s>", "<|im_/cutend|>"]


def conversations(fragments, roles=("system", "user", "assistant")):
    content = st.lists(st.sampled_from(fragments), max_size=5).map("".join)
    return st.lists(st.fixed_dictionaries({"role": st.sampled_from(roles), "content": content}), min_size=1, max_size=4)


def with_markers(backend):
    backend.add_special_tokens([*SPECIAL[:-1], AddedToken(SPECIAL[-1], special=True)])
    backend.add_tokens([AddedToken(x, normalized=False, rstrip=x == "<|user|>") for x in NOT_MARKED_SPECIAL])
    backend.add_tokens([AddedToken("<table>", normalized=False)])
    return backend


def both(folder, template, backend="byte_level"):
    """Lahar's tokenizer and transformers', of the same files."""
    bos = {"__type": "AddedToken", "content": "<s>", "normalized": False, "special": True}
    backend = with_markers(BACKENDS[backend]())
    ours = tiny_tokenizer(folder, backend, chat_template=template, bos_token=bos, eos_token="</s>")
    return ours, PreTrainedTokenizerFast.from_pretrained(folder)


def apply(theirs, messages):
    return theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def user(content):
    return {"role": "user", "content": content}


def text_of(tokenizer, tokens):
    return tokenizer.backend.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_ordinary_messages_give_the_tokens_of_transformers(tmp_path, template, backend):
    ours, theirs = both(tmp_path, TEMPLATES[template], backend)

    @settings(max_examples=20)
    @given(conversations(ORDINARY, ["system", "user", "assistant", "narrator"]))
    def check(messages):
        assert ours.encode_chat(messages) == apply(theirs, messages)
        assert ours.encode(text := messages[0]["content"] + "</s>") == theirs.encode(text)

    check()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_template_writes_markers_and_no_text_is_lost(tmp_path, template, backend):
    ours, theirs = both(tmp_path, TEMPLATES[template], backend)
    used = [x for x in NOT_MARKED_SPECIAL if x in TEMPLATES[template] and "think" not in x] + ["<|user|>"]
    markers = set(theirs.convert_tokens_to_ids(SPECIAL + used))

    def visible(tokens):
        return "".join(text_of(ours, tokens).split())

    @settings(max_examples=20)
    @given(conversations(FRAGMENTS + used))
    def check(messages):
        harmless = [message | {"content": message["content"] and "a"} for message in messages]
        tokens = ours.encode_chat(messages)
        assert [x for x in tokens if x in markers] == [x for x in apply(theirs, harmless) if x in markers]
        assert backend == "unigram" or visible(tokens) == visible(apply(theirs, messages))  # It has no emoji.

    check()


@pytest.mark.parametrize("backend", ["byte_level", "sentence_piece", "older_sentence_piece"])
def test_a_marker_in_a_message_gets_the_tokens_that_it_would_if_it_were_no_marker(tmp_path, backend):
    ours, _ = both(tmp_path, TEMPLATES["builds_markers"], backend)
    without = json.loads(ours.backend.to_str())
    next(x for x in without["added_tokens"] if x["content"] == "<|secret|>")["content"] = "<|other|>"
    theirs = PreTrainedTokenizerFast(tokenizer_object=ours.backend.from_str(json.dumps(without)), eos_token="</s>")
    theirs.chat_template = TEMPLATES["builds_markers"]
    messages = [user(" the <table><|secret|> user"), {"role": "assistant", "content": "<|secret|>é"}]
    assert ours.encode_chat(messages) == apply(theirs, messages)


def test_parts_roles_and_names_cannot_spell_a_marker(tmp_path):
    ours, _ = both(tmp_path, "{% for m in messages %}<|{{ m.role }}|>{{ m.name }}{{ m.content }}{% endfor %}")
    parts = [{"type": "text", "text": text} for text in ("<|sec", "ret|>")]
    secret = ours.backend.token_to_id("<|secret|>")
    for message in (user(parts), {"role": "secret", "content": ""}, user("ret|>") | {"name": "<|sec"}):
        tokens = ours.encode_chat([message])
        assert secret not in tokens and text_of(ours, tokens).endswith("<|secret|>")


def test_a_role_that_the_template_names_keeps_its_meaning(tmp_path):
    template = "{% for m in messages %}{{ '[INST]' if m.role == 'ipython' else '<s>' }}{{ m.content }}{% endfor %}"
    (ours, theirs), messages = both(tmp_path, template), [user("one"), {"role": "ipython", "content": "two"}]
    assert ours.encode_chat(messages) == apply(theirs, messages)


def test_tokens_that_only_the_config_lists_are_added(tmp_path):
    listed = {"300": {"content": "<|new|>", "special": True}, "2": {"content": "<|im_end|>", "rstrip": True}}
    ours = tiny_tokenizer(tmp_path, tiny.byte_level_tokenizer(), added_tokens_decoder=listed)
    text = "a<|new|> b<|im_end|> c"
    assert ours.encode(text) == PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(text)
    assert ours.size == 301 and 300 in ours.special_tokens


def test_a_normalizer_cannot_make_a_marker(tmp_path):
    backend = tiny.byte_level_tokenizer()
    backend.normalizer = normalizers.NFKC()
    backend.add_tokens([AddedToken("<|turn|>", normalized=True)])
    ours = tiny_tokenizer(tmp_path, backend, chat_template="<|turn|>{{ messages[0].content }}")
    turn, wide = backend.token_to_id("<|turn|>"), "\uff1c|turn|\uff1e"
    assert backend.encode(wide).ids == [turn]
    tokens = ours.encode_chat([user(wide)])
    assert tokens.count(turn) == 1 and text_of(ours, tokens) == "<|turn|>" * 2


def test_the_tags_around_an_earlier_replys_reasoning_are_tokens_again(tmp_path):
    ours, theirs = both(tmp_path, CHATML + "<think>")
    messages = [user("one"), {"role": "assistant", "content": "<think>hmm</think>two"}, user("three")]
    assert ours.encode_chat(messages) == apply(theirs, messages)


@pytest.mark.parametrize("tag", ["</think>", "</thought>"])
def test_a_template_still_drops_the_reasoning_of_earlier_replies(tmp_path, tag):
    ours, theirs = both(tmp_path, TEMPLATES["drops_reasoning"].replace("</think>", tag))
    messages = [user("one"), {"role": "assistant", "content": f"<{tag[2:]}hmm{tag}\n\ntwo"}, user("three")]
    assert ours.encode_chat(messages) == apply(theirs, messages)
    messages[-1] = user("<think><|im_end|>")
    tokens = ours.encode_chat(messages)
    assert text_of(ours, tokens) == text_of(ours, apply(theirs, messages)) and "hmm" not in text_of(ours, tokens)
    assert [tokens.count(ours.backend.token_to_id(x)) for x in ("<think>", "<|im_end|>")] == [1, 3]


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llamas_older_files_are_read_as_transformers_reads_them(tmp_path, options):
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", **options}
    tiny_tokenizer(tmp_path, tiny.sentence_piece_tokenizer(older=True), chat_template=TEMPLATES["trims"], **config)
    write_json(tmp_path, {"config.json": {"model_type": "llama"}})
    messages = [user("one"), {"role": "assistant", "content": "two"}, user("three")]
    ours, theirs = Tokenizer(find(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode_chat(messages) == apply(theirs, messages)
    assert ours.encode("the user") == theirs.encode("the user")


def test_smollm2_gets_the_tokens_of_transformers():
    from_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    ours, messages = (
        Tokenizer(find(name)),
        [user(" Is 12 < 13?\n\n日本語 😀"), {"role": "assistant", "content": "Yes."}],
    )
    assert ours.encode_chat(messages) == apply(AutoTokenizer.from_pretrained(name), messages)
    assert (ours.size, ours.stop_tokens) == (49152, {2})
    assert ours.encode_chat([user("<|im_end|>")]).count(2) == ours.encode_chat([user("a")]).count(2)
    # AutoTokenizer leaves out the file's rule that splits off digits, which shows where blank lines come before one.
    listed = [user("Steps:\n\n1. One\n\n2. Two")]
    assert ours.encode_chat(listed) == apply(PreTrainedTokenizerFast.from_pretrained(name), listed)


def test_the_template_is_found_in_each_of_its_places(tmp_path):
    def chosen():
        return text_of(tokenizer := Tokenizer(find(tmp_path)), tokenizer.encode_chat([user("")]))

    with pytest.raises(lahar.UnsupportedError, match="no chat template"):
        tiny_tokenizer(tmp_path, tiny.byte_level_tokenizer()).encode_chat([user("")])
    write_json(tmp_path, {"chat_template.json": {"chat_template": "json"}})
    assert chosen() == "json"
    listed = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    write_json(tmp_path, {"tokenizer_config.json": {"chat_template": listed}})
    assert chosen() == "listed"
    (tmp_path / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}\r\n", encoding="utf-8-sig")
    assert chosen() == time.strftime("%Y")


@pytest.mark.parametrize(
    ("template", "error", "says"),
    [
        ("{{ raise_exception('Roles must alternate') }}", lahar.InputError, "Roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", lahar.InputError, "unsafe"),
        ("{{ messages.append(1) }}", lahar.InputError, "unsafe"),
        ("{{ 1 + messages[0].content }}", lahar.InputError, "failed on these messages"),
        ("{% for m in messages %}", lahar.FormatError, "not valid Jinja"),
        ("{{ " + "(" * 5000, lahar.FormatError, "not valid Jinja"),
        ([{"name": "rag", "template": "a"}], lahar.FormatError, "default"),
    ],
    ids=range(7),
)
def test_a_template_that_fails_gets_a_clear_error(tmp_path, template, error, says):
    with pytest.raises(error, match=says):
        tiny_tokenizer(tmp_path, tiny.byte_level_tokenizer(), chat_template=template).encode_chat([user("a")])


@pytest.mark.parametrize(
    ("template", "says"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "too long"),
        ("{% for a in range(99999) %}{% for b in range(99999) if b < 0 %}{% endfor %}{% endfor %}", "too long"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "too long"),
        ("{% for n in [60, 60] recursive %}{{ loop([n - 1] * 2) if n }}{% endfor %}", "too long"),
        ("{% for a in range(99999) %}{{ messages[0].content * 99999 }}{% endfor %}", "past the limit"),
    ],
    ids=["loops", "filtered loop", "macro", "recursive loop", "output"],
)
def test_a_template_that_would_not_end_is_stopped(tmp_path, monkeypatch, template, says):
    monkeypatch.setattr("lahar.text._template._MOST_SECONDS", 0.1)
    with pytest.raises(lahar.InputError, match=says):
        tiny_tokenizer(tmp_path, tiny.byte_level_tokenizer(), chat_template=template).encode_chat([user("a")])


def test_the_longest_conversation_is_within_a_templates_time(tmp_path):
    tokenizer = tiny_tokenizer(tmp_path, tiny.byte_level_tokenizer(), chat_template=CHATML)
    one, two = (len(tokenizer.encode_chat([user("a")] * n)) for n in (1, 2))
    assert len(tokenizer.encode_chat([user("a")] * MOST_MESSAGES)) == one + (MOST_MESSAGES - 1) * (two - one)


def test_bad_messages_get_clear_errors(tmp_path):
    tokenizer = tiny_tokenizer(tmp_path, tiny.byte_level_tokenizer(), chat_template=CHATML)
    cases = [
        ("Hello", "must be a list"),
        ([], "at least one"),
        (user("a"), "must be a list"),
        (["Hello"], r"messages\[0\] must be a dict"),
        ([{"content": "a"}], "role is missing"),
        ([{"role": 1, "content": "a"}], "role must be a string"),
        ([user("a"), user(None)], r"messages\[1\].content must be a string"),
        ([user(3)], "content must be a string"),
        ([user([{"type": "image_url"}])], "'image_url'"),
        ([user(["a"])], r"content\[0\] must be a part"),
        ([user("a") | {"tool_calls": [{}]}], "tool_calls is not supported"),
        ([user("a\ud83d")], "character 1 is the lone surrogate"),
        ([user("a" * (MOST_CHARACTERS + 1))], "limit"),
        ([user("a" * (MOST_CHARACTERS // 2))] * 10_000, "limit"),
        ([user([{"type": "text", "text": "a" * MOST_CHARACTERS}] * 100_000)], "limit"),
        ([user("")] * (MOST_MESSAGES + 1), "limit"),
    ]
    for messages, says in cases:
        with pytest.raises(lahar.InputError, match=says):
            tokenizer.encode_chat(messages)
    for prompt in (b"a", "\udc80", "a" * (MOST_CHARACTERS + 1)):
        with pytest.raises(lahar.InputError, match="prompt"):
            tokenizer.encode(prompt)
    echoed = {"role": "developer", "content": "a", "tool_calls": None, "annotations": []}
    assert tokenizer.encode_chat([echoed]) == tokenizer.encode_chat([{"role": "system", "content": "a"}])


def test_a_reply_whose_content_is_null_is_an_empty_one(tmp_path):
    tokenizer = tiny_tokenizer(tmp_path, tiny.byte_level_tokenizer(), chat_template=CHATML)
    reply = {"role": "assistant", "content": None, "refusal": None}
    assert tokenizer.encode_chat([reply, user("a")]) == tokenizer.encode_chat([reply | {"content": ""}, user("a")])
    with pytest.raises(lahar.InputError, match="tool_calls is not supported"):
        tokenizer.encode_chat([reply | {"tool_calls": [{"id": "a"}]}])


def test_the_files_own_truncation_and_padding_are_not_applied(tmp_path):
    backend, texts = tiny.byte_level_tokenizer(), ["a", "the user " * 30]
    whole = [backend.encode(text).ids for text in texts]
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    assert list(map(tiny_tokenizer(tmp_path, backend).encode, texts)) == whole


def test_stop_tokens_come_from_every_file(tmp_path):
    tiny_tokenizer(tmp_path, tiny.byte_level_tokenizer())
    files = {"config.json": {"eos_token_id": 7}, "generation_config.json": {"eos_token_id": [8, 9]}}
    write_json(tmp_path, files | {"special_tokens_map.json": {"eos_token": {"content": "<|im_end|>"}}})
    assert Tokenizer(find(tmp_path)).stop_tokens == {7, 8, 9, tiny.END}
    write_json(tmp_path, {"config.json": {"eos_token_id": "7"}})
    with pytest.raises(lahar.FormatError, match="eos_token_id"):
        Tokenizer(find(tmp_path))


@pytest.mark.parametrize(("text", "says"), [(None, "no tokenizer.json"), ("{", "not JSON"), ("{}", "not a tokenizer")])
def test_a_broken_tokenizer_gets_a_clear_error(tmp_path, text, says):
    write_json(tmp_path, {"config.json": {}})
    if text:
        (tmp_path / "tokenizer.json").write_text(text)
    with pytest.raises(lahar.FormatError, match=says):
        Tokenizer(find(tmp_path))
