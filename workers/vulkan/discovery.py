"""Finds the Vulkan devices, and chooses among them."""

import os
import sys
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lahar.graphs.errors import DeviceError, InputError
from lahar.graphs.ir.target import Target
from lahar.workers.vulkan import missing_driver, vk
from lahar.workers.vulkan.adapter import Adapter, describe
from lahar.workers.vulkan.vendors import target_of

_BEST_FIRST = ("discrete", "integrated", "virtual", "other", "software")

_PORTABILITY = "VK_KHR_portability_enumeration"
"""The loader hides MoltenVK from an instance that does not ask for this."""

_SETTINGS, _FAST_MATH = "VK_EXT_layer_settings", "MVK_CONFIG_FAST_MATH_ENABLED"


@contextmanager
def instance() -> Iterator[vk.Handle]:
    """Creates a VkInstance for Vulkan 1.2, and destroys it on leaving."""
    listed = vk.listing("EnumerateInstanceExtensionProperties", "VkExtensionProperties", vk.ffi.NULL)
    wanted = {_PORTABILITY, _SETTINGS} if sys.platform == "darwin" and _FAST_MATH not in os.environ else {_PORTABILITY}
    extensions = sorted(wanted & {vk.text(e.extensionName) for e in listed})
    info = vk.struct(
        "InstanceCreateInfo",
        pNext=moltenvk_settings() if _SETTINGS in extensions else vk.ffi.NULL,
        flags=vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if _PORTABILITY in extensions else 0,
        pApplicationInfo=vk.struct("ApplicationInfo", apiVersion=vk.API_VERSION_1_2),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=vk.strings(extensions),
    )
    try:
        handle = vk.output("CreateInstance", "VkInstance", info, vk.ffi.NULL)
    except DeviceError as error:
        raise DeviceError(f"no Vulkan driver could be started ({error}). {vk.HOW_TO_GET_A_DRIVER}") from None
    try:
        yield handle
    finally:
        vk.call("DestroyInstance", handle, vk.ffi.NULL)


def moltenvk_settings() -> Any:
    """Sets fast math to "on demand". By default, an older MoltenVK ignores a kernel's request to keep NaN and Inf."""
    setting = vk.struct(
        "LayerSettingEXT",
        pLayerName=vk.array("char", b"MoltenVK"),
        pSettingName=vk.array("char", _FAST_MATH.encode()),
        type=vk.LAYER_SETTING_TYPE_UINT32_EXT,
        valueCount=1,
        pValues=vk.array("uint32_t", [2]),
    )
    return vk.struct("LayerSettingsCreateInfoEXT", settingCount=1, pSettings=setting)


def adapters(instance: vk.Handle) -> list[Adapter]:
    """Lists the devices that have Vulkan 1.2, best first, each with its index and its compiler target."""
    found, handles = [], vk.listing("EnumeratePhysicalDevices", "VkPhysicalDevice", instance)
    for handle in handles:
        properties = vk.output("GetPhysicalDeviceProperties", "VkPhysicalDeviceProperties", handle)
        try:
            if properties.apiVersion >= vk.API_VERSION_1_2:
                (adapter := describe(instance, handle)).check_usable()
                found.append(replace(adapter, target=target_of(adapter)))
        except (DeviceError, LookupError, ArithmeticError) as error:  # One odd driver must not hide the others.
            if len(handles) == 1 and isinstance(error, DeviceError):
                raise
            warnings.warn(f"{vk.text(properties.deviceName)} is left out: {error}", RuntimeWarning, stacklevel=1)
    if not found:
        raise DeviceError(f"no usable device with Vulkan 1.2 was found. {vk.HOW_TO_GET_A_DRIVER}")
    return [replace(x, index=index, target=_override_target(x.target)) for index, x in enumerate(ranked(found))]


def describe_devices() -> list[dict[str, Any]]:
    """Lists the devices as plain data. Raises DeviceError, which says how to get a driver, if there is none."""
    with instance() as handle:
        found = adapters(handle)
    return [
        {
            "index": x.index,
            "name": x.name,
            "kind": x.kind,
            "driver": x.driver,
            "memory_bytes": x.memory_bytes,
            "queues": sum(x.queue_families.values()),
            "fp16": "float16" in x.target.widths,
        }
        for x in found
    ]


def devices() -> list[dict[str, Any]]:
    """Returns the Vulkan devices, best first, as `lahar devices --json` lists them, or [] if there is no driver."""
    try:
        return describe_devices()
    except DeviceError:
        return []


def ranked(found: list[Adapter]) -> list[Adapter]:
    """Sorts the devices by kind and then by memory, and keeps only the preferred driver of a GPU that two list.

    Equal UUIDs under one driver are all kept, because that is how MoltenVK shows two GPUs of the same model.
    """
    drivers: dict[Hashable, int] = {}
    for adapter in sorted(found, key=_driver_rank):
        for name in _identifiers(adapter):
            drivers.setdefault(name, adapter.properties["driverID"])
    kept = [x for x in found if all(drivers[name] == x.properties["driverID"] for name in _identifiers(x))]
    return sorted(
        kept, key=lambda x: (x.kind == "software", _driver_rank(x) > 0, _BEST_FIRST.index(x.kind), -x.memory_bytes)
    )


def _identifiers(adapter: Adapter) -> list[Hashable]:
    """Returns the ids that tell one GPU from another. On Windows, two drivers may agree only on the LUID."""
    properties = adapter.properties
    return [adapter.uuid, bytes(properties["deviceLUID"])] if properties["deviceLUIDValid"] else [adapter.uuid]


def _driver_rank(adapter: Adapter) -> int:
    """Lower is better. Mesa's driver for AMD and NVIDIA's own come first, and layers over another driver last."""
    order = {vk.DRIVER_ID_MESA_RADV: -1, vk.DRIVER_ID_NVIDIA_PROPRIETARY: -1}
    order |= {vk.DRIVER_ID_MESA_DOZEN: 1, vk.DRIVER_ID_MESA_VENUS: 1}
    return order.get(adapter.properties["driverID"], 0)


def choose(found: list[Adapter], wanted: str | int) -> Adapter:
    """Returns the best device that matches `wanted`, or raises DeviceError with the choices.

    `wanted` is "auto" or "vulkan" for any, an index, part of a name, a PCI address, or "GPU-" and the start of a UUID.
    """
    text = wanted.lower() if isinstance(wanted, str) else None
    for adapter in found:
        named = text and (text in adapter.name.lower() or text == adapter.pci)
        identified = text and text.startswith("gpu-") and adapter.uuid.startswith(text[4:].replace("-", ""))
        if wanted in ("auto", "vulkan") and adapter.kind == "software":  # Those come last, so there is no GPU.
            missing_driver.warn_once()
        if named or identified or wanted in ("auto", "vulkan", adapter.index):
            return adapter
    listed = ", ".join(f"{adapter.index} ({adapter.name})" for adapter in found)
    raise DeviceError(f"there is no device {wanted!r}. Choose 'auto', 'vulkan', 'host' or one of {listed}.")


def _override_target(target: Target) -> Target:
    """Applies the LAHAR_TARGET override, which lets a software driver run the code paths of other devices."""
    match os.environ.get("LAHAR_TARGET", ""):
        case "":
            return target
        case "discrete":
            return replace(target, family="gpu", cores=64, staged=True, texels=False, uniform_pointers=False)
        case "minimal":
            return Target(
                identity=target.identity, cores=64, unrolls=target.unrolls, loop_iterations=target.loop_iterations
            )
        case unknown:
            raise InputError(f"LAHAR_TARGET must be 'discrete' or 'minimal' but is {unknown!r}")
