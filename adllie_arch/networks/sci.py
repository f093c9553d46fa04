"""SCI (Ma et al., CVPR 2022): divides the image by an illumination map that three convolutions estimate."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site
from adllie_arch.cpu.patches import in_patches
from adllie_arch.defence.plus import Plus
from adllie_arch.layers.basic import conv
from adllie_arch.precision import float32

_MIN_ILLUMINATION = 1e-4


def _build_normalized_conv(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [conv(in_channels, out_channels, 3), nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


class IlluminationNet(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.in_conv = nn.Sequential(conv(3, channels, 3), nn.ReLU(inplace=True))
        self.conv = nn.Sequential(*_build_normalized_conv(channels, channels))
        self.blocks = nn.ModuleList([self.conv])  # upstream stores the block under both names
        self.merged = nn.Identity()
        self.out_conv = nn.Sequential(conv(channels, 3, 3), nn.Sigmoid())

    @float32
    def forward(self, image: Tensor) -> Tensor:
        features = self.in_conv(image)
        return (image + self.out_conv(self.merged(features + self.conv(features)))).clamp(_MIN_ILLUMINATION, 1)


def _build_calibration_weights(channels: int = 16) -> nn.Module:
    """Return the layers that only upstream's training runs. They are frozen, and exist so that its files load."""
    block = nn.Sequential(*_build_normalized_conv(channels, channels), *_build_normalized_conv(channels, channels))
    layers = {
        "in_conv": nn.Sequential(*_build_normalized_conv(3, channels)),
        "convs": block,
        "blocks": nn.ModuleList([block] * 3),
        "out_conv": nn.Sequential(conv(channels, 3, 3)),
    }
    return nn.ModuleDict(layers).requires_grad_(False)


class SCI(Backbone):
    """Upstream's inference network, which is its first stage. The result is clamped to [0, 1]."""

    def __init__(self, channels: int = 3) -> None:
        super().__init__()
        self.channels = channels
        self.enhance = IlluminationNet(channels)
        self.calibrate = _build_calibration_weights()

    def restore(self, image: Tensor) -> Outputs:
        if self.has_defence or self.training:  # the experts exceed the halo, and batch statistics need all pixels
            return {"image": self._divide_by_illumination(image)}
        return {"image": in_patches(self._divide_by_illumination, image, halo=3)}

    def _divide_by_illumination(self, image: Tensor) -> Tensor:
        return (image / self.enhance(image)).clamp(0, 1)

    def sites(self) -> list[Site]:
        return [Site("enhance.merged", self.channels)]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"channels": state["enhance.in_conv.0.weight"].shape[0]}


class SCIPlus(Plus, SCI):
    """SCI with the noise predictor and DA-MoE."""
