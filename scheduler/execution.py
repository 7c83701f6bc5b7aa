"""Carries out one plan: weights, memory, feeds, segments, outputs."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol, TypeAlias

import numpy as np

from lahar.graphs.errors import InputError
from lahar.graphs.facts import RANDOM
from lahar.graphs.graph import Layer
from lahar.graphs.primitives import Array
from lahar.graphs.stages import Stage
from lahar.scheduler.budget import Holder, Need, Pool
from lahar.scheduler.compiler import Compiler, Prepared
from lahar.scheduler.copying import off_thread_if_large
from lahar.scheduler.plan import Port
from lahar.scheduler.tensors import Resident, Tensors
from lahar.scheduler.weights import Weights
from lahar.workers.crew import Crew
from lahar.workers.memory import Block
from lahar.workers.segments import BlockName

Data: TypeAlias = Array | Resident


@dataclass(frozen=True)
class Means:
    """What the runs of one model share."""

    name: str
    stage: Stage
    crew: Crew
    pool: Pool
    tensors: Tensors
    weights: Weights
    compiler: Compiler
    _draws: Iterator[int] = field(default_factory=count)
    _entropy: int = field(default_factory=lambda: secrets.randbits(32))

    def random_words(self) -> Array:
        return np.array([next(self._draws) % (1 << 32), self._entropy], np.uint32)


class Examiner(Protocol):
    """Takes the crew's place in one run, to look at each step."""

    async def carry_out(self, prepared: Prepared, blocks: Mapping[BlockName, Block]) -> None: ...

    def evaluated(self, layer: Layer, start: float, end: float) -> None:
        """The host has computed a layer between two stages."""


async def execute(
    means: Means,
    prepared: Prepared,
    holder: Holder,
    arrays: Mapping[str, Array],
    tensors: Mapping[BlockName, Block],
    *,
    resuming: bool,
    examiner: Examiner | None,
) -> dict[str, Data]:
    """`holder` is left holding all that was leased, the outputs that stay on the device included."""
    plan, blocks = prepared.plan, dict(tensors)
    if prepared.trace.random:
        arrays = {**arrays, RANDOM: means.random_words()}

    def array(port: Port) -> Array:
        return blocks[port.region.block].array(port.region.offset, port.shape, port.dtype)

    def upload() -> None:
        for name, port in plan._feeds.items():
            np.copyto(array(port), arrays[name])

    async def compute() -> None:
        await off_thread_if_large(sum(port.region.size for port in plan._feeds.values()), upload)
        if examiner:
            await examiner.carry_out(prepared, blocks)
            return
        spans = await means.crew.execute(plan._segments, blocks, key=plan)
        for file in means.pool.journal.files:
            for segment, (worker, start, end) in zip(plan._segments, spans, strict=True):
                file.work(f"worker {worker}", means.name, start, end, commands=len(segment.commands))

    means.weights.store.hold(holder, prepared.bundles)
    try:
        for bundle in prepared.bundles:
            if bundle.block is None:
                means.pool.stall(holder)
            blocks[bundle.name] = bundle.block or await means.weights.upload(bundle, resuming=resuming)
        needs = {
            name: Need(size, name[0] == "staging") for name, size in plan._block_bytes.items() if name not in blocks
        }
        blocks.update(
            zip(needs, await means.pool.reserve(holder, list(needs.values()), resuming=resuming), strict=True)
        )
        await means.pool.retrying(compute)
    finally:
        means.weights.store.dispose_after_layer(holder)

    for port, message in plan._checks:
        if array(port).any():
            raise InputError(message)
    leaving = {name: port for name, port in plan._outputs.items() if name not in plan._staying}
    copies = await off_thread_if_large(
        sum(port.region.size for port in leaving.values()),
        lambda: {n: array(port).copy() for n, port in leaving.items()},
    )
    return {
        name: copies[name] if name in copies else Resident(blocks[region.block], shape, dtype)
        for name, (region, shape, dtype) in plan._outputs.items()
    }
