"""From onnxruntime's names for types, such as "tensor(float)", to NumPy's and PyTorch's."""

from importlib import import_module
from typing import Any

import numpy as np
import onnx


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        number = onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(").removesuffix(")").upper())
        return onnx.helper.tensor_dtype_to_np_dtype(number).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(import_module("torch"), np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name)
