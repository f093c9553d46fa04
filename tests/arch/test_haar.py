import torch

from adllie_arch.layers.haar import haar, inverse_haar


def test_bands_of_2x2_input():
    bands = haar(torch.tensor([[[[1.0, 2.0], [4.0, 8.0]]]]))
    assert [band.item() for band in bands] == [7.5, 2.5, 4.5, 1.5]


def test_inverse_restores_input_and_memory_format():
    features = torch.randn(2, 3, 4, 6, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    bands = haar(features)
    restored = inverse_haar(*bands)
    torch.testing.assert_close(restored, features, rtol=0, atol=1e-14)
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (*bands, restored))


def test_bf16_features_are_summed_in_float32():
    ll = haar(torch.tensor([[[[256.0, 1.0], [0.0, 0.0]]]], dtype=torch.bfloat16))[0]
    assert ll.item() == 128.5
