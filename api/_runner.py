"""`lahar.Runner`: a blocking, thread-safe interface to one model and the engine that runs it.

This module imports trio and the scheduler only when the first runner is made, so that the driver can start meanwhile.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lahar._future import InterruptibleFuture
from lahar.graphs.collector import importing
from lahar.graphs.errors import DisposedError, InputError, LaharError
from lahar.workers.vulkan.device import opening_ahead, queues_for

if TYPE_CHECKING:
    from lahar._thread import EngineThread
    from lahar.graphs.ir.dtypes import Array
    from lahar.graphs.model.graph import Graph
    from lahar.scheduler.diagnostics.profile import Profile
    from lahar.scheduler.engine import Memory
    from lahar.scheduler.memory.tensors import Scope, Tensor
    from lahar.scheduler.model import Model
    from lahar.scheduler.planning.plan import Plan
    from lahar.scheduler.requests.request import Request
    from lahar.scheduler.requests.stream import Items, Stream
    from lahar.scheduler.runtime.executable import Executable
    from lahar.scheduler.runtime.executor import Observer
    from lahar.scheduler.runtime.feeds import Outputs
    from lahar.scheduler.state.slot import Turn
    from lahar.scheduler.state.state import State
    from lahar.workers.opening import DeviceChoice

T = TypeVar("T")
W = TypeVar("W", bound="Observer")


class Runner:
    """Loads a graph on a device, and runs it from any thread. Close it, or use it in a `with` block.

    It takes the options of `open_engine` and of `Engine.load`. The engine ends when its last runner is closed.
    """

    _closed: bool

    def __init__(
        self,
        graph: Graph,
        device: DeviceChoice = "auto",
        *,
        workers: int | None = None,
        memory_limit: int | None = None,
        resident_limit: int | None = None,
        precision: str = "fp32",
        max_batch: int = 1,
        max_delay: float = 0.002,
        queues: int = 1,
        stream_weights: bool = False,
    ) -> None:
        limits = {"memory_limit": memory_limit, "resident_limit": resident_limit}
        with _starting_the_driver(device, workers, queues):
            with importing():
                from lahar._thread import EngineThread
            thread = EngineThread(device, workers=workers, queues=queues, **limits)
        batching = {"max_batch": max_batch, "max_delay": max_delay}
        self._attach(thread, graph, precision=precision, queues=queues, stream_weights=stream_weights, **batching)

    @property
    def graph(self) -> Graph:
        return self._model.graph

    @property
    def device(self) -> str:
        """The name of the device in use, or `host`."""
        return self._thread.engine.device

    def load(
        self,
        graph: Graph,
        *,
        precision: str = "fp32",
        max_batch: int = 1,
        max_delay: float = 0.002,
        queues: int = 1,
        stream_weights: bool = False,
    ) -> Runner:
        """Returns a runner for another graph, on the same engine and memory budget. That runner must be closed too."""
        options = {"max_batch": max_batch, "max_delay": max_delay, "stream_weights": stream_weights}
        return runner_on(self._open_thread(), graph, precision=precision, queues=queues, **options)

    def run(
        self,
        feeds: Mapping[str, Any],
        *,
        keep: Collection[str] = (),
        into: Mapping[str, Tensor] | None = None,
        state: State | None = None,
    ) -> Outputs:
        """Runs the model, and returns its outputs by name. `Model.run` describes the arguments."""
        self._thread.check_may_wait()
        request = self._request(feeds, keep, into, state, copy=False)
        try:
            outputs = self._thread.run(self._queue, request)
            if request.turn:
                request.turn.acknowledged = True
            return outputs
        except BaseException:
            self._thread.withdraw(self._queue, request)
            raise

    def submit(
        self,
        feeds: Mapping[str, Any],
        *,
        keep: Collection[str] = (),
        into: Mapping[str, Tensor] | None = None,
        state: State | None = None,
    ) -> Future[Outputs]:
        """Starts a run, and returns a future that reports its outputs or its error and can cancel it.

        The feeds are copied, so the caller may reuse its arrays at once.
        """
        future, request = InterruptibleFuture["Outputs"](), None
        try:
            self._start(request := self._request(feeds, keep, into, state, copy=True), future)
            if request.turn:
                request.turn.acknowledged = True  # From here on, the future tells the caller what became of the run.
        except LaharError as error:
            future = InterruptibleFuture()
            future.set_exception(error)
        except BaseException:
            self._withdraw(request, future)
            raise
        return future

    async def run_async(
        self,
        feeds: Mapping[str, Any],
        *,
        keep: Collection[str] = (),
        into: Mapping[str, Tensor] | None = None,
        state: State | None = None,
    ) -> Outputs:
        """Runs the model from an asyncio task. Cancelling the task cancels the run."""
        asyncio = _asyncio_running("run_async", "model.run")
        request, future = self._request(feeds, keep, into, state, copy=True), InterruptibleFuture["Outputs"]()
        if request.turn:
            request.turn.is_async = True
        try:
            self._start(request, future)
            outputs: Outputs = await asyncio.wrap_future(future)
            if request.turn:
                request.turn.acknowledged = True
            return outputs
        except BaseException:
            self._withdraw(request, future)
            raise

    def state(self, carry: Mapping[str, str] | None = None, initial: Mapping[str, Any] | None = None) -> State:
        """Returns a new state to pass to `run`. `Model.state` describes the arguments."""
        from lahar.scheduler.model import state_for

        return state_for(self._model, carry, initial, self._open_thread().wait)

    def stream(
        self,
        items: Items,
        *,
        max_batch: int = 32,
        max_delay: float = 0.005,
        pad: Mapping[str, int] | None = None,
        errors: Literal["raise", "return"] = "raise",
    ) -> Iterator[Any]:
        """Runs each of `items` in batches, and yields their outputs in order. `Model.stream` describes the options.

        The items are read in another thread. Dropping the iterator cancels the runs that have not ended.
        """
        make = partial(self._model.stream, items, max_batch=max_batch, max_delay=max_delay, pad=pad, errors=errors)
        return self._stream_results(self._open_thread().call(make))

    async def stream_async(
        self,
        items: Items,
        *,
        max_batch: int = 32,
        max_delay: float = 0.005,
        pad: Mapping[str, int] | None = None,
        errors: Literal["raise", "return"] = "raise",
    ) -> AsyncIterator[Any]:
        """Does what `stream` does, under asyncio. The items may come from an asyncio iterator.

        Closing the returned iterator cancels the runs that have not ended.
        """
        from lahar._asyncio import read_for_trio
        from lahar.scheduler.requests.stream import next_results

        asyncio = _asyncio_running("stream_async", "model.stream")
        async with read_for_trio(items) if isinstance(items, AsyncIterable) else nullcontext(items) as source:
            stream = self._model.stream(source, max_batch=max_batch, max_delay=max_delay, pad=pad, errors=errors)
            try:
                await asyncio.wrap_future(self._open_thread().submit(stream.__aenter__))
                while results := await asyncio.wrap_future(self._open_thread().submit(partial(next_results, stream))):
                    for result in results:
                        yield result
            finally:
                self._thread.submit_cleanup(stream.__aexit__)

    def plan(self, feeds: Mapping[str, Any]) -> Plan:
        """Compiles the model for these feeds, and reports the steps and the memory of a run. See `Model.plan`."""
        return self._open_thread().wait(partial(self._model.plan, feeds))

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        """Runs the model with every step timed, and reports where the time and the memory went."""
        return self._open_thread().wait(partial(self._model.profile, feeds))

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Records the engine's work inside a `with` block to a file, in Chrome's trace format."""
        return self._open_thread().engine.trace(path)

    def upload(self, array: ArrayLike) -> Tensor:
        """Copies an array to the device."""
        return self._open_thread().wait(partial(self._thread.engine.upload, array))

    def empty(self, shape: Iterable[int], dtype: DTypeLike = np.float32) -> Tensor:
        """Allocates a tensor on the device without setting its contents, as a destination for `into`."""
        from lahar.scheduler.engine import empty_with_room

        return self._open_thread().wait(partial(empty_with_room, self._thread.engine, shape, dtype))

    def download(self, tensor: Tensor) -> Array:
        """Copies a tensor from the device to a new array."""
        return self._open_thread().wait(partial(self._thread.engine.download, tensor))

    def scope(self) -> Scope:
        """Returns a `with` block that closes the tensors which this thread makes inside it."""
        return self._open_thread().engine.scope()

    def trim(self) -> None:
        """Returns the engine's cached memory to the driver."""
        self._open_thread().call(self._thread.engine.trim)

    def memory(self) -> Memory:
        """Returns a snapshot of the engine's memory, for all its models together."""
        return self._open_thread().call(self._thread.engine.memory)

    def close(self) -> None:
        """Waits for the runs that were submitted, and frees the model. Closing twice does nothing."""
        if not self._thread.is_forked_copy:
            try:
                submitted = {} if self._thread.is_current else self._submitted.copy()
                for turn in filter(None, submitted.values()):
                    turn.is_async = False  # This call may block the event loop that would acknowledge the run before.
                for future in submitted:
                    future.wait()
            finally:
                self._closed = True
                if self._close.alive:  # The finalizer stays until the engine has been told, in case of Ctrl-C.
                    self._model.close()
                    self._thread.remove_user(self._user)
                    self._close.detach()
                self._thread.join_if_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for future in self._submitted.copy() if error else ():
            future.cancel()
        self.close()

    def _attach(self, thread: EngineThread, graph: Graph, **options: Any) -> None:
        """Loads the graph on a thread's engine, and keeps that thread running until this runner is closed."""
        from lahar.scheduler.model import queue_of, request_for

        self._thread, self._user, self._closed = thread, object(), False
        self._submitted: dict[Any, Turn | None] = {}
        """The future of each submitted run that has not ended, and the run's turn on its state, if it has one."""
        self._close = weakref.finalize(self, thread.remove_user, self._user)
        self._close.atexit = False
        try:
            thread.add_user(self._user)
            self._model = thread.wait(partial(thread.engine.load, graph, **options))
            # The function is kept here because importing it in each run would slow the warm path.
            self._queue, self._request_for = queue_of(self._model), request_for
        except BaseException:
            thread.remove_user(self._user)
            thread.join_if_unused()
            raise

    def _open_thread(self) -> EngineThread:
        if self._closed:
            raise DisposedError("the runner has been closed")
        return self._thread

    def _request(
        self,
        feeds: Mapping[str, Any],
        keep: Collection[str],
        into: Mapping[str, Tensor] | None,
        state: State | None,
        *,
        copy: bool,
    ) -> Request:
        self._open_thread()
        return self._request_for(self._model, feeds, keep, into, state, self.download, copy=copy)

    def _start(self, request: Request, future: InterruptibleFuture[Outputs]) -> None:
        future.add_done_callback(lambda done: self._submitted.pop(done, None))  # It keeps the runner open till then.
        self._submitted[future] = request.turn
        self._thread.submit_request(self._queue, request, future)

    def _withdraw(self, request: Request | None, future: Future[Outputs]) -> None:
        future.cancel()
        if request:
            self._thread.withdraw(self._queue, request)

    def _stream_results(self, stream: Stream) -> Iterator[Any]:
        from lahar.scheduler.requests.stream import next_results

        self._open_thread().wait(stream.__aenter__)
        try:
            # Results come several at a time, since a trip between the threads costs more than a small run.
            while results := self._open_thread().wait(partial(next_results, stream)):
                yield from results
        finally:
            self._thread.submit_cleanup(stream.__aexit__)


def _starting_the_driver(device: object, workers: object, queues: object) -> AbstractContextManager[None]:
    """Opens the Vulkan device in the background while the caller imports the scheduler.

    It does so only for a process's first engine, on one device. Invalid arguments are left for the engine to report.
    """
    if "lahar.scheduler.engine" in sys.modules or not isinstance(device, str | int) or device in ("host", "all"):
        return nullcontext()
    if not (isinstance(workers, int | None) and isinstance(queues, int)) or (workers or 1) < 1:
        return nullcontext()
    return opening_ahead(device, queues_for(workers, queues))


def _asyncio_running(method: str, instead: str) -> ModuleType:
    """Returns the asyncio module, or raises under trio. The import is slow, so only asyncio's users pay for it."""
    import asyncio

    import trio

    if trio.lowlevel.in_trio_task():
        raise InputError(f"{method} is for asyncio. Under trio, use lahar.open_engine and {instead}.")
    return asyncio


def runner_on(thread: EngineThread, graph: Graph, **options: Any) -> Runner:
    """Returns a runner on an engine that is open. `options` are those of `engine.load`."""
    runner = object.__new__(Runner)
    runner._attach(thread, graph, **options)
    return runner


def release(runner: Runner) -> None:
    """Frees a runner's model, and returns the memory to the driver. It never blocks, so a finalizer may call it."""
    if not runner._thread.is_forked_copy:
        runner._model.close()
        runner._thread.trim_soon()


def shares_engine(one: Runner, other: Runner) -> bool:
    return one._thread is other._thread


def with_model(runner: Runner, work: Callable[[Model], Awaitable[T]]) -> T:
    """Awaits `work(model)` in the engine's thread, and returns its result."""
    return runner._open_thread().wait(partial(work, runner._model))


def run_observed(runner: Runner, feeds: Mapping[str, Any], kind: Callable[[Executable], W]) -> tuple[Outputs, W]:
    """Runs the model once under a new observer of this kind. Returns the outputs and the observer."""
    from lahar.scheduler.model import executable_of, observe

    observer = kind(executable_of(runner._model))
    return with_model(runner, lambda model: observe(model, feeds, observer)), observer
