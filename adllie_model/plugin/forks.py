"""The model type of Restormer's, Retinexformer's and RetinexMamba's option files, translated to ADLLIEModel."""

from typing import Any

import torch

from adllie_arch.errors import UserError
from adllie_model.options import parse_block
from adllie_model.plugin.builders import build_network
from adllie_model.plugin.model import ADLLIEModel
from adllie_model.runtime.device import has_usable_cuda


def _translate_training(opt: dict[str, Any]) -> None:
    train = opt["train"] = parse_block(opt.get("train"), "train")
    if train.pop("use_grad_clip", False):
        train.setdefault("grad_clip", 0.01)
    pixel = parse_block(train.get("pixel_opt"), "train.pixel_opt")
    if pixel.get("type") == "CharbonnierLoss":  # the forks square eps, and ignore the weight
        train["pixel_opt"] = {"type": "CharbonnierLoss", "eps": pixel.get("eps", 1e-3) ** 2}
    if build_network(opt).predicts_noise:
        train.setdefault("consist_opt", {"type": "NoiseConsistencyLoss"})
    (opt.get("logger") or {}).pop("wandb", None)  # their files name a project that the forks never initialize


def _translate_validation(opt: dict[str, Any]) -> None:
    val = opt["val"] = parse_block(opt.get("val"), "val")
    val.pop("max_minibatch", None)
    if not val.pop("rgb2bgr", True):
        raise UserError("val.rgb2bgr cannot be false, which would swap red and blue in saved images: set it to true")


class ImageCleanModel(ADLLIEModel):
    """ADLLIEModel for the forks' option keys."""

    @classmethod
    def prepare(cls, opt: dict[str, Any]) -> None:
        # Their files have the authors' GPU count.
        opt["num_gpu"] = min(opt["num_gpu"], torch.cuda.device_count() if has_usable_cuda() else 0)
        if "param_key" in opt["path"]:
            opt["path"]["param_key_g"] = opt["path"].pop("param_key")
        if opt["is_train"]:
            _translate_training(opt)
        _translate_validation(opt)
        super().prepare(opt)
