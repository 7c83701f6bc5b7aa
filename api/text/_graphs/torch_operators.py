"""PyTorch operators that exist only to be exported, each of which becomes one layer in place of many."""

from typing import Any

import torch

from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import lowers

_LIBRARY = torch.library.Library("lahar_text", "DEF")


def _operator(schema: str, result: Any) -> Any:
    """`result` gives an empty tensor of the result's shape, which is all that tracing asks of an operator."""
    name = _LIBRARY.define(schema)
    torch.library.register_fake(f"lahar_text::{name}", result, lib=_LIBRARY)
    return getattr(torch.ops.lahar_text, name).default


linear = _operator("linear(Tensor x, Tensor weight) -> Tensor", lambda x, w: x.new_empty(*x.shape[:-1], len(w)))
rms_norm = _operator("rms_norm(Tensor x, Tensor gain, float epsilon) -> Tensor", lambda x, *_: x.new_empty(x.shape))
cached_attention = _operator(
    "cached_attention(Tensor q, Tensor k, Tensor v, Tensor lengths, Tensor total, int layer, int head_size, "
    "float scale, int window, float softcap) -> Tensor",
    lambda q, *_: q.new_empty(q.shape),
)


@lowers(linear)
def _linear(b: AtenBuilder, x: Tensor, weight: Tensor) -> Any:
    return b.MatMul(x, b.permute(weight, [1, 0]))


@lowers(rms_norm)
def _rms_norm(b: AtenBuilder, x: Tensor, gain: Tensor, epsilon: float) -> Any:
    return b.RMSNormalization(x, gain, epsilon=epsilon)


@lowers(cached_attention)
def _cached_attention(
    b: AtenBuilder, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, total: Tensor, *rest: Any
) -> Any:
    """Adds the layer's KV cache to the graph's inputs. The operands are (batch, sequence, heads × head size)."""
    layer, head_size, scale, window, softcap = rest
    heads, kv_heads = (int(x.shape[2]) // head_size for x in (q, k))
    shape = str(q.shape[0]), kv_heads, "past", head_size
    past = [b.input(f"past_key_values.{layer}.{part}", "float32", shape) for part in ("key", "value")]
    options = {"num_heads": heads, "kv_num_heads": kv_heads, "local_window_size": window, "softcap": softcap}
    return b.GroupQueryAttention(q, k, v, *past, lengths, total, scale=scale, outputs=3, **options)[0]
