"""Softmax and the normalisations. Fusion makes each of them one kernel."""

from collections.abc import Iterable, Sequence

from lahar.graphs.arrays import axis_of, mean, reduce, reshape
from lahar.graphs.errors import UnsupportedError
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator
from lahar.graphs.values import Value, apply, cast


def _softmax(x: Value, axes: Sequence[int], *, log: bool) -> Value:
    wide = widened(x)
    shifted = wide - reduce("maximum", wide, axes)
    powers = apply("exp", shifted)
    total = reduce("add", powers, axes)
    return cast(shifted - apply("log", total) if log else powers * (1 / total), x.dtype)


def _from(x: Value, axis: int) -> range:
    return range(axis_of(x.rank, axis), x.rank)


@operator("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return _softmax(x, [axis], log=False)


@operator("Softmax")
def flattening_softmax(x: Value, *, axis: int = 1) -> Value:
    return _softmax(x, _from(x, axis), log=False)


@operator("LogSoftmax", since=13)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return _softmax(x, [axis], log=True)


@operator("LogSoftmax")
def flattening_log_softmax(x: Value, *, axis: int = 1) -> Value:
    return _softmax(x, _from(x, axis), log=True)


def _standardize(x: Value, axes: Iterable[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The standardized values, their mean, and the inverse of their deviation."""
    wide, axes = widened(x), list(axes)
    centre = mean(wide, axes)
    centred = wide - centre
    inverse = 1 / apply("sqrt", mean(centred * centred, axes) + epsilon)
    return cast(centred * inverse, x.dtype), centre, inverse


def per_channel(vector: Value, rank: int) -> Value:
    return reshape(vector, vector.shape + (1,) * (rank - 1 - vector.rank))


@operator("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    result, centre, inverse = _standardize(x, _from(x, axis), epsilon)
    return [result * scale if bias is None else result * scale + bias, cast(centre, "f4"), cast(inverse, "f4")]


@operator("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    wide = widened(x)
    return cast(wide / apply("sqrt", mean(wide * wide, _from(x, axis)) + epsilon), scale.dtype) * scale


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _standardize(x, range(2, x.rank), epsilon)[0] * per_channel(scale, x.rank) + per_channel(bias, x.rank)


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    centre: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise UnsupportedError("training mode is not supported")
    wide = widened(x)
    scale, bias, centre, variance = (per_channel(cast(v, wide.dtype), x.rank) for v in (scale, bias, centre, variance))
    factor = scale / apply("sqrt", variance + epsilon)
    return cast(wide * factor + (bias - centre * factor), x.dtype)
