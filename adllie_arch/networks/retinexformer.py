"""Retinexformer (Cai et al., ICCV 2023, arXiv 2303.06705)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from adllie_arch.cpu.patches import add_residual, in_patches
from adllie_arch.defence.plus import Plus
from adllie_arch.layers.attention import (
    build_normed_feed_forward,
    compute_attention_matrix,
    compute_projected_products,
    mix_channels,
)
from adllie_arch.layers.basic import PixelLinear, build_depthwise_conv
from adllie_arch.layers.retinex import RetinexBackbone


class GuidedAttention(nn.Module):
    """Channel attention whose values are weighted by the illumination features."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.to_q = PixelLinear(channels, channels, bias=False)
        self.to_k = PixelLinear(channels, channels, bias=False)
        self.to_v = PixelLinear(channels, channels, bias=False)
        self.rescale = nn.Parameter(torch.ones(heads, 1, 1))
        self.proj = nn.Linear(channels, channels)
        self.pos_emb = nn.Sequential(
            build_depthwise_conv(channels, bias=False), nn.GELU(), build_depthwise_conv(channels, bias=False)
        )

    def _add_attention(self, features: Tensor, guide: Tensor, matrix: Tensor) -> Tensor:
        values = self.to_v(features)
        return features + (mix_channels(values * guide, matrix, self.proj.bias) + self.pos_emb(values))

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        """Return `features` plus the attention output."""
        # Keys index the rows: the transpose of Restormer's convention.
        products = compute_projected_products(features, self.to_k.weight, self.to_q.weight)
        matrix = compute_attention_matrix(products, self.rescale, self.proj.weight)
        return in_patches(partial(self._add_attention, matrix=matrix), features, guide, halo=2)


class Block(nn.ModuleList):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__([GuidedAttention(channels, heads), build_normed_feed_forward(channels)])

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        attention, feed_forward = self
        return add_residual(feed_forward, attention(features, guide), halo=1)


class RetinexFormer(RetinexBackbone):
    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        n_feat: int = 40,
        stage: int = 1,
        num_blocks: Sequence[int] = (1, 2, 2),
    ) -> None:
        super().__init__(
            (in_channels, out_channels), n_feat, stage, num_blocks, lambda level, _: Block(n_feat << level, 1 << level)
        )


class RetinexFormerPlus(Plus, RetinexFormer):
    """Retinexformer with the noise predictor and DA-MoE."""
