import threading

import pytest
import trio

import lahar
from lahar.shaders import launch
from lahar.workers.vulkan import backend, precompiling, vk
from tests.answers import assert_close, normal
from tests.graphs.samples import graph_of

WEIGHTS = [normal(16 + 4 * n, 20 + 4 * n, seed=n) / 4 for n in range(4)]
X = normal(20, 16)
Y = X @ WEIGHTS[0] @ WEIGHTS[1] @ WEIGHTS[2] @ WEIGHTS[3]
GRAPH = graph_of(lambda b, x: x @ WEIGHTS[0] @ WEIGHTS[1] @ WEIGHTS[2] @ WEIGHTS[3], x=("batch", 16))


@pytest.fixture(autouse=True)
def _on_any_driver(cache, monkeypatch):
    """An empty dispatch is valid everywhere, though only lavapipe gains from it."""
    monkeypatch.setattr(backend, "is_lavapipe", lambda adapter: True)
    monkeypatch.setattr(precompiling, "cores", lambda: 1)
    monkeypatch.setattr(precompiling, "LONG_BACKLOG", 1)
    monkeypatch.setattr(backend.VulkanBackend, "spills", lambda self, kernels: {})
    monkeypatch.delenv("MESA_SHADER_CACHE_DISABLE", raising=False)


def after_each_kernel(monkeypatch, action):
    build = launch._build
    monkeypatch.setattr(launch, "_build", lambda *arguments: (kernel := build(*arguments), action(kernel))[0])


def is_precompiling():
    return threading.current_thread().name == "lahar precompiler"


class SlowDriver:
    """It holds each precompiling thread in its first pipeline, until it is let go."""

    def __init__(self, vulkan):
        self._entered, self.let_go, vulkan.before = threading.Semaphore(0), threading.Event(), self._before

    def holds(self, threads):
        return all(self._entered.acquire(timeout=30) for _ in range(threads))

    def _before(self, name):
        if name == "CreateComputePipelines" and is_precompiling():
            self._entered.release()
            self.let_go.wait(30)


@pytest.mark.parametrize(
    ("at_dispatch", "mesa_cache", "threads", "devices"), [(True, True, 3, 3), (True, False, 1, 1), (False, True, 3, 1)]
)
def test_kernels_compile_together_and_planning_does_not_wait(
    at_dispatch, mesa_cache, threads, devices, vulkan, monkeypatch
):
    monkeypatch.setattr(backend, "is_lavapipe", lambda adapter: at_dispatch)
    monkeypatch.setattr(precompiling, "cores", lambda: 3)
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", str(not mesa_cache))
    with lahar.Runner(GRAPH, "vulkan") as runner:
        driver = SlowDriver(vulkan)
        runner.plan({"x": X})
        assert driver.holds(threads)
        assert (vulkan.made["CreateComputePipelines"], vulkan.alive()["Device"]) == (0, devices)
        driver.let_go.set()
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
    assert vulkan.alive() == {}


def test_the_run_makes_no_pipeline_twice_and_a_kernel_from_the_cache_is_not_offered(vulkan):
    with lahar.Runner(GRAPH, "vulkan") as runner:
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
    assert vulkan.made["CreateComputePipelines"] == len(WEIGHTS)
    with lahar.Runner(GRAPH, "vulkan") as runner:
        vulkan.before = lambda name: names.append(is_precompiling())
        names = []
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
    assert not any(names)


@pytest.mark.parametrize("cores", [1, 2])
async def test_a_device_that_has_other_work_is_left_alone(cores, vulkan, monkeypatch):
    monkeypatch.setattr(precompiling, "cores", lambda: cores)
    after_each_kernel(monkeypatch, (kernels := []).append)
    async with lahar.open_engine("vulkan", workers=2) as engine:
        model, busy = await engine.load(GRAPH), engine._devices[0].backend
        busy._begin_use(busy.queue_workers[1:])
        await model.plan({"x": X})
        await trio.to_thread.run_sync(busy._precompiler.finish, kernels)
        assert not any(kernel in busy.pipelines for kernel in kernels)
    assert vulkan.made["QueueSubmit"] == (cores - 1) * len(WEIGHTS)
    assert vulkan.alive() == {}


@pytest.mark.parametrize(
    "call", ["AllocateMemory", "CreateComputePipelines", "CreateFence", "QueueSubmit", "CreateDevice"]
)
def test_a_failure_leaves_the_kernel_to_the_run(call, vulkan, monkeypatch):
    def fail(name):
        if name == call and is_precompiling():
            failures.append(name)
            raise vk.failure(name, vk.ERROR_OUT_OF_HOST_MEMORY)

    if call == "CreateDevice":
        offer = precompiling.Precompiler.offer
        monkeypatch.setattr(precompiling, "cores", lambda: 2)
        monkeypatch.setattr(
            precompiling.Precompiler, "offer", lambda self, kernel, busy: offer(self, kernel, busy=True)
        )
    with lahar.Runner(GRAPH, "vulkan") as runner:
        failures, vulkan.before = [], fail
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
    assert len(failures) == (1 if call == "CreateDevice" else len(WEIGHTS))
    assert vulkan.alive() == {}


def test_a_wait_that_fails_loses_the_device(vulkan):
    def fail(name):
        if name == "WaitForFences":
            raise vk.failure(name, vk.ERROR_OUT_OF_HOST_MEMORY)

    with lahar.Runner(GRAPH, "vulkan") as runner:
        vulkan.before = fail
        with pytest.raises(lahar.DeviceLostError):
            runner.run({"x": X})
    assert vulkan.alive() == {}


async def test_a_run_that_waits_for_its_kernels_can_be_cancelled(vulkan, monkeypatch):
    def cancelled_meanwhile(precompiler, kernels):
        trio.from_thread.run_sync(scope.cancel)
        try:
            finish(precompiler, kernels)
        finally:
            left.append(vulkan.made["CreateComputePipelines"])
            trio.from_thread.run_sync(ended.set)

    finish, left, ended = precompiling.Precompiler.finish, [], trio.Event()
    async with lahar.open_engine("vulkan") as engine:
        model, driver = await engine.load(GRAPH), SlowDriver(vulkan)
        with trio.CancelScope() as scope, monkeypatch.context() as patch:
            patch.setattr(precompiling.Precompiler, "finish", cancelled_meanwhile)
            await model.run({"x": X})
        await ended.wait()
        assert scope.cancelled_caught and left == [0]
        driver.let_go.set()
        assert_close((await model.run({"x": X}))["y"], Y, 1e-4)
    assert vulkan.alive() == {}


async def test_prepared_kernels_are_not_compiled_again(vulkan, monkeypatch):
    kernels = []
    with monkeypatch.context() as patch:
        after_each_kernel(patch, kernels.append)
        async with lahar.open_engine("vulkan") as engine:
            await (await engine.load(GRAPH)).plan({"x": X})
    async with lahar.open_engine("vulkan") as engine:
        model, before = await engine.load(GRAPH), vulkan.made.copy()
        for _ in range(2):
            await engine._devices[0].backend.compile_kernels(kernels)
        made = vulkan.made - before
        assert (made["CreateComputePipelines"], made["QueueSubmit"]) == (len(WEIGHTS), 1)
        assert_close((await model.run({"x": X}))["y"], Y, 1e-4)
        assert (vulkan.made - before)["CreateComputePipelines"] == len(WEIGHTS)
    assert vulkan.alive() == {}
