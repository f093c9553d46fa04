import pytest
import torch

from adllie_arch.errors import UserError
from adllie_arch.layers.basic import compute_luma
from adllie_arch.networks.dmfourllie import DMFourLLIEPlus
from tests.arch.fill import fill_weights, make_dark_batch


@pytest.fixture(scope="module")
def network():
    network = DMFourLLIEPlus(2, 4, 8).eval().requires_grad_(False)
    fill_weights(network, 1.0)
    return network


def test_infrared_is_padded_like_the_image_and_defaults_to_the_luma(network):
    image = make_dark_batch(1, 7, 13)
    default = network(image)
    torch.testing.assert_close(
        network(image, infrared=compute_luma(image).repeat(1, 3, 1, 1)), default, rtol=0, atol=1e-6
    )
    assert (network(image, infrared=image.flip(-1)) - default).abs().max() > 1e-6


def test_infrared_of_another_size_is_rejected(network):
    with pytest.raises(UserError, match="infrared"):
        network(make_dark_batch(1, 8, 8), infrared=make_dark_batch(1, 8, 16))


@pytest.mark.parametrize(("low", "normal", "expected"), [(0.1, 0.4, 0.75), (0.5, 0.5, 0), (0.2, 0, 1), (0, 0, 0)])
def test_luminance_target_is_relative_luma_deficit(network, low, normal, expected):
    ones = torch.ones(1, 3, 8, 8)
    target = network.targets(low * ones, normal * ones)["luminance"]
    torch.testing.assert_close(target, expected * ones[:, :1])
