"""Fits linear attention to one kernel: a very long prompt goes in chunks, and its operands share a binding if need be.

Both results of a call are rewritten together, since they are one step only while they have the same inputs.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from lahar.graphs.ir.arrays import copy, narrow, pick
from lahar.graphs.ir.primitives import LinearAttention, Primitive
from lahar.graphs.ir.sizes import Size
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, make
from lahar.graphs.passes.lowering.splitting import concat_in_stages
from lahar.graphs.passes.rewrite import Context, rewriting

LONGEST_LOOP = 16384
"""How many tokens, times the queries of a head, one dispatch takes. That is some milliseconds on a GPU."""


def lower_linear_attention(results: Sequence[Value], target: Target) -> list[Value]:
    calls: dict[tuple[Primitive, tuple[Value, ...]], list[Value]] = {}

    def lower(value: Value, context: Context) -> Value | None:
        if not isinstance(primitive := value.primitive, LinearAttention) or not target.runs_kernels:
            return None
        if (call := (primitive.call, value.inputs)) not in calls:
            calls[call] = _in_chunks(primitive, value.inputs, target)
        return calls[call][primitive.output]

    return rewriting(lower, on=LinearAttention)(results, target)


def _chunk_length(primitive: LinearAttention, inputs: Sequence[Value], target: Target) -> int:
    """Returns how many tokens one dispatch takes. A workgroup touches all of them, so they must fit one binding.

    The operands may all be slices of one tensor, with padded rows. A tensor that is reached by address has no limit.
    """
    _, q, k, v = inputs[:4]
    heads, queries = int(v.shape[2]), int(q.shape[3] // k.shape[3])
    states = k.shape[3] * v.shape[3] if primitive.keep == v.shape[1] else 0
    widest = int(max(sum(x.shape[3] for x in inputs[1:]), queries * v.shape[3], states)) + target.vector_width
    fitting = (target.binding_bytes // v.dtype.itemsize - target.alignment) // (heads * widest)
    return max(min(LONGEST_LOOP // queries, LONGEST_LOOP if target.uniform_pointers else fitting), 1)


def _in_chunks(primitive: LinearAttention, inputs: Sequence[Value], target: Target) -> list[Value]:
    """Returns both results, computed a chunk of tokens at a time.

    Each chunk starts from the state of the one before.
    """
    state, *series = inputs
    tokens, length = series[0].shape[1], _chunk_length(primitive, inputs, target)
    if len(inputs) + 2 > target.bindings:
        whole = copy(concat_in_stages(series, 3, target.max_operands))
        starts = accumulate((x.shape[3] for x in series), initial=0)
        series = [narrow(whole, 3, start, x.shape[3]) for x, start in zip(series, starts, strict=False)]
    if tokens <= length:
        return [make(replace(primitive, output=output), [state, *series]) for output in range(2)]

    results: list[Value] = []
    kept: list[Value] = []
    while (start := length * len(results)) < tokens:
        count = min(tokens - start, length)
        wanted: Size = primitive.keep - (tokens - start - count)  # Later chunks give the rest of the states.
        chunk = [state, *(narrow(x, 1, start, count) for x in series)]
        own = replace(primitive, keep=max(min(wanted, count), 1))
        result, states = (make(replace(own, output=output), chunk) for output in range(2))
        results.append(result)
        if wanted > 0:
            kept.append(states)
        state = pick(states, 1, states.shape[1] - 1)
    return [concat_in_stages(parts, 1, target.max_operands) for parts in (results, kept)]
