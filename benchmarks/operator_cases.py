"""One-layer models for `./dev bench operators`. Each case takes a factor, 1 or 10, by which its job grows."""

import math

import numpy as np

from benchmarks.drafting import Draft


class Fed:
    """Marks an operand as an input of the model. Any other is a weight."""

    def __init__(self, array):
        self.array = array


def layer(op, *operands, opset=21, outputs=1, domain="", **attributes):
    """A model of one layer, and its feeds."""
    d, feeds, names = Draft(opset), {}, []
    for number, x in enumerate(operands):
        if isinstance(x, Fed):
            feeds[f"x{number}"] = x.array
        names.append(d.input(f"x{number}", x.array.dtype, x.array.shape) if isinstance(x, Fed) else x)
    results = getattr(d, op)(*names, outputs=outputs, domain=domain, **attributes)
    model = d.model(**{f"y{number}": y for number, y in enumerate(results if outputs > 1 else [results])})
    if domain:
        model.opset_import.add(domain=domain, version=1)
    return model, feeds


def random(*shape):
    return np.random.default_rng(shape)


def weights(*shape, scale=0.05):
    return random(*shape).standard_normal(shape, np.float32) * np.float32(scale)


def normal(*shape):
    return Fed(weights(*shape, scale=1))


def uniform(*shape, low=0, high=1):
    return Fed(random(*shape).uniform(low, high, shape).astype(np.float32))


def integers(end, *shape, dtype=np.int64):
    return Fed(random(end, *shape).integers(0, end, shape, dtype))


def side(size, factor):
    """The side of a square that is `factor` times the area."""
    return round(size * math.sqrt(factor))


def boxes(count, image, smallest, largest):
    """Corners, as (low, low, high, high)."""
    sides = random(count).uniform(smallest, largest, (count, 2))
    lows = random(count, 1).uniform(0, image - sides)
    return np.hstack([lows, lows + sides]).astype(np.float32)


def detections(count, classes, most, least_score, sharpness=1):
    """Boxes that crowd round 100 objects, as a detector's do. A higher `sharpness` leaves fewer good scores."""
    objects = boxes(100, 640, 20, 200)[random(count, 2).integers(0, 100, count)]
    crowd = objects + weights(count, 4, scale=6)
    scores = uniform(1, classes, count).array ** sharpness
    return layer("NonMaxSuppression", Fed(crowd[None]), Fed(scores), [most], [np.float32(0.45)], least_score)


def regions(rois, channels, size, **attributes):
    cells = {"output_height": 7, "output_width": 7}
    image, indices = normal(1, channels, size, size), integers(1, len(rois))
    return layer("RoiAlign", image, Fed(rois), indices, **cells, **attributes)


def resized(x, *sizes, **attributes):
    return layer("Resize", x, "", "", [*x.array.shape[: -len(sizes)], *sizes], **attributes)


def recurrent(op, gates, steps, batch, hidden, **attributes):
    matrices = weights(1, gates * hidden, hidden), weights(1, gates * hidden, hidden)[:, ::-1]
    x, bias = normal(steps, batch, hidden), weights(1, 2 * gates * hidden)
    return layer(op, x, *matrices, bias, hidden_size=hidden, **attributes)


def octets(*shape):
    return integers(256, *shape, dtype=np.uint8)


def quantized(op, x, w, **attributes):
    zero = np.uint8(128)
    return layer(op, x, 0.02, zero, w.array, 0.01, zero, 2.0, zero, **attributes)


def four_bits(count, depth, columns):
    codes, scales = octets(columns, depth // 32, 16).array, weights(columns * depth // 32)
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 32}
    return layer("MatMulNBits", normal(count, depth), codes, scales, domain="com.microsoft", **sizes)


def rows(count, size, width):
    """Distinct row numbers, each repeated `width` times."""
    return Fed(np.repeat(random(count, size).permutation(size)[:count, None], width, 1))


def unpooled(n):
    places = np.arange(n * 64 * 112 * 112).reshape(n, 64, 112, 112)[..., ::2, 1::2].copy()
    return layer("MaxUnpool", normal(n, 64, 56, 56), Fed(places), kernel_shape=[2, 2], strides=[2, 2])


SAME = {"pads": [1] * 4}
HALVING = {"kernel_shape": [3, 3], "strides": [2, 2], **SAME}
VOCABULARY = 50257

CASES = {
    # Detection and sampling
    "NonMaxSuppression, 25,200 boxes": lambda n: detections(25200 * n, 1, 100, 0.0),
    "NonMaxSuppression, 80 x 8,400": lambda n: detections(8400 * n, 80, 100, 0.25, sharpness=50),
    "NonMaxSuppression, no limit": lambda n: detections(4000 * n, 1, 2**31, 0.0),
    "RoiAlign, 300 small and one whole": lambda n: regions(
        np.vstack([boxes(300 * n, 200, 4, 20), np.float32([[0, 0, 200, 200]] * n)]), 64, 200
    ),
    "RoiAlign, 2 x 2 samples": lambda n: regions(boxes(100 * n, 100, 7, 60), 256, 100, sampling_ratio=2),
    "RoiAlign, max": lambda n: regions(boxes(100 * n, 100, 7, 60), 64, 100, mode="max"),
    "GridSample": lambda n: layer("GridSample", normal(n, 32, 128, 128), uniform(n, 128, 128, 2, low=-1.1, high=1.1)),
    "GridSample, cubic": lambda n: layer(
        "GridSample", normal(n, 3, 256, 256), uniform(n, 256, 256, 2, low=-1), mode="cubic", padding_mode="reflection"
    ),
    "AffineGrid": lambda n: layer("AffineGrid", normal(n, 2, 3), [n, 3, 512, 512]),
    "DeformConv": lambda n: layer(
        "DeformConv", normal(n, 64, 56, 56), weights(64, 64, 3, 3), normal(n, 18, 56, 56), **SAME, opset=22
    ),
    "Resize, nearest": lambda n: resized(normal(n, 128, 40, 40), 80, 80),
    "Resize, linear": lambda n: resized(normal(n, 21, 64, 64), 256, 256, mode="linear"),
    "Resize, cubic": lambda n: resized(normal(1, 3, side(128, n), side(128, n)), *[side(224, n)] * 2, mode="cubic"),
    "Resize, antialiased": lambda n: resized(
        normal(1, 3, side(720, n), side(1280, n)), 224, 224, mode="cubic", antialias=1
    ),
    "Resize, antialiased uint8": lambda n: resized(
        octets(1, 3, side(720, n), side(1280, n)), 224, 224, mode="linear", antialias=1
    ),
    # Windows
    "Conv": lambda n: layer("Conv", normal(n, 64, 56, 56), weights(64, 64, 3, 3), **SAME),
    "Conv, depthwise": lambda n: layer("Conv", normal(n, 144, 56, 56), weights(144, 1, 3, 3), group=144, **SAME),
    "Conv, dilated": lambda n: layer(
        "Conv", normal(n, 256, 33, 33), weights(64, 256, 3, 3), dilations=[36, 36], pads=[36] * 4
    ),
    "ConvTranspose": lambda n: layer(
        "ConvTranspose", normal(n, 128, 32, 32), weights(128, 64, 4, 4), strides=[2, 2], **SAME
    ),
    "ConvTranspose, dilated": lambda n: layer(
        "ConvTranspose", normal(n, 64, 32, 32), weights(64, 64, 3, 3), dilations=[12, 12]
    ),
    "Col2Im": lambda n: layer("Col2Im", normal(n, 40 * 49, 720), [60, 108], [7, 7], strides=[3, 3], pads=[3] * 4),
    "Col2Im, overlap-add": lambda n: layer(
        "Col2Im", normal(1, 1024, 400 * n), [1, 256 * (400 * n + 3)], [1, 1024], strides=[1, 256]
    ),
    "MaxPool": lambda n: layer("MaxPool", normal(n, 64, 112, 112), **HALVING),
    "MaxPool, with indices": lambda n: layer("MaxPool", normal(n, 64, 112, 112), **HALVING, outputs=2),
    "MaxPool, 13 x 13": lambda n: layer("MaxPool", normal(n, 512, 20, 20), kernel_shape=[13, 13], pads=[6] * 4),
    "AveragePool": lambda n: layer("AveragePool", normal(n, 192, 35, 35), kernel_shape=[3, 3], **SAME),
    "AveragePool, 1280 x 1280 on 7 x 7": lambda n: layer(
        "AveragePool", normal(n, 1280, 7, 7), kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1
    ),
    "LpPool": lambda n: layer("LpPool", normal(n, 64, 56, 56), **HALVING),
    "GlobalAveragePool": lambda n: layer("GlobalAveragePool", normal(4 * n, 2048, 7, 7)),
    "GlobalMaxPool": lambda n: layer("GlobalMaxPool", normal(n, 64, 112, 112)),
    "MaxUnpool": unpooled,
    "LRN": lambda n: layer("LRN", normal(n, 96, 55, 55), size=5),
    # Matmuls
    "MatMul": lambda n: layer("MatMul", normal(128 * n, 768), weights(768, 768)),
    "MatMul, int32": lambda n: layer("MatMul", *(integers(99, m, 256, dtype=np.int32) for m in (128 * n, 256))),
    "Gemm": lambda n: layer("Gemm", normal(1, 2048), weights(1000 * n, 2048), weights(1000 * n), transB=1),
    "Einsum, three operands": lambda n: layer(
        "Einsum", normal(128 * n, 256), normal(128 * n, 256), normal(256, 8, 256), equation="bi,bj,ioj->bo"
    ),
    "Einsum, a chain": lambda n: layer(
        "Einsum", normal(1000 * n, 64), normal(64, 1000), normal(1000, 16), equation="ij,jk,kl->il"
    ),
    "Einsum, diagonal": lambda n: layer("Einsum", normal(n, 512, 512), equation="bii->bi"),
    "MatMulInteger, depth 25,088": lambda n: layer(
        "MatMulInteger", octets(1, 25088), octets(25088, 400 * n).array, np.uint8(3), np.uint8(128)
    ),
    "MatMulInteger, 128 rows": lambda n: layer(
        "MatMulInteger", octets(128 * n, 768), octets(768, 768).array, np.uint8(3), np.uint8(128)
    ),
    "QLinearMatMul": lambda n: quantized("QLinearMatMul", octets(128 * n, 768), octets(768, 768)),
    "ConvInteger": lambda n: layer("ConvInteger", octets(n, 256, 14, 14), octets(256, 256, 3, 3).array, **SAME),
    "QLinearConv": lambda n: quantized("QLinearConv", octets(n, 64, 56, 56), octets(64, 64, 3, 3), **SAME),
    "MatMulNBits": lambda n: four_bits(1, 2048, 1024 * n),
    "DynamicQuantizeLinear": lambda n: layer("DynamicQuantizeLinear", normal(128 * n, 3072), outputs=3),
    "Det": lambda n: layer("Det", normal(1000 * n, 3, 3)),
    # Signals and sequences
    "STFT, 400 points": lambda n: layer("STFT", normal(1, 48000 * n, 1), 160, uniform(400).array),
    "STFT, 4,096 points": lambda n: layer("STFT", normal(1, 220500 * n, 1), 1024, uniform(4096).array),
    "DFT": lambda n: layer("DFT", normal(100 * n, 1024, 2)),
    "LSTM": lambda n: recurrent("LSTM", 4, 100 * n, 1, 256),
    "LSTM, batch 16": lambda n: recurrent("LSTM", 4, 20 * n, 16, 256),
    "GRU": lambda n: recurrent("GRU", 3, 100 * n, 1, 256),
    "RNN": lambda n: recurrent("RNN", 1, 100 * n, 1, 256),
    "Attention": lambda n: layer("Attention", *[normal(1, 4, side(256, n), 64)] * 3, opset=23),
    # Reductions and norms
    "ReduceSum, all": lambda n: layer("ReduceSum", uniform(n, 1024, 1024)),
    "ReduceMean, columns": lambda n: layer("ReduceMean", normal(1024 * n, 768), [0]),
    "ReduceMax, rows": lambda n: layer("ReduceMax", normal(8400 * n, 80), [1]),
    "ReduceLogSumExp": lambda n: layer("ReduceLogSumExp", normal(8 * n, VOCABULARY), [1]),
    "ArgMax": lambda n: layer("ArgMax", normal(8 * n, VOCABULARY), axis=1),
    "ArgMax, channels": lambda n: layer("ArgMax", normal(n, 21, 256, 256), axis=1),
    "Hardmax": lambda n: layer("Hardmax", normal(512 * n, 1000)),
    "SoftmaxCrossEntropyLoss": lambda n: layer(
        "SoftmaxCrossEntropyLoss", normal(512 * n, 1000), integers(1000, 512 * n)
    ),
    "Softmax": lambda n: layer("Softmax", normal(8 * n, VOCABULARY)),
    "LayerNormalization": lambda n: layer("LayerNormalization", normal(512 * n, 768), weights(768), weights(768)),
    "GroupNormalization": lambda n: layer(
        "GroupNormalization", normal(n, 320, 32, 32), *[weights(320)] * 2, num_groups=32
    ),
    "LpNormalization": lambda n: layer("LpNormalization", normal(1000 * n, 384)),
    "InstanceNormalization": lambda n: layer("InstanceNormalization", normal(n, 32, 128, 128), *[weights(32)] * 2),
    # Sorts, scans and selection
    "TopK": lambda n: layer("TopK", normal(2, VOCABULARY * n), [50], outputs=2),
    "TopK, a whole sort": lambda n: layer("TopK", normal(VOCABULARY * n), [VOCABULARY * n], outputs=2),
    "CumSum": lambda n: layer("CumSum", uniform(2, VOCABULARY * n), 1),
    "NonZero": lambda n: layer("NonZero", Fed(uniform(512 * n, 512).array < 0.1)),
    "Compress": lambda n: layer("Compress", normal(25200 * n, 85), Fed(uniform(25200 * n).array < 0.1), axis=0),
    "Unique": lambda n: layer("Unique", integers(5000, 50000 * n)),
    "OneHot": lambda n: layer("OneHot", integers(1000, 512 * n), 1000, np.float32([0, 1])),
    # Indexing and movement
    "Gather": lambda n: layer("Gather", weights(30522, 384), integers(30522, 512 * n)),
    "GatherElements": lambda n: layer("GatherElements", normal(512 * n, 512), integers(512, 512 * n, 512), axis=1),
    "GatherND": lambda n: layer("GatherND", normal(128, 128, 64), integers(128, 10000 * n, 2)),
    "ScatterND": lambda n: layer(
        "ScatterND", normal(20000 * n, 64), rows(5000 * n, 20000 * n, 1), normal(5000 * n, 64)
    ),
    "ScatterElements, adding": lambda n: layer(
        "ScatterElements",
        normal(10000, 64),
        Fed(np.repeat(integers(10000, 50000 * n, 1).array, 64, 1)),
        normal(50000 * n, 64),
        reduction="add",
    ),
    "ReverseSequence": lambda n: layer("ReverseSequence", normal(100 * n, 16, 256), integers(100 * n, 16)),
    "Trilu": lambda n: layer("Trilu", normal(n, 1024, 1024)),
    "Transpose": lambda n: layer("Transpose", normal(n, 64, 112, 112), perm=[0, 2, 3, 1]),
    "Concat": lambda n: layer("Concat", *[normal(n, 64, 56, 56)] * 4, axis=1),
    "Split": lambda n: layer("Split", normal(128 * n, 2304), axis=1, num_outputs=3, outputs=3),
    "Slice": lambda n: layer("Slice", normal(n, 3, 640, 640), [0, 1], [640, 640], [2, 3], [2, 2]),
    "Tile": lambda n: layer("Tile", normal(n, 64, 768), [1, 8, 2]),
    "Pad, reflecting": lambda n: layer("Pad", normal(n, 32, 128, 128), [0, 0, 4, 4] * 2, mode="reflect"),
    "DepthToSpace": lambda n: layer("DepthToSpace", normal(n, 48, 128, 128), blocksize=4, mode="CRD"),
}
