"""One NaN, infinity or huge input changes the outputs that it changes in onnxruntime, and no others.

The shapes are ragged, so that tiles hang over their edges and loads are clamped.
"""

import numpy as np
import pytest

from tests.answers import as_onnx, normal, onnxruntime_outputs
from tests.graphs.samples import computed, graph_of

RANDOM = np.random.default_rng(0)
BYTES, NIBBLES = RANDOM.integers(-128, 128, (100, 72), np.int8), RANDOM.integers(0, 256, (9, 2, 16), np.uint8)


def layer(name, *constants, **attributes):
    return lambda b, *inputs: getattr(b, name)(*inputs, *constants, **attributes)


def attention(queries, keys):
    mask = np.where(np.tri(queries, keys, keys - queries - 2), 0, -np.inf).astype("f4")

    def layers(b, q, k, v):
        return b.Softmax(q @ b.Transpose(k, perm=[0, 2, 1]) * 0.3 + mask) @ v

    return layers, (2, queries, 10), (2, keys, 10), (2, keys, 6)


def projections(b, x):
    return b.Concat(x @ normal(16, 9) + normal(9), x @ normal(16, 8) * 0.5, x @ normal(16, 7), axis=1)


def normalized_convolution(b, x):
    scales = np.float32([0.5, 1, -2, 3, 1e-3, 5])
    return b.BatchNormalization(b.Conv(x, normal(6, 5, 3, 3)), scales, normal(6), normal(6), abs(normal(6)))


QUICK = {
    "colour convolution": (layer("Conv", normal(10, 3, 7, 7), pads=[3] * 4, strides=[2, 2]), (2, 3, 13, 11)),
    "depthwise": (layer("Conv", pads=[1] * 4, group=10, strides=[2, 1]), (1, 10, 29, 27), (10, 1, 3, 3)),
    "matmul": (layer("MatMul"), (37, 19), (19, 35)),
    "decoding": attention(2, 37),
    "uneven phases": (layer("ConvTranspose", normal(5, 6, 3, 3), strides=[2, 2]), (1, 5, 6, 7)),
}
WIDER = {
    "fed filters": (layer("Conv", pads=[1] * 4), (2, 3, 9, 7), (10, 3, 3, 3)),
    "dilated": (layer("Conv", normal(10, 6, 3, 3), pads=[2] * 4, dilations=[2, 2]), (1, 6, 9, 7)),
    "grouped": (layer("Conv", normal(9, 3, 3, 3), pads=[1] * 4, group=3), (1, 9, 9, 7)),
    "folded scale": (normalized_convolution, (1, 5, 8, 8)),
    "transposed": (layer("ConvTranspose", normal(5, 6, 4, 4), strides=[2, 2], pads=[1] * 4), (1, 5, 6, 7)),
    "transposed with fed filters": (layer("ConvTranspose"), (1, 5, 6, 7), (5, 6, 3, 3)),
    "antialias": (layer("Resize", None, np.float32([1, 1, 0.5, 0.4]), mode="linear", antialias=1), (1, 2, 12, 15)),
    "border": (layer("GridSample", normal(1, 9, 9, 2), padding_mode="border"), (1, 2, 5, 5)),
    "Col2Im": (layer("Col2Im", np.int64([6, 7]), np.int64([3, 3]), strides=[2, 2]), (1, 18, 6)),
    "pool": (layer("AveragePool", kernel_shape=[5, 5], strides=[2, 2], pads=[2] * 4, ceil_mode=1), (1, 5, 10, 9)),
    "wide pool": (layer("AveragePool", kernel_shape=[21], pads=[10] * 2), (1, 3, 18)),
    "gemv": (layer("Gemm", transB=1), (3, 45), (35, 45)),
    "split-K": (layer("MatMul", normal(2048, 10)), (12, 2048)),
    "merged matmuls": (projections, (5, 16)),
    "8 bits": (lambda b, x: x @ b.DequantizeLinear(BYTES, np.float32(0.01), np.int8(3)), (35, 100)),
    "4 bits": (layer("MatMulNBits", NIBBLES, abs(normal(18)), K=40, N=9, bits=4, block_size=32), (3, 40)),
    "attention": attention(20, 37),
    "attention in parts": attention(1, 530),
    "scan": (layer("CumSum", np.int64(1), exclusive=1), (2, 2500)),
    "long sum": (layer("ReduceSum", np.int64([1])), (3, 9001)),
    "softmax": (layer("Softmax"), (5, 37)),
}


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in WIDER)])
def test_damage_goes_as_far_as_in_onnxruntime(load, case):
    layers, *shapes = (QUICK | WIDER)[case]
    sound = {f"x{n}": normal(*shape, seed=n) for n, shape in enumerate(shapes)}
    graph, random = graph_of(layers, **{name: x.shape for name, x in sound.items()}), np.random.default_rng(0)
    runner, model = load(graph), as_onnx(graph)
    usual = abs(onnxruntime_outputs(model, sound)["y"]).max()
    for name, x in sound.items():
        for damage in (np.nan, np.inf, -np.inf, 1e15):
            for place in (0, x.size - 1, *random.integers(x.size, size=2)):
                feeds = sound | {name: x.copy()}
                feeds[name].flat[place] = damage
                expected = onnxruntime_outputs(model, feeds)["y"]
                np.testing.assert_allclose(runner.run(feeds)["y"], expected, 1e-4, 1e-5 * usual)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_sample_outside_an_image_reads_no_pixel(load, mode):
    regions, images = np.float32([[-8, -8, -2, -2], [0, 6, 4, 9], [7, 0, 9, 4]]), np.int64([0, 0, 0])
    pooled = computed(load, layer("RoiAlign", regions, images, mode=mode), x=np.full((1, 2, 4, 4), np.nan, "f4"))
    assert pooled.tolist() == np.zeros((3, 2, 1, 1)).tolist()
