"""`OrtValue`, over host memory or a device tensor, and the types that onnxruntime names."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from lahar._runner import Runner, shares_engine
from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.dtypes import NARROW, Array
from lahar.graphs.ir.layers import OptionalType, SequenceType, TensorType
from lahar.ort._devices import OrtDevice, OrtMemoryInfo, device_name
from lahar.ort._element_types import NAMES, NUMBERS
from lahar.ort._errors import InputRuntimeError
from lahar.ort._layout import Packed, as_dtype, laid_out, memory_of, size_in_bytes, viewed_as
from lahar.ort._unsupported import NO_SPARSE_TENSORS, unsupported
from lahar.scheduler.memory.tensors import Tensor, as_shape

_DLPACK_CPU = 1, 0


def type_name(declared: TensorType) -> str:
    name = f"tensor({NAMES[0 if declared.dtype is None else NUMBERS[declared.dtype]]})"
    name = f"seq({name})" if isinstance(declared, SequenceType) else name
    return f"optional({name})" if isinstance(declared, OptionalType) else name


class OrtValue:
    """A tensor on the "cpu" or, by any other device type, on the device that Lahar runs on.

    Contents move only when they must: to the device when a session is first fed them, and to the host for `numpy`.
    Once a "cpu" value is in host memory it has onnxruntime's layout, and keeps its address for as long as it lives.
    """

    def __init__(self, contents: Any, device_type: str = "cpu", runner: Runner | None = None) -> None:
        """`contents` is an array, a packed one, a list of arrays, None, or a tensor of `runner`, which it keeps."""
        self._contents: Any = laid_out(contents) if isinstance(contents, np.ndarray) else contents
        self._device_type, self._runner = device_type, runner
        self._is_weight = False
        """Whether a session has copied it as an initializer."""

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str | OrtDevice = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the "cpu" it shares the array, if that has onnxruntime's layout. Otherwise it holds a copy."""
        device = device_name(device_type)
        value = cls(np.array(numpy_obj, copy=device != "cpu" or None), device)
        as_dtype(value._contents.dtype)
        return value

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """Reads the bytes of `data` as another type, in the same shape. A packed type takes only the first of them."""
        if (dtype := as_dtype(onnx_element_type)).itemsize != data.itemsize:
            raise InputRuntimeError(f"the elements of an array of {data.dtype} have not the size of {dtype}")
        if data.dtype in NARROW:  # It has one element in each place, and is not packed.
            return cls(data.view(dtype))
        return cls(viewed_as(memory_of(laid_out(data)), data.shape, dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        zeros = np.zeros(as_shape(shape, "a value's shape"), as_dtype(element_type))
        return cls(zeros, device_name(memory_info or device_type))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Takes a tensor of another library, or its DLPack capsule."""
        holder = SimpleNamespace(__dlpack__=lambda **_: data, __dlpack_device__=lambda: _DLPACK_CPU)
        return cls(np.from_dlpack(data if hasattr(data, "__dlpack__") else holder))

    def numpy(self) -> Array:
        """Returns a view of a "cpu" value, and a copy of any other. A packed one's is a read-only copy."""
        if self._device_type != "cpu":
            return np.array(self._tensor)
        if isinstance(tensor := self._on_host(), np.ndarray):
            return tensor.view()
        array = np.asarray(tensor)
        array.flags.writeable = False
        return array

    def update_inplace(self, data: Array | OrtValue) -> None:
        """`data` has as many elements, of the same type. For a type that NumPy lacks, it may hold their bits."""
        own, array = self._tensor, np.asarray(data)
        if own.dtype in NARROW and array.dtype.kind in "iu" and array.itemsize == own.dtype.itemsize:
            array = np.asarray(viewed_as(memory_of(laid_out(array)), array.shape, own.dtype))
        if (array.size, array.dtype.name) != (math.prod(own.shape), own.dtype.name):
            raise InputRuntimeError(f"{array.dtype} {array.shape} cannot be written into {own.dtype} {own.shape}")
        if self._is_weight:
            warnings.warn("a session that has this value as an initializer keeps its own copy", stacklevel=2)
        self._write(np.array(array, order="C").reshape(own.shape))

    def data_ptr(self) -> int:
        if self._device_type != "cpu":
            raise UnsupportedError("a tensor on Lahar's device has no address that another library could use")
        return memory_of(self._on_host()).ctypes.data

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return type_name(SequenceType(next((x.dtype for x in self._contents), None), None))
        return type_name(TensorType(self._tensor.dtype, None))

    def element_type(self) -> int:
        return NUMBERS[self._tensor.dtype]

    def tensor_size_in_bytes(self) -> int:
        return size_in_bytes(self._tensor.shape, self._tensor.dtype)

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, (np.ndarray, Packed, Tensor))

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    as_sparse_tensor = ort_value_from_sparse_tensor = unsupported(NO_SPARSE_TENSORS)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    to_dlpack = __dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        """The CPU. A device's tensor is copied there."""
        return _DLPACK_CPU

    def _get_c_value(self) -> OrtValue:
        """onnxruntime's way to the native value, which SessionIOBinding takes."""
        return self

    _ortvalue = property(_get_c_value)

    @property
    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise InputRuntimeError("this value holds no tensor")
        return self._contents

    @property
    def _has_address(self) -> bool:
        """Whether the caller may be holding its memory, so that new contents must be copied there."""
        return self._device_type == "cpu" and isinstance(self._contents, (np.ndarray, Packed))

    def _on_host(self) -> Array | Packed:
        if isinstance(self._tensor, Tensor):
            self._contents, self._runner = laid_out(np.asarray(self._contents)), None
        tensor: Array | Packed = self._contents
        return tensor

    def _feed(self, runner: Runner) -> Any:
        """Returns its contents, in a form that this runner takes."""
        if isinstance(self._contents, Tensor) and self._runner and not shares_engine(self._runner, runner):
            self._on_host()
        if self._device_type != "cpu" and isinstance(self._contents, np.ndarray | Packed):
            self._contents, self._runner = runner.upload(np.asarray(self._contents)), runner
        return self._contents

    def _fits(self, contents: Any) -> bool:
        """Whether both are tensors, of the same shape and type."""
        own, is_tensor = self._contents, isinstance(contents, (np.ndarray, Tensor))
        return is_tensor and self.is_tensor() and (own.shape, own.dtype) == (contents.shape, contents.dtype)

    def _write(self, contents: Array | Tensor, runner: Runner | None = None) -> None:
        """Takes contents that fit, and that nobody else holds."""
        if not self._has_address:
            self._contents, self._runner = contents if isinstance(contents, Tensor) else laid_out(contents), runner
        elif isinstance(self._contents, Packed):
            _copy(memory_of(laid_out(np.asarray(contents))), self._contents.memory)
        else:
            _copy(contents, self._contents)


def _copy(source: Array | Tensor, destination: Array) -> None:
    if not destination.flags.writeable:
        raise InputRuntimeError("this value's array is read-only")
    destination[...] = source


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise InputRuntimeError(f"{len(src)} values cannot be copied into {len(dst)}")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
