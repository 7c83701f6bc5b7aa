"""Records segments into command buffers, once, for replay at any sizes of their bucket."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from lahar.graphs.ir.sizes import Sizes
from lahar.shaders.kernel import Access, Kernel
from lahar.workers.backend import Block
from lahar.workers.commands import BlockName, Dispatch, Region, Segment, Transfer
from lahar.workers.vulkan import vk
from lahar.workers.vulkan.device import Device
from lahar.workers.vulkan.memory import VulkanAllocation, allocation_of
from lahar.workers.vulkan.pipelines import Pipeline, Pipelines, descriptor_types
from lahar.workers.vulkan.size_table import SizeTable, TableMemory
from lahar.workers.vulkan.timestamps import TimestampQueries


@dataclass(frozen=True, eq=False)
class Recording:
    """The command buffers of some segments, for one set of blocks.

    It has command pools of its own, so it can be made in any thread while the workers go on submitting.
    """

    buffers: tuple[Any, ...]
    """For each segment, a C array with a command buffer for each copy."""
    table: SizeTable
    stamps: tuple[TimestampQueries, ...]
    """The timestamp queries of each segment, if the recording is timed."""
    owner: ExitStack

    def filled(self, sizes: Sequence[Sizes]) -> list[Any]:
        """Writes each of `sizes` to one copy's table, and returns each segment's command buffers for those copies."""
        for copy, own in enumerate(sizes):
            self.table.fill(own, copy)
        return [buffers[0 : len(sizes)] for buffers in self.buffers]


def record(
    device: Device,
    pipelines: Pipelines,
    tables: TableMemory,
    segments: Sequence[Segment],
    blocks: Mapping[BlockName, Block],
    families: Sequence[int],
    copies: int = 1,
    *,
    timed: bool = False,
) -> Recording:
    """Records segments on these blocks. `families` has the queue family of each of the run's queues.

    Several `copies` serve the iterations of a loop. Each has sizes of its own, and waits for the one before it.
    """
    with ExitStack() as owner:
        recorder = _Recorder(device, pipelines, tables, blocks, owner, segments, copies)
        pools = {family: device.create(owner, "CommandPool", queueFamilyIndex=family) for family in set(families)}
        stamps = tuple(TimestampQueries(device, owner, segment) for segment in segments if timed)
        buffers = tuple(recorder.record(x, pools[families[x.queue]], own) for x, own in zip_longest(segments, stamps))
        return Recording(buffers, recorder.table, stamps, owner.pop_all())


class _Recorder:
    """Writes the command buffers of one recording, with the descriptor sets and views that they need."""

    def __init__(
        self,
        device: Device,
        pipelines: Pipelines,
        tables: TableMemory,
        blocks: Mapping[BlockName, Block],
        owner: ExitStack,
        segments: Sequence[Segment],
        copies: int,
    ) -> None:
        self._device, self._blocks, self._owner, self._copies = device, blocks, owner, copies
        self._views: dict[Region, Any] = {}
        dispatches = [x for segment in segments for x in segment.commands if isinstance(x, Dispatch)]
        kernels = [dispatch.kernel for dispatch in dispatches]
        self._pipelines: dict[Kernel, Pipeline] = pipelines.borrow(owner, dict.fromkeys(kernels))
        self._types = {kernel: descriptor_types(kernel) for kernel in self._pipelines}
        described = [kernel for kernel in kernels if self._types[kernel]] * copies
        self._sets = iter(self._allocate_sets(described) if described else ())
        self.table = SizeTable(tables, owner, dispatches, copies)

        writes = vk.ACCESS_SHADER_WRITE_BIT | vk.ACCESS_TRANSFER_WRITE_BIT
        reads = vk.ACCESS_SHADER_READ_BIT | vk.ACCESS_TRANSFER_READ_BIT
        self._stages = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.PIPELINE_STAGE_TRANSFER_BIT
        self._between = vk.struct("MemoryBarrier", srcAccessMask=writes, dstAccessMask=reads | writes)
        self._to_host = vk.struct("MemoryBarrier", srcAccessMask=writes, dstAccessMask=vk.ACCESS_HOST_READ_BIT)

    def record(self, segment: Segment, pool: vk.Handle, stamps: TimestampQueries | None) -> Any:
        info = vk.struct("CommandBufferAllocateInfo", commandPool=pool, commandBufferCount=self._copies)
        vk.call(
            "AllocateCommandBuffers", self._device.handle, info, buffers := vk.array("VkCommandBuffer", self._copies)
        )
        for copy, buffer in enumerate(buffers):
            self._record(buffer, segment, copy, stamps)
        return buffers

    def _record(self, buffer: vk.Handle, segment: Segment, copy: int, stamps: TimestampQueries | None) -> None:
        vk.call("BeginCommandBuffer", buffer, vk.struct("CommandBufferBeginInfo"))
        if copy:
            self._barrier(buffer, self._stages, self._between)
        for number, command in enumerate(segment.commands):
            if stamps:
                stamps.write(buffer, number)
            if stamps or number in segment.barriers:  # Commands that overlapped would share their time.
                self._barrier(buffer, self._stages, self._between)
            if isinstance(command, Dispatch):
                self._dispatch(buffer, command, copy)
            else:
                assert isinstance(command, Transfer)
                self._transfer(buffer, command)
        if stamps:
            stamps.write(buffer, len(segment.commands))
        # Waiting on a semaphore does not by itself make the device's writes visible to the host.
        self._barrier(buffer, vk.PIPELINE_STAGE_HOST_BIT, self._to_host)
        vk.call("EndCommandBuffer", buffer)

    def _barrier(self, buffer: vk.Handle, waiting_stages: int, barrier: Any) -> None:
        null = vk.ffi.NULL
        vk.call("CmdPipelineBarrier", buffer, self._stages, waiting_stages, 0, 1, barrier, 0, null, 0, null)

    def _transfer(self, buffer: vk.Handle, transfer: Transfer) -> None:
        (source, start, size), (destination, offset, room) = map(self._locate, transfer)
        copy = vk.struct("BufferCopy", srcOffset=start, dstOffset=offset, size=min(size, room))
        vk.call("CmdCopyBuffer", buffer, source.buffer, destination.buffer, 1, copy)

    def _locate(self, region: Region) -> tuple[VulkanAllocation, int, int]:
        """Returns the allocation that holds a region, and the region's offset and size there."""
        block = self._blocks[region.block]
        return allocation_of(block), block.offset + region.offset, min(region.size, block.size - region.offset)

    def _dispatch(self, buffer: vk.Handle, dispatch: Dispatch, copy: int) -> None:
        """Records one dispatch: its pipeline, descriptors and push constants, and then the launch."""
        pipeline, compute = self._pipelines[dispatch.kernel], vk.PIPELINE_BIND_POINT_COMPUTE
        words, described = list(dispatch.constants), []
        if dispatch.sizes:
            described.append(
                ("pBufferInfo", vk.ffi.new("VkDescriptorBufferInfo*", self.table.sizes_of(dispatch, copy)))
            )
        for slot, region in zip(dispatch.kernel.slots, dispatch.bindings, strict=True):
            allocation, offset, size = self._locate(region)
            if slot.access is Access.ADDRESS:
                words[slot.word + 1], words[slot.word] = divmod(allocation.address + offset, 1 << 32)
            elif slot.access is Access.TEXELS:
                described.append(("pTexelBufferView", self._view(region)))
            else:
                described.append(
                    ("pBufferInfo", vk.ffi.new("VkDescriptorBufferInfo*", (allocation.buffer, offset, size)))
                )
        vk.call("CmdBindPipeline", buffer, compute, pipeline.handle)
        if described:
            descriptors = self._write_set(dispatch.kernel, described)
            vk.call("CmdBindDescriptorSets", buffer, compute, pipeline.layout, 0, 1, [descriptors], 0, vk.ffi.NULL)
        if words:
            pushed = vk.ffi.new("uint32_t[]", words)
            vk.call("CmdPushConstants", buffer, pipeline.layout, vk.SHADER_STAGE_COMPUTE_BIT, 0, 4 * len(words), pushed)
        if dispatch.limits:
            vk.call("CmdDispatchIndirect", buffer, *self.table.count_of(dispatch, copy))
        else:
            vk.call("CmdDispatch", buffer, dispatch.groups, *dispatch.planes)

    def _write_set(self, kernel: Kernel, described: Sequence[tuple[str, Any]]) -> vk.Handle:
        """Fills the next descriptor set. For each binding, `described` has a field of VkWriteDescriptorSet."""
        descriptors = next(self._sets)
        common = {"sType": vk.STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, "dstSet": descriptors, "descriptorCount": 1}
        writes = [
            {**common, "dstBinding": number, "descriptorType": kind, field: pointer}
            for (number, kind), (field, pointer) in zip(self._types[kernel].items(), described, strict=True)
        ]
        vk.call("UpdateDescriptorSets", self._device.handle, len(writes), writes, 0, vk.ffi.NULL)
        return descriptors

    def _view(self, region: Region) -> Any:
        """Returns a texel buffer view of a region, which all the recording's dispatches share."""
        if region not in self._views:
            allocation, offset, size = self._locate(region)
            room, target = allocation.size - offset, self._device.target
            # Mesa 22 compiles a kernel anew for a view whose length is a multiple of 64 KiB, or under 256 bytes.
            if not (target.uniform_pointers or size & 0xFF00) and size + 256 <= min(room, target.binding_bytes):
                size += 256
            view = self._device.create(
                self._owner,
                "BufferView",
                buffer=allocation.buffer,
                format=vk.FORMAT_R32G32B32A32_SFLOAT,
                offset=offset,
                range=size,
            )
            self._views[region] = vk.ffi.new("VkBufferView*", view)
        return self._views[region]

    def _allocate_sets(self, kernels: Sequence[Kernel]) -> Any:
        """Allocates a descriptor set for each of these dispatches' kernels, from a pool of just that size."""
        sizes = list(Counter(kind for kernel in kernels for kind in self._types[kernel].values()).items())
        pool = self._device.create(
            self._owner,
            "DescriptorPool",
            maxSets=len(kernels),
            poolSizeCount=len(sizes),
            pPoolSizes=vk.array("VkDescriptorPoolSize", sizes),
        )
        layouts = vk.array("VkDescriptorSetLayout", [self._pipelines[kernel].set_layout for kernel in kernels])
        info = vk.struct(
            "DescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=len(kernels), pSetLayouts=layouts
        )
        sets = vk.array("VkDescriptorSet", len(kernels))
        vk.call("AllocateDescriptorSets", self._device.handle, info, sets)
        return sets
