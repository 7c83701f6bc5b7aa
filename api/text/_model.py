"""A text model behind a blocking `Runner`."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from lahar._runner import Runner
from lahar.graphs.errors import InputError, OutOfMemoryError, UnsupportedError
from lahar.text._graphs import graph_of
from lahar.text._options import Options
from lahar.text._repository import find

if TYPE_CHECKING:
    from lahar.text._decoder import Decoder
    from lahar.text._encoder import Encoder
    from lahar.text._reply import Reply

MAX_BATCH = 32
"""Replies that several threads generate at once share their runs."""

PATIENCE = 5
"""Seconds for which a reply may go unread, before the others stop waiting for its memory."""


@dataclass(eq=False)
class _Place:
    alone: bool
    unread_since: float = math.inf

    def hand_over(self, text: str) -> Iterator[str]:
        self.unread_since = time.monotonic()
        yield text
        self.unread_since = math.inf


class _ReplyQueue:
    """Replies run together, in the order of their arrival. One that asks to be alone waits for all before it to end,
    and those after it wait for it.

    Nobody waits for a reply that has long gone unread, since its reader may be the very thread that would wait.
    """

    def __init__(self) -> None:
        self._places: list[_Place] = []
        self._changed = threading.Condition()

    @contextmanager
    def place(self, *, alone: bool) -> Iterator[_Place]:
        self._places.append(place := _Place(alone))
        try:
            with self._changed:
                while self._must_wait(place):
                    self._changed.wait(PATIENCE / 10)
            yield place
        finally:
            with self._changed:
                self._places.remove(place)
                self._changed.notify_all()

    def _must_wait(self, place: _Place) -> bool:
        earlier = self._places[: self._places.index(place)]
        return any((place.alone or x.alone) and time.monotonic() < x.unread_since + PATIENCE for x in earlier)


class TextModel:
    """A model that chats, or one that embeds. Get one from `load`. Any thread may use it."""

    def __init__(
        self, name: str, runner: Runner, decoder: Decoder | None = None, encoder: Encoder | None = None
    ) -> None:
        self._name, self._runner, self._decoder, self._encoder = name, runner, decoder, encoder
        self._replies = _ReplyQueue()

    @property
    def device(self) -> str:
        """The name of the device in use, or `host`."""
        return self._runner.device

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Generator[str, None, None]:
        """Yields the reply to a conversation, in pieces of whole characters. Closing the iterator ends the reply.

        The options are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `presence_penalty`, `frequency_penalty`, `seed`, `stop` and `schema`.
        """
        if not (decoder := self._decoder):
            raise InputError(f"{self._name!r} is an embedding model, so it cannot chat. Use `embed`.")
        known = [field.name for field in fields(Options) if field.name != "logprobs"]
        if unknown := options.keys() - known:
            raise InputError(f"chat has no option {min(unknown)!r}. Its options are {known}.")
        pieces = self._generate(decoder, decoder.tokenizer.encode_chat(messages), Options(**options))
        next(pieces)  # So a prompt or a schema that is refused raises here, and not in the caller's loop.
        return pieces

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Returns a row for each text, pooled and normalised as the repository says."""
        if not (encoder := self._encoder):
            raise InputError(f"{self._name!r} generates text, so it cannot embed. Use `chat`.")
        tokens = encoder.tokenize(texts)
        vectors = np.empty((len(tokens), encoder.dimensions), np.float32)
        for indices, feeds in encoder.batches(tokens):
            vectors[indices] = self._runner.run(feeds)["embeddings"]
        return vectors

    def close(self) -> None:
        """Frees the model. Harmless twice."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _generate(self, decoder: Decoder, prompt: Sequence[int], options: Options) -> Generator[str, None, None]:
        """Yields an empty piece first, once the reply has begun.

        A reply that runs out of memory beside others gives up its state, and goes on when it can have the memory alone.
        """
        reply = decoder.begin(self._runner, prompt, options)
        with suppress(OutOfMemoryError), self._replies.place(alone=False) as place, reply:
            yield from place.hand_over("")
            yield from self._pieces(reply, place)
        if not reply.finish_reason:
            with self._replies.place(alone=True) as place, reply:
                yield from self._pieces(reply, place)

    def _pieces(self, reply: Reply, place: _Place) -> Iterator[str]:
        while not reply.finish_reason:
            piece = reply.advance(self._runner.run(reply.feeds(), state=reply.state))
            if piece and piece.text:
                yield from place.hand_over(piece.text)


def load(name: str | os.PathLike[str], *, quantize: str | None = None, **options: Any) -> TextModel:
    """Loads a model from a folder, or from a repository on the Hugging Face Hub. `options` are those of `Runner`.

    `quantize` is "int4" or "none". By default a model that chats has 4-bit weights, and one that embeds has its own.
    """
    require_text_extra()
    repository = find(name)
    graph = graph_of(repository, quantize)
    if repository.is_decoder:
        from lahar.text._decoder import Decoder

        decoder = Decoder(repository, graph)
        return TextModel(repository.name, Runner(decoder.graph, **{"max_batch": MAX_BATCH, **options}), decoder=decoder)
    from lahar.text._encoder import Encoder

    encoder = Encoder(repository, graph)
    return TextModel(repository.name, Runner(encoder.graph, **options), encoder=encoder)


def require_text_extra() -> None:
    """Raises if a library of the `text` extra is missing, so that no download or conversion is waited for in vain."""
    if missing := [name for name in ("huggingface_hub", "jinja2", "llguidance", "tokenizers") if not find_spec(name)]:
        raise UnsupportedError(
            f"{missing[0]} is not installed. Text models need Lahar's `text` extra, and `convert` too unless they come "
            "as ONNX: in its clone, pip install '.[text,convert]'"
        )
