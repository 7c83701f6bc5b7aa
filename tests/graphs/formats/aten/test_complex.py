"""Complex tensors and Fourier transforms, beside eager mode."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lahar
from tests.api.torch.compiling import assert_as_eager, compiled

pytestmark = pytest.mark.no_device


def randn(*shape):
    return torch.randn(*shape, dtype=torch.complex64)


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(32, 4), torch.randn(32, 4)))

    def forward(self, x):
        z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(z * self.turns[: x.shape[1], None]).flatten(3).type_as(x)


def test_llamas_rotary_embedding_runs_at_changing_lengths():
    assert_as_eager(Rotary(), *(torch.randn(2, length, 3, 8).bfloat16() for length in (5, 9, 20)))


def test_an_exported_program_has_complex_weights_and_gives_a_complex_result_as_pairs():
    module, x, z = Rotary(), torch.randn(2, 5, 3, 8), randn(8)
    module.forward = lambda x, z: Rotary.forward(module, x) * z
    with lahar.Runner(lahar.load(torch.export.export(module, (x, z))), "vulkan") as runner:
        (y,) = runner.run({"x": x.numpy(), "z": torch.view_as_real(z).numpy()}).values()
    np.testing.assert_allclose(y, torch.view_as_real(module(x, z)), atol=1e-5)


def test_arithmetic_mixes_complex_and_real_operands():
    def function(z, w, x):
        sums = z + x, x - z, torch.add(z, w, alpha=2j), 1j - x[0], z.sum(0), z.mean(), z.cumsum(1)
        products = z * w.conj(), x * 2j, z / w, x / z, z**2, z @ w.mH, z[0] @ w[0], torch.vdot(z[0], w[0])
        return sums, products, z.exp(), z.log(), z.abs(), z.angle(), z == w, z.bool(), z.conj().imag + 1, z.real * 2

    assert_as_eager(function, (randn(3, 4), randn(3, 4), torch.randn(2, 1, 4)), device="host")


def test_elements_move_with_both_their_parts():
    def function(z, x, places):
        y = z.clone()
        y[1:, ::2] = 3 - 1j
        y[places] = z[:2].conj()
        joined = torch.cat([z, x]), torch.stack(z.split(2, 1)), torch.where(x > 0, z, 1j), z.masked_fill(x > 0, 2)
        padded = torch.nn.functional.pad(z, (1, 2), value=1)
        return y, joined, padded, z[places], z.roll(1, 0).flip(1), z.mT.reshape(-1), z.tril(), torch.ones_like(z)

    assert_as_eager(function, (randn(3, 4), torch.randn(3, 4), torch.tensor([2, 0])), device="host")


def test_magnitudes_and_quotients_stay_in_range():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, -1, 0, complex(math.inf, 1), complex(1, math.nan)])
    actual = compiled(lambda z, w: (z.abs(), z.angle(), w / z))(z, z[:1] / 1e25)
    assert_close(actual, (z.abs(), z.angle(), z[:1] / 1e25 / z), equal_nan=True, atol=0, rtol=1e-5)


def test_the_exponential_of_a_real_number_stays_real_when_it_overflows():
    assert_as_eager(lambda z: z.exp(), torch.tensor([100 + 0j, -math.inf, 1j]), device="host")


def test_a_conjugated_input_is_read_and_a_complex_input_is_written():
    z = randn(4, 3)
    assert_close(compiled(lambda z: z * 1j)(z.conj()), z.conj() * 1j)

    def write(z, x):
        z[1] = x * 1j
        return z.mul_(2).real + 1

    assert_as_eager(write, (z, torch.randn(3)))


@pytest.mark.parametrize(
    "function", [torch.sin, torch.sqrt, torch.prod, torch.var, torch.linalg.det, torch.linalg.norm]
)
def test_no_operator_takes_a_complex_tensor_for_a_real_one(function, recwarn):
    z = randn(3, 3)
    assert_close(compiled(lambda z: function(z * 2) + 1, device="host", fallback=True)(z), function(z * 2) + 1)


def test_an_operator_that_lacks_a_complex_form_is_refused_by_name():
    with pytest.raises(lahar.UnsupportedError, match=r"aten\.tan.*complex numbers"):
        compiled(lambda z: z.tan())(randn(3))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_each_transform_has_each_normalisation(norm):
    def function(z, x):
        names = ("fftn", z), ("ifftn", z), ("irfftn", z), ("hfftn", z), ("rfftn", x), ("ihfftn", x), ("fftn", x)
        return [getattr(torch.fft, name)(y, (7, 4), (-1, 0), norm) for name, y in names], torch.fft.irfft(z, 9)

    assert_as_eager(function, (randn(5, 2, 6), torch.randn(5, 2, 6)), device="host")


def test_transforms_take_changing_lengths_and_long_prime_ones():
    fast = compiled(lambda x: torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 1j, x.shape[-1]), dynamic=True)
    for x in torch.randn(2, 12), torch.randn(3, 1031):
        assert_close(fast(x), torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 1j, x.shape[-1]))


@pytest.mark.slow
def test_a_spectrogram_is_filtered_and_inverted():
    def function(audio, window):
        spectrum = torch.stft(audio, 400, 160, window=window, return_complex=True)
        return spectrum.abs() ** 2, torch.istft(spectrum * spectrum.abs().sigmoid(), 400, 160, window=window)

    arguments = torch.randn(2, 16000) / 10, torch.hann_window(400)
    assert_close(compiled(function)(*arguments), function(*arguments), atol=1e-5, rtol=1e-4)
