"""A decoder with the shape of SmolLM2-135M and random 4-bit weights, for timing a token with no download."""

from typing import Any, NamedTuple

import numpy as np

from lahar._cli.sample_graphs import noise
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.model.builder import GraphBuilder
from lahar.graphs.model.graph import Graph

LAYERS, VOCABULARY, FEED_FORWARD = 30, 49152, 1536
HEADS, KV_HEADS, HEAD = 9, 3, 64
HIDDEN, BLOCK = HEADS * HEAD, 32

CONTEXT, POSITIONS = 128, 256
"""How many tokens its cache starts with, and how many it can take in all."""


class Decoder(NamedTuple):
    graph: Graph
    cache: dict[str, Array]


def random_decoder() -> Decoder:
    """No two of its weights are equal, since a device would hold those once."""
    b, random = GraphBuilder(), np.random.default_rng(0)
    cache: dict[str, Array] = {}
    presents: dict[str, Any] = {}

    def project(x: Any, inner: int, outer: int) -> Any:
        codes = random.integers(0, 256, (outer, inner // BLOCK, BLOCK // 2), np.uint8)
        scales = random.uniform(-0.25, 0.25, outer * inner // BLOCK).astype(np.float32) * inner**-0.5
        return b.MatMulNBits(x, codes, scales, K=inner, N=outer, block_size=BLOCK, accuracy_level=4)

    def normalize(x: Any) -> Any:
        return b.RMSNormalization(x, random.uniform(0.5, 1.5, HIDDEN).astype(np.float32))

    def attend(x: Any, layer: int) -> Any:
        qkv = project(x, HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD)
        names = f"{layer}.key", f"{layer}.value"
        pasts = [b.input(f"past.{name}", "float32", (1, KV_HEADS, "past", HEAD)) for name in names]
        options = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1, "outputs": 3}
        attended, *grown = b.GroupQueryAttention(qkv, None, None, *pasts, position, total, *rotations, **options)
        for name, present in zip(names, grown, strict=True):
            cache[f"past.{name}"] = random.standard_normal((1, KV_HEADS, CONTEXT, HEAD), np.float32)
            presents[f"present.{name}"] = present
        return project(attended, HIDDEN, HIDDEN)

    def feed_forward(x: Any) -> Any:
        gate, up = (project(x, HIDDEN, FEED_FORWARD) for _ in range(2))
        return project(gate * b.Sigmoid(gate) * up, FEED_FORWARD, HIDDEN)

    x, mask = b.input("embedding", "float32", (1, 1, HIDDEN)), b.input("mask", "int32", (1, "total"))
    position, total = b.ReduceSum(mask, [1], keepdims=0) - 1, b.Cast(b.Gather(b.Shape(mask), 1), to="int32")
    angles = np.outer(np.arange(POSITIONS), 1e5 ** -np.linspace(0, 1, HEAD // 2, endpoint=False)).astype(np.float32)
    rotations = b.constant(np.cos(angles)), b.constant(np.sin(angles))
    for layer in range(LAYERS):
        x += attend(normalize(x), layer)
        x += feed_forward(normalize(x))
    return Decoder(b.build({"y": project(normalize(x), HIDDEN, VOCABULARY), **presents}), cache)


def token_at(position: int) -> dict[str, Array]:
    return {"embedding": np.roll(noise(1, 1, HIDDEN), position), "mask": np.ones((1, position + 1), np.int32)}
