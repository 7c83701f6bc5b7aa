"""MoE and QMoE: a router chooses `k` experts for each token, and their feed-forward networks' results are mixed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import (
    arange,
    argsort,
    concat,
    flip,
    gather,
    matmul,
    narrow,
    reduce,
    reshape,
    softmax,
    take_along,
)
from lahar.graphs.ir.sizes import product
from lahar.graphs.ir.values import Value, apply, cast, where
from lahar.graphs.operators.activations import gelu, relu, swish
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.microsoft.expert_weights import Projection, Stored
from lahar.graphs.operators.operands import expect

JITTER = 0.01
"""Phi-MoE's, which onnxruntime builds into its sparse mixer."""

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "silu": swish,
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "geglu": lambda x: gelu(x, approximate="tanh"),
}
_CHOICES: dict[str, Sequence[str | int]] = {"activation_type": (*_ACTIVATIONS, "swiglu"), "swiglu_fusion": range(3)}
_BITS = 2, 3, 4, 8


@dataclass(frozen=True)
class _Experts:
    """The attributes that the two operators share."""

    k: int = 1
    normalize_routing_weights: int = 0
    use_sparse_mixer: int = 0
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0

    def fc1_width(self, inner: int, has_fc3: bool) -> int:
        gated = self.activation_type in ("swiglu", "geglu")
        if gated and has_fc3 == bool(self.swiglu_fusion):
            raise GraphError(f"{self.activation_type} needs either a swiglu_fusion of 1 or 2, or else fc3's weights")
        return 2 * inner if gated and not has_fc3 else inner

    def mix(self, x: Value, logits: Value, given: Value | None, projections: list[Projection], inner: int) -> Value:
        """`projections` are fc1, fc2 and perhaps fc3. `given` are the router's weights, if it has any of its own."""
        (first, down, *ups), (experts, hidden, _) = projections, projections[1].weights.shape
        if not 0 < self.k <= experts or (self.use_sparse_mixer and self.k != 2):
            raise GraphError(f"its k, {self.k}, must be from 1 to its {experts} experts, and 2 for the sparse mixer")
        expect("input", x, (None, hidden), (None, None, hidden))
        tokens = product(x.shape[:-1])
        expect("router_probs", logits, (tokens, experts))
        expect("router_weights", given, logits.shape)
        if first.weights.shape[1] != inner:
            up_start, step = (1, 2) if self.swiglu_fusion == 1 else (inner, 1)
            first, ups = first.columns(0, inner, step), [first.columns(up_start, inner, step)]

        # Of equal logits onnxruntime takes the last, and a sort the first. So experts are numbered from the end.
        logits = flip(cast(logits, np.float32), 1)
        chosen = argsort(logits, descending=True, keep=self.k)
        shares = self._shares(logits, chosen, None if given is None else flip(cast(given, np.float32), 1))

        rows = reshape(x, (tokens, 1, 1, hidden))
        gate, *linear = (_projected(rows, each, chosen) for each in (first, *ups))
        y = _projected(self._activated(gate, *linear), down, chosen)
        shares = reshape(shares, (tokens, self.k, 1, 1))
        return cast(reshape(reduce("add", where(shares > 0, shares * y, 0), [1]), x.shape), x.dtype)

    def _shares(self, logits: Value, chosen: Value, given: Value | None) -> Value:
        """How much each chosen expert counts. The caller leaves out those whose share is not positive."""
        if given is not None:
            shares = take_along(given, chosen, 1)
            total = reduce("add", shares, [1])
            return where(apply("equal", total, 0), 0, shares / total) if self.normalize_routing_weights else shares
        if self.use_sparse_mixer:
            return _sparse_mixer(logits, chosen)
        if self.normalize_routing_weights:
            return softmax(take_along(logits, chosen, 1), [1])
        return take_along(softmax(logits, [1]), chosen, 1)

    def _activated(self, gate: Value, linear: Value | None = None) -> Value:
        if self.activation_type != "swiglu":
            activated = _ACTIVATIONS[self.activation_type](gate)
            return activated if linear is None else activated * linear
        assert linear is not None

        def capped(x: Value) -> Value:
            return x if self.swiglu_limit == math.inf else apply("minimum", x, self.swiglu_limit)

        if self.swiglu_limit_after_activation:
            gate = capped(swish(gate, alpha=self.activation_alpha))
        else:
            gate = swish(capped(gate), alpha=self.activation_alpha)
        linear = linear if self.swiglu_limit == math.inf else apply("maximum", capped(linear), -self.swiglu_limit)
        return gate * (linear + self.activation_beta)


def _sparse_mixer(logits: Value, chosen: Value) -> Value:
    """Each of the two experts gets its softmax among the logits that are nearly as high, less the one before it."""
    shares, places = [], arange(logits.shape[1], 2, 1)
    for rank in range(2):
        best = take_along(logits, narrow(chosen, 1, rank, 1), 1)
        far = best - logits > 2 * JITTER * apply("maximum", apply("absolute", logits), best)
        far = far | apply("equal", places, narrow(chosen, 1, 0, 1)) if rank else far
        shares.append(1 / reduce("add", where(far, 0, apply("exp", logits - best)), [1]))
    return concat(shares, 1)


def _projected(rows: Value, projection: Projection, chosen: Value) -> Value:
    """Rows of (tokens, k or 1, 1, depth) through each token's chosen experts, in float32."""
    projection = projection.moved(lambda x: flip(x, 0))
    stack = projection.stack(int(rows.shape[-1]))
    y = cast(matmul(cast(rows, stack.dtype), gather(stack, chosen, 0)), np.float32)
    for function, table in {"multiply": projection.factors, "add": projection.bias}.items():
        y = y if table is None else apply(function, y, reshape(gather(table, chosen, 0), y.shape))
    return y


def _sizes(x: Value, fc2: Value, bits: int = 8) -> tuple[int, int, int]:
    """The number of experts, the hidden size, and the size inside an expert."""
    expect("fc2 weights", fc2, [None] * 3)
    if not x.rank or not (hidden := int(x.shape[-1])) or not fc2.count:
        raise GraphError("its input needs a hidden size, and its experts need weights")
    return int(fc2.shape[0]), hidden, int(fc2.shape[1] * fc2.shape[2]) * 8 // bits // hidden


@microsoft("MoE", choices=_CHOICES)
def mixture_of_experts(
    x: Value,
    logits: Value,
    fc1: Value,
    fc1_bias: Value | None,
    fc2: Value,
    fc2_bias: Value | None = None,
    fc3: Value | None = None,
    fc3_bias: Value | None = None,
    **attributes: Any,
) -> Value:
    layer, (experts, hidden, inner) = _Experts(**attributes), _sizes(x, fc2)
    stored = [
        Stored("fc1", experts, layer.fc1_width(inner, fc3 is not None), hidden, fc1, fc1_bias),
        Stored("fc2", experts, hidden, inner, fc2, fc2_bias),
        *([] if fc3 is None else [Stored("fc3", experts, inner, hidden, fc3, fc3_bias)]),
    ]
    return layer.mix(x, logits, None, [each.floats() for each in stored], inner)


@microsoft(
    "QMoE",
    choices={
        **_CHOICES,
        **{f"{name}expert_weight_bits": _BITS for name in ("", "fc1_", "fc2_", "fc3_")},
        "quant_type": ("int", "fp4", "nvfp4", "fp8"),
        "weights_prepacked": (-1, 0),
    },
    unsupported_inputs=dict(
        enumerate(["fc1_act_scale", "fc2_act_scale", "fc1_act_block_scale", "fc2_act_block_scale"], 17)
    ),
)
def quantized_mixture_of_experts(
    x: Value,
    logits: Value,
    fc1: Value,
    fc1_scales: Value | None,
    fc1_bias: Value | None,
    fc2: Value,
    fc2_scales: Value | None = None,
    fc2_bias: Value | None = None,
    fc3: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zeros: Value | None = None,
    fc2_zeros: Value | None = None,
    fc3_zeros: Value | None = None,
    router_weights: Value | None = None,
    fc1_global: Value | None = None,
    fc2_global: Value | None = None,
    *,
    quant_type: str = "int",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **attributes: Any,
) -> Value:
    """As in onnxruntime, the shares that come from the logits are normalised whatever the attribute says."""
    layer = _Experts(**attributes)
    layer = replace(layer, normalize_routing_weights=1) if router_weights is None else layer
    own_bits = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    bits = [{"int": own or expert_weight_bits, "fp8": 8}.get(quant_type, 4) for own in own_bits]
    experts, hidden, inner = _sizes(x, fc2, bits[1])
    width = layer.fc1_width(inner, fc3 is not None)
    stored = [
        Stored("fc1", experts, width, hidden, fc1, fc1_bias, fc1_scales, fc1_zeros, fc1_global),
        Stored("fc2", experts, hidden, inner, fc2, fc2_bias, fc2_scales, fc2_zeros, fc2_global),
        *([] if fc3 is None else [Stored("fc3", experts, inner, hidden, fc3, fc3_bias, fc3_scales, fc3_zeros)]),
    ]
    if quant_type == "int":
        projections = [each.integers(own, block_size) for each, own in zip(stored, bits, strict=False)]
        projections = [each._replace(accuracy_level=accuracy_level) for each in projections]
    elif any(each.zeros is not None for each in stored):
        raise GraphError(f"a quant_type of {quant_type!r} has no zero points")
    elif quant_type == "fp8":
        projections = [each.fp8(block_size) for each in stored]
    else:
        projections = [each.fp4(32 if quant_type == "fp4" else 16) for each in stored]
    return layer.mix(x, logits, router_weights, projections, inner)
