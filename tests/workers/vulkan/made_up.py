"""Devices with made-up properties, for the drivers that cannot run here."""

from dataclasses import replace

from lahar.workers.vulkan import vk
from lahar.workers.vulkan.adapter import Adapter, Heap
from lahar.workers.vulkan.vendors import MATRIX_FEATURES, WIDTHS, target_of

GIB = 1 << 30
HOST, VIDEO, WINDOW = Heap(0, 32 * GIB, 16 * GIB), Heap(1, 12 * GIB, 6 * GIB), Heap(2, GIB // 4, 243 << 20)
CARD = ((0x0, HOST), (0x1, VIDEO), (0x6, HOST), (0xE, HOST), (0x7, WINDOW), (0xC7, WINDOW))
UNIFIED, PHONE = ((0x1, HOST), (0xF, HOST)), ((0x7, HOST), (0xB, HOST), (0x11, HOST))
CARVED_OUT = ((0x1, WINDOW), (0x6, HOST), (0x7, WINDOW), (0xE, HOST))
RDNA3 = {"integerDotProduct4x8BitPackedMixedSignednessAccelerated": 1}


def adapter(name, vendor, driver, subgroups, memory, matrices=(), lacking=(), **properties):
    features = {*WIDTHS.values(), "computeFullSubgroups", "subgroupSizeControl", *(MATRIX_FEATURES if matrices else ())}
    said = {
        "vendorID": vendor,
        "driverID": getattr(vk, f"DRIVER_ID_{driver}"),
        "driverVersion": 1,
        "deviceLUIDValid": 0,
        "subgroupSize": subgroups[1],
        "minSubgroupSize": subgroups[0],
        "maxSubgroupSize": subgroups[1],
        "maxComputeWorkgroupSubgroups": 16,
        "requiredSubgroupSizeStages": vk.SHADER_STAGE_COMPUTE_BIT * (subgroups[0] < subgroups[1]),
        "subgroupSupportedOperations": 0xFF,
        "maxMemoryAllocationSize": 2 * GIB,
        "maxStorageBufferRange": 2 * GIB,
        "maxTexelBufferElements": 65536,
        "minStorageBufferOffsetAlignment": 16,
        "minTexelBufferOffsetAlignment": 16,
        "maxPerStageDescriptorStorageBuffers": 31,
        "maxPushConstantsSize": 128,
        "maxComputeWorkGroupCount": [65535] * 3,
        "maxComputeWorkGroupSize": [1024] * 3,
        "maxComputeWorkGroupInvocations": 1024,
        "maxComputeSharedMemorySize": 32768,
        "shaderSignedZeroInfNanPreserveFloat32": 1,
        "shaderDenormPreserveFloat16": 1,
        "denormBehaviorIndependence": vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL,
    }
    made = Adapter(
        handle=None,
        name=name,
        kind="discrete" if memory is CARD else "integrated",
        driver=driver,
        uuid=name.encode().hex()[:32],
        pci="",
        queue_families={0: 1},
        memory_types=memory,
        extensions=frozenset(),
        features=frozenset(features.difference(lacking)),
        properties=said | properties,
        matrices=tuple(matrices),
    )
    return replace(made, target=target_of(made))


def devices():
    rtx, units = [(16, 8, 8), (16, 8, 16), (16, 16, 16)], {"shaderEngineCount": 3, "shaderArraysPerEngineCount": 2}
    units["computeUnitsPerShaderArray"], no_doubles = 10, ["shaderFloat64"]
    return {
        "NVIDIA": adapter(
            "RTX 4070", 0x10DE, "NVIDIA_PROPRIETARY", (32, 32), CARD, rtx, shaderSMCount=46, shaderWarpsPerSM=48
        ),
        "AMD": adapter("Radeon RX 7800 XT", 0x1002, "AMD_PROPRIETARY", (32, 64), CARD, rtx[2:], **units, **RDNA3),
        "Intel": adapter("Arc B580", 0x8086, "INTEL_OPEN_SOURCE_MESA", (16, 32), CARD, [(8, 16, 16)]),
        "Apple": adapter(
            "Apple M2", 0x106B, "MOLTENVK", (4, 32), UNIFIED, lacking=no_doubles, requiredSubgroupSizeStages=0
        ),
        "Mali": adapter("Mali-G610", 0x13B5, "ARM_PROPRIETARY", (16, 16), PHONE, lacking=no_doubles),
        "Adreno": adapter("Adreno 740", 0x5143, "QUALCOMM_PROPRIETARY", (64, 128), PHONE, lacking=no_doubles),
    }
