"""The element types that tensors may have.

A *narrow* type is one that NumPy lacks and `ml_dtypes` supplies: bfloat16, and the floats and integers of 8 bits or
fewer. Its elements take a whole byte or two. They are only moved and cast; all arithmetic is in its wide type.
"""

import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float

NARROW: dict[DType, DType] = {
    np.dtype(getattr(ml_dtypes, name)): np.dtype(wide)
    for wide, names in {
        "float32": "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
        "float6_e2m3fn float6_e3m2fn float4_e2m1fn",
        "int8": "int4 int2",
        "uint8": "uint4 uint2",
    }.items()
    for name in names.split()
}
"""Each narrow type, and the wide type that holds all its values."""

BFLOAT16, E8M0 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e8m0fnu)

PLAIN_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"} | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
DTYPES = PLAIN_DTYPES | {dtype.name for dtype in NARROW}


def wide_type(dtype: DType) -> DType:
    return NARROW.get(dtype, dtype)


def storage_type(dtype: DType) -> DType:
    """Returns the type that a kernel loads and stores. For a narrow type, that is an unsigned integer of its size."""
    return np.dtype(f"u{dtype.itemsize}") if dtype in NARROW else dtype


def limits(dtype: DType) -> Any:
    """Returns what `np.finfo` or `np.iinfo` would, for narrow types too."""
    return (ml_dtypes.finfo if wide_type(dtype).kind == "f" else ml_dtypes.iinfo)(dtype)


def tag(dtype: DType) -> str:
    """Returns text that identifies a type in a key.

    `dtype.name` is slow, and several narrow types share a `dtype.str`.
    """
    return dtype.type.__name__ if dtype in NARROW else dtype.str


def extremes(dtype: DType) -> tuple[Scalar, Scalar]:
    """Returns the lowest and the highest value of a type."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    return (False, True) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
