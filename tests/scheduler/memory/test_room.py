"""States and streamed weights make room for whoever needs it."""

import numpy as np
import pytest

import lahar
from lahar.graphs.ir.target import MIB
from tests.answers import assert_close, normal, until
from tests.graphs.samples import scaling
from tests.scheduler.memory.test_streamed_weights import GRAPH, expected, resident
from tests.scheduler.state.test_state import history

ROW = normal(1, 768)
"""It takes 3 KiB."""


def small_state_after_a_large_one(runner):
    """Returns the large one too. The small one's row comes last in the pool."""
    large, small = runner.state(), runner.state()
    for _ in range(10):
        runner.run({"x": np.ones((125, 768), np.float32)}, state=large)
    runner.run({"x": ROW}, state=small)
    return small, large


@pytest.mark.parametrize("device", ["vulkan", "discrete"], indirect=True)
@pytest.mark.parametrize("freeing", ["close", "reset", "truncate"])
@pytest.mark.parametrize("asker", ["empty", "upload", "run"])
def test_a_small_state_does_not_pin_the_pool_that_a_large_one_has_left(device, freeing, asker):
    with lahar.Runner(history(768), device, memory_limit=12 * MIB) as runner, runner.load(scaling()) as other:
        small, large = small_state_after_a_large_one(runner)
        fork, staged = small.fork(), runner._thread.engine._devices[0].backend.target.staged
        assert runner.memory().used > 3.5 * MIB
        large.truncate(2) if freeing == "truncate" else getattr(large, freeing)()
        if asker == "empty":
            runner.empty((9 * MIB // 4,)).close()
        elif asker == "upload":
            runner.upload(np.ones(9 * MIB // (8 if staged else 4), np.float32)).close()
        else:
            other.run({"x": np.ones((1, 9 * MIB // (16 if staged else 8)), np.float32)})
        for state in (small, fork):
            assert_close(runner.run({"x": ROW}, state=state)["y"], 2 * ROW[0])
        assert runner.memory().peak <= 12 * MIB


async def test_closing_a_large_state_shrinks_its_pool_unasked():
    async with lahar.open_engine("vulkan") as engine:
        model = await engine.load(history(768))
        states = [model.state() for _ in range(3)]
        for state, rows in zip(states, (3, 2000, 2), strict=True):
            await model.run({"x": normal(rows, 768)}, state=state)
        states.pop(1).close()
        await until(lambda: engine.memory().used < MIB / 4)
        for state, rows in zip(states, (3, 2), strict=True):
            assert np.array_equal((await state.arrays())["past"], normal(rows, 768))


def test_streamed_weights_give_way_to_a_tensor_and_come_back_when_it_is_closed():
    with lahar.Runner(GRAPH, "vulkan", memory_limit=12 * MIB, stream_weights=True) as runner:

        def run():
            assert_close(runner.run({"x": normal(2, 256)}), expected(normal(2, 256)), 1e-3)
            return resident(runner)

        assert run() == 8 * MIB
        with runner.upload(np.ones(7 * MIB // 4, np.float32)):
            assert run() < 5 * MIB
        assert run() == 8 * MIB


def test_the_many_tensors_of_a_pool_share_allocations():
    b, outputs = lahar.GraphBuilder(), {}
    x = b.input("x", "float32", ("new", 192))
    for layer in range(60):
        outputs[f"present_{layer}"] = b.Concat(b.input(f"past_{layer}", "float32", ("length", 192)), x, axis=0)
    with lahar.Runner(b.build(outputs), "vulkan") as runner, runner.state() as state:
        runner.run({"x": np.ones((64, 192), np.float32)}, state=state)
        assert runner.memory().total < 5 * state.nbytes
