"""Finds the Vulkan device that Ray assigned to an actor. Ray numbers GPUs as their vendors do, and Vulkan does not."""

import os
import shutil
import subprocess

import ray

from lahar.graphs.errors import DeviceError
from lahar.workers.vulkan import discovery


def assigned_device() -> str | int | None:
    """Returns the actor's first GPU as a value for `device=`, or None if Ray assigned none."""
    if not ray.is_initialized() or not (ids := sorted(map(str, ray.get_gpu_ids()))):  # Asking would start Ray.
        return None
    gpu = ids[0]
    if gpu.startswith("GPU-"):
        return gpu
    if not gpu.isdecimal():
        raise _unknown(gpu, "it is neither an index nor the UUID of a whole GPU")
    # Ray shows an actor its GPUs through the vendor's own variable. It takes NVIDIA's too where it finds no vendor.
    if "HIP_VISIBLE_DEVICES" in os.environ:
        return _amd(gpu)
    if "CUDA_VISIBLE_DEVICES" in os.environ and shutil.which("nvidia-smi"):
        return _nvidia(gpu)
    return _only_one(gpu)


def _nvidia(gpu: str) -> str:
    """Returns the UUID of the GPU with this CUDA index."""
    query = ["nvidia-smi", "--query-gpu=uuid,name", "--format=csv,noheader"]
    if (process := subprocess.run(query, capture_output=True, text=True)).returncode:
        raise _unknown(gpu, f"nvidia-smi failed: {process.stdout.strip()}")
    listed = [line.split(", ", 1) for line in process.stdout.splitlines()]
    if int(gpu) >= len(listed):
        raise _unknown(gpu, f"NVIDIA's driver lists only {len(listed)}")
    # nvidia-smi counts in the order of the bus. CUDA puts the fastest first, and only equals in that order.
    if len({name for _, name in listed}) > 1 and os.getenv("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise _unknown(gpu, "the node's GPUs differ, and Ray was started without CUDA_DEVICE_ORDER=PCI_BUS_ID")
    return listed[int(gpu)][0]


def _amd(gpu: str) -> str:
    """Returns the PCI address of the GPU with this HIP index."""
    import amdsmi  # Ray found these GPUs with it.

    if "ROCR_VISIBLE_DEVICES" in os.environ:
        raise _unknown(gpu, "ROCR_VISIBLE_DEVICES renumbers the GPUs")
    amdsmi.amdsmi_init()
    try:
        for handle in amdsmi.amdsmi_get_processor_handles():
            if amdsmi.amdsmi_get_gpu_enumeration_info(handle)["hip_id"] == int(gpu):
                return str(amdsmi.amdsmi_get_gpu_device_bdf(handle))
    finally:
        amdsmi.amdsmi_shut_down()
    raise _unknown(gpu, "AMD's driver lists none with that index")


def _only_one(gpu: str) -> int:
    """Returns the Vulkan index of the machine's only GPU. With more than one, nothing says which Ray means."""
    with discovery.instance() as instance:
        found = [adapter.index for adapter in discovery.adapters(instance) if adapter.kind != "software"]
    if gpu != "0" or len(found) != 1:
        raise _unknown(gpu, f"its vendor gives no address for it, and Vulkan lists {len(found)} GPUs")
    return found[0]


def _unknown(gpu: str, reason: str) -> DeviceError:
    return DeviceError(
        f"Ray assigned GPU {gpu!r}, which cannot be matched to a Vulkan device, because {reason}. "
        "Change that, or give the Predictor a device as `lahar devices` lists them."
    )
