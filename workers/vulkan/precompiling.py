"""Has the driver compile kernels, several at once, while Python is still building the next ones.

Most drivers compile when a pipeline is created, so that is done in threads. Lavapipe makes a kernel's machine code at
its first dispatch, on the one thread of the device's one queue, and that takes longer than building the kernel did. A
dispatch of no workgroups is enough to set it off. When that queue falls behind, *spare* devices are opened on the same
driver. Each has a thread of its own, and leaves its machine code in Mesa's disk cache, where the run's device finds it:

    planner         build 1 | build 2 | build 3 | build 4 |
    device's queue          | compile 1           | compile 3 |   | load 2, load 4, run
    spare device                      | compile 2     | compile 4 |

This is only ever a head start. Whatever fails here, or is missing from Mesa's cache, the run compiles by itself.
"""

import os
import threading
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import trio

from lahar.graphs.errors import DeviceLostError, LaharError
from lahar.shaders.kernel import Kernel
from lahar.workers.backend import Block
from lahar.workers.commands import Dispatch, Region, Segment
from lahar.workers.vulkan import memory, vk
from lahar.workers.vulkan.device import Device, open_device
from lahar.workers.vulkan.pipelines import Pipelines, cores
from lahar.workers.vulkan.recording import record
from lahar.workers.vulkan.size_table import TableMemory

UNTOUCHED = Region(("arena", 0), 0, 768)
"""Stands in for every tensor, since Vulkan wants valid descriptors even for a dispatch that does nothing.

Mesa 22 compiles a kernel anew for a texel buffer whose VkBuffer is a power of two long, or whose view is a multiple of
64 KiB. Most are neither, and nor is this.
"""

MOST_SPARES = 3
"""With the device's own queue, so many compile about as fast as Python builds."""

REMEMBERED = 16
"""How many pipelines a spare device keeps. They only show that a kernel has been offered before."""

OVERHEAD = 10_000
"""A kernel takes as long to compile as if its SPIR-V were so many bytes longer. A kilobyte takes about 1 ms."""

LONG_BACKLOG = 100_000
"""The bytes that every queue must have before it to make a spare device worth the 20 ms that opening one takes."""

GLANCE = 0.05
"""How many seconds a run waits for a spare device before it looks whether it has been cancelled."""


class Precompiler:
    """For a driver that compiles when a pipeline is created. Any thread may use it, until `owner` closes."""

    def __init__(self, pipelines: Pipelines, owner: ExitStack) -> None:
        self._pipelines, self._threads = pipelines, ThreadPoolExecutor(cores())
        owner.callback(self._threads.shutdown, cancel_futures=True)

    def offer(self, kernel: Kernel, *, busy: bool) -> None:
        """Starts on a kernel that the driver has probably never seen. `busy` says that runs are using the device."""
        with suppress(RuntimeError):  # The pool takes no work once the main thread has returned.
            self._threads.submit(self.prepare, [kernel])

    def prepare(self, kernels: Collection[Kernel]) -> None:
        """Makes the pipelines of kernels that the driver has probably compiled in an earlier process."""
        with suppress(LaharError), ExitStack() as borrower:
            self._pipelines.borrow(borrower, kernels)

    def finish(self, kernels: Collection[Kernel]) -> None:
        """Blocks a trio thread for as long as a run of these kernels would only repeat work that is under way."""


class DispatchingPrecompiler(Precompiler):
    """For lavapipe. It submits from the caller's thread: one of its own would wait for the GIL after every call."""

    def __init__(self, device: Device, pipelines: Pipelines, tables: TableMemory, owner: ExitStack) -> None:
        self._device, self._pipelines, self._owner = device, pipelines, owner.enter_context(ExitStack())
        self._own, self._spares = _Queue(device, pipelines, tables, self._owner), list[_Queue]()
        caches = os.environ.get("MESA_SHADER_CACHE_DISABLE", "0").lower() in ("0", "false", "no", "n", "f", "")
        self._most_spares = min(cores() - 1, MOST_SPARES) if caches else 0
        self._lock = threading.Lock()

    def offer(self, kernel: Kernel, *, busy: bool) -> None:
        """The queue with the least before it takes the kernel. A busy device's own is left alone."""
        with self._lock, suppress(LaharError):
            queues = self._spares if busy else [self._own, *self._spares]
            for queue in queues:
                queue.retire()
            if not self._is_known(kernel):
                if len(self._spares) < self._most_spares and all(x.backlog >= LONG_BACKLOG for x in queues):
                    queues = [self._open_spare()]
                if queues:
                    min(queues, key=attrgetter("backlog")).submit([kernel])

    def prepare(self, kernels: Collection[Kernel]) -> None:
        with self._lock:
            new = [kernel for kernel in kernels if not self._is_known(kernel)]
        with suppress(LaharError), ExitStack() as borrower:
            self._pipelines.borrow(borrower, new)
            with self._lock:
                if new:
                    self._own.submit(new)

    def finish(self, kernels: Collection[Kernel]) -> None:
        """The device's own queue needs no waiting for, since the run's commands follow there."""
        with self._lock:
            awaited = [(queue, queue.last_with(kernels)) for queue in self._spares]
        with suppress(LaharError):
            if any(value for _, value in awaited):
                super().prepare(kernels)  # The run needs pipelines of its own, which can be made meanwhile.
            for queue, value in awaited:
                while not queue.reaches(value, GLANCE):
                    trio.from_thread.check_cancelled()
            with self._lock:
                for queue in (self._own, *self._spares):
                    queue.retire()

    def _is_known(self, kernel: Kernel) -> bool:
        return kernel in self._pipelines or any(kernel in queue.pipelines for queue in self._spares)

    def _open_spare(self) -> "_Queue":
        try:
            device = self._owner.enter_context(open_device(self._device.adapter.index))
            tables = TableMemory(device, self._owner.enter_context(ExitStack()))
            self._spares.append(_Queue(device, Pipelines(device, self._owner, REMEMBERED), tables, self._owner))
        except LaharError:
            self._most_spares = len(self._spares)
            raise
        return self._spares[-1]


class _Submission(NamedTuple):
    value: int
    """That of the queue's timeline semaphore once the kernels are compiled."""
    kernels: frozenset[bytes]
    owner: ExitStack


class _Queue:
    """A device's first queue, as a compiler. It has a timeline of its own, so the queue's worker need not know."""

    def __init__(self, device: Device, pipelines: Pipelines, tables: TableMemory, owner: ExitStack) -> None:
        self._device, self.pipelines, self._tables = device, pipelines, tables
        timeline = vk.struct("SemaphoreTypeCreateInfo", semaphoreType=vk.SEMAPHORE_TYPE_TIMELINE)
        self._semaphores = vk.array("VkSemaphore", [device.create(owner, "Semaphore", pNext=timeline)])
        self._submitted, self._unfinished = 0, deque[_Submission]()
        self._owner = owner.enter_context(ExitStack())
        owner.callback(self._close)

    @property
    def backlog(self) -> int:
        return sum(len(spirv) + OVERHEAD for submission in self._unfinished for spirv in submission.kernels)

    def submit(self, kernels: Sequence[Kernel]) -> None:
        self._device.check()
        queue, value = self._device.queues[0], self._submitted + 1
        segment = Segment(tuple(map(_empty_dispatch, kernels)), barriers=frozenset(range(len(kernels))))
        blocks = {UNTOUCHED.block: self._block}
        recording = record(self._device, self.pipelines, self._tables, [segment], blocks, [queue.family])
        signal = vk.struct(
            "TimelineSemaphoreSubmitInfo",
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=vk.array("uint64_t", [value]),
        )
        info = vk.struct(
            "SubmitInfo",
            pNext=signal,
            commandBufferCount=1,
            pCommandBuffers=recording.buffers[0],
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphores,
        )
        with recording.owner:
            try:
                with queue.lock:
                    vk.call("QueueSubmit", queue.handle, 1, info, vk.ffi.NULL)
            except DeviceLostError as error:
                self._device.lose(error)
                raise
            self._submitted = value
            self._unfinished.append(_Submission(value, frozenset(x.spirv for x in kernels), recording.owner.pop_all()))

    def last_with(self, kernels: Collection[Kernel]) -> int:
        """The value that the semaphore has once none of these kernels is left."""
        wanted = {kernel.spirv for kernel in kernels}
        return max((x.value for x in self._unfinished if x.kernels & wanted), default=0)

    def reaches(self, value: int, seconds: float) -> bool:
        values = vk.array("uint64_t", [value])
        info = vk.struct("SemaphoreWaitInfo", semaphoreCount=1, pSemaphores=self._semaphores, pValues=values)
        return not value or vk.call("WaitSemaphores", self._device.handle, info, int(seconds * 1e9)) == vk.SUCCESS

    def retire(self) -> None:
        """Frees the recordings that the driver is done with."""
        while self._unfinished and self.reaches(self._unfinished[0].value, 0):
            self._unfinished.popleft().owner.close()

    def _close(self) -> None:
        if self._unfinished:
            self._device.drain()
        while self._unfinished:
            self._unfinished.popleft().owner.close()

    @cached_property
    def _block(self) -> Block:
        allocation = memory.allocate(self._device, UNTOUCHED.size, staging=False)
        self._owner.callback(allocation.free)
        return Block(allocation, 0, UNTOUCHED.size)


def _empty_dispatch(kernel: Kernel) -> Dispatch:
    bindings, constants = (UNTOUCHED,) * len(kernel.slots), (0,) * len(kernel.parameters)
    return Dispatch(kernel, bindings, constants, groups=0, sizes=(0,) * len(kernel.sizes))
