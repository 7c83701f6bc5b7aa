"""Blocks of memory: one allocation each, under one buffer."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from lahar.graphs.errors import DeviceError
from lahar.graphs.primitives import Array, DType
from lahar.workers import vk
from lahar.workers.device import Device


@dataclass(eq=False)
class Block:
    size: int
    staging: bool
    buffer: vk.Handle = None
    address: int = 0
    mapped: Array | None = None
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
        info = vk.struct(
            "MemoryAllocateInfo",
            pNext=vk.struct("MemoryAllocateFlagsInfo", flags=vk.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT * addressed),
            allocationSize=needs.size,
            memoryTypeIndex=_memory_type(device, needs.memoryTypeBits, local=not staging, mapped=mapped),
        )
        memory = vk.output("AllocateMemory", "VkDeviceMemory", device.handle, info, vk.ffi.NULL)
        owner.callback(vk.call, "FreeMemory", device.handle, memory, vk.ffi.NULL)
        vk.call("BindBufferMemory", device.handle, buffer, memory, 0)
        block = Block(size, staging, buffer)
        if mapped:
            pointer = vk.output("MapMemory", "void*", device.handle, memory, 0, vk.WHOLE_SIZE, 0)
            block.mapped = np.frombuffer(vk.ffi.buffer(pointer, size), np.uint8)
        if addressed:
            asked = vk.struct("BufferDeviceAddressInfo", buffer=buffer)
            block.address = vk.call("GetBufferDeviceAddress", device.handle, asked)
        block.owner = owner.pop_all()
    return block


def _memory_type(device: Device, allowed: int, *, local: bool, mapped: bool) -> int:
    """Vulkan guarantees a coherent type for every buffer, so nothing here needs flushing."""
    required = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT * local | vk.MEMORY_PROPERTY_HOST_COHERENT_BIT * mapped
    liked = vk.MEMORY_PROPERTY_HOST_CACHED_BIT * mapped  # Reading uncached memory is many times slower.
    candidates = [
        (flags & liked != liked, (flags & ~required).bit_count(), -heap, index)
        for index, (flags, heap) in enumerate(device.adapter.memory_types)
        if allowed >> index & 1 and flags & required == required
    ]
    if not candidates:
        raise DeviceError(f"{device.adapter.name} has no memory type with the properties {required:#x}")
    return min(candidates)[-1]
