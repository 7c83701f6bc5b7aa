"""What the names, attributes and opsets inside a local function mean at one call of it."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from lahar.graphs.errors import FormatError, GraphError
from lahar.graphs.formats.onnx_parsing import text

MOST_LAYERS = 1_000_000
"""Local functions that call one another can stand for far more layers than the file has."""

DEEPEST_CALL = 32

FunctionKey = tuple[str, str, str]
"""A domain, a name and an overload."""

Functions = dict[FunctionKey, onnx.FunctionProto]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(opset.domain): opset.version for opset in owner.opset_import}


def callee(node: onnx.NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


@dataclass(frozen=True)
class Scope:
    """The main graph, or one inlined call."""

    opsets: Mapping[str, int]
    prefix: str = ""
    """It is put before the function's own names, to keep them apart from those of other calls."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """The caller's name for each of the function's inputs and outputs."""
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def name(self, name: str) -> str:
        return self.arguments.get(name, name and self.prefix + text(name))

    def inside(self, graph: onnx.GraphProto) -> "Scope":
        """A subgraph's own values hide the function's arguments of the same name."""
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own |= {name for node in graph.node for name in node.output}
        if hidden := own & self.arguments.keys():
            return replace(self, arguments={**self.arguments, **{n: f"{self.prefix}inner/{text(n)}" for n in hidden}})
        return self

    def call(self, node: onnx.NodeProto, function: onnx.FunctionProto, number: int) -> "Scope":
        """The scope of the body, before it has its attributes. An input that is left out is left out inside too.

        Where the function and the model import different opsets, the model's counts, as in onnxruntime.
        """
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise GraphError(f"function {function.name!r} is called with more inputs or outputs than it has")
        arguments = dict(zip(function.output, map(self.name, node.output), strict=False))
        arguments = {formal: actual for formal, actual in arguments.items() if actual}
        arguments |= dict.fromkeys(function.input, "")
        arguments |= zip(function.input, map(self.name, node.input), strict=False)
        return Scope({**opsets_of(function), **self.opsets}, f"{text(function.name)}@{number}/", arguments)


def local_functions(model: onnx.ModelProto, replaced: Container[str]) -> Functions:
    """All but those named like one of `replaced` or an operator of ONNX's. Raises if inlining would pass the limits."""
    opset = opsets_of(model).get("", 0)
    functions = {
        (domain_of(f.domain), f.name, f.overload): f
        for f in model.functions
        if domain_of(f.domain) or not onnx.defs.has(text(f.name), opset)
        if f"{domain_of(f.domain)}.{text(f.name)}".removeprefix(".") not in replaced
    }
    sizes: dict[FunctionKey, int] = {}

    def subgraphs(attributes: Iterable[onnx.AttributeProto], depth: int) -> int:
        return sum(size(entry.g.node, depth + 1) for entry in attributes if entry.HasField("g"))

    def size(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > DEEPEST_CALL:
            raise FormatError(f"its functions and subgraphs nest more than {DEEPEST_CALL} deep")
        total = 0
        for node in nodes:
            if (key := callee(node)) in functions and key not in sizes:
                function = functions[key]
                sizes[key] = max(size(function.node, depth + 1) + subgraphs(function.attribute_proto, depth), 1)
            total += sizes.get(key, 1) + subgraphs(node.attribute, depth)
        return total

    if functions and size(model.graph.node, 0) > MOST_LAYERS:
        raise FormatError(f"its functions expand to more than {MOST_LAYERS:,} layers")
    return functions
