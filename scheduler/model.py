"""A graph that has been loaded on an engine."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import trio

from lahar.graphs.errors import DisposedError, InputError
from lahar.graphs.graph import Graph
from lahar.graphs.independence import BatchAxes, batch_axes
from lahar.graphs.stages import Stage
from lahar.scheduler.batcher import Batcher, Joining
from lahar.scheduler.compiler import Compiler
from lahar.scheduler.execution import Examiner, Means
from lahar.scheduler.feeds import Feeds, check_feeds
from lahar.scheduler.jobs import Job
from lahar.scheduler.plan import Plan
from lahar.scheduler.profiling.profile import Profile
from lahar.scheduler.profiling.profiler import Profiler
from lahar.scheduler.rows import Padding
from lahar.scheduler.run import Outputs, Run
from lahar.scheduler.stream import Items, Stream
from lahar.scheduler.tensors import Tensor
from lahar.scheduler.weights import Weights

if TYPE_CHECKING:
    from lahar.scheduler.engine import Engine

E = TypeVar("E", bound=Examiner)


def check_count(name: str, count: object) -> None:
    if not isinstance(count, Integral) or int(count) < 1:
        raise InputError(f"{name} must be a whole number from 1 up, but is {count!r}")


def _check_batching(max_batch: int, max_delay: object) -> None:
    check_count("max_batch", max_batch)
    if not isinstance(max_delay, Real) or not float(max_delay) >= 0:
        raise InputError(f"max_delay must be a number of seconds from 0 up, but is {max_delay!r}")


class Model:
    """Get one from `engine.load`. Any number of tasks may run it at once."""

    def __init__(
        self, engine: Engine, graph: Graph, name: str, precision: str, max_batch: int, max_delay: float, queues: int
    ) -> None:
        _check_batching(max_batch, max_delay)
        check_count("queues", queues)
        self._engine, self._graph = engine, graph
        crew, pool = engine._crew, engine._pool
        weights = Weights(crew, pool, name)
        compiler = Compiler(replace(crew.target, precision=precision), weights, min(queues, crew.workers), pool.journal)
        self._means = Means(name, Stage.of(graph), crew, pool, engine._tensors, weights, compiler)
        self._check = partial(check_feeds, graph, engine._tensors)
        self._joining = Joining(self._means)
        self._batcher = Batcher(self._joining, engine._start, max_batch, max_delay) if max_batch > 1 else None
        self._close = weakref.finalize(self, engine._tensors.call, compiler.close)
        self._close.atexit = False

    @property
    def graph(self) -> Graph:
        return self._graph

    async def run(
        self, feeds: Mapping[str, Any], *, keep: Collection[str] = (), into: Mapping[str, Tensor] | None = None
    ) -> Outputs:
        """The outputs by name, as NumPy arrays that are the caller's to keep.

        Those named in `keep` stay on the device as new tensors, and those in `into` are written to the tensors given.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._begin(self._check(feeds), keep, into)()

    def stream(
        self,
        items: Items,
        *,
        max_batch: int = 32,
        max_delay: float = 0.005,
        pad: Mapping[str, int] | None = None,
        errors: Literal["raise", "return"] = "raise",
    ) -> Stream:
        """Runs each of `items`, in batches of up to `max_batch` rows where that cannot change an answer.

        An item waits at most `max_delay` for company. `pad` maps the name of an axis to a multiple, up to which it is
        padded with zeros. A bad item raises at its own position or, with `errors="return"`, is yielded as its error.
        """
        self._check_open()
        _check_batching(max_batch, max_delay)
        if errors not in ("raise", "return"):
            raise InputError(f"errors must be 'raise' or 'return', but is {errors!r}")
        if not isinstance(pad, Mapping | None):
            raise InputError(f"pad must be a dict from the name of an axis to a multiple, but is {pad!r}")
        for axis, multiple in (pad or {}).items():
            check_count(f"the multiple for {axis!r}", multiple)
        padding = Padding(self._graph, pad) if pad else None
        batcher = Batcher(self._joining, self._engine._start, max_batch, max_delay)

        def submit(feeds: Feeds) -> Job[Outputs]:
            self._check_open()
            if padding:
                return batcher.add(feeds, padding.pad(feeds))
            return self._engine._start(Run(self._means, feeds).perform) if feeds.tensors else batcher.add(feeds)

        return Stream(
            items,
            check=partial(self._check, copy=True),
            submit=submit,
            start=self._engine._start,
            batcher=batcher,
            window=max_batch * (8 if pad else 3),
            return_errors=errors == "return",
        )

    async def plan(self, feeds: Mapping[str, Any]) -> Plan:
        """Compiles for these feeds without running. A shape tuple may stand for an array.

        A graph whose sizes depend on computed data needs real feeds, and does run, to find its later stages.
        """
        self._check_open()
        run = Run(self._means, self._check(feeds, shapes_only=True))
        return await self._engine._start(run.plan).wait()

    async def profile(self, feeds: Mapping[str, Any]) -> Profile:
        """Runs twice, first to warm up and then with every step timed, and says where the time and the memory went."""
        self._check_open()
        await self._engine._start(Run(self._means, self._check(feeds)).perform).wait()
        _, profiler = await self._examine(feeds, Profiler)
        return await trio.to_thread.run_sync(profiler.profile)

    def close(self) -> None:
        """Frees its weights and plans, once the runs that have begun are over. Harmless twice."""
        if self._close.detach():
            self._means.compiler.close()

    async def _examine(self, feeds: Mapping[str, Any], kind: Callable[[Means], E]) -> tuple[Outputs, E]:
        """One run, in which an examiner takes the crew's place."""
        self._check_open()
        checked, examiner = self._check(feeds), kind(self._means)
        return await self._engine._start(Run(self._means, checked, examiner=examiner).perform).wait(), examiner

    async def _batch_axes(self, feeds: Mapping[str, Any]) -> BatchAxes | str:
        """Where the rows of such feeds would be joined, or why they would not. A shape tuple may stand for an array."""
        return batch_axes(await self._joining.trace(self._check(feeds, shapes_only=True)))

    def _begin(
        self, feeds: Feeds, keep: Collection[str], into: Mapping[str, Tensor] | None
    ) -> Callable[[], Awaitable[Outputs]]:
        """The part of a run that is safe in any thread. It gives the rest, which must be called in the engine's."""
        self._check_open()
        if not (keep or into or feeds.tensors):
            return partial(self._run_arrays, feeds)
        if not isinstance(keep or (), Collection) or not isinstance(into, Mapping | None):
            raise InputError("keep must be a list of outputs' names, and into a dict from names to tensors")
        keep, into = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep or ())), dict(into or {})
        if unknown := [name for name in (*keep, *into) if name not in self._graph.outputs]:
            raise InputError(f"there is no output {unknown[0]!r}. The outputs are {list(self._graph.outputs)}.")
        run = Run(self._means, feeds, keep, into)
        return lambda: self._engine._start(run.perform).wait()

    async def _run_arrays(self, feeds: Feeds) -> Outputs:
        if not self._batcher:
            return await self._engine._start(partial(self._joining.run, feeds)).wait()
        item = self._batcher.add(feeds)
        try:
            return await item.wait()
        finally:
            self._batcher.withdraw(item)

    def _check_open(self) -> None:
        self._engine._check_open()
        if not self._close.alive:
            raise DisposedError(f"{self._means.name} has been closed")
