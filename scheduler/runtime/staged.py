"""Takes one run through a graph's stages. There is more than one where a size or a branch depends on computed data.

Between two stages the tensors stay on the device, the few deciding numbers are read back, and a Loop or a layer for the
host may be carried out. graphs/tracing/stages.py says where the cuts fall.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import trio

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import Layer, TensorType
from lahar.graphs.ir.values import evaluate
from lahar.graphs.tracing.stages import Cut, Stage
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.runtime.compiler import Prepared
from lahar.scheduler.runtime.executor import Executor, bind_tensors, misfit
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.runtime.loops import concat_stage, run_loop
from lahar.scheduler.runtime.request import Data, Request

ITERATIONS = 4096
"""The most iterations of a loop whose sizes are worked out ahead."""


class StagedRun:
    def __init__(self, request: Request, executor: Executor) -> None:
        self._request, self._executor, self._memory = request, executor, executor.memory
        self._frames: list[Mapping[Any, Data]] = []

    async def stages(
        self, stage: Stage, given: Mapping[str, Data], keep: tuple[str, ...] = (), into: Mapping[str, DeviceArray] = {}
    ) -> dict[str, Data]:
        """Runs a stage and all that follow it. Put the outputs in a `frame` before running anything else."""
        with self.frame(dict(given)) as values:
            while True:
                feeds = self._request.feeds if stage.carry else _feeds(stage, values)
                prepared, outputs = await self._stage(stage, feeds, keep, into)
                if prepared.trace.is_whole:
                    return outputs
                if not (cut := prepared.trace.cut):
                    outputs |= {name: values[old] for name, old in prepared.trace.passed.items()}
                    return {name: outputs[name] for name in stage.outputs}
                outputs |= {name: values[old] for name, old in cut.passed.items()}
                outputs |= {name: evaluate(value, prepared.sizes) for name, value in cut.measured.items()}
                values.clear()
                values.update(outputs)
                for name in cut.read_back & values.keys():
                    values[name] = await self._read_back(values[name])
                if cut.layer:
                    values.update(zip(cut.layer.outputs, await self._layer(cut.layer, cut, values), strict=False))
                stage = cut.rest

    async def output_types(self, stage: Stage, given: Mapping[str, Data]) -> dict[str, TensorType]:
        """Those that can be told without running it."""
        trace, _ = await self._executor.compiler.trace(stage, _feeds(stage, given))
        return {
            name: TensorType(x.dtype, tuple(size if isinstance(size, int) else None for size in x.shape))
            for name, x in trace.outputs.items()
        }

    @property
    def can_repeat(self) -> bool:
        """The host gains nothing from `repeat`, and an observer wants to see each iteration."""
        return self._executor.backend.target.runs_kernels and not self._request.exact

    async def repeat(
        self, stage: Stage, given: Mapping[str, Data], into: Mapping[str, DeviceArray], counter: str, numbers: range
    ) -> bool:
        """Runs a stage for each of the numbers as its input `counter`, with many iterations in one submission.

        Its outputs go into tensors that it also reads. Gives up with False, perhaps halfway, if an iteration needs the
        host or changes a shape.
        """
        feeds = _feeds(stage, {**given, counter: np.array(0)})
        bindings, tensors = bind_tensors(feeds, (), into)
        pending: list[Prepared] = []

        async def execute() -> None:
            await self._executor.execute(self._request, pending[0], {}, tensors, [each.sizes for each in pending])
            self._release_the_last_stage()
            pending.clear()

        self._release_the_last_stage()
        for number in numbers:
            feeds.shapes[counter] = (number,)
            prepared = await self._executor.prepare(self._request, stage, feeds, bindings)
            if prepared.trace.cut or prepared.plan.feeds or misfit(prepared, into):
                return False
            if pending and (prepared.plan is not pending[0].plan or len(pending) == ITERATIONS):
                await execute()
            pending.append(prepared)
        await execute()
        return True

    @contextmanager
    def frame(self, values: dict[Any, Data]) -> Iterator[dict[Any, Data]]:
        """Inside this block, the tensors that `values` has at any moment outlast the next stage."""
        self._frames.append(values)
        try:
            yield values
        finally:
            self._frames.pop()

    async def _stage(
        self, stage: Stage, feeds: Feeds, keep: tuple[str, ...], into: Mapping[str, DeviceArray]
    ) -> tuple[Prepared, dict[str, Data]]:
        self._release_the_last_stage()
        bindings, tensors = bind_tensors(feeds, keep, into)
        prepared = await self._executor.prepare(self._request, stage, feeds, bindings)
        if into and not prepared.trace.cut and (error := misfit(prepared, into)):
            raise error
        outputs = await self._executor.execute(self._request, prepared, feeds.arrays, tensors)
        self._request.lease.resuming = True
        return prepared, outputs

    def _release_the_last_stage(self) -> None:
        """Gives up its arena, and every tensor that is in no frame."""
        if (lease := self._request.lease).resuming:
            needed = {x.block for frame in self._frames for x in frame.values() if isinstance(x, DeviceArray)}
            self._memory.release(lease, keeping=needed | self._request.borrowed)

    async def _read_back(self, value: Data) -> Array:
        if isinstance(value, DeviceArray):
            stacked = value._replace(shape=(1, *value.shape))
            value = (await self.stages(concat_stage(1, value.dtype), {"0": stacked}))["y"]
            assert not isinstance(value, DeviceArray)
            return value.reshape(value.shape[1:])
        return value

    async def _layer(self, layer: Layer, cut: Cut, values: Mapping[str, Data]) -> Sequence[Data]:
        constants = {name: cut.constants[name] for name in layer.inputs if name in cut.constants}
        arrays = await trio.to_thread.run_sync(lambda: {name: np.array(evaluate(x)) for name, x in constants.items()})
        values = {**values, **arrays}
        inputs: list[Any] = [values[name] if name else None for name in layer.inputs]
        if cut.body:
            return await run_loop(self, layer, cut.body, inputs, values)
        return await self._executor.evaluate(self._request, layer, inputs)


def _feeds(stage: Stage, values: Mapping[str, Data]) -> Feeds:
    feeds = Feeds({}, {})
    for name in stage.tensors:
        if not isinstance(value := values[name], DeviceArray | np.ndarray):
            raise GraphError(f"{name!r} must be a tensor, but is a sequence or an empty optional")
        if isinstance(value, DeviceArray):
            feeds.tensors[name], feeds.shapes[name] = value, value.shape
        else:
            feeds.arrays[name] = value
            feeds.shapes[name] = tuple(value.ravel().tolist()) if name in stage.measures else value.shape
    return feeds
