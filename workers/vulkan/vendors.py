"""Derives the compiler's target from what a driver reports, and from the faults that it is known to have."""

import platform
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lahar.graphs.ir.target import Target
from lahar.workers.vulkan import vk
from lahar.workers.vulkan.adapter import Adapter

AMD, APPLE, ARM, INTEL, QUALCOMM = 0x1002, 0x106B, 0x13B5, 0x8086, 0x5143

WIDTHS = {
    "int8": "storageBuffer8BitAccess",
    "float16": "storageBuffer16BitAccess",
    "int64": "shaderInt64",
    "float64": "shaderFloat64",
}
MATRIX_FEATURES = {"cooperativeMatrix", "shaderFloat16", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"}

_LARGEST_ALLOCATION = (1 << 31) - (1 << 16)  # Kernels index with signed 32-bit integers.


def _vendor(adapter: Adapter) -> int:
    """Returns the PCI vendor id. Apple's GPUs are on no PCI bus, so on Linux they report Mesa's own number."""
    properties = adapter.properties
    return APPLE if properties["driverID"] == vk.DRIVER_ID_MESA_AGXV else int(properties["vendorID"])


def _is_gcn(adapter: Adapter) -> bool:
    """Whether it is a Radeon from before RDNA, which brought subgroups of 32."""
    return _vendor(adapter) == AMD and adapter.properties.get("minSubgroupSize", 64) == 64


def _is_from_rdna3(adapter: Adapter) -> bool:
    """Whether a Radeon is RDNA3 or later, which brought a dot product of signed with unsigned bytes.

    A name proves nothing: many are "Radeon Graphics".
    """
    mixed = adapter.properties.get("integerDotProduct4x8BitPackedMixedSignednessAccelerated")
    return bool(mixed) and not _is_gcn(adapter)


def _faults(adapter: Adapter) -> Iterator[dict[str, Any]]:
    """Yields a change to the target for each of this driver's known faults and weaknesses.

    Other faults are avoided on every device: tanh never sees a large argument, only 32-bit values are shuffled, every
    access is clamped, and devices are destroyed before the process ends.
    """
    vendor, driver = _vendor(adapter), adapter.properties["driverID"]
    if driver == vk.DRIVER_ID_MESA_LLVMPIPE:
        yield {"loop_iterations": 65535}
    if driver == vk.DRIVER_ID_MESA_LLVMPIPE and adapter.properties["subgroupSize"] != 8:  # They crash the process.
        yield {"matrices": None}
    if driver == vk.DRIVER_ID_GOOGLE_SWIFTSHADER:
        yield {"packs_nonfinite": False}
    if driver == vk.DRIVER_ID_MOLTENVK:  # Many marked buffers fail to compile, and marked arithmetic is slow.
        yield {"marks_read_only": False, "marks_exact": False}
    if driver == vk.DRIVER_ID_MOLTENVK and vendor == AMD:  # Shuffles give wrong values.
        yield {"subgroup": 1, "matrices": None}
    if driver == vk.DRIVER_ID_MESA_TURNIP:  # Large kernels crash if they require full subgroups.
        yield {"subgroup": 1, "matrices": None}
    if vendor == AMD and driver != vk.DRIVER_ID_MESA_RADV and not _is_from_rdna3(adapter):
        yield {"matrices": None}  # They are offered, but slow.
    if driver == vk.DRIVER_ID_AMD_PROPRIETARY:  # The one on Windows. Its tiles of 128 × 128 are slow.
        yield {"tile_area": 128 * 64}
    if _is_gcn(adapter) and _cores(adapter) < 32:  # A submission of the usual size can outlast the watchdog.
        yield {"core_speed": Target.core_speed / 4}
    if vendor == INTEL and adapter.properties.get("minSubgroupSize", 8) < 16:  # The same, before Xe2.
        yield {"matrices": None}
    if driver == vk.DRIVER_ID_NVIDIA_PROPRIETARY and adapter.properties.get("shaderWarpsPerSM", 32) == 32:  # Turing.
        yield {"attends_in_matrices": False}
    if vendor in (APPLE, QUALCOMM):
        yield {"accumulators": 32}
    if vendor in (ARM, INTEL):  # A lane of Mali's has 64 registers in all, and so has Intel's in a subgroup of 16.
        yield {"accumulators": 16}


def target_of(adapter: Adapter) -> Target:
    """Returns the target that the driver's limits and features allow, less what its known faults rule out."""
    properties, subgroup = adapter.properties, _subgroup(adapter)
    software = adapter.kind == "software" and subgroup > 1
    mesa = int(version[1]) if (version := re.search(r"llvmpipe Mesa (\d+)", adapter.driver)) else 0
    unified = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT | vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
    unified |= vk.MEMORY_PROPERTY_HOST_CACHED_BIT
    shapes = [shape for shape in adapter.matrices if set(shape) <= {8, 16}]
    cooperates = (
        subgroup > 1 and adapter.features >= MATRIX_FEATURES and properties["maxComputeSharedMemorySize"] >= 32768
    )
    atom = properties.get("nonCoherentAtomSize", 1)  # Blocks that share an allocation are flushed apart.
    vector = 8 * max(subgroup * software, 8)  # A tensor's last vector is stored whole, and may be of 64-bit elements.
    target = Target(
        family="software" if software else "gpu",
        identity=f"{adapter.name}, {adapter.driver}, {properties['driverVersion']}",
        widths=tuple(width for width, feature in WIDTHS.items() if feature in adapter.features),
        staged=adapter.kind == "discrete" or not any(flags & unified == unified for flags, _ in adapter.memory_types),
        allocation_bytes=min(properties["maxMemoryAllocationSize"] >> 16 << 16, _LARGEST_ALLOCATION),
        binding_bytes=1 << min(properties["maxStorageBufferRange"], _LARGEST_ALLOCATION).bit_length() - 1,
        alignment=max(
            properties["minStorageBufferOffsetAlignment"], properties["minTexelBufferOffsetAlignment"], atom, vector
        ),
        bindings=min(properties["maxPerStageDescriptorStorageBuffers"], 24),
        push_words=min(properties["maxPushConstantsSize"] // 4, 64),
        groups=min(properties["maxComputeWorkGroupCount"][0], Target.groups),
        lanes=min(properties["maxComputeWorkGroupInvocations"], properties["maxComputeWorkGroupSize"][0]),
        shared_bytes=properties["maxComputeSharedMemorySize"],
        cores=_cores(adapter),
        subgroup=subgroup,
        matrices=max(shapes, default=None) if cooperates else None,
        dot_products="shaderIntegerDotProduct" in adapter.features
        and bool(properties["integerDotProduct4x8BitPackedSignedAccelerated"] or software),
        preserves_nan=bool(properties["shaderSignedZeroInfNanPreserveFloat32"]),
        preserves_fp16_denormals=bool(properties["shaderDenormPreserveFloat16"])
        and properties["denormBehaviorIndependence"] == vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL,
        joins_words=not (software and subgroup == 16),
        unrolls=adapter.kind != "software",
        texels=software and 16 * properties["maxTexelBufferElements"] >= properties["maxStorageBufferRange"],
        uniform_pointers=software and mesa >= 26,
    )
    for cure in _faults(adapter):
        target = replace(target, **cure)
    return target


def times_each_command(adapter: Adapter) -> bool:
    """Whether timestamps are of use. Before macOS 15, MoltenVK writes all of a submission's at its end."""
    if adapter.properties["driverID"] != vk.DRIVER_ID_MOLTENVK:
        return True
    return int(platform.mac_ver()[0].partition(".")[0] or 0) >= 15


def is_lavapipe(adapter: Adapter) -> bool:
    """Whether the driver is lavapipe, which has threads of its own and compiles a kernel only when it first runs."""
    return bool(adapter.properties["driverID"] == vk.DRIVER_ID_MESA_LLVMPIPE)


def can_require_subgroups(adapter: Adapter) -> bool:
    stages = adapter.properties.get("requiredSubgroupSizeStages", 0)
    return "subgroupSizeControl" in adapter.features and bool(stages & vk.SHADER_STAGE_COMPUTE_BIT)


def _subgroup(adapter: Adapter) -> int:
    """Returns the subgroup size for kernels. It is 1 unless the size is certain and subgroups can be made full."""
    properties = adapter.properties
    shuffles = properties["subgroupSupportedOperations"] & vk.SUBGROUP_FEATURE_SHUFFLE_BIT
    if "computeFullSubgroups" not in adapter.features or not shuffles:
        return 1
    least, most = properties["minSubgroupSize"], properties["maxSubgroupSize"]
    # Intel's registers belong to a subgroup, so the smallest leaves each lane the most.
    size: int = min(max(8 if _vendor(adapter) == INTEL else 32, least), most)
    if can_require_subgroups(adapter):
        return size if size <= 64 and size * properties["maxComputeWorkgroupSubgroups"] >= 128 else 1
    # Before SPIR-V 1.6, full subgroups are of the size that is reported. Only Apple's own GPUs are trusted with that.
    return size if size == properties["subgroupSize"] <= 64 and (least == most or _vendor(adapter) == APPLE) else 1


def _cores(adapter: Adapter) -> int:
    """Returns the GPU's number of cores, which only NVIDIA and AMD report, or else a guess.

    A guess that is too high would make submissions long enough to set off a phone's watchdog.
    """
    properties = adapter.properties
    units = properties.get("shaderEngineCount", 0) * properties.get("shaderArraysPerEngineCount", 0)
    told: int = properties.get("shaderSMCount") or units * properties.get("computeUnitsPerShaderArray", 0)
    laptop = adapter.kind == "software" or _vendor(adapter) in (AMD, APPLE, INTEL)
    return told or (32 if adapter.kind == "discrete" else Target.cores if laptop else 2)
