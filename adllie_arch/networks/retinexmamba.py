"""RetinexMamba (Bai et al., ICONIP 2024)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from adllie_arch.cpu.patches import add_residual
from adllie_arch.defence.plus import Plus
from adllie_arch.errors import UserError
from adllie_arch.layers.attention import GatedFeedForward, apply_channel_attention, build_normed_feed_forward
from adllie_arch.layers.basic import ChannelNorm, build_depthwise_conv, build_named_sequence, conv
from adllie_arch.layers.mixer import ScanMixer
from adllie_arch.layers.retinex import RetinexBackbone


class CrossAttention(nn.Module):
    """Channel attention whose queries come from the illumination features."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.kv = conv(channels, 2 * channels, 1)
        self.kv_dwconv = build_depthwise_conv(2 * channels)
        self.q = conv(channels, channels, 1)
        self.q_dwconv = conv(channels, channels, 3)  # dense, despite upstream's name
        self.project_out = conv(channels, channels, 1)

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        keys, values = self.kv_dwconv(self.kv(features)).chunk(2, 1)
        return apply_channel_attention(self.q_dwconv(self.q(guide)), keys, values, self.temperature, self.project_out)


class Fusion(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.conv1 = conv(channels, channels, 1)
        self.norm1 = build_named_sequence(body=ChannelNorm(channels))
        self.attn = CrossAttention(channels, heads)
        self.norm2 = build_named_sequence(body=ChannelNorm(channels))
        self.ffn = GatedFeedForward(channels, 2.66, bias=True)

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        # As upstream: one norm serves both inputs, and the residual starts from the normalised features.
        features = self.norm1(features)
        features = features + self.attn(features, self.norm1(self.conv1(guide)))
        return add_residual(self._apply_feed_forward, features, halo=1)

    def _apply_feed_forward(self, features: Tensor) -> Tensor:
        return self.ffn(self.norm2(features))


class Block(nn.ModuleList):
    def __init__(self, channels: int, heads: int, state_size: int) -> None:
        mixer = ScanMixer(channels, 2 * channels, state_size)
        super().__init__([Fusion(channels, heads), mixer, build_normed_feed_forward(channels)])

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        fusion, mixer, feed_forward = self
        features = features + mixer(fusion(features, guide))
        return add_residual(feed_forward, features, halo=1)


class RetinexMamba(RetinexBackbone):
    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        n_feat: int = 40,
        stage: int = 1,
        num_blocks: Sequence[int] = (1, 2, 2),
        d_state: int = 16,
    ) -> None:
        if d_state < 1:
            raise UserError(f"d_state must be at least 1, got {d_state}")

        def build_block(level: int, is_decoder: bool) -> Block:
            # Upstream's decoder has twice the states of its encoder at the same resolution.
            return Block(n_feat << level, 1 << level, d_state << level + is_decoder)

        super().__init__((in_channels, out_channels), n_feat, stage, num_blocks, build_block)

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        state_size = state["body.0.denoiser.bottleneck.blocks.0.1.A_logs"].shape[1]
        return {**super().options_from(state), "d_state": state_size // 4}


class RetinexMambaPlus(Plus, RetinexMamba):
    """RetinexMamba with the noise predictor and DA-MoE."""
