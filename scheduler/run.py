"""One run of a model, from checked feeds to outputs. All its state is here."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lahar.graphs.errors import InputError
from lahar.scheduler.budget import Holder, Need, Pool
from lahar.scheduler.compiler import Compiler
from lahar.scheduler.copying import off_thread_if_large
from lahar.scheduler.feeds import Feeds
from lahar.scheduler.plan import Plan, Port, Residents
from lahar.scheduler.tensors import Tensor, Tensors
from lahar.scheduler.weights import Weights
from lahar.workers.crew import Crew
from lahar.workers.memory import Block
from lahar.workers.segments import BlockName

Outputs: TypeAlias = dict[str, Any]
"""NumPy arrays, or tensors for the outputs that stay on the device."""


@dataclass(frozen=True)
class Means:
    """What the runs of one model share."""

    name: str
    crew: Crew
    pool: Pool
    tensors: Tensors
    weights: Weights
    compiler: Compiler


class Run:
    """From the moment it is made it holds the tensors that it uses, so closing them is safe. It must be performed."""

    def __init__(self, means: Means, feeds: Feeds, keep: Collection[str] = (), into: Mapping[str, Tensor] = {}) -> None:
        self._means, self._feeds, self._into = means, feeds, into
        self._holder = Holder(f"a run of {means.name}")
        fed = {name: means.tensors.block_of(tensor) for name, tensor in feeds.tensors.items()}
        written = {name: means.tensors.block_of(tensor) for name, tensor in into.items()}
        if len(set(written.values())) < len(written):
            raise InputError("two outputs cannot be written into the same tensor")
        numbers = {block: number for number, block in enumerate(dict.fromkeys([*fed.values(), *written.values()]))}
        self._kept = {name: number for number, name in enumerate(keep, len(numbers)) if name not in into}
        self._residents = Residents(
            tuple((name, numbers[block]) for name, block in fed.items()),
            (*((name, numbers[block]) for name, block in written.items()), *self._kept.items()),
        )
        self._blocks: dict[BlockName, Block] = {("tensor", number): block for block, number in numbers.items()}
        if numbers:
            means.tensors.call(means.pool.store.hold, self._holder, numbers, now=True)

    async def perform(self) -> Outputs:
        means, feeds, blocks = self._means, self._feeds, self._blocks
        try:
            plan, bundles = await means.compiler.prepare(feeds.shapes, feeds.arrays, self._residents)
            means.weights.store.hold(self, bundles)
            self._check_destinations(plan)
            for bundle in bundles:
                blocks[bundle.name] = bundle.block or await means.weights.upload(bundle)
            needs = {
                name: Need(size, name[0] == "staging") for name, size in plan._block_bytes.items() if name not in blocks
            }
            blocks.update(zip(needs, await means.pool.reserve(self._holder, list(needs.values())), strict=True))
            await means.pool.retrying(lambda: self._compute(plan))
            for port, message in plan._checks:
                if self._array(port).any():
                    raise InputError(message)
            return await self._outputs(plan)
        finally:
            means.weights.store.dispose_after_layer(self)
            means.pool.let_go(self._holder)

    async def _compute(self, plan: Plan) -> None:
        def upload() -> None:
            for name, port in plan._feeds.items():
                np.copyto(self._array(port), self._feeds.arrays[name])

        await off_thread_if_large(sum(port.region.size for port in plan._feeds.values()), upload)
        await self._means.crew.execute(plan._segments, self._blocks, key=plan)

    async def _outputs(self, plan: Plan) -> Outputs:
        leaving = {
            name: port for name, port in plan._outputs.items() if name not in self._kept and name not in self._into
        }
        found: Outputs = await off_thread_if_large(
            sum(port.region.size for port in leaving.values()),
            lambda: {name: self._array(port).copy() for name, port in leaving.items()},
        )
        for name in self._kept:
            region, shape, dtype = plan._outputs[name]
            found[name] = self._means.tensors.adopt(self._blocks[region.block], name, shape, dtype)
            self._means.pool.written(self._blocks[region.block])
        found.update(self._into)
        return {name: found[name] for name in plan._outputs}

    def _array(self, port: Port) -> Any:
        return self._blocks[port.region.block].array(port.region.offset, port.shape, port.dtype)

    def _check_destinations(self, plan: Plan) -> None:
        for name, tensor in self._into.items():
            _, shape, dtype = plan._outputs[name]
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                raise InputError(
                    f"output {name!r} is {dtype} {shape}, so it cannot be written into {tensor.dtype} {tensor.shape}"
                )
