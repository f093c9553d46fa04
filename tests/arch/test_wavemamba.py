import torch

from adllie_arch.networks.wavemamba import WaveMamba, match_channels


def test_matching_copies_nearest_channels_and_propagates_their_gradient():
    guide = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0), requires_grad=True)
    nearest = torch.stack([guide[0, [2, 2, 0, 1]], guide[1, [3, 2, 1, 0]]]).detach()
    matched = match_channels(nearest + 0.1, guide)
    matched.sum().backward()
    assert torch.equal(matched, nearest)
    assert guide.grad.mean((2, 3)).tolist() == [[1, 1, 2, 0], [1, 1, 1, 1]]


def test_ffn_scale_is_inferred_despite_rounding():
    state = WaveMamba(wf=22, n_l_blocks=[0, 1, 0], n_h_blocks=[0, 0, 0], ffn_scale=0.7).state_dict()
    assert int(15 / 22 * 22) == 14
    rebuilt = WaveMamba(**WaveMamba.options_from(state)).state_dict()
    assert {key: value.shape for key, value in rebuilt.items()} == {key: value.shape for key, value in state.items()}
