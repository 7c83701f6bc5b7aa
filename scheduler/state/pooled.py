"""States whose tensors lie in pools, and runs on them: one at a time, or several together.

All of a model's states that have the same shapes, but for their lengths, share one `Pools`. Two runs may use it at
once, so that a long prompt holds nobody up. Whatever moves or reads the pools as a whole waits until none does.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import trio

from lahar.graphs.errors import DisposedError, OutOfMemoryError
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.layers import Layer, TensorType
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.tracing.carry import MOST_RUN_SIZES, RUN_SIZES, Carry, GroupInputs, NotPooled
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.traces import Pooling, Trace
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Feeds
from lahar.scheduler.runtime.request import Outputs, Request
from lahar.scheduler.state.contents import Outcome
from lahar.scheduler.state.pool import Pool

AT_ONCE = 2


@dataclass(frozen=True, eq=False)
class Rows:
    """A state's contents: for each group, the numbers of its rows. Making one holds none of them."""

    pools: Pools
    lists: tuple[Array, ...]

    @property
    def nbytes(self) -> int:
        return sum(len(rows) * pool.row_bytes for pool, rows in zip(self.pools.groups, self.lists, strict=True))

    def hold(self) -> Rows:
        self.pools.holders.add(self)
        for pool, rows in zip(self.pools.groups, self.lists, strict=True):
            pool.hold(rows)
        return self

    def shared(self) -> Rows:
        return Rows(self.pools, self.lists).hold()

    def release(self) -> None:
        self.pools.holders.remove(self)
        for pool, rows in zip(self.pools.groups, self.lists, strict=True):
            pool.release(rows)

    async def arrays(self) -> dict[str, Array]:
        arrays = {}
        async with self.pools.alone():
            for pool, rows in zip(self.pools.groups, self.lists, strict=True):
                for x in pool.tensors:
                    stacked = np.empty((0, *x.row), x.dtype)
                    if len(rows):
                        stacked = (await self.pools.move("Gather", pool.arrays[x.pool], rows))["y"]
                    arrays[x.input] = np.array(
                        stacked[0] if x.axis is None else np.moveaxis(stacked, 0, x.axis), order="C"
                    )
        return arrays


class Run(NamedTuple):
    """One run on a state, once its trace is known."""

    request: Request
    before: Rows
    stage: Stage
    trace: Trace
    sizes: Sizes

    @property
    def key(self) -> Hashable:
        """Equal for runs that may go together."""
        assert self.trace.pooling
        return self.trace, *(n for symbol, n in self.sizes.values.items() if symbol not in self.trace.pooling.ragged)


class Pools:
    def __init__(self, carry: Carry, executable: Executable) -> None:
        self.carry, self._executable = carry, executable
        self.groups = [Pool(group, executable.backend, executable.memory, executable.name) for group in carry.groups]
        self.holders: set[Rows] = set()
        """The contents that lie here: one for each state, and one more for each run."""
        self.refused = False
        """Set once a trace could not be pooled, so that later states do not try again."""
        self.permits = trio.Semaphore(AT_ONCE)
        self._gathering_permits = trio.Lock()
        self._names = [GroupInputs.of(number) for number in range(len(self.groups))]
        self._stages: dict[Hashable, Stage] = {}
        labels = {x.input: executable.stage.inputs[x.input].shape or () for group in carry.groups for x in group}
        self._named = {
            label: size
            for group in carry.groups
            for x in group
            for axis, (label, size) in enumerate(zip(labels[x.input], x.shape(0), strict=False))
            if isinstance(label, str) and axis != x.axis
        }
        """The sizes that the carried tensors give to named axes, such as the batch's."""

    # One run

    def stage(self, feeds: Feeds, before: Rows, *, together: bool = False) -> Stage:
        """A fed axis is fixed if the state has settled its size. So is one of 1, which gives decoding its kernels."""
        inputs, begun = self._executable.stage.inputs, all(map(len, before.lists))
        fixed = tuple(
            (name, axis, size)
            for name, shape in feeds.shapes.items()
            for axis, (label, size) in enumerate(zip(inputs[name].shape or (), shape, strict=False))
            if (size == 1 and begun) or (isinstance(label, str) and self._named.get(label) == size)
        )
        if (fixed, together) not in self._stages:
            self._stages[fixed, together] = self._executable.stage.pooled(self.carry._replace(together=together), fixed)
        return self._stages[fixed, together]

    def feeds(self, given: Feeds, lengths: Sequence[int]) -> Feeds:
        """With the pools and the lengths added. A pool that is not yet made stands as one of a single row."""
        feeds = Feeds(dict(given.shapes), dict(given.arrays), dict(given.tensors))
        for pool, names, length in zip(self.groups, self._names, lengths, strict=True):
            feeds.shapes[names.length] = (length,)
            feeds.shapes.update(pool.shapes)
            feeds.tensors.update(pool.arrays)
        return feeds

    @property
    def arrays(self) -> dict[str, DeviceArray]:
        return {name: x for pool in self.groups for name, x in pool.arrays.items()}

    def step(self, pooling: Pooling, before: Rows, fresh: Sequence[int]) -> tuple[dict[str, Array], Rows] | None:
        """The row numbers to feed, and what the state becomes. None if too few rows are free. It changes nothing."""
        supplied, lists = {}, []
        for pool, names, old, appends, count in zip(
            self.groups, self._names, before.lists, pooling.appends, fresh, strict=True
        ):
            if not pool.fits(count):
                return None
            lists.append(np.concatenate([old, pool.free[:count]]) if appends else pool.free[:count])
            supplied[names.rows], supplied[names.fresh] = lists[-1] if appends else old, pool.free[:count]
        return supplied, Rows(self, tuple(lists))

    def returned(self, outputs: Outputs) -> Outputs:
        """Without the pools."""
        return {name: x for name, x in outputs.items() if name in self._executable.graph.outputs}

    async def trace(self, request: Request, before: Rows) -> Run:
        """Raises NotPooled if this run cannot be."""
        stage, feeds = self.stage(request.feeds, before), self.feeds(request.feeds, list(map(len, before.lists)))
        return Run(request, before, stage, *await self._executable.executor.compiler.trace(stage, feeds))

    async def run(self, runs: Sequence[Run]) -> list[Outcome]:
        """Several runs must have the same key. Raises NotPooled if they cannot go together after all."""
        try:
            return await self._run(runs, generous=True)
        except OutOfMemoryError:
            if runs[0].request.into:  # The caller's tensor may have been changed already.
                raise
        try:
            return await self._run(runs, generous=False)
        except OutOfMemoryError:
            await self.shrink()
            raise

    async def _run(self, runs: Sequence[Run], *, generous: bool) -> list[Outcome]:
        first, lengths = (
            runs[0],
            [max(map(len, lists)) for lists in zip(*(run.before.lists for run in runs), strict=True)],
        )
        given, stage, pooling, each = first.request.feeds, first.stage, first.trace.pooling, [first.sizes]
        if len(runs) > 1:
            given = Feeds.of(
                {name: _stacked([run.request.feeds.arrays[name] for run in runs], 0) for name in given.arrays}
            )
            stage = self.stage(first.request.feeds, first.before, together=True)
            pooling = (await self._executable.executor.compiler.trace(stage, self.feeds(given, lengths)))[0].pooling
            each = [self._own_sizes(pooling, run) for run in runs]
        assert pooling
        formulas = [pooling.of_run(sizes.values) for sizes in each]
        steps: list[tuple[dict[str, Array], Rows]] = []
        try:
            async with self._room(
                list(map(sum, zip(*(fresh for fresh, *_ in formulas), strict=True))), generous=generous
            ):
                for run, (fresh, *_) in zip(runs, formulas, strict=True):
                    step = self.step(pooling, run.before, fresh)
                    assert step, "there is room"
                    steps.append((step[0], step[1].hold()))
                feeds = self.feeds(given, lengths)
                feeds.arrays.update(steps[0][0] if len(runs) == 1 else _supplied_together(steps, formulas))
                outputs = self.returned(await self._executable.run(first.request.attempt(stage, feeds, self.arrays)))
        except BaseException:
            for _, after in steps:
                after.release()
            raise
        if len(runs) == 1:
            return [Outcome(outputs, steps[0][1])]
        return [
            Outcome(
                {
                    name: x[number, *map(slice, shape)].copy()
                    for (name, x), shape in zip(outputs.items(), shapes, strict=True)
                },
                after,
            )
            for number, ((_, after), (_, _, *shapes)) in enumerate(zip(steps, formulas, strict=True))
        ]

    def _own_sizes(self, pooling: Pooling | None, run: Run) -> Sizes:
        assert pooling and pooling.each
        feeds = self.feeds(run.request.feeds, list(map(len, run.before.lists)))
        if not (sizes := pooling.each.bind(feeds.shapes, feeds.arrays)):
            raise NotPooled  # With no reason, since it is only these runs that take different paths.
        return sizes

    # The pools as a whole

    async def adopt(self, arrays: Mapping[str, Array]) -> Rows:
        """Contents that hold these arrays."""
        stacks = [
            [arrays[x.input][None] if x.axis is None else np.moveaxis(arrays[x.input], x.axis, 0) for x in pool.tensors]
            for pool in self.groups
        ]
        counts = [len(own[0]) for own in stacks]
        if not any(counts):
            return Rows(self, tuple(pool.free[:0] for pool in self.groups)).hold()
        async with self.alone():
            await self._fit(counts, generous=True)
            rows = Rows(self, tuple(pool.free[:count] for pool, count in zip(self.groups, counts, strict=True)))
            for pool, numbers, own in zip(self.groups, rows.lists, stacks, strict=True):
                for x, stack in zip(pool.tensors, own, strict=True):
                    await self.move("ScatterND", pool.arrays[x.pool], numbers[:, None].astype(np.int64), stack)
            return rows.hold()

    async def move(self, op: str, pool: DeviceArray, *arrays: Array) -> Outputs:
        """Reads rows with Gather, or writes them in place with ScatterND."""
        given = {str(number): x for number, x in enumerate(arrays)}
        feeds = Feeds({"pool": pool.shape} | {name: x.shape for name, x in given.items()}, given, {"pool": pool})
        stage, into = _moving(op, pool.dtype, *(x.dtype for x in arrays)), {"y": pool} if op == "ScatterND" else {}
        return await self._executable.run(self._executable.request(Feeds({}, {})).attempt(stage, feeds, into))

    def recount(self, without: Rows | None) -> None:
        """Counts each row's holders anew, after Ctrl-C may have cut a `hold` or a `release` short."""
        self.holders -= {without}
        for number, pool in enumerate(self.groups):
            pool.recount(holder.lists[number] for holder in self.holders)

    def tidy(self) -> None:
        """Gives back all the memory if no state is left, and otherwise most of what is far too much."""
        if not self.holders and self.permits.value == AT_ONCE:
            for pool in self.groups:
                pool.clear()
        elif any(pool.is_roomy() for pool in self.groups) or not self.holders:
            with suppress(DisposedError):
                self._executable.jobs.start(self.shrink)

    async def shrink(self) -> None:
        async with self.alone():
            for pool in self.groups:
                with suppress(OutOfMemoryError):
                    await pool.shrink()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._gathering_permits, self.permits, self.permits:
            yield

    @asynccontextmanager
    async def _room(self, fresh: Sequence[int], *, generous: bool) -> AsyncIterator[None]:
        """Inside, one of the permits is held. On entering, that many rows are free."""
        resize = not generous
        while True:
            async with self.permits:
                if not resize and all(pool.fits(count) for pool, count in zip(self.groups, fresh, strict=True)):
                    yield
                    return
            async with self.alone():
                await self._fit(fresh, generous=generous)
            resize = False

    async def _fit(self, fresh: Sequence[int], *, generous: bool) -> None:
        for pool, count in zip(self.groups, fresh, strict=True):
            if not (generous and pool.fits(count)):
                await pool.resize(pool.generous(count) if generous else pool.least(count))


@cache
def _moving(op: str, *dtypes: DType) -> Stage:
    names = "pool", *map(str, range(len(dtypes) - 1))
    inputs = {name: TensorType(dtype, None) for name, dtype in zip(names, dtypes, strict=True)}
    return Stage((Layer("state", op, names, ("y",)),), ("y",), inputs)


def _stacked(arrays: Sequence[Array], fill: int) -> Array:
    """Along a new first axis. Each is padded at its ends to the size of the largest."""
    stack = np.full((len(arrays), *map(max, zip(*(x.shape for x in arrays), strict=True))), fill, arrays[0].dtype)
    for number, x in enumerate(arrays):
        stack[number, ...][tuple(map(slice, x.shape))] = x
    return stack


def _supplied_together(
    steps: Sequence[tuple[dict[str, Array], Rows]], formulas: Sequence[tuple[tuple[int, ...], ...]]
) -> dict[str, Array]:
    table = np.zeros((len(steps), MOST_RUN_SIZES), np.int64)
    table[:, : len(formulas[0][1])] = [run_sizes for _, run_sizes, *_ in formulas]
    return {name: _stacked([supplied[name] for supplied, _ in steps], -1) for name in steps[0][0]} | {RUN_SIZES: table}
