"""Finds the Vulkan devices, and describes each as plain data."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from lahar.graphs.errors import DeviceError, InputError
from lahar.graphs.target import Target
from lahar.workers import vk

KINDS = ("other", "integrated", "discrete", "virtual", "software")
"""In the order of VkPhysicalDeviceType."""

_BEST_FIRST = ("discrete", "integrated", "virtual", "other", "software")
_LARGEST_ALLOCATION = (1 << 31) - (1 << 16)  # Kernels index with signed 32-bit integers.

_DTYPE_FEATURES = {
    "shaderInt64": ("int64", "uint64"),
    "shaderFloat64": ("float64",),
    "storageBuffer16BitAccess": ("float16", "int16", "uint16"),
    "storageBuffer8BitAccess": ("bool", "int8", "uint8"),
}


@dataclass(frozen=True)
class Adapter:
    """A physical device that Lahar can use. Its handle lasts as long as the instance that listed it."""

    handle: vk.Handle
    index: int
    name: str
    kind: str
    driver: str
    memory_bytes: int
    queue_families: dict[int, int]
    """The number of queues in each family that computes."""
    memory_types: tuple[tuple[int, int], ...]
    """The property flags of each, and the size of its heap."""
    extensions: frozenset[str]
    target: Target


@contextmanager
def instance() -> Iterator[vk.Handle]:
    offered = vk.listing("EnumerateInstanceExtensionProperties", "VkExtensionProperties", vk.ffi.NULL)
    # The loader hides MoltenVK from an instance that does not ask for it.
    extensions = list({vk.text(e.extensionName) for e in offered} & {"VK_KHR_portability_enumeration"})
    info = vk.struct(
        "InstanceCreateInfo",
        flags=vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
        pApplicationInfo=vk.struct("ApplicationInfo", apiVersion=vk.API_VERSION_1_2),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=vk.strings(extensions),
    )
    try:
        handle = vk.output("CreateInstance", "VkInstance", info, vk.ffi.NULL)
    except DeviceError as error:
        raise DeviceError(f"no Vulkan driver could be started ({error}). {vk.HOW_TO_GET_A_DRIVER}") from None
    try:
        yield handle
    finally:
        vk.call("DestroyInstance", handle, vk.ffi.NULL)


def adapters(instance: vk.Handle) -> list[Adapter]:
    """The devices with Vulkan 1.2, best first."""
    found = [
        _describe(handle)
        for handle in vk.listing("EnumeratePhysicalDevices", "VkPhysicalDevice", instance)
        if vk.output("GetPhysicalDeviceProperties", "VkPhysicalDeviceProperties", handle).apiVersion
        >= vk.API_VERSION_1_2
    ]
    found.sort(key=lambda adapter: (_BEST_FIRST.index(adapter.kind), -adapter.memory_bytes))
    if not found:
        raise DeviceError(f"no device with Vulkan 1.2 was found. {vk.HOW_TO_GET_A_DRIVER}")
    return [replace(adapter, index=index) for index, adapter in enumerate(found)]


def choose(found: list[Adapter], wanted: str | int) -> Adapter:
    """The best device, the one with an index, or the best whose name contains `wanted`."""
    for adapter in found:
        named = isinstance(wanted, str) and wanted.lower() in adapter.name.lower()
        if named or wanted in ("auto", "vulkan", adapter.index):
            return adapter
    listed = ", ".join(f"{adapter.index} ({adapter.name})" for adapter in found)
    raise DeviceError(f"there is no device {wanted!r}. Choose 'auto', 'vulkan', 'host' or one of {listed}.")


def features(target: Target) -> Any:
    """The chain of features to enable, so that a device does what its target says."""
    on = {name: int(dtypes[0] in target.dtypes) for name, dtypes in _DTYPE_FEATURES.items()}
    return vk.struct(
        "PhysicalDeviceFeatures2",
        features={"shaderInt64": on["shaderInt64"], "shaderFloat64": on["shaderFloat64"]},
        pNext=vk.struct(
            "PhysicalDeviceVulkan11Features",
            storageBuffer16BitAccess=on["storageBuffer16BitAccess"],
            pNext=vk.struct(
                "PhysicalDeviceVulkan12Features",
                timelineSemaphore=1,
                storageBuffer8BitAccess=on["storageBuffer8BitAccess"],
                bufferDeviceAddress=target.uniform_pointers,
                shaderSubgroupExtendedTypes=target.uniform_pointers,  # Its reductions shuffle int64 too.
            ),
        ),
    )


def _describe(handle: vk.Handle) -> Adapter:
    v12 = vk.struct("PhysicalDeviceVulkan12Properties")
    v11 = vk.struct("PhysicalDeviceVulkan11Properties", pNext=v12)
    chain = vk.struct("PhysicalDeviceProperties2", pNext=v11)
    vk.call("GetPhysicalDeviceProperties2", handle, chain)
    limits, kind = chain.properties.limits, KINDS[chain.properties.deviceType]

    has12 = vk.struct("PhysicalDeviceVulkan12Features")
    has11 = vk.struct("PhysicalDeviceVulkan11Features", pNext=has12)
    has = vk.struct("PhysicalDeviceFeatures2", pNext=has11)
    vk.call("GetPhysicalDeviceFeatures2", handle, has)
    dtypes = Target.dtypes.union(
        *(
            names
            for feature, names in _DTYPE_FEATURES.items()
            if any(getattr(holder, feature, 0) for holder in (has.features, has11, has12))
        )
    )

    memory = vk.output("GetPhysicalDeviceMemoryProperties", "VkPhysicalDeviceMemoryProperties", handle)
    types = tuple(
        (entry.propertyFlags, memory.memoryHeaps[entry.heapIndex].size)
        for entry in memory.memoryTypes[0 : memory.memoryTypeCount]
    )
    shared = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT | vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
    shared |= vk.MEMORY_PROPERTY_HOST_CACHED_BIT
    families = vk.listing("GetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", handle)
    extensions = vk.listing("EnumerateDeviceExtensionProperties", "VkExtensionProperties", handle, vk.ffi.NULL)

    lavapipe = v12.driverID == vk.DRIVER_ID_MESA_LLVMPIPE
    mesa = int(version[1]) if (version := re.search(r"Mesa (\d+)", vk.text(v12.driverInfo))) else 0
    target = Target(
        family="software" if lavapipe else "gpu",
        dtypes=dtypes,
        staged=kind == "discrete" or not any(flags & shared == shared for flags, _ in types),
        allocation_bytes=min(v11.maxMemoryAllocationSize >> 16 << 16, _LARGEST_ALLOCATION),
        binding_bytes=1 << min(limits.maxStorageBufferRange, _LARGEST_ALLOCATION).bit_length() - 1,
        alignment=max(limits.minStorageBufferOffsetAlignment, limits.minTexelBufferOffsetAlignment, 64),
        bindings=min(limits.maxPerStageDescriptorStorageBuffers, 24),
        push_words=min(limits.maxPushConstantsSize // 4, 64),
        groups=min(limits.maxComputeWorkGroupCount[0], Target.groups),
        subgroup=v11.subgroupSize,
        preserves_nan=bool(v12.shaderSignedZeroInfNanPreserveFloat32),
        uniform_pointers=lavapipe and mesa >= 26,
        loop_iterations=65535 if lavapipe else None,
    )
    return Adapter(
        handle=handle,
        index=0,
        name=vk.text(chain.properties.deviceName),
        kind=kind,
        driver=f"{vk.text(v12.driverName)} {vk.text(v12.driverInfo)}",
        memory_bytes=max(size for flags, size in types if flags & vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT),
        queue_families={i: f.queueCount for i, f in enumerate(families) if f.queueFlags & vk.QUEUE_COMPUTE_BIT},
        memory_types=types,
        extensions=frozenset(vk.text(extension.extensionName) for extension in extensions),
        target=_stand_in(target),
    )


def _stand_in(target: Target) -> Target:
    """LAHAR_TARGET makes a device pass for another, to run the code that the other would."""
    match os.environ.get("LAHAR_TARGET", ""):
        case "":
            return target
        case "discrete":
            return replace(target, family="gpu", staged=True, uniform_pointers=False)
        case "minimal":
            return Target(loop_iterations=target.loop_iterations)
        case unknown:
            raise InputError(f"LAHAR_TARGET must be 'discrete' or 'minimal' but is {unknown!r}")
