"""What a driver's compiler says of a pipeline, through VK_KHR_pipeline_executable_properties."""

from collections.abc import Mapping

from lahar.workers.vulkan import vk
from lahar.workers.vulkan.device import Device

SPILLS = "Spilled VGPRs", "Spills to memory", "STP Count", "Spills", "Spill Count", "scratchMemUsageInBytes"
"""What RADV, NVK, Turnip, Mesa's drivers for Apple and Intel, and AMD's own driver call their counts of spills."""


def is_reported(device: Device) -> bool:
    return "pipelineExecutableInfo" in device.adapter.features


def statistics(device: Device, pipeline: vk.Handle) -> dict[str, float]:
    """Returns a pipeline's statistics under the driver's own names. It must have been created to capture them."""
    name = "GetPipelineExecutableStatisticsKHR"
    vk.find(device.instance, name)
    info = vk.struct("PipelineExecutableInfoKHR", pipeline=pipeline)
    listed = vk.listing(name, "VkPipelineExecutableStatisticKHR", device.handle, info)
    return {vk.text(x.name): getattr(x.value, ("b32", "i64", "u64", "f64")[x.format]) for x in listed}


def spills(reported: Mapping[str, float]) -> int:
    """How much of a kernel's registers went to memory, in the driver's own unit."""
    return int(sum(reported.get(name, 0) for name in SPILLS))
