"""Runs a stage's operators on traced values, for as far as sizes can be told without running anything."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from networkx.utils import UnionFind

from lahar.graphs import subgraphs
from lahar.graphs.errors import GraphError, InputError, LaharError
from lahar.graphs.facts import Facts, NeedsData, NeedsHost, fold_sizes, gathering_facts, known
from lahar.graphs.graph import Layer, TensorType
from lahar.graphs.operators import call
from lahar.graphs.primitives import (
    Array,
    Concat,
    Copy,
    DType,
    Gather,
    Input,
    Map,
    Pad,
    Reshape,
    SizeData,
    Softmax,
    View,
)
from lahar.graphs.sizes import Guard, Size, Sizes, Symbol, recording_guards
from lahar.graphs.stages import Cut, Stage
from lahar.graphs.target import HOST, Target
from lahar.graphs.values import Value, ancestry, constant, evaluate, make, size_data, within_layer

Shapes = Mapping[str, tuple[int, ...]]

_MOVING = View | Reshape | Copy | Concat | Pad | Gather
_ONLY_IN_32_BITS = {
    Map(name) for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "power", "sin", "cos", "atan")
}


@dataclass(frozen=True, eq=False)
class Trace:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    checks: tuple[tuple[Value, str], ...]
    guards: frozenset[Guard]
    pinned: dict[str, bytes]
    random: Value | None
    """An input of two words, which each run must make different."""
    cut: Cut | None

    def bind(self, shapes: Shapes, feeds: Mapping[str, Array]) -> Sizes | None:
        """The sizes for other feeds, or None if this trace does not hold for them."""
        values: dict[Symbol, int] = {}
        for name, value in self.inputs.items():
            if len(shapes[name]) != value.rank:
                return None
            for size, actual in zip(value.shape, shapes[name], strict=True):
                if not isinstance(size, int) and _may_be_free(actual):
                    size = values.setdefault(size.symbol, actual)
                if size != actual:
                    return None
        if any(name not in feeds or feeds[name].tobytes() != contents for name, contents in self.pinned.items()):
            return None
        sizes = Sizes(values)
        return sizes if all(guard.passes(sizes) for guard in self.guards) else None


def _may_be_free(size: int) -> bool:
    return 0 <= size < 1 << 31


def trace(
    stage: Stage, shapes: Shapes, feeds: Mapping[str, Array], dtypes: Mapping[str, DType] = {}, target: Target = HOST
) -> Trace:
    """Each free axis starts with a symbol of its own, since files give one name to unlike axes.

    Where the operators then demand that two be equal, or that one have a fixed size, the stage is traced again so.
    """
    free = {
        (name, axis): Symbol(f"n{number}_{axis}", value=size)
        for number, (name, declared) in enumerate(stage.inputs.items())
        for axis, size in enumerate(shapes[name])
        if (declared.shape is None or not isinstance(declared.shape[axis], int)) and _may_be_free(size)
    }

    def attempt(free: dict[tuple[str, int], Symbol]) -> Trace:
        inputs = {}
        for name, (dtype, _) in stage.inputs.items():
            shape: list[Size] = [free[name, i].size if (name, i) in free else n for i, n in enumerate(shapes[name])]
            with within_layer(name):
                inputs[name] = make(Input(name), (), shape, dtypes[name] if dtype is None else dtype)
        with recording_guards() as guards, gathering_facts(feeds) as facts:
            outputs, cut = _Tracer(stage, inputs, facts, guards, target, shapes).run()
        return Trace(inputs, outputs, tuple(facts.checks), frozenset(guards), facts.pinned, facts.random, cut)

    traced, equals, fixed = attempt(free), UnionFind(free.values()), []
    for guard in traced.guards:
        match sorted(guard.size.terms.items(), key=lambda term: (not term[0], term[1])):
            case [((Symbol() as a,), -1), ((Symbol() as b,), 1)] if guard.exact and guard.answer:
                equals.union(a, b)
            case [((Symbol() as a,), _), ((), _)] if guard.exact and guard.answer:
                fixed.append(a)
    merged = {symbol: min(group) for group in equals.to_sets() if group.isdisjoint(fixed) for symbol in group}
    if len(set(merged.values())) == len(free):
        return traced
    return attempt({place: merged[symbol] for place, symbol in free.items() if symbol in merged})


class _Tracer:
    def __init__(
        self, stage: Stage, inputs: dict[str, Value], facts: Facts, guards: list[Guard], target: Target, shapes: Shapes
    ) -> None:
        self._stage, self._facts, self._guards, self._target, self._shapes = stage, facts, guards, target, shapes
        self._layers = deque(stage.layers)
        self._values = facts.values
        self._values.update(stage.constants | inputs)
        for name, shape in stage.measures.items():
            self._values[name] = size_data(inputs[name].shape, shape, inputs[name].dtype)

    def run(self) -> tuple[dict[str, Value], Cut | None]:
        while self._layers:
            layer, assumed, checks = self._layers.popleft(), len(self._guards), len(self._facts.checks)
            self._facts.begin(layer.name)
            try:
                if layer.is_a("Loop"):
                    return self._cut_around(layer, subgraphs.loop_body(layer, self._values))
                self._trace(layer)
            except NeedsData as need:
                return self._cut_before(layer, need)
            except NeedsHost:
                del self._facts.checks[checks:]
                return self._cut_around(layer, None)
            except LaharError as error:
                # If the layer looked at something that the feeds decide, other feeds may well suit it.
                if isinstance(error, GraphError) and (len(self._guards) > assumed or self._facts.pinned):
                    fed = ", ".join(f"{name!r} {shape}" for name, shape in list(self._shapes.items())[:8])
                    raise InputError(f"the inputs {fed} do not suit {layer}: {error}") from None
                raise type(error)(f"{layer}: {error}") from error.__cause__
        return {name: self._values[name] for name in self._stage.outputs}, None

    def _trace(self, layer: Layer) -> None:
        inputs = [self._values[name] if name else None for name in layer.inputs]
        if layer.is_a("If") and len(inputs) == 1 and inputs[0] and inputs[0].count == 1:
            self._layers.extendleft(reversed(subgraphs.branch(layer, bool(known(inputs[0]).item()))))
        elif layer.is_a("Scan"):
            self._layers.extendleft(reversed(subgraphs.scan_as_loop(layer, lambda name: self._values[name].rank)))
        else:
            results = {name: x for name, x in zip(layer.outputs, trace_layer(layer, inputs), strict=False) if name}
            if not self._device_computes(list(results.values()), set(filter(None, inputs))):
                raise NeedsHost
            self._values.update(results)

    def _device_computes(self, results: list[Value], inputs: set[Value]) -> bool:
        """Any device can move float64. Some cannot compute in it, and none has its transcendental functions."""
        if self._target.family == "host":
            return True
        for value in ancestry(results, lambda value: value.folded or value in inputs):
            if value.folded or value in inputs or isinstance(value.primitive, _MOVING):
                continue
            transcendental = value.primitive in _ONLY_IN_32_BITS or isinstance(value.primitive, Softmax)
            lacking = transcendental or "float64" not in self._target.widths
            if lacking and any(x.dtype == np.float64 for x in (value, *value.inputs)):
                return False
        return True

    def _cut_before(self, layer: Layer, need: NeedsData) -> tuple[dict[str, Value], Cut]:
        self._layers.appendleft(layer)
        earlier = {name: value for name, value in self._values.items() if name.startswith(f"{layer.name}#")}
        carried = self._still_needed() | earlier | need.values
        rest, (name, deciding) = Stage.continuing(self._layers, self._stage.outputs, carried), need.deciding
        if deciding.dtype.kind in "iu":
            rest.inputs[name], rest.measures[name] = TensorType(deciding.dtype, None), deciding.shape
        return self._cut(rest, carried, [name])

    def _cut_around(self, layer: Layer, body: Stage | None) -> tuple[dict[str, Value], Cut]:
        carried, read = self._still_needed(), {name: self._values[name] for name in layer.reads}
        rest = Stage.continuing(self._layers, self._stage.outputs, carried)
        rest.inputs.update(dict.fromkeys(filter(None, layer.outputs), subgraphs.UNKNOWN))
        outputs, cut = self._cut(rest, carried | read, layer.inputs[:2] if body else layer.inputs)
        return outputs, replace(cut, layer=layer, body=body, constants={n: x for n, x in read.items() if x.folded})

    def _still_needed(self) -> dict[str, Value]:
        names = [*(name for layer in self._layers for name in layer.reads), *self._stage.outputs]
        return {name: self._values[name] for name in names if name in self._values}

    def _cut(self, rest: Stage, carried: dict[str, Value], read_back: Sequence[str]) -> tuple[dict[str, Value], Cut]:
        passed = {name: x.primitive.name for name, x in carried.items() if isinstance(x.primitive, Input)}
        measured = {name: x for name, x in carried.items() if isinstance(x.primitive, SizeData) and not x.folded}
        outputs = {n: x for n, x in carried.items() if not (x.folded or n in passed or n in measured)}
        return outputs, Cut(rest, passed, measured, frozenset(read_back))


def trace_layer(layer: Layer, inputs: Sequence[Value | None]) -> list[Value]:
    with within_layer(layer.name):
        if layer.is_a("Constant"):
            return [constant(layer.attributes["value"], name=layer.outputs[0])]
        results = call(layer, inputs)
        if all(x is None or x.folded or isinstance(x.primitive, SizeData) for x in inputs):
            return [fold_sizes(result) for result in results]
        return results


def evaluate_layer(layer: Layer, inputs: Sequence[Array | None], random: Array) -> list[Array]:
    """Computes one layer on the host, by folding it."""
    with recording_guards(), gathering_facts({}) as facts:
        facts.random = constant(random)
        try:
            results = trace_layer(layer, [None if array is None else constant(array) for array in inputs])
        except LaharError as error:
            raise (InputError if isinstance(error, GraphError) else type(error))(f"{layer}: {error}") from None
        return [evaluate(result).copy() for result in results]
