"""Frozen ImageNet VGG features, with weights from the Hugging Face hub or a local file."""

import functools
import re
from collections.abc import Iterable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.checkpoint import State, read_state
from adllie_arch.errors import UserError
from adllie_arch.layers.basic import conv

VGGName = Literal["vgg19", "vgg16"]
DEPTHS = {"vgg19": (2, 2, 4, 4, 4), "vgg16": (2, 2, 3, 3, 3)}
WIDTHS = (64, 128, 256, 512, 512)
FIRST_RELUS = ("relu1_1", "relu2_1", "relu3_1", "relu4_1", "relu5_1")


class _MaxPool(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return F.max_pool2d(features, 2, ceil_mode=min(features.shape[2:]) == 1)  # a side of 1 must not become 0


def build_vgg_layers(network: VGGName) -> dict[str, nn.Module]:
    """Return the layers by name, in the order of torchvision's `features`."""
    layers: dict[str, nn.Module] = {}
    in_channels = 3
    for block, (depth, width) in enumerate(zip(DEPTHS[network], WIDTHS, strict=True), 1):
        for number in range(1, depth + 1):
            layers[f"conv{block}_{number}"], layers[f"relu{block}_{number}"] = conv(in_channels, width, 3), nn.ReLU()
            in_channels = width
        layers[f"pool{block}"] = _MaxPool()
    return layers


def _resolve_layer_name(network: VGGName, name: str) -> str:
    """Under VGG-16, a layer that only VGG-19 has resolves to the last layer of its block."""
    match = re.fullmatch(r"(conv|relu)([1-5])_([1-4])", name)
    if not match or int(match[3]) > DEPTHS["vgg19"][int(match[2]) - 1]:
        raise UserError(f"VGG has no layer '{name}': use a name such as conv1_2 or relu5_1")
    return f"{match[1]}{match[2]}_{min(int(match[3]), DEPTHS[network][int(match[2]) - 1])}"


@functools.cache
def download_weights(network: VGGName) -> str:
    """Return the path of the hub's weights, fetching them the first time."""
    from huggingface_hub import hf_hub_download  # slow to import, and most runs of BasicSR never need it

    repository = f"timm/{network}.tv_in1k"
    try:
        return hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # the client's errors share no base class
        raise UserError(
            f"cannot download {repository} from the Hugging Face hub ({type(error).__name__}): go online, "
            "or set `weights:` to a local file of it, or choose another `network:`"
        ) from error


def _read_feature_weights(network: VGGName, path: str) -> State:
    state = read_state(path)
    features = {key.removeprefix("features."): value for key, value in state.items() if key.startswith("features.")}
    features = features or state
    with torch.device("meta"):
        expected = nn.Sequential(*build_vgg_layers(network).values()).state_dict()
    if {key: value.shape for key, value in features.items()} != {key: value.shape for key, value in expected.items()}:
        raise UserError(f"{path} does not hold {network}: give torchvision's or timm's file, or change `network:`")
    return features


class VGGFeatures(nn.Module):
    """Maps an RGB batch in [0, 1] to a list with the output of each named layer."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: VGGName, layers: Iterable[str], weights: str | None, normalize: bool = True) -> None:
        super().__init__()
        if network not in DEPTHS:
            raise UserError(f"network cannot be '{network}': choose vgg19 or vgg16")
        with torch.device("meta"):  # skips the initialization, which is slow and advances the random generator
            named_layers = build_vgg_layers(network)
        self.output_indices = [list(named_layers).index(_resolve_layer_name(network, name)) for name in layers]
        all_layers = nn.Sequential(*named_layers.values())
        state = _read_feature_weights(network, weights or download_weights(network))
        all_layers.load_state_dict({key: value.float().clone() for key, value in state.items()}, assign=True)
        self.layers = all_layers[: max(self.output_indices) + 1].requires_grad_(False)
        mean, std = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)) if normalize else ((0.0,) * 3, (1.0,) * 3)
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, image: Tensor) -> list[Tensor]:
        features = ((image - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        outputs = {}
        for index, layer in enumerate(self.layers):
            features = layer(features)
            if index in self.output_indices:
                outputs[index] = features
        return [outputs[index] for index in self.output_indices]


def compute_feature_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean absolute difference of each sample (Eq. 12), in float32."""
    return (first.float() - second.float()).abs().mean((1, 2, 3))
