"""The sites that `Defended` finds itself, and their record in checkpoints."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from adllie_arch import FourLLIE, build_network, defend, load_network
from adllie_arch.defence import defend as defend_module
from adllie_arch.errors import UserError
from adllie_arch.loading import get_network_config
from adllie_model.host.dependency import import_basicsr
from adllie_model.training.weights import InitialWeightsConfig, load_initial_weights, save_checkpoint
from tests.arch.fill import make_dark_batch

NAFNET = {"architecture": "NAFNet", "width": 4, "enc_blk_nums": [1, 1], "dec_blk_nums": [1, 1]}
SWINIR = {"embed_dim": 6, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4, "img_size": 16}
QUICK_CASES = [  # the options, then the expected bottleneck and sites
    (NAFNET, "downs.1 ups.0.1 ups.1.1"),
    ({"architecture": "DnCNN", "in_nc": 3, "out_nc": 3, "nc": 8, "nb": 6}, "model.0 model.4 model.9"),
    (
        {"architecture": "DRUNet", "in_nc": 4, "out_nc": 3, "nc": [8] * 4, "nb": 2},
        "m_down3.2 m_up3 m_up2 m_up1",
    ),
    ({"architecture": "SAFMN", "dim": 16, "n_blocks": 3, "upscaling_factor": 1}, "to_feat feats.0 feats"),
]
SLOW_CASES = [
    (
        {"architecture": "HVICIDNet", "channels": [8, 8, 16, 32]},
        "IE_block3.down.1 HVD_block3.up_scale.1 HVD_block2.up_scale.1 ID_block1.up_scale.1",
    ),
    ({"architecture": "SCUNet", "config": [1] * 7}, "m_down3.1 m_up3 m_up2 m_up1"),
    (
        {"architecture": "Uformer", "img_size": 128, "embed_dim": 4, "depths": [1] * 9, "num_heads": [1] * 9},
        "dowsample_3.conv upsample_0.deconv upsample_1.deconv upsample_2.deconv upsample_3.deconv",
    ),
    ({"architecture": "SwinIR", **SWINIR}, "conv_first layers.0.conv patch_unembed"),
    (
        {"architecture": "FFTformer", "dim": 4, "num_blocks": [1, 1, 1], "num_refinement_blocks": 1},
        "down2_3 up3_2 up2_1",
    ),
    (
        {"architecture": "MixDehazeNet", "embed_dims": [8, 16, 32, 16, 8], "depths": [1] * 5},
        "patch_merge2 patch_split1.proj.1 patch_split2.proj.1",
    ),
    ({"architecture": "Compact", "num_feat": 8, "num_conv": 3, "upscale": 1}, "body.0 body.2 body.5"),
    (
        {"type": "RRDBNet", "num_in_ch": 3, "num_out_ch": 3, "scale": 1, "num_feat": 8, "num_block": 1},
        "conv_first conv_up1 conv_up2",
    ),
    ({"type": "MSRResNet", "num_feat": 8, "num_block": 2, "upscale": 2}, "conv_first pixel_shuffle"),
]


class BranchedNet(nn.Module):
    """Has no resampling. Of its submodules, only `stem`, `middle` and `last` are valid sites."""

    def __init__(self):
        super().__init__()
        self.unused, self.prior, self.stem = (nn.Conv2d(3, 64, 1) for _ in range(3))
        self.pool, self.channels_last, self.shared = nn.AdaptiveAvgPool2d(1), nn.Identity(), nn.Identity()
        self.middle, self.last, self.head = nn.Conv2d(64, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 3, 1)

    def forward(self, image):
        self.stored = self.unused(F.avg_pool2d(image, 2, ceil_mode=True))
        with torch.no_grad():
            prior = self.prior(image)
        features = self.shared(self.shared(self.stem(image).relu_() + prior))
        features = self.channels_last((features * self.pool(features)).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.head(self.last(self.middle(features)))


def build_chain():
    return nn.Sequential(nn.Conv2d(3, 4, 1), *(nn.Conv2d(4, 4, 1) for _ in range(5)), nn.Conv2d(4, 3, 1))


def list_site_names(network):
    return [site.module.removeprefix("network.") for site in network.sites()]


def check_defence_starts_as_identity_and_trains(plain, defended):
    image = 0.1 + make_dark_batch(1, 30, 41)
    with torch.no_grad():
        torch.testing.assert_close(defended(image), plain(image), atol=1e-5, rtol=1e-4)
    defended.requires_grad_(False).defence.requires_grad_()
    defended.train()(image).square().mean().backward()
    for block in defended.defence.blocks:
        for expert in filter(None, (block.gaussian, block.poisson)):
            assert 0 < expert.conv2.weight.grad.abs().sum() < torch.inf


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        pytest.param(*case, id=case[0].get("architecture") or case[0]["type"], marks=marks)
        for cases, marks in ((QUICK_CASES, ()), (SLOW_CASES, pytest.mark.slow))
        for case in cases
    ],
)
def test_checkpoint_of_an_outside_network_loads_with_a_defence(tmp_path, options, expected_names):
    config = {"type": "Spandrel"} | options
    if "type" in options:
        import_basicsr()
    plain = build_network(config).eval()
    save_checkpoint({"params": plain}, tmp_path / "plain.pth", network=config)
    defended = load_network(tmp_path / "plain.pth", plus=True)
    assert list_site_names(defended) == expected_names.split()
    check_defence_starts_as_identity_and_trains(plain, defended)


def test_outputs_that_cannot_train_an_expert_are_skipped(caplog):
    plain = BranchedNet().eval()
    with caplog.at_level(logging.INFO, "adllie_arch"), torch.no_grad():
        defended = defend(plain)
    assert caplog.messages == ["Defending BranchedNet at bottleneck=['stem'], sites=['middle', 'last']."]
    assert defended.network.stored.grad_fn is None  # or the EMA could not copy the network
    check_defence_starts_as_identity_and_trains(plain, defended)


def test_backbone_keeps_its_declared_sites():
    assert list_site_names(defend(FourLLIE(4))) == ["feature_extraction", "upconv1", "upconv2"]


def test_network_without_submodules_is_refused():
    with pytest.raises(UserError, match=r"found no site in Conv2d.*nn.Identity"):
        defend(nn.Conv2d(3, 3, 1))


def test_recorded_sites_outlast_a_change_of_the_rule(tmp_path, monkeypatch):
    path = tmp_path / "weights.pth"
    torch.save(build_network({"type": "Spandrel", **NAFNET}).state_dict(), path)
    trained = load_network(path, plus=True)
    config = get_network_config(trained)
    save_checkpoint({"params": trained}, path, network=config)
    other_sites = {"bottleneck": ["middle_blks"], "sites": ["decoders.0", "decoders.1"]}  # of the same widths
    monkeypatch.setattr(defend_module, "find_sites", lambda *_: other_sites)
    assert list_site_names(load_network(path, plus=True)) == list_site_names(trained)
    options = {"type": "Defended", "network": config["network"]}
    with pytest.raises(UserError, match=r"trained with bottleneck \['downs.1'\]"):
        load_initial_weights(build_network(options), InitialWeightsConfig((str(path),), network_options=options))


def test_saved_state_dict_loads_only_at_its_sites(tmp_path):
    torch.save(defend(build_chain()).state_dict(), tmp_path / "state.pth")
    state = torch.load(tmp_path / "state.pth")
    defend(build_chain(), ["2", "4"], "0").load_state_dict(state)
    with pytest.raises(UserError, match=r"saved with .*\['2', '4'\]"):
        defend(build_chain(), ["2", "3"], "0").load_state_dict(state)
