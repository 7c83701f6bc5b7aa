"""Queries a physical device's properties, limits, features and memory, and holds them as plain data."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lahar.graphs.errors import DeviceError
from lahar.graphs.ir.target import Target
from lahar.workers.vulkan import vk

KINDS = ("other", "integrated", "discrete", "virtual", "software")
"""Lahar's name for each VkPhysicalDeviceType, indexed by its value."""

FEATURES = {
    "Vulkan11Features": None,
    "Vulkan12Features": None,
    "SubgroupSizeControlFeatures": "VK_EXT_subgroup_size_control",
    "CooperativeMatrixFeaturesKHR": "VK_KHR_cooperative_matrix",
    "ShaderIntegerDotProductFeatures": "VK_KHR_shader_integer_dot_product",
    "PipelineExecutablePropertiesFeaturesKHR": "VK_KHR_pipeline_executable_properties",
}
"""The VkPhysicalDevice… feature structs that Lahar uses, and the extension that each needs, if any."""

_PROPERTIES = {
    "Vulkan11Properties": None,
    "Vulkan12Properties": None,
    "SubgroupSizeControlProperties": "VK_EXT_subgroup_size_control",
    "ShaderIntegerDotProductProperties": "VK_KHR_shader_integer_dot_product",
    "ExternalMemoryHostPropertiesEXT": "VK_EXT_external_memory_host",
    "PCIBusInfoPropertiesEXT": "VK_EXT_pci_bus_info",
    "ShaderSMBuiltinsPropertiesNV": "VK_NV_shader_sm_builtins",
    "ShaderCorePropertiesAMD": "VK_AMD_shader_core_properties",
}


class Heap(NamedTuple):
    """One of a device's memory heaps."""

    number: int
    size: int
    budget: int
    """How many bytes it is safe to allocate. More may spill to the host's memory, fail, or lose the device."""


@dataclass(frozen=True)
class Adapter:
    """A physical device that has not been opened. Its handle is valid as long as the instance that listed it."""

    handle: vk.Handle
    name: str
    kind: str
    driver: str
    uuid: str
    pci: str
    queue_families: dict[int, int]
    """The number of queues in each family that supports compute, by the family's index, and the best first."""
    memory_types: tuple[tuple[int, Heap], ...]
    """The property flags of each memory type, and its heap."""
    extensions: frozenset[str] = field(repr=False)
    features: frozenset[str] = field(repr=False)
    properties: Mapping[str, Any] = field(repr=False)
    """Every property and limit in one flat mapping, under Vulkan's names."""
    matrices: tuple[tuple[int, int, int], ...]
    """The (M, N, K) of each cooperative matrix (tensor core) shape with fp16 inputs and fp32 accumulators."""
    takes_host_pages: bool = False
    """Whether Lahar maps the memory of large allocations itself, as memory.py explains."""
    index: int = 0
    target: Target = field(default_factory=Target)

    @property
    def heaps(self) -> set[Heap]:
        """The heaps for tensors. An integrated GPU's own heap may be tiny, and is the same RAM as the host's."""
        if self.kind == "integrated":
            return {heap for _, heap in self.memory_types}
        local = [heap for flags, heap in self.memory_types if flags & vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT]
        return set(sorted(local, key=lambda heap: heap.size)[-1:])

    @property
    def memory_bytes(self) -> int:
        return sum(heap.size for heap in self.heaps)

    @property
    def budget(self) -> int:
        return max(sum(heap.budget for heap in self.heaps), 1)

    def check_usable(self) -> None:
        if not self.queue_families:
            raise DeviceError(f"{self.name} has no compute queue")
        if not self.heaps:
            raise DeviceError(f"{self.name} has no device-local memory")


def describe(instance: vk.Handle, handle: vk.Handle) -> Adapter:
    """Queries the driver. `discovery.adapters` fills in the result's `index` and `target`."""
    listed = vk.listing("EnumerateDeviceExtensionProperties", "VkExtensionProperties", handle, vk.ffi.NULL)
    extensions = frozenset(vk.text(extension.extensionName) for extension in listed)
    features = _query(handle, "Features2", FEATURES, extensions)
    properties = _query(handle, "Properties2", _PROPERTIES, extensions)
    memory = _query(handle, "MemoryProperties2", {"MemoryBudgetPropertiesEXT": "VK_EXT_memory_budget"}, extensions)
    heaps = [_heap(memory, number) for number in range(memory["memoryHeapCount"])]
    types = memory["memoryTypes"][: memory["memoryTypeCount"]]
    address = "{pciDomain:04x}:{pciBus:02x}:{pciDevice:02x}.{pciFunction:x}"
    kind = dict(enumerate(KINDS)).get(properties["deviceType"], "other")
    return Adapter(
        handle=handle,
        name=properties["deviceName"],
        kind=kind,
        driver=f"{properties['driverName']} {properties['driverInfo']}".strip(),
        uuid=bytes(properties["deviceUUID"]).hex(),
        pci=address.format_map(properties) if "pciBus" in properties else "",
        queue_families=_queue_families(handle),
        memory_types=tuple((entry["propertyFlags"], heaps[entry["heapIndex"]]) for entry in types),
        extensions=extensions,
        features=frozenset(name for name, offered in features.items() if offered),
        properties=properties,
        matrices=_cooperative_shapes(instance, handle) if features.get("cooperativeMatrix") else (),
        takes_host_pages=kind == "software" and sys.platform == "linux" and _imports_host_memory(handle, extensions),
    )


def _queue_families(handle: vk.Handle) -> dict[int, int]:
    """Counts each compute family's queues. Graphics families come last, since the desktop waits for their queues."""
    families = vk.listing("GetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", handle)
    ranked = sorted(enumerate(families), key=lambda pair: pair[1].queueFlags & vk.QUEUE_GRAPHICS_BIT)
    return {index: family.queueCount for index, family in ranked if family.queueFlags & vk.QUEUE_COMPUTE_BIT}


def _imports_host_memory(handle: vk.Handle, extensions: frozenset[str]) -> bool:
    """Whether a buffer can use memory that the host allocated. SwiftShader has the extension, but not for buffers."""
    if "VK_EXT_external_memory_host" not in extensions:
        return False
    usage, kind = vk.BUFFER_USAGE_STORAGE_BUFFER_BIT, vk.EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
    asked = vk.struct("PhysicalDeviceExternalBufferInfo", usage=usage, handleType=kind)
    vk.call(
        "GetPhysicalDeviceExternalBufferProperties", handle, asked, reported := vk.struct("ExternalBufferProperties")
    )
    return bool(reported.externalMemoryProperties.externalMemoryFeatures & vk.EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT)


def _heap(memory: Mapping[str, Any], number: int) -> Heap:
    size = memory["memoryHeaps"][number]["size"]
    if "heapBudget" not in memory:
        return Heap(number, size, int(size * 0.8))
    # This allows for other processes. 5% is left for commands and pipelines.
    return Heap(number, size, int(max(memory["heapBudget"][number] - memory["heapUsage"][number], 0) * 0.95))


def _query(
    handle: vk.Handle, query: str, links: Mapping[str, str | None], extensions: frozenset[str]
) -> dict[str, Any]:
    """Calls vkGetPhysicalDevice<query>, and returns the fields of its struct and its pNext chain in one dict.

    The chain has each of `links` whose extension the device offers.
    """
    chain = [vk.ffi.NULL]
    for name in [*(name for name, needed in links.items() if needed in (None, *extensions)), query]:
        chain.append(vk.struct(f"PhysicalDevice{name}", pNext=chain[-1]))
    vk.call(f"GetPhysicalDevice{query}", handle, chain[-1])
    return {name: value for link in chain[1:] for name, value in vk.plain(link[0]).items()}


def _cooperative_shapes(instance: vk.Handle, handle: vk.Handle) -> tuple[tuple[int, int, int], ...]:
    name = "GetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    vk.find(instance, name)
    fp16, fp32 = vk.COMPONENT_TYPE_FLOAT16_KHR, vk.COMPONENT_TYPE_FLOAT32_KHR
    return tuple(
        (x.MSize, x.NSize, x.KSize)
        for x in vk.listing(name, "VkCooperativeMatrixPropertiesKHR", handle)
        if (x.AType, x.BType, x.CType, x.ResultType, x.scope) == (fp16, fp16, fp32, fp32, vk.SCOPE_SUBGROUP_KHR)
    )
