"""The layer that `GraphBuilder.kernel` makes: a user's SPIR-V, checked against what was declared for it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives import Custom
from lahar.graphs.ir.reflection import Interface, reflect
from lahar.graphs.ir.size_lists import from_lists
from lahar.graphs.ir.sizes import Size
from lahar.graphs.ir.values import Value, make
from lahar.graphs.operators.registry import operator
from lahar.graphs.operators.shapes import as_shape


def axis_name(position: int, axis: int) -> str:
    """What a size in a kernel's attributes calls an axis of one of its inputs."""
    return f"{position}.{axis}"


def checked_interface(spirv: bytes, inputs: int, outputs: int, constants: Sequence[object]) -> Interface:
    """A constant that is no float is a whole number, which may stand for a float too."""
    interface = reflect(spirv)
    if sorted(interface.writable) != list(range(inputs + outputs)):
        raise GraphError(
            f"its {inputs} inputs and {outputs} outputs take the bindings from 0 to {inputs + outputs - 1}, "
            f"but its SPIR-V has {sorted(interface.writable)}"
        )
    if fixed := [binding for binding in range(inputs, inputs + outputs) if not interface.writable[binding]]:
        raise GraphError(f"binding {fixed[0]} is an output, but its SPIR-V marks it as read-only. Inputs come first")
    if len(constants) != (words := 1 + max(interface.constants, default=-1)):
        raise GraphError(f"it is given {len(constants)} constants, but its SPIR-V has {words} words of push constants")
    for place, given in enumerate(constants):
        if isinstance(given, float) and interface.constants.get(place) == "i":
            raise GraphError(f"constant {place} is the float {given}, but its SPIR-V has an integer there")
    return interface


@operator("Kernel", domain="lahar", since=1)
def kernel(
    *inputs: Value, spirv: Array, dtypes: Sequence[str], shapes: Any, groups: Any, constants: Sequence[Any] = ()
) -> list[Value]:
    """Each size is a formula (ir/size_lists.py) over the axes of the inputs."""
    code, axes = (
        spirv.tobytes(),
        {axis_name(n, axis): x.shape[axis] for n, x in enumerate(inputs) for axis in range(x.rank)},
    )
    interface = checked_interface(code, len(inputs), len(dtypes), constants)
    for binding, dtype in enumerate([*(x.dtype.name for x in inputs), *dtypes]):
        if (declared := interface.floats[binding]).isdisjoint({dtype, ""}):  # Integers may hold anything, packed.
            raise GraphError(f"binding {binding} is given {dtype}, but its SPIR-V has {min(declared)} there")

    def sizes(formulas: Any) -> tuple[Size, ...]:
        return as_shape([from_lists(formula, axes) for formula in formulas])

    results = tuple((np.dtype(dtype), sizes(shape)) for dtype, shape in zip(dtypes, shapes, strict=True))
    x, y, z = sizes(groups)
    words = tuple(word if isinstance(word, float) else from_lists(word, axes) for word in constants)
    digest = hashlib.sha256(code + repr(constants).encode()).hexdigest()  # As numbers, 0.0 and -0.0 are equal.
    common = code, digest, results, (x, y, z), words
    return [make(Custom(*common, output), inputs, dtype=dtype) for output, (dtype, _) in enumerate(results)]
