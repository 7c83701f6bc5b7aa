"""Names the first step whose result differs from the host's."""

from collections.abc import Sequence

from lahar.graphs.errors import DeviceError
from lahar.graphs.steps import Step
from lahar.scheduler.stepping import Paused, Stepper
from lahar.workers.segments import Command, Dispatch


class Checker(Stepper):
    async def take(self, paused: Paused, step: Step, commands: Sequence[Command]) -> None:
        if difference := await paused.fault(step, commands):
            assert isinstance(commands[0], Dispatch)
            raise DeviceError(
                f"step {self.steps} (kernel {commands[0].kernel.name}, for {', '.join(map(repr, step.layers))}) is the "
                f"first that differs from the host: {difference}. "
                f"The device is {paused.crew.name}. Try a newer driver, or another device."
            )
