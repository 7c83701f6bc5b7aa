"""Timestamp queries, and turning what they read into seconds on the host's clock."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from lahar.workers import vk
from lahar.workers.device import Device
from lahar.workers.segments import Segment, Span


class Clock(NamedTuple):
    """A queue family's counter."""

    bits: int
    tick: float
    """In seconds."""

    def spans(self, stamps: Sequence[Sequence[int]], seen: Sequence[Span]) -> list[list[Span]]:
        """The commands of segments that one queue ran in turn, from their stamps and from when the host saw each."""
        counts = [count for own in stamps for count in own]
        elapsed = accumulate(((b - a) % (1 << self.bits) * self.tick for a, b in pairwise(counts)), initial=0.0)
        moments = [list(islice(elapsed, len(own))) for own in stamps]
        # The host learns late that a segment has ended. The soonest that it ever did sets the clocks together.
        shift = min(span.end - own[-1] for span, own in zip(seen, moments, strict=True))
        return [
            [Span(span.worker, shift + start, shift + end) for start, end in pairwise(own)]
            for span, own in zip(seen, moments, strict=True)
        ]


def clocks(device: Device) -> dict[int, Clock]:
    """Of the queue families that have one."""
    adapter = device.adapter.handle
    properties = vk.output("GetPhysicalDeviceProperties", "VkPhysicalDeviceProperties", adapter)
    families = vk.listing("GetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", adapter)
    tick = properties.limits.timestampPeriod * 1e-9
    return {number: Clock(x.timestampValidBits, tick) for number, x in enumerate(families) if x.timestampValidBits}


class Stamps:
    """The queries of one segment: one before each command, and one after the last."""

    def __init__(self, device: Device, owner: ExitStack, segment: Segment) -> None:
        self._device, self._count = device, len(segment.commands) + 1
        self._pool = device.create(owner, "QueryPool", queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=self._count)

    def write(self, buffer: vk.Handle, number: int) -> None:
        """The device takes the stamp when all that comes before it has ended."""
        if number == 0:
            vk.call("CmdResetQueryPool", buffer, self._pool, 0, self._count)
        vk.call("CmdWriteTimestamp", buffer, vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pool, number)

    def read(self) -> list[int]:
        """The segment must have passed."""
        counts, flags = vk.array("uint64_t", self._count), vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        size = vk.ffi.sizeof(counts)
        vk.call("GetQueryPoolResults", self._device.handle, self._pool, 0, self._count, size, counts, 8, flags)
        return list(counts)
