"""LPIPS (Zhang et al. 2018), through its authors' package."""

import functools
import warnings
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal

import torch
from torch import Tensor, nn

from adllie_arch.checkpoint import read_state
from adllie_arch.errors import require_extra
from adllie_model.losses.vgg import download_weights
from adllie_model.metrics.metric import Metric, require_size, translate_load_errors

_TRUNK_NAMES = {"alex": "AlexNet", "vgg": "VGG-16"}
_MIN_INPUT_SIZES = {"alex": 31, "vgg": 16}


def _load_trunk_weights(net: str, weights: str | None) -> dict[str, Tensor]:
    if weights or net == "vgg":  # the losses' VGG-16 file has torchvision's weights
        return read_state(weights or download_weights("vgg16"))
    from torchvision.models import AlexNet_Weights

    return dict(AlexNet_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True, weights_only=True))


@functools.cache
def _load_network(net: str, weights: str | None) -> nn.Module:
    lpips = require_extra("lpips", "LPIPS")
    # On the meta device no weights are initialized, which would take time and advance the run's RNG.
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # lpips uses deprecated torchvision arguments
        network = lpips.LPIPS(net=net, pretrained=False, pnet_rand=True, verbose=False)
    network.load_state_dict(read_state(str(files("lpips") / f"weights/v0.1/{net}.pth")), strict=False, assign=True)
    with translate_load_errors(f"torchvision's ImageNet {_TRUNK_NAMES[net]}", weights):
        state = _load_trunk_weights(net, weights)
        trunk = {key: state["features." + key.partition(".")[2]].float().clone() for key in network.net.state_dict()}
        network.net.load_state_dict(trunk, assign=True)
    return network.requires_grad_(False)


@dataclass(frozen=True)
class LPIPS(Metric):
    net: Literal["alex", "vgg"] = "alex"
    weights: str | None = None
    better = "lower"

    def __post_init__(self) -> None:
        _load_network(self.net, self.weights)

    @property
    def definition(self) -> str:
        return f"LPIPS 0.1 on {_TRUNK_NAMES[self.net]}" + (f" from {self.weights}" if self.weights else "")

    def __call__(self, image: Tensor, reference: Tensor) -> Tensor:
        require_size(image, _MIN_INPUT_SIZES[self.net])
        network = _load_network(self.net, self.weights).to(image.device)
        return network(image[None] / 255, reference[None] / 255, normalize=True).squeeze()
