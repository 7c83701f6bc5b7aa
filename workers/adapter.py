"""What a driver says of one physical device, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lahar.graphs.target import Target
from lahar.workers import vk

KINDS = ("other", "integrated", "discrete", "virtual", "software")
"""In the order of VkPhysicalDeviceType."""

FEATURES = {
    "Vulkan11Features": None,
    "Vulkan12Features": None,
    "SubgroupSizeControlFeatures": "VK_EXT_subgroup_size_control",
    "CooperativeMatrixFeaturesKHR": "VK_KHR_cooperative_matrix",
}
"""Each VkPhysicalDevice… struct, and the extension that it needs."""

_PROPERTIES = {
    "Vulkan11Properties": None,
    "Vulkan12Properties": None,
    "SubgroupSizeControlProperties": "VK_EXT_subgroup_size_control",
    "PCIBusInfoPropertiesEXT": "VK_EXT_pci_bus_info",
    "ShaderSMBuiltinsPropertiesNV": "VK_NV_shader_sm_builtins",
    "ShaderCorePropertiesAMD": "VK_AMD_shader_core_properties",
}


@dataclass(frozen=True)
class Adapter:
    """Its handle lasts as long as the instance that listed it."""

    handle: vk.Handle
    name: str
    kind: str
    driver: str
    uuid: str
    pci: str
    memory_bytes: int
    budget: int
    """How much of that it is safe to take. More may spill to the host's memory, fail, or lose the device."""
    queue_families: dict[int, int]
    """The number of queues in each family that computes."""
    memory_types: tuple[tuple[int, int], ...]
    """The property flags of each, and the size of its heap."""
    extensions: frozenset[str] = field(repr=False)
    features: frozenset[str] = field(repr=False)
    properties: Mapping[str, Any] = field(repr=False)
    """Its limits too, all under Vulkan's names."""
    matrices: tuple[tuple[int, int, int], ...]
    """The shapes of its cooperative products of half floats with float32 sums."""
    index: int = 0
    target: Target = field(default_factory=Target)


def describe(instance: vk.Handle, handle: vk.Handle) -> Adapter:
    listed = vk.listing("EnumerateDeviceExtensionProperties", "VkExtensionProperties", handle, vk.ffi.NULL)
    extensions = frozenset(vk.text(extension.extensionName) for extension in listed)
    has = _ask(handle, "Features2", FEATURES, extensions)
    properties = _ask(handle, "Properties2", _PROPERTIES, extensions)
    memory = _ask(handle, "MemoryProperties2", {"MemoryBudgetPropertiesEXT": "VK_EXT_memory_budget"}, extensions)
    heaps, types = memory["memoryHeaps"], memory["memoryTypes"][: memory["memoryTypeCount"]]
    local = [entry["heapIndex"] for entry in types if entry["propertyFlags"] & vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT]
    largest = max(local, key=lambda heap: heaps[heap]["size"])
    budget = heaps[largest]["size"] * 0.8
    if "heapBudget" in memory:  # It allows for other processes. The driver needs a little for commands and kernels.
        budget = (memory["heapBudget"][largest] - memory["heapUsage"][largest]) * 0.95
    families = vk.listing("GetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", handle)
    address = "{pciDomain:04x}:{pciBus:02x}:{pciDevice:02x}.{pciFunction:x}"
    return Adapter(
        handle=handle,
        name=properties["deviceName"],
        kind=KINDS[properties["deviceType"]],
        driver=f"{properties['driverName']} {properties['driverInfo']}".strip(),
        uuid=bytes(properties["deviceUUID"]).hex(),
        pci=address.format_map(properties) if "pciBus" in properties else "",
        memory_bytes=heaps[largest]["size"],
        budget=max(int(budget), 1),
        queue_families={i: f.queueCount for i, f in enumerate(families) if f.queueFlags & vk.QUEUE_COMPUTE_BIT},
        memory_types=tuple((entry["propertyFlags"], heaps[entry["heapIndex"]]["size"]) for entry in types),
        extensions=extensions,
        features=frozenset(name for name, offered in has.items() if offered),
        properties=properties,
        matrices=_matrices(instance, handle) if has.get("cooperativeMatrix") else (),
    )


def _ask(handle: vk.Handle, query: str, links: Mapping[str, str | None], extensions: frozenset[str]) -> dict[str, Any]:
    """The fields of a struct, and of those chained to it."""
    chain = [vk.ffi.NULL]
    for name in [*(name for name, needed in links.items() if needed in (None, *extensions)), query]:
        chain.append(vk.struct(f"PhysicalDevice{name}", pNext=chain[-1]))
    vk.call(f"GetPhysicalDevice{query}", handle, chain[-1])
    return {name: value for link in chain[1:] for name, value in vk.plain(link[0]).items()}


def _matrices(instance: vk.Handle, handle: vk.Handle) -> tuple[tuple[int, int, int], ...]:
    name = "GetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    vk.find(instance, name)
    half, full = vk.COMPONENT_TYPE_FLOAT16_KHR, vk.COMPONENT_TYPE_FLOAT32_KHR
    return tuple(
        (x.MSize, x.NSize, x.KSize)
        for x in vk.listing(name, "VkCooperativeMatrixPropertiesKHR", handle)
        if (x.AType, x.BType, x.CType, x.ResultType, x.scope) == (half, half, full, full, vk.SCOPE_SUBGROUP_KHR)
    )
