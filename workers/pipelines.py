"""Compute pipelines: each kernel is compiled once, and kept while it is recorded somewhere or recently used."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from lahar.graphs.errors import LaharError
from lahar.graphs.target import MIB
from lahar.shaders import disk
from lahar.shaders.kernel import Access, Kernel
from lahar.workers import vk
from lahar.workers.device import Device
from lahar.workers.vendors import can_require_subgroups

IDLE_PIPELINES = 256
CACHE_BYTES = 64 * MIB
"""The driver's cache only grows, so past this it starts again."""


def descriptor_type(access: Access) -> int:
    return int(
        vk.DESCRIPTOR_TYPE_STORAGE_BUFFER if access is Access.BUFFER else vk.DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER
    )


@dataclass(eq=False)
class Pipeline:
    handle: vk.Handle = None
    layout: vk.Handle = None
    set_layout: vk.Handle = None
    users: int = 0
    compiling: threading.Lock = field(default_factory=threading.Lock)
    owner: ExitStack = field(default_factory=ExitStack)


class Pipelines:
    """Safe in any thread. Compiling one kernel holds up only those who want the same one."""

    def __init__(self, device: Device, owner: ExitStack) -> None:
        self._device, said = device, device.adapter.properties
        # Drivers have crashed on a cache that another wrote, so all that tells them apart is in its key.
        self._key = repr([device.target.identity, said["deviceID"], said["pipelineCacheUUID"], sys.maxsize])
        self._saved = disk.read("pipelines", self._key) or b""
        contents = vk.ffi.from_buffer(self._saved)
        self._cache = device.create(owner, "PipelineCache", initialDataSize=len(contents), pInitialData=contents)
        owner.callback(self._close)
        self._lock = threading.Lock()
        self._pipelines: dict[bytes, Pipeline] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()

    def borrow(self, borrower: ExitStack, kernels: Iterable[Kernel]) -> dict[Kernel, Pipeline]:
        """Those that are new are compiled side by side."""
        borrowed = {}
        with self._lock:
            for kernel in kernels:
                pipeline = self._pipelines.get(kernel.spirv) or self._pipelines.setdefault(kernel.spirv, Pipeline())
                pipeline.users += 1
                self._idle.pop(kernel.spirv, None)
                borrowed[kernel] = pipeline
        borrower.callback(self._give_back, list(borrowed))
        if new := {pipeline: kernel for kernel, pipeline in borrowed.items() if pipeline.handle is None}:
            self._compile_ahead(list(new.items()))
        for pipeline, kernel in new.items():  # What failed there is raised here.
            self._compile_once(pipeline, kernel)
        return borrowed

    def _compile_ahead(self, work: list[tuple[Pipeline, Kernel]]) -> None:
        """An executor would refuse work once the main thread has returned, though other threads may still run."""
        pending = iter(work)

        def take_turns() -> None:
            with suppress(LaharError):
                for pipeline, kernel in pending:
                    self._compile_once(pipeline, kernel)

        threads = [threading.Thread(target=take_turns) for _ in work[: os.cpu_count()]]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _close(self) -> None:
        while self._pipelines:
            self._pipelines.popitem()[1].owner.close()
        with suppress(LaharError):
            size, ask = vk.array("size_t", 1), (self._device.handle, self._cache)
            vk.call("GetPipelineCacheData", *ask, size, vk.ffi.NULL)
            if size[0] != len(self._saved):
                vk.call("GetPipelineCacheData", *ask, size, data := vk.array("char", size[0]))
                disk.keep("pipelines", self._key, vk.ffi.unpack(data, size[0] if size[0] <= CACHE_BYTES else 0))

    def _give_back(self, kernels: list[Kernel]) -> None:
        with self._lock:
            for kernel in kernels:
                self._pipelines[kernel.spirv].users -= 1
                if not self._pipelines[kernel.spirv].users:
                    self._idle[kernel.spirv] = None
            while len(self._idle) > IDLE_PIPELINES:
                self._pipelines.pop(self._idle.popitem(last=False)[0]).owner.close()

    def _compile_once(self, pipeline: Pipeline, kernel: Kernel) -> None:
        with pipeline.compiling:
            if pipeline.handle is None:
                self._compile(pipeline, kernel)

    def _compile(self, pipeline: Pipeline, kernel: Kernel) -> None:
        device, stage = self._device, vk.SHADER_STAGE_COMPUTE_BIT
        bindings = [
            {"binding": number, "descriptorType": descriptor_type(access), "descriptorCount": 1, "stageFlags": stage}
            for number, access in enumerate(kernel.descriptors)
        ]
        with ExitStack() as owner, ExitStack() as passing:
            pipeline.set_layout = device.create(
                owner,
                "DescriptorSetLayout",
                bindingCount=len(bindings),
                pBindings=vk.array("VkDescriptorSetLayoutBinding", bindings),
            )
            pipeline.layout = device.create(
                owner,
                "PipelineLayout",
                setLayoutCount=1,
                pSetLayouts=vk.array("VkDescriptorSetLayout", [pipeline.set_layout]),
                pushConstantRangeCount=1,
                pPushConstantRanges=vk.struct("PushConstantRange", stageFlags=stage, size=4 * device.target.push_words),
            )
            code = vk.ffi.from_buffer("uint32_t[]", kernel.spirv)
            module = device.create(passing, "ShaderModule", codeSize=len(kernel.spirv), pCode=code)
            size = vk.struct("PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=kernel.subgroup)
            entry = vk.struct(
                "PipelineShaderStageCreateInfo",
                pNext=size if kernel.subgroup and can_require_subgroups(device.adapter) else vk.ffi.NULL,
                flags=vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if kernel.subgroup else 0,
                stage=stage,
                module=module,
                pName=vk.array("char", b"main"),
            )
            info = vk.struct("ComputePipelineCreateInfo", stage=entry[0], layout=pipeline.layout)
            null = vk.ffi.NULL
            pipeline.handle = vk.output(
                "CreateComputePipelines", "VkPipeline", device.handle, self._cache, 1, info, null
            )
            owner.callback(vk.call, "DestroyPipeline", device.handle, pipeline.handle, null)
            pipeline.owner = owner.pop_all()
