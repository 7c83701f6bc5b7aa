"""Small decoders with the patterns of the two usual exporters, and onnxruntime decoding them with a cache of arrays."""

from itertools import count

import numpy as np

import lahar
from tests.answers import as_onnx, normal, onnxruntime_outputs

HEADS, KV_HEADS, HEAD, WIDTH, WIDE, VOCABULARY, POSITIONS = 4, 2, 16, 64, 96, 50, 1400
ANGLES = np.outer(np.arange(POSITIONS), 100 ** -np.linspace(0, 1, HEAD // 2)).astype(np.float32)


class _Parts:
    def __init__(self, layers, head, sliding=False):
        self.b, self._seeds = (b := lahar.GraphBuilder()), count()
        self.ids = b.input("input_ids", "int64", ("batch", "new"))
        self.mask = b.input("attention_mask", "int64", ("batch", "total"))
        self.names = [[f".{layer}.{kind}" for kind in ("key", "value")] for layer in range(layers)]
        shapes = [("batch", KV_HEADS, "window" if sliding and n % 2 == 0 else "past", head) for n in range(layers)]
        self.pasts = [
            [b.input(f"past_key_values{name}", "float32", shape) for name in pair]
            for pair, shape in zip(self.names, shapes, strict=True)
        ]
        self.presents = []

    def weight(self, *shape):
        return normal(*shape, seed=next(self._seeds)) / np.float32(shape[0] ** 0.5)

    def gain(self):
        return 1 + self.weight(WIDTH)

    def dense(self, x, rows, columns, bits=None):
        if not bits:
            return x @ self.weight(rows, columns)
        packed = np.random.default_rng(next(self._seeds)).integers(0, 256, (columns, rows // 32, 4 * bits), np.uint8)
        scales = self.weight(columns * rows // 32) * (columns / 32) ** 0.5 / 2 ** (bits - 2)
        return self.b.MatMulNBits(x, packed, np.float32(scales), K=rows, N=columns, bits=bits, block_size=32)

    def feed_forward(self, x, bits=None):
        gate, up = (self.dense(x, WIDTH, WIDE, bits) for _ in range(2))
        return self.dense(gate * self.b.Sigmoid(gate) * up, WIDE, WIDTH, bits)

    def build(self, logits):
        names = [f"present{name}" for pair in self.names for name in pair]
        return self.b.build({"logits": logits, **dict(zip(names, self.presents, strict=True))})


def grouped(layers=2, bits=4, window=None, sliding=True, sinks=False):
    """As onnxruntime-genai's builder writes it: GroupQueryAttention with packed QKV, rotary caches and a free head.

    With a `window`, the even layers see only so many tokens, and keep no more than those if they are `sliding`.
    """
    parts = _Parts(layers, "head", bool(window and sliding))
    b, cos, sin = parts.b, parts.b.constant(np.cos(ANGLES)), parts.b.constant(np.sin(ANGLES))
    ends = b.Cast(b.ReduceSum(parts.mask, [1], keepdims=0) - 1, to=6)
    total = b.Cast(b.Gather(b.Shape(parts.mask), 1), to=6)
    residual = b.Gather(normal(VOCABULARY, WIDTH), parts.ids)
    x = b.SimplifiedLayerNormalization(residual, parts.gain())
    for layer, past in enumerate(parts.pasts):
        local = {"local_window_size": window, "sliding_window_cache": int(sliding)} if window and layer % 2 == 0 else {}
        sink = [None, None, 2 + parts.weight(HEADS)] if sinks else []
        packed = parts.dense(x, WIDTH, (HEADS + 2 * KV_HEADS) * HEAD, bits)
        attended, *present = b.GroupQueryAttention(
            packed, None, None, *past, ends, total, cos, sin, *sink, num_heads=HEADS, kv_num_heads=KV_HEADS,
            do_rotary=1, outputs=3, **local,
        )  # fmt: skip
        parts.presents += present
        skip = b.SkipSimplifiedLayerNormalization
        x, _, _, residual = skip(residual, parts.dense(attended, WIDTH, WIDTH, bits), parts.gain(), outputs=4)
        x, _, _, residual = skip(residual, parts.feed_forward(x, bits), parts.gain(), outputs=4)
    return parts.build(parts.dense(x, WIDTH, VOCABULARY, bits))


def spelled_out(layers=2):
    """As optimum writes it: Concat, rotary embedding, repeated heads and the mask, all in plain operators."""
    parts = _Parts(layers, HEAD)
    b = parts.b
    positions = b.Unsqueeze(b.Cast(b.input("position_ids", "int64", ("batch", "new")), to=1), [1])
    angles = b.Transpose(b.MatMul(ANGLES[1][None, :, None], positions), perm=[0, 2, 1])
    cos, sin = (b.Unsqueeze(f(b.Concat(angles, angles, axis=-1)), [1]) for f in (b.Cos, b.Sin))
    past = b.Gather(b.Shape(parts.pasts[0][0]), 2)
    total = past + b.Gather(b.Shape(parts.ids), 1)
    keys, batch = b.Unsqueeze(b.Range(0, total, 1), [0, 1, 2]), b.Gather(b.Shape(parts.ids), 0)
    places = keys + b.Unsqueeze(b.Range(0, batch, 1), [1, 2, 3]) * b.Gather(b.Shape(parts.mask), [1])
    allowed = b.Reshape(b.Gather(b.Flatten(b.Cast(parts.mask, to=9), axis=2), places), b.Shape(places))
    visible = b.And(keys <= b.Unsqueeze(b.Range(past, total, 1), [0, 1, 3]), allowed)

    def norm(x):
        return parts.gain() * (x * (1 / b.Sqrt(b.ReduceMean(b.Pow(x, 2.0), [-1]) + 1e-5)))

    def heads(x, number):
        return b.Transpose(b.Reshape(parts.dense(x, WIDTH, number * HEAD), [0, 0, -1, HEAD]), perm=[0, 2, 1, 3])

    def rotated(x):
        return (
            x * cos + b.Concat(-b.Slice(x, [HEAD // 2], [HEAD], [3]), b.Slice(x, [0], [HEAD // 2], [3]), axis=-1) * sin
        )

    def repeated(x):
        return b.Reshape(b.Expand(b.Unsqueeze(x, [2]), [1, 1, HEADS // KV_HEADS, 1, 1]), [0, HEADS, -1, HEAD])

    x = b.Gather(normal(VOCABULARY, WIDTH), parts.ids)
    for past_key, past_value in parts.pasts:
        normed = norm(x)
        key = b.Concat(past_key, rotated(heads(normed, KV_HEADS)), axis=-2)
        value = b.Concat(past_value, heads(normed, KV_HEADS), axis=-2)
        parts.presents += [key, value]
        scores = (rotated(heads(normed, HEADS)) * 0.5) @ (b.Transpose(repeated(key), perm=[0, 1, 3, 2]) * 0.5)
        shares = b.Softmax(scores + b.Where(visible, np.float32([0]), np.float32([-np.inf])))
        attended = b.Where(b.IsNaN(shares), np.float32([0]), shares) @ repeated(value)
        x = x + parts.dense(b.Reshape(b.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, WIDTH]), WIDTH, WIDTH)
        x = x + parts.feed_forward(norm(x))
    return parts.build(parts.dense(norm(x), WIDTH, VOCABULARY))


class Reference:
    """One conversation in onnxruntime."""

    def __init__(self, graph, batch=1):
        self._inputs, self._model, self._batch = graph.inputs, as_onnx(graph), batch
        self.cache = {x: np.zeros((batch, KV_HEADS, 0, HEAD), np.float32) for x in graph.inputs if "past" in x}

    @property
    def length(self):
        return self.cache["past_key_values.0.key"].shape[2]

    def feeds(self, new, seed=0):
        """For so many more tokens."""
        made = {
            "input_ids": np.random.default_rng([seed, self.length]).integers(0, VOCABULARY, (self._batch, new)),
            "attention_mask": np.ones((self._batch, self.length + new), np.int64),
            "position_ids": np.tile(np.arange(self.length, self.length + new), (self._batch, 1)),
        }
        return {name: x for name, x in made.items() if name in self._inputs}

    def run(self, feeds):
        outputs = onnxruntime_outputs(self._model, feeds | self.cache)
        self.cache = {name: outputs.pop(name.replace("past_key_values", "present")) for name in self.cache}
        return outputs

    def truncate(self, length):
        self.cache = {name: x[:, :, :length] for name, x in self.cache.items()}
