"""Has the driver compile kernels, several at once, while Python is still building the next ones.

New kernels wait in a backlog, from which threads take them. Most drivers compile when a pipeline is created. Lavapipe
makes a kernel's machine code at its first dispatch, which may be of no workgroups. It does so on the one thread of the
device's one queue, and creates no pipeline meanwhile. So when the backlog grows, *spare* devices are opened on the same
driver. Each leaves its machine code in Mesa's disk cache, where the run's device finds it:

    planner         build 1 | build 2 | build 3 | build 4 |
    device's queue          | compile 1           | compile 3 |   | load 2, load 4, run
    spare device                      | compile 2     | compile 4 |

This is only ever a head start. Whatever fails here, or is missing from Mesa's cache, the run compiles by itself.
"""

import os
import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeAlias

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

PLACEHOLDER = Region(("arena", 0), 0, 768)
"""Stands in for every tensor, since Vulkan wants valid descriptors even for a dispatch that does nothing.

Mesa 22 compiles a kernel anew for a texel buffer whose VkBuffer is a power of two long, or whose view is a multiple of
64 KiB. Most are neither, and nor is this.
"""

MOST_SPARES = 3
"""With the device's own queue, this many spare devices compile about as fast as Python builds kernels."""

SPARE_PIPELINES = 16
"""How many pipelines a spare device keeps. They only show that a kernel has been offered before."""

OVERHEAD = 10_000
"""A kernel takes as long to compile as if its SPIR-V were this many bytes longer. A kilobyte takes about 1 ms."""

LONG_BACKLOG = 100_000
"""The bytes that must be waiting to make a spare device worth the 20 ms that opening one takes."""

POLL_INTERVAL = 0.05
"""How many seconds a run waits for its kernels before it looks whether it has been cancelled."""


CompileKernels: TypeAlias = Callable[[Collection[Kernel]], None]
"""Blocks until the driver has compiled some kernels."""


class Precompiler:
    """Keeps the backlog of kernels, and the threads that compile them. Any thread may use it until `owner` closes.

    Each of its compilers is either idle or has a thread. A thread ends when the backlog is empty, and the backlog is
    dropped if no thread is left.
    """

    def __init__(
        self, device: Device, pipelines: Pipelines, tables: TableMemory, owner: ExitStack, *, dispatches: bool
    ) -> None:
        """`dispatches` says that the driver compiles a kernel when it first runs."""
        self._device, self._pipelines, self._owner = device, [pipelines], owner.enter_context(ExitStack())
        self._dispatches = dispatches
        self._own: CompileKernels = (
            partial(_dispatch, device, pipelines, tables) if self._dispatches else partial(_create, pipelines)
        )
        self._idle: list[CompileKernels] = [self._own] * (1 if self._dispatches else cores())
        self._unopened = min(cores() - 1, MOST_SPARES) if self._dispatches and _mesa_has_a_cache() else 0
        self._backlog: dict[bytes, Kernel] = {}
        self._begun: set[bytes] = set()
        self._threads: set[threading.Thread] = set()
        self._changed = threading.Condition()
        owner.callback(self._close)

    def offer(self, kernel: Kernel, *, busy: bool) -> None:
        """Takes a kernel that the driver has probably never seen. A device that is `busy` with runs keeps its queue."""
        with self._changed:
            if self._is_under_way(kernel) or any(kernel in pipelines for pipelines in self._pipelines):
                return
            self._backlog[kernel.spirv] = kernel
            usable = [x for x in self._idle if not (x is self._own and busy and self._dispatches)]
            waiting = sum(len(spirv) + OVERHEAD for spirv in self._backlog)
            if usable:
                self._idle.remove(compiler := self._own if self._own in usable else usable[0])
                self._start(compiler)
            elif self._unopened and (waiting >= LONG_BACKLOG or not self._threads):
                self._unopened -= 1
                self._start(None)
            if not self._threads:
                self._backlog.clear()

    def prepare(self, kernels: Collection[Kernel]) -> None:
        """Compiles kernels that the driver probably has in its cache. It leaves out those that are under way."""
        with self._changed:
            new = [x for x in kernels if not (self._is_under_way(x) or x in self._pipelines[0])]
        with suppress(LaharError):
            if new:
                self._own(new)

    def finish(self, kernels: Collection[Kernel]) -> None:
        """Blocks a trio thread for as long as any of these kernels is under way."""
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: not any(map(self._is_under_way, kernels)), POLL_INTERVAL):
                    return
            trio.from_thread.check_cancelled()

    def _is_under_way(self, kernel: Kernel) -> bool:
        return kernel.spirv in self._backlog or kernel.spirv in self._begun

    def _start(self, compiler: CompileKernels | None) -> None:
        thread = threading.Thread(target=self._serve, args=[compiler], name="lahar precompiler")
        with suppress(RuntimeError):  # Python starts no thread once it has begun to exit.
            thread.start()
            self._threads.add(thread)

    def _serve(self, compiler: CompileKernels | None) -> None:
        """A thread's work. With no compiler, it first opens a spare device."""
        kernel = None
        try:
            with suppress(LaharError):
                compiler = compiler or self._open_spare()
            while compiler and (kernel := self._next(kernel, compiler)):
                with suppress(LaharError):
                    compiler([kernel])
        finally:
            with self._changed:
                self._begun.discard(kernel.spirv if kernel else b"")
                self._threads.discard(threading.current_thread())
                if not self._threads:
                    self._backlog.clear()
                self._changed.notify_all()

    def _next(self, last: Kernel | None, compiler: CompileKernels) -> Kernel | None:
        """Returns the longest kernel, so that the threads end together. With none left, the compiler becomes idle."""
        with self._changed:
            self._begun.discard(last.spirv if last else b"")
            self._changed.notify_all()
            if not self._backlog:
                self._idle.append(compiler)
                return None
            self._begun.add(spirv := max(self._backlog, key=len))
            return self._backlog.pop(spirv)

    def _open_spare(self) -> CompileKernels:
        with ExitStack() as owner:
            device = owner.enter_context(open_device(self._device.adapter.index))
            tables = TableMemory(device, owner.enter_context(ExitStack()))
            pipelines = Pipelines(device, owner, SPARE_PIPELINES)
            with self._changed:
                self._pipelines.append(pipelines)
                self._owner.enter_context(owner.pop_all())
        return partial(_dispatch, device, pipelines, tables)

    def _close(self) -> None:
        with self._changed:
            self._backlog.clear()
            threads = list(self._threads)
        for thread in threads:
            thread.join()


def _mesa_has_a_cache() -> bool:
    return os.environ.get("MESA_SHADER_CACHE_DISABLE", "").lower() not in ("1", "true", "t", "yes", "y")


def _create(pipelines: Pipelines, kernels: Collection[Kernel]) -> None:
    with ExitStack() as borrower:
        pipelines.borrow(borrower, kernels)


def _dispatch(device: Device, pipelines: Pipelines, tables: TableMemory, kernels: Collection[Kernel]) -> None:
    """Dispatches no workgroups of each kernel. It has a fence of its own, so the queue's worker need not know."""
    device.check()
    with ExitStack() as owner:
        queue, allocation = device.queues[0], memory.allocate(device, PLACEHOLDER.size, staging=False)
        owner.callback(allocation.free)
        segment = Segment(tuple(map(_empty_dispatch, kernels)), barriers=frozenset(range(len(kernels))))
        blocks = {PLACEHOLDER.block: Block(allocation, 0, PLACEHOLDER.size)}
        recording = record(device, pipelines, tables, [segment], blocks, [queue.family])
        owner.enter_context(recording.owner)
        fence = device.create(owner, "Fence")
        info = vk.struct("SubmitInfo", commandBufferCount=1, pCommandBuffers=recording.buffers[0])
        try:
            with queue.lock:
                vk.call("QueueSubmit", queue.handle, 1, info, fence)
        except DeviceLostError as error:
            device.lose(error)
            raise
        try:
            vk.call("WaitForFences", device.handle, 1, [fence], True, vk.FOREVER)
        except LaharError as error:
            device.lose(error)
            device.drain()


def _empty_dispatch(kernel: Kernel) -> Dispatch:
    bindings, constants = (PLACEHOLDER,) * len(kernel.slots), (0,) * len(kernel.parameters)
    return Dispatch(kernel, bindings, constants, groups=0, sizes=(0,) * len(kernel.sizes))
