"""A state that comes from the cache of prefixes holds just its tokens, and the cache gives way to everything else."""

from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest
import trio

import lahar
from lahar.scheduler.memory.reclaimer import Reclaimer
from lahar.text import _prefix_cache
from lahar.text._prefix_cache import PrefixCache

WIDTH = 256


def recorder(window=None, recurrent=False):
    """Its state holds the tokens, each as a row of 1 KiB. It may keep only the last few, or their sum besides."""
    b = lahar.GraphBuilder()
    rows = b.Unsqueeze(b.input("x", "float32", ("new",)), [1]) * np.ones(WIDTH, np.float32)
    seen = b.Concat(b.input("past", "float32", ("length", WIDTH)), rows, axis=0)
    outputs = {"present": b.Slice(seen, [-window], [2**63 - 1]) if window else seen, "y": b.ReduceSum(seen, keepdims=0)}
    if recurrent:
        outputs["present_sum"] = b.input("past_sum", "float32", (1, WIDTH)) + b.ReduceSum(rows, [0])
    return b.build(outputs)


def read(runner, prefixes, tokens):
    """Does as a reply does. Returns how many tokens the cache had, and the state's arrays."""
    state, cached = prefixes.longest(tokens[:-1]) or (runner.state(), 0)
    with state:
        runner.run({"x": tokens[cached:]}, state=state)
        prefixes.add(tokens, state)
        return cached, state.arrays()


@pytest.mark.parametrize("kind", [{}, {"window": 4}, {"recurrent": True}], ids=str)
def test_random_conversations_get_the_state_of_their_own_tokens(load, kind):
    runner, prefixes, random, earlier = load(recorder(**kind)), PrefixCache(), np.random.default_rng(0), [[]]
    for _ in range(50):
        start = earlier[random.integers(len(earlier))]
        tokens = start[: random.integers(2 * len(start) + 1)] + random.integers(1, 4, random.integers(1, 4)).tolist()
        cached, arrays = read(runner, prefixes, tokens)
        assert arrays["past"][:, 0].tolist() == tokens[-kind.get("window", 0) :]
        assert "recurrent" not in kind or arrays["past_sum"][0, 0] == sum(tokens)
        starts = [x for x in earlier if x == tokens[:-1][: len(x)]]
        shared = [n for x in earlier for n in range(len(tokens)) if x[:n] == tokens[:n]]
        assert max(map(len, starts)) <= cached <= max(shared)
        assert kind or cached == max(shared)
        earlier.append(tokens)


def test_the_cache_is_bounded_and_a_conversation_takes_one_entry(load, monkeypatch):
    monkeypatch.setattr(_prefix_cache, "MOST_ENTRIES", 3)
    monkeypatch.setattr(_prefix_cache, "MOST_BYTES", 40 * 4 * WIDTH)
    runner, prefixes = load(recorder()), PrefixCache()

    def cached(token, length):
        return read(runner, prefixes, [token] * length)[0]

    assert [cached(1, 5), *(cached(2, n) for n in range(2, 8)), cached(1, 6)] == [0, 0, 2, 3, 4, 5, 6, 5]
    assert [cached(3, 5), cached(4, 5), cached(1, 6), cached(2, 5)] == [0, 0, 5, 0]
    assert [cached(5, 50), cached(5, 51), cached(2, 5)] == [0, 50, 0]


def test_no_run_waits_for_a_cached_state(load):
    runner, prefixes = load(recorder(), max_batch=8, max_delay=10_000), PrefixCache()
    assert [read(runner, prefixes, tokens)[0] for tokens in ([1, 2], [3, 4], [1, 2, 5], [3, 4, 5])] == [0, 0, 2, 2]


def test_cached_states_give_way_to_a_new_state_and_to_a_tensor_oldest_first(device):
    with lahar.Runner(recorder(), device, memory_limit=24 << 20) as runner:
        prefixes = PrefixCache()
        for token in range(1, 21):  # 40 MiB in all
            assert (read(runner, prefixes, [token] * 2048)[1]["past"] == token).all()
        assert read(runner, prefixes, [20] * 2048)[0] == 2047
        assert read(runner, prefixes, [1] * 2048)[0] == 0
        with runner.empty((23 << 20,), np.uint8):
            assert prefixes.longest([1] * 10) is None
        assert read(runner, prefixes, [1] * 10)[1]["past"].shape == (10, WIDTH)


def test_a_tensor_evicts_no_more_cached_states_than_it_must(device):
    with lahar.Runner(recorder(), device, memory_limit=24 << 20) as runner:
        prefixes = PrefixCache()
        for token in range(1, 9):  # 8 MiB in all
            read(runner, prefixes, [token] * 1024)
        with runner.empty((18 << 20,), np.uint8):
            assert [bool(prefixes.longest([token])) for token in range(1, 9)] == [False] * 4 + [True] * 4


@pytest.mark.no_device
def test_a_state_that_is_cached_while_a_run_looks_for_room_gives_way_too():
    room, evict = Reclaimer(Mock(), Mock(stream_more=AsyncMock(return_value=False))), Mock()
    room.pools.add(pools := Mock(shrink=AsyncMock(return_value=True)))

    async def attempt():
        if pools.shrink.await_count == 1 and not evict.called:  # Every way has been tried, and another reply ends.
            room.evictable["late"] = evict
        if pools.shrink.await_count < 2:
            raise lahar.OutOfMemoryError("it does not fit")

    trio.run(room.fit, attempt)
    evict.assert_called_once()
