"""Windows and Fourier transforms."""

from functools import partial
from typing import Any

import numpy as np

from lahar.graphs.arrays import axis_of, insert_axis, matmul, merge_axes, move_axis, slide, split_axis
from lahar.graphs.errors import UnsupportedError
from lahar.graphs.facts import known, known_integers, on_host
from lahar.graphs.operators.arithmetic import onnx_dtype
from lahar.graphs.operators.registry import operator
from lahar.graphs.values import Value, constant

LONGEST_FRAME = 8192


def _window(terms: tuple[float, ...], sizes: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    (size,) = known_integers(sizes)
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
    """On the host, because a transform of any length needs a fast algorithm, which the kernels lack."""
    parts = on_host(x)
    along = axis_of(x.rank, known_integers(axis)[0] if isinstance(axis, Value) else -2 if axis is None else axis)
    signal = parts[..., 0] + 1j * parts[..., 1] if parts.shape[-1] == 2 else parts[..., 0]
    transforms: Any = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]]
    result = transforms[inverse][onesided](signal, known_integers(sizes)[0] if sizes else None, along)
    return constant(np.stack([result.real, result.imag][: 1 if inverse and onesided else 2], -1), x.dtype)


operator("DFT", since=17)(partial(dft, axis=1))


@operator("STFT")
def stft(
    x: Value, steps: Value, window: Value | None = None, sizes: Value | None = None, *, onesided: int = 1
) -> Value:
    """Frames are short and many, so this is a product with the transform's matrix."""
    x = insert_axis(x, 2) if x.rank == 2 else x  # PyTorch's exporter leaves out the axis of real and imaginary.
    length = known_integers(sizes)[0] if sizes else int(window.shape[0] if window else x.shape[1])
    if length > LONGEST_FRAME:
        raise UnsupportedError(f"a frame of more than {LONGEST_FRAME} points is not supported")
    spectra = np.fft.fft(np.kron(np.eye(length), np.array([[1], [1j]])[: int(x.shape[2])]))
    spectra = spectra[:, : length // 2 + 1 if onesided else length]
    matrix = constant(np.stack([spectra.real, spectra.imag], -1).reshape(len(spectra), -1), x.dtype)
    frames = slide(move_axis(x, 1, 2), (length,), known_integers(steps), (1,))
    frames = merge_axes(move_axis(frames * window if window else frames, 1, 3), 2, 4)
    return split_axis(matmul(frames, matrix), -1, spectra.shape[1], 2)


@operator("MelWeightMatrix")
def mel_weights(
    bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int = 1
) -> Value:
    count, points, hertz, *edges = (known(x).item() for x in (bands, length, rate, lowest, highest))
    first, last = 2595 * np.log10(1 + np.array(edges) / 700)
    mels = np.linspace(first, last, count + 2, endpoint=False)
    bins = np.floor((points + 1) * 700 * (10 ** (mels / 2595) - 1) / hertz)
    low, centre, high, places = bins[:-2], bins[1:-1], bins[2:], np.arange(points // 2 + 1)[:, None]
    rising, falling = (places - low) / np.maximum(centre - low, 1), (high - places) / np.maximum(high - centre, 1)
    return constant(np.where(places == centre, 1, np.minimum(rising, falling).clip(0)), onnx_dtype(output_datatype))
