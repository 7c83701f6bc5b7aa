"""Lets flash attention skip the keys that a mask hides from all of a workgroup's queries, whatever made the mask.

The keys are cut into at most 32 spans, so that a word has a bit for each. A sliding window gives this:

                  span  0       1       2       3       4       5
                    +-------+-------+-------+-------+-------+-------+
    the workgroup's |       |    ###|#######|##     |       |       |
    queries         |       |      #|#######|####   |       |       |
                    +-------+-------+-------+-------+-------+-------+
                     hidden  `------ one run ------'  hidden  hidden

1. The logits at the corners of each tile give a guess at the hidden spans.
2. A *ceiling* is found for all the logits in those spans. That takes only a bound on their scores.
3. The kernel attends to each run of the other spans.
4. If the ceiling is so far below each query's maximum that its weight is exactly zero, the hidden spans would add
   nothing. Otherwise the kernel attends to them too.

So the guess decides only the speed. Under a finite mask such as -10,000, step 4 fails for a query that sees no key,
whose softmax is over the hidden ones. It also fails if a hidden value is not finite, since zero times that is NaN.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

from lahar.graphs.ir.layout import is_transposed
from lahar.graphs.ir.primitives import Map, View
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.graphs.ir.steps import Step, is_literal, is_view
from lahar.graphs.ir.values import Value, evaluate
from lahar.shaders.codegen.elements import Elements
from lahar.shaders.codegen.functions import maximum_of, where
from lahar.shaders.codegen.places import Place
from lahar.shaders.codegen.spread import Spread
from lahar.shaders.kernels.base import Problem
from lahar.shaders.spirv.assembler import F32, I32, RELAXED, Glsl, Op, Scope
from lahar.shaders.spirv.language import Cell, Var
from lahar.shaders.spirv.workgroup import Shared, all_reduce, barrier

TILE, SPANS = 32, 32
"""A span is a whole number of tiles of `TILE` keys, and there are at most `SPANS` spans."""

FEWEST_KEYS = 256
"""With fewer keys, there is too little to skip to pay for a longer kernel."""

LOOKS_HIDDEN = -1000.0
"""A logit is guessed to be masked if it is below this when its score is zero."""

UNDERFLOW = 128.0
"""In float32, exp(-x) is zero from x = 104 on."""

MOST_VECTORS = 64
"""The most vectors that a software driver checks in one iteration. More would take long to compile."""

INFINITY_BITS = 0x7F800000


def may_skip(problem: Problem, query_tiles: int = 1) -> bool:
    """Whether attention has many keys and something like a mask, and its logits never fall as their scores rise.

    The driver must also allow the loops of a workgroup that goes through the keys `query_tiles` times.
    """
    keys, limit = problem.sizes(problem.core.inputs[0].shape[-1]), problem.target.loop_iterations
    if (
        keys < FEWEST_KEYS
        or (limit and 2 * query_tiles * keys > limit)
        or not (chain := _chain_from_scores(problem.step))
    ):
        return False
    others = (x for value, position in chain for x in _without(value.inputs, position))
    return all(_is_monotonic(*link) for link in chain) and any(map(_differs_by_key, others))


def _chain_from_scores(step: Step) -> list[tuple[Value, int]]:
    """Returns the values between Q @ Kᵀ and the softmax, each with the position of its input from the scores."""
    assert step.core is not None
    follows, chain = set(step.matmuls), []
    for value in step.members[: step.members.index(step.core)]:
        for position in [n for n, x in enumerate(value.inputs) if x in follows]:
            follows.add(value)
            chain.append((value, position))
    return chain


def _without(inputs: tuple[Value, ...], position: int) -> tuple[Value, ...]:
    return inputs[:position] + inputs[position + 1 :]


def _is_monotonic(value: Value, position: int) -> bool:
    """Whether a value never falls as its input at this position rises."""
    match value.primitive:
        case Map("add" | "maximum" | "minimum" | "tanh" | "cast"):
            return value.dtype.kind == "f"
        case Map("where"):
            return position > 0
        case Map("subtract"):
            return position == 0
        case Map("multiply" | "divide" as function) if function == "multiply" or position == 0:
            factor = value.inputs[1 - position]
            factor = factor.inputs[0] if isinstance(factor.primitive, View) else factor
            return is_literal(factor) and 0 < evaluate(factor).item() < math.inf
    return is_view(value)


def _differs_by_key(x: Value) -> bool:
    return not is_literal(x) and not (isinstance(x.primitive, View) and x.primitive.walks[-1] is None)


def _only_selects(value: Value) -> bool:
    """Whether a value either keeps an infinite score infinite, or puts something else in its place."""
    return is_view(value) or value.primitive in [Map(x) for x in ("where", "multiply", "divide", "cast")]


class KeyRuns:
    """Emits the loop over one head's visible runs of keys, for a workgroup that takes `height` queries at a time."""

    def __init__(self, elements: Elements, step: Step, batch: Place, height: int, skips: bool) -> None:
        assert step.core is not None
        self._elements, self._k, self._step = elements, elements.k, step
        self._batch, self._height, self._skips = batch, height, skips
        self._logits, self._values = step.core.inputs
        self._queries, self._keys = self._logits.shape[-2:]
        self._tiles = ceil_div(self._keys, TILE)
        self._span = ceil_div(self._tiles, SPANS)
        if skips:  # What this lane has seen of the hidden keys and values serves the workgroup's next queries too.
            self._checked_spans, self._largest_key, self._largest_value = (
                self._k.cell(self._k.index(0)) for _ in range(3)
            )

    @contextmanager
    def loop(self, top: Size, lowest_maximum: Callable[[], Var]) -> Iterator[tuple[Size, Size]]:
        """Runs the body for each run of keys that the queries from `top` on need, and gives its start and length.

        `lowest_maximum` gives the lowest of the softmax's running maxima among this lane's queries.
        """
        if not self._skips:
            yield 0, self._keys
            return
        k = self._k
        pending, hidden = map(k.cell, self._guess_spans(top))
        ceiling = k.cell(k.constant(0, F32))
        # This comes first, while the registers are free.
        with k.when(~(spans := hidden.get()).equals(0), uniform=True):
            ceiling.set(self._ceiling(spans, top))
        with k.do_while(1, uniform=True) as again:  # The loops inside are bounded for all the runs together.
            with self._next_run(pending) as (first, tiles):
                count = k.index(tiles * TILE).call(Glsl.SMin, k.index(self._keys - first * TILE))
                yield first * TILE, k.symbol(count, self._keys + 1, varying=False)
            with k.when(pending.get().equals(0) & ~(spans := hidden.get()).equals(0)):
                adds_nothing = ceiling.get() < lowest_maximum() - UNDERFLOW
                pending.set(self._union(adds_nothing.select(k.index(0), spans)))
                hidden.set(k.index(0))
            again(~pending.get().equals(0))

    def _guess_spans(self, top: Size) -> list[Var]:
        """Returns the bits of the spans that look shown and of those that look hidden, by their tiles' corners."""
        k, zero = self._k, dict.fromkeys(self._step.matmuls, self._k.constant(0, F32))
        shown, present = k.cell(k.index(0)), k.cell(k.index(0))
        queries = [k.clamp(top + i, self._queries) for i in (0, self._height - 1)]
        with k.loop(ceil_div(self._tiles, k.lanes)) as iteration:
            tile = k.clamp(iteration * k.lanes + k.lane, self._tiles)
            keys = [k.clamp(tile * TILE + j, self._keys) for j in (0, TILE - 1)]
            corners = [self._elements.read(self._logits, (*self._batch, i, j), zero) for i in queries for j in keys]
            bit = k.index(1) << k.index(tile) / k.index(self._span)
            shown.set(shown.get() | reduce(Var.__and__, (x < LOOKS_HIDDEN for x in corners)).select(k.index(0), bit))
            present.set(present.get() | bit)
        some, every = self._union(shown.get()), self._union(present.get())
        return [some, every ^ some]

    def _ceiling(self, spans: Var, top: Size) -> Var:
        """Returns an upper bound on the logits in these spans.

        It is infinite or NaN if the spans hold such a number.
        """
        k, (scores,) = self._k, self._step.matmuls
        finite, bound = self._magnitudes(spans, top)
        highest = k.cell(finite.select(k.constant(-math.inf, F32), math.inf))
        with self._rows(top, self._height, self._queries, TILE) as rows:
            self._columns(self._logits, rows, 0, TILE, {scores: bound})  # What depends on a row alone is then known.
            with self._each_tile(spans) as first:
                columns = self._columns(self._logits, rows, first, TILE, {scores: bound})
                own = (where(exists, reduce(maximum_of, logits), -math.inf) for logits, exists in columns)
                highest.set(maximum_of(reduce(maximum_of, own), highest.get()))
        return all_reduce(maximum_of, [highest.get()], k.lanes)[0]

    def _magnitudes(self, spans: Var, top: Size) -> tuple[Var, Var]:
        """Returns whether all that matters in these spans is finite, and a bound on their scores.

        A mask that only selects hides even an infinite score, so the queries and the keys need not be read.
        """
        k, (queries, keys) = self._k, self._step.matmuls[0].inputs
        depth, features = int(queries.shape[-1]), int(self._values.shape[-1])
        selects = all(_only_selects(value) for value, _ in _chain_from_scores(self._step))
        with self._each_tile(spans & (self._checked_spans.get() ^ -1)) as first:
            self._include_magnitudes(self._largest_value, self._values, (first, 0), (TILE, features))
            if not selects:
                self._include_magnitudes(self._largest_key, keys, (0, first), (depth, TILE))
        self._checked_spans.set(self._checked_spans.get() | spans)
        finite = self._largest_value.get() < INFINITY_BITS
        if selects:
            return finite, k.constant(math.inf, F32)
        self._include_magnitudes(largest_query := k.cell(k.index(0)), queries, (top, 0), (self._height, depth))
        query, key = all_reduce(_signed_maximum, [largest_query.get(), self._largest_key.get()], k.lanes)
        bound = k.op(Op.Bitcast, F32, query) * k.op(Op.Bitcast, F32, key) * (2 * depth)  # Twice, for the rounding.
        return finite & (_signed_maximum(query, key) < INFINITY_BITS), bound

    def _include_magnitudes(self, largest: Cell, matrix: Value, corner: Place, shape: tuple[int, int]) -> None:
        """Raises `largest` to the magnitudes in a block. They are compared as bits, where NaN is above infinity."""
        order = -1 if is_transposed(matrix) else 1  # So that the loads coalesce.
        (top, left), (height, width) = corner[::order], shape[::order]
        with self._rows(top, height, matrix.shape[-2:][::order][0], width) as rows:
            for column, exists in self._columns(matrix, rows, left, width, {}, order):
                own = reduce(_signed_maximum, (self._k.op(Op.Bitcast, I32, x) & 0x7FFFFFFF for x in column))
                largest.set(_signed_maximum(largest.get(), where(exists, own, 0)))

    def _row_spread(self, width: int) -> Spread:
        """Returns how the lanes share a row of a block. Lanes that are left over take other rows."""
        k, each = self._k, 1 if self._k.target.uniform_pointers else self._k.target.vector_width
        lanes = k.lanes if k.target.subgroup_is_simd else 1 << (math.ceil(width / each) - 1).bit_length()
        return Spread(min(lanes, k.lanes), each)

    @contextmanager
    def _rows(self, top: Size, height: int, bottom: Size, width: int) -> Iterator[list[Size]]:
        """Runs the body for this lane's rows of a block, a few at a time. A GPU's outputs fill most registers."""
        k, share = self._k, self._row_spread(width)
        most = MOST_VECTORS if k.target.subgroup_is_simd else k.target.accumulators // 4
        down, in_a_row = k.lanes // share.lanes, math.ceil(width / share.width) * share.each
        unrolled = min(math.ceil(most / in_a_row) * down, height)
        with k.loop(ceil_div(height, unrolled)) as step:
            own = (step * unrolled + i + k.lane // share.lanes for i in range(0, unrolled, down))
            yield [k.clamp(top + k.clamp(i, height), bottom) for i in own]

    def _columns(
        self, matrix: Value, rows: list[Size], left: Size, width: int, given: dict[Value, Var], order: int = 1
    ) -> list[tuple[list[Var], Var | None]]:
        """For each of this lane's columns of a block, returns its elements in these rows and whether it exists."""
        k, share, right = self._k, self._row_spread(width), matrix.shape[-2:][::order][1]
        return [
            (
                [self._elements.read(matrix, (*self._batch, *(i, left + j)[::order]), given) for i in rows],
                k.inside((j, width), (left + j, right)),
            )
            for run in range(math.ceil(width / share.width))
            for j in share.indices(run, k.lane % share.lanes)
        ]

    @contextmanager
    def _each_tile(self, spans: Var) -> Iterator[Size]:
        """Runs the body for the first key of each tile in these spans."""
        k, rest = self._k, self._k.cell(spans)
        with k.do_while(1, uniform=True) as again:
            with self._next_run(rest) as (first, tiles), k.loop(tiles, self._tiles) as tile:
                yield k.assume_below(first + tile, self._tiles) * TILE
            again(~rest.get().equals(0))

    @contextmanager
    def _next_run(self, spans: Cell) -> Iterator[tuple[Size, Size]]:
        """Takes the lowest run of set bits out of `spans`. If there is one, gives its first tile and their number."""
        k, word = self._k, spans.get()
        carried = word + (word & -word)  # The carry clears the run, and sets the bit after it.
        spans.set(word & carried)
        first, end = (x.call(Glsl.FindILsb).call(Glsl.UMin, SPANS) * k.index(self._span) for x in (word, carried))
        with k.when(~word.equals(0), uniform=True):
            tiles = end.call(Glsl.SMin, k.index(self._tiles)) - first
            yield k.symbol(first, self._tiles, varying=False), k.symbol(tiles, self._tiles + 1, varying=False)

    def _union(self, spans: Var) -> Var:
        """Returns the spans that any lane has, in a form that the driver sees as uniform, so its loops stay scalar.

        On a GPU, shuffles here would keep their lane numbers in registers all through the kernel.
        """
        k = self._k
        if k.target.subgroup_is_simd:
            return k.broadcast(all_reduce(Var.__or__, [spans], k.lanes)[0], 0)
        shared, order = Shared(k, I32, 1), (k.module.word(Scope.Workgroup), k.module.word(RELAXED))
        with k.when(k.index(k.lane).equals(0)):
            shared[0] = [k.index(0)]
        barrier(k)
        k.emit(Op.AtomicOr, k.module.scalar(I32), shared.pointer(0), *order, spans.id)
        barrier(k)
        return shared[0][0]


def _signed_maximum(a: Var, b: Var) -> Var:
    return a.call(Glsl.SMax, b)
