"""Comparisons, choices, logic and bits."""

import operator
from functools import partial
from typing import Any

import numpy as np

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.numerics import (
    choose,
    common_type,
    elementwise,
    fitting,
    in_result_type,
    is_float,
    one_layer,
    ordered,
)
from lahar.graphs.formats.aten.registry import aten, lowers, prims
from lahar.graphs.formats.aten.types import Number


def _compare(relation: Any, b: AtenBuilder, x: Tensor | Number, y: Tensor | Number) -> Any:
    dtype = common_type(x, y)
    operands = [b.cast(each, dtype) for each in (x, y)]
    return relation(*(each if relation in (operator.eq, operator.ne) else ordered(b, each) for each in operands))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _operators = getattr(aten, _name).Tensor, getattr(aten, _name).Scalar, getattr(prims, _name)
    lowers(*_operators)(partial(_compare, getattr(operator, _name)))


@lowers(aten.isnan.default)
def is_nan(b: AtenBuilder, x: Tensor) -> Any:
    return x != x


@lowers(aten.isinf.default)
def is_infinite(b: AtenBuilder, x: Tensor) -> Any:
    return b.IsInf(x) if is_float(x) else x != x


@lowers(aten.where.self, prims.where)
def where(b: AtenBuilder, condition: Tensor, x: Tensor | Number, y: Tensor | Number) -> Any:
    return b.Where(b.cast(condition, bool), b.cast(x, b.result.dtype), b.cast(y, b.result.dtype))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: AtenBuilder, x: Tensor, mask: Tensor, value: Tensor | Number) -> Any:
    return where(b, mask, fitting(b, value), x)


lowers(aten.maximum.default, prims.maximum)(partial(in_result_type, "Max"))
lowers(aten.minimum.default, prims.minimum)(partial(in_result_type, "Min"))


def _ignoring_nan(op: str, b: AtenBuilder, x: Any, y: Any) -> Any:
    return choose(b, (x != x, y), (y != y, x), otherwise=one_layer(op, b, x, y))


elementwise(aten.fmax.default, prims.fmax, operands=2)(partial(_ignoring_nan, "Max"))
elementwise(aten.fmin.default, prims.fmin, operands=2)(partial(_ignoring_nan, "Min"))


@lowers(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(b: AtenBuilder, x: Any, min: Tensor | Number = None, max: Tensor | Number = None) -> Any:
    x = x if min is None else in_result_type("Max", b, x, fitting(b, min))
    return x if max is None else in_result_type("Min", b, x, fitting(b, max))


@lowers(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(b: AtenBuilder, x: Tensor, max: Tensor | Number) -> Any:
    return clamp(b, x, max=max)


# Logic and bits


def _bitwise(op: str, b: AtenBuilder, *operands: Tensor | Number) -> Any:
    """Logical operators too, whose result is always bool."""
    return in_result_type(op if b.result.dtype == np.bool_ else f"Bitwise{op}", b, *operands)


for _name in ("And", "Or", "Xor", "Not"):
    _bits, _logic = (f"{kind}_{_name.lower()}" for kind in ("bitwise", "logical"))
    lowers(getattr(aten, _bits), getattr(prims, _bits), getattr(aten, _logic))(partial(_bitwise, _name))


@elementwise(aten.bitwise_left_shift, aten.__lshift__.Tensor, aten.__lshift__.Scalar, prims.shift_left, operands=2)
def shift_left(b: AtenBuilder, x: Any, by: Any) -> Any:
    return b.BitShift(x, by, direction="LEFT")


@elementwise(
    aten.bitwise_right_shift, aten.__rshift__.Tensor, aten.__rshift__.Scalar, prims.shift_right_arithmetic, operands=2
)
def shift_right(b: AtenBuilder, x: Any, by: Any) -> Any:
    return b.BitShift(x, by, direction="RIGHT")
