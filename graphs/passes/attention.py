"""Finds a softmax that is multiplied by values, and makes the two one primitive, for flash attention."""

import numpy as np

from lahar.graphs.ir.arrays import narrow, pick, reduce, reshape
from lahar.graphs.ir.layout import keeps_order
from lahar.graphs.ir.primitives import Attention, Map, MatMul, Softmax
from lahar.graphs.ir.sizes import Size, product
from lahar.graphs.ir.steps import zeroes_nan
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, apply, broadcast, cast, make, where
from lahar.graphs.passes.rewrite import Context

WIDEST_HEAD = 256
"""The most features in a fused head. A lane's share of the result has to fit in its registers."""

FEW_QUERIES = 8
LONGEST_CHAIN = 16
"""The most elementwise operations that are looked through, from the logits back to the matmul of scores."""

MOST_SCORES = 1 << 20
"""The most scores of one head that a software driver stores. Up to here, two matmuls are faster than one kernel."""

MANY_KEYS, PARTS = 512, 16
"""Past `MANY_KEYS`, a few queries leave most of a GPU idle, so the keys are cut into `PARTS`."""


def are_few_queries(queries: Size) -> bool:
    """Whether attention is for so few queries, as in decoding, that each key is used about once."""
    return isinstance(queries, int) and queries <= FEW_QUERIES


def fuse_attention(value: Value, context: Context) -> Value | None:
    """Replaces a matmul of a softmax's probabilities by an `Attention`, where that is faster."""
    target, floats = context.target, (np.float16, np.float32)
    if not target.runs_kernels or not isinstance(value.primitive, MatMul) or value.dtype not in floats:
        return None
    (probabilities, values), features, readers = value.inputs, value.shape[-1], context.readers

    # Walk back from the matmul to a softmax that nothing else reads.
    source = probabilities
    while readers[source] == 1 and (keeps_order(source) or source.primitive == Map("cast")):
        source = source.inputs[0]
        if source.dtype not in floats:
            return None
    if no_nan := readers[source] == 1 and _only_zeroes_nan(source, context):
        source = source.inputs[2]  # where(x != x, 0, x) reads x three times.
    if not isinstance(softmax := source.primitive, Softmax) or readers[source] > (3 if no_nan else 1):
        return None

    # The kernels need a softmax along the keys and a narrow head, and must be worth using.
    queries, keys = probabilities.shape[-2:]
    along_rows = softmax.axes == (source.rank - 1,) and source.shape[-1] == keys
    if not along_rows or not isinstance(features, int) or not 0 < features <= WIDEST_HEAD:
        return None
    if not (target.tiles_attention(features) or are_few_queries(queries) or queries * keys > MOST_SCORES):
        return None
    logits = _with_scores_marked(source.inputs[0], context, LONGEST_CHAIN)
    inputs = [reshape(source.inputs[0] if logits is None else logits, probabilities.shape), values]
    if _leaves_cores_idle(value, target) and keys > MANY_KEYS:
        return cast(_in_parts(Attention(softmax.zero_if_masked, no_nan, PARTS), inputs), value.dtype)
    return make(Attention(softmax.zero_if_masked, no_nan), inputs, value.shape, value.dtype)


def _with_scores_marked(x: Value, context: Context, most: int) -> Value | None:
    """Returns the logits with their matmul marked as `scores`, or None if no unshared elementwise work leads to one."""
    if context.readers[x] > 1 or not most:
        return None
    if x.primitive == MatMul() and x.dtype.kind == "f":
        return make(MatMul(scores=True), x.inputs)
    for place, source in enumerate(x.inputs if isinstance(x.primitive, Map) or keeps_order(x) else ()):
        if not source.folded and (marked := _with_scores_marked(source, context, most - 1)) is not None:
            return make(x.primitive, [*x.inputs[:place], marked, *x.inputs[place + 1 :]], x.shape, x.dtype)
    return None


def _only_zeroes_nan(value: Value, context: Context) -> bool:
    """Whether a value turns NaN into zero, and nothing else reads its condition."""
    return zeroes_nan(value) and context.readers[value.inputs[0]] == context.readers[value.inputs[0].inputs[0]] == 1


def _leaves_cores_idle(value: Value, target: Target) -> bool:
    if not (target.needs_many_workgroups and target.subgroup > 1 and are_few_queries(value.shape[-2])):
        return False
    heads = product(size for size in value.shape[:-2] if isinstance(size, int))
    return heads < 2 * target.cores


def _in_parts(attention: Attention, inputs: list[Value]) -> Value:
    """Computes attention by flash decoding: each part of the keys gets a workgroup, and one more kernel merges them."""
    parts, features = make(attention, inputs, dtype=np.float32), inputs[1].shape[-1]
    weighted = narrow(parts, -1, 0, features)
    tops, sums = (broadcast(narrow(parts, -1, features + place, 1), weighted.shape) for place in range(2))
    scales = apply("exp", tops - reduce("maximum", tops, [-2]))
    total = reduce("add", scales * sums, [-2])
    if attention.zeroes_nan:
        scales, factor = where(apply("equal", scales, scales), scales, 0), where(total > 0, 1 / total, 0)
    else:
        factor = where(apply("equal", total, 0), 0 if attention.zero_if_masked else np.nan, 1 / total)
    return pick(reduce("add", scales * weighted, [-2]) * factor, -2, 0)
