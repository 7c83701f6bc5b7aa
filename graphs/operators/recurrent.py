"""RNN, GRU and LSTM. The inputs' products are done for all times at once, and the rest by a `Recurrence`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError, UnsupportedError
from lahar.graphs.ir.arrays import (
    arange,
    concat,
    flip,
    full,
    insert_axis,
    matmul,
    move_axis,
    narrow,
    pick,
    split_axis,
    transpose,
)
from lahar.graphs.ir.constants import fail_if
from lahar.graphs.ir.recurrence import CellFunction, Sums, recur
from lahar.graphs.ir.sizes import equal
from lahar.graphs.ir.values import Value, cast, where
from lahar.graphs.operators.activations import ACTIVATIONS, parameters_of
from lahar.graphs.operators.arithmetic import clip as limited
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator

Activation = Callable[[Value], Value]
Design = tuple[list[tuple[range, CellFunction]], list[Value]]
"""The gates and the cell of each substep in a time step, and the cells' inputs over time."""

_SPELLINGS = {name.lower(): name for name in ACTIVATIONS}

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""For each of a layer's directions, whether it runs from the last time to the first."""

DIRECTIONS = {"direction": _BACKWARDS}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Activation]:
    """Each takes the next alpha and beta, if it has a use for them."""
    unused = {"alpha": list(alphas), "beta": list(betas)}
    for given in names:
        if not (name := _SPELLINGS.get(given.lower())):
            raise UnsupportedError(f"the activation {given.lower()!r} is not supported")
        wanted = [key for key in parameters_of(name) if unused.get(key)]
        yield partial(ACTIVATIONS[name], **{key: unused[key].pop(0) for key in wanted})


def _recurrent(
    design: Callable[[int, list[Value], list[Value], list[Activation]], Design],
    gates: int,
    defaults: Sequence[str],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Value]:
    """`design` takes the direction's number, each gate's inputs, each gate's recurrent bias, and the activations."""
    backwards, hidden = _BACKWARDS[direction], hidden_size or int(r.shape[-1])
    ways = len(backwards)
    functions = list(_activations(activations or [*defaults] * ways, activation_alpha, activation_beta))
    if len(functions) not in (len(defaults) * ways, len(defaults) * 2):
        raise GraphError(f"it needs {len(defaults)} activations for each direction, but has {len(functions)} in all")
    expect("weights", w, (ways, gates * hidden, None))
    expect("recurrent weights", r, (ways, gates * hidden, hidden))
    expect("bias", bias, (ways, 2 * gates * hidden))
    expect("input", x, (None, None, w.shape[2]))
    dtype, x = x.dtype, widened(move_axis(x, 0, 1) if layout else x)
    times, batch, _ = x.shape
    expect("lengths", lengths, [batch])
    for state in initial:
        expect("initial state", state, (batch, ways, hidden) if layout else (ways, batch, hidden))
    if clip is not None:
        # An LSTM's third activation is on its memory, which is no gate and is not clipped.
        functions = [f if n % len(defaults) == 2 else partial(_clipped, f, clip) for n, f in enumerate(functions)]
    going = None
    if lengths is not None:
        fail_if((lengths < 0) | (lengths > times), "a sequence's length is out of range")
        going = arange(times, 3, 0) < insert_axis(cast(lengths, np.int32), 1)

    series, finals = [], []
    for way, backward in enumerate(backwards):
        biases = (
            full((2, gates * hidden), 0, x.dtype)
            if bias is None
            else split_axis(widened(pick(bias, 0, way)), 0, 2, gates * hidden)
        )
        projected = split_axis(
            matmul(x, transpose(widened(pick(w, 0, way)), (1, 0))) + pick(biases, 0, 0), 2, gates, hidden
        )
        inputs = [pick(flip(projected, 0) if backward else projected, 2, gate) for gate in range(gates)]
        own = [narrow(pick(biases, 0, 1), 0, gate * hidden, hidden) for gate in range(gates)]
        turns, inputs = design(way, inputs, own, functions[way * len(defaults) :][: len(defaults)])
        if going is not None:
            turns[-1] = turns[-1][0], _masked(turns[-1][1])
            inputs.append(cast(flip(going, 0) if backward else going, x.dtype))
        parts = [full((batch, hidden), 0, x.dtype) if s is None else widened(pick(s, layout, way)) for s in initial]
        first = concat([insert_axis(part, 0) for part in parts], 0)
        states = recur(turns, split_axis(widened(pick(r, 0, way)), 0, gates, hidden), first, inputs)
        outputs = pick(flip(states, 0) if backward else states, 1, 0)
        series.append(insert_axis(where(going, outputs, 0) if going is not None else outputs, 1))
        # As in onnxruntime, a sequence with no steps ends in zeros, and not in its initial state.
        last = full(first.shape, 0, first.dtype) if equal(times, 0) else pick(states, 0, times - 1)
        finals.append(insert_axis(last if lengths is None else where(insert_axis(lengths, 1) > 0, last, 0), 1))
    results = [concat(series, 1), *(pick(concat(finals, 1), 0, part) for part in range(len(initial)))]
    return [cast(move_axis(y, -2, 0) if layout else y, dtype) for y in results]


def _clipped(function: Activation, limit: float, x: Value) -> Value:
    return function(limited(x, -limit, limit))


def _masked(cell: CellFunction) -> CellFunction:
    """A sequence that has ended, as its last input says, keeps its state."""
    return lambda sums, parts, inputs: [
        where(inputs[-1] > 0, new, old) for new, old in zip(cell(sums, parts, inputs), parts, strict=False)
    ]


@operator("RNN", choices=DIRECTIONS)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    **common: Any,
) -> list[Value]:
    def design(way: int, inputs: list[Value], biases: list[Value], f: list[Activation]) -> Design:
        return [(range(1), lambda sums, _, xs: [f[0](xs[0] + sums[0] + xs[1])])], [*inputs, *biases]

    return _recurrent(design, 1, ["Tanh"], x, w, r, bias, lengths, [initial_h], **common)


@operator("GRU", choices=DIRECTIONS)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **common: Any,
) -> list[Value]:
    def design(way: int, inputs: list[Value], biases: list[Value], f: list[Activation]) -> Design:
        def gates(sums: Sums, xs: Sequence[Value]) -> list[Value]:
            return [f[0](xs[gate] + sums[gate] + xs[3 + gate]) for gate in range(2)]

        def at_once(sums: Sums, state: Sequence[Value], xs: Sequence[Value]) -> list[Value]:
            update, reset = gates(sums, xs)
            return [(1 - update) * f[1](xs[2] + reset * (sums[2] + xs[5])) + update * state[0]]

        def resetting(sums: Sums, state: Sequence[Value], xs: Sequence[Value]) -> list[Value]:
            """The reset state has to be known for all units before it is multiplied, so that takes a substep."""
            update, reset = gates(sums, xs)
            return [reset * state[0], update]

        def updating(sums: Sums, parts: Sequence[Value], xs: Sequence[Value]) -> list[Value]:
            old, _, update = parts
            return [(1 - update) * f[1](xs[2] + sums[2] + xs[5]) + update * old]

        if linear_before_reset:
            return [(range(3), at_once)], [*inputs, *biases]
        return [(range(2), resetting), (range(2, 3), updating)], [*inputs, *biases]

    return _recurrent(design, 3, ["Sigmoid", "Tanh"], x, w, r, bias, lengths, [initial_h], **common)


@operator("LSTM", choices=DIRECTIONS)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **common: Any,
) -> list[Value]:
    def design(way: int, inputs: list[Value], biases: list[Value], f: list[Activation]) -> Design:
        def cell(sums: Sums, state: Sequence[Value], xs: Sequence[Value]) -> list[Value]:
            def gate(number: int, memory: Value) -> Value:
                total = xs[number] + sums[number] + xs[4 + number]
                return f[0](total + xs[8 + number] * memory if peepholes is not None else total)

            admitted = gate(0, state[1])
            memory = (1 - admitted if input_forget else gate(2, state[1])) * state[1] + admitted * f[1](
                xs[3] + sums[3] + xs[7]
            )
            return [gate(1, memory) * f[2](memory), memory]

        peeps = split_axis(widened(pick(peepholes, 0, way)), 0, 3, r.shape[2]) if peepholes is not None else None
        return [(range(4), cell)], [*inputs, *biases, *(pick(peeps, 0, n) for n in range(3) if peeps is not None)]

    expect("peepholes", peepholes, (r.shape[0], 3 * r.shape[-1]))
    return _recurrent(design, 4, ["Sigmoid", "Tanh", "Tanh"], x, w, r, bias, lengths, [initial_h, initial_c], **common)
