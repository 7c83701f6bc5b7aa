"""An open Vulkan device, and the objects made from it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from lahar.graphs.errors import DeviceLostError, LaharError
from lahar.workers import discovery, vk
from lahar.workers.adapter import FEATURES, Adapter
from lahar.workers.vendors import MATRIX_FEATURES, WIDTHS


@dataclass(frozen=True)
class Queue:
    """Vulkan lets one thread at a time use a queue."""

    handle: vk.Handle
    family: int
    lock: threading.Lock = field(default_factory=threading.Lock)


class Device:
    def __init__(self, adapter: Adapter, handle: vk.Handle) -> None:
        self.adapter, self.target, self.handle = adapter, adapter.target, handle
        self.allocations: set[vk.Handle] = set()
        self.lost: DeviceLostError | None = None
        # The first queue of every family comes before any second, since families are what overlap on most cards.
        places = sorted((i, family) for family, count in adapter.queue_families.items() for i in range(count))
        self.queues = [Queue(vk.output("GetDeviceQueue", "VkQueue", handle, f, i), f) for i, f in places]

    def lose(self, cause: LaharError) -> None:
        """A failed wait counts as a loss too: after it, nobody can tell which memory the device still uses."""
        advice = f"the device is lost, since {cause} Close this engine and open a new one."
        self.lost = self.lost or (copy(cause) if isinstance(cause, DeviceLostError) else DeviceLostError(advice))

    def check(self) -> None:
        if self.lost:
            raise copy(self.lost)

    def create(self, owner: ExitStack, kind: str, **fields: Any) -> vk.Handle:
        """A new Vk<kind>, which is destroyed when its owner closes."""
        info = vk.struct(f"{kind}CreateInfo", **fields)
        handle = vk.output(f"Create{kind}", f"Vk{kind}", self.handle, info, vk.ffi.NULL)
        owner.callback(vk.call, f"Destroy{kind}", self.handle, handle, vk.ffi.NULL)
        return handle

    def drain(self) -> None:
        """Blocks until nothing runs, even on a device that is lost."""
        for queue in self.queues:
            with queue.lock, suppress(LaharError):
                vk.call("QueueWaitIdle", queue.handle)


@contextmanager
def open_device(wanted: str | int) -> Iterator[Device]:
    with discovery.instance() as instance:
        adapter = discovery.choose(discovery.adapters(instance), wanted)
        queues = [
            vk.struct(
                "DeviceQueueCreateInfo",
                queueFamilyIndex=family,
                queueCount=count,
                pQueuePriorities=vk.array("float", [1.0] * count),
            )
            for family, count in adapter.queue_families.items()
        ]
        features, extensions = _features(adapter)
        extensions += adapter.extensions & {"VK_KHR_portability_subset"}
        info = vk.struct(
            "DeviceCreateInfo",
            pNext=features,
            queueCreateInfoCount=len(queues),
            pQueueCreateInfos=vk.array("VkDeviceQueueCreateInfo", [queue[0] for queue in queues]),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=vk.strings(extensions),
        )
        handle = vk.output("CreateDevice", "VkDevice", adapter.handle, info, vk.ffi.NULL)
        try:
            yield Device(adapter, handle)
        finally:
            vk.call("DestroyDevice", handle, vk.ffi.NULL)


def _features(adapter: Adapter) -> tuple[Any, list[str]]:
    """The chain of features, and the extensions, that make a device do what its target says and no more."""
    target = adapter.target
    wanted = {"timelineSemaphore", *(WIDTHS[width] for width in target.widths)}
    wanted |= {"bufferDeviceAddress"} if target.uniform_pointers else set()
    wanted |= {"computeFullSubgroups", "subgroupSizeControl"} & adapter.features if target.subgroup > 1 else set()
    wanted |= MATRIX_FEATURES if target.matrices else set()

    def among(name: str) -> dict[str, int]:
        return {feature: 1 for feature, _ in vk.ffi.typeof(f"VkPhysicalDevice{name}").fields if feature in wanted}

    chain, extensions = vk.ffi.NULL, []
    for name, extension in FEATURES.items():
        if among(name):
            chain = vk.struct(f"PhysicalDevice{name}", pNext=chain, **among(name))
            extensions += [extension] if extension else []
    return vk.struct("PhysicalDeviceFeatures2", pNext=chain, features=among("Features")), extensions
