"""Opens a logical Vulkan device, creates objects on it, and remembers whether it is lost."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from lahar.graphs.errors import DeviceLostError, LaharError
from lahar.workers.pinning import pinning_new_compute_threads
from lahar.workers.vulkan import discovery, vk
from lahar.workers.vulkan.adapter import FEATURES, Adapter, Heap
from lahar.workers.vulkan.vendors import MATRIX_FEATURES, WIDTHS, is_lavapipe

QUEUES = 2
"""How many queues are opened unless more are asked for.

Runs that share a GPU only slow one another, and NVIDIA's driver, which offers 24, runs out after about 170 in all.
"""

_ahead: dict[tuple[str | int, int], "Future[tuple[Device, ExitStack]]"] = {}
"""The devices that are being opened before `open_device` has been asked for them, by its arguments."""


@dataclass(frozen=True)
class Queue:
    """A VkQueue with its lock, since Vulkan lets only one thread at a time use a queue."""

    handle: vk.Handle
    family: int
    lock: threading.Lock = field(default_factory=threading.Lock)


class Device:
    """An open VkDevice and its compute queues. Once `lost` is set, it stays set."""

    def __init__(
        self, instance: vk.Handle, adapter: Adapter, handle: vk.Handle, slots: Sequence[tuple[int, int]]
    ) -> None:
        """`slots` has each queue's number in its family, and that family."""
        self.instance, self.adapter, self.target, self.handle = instance, adapter, adapter.target, handle
        self.allocations: dict[vk.Handle, tuple[Heap, int]] = {}
        self.lost: DeviceLostError | None = None
        self.queues = [Queue(vk.output("GetDeviceQueue", "VkQueue", handle, f, i), f) for i, f in slots]
        self.families = sorted({queue.family for queue in self.queues})

    def heap_usage_with(self, size: int) -> Counter[Heap]:
        """Returns how many bytes each heap would hold if `size` more were allocated from it."""
        totals = Counter(dict.fromkeys(self.adapter.heaps, size))
        for heap, taken in self.allocations.copy().values():
            totals[heap] += taken
        return totals

    def lose(self, cause: LaharError) -> None:
        """Marks the device as lost, keeping the first cause.

        A failed wait counts as a loss too: after it, nobody can tell which memory the device still uses.
        """
        advice = f"the device is lost, since {cause} Close this engine and open a new one."
        self.lost = self.lost or (copy(cause) if isinstance(cause, DeviceLostError) else DeviceLostError(advice))

    def check(self) -> None:
        """Raises DeviceLostError if the device is lost. It raises a copy, so that callers share no traceback."""
        if self.lost:
            raise copy(self.lost)

    def create(self, owner: ExitStack, kind: str, **fields: Any) -> vk.Handle:
        """Creates a Vk<kind> from the fields of its CreateInfo. It is destroyed when `owner` closes."""
        info = vk.struct(f"{kind}CreateInfo", **fields)
        handle = vk.output(f"Create{kind}", f"Vk{kind}", self.handle, info, vk.ffi.NULL)
        owner.callback(vk.call, f"Destroy{kind}", self.handle, handle, vk.ffi.NULL)
        return handle

    def drain(self) -> None:
        """Blocks until every queue is idle. It ignores errors, so it also works on a device that is lost."""
        for queue in self.queues:
            with queue.lock, suppress(LaharError):
                vk.call("QueueWaitIdle", queue.handle)


def queues_for(workers: int | None, branches: int) -> int:
    """Returns how many queues to open: one for each worker, or by default enough for a model's branches."""
    return workers or max(branches, QUEUES)


@contextmanager
def open_device(wanted: str | int, most_queues: int = 1) -> Iterator[Device]:
    """Opens the device that `discovery.choose` picks, in a Vulkan instance of its own."""
    begun = _ahead.pop((wanted, most_queues), None) if _ahead and isinstance(wanted, str | int) else None
    device, owner = begun.result() if begun else _create_device(wanted, most_queues)
    with owner:
        yield device


@contextmanager
def opening_ahead(wanted: str | int, most_queues: int) -> Iterator[None]:
    """Opens a device in a thread, for an `open_device` with the same arguments inside this block.

    A driver takes tens or hundreds of milliseconds to start, and leaves the GIL to Python meanwhile.
    """

    def open_now() -> None:
        try:
            future.set_result(_create_device(wanted, most_queues))
        except Exception as error:
            future.set_exception(error)

    future: Future[tuple[Device, ExitStack]] = Future()
    try:
        if _ahead.setdefault((wanted, most_queues), future) is future:
            threading.Thread(target=open_now).start()
        yield
    finally:
        if unwanted := _ahead.pop((wanted, most_queues), None):
            unwanted.add_done_callback(lambda done: None if done.exception() else done.result()[1].close())


def _create_device(wanted: str | int, most_queues: int) -> tuple[Device, ExitStack]:
    """Opens a device now. Returns it with the stack whose closing destroys it."""
    with ExitStack() as owner:
        instance = owner.enter_context(discovery.instance())
        adapter = discovery.choose(discovery.adapters(instance), wanted)
        # The first queue of every family comes before any second, since families are what overlap on most cards.
        offered = ((i, family) for family, n in adapter.queue_families.items() for i in range(n))
        slots = sorted(offered, key=lambda slot: slot[0])[:most_queues]
        queues = _queue_infos(slots)
        features, extensions = _features(adapter)
        extensions += adapter.extensions & {"VK_KHR_portability_subset"}
        if adapter.takes_host_pages:
            extensions.append("VK_EXT_external_memory_host")
            vk.find(instance, "GetMemoryHostPointerPropertiesEXT")
        info = vk.struct(
            "DeviceCreateInfo",
            pNext=features,
            queueCreateInfoCount=len(queues),
            pQueueCreateInfos=vk.array("VkDeviceQueueCreateInfo", [queue[0] for queue in queues]),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=vk.strings(extensions),
        )
        with pinning_new_compute_threads() if is_lavapipe(adapter) else nullcontext():
            handle = vk.output("CreateDevice", "VkDevice", adapter.handle, info, vk.ffi.NULL)
        owner.callback(vk.call, "DestroyDevice", handle, vk.ffi.NULL)
        return Device(instance, adapter, handle, slots), owner.pop_all()


def _queue_infos(slots: Sequence[tuple[int, int]]) -> list[Any]:
    """Returns a VkDeviceQueueCreateInfo for each family among `slots`."""
    return [
        vk.struct(
            "DeviceQueueCreateInfo",
            queueFamilyIndex=family,
            queueCount=count,
            pQueuePriorities=vk.array("float", [1.0] * count),
        )
        for family, count in Counter(family for _, family in slots).items()
    ]


def _features(adapter: Adapter) -> tuple[Any, list[str]]:
    """Returns the pNext chain of features and the extensions to enable: those that the target uses, and no more."""
    target = adapter.target
    wanted = {"timelineSemaphore", *(WIDTHS[width] for width in target.widths)}
    wanted |= {"bufferDeviceAddress"} if target.uniform_pointers else set()
    wanted |= {"computeFullSubgroups", "subgroupSizeControl"} & adapter.features if target.subgroup > 1 else set()
    wanted |= MATRIX_FEATURES if target.matrices else set()
    wanted |= {"shaderIntegerDotProduct"} if target.dot_products else set()
    wanted |= {"pipelineExecutableInfo"} & adapter.features

    def wanted_in(name: str) -> dict[str, int]:
        return {feature: 1 for feature, _ in vk.ffi.typeof(f"VkPhysicalDevice{name}").fields if feature in wanted}

    chain, extensions = vk.ffi.NULL, []
    for name, extension in FEATURES.items():
        if wanted_in(name):
            chain = vk.struct(f"PhysicalDevice{name}", pNext=chain, **wanted_in(name))
            extensions += [extension] if extension else []
    return vk.struct("PhysicalDeviceFeatures2", pNext=chain, features=wanted_in("Features")), extensions
