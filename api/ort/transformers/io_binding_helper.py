"""From onnxruntime's names for types, such as "tensor(float)", to ONNX's, NumPy's and PyTorch's."""

from importlib import import_module
from typing import Any

import numpy as np

from lahar.ort._element_types import BY_NUMBER, NAMES
from lahar.ort._session import InferenceSession


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return NAMES.index(ort_type.removeprefix("tensor(").removesuffix(")").lower())

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return BY_NUMBER[TypeHelper.ort_type_to_onnx_type(ort_type)].type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(import_module("torch"), np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name)

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return {x.name: x.type for x in ort_session.get_inputs()}[name]

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return {x.name: x.type for x in ort_session.get_outputs()}[name]

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        inputs_and_outputs = *ort_session.get_inputs(), *ort_session.get_outputs()
        return {x.name: TypeHelper.ort_type_to_numpy_type(x.type) for x in inputs_and_outputs}
