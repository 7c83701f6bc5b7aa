"""A reply's pieces add up to what the tokenizer decodes from all of its tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

import lahar
from lahar.text._text_stream import TextStream
from tests.api.text import tiny

pytestmark = pytest.mark.no_device

BACKENDS = [tiny.byte_level_tokenizer, tiny.sentence_piece_tokenizer, tiny.unigram_tokenizer, tiny.word_piece_tokenizer]
TEXTS = st.lists(st.sampled_from(["the", " user", " ", "\n", "e", "é", "😀", "語", ".", "\ufffd"]), max_size=8).map(
    "".join
)


@pytest.fixture(scope="module", params=BACKENDS)
def tokenizer(request, tmp_path_factory):
    backend = request.param()
    backend.add_tokens(["<think> 語"])
    return tiny.tiny_tokenizer(tmp_path_factory.mktemp("tokenizer"), backend)


def tokens_of(tokenizer, text):
    return tokenizer.backend.encode(text, add_special_tokens=False).ids


def replies(tokenizer):
    """Real text, mixed with any tokens at all: stray bytes, special tokens and ids that have no spelling."""
    odd = st.integers(0, tokenizer.size + 3) | st.sampled_from([1, tokenizer.size - 1, tokenizer.size])
    runs = TEXTS.map(lambda text: tokens_of(tokenizer, text)) | st.lists(odd, max_size=4)
    return st.lists(runs, max_size=4).map(lambda runs: [token for run in runs for token in run])


@settings(max_examples=100)
@given(data=st.data())
def test_the_pieces_add_up_to_the_whole_decoding(tokenizer, data):
    tokens, stream = data.draw(replies(tokenizer)), TextStream(tokenizer, [])
    assert "".join(map(stream.add, tokens)) + stream.flush() == tokenizer.backend.decode(tokens)


@settings(max_examples=100)
@given(data=st.data())
def test_a_reply_ends_at_the_first_token_that_completes_a_stop_string(tokenizer, data):
    tokens, decode = data.draw(replies(tokenizer)), tokenizer.backend.decode
    whole = decode(tokens).replace("\ufffd", "")
    stretch = st.builds(lambda start, n: whole[start : start + n], st.integers(0, len(whole)), st.integers(1, 5))
    stop = [x for x in data.draw(st.lists(stretch | st.just("e user!"), max_size=3)) if x]
    stream, pieces, expected = TextStream(tokenizer, stop), [], ""
    for count, token in enumerate(tokens, 1):
        pieces.append(stream.add(token))
        expected = decode(tokens[:count])
        starts = [expected.find(x) for x in stop if x in expected]
        assert stream.stopped == bool(starts)
        if starts:
            expected = expected[: min(starts)]
            break
    assert "".join(pieces) + stream.flush() == expected


@settings(max_examples=50)
@given(prompt=TEXTS, rest=TEXTS)
def test_a_completion_goes_on_from_its_prompt(tokenizer, prompt, rest):
    before, after = tokenizer.encode(prompt), tokens_of(tokenizer, rest)
    stream, decode = TextStream(tokenizer, [], before), tokenizer.backend.decode
    assert decode(before) + "".join(map(stream.add, after)) + stream.flush() == decode(before + after)


@pytest.mark.parametrize("tokenizer", BACKENDS[:2], indirect=True)
def test_a_character_is_never_split_even_by_the_prompts_end(tokenizer):
    tokens = tokens_of(tokenizer, "the🦊the")
    stream = TextStream(tokenizer, [], tokens[:2])
    assert "".join(map(stream.add, tokens[2:])) == "🦊the"
    assert b"".join(map(tokenizer.token_bytes, tokens)).strip() == "the🦊the".encode()


def test_a_newline_that_an_invalid_byte_spoils_is_no_stop(tmp_path):
    tokenizer = tiny.tiny_tokenizer(tmp_path, tiny.sentence_piece_tokenizer())
    tokens, stream = [3 + byte for byte in b"\xff\nA"], TextStream(tokenizer, ["\n"])
    assert "".join(map(stream.add, tokens)) + stream.flush() == tokenizer.backend.decode(tokens) == "\ufffd" * 3


def test_only_what_could_begin_a_stop_string_waits(tmp_path):
    tokenizer = tiny.tiny_tokenizer(tmp_path, tiny.byte_level_tokenizer())
    stream = TextStream(tokenizer, ["XXY"])
    pieces = [stream.add(*tokenizer.encode(character)) for character in "aXbXXXYc"]
    assert (pieces, stream.stopped, stream.flush()) == (["a", "", "Xb", "", "", "X", "", ""], True, "")


def test_a_decoder_that_cannot_be_streamed_is_refused_by_name(tmp_path):
    backend = tiny.byte_level_tokenizer()
    backend.decoder = decoders.BPEDecoder()
    with pytest.raises(lahar.UnsupportedError, match="BPEDecoder"):
        TextStream(tiny.tiny_tokenizer(tmp_path, backend), []).add(50)
