import pytest
import trio
import trio.testing

import lahar
from lahar.shaders import launch
from lahar.workers.vulkan import backend, vk
from tests.answers import assert_close, normal
from tests.graphs.samples import graph_of

WEIGHTS = [normal(16 + 8 * n, 24 + 8 * n, seed=n) / 4 for n in range(4)]
X = normal(20, 16)
Y = X @ WEIGHTS[0] @ WEIGHTS[1] @ WEIGHTS[2] @ WEIGHTS[3]
GRAPH = graph_of(lambda b, x: x @ WEIGHTS[0] @ WEIGHTS[1] @ WEIGHTS[2] @ WEIGHTS[3], x=("batch", 16))


@pytest.fixture(autouse=True)
def _on_any_driver(cache, monkeypatch):
    """An empty dispatch is valid everywhere, though only lavapipe gains from it."""
    monkeypatch.setattr(backend, "compiles_at_dispatch", lambda adapter: True)


def after_each_kernel(monkeypatch, action):
    build = launch._build
    monkeypatch.setattr(launch, "_build", lambda *arguments: (build(*arguments), action())[0])


def test_the_driver_gets_a_new_kernel_before_the_next_is_built_and_never_one_from_the_cache(vulkan, monkeypatch):
    def count():
        trio.from_thread.run(trio.testing.wait_all_tasks_blocked)  # A busy worker submits when its task next runs.
        submitted.append(vulkan.made["QueueSubmit"])

    submitted = []
    after_each_kernel(monkeypatch, count)
    with lahar.Runner(GRAPH, "vulkan") as runner:
        runner.plan({"x": X})
        assert submitted[:2] == [1, 2]
        assert "CommandPool" not in vulkan.alive()
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
    vulkan.made.clear()
    with lahar.Runner(GRAPH, "vulkan") as runner:
        runner.plan({"x": X})
    assert not vulkan.made["QueueSubmit"]


async def test_a_device_that_has_other_work_is_left_alone(vulkan):
    async with lahar.open_engine("vulkan", workers=2) as engine:
        model, busy = await engine.load(GRAPH), engine._devices[0].backend
        busy._engage(busy.queue_workers[1:])
        await model.plan({"x": X})
    assert not vulkan.made["QueueSubmit"]


@pytest.mark.parametrize("call", ["AllocateMemory", "CreateComputePipelines", "CreateCommandPool", "QueueSubmit"])
def test_a_failure_leaves_the_kernel_to_the_run(call, vulkan):
    def fail(name):
        if name == call:
            failures.append(name)
            raise vk.failure(name, vk.ERROR_OUT_OF_HOST_MEMORY)

    with lahar.Runner(GRAPH, "vulkan") as runner, pytest.MonkeyPatch.context() as patch:
        failures, offer = [], backend.Precompiler.offer

        def failing(*arguments):
            vulkan.before = fail
            offer(*arguments)
            vulkan.before = lambda name: None

        patch.setattr(backend.Precompiler, "offer", failing)
        assert_close(runner.run({"x": X})["y"], Y, 1e-4)
    assert len(failures) >= len(WEIGHTS), "each kernel was offered"
    assert vulkan.alive() == {}


async def test_a_run_that_is_cancelled_meanwhile_leaks_nothing(vulkan, monkeypatch):
    async with lahar.open_engine("vulkan") as engine:
        model = await engine.load(GRAPH)
        with trio.CancelScope() as scope:
            after_each_kernel(monkeypatch, lambda: trio.from_thread.run_sync(scope.cancel))
            await model.run({"x": X})
        assert scope.cancelled_caught
        assert_close((await model.run({"x": X}))["y"], Y, 1e-4)
    assert vulkan.alive() == {}


@pytest.fixture
def kernels(monkeypatch):
    """Those of the graph's plan."""
    built, build = [], launch._build
    with monkeypatch.context() as patch, lahar.Runner(GRAPH, "vulkan") as runner:
        patch.setattr(launch, "_build", lambda *arguments: built.append(build(*arguments)) or built[-1])
        runner.plan({"x": X})
    return built


async def test_prepared_kernels_are_not_compiled_again_by_the_run(vulkan, kernels):
    async with lahar.open_engine("vulkan") as engine:
        model = await engine.load(GRAPH)
        expected = vulkan.made["CreateComputePipelines"] + len({kernel.spirv for kernel in kernels})
        await engine._devices[0].backend.prepare(kernels)
        assert vulkan.made["CreateComputePipelines"] == expected
        assert_close((await model.run({"x": X}))["y"], Y, 1e-4)
        assert vulkan.made["CreateComputePipelines"] == expected
    assert vulkan.alive() == {}
