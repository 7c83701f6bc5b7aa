"""Two more kinds of image model, with random weights, so that what is gained on the others is seen to be general."""

import numpy as np

from benchmarks.drafting import Draft


class _Weights:
    def __init__(self):
        self._random = np.random.default_rng(0)

    def __call__(self, *shape, terms=100):
        return self._random.standard_normal(shape, np.float32) / np.float32(terms**0.5)


def mobilenet_v2():
    """Sandler and others' table of blocks, at 224×224, with the batch norms folded as exporters leave them."""
    d, weight = Draft(), _Weights()

    def convolve(x, inputs, outputs, size=1, stride=1, group=1, clipped=True):
        filters = weight(outputs, inputs // group, size, size, terms=inputs // group * size**2 / (1 + clipped))
        x = d.Conv(
            x,
            filters,
            weight(outputs),
            group=group,
            strides=[stride] * 2,
            pads=[size // 2] * 4,
            kernel_shape=[size] * 2,
        )
        return d.Clip(x, 0.0, 6.0) if clipped else x

    x, channels = convolve(d.input("pixels", "float32", ("batch", 3, 224, 224)), 3, 32, 3, 2), 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, outputs, blocks, stride in stages:
        for block in range(blocks):
            wide = expansion * channels
            y = convolve(x, channels, wide) if expansion > 1 else x
            y = convolve(convolve(y, wide, wide, 3, 1 if block else stride, wide), wide, outputs, clipped=False)
            x, channels = d.Add(x, y) if block else y, outputs
    x = d.Flatten(d.GlobalAveragePool(convolve(x, channels, 1280)))
    return d.model(logits=(d.Gemm(x, weight(1000, 1280), weight(1000), transB=1), "float32", ("batch", 1000)))


def vit_small(layers=12, width=384, heads=6):
    """ViT-S/16 at 224×224, which pools its 196 tokens."""
    d, weight = Draft(), _Weights()

    def dense(x, inputs, outputs):
        return d.Add(d.MatMul(x, weight(inputs, outputs, terms=inputs)), weight(outputs))

    def norm(x):
        return d.LayerNormalization(x, 1 + weight(width), weight(width), epsilon=1e-6)

    def by_head(x, order):
        return d.Transpose(d.Reshape(dense(x, width, width), [0, 0, heads, width // heads]), perm=order)

    x = d.input("pixels", "float32", ("batch", 3, 224, 224))
    x = d.Conv(x, weight(width, 3, 16, 16, terms=768), weight(width), strides=[16, 16], kernel_shape=[16, 16])
    x = d.Add(d.Transpose(d.Reshape(x, [0, width, 196]), perm=[0, 2, 1]), weight(196, width))
    for _ in range(layers):
        y = norm(x)
        scores = d.Div(d.MatMul(by_head(y, [0, 2, 1, 3]), by_head(y, [0, 2, 3, 1])), (width // heads) ** 0.5)
        mixed = d.Transpose(d.MatMul(d.Softmax(scores), by_head(y, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = d.Add(x, dense(d.Reshape(mixed, [0, 0, width]), width, width))
        y = dense(norm(x), width, 4 * width)
        x = d.Add(x, dense(d.Mul(d.Mul(y, d.Add(d.Erf(d.Div(y, 2**0.5)), 1.0)), 0.5), 4 * width, width))
    return d.model(logits=(dense(d.ReduceMean(norm(x), axes=[1], keepdims=0), width, 1000), "float32", ("batch", 1000)))


DRAFTS = {"mobilenet": mobilenet_v2, "vit": vit_small}
