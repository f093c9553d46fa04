"""Compares each optimized formulation in FourLLIE, DMFourLLIE and FDN with its reference definition."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from adllie_arch import FDN, DMFourLLIE, FourLLIE
from adllie_arch.cpu import patches
from adllie_arch.layers.basic import ShuffleUp, conv
from adllie_arch.layers.fourier import apply_pointwise
from adllie_arch.networks.dmfourllie.second_stage import apply_conv_pair
from adllie_arch.networks.fdn import fdformer
from adllie_arch.networks.fdn.fdformer import GatedProjection
from tests.arch.fill import fill_weights, make_dark_batch

NETWORKS = {
    "FourLLIE": lambda: FourLLIE(4),
    "DMFourLLIE": lambda: DMFourLLIE(2, 4, 8),
    "FDN": lambda: FDN(3, [1, 1, 1], 0),
    "FDN for LOL-Blur": lambda: FDN(2, [1, 1, 1], 0, "lolblur"),
}


@pytest.fixture(autouse=True, scope="module")
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "BAND_ELEMENTS", 2000)
        patch.setattr(patches, "PATCH_ELEMENTS", 64)
        patch.setattr(patches, "_SIDE_PER_HALO", 2)
        patch.setattr(patches, "_MIN_PATCH_SIDE", 12)
        yield


@pytest.fixture(params=NETWORKS)
def network(request):
    network = NETWORKS[request.param]().eval()
    fill_weights(network, 0.3)
    return network.double()


def make_noise(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_windowed_inference_matches_full_computation(network):
    image = make_dark_batch(2, 45, 30).double()
    expected = network.outputs(image)
    with torch.no_grad():
        torch.testing.assert_close(network.outputs(image), expected, rtol=1e-9, atol=1e-9)


@given(st.integers(1, 40), st.integers(1, 8), st.integers(1, 300))
@torch.no_grad()
def test_bands_start_on_multiples_and_match_full_computation(height, multiple, width):
    features, row = make_noise(2, 2, height, width), torch.arange(height).view(1, 1, -1, 1)

    def pool_band(band, row, output_rows):
        assert row[:, :, output_rows].min() % multiple == 0
        return F.avg_pool2d(band, 5, 1, 2)[:, :, output_rows], row[:, :, output_rows]

    actual = patches.apply_in_bands(pool_band, features, row, halo=2, multiple=multiple)
    torch.testing.assert_close(actual, (F.avg_pool2d(features, 5, 1, 2), row))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("planar", [False, True])
@torch.no_grad()
def test_pointwise_implementations_match_float32_convolution(layout, planar):
    features, weight, bias = (
        make_noise(2, 4, 5, 6).float().contiguous(memory_format=layout),
        torch.randn(3, 4),
        torch.randn(3),
    )
    with torch.autocast("cpu", torch.bfloat16):
        mixed = apply_pointwise(features, weight, bias, planar=planar)
    torch.testing.assert_close(mixed, F.conv2d(features, weight[..., None, None], bias))
    assert mixed.is_contiguous(memory_format=torch.contiguous_format if planar else layout)


@torch.no_grad()
def test_sorted_filters_match_pixel_shuffle():
    layer, concatenated = ShuffleUp(3).double(), make_noise(2, 6, 25, 7)
    expected = F.leaky_relu(F.pixel_shuffle(F.conv2d(concatenated, layer.weight, layer.bias, padding=1), 2), 0.1)
    torch.testing.assert_close(layer(*concatenated.chunk(2, 1)), expected)


@given(st.integers(3, 30), st.integers(3, 30))
@torch.no_grad()
def test_folded_conv_pair_matches_layers_including_border(height, width):
    first, second, concatenated = conv(4, 5, 3).double(), conv(5, 3, 3).double(), make_noise(2, 4, height, width)
    torch.testing.assert_close(apply_conv_pair(first, second, *concatenated.chunk(2, 1)), second(first(concatenated)))


@pytest.mark.parametrize("width", [1, 2, 5, 8])
def test_gate_matches_grouped_convolution_at_odd_and_even_widths(width):
    block, hidden = GatedProjection(3, width).double(), make_noise(2, width, 4, 5)
    first, second = block.dwconv(hidden).chunk(2, 1)
    torch.testing.assert_close(block.apply_gate(hidden, slice(None)), block.project_out(F.gelu(first) * second))


def test_tile_matrices_match_fft_and_keep_real_bins_exactly_real():
    features = make_noise(2, 3, 16, 24)
    tiles, (forward, inverse) = fdformer.to_tiles(features), fdformer.compute_dft_matrices(features)
    assert torch.equal(fdformer.from_tiles(tiles), features)
    spectrum = fdformer.transform_tiles(tiles, forward).unflatten(1, (8, 5))
    torch.testing.assert_close(torch.complex(*spectrum), torch.fft.rfft2(tiles, dim=(0, 1)))
    assert not spectrum[1, ::4, ::4].any()
    modified = make_noise(*spectrum.shape, seed=1)  # not Hermitian
    expected = torch.fft.irfft2(torch.complex(*modified), dim=(0, 1))
    torch.testing.assert_close(fdformer.invert_tiles(modified.flatten(1, 2), inverse), expected)
