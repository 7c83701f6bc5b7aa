"""When a wait for the device polls, and when it sleeps. The clock and the device's pace are made up."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import lahar
from lahar.workers.vulkan import discovery, queue_worker, vk
from tests.answers import assert_close, normal
from tests.graphs.samples import chain

GRAPH, MATRIX = chain(2, 32)
X = normal(5, 32)
POLL, WAKING = 2e-6, 80e-6


class SlowDevice:
    """Each submission takes `seconds`. A poll takes `POLL`, and a thread that has slept takes `WAKING` to wake."""

    def __init__(self, call):
        self._call, self.seconds, self.now, self.end, self.polled = call, 0, 0, 0, 0

    def __call__(self, name, *arguments):
        if name == "QueueSubmit":
            self.end, self.polled = self.now + self.seconds, 0
        if name != "WaitSemaphores":
            return self._call(name, *arguments)
        timeout = arguments[-1] / 1e9
        self.polled += 0 if timeout else POLL
        self.now += min(timeout, max(self.end - self.now, 0)) + (WAKING if timeout else POLL)
        return self._call(name, *arguments[:-1], vk.FOREVER) if self.now >= self.end else vk.TIMEOUT


@pytest.fixture
def paced(monkeypatch):
    """Runs a warm model at each of some paces. Gives how late it saw each end, and how long it polled for it."""

    def run(kind, paces, cores=2):
        describe, outcomes = discovery.describe, []
        monkeypatch.setattr(discovery, "describe", lambda *handles: replace(describe(*handles), kind=kind))
        monkeypatch.setattr(queue_worker, "cores", lambda: cores)
        monkeypatch.setattr("lahar._thread.LOCK_TIMEOUT", 30)
        with lahar.Runner(GRAPH, "vulkan") as runner:
            for _ in range(3):
                runner.run({"x": X})
            monkeypatch.setattr(vk, "call", device := SlowDevice(vk.call))
            monkeypatch.setattr(queue_worker, "time", SimpleNamespace(perf_counter=lambda: device.now))
            for device.seconds in paces:
                assert_close(runner.run({"x": X})["y"], X @ MATRIX)
                outcomes.append((device.now - device.end, device.polled))
        return outcomes

    return run


@pytest.mark.parametrize("seconds", [100e-6, 2e-3, 0.1])
def test_a_gpu_is_polled_only_around_the_time_that_it_is_due(paced, seconds):
    late, polled = paced("discrete", [seconds] * 6)[-1]
    assert late <= POLL and 0 < polled <= queue_worker.SPIN


def test_polling_ends_if_a_gpu_is_late(paced):
    late, polled = paced("integrated", [1e-3] * 5 + [0.1])[-1]
    assert late <= WAKING * 1.01 and 0 < polled <= 2 * queue_worker.SPIN


@pytest.mark.parametrize(("kind", "cores"), [("software", 8), ("discrete", 1)])
def test_no_core_that_a_driver_needs_is_spent_on_polling(paced, kind, cores):
    assert not any(polled for _, polled in paced(kind, [1e-3] * 6, cores))
