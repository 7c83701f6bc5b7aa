"""A run: one batch's way through a model's stages, on one device and under one lease.

A model has several stages where a size or a branch depends on computed data (graphs/tracing/stages.py). The point
between two stages is a *cut*. There the tensors stay on the device, the few deciding numbers are read back, and a Loop
or a layer for the host may be carried out. The next stage begins with the layer that needed those numbers, such as an
If. They are among its feeds, so the compiler finds the program for the branch that they choose.

    attempt ─▶ _run_single  ─▶ _run_stage ─▶ _cross_cut ─▶ _run_stage …     one set of feeds
            └▶ _run_stacked ─▶ _run_stage ─▶ _cross_cut ┬▶ _run_stage …     several, which split into groups where
                                                        └▶ _run_stage …     their deciding numbers differ

The *members* of a run are the requests that it stacks. Requests that were concatenated count as one member.
"""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import trio

from lahar.graphs.errors import OutOfMemoryError
from lahar.graphs.ir.constants import RANDOM
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import Layer, TensorType
from lahar.graphs.ir.primitives import Epoch
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.values import evaluate, parameter_contents
from lahar.graphs.tracing.stages import Cut, Stage
from lahar.graphs.tracing.traces import RUN_SIZES, Pooling, Trace
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.planning.plan import DeviceBindings, TensorTooLargeError
from lahar.scheduler.runtime.compiler import PreparedStage
from lahar.scheduler.runtime.copy_stages import concat_stage, gather_stage
from lahar.scheduler.runtime.executor import Executor, Observer, bind_tensors, destination_error
from lahar.scheduler.runtime.feeds import Data, Feeds, Outputs
from lahar.scheduler.runtime.loops import run_loop
from lahar.scheduler.runtime.stacks import Stack, corner, padded, run_sizes, unstacked
from lahar.workers.backend import Block
from lahar.workers.commands import BlockName
from lahar.workers.eager import ensure_task

MOST_ITERATIONS = 4096
"""The most iterations of a loop whose sizes are worked out before they are executed."""

DRAW_STRIDE = 0x9E3779B9
"""The step between the counters of one request's draws. As 2³² over the golden ratio, it avoids other requests'."""


class RowSource(Protocol):
    """Tells a run on states where in the pools to read and to write."""

    blocks: Mapping[BlockName, Block]
    """The pools' blocks, under the names that plans give them."""

    def supply(self, pooling: Pooling, sizes: Mapping[int, Sizes]) -> dict[int, dict[str, Array]]:
        """Returns the row numbers to feed one stage, for each member in that stage. Calling it twice is safe."""


class Run:
    """Runs a batch's stages, and may be attempted again after memory has been reclaimed.

    1. Every stage sees the parameters of one epoch.
    2. Before each stage, the lease is cut down to that stage's feeds, the caller's tensors and what `keep_alive` lists.
    3. A failed attempt leaves the lease holding only the caller's tensors.

    `seeds` has two random words for each member. `borrowed` has the blocks of the caller's tensors.
    """

    has_memory_to_give_up = False
    """Whether an attempt has taken more memory than it needs, as a bucket's plan does."""
    _may_restart = True

    def __init__(
        self,
        executor: Executor,
        lease: Lease,
        seeds: Sequence[tuple[int, int]] = (),
        borrowed: Collection[Block] = (),
        observer: Observer | None = None,
        epoch: Epoch | None = None,
    ) -> None:
        self._executor, self.lease, self._seeds = executor, lease, seeds
        self._borrowed, self._observer = borrowed, observer
        self._epoch = epoch or Epoch.current
        """Every stage sees the parameters as they are in this epoch."""
        self.exact = observer is not None
        """Whether the run must take no more memory than it needs, and so use plans for its exact sizes."""

    async def attempt(
        self,
        stage: Stage,
        members: Sequence[Feeds],
        keep: tuple[str, ...] = (),
        into: Mapping[str, DeviceArray] = {},
        row_source: RowSource | None = None,
    ) -> list[Outputs]:
        """Runs every stage from `stage` on, and returns each member's outputs.

        The lease is left holding the outputs that stay on the device. A failure releases all but the caller's tensors.
        """
        self._row_source, self._draws = row_source, [0] * len(members)
        self._kept_alive: list[Mapping[Any, Data]] = []
        try:
            if len(members) == 1:
                return [await self._run_single(stage, members[0], keep, into)]
            return await self._run_stacked(Stack.of(stage, members))
        except Exception as error:
            if isinstance(error, OutOfMemoryError):
                self._executor.weights.suggest_streaming(error)
            fed = {x.block for x in members[0].tensors.values() if x.owner}
            if self.lease.fully_reserved and any(x.block in fed for x in into.values()):
                self._may_restart = False  # The device may have begun to overwrite a tensor that is also a feed.
            self._executor.memory.reset(self.lease, self._borrowed)
            raise

    def may_retry(self, error: OutOfMemoryError) -> bool:
        """Whether another attempt is safe and could succeed.

        It is not safe once a feed may have been overwritten or an observer has seen a stage. It cannot succeed if one
        tensor is too large for the device.
        """
        return self._may_restart and not isinstance(error, TensorTooLargeError)

    def reduce_memory_use(self) -> bool:
        """Switches to plans for exact sizes. Returns whether the next attempt will need less memory than the last."""
        self.exact = True
        return self.has_memory_to_give_up

    # The stages

    async def _run_single(
        self, stage: Stage, feeds: Feeds, keep: tuple[str, ...], into: Mapping[str, DeviceArray]
    ) -> dict[str, Data]:
        """Runs the stages for one set of feeds, and returns the outputs of the last."""
        while True:
            trace, sizes, outputs = await self._run_stage(stage, feeds, keep, into)
            if trace.is_whole:
                return outputs
            if not (cut := trace.cut):
                outputs |= {name: feeds.containers[old] for name, old in trace.passed.items()}
                return {name: outputs[name] for name in stage.outputs}
            outputs |= {name: evaluate(value, sizes[0]) for name, value in cut.size_values.items()}
            stage, feeds = cut.rest, Feeds.for_stage(cut.rest, await self._cross_cut(cut, feeds, outputs))

    async def _run_stacked(self, first: Stack) -> list[Outputs]:
        """Runs the stages for several members at once. At each cut, the stack splits by the deciding numbers."""
        stacks, results = [first], dict[int, Outputs]()
        while stacks:
            stack = stacks.pop()
            with self.keep_alive(dict(enumerate(x for waiting in stacks for x in waiting.values.values()))):
                trace, sizes, outputs = await self._run_stage(stack.stage, feeds := stack.feeds(), (), {}, stack)
                if not trace.cut:
                    results |= unstacked(trace, sizes, outputs)
                    continue
                parts = stack.parts(trace, sizes, await self._cross_cut(trace.cut, feeds, outputs))
                await self._split_values(parts, list(stack.shapes))
            stacks += parts
        return [results[member] for member in first.shapes]

    async def _run_stage(
        self,
        stage: Stage,
        feeds: Feeds,
        keep: tuple[str, ...],
        into: Mapping[str, DeviceArray],
        stack: Stack | None = None,
    ) -> tuple[Trace, dict[int, Sizes], dict[str, Data]]:
        """Runs one stage. Returns its trace, each member's sizes in that trace, and the stage's outputs."""
        self._release_the_last_stage(feeds)
        pools = self._row_source if stage.carry else None
        bindings, tensors = bind_tensors(feeds, keep, into, pools.blocks if pools else {})
        prepared = self._executor.compiler.find(stage, feeds, bindings, self._epoch, exact=self.exact)
        if self._observer or not (prepared and self._may_use(prepared)):
            if pools:  # A plan is for one size of the pools, so first see whether they must grow.
                trace, sizes = await self._executor.compiler.trace(stage, feeds)
                assert trace.pooling
                pools.supply(trace.pooling, stack.sizes(trace, feeds.arrays) if stack else {0: sizes})
            prepared = await self._prepare(stage, feeds, bindings)
        trace, sizes = prepared.trace, prepared.sizes
        member_sizes = stack.sizes(trace, feeds.arrays) if stack else {0: sizes}
        arrays = feeds.arrays | self._supplied_inputs(trace, sizes, member_sizes) if trace.supplied else feeds.arrays
        if into and not trace.cut and (error := destination_error(prepared, into)):
            raise error
        outputs = await self._executor.execute(
            self.lease, self._epoch, prepared, arrays, tensors, [prepared.sizes], self._observer
        )
        self.lease.resuming = True
        self._may_restart &= not self._observer
        return trace, member_sizes, outputs

    async def _prepare(self, stage: Stage, feeds: Feeds, bindings: DeviceBindings) -> PreparedStage:
        prepare = partial(self._executor.compiler.prepare, stage, feeds, bindings, self._epoch)
        upload = partial(self._executor.upload_ahead, self.lease, self._epoch)
        prepared = await prepare(exact=self.exact, detailed=self._observer is not None, upload=upload)
        return prepared if self._may_use(prepared) else await prepare(exact=True)

    def _may_use(self, prepared: PreparedStage) -> bool:
        """Whether to run this plan. A bucket's takes more memory than an exact one, so it needs room to spare."""
        if prepared.plan.widened and not self._executor.has_room(prepared):
            return False
        self.has_memory_to_give_up |= prepared.plan.widened
        return True

    def _supplied_inputs(self, trace: Trace, sizes: Sizes, member_sizes: Mapping[int, Sizes]) -> dict[str, Array]:
        """Returns the inputs that the run itself makes: row numbers, random words and each stacked member's sizes."""
        if self._row_source and trace.pooling:
            made = self._row_source.supply(trace.pooling, member_sizes)
        else:
            made = {member: {} for member in member_sizes}
        for member, arrays in made.items():
            if RANDOM in trace.supplied:
                arrays[RANDOM] = self._draw(member)
            if trace.stacking:
                arrays[RUN_SIZES] = run_sizes(trace, member_sizes[member])
        if not trace.stacking:
            return made[0]
        return {
            name: padded([arrays[name] for arrays in made.values()], 0 if name == RANDOM else -1, sizes.shape(x.shape))
            for name, x in trace.supplied.items()
        }

    def _draw(self, member: int) -> Array:
        """Returns a member's next random words. They follow from its own seed, so other requests never change them."""
        (number, entropy), draws = self._seeds[member], self._draws[member]
        self._draws[member] += 1
        return np.array([(number + draws * DRAW_STRIDE) % (1 << 32), entropy], np.uint32)

    def _release_the_last_stage(self, feeds: Feeds) -> None:
        """Releases the last stage's arena, and every tensor that is neither among `feeds` nor kept alive."""
        if self.lease.resuming:
            values = (x for frame in (feeds.tensors, *self._kept_alive) for x in frame.values())
            needed = {x.block for x in values if isinstance(x, DeviceArray)}
            self._executor.memory.release(self.lease, keeping=needed.union(self._borrowed))

    # Between two stages

    async def _cross_cut(self, cut: Cut, feeds: Feeds, outputs: dict[str, Data]) -> dict[str, Data]:
        """Reads back a cut's deciding numbers and carries out its layer. Returns the values for the next stage."""
        given = feeds.values
        with self.keep_alive({name: given[old] for name, old in cut.passed.items()} | outputs) as values:
            for name in cut.read_back & values.keys():
                values[name] = await self._read_back(values[name])
            if cut.layer:
                values.update(zip(cut.layer.outputs, await self._run_cut_layer(cut.layer, cut, values), strict=False))
            return values

    async def _read_back(self, value: Data) -> Array:
        if isinstance(value, DeviceArray):
            copied = await self.run_stages(concat_stage(1, value.dtype), {"0": value._replace(shape=(1, *value.shape))})
            return np.asarray(copied["y"]).reshape(value.shape)
        return value

    async def _run_cut_layer(self, layer: Layer, cut: Cut, values: Mapping[str, Data]) -> Sequence[Data]:
        """Runs a Loop, or computes with NumPy a layer that the device cannot. Returns the layer's outputs."""
        await ensure_task()
        constants = {name: cut.constants[name] for name in layer.inputs if name in cut.constants}
        given = parameter_contents(constants.values(), self._epoch)
        arrays = await trio.to_thread.run_sync(
            lambda: {name: np.array(evaluate(x, given=given)) for name, x in constants.items()}
        )
        values = {**values, **arrays}
        inputs: list[Any] = [values[name] if name else None for name in layer.inputs]
        if cut.body:
            return await run_loop(self, layer, cut.body, inputs, values)
        start = time.perf_counter()
        results = await trio.to_thread.run_sync(_evaluate_layer, layer, inputs, self._draw(0))
        if self._observer:
            self._observer.host_layer(layer, start, time.perf_counter())
        for file in self._executor.chrome_traces.files:
            file.span("on the host", start, time.perf_counter(), layer=layer.name)
        return results

    async def _split_values(self, parts: Sequence[Stack], members: list[int]) -> None:
        """Cuts each part's values, which have a row for each of `members`, down to its own rows."""
        with self.keep_alive(dict(parts[0].values)) as values, self.keep_alive({}) as taken:
            for part in parts:
                positions = np.array([members.index(member) for member in part.shapes])
                for name in values:
                    x, shape = values[name], (len(positions), *part.largest(name))
                    if x.shape == shape:
                        continue
                    if isinstance(x, DeviceArray):
                        given: dict[str, Data] = {"x": x, "rows": positions, "shape": np.array(shape)}
                        x = (await self.run_stages(gather_stage(len(shape), x.dtype), given, ("y",)))["y"]
                    else:
                        x = corner(x[positions], shape)
                    part.values[name] = taken[len(taken)] = x

    # What a Loop needs

    async def run_stages(self, stage: Stage, given: Mapping[str, Data], keep: tuple[str, ...] = ()) -> dict[str, Data]:
        """Runs a stage and all that follow it. Pass the outputs to `keep_alive` before running anything else."""
        return await self._run_single(stage, Feeds.for_stage(stage, given), keep, {})

    @contextmanager
    def keep_alive(self, values: dict[Any, Data]) -> Iterator[dict[Any, Data]]:
        """Inside this block, no stage releases the tensors that are in `values` at the time."""
        self._kept_alive.append(values)
        try:
            yield values
        finally:
            self._kept_alive.pop()

    async def output_types(self, stage: Stage, given: Mapping[str, Data]) -> dict[str, TensorType]:
        """Returns the types of those of a stage's outputs that can be known without running it."""
        trace, _ = await self._executor.compiler.trace(stage, Feeds.for_stage(stage, given))
        return {
            name: TensorType(x.dtype, tuple(size if isinstance(size, int) else None for size in x.shape))
            for name, x in trace.outputs.items()
        }

    @property
    def can_repeat(self) -> bool:
        """Whether `repeat` may be used. The host gains nothing, and an observer wants to see each iteration."""
        return self._executor.backend.target.runs_kernels and not self.exact

    async def repeat(
        self, stage: Stage, given: Mapping[str, Data], into: Mapping[str, DeviceArray], counter: str, numbers: range
    ) -> bool:
        """Runs a stage for each of the numbers as its input `counter`, with many iterations in one submission.

        Its outputs go into tensors that it also reads. Gives up with False, perhaps halfway, if an iteration needs the
        host or changes a shape.
        """
        feeds = Feeds.for_stage(stage, {**given, counter: np.array(0)})
        bindings, tensors = bind_tensors(feeds, (), into)
        pending: list[PreparedStage] = []

        async def execute() -> None:
            self._release_the_last_stage(feeds)
            iterations = [x.sizes for x in pending]
            await self._executor.execute(self.lease, self._epoch, pending[0], {}, tensors, iterations, None)
            pending.clear()

        self._release_the_last_stage(feeds)
        for number in numbers:
            feeds.shapes[counter] = (number,)
            prepared = await self._prepare(stage, feeds, bindings)
            if prepared.trace.cut or prepared.plan.feeds or destination_error(prepared, into):
                return False
            if pending and (prepared.plan is not pending[0].plan or len(pending) == MOST_ITERATIONS):
                await execute()
            pending.append(prepared)
        await execute()
        return True


def _evaluate_layer(layer: Layer, inputs: Sequence[Any], random: Array) -> list[Any]:
    """Computes a layer with NumPy. The operators are imported here, in a thread, so the engine's loop does not wait."""
    from lahar.graphs.tracing.tracer import evaluate_layer

    return evaluate_layer(layer, inputs, random)
