"""Zero-DCE (Guo et al., CVPR 2020): applies a quadratic tone curve eight times, with per-pixel coefficients."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site
from adllie_arch.cpu.patches import in_patches
from adllie_arch.defence.plus import Plus
from adllie_arch.layers.basic import conv
from adllie_arch.precision import promote_to_float32

_CURVE_COUNT = 8
_NEGLIGIBLE_WEIGHT = 1e-15


@torch.no_grad()
def _zero_negligible_weights(network: nn.Module, incompatible_keys: object) -> None:
    """The published weights have decayed so far that they, or their products, are subnormal, which is slow on a CPU."""
    for parameter in network.parameters():
        parameter.masked_fill_(parameter.abs() < _NEGLIGIBLE_WEIGHT, 0)


def _apply_curves(image: Tensor, curves: Tensor) -> Tensor:
    image = image.contiguous()  # planar slices of three channels vectorize; channels-last ones do not
    for coefficients in curves.chunk(_CURVE_COUNT, 1):
        image = torch.addcmul(image, coefficients, image * (image - 1))
    return image


class ZeroDCE(Backbone):
    """Seven full-resolution convolutions with skip connections. Side output, in training mode: "curves"."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.width = width
        self.e_conv1 = conv(3, width, 3)
        self.e_conv2, self.e_conv3, self.e_conv4 = (conv(width, width, 3) for _ in range(3))
        self.e_conv5, self.e_conv6 = (conv(2 * width, width, 3) for _ in range(2))
        self.e_conv7 = conv(2 * width, 3 * _CURVE_COUNT, 3)
        for layer in self.children():
            nn.init.normal_(layer.get_parameter("weight"), std=0.02)
        self.register_load_state_dict_post_hook(_zero_negligible_weights)

    def restore(self, image: Tensor) -> Outputs:
        if self.training:
            curves = self._estimate_curves(image)
            return {"image": _apply_curves(image, curves), "curves": curves}
        if self.has_defence:  # the halo does not cover the experts' receptive field
            return {"image": self._enhance_patch(image)}
        return {"image": in_patches(self._enhance_patch, image, halo=7)}

    def _enhance_patch(self, image: Tensor) -> Tensor:
        return _apply_curves(image, self._estimate_curves(image))

    def _estimate_curves(self, image: Tensor) -> Tensor:
        features, skips = image, []
        for layer in (self.e_conv1, self.e_conv2, self.e_conv3):
            features = layer(features).relu_()
            skips.append(features)
        features = self.e_conv4(features)
        for layer in (self.e_conv5, self.e_conv6, self.e_conv7):
            features = layer(torch.cat([skips.pop(), features.relu()], 1))
        return promote_to_float32(features).contiguous().tanh()

    def sites(self) -> list[Site]:
        return [Site("e_conv4", self.width, bottleneck=True), Site("e_conv5", self.width), Site("e_conv6", self.width)]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"width": state["e_conv7.weight"].shape[1] // 2}


class ZeroDCEPlus(Plus, ZeroDCE):
    """Zero-DCE with the noise predictor and DA-MoE."""
