"""The operators behind whole modules of `torch.nn`: recurrent layers, and the transformer's fused inference path."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.export import _patches
from torch.fx import Node
from torch.nn import functional

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers
from lahar.graphs.formats.aten.types import is_symbolic, number_of

_CELLS: dict[Any, tuple[str, list[int], dict[str, Any]]] = {
    aten.lstm.input: ("LSTM", [0, 3, 1, 2], {}),
    aten.gru.input: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    aten.rnn_tanh.input: ("RNN", [0], {}),
    aten.rnn_relu.input: ("RNN", [0], {"activations": ["Relu"]}),
}
"""ONNX's operator, PyTorch's gates in ONNX's order, and the attributes for one direction."""

_LOOPED = {
    aten.lstm.input: _patches.register_lstm_while_loop_decomposition,
    aten.gru.input: _patches.register_gru_while_loop_decomposition,
}


@lowers(*_CELLS)
def recurrent(
    b: AtenBuilder,
    x: Any,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """Only an exported program has these whole. There they take any length, which an unrolled loop would not."""
    (op, gates, attributes), ways, each = _CELLS[b.node.target], 1 + bidirectional, 4 if has_biases else 2
    if (train and dropout) or len(weights) != layers * ways * each:
        raise UnsupportedError("it has dropout or a projection")
    initial, hidden = [initial] if isinstance(initial, Tensor) else initial, weights[1].shape[1]
    attributes = {name: value * ways if name == "activations" else value for name, value in attributes.items()}
    attributes |= {"hidden_size": hidden, "direction": "bidirectional" if bidirectional else "forward"}
    rows = [gate * hidden + row for gate in gates for row in range(hidden)]
    x, finals = b.permute(x, [1, 0, 2]) if batch_first else x, []
    for first in range(0, layers * ways, ways):
        w, r, *biases = (
            b.Concat(*(b.Gather(weights[(first + way) * each + kind], [rows]) for way in range(ways)), axis=0)
            for kind in range(each)
        )
        states = [b.Slice(state, [first], [first + ways]) for state in initial]
        bias = b.Concat(*biases, axis=1) if biases else None
        y, *final = getattr(b, op)(x, w, r, bias, None, *states, outputs=1 + len(states), **attributes)
        x = b.Reshape(b.permute(y, [0, 2, 1, 3]), [0, 0, ways * hidden])
        finals.append(final)
    return b.permute(x, [1, 0, 2]) if batch_first else x, *(b.Concat(*x, axis=0) for x in zip(*finals, strict=True))


@contextmanager
def free_lengths_kept(nodes: Iterable[Node]) -> Iterator[None]:
    """To find a recurrent layer's shapes, PyTorch unrolls it and so fixes its length, unless it is told to loop."""
    with ExitStack() as stack:
        for node in nodes:
            if node.target in _LOOPED and is_symbolic(number_of(node.args[0].meta["val"].shape[int(node.args[-1])])):
                stack.enter_context(_LOOPED[node.target]())
        yield


@decomposes(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    width: int,
    heads: int,
    in_weight: torch.Tensor,
    in_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """A mask hides the keys where it is not zero. One of type 1 has a row for each member of the batch."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT / math.sqrt(width // heads)
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    shares = scores.softmax(-1)
    result = functional.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, query.new_empty(0) if not need_weights else shares.mean(1) if average_attn_weights else shares


@decomposes(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(x: torch.Tensor, width: int, heads: int, *rest: Any) -> Any:
    projections, (use_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: torch.Tensor) -> Any:
        return aten._native_multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: torch.Tensor) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *dense[:2])), *dense[2:])

    for block, norm in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, eps)
    return x
