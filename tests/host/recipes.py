"""The shipped training recipes, reduced to sizes that suit a test."""

import yaml

from tests.conftest import ROOT, get_dataroots

RECIPES = sorted(path.stem for path in (ROOT / "options").glob("train_*.yml"))
SMALL_NETWORK_OPTIONS = {
    "CWNet": {"n_l_blocks": [1] * 5, "n_h_blocks": [1] * 5},
    "DMFourLLIE": {"latt_nf": 4, "first_stage_nf": 4, "second_stage_nf": 8},
    "FDN": {"dim": 4, "num_blocks": [1, 1, 1], "num_refinement_blocks": 1},
    "FourLLIE": {"nf": 4},
    "LEDNet": {"channels": [4, 8, 8, 8]},
    "NightUNet": {"widths": [4, 8], "blocks": [1, 1]},
    "Restormer": {"dim": 8, "num_blocks": [1, 1, 1, 1], "num_refinement_blocks": 1},
    "RetinexFormer": {"n_feat": 4, "num_blocks": [1, 1, 1]},
    "RetinexMamba": {"n_feat": 8, "num_blocks": [1, 1, 1]},
    "SNRAware": {"nf": 4, "n_layers": 1},
    "DarkIR": {"width": 4, "enc_blk_nums": [1], "dec_blk_nums": [1], "middle_blk_num_enc": 1, "middle_blk_num_dec": 1},
    "ZeroDCE": {"width": 4},
}


def load_recipe(name, pairs, vgg_files=None):
    """With `vgg_files`, the network keeps its published size and all its losses."""
    opt = yaml.safe_load((ROOT / "options" / f"{name}.yml").read_text())
    opt.update(name=name, num_gpu=0, path={}, logger={"print_freq": 1, "save_checkpoint_freq": 100})
    del opt["val"], opt["datasets"]["val"]
    opt["datasets"]["train"].update(
        get_dataroots(pairs), gt_size=32, batch_size_per_gpu=2, num_worker_per_gpu=0, hold_out=0
    )
    for source in opt["datasets"]["train"].get("sources", {}).values():
        source["dataroot_gt"] = opt["datasets"]["train"]["dataroot_gt"]
    opt["train"]["total_iter"] = 2
    for key, loss in list(opt["train"].items()):
        if isinstance(loss, dict) and "network" in loss:
            opt["train"][key] = vgg_files and loss | {"weights": vgg_files[loss["network"]]}
    if not vgg_files:
        opt["network_g"].update(SMALL_NETWORK_OPTIONS.get(opt["network_g"]["type"].removesuffix("Plus"), {}))
    return opt
