"""Gives symbols to the free axes of a stage's inputs, and merges those that a trace has found to be equal."""

from collections.abc import Hashable, Iterable

from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.layers import RESERVED
from lahar.graphs.ir.sizes import LARGEST_SIZE, Guard, Symbol
from lahar.graphs.tracing.stages import Stage


def free_axes(stage: Stage, shapes: Shapes) -> dict[tuple[str, int], Symbol]:
    """Returns a symbol for each free axis, by the input's name and the axis's number.

    Files give one name to unrelated axes. So two axes share a symbol only if they also have the same number and, in
    these shapes, the same size. That is enough for the caches of a decoder's layers, whose kernels are then the same.
    A name that an earlier stage has given is trusted on any axis.
    """
    free, alike = {}, dict[Hashable, Symbol]()
    for number, (name, declared) in enumerate(stage.tensors.items()):
        for axis, size in enumerate(shapes[name]):
            label = None if declared.shape is None else declared.shape[axis]
            if not isinstance(label, int) and 0 <= size <= LARGEST_SIZE:
                key = label or number, None if label and label.startswith(RESERVED) else axis, size
                free[name, axis] = alike.setdefault(key, Symbol(f"n{number}_{axis}", value=size))
    return free


def merge_equal_symbols(symbols: Iterable[Symbol], guards: Iterable[Guard]) -> dict[Symbol, Symbol]:
    """Maps each symbol to the first that the guards hold equal to it. Symbols that they fix are left out."""
    groups, fixed = {symbol: {symbol} for symbol in symbols}, []
    for guard in guards:
        if not (guard.exact and guard.answer):
            continue
        match sorted(guard.size.terms.items(), key=lambda term: (not term[0], term[1])):
            case [((Symbol() as a,), -1), ((Symbol() as b,), 1)] if {a, b} <= groups.keys():  # b - a == 0
                smaller, larger = sorted((groups[a], groups[b]), key=len)
                larger |= smaller
                groups.update(dict.fromkeys(smaller, larger))
            case [((Symbol() as a,), _), ((), _)]:  # A multiple of a, plus a number, is 0.
                fixed.append(a)

    merged: dict[Symbol, Symbol] = {}
    for group in {id(group): group for group in groups.values()}.values():
        if group.isdisjoint(fixed):
            merged |= dict.fromkeys(group, min(group))
    return merged
