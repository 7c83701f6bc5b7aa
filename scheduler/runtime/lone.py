"""The warm path: a run that has the device to itself needs no task, no thread and no lease.

If everything that a run needs is ready and free, it is submitted on the spot, in whichever thread asked for it. It
borrows the blocks that the allocator would have given it, and writes nothing in the engine's accounts. That is safe
for as long as nothing else in the engine moves, which holds between two checkpoints of a trio task, and while the
engine's loop sleeps and is kept from waking. It also leaves nothing half done if Ctrl-C strikes.

    submit_alone ──> outputs(seconds) ──> the outputs
                         │ the device is not done, and the engine must go on
                         └──> hand_over: takes a lease on those very blocks, and ends as a job like any other

Everything else, such as a first run, several stages or segments, or a wait for memory, goes through `Executable.run`.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from lahar.graphs.errors import LaharError
from lahar.graphs.tracing.stages import Stage
from lahar.scheduler.memory.copying import INLINE_COPY_BYTES
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray, Tensor
from lahar.scheduler.runtime.compiler import Prepared
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.executor import bind_tensors, misfit
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.runtime.jobs import Job
from lahar.scheduler.runtime.mapped import read_outputs
from lahar.scheduler.runtime.request import Outputs
from lahar.workers.backend import Block, Submission
from lahar.workers.commands import BlockName


class Lone(Protocol):
    """A run that has been submitted on the warm path."""

    @property
    def brief(self) -> bool:
        """Whether it is likely to be over in less time than it takes to wake a thread."""

    def outputs(self, seconds: float) -> Outputs | None:
        """Blocks for at most that long. None if the device is still at work."""

    def hand_over(self) -> Job[Outputs]:
        """Call it in the engine's thread, before anything else happens there."""


class LoneRun(NamedTuple):
    executable: Executable
    prepared: Prepared
    blocks: Mapping[BlockName, Block]
    into: Mapping[str, Tensor]
    submission: Submission

    @property
    def brief(self) -> bool:
        return self.prepared.plan.segments[0].brief

    def outputs(self, seconds: float) -> Outputs | None:
        return self._read() if self.submission.wait(seconds) else None

    def hand_over(self) -> Job[Outputs]:
        executable, memory, weights = self.executable, self.executable.memory, self.executable.executor.weights
        executable.begin(lease := Lease(f"a run of {executable.name}", passing=True))
        weights.hold(lease, self.prepared.bundles)
        memory.store.hold(lease, [block for (kind, _), block in self.blocks.items() if kind == "tensor"])
        for name, need in self.prepared.plan.needs.items():
            block = memory.take(lease, need)
            assert block == self.blocks[name], "the allocator gives the block that it showed"
        wait = self.submission.hand_over()

        async def finish() -> Outputs:
            try:
                await wait()
                return self._read()
            finally:
                weights.release(lease)
                executable.end(lease)

        return executable.jobs.start(finish)

    def _read(self) -> Outputs:
        return {**read_outputs(self.prepared.plan, self.prepared.sizes, self.blocks), **self.into}


def submit_alone(
    executable: Executable,
    stage: Stage,
    feeds: Feeds,
    into: Mapping[str, Tensor],
    pools: Mapping[str, DeviceArray] = {},
) -> LoneRun | None:
    """Submits a run if nothing stands in its way, and otherwise leaves no trace."""
    executor, written = executable.executor, {name: executable.tensors.device_array(x) for name, x in into.items()}
    bindings, blocks = bind_tensors(feeds, (), {**written, **pools})
    if executable.traces.files or not (prepared := executor.compiler.find(stage, feeds, bindings)):
        return None
    plan = prepared.plan
    if not prepared.trace.is_whole or len(plan.segments) != 1 or plan.streams:
        return None
    if max(plan.feed_bytes, plan.output_bytes) > INLINE_COPY_BYTES:
        return None
    if (written and misfit(prepared, written)) or not executable.tensors.are_held(
        [*feeds.tensors.values(), *written.values()]
    ):
        return None
    for bundle in prepared.bundles:
        if bundle.block is None:
            return None
        blocks[bundle.name] = bundle.block
    for name, need in plan.needs.items():
        if name[1] or not (block := executor.memory.peek(need)):  # A second block of a kind would get the same place.
            return None
        blocks[name] = block
    if not (submission := executor.backend.ready(plan.segments, blocks, plan)):
        return None
    executor.write_feeds(prepared, feeds.arrays, blocks)
    try:
        submission.submit(prepared.sizes)
    except LaharError:  # The long way meets it again, and knows when to free memory and retry.
        return None
    return LoneRun(executable, prepared, blocks, into, submission)
