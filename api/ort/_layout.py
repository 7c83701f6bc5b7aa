"""How onnxruntime lays a tensor out in memory: dense, row-major, in the machine's byte order, and packed.

Lahar gives each element at least a byte. In a *packed* tensor, elements of fewer bits follow one another with no gaps,
from the low bits of the first byte up. Zeros fill the last byte.

    int4 [1, 2, 3, 4, 5]    0x21 0x43 0x05
"""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.dtypes import DTYPES, NARROW, Array, DType, limits
from lahar.ort._element_types import BY_NUMBER
from lahar.ort._errors import InputRuntimeError
from lahar.scheduler.memory.tensors import as_shape

_PACKED_BITS: dict[DType, int] = {dtype: limits(dtype).bits for dtype in NARROW if limits(dtype).bits < 8}


@dataclass(frozen=True)
class Packed:
    """A tensor whose elements take less than a byte each. Reading it as an array unpacks a copy."""

    memory: Array
    """Exactly its bytes, which may be the caller's."""
    shape: tuple[int, ...]
    dtype: DType

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        count, width = math.prod(self.shape), _PACKED_BITS[self.dtype]
        bits = np.unpackbits(self.memory, count=count * width, bitorder="little").reshape(count, width)
        return np.asarray(np.packbits(bits, axis=1, bitorder="little").view(self.dtype).reshape(self.shape), dtype)


def as_dtype(element_type: Any) -> DType:
    """Converts a NumPy type, or ONNX's number for one."""
    if element_type is None:
        raise InputRuntimeError("a tensor needs an element type")
    try:
        is_number = isinstance(element_type, int | np.integer)
        dtype = BY_NUMBER[int(element_type)] if is_number else np.dtype(element_type)
    except (KeyError, TypeError):
        raise InputRuntimeError(f"{element_type!r} is neither a NumPy type nor ONNX's number for a type") from None
    if dtype.name not in DTYPES or not dtype.isnative:
        raise InputRuntimeError(f"a tensor holds real numbers or bools in the machine's byte order, not {dtype}")
    return dtype


def size_in_bytes(shape: Sequence[int], dtype: DType) -> int:
    return (math.prod(shape) * _PACKED_BITS.get(dtype, 8 * dtype.itemsize) + 7) // 8


def laid_out(array: Array) -> Array | Packed:
    """Returns the array itself if it has onnxruntime's layout, and otherwise a copy that has."""
    array = np.asarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")
    if array.dtype not in _PACKED_BITS:
        return array
    codes = array.reshape(-1, 1).view(np.uint8)
    bits = np.unpackbits(codes, axis=1, count=_PACKED_BITS[array.dtype], bitorder="little")
    return Packed(np.packbits(bits, bitorder="little"), array.shape, array.dtype)


def memory_of(tensor: Array | Packed) -> Array:
    """Returns a view of the bytes of a tensor that is laid out."""
    return tensor.memory if isinstance(tensor, Packed) else tensor.reshape(-1).view(np.uint8)


def viewed_as(memory: Array, shape: tuple[int, ...], dtype: DType) -> Array | Packed:
    """Returns the tensor that lies in the first bytes of `memory`. It copies nothing."""
    memory = memory[: size_in_bytes(shape, dtype)]
    return Packed(memory, shape, dtype) if dtype in _PACKED_BITS else memory.view(dtype).reshape(shape)


def at_address(device: str, element_type: Any, shape: Sequence[int], address: int) -> Array | Packed:
    """Returns the tensor in the caller's own memory, which the caller must keep alive."""
    if device != "cpu":
        raise UnsupportedError(f"Lahar cannot reach {device} memory by its address. Bind an OrtValue instead.")
    shape, dtype = as_shape(shape, "a buffer's shape"), as_dtype(element_type)
    if (size := size_in_bytes(shape, dtype)) and not address:
        raise InputRuntimeError("the address of the buffer is null")
    memory = memoryview((ctypes.c_char * size).from_address(int(address) or 1))
    return viewed_as(np.frombuffer(memory, np.uint8), shape, dtype)
