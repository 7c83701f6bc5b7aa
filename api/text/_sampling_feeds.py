"""The host's side of sampling: what one reply feeds to the layers of `_sampling_layers.py`, and reads from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.dtypes import Array
from lahar.text._options import MOST_LOGPROBS, Options

PREFIX = "lahar.sampling/"
"""Keeps the sampling layers' names apart from the decoder's."""

UNSEEN = -1
"""The count of a token that is in neither the prompt nor the reply. One that is only in the prompt has 0."""

CANDIDATES = (64, 512)
"""Top-k sorts so many tokens, or else all. Replies share a program, and so batches, if they sort as many."""

GREEDY_BELOW = 1e-5
"""A lower temperature would only magnify the logits' rounding."""


class Settings(NamedTuple):
    """The columns of the feed `settings`. They are numbers on the host, and values in the graph."""

    temperature: Any = 1.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition_penalty: Any = 1.0
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0


class Sample(NamedTuple):
    token: int
    logprob: float
    """By the model's own logits, before any penalty, filter or temperature. NaN unless `logprobs` is given."""
    top_logprobs: tuple[tuple[int, float], ...]


class Sampler:
    """Its draws depend on the seed and on how many tokens it has accepted, and on nothing else."""

    def __init__(self, options: Options, prompt: Sequence[int], vocabulary: int) -> None:
        settings = Settings(**{name: x for name in Settings._fields if (x := getattr(options, name)) is not None})
        if settings.temperature < GREEDY_BELOW:
            settings = settings._replace(temperature=0, top_k=0, top_p=1, min_p=0)
        top_k = settings.top_k if settings.top_k < vocabulary else 0
        candidates = next((count for count in CANDIDATES if top_k <= count), vocabulary)

        self._alternatives = options.logprobs or 0
        self._random = np.random.default_rng(None if options.seed is None else int(options.seed) % 2**64)
        self._counts = np.full((1, vocabulary), UNSEEN, np.int32)
        self._counts[0, list(prompt)] = 0
        self.feeds: dict[str, Array] = {}
        self._feed(
            settings=np.array([settings._replace(top_k=top_k)], np.float32),
            has_top_k=np.array(top_k > 0),
            has_top_p=np.array(not top_k and settings.top_p < 1),
            has_min_p=np.array(settings.min_p > 0),
            candidates=np.array([min(candidates, vocabulary)], np.int64),
            alternatives=np.array([min(MOST_LOGPROBS, vocabulary) if options.logprobs is not None else 0], np.int64),
            counts=self._counts,
            allowed=np.full((1, -(-vocabulary // 32)), 2**32 - 1, np.uint32),
            key=self._next_key(),
        )

    def allow(self, mask: Array) -> None:
        """Holds the next token to those whose bits are set."""
        self._feed(allowed=mask.view(np.uint32)[None])

    def accept(self, outputs: Mapping[str, Any]) -> Sample:
        """Reads the token from a run's outputs, and makes the feeds for the next."""
        token, logprob = outputs[PREFIX + "token"].item(), outputs[PREFIX + "logprob"]
        if not math.isfinite(outputs[PREFIX + "score"].item()):
            raise GraphError("the model's logits are not numbers. If its precision is fp16, try fp32.")
        self._counts[0, token] = max(self._counts[0, token], 0) + 1
        self._feed(key=self._next_key())
        top = (outputs[PREFIX + name][0, : self._alternatives].tolist() for name in ("top_tokens", "top_logprobs"))
        return Sample(token, logprob.item() if logprob.size else math.nan, tuple(zip(*top, strict=True)))

    def _feed(self, **arrays: Array) -> None:
        self.feeds.update((PREFIX + name, array) for name, array in arrays.items())

    def _next_key(self) -> Array:
        return np.array([[self._random.bit_generator.random_raw()]], np.uint64).view(np.uint32)
