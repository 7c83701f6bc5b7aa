"""Clients of `lahar.text` on threads. They share prefixes, leave midway, and together outgrow a tight budget.

Each reply is checked against the same request alone, on the host and with no cache of prefixes.
"""

import gc
import random
from contextlib import contextmanager
from functools import partial
from itertools import islice
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import lahar
import lahar.text
from lahar._runner import with_model
from lahar.scheduler.engine import devices_of
from lahar.text import _reply
from lahar.text._prefix_cache import MOST_ENTRIES, PrefixCache
from tests.answers import until
from tests.api.text import tiny

CLIENTS, CONVERSATIONS, BUDGET = 8, 60, 640 << 10
WEIGHT_BYTES = 192 << 10
"""The model's weights and tables, with a few KiB for their alignment."""
WORDS = " ".join(tiny.CORPUS).split()


class Exchange(NamedTuple):
    messages: list[dict[str, str]]
    options: dict[str, object]
    reply: str


@contextmanager
def repository():
    """Prompts are read in short pieces, so that they take several, and so that states fill most of the budget."""
    with TemporaryDirectory() as folder, patch.object(_reply, "CHUNK", 48):
        yield tiny.tiny_decoder(folder, context_length=1024, layers=2)


def exchanges(folder, count):
    """Conversations that branch from a few system prompts, and from each other's replies."""
    choose, made = random.Random(0), []

    def said(role, words):
        return {"role": role, "content": " ".join(choose.choices(WORDS, k=words))}

    starts = [[said("system", words)] for words in (1, 20, 60)]
    with (
        patch.object(PrefixCache, "longest", return_value=None),
        lahar.text.load(folder, quantize="none", device="host") as alone,
    ):
        for seed in range(count):
            messages = [*choose.choice(starts), said("user", choose.randint(1, 8))]
            sampling = choose.choice([{"temperature": 0}, {"temperature": 1, "top_p": 0.9}, {"frequency_penalty": 1}])
            options = {"seed": seed, "max_tokens": choose.randint(1, 40), **sampling}
            made.append(Exchange(messages, options, "".join(alone.chat(messages, **options))))
            if len(messages) < 6:
                starts.append([*messages, {"role": "assistant", "content": made[-1].reply}])
    return made


def check(exchange, got, is_whole):
    assert got == (exchange.reply if is_whole else exchange.reply[: len(got)]), f"{got!r} is not {exchange.reply!r}"
    return "right" if is_whole else "left"


async def assert_no_reply_is_left(engine):
    """Every row of the pools must go with the cache of prefixes. Then the device holds what it did at the start."""
    reclaimer = devices_of(engine)[0].reclaimer
    assert len(reclaimer.evictable) <= MOST_ENTRIES
    while reclaimer.evictable:
        reclaimer.evictable.popitem()[1]()
    await until(lambda: not any(pools.is_held for pools in reclaimer.pools))
    for pools in list(reclaimer.pools):
        await pools.shrink()
    await until(lambda: engine.memory().busy <= WEIGHT_BYTES)
    assert engine.memory().peak <= BUDGET


def soak(trial, conversations=CONVERSATIONS):
    def act(model, number, choose):
        exchange = choose.choice(known)
        way = choose.choices(["read", "close", "drop", "leave to the collector"], [9, 1, 1, 1])[0]
        try:
            pieces = model.chat(exchange.messages, **exchange.options)
            got = "".join(islice(pieces, None if way == "read" else choose.randrange(10)))
        except lahar.OutOfMemoryError as error:
            trial.refuse(error)
            return
        if way == "close":
            pieces.close()
        elif way == "leave to the collector":
            (cycle := [pieces]).append(cycle)
        trial.count(check(exchange, got, way == "read"))

    with repository() as folder, trial.watching_the_driver():
        known = exchanges(folder, conversations)
        with lahar.text.load(folder, quantize="none", device="vulkan", memory_limit=BUDGET) as model:
            trial.on_threads(partial(act, model), CLIENTS)
            gc.collect()
            with_model(model._runner, lambda _: assert_no_reply_is_left(model._runner._thread.engine))
