"""One program on one device: where its weights are placed, and how its plans are made."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.primitives import Epoch
from lahar.graphs.ir.target import Target
from lahar.graphs.tracing.stages import Stage
from lahar.scheduler.memory.bundles import WeightPlacement
from lahar.scheduler.memory.weight_keys import Weight
from lahar.scheduler.planning.buckets import Buckets, Ranges, footprint
from lahar.scheduler.planning.plan import DetailedPlan, DeviceBindings
from lahar.scheduler.planning.streaming import with_streamed
from lahar.scheduler.programs.assumptions import CheckedAssumptions
from lahar.scheduler.programs.outline import LazyProgram, Outline, weights_of
from lahar.shaders.tuning import winners
from lahar.workers.backend import Backend

if TYPE_CHECKING:
    from lahar.scheduler.planning.planner import Planner


class CompiledProgram:
    """A program with its weights' placement, its buckets and its planner.

    Create it in a thread, and its planner too, since both may read weights or files.
    """

    def __init__(
        self,
        stage: Stage,
        dtypes: dict[str, DType],
        outline: Outline,
        details: LazyProgram,
        target: Target,
        epoch: Epoch,
    ) -> None:
        """`dtypes` are those of the inputs for which the stage declares none. The assumptions must hold in `epoch`."""
        self.stage, self.dtypes, self.outline, self.details, self._target = stage, dtypes, outline, details, target
        self.weights = weights_of(outline, details)
        self.assumptions = CheckedAssumptions(outline.assumptions, epoch)
        self.buckets = Buckets(outline.footprint, target)
        self.placement: WeightPlacement | None = None
        """Where the weights are placed, as all the program's plans assume."""
        self._streaming: Planner | None = None
        self._tuning = winners(target)

    @cached_property
    def unstreamed(self) -> Planner:
        """The planner for when all weights are resident. Making it imports the kernels."""
        from lahar.scheduler.planning.planner import Planner

        return Planner(self.stage, *self.details.get(), self._target)

    @property
    def planner(self) -> Planner:
        return self._streaming or self.unstreamed

    def stream(self, weights: Mapping[Weight, int], window: int) -> int:
        """Has later plans copy in these weights, `window` bytes at a time. Returns the number of their phases."""
        if not weights:
            self._streaming, self.buckets = None, Buckets(self.outline.footprint, self._target)
            return 1
        from lahar.scheduler.planning.planner import Planner

        program = self.unstreamed.program
        schedule = with_streamed(self.unstreamed.schedule, {x.value(): size for x, size in weights.items()}, window)
        self._streaming = Planner(self.stage, program, schedule, self._target)
        self._streaming.kernels = self.unstreamed.kernels
        self.buckets = Buckets(footprint(program.trace, schedule, program.layouts), self._target)
        return len(schedule.streamed)

    def plan_key(self, ranges: Ranges, bindings: DeviceBindings) -> str | None:
        """Returns a plan's key in the disk cache, which covers all that decides the plan.

        It is None if the plan would refer to the program's values, or if `lahar tune` has run meanwhile.
        """
        assert self.placement
        if self._streaming or not self._target.runs_kernels or winners(self._target) != self._tuning:
            return None
        regions = [(number, offset) for (_, number), offset, _ in self.placement.regions.values()]
        return repr([self.outline.name, ranges, bindings, regions, self._tuning])

    def plan(self, bucket: Bucket, bindings: DeviceBindings, backend: Backend) -> DetailedPlan:
        """Makes a plan, and makes it again with other kernels for as long as the driver says that some spill.

        A whole plan's kernels are tried at once, so that they compile in parallel. It is rare that one spills
        registers.
        """
        from lahar.shaders.launch import on_built

        on_built.set(backend.precompile)  # Trio gives each call in a thread a context of its own.
        assert self.placement
        regions = {x.value(): region for x, region in self.placement.regions.items()}
        while True:
            plan = self.planner.plan(bucket, regions, bindings)
            if not self.planner.kernels.learn_spills(backend.spills):
                return plan
