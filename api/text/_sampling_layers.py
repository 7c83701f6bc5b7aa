"""The layers that choose a token from a decoder's logits, in the order that `transformers` uses.

    logits ─▶ penalties ─▶ grammar ─▶ temperature ─▶ top-k, top-p, min-p ─▶ + noise ─▶ the highest

Each filter comes to a *floor*, the lowest logit that it keeps, so the vocabulary is never put in order. With Gumbel
noise added, the highest of the kept logits is a fair sample. A token's noise depends only on its id and on the fed
key, so a change in the logits' last bits seldom changes the winner.

All settings are feeds, which `_sampling_feeds.py` makes. Those with no batch axis choose a branch or set a shape.
Each of their values has a program of its own, so a filter that is not wanted costs nothing.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from lahar.graphs.ir.layers import layers_of
from lahar.graphs.model.builder import GraphBuilder, Result, subgraph
from lahar.graphs.model.graph import Graph
from lahar.graphs.tracing.subgraphs import renamed
from lahar.text._sampling_feeds import PREFIX, UNSEEN, Settings

HOPELESS_GAP = 32.0
"""A token whose logit is so far below the highest, over the temperature, cannot win: the noise is from -3 to 23."""

PIVOTS, ROUNDS = 16, 6
"""The search for the nucleus ends within 2e-6 of its edge, which is less than the logits' own rounding."""


def sampling_layers(dtype: str, vocabulary: int) -> Graph:
    """Returns the graph from a decoder's `logits` to the next token. All its other names begin with `PREFIX`."""
    b = GraphBuilder()
    raw = b.Cast(b.Gather(b.input("logits", dtype, (1, "sequence", vocabulary)), -1, axis=1), to=TensorProto.FLOAT)
    row = b.input("settings", "float32", (1, len(Settings._fields)))
    settings = Settings(*(b.Gather(row, [number], axis=1) for number in range(len(Settings._fields))))

    logits = b.Where(_is_allowed(b, vocabulary), _penalized(b, raw, settings, vocabulary), -np.inf)
    noisy = logits + settings.temperature * _gumbel_noise(b, vocabulary)
    scores = b.Where(logits < _floor(b, logits, settings), -np.inf, noisy)
    token = b.ArgMax(scores, axis=1)
    outputs = {"token": b.Cast(token, to=TensorProto.INT32), "score": b.ReduceMax(scores, [1])}
    return _prefixed(b.build(outputs | _logprobs(b, raw, token, vocabulary)))


def _logprobs(b: GraphBuilder, logits: Result, token: Result, vocabulary: int) -> dict[str, Result]:
    """All are empty if no alternatives are asked for."""
    alternatives, total = b.input("alternatives", "int64", (1,)), b.ReduceLogSumExp(logits, [1])
    top_logits, top_tokens = b.TopK(logits, alternatives, outputs=2)
    wanted, nothing = b.Squeeze(alternatives) > 0, b.constant(np.zeros((1, 0), np.float32))
    # A gather would cost every token a dispatch, since its index is checked even if its result is not wanted.
    chosen = b.ReduceMax(b.Where(b.Equal(b.Range(0, vocabulary, 1), token), logits, -np.inf), [1])
    return {
        "logprob": _either(b, wanted, chosen - total, nothing),
        "top_logprobs": _either(b, wanted, top_logits - total, nothing),
        "top_tokens": top_tokens,
    }


def _either(b: GraphBuilder, condition: Result, chosen: Result, otherwise: Result) -> Any:
    """The condition must be known from the feeds. Then only the value that it chooses is computed."""
    first, second = subgraph(b, [], lambda: [chosen]), subgraph(b, [], lambda: [otherwise])
    return b.If(condition, then_branch=first, else_branch=second)


def _penalized(b: GraphBuilder, logits: Result, settings: Settings, vocabulary: int) -> Any:
    """The repetition penalty is for all tokens so far, as in `transformers`. OpenAI's two are for the reply's."""
    counts = b.Cast(b.input("counts", "int32", (1, vocabulary)), to=TensorProto.FLOAT)
    repeated = b.Where(logits < 0, logits * settings.repetition_penalty, logits / settings.repetition_penalty)
    penalty = b.Where(counts > 0, counts * settings.frequency_penalty + settings.presence_penalty, 0.0)
    return b.Where(counts == UNSEEN, logits, repeated) - penalty


def _is_allowed(b: GraphBuilder, vocabulary: int) -> Any:
    """Unpacks the grammar's mask, which has a bit for each token."""
    words = b.input("allowed", "uint32", (1, -(-vocabulary // 32)))
    bits = b.BitwiseAnd(b.Unsqueeze(words, [2]), np.uint32(1) << np.arange(32, dtype=np.uint32))
    return b.Slice(b.Reshape(bits, [1, -1]), [0], [vocabulary], [1]) > 0


def _floor(b: GraphBuilder, logits: Result, settings: Settings) -> Any:
    """Top-k leaves few enough tokens to sort, and top-p applies to those. Top-p alone needs a search."""
    has_top_k, has_top_p, has_min_p = (b.input(f"has_{name}", "bool", ()) for name in ("top_k", "top_p", "min_p"))
    candidates, no_floor = b.input("candidates", "int64", (1,)), b.constant(np.float32(-np.inf))
    best, _ = b.TopK(logits, candidates, outputs=2)
    highest = _either(b, has_top_k, b.Gather(best, [0], axis=1), b.ReduceMax(logits, [1]))
    gap = _search_nucleus(b, (highest - logits) / settings.temperature, settings.top_p)
    searched = _either(b, has_top_p, highest - gap * settings.temperature, no_floor)
    return b.Max(
        _either(b, has_top_k, _sort_nucleus(b, best, candidates, settings), searched),
        _either(b, has_min_p, highest + b.Log(settings.min_p) * settings.temperature, no_floor),
    )


def _sort_nucleus(b: GraphBuilder, best: Result, candidates: Result, settings: Settings) -> Any:
    """The logit of the last of the top k tokens that has less than top_p of their probability before it."""
    highest = b.Gather(best, [0], axis=1)
    in_top_k = b.Cast(b.Range(0, b.Squeeze(candidates), 1), to=TensorProto.FLOAT) < settings.top_k
    weights = b.Where(in_top_k, b.Exp((best - highest) / settings.temperature), 0.0)
    in_top_p = b.CumSum(weights, 1, exclusive=1) < settings.top_p * b.ReduceSum(weights, [1])
    return b.ReduceMin(b.Where(in_top_k & in_top_p, best, highest), [1])


def _search_nucleus(b: GraphBuilder, gaps: Result, top_p: Result) -> Any:
    """The least gap from the highest logit that takes in top_p of the probability. Each round tries several pivots."""
    weights = b.Exp(-gaps)
    wanted = top_p * b.ReduceSum(weights, [1])
    step, counting = HOPELESS_GAP / PIVOTS, np.arange(PIVOTS, dtype=np.float32)
    pivots = b.constant(step * counting[:, None])
    for is_last in [False] * (ROUNDS - 1) + [True]:
        below = b.ReduceSum(b.Where(gaps < pivots, weights, 0.0), [1])
        too_small = b.Where(below < wanted, pivots, 0.0)
        # The largest of those starts the next round's pivots. Adding before the reduction saves a dispatch.
        offsets = np.array([step], np.float32) if is_last else (step := step / PIVOTS) * counting
        pivots = b.Transpose(b.ReduceMax(too_small + offsets, [0]))
    return pivots


def _gumbel_noise(b: GraphBuilder, vocabulary: int) -> Any:
    key = b.input("key", "uint32", (1, 2))
    bits = b.constant(np.arange(vocabulary, dtype=np.uint32))
    for word in range(2):
        bits = _mixed(b, b.BitwiseXor(bits, b.Gather(key, [word], axis=1)))
    uniform = b.Min((b.Cast(bits, to=TensorProto.FLOAT) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The smallest draws give the largest noise, and `1 - uniform` would round them away. So they take the series.
    exponential = b.Where(uniform < 0.01, uniform * (1 + uniform * (1 / 2 + uniform / 3)), -b.Log(1 - uniform))
    return -b.Log(exponential)


def _mixed(b: GraphBuilder, bits: Any) -> Any:
    """MurmurHash3's finalizer, after which every bit depends on every other."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = b.BitwiseXor(bits, b.BitShift(bits, shift, direction="RIGHT")) * factor
    return bits


def _prefixed(graph: Graph) -> Graph:
    def rename(name: str) -> str:
        return name if name == "logits" else PREFIX + name

    layers = (replace(renamed(layer, rename), name=rename(layer.name)) for layer in layers_of(graph))
    return Graph(layers, {rename(name): declared for name, declared in graph.outputs.items()})
