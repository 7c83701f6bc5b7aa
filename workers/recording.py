"""Records segments into command buffers, once, for replay."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from lahar.shaders.kernel import Access, Kernel
from lahar.workers import vk
from lahar.workers.device import Device
from lahar.workers.memory import Block
from lahar.workers.pipelines import Pipeline, Pipelines, descriptor_type
from lahar.workers.segments import BlockName, Dispatch, Region, Segment, Transfer
from lahar.workers.timestamps import Stamps


@dataclass(frozen=True, eq=False)
class Recording:
    """It has command pools of its own, so it can be made in any thread while the workers go on submitting."""

    buffers: tuple[vk.Handle, ...]
    """One for each segment."""
    stamps: tuple[Stamps, ...]
    """One for each segment, if it is timed."""
    owner: ExitStack


def record(
    device: Device,
    pipelines: Pipelines,
    segments: Sequence[Segment],
    blocks: Mapping[BlockName, Block],
    families: Sequence[int],
    *,
    timed: bool = False,
) -> Recording:
    """`families` gives the queue family of each of the run's queues."""
    with ExitStack() as owner:
        recorder = _Recorder(device, pipelines, blocks, owner, segments)
        pools = {family: device.create(owner, "CommandPool", queueFamilyIndex=family) for family in set(families)}
        stamps = tuple(Stamps(device, owner, segment) for segment in segments if timed)
        buffers = tuple(recorder.record(x, pools[families[x.queue]], own) for x, own in zip_longest(segments, stamps))
        return Recording(buffers, stamps, owner.pop_all())


class _Recorder:
    def __init__(
        self,
        device: Device,
        pipelines: Pipelines,
        blocks: Mapping[BlockName, Block],
        owner: ExitStack,
        segments: Sequence[Segment],
    ) -> None:
        self._device, self._blocks, self._owner = device, blocks, owner
        self._views: dict[Region, Any] = {}
        kernels = [c.kernel for segment in segments for c in segment.commands if isinstance(c, Dispatch)]
        self._pipelines: dict[Kernel, Pipeline] = pipelines.borrow(owner, dict.fromkeys(kernels))
        described = [kernel for kernel in kernels if kernel.descriptors]
        self._sets = iter(self._allocate_sets(described) if described else ())

        writes = vk.ACCESS_SHADER_WRITE_BIT | vk.ACCESS_TRANSFER_WRITE_BIT
        reads = vk.ACCESS_SHADER_READ_BIT | vk.ACCESS_TRANSFER_READ_BIT
        self._stages = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.PIPELINE_STAGE_TRANSFER_BIT
        self._between = vk.struct("MemoryBarrier", srcAccessMask=writes, dstAccessMask=reads | writes)
        self._to_host = vk.struct("MemoryBarrier", srcAccessMask=writes, dstAccessMask=vk.ACCESS_HOST_READ_BIT)

    def record(self, segment: Segment, pool: vk.Handle, stamps: Stamps | None) -> vk.Handle:
        info = vk.struct("CommandBufferAllocateInfo", commandPool=pool, commandBufferCount=1)
        buffer = vk.output("AllocateCommandBuffers", "VkCommandBuffer", self._device.handle, info)
        vk.call("BeginCommandBuffer", buffer, vk.struct("CommandBufferBeginInfo"))
        for number, command in enumerate(segment.commands):
            if stamps:
                stamps.write(buffer, number)
            if stamps or number in segment.barriers:  # Commands that overlapped would share their time.
                self._barrier(buffer, self._stages, self._between)
            if isinstance(command, Dispatch):
                self._dispatch(buffer, command)
            else:
                assert isinstance(command, Transfer)
                self._transfer(buffer, command)
        if stamps:
            stamps.write(buffer, len(segment.commands))
        # Waiting on a semaphore does not by itself make the device's writes visible to the host.
        self._barrier(buffer, vk.PIPELINE_STAGE_HOST_BIT, self._to_host)
        vk.call("EndCommandBuffer", buffer)
        return buffer

    def _barrier(self, buffer: vk.Handle, waiting_stages: int, barrier: Any) -> None:
        null = vk.ffi.NULL
        vk.call("CmdPipelineBarrier", buffer, self._stages, waiting_stages, 0, 1, barrier, 0, null, 0, null)

    def _transfer(self, buffer: vk.Handle, transfer: Transfer) -> None:
        source, destination = transfer
        copy = vk.struct("BufferCopy", srcOffset=source.offset, dstOffset=destination.offset, size=source.size)
        vk.call("CmdCopyBuffer", buffer, *(self._blocks[region.block].buffer for region in transfer), 1, copy)

    def _dispatch(self, buffer: vk.Handle, dispatch: Dispatch) -> None:
        pipeline, descriptors = self._pipelines[dispatch.kernel], None
        words = [constant & 0xFFFFFFFF for constant in dispatch.constants]
        writes: list[dict[str, Any]] = []
        for slot, region in zip(dispatch.kernel.slots, dispatch.bindings, strict=True):
            block = self._blocks[region.block]
            if slot.access is Access.ADDRESS:
                words[slot.word + 1], words[slot.word] = divmod(block.address + region.offset, 1 << 32)
                continue
            descriptors = descriptors or next(self._sets)
            write = {
                "sType": vk.STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                "dstSet": descriptors,
                "dstBinding": len(writes),
                "descriptorCount": 1,
                "descriptorType": descriptor_type(slot.access),
            }
            if slot.access is Access.TEXELS:
                write["pTexelBufferView"] = self._view(region)
            else:
                write["pBufferInfo"] = vk.ffi.new("VkDescriptorBufferInfo*", (block.buffer, region.offset, region.size))
            writes.append(write)
        compute, null = vk.PIPELINE_BIND_POINT_COMPUTE, vk.ffi.NULL
        vk.call("CmdBindPipeline", buffer, compute, pipeline.handle)
        if writes:
            vk.call("UpdateDescriptorSets", self._device.handle, len(writes), writes, 0, null)
            vk.call("CmdBindDescriptorSets", buffer, compute, pipeline.layout, 0, 1, [descriptors], 0, null)
        constants = vk.ffi.new("uint32_t[]", words)
        vk.call("CmdPushConstants", buffer, pipeline.layout, vk.SHADER_STAGE_COMPUTE_BIT, 0, 4 * len(words), constants)
        vk.call("CmdDispatch", buffer, dispatch.groups, 1, 1)

    def _view(self, region: Region) -> Any:
        if region not in self._views:
            view = self._device.create(
                self._owner,
                "BufferView",
                buffer=self._blocks[region.block].buffer,
                format=vk.FORMAT_R32G32B32A32_SFLOAT,
                offset=region.offset,
                range=region.size,
            )
            self._views[region] = vk.ffi.new("VkBufferView*", view)
        return self._views[region]

    def _allocate_sets(self, kernels: Sequence[Kernel]) -> Any:
        accesses = [access for kernel in kernels for access in kernel.descriptors]
        sizes = [(descriptor_type(access), accesses.count(access)) for access in set(accesses)]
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
