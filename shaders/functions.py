"""The elementwise functions, right over the whole range where the shader's own are undefined or overflow."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.primitives import DType
from lahar.shaders.language import BOOL, F32, I32, U32, Var
from lahar.shaders.spirv import Glsl, Op


def register_type(dtype: DType) -> DType:
    """Types narrower than 32 bits exist only in memory."""
    return dtype if dtype.itemsize >= 4 or dtype == BOOL else {"f": F32, "i": I32, "u": U32}[dtype.kind]


def convert(x: Var, dtype: DType) -> Var:
    k, kinds = x.k, x.dtype.kind + dtype.kind
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return ~x.equals(0)
    if x.dtype == BOOL:
        return x.select(k.constant(1, dtype), 0)
    if "f" in kinds:
        by_kinds = {"ff": Op.FConvert, "fi": Op.ConvertFToS, "fu": Op.ConvertFToU, "if": Op.ConvertSToF}
        return k.op(by_kinds.get(kinds, Op.ConvertUToF), dtype, x)
    if x.dtype.itemsize == dtype.itemsize:
        return x.viewed(dtype)
    return k.op(Op.SConvert if x.dtype.kind == "i" else Op.UConvert, dtype, x)


def wrap(x: Var, dtype: DType) -> Var:
    """What is left of a register's value in a narrower integer type."""
    if dtype.kind not in "iu" or dtype.itemsize >= 4:
        return x
    spare = x.k.constant(32 - 8 * dtype.itemsize, U32)
    back = Op.ShiftRightArithmetic if dtype.kind == "i" else Op.ShiftRightLogical
    return x.k.op(back, x.dtype, x.k.op(Op.ShiftLeftLogical, x.dtype, x, spare), spare)


def compute(function: str, inputs: Sequence[Var], dtype: DType) -> Var:
    if function in ("exp", "log", "tanh", "erf", "power") and dtype == np.float64:
        raise UnsupportedError(f"Vulkan has no {function} for float64. Try device='host'.")
    if function == "cast":
        (x,) = inputs
        through = I32 if x.dtype.kind == "f" and dtype.kind == "u" and dtype.itemsize < 4 else x.dtype
        return wrap(convert(convert(x, through), register_type(dtype)), dtype)
    return wrap(_FUNCTIONS[function](*inputs), dtype)


def _is_nan(x: Var) -> Var:
    return x.k.op(Op.IsNan, BOOL, x)


def _maximum(a: Var, b: Var) -> Var:
    if a.dtype.kind == "f":
        return ((a < b) | _is_nan(b)).select(b, a)
    return a | b if a.dtype == BOOL else (a < b).select(b, a)


def _minimum(a: Var, b: Var) -> Var:
    if a.dtype.kind == "f":
        return ((b < a) | _is_nan(b)).select(b, a)
    return a & b if a.dtype == BOOL else (b < a).select(b, a)


def _absolute(x: Var) -> Var:
    return x if x.dtype.kind == "u" else x.call(Glsl.FAbs if x.dtype.kind == "f" else Glsl.SAbs)


def _divide(a: Var, b: Var) -> Var:
    if a.dtype.kind == "f":
        return a / b
    # Division by 0, and of the lowest integer by -1, is undefined; a software driver may die of it.
    trivial = b.equals(0) | b.equals(-1) if a.dtype.kind == "i" else b.equals(0)
    return trivial.select(a * b, a / (~trivial).select(b, 1))


def _polynomial(x: Var, *coefficients: float) -> Var:
    """The highest power comes first."""
    result = x.k.like(coefficients[0], x)
    for coefficient in coefficients[1:]:
        result = result.call(Glsl.Fma, x, coefficient)
    return result


def _exp(x: Var) -> Var:
    return _is_nan(x).select(x, x.call(Glsl.Exp))


def _log(x: Var) -> Var:
    odd = x.equals(0).select(x.k.like(-math.inf, x), (x > 0).select(x, math.nan))
    return ((x > 0) & (x < math.inf)).select(x.call(Glsl.Log), odd)


def _sqrt(x: Var) -> Var:
    return (~(x < 0)).select(x.call(Glsl.Sqrt), math.nan)


def _tanh(x: Var) -> Var:
    small = _exp(-2 * _absolute(x))
    size = (1 - small) / (1 + small)
    series = x * _polynomial(x * x, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)
    return (_absolute(x) < 0.3).select(series, (x < 0).select(-size, size))


def _erf(x: Var) -> Var:
    """Abramowitz and Stegun's 7.1.26, within 1.5e-7; near zero the series, which keeps the relative error small."""
    t = 1 / (1 + 0.3275911 * _absolute(x))
    tail = t * _polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
    size = 1 - tail * (-x * x).call(Glsl.Exp)
    series = x * _polynomial(x * x, *(2 / math.sqrt(math.pi) * c for c in (1 / 216, -1 / 42, 1 / 10, -1 / 3, 1)))
    return (_absolute(x) < 0.4).select(series, (x < 0).select(-size, size))


def _power(x: Var, y: Var) -> Var:
    whole = y.call(Glsl.Floor).equals(y)
    odd = whole & ~(y * 0.5).call(Glsl.Floor).equals(y * 0.5)
    size = _exp(y * _log(_absolute(x)))
    size = (y.equals(0) | (_absolute(x).equals(1) & (~_is_nan(y) | (x > 0)))).select(x.k.like(1, x), size)
    real = whole | ~(x < 0) | x.equals(-math.inf)
    return real.select((odd & (x < 0)).select(-size, size), math.nan)


_FUNCTIONS: dict[str, Callable[..., Var]] = {
    "add": Var.__add__,
    "subtract": Var.__sub__,
    "multiply": Var.__mul__,
    "divide": _divide,
    "power": _power,
    "maximum": _maximum,
    "minimum": _minimum,
    "negative": Var.__neg__,
    "absolute": _absolute,
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "tanh": _tanh,
    "erf": _erf,
    "floor": lambda x: x.call(Glsl.Floor),
    "ceil": lambda x: x.call(Glsl.Ceil),
    "rint": lambda x: x.call(Glsl.RoundEven),
    "less": Var.__lt__,
    "less_equal": Var.__le__,
    "equal": Var.equals,
    "and": Var.__and__,
    "or": Var.__or__,
    "xor": Var.__xor__,
    "where": Var.select,
}
