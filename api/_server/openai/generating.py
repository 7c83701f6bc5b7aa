"""Runs the choices of a request on a decoder. Each is a task, and the engine batches the tokens of all requests."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import trio

from lahar._server.errors import FieldError
from lahar._server.openai.answers import Choice, Scored, Usage
from lahar._server.openai.memory import MemoryQueue
from lahar._server.openai.requests import Generation, Text, check_ids
from lahar._server.tasks import open_nursery
from lahar.graphs.errors import InputError, LaharError
from lahar.scheduler.model import Model
from lahar.text._options import ContextFullError, Options

if TYPE_CHECKING:
    from lahar.text._decoder import Decoder
    from lahar.text._grammar import Grammar
    from lahar.text._reply import Piece, Reply
    from lahar.text._tokenizer import Tokenizer

_SEED_STRIDE = 0x9E3779B97F4A7C15
"""The step between the seeds of a prompt's choices. A step of 1 would repeat the choices of the next seed."""


class Generator:
    """At most `most_replies` are under way, since each holds a KV cache. The others wait for their turns."""

    def __init__(self, decoder: Decoder, model: Model, memory: MemoryQueue, most_replies: int) -> None:
        self._decoder, self.model, self._memory = decoder, model, memory
        self._replies = trio.CapacityLimiter(most_replies)
        with suppress(LaharError):  # The first schema indexes the vocabulary, which holds the GIL for a long time.
            decoder.grammar(Options(schema={}))

    def tokenize(self, asked: Generation) -> list[list[int]]:
        """Returns the tokens of each prompt. It is for a thread, and refuses a request before any of it has run."""
        tokenizer, field = self._decoder.tokenizer, "messages" if asked.messages else "prompt"
        if asked.messages:
            prompts = [tokenizer.encode_chat(asked.messages)]
        else:
            check_ids(asked.prompts, tokenizer.size, field)
            prompts = [tokenizer.encode(x) if isinstance(x, str) else x for x in asked.prompts]
        try:
            for prompt in prompts:
                self._decoder.check(prompt)
        except InputError as error:
            code = "context_length_exceeded" if isinstance(error, ContextFullError) else None
            raise FieldError(str(error), field, code) from None
        return prompts

    async def generate(self, asked: Generation, prompts: Sequence[list[int]], emit: Callable[[Choice], None]) -> Usage:
        """Gives each part of each choice to `emit` as it is made. A choice's last part is its `finish_reason`."""
        usage, compiling = Usage(), trio.CapacityLimiter(1)

        async def choose(which: int, index: int, prompt_is_read: trio.Event) -> None:
            number, options = which * asked.n + index, _reseeded(asked.options, index)
            given = asked.prompts[which] if asked.prompts else ""
            scorer = None if options.logprobs is None else _Scorer(self._decoder.tokenizer, given)

            def take(piece: Piece) -> None:
                prompt_is_read.set()
                emit(Choice(number, piece.text, scorer.score(piece) if scorer else None, None))

            async with self._replies:
                grammar = await self._compile(options, compiling)
                begin = partial(self._decoder.begin, continues=not asked.messages, grammar=grammar)
                reply = begin(self.model, prompts[which], options)
                await self._memory.run(partial(self._run, reply, take, has_grammar=bool(grammar)))
            emit(Choice(number, "", None, reply.finish_reason))
            usage.completion_tokens += reply.completion_tokens
            if index == 0:
                usage.prompt_tokens += reply.prompt_tokens
                usage.cached_tokens += reply.cached_tokens

        async def choose_all(which: int) -> None:
            """The first choice reads the prompt, and the others then find it in the prefix cache."""
            nursery.start_soon(choose, which, 0, prompt_is_read := trio.Event())
            await prompt_is_read.wait()
            for index in range(1, asked.n):
                nursery.start_soon(choose, which, index, prompt_is_read)

        async with open_nursery() as nursery:
            for which in range(len(prompts)):
                nursery.start_soon(choose_all, which)
        return usage

    async def _run(self, reply: Reply, take: Callable[[Piece], None], has_grammar: bool) -> None:
        """If memory runs out, the reply gives up its KV cache, and the next call computes that again."""
        with reply:
            while not reply.finish_reason:
                # Finding the tokens that a grammar allows can take long.
                feeds = await trio.to_thread.run_sync(reply.feeds) if has_grammar else reply.feeds()
                if piece := reply.advance(await self.model.run(feeds, state=reply.state)):
                    take(piece)

    async def _compile(self, options: Options, turn: trio.CapacityLimiter) -> Grammar | None:
        if options.schema is None:
            return None
        try:
            return await trio.to_thread.run_sync(self._decoder.grammar, options, limiter=turn)
        except InputError as error:
            raise FieldError(str(error), "response_format") from None


def _reseeded(options: Options, index: int) -> Options:
    """The first choice keeps the request's seed, so it is the reply that `lahar chat` gives with that seed."""
    if options.seed is None or index == 0:
        return options
    return replace(options, seed=(options.seed + index * _SEED_STRIDE) % 2**63)


class _Scorer:
    """Spells the tokens of one choice for its logprobs, and counts the characters before each."""

    def __init__(self, tokenizer: Tokenizer, prompt: Text) -> None:
        self._spell, self._special = tokenizer.token_bytes, tokenizer.special_tokens
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._offset = len(prompt if isinstance(prompt, str) else self._decode(b"".join(map(self._spell, prompt))))

    def score(self, piece: Piece) -> list[Scored]:
        if piece.token is None:
            return []
        spelling = self._spell(piece.token)
        text = b"" if piece.token in self._special else spelling
        if text and text[0] & 0xC0 != 0x80:  # It begins a character, so one that was left open is a replacement mark.
            self._offset += len(self._decode(b"", True))
        offset, self._offset = self._offset, self._offset + len(self._decode(text))
        alternatives = tuple((self._spell(token), logprob) for token, logprob in piece.top_logprobs)
        return [Scored(spelling, piece.logprob, alternatives, offset)]
