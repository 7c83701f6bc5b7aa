"""The engine: one device, its workers and its memory, shared by any number of models."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Literal, TypeVar

import numpy as np
import trio
from numpy.typing import ArrayLike, DTypeLike

from lahar.graphs.errors import DisposedError, InputError, OutOfMemoryError, UnsupportedError
from lahar.graphs.graph import Graph
from lahar.graphs.operators import check_supported
from lahar.graphs.primitives import DTYPES, Array, DType
from lahar.scheduler import copying
from lahar.scheduler.budget import Holder, Need, Pool
from lahar.scheduler.jobs import Job
from lahar.scheduler.model import Model, check_count
from lahar.scheduler.planner import room_for
from lahar.scheduler.tensors import Resident, Scope, Tensor, Tensors, as_shape
from lahar.workers.crew import Crew
from lahar.workers.opening import open_crew

T = TypeVar("T")


@dataclass(frozen=True)
class LiveTensor:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    bytes: int
    place: Literal["device", "host"]


@dataclass(frozen=True)
class Memory:
    """A snapshot, in bytes."""

    used: int
    """What weights, runs and tensors need."""
    busy: int
    """What was handed out for them."""
    free: int
    """What is cached for reuse."""
    total: int
    peak: int
    device_peak: int
    host_peak: int
    tensors: tuple[LiveTensor, ...]


class Engine:
    """Get one from `lahar.open_engine`."""

    def __init__(self, crew: Crew, pool: Pool, nursery: trio.Nursery) -> None:
        self._crew, self._pool, self._nursery = crew, pool, nursery
        self._tensors = Tensors(pool)
        self._models = count(1)

    @property
    def device(self) -> str:
        """The name of the device in use, or `host`."""
        return self._crew.name

    async def load(
        self,
        graph: Graph,
        *,
        precision: str = "fp32",
        max_batch: int = 1,
        max_delay: float = 0.002,
        queues: int = 1,
    ) -> Model:
        """Checks that the graph can run. It is compiled, and its weights uploaded, when it first does.

        With `max_batch` above 1, concurrent runs share batches of up to that many rows, and wait at most `max_delay`
        for one another. `queues` above 1 spreads the graph's branches over workers. With `precision="fp16"`, weights
        and the inputs of products are stored as half floats.
        """
        self._check_open()
        if not isinstance(graph, Graph):
            raise InputError(f"a lahar.Graph is needed, but this is a {type(graph).__name__}. Use lahar.load first.")
        if precision not in ("fp32", "fp16"):
            raise InputError(f"precision must be 'fp32' or 'fp16' but is {precision!r}")
        if precision == "fp16" and "float16" not in self._crew.target.widths:
            raise UnsupportedError(f"the device, {self.device}, has no fp16 storage. Use precision='fp32'.")
        for name, (dtype, _) in graph.inputs.items():
            if dtype is not None and dtype.name not in DTYPES:
                raise UnsupportedError(f"input {name!r} is of type {dtype}, which is not supported")
        await trio.to_thread.run_sync(lambda: check_supported(graph._needed(graph.outputs)))
        return Model(self, graph, f"model {next(self._models)}", precision, max_batch, max_delay, queues)

    async def upload(self, array: ArrayLike) -> Tensor:
        """A copy of an array on the device."""
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            array = np.asarray(array)
        except ValueError as error:
            raise InputError(f"this is not an array: {error}") from None
        array = array.astype(_tensor_dtype(array.dtype), copy=False)
        return await self._start(partial(self._upload, array)).wait()

    def empty(self, shape: Iterable[int], dtype: DTypeLike = "float32") -> Tensor:
        """A tensor with no set contents, for `into`. It does not wait for memory."""
        self._check_open()
        shape, dtype, holder = as_shape(shape, "a tensor's shape"), _tensor_dtype(dtype), Holder("a new tensor")
        block = self._pool.take(holder, self._need(int(np.prod(shape, dtype=object)) * dtype.itemsize))
        tensor = self._tensors.adopt(Resident(block, shape, dtype), "empty")
        self._pool.let_go(holder)
        return tensor

    async def download(self, tensor: Tensor) -> Array:
        await trio.lowlevel.checkpoint_if_cancelled()
        block, holder = self._tensors.block_of(tensor), Holder("a download")
        if not self._tensors.share(holder, [self._tensors.resident(tensor)]):
            raise DisposedError(f"tensor {tensor.name!r} has been closed")

        async def download() -> Array:
            try:
                staging = await self._pool.reserve(holder, copying.staging_for(block.size, self._crew.target))
                array = np.empty(tensor.shape, tensor.dtype)
                await self._pool.retrying(partial(copying.read, self._crew, array, block, 0, *staging))
                return array
            finally:
                self._pool.let_go(holder)

        return await self._start(download).wait()

    def scope(self) -> Scope:
        """A `with` block that closes the tensors which its task or thread makes inside it."""
        self._check_open()
        return Scope(self._tensors)

    def trim(self) -> None:
        """Returns cached memory to the driver."""
        self._pool.trim()

    def memory(self) -> Memory:
        pool = self._pool
        place: Literal["device", "host"] = "host" if self._crew.target.family == "host" else "device"
        tensors = [LiveTensor(t.name, t.shape, t.dtype, t.nbytes, place) for t in self._tensors.alive if not t.closed]
        return Memory(*pool.usage(), pool.peak, pool.device_peak, pool.host_peak, tuple(tensors))

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """A `with` block whose runs, batches, waits and memory are recorded in Chrome's trace format, for Perfetto."""
        self._check_open()
        with self._pool.journal.recording(path, self.device):
            self._tensors.call(self._pool.report, now=True)
            yield

    async def _upload(self, array: Array) -> Tensor:
        holder, need = Holder("an upload"), self._need(array.nbytes)
        try:
            block, *staging = await self._pool.reserve(
                holder, [need, *copying.staging_for(need.size, self._crew.target)]
            )
            await self._pool.retrying(partial(copying.write, self._crew, array, block, 0, *staging))
            self._pool.written(block)
            return self._tensors.adopt(Resident(block, array.shape, array.dtype), "upload")
        finally:
            self._pool.let_go(holder)

    def _need(self, size: int) -> Need:
        target = self._crew.target
        if size > target.allocation_bytes:
            raise OutOfMemoryError(
                f"the tensor needs {size:,} bytes, but the device allocates at most {target.allocation_bytes:,}"
            )
        return Need(room_for(size, target))

    def _start(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        self._check_open()
        job: Job[T] = Job()
        self._nursery.start_soon(job.perform, work)
        return job

    def _check_open(self) -> None:
        if self._tensors.closed:
            raise DisposedError("the engine has been closed")


def _tensor_dtype(given: DTypeLike) -> DType:
    try:
        dtype = np.dtype(given).newbyteorder("=")
    except TypeError as error:
        raise InputError(str(error)) from None
    if dtype.name not in DTYPES:
        raise InputError(f"a tensor cannot be of type {dtype}")
    return dtype


@asynccontextmanager
async def open_engine(
    device: str | int = "auto",
    *,
    workers: int | None = None,
    memory_limit: int | None = None,
    resident_limit: int | None = None,
) -> AsyncIterator[Engine]:
    """Opens a device. Leaving the block cancels what still runs, and frees everything.

    `device` is "auto", "vulkan", "host", an index or part of a name. By default there is a worker for each compute
    queue. `memory_limit` bounds all that the engine allocates, and `resident_limit` the whole process.
    """
    for name, number in {"workers": workers, "memory_limit": memory_limit, "resident_limit": resident_limit}.items():
        if number is not None:
            check_count(f"{name}, in bytes," if name.endswith("limit") else name, number)
    failure = None
    async with open_crew(device, workers) as crew:
        pool = Pool(crew, memory_limit, resident_limit)
        try:
            async with trio.open_nursery() as nursery:
                engine = Engine(crew, pool, nursery)
                try:
                    yield engine
                except BaseException as error:  # Carried past the nurseries, which would wrap it in a group.
                    failure = error
                engine._tensors.closed = True
                nursery.cancel_scope.cancel()
        finally:
            pool.close()
    if failure:
        raise failure
