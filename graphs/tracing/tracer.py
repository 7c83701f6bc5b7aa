"""Traces a stage: calls its layers' operators on traced values, until the end or until a layer needs computed data."""

from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError, InputError, LaharError
from lahar.graphs.ir.arrays import copy, fold_barrier
from lahar.graphs.ir.constants import (
    RANDOM,
    NeedsData,
    NeedsHost,
    TraceState,
    first_failed_check,
    fold_sizes,
    known,
    tracing,
)
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.layers import RESERVED, Layer, TensorType, container_of
from lahar.graphs.ir.primitives import Custom, Input, ParameterRead, SizeData
from lahar.graphs.ir.sizes import Guard, Size, Symbol, recording_guards
from lahar.graphs.ir.target import HOST, Target
from lahar.graphs.ir.values import (
    Value,
    check_interrupted,
    constant,
    evaluate,
    make,
    size_data,
    toposort,
    within_layer,
)
from lahar.graphs.operators import call
from lahar.graphs.operators.sequences import Items
from lahar.graphs.tracing import subgraphs
from lahar.graphs.tracing.containers import Containers
from lahar.graphs.tracing.desugaring import DESUGARED
from lahar.graphs.tracing.free_axes import free_axes, merge_equal_symbols
from lahar.graphs.tracing.pooled_state import PooledState
from lahar.graphs.tracing.stacking import stacked
from lahar.graphs.tracing.stages import FAULT, NEXT, Cut, LoopBody, Stage
from lahar.graphs.tracing.traces import RUNS, Trace

F64 = np.dtype(np.float64)

COUNTED = f"/{RESERVED}counted"
"""The suffix, after a mask's name, of the key under which its count of true elements is read back."""


def trace(
    stage: Stage,
    shapes: Shapes,
    feeds: Mapping[str, Array],
    dtypes: Mapping[str, DType] = {},
    target: Target = HOST,
    varying: Container[str] = (),
) -> Trace:
    """Traces a stage for feeds of these shapes.

    If the operators demand that two free axes be equal, or that one have a fixed size, the stage is traced a second
    time with those symbols merged or fixed. The trace may depend on the contents of a `varying` feed only as symbols.
    """
    if stage.stacked:
        return _trace_stacked(stage, shapes, feeds, dtypes, target, varying)

    def attempt(free: Mapping[tuple[str, int], Symbol]) -> Trace:
        with recording_guards() as guards:
            return trace_once(stage, free, shapes, feeds, dtypes, target, guards, varying=varying)

    traced = attempt(free := free_axes(stage, shapes))
    merged = merge_equal_symbols(free.values(), traced.guards)
    if len(set(merged.values())) == len(set(free.values())):
        return traced
    return attempt({place: merged[symbol] for place, symbol in free.items() if symbol in merged})


def _trace_stacked(
    stage: Stage,
    shapes: Shapes,
    feeds: Mapping[str, Array],
    dtypes: Mapping[str, DType],
    target: Target,
    varying: Container[str],
) -> Trace:
    """Traces one run, and vectorizes that trace. The run has the first's feeds, but the largest of the varying ones."""
    run_shapes = {name: shapes[name] if name in stage.size_inputs else shapes[name][1:] for name in stage.tensors}
    run_feeds = {
        name: np.asarray(x.max(0)) if name in varying else x[0, ...]
        for name, x in feeds.items()
        if name not in stage.size_inputs
    }
    one = trace(replace(stage, stacked=False), run_shapes, run_feeds, dtypes, target, varying)
    with recording_guards() as guards:
        several = stacked(one, stage, *shapes[RUNS])
    return replace(several, guards=several.guards.union(guards))


def trace_once(
    stage: Stage,
    free: Mapping[tuple[str, int], Symbol],
    shapes: Shapes,
    feeds: Mapping[str, Array],
    dtypes: Mapping[str, DType],
    target: Target,
    guards: list[Guard],
    *,
    pooled: bool = False,
    varying: Container[str] = (),
) -> Trace:
    """Traces a stage with the symbols in `free`. `guards` is the list that the caller is recording guards in.

    With `pooled`, operators trace as they would for a state in pools, even if the stage has none.
    """
    inputs = {}
    for name, (dtype, _) in stage.tensors.items():
        shape: list[Size] = [free[name, i].size if (name, i) in free else n for i, n in enumerate(shapes[name])]
        with within_layer(name.replace(RESERVED, "")):
            inputs[name] = make(Input(name), (), shape, dtypes[name] if dtype is None else dtype)
    pooled_state = PooledState(stage, inputs)
    with tracing({name: x for name, x in feeds.items() if name not in varying}) as state:
        state.pooled = pooled or bool(stage.carry)
        state.varying = {name: x for name, x in feeds.items() if name in varying}
        tracer = _Tracer(stage, inputs | pooled_state.placeholders, state, guards, target, shapes)
        outputs, cut = tracer.run()
    passed = {} if cut else tracer.on_host(stage.outputs)
    supplied = {} if state.random is None else {RANDOM: state.random}
    traced = Trace(inputs, outputs, tuple(state.checks), frozenset(), state.pinned, supplied, cut)
    traced = replace(traced, passed=passed, symbolic_feeds=state.symbolic_feeds)
    traced = pooled_state.rewrite(traced) if stage.carry else traced
    return replace(traced, guards=frozenset(guards))


class _Tracer:
    """Traces the layers of one stage in order, and cuts the stage where the trace cannot go on.

    There are two kinds of cut:

    - *Before* a layer that needs data. The next stage starts with the same layer, and has that data.
    - *Around* a Loop, or a layer that only the host can compute. The run carries it out between the stages.

    `_layers` always holds the layers that are yet to be traced, so at a cut they become the next stage.
    """

    def __init__(
        self,
        stage: Stage,
        inputs: dict[str, Value],
        state: TraceState,
        guards: list[Guard],
        target: Target,
        shapes: Shapes,
    ) -> None:
        self._stage, self._state, self._guards, self._target, self._shapes = stage, state, guards, target, shapes
        self._layers = deque(stage.layers)
        self._computable: set[Value] = set()
        self._values = state.values
        self._values.update(stage.constants | inputs)
        self._containers = Containers(stage.inputs, self._values)
        for name, shape in stage.size_inputs.items():
            self._values[name] = size_data(inputs[name].shape, shape, inputs[name].dtype)
        self._read_backs = {name: x for name, x in self._values.items() if f"#{RESERVED}" in name}

    def run(self) -> tuple[dict[str, Value], Cut | None]:
        """Returns the stage's outputs and None, or else the tensors that cross a cut and that cut."""
        while self._layers:
            layer, guards_before, checks_before = self._layers.popleft(), len(self._guards), len(self._state.checks)
            check_interrupted.get()()
            self._state.begin(self._read_back_key(layer))
            try:
                if self._runs_between_stages(layer):
                    return self._leave_to_run(layer)
                self._trace(layer)
            except NeedsData as need:
                return self._cut_before(layer, need)
            except ParameterRead:
                del self._state.checks[checks_before:]
                self._layers.appendleft(layer)
                if not self._unfold_parameters(layer.reads):
                    return self._cut_before_reading(layer)
            except NeedsHost:
                del self._state.checks[checks_before:]
                return self._cut_around(layer, None)
            except LaharError as error:
                # If the layer looked at something that the feeds decide, other feeds may well suit it.
                if isinstance(error, GraphError) and (len(self._guards) > guards_before or self._state.has_read_feeds):
                    fed = ", ".join(
                        f"{name!r} {shape}" for name, shape in list(self._shapes.items())[:8] if name[:1] != "#"
                    )
                    raise InputError(f"the inputs {fed} do not suit {layer}: {error}") from None
                raise type(error)(f"{layer}: {error}") from error.__cause__
        return self._finish()

    def _finish(self) -> tuple[dict[str, Value], Cut | None]:
        """Collects the outputs once every layer is traced. A sequence among them must first be built on the host."""
        if constructors := self._containers.constructors(self._stage.outputs):
            return self._cut_around(constructors[0], None)
        outputs = {name: self._values[name] for name in self._stage.outputs if name not in self._containers.on_host}
        if FAULT in self._stage.inputs and self._state.checks:
            outputs[NEXT + FAULT] = first_failed_check(self._values[FAULT])
        return outputs, None

    def on_host(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self._containers.on_host[name] for name in names if name in self._containers.on_host}

    def _trace(self, layer: Layer) -> None:
        """Traces one layer. An If or a desugared layer is instead replaced by the layers that stand for it."""
        containers = self._containers
        inputs = [self._values.get(name, containers.traced.get(name)) for name in layer.inputs]
        if layer.is_a("Constant"):  # Often half of a graph's layers, and none of the work below applies.
            self._values[layer.outputs[0]] = trace_layer(layer, ())[0]
        elif layer.is_a("If") and len(inputs) == 1 and isinstance(inputs[0], Value) and inputs[0].count == 1:
            self._layers.extendleft(reversed(subgraphs.branch(layer, bool(known(inputs[0]).item()))))
        elif layer.op in DESUGARED:
            if layer.is_a("Scan"):
                subgraphs.check_scan(layer, inputs)
            self._layers.extendleft(reversed(DESUGARED[layer.op](layer, inputs)))
        elif layer.is_a("Identity") and self.on_host(layer.inputs):
            containers.on_host[layer.outputs[0]] = containers.on_host[layer.inputs[0]]
        else:
            results = {name: x for name, x in zip(layer.outputs, trace_layer(layer, inputs), strict=False) if name}
            tensors = {name: x for name, x in results.items() if isinstance(x, Value)}
            if not self._device_computes(list(tensors.values())):
                raise NeedsHost
            self._values.update(tensors)
            containers.traced.update((name, x) for name, x in results.items() if name not in tensors)

    def _runs_between_stages(self, layer: Layer) -> bool:
        if layer.is_a("Loop"):
            return True
        on_host = not self._containers.on_host.keys().isdisjoint(layer.inputs)
        return on_host and not (layer.is_a("Identity") or layer.op in DESUGARED)

    def _leave_to_run(self, layer: Layer) -> tuple[dict[str, Value], Cut]:
        """Cuts around a layer that the run carries out.

        Each traced sequence that it reads first takes a cut of its own.
        """
        if constructors := self._containers.constructors(layer.reads):
            self._layers.appendleft(layer)
            return self._cut_around(constructors[0], None)
        if not layer.is_a("Loop"):
            return self._cut_around(layer, None)
        return self._cut_around(layer, subgraphs.loop_body(layer, self._values, self._containers.types(layer.reads)))

    def _device_computes(self, results: list[Value]) -> bool:
        """Whether the device can compute these values. Only float64 is in doubt.

        Any device can move float64, but some cannot compute in it, and none has its transcendental functions.
        """
        if not self._target.runs_kernels:
            return True
        new = [x for x in toposort(results, lambda x: x.folded or x in self._computable) if x not in self._computable]
        for value in new:
            if value.folded or value.primitive.only_moves or isinstance(value.primitive, Custom):
                continue
            lacking = value.primitive.transcendental or "float64" not in self._target.widths
            if lacking and any(x.dtype == F64 for x in (value, *value.inputs)):
                return False
        self._computable.update(new)
        return True

    def _unfold_parameters(self, names: Iterable[str]) -> bool:
        """Makes ordinary tensors of the named values that come from parameters. Returns whether there were any."""
        found = {name: x for name in names if (x := self._values.get(name)) is not None and x.replaceable}
        self._values.update((name, fold_barrier(x)) for name, x in found.items())
        return bool(found)

    def _read_back_key(self, layer: Layer) -> str:
        """Returns the name under which a layer's read-backs are kept.

        Exporters write a NonZero for each `x[mask]`. Such layers go by their mask's name, so that they share one cut.
        """
        if not (layer.is_a("NonZero") and layer.inputs):
            return layer.name
        mask = self._values.get(layer.inputs[0])
        if (
            mask is not None
            and isinstance(source := mask.primitive, Input)
            and self._read_backs_under(source.name + COUNTED)
        ):
            return source.name + COUNTED
        return layer.inputs[0] + COUNTED

    def _read_backs_under(self, key: str) -> dict[str, Value]:
        """Returns what earlier stages have read back under a key."""
        return {name: x for name, x in self._read_backs.items() if name.startswith(f"{key}#{RESERVED}")}

    def _cut_before_reading(self, layer: Layer) -> tuple[dict[str, Value], Cut]:
        """Ends the stage before a layer that needs a parameter's contents. The next stage gets them as data."""
        earlier = self._read_backs_under(self._read_back_key(layer))
        rest, carried = self._next_stage(earlier)
        return self._cut(replace(rest, read_back=frozenset(earlier)), carried, [])

    def _cut_before(self, layer: Layer, need: NeedsData) -> tuple[dict[str, Value], Cut]:
        """Ends the stage before a layer that needs data. An integer that is read back becomes a size input."""
        self._layers.appendleft(layer)
        earlier = self._read_backs_under(self._read_back_key(layer))
        (rest, carried), (name, deciding) = self._next_stage(earlier | need.values), need.deciding
        if deciding.dtype.kind in "iu":
            rest.inputs[name], rest.size_inputs[name] = TensorType(deciding.dtype, None), deciding.shape
        return self._cut(replace(rest, read_back=frozenset([*earlier, name])), carried, [name])

    def _cut_around(self, layer: Layer, body: LoopBody | None) -> tuple[dict[str, Value], Cut]:
        """Ends the stage at a layer that the run carries out, and starts the next stage after that layer."""
        for name in layer.outputs:
            self._containers.traced.pop(name, None)
        rest, carried = self._next_stage({})
        read = {name: self._values[name] for name in layer.reads if name in self._values}
        # A constant that is too large for the host to spell out unasked is made on the device, inside the budget.
        read |= {name: whole for name, x in read.items() if x.folded and not body and not (whole := copy(x)).folded}
        read_back = list(layer.inputs)
        rest.inputs.update(dict.fromkeys(filter(None, layer.outputs), self._containers.result_type(layer)))
        if body:
            types = list(body.plain.inputs.values())[2 : len(layer.inputs)]
            rest.inputs.update((name, x) for name, x in zip(layer.outputs, types, strict=False) if name)
            read_back[2:] = (name for name, x in zip(layer.inputs[2:], types, strict=True) if container_of(x))
        outputs, cut = self._cut(rest, carried | read, read_back, layer.reads)
        return outputs, replace(cut, layer=layer, body=body, constants={n: x for n, x in read.items() if x.folded})

    def _needed_names(self) -> list[str]:
        return [*chain.from_iterable([layer.reads for layer in self._layers]), *self._stage.outputs]

    def _next_stage(self, read_backs: dict[str, Value]) -> tuple[Stage, dict[str, Value]]:
        """Returns the next stage and the tensors that it starts from.

        That stage first rebuilds the traced sequences.
        """
        if self._containers.traced:
            self._layers.extendleft(self._containers.constructors(self._needed_names()))
        needed = self._needed_names()
        carried = {name: self._values[name] for name in needed if name in self._values}
        if any(layer.is_a("NonZero") for layer in self._layers):
            carried |= {name: x for mask in carried for name, x in self._read_backs_under(mask + COUNTED).items()}
        carried |= read_backs
        rest = Stage.continuing(self._layers, self._stage.outputs, carried)
        rest.inputs.update(self._containers.types(needed))
        return rest, carried

    def _cut(
        self, rest: Stage, carried: dict[str, Value], read_back: Sequence[str], read: Sequence[str] = ()
    ) -> tuple[dict[str, Value], Cut]:
        """Sorts the values that cross a cut into inputs that are passed on, sizes, and this stage's outputs."""
        passed = {name: x.primitive.name for name, x in carried.items() if isinstance(x.primitive, Input)}
        passed |= self.on_host([*rest.inputs, *read])
        size_values = {name: x for name, x in carried.items() if isinstance(x.primitive, SizeData) and not x.folded}
        outputs = {n: x for n, x in carried.items() if not (x.folded or n in passed or n in size_values)}
        return outputs, Cut(rest, passed, size_values, frozenset(read_back))


def trace_layer(layer: Layer, inputs: Sequence[Value | Items | None]) -> list[Any]:
    """Calls a layer's operator on traced inputs, and folds the results if they are shape arithmetic."""
    with within_layer(layer.name):
        if layer.is_a("Constant"):
            return [constant(layer.attributes["value"], name=layer.outputs[0])]
        if layer.domain == subgraphs.INTERNAL:
            return [subgraphs.INTERNAL_OPERATORS[layer.op](*inputs)]
        results = call(layer, inputs)
        if all(not isinstance(x, Value) or x.folded or isinstance(x.primitive, SizeData) for x in inputs):
            return [fold_sizes(result) if isinstance(result, Value) else result for result in results]
        return results


def evaluate_layer(layer: Layer, inputs: Sequence[Array | list[Array] | None], random: Array) -> list[Any]:
    """Computes one layer on the host, by folding it."""

    def traced(given: Array | list[Array] | None) -> Value | Items | None:
        return Items(tuple(given)) if isinstance(given, list) else None if given is None else constant(given)

    def computed(result: Any) -> Any:
        if isinstance(result, Items):
            return list(map(computed, result.elements))
        return evaluate(result).copy() if isinstance(result, Value) else result

    with recording_guards(), tracing({}) as state:
        state.random, state.on_host = constant(random), True
        try:
            results = trace_layer(layer, list(map(traced, inputs)))
        except LaharError as error:
            raise (InputError if isinstance(error, GraphError) else type(error))(f"{layer}: {error}") from None
        for flag, message in state.checks:
            if evaluate(flag).any():
                raise InputError(message)
        return list(map(computed, results))
