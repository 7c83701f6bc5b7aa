"""Random operators. Each element hashes its position with a counter, so a recorded run draws anew on each replay."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from lahar.graphs.ir.arrays import arange, full, insert_axis, pick, reduce, reshape, scan
from lahar.graphs.ir.constants import known, random_words
from lahar.graphs.ir.sizes import Shape, product
from lahar.graphs.ir.values import Value, apply, cast, where
from lahar.graphs.operators.arithmetic import onnx_dtype
from lahar.graphs.operators.norms import softmax
from lahar.graphs.operators.registry import operator


def _mixed(x: Value) -> Value:
    """A bijection of uint32 in which each bit affects all. The constants are Chris Wellons's `lowbias32`."""
    for shift, factor in [(16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)]:
        x = apply("xor", x, apply("shift_right", x, shift)) * factor
    return x


def _uniform(shape: Shape, seed: float | None, stream: int = 0) -> Value:
    """float32 in [0, 1). With a seed, a freshly loaded model repeats the same series of draws."""
    words, places = random_words(), cast(arange(product(shape)), np.uint32)
    key = _mixed(pick(words, 0, 0) * 2 + stream) + zlib.crc32(
        repr(places.layer if seed is None else float(seed)).encode()
    )
    key = _mixed(key + pick(words, 0, 1) if seed is None else key)
    bits = _mixed(apply("xor", _mixed(places + key), _mixed(apply("xor", key, 0x5BD1E995))))
    return reshape(cast(apply("shift_right", bits, 8), np.float32) * 2.0**-24, shape)


@operator("RandomUniformLike")
def random_uniform_like(
    like: Value, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return cast(low + (high - low) * _uniform(like.shape, seed), onnx_dtype(dtype) if dtype else like.dtype)


@operator("RandomNormalLike")
def random_normal_like(
    like: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    radius = apply("sqrt", -2 * apply("log", 1 - _uniform(like.shape, seed)))
    normal = radius * apply("cos", 2 * math.pi * _uniform(like.shape, seed, 1))
    return cast(mean + scale * normal, onnx_dtype(dtype) if dtype else like.dtype)


@operator("RandomUniform")
def random_uniform(
    *, shape: Sequence[int], dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return random_uniform_like(full(shape, 0, "f4"), dtype=dtype, high=high, low=low, seed=seed)


@operator("RandomNormal")
def random_normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return random_normal_like(full(shape, 0, "f4"), dtype=dtype, mean=mean, scale=scale, seed=seed)


@operator("Bernoulli")
def bernoulli(x: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    return cast(_uniform(x.shape, seed) < cast(x, np.float32), onnx_dtype(dtype) if dtype else x.dtype)


@operator("Multinomial")
def multinomial(logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    totals = insert_axis(scan("add", softmax(cast(logits, np.float32)), 1), 1)
    draws = _uniform((logits.shape[0], sample_size, 1), seed) * reduce("maximum", totals, [2])
    return cast(pick(reduce("add", cast(totals <= draws, np.int32), [2]), 2, 0), onnx_dtype(dtype))


@operator("Dropout")
def dropout(
    x: Value, ratio: Value | float | None = None, training_mode: Value | None = None, *, seed: int | None = None
) -> list[Value]:
    if training_mode is None or not known(training_mode):
        return [x, full(x.shape, True, bool)]
    share = cast(reshape(ratio, ()), np.float32) if isinstance(ratio, Value) else full((), 0.5, np.float32)
    kept = _uniform(x.shape, seed) >= share
    return [where(kept, x / cast(1 - share, x.dtype), 0), kept]
