"""Tells a wrong result from one that is only rounded differently.

A tolerance alone would blame a sound driver wherever a sum cancels, or a quotient lands on the edge of a `floor` or a
comparison. So where a result is past the tolerance, the host computes the step many times with random rounding errors
in all its arithmetic, and an element is wrong only if it lies outside all that comes of that.
"""

from collections.abc import Mapping

import numpy as np

from lahar.graphs.ir.dtypes import Array, wide_type
from lahar.graphs.ir.primitives import MatMul, Role
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.values import Value, evaluate

TOLERANCES = {"float16": 4e-3, "float32": 1e-4, "float64": 1e-9}
"""Relative tolerances. A step gets that of the coarsest type that it reads or writes."""

TRIALS = 24


def disagreement(step: Step, sizes: Sizes, operands: Mapping[Value, Array], *results: Array) -> str | None:
    """Says how a step's results differ from the host's for the same operands, or returns None if they agree."""
    differences = (_difference(step, x, sizes, operands, got) for x, got in zip(step.results, results, strict=True))
    return next(filter(None, differences), None)


@np.errstate(all="ignore")
def _difference(step: Step, result: Value, sizes: Sizes, operands: Mapping[Value, Array], got: Array) -> str | None:
    """Describes the elements of one result that no rounding could explain, or returns None if there are none."""
    got = got.astype(wide := wide_type(got.dtype), copy=False)
    low = high = expected = evaluate(result, sizes, operands).astype(wide, copy=False)
    slack, random = _slack(step, expected), np.random.default_rng(0)
    wrong = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    for _ in range(TRIALS):
        wrong &= ~((low - slack <= got) & (got <= high + slack) if got.dtype != bool else (got == low) | (got == high))
        if not wrong.any():
            return None
        perturbed = _perturbed(step, sizes, operands, random)[result].astype(wide, copy=False)
        wrong &= ~(np.isnan(got) & np.isnan(perturbed))
        low, high = np.fmin(low, perturbed), np.fmax(high, perturbed)
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum():,} of its {got.size:,} {got.dtype} values are wrong, "
        f"and the one at {list(first)} is {got[first]!s} but should be {expected[first]!s}"
    )


def _slack(step: Step, expected: Array) -> Array | int:
    """Returns the absolute error that each element may have."""
    if expected.dtype.kind != "f":
        return 0
    tolerance = max(TOLERANCES.get(x.dtype.name, 0) for x in step.tensors)
    size = np.nan_to_num(abs(expected), posinf=0).astype(np.float64)
    # Small elements are judged by their neighbours, but a mask's -3e38 must not excuse the rest. Denormals may flush.
    return np.asarray(tolerance * (size + min(size.max(initial=0), 1)) + np.finfo(expected.dtype).tiny)


def _perturbed(
    step: Step, sizes: Sizes, operands: Mapping[Value, Array], random: np.random.Generator
) -> dict[Value, Array]:
    """Computes a step's members on the host, each with a random error as large as its rounding could be."""
    arrays = dict(operands)
    for x in step.members:
        arrays[x] = exact = evaluate(x, sizes, arrays)
        if x.dtype.kind == "f" and x.primitive.is_inexact:
            terms = exact
            if x.primitive.role in (Role.CORE, Role.REDUCTION):  # A sum's error follows its terms, not its total.
                terms = evaluate(x, sizes, {y: abs(evaluate(y, sizes, arrays)) for y in x.inputs})
            register = np.result_type(x.dtype, np.float32)
            error = 32 * np.finfo(register).eps * abs(terms).astype(register) + np.finfo(x.dtype).eps * abs(exact)
            if isinstance(x.primitive, MatMul) and x.primitive.rounds_weights:  # Their errors add up as a random walk.
                squares = evaluate(x, sizes, {y: evaluate(y, sizes, arrays) ** 2 for y in x.inputs})
                error += 4 * np.finfo(np.float16).eps * np.sqrt(squares)
            error = np.nan_to_num(error, posinf=0) * random.uniform(-1, 1, exact.shape)
            arrays[x] = np.asarray(exact + error, x.dtype)
    return arrays
