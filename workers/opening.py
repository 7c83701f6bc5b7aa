"""Starts and ends the backend for a device."""

import os
import warnings
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import TypeAlias

import trio

from lahar.graphs.errors import DeviceError, InputError
from lahar.workers.backend import Backend
from lahar.workers.host import HostBackend
from lahar.workers.vulkan import discovery, missing_driver
from lahar.workers.vulkan.backend import VulkanBackend

DeviceChoice: TypeAlias = str | int | Sequence[str | int]

_openers: list[int] = []
"""The id of the process that opened each open device. A forked child inherits the list, but no driver's threads."""


def chosen_devices(choice: DeviceChoice) -> Sequence[str | int]:
    """Returns a caller's `device` as a list.

    With "all", a software driver counts only if there is no GPU, since it would take the cores that feed one.
    """
    if isinstance(choice, list | tuple | range):
        if not choice:
            raise InputError("the list of devices is empty")
        return choice
    if choice != "all":
        return [choice]  # type: ignore[list-item]
    found = discovery.describe_devices()
    if not (gpus := [x for x in found if x["kind"] != "software"]):
        missing_driver.warn_once()
    return [x["index"] for x in gpus or found]


@asynccontextmanager
async def open_backend(device: str | int, workers: int | None, queues: int) -> AsyncIterator[Backend]:
    """Opens one device, and serves its queues inside the block. "auto" falls back to the host, with a warning."""
    if device != "host" and set(_openers) - {os.getpid()}:
        raise DeviceError("this process was forked while a device was open. Start processes with the 'spawn' method.")
    with ExitStack() as owner:
        try:
            start = partial(VulkanBackend, owner, device, workers, queues)
            backend = None if device == "host" else await trio.to_thread.run_sync(start)
        except DeviceError as error:
            if device != "auto":
                raise
            warnings.warn(f"Lahar is running on the host, with NumPy, because {error}", RuntimeWarning, stacklevel=1)
            backend = None
        if backend is None:
            yield HostBackend(workers)
            return

        _openers.append(os.getpid())
        owner.callback(_openers.pop)
        async with trio.open_nursery() as nursery:
            for worker in backend.queue_workers:
                nursery.start_soon(worker.serve)
            try:
                yield backend
            finally:
                for worker in backend.queue_workers:
                    worker.stop()
