"""Control flow. A function that is an operator's argument arrives as a `Graph`, which takes its operands in order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lahar.graphs.formats.aten.builder import AtenBuilder
from lahar.graphs.formats.aten.registry import lowers
from lahar.graphs.ir.layers import TensorType, layers_of
from lahar.graphs.model.builder import GraphBuilder, Result
from lahar.graphs.model.graph import Graph
from lahar.graphs.tracing.subgraphs import renamed

higher_order = torch.ops.higher_order


def _call(b: GraphBuilder, function: Graph, operands: Sequence[Result]) -> list[Result]:
    return list(b.call(function, dict(zip(function.inputs, operands, strict=True))).values())


def _body(
    b: AtenBuilder,
    label: str,
    types: Sequence[Any],
    captured: Sequence[Any],
    compute: Callable[[GraphBuilder, list[Result]], Sequence[Result]],
) -> Graph:
    """A subgraph, which `compute` builds from operands of some types. The last of those are `captured` from outside."""
    inner = GraphBuilder()
    operands = [inner.input(f"operand{number}", *declared) for number, declared in enumerate(types)]
    graph = inner.build({f"result{number}": x for number, x in enumerate(compute(inner, operands))})
    outside = {x.name: b.scalar(given).name for x, given in zip(operands[::-1], captured[::-1], strict=False)}

    def rename(name: str) -> str:
        return outside.get(name, f"{b.node.name}/{label}/{name}")

    layers = [replace(renamed(x, rename), name=rename(x.name)) for x in layers_of(graph) if x.name not in outside]
    return Graph(layers, {rename(name): declared for name, declared in graph.outputs.items()}, nested=True)


def _as_body(b: AtenBuilder, label: str, function: Graph, captured: Sequence[Any]) -> Graph:
    return _body(b, label, list(function.inputs.values()), captured, lambda inner, x: _call(inner, function, x))


@lowers(higher_order.cond)
def cond(b: AtenBuilder, condition: Any, if_true: Graph, if_false: Graph, operands: Sequence[Any]) -> Any:
    branches = {"then_branch": if_true, "else_branch": if_false}
    bodies = {label: _as_body(b, label, function, operands) for label, function in branches.items()}
    return b.If(b.cast(condition, bool), outputs=len(if_true.outputs), **bodies)


@lowers(higher_order.while_loop)
def while_loop(b: AtenBuilder, goes_on: Graph, step: Graph, carried: Sequence[Any], captured: Sequence[Any]) -> Any:
    def iteration(inner: GraphBuilder, operands: list[Result]) -> list[Result]:
        results = _call(inner, step, operands[2:])
        return _call(inner, goes_on, results + operands[2 + len(carried) :]) + results

    counters = TensorType(np.dtype(np.int64), ()), TensorType(np.dtype(bool), ())
    body = _body(b, "body", [*counters, *step.inputs.values()], captured, iteration)
    operands = [b.scalar(x) for x in (*carried, *captured)]
    return b.Loop(None, *_call(b, goes_on, operands), *operands[: len(carried)], body=body, outputs=len(carried))


@lowers(higher_order.scan)
def scan(b: AtenBuilder, step: Graph, carried: Sequence[Any], rows: Sequence[Any], captured: Sequence[Any]) -> Any:
    body = _as_body(b, "body", step, captured)
    return b.Scan(*carried, *rows, body=body, num_scan_inputs=len(rows), outputs=len(step.outputs))


@lowers(higher_order.map_impl)
def map_rows(b: AtenBuilder, function: Graph, rows: Sequence[Any], captured: Sequence[Any]) -> Any:
    return scan(b, function, (), rows, captured)


@lowers(higher_order.invoke_subgraph)
def invoke_subgraph(b: AtenBuilder, function: Graph, identifier: str, *operands: Any) -> Any:
    return _call(b, function, [b.scalar(x) for x in operands])
