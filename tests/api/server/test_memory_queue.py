"""The queue in which requests wait for memory, with work that only counts what it holds."""

import random
from functools import partial

import pytest
import trio

from lahar import OutOfMemoryError
from lahar._server.openai.memory import MemoryQueue

pytestmark = pytest.mark.no_device

BUDGET = 20


@pytest.mark.parametrize("seed", range(10))
async def test_work_fails_only_if_it_cannot_fit_alone(seed, autojump_clock):
    draw, queue, held, failed = random.Random(seed), MemoryQueue(), {}, set()
    sizes, leaving = [draw.randint(1, BUDGET + 2) for _ in range(40)], set(draw.sample(range(40), 8))

    async def grow(index):
        try:
            for size in range(1, sizes[index] + 1):
                held[index] = size
                if sum(held.values()) > BUDGET:
                    raise OutOfMemoryError
                await trio.sleep(1)
        finally:
            del held[index]

    async def client(index, delay, patience):
        await trio.sleep(delay)
        with trio.move_on_after(patience):
            try:
                await queue.run(partial(grow, index))
            except OutOfMemoryError:
                failed.add(index)

    with trio.fail_after(10_000):
        async with trio.open_nursery() as nursery:
            for index in range(40):
                nursery.start_soon(client, index, draw.uniform(0, 50), draw.uniform(0, 50) if index in leaving else 1e9)
    assert failed - leaving == {index for index, size in enumerate(sizes) if size > BUDGET} - leaving

    start = trio.current_time()
    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(queue.run, partial(trio.sleep, 1))
    assert trio.current_time() - start == pytest.approx(1), "an idle queue forgets its limit"
