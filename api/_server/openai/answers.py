"""Encodes the bodies of OpenAI's answers. These are pure functions, so the JSON worker can run them."""

import json
import secrets
import time
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity, so OpenAI gives this for a token that could not have been chosen."""


class Scored(NamedTuple):
    """A generated token, with its log probability and those of the likeliest tokens in its place."""

    spelling: bytes
    logprob: float
    alternatives: tuple[tuple[bytes, float], ...]
    offset: int
    """How many characters come before it, in the prompt and the choice together."""


class Choice(NamedTuple):
    """A whole choice or, in a stream, its next part."""

    number: int
    text: str
    tokens: Sequence[Scored] | None
    """None unless the request asks for logprobs."""
    finish_reason: str | None


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Completion:
    """Encodes one answer of /v1/chat/completions or /v1/completions, either whole or as the chunks of a stream."""

    model: str
    is_chat: bool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, choices: Sequence[Choice], usage: Usage) -> bytes:
        entries = [self._choice(choice, "message", with_role=True) for choice in choices]
        return self._encode("chat.completion", entries, usage)

    def chunk(self, part: Choice, with_role: bool) -> bytes:
        return self._encode("chat.completion.chunk", [self._choice(part, "delta", with_role)], None)

    def usage_chunk(self, usage: Usage) -> bytes:
        return self._encode("chat.completion.chunk", [], usage)

    def _choice(self, choice: Choice, key: str, with_role: bool) -> dict[str, Any]:
        number, text, tokens, finish_reason = choice
        if self.is_chat:
            said: dict[str, Any] = {key: {"role": "assistant", "content": text} if with_role else {"content": text}}
            logprobs = None if tokens is None else _chat_logprobs(tokens)
        else:
            said, logprobs = {"text": text}, None if tokens is None else _completion_logprobs(tokens)
        return {"index": number, **said, "logprobs": logprobs, "finish_reason": finish_reason}

    def _encode(self, chat_object: str, choices: list[dict[str, Any]], usage: Usage | None) -> bytes:
        prefix, kind = ("chatcmpl", chat_object) if self.is_chat else ("cmpl", "text_completion")
        counts = usage and {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        head = {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created, "model": self.model}
        return _json(head | {"choices": choices, "usage": counts})


def embeddings(model: str, vectors: NDArray[np.float32], in_base64: bool, tokens: int) -> bytes:
    rows = [b64encode(row.astype("<f4").tobytes()).decode() for row in vectors] if in_base64 else vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return _json({"object": "list", "data": data, "model": model, "usage": usage})


def _chat_logprobs(tokens: Sequence[Scored]) -> dict[str, Any]:
    def entry(spelling: bytes, logprob: float) -> dict[str, Any]:
        return {"token": _shown(spelling), "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(spelling)}

    content = [
        entry(token.spelling, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}


def _completion_logprobs(tokens: Sequence[Scored]) -> dict[str, Any]:
    """In this form the alternatives always include the token that was chosen."""
    return {
        "tokens": [_shown(token.spelling) for token in tokens],
        "token_logprobs": [max(_LEAST_LOGPROB, token.logprob) for token in tokens],
        "top_logprobs": [
            {_shown(x): max(_LEAST_LOGPROB, logprob) for x, logprob in (*token.alternatives, token[:2])}
            for token in tokens
        ],
        "text_offset": [token.offset for token in tokens],
    }


def _shown(spelling: bytes) -> str:
    r"""A token may hold part of a character, whose bytes are then written as `\xe2`."""
    return spelling.decode(errors="backslashreplace")


def _json(body: object) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()
