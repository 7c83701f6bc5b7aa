"""Reductions over axes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lahar.graphs.ir.arrays import axis_of, mean, reduce, reshape
from lahar.graphs.ir.constants import known_integers
from lahar.graphs.ir.sizes import equal
from lahar.graphs.ir.values import Value, apply, cast, where
from lahar.graphs.operators.registry import operator


def widened(x: Value) -> Value:
    """Half floats overflow in sums and squares whose final result would fit."""
    return cast(x, np.float32) if x.dtype == np.float16 else x


def _mean(x: Value, axes: Sequence[int]) -> Value:
    """The mean of integers fits their type where their sum may not. That of nothing is 0, as in onnxruntime."""
    if any(equal(x.shape[axis], 0) for axis in axes):
        return reduce("add", x, axes)
    return mean(x if x.dtype.kind == "f" else cast(x, f"{x.dtype.kind}8"), axes)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    top = reduce("maximum", x, axes)
    top = where(apply("absolute", top) < np.inf, top, 0)
    return apply("log", reduce("add", apply("exp", x - top), axes)) + top


def _reduction(
    fold: Callable[[Value, Sequence[int]], Value],
    floating: bool,
    x: Value,
    axes: Value | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    listed = [] if axes is None else [axis_of(x.rank, axis) for axis in known_integers(axes)]
    listed = listed if listed or noop_with_empty_axes else list(range(x.rank))
    wide = cast(x, np.float64) if floating and x.dtype.kind != "f" else widened(x)
    result = cast(fold(wide, listed), x.dtype)
    return result if keepdims else reshape(result, (n for axis, n in enumerate(x.shape) if axis not in listed))


_FOLDS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "Sum": partial(reduce, "add"),
    "Prod": partial(reduce, "multiply"),
    "Max": partial(reduce, "maximum"),
    "Min": partial(reduce, "minimum"),
    "Mean": _mean,
    "SumSquare": lambda x, axes: reduce("add", x * x, axes),
    "L1": lambda x, axes: reduce("add", apply("absolute", x), axes),
    "L2": lambda x, axes: apply("sqrt", reduce("add", x * x, axes)),
    "LogSum": lambda x, axes: apply("log", reduce("add", x, axes)),
    "LogSumExp": _log_sum_exp,
}
for _name, _fold in _FOLDS.items():
    operator(f"Reduce{_name}")(partial(_reduction, _fold, _name in ("L2", "LogSum", "LogSumExp")))
