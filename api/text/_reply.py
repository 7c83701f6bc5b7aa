"""One reply as it is generated: the feeds of its next run, and what it makes of that run's outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lahar.text._prefix_cache import PrefixCache
from lahar.text._sampling_feeds import Sampler

if TYPE_CHECKING:
    from lahar import Model, Runner, State
    from lahar.text._grammar import Grammar
    from lahar.text._text_stream import TextStream

CHUNK = 512
"""A prompt is read so many tokens at a time. That bounds a run's memory, and what an interruption loses."""

TOKEN_INPUTS: Mapping[str, Callable[[Sequence[int], int], ArrayLike]] = {
    "input_ids": lambda new, past: [new],
    "attention_mask": lambda new, past: np.ones((1, past + len(new)), np.int64),
    "position_ids": lambda new, past: np.arange(past, past + len(new))[None],
    "cache_position": lambda new, past: np.arange(past, past + len(new)),
}
"""What exporters' decoders take beside their cache, from a run's new tokens and the number before them."""


class Piece(NamedTuple):
    """What one sampled token adds to a reply. The text may be empty, or include some that was held back."""

    text: str
    token: int | None
    """None for a stop token."""
    logprob: float
    top_logprobs: tuple[tuple[int, float], ...]


class Reply:
    """Has a state only inside a `with` block, which starts from the longest prefix in the cache.

    It leaves its prompt and its end in that cache. If it is entered again after a failure, it computes what it has
    lost, and goes on as it would have.
    """

    state: State

    def __init__(
        self,
        model: Runner | Model,
        prefixes: PrefixCache,
        prompt: Sequence[int],
        max_tokens: int,
        stop_tokens: Collection[int],
        sampler: Sampler,
        text: TextStream,
        grammar: Grammar | None,
    ) -> None:
        self._model, self._prefixes, self._max_tokens, self._stop_tokens = model, prefixes, max_tokens, stop_tokens
        self._sampler, self._text, self._grammar = sampler, text, grammar
        self._inputs = {name: kind.dtype for name, kind in model.graph.inputs.items() if name in TOKEN_INPUTS}
        self._tokens = list(prompt)
        self._computed = 0
        """How many of the tokens the state holds."""
        self.prompt_tokens, self.cached_tokens, self.completion_tokens = len(prompt), 0, 0
        self.finish_reason: Literal["stop", "length"] | None = None

    def feeds(self) -> dict[str, Any]:
        new = self._tokens[self._computed : self._computed + CHUNK]
        if self._grammar:
            self._sampler.allow(self._grammar.allowed())
        feeds = {name: np.asarray(TOKEN_INPUTS[name](new, self._computed), x) for name, x in self._inputs.items()}
        return feeds | self._sampler.feeds

    def advance(self, outputs: Mapping[str, Any]) -> Piece | None:
        """Takes the outputs of the run on `feeds`. Returns None if some of the prompt is still to be read."""
        self._computed = min(self._computed + CHUNK, len(self._tokens))
        is_reading = self._computed < len(self._tokens)
        if is_reading or not self.completion_tokens:
            self._remember()
        if is_reading:
            return None
        token, logprob, top_logprobs = self._sampler.accept(outputs)
        self._tokens.append(token)
        self.completion_tokens += 1
        is_stop = token in self._stop_tokens
        text = "" if is_stop else self._text.add(token)
        if is_stop or self._text.stopped or self.completion_tokens == self._max_tokens:
            text += self._text.flush()
            self.finish_reason = "stop" if is_stop or self._text.stopped else "length"
            self._remember()
        elif self._grammar:
            self._grammar.accept(token)
        return Piece(text, None if is_stop else token, logprob, top_logprobs)

    def __enter__(self) -> Self:
        # The last token always runs, since a state keeps no logits.
        self.state, self._computed = self._prefixes.longest(self._tokens[:-1]) or (self._model.state(), 0)
        if not self.completion_tokens:
            self.cached_tokens = self._computed
        return self

    def __exit__(self, *exception: object) -> None:
        """It must not use the state: the garbage collector calls it for a dropped iterator, having freed that."""
        self.state.close()

    def _remember(self) -> None:
        self._prefixes.add(self._tokens[: self._computed], self.state)
