"""onnxruntime's descriptions of devices and memory. To Lahar, all but the CPU mean the device that it runs on."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from lahar.graphs.errors import InputError
from lahar.ort._errors import InputTypeError
from lahar.ort._unsupported import NO_PROVIDERS, unsupported

__all__ = [
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "get_ep_devices",
]

PROVIDER = "CPUExecutionProvider"


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtDeviceVendorId(IntEnum):
    """PCI's numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


_DEVICE_TYPES = {"cpu": 0, "cuda": 1, "gpu": 1, "webgpu": 1, "fpga": 2, "cann": 3, "npu": 3, "dml": 4}
_VENDORS = {"cuda": OrtDeviceVendorId.NVIDIA, "dml": OrtDeviceVendorId.MICROSOFT, "cann": OrtDeviceVendorId.HUAWEI}


class OrtDevice:
    """Stands for both of onnxruntime's classes of this name: the native one, and the Python one that wraps it."""

    cpu, cuda, gpu, webgpu, fpga, cann, npu, dml = (staticmethod(n.__int__) for n in _DEVICE_TYPES.values())
    default_memory = staticmethod(OrtDeviceMemoryType.DEFAULT.__int__)

    def __init__(self, *parts: Any) -> None:
        """Takes a device type, a memory type, a vendor that may be left out, and a device id; or another OrtDevice."""
        self._parts: tuple[int, ...]
        match parts:
            case [OrtDevice() as other]:
                self._parts = other._parts
            case [int(kind), int(memory), int(device_id)]:
                self._parts = kind, memory, OrtDeviceVendorId.NONE, device_id
            case [int(), int(), int(), int()]:
                self._parts = parts
            case _:
                raise InputTypeError(f"an OrtDevice takes a device type, a memory type and an id, not {parts}")

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in _DEVICE_TYPES:
            raise InputError(f"there is no device type {ort_device_name!r}. The types are {list(_DEVICE_TYPES)}.")
        vendor = _VENDORS.get(ort_device_name, OrtDeviceVendorId.NONE) if vendor_id < 0 else vendor_id
        return OrtDevice(_DEVICE_TYPES[ort_device_name], OrtDeviceMemoryType.DEFAULT, vendor, device_id)

    def device_type(self) -> int:
        return self._parts[0]

    def mem_type(self) -> int:
        return self._parts[1]

    def vendor_id(self) -> int:
        return self._parts[2]

    def device_id(self) -> int:
        return self._parts[3]

    device_mem_type, device_vendor_id = mem_type, vendor_id

    def _get_c_device(self) -> OrtDevice:
        """onnxruntime's way to the native device, which SessionIOBinding takes."""
        return self


class OrtMemoryInfo:
    """Names a kind of memory, such as "Cpu" or "Cuda", for an OrtValue to be made in."""

    def __init__(self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType) -> None:
        self.name, self.allocator_type, self.device_id, self.mem_type = name, allocator_type, device_id, mem_type
        pinned, kind = name.endswith("Pinned"), name.removesuffix("Pinned").lower()
        self.device_vendor_id: int = _VENDORS.get(kind, OrtDeviceVendorId.NONE)
        self.device_mem_type = OrtDeviceMemoryType.HOST_ACCESSIBLE if pinned else OrtDeviceMemoryType.DEFAULT
        self._device_name = "cpu" if pinned else kind

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        pinned = device_mem_type == OrtDeviceMemoryType.HOST_ACCESSIBLE
        info = OrtMemoryInfo(name, allocator_type, device_id, OrtMemType.CPU if pinned else OrtMemType.DEFAULT)
        info.device_vendor_id, info.device_mem_type = vendor_id, device_mem_type
        info._device_name = "cpu" if pinned else OrtMemoryInfoDeviceType(device_type).name.lower()
        return info


class OrtArenaCfg:
    """Tunes onnxruntime's allocator, which Lahar does not use. It takes a dict, or these four values."""

    def __init__(self, *settings: Any) -> None:
        names = "max_mem", "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk"
        vars(self).update(settings[0] if len(settings) == 1 else zip(names, settings, strict=True))


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    vendor: str = ""
    vendor_id: int = OrtDeviceVendorId.NONE
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class OrtEpDevice:
    """A provider, and a device that it can run on."""

    ep_name: str = PROVIDER
    ep_vendor: str = "Lahar"
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)
    ep_metadata: dict[str, str] = field(default_factory=dict, hash=False)
    ep_options: dict[str, str] = field(default_factory=dict, hash=False)

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> None:
        """As in onnxruntime, the CPU's provider has no memory of its own."""

    create_sync_stream = unsupported(NO_PROVIDERS)


def get_ep_devices() -> list[OrtEpDevice]:
    """Lists the one provider, which goes by the CPU's name on any device."""
    return [OrtEpDevice()]


def device_name(device: object) -> str:
    """Returns "cpu", "cuda" or the like, from any of onnxruntime's ways to give a device."""
    match device:
        case str():
            return device.lower()
        case OrtMemoryInfo():
            return device._device_name
        case OrtDevice():
            return next((name for name, kind in _DEVICE_TYPES.items() if kind == device.device_type()), "gpu")
    raise InputTypeError(f"a device is a name or lahar.ort's OrtDevice, but this is {device!r}")
