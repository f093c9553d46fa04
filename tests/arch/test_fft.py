import math

import pytest
import torch

from adllie_arch.layers import fft
from adllie_arch.layers.fft import expand_half_spectrum, from_polar, irfft2, make_hermitian, rfft2, to_polar

SIZES = [(1, 1), (2, 2), (4, 6), (5, 6), (6, 5), (3, 7)]


def make_noise(*shape):
    return torch.randn(2, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("norm", ["backward", "forward", "ortho"])
@pytest.mark.parametrize("size", SIZES)
def test_transforms_match_torch_on_non_hermitian_spectrum(size, norm, monkeypatch):
    monkeypatch.setattr(fft, "_CPU_CHUNK_BINS", 30)  # the larger sizes are inverted in chunks
    signal = make_noise(*size)
    torch.testing.assert_close(torch.complex(*rfft2(signal, norm)), torch.fft.rfft2(signal, norm=norm))
    real, imag = make_noise(3, size[0], size[1] // 2 + 1)
    expected = torch.fft.irfft2(torch.complex(real, imag), size, norm=norm)
    torch.testing.assert_close(irfft2(real, imag, size[1], norm), expected)


@pytest.mark.parametrize("size", SIZES)
def test_gradients_match_finite_differences(size):
    assert torch.autograd.gradcheck(rfft2, make_noise(*size).requires_grad_())
    spectrum = make_noise(size[0], size[1] // 2 + 1).requires_grad_()
    assert torch.autograd.gradcheck(lambda z: irfft2(z[0], z[1], size[1]), spectrum)


@pytest.mark.parametrize("size", SIZES)
def test_expanded_half_spectrum_matches_full_amplitude(size):
    signal = make_noise(*size)
    torch.testing.assert_close(expand_half_spectrum(to_polar(*rfft2(signal))[0], size[1]), torch.fft.fft2(signal).abs())


def test_negative_real_bin_has_phase_plus_pi_despite_rounding():
    real, imag = rfft2(make_noise(8, 400, 600).float())
    phase = to_polar(real, imag)[1][..., [[0], [200]], [0, 300]]
    assert {round(value, 5) for value in phase.flatten().tolist()} == {0.0, round(math.pi, 5)}


def test_polar_round_trip():
    real, imag = make_noise(5, 5)
    torch.testing.assert_close(from_polar(*to_polar(real, imag)), (real, imag))


@pytest.mark.parametrize("size", SIZES)
def test_make_hermitian_equals_a_round_trip_through_pixels(size):
    real, imag = make_noise(3, size[0], size[1] // 2 + 1)
    expected = rfft2(irfft2(real, imag, size[1]))
    make_hermitian(real, imag, size[1])
    torch.testing.assert_close((real, imag), expected)


def test_phase_ignores_sign_of_zero_and_zero_bin_has_no_gradient():
    bins = torch.tensor([[-2.0, -2.0, 0.0, -0.0], [0.0, -0.0, -0.0, 0.0]], requires_grad=True)
    amplitude, phase = to_polar(*bins)
    torch.testing.assert_close(amplitude, torch.tensor([2.0, 2.0, 0.0, 0.0]))
    torch.testing.assert_close(phase, torch.tensor([math.pi, math.pi, 0.0, 0.0]))
    (amplitude + phase).sum().backward()
    torch.testing.assert_close(bins.grad, torch.tensor([[-1.0, -1.0, 0.0, 0.0], [-0.5, -0.5, 0.0, 0.0]]))
