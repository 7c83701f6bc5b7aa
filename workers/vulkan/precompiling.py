"""Has lavapipe compile kernels while Python is still building the next ones.

Lavapipe makes a kernel's machine code at its first dispatch, on the queue's own thread, and that takes longer than
building the kernel did. A dispatch of no workgroups is enough to set it off. Other drivers compile when a pipeline is
created, which `Pipelines` does on all cores.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial

import trio

from lahar.graphs.errors import LaharError
from lahar.shaders.kernel import Kernel
from lahar.workers.backend import Block
from lahar.workers.commands import BlockName, Dispatch, Region, Segment, alone
from lahar.workers.vulkan import memory
from lahar.workers.vulkan.device import Device
from lahar.workers.vulkan.queue_worker import IN_FLIGHT, QueueWorker, Ticket
from lahar.workers.vulkan.recording import Recording

UNTOUCHED = Region(("arena", 0), 0, 256)
"""Stands in for every tensor, since Vulkan wants valid descriptors even for a dispatch that does nothing."""


def empty_dispatch(kernel: Kernel) -> Dispatch:
    bindings, constants = (UNTOUCHED,) * len(kernel.slots), (0,) * len(kernel.parameters)
    return Dispatch(kernel, bindings, constants, groups=0, sizes=(0,) * len(kernel.sizes))


def untouched_block(device: Device, owner: ExitStack) -> Block:
    allocation = memory.allocate(device, UNTOUCHED.size, staging=False)
    owner.callback(allocation.free)
    return Block(allocation, 0, UNTOUCHED.size)


class Precompiler(trio.abc.AsyncResource):
    """It serves one plan, on the first of `workers`, which must count it as a run until it is closed."""

    def __init__(
        self,
        device: Device,
        workers: Sequence[QueueWorker],
        record: Callable[[Sequence[Segment], Mapping[BlockName, Block], Sequence[int]], Recording],
    ) -> None:
        self._device, self._workers, self._record = device, workers, record
        self._owner, self._tickets = ExitStack(), list[Ticket]()

    def offer(self, kernel: Kernel) -> None:
        """Called in the planner's thread. If the driver is busy, or anything fails, the kernel is left to the run."""
        self._tickets = [ticket for ticket in self._tickets if not ticket.finished.is_set()]
        if len(self._tickets) == IN_FLIGHT or sum(worker.runs for worker in self._workers) > 1:
            return
        worker = self._workers[0]
        empty = empty_dispatch(kernel)
        with suppress(LaharError):
            self._device.check()
            recording = self._record([alone(empty)], {UNTOUCHED.block: self._block}, [worker.queue.family])
            self._owner.enter_context(recording.owner)
            enqueue = partial(worker.enqueue, recording.buffers[0], ())
            self._tickets.append(trio.from_thread.run_sync(enqueue))

    async def aclose(self) -> None:
        with self._owner:
            for ticket in reversed(self._tickets):
                await ticket.worker.recall(ticket)

    @cached_property
    def _block(self) -> Block:
        return untouched_block(self._device, self._owner)
