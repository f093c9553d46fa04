"""Network options and a VGG that are small enough to run every option file."""

import pytest

from adllie.experiments import jobs
from adllie_model.losses import vgg

SMALL_NETWORK_OPTIONS = {
    "CWNet": {"n_l_blocks": [1] * 5, "n_h_blocks": [1] * 5},
    "DarkIR": {"width": 4, "enc_blk_nums": [1], "dec_blk_nums": [1], "middle_blk_num_enc": 1, "middle_blk_num_dec": 1},
    "DMFourLLIE": {"latt_nf": 4, "first_stage_nf": 4, "second_stage_nf": 8},
    "FDN": {"dim": 4, "num_blocks": [1, 1, 1], "num_refinement_blocks": 1},
    "FourLLIE": {"nf": 4},
    "LEDNet": {"channels": [4, 8, 8, 8]},
    "NightUNet": {"widths": [4, 8], "blocks": [1, 1]},
    "Restormer": {"dim": 8, "num_blocks": [1, 1, 1, 1], "num_refinement_blocks": 1},
    "RetinexFormer": {"n_feat": 4, "num_blocks": [1, 1, 1]},
    "RetinexMamba": {"n_feat": 8, "num_blocks": [1, 1, 1]},
    "SNRAware": {"nf": 4, "n_layers": 1},
    "WaveMamba": {"wf": 16, "n_l_blocks": [1, 1, 1], "n_h_blocks": [1, 1, 1]},
    "ZeroDCE": {"width": 4},
}


@pytest.fixture
def thin_vgg(vgg_files, monkeypatch):
    """Replace the download of VGG with `vgg_files`."""
    for module in (vgg, jobs):
        monkeypatch.setattr(module, "download_weights", vgg_files.get)
