import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from adllie_arch.layers.attention import (
    GatedFeedForward,
    compute_inner_products,
    compute_projected_products,
)
from adllie_arch.layers.retinex import Estimator

sides = st.integers(1, 9)


@given(sides, sides)
def test_projected_products_match_explicit_projections(height, width):
    features, weights = torch.randn(2, 5, height, width).double(), torch.randn(2, 5, 5).double()
    projected = [F.conv2d(features, weight[:, :, None, None]) for weight in weights]
    torch.testing.assert_close(compute_projected_products(features, *weights), compute_inner_products(*projected))


@pytest.mark.parametrize("bias", [False, True])
def test_hidden_channel_padding_preserves_output(bias):
    block, features = GatedFeedForward(5, 2.66, bias), torch.randn(2, 5, 4, 3)
    gate, values = block.dwconv(block.project_in(features)).chunk(2, 1)
    torch.testing.assert_close(block(features), block.project_out(F.gelu(gate) * values))


@given(sides, sides)
def test_folded_estimator_matches_layers_including_border(height, width):
    estimator, image = Estimator(8), torch.rand(2, 3, height, width)
    guide = estimator.depth_conv(estimator.conv1(torch.cat([image, image.mean(1, keepdim=True)], 1)))
    torch.testing.assert_close(estimator(image)[1], guide)
