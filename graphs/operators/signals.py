"""Windows and Fourier transforms."""

from functools import partial

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import axis_of, insert_axis, move_axis, narrow, pad, slide
from lahar.graphs.ir.constants import known, known_integers
from lahar.graphs.ir.values import Value, cast, constant
from lahar.graphs.operators.arithmetic import onnx_dtype
from lahar.graphs.operators.fourier import fourier_transform
from lahar.graphs.operators.operands import expect
from lahar.graphs.operators.reductions import widened
from lahar.graphs.operators.registry import operator


def _window(terms: tuple[float, ...], sizes: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    (size,) = known_integers(sizes)
    if size < 0:
        raise GraphError(f"its size cannot be negative, but is {size}")
    angles = 2 * np.pi * np.arange(size) / max(size - (not periodic), 1)
    return constant(sum(term * np.cos(n * angles) for n, term in enumerate(terms)), onnx_dtype(output_datatype))


operator("HannWindow")(partial(_window, (0.5, -0.5)))
operator("BlackmanWindow")(partial(_window, (0.42, -0.5, 0.08)))
operator("HammingWindow")(partial(_window, (25 / 46, -21 / 46)))


@operator("HammingWindow", since=29)
def hamming_window(sizes: Value, *, alpha: float = 0.54, beta: float = 0.46, **common: int) -> Value:
    return _window((alpha, -beta), sizes, **common)


@operator("DFT", since=20)
def dft(
    x: Value, sizes: Value | None = None, axis: Value | int | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    along = axis_of(x.rank, known_integers(axis)[0] if isinstance(axis, Value) else -2 if axis is None else axis)
    signal, to_real = move_axis(widened(x), along, -2), inverse and onesided
    given, parts = map(int, signal.shape[-2:])
    points = known_integers(sizes)[0] if sizes is not None else 2 * (given - 1) if to_real else given
    if along == x.rank - 1 or parts not in (1, 2) or points < 1:
        raise GraphError("its length must be positive, and its last axis a real part and perhaps an imaginary one")
    taken = points // 2 + 1 if to_real else points
    signal = pad(narrow(signal, -2, 0, min(given, taken)), [(0, max(taken - given, 0)), (0, 0)])
    if not inverse:
        result = fourier_transform(signal, points // 2 + 1 if onesided else points)
    else:  # The inverse is the conjugate of the conjugate's transform.
        signs = constant([1, -1], signal.dtype)
        signal = signal * signs if parts == 2 else signal
        if to_real:  # Each bin but the first, and the one at half the rate, stands for its mirror image too.
            counts = np.where(2 * np.arange(taken) % points, 2, 1)[:, None]
            signal = pad(signal * constant(counts, signal.dtype), [(0, points - taken), (0, 0)])
        result = narrow(fourier_transform(signal, points) * signs, -1, 0, 1 if to_real else 2) / points
    return cast(move_axis(result, -2, along), x.dtype)


operator("DFT", since=17)(partial(dft, axis=1))


@operator("STFT")
def stft(
    x: Value, steps: Value, window: Value | None = None, sizes: Value | None = None, *, onesided: int = 1
) -> Value:
    x = insert_axis(x, 2) if x.rank == 2 else x  # PyTorch's exporter leaves out the axis of real and imaginary.
    length = (
        known_integers(sizes)[0] if sizes is not None else int(window.shape[0] if window is not None else x.shape[1])
    )
    (step,) = known_integers(steps)
    if min(length, step) < 1 or int(x.shape[2]) not in (1, 2):
        raise GraphError("its frames' length and step must be positive, and its signal real or complex")
    expect("window", window, [length])
    frames = slide(move_axis(widened(x), 1, 2), (length,), (step,), (1,))
    frames = move_axis(frames * widened(window) if window is not None else frames, 1, 3)
    return cast(fourier_transform(frames, length // 2 + 1 if onesided else length), x.dtype)


@operator("MelWeightMatrix")
def mel_weights(
    bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int = 1
) -> Value:
    count, points, hertz, *edges = (known(x).item() for x in (bands, length, rate, lowest, highest))
    if min(count, points, *edges) < 0 or hertz <= 0:
        raise GraphError("its sample rate must be positive, and its other inputs cannot be negative")
    first, last = 2595 * np.log10(1 + np.array(edges) / 700)
    mels = np.linspace(first, last, count + 2, endpoint=False)
    bins = np.floor((points + 1) * 700 * (10 ** (mels / 2595) - 1) / hertz)
    low, centre, high, places = bins[:-2], bins[1:-1], bins[2:], np.arange(points // 2 + 1)[:, None]
    rising, falling = (places - low) / np.maximum(centre - low, 1), (high - places) / np.maximum(high - centre, 1)
    return constant(np.where(places == centre, 1, np.minimum(rising, falling).clip(0)), onnx_dtype(output_datatype))
