"""Canaries: if the validation layer lets these pass, its silence elsewhere means nothing."""

import time
from dataclasses import replace

import pytest

import lahar
from lahar.workers.queue_worker import QueueWorker
from lahar.workers.vulkan_crew import VulkanCrew
from tests.answers import normal
from tests.graphs.samples import chain, graph_of, rotation

pytestmark = pytest.mark.validation


def complaints(graph, monkeypatch, capfd, damage, **options):
    execute = VulkanCrew.execute
    monkeypatch.setenv("LAHAR_TARGET", "discrete")  # The layer cannot see what is reached by device address.
    monkeypatch.setattr(
        VulkanCrew,
        "execute",
        lambda crew, segments, *a, **k: execute(crew, [replace(s, **damage) for s in segments], *a, **k),
    )
    with lahar.Runner(graph, "vulkan", **options) as runner:
        runner.run({"x": normal(8, 32)})
    return "".join(capfd.readouterr())


def test_a_missing_barrier_is_caught(monkeypatch, capfd):
    assert "SYNC-HAZARD-READ-AFTER-WRITE" in complaints(chain(3, 32)[0], monkeypatch, capfd, {"barriers": frozenset()})


def test_a_missing_wait_between_queues_is_caught(monkeypatch, capfd, vulkan):
    # A segment that the host has seen to end is rightly no hazard, so keep the host from looking too soon.
    monkeypatch.setattr(QueueWorker, "after_io_wait", lambda worker, timeout: None)
    vulkan.before = lambda name: name == "WaitSemaphores" and time.sleep(0.3)
    graph = graph_of(lambda b, x: b.Concat(x @ rotation(32), x @ rotation(32, 1), axis=1), x=("n", 32))
    assert "SYNC-HAZARD" in complaints(graph, monkeypatch, capfd, {"waits": ()}, queues=2)


async def test_workers_take_every_queue_of_every_family():
    async with lahar.open_engine("vulkan") as engine:
        queues = [worker.queue for worker in engine._crew.queue_workers]
        assert [queue.family for queue in queues] == [0, 1, 0, 1]
        assert len({queue.handle for queue in queues}) == 4
