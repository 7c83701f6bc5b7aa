"""What lowerings of arithmetic share: PyTorch's type promotion, and the signs and roundings that ONNX lacks."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import Function, lowers
from lahar.graphs.formats.aten.types import Number, is_symbolic, numpy_dtype
from lahar.graphs.ir.dtypes import DType, wide_type


def is_float(x: Any) -> bool:
    return bool(wide_type(x.dtype).kind == "f")


def common_type(x: Tensor | Number, y: Tensor | Number) -> DType:
    """The type in which PyTorch compares two operands."""

    def example(operand: Tensor | Number) -> Any:
        if is_symbolic(operand):
            return True if operand.is_Boolean or operand.is_Relational else 1 if operand.is_integer else 1.0
        return operand.fake if isinstance(operand, Tensor) else operand

    return numpy_dtype(torch.result_type(example(x), example(y)))


def promoted(b: AtenBuilder, x: Tensor | Number) -> Any:
    """An operand in the type that the result is computed in: float32 for a shorter float, and int32 for bool."""
    dtype = b.result.dtype
    if is_float(b.result) and not (isinstance(x, Tensor) and x.rank):  # PyTorch does not round a scalar first.
        return b.widened(x)
    return b.widened(b.cast(x, dtype), np.dtype(np.int32) if dtype == bool else dtype)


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


def choose(b: AtenBuilder, *cases: tuple[Any, Any], otherwise: Any) -> Any:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = b.Where(condition, value, otherwise)
    return otherwise
