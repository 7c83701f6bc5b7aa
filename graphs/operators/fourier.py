"""The fast Fourier transform, as matmuls with the matrices of short transforms.

A signal is (..., points, 1) if it is real, and (..., points, 2) if it is complex.
"""

import math

import numpy as np

from lahar.graphs.ir.arrays import flip, matmul, merge_axes, move_axis, narrow, pad, split_axis
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.values import Value, constant

LONGEST_MATRIX = 512
"""Up to this many points, one matmul is about as fast as several, and its matrix takes at most 4 MiB."""


def fourier_transform(x: Value, bins: int) -> Value:
    """The first `bins` frequencies, as (..., bins, 2)."""
    points = int(x.shape[-2])
    if points <= LONGEST_MATRIX:
        return _by_matrix(x, bins)
    factors = [n for n in range(2, min(math.isqrt(points), LONGEST_MATRIX) + 1) if points % n == 0]
    return _cooley_tukey(x, bins, factors[-1]) if factors else _bluestein(x, bins)


def _roots(turns: Array, period: int) -> Array:
    """exp(-2πi · turns / period). Whole quarter turns are exact, so that a bin which must be real is."""
    quarters, rest = np.divmod(4 * (turns % period), period)
    return np.asarray(np.array([1, -1j, -1, 1j])[quarters] * np.exp(-0.5j * np.pi * rest / period))


def _parts(numbers: Array, dtype: DType) -> Value:
    return constant(np.stack([numbers.real, numbers.imag], -1), dtype)


def _times(x: Value, numbers: Array) -> Value:
    """The product with complex constants."""
    if x.shape[-1] == 1:
        return x * _parts(numbers, x.dtype)
    return x * constant(numbers.real[..., None], x.dtype) + flip(x, -1) * _parts(numbers.imag * (1j - 1), x.dtype)


def _by_matrix(x: Value, bins: int) -> Value:
    points, parts = map(int, x.shape[-2:])
    roots = _roots(np.outer(np.arange(points), np.arange(bins)), points)[:, None] * np.array([[1], [1j]])[:parts]
    matrix = merge_axes(merge_axes(_parts(roots, x.dtype), 2, 4), 0, 2)
    return split_axis(matmul(merge_axes(x, x.rank - 2, x.rank), matrix), -1, bins, 2)


def _cooley_tukey(x: Value, bins: int, rows: int) -> Value:
    """Lays the points out as a table, transforms its columns, applies the twiddle factors, and transforms its rows."""
    points = int(x.shape[-2])
    columns = points // rows
    table = fourier_transform(move_axis(split_axis(x, -2, rows, columns), -3, -2), rows)
    table = _times(move_axis(table, -3, -2), _roots(np.outer(np.arange(rows), np.arange(columns)), points))
    table = move_axis(fourier_transform(table, -(-bins // rows)), -3, -2)
    return narrow(merge_axes(table, table.rank - 3, table.rank - 1), -2, 0, bins)


def _bluestein(x: Value, bins: int) -> Value:
    """For a length with no small factor: a convolution with a chirp, by two transforms of a length that has."""
    points = int(x.shape[-2])
    unit = 1 << (points + bins).bit_length() - 5
    length = -(-(points + bins - 1) // unit) * unit
    chirp = _roots(np.arange(points) ** 2, 2 * points)
    response = np.zeros(length, complex)
    response[:bins], response[: length - points : -1] = chirp[:bins].conj(), chirp[1:].conj()
    spectrum = fourier_transform(pad(_times(x, chirp), [(0, length - points), (0, 0)]), length)
    # Swapping the real and imaginary parts before and after a transform makes it the inverse.
    convolved = flip(fourier_transform(flip(_times(spectrum, np.fft.fft(response) / length), -1), bins), -1)
    return _times(convolved, chirp[:bins])
