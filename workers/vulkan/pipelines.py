"""Compute pipelines: each kernel is compiled once, and kept while it is recorded somewhere or recently used."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from lahar.graphs.cache import disk
from lahar.graphs.errors import LaharError
from lahar.graphs.ir.target import MIB
from lahar.graphs.threads import for_each
from lahar.shaders.kernel import SIZES_BINDING, Access, Kernel
from lahar.workers.vulkan import statistics, vk
from lahar.workers.vulkan.device import Device
from lahar.workers.vulkan.vendors import can_require_subgroups

IDLE_PIPELINES = 256
"""How many pipelines that no recording uses are kept. The least recently used is destroyed first."""

CACHE_BYTES = 64 * MIB
"""A VkPipelineCache only grows, so one that passes this size is saved as empty."""


def cores() -> int:
    """Returns how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def descriptor_types(kernel: Kernel) -> dict[int, int]:
    """The type of each of a kernel's bindings, by number: its sizes, if it has any, and then its tensors."""
    types = {Access.BUFFER: vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, Access.TEXELS: vk.DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER}
    sizes = {SIZES_BINDING: vk.DESCRIPTOR_TYPE_UNIFORM_BUFFER} if kernel.sizes else {}
    return sizes | {number: types[access] for number, access in enumerate(kernel.descriptors, kernel.first_binding)}


@dataclass(eq=False)
class Pipeline:
    """A VkPipeline and its layouts. `handle` is None until it is compiled, and `users` is its reference count."""

    handle: vk.Handle = None
    layout: vk.Handle = None
    set_layout: vk.Handle = None
    users: int = 0
    compiling: threading.Lock = field(default_factory=threading.Lock)
    owner: ExitStack = field(default_factory=ExitStack)


class Pipelines:
    """A device's pipelines, keyed by their SPIR-V, and the driver's VkPipelineCache, which is saved to disk.

    Any thread may use it. Compiling one kernel blocks only the threads that want the same one.
    """

    def __init__(self, device: Device, owner: ExitStack, most_idle: int | None = None) -> None:
        self._device, self._most_idle, properties = device, most_idle, device.adapter.properties
        # Drivers have crashed on a cache that another driver wrote, so its key has all that tells them apart.
        self._key = repr([device.target.identity, properties["deviceID"], properties["pipelineCacheUUID"], sys.maxsize])
        self._saved = disk.read("pipelines", self._key) or b""
        contents = vk.ffi.from_buffer(self._saved)
        self._cache = device.create(owner, "PipelineCache", initialDataSize=len(contents), pInitialData=contents)
        owner.callback(self._close)
        self._lock = threading.Lock()
        self._pipelines: dict[bytes, Pipeline] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()

    def __contains__(self, kernel: Kernel) -> bool:
        """Whether the kernel's pipeline has been made."""
        return bool((pipeline := self._pipelines.get(kernel.spirv)) and pipeline.handle is not None)

    def borrow(self, borrower: ExitStack, kernels: Iterable[Kernel]) -> dict[Kernel, Pipeline]:
        """Returns each kernel's pipeline, which stays alive until `borrower` closes. New ones compile in parallel."""
        borrowed = {}
        with self._lock:
            for kernel in kernels:
                pipeline = self._pipelines.get(kernel.spirv) or self._pipelines.setdefault(kernel.spirv, Pipeline())
                pipeline.users += 1
                self._idle.pop(kernel.spirv, None)
                borrowed[kernel] = pipeline
        borrower.callback(self._release, list(borrowed))
        new = {pipeline: kernel for kernel, pipeline in borrowed.items() if pipeline.handle is None}
        longest_first = sorted(new, key=lambda pipeline: -len(new[pipeline].spirv))
        for_each(lambda pipeline: self._compile_once(pipeline, new[pipeline]), longest_first, min(len(new), cores()))
        return borrowed

    def statistics(self, kernels: Iterable[Kernel]) -> dict[Kernel, dict[str, float]]:
        """Compiles the kernels and returns the driver's statistics for each, if the driver reports any."""
        if not statistics.is_reported(self._device):
            return {}
        with ExitStack() as borrower:
            borrowed = self.borrow(borrower, kernels)
            return {kernel: statistics.statistics(self._device, x.handle) for kernel, x in borrowed.items()}

    def _close(self) -> None:
        """Destroys every pipeline, and saves the driver's cache if its size has changed."""
        while self._pipelines:
            self._pipelines.popitem()[1].owner.close()
        with suppress(LaharError):
            size, arguments = vk.array("size_t", 1), (self._device.handle, self._cache)
            vk.call("GetPipelineCacheData", *arguments, size, vk.ffi.NULL)
            if size[0] != len(self._saved):
                vk.call("GetPipelineCacheData", *arguments, size, data := vk.array("char", size[0]))
                disk.keep("pipelines", self._key, vk.ffi.unpack(data, size[0] if size[0] <= CACHE_BYTES else 0))

    def _release(self, kernels: list[Kernel]) -> None:
        with self._lock:
            for kernel in kernels:
                self._pipelines[kernel.spirv].users -= 1
                if not self._pipelines[kernel.spirv].users:
                    self._idle[kernel.spirv] = None
            while len(self._idle) > (self._most_idle or IDLE_PIPELINES):
                self._pipelines.pop(self._idle.popitem(last=False)[0]).owner.close()

    def _compile_once(self, pipeline: Pipeline, kernel: Kernel) -> None:
        with pipeline.compiling:
            if pipeline.handle is None:
                self._compile(pipeline, kernel)

    def _create_layouts(self, owner: ExitStack, kernel: Kernel) -> tuple[vk.Handle, vk.Handle]:
        """Returns the layout of a kernel's descriptor set, and that of its pipeline."""
        device, stage = self._device, vk.SHADER_STAGE_COMPUTE_BIT
        bindings = [
            {"binding": number, "descriptorType": kind, "descriptorCount": 1, "stageFlags": stage}
            for number, kind in descriptor_types(kernel).items()
        ]
        set_layout = device.create(
            owner,
            "DescriptorSetLayout",
            bindingCount=len(bindings),
            pBindings=vk.array("VkDescriptorSetLayoutBinding", bindings),
        )
        layout = device.create(
            owner,
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=vk.array("VkDescriptorSetLayout", [set_layout]),
            pushConstantRangeCount=1,
            pPushConstantRanges=vk.struct("PushConstantRange", stageFlags=stage, size=4 * device.target.push_words),
        )
        return set_layout, layout

    def _compile(self, pipeline: Pipeline, kernel: Kernel) -> None:
        device = self._device
        with ExitStack() as owner, ExitStack() as temporary:
            pipeline.set_layout, pipeline.layout = self._create_layouts(owner, kernel)
            code = vk.ffi.from_buffer("uint32_t[]", kernel.spirv)
            module = device.create(temporary, "ShaderModule", codeSize=len(kernel.spirv), pCode=code)
            size = vk.struct("PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=kernel.subgroup)
            entry = vk.struct(
                "PipelineShaderStageCreateInfo",
                pNext=size if kernel.subgroup and can_require_subgroups(device.adapter) else vk.ffi.NULL,
                flags=vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if kernel.subgroup else 0,
                stage=vk.SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName=vk.array("char", kernel.entry.encode()),
            )
            flags = vk.PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR * statistics.is_reported(device)
            info = vk.struct("ComputePipelineCreateInfo", flags=flags, stage=entry[0], layout=pipeline.layout)
            null = vk.ffi.NULL
            pipeline.handle = vk.output(
                "CreateComputePipelines", "VkPipeline", device.handle, self._cache, 1, info, null
            )
            owner.callback(vk.call, "DestroyPipeline", device.handle, pipeline.handle, null)
            pipeline.owner = owner.pop_all()
