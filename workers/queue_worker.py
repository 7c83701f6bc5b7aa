"""The trio task that owns a Vulkan queue."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import trio

from lahar.graphs.errors import DeviceLostError, LaharError
from lahar.workers import vk
from lahar.workers.device import Device, Queue

IN_FLIGHT = 2
"""One segment running and one ready keeps the device busy, and keeps cancellation and sharing prompt."""

MOMENT = 300_000
"""Nanoseconds."""


@dataclass(eq=False)
class Ticket:
    """One segment's way through a worker."""

    worker: QueueWorker
    commands: vk.Handle
    waits: Sequence[Ticket]
    brief: bool
    value: int = 0
    """What the worker's semaphore reaches when the device has passed it. 0 until it is submitted."""
    began: float = 0
    """When it was submitted or, if later, when the one before it was seen to pass."""
    ended: float = 0
    error: LaharError | None = None
    submitted: trio.Event = field(default_factory=trio.Event)
    passed: trio.Event = field(default_factory=trio.Event)

    def end(self, error: LaharError | None = None) -> None:
        self.error, self.ended = error and copy(error), time.perf_counter()
        self.submitted.set()
        self.passed.set()


class QueueWorker(trio.abc.Instrument):
    """Submits segments first come, first served, and learns from a timeline semaphore when they have passed.

    A thread blocks on the semaphore while anything is in flight. Beside a busy trio task that thread can starve for
    the GIL, so the semaphore is also read on each turn of the trio loop.
    """

    def __init__(self, device: Device, number: int, queue: Queue, owner: ExitStack) -> None:
        self.number, self.queue = number, queue
        self.runs = 0
        self._device = device
        timeline = vk.struct("SemaphoreTypeCreateInfo", semaphoreType=vk.SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = device.create(owner, "Semaphore", pNext=timeline)
        # Making these anew would take longer than submitting them.
        self._timeline = vk.struct(
            "TimelineSemaphoreSubmitInfo", signalSemaphoreValueCount=1, pSignalSemaphoreValues=vk.array("uint64_t", 1)
        )
        self._submission = vk.struct(
            "SubmitInfo",
            pNext=self._timeline,
            commandBufferCount=1,
            pCommandBuffers=vk.array("VkCommandBuffer", 1),
            signalSemaphoreCount=1,
            pSignalSemaphores=vk.array("VkSemaphore", [self._semaphore]),
        )
        self._moment = self._waiting_info()
        self._submitted = self._reached = 0
        self._waiting: deque[Ticket] = deque()
        self._in_flight: deque[Ticket] = deque()
        self._awaited: SimpleQueue[int | None] = SimpleQueue()
        self._wake = trio.Event()
        self._stopping = False

    def enqueue(self, commands: vk.Handle, waits: Sequence[Ticket], *, brief: bool) -> Ticket:
        """The tickets in `waits` must have been submitted: waiting on a later submission deadlocks a shared queue."""
        ticket = Ticket(self, commands, waits, brief)
        if self._waiting or self._in_flight:
            self._waiting.append(ticket)
            self._wake.set()
        else:
            self._submit(ticket)  # An idle worker need not be woken first.
        return ticket

    def withdraw(self, ticket: Ticket) -> None:
        if not ticket.submitted.is_set():
            self._waiting.remove(ticket)
            ticket.end()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Ends only by `stop`, because a cancelled run still has to learn when its memory is free."""
        watcher = threading.Thread(target=self._watch, args=[trio.lowlevel.current_trio_token()], daemon=True)
        watcher.start()
        try:
            with trio.CancelScope(shield=True):
                while not self._stopping:
                    await self._wake.wait()
                    self._wake = trio.Event()
                    self._retire()
                    while self._waiting and len(self._in_flight) < IN_FLIGHT:
                        self._submit(self._waiting.popleft())
        finally:
            self._awaited.put(None)
            watcher.join()

    def after_io_wait(self, timeout: float) -> None:
        if timeout == 0 and not self._wake.is_set():
            try:
                self._reach(vk.output("GetSemaphoreCounterValue", "uint64_t", self._device.handle, self._semaphore))
            except LaharError as error:
                self._device.lose(error)

    def _reach(self, value: int) -> None:
        if value > self._reached:
            self._reached = min(value, self._submitted)
            self._wake.set()

    def _retire(self) -> None:
        while self._in_flight and self._in_flight[0].value <= self._reached:
            self._in_flight.popleft().end(self._device.lost)
            if self._in_flight:
                self._in_flight[0].began = time.perf_counter()
            else:
                trio.lowlevel.remove_instrument(self)

    def _submit(self, ticket: Ticket) -> None:
        if self._device.lost:
            ticket.end(self._device.lost)
            return
        value, waits, info, timeline = self._submitted + 1, ticket.waits, self._submission, self._timeline
        info.pCommandBuffers[0], timeline.pSignalSemaphoreValues[0] = ticket.commands, value
        info.waitSemaphoreCount = timeline.waitSemaphoreValueCount = len(waits)
        if waits:
            info.pWaitSemaphores = semaphores = vk.array("VkSemaphore", [other.worker._semaphore for other in waits])
            info.pWaitDstStageMask = stages = vk.array("uint32_t", [vk.PIPELINE_STAGE_ALL_COMMANDS_BIT] * len(waits))
            timeline.pWaitSemaphoreValues = values = vk.array("uint64_t", [other.value for other in waits])
            self._pointees = semaphores, stages, values
        ticket.began = time.perf_counter()
        try:
            with self.queue.lock:
                vk.call("QueueSubmit", self.queue.handle, 1, info, vk.ffi.NULL)
        except LaharError as error:
            if isinstance(error, DeviceLostError):
                self._device.lose(error)
            ticket.end(error)
            return
        self._submitted = ticket.value = value
        if ticket.brief and not self._in_flight and self._passes_at_once(value):
            self._reached = value
            ticket.end(self._device.lost)
            return
        self._in_flight.append(ticket)
        self._awaited.put(value)
        trio.lowlevel.add_instrument(self)
        ticket.submitted.set()

    def _passes_at_once(self, value: int) -> bool:
        """Holding up the loop for a moment is quicker than waking the watcher and being woken by it."""
        self._moment.pValues[0] = value
        try:
            return bool(vk.call("WaitSemaphores", self._device.handle, self._moment, MOMENT) == vk.SUCCESS)
        except LaharError as error:
            self._device.lose(error)
            return False

    def _waiting_info(self) -> Any:
        semaphores, values = vk.array("VkSemaphore", [self._semaphore]), vk.array("uint64_t", 1)
        return vk.struct("SemaphoreWaitInfo", semaphoreCount=1, pSemaphores=semaphores, pValues=values)

    def _watch(self, token: trio.lowlevel.TrioToken) -> None:
        info = self._waiting_info()
        for value in iter(self._awaited.get, None):
            info.pValues[0] = value
            try:
                vk.call("WaitSemaphores", self._device.handle, info, vk.FOREVER)
            except LaharError as error:
                self._device.lose(error)
                self._device.drain()
            token.run_sync_soon(self._reach, value)
