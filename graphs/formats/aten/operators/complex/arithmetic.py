"""Arithmetic on complex tensors. As in PyTorch, a real operand first becomes a complex one."""

from collections.abc import Callable
from operator import matmul, mul
from typing import Any

import numpy as np
import torch

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Complex, Tensor
from lahar.graphs.formats.aten.operators.pointwise.powers import atan2, hypot
from lahar.graphs.formats.aten.registry import aten, lowers_complex, prims
from lahar.graphs.formats.aten.types import Number


def widened(b: AtenBuilder, z: Any, dtype: Any = None) -> Complex:
    """Any tensor or number, with parts of the type that the result is computed in."""
    real, imag = (z.real, z.imag) if isinstance(z, Complex | complex) else (z, 0)
    return Complex(b.widened(real, dtype), b.widened(imag, dtype))


def _product(x: Complex, y: Complex, times: Callable[[Any, Any], Any] = mul) -> Complex:
    return Complex(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


def _scaled(b: AtenBuilder, z: Any, factor: Number) -> Complex:
    return widened(b, z) if factor == 1 else _product(widened(b, z), widened(b, factor))


def _broadcast(b: AtenBuilder, real: Any, imag: Any) -> Complex:
    """The imaginary part of a real operand is a scalar, so the parts of a sum may differ in shape."""
    return Complex(b.expand(real, b.result.shape), b.expand(imag, b.result.shape))


@lowers_complex(aten.add.Tensor, aten.add.Scalar, prims.add)
def add(b: AtenBuilder, x: Any, y: Any, alpha: Number = 1) -> Any:
    x, y = widened(b, x), _scaled(b, y, alpha)
    return _broadcast(b, x.real + y.real, x.imag + y.imag)


@lowers_complex(aten.sub.Tensor, aten.sub.Scalar, prims.sub)
def subtract(b: AtenBuilder, x: Any, y: Any, alpha: Number = 1) -> Any:
    x, y = widened(b, x), _scaled(b, y, alpha)
    return _broadcast(b, x.real - y.real, x.imag - y.imag)


@lowers_complex(aten.rsub.Tensor, aten.rsub.Scalar)
def subtract_from(b: AtenBuilder, x: Any, y: Any, alpha: Number = 1) -> Any:
    return subtract(b, y, x, alpha)


@lowers_complex(aten.mul.Tensor, aten.mul.Scalar, prims.mul)
def multiply(b: AtenBuilder, x: Any, y: Any) -> Any:
    return _product(widened(b, x), widened(b, y))


@lowers_complex(aten.div.Tensor, aten.div.Scalar, prims.div)
def divide(b: AtenBuilder, x: Any, y: Any) -> Any:
    """Smith's method, which squares nothing and so stays in range."""
    x, y = widened(b, x), widened(b, y)
    is_flat, is_zero = abs(y.real) >= abs(y.imag), (y.real == 0) & (y.imag == 0)
    large, small = b.Where(is_flat, y.real, y.imag), b.Where(is_flat, y.imag, y.real)
    ratio = small / large
    real = b.Where(is_flat, x.real + x.imag * ratio, x.real * ratio + x.imag)
    imag = b.Where(is_flat, x.imag - x.real * ratio, x.imag * ratio - x.real)
    size = b.Where(is_zero, 0, large + small * ratio)
    return Complex(b.Where(is_zero, x.real, real) / size, b.Where(is_zero, x.imag, imag) / size)


@lowers_complex(aten.reciprocal.default)
def reciprocal(b: AtenBuilder, z: Complex) -> Any:
    return divide(b, 1, z)


@lowers_complex(aten.pow.Tensor_Scalar)
def power(b: AtenBuilder, z: Any, exponent: Number) -> Any:
    if not isinstance(z, Complex) or exponent not in (1, 2, 3):
        raise UnsupportedError("of complex numbers, Lahar has only squares and cubes")
    result = z = widened(b, z)
    for _ in range(1, int(exponent.real)):
        result = _product(result, z)
    return result


@lowers_complex(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matrix_product(b: AtenBuilder, x: Complex, y: Complex) -> Any:
    return _product(widened(b, x), widened(b, y), matmul)


@lowers_complex(aten.vdot.default)
def inner_product(b: AtenBuilder, x: Complex, y: Complex) -> Any:
    return matrix_product(b, Complex(x.real, -x.imag), y)


@lowers_complex(aten.addmm.default, aten.baddbmm.default)
def add_matrix_product(
    b: AtenBuilder, bias: Any, x: Complex, y: Complex, *, beta: Number = 1, alpha: Number = 1
) -> Any:
    product = _scaled(b, matrix_product(b, x, y), alpha)
    return product if beta == 0 else add(b, product, bias, beta)


@lowers_complex(aten.eq.Tensor, aten.eq.Scalar, aten.ne.Tensor, aten.ne.Scalar)
def compare(b: AtenBuilder, x: Any, y: Any) -> Any:
    dtype = torch.result_type(*torch.fx.map_arg(b.node.args, lambda operand: operand.meta["val"]))
    if dtype == torch.complex32:
        raise UnsupportedError("it compares complex numbers of half precision")
    x, y = (widened(b, z, np.dtype(f"f{dtype.itemsize // 2}")) for z in (x, y))
    equal = (x.real == y.real) & (x.imag == y.imag)
    return equal if b.node.target.overloadpacket is aten.eq else ~equal


@lowers_complex(aten.abs.default, prims.abs)
def magnitude(b: AtenBuilder, z: Complex) -> Any:
    return hypot(b, b.widened(z.real), b.widened(z.imag))


@lowers_complex(aten.angle.default)
def phase(b: AtenBuilder, z: Complex) -> Any:
    return atan2(b, b.widened(z.imag), b.widened(z.real))


@lowers_complex(aten.polar.default)
def polar(b: AtenBuilder, size: Tensor, angle: Tensor) -> Any:
    return Complex(b.widened(size) * b.Cos(b.widened(angle)), b.widened(size) * b.Sin(b.widened(angle)))


@lowers_complex(aten.exp.default)
def exponential(b: AtenBuilder, z: Complex) -> Any:
    z = widened(b, z)
    size = b.Exp(z.real)
    return Complex(size * b.Cos(z.imag), b.Where(z.imag == 0, z.imag, size * b.Sin(z.imag)))


@lowers_complex(aten.log.default)
def logarithm(b: AtenBuilder, z: Complex) -> Any:
    return Complex(b.Log(magnitude(b, z)), phase(b, z))
