"""Softmax, attention and the normalisations. Each stays whole, since Lahar makes one kernel of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers
from lahar.graphs.formats.aten.types import Number, is_symbolic


def _fixed(number: Number, what: str) -> Any:
    if is_symbolic(number):
        raise UnsupportedError(f"its {what} depends on the call")
    return number


def _or_filled(b: AtenBuilder, given: Tensor | None, fill: float, shape: Sequence[Number]) -> Any:
    return b.expand(b.widened(fill), shape) if given is None else b.widened(given)


@lowers(aten._softmax.default)
def softmax(b: AtenBuilder, x: Tensor, dim: int, half_to_float: bool = False) -> Any:
    return b.Softmax(b.widened(x), axis=dim) if x.rank else b.Exp(b.widened(x) - b.widened(x))


@lowers(aten._log_softmax.default)
def log_softmax(b: AtenBuilder, x: Tensor, dim: int, half_to_float: bool) -> Any:
    return b.LogSoftmax(b.widened(x), axis=dim) if x.rank else b.widened(x) - b.widened(x)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    b: AtenBuilder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: Number | None = None,
) -> Any:
    if dropout_p:
        raise UnsupportedError("it has dropout")
    # ONNX pads a mask whose last axis is short, where PyTorch broadcasts it.
    is_short = attn_mask is not None and attn_mask.shape[-1:] != key.shape[2:3]
    mask = b.expand(attn_mask, key.shape[2:3]) if attn_mask is not None and is_short else attn_mask
    return b.Attention(query, key, value, mask, is_causal=int(is_causal), scale=_fixed(scale, "scale")), None


@lowers(aten.native_layer_norm.default)
def layer_norm(
    b: AtenBuilder, x: Tensor, shape: Sequence[Number], weight: Tensor | None, bias: Tensor | None, eps: Number
) -> Any:
    scale, shift = _or_filled(b, weight, 1, shape), None if bias is None else b.widened(bias)
    stash = 11 if x.dtype == np.float64 else 1  # ONNX's numbers for the type of the statistics.
    options = {"axis": -len(shape), "epsilon": _fixed(eps, "epsilon"), "stash_type": stash}
    return b.LayerNormalization(b.widened(x), scale, shift, outputs=3, **options)


@lowers(aten._fused_rms_norm.default)
def rms_norm(b: AtenBuilder, x: Tensor, shape: Sequence[Number], weight: Tensor | None, eps: Number | None) -> Any:
    wide = b.widened(x)
    epsilon = float(np.finfo(wide.dtype).eps) if eps is None else _fixed(eps, "epsilon")
    return b.RMSNormalization(wide, _or_filled(b, weight, 1, shape), axis=-len(shape), epsilon=epsilon), None


@lowers(aten.native_group_norm.default)
def group_norm(
    b: AtenBuilder, x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_groups_and_eps: Number
) -> Any:
    batch, channels, pixels, groups, eps = sizes_groups_and_eps
    scale, shift = _or_filled(b, weight, 1, [channels]), _or_filled(b, bias, 0, [channels])
    options = {"num_groups": _fixed(groups, "number of groups"), "epsilon": _fixed(eps, "epsilon")}
    result = b.GroupNormalization(b.widened(x), scale, shift, **options)
    if not (b.is_used(1) or b.is_used(2)):
        return result, None, None
    rows = b.reshape(b.widened(x), [batch, groups, channels // groups * pixels])
    _, *statistics = b.LayerNormalization(
        rows, b.widened(1), epsilon=eps, stash_type=11 if x.dtype == "f8" else 1, outputs=3
    )
    return result, *(b.reshape(statistic, [batch, groups]) for statistic in statistics)


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    b: AtenBuilder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: Number,
    eps: Number,
) -> Any:
    scale, shift = _or_filled(b, weight, 1, mean.shape), _or_filled(b, bias, 0, mean.shape)
    operands = b.widened(x), scale, shift, b.widened(mean), b.widened(variance)
    no_statistics = b.constant(np.zeros(0, np.float32))
    return b.BatchNormalization(*operands, epsilon=_fixed(eps, "epsilon")), no_statistics, no_statistics


@decomposes(aten._native_batch_norm_legit_functional.default)
def updating_batch_norm(*arguments: Any) -> Any:
    """It only updates its statistics in training, and is otherwise the operator above."""
    x, weight, bias, mean, variance, training, momentum, eps = arguments
    if training:
        return torch._decomp.decomposition_table[aten._native_batch_norm_legit_functional.default](*arguments)
    return *aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps), mean, variance


for _operator in (
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._batch_norm_with_update_functional.default,
    aten._weight_norm_interface.default,
):
    decomposes(_operator)(torch._decomp.decomposition_table[_operator])
