"""The shipped training recipes, reduced to sizes that suit a test."""

import yaml

from tests.conftest import ROOT, get_dataroots
from tests.experiments.small_networks import SMALL_NETWORK_OPTIONS

RECIPES = sorted(path.stem for path in (ROOT / "options").glob("train_*.yml"))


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
