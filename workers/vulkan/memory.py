"""Allocates Vulkan memory, and keeps the host's view of it in step with the device's."""

import mmap
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from lahar.graphs.errors import DeviceError, OutOfMemoryError
from lahar.workers.backend import Allocation, Block
from lahar.workers.vulkan import vk
from lahar.workers.vulkan.adapter import Adapter, Heap
from lahar.workers.vulkan.device import Device

HUGE_PAGE = 2 << 20


@dataclass(eq=False)
class VulkanAllocation(Allocation):
    """One VkDeviceMemory, with one VkBuffer over all of it."""

    buffer: vk.Handle
    memory: vk.Handle
    coherent: bool
    """False where the host's caches and the device do not keep each other informed."""
    address: int
    owner: ExitStack

    def free(self) -> None:
        self.mapped = None
        self.owner.close()


def allocation_of(block: Block) -> VulkanAllocation:
    assert isinstance(block.allocation, VulkanAllocation)
    return block.allocation


def allocate(device: Device, size: int, staging: bool) -> VulkanAllocation:
    """Allocates device-local memory or, with `staging`, host memory that the device can copy to and from."""
    usage = vk.BUFFER_USAGE_TRANSFER_SRC_BIT | vk.BUFFER_USAGE_TRANSFER_DST_BIT
    if not staging:
        usage |= vk.BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT
        usage |= vk.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT * device.target.uniform_pointers
    mapped = staging or not device.target.staged
    choose = partial(memory_type, device.adapter, local=not staging, mapped=mapped, wanted=device.heap_usage_with(size))
    return _allocate(device, size, usage, choose, staging=staging, mapped=mapped)


def allocate_table(device: Device, size: int) -> VulkanAllocation:
    """Allocates memory for size tables, which the host only writes and every dispatch reads."""
    usage = vk.BUFFER_USAGE_UNIFORM_BUFFER_BIT | vk.BUFFER_USAGE_INDIRECT_BUFFER_BIT
    return _allocate(device, size, usage, partial(table_memory_type, device.adapter), staging=False, mapped=True)


def _allocate(
    device: Device, size: int, usage: int, choose_type: Callable[[int], int], *, staging: bool, mapped: bool
) -> VulkanAllocation:
    """Creates a buffer, allocates and binds its memory, and maps it or takes its address as `usage` asks."""
    addressed = bool(usage & vk.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT)
    if len(device.allocations) >= (most := device.adapter.properties["maxMemoryAllocationCount"]):
        raise OutOfMemoryError(f"{device.adapter.name} allows {most:,} allocations. Close some models or tensors.")
    imported = device.adapter.takes_host_pages and size >= HUGE_PAGE
    with ExitStack() as owner:
        buffer = _create_buffer(device, owner, size, usage, imported=imported)
        needs = vk.output("GetBufferMemoryRequirements", "VkMemoryRequirements", device.handle, buffer)
        margin = device.target.margin
        total, allowed, pages = needs.size + 2 * margin, needs.memoryTypeBits, vk.ffi.NULL
        if imported:
            total += -total % device.adapter.properties["minImportedHostPointerAlignment"]
            pages, allowed = _host_pages(device, owner, total, allowed)
        kind, wanted = choose_type(allowed), vk.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT * addressed
        info = vk.struct(
            "MemoryAllocateInfo",
            pNext=vk.struct("MemoryAllocateFlagsInfo", pNext=pages, flags=wanted),
            allocationSize=total,
            memoryTypeIndex=kind,
        )
        memory = vk.output("AllocateMemory", "VkDeviceMemory", device.handle, info, vk.ffi.NULL)
        owner.callback(vk.call, "FreeMemory", device.handle, memory, vk.ffi.NULL)
        flags, heap = device.adapter.memory_types[kind]
        device.allocations[memory] = heap, needs.size
        owner.callback(device.allocations.pop, memory)
        vk.call("BindBufferMemory", device.handle, buffer, memory, margin)
        contents, coherent, address = None, True, 0
        if mapped:
            pointer = vk.output("MapMemory", "void*", device.handle, memory, 0, vk.WHOLE_SIZE, 0)
            contents = np.frombuffer(vk.ffi.buffer(pointer, margin + size), np.uint8, offset=margin)
            coherent = bool(flags & vk.MEMORY_PROPERTY_HOST_COHERENT_BIT)
        if addressed:
            asked = vk.struct("BufferDeviceAddressInfo", buffer=buffer)
            address = vk.call("GetBufferDeviceAddress", device.handle, asked)
        return VulkanAllocation(size, staging, contents, buffer, memory, coherent, address, owner.pop_all())


def _create_buffer(device: Device, owner: ExitStack, size: int, usage: int, *, imported: bool) -> vk.Handle:
    """Creates a buffer that all the device's queues may use. An `imported` one is for memory from `_host_pages`."""
    host = vk.EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
    return device.create(
        owner,
        "Buffer",
        pNext=vk.struct("ExternalMemoryBufferCreateInfo", handleTypes=host) if imported else vk.ffi.NULL,
        size=size,
        usage=usage,
        sharingMode=vk.SHARING_MODE_CONCURRENT if len(device.families) > 1 else vk.SHARING_MODE_EXCLUSIVE,
        queueFamilyIndexCount=len(device.families),
        pQueueFamilyIndices=vk.array("uint32_t", device.families),
    )


def _host_pages(device: Device, owner: ExitStack, size: int, allowed: int) -> tuple[vk.Handle, int]:
    """Maps huge pages for a software driver to import. Returns their link for pNext, and the types that may have them.

    Lavapipe's own memory is a shared file, whose first touch costs a fault for every 4 KiB. That is ten times slower.
    """
    try:
        pages = owner.enter_context(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    except OSError as error:
        raise OutOfMemoryError(f"the host has no room for {size:,} bytes: {error}. Try a lower memory_limit.") from None
    with suppress(OSError):  # Linux may have been built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    address = vk.ffi.cast("void*", np.frombuffer(pages, np.uint8).ctypes.data)
    kind, reported = vk.EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT, vk.struct("MemoryHostPointerPropertiesEXT")
    vk.call("GetMemoryHostPointerPropertiesEXT", device.handle, kind, address, reported)
    link = vk.struct("ImportMemoryHostPointerInfoEXT", handleType=kind, pHostPointer=address)
    return link, allowed & reported.memoryTypeBits


def memory_type(adapter: Adapter, allowed: int, *, local: bool, mapped: bool, wanted: Mapping[Heap, int] = {}) -> int:
    """Returns the best memory type among the bits of `allowed`.

    Kernels use mapped memory only if it is coherent. Staging need not be coherent, and had better be cached. `wanted`
    says how full each heap would be if it were chosen. An integrated GPU goes on in the next heap when one is full.
    """
    coherent, cached = vk.MEMORY_PROPERTY_HOST_COHERENT_BIT, vk.MEMORY_PROPERTY_HOST_CACHED_BIT
    required = vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT * mapped | coherent * (local and mapped)
    preferred, overflows = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT * local, adapter.kind == "integrated"
    required |= 0 if overflows else preferred

    def drawbacks(flags: int, heap: Heap) -> tuple[int, ...]:
        """Reading uncached memory is many times slower. Mappable memory on a card is scarce, and slower still."""
        excess = max(wanted.get(heap, 0) - heap.budget, 0) if overflows else 0
        slow = mapped and not flags & cached, mapped and not flags & coherent
        return excess, *slow, preferred & ~flags, (flags & ~required & ~preferred).bit_count(), -heap.size

    candidates = [
        (drawbacks(flags, heap), index)
        for index, (flags, heap) in enumerate(adapter.memory_types)
        if allowed >> index & 1
        and flags & required == required
        and flags < vk.MEMORY_PROPERTY_LAZILY_ALLOCATED_BIT  # From there on, each needs a feature.
    ]
    if not candidates:
        raise DeviceError(f"{adapter.name} has no memory type with the properties {required:#x}")
    return min(candidates)[-1]


def table_memory_type(adapter: Adapter, allowed: int) -> int:
    """Returns a type in the card's own memory if the host can write to it, and otherwise one in the host's."""
    with suppress(DeviceError):
        return memory_type(adapter, allowed, local=True, mapped=True)
    return memory_type(adapter, allowed, local=False, mapped=True)


def synchronize(device: Device, blocks: Iterable[Block], how: Literal["Flush", "Invalidate"]) -> None:
    """Flushing shows the device what the host wrote, and invalidating shows the host what the device did.

    Blocks begin and end on `nonCoherentAtomSize`, so this never touches a neighbour that another run is using.
    """
    for block in blocks:
        if not (allocation := allocation_of(block)).coherent:
            offset = device.target.margin + block.offset
            extent = vk.struct("MappedMemoryRange", memory=allocation.memory, offset=offset, size=block.size)
            vk.call(f"{how}MappedMemoryRanges", device.handle, 1, extent)
