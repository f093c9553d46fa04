import pytest
import torch
import torch.nn.functional as F

from adllie_arch.cpu.winograd import convolve, transform_weight


@pytest.mark.parametrize("shape", [(1, 5, 1, 1), (1, 5, 12, 6), (3, 5, 31, 20)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_winograd_matches_direct_convolution(shape, has_bias):
    torch.manual_seed(0)
    features, weight, bias = torch.randn(shape), torch.randn(7, 5, 3, 3) / 7, torch.randn(7) if has_bias else None
    expected = F.conv2d(features, weight, bias, padding=1)
    torch.testing.assert_close(convolve(features, transform_weight(weight), bias), expected, rtol=0, atol=1e-4)
