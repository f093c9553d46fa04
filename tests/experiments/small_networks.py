"""Network options and a VGG that are small enough to run every option file."""

import pytest
import safetensors.torch
import torch

from adllie.experiments import jobs
from adllie_model.losses import vgg

SMALL_NETWORK_OPTIONS = {
    "FourLLIE": {"nf": 4},
    "DMFourLLIE": {"latt_nf": 4, "first_stage_nf": 4, "second_stage_nf": 8},
    "FDN": {"dim": 4, "num_blocks": [1, 1, 1], "num_refinement_blocks": 1},
    "RetinexFormer": {"n_feat": 4, "num_blocks": [1, 1, 1]},
    "Restormer": {"dim": 8, "num_blocks": [1, 1, 1, 1], "num_refinement_blocks": 1},
    "LEDNet": {"channels": [8, 8, 16, 16]},
    "RetinexMamba": {"n_feat": 8, "num_blocks": [1, 1, 1]},
    "WaveMamba": {"wf": 16, "n_l_blocks": [1, 1, 1], "n_h_blocks": [1, 1, 1]},
    "SNRAware": {"nf": 4, "n_layers": 1},
    "DarkIR": {"width": 4, "enc_blk_nums": [1], "dec_blk_nums": [1], "middle_blk_num_enc": 1, "middle_blk_num_dec": 1},
    "ZeroDCE": {"width": 4},
    "CWNet": {"n_l_blocks": [1] * 5, "n_h_blocks": [1] * 5},
}


@pytest.fixture
def thin_vgg(tmp_path, monkeypatch):
    """Replace the downloaded VGG with random weights of eight channels."""

    def write_random_weights(network):
        path = tmp_path / f"{network}.safetensors"
        if not path.exists():
            with torch.random.fork_rng():
                torch.manual_seed(0)
                layers = torch.nn.Sequential(*vgg.build_vgg_layers(network).values())
                for name, parameter in layers.named_parameters():
                    if name.endswith("weight"):
                        torch.nn.init.kaiming_normal_(parameter)
            safetensors.torch.save_file(layers.state_dict(), path)
        return str(path)

    monkeypatch.setattr(vgg, "WIDTHS", (8,) * 5)
    for module in (vgg, jobs):
        monkeypatch.setattr(module, "download_weights", write_random_weights)
