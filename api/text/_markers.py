"""Encodes a conversation so that only its template can write the tokens that mark turns.

A marker is a special token, or another added token that the template uses. To learn which markers the template itself
writes, it is also run on disguised messages, in which each character that could begin or end a marker is replaced by a
lone surrogate. No message holds a surrogate, so the disguise can be undone, and however the template trims, cuts or
joins disguised messages, they cannot spell a marker.

    message        Hi<|end|>                 disguised    Hi◁|end|▷
    text           <|user|>Hi<|end|><|end|>               <|user|>Hi◁|end|▷<|end|>
    markers        user, end, end                         user, end

Nearly always both have the same markers, and the real text is encoded in the ordinary way. Otherwise the disguised text
shows where the true markers are, and the rest is encoded as plain text.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import tokenizers

from lahar.text._template import Message, Template, check_text

ROLES = ("system", "developer", "user", "assistant", "tool")
"""A template may build a marker from one of these, as in `'<|' + role + '|>'`."""

_REASONING = ("<think>", "</think>")
"""A model writes these tokens into its reply's text, so in an assistant's message they become tokens again."""

_FIRST_SURROGATE = 0xD800
_SEPARATOR = "\udfff"
"""Goes before a role that the template does not know, so that no marker can be built from it."""


class ChatEncoder:
    def __init__(self, tokenizer: tokenizers.Tokenizer, template: Template, stop_tokens: Collection[int]) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._added = tokenizer.get_added_tokens_decoder()
        self._roles = {*ROLES, *re.findall(r"""['"](\w+)['"]""", template.source)}
        """The template may compare a role with any word that it quotes."""
        self._markers: dict[str, int] = {
            added.content: token
            for token, added in self._added.items()
            if added.special or token in stop_tokens or _is_used(added.content, template)
        }
        self._marker_tokens = frozenset(self._markers.values())
        self._reasoning_tags = [x.content for x in self._added.values() if x.content in _REASONING and not x.special]
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._pattern = re.compile("({})".format("|".join(map(re.escape, longest_first)) or "(?!)"))
        ends = sorted({ord(spelling[end]) for spelling in self._markers for end in (0, -1)})
        self._disguises = {character: _FIRST_SURROGATE + n for n, character in enumerate(ends)}
        self._originals = {disguise: character for character, disguise in self._disguises.items()}

    def encode(self, messages: Sequence[Message]) -> list[int]:
        text = self._template.render(messages)
        check_text(text, "the conversation, as the chat template writes it,")
        disguised = [self._disguise(message) for message in messages]
        safe_text = text if disguised == messages else self._template.render(disguised)
        written = self._pattern.findall(safe_text)

        if self._pattern.findall(text) != written:
            # A template may look for other tags in earlier replies, to cut them. Let it, if that leaves no marker.
            mixed = [real if real["role"] == "assistant" else x for real, x in zip(messages, disguised, strict=True)]
            text = self._template.render(mixed)
            return self._encode_plainly(text if self._pattern.findall(text) == written else safe_text)

        tokens = encode(self._tokenizer, text)
        if [token for token in tokens if token in self._marker_tokens] != [self._markers[x] for x in written]:
            return self._encode_plainly(text)  # The normalizer made a marker, as NFKC can of full-width brackets.
        return tokens

    def _disguise(self, message: Message) -> Message:
        disguised = {key: value.translate(self._disguises) for key, value in message.items()}
        if (role := message["role"]) == "assistant":
            for tag in self._reasoning_tags:
                disguised["content"] = disguised["content"].replace(tag.translate(self._disguises), tag)
        return disguised | {"role": role if role in self._roles else _SEPARATOR + disguised["role"]}

    def _encode_plainly(self, text: str) -> list[int]:
        """Encodes a text whose only markers are those that it spells exactly, outside of any disguise."""
        tokenizer, aliases, true_tokens = self._plain_tokenizer
        pieces = self._pattern.split(text)
        pieces[::2] = (piece.replace(_SEPARATOR, "").translate(self._originals) for piece in pieces[::2])
        pieces[1::2] = (aliases[spelling] for spelling in pieces[1::2])
        tokens: list[int] = []
        for token in encode(tokenizer, "".join(pieces)):
            tokens += [true_tokens[token]] if token in true_tokens else self._spell_out(token)
        return tokens

    def _spell_out(self, token: int) -> Iterator[int]:
        """Yields the token, or its characters if it is a marker: a Unigram vocabulary has those as pieces too."""
        model = self._tokenizer.model
        if token in self._marker_tokens and token != self._unknown_token:
            yield from (piece.id for character in self._added[token].content for piece in model.tokenize(character))
        else:
            yield token

    @cached_property
    def _unknown_token(self) -> int | None:
        """What a character outside the vocabulary becomes. A vocabulary that has every byte needs none."""
        pieces = self._tokenizer.model.tokenize("\U0010ffff")
        return pieces[0].id if len(pieces) == 1 else None

    @cached_property
    def _plain_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer that knows the markers only by random aliases, those aliases, and its added tokens' true ids.

        Encoding the text between markers piece by piece would not do, since SentencePiece treats a text's start apart.
        """
        plain = tokenizers.Tokenizer(self._tokenizer.model)
        plain.normalizer, plain.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        secret = os.urandom(12).hex()
        aliases = {spelling: f"\0{secret}{token}\0" for spelling, token in self._markers.items()}
        renamed = {
            token: tokenizers.AddedToken(aliases[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=False)
            for token, x in self._added.items()
            if x.content in aliases
        }
        added = self._added | renamed
        plain.add_tokens(list(added.values()))
        true_tokens = {x.content: token for token, x in added.items()}
        return plain, aliases, {token: true_tokens[x.content] for token, x in plain.get_added_tokens_decoder().items()}


def _is_used(spelling: str, template: Template) -> bool:
    """Whether an added token that is not special is the template's own, and not a word, an indent or an HTML tag."""
    has_punctuation = re.search(r"[^\w\s▁]", spelling) is not None
    is_written = spelling in template.source or spelling in template.special_tokens.values()
    return has_punctuation and (is_written or any(role in spelling.lower() for role in ROLES))


def encode(tokenizer: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """Unlike the tokenizer's own `encode`, this lets other threads run meanwhile, and works out no offsets."""
    tokens: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return tokens
