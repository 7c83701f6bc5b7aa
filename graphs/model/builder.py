"""Builds a graph in Python, a layer at a time."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from itertools import count
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.ir.dtypes import Array, DType, wide_type
from lahar.graphs.ir.layers import NEWEST_OPSET, Layer, needed_layers
from lahar.graphs.model.attributes import checked_attributes
from lahar.graphs.model.graph import Graph
from lahar.graphs.model.inference import Inference
from lahar.graphs.model.kernels import Numbers, kernel_attributes
from lahar.graphs.operators.registry import OPERATORS
from lahar.graphs.tracing.subgraphs import renamed

_OPSETS = {"": NEWEST_OPSET, "lahar": 1, "com.microsoft": 1, "ai.onnx.preview": 1}

_INDEPENDENTLY_TYPED = {
    *("axes", "axis", "condition", "depth", "ends", "indices", "k", "lengths", "like", "mask", "most", "pads"),
    *("position_ids", "ratio", "repeats", "scales", "shape", "sizes", "split", "starts", "steps", "training_mode"),
    *("position", "values", "zero", "a_zero", "b_zero", "y_zero"),
}
"""Operator inputs whose dtype is independent of the data's, so a constant given for one is not cast to match."""


def _arithmetic(op: str, *, reflected: bool = False) -> Callable[[Result, Any], Result]:
    """Makes a method such as `__add__`, which adds the ONNX operator `op` to the graph."""

    def method(self: Result, other: Any) -> Result:
        result: Result = self._builder._add(op, *((other, self) if reflected else (self, other)))
        return result

    return method


@dataclass(frozen=True, eq=False)
class Result:
    """A value in a graph that is being built."""

    _builder: GraphBuilder
    name: str

    __array_ufunc__ = None  # So that NumPy leaves `array + result` to this class.

    @property
    def dtype(self) -> DType | None:
        """The element type, or None if it cannot be inferred without feeds."""
        return self._builder._inference.dtype(self.name)

    @property
    def shape(self) -> tuple[int | str | None, ...] | None:
        """The inferred shape, or None if even the rank is unknown. A free axis is its name, or None."""
        return self._builder._inference.type_of(self.name).shape

    __add__, __radd__ = _arithmetic("Add"), _arithmetic("Add", reflected=True)
    __sub__, __rsub__ = _arithmetic("Sub"), _arithmetic("Sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("Mul"), _arithmetic("Mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", reflected=True)
    __pow__, __rpow__ = _arithmetic("Pow"), _arithmetic("Pow", reflected=True)
    __matmul__, __rmatmul__ = _arithmetic("MatMul"), _arithmetic("MatMul", reflected=True)
    __lt__, __le__ = _arithmetic("Less"), _arithmetic("LessOrEqual")
    __gt__, __ge__ = _arithmetic("Greater"), _arithmetic("GreaterOrEqual")
    __and__, __or__ = _arithmetic("And"), _arithmetic("Or")

    def __eq__(self, other: object) -> Any:
        return self._builder._add("Equal", self, other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Any:
        return self._builder._add("Neg", self)

    def __abs__(self) -> Any:
        return self._builder._add("Abs", self)

    def __invert__(self) -> Any:
        return self._builder._add("Not", self)

    def __bool__(self) -> bool:
        raise GraphError(f"{self.name!r} has no contents until the graph runs. Choose between values with Where.")

    def __getitem__(self, index: object) -> NoReturn:
        raise GraphError(
            f"{self.name!r} cannot be indexed or unpacked. For a part of it, use Slice or Gather. For a layer's other "
            "results, say how many you want, as in outputs=2."
        )

    def __repr__(self) -> str:
        return f"<{self.name!r} {self.dtype} {self.shape}>"


class GraphBuilder:
    """Builds a `Graph` in Python. Every operator is a method under its ONNX name: `b.Softmax(x, axis=-1)`.

    Arrays and numbers become constants, of the type of the values beside them. `name=` names the layer and its result.
    `outputs=` asks for that many results, as a tuple. `domain=` chooses between operators of one name.
    """

    def __init__(self) -> None:
        self._layers: list[Layer] = []
        self._inference = Inference()
        self._names: set[str] = set()
        self._numbers = count(1)

    def input(self, name: str, dtype: DTypeLike, shape: Iterable[int | str | None] | None) -> Result:
        """Declares an input. An axis given as a name or None is free (dynamic), and takes its size from the feeds."""
        attributes = checked_attributes(name, "Input", {"dtype": dtype, "shape": shape})
        return self._append(Layer(self._unused(name), "Input", (), (name,), attributes))[0]

    def constant(self, value: ArrayLike, name: str | None = None) -> Result:
        """Adds an array as a constant, which is stored once however many layers use it."""
        name = self._unused(name) if name else self._fresh("Constant")
        return self._append(
            Layer(name, "Constant", (), (name,), checked_attributes(name, "Constant", {"value": value}))
        )[0]

    def call(self, graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Result]:
        """Adds the layers of another graph, and gives its outputs. Its weights are shared, not copied."""
        if not isinstance(graph, Graph) or not isinstance(inputs, Mapping):
            raise GraphError("call takes a lahar.Graph, and a dict from the name of each of its inputs to a value")
        if inputs.keys() != graph.inputs.keys():
            raise GraphError(f"the graph's inputs are {list(graph.inputs)}, but the call gives {list(inputs)}")
        given = {}
        for name, (dtype, shape) in graph.inputs.items():
            value = self._operand(inputs[name], dtype)
            pairs = zip(value.shape or (), shape or (), strict=False)
            if (
                (value.dtype is not None and value.dtype != dtype)
                or (value.shape is not None and shape is not None and len(value.shape) != len(shape))
                or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
            ):
                raise GraphError(f"the called graph's input {name!r} must be {dtype} {shape}, but is {value}")
            given[name] = value.name
        prefix = self._fresh("call")

        def rename(name: str) -> str:
            return given.get(name, f"{prefix}/{name}")

        for layer in needed_layers(graph):
            if not layer.is_a("Input"):
                self._append(replace(renamed(layer, rename), name=f"{prefix}/{layer.name}"))
        return {name: Result(self, rename(name)) for name in graph.outputs}

    def kernel(
        self,
        spirv: bytes | str | os.PathLike[str],
        *,
        inputs: Sequence[Any],
        outputs: Sequence[tuple[DTypeLike, Numbers]],
        groups: Numbers,
        constants: Numbers = (),
        name: str | None = None,
    ) -> tuple[Result, ...]:
        """Adds a compute shader of your own as a layer, and gives its outputs.

        Its inputs, and then its outputs, are row-major storage buffers at set 0, bindings 0, 1 and so on. `constants`
        are its 32-bit push constants. Those, `groups` and each output's shape are a list of numbers and of the names of
        free axes, or a function from the inputs' shapes to such a list.
        """
        name = self._unused(name) if name else self._fresh("Kernel")
        try:
            if not isinstance(inputs, list | tuple):
                raise GraphError(f"inputs must be a list, but is a {type(inputs).__name__}")
            operands = [self._operand(x, None) for x in inputs]
            attributes = kernel_attributes(spirv, [x.shape for x in operands], outputs, groups, constants)
        except GraphError as error:
            raise GraphError(f"layer {name!r} (Kernel): {error}") from error.__cause__
        results = tuple(f"{name}:{number}" for number in range(len(outputs)))
        return self._append(Layer(name, "Kernel", tuple(x.name for x in operands), results, attributes, "lahar", 1))

    def build(self, outputs: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> Graph:
        """Returns a graph of every input and the layers that `outputs` need. The builder stays usable."""
        if not isinstance(outputs, Mapping) or not outputs:
            raise GraphError("build takes a dict from the name of each output to its value")
        values = {name: self._operand(value, None).name for name, value in outputs.items()}
        ends = [
            Layer(self._unused(name), "Identity", (value,), (name,)) for name, value in values.items() if name != value
        ]
        types = {name: self._inference.type_of(value) for name, value in values.items()}
        needed = set(needed_layers(Graph([*self._layers, *ends], types)))
        return Graph([x for x in (*self._layers, *ends) if x in needed or x.is_a("Input")], types, metadata)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[:1].isupper():
            raise AttributeError(f"a GraphBuilder has no attribute {op!r}{_suggestion(op)}")
        return self._constant_layer if op == "Constant" else partial(self._add, op)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(op for _, op in OPERATORS)]

    def _constant_layer(self, value: Any = None, name: str | None = None, **typed: Any) -> Result:
        """ONNX's Constant also takes its value under a name that says the type."""
        types = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
        if len(typed) + (value is not None) != 1 or not typed.keys() <= types.keys():
            raise GraphError(f"Constant takes one of {['value', *types]}")
        for key, given in typed.items():
            value = _as_constant(given, np.dtype(types[key]))
        return self.constant(value, name)

    def _add(
        self, op: str, /, *inputs: Any, name: str | None = None, outputs: int | None = None, **attributes: Any
    ) -> Any:
        """Adds one operator's layer. Its inputs may come by position or by name, and plain data becomes constants."""
        domains = [attributes.pop("domain")] if "domain" in attributes else _OPSETS
        if (domain := next((domain for domain in domains if (domain, op) in OPERATORS), None)) is None:
            raise UnsupportedError(f"the operator {op} is not supported{_suggestion(op)}")
        name = self._unused(name) if name else self._fresh(op)
        parameters = OPERATORS[domain, op][0].signature.parameters.values()
        input_names = [
            parameter.name for parameter in parameters if parameter.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
        ]
        operands = [*inputs, *(attributes.pop(input_name, None) for input_name in input_names[len(inputs) :])]
        while operands and operands[-1] is None:
            operands.pop()
        is_independent = [input_name in _INDEPENDENTLY_TYPED for input_name in input_names] + [False] * len(operands)
        if op == "Split" and outputs is None:
            outputs = (
                len(operands[1])
                if operands[1:] and isinstance(operands[1], Sequence | np.ndarray)
                else attributes.get("num_outputs")
            )

        # Constants take the dtype of the first data input that is a value of the graph.
        data = (x for x, independent in zip(operands, is_independent, strict=False) if not independent)
        like = next((x for x in data if isinstance(x, Result)), None)
        try:
            names = [
                "" if x is None else self._operand_like(x, None if independent else like).name
                for x, independent in zip(operands, is_independent, strict=False)
            ]
        except GraphError as error:
            raise GraphError(f"layer {name!r} ({op}): {error}") from None
        if outputs is not None and not (isinstance(outputs, int) and outputs > 0):
            raise GraphError(f"layer {name!r} ({op}): `outputs` must be a whole number from 1 up, but is {outputs!r}")
        results = (name,) if outputs is None else tuple(f"{name}:{number}" for number in range(outputs))
        made = self._append(
            Layer(name, op, tuple(names), results, checked_attributes(name, op, attributes), domain, _OPSETS[domain])
        )
        return made[0] if outputs is None else made

    def _operand_like(self, operand: Any, like: Result | None) -> Result:
        """Makes an operand with the dtype of `like`. If that is not known yet, a CastLike layer applies it later."""
        if like is not None and like.dtype is None and isinstance(operand, int | float | list | tuple):
            value: Result = self._add(
                "CastLike",
                self._operand(operand, np.dtype(np.float64) if np.asarray(operand).dtype.kind == "f" else None),
                like,
            )
            return value
        return self._operand(operand, like.dtype if like is not None else None)

    def _operand(self, operand: Any, dtype: DType | None) -> Result:
        if not isinstance(operand, Result):
            return self.constant(_as_constant(operand, dtype))
        if operand._builder is not self:
            raise GraphError(f"{operand.name!r} belongs to another builder. Build that graph and `call` it.")
        return operand

    def _append(self, layer: Layer) -> tuple[Result, ...]:
        self._inference.add(layer)
        self._layers.append(layer)
        self._names.update((layer.name, *layer.outputs))
        return tuple(Result(self, name) for name in layer.outputs)

    def _unused(self, name: str) -> str:
        """Returns a name that the user chose, after checking that it is valid and not taken."""
        if not isinstance(name, str) or not name or name in self._names:
            raise GraphError(f"the name {name!r} is empty, taken, or not text")
        return name

    def _fresh(self, stem: str) -> str:
        """Generates a name that is not taken, such as `Relu_3`."""
        return next(name for number in self._numbers if (name := f"{stem}_{number}") not in self._names)


def assume_type(result: Result, dtype: DType, shape: tuple[int | str, ...]) -> None:
    """Tells a builder the type of a result that it could not infer. As a method, this would be public."""
    result._builder._inference.assume(result.name, dtype, shape)


def subgraph(
    builder: GraphBuilder,
    types: Iterable[tuple[DType, tuple[int | str, ...]]],
    compute: Callable[..., Sequence[Result]],
) -> Graph:
    """Returns the body that `compute` builds from new inputs of these types. It may read the builder's other values.

    The layers that depend on none of those inputs stay in the builder, outside the body.
    """
    first = len(builder._layers)
    inputs = [builder.input(builder._fresh("operand"), *declared) for declared in types]
    outputs = [builder.Identity(x) for x in compute(*inputs)]
    inner, added = {x.name for x in (*inputs, *outputs)}, builder._layers[first:]
    for layer in added:
        inner.update(() if inner.isdisjoint(layer.reads) else layer.outputs)
    builder._layers[first:] = [layer for layer in added if inner.isdisjoint(layer.outputs)]
    layers = [layer for layer in added if not inner.isdisjoint(layer.outputs)]
    return Graph(layers, {x.name: builder._inference.type_of(x.name) for x in outputs}, nested=True)


def _suggestion(name: str) -> str:
    """Returns the end of a message, which names the operator that is spelt most like `name`, if one is close."""
    operators = {op.lower(): op for _, op in OPERATORS}
    return "".join(f". Did you mean {operators[x]}?" for x in get_close_matches(name.lower(), operators, 1, 0.8))


def _check_numbers(operand: Any) -> None:
    """Raises if plain data holds a value of the graph, or the name or None that stands for a free axis."""
    for x in np.asarray(operand, object).flat:
        if isinstance(x, Result):
            raise GraphError(
                f"a list cannot hold a value of the graph, such as {x.name!r}. Give each value as an argument of its "
                "own, or join them with b.Concat(*values, axis=0)."
            )
        if x is None or isinstance(x, str):
            raise GraphError(
                f"{x!r} is not a number. A free axis has no size until the graph runs, so write -1 or 0 for it in a "
                "Reshape, or compute it with b.Shape."
            )


def _as_constant(operand: Any, dtype: DType | None) -> Array:
    """Converts an operand to an array, and casts it to `dtype` where that is safe.

    Floats and Python's integers take a float dtype, and integers take any other dtype that holds them exactly.
    Anything else keeps its own type, except that Python's floats become float32 and an empty list int64.
    """
    try:
        array = np.asarray(operand)
    except ValueError as error:
        raise GraphError(f"this is not an array: {error}") from None
    typed = isinstance(operand, np.ndarray | np.generic)
    if array.dtype.kind in "OU" and not typed:
        _check_numbers(operand)
    if dtype is not None and array.dtype.kind in "iuf":
        if wide_type(dtype).kind == "f" and (array.dtype.kind == "f" or not typed):
            return array.astype(dtype, copy=False)
        if wide_type(dtype).kind != "f" and array.dtype.kind != "f" and (array.astype(dtype) == array).all():
            return array.astype(dtype, copy=False)
    return array if typed or array.dtype.kind != "f" else array.astype(np.float32 if array.size else np.int64)
