"""The blocking, thread-safe face of an engine and one model."""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lahar._thread import EngineThread
from lahar.graphs.errors import DisposedError, LaharError
from lahar.graphs.graph import Graph
from lahar.graphs.primitives import Array
from lahar.scheduler.engine import Memory
from lahar.scheduler.plan import Plan
from lahar.scheduler.profiling.profile import Profile
from lahar.scheduler.run import Outputs
from lahar.scheduler.stream import Items, Stream
from lahar.scheduler.tensors import Scope, Tensor


class Runner:
    """Takes the options of `open_engine` and of `engine.load`. The engine ends when its last runner is closed."""

    def __init__(
        self,
        graph: Graph,
        device: str | int = "auto",
        *,
        workers: int | None = None,
        memory_limit: int | None = None,
        resident_limit: int | None = None,
        precision: str = "fp32",
        max_batch: int = 1,
        max_delay: float = 0.002,
        queues: int = 1,
    ) -> None:
        thread = EngineThread(device, workers=workers, memory_limit=memory_limit, resident_limit=resident_limit)
        self._attach(thread, graph, precision=precision, max_batch=max_batch, max_delay=max_delay, queues=queues)

    @property
    def graph(self) -> Graph:
        return self._model.graph

    @property
    def device(self) -> str:
        """The name of the device in use, or `host`."""
        return self._thread.engine.device

    def load(
        self, graph: Graph, *, precision: str = "fp32", max_batch: int = 1, max_delay: float = 0.002, queues: int = 1
    ) -> Runner:
        """A runner for another graph, on the same engine and budget. Close it too."""
        runner = object.__new__(Runner)
        runner._attach(
            self._open(), graph, precision=precision, max_batch=max_batch, max_delay=max_delay, queues=queues
        )
        return runner

    def run(
        self, feeds: Mapping[str, Any], *, keep: Collection[str] = (), into: Mapping[str, Tensor] | None = None
    ) -> Outputs:
        """See `Model.run`."""
        self._open().check_may_wait()
        return self._thread.wait(self._model._begin(self._model._check(feeds), keep, into))

    def submit(
        self, feeds: Mapping[str, Any], *, keep: Collection[str] = (), into: Mapping[str, Tensor] | None = None
    ) -> Future[Outputs]:
        """Starts a run. The caller may reuse its arrays at once. The future reports errors, and can cancel it."""
        try:
            future = self._open().submit(self._model._begin(self._model._check(feeds, copy=True), keep, into))
        except LaharError as error:
            future = Future()
            future.set_exception(error)
        self._submitted.add(future)
        future.add_done_callback(lambda done: self._submitted.discard(done))  # Which keeps the runner open till then.
        return future

    def stream(
        self,
        items: Items,
        *,
        max_batch: int = 32,
        max_delay: float = 0.005,
        pad: Mapping[str, int] | None = None,
        errors: Literal["raise", "return"] = "raise",
    ) -> Iterator[Any]:
        """See `Model.stream`. The items are read in another thread. Dropping the iterator cancels the rest."""
        make = partial(self._model.stream, items, max_batch=max_batch, max_delay=max_delay, pad=pad, errors=errors)
        return self._results(self._open().call(make))

    def plan(self, feeds: Mapping[str, Any]) -> Plan:
        """See `Model.plan`."""
        return self._open().wait(partial(self._model.plan, feeds))

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        """See `Model.profile`."""
        return self._open().wait(partial(self._model.profile, feeds))

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """See `Engine.trace`."""
        return self._open().engine.trace(path)

    def upload(self, array: ArrayLike) -> Tensor:
        return self._open().wait(partial(self._thread.engine.upload, array))

    def empty(self, shape: Iterable[int], dtype: DTypeLike = np.float32) -> Tensor:
        return self._open().call(partial(self._thread.engine.empty, shape, dtype))

    def download(self, tensor: Tensor) -> Array:
        return self._open().wait(partial(self._thread.engine.download, tensor))

    def scope(self) -> Scope:
        return self._open().engine.scope()

    def trim(self) -> None:
        self._open().call(self._thread.engine.trim)

    def memory(self) -> Memory:
        return self._open().call(self._thread.engine.memory)

    def close(self) -> None:
        """Waits for the runs that were submitted, and frees the model. Harmless twice."""
        if not self._thread.inherited:
            try:
                if not self._thread.is_current:
                    wait(self._submitted.copy())
            finally:
                self._close()
                self._thread.join_if_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for future in self._submitted.copy() if error else ():
            future.cancel()
        self.close()

    def _attach(self, thread: EngineThread, graph: Graph, **options: Any) -> None:
        self._thread = thread
        self._submitted: set[Future[Outputs]] = set()
        user = thread.add_user()
        try:
            self._model = thread.wait(partial(thread.engine.load, graph, **options))
        except BaseException:
            thread.remove_user(user)
            thread.join_if_unused()
            raise
        self._close = weakref.finalize(self, thread.remove_user, user, self._model.close)
        self._close.atexit = False

    def _open(self) -> EngineThread:
        if not self._close.alive:
            raise DisposedError("the runner has been closed")
        return self._thread

    def _results(self, stream: Stream) -> Iterator[Any]:
        async def ready() -> list[Any]:
            """All that have come, since each trip between the threads costs more than a small run."""
            async for first in stream:
                return [first, *stream._take_ready()]
            return []

        self._open().wait(stream.__aenter__)
        try:
            while results := self._open().wait(ready):
                yield from results
        finally:
            self._thread.start(stream.__aexit__)
