"""SCI (Ma et al., CVPR 2022): divides the image by an illumination map that three convolutions estimate."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from adllie_arch.backbone import Backbone, Outputs, Site
from adllie_arch.cpu.dispatch import is_patching_enabled
from adllie_arch.cpu.patches import in_patches
from adllie_arch.defence.plus import Plus
from adllie_arch.errors import UserError
from adllie_arch.layers.basic import conv
from adllie_arch.precision import float32

_MIN_ILLUMINATION = 1e-4


def _build_normalized_conv(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [conv(in_channels, out_channels, 3), nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def _remove_illumination(image: Tensor, illumination: Tensor) -> Tensor:
    return (image / illumination).clamp_(0, 1)


class IlluminationNet(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.in_conv = nn.Sequential(conv(3, channels, 3), nn.ReLU(inplace=True))
        self.conv = nn.Sequential(*_build_normalized_conv(channels, channels))
        self.blocks = nn.ModuleList([self.conv])  # upstream stores the block under both names
        self.merged = nn.Identity()
        self.out_conv = nn.Sequential(conv(channels, 3, 3), nn.Sigmoid())

    def _apply_block(self, features: Tensor) -> Tensor:
        layer, norm, _ = self.conv
        if norm.training or not is_patching_enabled(features):
            return self.conv(features)
        # On three channels-last channels, normalizing takes longer than the convolution.
        parameters = layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        return F.conv2d(features, *fuse_conv_bn_weights(*parameters), padding=1).relu_()  # type: ignore[arg-type]

    @float32
    def forward(self, image: Tensor) -> Tensor:
        features = self.in_conv(image)
        return (image + self.out_conv(self.merged(features + self._apply_block(features)))).clamp_(_MIN_ILLUMINATION, 1)


class CalibrationNet(nn.Module):
    """Maps a stage's result to the offset of the next stage's input. It runs only in training."""

    def __init__(self, channels: int = 16) -> None:
        super().__init__()
        self.in_conv = nn.Sequential(*_build_normalized_conv(3, channels))
        self.convs = nn.Sequential(*(layer for _ in range(2) for layer in _build_normalized_conv(channels, channels)))
        self.blocks = nn.ModuleList([self.convs] * 3)
        self.out_conv = nn.Sequential(conv(channels, 3, 3), nn.Sigmoid())

    @float32
    def forward(self, result: Tensor) -> Tensor:
        features = self.in_conv(result)
        for block in self.blocks:
            features = features + block(features)
        return result - self.out_conv(features)


class SCI(Backbone):
    """The result is the first stage's, clamped to [0, 1].

    Training runs `stage` stages, 3 in upstream. The side outputs "illuminations" and "stage_inputs" have three
    channels for each. The default is 1, as later stages would distort the batch statistics under any other loss.
    """

    def __init__(self, channels: int = 3, stage: int = 1) -> None:
        super().__init__()
        if stage < 1:
            raise UserError(f"stage must be at least 1, got {stage}")
        self.channels, self.stage_count = channels, stage
        self.enhance = IlluminationNet(channels)
        self.calibrate = CalibrationNet().requires_grad_(stage > 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                nn.init.normal_(layer.weight, 0 if isinstance(layer, nn.Conv2d) else 1, 0.02)
                nn.init.zeros_(layer.get_parameter("bias"))

    def restore(self, image: Tensor) -> Outputs:
        if self.training:
            return self._run_stages(image)
        if self.has_defence:  # the halo does not cover the experts' receptive field
            return {"image": self._enhance_patch(image)}
        return {"image": in_patches(self._enhance_patch, image, halo=3)}

    def _enhance_patch(self, image: Tensor) -> Tensor:
        return _remove_illumination(image, self.enhance(image))

    def _run_stages(self, image: Tensor) -> Outputs:
        inputs, illuminations = [image], [self.enhance(image)]
        for _ in range(self.stage_count - 1):
            inputs.append(image + self.calibrate(_remove_illumination(image, illuminations[-1])))
            illuminations.append(self.enhance(inputs[-1]))
        side_outputs = {"illuminations": torch.cat(illuminations, 1), "stage_inputs": torch.cat(inputs, 1)}
        return {"image": _remove_illumination(image, illuminations[0]), **side_outputs}

    def sites(self) -> list[Site]:
        return [Site("enhance.merged", self.channels)]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"channels": state["enhance.in_conv.0.weight"].shape[0]}


class SCIPlus(Plus, SCI):
    """SCI with the noise predictor and DA-MoE."""
