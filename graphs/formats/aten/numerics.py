"""What lowerings of arithmetic share: PyTorch's type promotion, the parts of a float, checks and loops."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import Function, lowers
from lahar.graphs.formats.aten.types import Number, is_symbolic, numpy_dtype
from lahar.graphs.ir.dtypes import DType, wide_type
from lahar.graphs.model.builder import GraphBuilder, assume_type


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
    """Gives x, but fails any run in which an element of `fault` is true.

    ONNX has no assertion, so a fault is an index out of range, in a layer that has the message as its name.
    """
    index = b.cast(b.ReduceMax(fault, keepdims=0), np.int32)
    return x + b.Gather(np.zeros(1, x.dtype), index, name=f"{message}, in {b.node.name} ({index.name})")


def doublings(size: Number) -> list[int]:
    """1, 2, 4 and so on, below a size. A symbolic size is below 2³¹, since kernels count in int32."""
    return [1 << n for n in range(31 if is_symbolic(size) else max(size - 1, 0).bit_length())]


def iterate(b: AtenBuilder, step: Callable[..., Sequence[Any]], *state: Any) -> list[Any]:
    """Replaces tensors by `step(builder, count, *tensors)` for as long as the first has a true element.

    They are broadcast to the result's shape first. `count` is an int64 that starts at 0.
    """
    body, shape = GraphBuilder(), [f"size{axis}" for axis in range(b.result.rank)]
    count, _ = body.input("count", np.int64, ()), body.input("going", bool, ())
    following = step(body, count, *(body.input(f"state{n}", x.dtype, shape) for n, x in enumerate(state)))
    outputs = {f"next{n}": x for n, x in enumerate([body.ReduceMax(following[0], keepdims=0), *following])}
    first = [b.expand(x, b.result.shape) for x in state]
    last = b.Loop(None, b.ReduceMax(first[0], keepdims=0), *first, body=body.build(outputs), outputs=len(state))
    for result, x in zip(last, state, strict=True):
        assume_type(result, x.dtype, tuple(str(n) if is_symbolic(n) else n for n in b.result.shape))
    return list(last)
