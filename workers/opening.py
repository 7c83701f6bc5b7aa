"""Starts the crew for a device, and ends it."""

import os
import warnings
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import trio

from lahar.graphs.errors import DeviceError
from lahar.workers.crew import Crew
from lahar.workers.host import HostCrew
from lahar.workers.vulkan_crew import VulkanCrew

_openers: list[int] = []
"""The process behind each open device. A forked child inherits the list, but none of the driver's threads."""


@asynccontextmanager
async def open_crew(device: str | int, workers: int | None) -> AsyncIterator[Crew]:
    if device != "host" and set(_openers) - {os.getpid()}:
        raise DeviceError("this process was forked while a device was open. Start processes with the 'spawn' method.")
    with ExitStack() as owner:
        try:
            crew = None if device == "host" else await trio.to_thread.run_sync(VulkanCrew, owner, device, workers)
        except DeviceError as error:
            if device != "auto":
                raise
            warnings.warn(f"Lahar is running on the host, with NumPy, because {error}", RuntimeWarning, stacklevel=1)
            crew = None
        if crew is None:
            yield HostCrew(workers)
            return

        _openers.append(os.getpid())
        owner.callback(_openers.pop)
        async with trio.open_nursery() as nursery:
            for worker in crew.queue_workers:
                nursery.start_soon(worker.serve)
            try:
                yield crew
            finally:
                for worker in crew.queue_workers:
                    worker.stop()
