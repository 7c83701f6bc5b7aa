"""Proves that a plan is free of races, and that no tensor is overwritten while it is needed.

Software drivers hide a missing barrier, so comparing results cannot show the first. This file shares no logic with the
code that places tensors and barriers. The tests run it on every plan that they make.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from lahar.graphs.ir.values import Value
from lahar.scheduler.planning.plan import DetailedPlan
from lahar.workers.commands import BlockName, Command, Evaluation, Region, Segment, Transfer


def verify(plan: DetailedPlan) -> None:
    """Raises AssertionError if the plan could give a wrong answer."""
    verify_ordering(plan.segments, plan.block_bytes)
    verify_contents(plan)


def verify_contents(plan: DetailedPlan) -> None:
    """Follows which value each region holds, step by step, and checks that every reader finds the one that it wants."""
    regions, computed = plan.placement.regions, {x for step in plan.steps for x in step.results}
    intact = {x: region for x, region in regions.items() if x not in computed and not x.folded}

    def demand(values: Iterable[Value], reader: str) -> None:
        if lost := [x for x in values if regions[x].block[0] != "weights" and x not in intact]:
            raise AssertionError(f"{reader} needs {lost[0]}, which has been overwritten or is not yet computed")

    def overwrite(region: Region, value: Value) -> None:
        if region.block[0] == "weights" or (region.block[0] == "tensor" and region.block[1] not in writable):
            raise AssertionError(f"{value} is written to block {region.block}, which the run may only read")
        for x, (block, offset, size) in list(intact.items()):
            if block == region.block and offset < region.offset + region.size and region.offset < offset + size:
                del intact[x]
        intact[value] = region

    writable = set(plan.placement.written.values())
    # A phase's weights may be written at any time from the start of the phase before it, until its own start.
    loads = {phase.steps[0]: after.loads for phase, after in pairwise(plan.phases)}
    for x, region in plan.phases[0].loads.items():
        overwrite(region, x)
    for number, (step, commands) in enumerate(plan.steps.items()):
        for x, region in loads.get(step, {}).items():
            overwrite(region, x)
        demand(step.operands, f"step {number}")
        for x in step.results:
            overwrite(regions[x], x)
        reads = [x for member in step.members for x in member.inputs if x in step.operands]
        first_commands = iter(commands)
        for new, old in step.overwrites.items():
            if regions[old] == regions[new]:
                reads.remove(old)
            elif not _fills(next(first_commands, commands[0]), regions[old], regions[new]):
                raise AssertionError(f"step {number} neither lies in the place of {old} nor starts by copying it")
        demand([*reads, *step.results], f"step {number}, as it writes its results,")
    demand(plan.placement.results, "the caller")


def _fills(command: Command, old: Region, new: Region) -> bool:
    """Whether a command gives an in-place step's result its first contents. NumPy always writes all of a result."""
    return isinstance(command, Evaluation) or command == Transfer(old, new)


def verify_ordering(segments: Sequence[Segment], block_bytes: Mapping[BlockName, int]) -> None:
    """Checks that every two conflicting accesses are ordered, and that all lie inside their blocks."""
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
                    if offset < 0 or size <= 0 or offset + size > block_bytes[block]:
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
