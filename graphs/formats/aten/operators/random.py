"""Random numbers, for exported graphs. They have PyTorch's distributions, but not its numbers."""

from typing import Any

import numpy as np
import torch

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, lowers
from lahar.graphs.formats.aten.types import Number

_BITS = 24
"""How many random bits a uniform draw has."""


def _uniform(b: AtenBuilder) -> Any:
    return b.RandomUniformLike(b.full(b.result.shape, 0, np.float32))


def _integers(b: AtenBuilder, draws: int) -> Any:
    """Uniform int64 from 0 to 2 ** (24 × draws), wrapping around."""
    low = b.cast(_uniform(b) * 2.0**_BITS, np.int64)
    return low if draws == 1 else _integers(b, draws - 1) * 2**_BITS + low


@lowers(aten.rand, aten.rand_like)
def rand(b: AtenBuilder, *like: Any, **options: Any) -> Any:
    """A short float keeps only the bits that it can hold, so that none is rounded up to 1."""
    steps = 2 / torch.finfo(b.result.fake.dtype).eps
    return b.Floor(_uniform(b) * steps) / steps if steps < 2**_BITS else _uniform(b)


@lowers(aten.uniform.default)
def uniform(b: AtenBuilder, like: Tensor, low: Number = 0, high: Number = 1, **options: Any) -> Any:
    return b.widened(rand(b)) * b.widened(high - low) + b.widened(low)


@lowers(aten.randn, aten.randn_like)
def randn(b: AtenBuilder, *like: Any, **options: Any) -> Any:
    return b.RandomNormalLike(b.full(b.result.shape, 0, np.float32))


@lowers(aten.normal)
def normal(b: AtenBuilder, mean: Tensor | Number = 0, deviation: Tensor | Number = 1, *shape: Any, **_: Any) -> Any:
    return b.widened(randn(b)) * b.widened(deviation) + b.widened(mean)


@lowers(aten.normal_functional)
def normal_like(b: AtenBuilder, like: Tensor, *mean_and_deviation: Number, **options: Any) -> Any:
    return normal(b, *mean_and_deviation)


@lowers(aten.randint, aten.randint_like)
def randint(b: AtenBuilder, *arguments: Any, **options: Any) -> Any:
    """The bounds come after the tensor that the result is like, or else before its shape."""
    *_, low, high = 0, *(arguments[:-1] if isinstance(arguments[-1], list | tuple) else arguments[1:])
    low, high = b.cast(low, np.int64), b.cast(high, np.int64)
    return b.Mod(_integers(b, 3), high - low) + low


@lowers(aten.randperm)
def randperm(b: AtenBuilder, count: Number, **options: Any) -> Any:
    return b.TopK(_integers(b, 2), b.sizes([count]), outputs=2)[1]


@lowers(aten.bernoulli)
def bernoulli(b: AtenBuilder, x: Tensor, chance: Tensor | Number = None, **options: Any) -> Any:
    return _uniform(b) < b.cast(x if chance is None else chance, np.float32)


@lowers(aten.native_dropout)
def dropout(b: AtenBuilder, x: Tensor, share: float, training: bool | None) -> Any:
    if training is False:
        return x, b.full(x.shape, True, bool)
    kept = _uniform(b) >= share
    return b.widened(x) * b.widened(kept) * (1 / (1 - share) if share < 1 else 0), kept
