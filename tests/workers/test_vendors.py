"""What no driver here has, with made-up properties."""

from dataclasses import replace

import numpy as np
import pytest

import lahar
from benchmarks import paper
from lahar.shaders import spirv
from lahar.workers import device, discovery, vk
from lahar.workers.memory import memory_type
from tests.answers import ROOT, assert_close, normal
from tests.graphs.samples import chain, graph_of, scaling

DEVICES = paper.devices()
GRAPH, MATRIX = chain(2, 32)


def radeon(name="Radeon RX 6800", driver="AMD_PROPRIETARY", **changes):
    return paper.adapter(name, 0x1002, driver, (32, 64), paper.CARD, [(16, 16, 16)], **changes)


@pytest.fixture
def pretend(monkeypatch):
    """Changes what the real device says of itself."""
    describe = discovery.describe
    return lambda change: monkeypatch.setattr(discovery, "describe", lambda *handles: change(describe(*handles)))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("vendor", DEVICES)
def test_every_kernel_is_valid_and_fits_the_device_with_room_for_a_second_workgroup(vendor, precision):
    (adapter, core), names = DEVICES[vendor], set()
    target = replace(adapter.target, precision=precision)
    for figures in paper.figures(target):
        kernel = figures.kernel
        assert kernel.lanes <= target.lanes and kernel.shared_bytes <= target.shared_bytes, kernel.name
        assert figures.registers <= core.registers_a_lane and figures.resident_groups(core) >= 2, kernel.name
        assert kernel.subgroup in (0, target.subgroup) and kernel.lanes % (kernel.subgroup or 1) == 0
        needs = np.array(spirv.instruction(spirv.Op.Capability, spirv.Capability.GroupNonUniform), "u4").tobytes()
        assert (needs in kernel.spirv) == bool(kernel.subgroup)
        names.add(kernel.name.split()[0])
    cooperative = {"cooperative_tile"} if target.matrices and precision == "fp16" else set()
    assert names == {"shared_tile", "matrix_vector", "attention", "rows", *cooperative}


@pytest.mark.no_device
def test_the_manual_has_the_current_figures_on_paper():
    assert paper.table() in (ROOT / "docs/gpus.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("adapter", "expected"),
    [
        (DEVICES["NVIDIA"][0], {"subgroup": 32, "matrices": (16, 16, 16), "cores": 46, "staged": True}),
        (DEVICES["AMD"][0], {"subgroup": 32, "matrices": (16, 16, 16), "cores": 60}),
        (DEVICES["Intel"][0], {"subgroup": 16, "matrices": (8, 16, 16)}),
        (
            DEVICES["Apple"][0],
            {"subgroup": 32, "staged": False, "marks_read_only": False, "widths": ("int8", "float16", "int64")},
        ),
        (DEVICES["Mali"][0], {"subgroup": 16, "staged": True}),
        (radeon(), {"matrices": None}),
        (radeon(driver="MOLTENVK"), {"subgroup": 1}),
        (radeon(requiredSubgroupSizeStages=0), {"subgroup": 1}),
        (radeon("RX 7900", lacking=["computeFullSubgroups"]), {"subgroup": 1, "matrices": None}),
        (radeon(denormBehaviorIndependence=2), {"preserves_small_halves": False}),
        (
            paper.adapter("Arc A770", 0x8086, "INTEL_OPEN_SOURCE_MESA", (8, 32), paper.CARD, [(8, 8, 16)]),
            {"matrices": None},
        ),
        (paper.adapter("Turnip", 0x5143, "MESA_TURNIP", (64, 128), paper.PHONE), {"subgroup": 1}),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_a_target_follows_from_the_properties_and_the_faults(adapter, expected):
    assert {name: getattr(adapter.target, name) for name in expected} == expected


def test_tensors_avoid_the_cards_mappable_window_and_staging_is_cached():
    def chosen(vendor, **options):
        adapter = DEVICES[vendor][0]
        return adapter.memory_types[memory_type(adapter, 0xFF, **options)][0]

    assert chosen("NVIDIA", local=True, mapped=False) == 0x1
    assert chosen("NVIDIA", local=False, mapped=True) == 0xE
    assert chosen("Mali", local=False, mapped=True) == 0xB
    assert chosen("Apple", local=True, mapped=True) == 0xF


def test_a_gpu_that_two_drivers_list_appears_once_and_twins_twice():
    own, mesa, apple = radeon(), radeon(driver="MESA_RADV"), DEVICES["Apple"][0]
    assert discovery.ranked([apple, own, mesa, apple]) == [mesa, apple, apple]


def test_a_device_is_chosen_by_uuid_or_pci_address():
    first, second = radeon(), replace(radeon(), index=1, uuid="0123456789abcdef" * 2, pci="0000:3b:00.0")
    for wanted in ("GPU-01234567-89ab-cdef-0123-456789abcdef", "GPU-01234567", "0000:3B:00.0"):
        assert discovery.choose([first, second], wanted) is second
    with pytest.raises(lahar.DeviceError, match="no device"):
        discovery.choose([first, second], "GPU-ffff")


def test_incoherent_memory_is_flushed_before_the_device_reads_and_invalidated_before_the_host_does(
    pretend, monkeypatch
):
    """The host gets a copy of each mapping, which only flushing and invalidating bring into step with the real one."""
    call, sizes, mappings = vk.call, {}, {}

    def with_a_cache(name, *arguments):
        result = call(name, *arguments)
        if name == "AllocateMemory":
            sizes[arguments[-1][0]] = arguments[1].allocationSize
        elif name == "MapMemory":
            memory, pointer = arguments[1], arguments[-1]
            mappings[memory] = pointer[0], vk.array("char", sizes[memory])
            pointer[0] = mappings[memory][1]
        elif name.endswith("MappedMemoryRanges"):
            real, cached = mappings[memory := arguments[2].memory]
            assert (arguments[2].offset, arguments[2].size) == (0, vk.WHOLE_SIZE)
            vk.ffi.memmove(*((real, cached) if name.startswith("Flush") else (cached, real)), sizes[memory])
        return result

    monkeypatch.setattr(vk, "call", with_a_cache)
    pretend(lambda x: replace(x, memory_types=tuple((flags & ~0x4, size) for flags, size in x.memory_types)))
    with lahar.Runner(GRAPH, "vulkan") as runner:
        for x in (normal(5, 32), normal(5, 32, seed=1)):
            assert_close(runner.run({"x": x})["y"], x @ MATRIX)
            assert_close(runner.download(runner.upload(x)), x)


def test_the_drivers_budget_is_the_default_limit(pretend):
    pretend(lambda x: replace(x, kind="discrete", budget=1 << 20))
    with lahar.Runner(scaling(), "vulkan") as runner, pytest.raises(lahar.OutOfMemoryError, match="is 1,048,576"):
        runner.run({"x": normal(1000, 1000)})


def test_the_limit_on_allocations_is_kept(pretend):
    pretend(lambda x: replace(x, properties={**x.properties, "maxMemoryAllocationCount": 5}))
    with lahar.Runner(scaling(), "vulkan") as runner:
        tensors = [runner.empty((4,)) for _ in range(5)]
        with pytest.raises(lahar.OutOfMemoryError, match="allows 5 allocations"):
            runner.empty((4,))
        tensors.pop().close()
        assert runner.empty((4000,)).shape == (4000,)


def test_moltenvks_portability_is_asked_for(pretend, vulkan, monkeypatch):
    made, struct = {}, vk.struct
    monkeypatch.setattr(
        vk, "struct", lambda name, **fields: made.setdefault(name, []).append(x := struct(name, **fields)) or x
    )
    pretend(lambda x: replace(x, extensions=x.extensions | {"VK_KHR_portability_subset"}))

    def stop_there(name):
        if name == "CreateDevice":
            raise lahar.DeviceError("this driver does not have it")

    vulkan.before = stop_there
    with pytest.raises(lahar.DeviceError, match="does not have it"), device.open_device("vulkan"):
        pass
    for name, extension in {"Instance": "enumeration", "Device": "subset"}.items():
        (info,) = made[f"{name}CreateInfo"]
        assert f"VK_KHR_portability_{extension}" in map(
            vk.text, info.ppEnabledExtensionNames[0 : info.enabledExtensionCount]
        )
    assert made["InstanceCreateInfo"][0].flags == vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR


@pytest.mark.parametrize(("cores", "dispatches"), [(2, 35), (132, 1)])
def test_a_long_product_is_cut_to_the_size_of_the_device_for_its_watchdog(cores, dispatches, limit, monkeypatch):
    monkeypatch.setenv("LAHAR_TARGET", "discrete")
    limit(cores=cores)
    with lahar.Runner(graph_of(lambda b, x: x @ x, x=(4096, 4096)), "vulkan") as runner:
        plan = runner.plan({"x": (4096, 4096)})
    assert dispatches <= plan.dispatches <= len(plan._segments) <= dispatches + 1
