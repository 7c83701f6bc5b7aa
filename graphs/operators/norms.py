"""Softmax and the normalisations. Fusion makes one kernel of each, but for the group norm."""

from collections.abc import Iterable, Sequence

from lahar.graphs.ir import arrays
from lahar.graphs.ir.arrays import axis_of, mean, move_axis, pad, pick, reduce, repeat, reshape, slide
from lahar.graphs.ir.primitives import Reshape
from lahar.graphs.ir.sizes import Shape
from lahar.graphs.ir.values import Value, apply, broadcast, cast, where
from lahar.graphs.operators.arithmetic import onnx_dtype
from lahar.graphs.operators.operands import expect, expect_broadcast
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator


def _softmax(x: Value, axes: Sequence[int]) -> Value:
    return cast(arrays.softmax(widened(x), axes), x.dtype)


def _log_softmax(x: Value, axes: Sequence[int]) -> Value:
    wide = widened(x)
    shifted = wide - reduce("maximum", wide, axes)
    powers = apply("exp", shifted)
    # The largest term is 1, beside which the others may vanish. So it is summed apart, and left to log1p.
    top = apply("equal", shifted, 0)
    others = reduce("add", where(top, 0, powers), axes) + (reduce("add", cast(top, wide.dtype), axes) - 1)
    return cast(shifted - apply("log1p", others), x.dtype)


def _from(x: Value, axis: int) -> range:
    return range(axis_of(x.rank, axis), x.rank)


@operator("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return _softmax(x, [axis])


@operator("Softmax")
def flattening_softmax(x: Value, *, axis: int = 1) -> Value:
    return _softmax(x, _from(x, axis))


@operator("LogSoftmax", since=13)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return _log_softmax(x, [axis])


@operator("LogSoftmax")
def flattening_log_softmax(x: Value, *, axis: int = 1) -> Value:
    return _log_softmax(x, _from(x, axis))


def _standardize(x: Value, axes: Iterable[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The standardized values, their mean, and the inverse of their deviation, all in fp32 at least."""
    wide, axes = widened(x), list(axes)
    centre = mean(wide, axes)
    centred = wide - centre
    inverse = 1 / apply("sqrt", mean(centred * centred, axes) + epsilon)
    return centred * inverse, centre, inverse


def per_channel(vector: Value, rank: int) -> Value:
    return reshape(vector, vector.shape + (1,) * (rank - 1 - vector.rank))


def _expect_alike(shape: Shape, **parameters: Value) -> None:
    for name, parameter in parameters.items():
        expect(name, parameter, shape)


@operator("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    expect_broadcast("scale", scale, x.shape)
    expect_broadcast("bias", bias, x.shape)
    result, centre, inverse = _standardize(x, _from(x, axis), epsilon)
    result *= widened(scale)
    return [
        cast(result + widened(bias) if bias is not None else result, x.dtype),
        cast(centre, onnx_dtype(stash_type or 1)),
        cast(inverse, onnx_dtype(stash_type or 1)),
    ]


def rms_norm_with_scale(x: Value, scale: Value, axis: int, epsilon: float) -> list[Value]:
    """The result, and what each row was multiplied by."""
    expect_broadcast("scale", scale, x.shape)
    wide = widened(x)
    inverse = 1 / apply("sqrt", mean(wide * wide, _from(x, axis)) + epsilon)
    return [cast(cast(wide * inverse, widened(scale).dtype) * widened(scale), scale.dtype), cast(inverse, "f4")]


@operator("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    return rms_norm_with_scale(x, scale, axis, epsilon)[0]


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    _expect_alike(x.shape[1:2], scale=scale, bias=bias)
    if (image := _ungrouped(x)) is not None:
        result = group_norm_scaled_by_group(image, scale, bias, num_groups=int(x.shape[1]), epsilon=epsilon)
        return reshape(result, x.shape)
    return cast(scale_bias(_standardize(x, range(2, x.rank), epsilon)[0], scale, bias), x.dtype)


def _ungrouped(x: Value) -> Value | None:
    """The image that was reshaped to (batch, groups, rest), which is how PyTorch exports a group norm."""
    if x.primitive != Reshape() or x.rank != 3 or (image := x.inputs[0]).rank < 3 or image.shape[0] != x.shape[0]:
        return None
    channels, groups = image.shape[1], x.shape[1]
    return image if isinstance(channels, int) and isinstance(groups, int) and groups and not channels % groups else None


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
) -> list[Value]:
    _expect_alike(scale.shape, bias=bias, mean=centre, variance=variance)
    expect("scale", scale, (x.shape[1:2] if spatial else x.shape[1:]) or [1])
    wide, running, running_dtype = widened(x), [], centre.dtype
    scale, bias, centre, variance = (per_channel(cast(v, wide.dtype), x.rank) for v in (scale, bias, centre, variance))
    if training_mode:
        axes, before = [0, *range(2, x.rank)], (centre, variance)
        centre = mean(wide, axes)
        variance = mean((wide - centre) * (wide - centre), axes)
        running = [old * momentum + new * (1 - momentum) for old, new in zip(before, (centre, variance), strict=True)]
    factor = scale / apply("sqrt", variance + epsilon)
    result = cast(wide * factor + (bias - centre * factor), x.dtype)
    return [result, *(cast(reshape(statistic, [statistic.count]), running_dtype) for statistic in running)]


@operator("GroupNormalization", since=21)
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    _expect_alike(x.shape[1:2], scale=scale, bias=bias)
    # Each channel's moments come first, so the image is read in the order that it is stored, with its channels last.
    wide, space = widened(x), range(2, x.rank)
    means = mean(wide, space)
    centred = wide - means
    channels = x.shape[0], num_groups, x.shape[1] // num_groups

    def group_mean(moments: Value) -> Value:
        """For each channel, that of its group."""
        return broadcast(reduce("add", reshape(moments, channels), [2]), channels) / channels[2]

    centres = reshape(group_mean(means), means.shape)
    apart = means - centres
    inverses = 1 / apply("sqrt", group_mean(mean(centred * centred, space) + apart * apart) + epsilon)
    return cast(scale_bias((wide - centres) * reshape(inverses, means.shape), scale, bias), x.dtype)


@operator("GroupNormalization", since=18)
def group_norm_scaled_by_group(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    _expect_alike((num_groups,), scale=scale, bias=bias)
    scale, bias = (repeat(vector, 0, x.shape[1] // num_groups) for vector in (scale, bias))
    return group_norm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    centred = widened(x) - mean(widened(x), axes or range(x.rank))
    return cast(centred / (apply("sqrt", mean(centred * centred, axes or range(x.rank))) + epsilon), x.dtype)


@operator("LpNormalization", choices={"p": (1, 2)})
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = widened(x)
    size = (
        reduce("add", apply("absolute", wide), [axis]) if p == 1 else apply("sqrt", reduce("add", wide * wide, [axis]))
    )
    return cast(where(apply("equal", size, 0), 0, wide / size), x.dtype)


@operator("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    wide = move_axis(widened(x), 1, -1)
    neighbours = slide(pad(wide * wide, [((size - 1) // 2, size // 2)]), (size,), (1,), (1,))
    energy = bias + alpha / size * pick(reduce("add", neighbours, [-1]), -1, 0)
    return cast(move_axis(wide / apply("power", energy, beta), -1, 1), x.dtype)


@operator("ScaleBias", domain="lahar", since=1)
def scale_bias(x: Value, scale: Value, bias: Value) -> Value:
    """x * scale + bias, with one of each for a channel."""
    scale, bias = (per_channel(widened(vector), x.rank) for vector in (scale, bias))
    expect_broadcast("scale", scale, x.shape)
    expect_broadcast("bias", bias, x.shape)
    return cast(widened(x) * scale + bias, x.dtype)


@operator("PooledNormalization", domain="lahar", since=1)
def pooled_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    """InstanceNormalization, with each channel's mean and variance taken over the whole batch."""
    return cast(scale_bias(_standardize(x, [0, *range(2, x.rank)], epsilon)[0], scale, bias), x.dtype)
