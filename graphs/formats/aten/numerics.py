"""What lowerings of arithmetic share: PyTorch's type promotion, the parts of a float, and checks."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import Function, lowers
from lahar.graphs.formats.aten.types import Number, is_symbolic, numpy_dtype
from lahar.graphs.ir.dtypes import DType, wide_type
from lahar.graphs.model.builder import GraphBuilder


def is_float(x: Any) -> bool:
    return bool(wide_type(x.dtype).kind == "f")


def common_type(x: Tensor | Number, y: Tensor | Number) -> DType:
    """The type in which PyTorch compares two operands."""

    def example(operand: Any) -> Any:
        if is_symbolic(operand):
            return True if operand.is_Boolean or operand.is_Relational else 1 if operand.is_integer else 1.0
        return operand.fake if isinstance(operand, Tensor) else operand

    return numpy_dtype(torch.result_type(example(x), example(y)))


def promoted(b: AtenBuilder, x: Tensor | Number) -> Any:
    """An operand in the type that the result is computed in: float32 for a shorter float, and int32 for bool."""
    dtype = b.result.dtype
    return b.widened(b.cast(x, dtype), np.dtype(np.int32) if dtype == np.bool_ else dtype)


def elementwise(*operators: Any, operands: int = 1) -> Callable[[Function], Function]:
    """As `lowers`, for a function whose first `operands` arguments are `promoted` for it."""

    def register(function: Function) -> Function:
        @lowers(*operators)
        @wraps(function)
        def lowering(b: AtenBuilder, *arguments: Any, **keywords: Any) -> Any:
            return function(b, *(promoted(b, x) for x in arguments[:operands]), *arguments[operands:], **keywords)

        return function

    return register


def like(b: AtenBuilder, number: Tensor | Number, x: Any) -> Any:
    """A number, which may be symbolic, in the type of x."""
    return b.cast(number, x.dtype)


def ordered(b: AtenBuilder, x: Any) -> Any:
    """ONNX does not order bools, so they become integers."""
    return b.cast(x, np.int32) if x.dtype == np.bool_ else x


def one_layer(op: str, b: AtenBuilder, *operands: Any) -> Any:
    return getattr(b, op)(*operands)


def in_result_type(op: str, b: AtenBuilder, *operands: Tensor | Number) -> Any:
    """For an operator that rounds nothing, and so needs no wider type."""
    return one_layer(op, b, *(b.cast(x, b.result.dtype) for x in operands))


def fitting(b: AtenBuilder, x: Tensor | Number) -> Tensor | Number:
    """Refuses a number that is out of the result's range, for the operators in which PyTorch does."""
    if isinstance(x, int | float) and math.isfinite(x) and b.result.dtype != np.bool_:
        limits = (torch.finfo if is_float(b.result) else torch.iinfo)(b.result.fake.dtype)
        if not (limits.min or -limits.max) <= x <= limits.max:
            raise UnsupportedError(f"{x} does not fit in {b.result.dtype}")
    return x


def bits(b: AtenBuilder, x: Any) -> Any:
    """A float's bits, as a signed integer."""
    return b.BitCast(x, to=np.dtype(f"i{x.dtype.itemsize}"))


def sign_bit(b: AtenBuilder, x: Any) -> Any:
    return bits(b, x) < 0


def copy_sign(b: AtenBuilder, x: Any, y: Any) -> Any:
    word = bits(b, x)
    limits = np.iinfo(word.dtype)
    return b.BitCast(b.BitwiseOr(b.BitwiseAnd(word, limits.max), b.BitwiseAnd(bits(b, y), limits.min)), to=x.dtype)


def truncated(b: AtenBuilder, x: Any) -> Any:
    return b.Where(x < 0, b.Ceil(x), b.Floor(x))


def choose(b: GraphBuilder, *cases: tuple[Any, Any], otherwise: Any) -> Any:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = b.Where(condition, value, otherwise)
    return otherwise


def power_of_two(b: AtenBuilder, exponent: Any, dtype: DType) -> Any:
    """The exponent must be that of a normal float."""
    limits, whole = np.finfo(dtype), b.cast(exponent, f"i{dtype.itemsize}")
    return b.BitCast((whole + (limits.maxexp - 1)) * (1 << limits.nmant), to=dtype)


def checked(b: AtenBuilder, x: Any, fault: Any, message: str) -> Any:
    """Gives x, but fails any run in which an element of `fault` is true."""
    return b.Assert(x, ~fault, message=message)


def doublings(size: Number) -> list[int]:
    """1, 2, 4 and so on, below a size. A symbolic size is below 2³¹, since kernels count in int32."""
    return [1 << n for n in range(31 if is_symbolic(size) else max(size - 1, 0).bit_length())]
