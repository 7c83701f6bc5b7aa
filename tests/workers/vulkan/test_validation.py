"""Canaries: if the validation layer lets these pass, its silence elsewhere means nothing."""

import time
from dataclasses import replace

import pytest

import lahar
from lahar.workers.vulkan.backend import VulkanBackend
from lahar.workers.vulkan.queue_worker import QueueWorker
from tests.answers import normal
from tests.graphs.samples import chain, graph_of, rotation

pytestmark = pytest.mark.validation


def complaints(graph, monkeypatch, capfd, damage, **options):
    execute = VulkanBackend.execute
    monkeypatch.setenv("LAHAR_TARGET", "discrete")  # The layer cannot see what is reached by device address.
    monkeypatch.setattr(
        VulkanBackend,
        "execute",
        lambda backend, segments, *a, **k: execute(backend, [replace(s, **damage) for s in segments], *a, **k),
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


@pytest.mark.parametrize(("workers", "families"), [(None, [0, 1]), (4, [0, 1, 0, 1])])
async def test_two_queues_of_different_families_are_opened_unless_more_are_asked_for(workers, families):
    async with lahar.open_engine("vulkan", workers=workers) as engine:
        assert [worker.queue.family for worker in engine._devices[0].backend.queue_workers] == families
        assert len({queue.handle for queue in engine._devices[0].backend._device.queues}) == len(families)
