"""ONNX's numbers and names for element types. onnx has them too, but takes longer to import than a model to start."""

import numpy as np

from lahar.graphs.ir.dtypes import DType

NAMES = (
    *("undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16"),
    *("double", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz"),
    *("float8e5m2", "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0", "uint2", "int2"),
    *("float6e2m3", "float6e3m2"),
)
"""The members of TensorProto.DataType in lower case, each at its number."""

_IN_NUMPY = {
    "float": "float32",
    "double": "float64",
    "string": "object",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float8e8m0": "float8_e8m0fnu",
    "float6e2m3": "float6_e2m3fn",
    "float6e3m2": "float6_e3m2fn",
    "float4e2m1": "float4_e2m1fn",
}

BY_NUMBER: dict[int, DType] = {n: np.dtype(_IN_NUMPY.get(name, name)) for n, name in enumerate(NAMES) if n}
NUMBERS = {dtype: number for number, dtype in BY_NUMBER.items()}
