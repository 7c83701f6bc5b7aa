"""The engine: one device or several, with their workers and their memory, shared by any number of models."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Literal

import trio
from numpy.typing import ArrayLike, DTypeLike

from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import DisposedError, InputError, UnsupportedError
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.layers import first_kernel
from lahar.graphs.model.graph import Graph
from lahar.scheduler.chrome_trace import ChromeTraces
from lahar.scheduler.mailbox import Mailbox
from lahar.scheduler.memory import tensor_io
from lahar.scheduler.memory.budget import Budget
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.manager import MemoryManager
from lahar.scheduler.memory.reclaimer import Reclaimer
from lahar.scheduler.memory.tensors import DeviceTensors, Scope, Tensor, as_shape
from lahar.scheduler.memory.weights import WeightStore
from lahar.scheduler.model import Model, check_count
from lahar.scheduler.programs.program_cache import ProgramCache
from lahar.scheduler.runtime.device import Device
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import to_numpy
from lahar.scheduler.runtime.jobs import Jobs
from lahar.scheduler.runtime.replicas import Replica, Replicas
from lahar.workers.opening import DeviceChoice, chosen_devices, open_backend


@dataclass(frozen=True)
class LiveTensor:
    """One of the caller's open tensors, as `Memory.tensors` lists it."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    bytes: int
    place: Literal["device", "host"]


@dataclass(frozen=True)
class Memory:
    """A snapshot of an engine's memory, in bytes."""

    used: int
    """What weights, runs and tensors have asked for."""
    busy: int
    """The size of the blocks that they were given, which may be larger."""
    free: int
    """What is allocated from the driver but not given to anyone."""
    total: int
    peak: int
    device_peak: int
    host_peak: int
    tensors: tuple[LiveTensor, ...]


class Engine:
    """Holds one or more devices, and loads models on them. Get one from `lahar.open_engine`."""

    def __init__(self, devices: Sequence[Device], jobs: Jobs, chrome_traces: ChromeTraces) -> None:
        self._devices, self._jobs, self._chrome_traces, self._models = devices, jobs, chrome_traces, count(1)

    @property
    def device(self) -> str:
        """The name of the device in use, or `host`. The names of several devices are joined by ` + `."""
        return " + ".join(device.backend.name for device in self._devices)

    async def load(
        self,
        graph: Graph,
        *,
        precision: str = "fp32",
        max_batch: int = 1,
        max_delay: float = 0.002,
        queues: int = 1,
        stream_weights: bool = False,
    ) -> Model:
        """Checks that the graph can run. It is compiled, and its weights uploaded, when it first does.

        With `max_batch` above 1, concurrent runs share batches of up to that many rows, and wait at most `max_delay`
        for one another. `queues` above 1 spreads the graph's branches over workers. With `precision="fp16"`, weights
        and the inputs of matmuls are stored as fp16. With `stream_weights`, the weights that do not fit the budget are
        copied in for each run, just ahead of their layers.
        """
        self._jobs.check_open()
        if not isinstance(graph, Graph):
            raise InputError(f"a lahar.Graph is needed, but this is a {type(graph).__name__}. Use lahar.load first.")
        if precision not in ("fp32", "fp16"):
            raise InputError(f"precision must be 'fp32' or 'fp16' but is {precision!r}")
        for backend in (device.backend for device in self._devices):
            if precision == "fp16" and "float16" not in backend.target.widths:
                raise UnsupportedError(f"the device, {backend.name}, has no fp16 storage. Use precision='fp32'.")
            if not backend.target.runs_kernels and (layer := first_kernel(graph)):
                raise UnsupportedError(f"{layer} is a SPIR-V kernel, which needs a Vulkan device and not the host")
        on_disk = await trio.to_thread.run_sync(_check_graph_once, graph)
        check_count("queues", queues)
        make = partial(
            Executable,
            f"model {next(self._models)}",
            graph,
            on_disk,
            jobs=self._jobs,
            chrome_traces=self._chrome_traces,
        )
        make = partial(make, precision=precision, queues=queues, stream_weights=stream_weights)
        replicas = Replicas([Replica(x, make(x)) for x in self._devices])
        return Model(replicas, self.download, max_batch, max_delay)

    async def upload(self, array: ArrayLike) -> Tensor:
        """Copies an array to the device, or to the first device of several."""
        await trio.lowlevel.checkpoint_if_cancelled()
        array, device = to_numpy(array, "this"), self._first_device()
        array = array.astype(tensor_io.tensor_dtype(array.dtype), copy=False)
        upload = partial(tensor_io.upload, device.backend, device.tensors, array)
        return await self._jobs.start(partial(device.reclaimer.fit, upload)).wait()

    def empty(self, shape: Iterable[int], dtype: DTypeLike = "float32") -> Tensor:
        """Allocates a tensor without setting its contents, as a destination for `into`. It does not wait for memory."""
        self._jobs.check_open()
        device = self._first_device()
        return tensor_io.empty(
            device.backend, device.tensors, as_shape(shape, "a tensor's shape"), tensor_io.tensor_dtype(dtype)
        )

    async def download(self, tensor: Tensor) -> Array:
        """Copies a tensor from its device to a new array."""
        await trio.lowlevel.checkpoint_if_cancelled()
        device = next(
            (x for x in self._devices if isinstance(tensor, Tensor) and x.tensors.has(tensor)), self._first_device()
        )
        source, lease = device.tensors.device_array(tensor), Lease("a download")
        if not device.tensors.share(lease, [source]):
            raise DisposedError(f"tensor {tensor.name!r} has been closed")

        async def download() -> Array:
            try:
                return await device.reclaimer.fit(partial(tensor_io.download, device.backend, device.tensors, source))
            finally:
                device.tensors.memory.release(lease)

        return await self._jobs.start(download).wait()

    def scope(self) -> Scope:
        """Returns a `with` block that closes the tensors which its task or thread makes inside it."""
        self._jobs.check_open()
        return Scope(self._devices[0].tensors)

    def trim(self) -> None:
        """Returns cached memory to the driver."""
        for device in self._devices:
            device.tensors.memory.trim()

    def memory(self) -> Memory:
        """Returns a snapshot of the engine's memory. With several devices, each figure is the sum of theirs."""
        figures, tensors = [], list[LiveTensor]()
        for device in self._devices:
            memory, place = device.tensors.memory, device.backend.place
            figures.append((*memory.usage(), memory.budget.peak, memory.budget.device_peak, memory.budget.host_peak))
            tensors += (
                LiveTensor(t.name, t.shape, t.dtype, t.nbytes, place) for t in device.tensors.alive if not t.closed
            )
        used, busy, free, total, peak, device_peak, host_peak = map(sum, zip(*figures, strict=True))
        return Memory(used, busy, free, total, peak, device_peak, host_peak, tuple(tensors))

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Records the runs, batches, waits and memory of a `with` block in Chrome's trace format, for Perfetto."""
        self._jobs.check_open()
        with self._chrome_traces.recording(path, self.device):
            for device in self._devices:
                device.tensors.mailbox.call(device.tensors.memory.report, now=True)
            yield

    def _first_device(self) -> Device:
        """Returns the first device that is not lost, if there is one."""
        return next((device for device in self._devices if not device.backend.lost), self._devices[0])


@collecting_seldom()
def _check_graph_once(graph: Graph) -> ProgramCache:
    """Checks a graph, unless the cache says that an earlier process has. Returns the graph's entries in the cache."""
    on_disk = ProgramCache(graph)
    if not ((key := on_disk.key("checked")) and on_disk.is_marked(key)):
        from lahar.graphs.model.checking import check_graph

        check_graph(graph)
        if key:
            on_disk.mark(key)
    return on_disk


def devices_of(engine: Engine) -> Sequence[Device]:
    """Returns the engine's devices. This is a function because every method of `Engine` is public."""
    return engine._devices


async def empty_with_room(engine: Engine, shape: Iterable[int], dtype: DTypeLike) -> Tensor:
    """Does what `Engine.empty` does, but waits while states and streamed weights make room."""
    sizes = as_shape(shape, "a tensor's shape")

    async def attempt() -> Tensor:
        return engine.empty(sizes, dtype)

    return await engine._first_device().reclaimer.fit(attempt)


def open_engine(
    device: DeviceChoice = "auto",
    *,
    workers: int | None = None,
    memory_limit: int | None = None,
    resident_limit: int | None = None,
) -> AbstractAsyncContextManager[Engine]:
    """Opens a device, under trio. Leaving the block cancels what still runs, and frees everything.

    `device` is "auto", "vulkan", "host", an index or part of a name; or a list of those, or "all", for a replica of
    each model on each. By default a device has two workers, or one if it has one queue. `memory_limit` bounds all that
    the engine allocates on each device, and `resident_limit` the whole process.
    """
    return engine_for(1, device, workers=workers, memory_limit=memory_limit, resident_limit=resident_limit)


@asynccontextmanager
async def engine_for(
    queues: int, device: DeviceChoice, *, workers: int | None, memory_limit: int | None, resident_limit: int | None
) -> AsyncIterator[Engine]:
    """Opens an engine as `open_engine` does, by default with enough workers for a model with this many `queues`."""
    if not trio.lowlevel.in_trio_task():
        raise InputError("open_engine needs trio. Under asyncio, make a lahar.Runner and await its run_async.")
    check_count("queues", queues)
    for name, number in {"workers": workers, "memory_limit": memory_limit, "resident_limit": resident_limit}.items():
        if number is not None:
            check_count(f"{name}, in bytes," if name.endswith("limit") else name, number)
    failure, chrome_traces, mailbox, devices = None, ChromeTraces(), Mailbox(), list[Device]()
    async with AsyncExitStack() as stack:
        try:
            for number, wanted in enumerate(choices := await trio.to_thread.run_sync(chosen_devices, device)):
                backend = await stack.enter_async_context(open_backend(wanted, workers, queues))
                backend.label = f" of device {number}" * (len(choices) > 1)
                memory = MemoryManager(backend, Budget(memory_limit or backend.budget, resident_limit), chrome_traces)
                stack.callback(memory.close)
                reclaimer = Reclaimer(memory, weights := WeightStore(backend, memory))
                devices.append(Device(backend, DeviceTensors(memory, reclaimer, mailbox), weights, reclaimer))
            stack.callback((jobs := Jobs(await stack.enter_async_context(trio.open_nursery()))).close)
            yield Engine(devices, jobs, chrome_traces)
        except BaseException as error:  # Carried past the nurseries, which would wrap it in a group.
            failure = error
        for each in devices:
            each.tensors.closed = True
    if failure:
        raise failure
