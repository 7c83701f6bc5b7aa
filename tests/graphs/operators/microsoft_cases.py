"""Single layers of `com.microsoft`, over their optional inputs, attributes, and empty or unequal lengths."""

from itertools import product
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from tests.answers import normal

LOWEST = float(np.finfo(np.float32).min)
ANGLES = normal(24, 8)
ROTATION = [np.cos(ANGLES), np.sin(ANGLES)]
STATIC = ("EmbedLayerNormalization", "MatMulNBits", "GatherBlockQuantized")


class Case(NamedTuple):
    """An input that is None is left out. `outputs` has a letter for each output, or a dash for one left out."""

    op: str
    inputs: list
    outputs: str
    attributes: dict

    @property
    def feeds(self):
        return {f"x{place}": np.asarray(x) for place, x in enumerate(self.inputs) if x is not None}

    @property
    def model(self):
        names = ["" if x is None else f"x{place}" for place, x in enumerate(self.inputs)]
        outputs = [letter.strip("-") for letter in self.outputs]
        domain = "" if self.op == "SimplifiedLayerNormalization" else "com.microsoft"
        graph = helper.make_graph(
            [helper.make_node(self.op, names, outputs, domain=domain, **self.attributes)],
            self.op,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), self._declared(x))
                for name, x in self.feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in outputs if name != "s" and name]
            + [helper.make_tensor_value_info("s", onnx.TensorProto.FLOAT, None)] * ("s" in outputs),
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _declared(self, x):
        """onnxruntime wants to know the shapes of weights."""
        return x.shape if self.op in STATIC else [None] * x.ndim

    def in_float16(self):
        halved = [x.astype("f2") if x is not None and x.dtype == "f4" else x for x in self.inputs]
        return self._replace(inputs=halved)

    def __str__(self):
        shown = [x if x is None else x.tolist() if x.dtype.kind == "i" and x.size < 9 else x.shape for x in self.inputs]
        return f"{self.op} {self.inputs[0].dtype} {shown} -> {self.outputs} {self.attributes}"


def case(op, *inputs, outputs="y", **attributes):
    return Case(op, list(inputs), outputs, attributes)


def flags(*shape):
    """A mask in which each row keeps its first key and hides some others."""
    mask = np.int32(normal(*shape) > -0.3)
    mask[..., :1] = 1
    return mask


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def gqa(batch, new, past, *, total=None, lengths=None, keys=None, ids=None, bias=None, sink=None, **options):
    """GroupQueryAttention of `new` queries and `keys` new keys, with a KV cache of length `past`."""
    keys = new if keys is None else keys
    total = (past or 0) + keys if total is None else total
    front = [normal(batch, new, 64), normal(batch, keys, 32), normal(batch, keys, 32, seed=1)]
    if options.pop("packed", False):
        front = [np.concatenate(front, 2), None, None]
    cache = [None, None] if past is None else [normal(batch, 2, past, 16, seed=seed) for seed in (2, 3)]
    lengths = np.int32(lengths or [total] * batch) - 1
    rotation = options.pop("rotation", ROTATION if options.get("do_rotary") else [None, None])
    bias = bias and normal(*bias, new, total)
    inputs = [*front, *cache, lengths, np.array(total, "i4"), *rotation, ids and np.int64(ids), bias, sink]
    inputs += options.pop("later", [])
    return case("GroupQueryAttention", *inputs, **{"outputs": "ykv", "num_heads": 4, "kv_num_heads": 2} | options)


def mha(queries=3, keys=3, past=None, *, mask=None, bias=False, attention_bias=None, values=64, **options):
    front = [normal(2, queries, 64), normal(2, keys, 64, seed=1), normal(2, keys, values, seed=2)]
    cache = [None, None] if past is None else [normal(2, 4, past, 16), normal(2, 4, past, values // 4, seed=1)]
    attention_bias = attention_bias and normal(*attention_bias, queries, keys + (past or 0))
    bias = normal(128 + values) if bias else None
    inputs = [*options.pop("front", front), bias, mask, attention_bias, *cache, *options.pop("later", [])]
    return case("MultiHeadAttention", *inputs, **{"num_heads": 4} | options)


def attention(length=5, past=None, *, mask=None, bias=True, attention_bias=None, width=192, **options):
    attention_bias = attention_bias and normal(*attention_bias, length, length + (past or 0))
    inputs = [normal(2, length, 64), normal(64, width) / 8, normal(width) if bias else None, mask]
    inputs += [None if past is None else normal(2, 2, 4, past, 16), attention_bias]
    return case("Attention", *inputs, **{"num_heads": 4, "outputs": "y" if past is None else "yp"} | options)


def group_query_attention():
    steps = [
        {"batch": 2, "new": 4, "past": None},
        {"batch": 2, "new": 4, "past": 0},
        {"batch": 2, "new": 1, "past": 0},
        {"batch": 2, "new": 4, "past": 0, "lengths": [4, 2]},
        {"batch": 2, "new": 4, "past": 9, "total": 4},
        {"batch": 2, "new": 1, "past": 5},
        {"batch": 2, "new": 1, "past": 5, "lengths": [6, 3]},
        {"batch": 2, "new": 1, "past": 9, "total": 6, "lengths": [1, 6]},
        {"batch": 1, "new": 3, "past": 4},
        {"batch": 1, "new": 3, "past": 9, "total": 7},
        {"batch": 1, "new": 3, "past": 9, "total": 9, "lengths": [5]},
        {"batch": 2, "new": 1, "past": 5, "keys": 0},
        {"batch": 2, "new": 1, "past": 5, "keys": 0, "lengths": [5, 3]},
        {"batch": 1, "new": 3, "past": 5, "keys": 0},
        {"batch": 2, "new": 5, "past": 5, "keys": 0},
        {"batch": 2, "new": 5, "past": 5, "keys": 0, "lengths": [5, 3]},
        {"batch": 1, "new": 1, "past": 9, "keys": 0, "total": 5},
    ]
    variants = [
        {},
        {"scale": 0.7, "softcap": 1.5},
        {"softcap": -1.0},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"rotation": ROTATION},
        {"local_window_size": 1},
        {"local_window_size": 2},
        {"local_window_size": 0},
        {"local_window_size": 50},
        {"smooth_softmax": 1},
        {"smooth_softmax": 0, "sink": normal(4)},
        {"sink": np.float32([-np.inf, 200, 0, -200])},
        {"bias": (1, 4), "softcap": 2.0},
        {"bias": (1, 1), "local_window_size": 2},
        {"causal": 0},
        {"causal": 0, "do_rotary": 1, "bias": (1, 4)},
        {"qk_output": 1, "outputs": "ykvs", "bias": (1, 4), "softcap": 2.0},
        {"qk_output": 2, "outputs": "ykvs", "smooth_softmax": 1},
        {"qk_output": 0, "causal": 1, "sliding_window_cache": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"},
        {"qk_norm_epsilon": 1e-6, "kv_cache_bit_width": 0, "scale": 0.0},
    ]
    for step in steps:
        ids = (np.arange(step["batch"] * step["new"]).reshape(step["batch"], -1) * 5 % 7 + 2).tolist()
        yield from (gqa(**step, **variant) for variant in variants)
        yield gqa(**step, do_rotary=1, ids=ids)
        if "lengths" not in step:  # For a query in the padding, onnxruntime's window moves when this is asked for.
            yield gqa(**step, qk_output=1, outputs="ykvs", local_window_size=2)
        yield gqa(**step, do_rotary=1).in_float16()
        if "keys" not in step:
            yield gqa(**step, do_rotary=1, packed=True)
    yield gqa(1, 4, 0, do_rotary=1, ids=[[3]])
    yield gqa(1, 1, 3, do_rotary=1, ids=[[3, 5]])
    yield gqa(1, 3, 4, keys=2)
    yield gqa(1, 0, 4)
    yield gqa(2, 3, 4)


def sliding(batch, new, capacity, before, **options):
    """With a window of 4, whose buffer has `capacity` rows, after so many tokens."""
    return gqa(batch, new, capacity, total=before + new, local_window_size=4, sliding_window_cache=1, **options)


def quantized_cache(layer, bits, kind):
    """The same GroupQueryAttention with a cache of codes. Its scales are powers of two, so that no code is in doubt."""
    inputs, shape = [*layer.inputs], layer.inputs[3].shape[:3]
    inputs[3:5] = codes(2, *shape, 2 * bits).view(np.int8 if bits == 8 else np.uint8)
    inputs += list(2 ** np.float32(2 - bits - codes(2, *((1,) if kind == "PER_TENSOR" else (1, 2, 1, 16))) % 2.0))
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    return layer._replace(inputs=inputs, attributes=layer.attributes | attributes)


def quantized_caches():
    steps = [gqa(2, 4, 0), gqa(2, 1, 5, lengths=[6, 3]), gqa(1, 3, 4, do_rotary=1, sink=normal(4)), sliding(1, 3, 4, 9)]
    for layer, bits, kind in product([*steps, gqa(2, 1, 5, keys=0)], (8, 4), ("PER_TENSOR", "PER_CHANNEL")):
        yield quantized_cache(layer, bits, kind)


def multimodal_rotary(x=(2, 3, 32), section=(4, 2, 2), **options):
    tables = [table[:, : sum(section)].copy() for table in ROTATION]
    inputs = normal(*x), np.int64(codes(3, x[0], x[-2]) % 24), *tables
    return case("MRotaryEmbedding", *inputs, mrope_section=section, **{"num_heads": 2} | options)


def multimodal_rotary_embedding():
    for x, layout, interleaved in product([(2, 3, 32), (1, 2, 1, 16)], (0, 1), (0, 1)):
        options = {"mrope_layout": layout, "interleaved": interleaved}
        for section in [(4, 2, 2), (8, 0, 0), (3, 3, 2), (0, 1, 7), (1, 6, 1)]:
            yield multimodal_rotary(x, section, **options)
        yield multimodal_rotary(x, (2, 1, 1), rotary_embedding_dim=8, scale=1.5, **options)
        yield multimodal_rotary(x, **options).in_float16()


def _masks(queries, keys):
    yield None
    yield np.int32([keys, 2])
    yield np.int32([keys + 3, 0])
    yield np.int32([-1, 1])
    yield np.int32([keys, keys - 1, 1, 0])
    yield np.int32([keys, 2, 0, 2, keys, 0, 2, keys])
    yield from (flags(2, keys), flags(2, keys) * 3 - 1, flags(2, keys)[:, ::-1], flags(2, queries, keys))
    yield from (np.ones((2, keys), "i4"), np.zeros((2, keys), "i4"), np.int32([[1], [0]]), flags(1, keys))


def multi_head_attention():
    for queries, keys, past in [
        (3, 3, None),
        (2, 5, None),
        (5, 3, None),
        (1, 4, None),
        (1, 1, 4),
        (3, 3, 2),
        (2, 3, 2),
    ]:
        for mask, causal in product(_masks(queries, keys + (past or 0)), (0, 1)):
            yield mha(queries, keys, past, mask=mask, unidirectional=causal, outputs="ykv", mask_filter_value=-3.0)
        for causal, filler in product((0, 1), (-np.inf, LOWEST)):
            mask = flags(2, keys + (past or 0))
            yield mha(queries, keys, past, mask=mask, unidirectional=causal, mask_filter_value=filler, outputs="ykv")
        for options in [
            {"bias": True, "values": 32, "scale": 0.5},
            {"attention_bias": (1, 4), "unidirectional": 1},
            {"attention_bias": (2, 1), "mask": flags(2, keys + (past or 0))},
        ]:
            yield from (mha(queries, keys, past, **options, outputs=outputs) for outputs in ("ykv", "ykvs"))
    cached = [normal(2, 3, 64), normal(2, 4, 5, 16), normal(2, 4, 5, 16, seed=1)]
    for bias, causal, outputs in product((False, True), (0, 1), ("y", "ykv")):
        yield mha(front=cached, bias=bias, unidirectional=causal, outputs=outputs)
    yield mha(front=[normal(2, 3, 4, 3, 16), None, None])
    yield mha(front=[normal(2, 3, 64), normal(2, 5, 4, 2, 16), None])
    yield from (mha(*lengths, outputs="ykv") for lengths in [(0, 3), (3, 0), (1, 0, 4), (3, 3, 0)])
    yield mha(3, 3, 2, later=[np.int32([2])], outputs="ykv")
    yield mha(mask=np.zeros((2, 3), "i4"), mask_filter_value=LOWEST, unidirectional=1)
    yield mha(mask=flags(2, 3)).in_float16()


def self_attention():
    for length, past in [(5, None), (1, 3), (3, 2), (3, 0)]:
        for mask, causal in product(_masks(length, length + (past or 0)), (0, 1)):
            yield attention(length, past, mask=mask, unidirectional=causal, mask_filter_value=-3.0)
        yield attention(length, past, mask=flags(2, length + (past or 0)), mask_filter_value=-np.inf)
        yield attention(length, past, attention_bias=(1, 1), scale=0.3, unidirectional=1)
    yield attention(qkv_hidden_sizes=[32, 32, 96], width=160)
    yield attention(outputs="yp")
    yield attention(0)
    yield attention(do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0, scale=0.0)
    yield attention(mask=flags(2, 1, 8, 8))
    yield attention(do_rotary=1)


def rotary_embedding():
    inputs = [normal(2, 3, 64), normal(2, 4, 3, 16), normal(1, 1, 32), normal(2, 0, 64), normal(2, 2, 3, 32)]
    for x, interleaved in product(inputs, (0, 1)):
        batch, length = x.shape[0], x.shape[-2]
        table = np.arange(batch * length).reshape(batch, length) * 3 % 7
        for ids in (np.int64([4]), np.array(4), np.int64([[4]]), table, table[:1]):
            yield case("RotaryEmbedding", x, ids, *ROTATION, interleaved=interleaved)
        for options in [{"rotary_embedding_dim": 16, "num_heads": 2}, {"num_heads": 4}, {"num_heads": 2}]:
            yield case("RotaryEmbedding", x, table, *ROTATION, interleaved=interleaved, **options)
        yield case("RotaryEmbedding", x, table, *ROTATION, rotary_embedding_dim=8, num_heads=x.shape[-1] // 16)
        yield case("RotaryEmbedding", x, table, *ROTATION, scale=2.0, is_packed_batching=0)
        yield case("RotaryEmbedding", x, table, *ROTATION, is_packed_batching=1)
        yield case("RotaryEmbedding", x, table, *ROTATION).in_float16()


def normalizations():
    gamma, beta, bias = (normal(16, seed=seed) for seed in range(3))
    shapes = [((2, 3), (2, 3)), ((2, 3), (1, 3)), ((2, 3), (3,)), ((3,), (3,)), ((2, 0), (2, 0))]
    for (first, second), outputs in product(shapes, ("y", "y--t", "ymit")):
        x, skip = normal(*first, 16), normal(*second, 16, seed=1)
        for op, rests in [
            ("SkipLayerNormalization", [(), (beta,), (None, bias), (beta, bias)]),
            ("SkipSimplifiedLayerNormalization", [(), (bias,)]),
        ]:
            yield from (case(op, x, skip, gamma, *rest, outputs=outputs, epsilon=0.01) for rest in rests)
            yield case(op, x + 40000, skip + 40000 * np.sign(gamma), gamma, outputs=outputs).in_float16()
            yield case(op, x * 0, skip * 0, gamma, outputs=outputs)
    for axis, outputs in product((-1, 1, 0), ("y", "yi")):
        x = normal(2, 3, 16)
        yield case("SimplifiedLayerNormalization", x, normal(*x.shape[axis:], seed=1), axis=axis, outputs=outputs)
    yield case("SimplifiedLayerNormalization", normal(2, 16) * 9000, gamma, stash_type=1).in_float16()

    ids, tables = np.arange(10, dtype="i4").reshape(2, 5), [normal(rows, 16) for rows in (30, 12, 2)]
    masks = [None, flags(2, 5), flags(2, 5) * 2, 1 - flags(2, 5)]
    for segments, mask, positions, kind in product((None, flags(2, 5)), masks, (None, ids, ids[1:]), (0, 1)):
        inputs = [ids, segments, *tables[:2], None if segments is None else tables[2], gamma, beta, mask, positions]
        yield case("EmbedLayerNormalization", *inputs, outputs="ymt", mask_index_type=kind)
    large = [table * 100 + 30000 * np.sign(gamma) for table in tables]
    yield case("EmbedLayerNormalization", ids, flags(2, 5), *large, gamma, beta, outputs="ym").in_float16()
    yield case("EmbedLayerNormalization", ids[:, :0], None, *tables[:2], None, gamma, beta, outputs="ym")


def activations():
    extremes = np.float32([[0, -0.5, 3, -12, 40000, -40000, 1e20, -1e20]])
    for x in (normal(2, 3, 8), normal(8), normal(0, 8), extremes):
        yield from (case(op, x) for op in ("Gelu", "FastGelu", "QuickGelu"))
        yield from (case(op, x, normal(8, seed=1)) for op in ("BiasGelu", "FastGelu"))
        yield from (case("QuickGelu", x, alpha=alpha) for alpha in (1.0, 0.0, -2.0))
    large = np.float32([-40000, 3, 0.25])
    yield from (case(op, large, large).in_float16() for op in ("BiasGelu", "FastGelu"))


def fused_matmul():
    shapes = [(4,), (4, 4), (4, 4, 4), (1, 4, 4), (4, 4, 4, 4)]
    for a, b, transposed in product(shapes, shapes, product((0, 1), repeat=2)):
        options = dict(zip(("transA", "transB"), transposed, strict=True))
        yield case("FusedMatMul", normal(*a), normal(*b, seed=1), alpha=0.5, **options)
    for shape, moved in product([(4, 4, 4), (4, 4, 4, 4)], product((0, 1), repeat=4)):
        options = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), moved, strict=True))
        yield case("FusedMatMul", normal(*shape), normal(*shape, seed=1), **options)
    yield from (case("FusedMatMul", normal(*a), normal(4), transA=1) for a in [(4, 3), (2, 4, 3)])
    yield from (case("FusedMatMul", normal(*a), normal(*b)) for a, b in [((3, 0), (0, 2)), ((0, 3), (3, 2))])
    yield case("FusedMatMul", normal(2, 8) + 200, normal(8, 3) + 200, alpha=0.001).in_float16()


def block_quantization():
    for bits, depth, block, zero in product((2, 4, 8), (64, 80, 7), (16, 32), (None, "packed", "float")):
        blocks = -(-depth // block)
        zeros = {None: None, "packed": codes(6, -(-blocks * bits // 8)), "float": normal(6, blocks, seed=1)}[zero]
        inputs = [normal(2, 3, depth), codes(6, blocks, block * bits // 8), normal(6, blocks) / 64, zeros]
        yield case("MatMulNBits", *inputs, K=depth, N=6, bits=bits, block_size=block)
    weights, options = [codes(6, 2, 16), normal(6, 2)], {"K": 64, "N": 6, "block_size": 32}
    yield from (case("MatMulNBits", normal(*shape, 64), *weights, **options) for shape in [(), (0,), (1,)])
    yield case("MatMulNBits", normal(3, 64), *weights, None, None, normal(6), **options, accuracy_level=1)
    yield case("MatMulNBits", normal(3, 64), *weights, **options, weight_prepacked=0, accuracy_level=0)
    sevens = [np.full((1, 64), 100, "f4"), np.full((6, 2, 16), 255, "u1"), np.full((6, 2), 2, "f4")]
    yield case("MatMulNBits", *sevens, None, None, np.full(6, -60000, "f4"), **options).in_float16()

    rows = [np.int64([[3, 9]]), np.int32([-1, -10]), np.array(2), np.int64([]), np.int64([1, 10, -11])]
    for bits, indices, zero, width in product((2, 4, 8), rows, (False, True), (96, 40)):
        blocks = -(-width // 32)
        zeros = codes(10, -(-blocks * bits // 8)) if zero else None
        inputs = [codes(10, width * bits // 8), indices, normal(10, blocks), zeros]
        yield case("GatherBlockQuantized", *inputs, bits=bits, block_size=32)
    inputs = [codes(10, 3, 16), rows[0], normal(10, 3, 2), codes(10, 3, 1)]
    yield case("GatherBlockQuantized", *inputs, block_size=16, quantize_axis=-1).in_float16()


SWEEPS = [
    group_query_attention,
    quantized_caches,
    multimodal_rotary_embedding,
    multi_head_attention,
    self_attention,
    rotary_embedding,
    normalizations,
    activations,
    fused_matmul,
    block_quantization,
]
