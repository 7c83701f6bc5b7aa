import random
import re
from itertools import combinations

import numpy as np
import psutil
import pytest
import trio
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.ir.target import HOST, MIB
from lahar.scheduler.chrome_trace import ChromeTraces
from lahar.scheduler.memory.allocator import Need
from lahar.scheduler.memory.budget import Budget
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.manager import MemoryManager, _Waiter
from lahar.scheduler.runtime.executor import Executor
from lahar.workers.backend import Allocation
from lahar.workers.vulkan import vk
from tests.answers import assert_close, normal, until
from tests.graphs.samples import chain, discrete_only_under_validation, graph_of, scaling
from tests.graphs.tracing.test_data_dependent import inner

LIMIT, KINDS = 6400, ["arena", "staging", "tensor", "weights"]


class CountingBackend:
    target, resident, place = HOST, True, "host"

    def __init__(self):
        self.allocations = set()

    def allocate(self, size, staging):
        self.allocations.add(allocation := Allocation(size, staging, None))
        return allocation

    def free(self, allocation):
        self.allocations.remove(allocation)


class LeasesAndBudget(RuleBasedStateMachine):
    """Runs reserve, lasting leases share their blocks, and anyone releases, in any order."""

    def __init__(self):
        super().__init__()
        self.backend = CountingBackend()
        self.memory = MemoryManager(self.backend, Budget(LIMIT), ChromeTraces())
        self.waiting, self.held = [], {}

    @rule(
        needs=st.lists(st.builds(Need, st.integers(1, 40) | st.integers(1, 4000), st.sampled_from(KINDS)), max_size=4)
    )
    def reserve(self, needs):
        self.waiting.append(_Waiter(Lease("run"), needs))
        self.memory._queue.append(self.waiting[-1])
        self.memory._serve()

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def share(self, data):
        blocks, lease = data.draw(st.sampled_from(list(self.held.values())))[:1], Lease("tensor")
        self.memory.store.hold(lease, blocks)
        self.held[lease] = blocks

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def release(self, data):
        del self.held[lease := data.draw(st.sampled_from(list(self.held)))]
        self.memory.release(lease)

    @rule()
    def trim(self):
        self.memory.trim()
        assert self.backend.allocations == {block.allocation for block in self.memory.store.alive}

    @invariant()
    def accounts_agree(self):
        while self.waiting and self.waiting[0].outcome is not None:
            waiter = self.waiting.pop(0)
            if isinstance(waiter.outcome, list):
                for block, need in zip(waiter.outcome, waiter.needs, strict=True):
                    assert need.size <= block.size <= block.allocation.size - block.offset
                    assert block.allocation.staging == (need.kind == "staging")
                assert not {block for blocks in self.held.values() for block in blocks} & set(waiter.outcome)
                self.held[waiter.lease] = waiter.outcome
            else:
                lasting = [blocks for lease, blocks in self.held.items() if not lease.fully_reserved]
                pinned = {x.allocation for blocks in lasting for x in blocks}
                assert sum(x.size for x in pinned) + sum(need.size for need in waiter.needs) > LIMIT
        assert all(waiter.outcome is None or not waiter.needs for waiter in self.waiting), "first come, first served"
        assert not self.waiting or any(lease.fully_reserved for lease in self.held), "nobody waits for nothing"
        blocks = {block for blocks in self.held.values() for block in blocks}
        for a, b in combinations(blocks, 2):
            assert a.allocation is not b.allocation or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
        usage = self.memory.usage()
        assert usage.used <= usage.busy == sum(block.size for block in blocks) == usage.total - usage.free
        assert sum(x.size for x in self.backend.allocations) == usage.total <= self.memory.budget.peak <= LIMIT

    def teardown(self):
        self.memory.close()
        assert not self.backend.allocations


TestLeasesAndBudget = pytest.mark.no_device(LeasesAndBudget.TestCase)


@pytest.mark.parametrize("limit", [None, 8 * MIB])
async def test_10000_small_tensors_take_few_allocations_and_keep_their_contents(vulkan, limit):
    async with lahar.open_engine("vulkan", memory_limit=limit) as engine:
        sizes = np.random.default_rng(0).integers(1, 200, 10_000).tolist()
        tensors = [
            await engine.upload(np.full(n, i)) if i % 97 == 0 else engine.empty([n]) for i, n in enumerate(sizes)
        ]
        memory = engine.memory()
        assert vulkan.alive()["Memory"] < 64
        assert sum(x.bytes for x in memory.tensors) <= memory.used <= memory.busy == memory.total - memory.free
        for number in range(0, 10_000, 97):
            assert (await engine.download(tensors[number])).tolist() == [number] * sizes[number]
        for tensor in tensors[::2] + tensors[1::2]:
            tensor.close()
        engine.trim()
        assert (engine.memory().total, vulkan.alive().get("Memory")) == (0, None)


async def test_tensors_that_come_and_go_do_not_move_a_warm_runs_arena(vulkan):
    async with lahar.open_engine("vulkan") as engine:
        model, x = await engine.load(scaling()), normal(4, 16)
        await model.run({"x": x})
        recorded, tensors = vulkan.made["BeginCommandBuffer"], []
        for size in range(1, 200, 7):
            tensors.append(engine.empty([size]))
            assert_close((await model.run({"x": x}))["y"], 2 * x)
        assert vulkan.made["BeginCommandBuffer"] == recorded


def swelling():
    """Each of its three iterations keeps 64 KiB more than the last, so runs that have all begun cannot all go on."""
    d, body = Draft(), inner(10)
    _, going, state = (
        body.input(*x) for x in [("i", "int64", ()), ("going", "bool", ()), ("state", "float32", ("m",))]
    )
    graph = body.model(more=going, next=body.Concat(body.Neg(state), "x", axis=0)).graph
    return d.model(y=d.ReduceMax(d.Abs(d.Loop(np.array(3), "", d.Neg(d.input("x", "float32", (16384,))), body=graph))))


@pytest.mark.parametrize("times", [1, 2, 8])
async def test_64_first_runs_of_a_loop_all_finish_under_a_limit_that_holds_only_a_few(times):
    graph, inputs, results = lahar.load(swelling()), normal(64, 16384), {}
    async with lahar.open_engine("vulkan") as engine:
        await (await engine.load(graph)).run({"x": inputs[0]})
        peak = engine.memory().peak

    async def run(number):
        results[number] = (await model.run({"x": inputs[number]}))["y"].item()

    async with lahar.open_engine("vulkan", memory_limit=times * peak) as engine:
        model = await engine.load(graph)
        async with trio.open_nursery() as nursery:
            for number in range(64):
                nursery.start_soon(run, number)
        assert engine.memory().busy == 0
    assert results == dict(enumerate(abs(inputs).max(1).tolist()))


async def test_of_two_runs_that_each_hold_what_the_other_needs_the_younger_starts_again(monkeypatch):
    graph, inputs, limit, starts = lahar.load(swelling()), normal(2, 16384), 1, []
    while True:  # The least limit under which one run fits, by the errors' own advice.
        try:
            async with lahar.open_engine("vulkan", memory_limit=limit) as engine:
                await (await engine.load(graph)).run({"x": inputs[0]})
            break
        except lahar.OutOfMemoryError as error:
            limit = int(re.search(r"at least ([\d,]+)", str(error))[1].replace(",", ""))

    run_stage, both_hold_results = Executor.execute, trio.Event()

    async def in_step(executor, lease, *rest):
        first = not lease.resuming
        outputs = await run_stage(executor, lease, *rest)
        if first:
            starts.append(lease.arrival)
            if len(starts) == 2:
                both_hold_results.set()
            await both_hold_results.wait()
        return outputs

    async def run(x):
        assert (await model.run({"x": x}))["y"] == abs(x).max()

    monkeypatch.setattr(Executor, "execute", in_step)
    async with lahar.open_engine("vulkan", memory_limit=limit) as engine, trio.open_nursery() as nursery:
        model = await engine.load(graph)
        for x in inputs:
            nursery.start_soon(run, x)
    assert sorted(starts) == [min(starts), max(starts), max(starts)]


@discrete_only_under_validation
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
    return "host" if engine.device == "host" else "staged" if engine._devices[0].backend.target.staged else "vulkan"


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
        model, refusals, staged = await engine.load(scaling()), [], engine._devices[0].backend.target.staged
        vulkan.before = refuse
        await model.run({"x": normal(1, 10)})
        refusals += [vk.ERROR_OUT_OF_DEVICE_MEMORY]
        assert_close((await model.run({"x": normal(1, 1000)}))["y"], 2 * normal(1, 1000))
        assert vulkan.alive()["Memory"] == 2 + staged, "the new arena, the size tables, and any staging"
        refusals += [vk.ERROR_OUT_OF_DEVICE_MEMORY] * 4  # Twice for the bucket's arena, and twice for the exact one.
        with pytest.raises(lahar.OutOfMemoryError, match="driver is out of memory"):
            await model.run({"x": normal(1, 9000)})
