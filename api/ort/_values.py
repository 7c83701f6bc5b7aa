"""`OrtValue`, over an array or a device tensor, and the types that onnxruntime names."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from lahar._runner import Runner, shares_engine
from lahar.graphs.errors import InputError, UnsupportedError
from lahar.graphs.ir.dtypes import NARROW, Array, DType, limits
from lahar.graphs.ir.layers import OptionalType, SequenceType, TensorType
from lahar.scheduler.memory.tensors import Tensor


def as_dtype(element_type: Any) -> DType:
    """From a NumPy type, or ONNX's number for one."""
    return (
        onnx.helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    )


def type_name(declared: TensorType) -> str:
    number = 0 if declared.dtype is None else onnx.helper.np_dtype_to_tensor_dtype(declared.dtype)
    name = f"tensor({onnx.TensorProto.DataType.Name(number).lower()})"
    name = f"seq({name})" if isinstance(declared, SequenceType) else name
    return f"optional({name})" if isinstance(declared, OptionalType) else name


def at_address(device_type: str, element_type: Any, shape: Sequence[int], address: int) -> Array:
    """The caller's own memory, which it must keep alive."""
    if device_type != "cpu":
        raise UnsupportedError(f"Lahar cannot reach {device_type} memory by its address. Bind an OrtValue instead.")
    size = math.prod(shape) * (dtype := as_dtype(element_type)).itemsize
    if size and not address:
        raise InputError("the address of the buffer is null")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address or 1)), dtype).reshape(shape)


class OrtValue:
    """One on the "cpu" shares its array with the caller. Any other device type means the device that Lahar runs on.

    Contents move only when they must: to the device when a session is first fed them, and to the host for `numpy`.
    """

    def __init__(self, contents: Any, device_type: str = "cpu", runner: Runner | None = None) -> None:
        """`contents` is an array, a list of them, None, or a tensor of `runner`, which is kept alive for it."""
        self._contents, self._device_type, self._runner = contents, device_type, runner

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls(np.array(numpy_obj, copy=device_type != "cpu" or None), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        if (dtype := as_dtype(onnx_element_type)).itemsize != data.itemsize or (
            dtype in NARROW and limits(dtype).bits < 8
        ):
            raise InputError(f"an array of {data.dtype} does not hold one {dtype} in each element")
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls(np.zeros(shape, as_dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not self.is_tensor():
            raise InputError("this value holds no tensor")
        if self._device_type != "cpu":
            return np.array(self._contents)
        self._contents = array = np.asarray(self._contents)
        return array

    def update_inplace(self, data: Array | OrtValue) -> None:
        array = data.numpy() if isinstance(data, OrtValue) else np.asarray(data)
        self._check_fits(array)
        if isinstance(self._contents, Tensor):
            self._contents = array.copy()
        elif self._contents.flags.writeable:
            self._contents[...] = array
        else:
            raise InputError("this value's array is read-only")

    def data_ptr(self) -> int:
        if self._device_type != "cpu":
            raise UnsupportedError("a tensor on Lahar's device has no address that another library could use")
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self._contents.shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return type_name(SequenceType(next((x.dtype for x in self._contents), None), None))
        return type_name(TensorType(self._contents.dtype, None))

    def element_type(self) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(self._contents.dtype)

    def tensor_size_in_bytes(self) -> int:
        return int(self._contents.nbytes)

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray | Tensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The CPU. A device's tensor is copied there."""
        return 1, 0

    def _feed(self, runner: Runner) -> Any:
        """Its contents, in a form that this runner takes."""
        if isinstance(self._contents, Tensor) and self._runner and not shares_engine(self._runner, runner):
            self._contents = np.asarray(self._contents)
        if self._device_type != "cpu" and isinstance(self._contents, np.ndarray):
            self._contents, self._runner = runner.upload(self._contents), runner
        return self._contents

    def _check_fits(self, array: Array) -> None:
        own = self._contents
        if (array.shape, array.dtype) != (own.shape, own.dtype):
            raise InputError(f"{array.dtype} {array.shape} cannot be written into {own.dtype} {own.shape}")
