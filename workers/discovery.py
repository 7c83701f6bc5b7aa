"""Finds the Vulkan devices, and chooses among them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lahar.graphs.errors import DeviceError, InputError
from lahar.graphs.target import Target
from lahar.workers import vk
from lahar.workers.adapter import Adapter, describe
from lahar.workers.vendors import target_of

_BEST_FIRST = ("discrete", "integrated", "virtual", "other", "software")


@contextmanager
def instance() -> Iterator[vk.Handle]:
    offered = vk.listing("EnumerateInstanceExtensionProperties", "VkExtensionProperties", vk.ffi.NULL)
    # The loader hides MoltenVK from an instance that does not ask for it.
    extensions = list({vk.text(e.extensionName) for e in offered} & {"VK_KHR_portability_enumeration"})
    info = vk.struct(
        "InstanceCreateInfo",
        flags=vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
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


def adapters(instance: vk.Handle) -> list[Adapter]:
    """The devices with Vulkan 1.2, best first."""
    found = [
        describe(instance, handle)
        for handle in vk.listing("EnumeratePhysicalDevices", "VkPhysicalDevice", instance)
        if vk.output("GetPhysicalDeviceProperties", "VkPhysicalDeviceProperties", handle).apiVersion
        >= vk.API_VERSION_1_2
    ]
    if not found:
        raise DeviceError(f"no device with Vulkan 1.2 was found. {vk.HOW_TO_GET_A_DRIVER}")
    return [replace(x, index=index, target=_stand_in(target_of(x))) for index, x in enumerate(ranked(found))]


def ranked(found: list[Adapter]) -> list[Adapter]:
    """A GPU that two drivers list is kept once. Under one driver, equal UUIDs are twins, as MoltenVK shows them."""
    drivers: dict[str, int] = {}
    for adapter in sorted(found, key=_preference):
        drivers.setdefault(adapter.uuid, adapter.properties["driverID"])
    kept = [adapter for adapter in found if drivers[adapter.uuid] == adapter.properties["driverID"]]
    return sorted(kept, key=lambda adapter: (_BEST_FIRST.index(adapter.kind), -adapter.memory_bytes))


def _preference(adapter: Adapter) -> int:
    """Mesa's driver for AMD and NVIDIA's own come first, and Vulkan over Direct3D last."""
    order = {vk.DRIVER_ID_MESA_RADV: -1, vk.DRIVER_ID_NVIDIA_PROPRIETARY: -1, vk.DRIVER_ID_MESA_DOZEN: 1}
    return order.get(adapter.properties["driverID"], 0)


def choose(found: list[Adapter], wanted: str | int) -> Adapter:
    """The best device, or the best with that index, part of a name, PCI address, or GPU- and the start of a UUID."""
    text = wanted.lower() if isinstance(wanted, str) else None
    for adapter in found:
        named = text and (text in adapter.name.lower() or text == adapter.pci)
        identified = text and text.startswith("gpu-") and adapter.uuid.startswith(text[4:].replace("-", ""))
        if named or identified or wanted in ("auto", "vulkan", adapter.index):
            return adapter
    listed = ", ".join(f"{adapter.index} ({adapter.name})" for adapter in found)
    raise DeviceError(f"there is no device {wanted!r}. Choose 'auto', 'vulkan', 'host' or one of {listed}.")


def _stand_in(target: Target) -> Target:
    """LAHAR_TARGET makes a device pass for another, to run the code that the other would."""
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
