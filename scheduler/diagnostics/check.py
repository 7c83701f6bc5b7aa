"""Names the first step whose result differs from the host's."""

from collections.abc import Sequence

from lahar.graphs.errors import DeviceError
from lahar.graphs.ir.primitives import Custom
from lahar.graphs.ir.steps import Step
from lahar.scheduler.diagnostics.stepping import PausedRun, Stepper
from lahar.workers.commands import Command, Dispatch


class Checker(Stepper):
    """An observer that compares every step with the host, and raises DeviceError at the first that differs."""

    async def run_step(self, paused: PausedRun, step: Step, commands: Sequence[Command]) -> None:
        if isinstance(step.result.primitive, Custom):  # The host has nothing to compare it with.
            await paused.execute(commands)
        elif difference := await paused.check_step(step, commands):
            kernel = next((x.kernel.name for x in commands if isinstance(x, Dispatch)), "none")
            raise DeviceError(
                f"step {self.steps} (kernel {kernel}, for {', '.join(map(repr, step.layers))}) is the "
                f"first that differs from the host: {difference}. "
                f"The device is {paused.backend.name}. Try a newer driver, or another device."
            )
