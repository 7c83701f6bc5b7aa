"""Times the candidates for each heavy step, on its real operands, and keeps the fastest that is right."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import trio

from lahar.graphs.errors import DeviceError, UnsupportedError
from lahar.graphs.steps import Step
from lahar.scheduler.execution import Means
from lahar.scheduler.stepping import Paused, Stepper
from lahar.shaders.choice import candidates
from lahar.shaders.tuning import add_winners
from lahar.workers.segments import Command, Dispatch, alone

ROUNDS = 7
MARGIN = 0.97
"""A rival has to be clearly faster than the rule's own choice."""


class Contest(NamedTuple):
    layer: str
    seconds: dict[str, float]
    """Of the candidates that were right, the rule's favourite first."""
    wrong: list[str]
    winner: str


class Tuner(Stepper):
    def __init__(self, means: Means) -> None:
        super().__init__(means)
        self._target = means.crew.target
        self.contests: dict[str, Contest] = {}

    async def take(self, paused: Paused, step: Step, commands: Sequence[Command]) -> None:
        planner, sizes, placed = paused.prepared.planner, paused.prepared.sizes, paused.prepared.plan._parts.tensors
        designs = {str(design): design for design in candidates(step, planner.target, sizes)}
        if not (step.core and commands and len(designs) > 1):
            await paused.execute(commands)
            return

        async def dispatches(name: str) -> list[Dispatch]:
            return await trio.to_thread.run_sync(planner.dispatches, step, sizes, placed, designs[name])

        if (case := planner.kernels.case(step, sizes)) not in self.contests:
            entrants = {}
            for name in designs:
                try:
                    entrants[name] = await dispatches(name)
                except UnsupportedError:  # It passes a limit of the device's that another does not.
                    continue
            self.contests[case] = await _contest(paused, step, entrants)
        winner = self.contests[case].winner  # A loop may come back to a case at sizes that have other candidates.
        await paused.execute(await dispatches(winner) if winner in designs else commands)

    def save(self) -> None:
        add_winners(self._target, {case: contest.winner for case, contest in self.contests.items()})


async def _contest(paused: Paused, step: Step, entrants: dict[str, list[Dispatch]]) -> Contest:
    assert step.core
    wrong = [name for name, commands in entrants.items() if await paused.fault(step, commands)]
    times: dict[str, list[float]] = {name: [] for name in entrants if name not in wrong}
    if not times:
        raise DeviceError(f"no kernel computes layer {step.core.layer!r} as the host does. Try `lahar run --check`.")
    for _ in range(ROUNDS):  # In turns, since clocks and neighbours change.
        for name, own in times.items():
            spans = await paused.crew.measure(list(map(alone, entrants[name])), paused.blocks)
            own.append(sum(span.seconds for span in spans))
    seconds = {name: statistics.median(own) for name, own in times.items()}
    favourite, fastest = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    return Contest(
        step.core.layer, seconds, wrong, fastest if seconds[fastest] < MARGIN * seconds[favourite] else favourite
    )
