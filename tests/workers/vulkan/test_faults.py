import mmap
import os
import re
import time
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import pytest
import trio

import lahar
from lahar.workers.vulkan import vk
from tests.answers import ROOT, assert_close, normal, printed_by, python
from tests.graphs.samples import chain

GRAPH, MATRIX = chain(2, 32)
X = normal(20, 32)

FALLIBLE = [
    *("EnumerateInstanceExtensionProperties", "CreateInstance", "EnumeratePhysicalDevices"),
    *("EnumerateDeviceExtensionProperties", "CreateDevice", "CreateSemaphore", "CreatePipelineCache"),
    *("CreateBuffer", "AllocateMemory", "BindBufferMemory", "MapMemory", "CreateBufferView"),
    *("CreateDescriptorSetLayout", "CreatePipelineLayout", "CreateShaderModule", "CreateComputePipelines"),
    *("CreateDescriptorPool", "AllocateDescriptorSets", "CreateCommandPool", "AllocateCommandBuffers"),
    *("BeginCommandBuffer", "EndCommandBuffer", "QueueSubmit", "WaitSemaphores", "GetSemaphoreCounterValue"),
]
FALLIBLE_IN_A_PROFILE = ["CreateQueryPool", "GetQueryPoolResults"]


async def three_runs():
    """What each caller gets, or the error that kept the engine from opening."""
    outcomes = []

    async def run(model):
        try:
            assert_close((await model.run({"x": X}))["y"], X @ MATRIX)
            outcomes.append(None)
        except lahar.LaharError as error:
            outcomes.append(type(error))

    try:
        async with lahar.open_engine("vulkan", workers=2) as engine, trio.open_nursery() as nursery:
            model = await engine.load(GRAPH)
            for _ in range(3):
                nursery.start_soon(run, model)
            while len(outcomes) < 3:  # A busy loop reads the semaphores too.
                await trio.lowlevel.checkpoint()
    except lahar.LaharError as error:
        return [type(error)]
    return outcomes


@pytest.mark.no_device
def test_the_list_of_calls_that_can_fail_is_complete():
    source = "".join(path.read_text() for path in (ROOT / "workers").rglob("*.py"))
    called = set(re.findall(r'vk\.(?:call|output|listing)\(\s*"(\w+)"', source))
    called |= {f"Create{kind}" for kind in re.findall(r'\.create\(\s*[\w.]+,\s*"(\w+)"', source)}
    header = Path(find_spec("vulkan").origin).with_name("vulkan.cdef.h").read_text()
    fallible = {name for name in called if re.search(rf"VkResult\s+vk{name}\(", header)}
    assert fallible == {
        *FALLIBLE,
        *FALLIBLE_IN_A_PROFILE,
        *("CreateFence", "WaitForFences"),  # test_precompiling.py fails these.
        "GetMemoryHostPointerPropertiesEXT",
        "QueueWaitIdle",
        "GetPipelineCacheData",
    }


@pytest.mark.parametrize("call", FALLIBLE)
async def test_a_call_that_keeps_failing_gives_every_caller_its_error_and_leaks_nothing(call, vulkan, limit):
    limit(uniform_pointers=False, texels=True, staged=True)
    for first, result, error in [
        (0, vk.ERROR_OUT_OF_HOST_MEMORY, lahar.OutOfMemoryError),
        (1, vk.ERROR_DEVICE_LOST, lahar.DeviceLostError),
    ]:
        calls, struck = count(), []

        def fail(name, calls=calls, first=first, result=result, struck=struck):
            if (name, call) == ("WaitSemaphores", "GetSemaphoreCounterValue") and not struck:
                time.sleep(0.05)  # So that the loop gets to look first.
            if name == call and next(calls) >= first:
                struck.append(name)
                raise vk.failure(name, result)

        vulkan.before = fail
        outcomes = await three_runs()
        assert struck or first, "the call was never made"
        expected = {lahar.DeviceLostError if "Semaphore" in call[1:] and "Create" not in call else error}
        assert set(outcomes) - {None} == (expected if struck else set())
        assert vulkan.alive() == {}


@pytest.mark.parametrize("call", ["GetMemoryHostPointerPropertiesEXT", "AllocateMemory", "BindBufferMemory", None])
def test_the_pages_that_a_software_driver_is_given_are_unmapped_again(call, vulkan, monkeypatch):
    def fail(name):
        if name == call:
            raise vk.failure(name, vk.ERROR_OUT_OF_HOST_MEMORY)

    mappings, mapping = [], mmap.mmap
    with lahar.Runner(GRAPH, "vulkan") as runner:
        if not runner._thread.engine._devices[0].backend._device.adapter.takes_host_pages:
            pytest.skip("this device has memory of its own")
        monkeypatch.setattr(mmap, "mmap", lambda *given: mappings.append(mapping(*given)) or mappings[-1])
        vulkan.before = fail
        with pytest.raises(lahar.OutOfMemoryError) if call else nullcontext():
            assert_close(runner.download(runner.upload(x := normal(1000, 1000))), x, 0)
    assert mappings and all(x.closed for x in mappings) and vulkan.alive() == {}


@pytest.mark.parametrize("call", FALLIBLE_IN_A_PROFILE)
def test_a_profile_that_fails_leaks_nothing_and_spoils_runs_only_if_the_device_is_lost(call, vulkan):
    def fail(name):
        if name == call:
            raise vk.failure(name, result)

    vulkan.before, result = fail, vk.ERROR_OUT_OF_HOST_MEMORY
    with lahar.Runner(GRAPH, "vulkan") as runner:
        with pytest.raises(lahar.OutOfMemoryError, match=call):
            runner.profile({"x": X})
        assert_close(runner.run({"x": X})["y"], X @ MATRIX)
        result = vk.ERROR_DEVICE_LOST
        for attempt in (runner.profile, runner.run):
            with pytest.raises(lahar.DeviceLostError):
                attempt({"x": X})
    assert vulkan.alive() == {}


async def test_one_lost_submit_fails_every_waiting_run_and_a_new_engine_works(vulkan):
    def lose_once(name):
        if name == "QueueSubmit":
            vulkan.before = lambda name: None
            raise vk.failure(name, vk.ERROR_DEVICE_LOST)

    vulkan.before = lose_once
    assert await three_runs() == [lahar.DeviceLostError] * 3
    assert await three_runs() == [None] * 3
    assert vulkan.made["CreateDevice"] == 2
    assert vulkan.alive() == {}


@pytest.mark.parametrize("way", ["alone", "together"])
def test_a_reset_that_ends_every_wait_with_success_is_a_lost_device_and_not_the_last_answer(way, monkeypatch):
    def after_a_reset(name, *arguments):
        if name == "GetSemaphoreCounterValue":
            arguments[-1][0] = 2**64 - 1
        return (
            vk.SUCCESS
            if name in ("QueueSubmit", "WaitSemaphores", "GetSemaphoreCounterValue")
            else call(name, *arguments)
        )

    with lahar.Runner(GRAPH, "vulkan") as runner:
        for _ in range(3):
            runner.run({"x": X})
        call = vk.call
        monkeypatch.setattr(vk, "call", after_a_reset)
        for _ in range(2):
            with pytest.raises(lahar.DeviceLostError, match="reset"):
                runner.run({"x": -X}) if way == "alone" else runner.submit({"x": -X}).result()


def test_with_no_driver_vulkan_is_an_error_and_auto_warns_once_and_uses_the_host(tmp_path):
    script = """
        import lahar
        from tests.graphs.samples import scaling
        try:
            lahar.Runner(scaling(), "vulkan")
        except lahar.DeviceError as error:
            print(error)
        for _ in range(2):
            with lahar.Runner(scaling()) as runner:
                print(runner.device, runner.run({"x": [[1]]})["y"])
    """
    process = python(script, env=os.environ | {"VK_ICD_FILENAMES": str(tmp_path / "none.json")})
    assert process.stdout.endswith("host [[2.]]\n" * 2)
    assert (process.stdout.count("mesa-vulkan-drivers"), process.stderr.count("mesa-vulkan-drivers")) == (1, 1)


def test_with_no_loader_the_error_says_what_to_install():
    script = """
        import lahar
        from tests.graphs.samples import scaling
        from lahar.workers.vulkan import vk
        vk.loader_paths = lambda: ["libabsent.so"]
        try:
            lahar.Runner(scaling(), "vulkan")
        except lahar.DeviceError as error:
            print(error)
    """
    assert "no Vulkan loader was found. Install" in printed_by(script)


def test_a_device_is_chosen_by_index_or_name():
    with lahar.Runner(GRAPH, 0) as first, lahar.Runner(GRAPH, first.device[1:5].upper()) as second:
        assert first.device == second.device != "host"
    with pytest.raises(lahar.DeviceError, match=r"no device 'abacus'.*0 \("):
        lahar.Runner(GRAPH, "abacus")
