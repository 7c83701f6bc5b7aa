"""Turns the arguments of `GraphBuilder.kernel` into a layer's attributes, which are plain data and can be saved."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.dtypes import DTYPES
from lahar.graphs.ir.size_lists import to_lists
from lahar.graphs.ir.sizes import Expression, Size, Symbol, recording_guards
from lahar.graphs.operators.kernel import axis_name, checked_interface

Declared: TypeAlias = tuple[int | str | None, ...] | None
Numbers: TypeAlias = Sequence[Any] | Callable[..., Sequence[Any]]
"""Numbers and names of free axes, or a function from the shape of each input to numbers."""

_ARITHMETIC = "a function of shapes may use only +, -, *, // and %. To round up, write (n + 63) // 64"


def kernel_attributes(
    spirv: bytes | str | os.PathLike[str],
    inputs: Sequence[Declared],
    outputs: Sequence[tuple[Any, Numbers]],
    groups: Numbers,
    constants: Numbers,
) -> dict[str, Any]:
    shapes = [None if shape is None else _symbolic(position, shape) for position, shape in enumerate(inputs)]
    named = {
        name: size
        for shape, sizes in zip(inputs, shapes, strict=True)
        for name, size in zip(shape or (), sizes or (), strict=True)
        if isinstance(name, str)
    }

    def numbers(given: Numbers, *, floats: bool = False) -> tuple[Any, ...]:
        return tuple(_formula(x, named, floats) for x in (_called(given, shapes) if callable(given) else given))

    try:
        code = Path(spirv).read_bytes() if isinstance(spirv, str | os.PathLike) else bytes(memoryview(spirv))
        dtypes, results = tuple(np.dtype(dtype).name for dtype, _ in outputs), tuple(numbers(x) for _, x in outputs)
        counts, words = numbers(groups), numbers(constants, floats=True)
    except (OSError, TypeError, ValueError) as error:
        raise GraphError(f"it takes SPIR-V, a (dtype, shape) for each output, and lists of sizes: {error}") from None
    if not dtypes or not DTYPES.issuperset(dtypes) or not 1 <= len(counts) <= 3:
        raise GraphError("it needs at least one output, each of a tensor's type, and one to three counts of workgroups")
    checked_interface(code, len(inputs), len(dtypes), words)
    counts += (to_lists(1),) * (3 - len(counts))
    return {
        "spirv": np.frombuffer(code, "<u4"),
        "dtypes": dtypes,
        "shapes": results,
        "groups": counts,
        "constants": words,
    }


def _symbolic(position: int, shape: tuple[int | str | None, ...]) -> tuple[Size, ...]:
    return tuple(
        n if isinstance(n, int) else Symbol(axis_name(position, axis), value=1).size for axis, n in enumerate(shape)
    )


def _called(function: Callable[..., Sequence[Any]], shapes: Sequence[Any]) -> Sequence[Any]:
    """Calls a user's function of shapes once, with symbols.

    Comparing or converting one is refused, since the answer would hold only for some sizes.
    """
    if None in shapes:
        raise GraphError("a function of shapes needs the rank of every input. Reshape the one whose rank is unknown")
    try:
        with recording_guards() as guards:
            given = function(*shapes)
            if not isinstance(given, Iterable):
                raise GraphError("a function of shapes must return a list, but gives one value. Put that in brackets")
            result = tuple(given)
    except (TypeError, LookupError) as error:
        raise GraphError(_cause(error, function, shapes)) from error
    if guards:
        raise GraphError(_ARITHMETIC)
    return result


def _cause(error: Exception, function: Callable[..., Any], shapes: Sequence[Any]) -> str:
    """Says why a function of shapes has raised."""
    try:
        inspect.signature(function).bind(*shapes)
    except TypeError:
        return f"a function of shapes needs a parameter for each input, and the kernel has {len(shapes)} ({error})"
    if Expression.__name__ in str(error):  # Python names the type that lacks an operation.
        return f"{_ARITHMETIC} ({error})"
    return f"a function of shapes, which gets a tuple of sizes for each input, raised {type(error).__name__}: {error}"


def _formula(given: Any, named: dict[str, Size], floats: bool) -> Any:
    match given:
        case str() if given in named:
            return to_lists(named[given])
        case Expression():
            return to_lists(given)
        case Integral():
            return to_lists(int(given))
        case Real() if floats:
            return float(given)
    raise GraphError(
        f"{given!r} is no whole number, and none of its inputs' free axes, {list(named)}. "
        "For any other size, give a function of the inputs' shapes"
    )
