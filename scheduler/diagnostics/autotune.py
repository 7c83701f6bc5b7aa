"""Autotuning: times the candidate kernels for each heavy step on its real operands, and keeps the fastest right one."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import trio

from lahar.graphs.errors import DeviceError, UnsupportedError
from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.ir.steps import Step
from lahar.scheduler.diagnostics.stepping import PausedRun, Stepper
from lahar.scheduler.runtime.executable import Executable
from lahar.shaders.selection import candidates
from lahar.shaders.tuning import add_winners
from lahar.workers.commands import Command, Dispatch, single_command_segment

ROUNDS = 7
MARGIN = 0.97
"""To win, a kernel must take less than this fraction of the time of the one whose estimated cost is least."""


class TuningResult(NamedTuple):
    """How the candidate kernels did on one step."""

    layer: str
    seconds: dict[str, float]
    """The time of each candidate that was right, in the order of their estimated costs."""
    wrong: list[str]
    winner: str
    spilling: list[str]
    """The candidates that were left out, since the driver says that they spill more registers than another."""


class Autotuner(Stepper):
    """An observer that races the kernels for each distinct step. `save` keeps the winners for later plans."""

    def __init__(self, executable: Executable) -> None:
        super().__init__(executable)
        self._target = executable.backend.target
        self.results: dict[str, TuningResult] = {}

    async def run_step(self, paused: PausedRun, step: Step, commands: Sequence[Command]) -> None:
        planner, sizes, regions = paused.observed.planner, paused.observed.sizes, paused.observed.plan.placement.regions
        configs = {} if step.core is None else {str(x): x for x in candidates(step, planner.target, sizes)}
        if not (commands and len(configs) > 1):
            await paused.execute(commands)
            return

        async def dispatches(name: str) -> list[Dispatch]:
            return await trio.to_thread.run_sync(planner.dispatches, step, Bucket.of(sizes), regions, configs[name])

        if (case := planner.kernels.tuning_key(step, sizes)) not in self.results:
            rivals = {}
            for name in configs:
                try:
                    rivals[name] = await dispatches(name)
                except UnsupportedError:  # It passes a limit of the device's that another does not.
                    continue
            self.results[case] = await _race(paused, step, rivals)
        winner = self.results[case].winner  # A loop may come back to a case at sizes that have other candidates.
        await paused.execute(await dispatches(winner) if winner in configs else commands)

    def save(self) -> None:
        add_winners(self._target, {case: result.winner for case, result in self.results.items()})


async def _race(paused: PausedRun, step: Step, rivals: dict[str, list[Dispatch]]) -> TuningResult:
    """Checks each candidate against the host, times those that are right, and picks the winner."""
    assert step.core is not None
    wrong = [name for name, commands in rivals.items() if await paused.check_step(step, commands)]
    right = {name: commands[0].kernel for name, commands in rivals.items() if name not in wrong}
    spills = await trio.to_thread.run_sync(paused.backend.spills, list(right.values()))
    spilling = [name for name, kernel in right.items() if spills and spills[kernel] > min(spills.values())]
    times: dict[str, list[float]] = {name: [] for name in right if name not in spilling}
    if not times:
        raise DeviceError(f"no kernel computes layer {step.core.layer!r} as the host does. Try `lahar run --check`.")
    for _ in range(ROUNDS):  # In turns, since clocks and neighbours change.
        for name, own in times.items():
            spans = await paused.backend.measure(list(map(single_command_segment, rivals[name])), paused.blocks)
            own.append(sum(span.seconds for span in spans))
    seconds = {name: statistics.median(own) for name, own in times.items()}
    favourite, fastest = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    winner = fastest if seconds[fastest] < MARGIN * seconds[favourite] else favourite
    return TuningResult(step.core.layer, seconds, wrong, winner, spilling)
