"""One run of a model, through all its stages. All its state is here."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import trio

from lahar.graphs.errors import DisposedError, InputError
from lahar.graphs.graph import Layer
from lahar.graphs.primitives import Array
from lahar.graphs.stages import Cut, Stage
from lahar.graphs.trace import evaluate_layer
from lahar.graphs.values import evaluate
from lahar.scheduler import loops
from lahar.scheduler.budget import Holder
from lahar.scheduler.compiler import Prepared
from lahar.scheduler.execution import Data, Examiner, Means, execute
from lahar.scheduler.feeds import Feeds
from lahar.scheduler.plan import Plan, Residents, in_sequence
from lahar.scheduler.tensors import Resident, Tensor
from lahar.workers.segments import BlockName

Outputs: TypeAlias = dict[str, Any]
"""NumPy arrays, or tensors for the outputs that stay on the device."""


class Run:
    """From the moment it is made it holds the tensors that it uses, so closing them is safe. It must be performed."""

    def __init__(
        self,
        means: Means,
        feeds: Feeds,
        keep: Collection[str] = (),
        into: Mapping[str, Tensor] = {},
        examiner: Examiner | None = None,
    ) -> None:
        self._means, self._feeds, self._destinations, self._examiner = means, feeds, into, examiner
        self._keep = tuple(name for name in keep if name not in into)
        self._into = {name: means.tensors.resident(tensor) for name, tensor in into.items()}
        if len({resident.block for resident in self._into.values()}) < len(into):
            raise InputError("two outputs cannot be written into the same tensor")
        self._holder = Holder(f"a run of {means.name}")
        self._frames: list[Mapping[Any, Data]] = [self._into]
        """Whatever is in one of these outlasts the next stage."""
        self._plans: dict[Plan, None] | None = None
        self._host_layers: dict[str, None] = {}
        self._resuming = False
        self._intact = True
        if residents := [*feeds.tensors.values(), *self._into.values()]:
            means.tensors.call(self._hold, residents, now=True)

    def _hold(self, residents: list[Resident]) -> None:
        self._intact = self._means.tensors.share(self._holder, residents)

    async def perform(self) -> Outputs:
        start = time.perf_counter()
        try:
            if not self._intact:
                raise DisposedError("a tensor was closed before the run that uses it had begun")
            given: dict[str, Data] = {**self._feeds.arrays, **self._feeds.tensors}
            outputs: Outputs = await self.stages(self._means.stage, given, self._keep, self._into)
            for name in self._keep:
                self._means.pool.written(outputs[name].block)
                outputs[name] = self._means.tensors.adopt(outputs[name], name)
            return outputs | dict(self._destinations)
        finally:
            self._means.pool.let_go(self._holder)
            for file in self._means.pool.journal.files:
                file.span("run", start, time.perf_counter(), model=self._means.name, shapes=self._feeds.shapes)

    async def plan(self) -> Plan:
        feeds = self._feeds
        try:
            prepared = await self._means.compiler.prepare(self._means.stage, feeds, Residents())
            if not prepared.trace.cut:
                return prepared.plan
            if len(feeds.arrays) + len(feeds.tensors) < len(feeds.shapes):
                raise InputError("this graph's sizes depend on data, so it must be planned with arrays, not shapes")
            self._plans = {}
            await self.perform()
            return in_sequence(list(self._plans), list(self._host_layers))
        finally:
            self._means.pool.let_go(self._holder)

    async def stages(
        self, stage: Stage, given: Mapping[str, Data], keep: tuple[str, ...] = (), into: Mapping[str, Resident] = {}
    ) -> dict[str, Data]:
        """Runs a stage and all that follow it. Put the outputs in a `frame` before running anything else."""
        with self.frame(dict(given)) as values:
            while True:
                prepared, outputs = await self._stage(stage, values, keep, into)
                if not (cut := prepared.trace.cut):
                    return outputs
                outputs |= {name: values[old] for name, old in cut.passed.items()}
                outputs |= {name: evaluate(value, prepared.sizes) for name, value in cut.measured.items()}
                values.clear()
                values.update(outputs)
                for name in cut.read_back & values.keys():
                    values[name] = await self._fetched(values[name])
                if cut.layer:
                    values.update(zip(cut.layer.outputs, await self._layer(cut.layer, cut, values), strict=False))
                stage = cut.rest

    @contextmanager
    def frame(self, values: dict[Any, Data]) -> Iterator[dict[Any, Data]]:
        self._frames.append(values)
        try:
            yield values
        finally:
            self._frames.pop()

    async def _stage(
        self, stage: Stage, values: Mapping[str, Data], keep: tuple[str, ...], into: Mapping[str, Resident]
    ) -> tuple[Prepared, dict[str, Data]]:
        feeds = Feeds({}, {})
        for name in stage.inputs:
            if isinstance(value := values[name], Resident):
                feeds.tensors[name], feeds.shapes[name] = value, value.shape
            else:
                feeds.arrays[name] = value
                feeds.shapes[name] = tuple(value.ravel().tolist()) if name in stage.measures else value.shape
        blocks = dict.fromkeys(resident.block for resident in (*feeds.tensors.values(), *into.values()))
        numbers = {block: number for number, block in enumerate(blocks)}
        fed, written = (tuple((name, numbers[x.block]) for name, x in group.items()) for group in (feeds.tensors, into))

        if self._resuming:
            self._hand_over()
        prepared = await self._means.compiler.prepare(stage, feeds, Residents(fed, written, keep))
        for name, (_, shape, dtype, _) in ({} if prepared.trace.cut else into).items():
            port = prepared.plan._outputs[name]
            if (port.shape, port.dtype) != (shape, dtype):
                raise InputError(
                    f"output {name!r} is {port.dtype} {port.shape}, so it cannot be written into {dtype} {shape}"
                )
        if self._plans is not None:
            self._plans[prepared.plan] = None
        tensors: dict[BlockName, Any] = {("tensor", number): block for block, number in numbers.items()}
        outputs = await execute(
            self._means, prepared, self._holder, feeds.arrays, tensors, resuming=self._resuming, examiner=self._examiner
        )
        self._resuming = True
        return prepared, outputs

    def _hand_over(self) -> None:
        """Lets go of the last stage's arena, and of every tensor that is in no frame."""
        pool, earlier = self._means.pool, self._holder
        self._holder = Holder(earlier.name, passing=True)
        pool.store.hold(
            self._holder, (x.block for frame in self._frames for x in frame.values() if isinstance(x, Resident))
        )
        pool.let_go(earlier)

    async def _fetched(self, value: Data) -> Array:
        if isinstance(value, Resident):
            value = (await self.stages(loops.joining(1, value.dtype), {"0": value._replace(shape=(1, *value.shape))}))[
                "y"
            ]
            assert not isinstance(value, Resident)
            return value.reshape(value.shape[1:])
        return value

    async def _layer(self, layer: Layer, cut: Cut, values: Mapping[str, Data]) -> list[Data]:
        constants = {name: cut.constants[name] for name in layer.inputs if name in cut.constants}
        values = {
            **values,
            **await trio.to_thread.run_sync(lambda: {n: np.array(evaluate(x)) for n, x in constants.items()}),
        }
        inputs: list[Any] = [values[name] if name else None for name in layer.inputs]
        if cut.body:
            return await loops.run_loop(self, layer, cut.body, inputs, values)
        self._host_layers[layer.name] = None
        start = time.perf_counter()
        results = await trio.to_thread.run_sync(evaluate_layer, layer, inputs, self._means.random_words())
        if self._examiner:
            self._examiner.evaluated(layer, start, time.perf_counter())
        for file in self._means.pool.journal.files:
            file.span("on the host", start, time.perf_counter(), layer=layer.name)
        return [*results]
