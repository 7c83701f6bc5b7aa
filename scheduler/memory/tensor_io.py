"""Makes device tensors for a caller, and reads them back."""

import numpy as np
from numpy.typing import DTypeLike

from lahar.graphs.errors import InputError, OutOfMemoryError
from lahar.graphs.ir.dtypes import DTYPES, Array, DType
from lahar.scheduler.memory import copying
from lahar.scheduler.memory.allocator import Need
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray, DeviceTensors, Tensor
from lahar.workers.backend import Backend


def tensor_dtype(given: DTypeLike) -> DType:
    """Returns the type in this machine's byte order, or raises InputError if a tensor cannot have it."""
    try:
        dtype = np.dtype(given)
    except TypeError as error:
        raise InputError(str(error)) from None
    if dtype.name not in DTYPES:
        raise InputError(f"a tensor cannot be of type {dtype}")
    return np.dtype(dtype.name)


def empty(backend: Backend, tensors: DeviceTensors, shape: tuple[int, ...], dtype: DType) -> Tensor:
    lease = Lease("a new tensor")
    block = tensors.memory.take(lease, _need(backend, int(np.prod(shape, dtype=object)) * dtype.itemsize))
    tensor = tensors.adopt(DeviceArray(block, shape, dtype), "empty")
    tensors.memory.release(lease)
    return tensor


async def upload(backend: Backend, tensors: DeviceTensors, array: Array) -> Tensor:
    lease, need, memory = Lease("an upload"), _need(backend, array.nbytes), tensors.memory
    try:
        block, *staging = await memory.reserve(lease, [need, *copying.staging_for(need.size, backend.target)])
        await copying.write(backend, array, block, 0, *staging)
        memory.mark_written(block)
        return tensors.adopt(DeviceArray(block, array.shape, array.dtype), "upload")
    finally:
        memory.release(lease)


async def download(backend: Backend, tensors: DeviceTensors, source: DeviceArray) -> Array:
    """Copies a device array to the host. The caller must hold its block."""
    lease = Lease("a download")
    try:
        staging = await tensors.memory.reserve(lease, copying.staging_for(source.block.size, backend.target))
        await copying.read(backend, array := np.empty(source.shape, source.dtype), source.block, 0, *staging)
        return array
    finally:
        tensors.memory.release(lease)


def _need(backend: Backend, size: int) -> Need:
    target = backend.target
    if size > target.allocation_bytes:
        raise OutOfMemoryError(
            f"the tensor needs {size:,} bytes, but the device allocates at most {target.allocation_bytes:,}"
        )
    return Need(target.room_for(size), "tensor")
