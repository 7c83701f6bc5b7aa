"""Runs a graph's operators on traced values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from networkx.utils import UnionFind

from lahar.graphs.errors import GraphError, InputError, LaharError
from lahar.graphs.facts import fold_sizes, gathering_facts
from lahar.graphs.graph import Graph, Layer
from lahar.graphs.operators import call
from lahar.graphs.primitives import Array, Input, SizeData
from lahar.graphs.sizes import Guard, Sizes, Symbol, recording_guards
from lahar.graphs.values import Value, constant, make, within_layer

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Trace:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    checks: tuple[tuple[Value, str], ...]
    guards: frozenset[Guard]
    pinned: dict[str, bytes]

    def bind(self, shapes: Shapes, feeds: Mapping[str, Array]) -> Sizes | None:
        """The sizes for other feeds, or None if this trace does not hold for them."""
        values: dict[Symbol, int] = {}
        for name, value in self.inputs.items():
            if len(shapes[name]) != value.rank:
                return None
            for size, actual in zip(value.shape, shapes[name], strict=True):
                if (size if isinstance(size, int) else values.setdefault(size.symbol, actual)) != actual:
                    return None
        if any(name not in feeds or feeds[name].tobytes() != contents for name, contents in self.pinned.items()):
            return None
        sizes = Sizes(values)
        return sizes if all(guard.passes(sizes) for guard in self.guards) else None


def trace(graph: Graph, shapes: Shapes, feeds: Mapping[str, Array]) -> Trace:
    """Each free axis starts with a symbol of its own, since files give one name to unlike axes.

    Where the operators then demand that two be equal, the graph is traced again with one symbol for both.
    """
    free = {
        (name, axis): Symbol(f"n{number}_{axis}", value=size)
        for number, (name, declared) in enumerate(graph.inputs.items())
        for axis, size in enumerate(shapes[name])
        if declared.shape is None or not isinstance(declared.shape[axis], int)
    }
    traced = _trace_once(graph, shapes, feeds, free)
    equals = UnionFind(free.values())
    for guard in traced.guards:
        match sorted(guard.size.terms.items(), key=lambda term: term[1]):
            case [((Symbol() as a,), -1), ((Symbol() as b,), 1)] if guard.exact and guard.answer:
                equals.union(a, b)
    merged = {symbol: min(group) for group in equals.to_sets() for symbol in group}
    if len(set(merged.values())) == len(free):
        return traced
    return _trace_once(graph, shapes, feeds, {place: merged[symbol] for place, symbol in free.items()})


def _trace_once(graph: Graph, shapes: Shapes, feeds: Mapping[str, Array], free: dict[tuple[str, int], Symbol]) -> Trace:
    with recording_guards() as guards, gathering_facts(feeds) as facts:
        inputs = {}
        for name, declared in graph.inputs.items():
            shape = [free[name, axis].size if (name, axis) in free else n for axis, n in enumerate(shapes[name])]
            with within_layer(name):
                inputs[name] = make(Input(name), (), shape, declared.dtype)
        values = dict(inputs)
        for layer in graph._needed(graph.outputs):
            if not layer.is_a("Input"):
                assumed = len(guards)
                try:
                    results = trace_layer(layer, [values[name] if name else None for name in layer.inputs])
                except GraphError as error:
                    if len(guards) == assumed and not facts.pinned:
                        raise
                    # The layer looked at something that the feeds decide, so other feeds may well suit it.
                    fed = ", ".join(f"{name!r} {shape}" for name, shape in shapes.items())
                    raise InputError(f"the inputs {fed} do not suit {error}") from None
                values.update(zip(layer.outputs, results, strict=False))
    outputs = {name: values[name] for name in graph.outputs}
    return Trace(inputs, outputs, tuple(facts.checks), frozenset(guards), facts.pinned)


def trace_layer(layer: Layer, inputs: Sequence[Value | None]) -> list[Value]:
    with within_layer(layer.name):
        if layer.is_a("Constant"):
            return [constant(layer.attributes["value"], name=layer.outputs[0])]
        try:
            results = call(layer, inputs)
        except LaharError as error:
            raise type(error)(f"{layer}: {error}") from error.__cause__
        if all(x is None or x.folded or isinstance(x.primitive, SizeData) for x in inputs):
            return [fold_sizes(result) for result in results]
        return results
