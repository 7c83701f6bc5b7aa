"""Proves that a plan is free of races. Software drivers hide a missing barrier, so comparing results cannot.

It shares no logic with the code that places barriers, and takes the accesses from the commands' own bindings.
"""

from collections import defaultdict

import numpy as np

from lahar.scheduler.plan import Plan
from lahar.workers.segments import BlockName


def verify(plan: Plan) -> None:
    """Raises AssertionError unless every two conflicting accesses are ordered, and all lie inside their blocks."""
    segments = plan._segments
    count = 1 + max((segment.queue for segment in segments), default=0)
    issued = [0] * count
    # done[q][p] is how many of queue p's commands are known to be over when queue q's next one starts.
    done = np.zeros((count, count), int)
    done_after: list[np.ndarray[tuple[int], np.dtype[np.int64]]] = []
    accesses: defaultdict[BlockName, list[tuple[int, ...]]] = defaultdict(list)
    for place, segment in enumerate(segments):
        queue = segment.queue
        for earlier in segment.waits:
            if earlier >= place:
                raise AssertionError(f"segment {place} waits for segment {earlier}, which is submitted after it")
            done[queue] = np.maximum(done[queue], done_after[earlier])
        for number, command in enumerate(segment.commands):
            if number in segment.barriers:
                done[queue, queue] = issued[queue]
            for writes, regions in enumerate((command.reads, command.writes)):
                for block, offset, size in regions:
                    if offset < 0 or size <= 0 or offset + size > plan._block_bytes[block]:
                        raise AssertionError(f"bytes {offset} to {offset + size} are not in block {block}")
                    accesses[block].append((offset, offset + size, writes, queue, issued[queue], *done[queue]))
            issued[queue] += 1
        done_after.append(done[queue].copy())
        done_after[-1][queue] = issued[queue]

    for block, listed in accesses.items():
        table = np.array(listed)
        for place, (start, end, writes, queue, number, *over) in enumerate(listed):
            starts, ends, wrote, queues, numbers = table[:place, :5].T
            conflicts = (
                (starts < end) & (ends > start) & (wrote + writes > 0) & ((queues != queue) | (numbers != number))
            )
            if (races := np.flatnonzero(conflicts & (numbers >= np.array(over)[queues]))).size:
                raise AssertionError(
                    f"command {number} of queue {queue} races with command {numbers[races[0]]} of queue "
                    f"{queues[races[0]]} over bytes {start} to {end} of block {block}"
                )
