import torch
import torch.nn.functional as F

from adllie_arch.networks.cwnet import WaveletConv, _decompose_bands


def test_stored_filters_match_computed_transform():
    """Upstream convolves with the filters that it finds in a checkpoint."""
    layer, features = WaveletConv(3), torch.randn(2, 3, 4, 6)
    bands = _decompose_bands(features)[1]
    assert layer.wt_filter[1, 0].tolist() == [[0.5, 0.5], [-0.5, -0.5]]
    torch.testing.assert_close(F.conv2d(features, layer.wt_filter, stride=2, groups=3), bands)
    torch.testing.assert_close(F.conv_transpose2d(bands, layer.iwt_filter, stride=2, groups=3), features)
