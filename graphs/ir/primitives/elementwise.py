"""The elementwise primitive. shaders/codegen/functions.py has the device's form of each of its functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np

from lahar.graphs.ir.dtypes import NARROW, Array
from lahar.graphs.ir.primitives.base import Batch, Node, Primitive, Role
from lahar.graphs.ir.primitives.movement import inherited_order
from lahar.graphs.ir.sizes import Shape, Size, Sizes


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), x.dtype, x.size).reshape(x.shape)


RELABELLING: dict[str, Callable[..., Any]] = {
    "bits": lambda x: x.view(f"u{x.itemsize}"),
    **{f"as {dtype}": methodcaller("view", dtype) for dtype in NARROW},
}
"""The functions between a narrow type and its bits. They cost nothing, since a kernel holds the bits anyway."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **RELABELLING,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "fmod": np.fmod,
    "power": np.power,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "negative": np.negative,
    "absolute": np.absolute,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "erf": _erf,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "where": np.where,
    "cast": np.asarray,
    "reinterpret": lambda x: x.view(f"{'u' if x.dtype.kind == 'f' else 'f'}{x.itemsize}"),
}


_CONVERSIONS = {"cast", "reinterpret", *RELABELLING}
_EXACT = {"maximum", "minimum", "negative", "absolute", "floor", "ceil", "rint", "where", *_CONVERSIONS}
_TRANSCENDENTAL = {"exp", "expm1", "log", "log1p", "tanh", "erf", "power", "sin", "cos", "atan"}


@dataclass(frozen=True)
class Map(Primitive):
    """One of `FUNCTIONS`, element by element, over inputs of one shape. Integer division truncates."""

    function: str

    role = Role.INLINE

    @property
    def is_inexact(self) -> bool:
        return self.function not in _EXACT

    @property
    def transcendental(self) -> bool:
        return self.function in _TRANSCENDENTAL

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return inputs[0].shape

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.asarray(FUNCTIONS[self.function](*inputs))

    def operations(self, node: Node) -> Size:
        return 0 if self.function in _CONVERSIONS else node.count

    def effort(self, node: Node) -> Size:
        return 0

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return None

    def rereads(self, node: Node, position: int) -> bool:
        return False

    def axis_order(self, inputs: Sequence[Node], shape: Shape) -> tuple[int, ...]:
        return inherited_order(inputs, len(shape))
