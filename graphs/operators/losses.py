"""The classification losses."""

import math

from lahar.graphs.ir.arrays import full, gather, insert_axis, pick, reduce, reshape, take_along
from lahar.graphs.ir.values import Value, apply, cast, where
from lahar.graphs.operators.indexing import checked
from lahar.graphs.operators.norms import log_softmax
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator

_REDUCTIONS = {"reduction": ("none", "sum", "mean")}


@operator("NegativeLogLikelihoodLoss", choices=_REDUCTIONS)
def negative_log_likelihood(
    x: Value, indices: Value, weights: Value | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Value:
    expect("targets", indices, (x.shape[0], *x.shape[2:]))
    expect("weights", weights, [x.shape[1]])
    if reduction == "mean" and indices.count == 0:  # Some drivers leave a constant 0 / 0 unwritten.
        return full((), math.nan, x.dtype)
    ignored = full((), False, bool) if ignore_index is None else apply("equal", indices, ignore_index)
    labels = checked(where(ignored, 0, indices), x.shape[1])
    shares = where(
        ignored,
        0,
        gather(widened(weights), labels, 0) if weights is not None else full(labels.shape, 1, widened(x).dtype),
    )
    losses = where(ignored, 0, -pick(take_along(widened(x), insert_axis(labels, 1), 1), 1, 0) * shares)
    total, count = (reshape(reduce("add", terms, range(losses.rank)), ()) for terms in (losses, shares))
    return cast({"none": losses, "sum": total, "mean": total / count}[reduction], x.dtype)


@operator("SoftmaxCrossEntropyLoss", choices=_REDUCTIONS)
def softmax_cross_entropy(
    x: Value, indices: Value, weights: Value | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> list[Value]:
    logs = log_softmax(widened(x), axis=1)
    loss = negative_log_likelihood(logs, indices, weights, ignore_index=ignore_index, reduction=reduction)
    return [cast(loss, x.dtype), cast(logs, x.dtype)]
