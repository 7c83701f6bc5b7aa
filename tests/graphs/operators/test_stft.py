"""DFT and STFT take any length, in memory that follows the signal."""

import numpy as np
import pytest

from benchmarks.operator_cases import Fed, layer, normal, uniform
from tests.answers import assert_close
from tests.graphs.samples import only_on


def check_against_numpy(load, points, parts, onesided):
    x, window = normal(2, points + 14, parts), uniform(points).array
    model, feeds = layer("STFT", x, 7, window, onesided=onesided)
    signal = x.array.astype(float) @ [1, 1j][:parts]
    spectra = np.fft.fft([[row[start : start + points] * window for start in (0, 7, 14)] for row in signal])
    spectra = spectra[..., : points // 2 + 1 if onesided else points]
    assert_close(load(model).run(feeds)["y0"], np.float32(np.stack([spectra.real, spectra.imag], -1)), 3e-6)


@only_on("host")
@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (2, 0)])
@pytest.mark.parametrize("points", [1, 400, 1031, 2 * 521, 4096, 44100])
def test_frames_of_any_length_are_transformed(load, points, parts, onesided):
    check_against_numpy(load, points, parts, onesided)


@pytest.mark.slow
def test_a_frame_too_long_for_a_square_matrix_is_transformed_on_the_device(load):
    check_against_numpy(load, 16384, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("points", [1031, 1200, 1 << 19])
def test_long_frames_are_transformed_on_each_target(load, points):
    check_against_numpy(load, points, 1, 1)


@pytest.mark.parametrize("points", [1, 10, 1031, 4096])
@pytest.mark.parametrize(("inverse", "onesided"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_dft_runs_on_the_device_as_numpy_has_it(load, points, inverse, onesided):
    x = normal(
        2, points // 2 + 1 if inverse and onesided else points + 3, 3, 1 if onesided and not inverse else 2
    ).array
    model, feeds = layer("DFT", Fed(x), np.int64(points), np.int64(1), inverse=inverse, onesided=onesided)
    signal = x.astype(float) @ np.array([1, 1j])[: x.shape[-1]]
    transform = [[np.fft.fft, lambda x, *rest: np.fft.rfft(x.real, *rest)], [np.fft.ifft, np.fft.irfft]][inverse][
        onesided
    ]
    expected = transform(signal, points, 1)
    (got,) = (runner := load(model)).run(feeds).values()
    assert_close(got, np.stack([expected.real, expected.imag], -1)[..., : got.shape[-1]].astype("f4"), 1e-4)
    assert got.shape[-1] == 2 - (inverse and onesided)
    assert load.kind == "host" or runner.plan(feeds).host_layers == ()
