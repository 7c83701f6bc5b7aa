"""Small graphs that between them reach every heavy kernel, for a user who has no model at hand."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.model.builder import GraphBuilder
from lahar.graphs.model.graph import Graph


class Sample(NamedTuple):
    graph: Graph
    feeds: dict[str, Array]


def noise(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def octets(*shape: int) -> Array:
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def sample(layers: Callable[..., Any], *feeds: Array) -> Sample:
    """`layers` takes the builder and the inputs, whose first axes are free."""
    b, named = GraphBuilder(), {f"x{number}": x for number, x in enumerate(feeds)}
    inputs = [b.input(name, x.dtype, ("n", *x.shape[1:])) for name, x in named.items()]
    return Sample(b.build({"y": layers(b, *inputs)}), named)


def matmul(rows: int, size: int, dtype: DTypeLike = np.float32) -> Sample:
    return sample(lambda b, x: x @ noise(size, size).astype(dtype), noise(rows, size).astype(dtype))


def eight_bits(rows: int, size: int) -> Sample:
    return sample(lambda b, x: b.MatMulInteger(x, octets(size, size).view(np.int8)), octets(rows, size))


def attention(queries: int, keys: int, head: int) -> Sample:
    def layers(b: Any, q: Any, k: Any, v: Any) -> Any:
        return b.Softmax(q @ b.Transpose(k, perm=[0, 2, 1]) * head**-0.5) @ v

    return sample(layers, noise(8, queries, head), noise(8, keys, head), noise(8, keys, head) + 1)


def four_bits(rows: int, size: int, accuracy_level: int = 0) -> Sample:
    weights = octets(size, size // 32, 16), noise(size * size // 32)
    layout = {"K": size, "N": size, "block_size": 32, "accuracy_level": accuracy_level}
    return sample(lambda b, x: b.MatMulNBits(x, *weights, **layout), noise(rows, size))


def samples() -> Iterator[tuple[str, Sample]]:
    image, border = noise(2, 64, 30, 30), {"pads": [1] * 4}
    yield "matmul", matmul(300, 512)
    yield "GEMV", matmul(1, 512)
    yield "4-bit GEMV", four_bits(1, 512)
    yield "8-bit matmul", sample(lambda b, x: b.MatMulInteger(x, octets(256, 200), np.uint8(7)), octets(100, 256))
    yield "convolution", sample(lambda b, x: b.Relu(b.Conv(x, noise(64, 64, 3, 3), **border)), image)
    yield "depthwise", sample(lambda b, x: b.Conv(x, noise(64, 1, 3, 3), group=64, **border), image)
    yield "attention", attention(100, 100, 64)
    yield "decoding", attention(1, 700, 64)
    yield "layer norm", sample(lambda b, x: b.LayerNormalization(x, noise(768)), noise(100, 768))
    yield "top-k", sample(lambda b, x: b.CumSum(b.TopK(x, [50], outputs=2)[0], 1), noise(4, 5000))
