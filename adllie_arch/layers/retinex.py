"""The architecture shared by Retinexformer and RetinexMamba: a light-up step, then a U-Net guided by its features."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, count_children
from adllie_arch.cpu.patches import concat_and_apply, in_patches
from adllie_arch.errors import UserError
from adllie_arch.layers.basic import conv
from adllie_arch.precision import float32

# (level, is_decoder) -> a block of width n_feat * 2**level that maps (features, guide) to features.
BlockFactory = Callable[[int, bool], nn.Module]
_LEVELS = 2


class Estimator(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = conv(4, width, 1)
        self.depth_conv = conv(width, width, 5, groups=4)
        self.conv2 = conv(width, 3, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the brightened image and the illumination features."""
        weight = self._fold_weights(self.conv1.weight.flatten(1))
        return in_patches(partial(self._brighten_image, weight=weight), image, halo=2)

    def _brighten_image(self, image: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        guide = F.conv2d(torch.cat([image, torch.ones_like(image[:, :1])], 1), weight, self.depth_conv.bias, 1, 2)
        return image * self.conv2(guide) + image, guide

    @float32
    def _fold_weights(self, first: Tensor) -> Tensor:
        """Fold the channel mean, conv1 and the grouped depth_conv into one dense convolution, which is cheaper.

        Its fourth input is a plane of ones, which carries conv1's bias and is padded as conv1's result would be.
        """
        assert self.conv1.bias is not None
        first = torch.cat([first[:, :3] + first[:, 3:] / 3, self.conv1.bias[:, None]], 1).unflatten(0, (4, -1))
        return torch.einsum("gomyx,gmi->goiyx", self.depth_conv.weight.unflatten(0, (4, -1)), first).flatten(0, 1)


class Stack(nn.Module):
    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        for layer in self.blocks:
            features = layer(features, guide)
        return features


class Denoiser(nn.Module):
    def __init__(self, width: int, num_blocks: Sequence[int], build_block: BlockFactory) -> None:
        super().__init__()

        def build_stack(level: int, is_decoder: bool) -> Stack:
            return Stack([build_block(level, is_decoder) for _ in range(num_blocks[level])])

        self.embedding = conv(3, width, 3, bias=False)
        self.encoder_layers: Any = nn.ModuleList()
        self.bottleneck = build_stack(_LEVELS, False)
        self.decoder_layers: Any = nn.ModuleList()
        self.mapping = conv(width, 3, 3, bias=False)
        for level in range(_LEVELS):
            fine_channels, coarse_channels = width << level, width << level + 1
            downsamplers = [
                conv(fine_channels, coarse_channels, 4, stride=2, bias=False) for _ in ("features", "guide")
            ]
            self.encoder_layers.append(nn.ModuleList([build_stack(level, False), *downsamplers]))
            up, fuse = (
                nn.ConvTranspose2d(coarse_channels, fine_channels, 2, stride=2),
                conv(coarse_channels, fine_channels, 1, bias=False),
            )
            self.decoder_layers.insert(0, nn.ModuleList([up, fuse, build_stack(level, True)]))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, brightened: Tensor, guide: Tensor) -> Tensor:
        features, skips = self.embedding(brightened), []
        for stack, down, down_guide in self.encoder_layers:
            features = stack(features, guide)
            skips.append((features, guide))
            features, guide = down(features), down_guide(guide)
        features = self.bottleneck(features, guide)
        for up, fuse, stack in self.decoder_layers:
            skip, guide = skips.pop()
            features = stack(concat_and_apply(fuse, up(features), skip), guide)
        return brightened + self.mapping(features)


class Stage(nn.Module):
    def __init__(self, width: int, num_blocks: Sequence[int], build_block: BlockFactory) -> None:
        super().__init__()
        self.estimator = Estimator(width)
        self.denoiser = Denoiser(width, num_blocks, build_block)

    def forward(self, image: Tensor) -> Tensor:
        return self.denoiser(*self.estimator(image))


class RetinexBackbone(Backbone):
    size_multiple = 4

    def __init__(
        self, channels: tuple[int, int], n_feat: int, stage: int, num_blocks: Sequence[int], build_block: BlockFactory
    ) -> None:
        super().__init__()
        if channels != (3, 3):
            raise UserError(f"in_channels and out_channels must both be 3 (RGB), got {channels}")
        if n_feat < 4 or n_feat % 4 or stage < 1 or len(num_blocks) != _LEVELS + 1:
            raise UserError(
                "n_feat must be a positive multiple of 4, stage at least 1 and num_blocks a list of 3, "
                f"got {n_feat}, {stage} and {num_blocks}"
            )
        self.n_feat = n_feat
        self.body = nn.Sequential(*(Stage(n_feat, num_blocks, build_block) for _ in range(stage)))

    def restore(self, image: Tensor) -> Outputs:
        return {"image": self.body(image)}

    def sites(self) -> list[Site]:
        return [
            site
            for stage in range(len(self.body))
            for site in (
                Site(f"body.{stage}.denoiser.encoder_layers.1.1", 4 * self.n_feat, bottleneck=True),
                Site(f"body.{stage}.denoiser.decoder_layers.0.0", 2 * self.n_feat),
                Site(f"body.{stage}.denoiser.decoder_layers.1.0", self.n_feat),
            )
        ]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        stacks = ("encoder_layers.0.0", "encoder_layers.1.0", "bottleneck")
        return {
            "n_feat": state["body.0.estimator.conv1.weight"].shape[0],
            "stage": count_children(state, "body"),
            "num_blocks": [count_children(state, f"body.0.denoiser.{stack}.blocks") for stack in stacks],
        }
