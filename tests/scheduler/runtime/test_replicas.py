"""Several devices behind one engine."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import trio

import lahar
from lahar.scheduler.requests.dispatcher import Dispatcher
from lahar.workers.eager import ensure_task
from tests.answers import assert_close, normal, printed_by
from tests.graphs.samples import chain, graph_of

GRAPH, MATRIX = chain(2, 32)
SUMMING = graph_of(lambda b, x, past: {"y": x + past, "present": x + past}, x=(2,), past=(2,))


@pytest.fixture
def runs(monkeypatch):
    """How many runs each device has finished, by its place. `delays` makes one slower, a run at a time."""
    counts, run, locks = Counter(), Dispatcher._run, [trio.Lock(), trio.Lock()]
    counts.delays = [0, 0]

    async def counted(dispatcher, executable, *rest):
        await ensure_task()
        place = int(executable.backend.label[-1])
        async with locks[place]:
            await trio.sleep(counts.delays[place])
        outputs = await run(dispatcher, executable, *rest)
        counts[place] += 1
        return outputs

    monkeypatch.setattr(Dispatcher, "_run", counted)
    return counts


@pytest.mark.parametrize("max_batch", [1, 4])
def test_a_stream_uses_both_and_keeps_its_order(device, runs, max_batch):
    runs.delays, x = [0.002, 0.002], normal(200, 32)
    with lahar.Runner(GRAPH, [device, device]) as runner:
        assert_close(
            np.vstack([y["y"] for y in runner.stream(({"x": row[None]} for row in x), max_batch=max_batch)]), x @ MATRIX
        )
        assert runner.device.count(" + ") == 1
    assert min(runs[0], runs[1]) >= 1


async def test_a_slow_device_gets_only_the_work_that_it_would_finish_first(runs):
    runs.delays, x = [0.2, 0.01], normal(1, 32)
    async with lahar.open_engine(["host", "host"]) as engine:
        model = await engine.load(GRAPH)
        for _ in range(12):
            await model.run({"x": x})
        assert runs == {0: 2, 1: 10}, "it takes two runs to learn a pace"
        for burst, least, most in [(3, 0, 0), (100, 1, 25)]:
            runs.clear()
            async with trio.open_nursery() as nursery:
                for _ in range(burst):
                    nursery.start_soon(model.run, {"x": x})
            assert least <= runs[0] <= most


def test_tensors_and_states_stay_with_their_devices_and_memory_is_the_sum(device):
    with lahar.Runner(SUMMING, [device, device], memory_limit=1 << 20) as runner, runner.scope():
        states = [runner.state({"present": "past"}) for _ in range(4)]
        assert len({state._states for state in states}) == 2
        for step in range(1, 4):
            for number, state in enumerate(states):
                assert runner.run({"x": [number, 1]}, state=state)["y"].tolist() == [number * step, step]
        kept = [runner.run({"x": [n, 0], "past": [0, 0]}, keep=["y"])["y"] for n in range(4)]
        assert len({tensor._home for tensor in kept}) == 2
        for n, tensor in enumerate(kept):
            runner.run({"x": tensor, "past": [1, 1]}, into={"y": tensor})
            assert (
                np.asarray(tensor).tolist()
                == next(runner.stream([{"x": tensor, "past": [0, 0]}]))["y"].tolist()
                == [n + 1, 1]
            )
        far = next(x for x in kept if x._home is not kept[0]._home)
        both, total = {"x": kept[0], "past": far}, (np.asarray(kept[0]) + np.asarray(far)).tolist()
        assert runner.run(both)["y"].tolist() == runner.submit(both).result()["y"].tolist() == total
        assert np.asarray(runner.run(both, into={"y": far})["y"]).tolist() == total
        with pytest.raises(lahar.InputError, match="belongs to another device"):
            runner.run(both, into={"y": far, "present": kept[0]})
        budgets = [x.tensors.memory.budget for x in runner._thread.engine._devices]
        assert [budget.limit for budget in budgets] == [1 << 20] * 2
        assert (runner.memory().peak, len(runner.memory().tensors)) == (sum(budget.peak for budget in budgets), 4)
    assert all(tensor.closed for tensor in kept)


async def test_a_new_state_goes_to_its_tensors_and_an_old_one_has_them_copied(device):
    async with lahar.open_engine([device, device]) as engine:
        model, x = await engine.load(SUMMING), await engine.upload(np.float32([1, 2]))
        old, new = ([model.state({"present": "past"}, {"past": [10, 10]}) for _ in range(2)] for _ in range(2))
        for state in old:
            await model.run({"x": [0, 0]}, state=state)
        for state in old + new:
            for expected in ([11, 12], [12, 14]):
                assert (await model.run({"x": x}, state=state))["y"].tolist() == expected
        assert [len({state._states for state in states}) for states in (old, new)] == [2, 1]


@pytest.mark.no_device
def test_when_one_is_lost_the_others_go_on(vulkan, runs):
    def lose_one(name):
        if name == "QueueSubmit" and sum(runs.values()) >= 10 and not lost:
            lost.append(name)
            raise lahar.DeviceLostError("it has stopped")

    x, lost, vulkan.before = normal(60, 32), [], lose_one
    with lahar.Runner(GRAPH, [0, 0]) as runner:
        assert_close(
            np.vstack([y["y"] for y in runner.stream(({"x": row[None]} for row in x), max_batch=2)]), x @ MATRIX
        )
        assert [device.backend.lost for device in runner._thread.engine._devices].count(True) == 1
        assert_close(runner.run({"x": runner.upload(x)})["y"], x @ MATRIX)
        lost.clear()
        with pytest.raises(lahar.DeviceLostError):
            runner.run({"x": x})
    assert vulkan.alive() == {}


@pytest.mark.no_device
def test_a_wrong_device_in_the_list_closes_the_others(vulkan):
    with pytest.raises(lahar.DeviceError, match="no device 99"):
        lahar.Runner(GRAPH, [0, 99])
    with pytest.raises(lahar.InputError, match="empty"):
        lahar.Runner(GRAPH, [])
    assert vulkan.alive() == {}


@pytest.mark.no_device
def test_two_drivers_side_by_side():
    swiftshader = Path(os.environ.get("LAHAR_CHROMIUM", "absent")).with_name("vk_swiftshader_icd.json")
    drivers = [swiftshader, *Path("/usr/share/vulkan/icd.d").glob("lvp*.json")]
    if len(drivers) < 2 or not swiftshader.exists():
        pytest.skip("this needs both SwiftShader and the system's lavapipe")
    script = """
        import json, numpy as np, lahar
        from tests.graphs.samples import chain
        (graph, matrix), x = chain(3, 64), np.random.default_rng(0).random((40, 64), "f4")
        with lahar.Runner(graph, "all") as runner:
            y = np.vstack([runner.run({"x": row[None]})["y"] for row in x])
            paces = [len(replica.seconds_per_element) for replica in runner._model._replicas.all]
            names = [each["name"] for each in lahar.devices()]
            print(json.dumps([runner.device, names, float(abs(y - x @ matrix).max()), paces]))
    """
    environment = os.environ | {"VK_ICD_FILENAMES": os.pathsep.join(map(str, drivers))}
    used, names, error, paces = json.loads(printed_by(script, env=environment))
    assert (used, len(names), min(paces) >= 2) == (" + ".join(names), 2, True)
    assert error < 1e-4
