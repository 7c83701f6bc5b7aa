"""What no driver here has, with made-up properties."""

import json
from dataclasses import replace

import numpy as np
import pytest

import lahar
from lahar._cli.sample_graphs import matmul, samples
from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.passes.program import compile_program
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from lahar.scheduler.planning.planner import SEGMENT_OPERATIONS
from lahar.shaders.launch import Kernels
from lahar.shaders.spirv import assembler
from lahar.workers.vulkan import device, discovery, vendors, vk
from lahar.workers.vulkan.adapter import Heap
from lahar.workers.vulkan.memory import memory_type
from tests.answers import assert_close, normal, segments_of
from tests.graphs.samples import chain, graph_of, scaling
from tests.workers.vulkan import made_up

DEVICES = made_up.devices()
GRAPH, MATRIX = chain(2, 32)


def radeon(name="Radeon RX 6800", driver="AMD_PROPRIETARY", **changes):
    return made_up.adapter(name, 0x1002, driver, (32, 64), made_up.CARD, [(16, 16, 16)], **changes)


@pytest.fixture
def pretend(monkeypatch):
    """Changes what the real device says of itself."""
    describe = discovery.describe
    return lambda change: monkeypatch.setattr(discovery, "describe", lambda *handles: change(describe(*handles)))


@pytest.mark.parametrize("vendor", DEVICES)
@pytest.mark.no_device
def test_the_heavy_kernels_are_valid_and_fit_the_device(vendor):
    target, names = replace(DEVICES[vendor].target, precision="fp16"), set()
    needs = np.uint32(assembler.instruction(assembler.Op.Capability, assembler.Capability.GroupNonUniform)).tobytes()
    for _, (graph, feeds) in samples():
        shapes = {name: x.shape for name, x in feeds.items()}
        program = compile_program(trace(Stage.of(graph), shapes, {}, {}, target), target)
        kernels, bucket = Kernels(program.layouts, target), Bucket.of(program.guarded.bind(shapes, {}))
        for step in (step for step in program.steps if step.core is not None):
            kernel = kernels.launches(step, bucket, kernels.choose(step, bucket), 1)[0].kernel
            assert kernel.lanes <= target.lanes and kernel.shared_bytes <= target.shared_bytes, kernel.name
            assert kernel.subgroup in (0, target.subgroup) and kernel.lanes % (kernel.subgroup or 1) == 0
            assert (needs in kernel.spirv) == bool(kernel.subgroup)
            names.add(kernel.name.split()[0])
    tiled = {"cooperative_tile", "cooperative_attention"} if target.matrices else {"shared_tile", "flash_attention"}
    assert names >= {"gemv", "depthwise", "reduction", *tiled}


@pytest.mark.parametrize(
    ("adapter", "expected"),
    [
        (DEVICES["NVIDIA"], {"subgroup": 32, "matrices": (16, 16, 16), "cores": 46, "staged": True}),
        (DEVICES["AMD"], {"subgroup": 32, "matrices": (16, 16, 16), "cores": 60}),
        (DEVICES["Intel"], {"subgroup": 16, "matrices": (8, 16, 16)}),
        (
            DEVICES["Apple"],
            {"subgroup": 32, "staged": False, "marks_read_only": False, "widths": ("int8", "float16", "int64")},
        ),
        (DEVICES["Mali"], {"subgroup": 16, "staged": True}),
        (radeon(), {"matrices": None}),
        (radeon("Radeon(TM) Graphics", **made_up.RDNA3), {"matrices": (16, 16, 16)}),
        (radeon("Radeon 820M"), {"matrices": None}),
        (radeon(driver="MOLTENVK"), {"subgroup": 1}),
        (radeon(requiredSubgroupSizeStages=0), {"subgroup": 1}),
        (radeon("RX 7900", lacking=["computeFullSubgroups"], **made_up.RDNA3), {"subgroup": 1, "matrices": None}),
        (radeon(denormBehaviorIndependence=2), {"preserves_fp16_denormals": False}),
        (
            made_up.adapter("Arc A770", 0x8086, "INTEL_OPEN_SOURCE_MESA", (8, 32), made_up.CARD, [(8, 8, 16)]),
            {"matrices": None},
        ),
        (made_up.adapter("Turnip", 0x5143, "MESA_TURNIP", (64, 128), made_up.PHONE), {"subgroup": 1}),
        (made_up.adapter("M1", 0x10005, "MESA_AGXV", (32, 32), made_up.UNIFIED), {"cores": 8, "accumulators": 32}),
        (
            made_up.adapter("RTX 2060", 0x10DE, "NVIDIA_PROPRIETARY", (32, 32), made_up.CARD),
            {"attends_in_matrices": False},
        ),
        (made_up.adapter("Iris Xe", 0x8086, "INTEL_OPEN_SOURCE_MESA", (8, 32), made_up.UNIFIED), {"subgroup": 8}),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_a_target_follows_from_the_properties_and_the_faults(adapter, expected):
    assert {name: getattr(adapter.target, name) for name in expected} == expected


@pytest.mark.parametrize(("subgroup", "cores", "each"), [(64, 8, 0.5e9), (64, 36, 2e9), (32, 8, 2e9)])
def test_only_a_small_gcn_gets_a_quarter_of_the_work_for_each_core_in_a_submission(subgroup, cores, each):
    units = {"shaderEngineCount": 1, "shaderArraysPerEngineCount": 1, "computeUnitsPerShaderArray": cores}
    target = radeon(driver="MESA_RADV", minSubgroupSize=subgroup, **units).target
    assert SEGMENT_OPERATIONS * target.relative_speed == cores * each


def test_a_lone_run_takes_a_family_without_graphics_and_the_next_takes_another(monkeypatch):
    def with_three_families(name, *rest):
        return families if name == "GetPhysicalDeviceQueueFamilyProperties" else listing(name, *rest)

    def up_to_the_device(name, **fields):
        if name == "DeviceCreateInfo":
            raise lahar.DeviceError(str([(x.queueFamilyIndex, x.queueCount) for x in fields["pQueueCreateInfos"]]))
        return struct(name, **fields)

    graphics, compute, transfer = vk.QUEUE_GRAPHICS_BIT, vk.QUEUE_COMPUTE_BIT, vk.QUEUE_TRANSFER_BIT
    offered = [(graphics | compute | transfer, 16), (transfer, 2), (compute | transfer, 8)]  # As NVIDIA's are.
    families, listing, struct = vk.array("VkQueueFamilyProperties", offered), vk.listing, vk.struct
    monkeypatch.setattr(vk, "listing", with_three_families)
    monkeypatch.setattr(vk, "struct", up_to_the_device)
    for count, expected in {1: [(2, 1)], 2: [(2, 1), (0, 1)], 3: [(2, 2), (0, 1)]}.items():
        with pytest.raises(lahar.DeviceError) as asked, device.open_device("vulkan", count):
            pass
        assert str(asked.value) == str(expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("driver", ["MESA_RADV", "AMD_PROPRIETARY"])
def test_only_amds_own_driver_goes_without_the_largest_tiles(driver, precision):
    target, shapes = replace(radeon(driver=driver, **made_up.RDNA3).target, precision=precision), {"x0": (2048, 2048)}
    program = compile_program(trace(Stage.of(matmul(2048, 2048).graph), shapes, {}, {}, target), target)
    (step,) = (step for step in program.steps if step.core is not None)
    tile = Kernels(program.layouts, target).choose(step, Bucket.of(program.guarded.bind(shapes, {})))
    assert (tile.height == tile.width == 128) == (driver == "MESA_RADV")


def test_tensors_avoid_the_cards_mappable_window_and_staging_is_cached():
    def chosen(vendor, **options):
        adapter = DEVICES[vendor]
        return adapter.memory_types[memory_type(adapter, 0xFF, **options)][0]

    assert chosen("NVIDIA", local=True, mapped=False) == 0x1
    assert chosen("NVIDIA", local=False, mapped=True) == 0xE
    assert chosen("Mali", local=False, mapped=True) == 0xB
    assert chosen("Apple", local=True, mapped=True) == 0xF


def test_a_gpu_that_two_drivers_list_appears_once_and_twins_twice():
    own, mesa, apple = radeon(), radeon(driver="MESA_RADV"), DEVICES["Apple"]
    assert discovery.ranked([apple, own, mesa, apple]) == [mesa, apple, apple]


def test_a_translation_layer_is_dropped_for_the_gpu_beneath_it_and_otherwise_ranks_last():
    own = replace(radeon(deviceLUIDValid=1, deviceLUID=[1] * 8), memory_types=made_up.CARVED_OUT, kind="integrated")
    same, other = (radeon(f"{n} D3D12", "MESA_DOZEN", deviceLUIDValid=1, deviceLUID=[n] * 8) for n in (1, 2))
    assert discovery.ranked([same, other, own]) == [own, other]


def test_an_integrated_gpu_goes_on_in_the_hosts_heap_when_its_own_is_full():
    adapter, own = (
        made_up.adapter("Radeon 780M", 0x1002, "AMD_PROPRIETARY", (32, 64), made_up.CARVED_OUT),
        made_up.WINDOW,
    )
    assert adapter.budget == own.budget + made_up.HOST.budget
    for size, heap in [(own.budget, own), (own.budget + 1, made_up.HOST)]:
        wanted = dict.fromkeys(adapter.heaps, size)
        assert adapter.memory_types[memory_type(adapter, 0xF, local=True, mapped=False, wanted=wanted)][1] == heap


@pytest.mark.no_device
def test_an_odd_device_is_left_out_with_a_warning(pretend, monkeypatch, command_line):
    listing, damages = vk.listing, iter([{"memory_types": ((0x6, made_up.HOST),)}, {"properties": {}}, {}])
    monkeypatch.setattr(
        vk, "listing", lambda name, *rest: list(listing(name, *rest)) * (1 + 2 * (name == "EnumeratePhysicalDevices"))
    )
    pretend(lambda x: replace(x, **next(damages)))
    with pytest.warns(RuntimeWarning, match="is left out") as warnings:
        assert len(json.loads(command_line("devices", "--json").stdout)) == 1
    assert len(warnings) == 2 and "no device-local memory" in str(warnings[0].message)


@pytest.mark.parametrize(("system", "stamps"), [("14.7.1", False), ("15.0", True), ("26.1", True)])
def test_moltenvks_timestamps_are_trusted_only_from_macos_15(system, stamps, monkeypatch):
    monkeypatch.setattr("platform.mac_ver", lambda: (system, ("", "", ""), "arm64"))
    assert vendors.times_each_command(DEVICES["Apple"]) == stamps


def test_on_macos_the_loader_is_looked_for_where_homebrew_and_the_sdk_put_it(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setenv("VULKAN_SDK", "/kit")
    assert {f"{prefix}/lib/libvulkan.1.dylib" for prefix in ("/opt/homebrew", "/usr/local", "/kit")} < {
        *vk.loader_paths()
    }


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
            offset, size = arguments[2].offset, arguments[2].size
            real, cached = (vk.ffi.cast("char*", start) + offset for start in mappings[arguments[2].memory])
            assert offset % 64 == size % 64 == 0 and offset + size <= sizes[arguments[2].memory]
            vk.ffi.memmove(*((real, cached) if name.startswith("Flush") else (cached, real)), size)
        return result

    monkeypatch.setattr(vk, "call", with_a_cache)
    pretend(lambda x: replace(x, memory_types=tuple((flags & ~0x4, size) for flags, size in x.memory_types)))
    with lahar.Runner(GRAPH, "vulkan") as runner:
        for x in (normal(5, 32), normal(5, 32, seed=1)):
            assert_close(runner.run({"x": x})["y"], x @ MATRIX)
            assert_close(runner.download(runner.upload(x)), x)


def test_the_drivers_budget_is_the_default_limit(pretend):
    pretend(lambda x: replace(x, kind="discrete", memory_types=((0xF, Heap(0, 1 << 30, 1 << 20)),)))
    with lahar.Runner(scaling(), "vulkan") as runner, pytest.raises(lahar.OutOfMemoryError, match="is 1,048,576"):
        runner.run({"x": normal(1000, 1000)})


def test_the_limit_on_allocations_is_kept(pretend):
    pretend(lambda x: replace(x, properties={**x.properties, "maxMemoryAllocationCount": 5}))
    with lahar.Runner(scaling(), "vulkan") as runner:
        tensors = [runner.empty((17 << 20,)) for _ in range(5)]  # Each is too large to share an allocation.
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
        plan, segments = runner.plan(shapes := {"x": (4096, 4096)}), segments_of(runner, shapes)
    assert dispatches <= plan.dispatches <= len(segments) <= dispatches + 1


def test_serial_work_is_cut_into_submissions_for_the_watchdog(monkeypatch):
    """All the updates may have one index, and one lane then applies them all."""
    monkeypatch.setenv("LAHAR_TARGET", "discrete")
    shapes = {"x": (16,), "places": (1 << 20,), "updates": (1 << 20,)}
    graph = graph_of(
        lambda b, x, places, updates: b.ScatterElements(x, b.Cast(places, to=6), updates, reduction="add"), **shapes
    )
    with lahar.Runner(graph, "vulkan") as runner:
        segments = segments_of(runner, shapes)
    waves = [sum(hasattr(x, "kernel") and "scatter" in x.kernel.name for x in each.commands) for each in segments]
    assert 0 < 4 * max(waves) <= sum(waves)
