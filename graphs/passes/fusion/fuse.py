"""Fusion, which groups values into steps. Each step becomes one kernel.

A kernel computes an element of its result by asking for the elements of its inputs, and so on back to stored tensors.
So views cost nothing, and any other value is computed inside its reader if that repeats no work. A step may also hold
one core, such as a matmul, with the rest as its epilogue; or several reductions over the same axes, as the norms do:

    x ─▶ mean ─▶ spread ─▶ subtract ─┬─▶ square ─▶ mean ─▶ sqrt ─▶ spread ─▶ divide
    └───────────────────────▲        └─────────────────────────────────────────▲

Attention is a core that may hold one more: the matmul of scores, which its logits follow from. A matmul may hold a
twin, with the same left side, if one epilogue follows from both. A matmul of one row may hold the norm of that row, as
its prologue.

`Survey` first walks forwards, and notes what follows from what. `_Fusion` then walks backwards, so that all of a
value's readers have been placed when it decides on that value. Its state is:

    groups      for each value that is stored, the step that is growing behind it
    _uses       for each value not yet placed, the steps that read it, and by which path of views
    _reduced    the values that a reduction reads, whether or not it has been placed
    _calls      the steps of primitives with several results, so that those results share one

It keeps these invariants:

1. Every value that is not free, a mask or a packed weight is computed by exactly one step.
2. Beside those three cases, a step has at most one core, or reductions that all fold the same rows. Only rearrangements
   and elementwise functions lie between that and the result, so the kernel can store each element where it computes it.
3. No value is inlined where its elements would be computed many times over, unless that costs less than a dispatch.
4. A step's tensors fit the device's bindings, and what an in-place step overwrites is stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from lahar.graphs.ir.layout import keeps_order
from lahar.graphs.ir.primitives import (
    Concat,
    Copy,
    Gather,
    Map,
    MatMul,
    Pad,
    Primitive,
    QuantizingMatMul,
    Reduce,
    Role,
)
from lahar.graphs.ir.steps import Path, Step, is_free, is_literal, is_view, rearranges, without_views
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, toposort
from lahar.graphs.passes.attention import WIDEST_HEAD
from lahar.graphs.passes.fusion.appends import join_appends
from lahar.graphs.passes.fusion.groups import Group, Operands, Use, bindings
from lahar.graphs.passes.fusion.survey import CHEAP_FUNCTIONS, LONGEST_PATH, Rows, Survey, is_map_of
from lahar.graphs.passes.matmul import GEMV_ROWS, is_dequantized, matrices_of

MOST_MEMBERS = 64
MOST_REDUCTIONS = 4
MOST_PROLOGUE_USES = 8
"""Twins after a layer norm reach a value by four paths. With no bound, each operation could double the paths."""

FEW_ELEMENTS, FEW_MEMBERS = 4096, 32
TWINS_OPERANDS = 7
"""The fewest operands that a device must allow for twins, so that quantised weights' codes and scales still fit."""


def fuse(results: Sequence[Value], target: Target) -> list[Step]:
    """Returns the steps that store `results`, each after the steps that it reads."""
    order = toposort(results, lambda value: is_literal(value) or (value.folded and not is_view(value)))
    fusion = _Fusion(Survey(order, results, target), target)
    for value in reversed(order):
        fusion.place(value)

    literals = set(filter(is_literal, order))
    outside = {*literals, *fusion.groups, *filter(_is_supplied, order)}
    steps = []
    for group in dict.fromkeys(reversed(fusion.groups.values())):
        own = tuple(sorted(group.results, key=lambda value: value.primitive.result_index))
        reached = toposort(own[0].inputs, outside.__contains__)
        members = (*[value for value in reached if value not in outside], *own)
        operands = tuple([value for value in reached if value in outside and value not in literals])
        steps.append(Step(own, members, operands, group.core, group.path))
    return join_appends(steps, target) if target.runs_kernels else steps


def _is_supplied(value: Value) -> bool:
    return value.primitive.role is Role.SUPPLIED or (value.folded and not is_view(value))


class _Fusion:
    """Grows steps backwards from the results. The top of this file describes its state and its invariants."""

    def __init__(self, survey: Survey, target: Target) -> None:
        self.groups: dict[Value, Group] = {}
        self._survey, self._target = survey, target
        self._uses: defaultdict[Value, dict[Use, None]] = defaultdict(dict)
        self._reduced = {x.inputs[0] for x in survey.rows if isinstance(x.primitive, Reduce)}
        self._calls: dict[tuple[Primitive, tuple[Value, ...]], Group] = {}
        self._operands = Operands(survey)

    def place(self, value: Value) -> None:
        """Decides whether a value is stored or inlined. All its readers must have been placed."""
        uses, role = list(self._uses.pop(value, ())), value.primitive.role
        if is_literal(value) or _is_supplied(value):
            return
        survey = self._survey

        # Store the value, or inline it into the steps that read it. A free value takes up no room there.
        free = is_free(value) or role is Role.FREE
        free = free or value in survey.indices or value in survey.scalars or value in survey.codes
        repeated = self._is_mask(value, uses) or self._is_shared_weight(value, uses)
        if value in survey.stored or not (free or repeated or self._can_inline(value, uses)):
            uses = [Use(self._store(value), ())]
        elif not free:
            for group in {use.group for use in uses}:
                group.operands = self._operands.after_inlining(value, group)
                group.members += 1

        # A matmul or a reduction also takes a part in its step.
        if role is Role.CORE and uses[0].group.core is not None:
            uses[0].group.second_core = value
        elif role is Role.REDUCTION and uses[0].group.is_matmul:
            uses[0].group.reductions += 1  # A sum of its prologue, which does not become its core.
        elif role in (Role.CORE, Role.REDUCTION):
            group = uses[0].group
            group.core, group.path = value, _rearrangements(uses[0].path)
            group.reductions += 1
            uses = [Use(group, group.path)]
        self._pass_to_inputs(value, uses)

    def _store(self, value: Value) -> Group:
        """Returns a new group for a value that is stored, or the group of another result of the same call."""
        group = Group([], self._operands.of(value))
        if value.primitive.role is Role.STORED:
            shared = self._calls.setdefault((value.primitive.call, value.inputs), group)
            group = group if any(x.primitive == value.primitive for x in shared.results) else shared
        group.results.append(value)
        self.groups[value] = group
        return group

    def _pass_to_inputs(self, value: Value, uses: list[Use]) -> None:
        """Notes, for each input of a value, which groups now read that input and by which path."""
        primitive = value.primitive
        for position, x in enumerate(value.inputs):
            # Looking indices up in a vector is as elementwise as any function of them.
            lookup = isinstance(primitive, Gather) and position == 1 and value.inputs[0].rank == 1
            for use in uses:
                step = use.group.results[0] if value in use.group.results else value  # One path for all its results.
                path = use.path if lookup or isinstance(primitive, Map | Copy) else (*use.path, step)
                self._uses[x][Use(use.group, path, use.repeats_work or _rereads(value, position, use.group))] = None

    def _has_room(self, group: Group, value: Value) -> bool:
        """Whether a group can take one more value, within the limits on its members and its bindings."""
        needed = bindings(self._operands.after_inlining(value, group), self._target)
        return group.members < MOST_MEMBERS and needed + len(group.results) - 1 <= self._target.max_operands

    def _is_mask(self, value: Value, uses: list[Use]) -> bool:
        """Whether a value is a mask that each of its readers had better compute for itself."""
        return value in self._survey.masks and all(
            (use.in_attention or use.takes_one_row) and self._has_room(use.group, value) for use in uses
        )

    def _is_shared_weight(self, value: Value, uses: list[Use]) -> bool:
        """Whether a value is packed weights that only matmuls read, as a matmul's shards do. Each unpacks its own."""
        return value in self._survey.dequantized and all(
            use.in_matmul and self._has_room(use.group, value) for use in uses
        )

    def _can_inline(self, value: Value, uses: list[Use]) -> bool:
        """Whether a value can be computed inside the one step that reads it."""
        group, path, survey = uses[0].group, uses[0].path, self._survey
        if (
            value.primitive.role not in (Role.INLINE, Role.REDUCTION, Role.CORE)
            or any(use.group is not group for use in uses)
            or not self._has_room(group, value)
        ):
            return False

        # Some kernels compute these values as they load their operands, however often that is.
        if value in survey.dequantized or (value in survey.pooled and group.is_attention):
            return True
        if group.is_matmul and self._is_prologue(value, uses):
            return True
        if group.is_decoding and _scales_an_input(value):
            return True

        # Any other value must be near the core, and be computed only once for each element.
        if any(len(use.path) - len(group.path) > LONGEST_PATH for use in uses):
            return False
        if value in survey.rows:
            return self._shares_rows(survey.rows[value], uses)
        if isinstance(value.primitive, Pad):
            return len(uses) == 1 and not (uses[0].in_matmul and self._target.subgroup_is_simd)
        if group.core in survey.rows and self._follows_stored_value(value):
            return _computes_each_element_once(uses)

        # A core can join only with its whole epilogue: as the step's first core, as its scores or as a twin.
        if value in survey.epilogues and group.core is not None:
            if group.is_attention:
                return len(uses) == 1 and _leads_to_logits(value, uses[0])
            return self._leads_to_twin(value, uses)
        if value in survey.epilogues:
            return len(uses) == 1 and path == _rearrangements(path)
        return _computes_each_element_once(uses) or _is_cheaper_than_a_step(value, uses)

    def _is_prologue(self, value: Value, uses: list[Use]) -> bool:
        """Whether a value is part of the norm of a matmul's one row, which each workgroup had better compute again."""
        group, survey, target = uses[0].group, self._survey, self._target
        assert group.core is not None
        only_summed = all(use.path and use.path[-1] in survey.rows for use in uses)
        is_square = only_summed and is_map_of(value, {"multiply"}) and value.inputs[0] is value.inputs[1]
        if not (value in survey.norms or is_square) or len(uses) > MOST_PROLOGUE_USES:
            return False
        if isinstance(value.primitive, Reduce) and (
            value.inputs[0].count != group.core.inputs[0].count or group.reductions > MOST_REDUCTIONS
        ):
            return False
        return (
            all(_suits_a_prologue(matmul, target) for matmul in (group.core, group.second_core) if matmul is not None)
            and all(use.in_matmul for use in uses)
            and len(self._operands.unpacked(self._operands.after_inlining(value, group))) <= target.max_operands
        )

    def _follows_stored_value(self, value: Value, depth: int = LONGEST_PATH) -> bool:
        """Whether each core behind a value is stored anyway, as a residual sum is before a norm squares it."""
        sources = [x for x in value.inputs if x in self._survey.epilogues]
        return isinstance(value.primitive, Map) and all(
            x in self._uses or x in self._reduced or (depth > 0 and self._follows_stored_value(x, depth - 1))
            for x in sources
        )

    def _leads_to_twin(self, value: Value, uses: list[Use]) -> bool:
        """Whether a value is a twin of the step's matmul, or that twin's share of the epilogue."""
        group, twin, target = uses[0].group, self._survey.epilogues[value], self._target
        assert group.core is not None
        is_alike = twin.primitive == group.core.primitive and twin.primitive in (MatMul(), QuantizingMatMul())
        if not is_alike or group.second_core is not None or twin is group.core:
            return False
        if (twin.inputs[0], twin.shape) != (
            group.core.inputs[0],
            group.core.shape,
        ) or target.max_operands < TWINS_OPERANDS:
            return False
        own, *others = {tuple((x.primitive, x.shape) for x in use.path) for use in uses}
        path = tuple((x.primitive, x.shape) for x in group.path)
        if others or any(use.repeats_work for use in uses) or own != (path if value is twin else path[: len(own)]):
            return False
        operands = self._operands.after_inlining(value, group) | self._operands.of(twin)
        if len(self._operands.unpacked(operands - {twin})) > target.max_operands:
            return False
        return target.subgroup_is_simd or (target.runs_kernels and twin.shape[-2] <= GEMV_ROWS)

    def _shares_rows(self, rows: Rows, uses: list[Use]) -> bool:
        """Whether a reduction over these rows can join the step, which must have no core or the same rows."""
        group = uses[0].group
        if group.core is not None and (
            self._survey.rows.get(group.core) != rows or group.reductions >= MOST_REDUCTIONS
        ):
            return False
        start = group.path if group.core is not None else _rearrangements(uses[0].path)
        return all(
            use.path[: len(start)] == start
            and all(
                self._survey.rows.get(x) == rows or (self._survey.broadcasts_rows(x) and x.shape == rows.shape)
                for x in use.path[len(start) :]
            )
            for use in uses
        )


def _computes_each_element_once(uses: list[Use]) -> bool:
    """Whether inlining would compute each element once, or once for each pass of a reduction."""
    routes = {tuple(x for x in use.path if not isinstance(x.primitive, Reduce)) for use in uses}
    return len(routes) == 1 and not any(use.repeats_work for use in uses)


def _is_cheaper_than_a_step(value: Value, uses: list[Use]) -> bool:
    """Whether a value is cheap arithmetic on a few numbers, such as a quantiser's scales, outside any inner loop."""
    few = isinstance(value.count, int) and value.count <= FEW_ELEMENTS
    in_loop = any(x.primitive.role not in (Role.FREE, Role.INLINE) for use in uses for x in use.path)
    return few and is_map_of(value, CHEAP_FUNCTIONS) and not in_loop and uses[0].group.members < FEW_MEMBERS


def _suits_a_prologue(matmul: Value, target: Target) -> bool:
    """Whether a matmul multiplies one row by few constant weights. Only its left side may use a prologue's sums.

    A prologue adds about half a multiply-add for each weight, which must cost less than the dispatch that it saves.
    """
    row, weights = matmul.inputs
    is_one_row = isinstance(depth := row.count, int) and depth == row.shape[-1]
    is_small = isinstance(count := weights.count, int) and count <= 2 * target.dispatch_cost
    is_constant = (weights.folded or is_dequantized(weights)) and matrices_of(weights) is weights
    return target.runs_kernels and is_one_row and is_small and is_constant


def _scales_an_input(value: Value) -> bool:
    """Whether a value is a feed or a weight times a literal, as exporters scale the keys of cross-attention."""
    sources = [x for x in map(without_views, value.inputs) if not is_literal(x)]
    return value.primitive == Map("multiply") and len(sources) == 1 and _is_supplied(sources[0])


def _rereads(value: Value, position: int, group: Group) -> bool:
    """Returns what `Primitive.rereads` says, except in two cases that let rotary embeddings be inlined."""
    if value is group.second_core and group.is_decoding and position == 0:
        return False  # A few queries are loaded once, before the loop over the keys.
    if isinstance(value.primitive, Concat) and value.inputs[position].primitive == Map("negative"):
        return False
    return value.primitive.rereads(value, position)


def _leads_to_logits(value: Value, use: Use) -> bool:
    """Whether a value is attention's QKᵀ, or elementwise work between that and its softmax."""
    core, start = use.group.core, len(use.group.path)
    if core is None or use.path[start : start + 1] != (core,) or use.repeats_work or use.group.second_core is not None:
        return False
    is_scores = value.primitive in (MatMul(), MatMul(scores=True))
    is_scores = is_scores and value.shape == core.inputs[0].shape
    is_scores = is_scores and isinstance(depth := value.inputs[0].shape[-1], int) and depth <= WIDEST_HEAD
    return (is_scores or value.primitive.role is not Role.CORE) and all(map(keeps_order, use.path[start + 1 :]))


def _rearrangements(path: Path) -> Path:
    """Returns the start of a path, for as long as it only rearranges elements."""
    return tuple(takewhile(rearranges, path))
