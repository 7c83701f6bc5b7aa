"""Turns text and conversations into tokens, and a token into its bytes, as the repository's tokenizer.json says."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from lahar.graphs.errors import FormatError, UnsupportedError
from lahar.text._markers import ChatEncoder, encode
from lahar.text._repository import Repository
from lahar.text._template import Template, check_text, read_messages

_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE_BYTES}))
}
"""A byte-level vocabulary spells a visible byte as itself, and the others as the characters from U+0100 on."""

_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PIECEWISE_DECODERS = {"ByteLevel", "Metaspace", "WordPiece", "Replace", "ByteFallback", "Fuse", "Strip"}
"""With these, a token's text does not depend on the tokens after it."""


class Tokenizer:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.backend = _read_backend(repository)
        """The tokenizer of the `tokenizers` library. It neither truncates nor pads."""
        config = repository.json("tokenizer_config.json")
        self._named_tokens = _find_named_tokens(config, repository)
        self._add_listed_tokens(config)
        self._mark_special(config)
        self._follow_config(config)
        self.stop_tokens = self._find_stop_tokens()
        self.special_tokens = frozenset(t for t, x in self.backend.get_added_tokens_decoder().items() if x.special)
        """These add nothing to a reply's text."""

    @cached_property
    def size(self) -> int:
        """How many ids have a spelling. A model's logits may be wider."""
        pieces: int = self.backend.get_vocab_size(with_added_tokens=False)
        return max([pieces, *(token + 1 for token in self.backend.get_added_tokens_decoder())])

    def encode(self, text: str) -> list[int]:
        """Encodes a raw prompt. It may spell special tokens, and gets those that the tokenizer puts around a text."""
        check_text(text, "prompt")
        return encode(self.backend, text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Encodes a conversation, up to where the assistant's reply begins. A message is text, whatever it spells."""
        chat, read = self._chat, read_messages(messages)
        if "developer" not in self._template.source:  # That is OpenAI's newer name for the same role.
            read = [message | {"role": "system"} if message["role"] == "developer" else message for message in read]
        return chat.encode(read)

    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        """Returns a token's text, which may be part of a character. SentencePiece drops the `first` token's space."""
        if (spelling := self.backend.id_to_token(token)) is None:
            return b""
        if "ByteLevel" in self._decoders:
            is_spelt_in_bytes = all(character in _BYTE_OF_CHARACTER for character in spelling)
            return bytes(_BYTE_OF_CHARACTER[x] for x in spelling) if is_spelt_in_bytes else spelling.encode()
        if self.is_fallback_byte(token) and (byte := int(spelling[3:5], 16)) > 0x7F:
            return bytes([byte])
        text: str = self.backend.decoder.decode([spelling] if first else ["a", spelling])
        return text[0 if first else 1 :].encode()

    def is_fallback_byte(self, token: int) -> bool:
        """Whether this is one of the tokens, such as <0xE2>, with which SentencePiece spells a rare character."""
        return "ByteFallback" in self._decoders and bool(_BYTE_TOKEN.fullmatch(self.backend.id_to_token(token) or ""))

    @cached_property
    def _template(self) -> Template:
        return Template(self._repository, self._named_tokens)

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.backend, self._template, self.stop_tokens)

    @cached_property
    def _decoders(self) -> set[str]:
        decoder = json.loads(self.backend.decoder.__getstate__()) if self.backend.decoder else {"type": "null"}
        kinds = {step["type"] for step in decoder.get("decoders", [decoder])}
        if others := kinds - _PIECEWISE_DECODERS:
            raise UnsupportedError(
                f"the tokenizer.json of {self._repository.name!r} has the decoder {min(others)}, which Lahar cannot "
                "stream. It takes byte-level, SentencePiece and WordPiece tokenizers."
            )
        return kinds

    def _add_listed_tokens(self, config: Mapping[str, Any]) -> None:
        """A fine-tuned model may list its new tokens, or change a token's options, only in tokenizer_config.json."""
        present = self.backend.get_added_tokens_decoder()
        try:
            listed = {
                int(token): tokenizers.AddedToken(entry["content"], **{x: entry[x] for x in _OPTIONS if x in entry})
                for token, entry in (config.get("added_tokens_decoder") or {}).items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FormatError(f"cannot read the added_tokens_decoder of {self._repository.name!r}: {error!r}") from None
        if changed := [x for token, x in sorted(listed.items()) if repr(x) != repr(present.get(token))]:
            self.backend.add_tokens(changed)

    def _mark_special(self, config: Mapping[str, Any]) -> None:
        """An older tokenizer.json may hold one of the config's special tokens only as an ordinary piece."""
        lists = [config.get("additional_special_tokens"), config.get("extra_special_tokens")]
        listed = [_spelling(token) for tokens in lists if isinstance(tokens, list) for token in tokens]
        added = {x.content for x in self.backend.get_added_tokens_decoder().values()}
        missing = [x for x in (*self._named_tokens.values(), *listed) if x and x not in added]
        self.backend.add_special_tokens([x for x in missing if self.backend.token_to_id(x) is not None])

    def _follow_config(self, config: Mapping[str, Any]) -> None:
        """Applies the two settings in which tokenizer_config.json overrules tokenizer.json, as in transformers."""
        backend, normalizer = self.backend, self.backend.normalizer
        if isinstance(normalizer, tokenizers.normalizers.BertNormalizer) and "do_lower_case" in config:
            normalizer.lowercase = bool(config["do_lower_case"])
        is_llama = self._repository.json("config.json").get("model_type") == "llama"
        has_llamas_class = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
        if is_llama and has_llamas_class and getattr(backend.model, "byte_fallback", False):
            # The older files put a space after every special token, which only `legacy` models were trained with.
            scheme = (
                "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
            )
            backend.normalizer = None
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)

    def _find_stop_tokens(self) -> frozenset[int]:
        """Any of the files may be the only one that names the token which ends a turn, so all of them count."""
        repository = self._repository
        found: list[Any] = []
        config = repository.json("config.json")
        generation, builder = repository.json("generation_config.json"), repository.json("genai_config.json")
        for section in (generation, config, config.get("text_config"), builder.get("model")):
            given = section.get("eos_token_id") if isinstance(section, dict) else None
            found += given if isinstance(given, list) else [given]
        found.append(self.backend.token_to_id(self._named_tokens.get("eos_token", "")))
        if not all(token is None or type(token) is int for token in found):
            raise FormatError(f"an eos_token_id of {repository.name!r} is neither a number nor a list of numbers")
        return frozenset(token for token in found if token is not None and token >= 0)


def _read_backend(repository: Repository) -> tokenizers.Tokenizer:
    if (text := repository.text("tokenizer.json")) is None:
        raise FormatError(
            f"{repository.name!r} has no tokenizer.json. transformers can write one into a folder: "
            "AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
        )
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        repository.json("tokenizer.json")  # If it is not even JSON, this says why.
        raise FormatError(f"tokenizer.json of {repository.name!r} is not a tokenizer: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _find_named_tokens(config: Mapping[str, Any], repository: Repository) -> dict[str, str]:
    """Returns the spellings of `bos_token`, `eos_token` and the like. Older repositories have a file for those."""
    older = {} if "added_tokens_decoder" in config else repository.json("special_tokens_map.json")
    sections = [x for x in (config, config.get("extra_special_tokens"), older) if isinstance(x, dict)]
    named = {name: _spelling(token) for section in sections for name, token in section.items()}
    return {name: spelling for name, spelling in named.items() if name.endswith("_token") and spelling}


def _spelling(token: object) -> str:
    """A config gives a token as a string, or as a dict with its options."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""
