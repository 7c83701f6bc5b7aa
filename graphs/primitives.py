"""The primitives that every operator is written over, each with its NumPy evaluation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.typing import NDArray

from lahar.graphs.sizes import Shape, Sizes

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float

DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"} | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)


@dataclass(frozen=True)
class Primitive:
    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        """The result, which has `shape`. The caller casts it to the value's type."""
        raise TypeError(f"{self} is supplied, not computed")


@dataclass(frozen=True)
class Input(Primitive):
    name: str


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    array: Array = field(repr=False)
    identity: str
    """Equal for two constants of one graph only if their contents are."""

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return self.array


@dataclass(frozen=True)
class SizeData(Primitive):
    """Sizes as the elements of a tensor, in row-major order."""

    elements: Shape

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.array(sizes.shape(self.elements), np.int64).reshape(shape)


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, 2 and so on."""

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.arange(shape[0])


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), x.dtype, x.size).reshape(x.shape)


FUNCTIONS: dict[str, Callable[..., Any]] = {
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


@dataclass(frozen=True)
class Map(Primitive):
    """One of `FUNCTIONS`, element by element, over inputs of one shape. Integer division truncates."""

    function: str

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.asarray(FUNCTIONS[self.function](*inputs))


class Walk(NamedTuple):
    """Moving one place along an axis of a view moves `step` places along `axis` of its input."""

    axis: int
    step: int = 1


@dataclass(frozen=True)
class View(Primitive):
    """A transpose, slice, broadcast or sliding window, or any mix of them.

    The first element is the input's at `starts`. Each axis has a walk, or None where it repeats one element.
    """

    starts: Shape
    walks: tuple[Walk | None, ...]

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        (x,) = inputs
        if 0 in shape:
            return np.empty(shape, x.dtype)
        corner = x[tuple(slice(sizes(start), None) for start in self.starts)]
        strides = [x.strides[walk.axis] * walk.step if walk else 0 for walk in self.walks]
        return as_strided(corner, shape, strides, writeable=False)


@dataclass(frozen=True)
class Reshape(Primitive):
    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return inputs[0].reshape(shape)


@dataclass(frozen=True)
class Unfolded(Reshape):
    """A constant as it is, from which nothing more is folded. So packed weights stay packed on the device."""


@dataclass(frozen=True)
class Copy(Primitive):
    """The input, stored in row-major order."""

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return inputs[0].copy()


@dataclass(frozen=True)
class Pad(Primitive):
    """The input placed at `starts`, with `fill` around it."""

    starts: Shape
    fill: Scalar

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        (x,) = inputs
        result = np.full(shape, self.fill, x.dtype)
        result[tuple(slice(start, start + n) for start, n in zip(sizes.shape(self.starts), x.shape, strict=True))] = x
        return result


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Gather(Primitive):
    """The first input's slices along `axis` that the second lists. Indices are clamped into range."""

    axis: int

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        table, indices = inputs
        if table.size == 0:
            return np.zeros(shape, table.dtype)
        return np.asarray(np.take(table, indices, self.axis, mode="clip"))


@dataclass(frozen=True)
class Reduce(Primitive):
    """Folds `axes` with add, multiply, maximum or minimum. They stay, with size 1."""

    function: str
    axes: tuple[int, ...]

    def identity(self, dtype: DType) -> Scalar:
        if self.function in ("add", "multiply"):
            return int(self.function == "multiply")
        return extremes(dtype)[self.function == "minimum"]

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        (x,) = inputs
        # NumPy sums pairwise only along a contiguous axis; elsewhere narrow floats would lose their small terms.
        wide = np.float64 if x.dtype.kind == "f" and self.function == "add" else x.dtype
        fold = getattr(np, self.function).reduce
        return np.asarray(fold(x, self.axes, wide, keepdims=True, initial=self.identity(x.dtype)))


@dataclass(frozen=True)
class MatMul(Primitive):
    """(*batch, rows, depth) times (*batch, depth, columns)."""

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.asarray(np.matmul(*inputs))


@dataclass(frozen=True)
class Softmax(Primitive):
    """If it is `forgiving`, a row that is all -inf gives zeros and not NaN."""

    axes: tuple[int, ...]
    forgiving: bool = False

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        top = inputs[0].max(self.axes, keepdims=True, initial=-np.inf)
        powers = np.exp(inputs[0] - top)
        return np.where(self.forgiving & (top == -np.inf), 0, powers / powers.sum(self.axes, keepdims=True))


@dataclass(frozen=True)
class Attend(Primitive):
    """The softmax of logits (*batch, queries, keys), times values (*batch, keys, features)."""

    forgiving: bool

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        return np.asarray(Softmax((-1,), self.forgiving).evaluate(inputs, shape, sizes) @ inputs[1])


@dataclass(frozen=True)
class Convolution(Primitive):
    """(batch, channels, *space), already padded, with filters (outputs, channels / groups, *window)."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        x, filters = inputs
        if 0 in shape:
            return np.empty(shape, x.dtype)
        spans = [(n - 1) * dilation + 1 for n, dilation in zip(filters.shape[2:], self.dilations, strict=True)]
        windows = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
        windows = windows[:, :, *(slice(None, None, step) for step in self.strides + self.dilations)]
        windows = np.moveaxis(windows, range(x.ndim, windows.ndim), range(2, x.ndim))
        depth = math.prod(filters.shape[1:])
        patches = windows.reshape(shape[0], self.groups, depth, math.prod(shape[2:]))
        return np.asarray(filters.reshape(self.groups, shape[1] // self.groups, depth) @ patches).reshape(shape)


def extremes(dtype: DType) -> tuple[Scalar, Scalar]:
    """The lowest and the highest value of a type."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    return (False, True) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
