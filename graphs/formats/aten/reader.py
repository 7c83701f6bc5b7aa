"""Lowers the nodes of a functional ATen graph into a `Graph`, one at a time."""

import operator
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.formats.aten import operators  # noqa: F401, since importing them registers them.
from lahar.graphs.formats.aten.builder import AtenBuilder, Complex, Tensor, declared_shape
from lahar.graphs.formats.aten.data_sizes import measures_data
from lahar.graphs.formats.aten.decompositions import is_random
from lahar.graphs.formats.aten.registry import COMPLEX_LOWERINGS, LOWERINGS
from lahar.graphs.formats.aten.types import (
    SYMBOLIC,
    Number,
    as_array,
    as_pairs,
    check_plain,
    has_complex,
    is_symbolic,
    number_of,
    numpy_dtype,
    symbols_of,
)
from lahar.graphs.ir.layers import needed_layers
from lahar.graphs.ir.storage.immutable import immutable
from lahar.graphs.model.builder import Result, assume_type
from lahar.graphs.model.graph import Graph

_WITH_EFFECTS = torch.ops.higher_order.with_effects
_SCALAR_TYPES = {torch.SymInt: np.int64, torch.SymFloat: np.float64, torch.SymBool: np.bool_, int: np.int64}


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def is_assertion(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_assertion(node.args[0])
    target = node.args[1] if node.target is _WITH_EFFECTS else node.target
    return str(target).startswith(("aten._assert", "aten.sym_constrain_range", "aten._linalg_check_errors"))


class Reader:
    """Builds one graph. Any node whose value it needs, but which it was not asked to lower, becomes an input."""

    def __init__(self, source: torch.fx.Graph) -> None:
        self.builder, self._source = AtenBuilder(self._add_input_for), source
        self.inputs: dict[str, Node] = {}
        self.conditions: dict[str, Result] = {}
        """What must be true in each run, by the message of the error if it is not."""
        self._values: dict[Node, Any] = {}

    def lower(self, node: Node) -> None:
        """Adds a node's layers. After an `UnsupportedError`, the reader can go on with other nodes."""
        if node.target is operator.getitem:
            self._values[node] = self.value(node.args[0])[node.args[1]]
        elif not is_number(node) or node.target in LOWERINGS or node.meta.get("unbacked_bindings"):
            try:
                self._values[node] = self._lowered(node)
            except (UnsupportedError, GraphError) as error:
                raise UnsupportedError(f"{node.target}: {error}") from None

    def value(self, node: Node) -> Any:
        """A `Tensor`, a `Complex`, a `Number`, a list of those, or the `Graph` of a branch or a loop's body."""
        if is_number(node):
            return number_of(node.meta["val"])
        if node not in self._values and node.op == "get_attr":
            found = operator.attrgetter(node.target)(node.graph.owning_module)
            found = _read_function(found.graph) if isinstance(found, torch.fx.GraphModule) else found
            self._values[node] = self.add_constant(node, found) if isinstance(found, torch.Tensor) else found
        if node not in self._values:
            self.add_input(node, node.name)
        return self._values[node]

    def add_input(self, node: Node, name: str) -> Result:
        """Makes a node, which is a tensor or a symbol, an input of the graph."""
        fake = node.meta.get("val")
        if type(fake) in _SCALAR_TYPES:
            result = self.builder.input(name, _SCALAR_TYPES[type(fake)], ())
            self.builder.define(number_of(fake), result)
        elif isinstance(fake, torch.Tensor):
            check_plain(fake)
            shape = (*_declared_shape_of(fake), 2) if fake.is_complex() else _declared_shape_of(fake)
            result = self.builder.input(name, numpy_dtype(fake.dtype.to_real()), shape)
            self._values[node] = self._as_operand(result, fake)
        else:
            raise UnsupportedError(f"it takes a {type(fake).__name__}")
        self.inputs[name] = node
        return result

    def add_constant(self, node: Node, tensor: torch.Tensor, name: str | None = None) -> Tensor | Complex:
        """Gives a node a copy of a tensor as its value."""
        check_plain(tensor)
        with unset_fake_temporarily():
            array = immutable(as_array(as_pairs(tensor) if tensor.is_complex() else tensor))
        result = self._values[node] = self._as_operand(self.builder.constant(array, name), tensor)
        return result

    def result(self, x: Node | Number) -> Result:
        """The graph's value for a node or a number."""
        value = map_arg(x, self.value)
        return self.builder.pairs(value) if isinstance(value, Complex) else self.builder.scalar(value)

    def require(self, node: Node) -> None:
        """Adds an assertion to the conditions, for a graph that runs without PyTorch."""
        target, *arguments = node.args[1:] if node.target is _WITH_EFFECTS else (node.target, *node.args)
        if str(target).startswith("aten._linalg_check_errors"):
            message = f"{arguments[1]}: a matrix is singular, or not positive-definite"
            self.conditions[f"{message} ({node.name})"] = self.result(arguments[0]) == 0
        elif str(target).startswith(("aten._assert_scalar", "aten._assert_async")):
            message = "".join(arguments[1:]) or "an assertion fails"
            self.conditions[f"{message} ({node.name})"] = self.builder.cast(self.result(arguments[0]), bool)

    def is_assumed(self, node: Node, number: Any) -> bool:
        """Whether PyTorch has replaced a number or size that a node finds in its data with a constant or a known size.

        After `torch.arange(n) + x`, for example, it takes n to be the length of x. Its own assertion then compares
        that length with itself and cannot fail, so the reader adds a condition on the real number.
        """
        if not (isinstance(number, int | torch.SymInt | torch.SymBool) and measures_data(node)):
            return False
        return all(self._origins[symbol] is not node for symbol in symbols_of(number))

    def build(self, outputs: Mapping[str, Node | Number]) -> Graph:
        """Returns a graph of some nodes, by name, with only the inputs that they need."""
        graph = self.build_with_all_inputs(outputs)
        return Graph(needed_layers(graph), graph.outputs)

    def build_with_all_inputs(self, outputs: Mapping[str, Node | Number]) -> Graph:
        """Returns a graph that keeps its unused inputs. A run of it fails unless all the conditions are true."""
        results = {name: self.result(node) for name, node in outputs.items()}
        for first in list(results)[:1]:
            for message, condition in self.conditions.items():
                results[first] = self.builder.Assert(results[first], condition, message=message)
        return self.builder.build(results)

    @cached_property
    def _origins(self) -> dict[sympy.Symbol, Node]:
        """For each symbol, the first node that has it in its value or its shape."""
        return {
            symbol: node
            for node in reversed(self._source.nodes)
            for fake in tree_leaves(node.meta.get("val"))
            for number in getattr(fake, "shape", [fake])
            for symbol in symbols_of(number)
        }

    def _require_as_assumed(self, found: Result, assumed: Any) -> None:
        expression, name = number_of(assumed), self.builder.node.name
        message = f"PyTorch assumes that a number which depends on the data is {expression} ({name})"
        self.conditions[message] = self.builder.cast(found, np.int64) == self.builder.cast(expression, np.int64)

    def _lowered(self, node: Node) -> Any:
        fakes = node.meta.get("val")
        is_complex = has_complex((fakes, map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))))
        lowerings = COMPLEX_LOWERINGS if is_complex else LOWERINGS
        if not (lowering := lowerings.get(node.target) or lowerings.get(str(node.target))):
            raise UnsupportedError("Lahar lacks this operator" + " for complex numbers" * is_complex)
        if isinstance(fakes, torch.Tensor):
            check_plain(fakes)
        arguments, keywords = map_arg((node.args, node.kwargs), self.value)
        self.builder.node = node
        results = lowering(self.builder, *arguments, **keywords)
        viewed = arguments[0] if getattr(node.target, "is_view", False) and not is_complex else None
        if not isinstance(fakes, list | tuple):
            return self._conformed(results, fakes, viewed)
        pairs = enumerate(zip(results, fakes, strict=True))
        return [self._conformed(*pair, viewed) if self.builder.is_used(place) else None for place, pair in pairs]

    def _conformed(self, result: Result | Complex | None, fake: Any, viewed: Tensor | None) -> Any:
        """Gives a result the type that PyTorch says it has, and refuses one of another shape."""
        if fake is None:
            return None
        if result is None:
            raise UnsupportedError("one of its results cannot be computed")
        if isinstance(result, Complex):
            return Complex(self._conformed(result.real, fake, viewed), self._conformed(result.imag, fake, viewed))
        if not isinstance(fake, torch.Tensor):
            if self.is_assumed(self.builder.node, fake):
                self._require_as_assumed(result, fake)
            elif is_symbolic(number_of(fake)):
                self.builder.define(number_of(fake), self.builder.cast(result, _SCALAR_TYPES[type(fake)]))
            return number_of(fake)
        check_plain(fake)
        dtype, wanted = numpy_dtype(fake.dtype.to_real()), _declared_shape_of(fake)
        result = self.builder.cast(result, dtype)
        if (shape := Result(self.builder, result.name).shape) is None:
            assume_type(result, dtype, wanted)
        elif len(shape) != len(wanted) or any(
            isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(shape, wanted, strict=True)
        ):
            raise UnsupportedError(f"its result would have the shape {shape} and not {wanted}")
        for axis, size in enumerate(fake.shape):
            if self.is_assumed(self.builder.node, size) and not (shape and isinstance(shape[axis], int)):
                self._require_as_assumed(self.builder.Gather(self.builder.Shape(result), axis), size)
        return self._as_tensor(result, fake, viewed)

    def _as_operand(self, result: Result, fake: torch.Tensor) -> Tensor | Complex:
        """Wraps a graph's input or constant for the lowerings. A complex one is split into its parts."""
        if not fake.is_complex():
            return self._as_tensor(result, fake)
        z = self.builder.from_pairs(result)
        return Complex(self._as_tensor(z.real, fake), self._as_tensor(z.imag, fake))

    def _as_tensor(self, result: Result, fake: torch.Tensor, viewed: Tensor | None = None) -> Tensor:
        self.builder.record_sizes(tensor := Tensor(self.builder, result.name, fake, viewed))
        return tensor

    def _add_input_for(self, symbol: sympy.Symbol) -> Result | None:
        """Adds an input that has this symbol: a tensor with such an axis if there is one, or else the number."""
        for node in self._source.find_nodes(op="placeholder"):
            if isinstance(fake := node.meta.get("val"), torch.Tensor) and symbol in map(number_of, fake.shape):
                self.value(node)
                return None
        for node in self._source.nodes:
            if is_number(node) and number_of(node.meta["val"]) == symbol:
                return self.add_input(node, node.name)
        raise UnsupportedError(f"it has the size {symbol}, which no input gives")


def _read_function(source: torch.fx.Graph) -> Graph:
    """Reads a branch or a loop's body. PyTorch cannot step in there to draw random numbers or to check assertions."""
    reader = Reader(source)
    for node in source.nodes:
        if node.op == "placeholder":
            reader.add_input(node, node.name)
        elif is_random(node.target):
            raise UnsupportedError(f"it draws random numbers inside, with {node.target}")
        elif is_assertion(node):
            reader.require(node)
        elif node.op == "call_function":
            reader.lower(node)
    results = tree_leaves(source.output_node().args)
    return reader.build_with_all_inputs({f"result:{number}": result for number, result in enumerate(results)})


def _declared_shape_of(fake: torch.Tensor) -> tuple[int | str, ...]:
    return declared_shape(map(number_of, fake.shape))
