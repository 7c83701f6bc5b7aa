"""The observer behind `model.plan`, for a graph that runs in stages."""

from collections.abc import Mapping

from lahar.graphs.ir.layers import Layer
from lahar.scheduler.planning.plan import ExecutionPlan, Phase
from lahar.scheduler.runtime.compiler import Prepared
from lahar.workers.backend import Backend, Block
from lahar.workers.commands import BlockName


class PlanCollector:
    """Notes the plans and the host's layers that a run goes through."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.plans: dict[ExecutionPlan, None] = {}
        self.host_layers: dict[str, None] = {}

    async def execute(self, prepared: Prepared, phase: Phase, blocks: Mapping[BlockName, Block]) -> None:
        self.plans[prepared.plan] = None
        await self._backend.execute(phase.segments, blocks, key=None if prepared.plan.streams else prepared.plan)

    def host_layer(self, layer: Layer, start: float, end: float) -> None:
        self.host_layers[layer.name] = None
