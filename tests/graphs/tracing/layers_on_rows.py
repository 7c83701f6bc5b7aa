"""Layers that take a matrix of any number of rows and four columns, and give another. So they chain in any order.

Each takes the builder, that matrix, and `x`, which has two rows and differs between runs.
"""

import numpy as np

from tests.answers import normal

END, START = 2**62, -(2**62)


def ints(*numbers):
    return np.int64(numbers)


def rows(b, t):
    return b.Shape(t, end=1)


def shape(b, *sizes):
    return b.Concat(*(ints(size) if isinstance(size, int) else size for size in sizes), axis=0)


def count_to(b, size):
    return b.Range(np.int64(0), b.Squeeze(size), np.int64(1))


def as_signal(b, t):
    return b.Unsqueeze(b.Transpose(t), ints(0))


def from_signal(b, signal):
    return b.Transpose(b.Squeeze(signal, ints(0)))


def padded(b, t, before, after, **options):
    return b.Pad(t, shape(b, before, 0, after, 0), np.float32(0.5), **options)


def sort(b, t, count, largest):
    values, places = b.TopK(t, count, axis=0, largest=largest, outputs=2)
    return values + b.Cast(places, to=1)


def scattered(b, t, x, **options):
    """Row i goes to row 2i, wrapped round, of twice as many rows. Alone, no index is out of range."""
    places = b.Expand(b.Unsqueeze(count_to(b, rows(b, t)) * 2, ints(1)), b.Shape(t))
    return b.ScatterElements(b.Concat(t, t, axis=0), places, t * 3, **options)


def windows(b, t, x):
    """Windows that start at a place which depends on the length."""
    tail = b.Slice(t, rows(b, t) / 3, ints(END), ints(0))
    return from_signal(b, b.MaxPool(as_signal(b, b.Concat(x, tail, axis=0)), kernel_shape=[2]))


def convolved_in_two_axes(b, t, x):
    """Wide enough for Winograd's form."""
    image = b.Expand(b.Unsqueeze(t, ints(0, 1)), ints(1, 32, 1, 1))
    return b.ReduceMean(b.Conv(image, normal(32, 32, 3, 3) / 9, pads=[1] * 4), ints(0, 1), keepdims=0)


def recurred(b, t, weights, direction="forward"):
    states = b.RNN(b.Unsqueeze(t, ints(1)), normal(1, 4, 4), weights, hidden_size=4, direction=direction, outputs=2)[0]
    return b.Squeeze(states, ints(1, 2))


def regions(b, t, x):
    image = b.Reshape(b.Tile(x, ints(4, 2)), ints(1, 1, 8, 8))
    corners = b.Sigmoid(t) * 3 + np.float32([0, 0, 3, 3])
    numbers = b.Expand(ints(0), rows(b, t))
    return b.Flatten(b.RoiAlign(image, corners, numbers, output_height=2, output_width=2, sampling_ratio=2))


def many_sizes(b, t, x):
    """More than the table of sizes has columns."""
    for divisor in range(2, 22):
        t = t + b.Cast(b.Mod(rows(b, t) - 7, ints(divisor)) + (rows(b, t) * 5) / divisor, to=1) / 16
    return t


LAYERS = {
    "merged axes": lambda b, t, x: b.Reshape(b.Transpose(t), ints(-1, 4)),
    "split axes": lambda b, t, x: b.Transpose(b.Reshape(t, ints(4, -1))),
    "merged whole rows": lambda b, t, x: b.Reshape(b.Softmax(b.Reshape(t, ints(-1))), ints(-1, 4)),
    "two lengths merged": lambda b, t, x: b.Reshape(b.Unsqueeze(t, ints(0)) * b.Unsqueeze(t, ints(1)), ints(-1, 4)),
    "tiled": lambda b, t, x: b.Tile(t, ints(2, 1)),
    "joined": lambda b, t, x: b.Concat(t, x, -t, x, axis=0),
    "padded": lambda b, t, x: padded(b, t, 1, 2),
    "padded by its length": lambda b, t, x: padded(b, t, rows(b, t), 1),
    "padded to a multiple": lambda b, t, x: padded(b, t, 0, b.Mod(-rows(b, t), ints(3)) + 1),
    "padded in front to a fixed length": lambda b, t, x: padded(
        b, b.Slice(t, ints(0), ints(99), ints(0)), 200 - b.Min(rows(b, t), ints(99)), 0
    ),
    "wrapped round": lambda b, t, x: padded(b, t, 1, 1, mode="wrap"),
    "an edge repeated": lambda b, t, x: padded(b, t, 2, rows(b, t), mode="edge"),
    "reversed": lambda b, t, x: b.Slice(t, ints(-1), ints(START), ints(0), ints(-1)),
    "every other row": lambda b, t, x: b.Slice(t, ints(0), ints(END), ints(0), ints(2)),
    "the second half": lambda b, t, x: b.Slice(t, rows(b, t) / 2, ints(END), ints(0)),
    "the last rows": lambda b, t, x: b.Slice(t, ints(-4), ints(END), ints(0)),
    "a shrinking part of a table": lambda b, t, x: (
        b.Slice(normal(24, 4), b.Mod(rows(b, t), ints(20)), ints(END), ints(0)) * b.ReduceMean(t, ints(0))
    ),
    "a count of what is left over": lambda b, t, x: (
        b.Unsqueeze(b.Cast(count_to(b, b.Mod(rows(b, t), ints(3)) + 1), to=1), ints(1)) + b.ReduceMax(t, ints(0))
    ),
    "windows": windows,
    "gathered": lambda b, t, x: b.Gather(t, -1 - count_to(b, rows(b, t))),
    "gathered by element": lambda b, t, x: b.GatherElements(t, b.ArgMax(t, axis=0) * b.Cast(t > 0, to=7)),
    "scattered": scattered,
    "scattered and added": lambda b, t, x: scattered(b, t, x, reduction="add"),
    "the last row replaced": lambda b, t, x: b.ScatterND(
        t, b.Unsqueeze(rows(b, t) - 1, ints(0)), b.ReduceSum(x, ints(0))
    ),
    "scattered along its rows": lambda b, t, x: b.ScatterElements(
        t, b.ArgMax(t, axis=1), b.ReduceMin(t, ints(1)), axis=1
    ),
    "summed backwards": lambda b, t, x: b.CumSum(t, np.int64(0), reverse=1, exclusive=1),
    "summed": lambda b, t, x: b.CumSum(t, np.int64(0)),
    "sorted up": lambda b, t, x: sort(b, t, rows(b, t), 0),
    "the largest half": lambda b, t, x: sort(b, t, rows(b, t) - rows(b, t) / 2, 1),
    "convolved": lambda b, t, x: from_signal(b, b.Conv(as_signal(b, t), normal(4, 4, 3) / 3, pads=[2, 1], strides=[2])),
    "convolved in two axes": convolved_in_two_axes,
    "convolved with the feed": lambda b, t, x: from_signal(
        b, b.Conv(as_signal(b, t), b.Reshape(b.Tile(x, ints(2, 1)), ints(4, 2, 2)), pads=[1, 1], group=2)
    ),
    "convolved with itself": lambda b, t, x: from_signal(
        b, b.Conv(as_signal(b, b.Concat(t, x, axis=0)), b.Unsqueeze(b.Transpose(t), ints(1)), group=4)
    ),
    "a transposed convolution": lambda b, t, x: from_signal(
        b, b.ConvTranspose(as_signal(b, t), normal(4, 4, 3) / 3, strides=[2])
    ),
    "averaged": lambda b, t, x: from_signal(b, b.AveragePool(as_signal(b, t), kernel_shape=[3], pads=[1, 1])),
    "resized": lambda b, t, x: b.Resize(t, None, np.float32([2, 1]), mode="linear"),
    "recurred": lambda b, t, x: recurred(b, t, normal(1, 4, 4) / 2),
    "recurred backwards": lambda b, t, x: recurred(b, t, normal(1, 4, 4) / 2, "reverse"),
    "recurred with fed weights": lambda b, t, x: recurred(b, t, b.Unsqueeze(b.Tile(x, ints(2, 1)), ints(0))),
    "regions": regions,
    "attended": lambda b, t, x: b.Softmax(t @ b.Transpose(t) / 8) @ t,
    "a triangle": lambda b, t, x: b.Trilu(t @ b.Transpose(t) / 8, upper=0) @ t,
    "many sizes": many_sizes,
}
