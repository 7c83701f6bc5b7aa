"""Groups values into steps.

A kernel computes an element of its result by asking for the elements of its inputs, and so on back to stored tensors.
So views cost nothing, and any other value is computed inside its reader if that repeats no work. A step may also hold
one product, with the rest as its epilogue, or several reductions over the same axes, as softmax and the norms do:

    x ─▶ mean ─▶ spread ─▶ subtract ─┬─▶ square ─▶ mean ─▶ sqrt ─▶ spread ─▶ divide
    └───────────────────────▲        └─────────────────────────────────────────▲

Attention is a product that may hold one more: the scores, which its logits follow from.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from lahar.graphs.layout import broadcasts, keeps_order, slides
from lahar.graphs.passes.products import UNPACKING
from lahar.graphs.primitives import (
    Attend,
    Concat,
    Convolution,
    Copy,
    Gather,
    Input,
    Iota,
    Map,
    MatMul,
    Pad,
    Reduce,
    SizeData,
    Unfolded,
    View,
    Walk,
)
from lahar.graphs.recurrence import Recurrence
from lahar.graphs.sizes import Shape
from lahar.graphs.steps import Path, Step, is_free, is_literal, is_view, rearranges
from lahar.graphs.target import Target
from lahar.graphs.values import Value, ancestry

MOST_MEMBERS = 64
MOST_REDUCTIONS = 4
LONGEST_PATH = 6


class Rows(NamedTuple):
    """What a step's reductions have in common."""

    shape: Shape
    axes: tuple[int, ...]


def fuse(results: Sequence[Value], target: Target) -> list[Step]:
    """The steps that store `results`, in an order that works."""
    order = ancestry(results, lambda value: is_literal(value) or (value.folded and not is_view(value)))
    fusion = _Fusion(order, results, target)
    for value in reversed(order):
        fusion.place(value)

    def is_stored(value: Value) -> bool:
        return value in fusion.groups or _is_supplied(value)

    steps = []
    for result, group in reversed(fusion.groups.items()):
        inside = ancestry(result.inputs, lambda value: is_literal(value) or is_stored(value))
        members = (*(value for value in inside if not is_literal(value) and not is_stored(value)), result)
        operands = tuple(value for value in inside if not is_literal(value) and is_stored(value))
        steps.append(Step(result, members, operands, group.core, group.path))
    return steps


def _is_supplied(value: Value) -> bool:
    return isinstance(value.primitive, Input) or (value.folded and not is_view(value))


@dataclass(eq=False)
class _Group:
    """A step while it grows, from its result backwards."""

    operands: set[Value]
    members: int = 1
    reductions: int = 0
    core: Value | None = None
    path: Path = ()
    scores: Value | None = None


@dataclass(frozen=True)
class _Use:
    group: _Group
    path: Path
    costly: bool = False
    """Whether each element is asked for many times, or is asked for where it is not wanted."""


class _Fusion:
    def __init__(self, order: Sequence[Value], results: Collection[Value], target: Target) -> None:
        self.groups: dict[Value, _Group] = {}
        self._target = target
        self._uses: defaultdict[Value, dict[_Use, None]] = defaultdict(dict)
        self._stored = set(results)
        self._rows: dict[Value, Rows] = {}
        """The reductions, and the values computed from them once a row."""
        self._epilogues: set[Value] = set()
        """The values that follow from a product, with no reduction since."""
        self._unpacked: set[Value] = set()
        """The values that follow from packed weights alone. A GPU works them out as it stages them."""

        latest: dict[Value, tuple[int, bool]] = defaultdict(lambda: (-1, False))
        views: dict[Value, int] = defaultdict(int)
        for place, value in enumerate(order):
            if value.folded:
                continue
            if target.family == "gpu" and isinstance(value.primitive, UNPACKING):
                rest = [x for x in value.inputs if not x.folded]
                if isinstance(value.primitive, Unfolded) or (rest and self._unpacked.issuperset(rest)):
                    self._unpacked.add(value)
            if isinstance(value.primitive, Reduce):
                self._rows[value] = _rows_of(value)
            elif isinstance(value.primitive, Map) and (
                rows := [self._rows[x] for x in value.inputs if x in self._rows]
            ):
                self._rows[value] = rows[0]
            if isinstance(value.primitive, Reduce | MatMul | Convolution | Attend):
                latest[value] = place, not isinstance(value.primitive, Reduce)
            elif isinstance(value.primitive, Map) or rearranges(value) or self._spreads(value):
                latest[value] = max(latest[x] for x in value.inputs)
            if latest[value][1]:
                self._epilogues.add(value)
            if is_view(value) and value not in self._unpacked and (depth := views[value.inputs[0]] + 1):
                views[value] = depth % LONGEST_PATH
                if not views[value]:
                    self._stored.add(value)

    def place(self, value: Value) -> None:
        """Decides whether a value is stored. All its readers have been placed."""
        uses = list(self._uses.pop(value, ()))
        if is_literal(value) or _is_supplied(value):
            return
        free = is_free(value) or isinstance(value.primitive, Iota | SizeData)
        if value in self._stored or not (free or self._joins(value, uses)):
            self.groups[value] = _Group(self._operands(value))
            uses = [_Use(self.groups[value], ())]
        elif not free:
            group = uses[0].group
            group.operands = group.operands - {value} | self._operands(value)
            group.members += 1

        if isinstance(value.primitive, MatMul) and uses[0].group.core:
            uses[0].group.scores = value
        elif isinstance(value.primitive, Reduce | MatMul | Convolution | Attend):
            group = uses[0].group
            group.core, group.path = value, _rearrangements(uses[0].path)
            group.reductions += 1
            uses = [_Use(group, group.path)]
        for position, x in enumerate(value.inputs):
            # Looking indices up in a vector is as elementwise as any function of them.
            in_place = isinstance(value.primitive, Gather) and position == 1 and value.inputs[0].rank == 1
            for use in uses:
                path = use.path if in_place or isinstance(value.primitive, Map | Copy) else (*use.path, value)
                self._uses[x][_Use(use.group, path, use.costly or _is_costly(value, position))] = None

    def _joins(self, value: Value, uses: list[_Use]) -> bool:
        """Whether a value can be computed inside the step that reads it."""
        group, path = uses[0].group, uses[0].path
        if (
            isinstance(value.primitive, Copy | Recurrence)
            or any(use.group is not group for use in uses)
            or group.members >= MOST_MEMBERS
            or sum(map(self._bindings, group.operands - {value} | self._operands(value))) > self._target.operands
        ):
            return False
        if value in self._unpacked:
            return True
        if any(len(use.path) - len(group.path) > LONGEST_PATH for use in uses):
            return False
        if value in self._rows:
            return self._shares_rows(self._rows[value], uses)
        if isinstance(value.primitive, Pad):
            in_product = any(isinstance(x.primitive, MatMul) for x in path)
            return len(uses) == 1 and not (in_product and self._target.family == "software")
        if value in self._epilogues and group.core:
            return len(uses) == 1 and _leads_to_logits(value, uses[0])
        if value in self._epilogues:
            return len(uses) == 1 and path == _rearrangements(path)
        routes = {tuple(x for x in use.path if not isinstance(x.primitive, Reduce)) for use in uses}
        return len(routes) == 1 and not any(use.costly for use in uses)

    def _shares_rows(self, rows: Rows, uses: list[_Use]) -> bool:
        group = uses[0].group
        if group.core and (self._rows.get(group.core) != rows or group.reductions >= MOST_REDUCTIONS):
            return False
        start = group.path if group.core else _rearrangements(uses[0].path)
        return all(
            use.path[: len(start)] == start
            and all(
                self._rows.get(x) == rows or (self._spreads(x) and x.shape == rows.shape)
                for x in use.path[len(start) :]
            )
            for use in uses
        )

    def _spreads(self, value: Value) -> bool:
        """Whether it repeats each row's number along that row."""
        if not isinstance(view := value.primitive, View) or not (rows := self._rows.get(value.inputs[0])):
            return False
        walks = tuple(None if size == 1 else Walk(axis) for axis, size in enumerate(value.inputs[0].shape))
        return value.shape == rows.shape and view.walks == walks

    def _bindings(self, value: Value) -> int:
        """A gather may reach all over a weight, so one past the binding limit takes several."""
        return 1 + (int(value.count) * value.dtype.itemsize - 1) // self._target.binding_bytes if value.folded else 1

    def _operands(self, value: Value) -> set[Value]:
        found = set()
        for x in value.inputs:
            while is_free(x) and x not in self._stored:
                x = x.inputs[0]
            if not is_literal(x):
                found.add(x)
        return found


def _leads_to_logits(value: Value, use: _Use) -> bool:
    """Whether attention needs each element of a value at the very place where it would compute that score."""
    core, scores, start = use.group.core, use.group.scores, len(use.group.path)
    if not core or not isinstance(core.primitive, Attend) or use.path[start : start + 1] != (core,):
        return False
    if use.costly or scores or isinstance(value.primitive, Attend):
        return False
    aligned = value.shape == core.inputs[0].shape or not isinstance(value.primitive, MatMul)
    return aligned and all(map(keeps_order, use.path[start + 1 :]))


def _rows_of(reduction: Value) -> Rows:
    assert isinstance(reduction.primitive, Reduce)
    return Rows(reduction.inputs[0].shape, reduction.primitive.axes)


def _rearrangements(path: Path) -> Path:
    return tuple(takewhile(rearranges, path))


def _is_costly(reader: Value, position: int) -> bool:
    match reader.primitive:
        case View():
            return broadcasts(reader) or slides(reader)
        case Attend():
            return position == 1
        case Gather():
            return position == 0
    return isinstance(reader.primitive, MatMul | Convolution | Concat | Recurrence)
