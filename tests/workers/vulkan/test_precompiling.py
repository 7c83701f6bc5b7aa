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
    monkeypatch.setattr(backend, "compiles_at_dispatch", lambda adapter: True)
    monkeypatch.setattr(precompiling, "cores", lambda: 1)
    monkeypatch.delenv("MESA_SHADER_CACHE_DISABLE", raising=False)


@pytest.fixture
def _always_behind(monkeypatch):
    """Three cores, and a driver that seems never to have finished a kernel when the next is offered."""
    monkeypatch.setattr(precompiling, "cores", lambda: 3)
    monkeypatch.setattr(precompiling, "LONG_BACKLOG", 1)
    monkeypatch.setattr(precompiling._Queue, "backlog", property(lambda queue: queue._submitted))


def after_each_kernel(monkeypatch, action):
    build = launch._build
    monkeypatch.setattr(launch, "_build", lambda *arguments: (kernel := build(*arguments), action(kernel))[0])


def test_the_driver_gets_a_new_kernel_before_the_next_is_built_and_never_one_from_the_cache(vulkan, monkeypatch):
    submitted = []
    after_each_kernel(monkeypatch, lambda kernel: submitted.append(vulkan.made["QueueSubmit"]))
    with lahar.Runner(GRAPH, "vulkan") as runner:
        runner.plan({"x": X})
        assert submitted == [1, 2, 3, 4]
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
    vulkan.made.clear()
    with lahar.Runner(GRAPH, "vulkan") as runner:
        runner.plan({"x": X})
    assert vulkan.made["QueueSubmit"] <= 1, "kernels that are read from disk go to the driver together, if at all"


def test_another_driver_makes_pipelines_in_threads_while_planning_goes_on(vulkan, monkeypatch):
    def hold_up(name):
        if name == "CreateComputePipelines":
            begun.release()
            assert planned.wait(30), "planning waited for the driver"

    monkeypatch.setattr(backend, "compiles_at_dispatch", lambda adapter: False)
    monkeypatch.setattr(precompiling, "cores", lambda: 2)
    monkeypatch.setattr(backend.VulkanBackend, "spills", lambda self, kernels: {})
    begun, planned, built = threading.Semaphore(0), threading.Event(), []
    after_each_kernel(monkeypatch, lambda kernel: built.append(kernel) or len(built) < 4 or both_have_begun())

    def both_have_begun():
        assert begun.acquire(timeout=30) and begun.acquire(timeout=30)
        planned.set()

    with lahar.Runner(GRAPH, "vulkan") as runner:
        vulkan.before = hold_up
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
    assert vulkan.made["CreateComputePipelines"] == len(WEIGHTS)
    assert vulkan.alive() == {}


@pytest.mark.usefixtures("_always_behind")
@pytest.mark.parametrize(("disabled", "devices"), [("false", 3), ("true", 1)])
def test_a_queue_that_falls_behind_gets_spare_devices_if_mesa_has_a_cache(disabled, devices, vulkan, monkeypatch):
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", disabled)
    with lahar.Runner(GRAPH, "vulkan") as runner:
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
        assert vulkan.alive()["Device"] == devices
        assert vulkan.made["CreateComputePipelines"] == len(WEIGHTS) + devices - 1
    assert vulkan.alive() == {}


@pytest.mark.parametrize("cores", [1, 2])
async def test_a_device_that_has_other_work_is_left_alone(cores, vulkan, monkeypatch):
    monkeypatch.setattr(precompiling, "cores", lambda: cores)
    monkeypatch.setattr(backend.VulkanBackend, "prepare", backend.Backend.prepare)
    async with lahar.open_engine("vulkan", workers=2) as engine:
        model, busy = await engine.load(GRAPH), engine._devices[0].backend
        busy._engage(busy.queue_workers[1:])
        await model.plan({"x": X})
        assert not busy._precompiler._own._submitted
    assert vulkan.made["QueueSubmit"] == (cores - 1) * len(WEIGHTS)
    assert vulkan.alive() == {}


@pytest.mark.usefixtures("_always_behind")
@pytest.mark.parametrize(
    "call", ["AllocateMemory", "CreateComputePipelines", "CreateCommandPool", "QueueSubmit", "CreateDevice"]
)
def test_a_failure_leaves_the_kernel_to_the_run(call, vulkan):
    def fail(name):
        if name == call:
            failures.append(name)
            raise vk.failure(name, vk.ERROR_OUT_OF_HOST_MEMORY)

    with lahar.Runner(GRAPH, "vulkan") as runner, pytest.MonkeyPatch.context() as patch:
        failures, offer = [], backend.DispatchingPrecompiler.offer

        def failing(*arguments, **options):
            vulkan.before = fail
            offer(*arguments, **options)
            vulkan.before = lambda name: None

        patch.setattr(backend.DispatchingPrecompiler, "offer", failing)
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
    assert len(failures) == (1 if call == "CreateDevice" else len(WEIGHTS))
    assert vulkan.alive() == {}


@pytest.mark.usefixtures("_always_behind")
@pytest.mark.parametrize("moment", ["building", "waiting for a spare device"])
async def test_a_run_that_is_cancelled_meanwhile_leaks_nothing(moment, vulkan, monkeypatch):
    def never(queue, value, seconds):
        if seconds:
            trio.from_thread.run_sync(scope.cancel)
        return False

    async with lahar.open_engine("vulkan") as engine:
        model = await engine.load(GRAPH)
        with trio.CancelScope() as scope, monkeypatch.context() as patch:
            if moment == "building":
                after_each_kernel(patch, lambda kernel: trio.from_thread.run_sync(scope.cancel))
            else:
                patch.setattr(precompiling._Queue, "reaches", never)
            await model.run({"x": X})
        assert scope.cancelled_caught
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
            await engine._devices[0].backend.prepare(kernels)
        made = vulkan.made - before
        assert (made["CreateComputePipelines"], made["QueueSubmit"]) == (len(WEIGHTS), 1)
        assert_close((await model.run({"x": X}))["y"], Y, 1e-4)
        assert (vulkan.made - before)["CreateComputePipelines"] == len(WEIGHTS)
    assert vulkan.alive() == {}
