import random

import numpy as np
import psutil
import pytest
import trio
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import lahar
from lahar.graphs.target import HOST, MIB
from lahar.scheduler.budget import Holder, Need, Pool, _Waiter
from lahar.workers import vk
from lahar.workers.memory import Block
from tests.answers import assert_close, normal, until
from tests.graphs.samples import chain, graph_of, scaling


class CountingCrew:
    target, budget, resident = HOST, 1000, True

    def __init__(self):
        self.blocks = set()

    def allocate(self, size, staging):
        self.blocks.add(block := Block(size, staging))
        return block

    def free(self, block):
        self.blocks.remove(block)


class StoreAndBudget(RuleBasedStateMachine):
    """Runs reserve, lasting holders share their blocks, and anyone lets go, in any order."""

    def __init__(self):
        super().__init__()
        self.crew = CountingCrew()
        self.pool = Pool(self.crew, None, None)
        self.waiting, self.held = [], {}

    @rule(needs=st.lists(st.builds(Need, st.integers(1, 600), st.booleans(), st.booleans()), max_size=3))
    def reserve(self, needs):
        self.waiting.append(_Waiter(Holder("run"), needs))
        self.pool._waiters.append(self.waiting[-1])
        self.pool._serve()

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def share(self, data):
        blocks, holder = data.draw(st.sampled_from(list(self.held.values())))[:1], Holder("tensor")
        self.pool.store.hold(holder, blocks)
        self.held[holder] = blocks

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def let_go(self, data):
        del self.held[holder := data.draw(st.sampled_from(list(self.held)))]
        self.pool.let_go(holder)

    @rule()
    def trim(self):
        self.pool.trim()
        assert self.crew.blocks == set(self.pool.busy)

    @invariant()
    def accounts_agree(self):
        while self.waiting and self.waiting[0].outcome is not None:
            waiter = self.waiting.pop(0)
            if isinstance(waiter.outcome, list):
                assert not {block for blocks in self.held.values() for block in blocks} & set(waiter.outcome)
                pairs = zip(waiter.outcome, waiter.needs, strict=True)
                assert all(block.size >= need.size and block.staging == need.staging for block, need in pairs)
                self.held[waiter.holder] = waiter.outcome
            else:
                lasting = {block for holder, blocks in self.held.items() if not holder.passing for block in blocks}
                assert sum(block.size for block in lasting) + sum(need.size for need in waiter.needs) > 1000
        assert all(waiter.outcome is None or not waiter.needs for waiter in self.waiting), "first come, first served"
        assert not self.waiting or any(holder.passing for holder in self.held), "nobody waits for nothing"
        assert set(self.pool.busy) == {block for blocks in self.held.values() for block in blocks}
        assert self.crew.blocks == {*self.pool.busy, *self.pool.cached}
        assert sum(block.size for block in self.crew.blocks) <= self.pool.peak <= 1000

    def teardown(self):
        self.pool.close()
        assert not self.crew.blocks


TestStoreAndBudget = pytest.mark.no_device(StoreAndBudget.TestCase)


async def test_600_runs_with_half_cancelled_are_right_and_stay_inside_64_mib(device, vulkan):
    graph, matrix = chain(3, 64)
    truths = [
        (graph, lambda x: x @ matrix),
        (scaling(), lambda x: 2 * x),
        (graph_of(lambda b, x: x - b.ReduceMax(x, [1]), x=("n", 64)), lambda x: x - x.max(1, keepdims=True)),
    ]
    inputs, dice, finished = [normal(rows, 64) for rows in (1, 33, 700, 9000)], random.Random(0), []

    async def run(model, truth, x, patience):
        with trio.move_on_after(patience):
            outputs = await model.run({"x": x})
            assert_close(outputs["y"], truth(x))
            finished.append(patience)

    async with lahar.open_engine(device, workers=3, memory_limit=64 * MIB) as engine:
        models = [
            (await engine.load(graph, max_batch=1 + 63 * (i == 1)), truth) for i, (graph, truth) in enumerate(truths)
        ]
        async with trio.open_nursery() as nursery:
            for number in range(600):
                patience = dice.random() ** 3 if number % 2 else np.inf
                nursery.start_soon(run, *dice.choice(models), dice.choice(inputs), patience)
        assert finished.count(np.inf) == 300 > len(finished) - 300
        for model, _ in models:
            model.close()
        await until(lambda: not engine.memory().busy)
        engine.trim()
        assert engine.memory().total == 0
        assert 32 * MIB < engine.memory().peak <= 64 * MIB
    assert vulkan.alive() == {}


async def test_a_run_that_can_never_fit_says_what_it_needs_and_who_holds_the_rest(device):
    async with lahar.open_engine(device, memory_limit=8 * MIB) as engine:
        heavy = await engine.load(graph_of(lambda b, x: x @ normal(1024, 768), x=(1, 1024)))
        await heavy.run({"x": normal(1, 1024)})
        model = await engine.load(scaling())
        feeds = {"x": normal(1, {"vulkan": 720_000, "staged": 360_000, "host": 480_000}[kind(engine)])}
        with pytest.raises(
            lahar.OutOfMemoryError, match=r"needs 5,760,000 bytes.*3,145,728 held by the weights of model 1"
        ):
            await model.run(feeds)
        heavy.close()
        assert_close((await model.run(feeds))["y"], 2 * feeds["x"])
        with pytest.raises(lahar.DisposedError):
            await heavy.run({"x": normal(1, 1024)})


def kind(engine):
    return "host" if engine.device == "host" else "staged" if engine._crew.target.staged else "vulkan"


async def test_memory_reports_what_is_used_cached_and_returned(device):
    async with lahar.open_engine(device) as engine:
        model = await engine.load(chain(2, 64)[0])
        await model.plan({"x": (100, 64)})
        assert engine.memory().total == 0
        await model.run({"x": normal(100, 64)})
        m = engine.memory()
        assert (m.used, m.busy, m.total) == (64 * 64 * 4, 64 * 64 * 4, m.busy + m.free)
        assert m.free >= 2 * 100 * 64 * 4
        assert (bool(m.device_peak), bool(m.host_peak)) == (kind(engine) != "host", kind(engine) != "vulkan")
        engine.trim()
        model.close()
        assert (engine.memory().total, engine.memory().peak) == (0, m.peak)


async def test_the_resident_limit_makes_runs_wait_or_refuses_them():
    x = np.ones((1, 10 * MIB), "f4")
    async with lahar.open_engine("host", resident_limit=psutil.Process().memory_info().rss + 300 * MIB) as engine:
        model = await engine.load(graph_of(lambda b, x: b.ReduceSum(x * x), x=(1, "n")))
        async with trio.open_nursery() as nursery:
            for _ in range(12):
                nursery.start_soon(model.run, {"x": x})
        assert 80 * MIB <= engine.memory().peak <= 300 * MIB
        with pytest.raises(lahar.OutOfMemoryError, match="resident_limit"):
            await model.run({"x": np.broadcast_to(np.float32(1), (1, 100 * MIB))})


async def test_when_the_driver_runs_out_the_cache_is_trimmed_and_it_is_asked_once_more(vulkan):
    def refuse(name):
        if name == "AllocateMemory" and refusals:
            raise vk.failure(name, refusals.pop())

    async with lahar.open_engine("vulkan") as engine:
        model, refusals = await engine.load(scaling()), []
        vulkan.before = refuse
        await model.run({"x": normal(1, 10)})
        refusals += [vk.ERROR_OUT_OF_DEVICE_MEMORY]
        assert_close((await model.run({"x": normal(1, 1000)}))["y"], 2 * normal(1, 1000))
        assert vulkan.alive()["Memory"] == 1
        refusals += [vk.ERROR_OUT_OF_DEVICE_MEMORY] * 2
        with pytest.raises(lahar.OutOfMemoryError, match="driver is out of memory"):
            await model.run({"x": normal(1, 9000)})
