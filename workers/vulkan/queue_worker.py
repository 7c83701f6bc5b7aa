"""The trio task that owns a Vulkan queue: it submits command buffers, and reports when the device has finished them.

A segment is one submission of bounded work. Its ticket goes through three states:

    enqueue() --> waiting --vkQueueSubmit--> in flight --the timeline semaphore reaches its value--> passed
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any
from weakref import WeakKeyDictionary

import trio

from lahar.graphs.errors import DeviceLostError, LaharError
from lahar.workers import eager
from lahar.workers.commands import Span
from lahar.workers.eager import Eager, apply_or_journal, ensure_task
from lahar.workers.vulkan import vk
from lahar.workers.vulkan.device import Device, Queue
from lahar.workers.vulkan.pipelines import cores

IN_FLIGHT = 2
"""The most segments submitted at once. Two keep the device busy, and more would delay cancellation and other runs."""

INLINE_WAIT = 300e-6
"""How many seconds the trio loop may block for a brief segment.

Waiting in place is cheaper than waking a thread: on lavapipe, a tiny dispatch's round trip measured 60 µs in place and
180 µs through a thread.
"""

POLL_INTERVAL = 5e-3
"""How many seconds a caller's thread waits for the device before it looks whether the loop wants the engine back."""

SPIN = 250e-6
"""A wait in place polls, and does not sleep, from this many seconds before a GPU is due until as many after. …"""


@dataclass(eq=False)
class Ticket:
    """Tracks one segment from `enqueue` until the device has finished it, or it has failed or been withdrawn."""

    worker: QueueWorker
    commands: Any
    """A C array of command buffers."""
    waits: Sequence[Ticket]
    """Segments on other queues that must finish first."""
    value: int = 0
    """The value of the worker's timeline semaphore once it has finished. It is 0 until it is submitted."""
    began: float = 0
    """When it was submitted or, if later, when the one before it was seen to finish."""
    ended: float = 0
    error: LaharError | None = None
    submitted: trio.Event = field(default_factory=trio.Event)
    finished: trio.Event = field(default_factory=trio.Event)
    """Set when the device no longer uses the segment's memory. `error` then tells whether it failed."""

    def end(self, error: LaharError | None = None) -> None:
        self.error, self.ended = error and copy(error), time.perf_counter()
        self.submitted.set()
        self.finished.set()


class QueueWorker(trio.abc.Instrument):
    """Submits segments first come, first served, and learns from a timeline semaphore when they have finished.

    A watcher thread blocks on the semaphore while anything is in flight. Beside a busy trio task that thread can
    starve for the GIL, so the worker is also a trio instrument that polls the semaphore in each iteration of the loop.
    """

    def __init__(self, device: Device, number: int, queue: Queue, owner: ExitStack) -> None:
        self.number, self.queue = number, queue
        self.runs = 0
        """How many runs are using this worker."""
        self._device = device
        timeline = vk.struct("SemaphoreTypeCreateInfo", semaphoreType=vk.SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = device.create(owner, "Semaphore", pNext=timeline)
        # These structs are reused, since building them takes longer than a submission does.
        self._timeline = vk.struct(
            "TimelineSemaphoreSubmitInfo", signalSemaphoreValueCount=1, pSignalSemaphoreValues=vk.array("uint64_t", 1)
        )
        self._submission = vk.struct(
            "SubmitInfo",
            pNext=self._timeline,
            signalSemaphoreCount=1,
            pSignalSemaphores=vk.array("VkSemaphore", [self._semaphore]),
        )
        self._pointees: tuple[Any, ...] = ()
        """Keeps alive the arrays that the reused structs point to."""
        self._inline_wait = self._new_wait_info()
        self._awaited_value = self._inline_wait.pValues
        self._submitted = self._reached = 0
        """The last value that a submission signals, and the highest that the semaphore is known to have reached."""
        self._waiting: deque[Ticket] = deque()
        self._in_flight: deque[Ticket] = deque()
        self._awaited: SimpleQueue[int | None] = SimpleQueue()
        """The values for the watcher thread to wait for. None stops it."""
        self._wake = trio.Event()
        self._stopping = False
        # A software driver needs every core for itself, and any driver's threads need one.
        self._spins = device.adapter.kind in ("discrete", "integrated") and cores() > 1
        self._durations: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
        """How many seconds each array of command buffers took when it last ran alone. It is kept only for spinning."""

    async def perform(self, commands: Any, *, brief: bool) -> Span:
        """Runs a run's only segment, without a task if it can. However it ends, the device is done with it by then."""
        if not (run := eager.current()):
            await trio.lowlevel.checkpoint_if_cancelled()
        if self._waiting or self._in_flight:
            await ensure_task()
            ticket = self.enqueue(commands, ())
        else:
            began, value = time.perf_counter(), self._queue_submit(commands, ())
            due = began + self._durations.get(commands, 0) if self._spins else math.inf
            if self._wait_in_place(value, due, run, brief=brief):
                self._device.check()
                span = Span(self.number, began, time.perf_counter())
                if self._spins:
                    self._durations[commands] = span.seconds
                return span
            apply_or_journal(self._watch_ticket, ticket := Ticket(self, commands, (), value, began))
            await ensure_task()
        try:
            await ticket.finished.wait()
        finally:
            await self.cancel_or_wait(ticket)
        if ticket.error:
            raise ticket.error
        return Span(self.number, ticket.began, ticket.ended)

    def enqueue(self, commands: Any, waits: Sequence[Ticket]) -> Ticket:
        """Queues command buffers, to run after the tickets in `waits`.

        Those must have been submitted already: waiting on a later submission deadlocks a shared queue.
        """
        ticket = Ticket(self, commands, waits)
        if self._waiting or self._in_flight:
            self._waiting.append(ticket)
            self._wake.set()
        else:
            self._submit(ticket)  # An idle worker need not be woken first.
        return ticket

    async def cancel_or_wait(self, ticket: Ticket) -> None:
        """Cancels a ticket that still waits. One that has been submitted is waited for, even under cancellation."""
        if not ticket.submitted.is_set():
            self._waiting.remove(ticket)
            ticket.end()
        if not ticket.finished.is_set():
            with trio.CancelScope(shield=True):
                await ticket.finished.wait()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Retires finished segments and submits waiting ones, until `stop` is called.

        It is shielded from cancellation, because a cancelled run still has to learn when its memory is free.
        """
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
        """Trio's hook. A timeout of 0 means that the loop is busy, so the watcher thread may be starved."""
        if timeout == 0 and not self._wake.is_set():
            try:
                self._reach(self._counter(self._awaited_value))
            except LaharError as error:
                self._device.lose(error)

    def _counter(self, pointer: Any) -> int:
        """Returns the semaphore's value. After a GPU reset, some drivers report success and set it to 2⁶⁴ − 1."""
        vk.call("GetSemaphoreCounterValue", self._device.handle, self._semaphore, pointer)
        value: int = pointer[0]
        if value > self._submitted:
            raise DeviceLostError("the device was lost in a reset of the GPU. Close this engine and open a new one.")
        return value

    def _reach(self, value: int) -> None:
        """Notes that the semaphore has reached `value`, and wakes `serve` if that is news."""
        if value > self._reached:
            self._reached = value
            self._wake.set()

    def _retire(self) -> None:
        while self._in_flight and self._in_flight[0].value <= self._reached:
            self._in_flight.popleft().end(self._device.lost)
            if self._in_flight:
                self._in_flight[0].began = time.perf_counter()
            else:
                trio.lowlevel.remove_instrument(self)

    def _submit(self, ticket: Ticket) -> None:
        try:
            self._device.check()
            ticket.began = time.perf_counter()
            ticket.value = self._queue_submit(ticket.commands, ticket.waits)
        except LaharError as error:
            ticket.end(error)
        else:
            self._watch_ticket(ticket)

    def _wait_in_place(self, value: int, due: float, run: Eager[Any] | None, *, brief: bool) -> bool:
        """Blocks this thread for a while, and returns whether the semaphore has reached `value`.

        The trio loop blocks only for a brief segment. A caller's own thread blocks until the loop has other work.
        """
        while run and run.may_block() and not self._device.lost:
            if self._wait_for(value, _sleep_time(due, POLL_INTERVAL)):
                return True
        deadline = time.perf_counter() + INLINE_WAIT
        while brief and (left := deadline - time.perf_counter()) > 0 and not self._device.lost:
            if self._wait_for(value, _sleep_time(due, left)):
                return True
        return False

    def _queue_submit(self, commands: Any, waits: Sequence[Ticket]) -> int:
        """Calls vkQueueSubmit, and returns the value that the semaphore will reach when the commands have finished."""
        self._submitted += 1  # First, so that no interrupt can make two submissions signal one value.
        info, timeline = self._submission, self._timeline
        info.pCommandBuffers, info.commandBufferCount = commands, len(commands)
        timeline.pSignalSemaphoreValues[0] = self._submitted
        if waits or self._pointees:
            info.waitSemaphoreCount = timeline.waitSemaphoreValueCount = len(waits)
            self._pointees = ()
        if waits:
            info.pWaitSemaphores = semaphores = vk.array("VkSemaphore", [other.worker._semaphore for other in waits])
            info.pWaitDstStageMask = stages = vk.array("uint32_t", [vk.PIPELINE_STAGE_ALL_COMMANDS_BIT] * len(waits))
            timeline.pWaitSemaphoreValues = values = vk.array("uint64_t", [other.value for other in waits])
            self._pointees = semaphores, stages, values
        try:
            with self.queue.lock:
                vk.call("QueueSubmit", self.queue.handle, 1, info, vk.ffi.NULL)
        except DeviceLostError as error:
            self._device.lose(error)
            raise
        return self._submitted

    def _wait_for(self, value: int, seconds: float) -> bool:
        """Blocks for at most that long, and returns whether the semaphore has reached `value`."""
        self._awaited_value[0] = value
        try:
            if vk.call("WaitSemaphores", self._device.handle, self._inline_wait, int(seconds * 1e9)) != vk.SUCCESS:
                return False
            self._counter(self._awaited_value)
        except LaharError as error:
            self._device.lose(error)
            return False
        self._reached = value
        return True

    def _watch_ticket(self, ticket: Ticket) -> None:
        """Watches for the end of a ticket that has been submitted."""
        self._in_flight.append(ticket)
        self._awaited.put(ticket.value)
        trio.lowlevel.add_instrument(self)
        ticket.submitted.set()

    def _new_wait_info(self) -> Any:
        semaphores, values = vk.array("VkSemaphore", [self._semaphore]), vk.array("uint64_t", 1)
        return vk.struct("SemaphoreWaitInfo", semaphoreCount=1, pSemaphores=semaphores, pValues=values)

    def _watch(self, token: trio.lowlevel.TrioToken) -> None:
        """The watcher thread: waits for each submitted value, and reports it to the trio loop."""
        info = self._new_wait_info()
        for value in iter(self._awaited.get, None):
            info.pValues[0] = value
            try:
                vk.call("WaitSemaphores", self._device.handle, info, vk.FOREVER)
                self._counter(info.pValues)
            except LaharError as error:
                self._device.lose(error)
                self._device.drain()
            token.run_sync_soon(self._reach, value)


def _sleep_time(due: float, most: float) -> float:
    """Returns how long the next wait may sleep: until `SPIN` before `due`, and then not at all until `SPIN` after."""
    early = due - time.perf_counter()
    return most if early < -SPIN else min(max(early - SPIN, 0), most)
