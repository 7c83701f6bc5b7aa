"""GPU timestamp queries for the profiler, and their conversion to seconds on the host's clock."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from lahar.workers.commands import Segment, Span
from lahar.workers.vulkan import vk
from lahar.workers.vulkan.device import Device
from lahar.workers.vulkan.vendors import times_each_command


class Clock(NamedTuple):
    """A queue family's timestamp counter, which wraps round after `bits` bits."""

    bits: int
    tick: float
    """The length of one count, in seconds."""

    def spans(self, stamps: Sequence[Sequence[int]], seen: Sequence[Span]) -> list[list[Span]]:
        """Returns each command's start and end on the host's clock, for segments that one queue ran in order.

        For each segment, `stamps` has its timestamps and `seen` has when the host saw it begin and end.
        """
        counts = [count for own in stamps for count in own]
        elapsed = accumulate(((b - a) % (1 << self.bits) * self.tick for a, b in pairwise(counts)), initial=0.0)
        times = [list(islice(elapsed, len(own))) for own in stamps]
        # The host always sees a segment end late, so the smallest gap is the best estimate of the clocks' offset.
        offset = min(span.end - own[-1] for span, own in zip(seen, times, strict=True))
        return [
            [Span(span.worker, offset + start, offset + end) for start, end in pairwise(own)]
            for span, own in zip(seen, times, strict=True)
        ]


def clocks(device: Device) -> dict[int, Clock]:
    """Returns the clock of each queue family that supports timestamps, by the family's index."""
    if not times_each_command(device.adapter):
        return {}
    adapter = device.adapter.handle
    properties = vk.output("GetPhysicalDeviceProperties", "VkPhysicalDeviceProperties", adapter)
    families = vk.listing("GetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", adapter)
    tick = properties.limits.timestampPeriod * 1e-9
    return {number: Clock(x.timestampValidBits, tick) for number, x in enumerate(families) if x.timestampValidBits}


class TimestampQueries:
    """The timestamp query pool of one segment: a query before each command, and one after the last."""

    def __init__(self, device: Device, owner: ExitStack, segment: Segment) -> None:
        self._device, self._count = device, len(segment.commands) + 1
        self._pool = device.create(owner, "QueryPool", queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=self._count)

    def write(self, buffer: vk.Handle, number: int) -> None:
        """Records query `number` in a command buffer. The device takes it when all earlier commands have finished."""
        if number == 0:
            vk.call("CmdResetQueryPool", buffer, self._pool, 0, self._count)
        vk.call("CmdWriteTimestamp", buffer, vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pool, number)

    def read(self) -> list[int]:
        """Returns the raw counts. The segment must have finished."""
        counts, flags = vk.array("uint64_t", self._count), vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        size = vk.ffi.sizeof(counts)
        vk.call("GetQueryPoolResults", self._device.handle, self._pool, 0, self._count, size, counts, 8, flags)
        return list(counts)
