"""Blocks of memory: one allocation each, under one buffer."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from lahar.graphs.errors import DeviceError, OutOfMemoryError
from lahar.graphs.primitives import Array, DType
from lahar.workers import vk
from lahar.workers.adapter import Adapter
from lahar.workers.device import Device


@dataclass(eq=False)
class Block:
    size: int
    staging: bool
    buffer: vk.Handle = None
    address: int = 0
    mapped: Array | None = None
    incoherent: Any = None
    """The range to flush and invalidate, where the host's caches and the device do not keep each other informed."""
    owner: ExitStack = field(default_factory=ExitStack)

    def array(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """A view that must not outlive the block."""
        assert self.mapped is not None
        return np.ndarray(shape, dtype, self.mapped, offset)

    def free(self) -> None:
        self.mapped = None
        self.owner.close()


def allocate(device: Device, size: int, staging: bool) -> Block:
    """Device-local memory, or with `staging`, host memory that the device can copy to and from."""
    target, families = device.target, list(device.adapter.queue_families)
    usage = vk.BUFFER_USAGE_TRANSFER_SRC_BIT | vk.BUFFER_USAGE_TRANSFER_DST_BIT
    if not staging:
        usage |= vk.BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT
    addressed, mapped = target.uniform_pointers and not staging, staging or not target.staged
    if len(device.allocations) >= (most := device.adapter.properties["maxMemoryAllocationCount"]):
        raise OutOfMemoryError(f"{device.adapter.name} allows {most:,} allocations, one for each tensor. Close some.")
    with ExitStack() as owner:
        buffer = device.create(
            owner,
            "Buffer",
            size=size,
            usage=usage | vk.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT * addressed,
            sharingMode=vk.SHARING_MODE_CONCURRENT if len(families) > 1 else vk.SHARING_MODE_EXCLUSIVE,
            queueFamilyIndexCount=len(families),
            pQueueFamilyIndices=vk.array("uint32_t", families),
        )
        needs = vk.output("GetBufferMemoryRequirements", "VkMemoryRequirements", device.handle, buffer)
        kind = memory_type(device.adapter, needs.memoryTypeBits, local=not staging, mapped=mapped)
        info = vk.struct(
            "MemoryAllocateInfo",
            pNext=vk.struct("MemoryAllocateFlagsInfo", flags=vk.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT * addressed),
            allocationSize=needs.size,
            memoryTypeIndex=kind,
        )
        memory = vk.output("AllocateMemory", "VkDeviceMemory", device.handle, info, vk.ffi.NULL)
        owner.callback(vk.call, "FreeMemory", device.handle, memory, vk.ffi.NULL)
        device.allocations.add(memory)
        owner.callback(device.allocations.remove, memory)
        vk.call("BindBufferMemory", device.handle, buffer, memory, 0)
        block = Block(size, staging, buffer)
        if mapped:
            pointer = vk.output("MapMemory", "void*", device.handle, memory, 0, vk.WHOLE_SIZE, 0)
            block.mapped = np.frombuffer(vk.ffi.buffer(pointer, size), np.uint8)
            if not device.adapter.memory_types[kind][0] & vk.MEMORY_PROPERTY_HOST_COHERENT_BIT:
                # A block has one user at a time, and the whole of an allocation is always a whole number of atoms.
                block.incoherent = vk.struct("MappedMemoryRange", memory=memory, size=vk.WHOLE_SIZE)
        if addressed:
            asked = vk.struct("BufferDeviceAddressInfo", buffer=buffer)
            block.address = vk.call("GetBufferDeviceAddress", device.handle, asked)
        block.owner = owner.pop_all()
    return block


def memory_type(adapter: Adapter, allowed: int, *, local: bool, mapped: bool) -> int:
    """Kernels use mapped memory only if it is coherent. Staging need not be, and had better be cached."""
    coherent, cached = vk.MEMORY_PROPERTY_HOST_COHERENT_BIT, vk.MEMORY_PROPERTY_HOST_CACHED_BIT
    required = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT * local | vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT * mapped
    required |= coherent * (local and mapped)
    # Reading uncached memory is many times slower. Mappable memory on a card is scarce, and slower still to read.
    candidates = [
        (mapped and not flags & cached, mapped and not flags & coherent, (flags & ~required).bit_count(), -heap, index)
        for index, (flags, heap) in enumerate(adapter.memory_types)
        if allowed >> index & 1
        and flags & required == required
        and flags < vk.MEMORY_PROPERTY_LAZILY_ALLOCATED_BIT  # From there on, each needs a feature.
    ]
    if not candidates:
        raise DeviceError(f"{adapter.name} has no memory type with the properties {required:#x}")
    return min(candidates)[-1]


def synchronize(device: Device, blocks: Iterable[Block], how: Literal["Flush", "Invalidate"]) -> None:
    """Flushing shows the device what the host wrote, and invalidating shows the host what the device did."""
    for block in blocks:
        if block.incoherent:
            vk.call(f"{how}MappedMemoryRanges", device.handle, 1, block.incoherent)
