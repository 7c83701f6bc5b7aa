"""The observer behind `model.plan`, for a graph that runs in stages."""

from collections.abc import Mapping

from lahar.graphs.ir.layers import Layer
from lahar.scheduler.planning.plan import DetailedPlan, Phase
from lahar.scheduler.runtime.executor import ObservedStage
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import BlockName


class PlanCollector:
    """Notes the plans and the host's layers that a run goes through."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.plans: dict[DetailedPlan, None] = {}
        self.host_layers: dict[str, None] = {}

    async def execute(self, observed: ObservedStage, phase: Phase, blocks: Mapping[BlockName, Block]) -> None:
        self.plans[observed.plan] = None
        await self._backend.execute(phase.segments, blocks, key=None if observed.plan.streams else observed.plan)

    def host_layer(self, layer: Layer, start: float, end: float) -> None:
        self.host_layers[layer.name] = None
