"""The builder that ATen operators are written with. It adds PyTorch's view of types and sizes to a `GraphBuilder`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch
from numpy.typing import DTypeLike

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.types import Number, is_symbolic, number_of, numpy_dtype
from lahar.graphs.ir.dtypes import DType, wide_type
from lahar.graphs.model.builder import GraphBuilder, Result, assume_type, subgraph

Carried: TypeAlias = tuple[Any, DTypeLike, Sequence[Number]]
"""What a loop carries: its first value, and the type and the shape that this is broadcast to."""

LONGEST_UNROLLED = 4
"""A loop of up to this many steps is written out, since a Loop would cut the graph into stages."""


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Result):
    """A value of the ATen graph. Its type and shape are always known, since PyTorch has worked them out."""

    fake: torch.Tensor
    viewed: "Tensor | None" = None
    """Of a view: the operand that it is a view of, if this graph made the view."""

    @property
    def base(self) -> "Tensor":
        """The tensor whose memory this one shares, as far back as this graph knows. That may be itself."""
        return self if self.viewed is None else self.viewed.base

    @property
    def dtype(self) -> DType:
        """The fake may be complex, if this tensor is one of its parts."""
        return numpy_dtype(self.fake.dtype.to_real())

    @property
    def shape(self) -> tuple[Number, ...]:
        return tuple(map(number_of, self.fake.shape))

    @property
    def rank(self) -> int:
        return int(self.fake.ndim)


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex value as its two parts, since Lahar has no complex type. Those of an operand are each a `Tensor`."""

    real: Any
    imag: Any


class AtenBuilder(GraphBuilder):
    """Calls `find_symbol` for a symbol that is not the size of any tensor that it has seen.

    That function either returns the symbol's value, or calls `record_sizes` with a tensor that has that size.
    """

    node: torch.fx.Node
    """The node that is being lowered."""

    def __init__(self, find_symbol: Callable[[sympy.Symbol], Result | None]) -> None:
        super().__init__()
        self._find_symbol = find_symbol
        self._axes: dict[Number, tuple[Result, int]] = {}
        self._scalars: dict[Number, Result] = {}
        self._lists: dict[tuple[Number, ...], Result] = {}

    @property
    def result(self) -> Tensor:
        """The type and shape of the node's first result. It has no layer, so it cannot be used as an operand."""
        fake = self.node.meta["val"]
        return Tensor(self, "", fake[0] if isinstance(fake, list | tuple) else fake)

    def is_used(self, output: int) -> bool:
        """Whether anything reads this one of the node's several results."""
        return any(user.args[1:] == (output,) and user.users for user in self.node.users)

    def cast(self, x: Result | Number, dtype: DTypeLike) -> Result:
        """Converts a tensor, or makes a scalar of a number. An integer wraps around, as it does in PyTorch."""
        if is_symbolic(x):
            x = self.scalar(x)
        if isinstance(x, Result):
            return x if x.dtype is not None and x.dtype == dtype else self.Cast(x, to=np.dtype(dtype))
        if isinstance(x, complex):
            raise UnsupportedError("it has a complex number")
        with np.errstate(all="ignore"):
            return self.constant(np.array(_plain(x)).astype(dtype))

    def widened(self, x: Result | Number, dtype: DType | None = None) -> Result:
        """Casts to the type that PyTorch computes a `dtype` in, by default the result's. Short floats take float32."""
        dtype = wide_type(self.result.dtype if dtype is None else dtype)
        return self.cast(x, np.float32 if dtype == np.float16 else dtype)

    def sizes(self, sizes: Iterable[Result | Number]) -> Result:
        """A list of int64, for an input such as Reshape's shape."""
        sizes = tuple(sizes)
        if any(isinstance(size, Result) for size in sizes):
            return self._joined(sizes)
        if sizes not in self._lists:
            self._lists[sizes] = self._joined(sizes)
        return self._lists[sizes]

    def _joined(self, sizes: tuple[Result | Number, ...]) -> Result:
        if not any(isinstance(size, Result) or is_symbolic(size) for size in sizes):
            return self.constant(np.array([int(size) for size in sizes], np.int64))  # type: ignore[arg-type]
        joined: Result = self.Concat(*(self.Unsqueeze(self.cast(size, np.int64), [0]) for size in sizes), axis=0)
        return joined

    def reshape(self, x: Result, shape: Iterable[Result | Number]) -> Result:
        reshaped: Result = self.Reshape(x, self.sizes(shape), allowzero=1)
        return reshaped

    def expand(self, x: Result, shape: Iterable[Result | Number]) -> Result:
        expanded: Result = self.Expand(x, self.sizes(shape))
        return expanded

    def full(self, shape: Iterable[Result | Number], value: Result | Number, dtype: DTypeLike) -> Result:
        return self.expand(self.cast(value, dtype), shape)

    def permute(self, x: Result, axes: Iterable[int]) -> Result:
        axes = list(axes)
        return x if axes == sorted(axes) else self.Transpose(x, perm=axes)

    def arange(self, count: Result | Number, trailing: int = 0) -> Result:
        """0, 1, 2 and so on as int64, along an axis that has `trailing` axes of size 1 after it."""
        numbers: Result = self.Range(0, self.cast(count, np.int64), 1)
        return self.Unsqueeze(numbers, list(range(1, 1 + trailing))) if trailing else numbers

    def pairs(self, z: Complex) -> Result:
        """Joins the parts along a new last axis."""
        joined: Result = self.Concat(self.Unsqueeze(z.real, [-1]), self.Unsqueeze(z.imag, [-1]), axis=-1)
        return joined

    def from_pairs(self, x: Result) -> Complex:
        return Complex(self.Gather(x, 0, axis=-1), self.Gather(x, 1, axis=-1))

    def loop(
        self,
        count: Result | Number | None,
        step: Callable[..., Sequence[Any]],
        *carried: Carried,
        while_first: bool = False,
    ) -> list[Any]:
        """Replaces tensors by `step(number, *tensors)` `count` times. The number is an int64 that starts at 0.

        With `while_first`, the loop also ends once the first tensor has no true element, and `count` may be None.
        The step may read any other value, and must keep each tensor's type and shape.
        """
        state: Sequence[Any] = [self.full(shape, initial, dtype) for initial, dtype, shape in carried]
        if isinstance(count, int) and count <= LONGEST_UNROLLED and not while_first:
            for number in range(count):
                state = step(self.scalar(number), *state)
            return list(state)
        # The step's number is carried as data. The Loop's counter is a size, so each mask made from it needs a guard.
        state = [*state, self.scalar(0)]
        types = [(np.dtype(dtype), declared_shape(shape)) for _, dtype, shape in (*carried, (0, np.int64, ()))]

        def iteration(counter: Result, going: Result, *inputs: Result) -> list[Any]:
            results = [*step(inputs[-1], *inputs[:-1]), inputs[-1] + 1]
            return [self.ReduceMax(results[0], keepdims=0) if while_first else going, *results]

        body = subgraph(self, [(np.dtype(np.int64), ()), (np.dtype(bool), ()), *types], iteration)
        begins = self.ReduceMax(state[0], keepdims=0) if while_first else None
        finals = self.Loop(None if count is None else self.scalar(count), begins, *state, body=body, outputs=len(state))
        for final, declared in zip(finals, types, strict=True):
            assume_type(final, *declared)
        return list(finals[:-1])

    # Symbolic numbers

    def record_sizes(self, tensor: Tensor) -> None:
        """Remembers which sizes can be read off this tensor."""
        for axis, size in enumerate(tensor.shape):
            if is_symbolic(size):
                self._axes.setdefault(size, (tensor, axis))

    def define(self, symbol: Number, value: Result) -> None:
        self._scalars[symbol] = value

    def scalar(self, expression: Result | Number) -> Result:
        """Computes an expression of sizes, as an int64, a float64 or a bool. The tracer folds such arithmetic away."""
        if isinstance(expression, Result):
            return expression
        if not is_symbolic(expression):
            return self.constant(_plain(expression))
        if expression not in self._scalars:
            is_new = expression.is_Symbol and expression not in self._axes
            if is_new and (given := self._find_symbol(expression)) is not None:
                self._scalars[expression] = given
            elif expression in self._axes:
                tensor, axis = self._axes[expression]
                self._scalars[expression] = self.Gather(self.Shape(tensor), axis)
            else:
                self._scalars[expression] = self._compute_function(expression)
        return self._scalars[expression]

    def _compute_function(self, expression: Number) -> Any:
        name, terms = type(expression).__name__, expression.args
        if name in ("floor", "FloorDiv", "CleanDiv"):
            up, down = terms if name != "floor" else sympy.fraction(sympy.together(terms[0]))
            if up.is_integer and down.is_integer:
                a, b = self.scalar(up), self.scalar(down)
                return (a if up.is_nonnegative and down.is_positive else a - self.Mod(a, b)) / b
        if name in ("Pow", "PowByNatural") and terms[1].is_Integer and terms[1] > 0:
            return reduce(self.Mul, [self.scalar(terms[0])] * int(terms[1]))
        if name not in _FUNCTIONS:
            raise UnsupportedError(f"it has the size {expression}")
        in_floats = name in _IN_FLOATS or not all(x.is_integer or x.is_Boolean or x.is_Relational for x in terms)
        operands = [self.cast(x, np.float64) if in_floats else self.scalar(x) for x in terms]
        function = getattr(self, _FUNCTIONS[name])
        result = function(*operands) if len(operands) == 1 else reduce(function, operands)
        return ~result if name == "Unequality" else self.cast(result, np.int64) if name in _TO_INTEGERS else result


def declared_shape(shape: Iterable[Number]) -> tuple[int | str, ...]:
    """A shape as a graph's input declares it, with a name for each symbolic size."""
    return tuple(str(size) if is_symbolic(size) else int(size) for size in shape)


def _plain(x: Number) -> Any:
    if not isinstance(x, sympy.Basic):
        return x
    return int(x) if x.is_Integer else float(x) if x.is_Number else bool(x)


_IN_FLOATS = {
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "Div"),
    **dict.fromkeys(("Pow", "FloatPow"), "Pow"),
    **{f"OpaqueUnaryFn_{name.lower()}": name for name in ("Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh")},
    "ToFloat": "Identity",
}
_TO_INTEGERS = {
    **dict.fromkeys(("floor", "FloorToInt"), "Floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "Ceil"),
    "RoundToInt": "Round",
    "TruncToInt": "Identity",
}
_FUNCTIONS = {
    **{name: name for name in ("Add", "Mul", "Mod", "Max", "Min", "Abs", "And", "Or", "Not", "Identity")},
    **dict.fromkeys(("Equality", "Unequality"), "Equal"),
    **_IN_FLOATS,
    **_TO_INTEGERS,
    "PythonMod": "Mod",
    "LessThan": "LessOrEqual",
    "GreaterThan": "GreaterOrEqual",
    "StrictLessThan": "Less",
    "StrictGreaterThan": "Greater",
}
"""ONNX's operator for each function of sympy's or of PyTorch's, by the name of its class."""
