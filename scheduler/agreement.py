"""Tells a wrong result from one that is only rounded differently.

A tolerance alone would blame a sound driver wherever a sum cancels, or a quotient lands on the edge of a `floor` or a
comparison. So what is past the tolerance gets a hearing: the host computes the step again with the last bits of all its
arithmetic shaken, and an element is wrong only if it lies outside all that comes of that.
"""

from collections.abc import Mapping

import numpy as np

from lahar.graphs.primitives import Array, Attend, Convolution, Map, MatMul, Reduce
from lahar.graphs.recurrence import Recurrence
from lahar.graphs.sizes import Sizes
from lahar.graphs.steps import Step
from lahar.graphs.values import Value, evaluate

TOLERANCES = {"float16": 4e-3, "float32": 1e-4, "float64": 1e-9}
"""Relative. That of the coarsest type that a step reads or writes applies."""

HEARINGS = 24

_EXACT = {"maximum", "minimum", "negative", "absolute", "floor", "ceil", "rint", "where", "cast", "reinterpret"}


@np.errstate(all="ignore")
def disagreement(step: Step, sizes: Sizes, operands: Mapping[Value, Array], got: Array) -> str | None:
    """How `got` differs from what the host makes of these operands, if it does."""
    low = high = expected = evaluate(step.result, sizes, operands)
    slack, random = _slack(step, expected), np.random.default_rng(0)
    wrong = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    for _ in range(HEARINGS):
        wrong &= ~((low - slack <= got) & (got <= high + slack) if got.dtype != bool else (got == low) | (got == high))
        if not wrong.any():
            return None
        shaken = _shaken(step, sizes, operands, random)
        wrong &= ~(np.isnan(got) & np.isnan(shaken))
        low, high = np.fmin(low, shaken), np.fmax(high, shaken)
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum():,} of its {got.size:,} {got.dtype} values are wrong, "
        f"and the one at {list(first)} is {got[first]!s} but should be {expected[first]!s}"
    )


def _slack(step: Step, expected: Array) -> Array | int:
    if expected.dtype.kind != "f":
        return 0
    tolerance = max(TOLERANCES.get(x.dtype.name, 0) for x in (step.result, *step.operands))
    size = np.nan_to_num(abs(expected), posinf=0).astype(np.float64)
    # Small elements are judged by their neighbours, but a mask's -3e38 must not excuse the rest. Denormals may flush.
    return np.asarray(tolerance * (size + min(size.max(initial=0), 1)) + np.finfo(expected.dtype).tiny)


def _shaken(step: Step, sizes: Sizes, operands: Mapping[Value, Array], random: np.random.Generator) -> Array:
    arrays = dict(operands)
    for x in step.members:
        arrays[x] = exact = evaluate(x, sizes, arrays)
        if x.dtype.kind == "f" and _rounds(x):
            terms = exact
            if isinstance(x.primitive, MatMul | Convolution | Attend | Reduce):
                terms = evaluate(x, sizes, {y: abs(evaluate(y, sizes, arrays)) for y in x.inputs})
            register = np.result_type(x.dtype, np.float32)
            error = 32 * np.finfo(register).eps * abs(terms).astype(register) + np.finfo(x.dtype).eps * abs(exact)
            error = np.nan_to_num(error, posinf=0) * random.uniform(-1, 1, exact.shape)
            arrays[x] = np.asarray(exact + error, x.dtype)
    return arrays[step.result]


def _rounds(x: Value) -> bool:
    if isinstance(x.primitive, Map | Reduce):
        return x.primitive.function not in _EXACT
    return isinstance(x.primitive, MatMul | Convolution | Attend | Recurrence)
