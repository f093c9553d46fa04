"""Wave-Mamba (Zou et al., ACM MM 2024, arXiv 2408.01276): a Haar U-Net that scans the low band.

Written from a description of the network. It holds none of upstream's code, whose licence is non-commercial.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, count_children
from adllie_arch.cpu.patches import concat_and_apply
from adllie_arch.defence.plus import Plus
from adllie_arch.errors import UserError
from adllie_arch.layers.attention import apply_channel_attention
from adllie_arch.layers.basic import ChannelNorm, ChannelsLast, Float32Conv, build_depthwise_conv, conv
from adllie_arch.layers.haar import haar, inverse_haar
from adllie_arch.layers.mixer import ScanMixer
from adllie_arch.precision import float32
from adllie_arch.regions import apply_compiled, compile_region

_LEVELS = (1, 2, 3)
_apply_float32_attention = float32(apply_channel_attention)  # its cosines are sums over every pixel


class GatedConv(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = conv(channels, 2 * channels, 1)
        self.conv2 = build_depthwise_conv(2 * channels)
        self.conv3 = conv(channels, channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        gate, values = self.conv2(self.conv1(features)).chunk(2, 1)
        return self.conv3(F.gelu(gate) * values)


class LowBandBlock(nn.Module):
    """Enhances the low band with a selective scan."""

    def __init__(self, channels: int, inner_channels: int) -> None:
        super().__init__()
        self.skip_scale = nn.Parameter(torch.ones(channels))
        self.skip_scale2 = nn.Parameter(torch.ones(channels))
        self.ln_1 = ChannelNorm(channels, eps=1e-6)
        self.self_attention = ScanMixer(channels, inner_channels, 16, directions=4)
        self.conv_blk = GatedConv(channels)
        self.ln_2 = ChannelNorm(channels, eps=1e-5)

    @compile_region
    def forward(self, features: Tensor) -> Tensor:
        features = features * self.skip_scale[:, None, None] + self.self_attention(self.ln_1(features))
        return features * self.skip_scale2[:, None, None] + self.conv_blk(self.ln_2(features))


class BandFusion(nn.Module):
    """Averages the detail bands, with weights predicted per sample and channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 8, 4)
        self.conv_du = nn.Sequential(conv(channels, hidden, 1, bias=False), nn.PReLU())
        self.fcs = nn.ModuleList(conv(hidden, channels, 1, bias=False) for _ in range(3))

    def forward(self, hl: Tensor, lh: Tensor, hh: Tensor) -> Tensor:
        summary = self.conv_du(torch.stack([band.mean((2, 3), keepdim=True) for band in (hl, lh, hh)]).sum(0))
        weights = torch.stack([logits(summary) for logits in self.fcs]).softmax(0)
        return weights[0] * hl + weights[1] * lh + weights[2] * hh


@float32  # rounding flips near ties, and one flip changes the whole image
def _find_nearest_channels(features: Tensor, guide: Tensor) -> Tensor:
    """For (B, C, pixels) inputs, return the (B, C) index of the guide's channel nearest to each of the features'."""
    return (guide.square().sum(-1)[:, None] - 2 * features @ guide.mT).argmin(-1)


def match_channels(features: Tensor, guide: Tensor) -> Tensor:
    """Replace each channel by the guide's channel at the least Euclidean distance. Only the guide gets a gradient."""
    candidates = guide.flatten(2)
    nearest = _find_nearest_channels(features.detach().flatten(2), candidates.detach())
    # A product with a one-hot matrix: a gather's backward would be an atomic add for every element.
    one_hot = torch.arange(guide.shape[1], device=guide.device)[:, None] == nearest[:, None]
    return (candidates.mT @ one_hot.to(guide.dtype)).unflatten(1, guide.shape[2:]).permute(0, 3, 1, 2)


class PixelAttention(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.k2 = conv(in_channels, in_channels, 1)
        self.k3 = conv(in_channels, in_channels, 3, bias=False)
        self.k4 = conv(in_channels, out_channels, 3, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.k4(self.k3(features) * self.k2(features).sigmoid())


class Matching(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.paconv = PixelAttention(2 * channels, channels)

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        return concat_and_apply(self.paconv, features, match_channels(features, guide), halo=2)


class MatchedAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(1, 1, 1))
        self.qkv = conv(channels, 3 * channels, 1)
        self.qkv_dwconv = build_depthwise_conv(3 * channels)
        self.project_out = conv(channels, channels, 1)
        self.matching_transformation = Matching(channels)

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        queries, keys, values = self.qkv_dwconv(self.qkv(features)).chunk(3, 1)
        queries = self.matching_transformation(queries, guide)
        return _apply_float32_attention(queries, keys, values, self.temperature, self.project_out)


class MatchedFeedForward(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.project_in = nn.Sequential(conv(channels, channels, 1), build_depthwise_conv(channels))
        self.matching_transformation = Matching(channels)
        self.project_out = nn.Sequential(build_depthwise_conv(channels), nn.GELU(), conv(channels, channels, 1))

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        return self.project_out(self.matching_transformation(self.project_in(features), guide))


class HighBandBlock(nn.Module):
    """Corrects the merged detail bands with the low band's most similar channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1 = ChannelNorm(channels, eps=1e-6)
        self.attn = MatchedAttention(channels)
        self.norm2 = ChannelNorm(channels, eps=1e-6)
        self.ffn = MatchedFeedForward(channels)
        self.LayerNorm = ChannelNorm(channels, eps=1e-6)

    @compile_region
    def forward(self, features: Tensor, low: Tensor) -> Tensor:
        guide = self.LayerNorm(low)
        features = features + self.attn(self.norm1(features), guide)
        return features + self.ffn(self.norm2(features), guide)


class Group(nn.Module):
    """The blocks of one level. The enhanced low band guides the high band."""

    def __init__(self, width: int, inner_channels: int, low_blocks: int, high_blocks: int) -> None:
        super().__init__()
        self.l_blk = nn.Sequential(*(LowBandBlock(width, inner_channels) for _ in range(low_blocks)))
        self.h_blk = nn.ModuleList(HighBandBlock(width) for _ in range(high_blocks))

    def enhance_bands(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        low = self.l_blk(low)
        for block in self.h_blk:
            high = block(high, low)
        return low, high


class DownGroup(Group):
    def __init__(self, width: int, inner_channels: int, low_blocks: int, high_blocks: int) -> None:
        super().__init__(width, inner_channels, low_blocks, high_blocks)
        self.l_conv = Float32Conv(2 * width, width, 3, padding=1)  # the next level takes differences of this
        self.h_fusion = BandFusion(width)

    @compile_region
    def split_bands(self, features: Tensor, image: Tensor, embedding: nn.Module) -> tuple[Tensor, Tensor]:
        low, *details = haar(features)
        return self.l_conv(torch.cat([low, embedding(image)], 1)), self.h_fusion(*details)

    def forward(self, features: Tensor, image: Tensor, embedding: nn.Module) -> tuple[Tensor, Tensor]:
        """`embedding` maps the image to the size and width of the low band."""
        return self.enhance_bands(*self.split_bands(features, image, embedding))


class UpGroup(Group):
    def __init__(self, width: int, inner_channels: int, low_blocks: int, high_blocks: int) -> None:
        super().__init__(width, inner_channels, low_blocks, high_blocks)
        self.h_out_conv = conv(width, 3 * width, 3)

    @compile_region
    def merge_bands(self, low: Tensor, high: Tensor) -> Tensor:
        return inverse_haar(low, *self.h_out_conv(high).chunk(3, 1))

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        return self.merge_bands(*self.enhance_bands(low, high))


class WaveletUNet(nn.Module):
    def __init__(self, width: int, inner_channels: int, low_blocks: Sequence[int], high_blocks: Sequence[int]) -> None:
        super().__init__()
        sizes = [(width, inner_channels, *blocks) for blocks in zip(low_blocks, high_blocks, strict=True)]
        self.ps_down1, self.ps_down2, self.ps_down3 = (
            nn.Sequential(
                nn.Sequential(nn.PixelUnshuffle(2**level), ChannelsLast()), Float32Conv(3 * 4**level, width, 1)
            )
            for level in _LEVELS
        )
        self.conv_01 = Float32Conv(3, width, 3, padding=1)
        self.down_group1, self.down_group2, self.down_group3 = (DownGroup(*size) for size in sizes)
        self.bottleneck = nn.Identity()  # a DA-MoE site for the low band alone
        self.up_group3, self.up_group2, self.up_group1 = (UpGroup(*size) for size in reversed(sizes))
        self.last = conv(width, 3, 3)

    def forward(self, image: Tensor) -> Tensor:
        low, high1 = self.down_group1(apply_compiled(self.conv_01, image), image, self.ps_down1)
        low, high2 = self.down_group2(low, image, self.ps_down2)
        low, high3 = self.down_group3(low, image, self.ps_down3)
        low = self.up_group3(self.bottleneck(low), high3)
        return image + apply_compiled(self.last, self.up_group1(self.up_group2(low, high2), high1))


class WaveMamba(Backbone):
    """The block counts are per level, finest first. Despite its name, `ffn_scale` is the scan's expansion.

    The output is not continuous in the input, as each high-band block chooses nearest channels.
    """

    size_multiple = 8
    compiles_by_region = True

    def __init__(
        self,
        in_chn: int = 3,
        wf: int = 32,
        n_l_blocks: Sequence[int] = (1, 2, 4),
        n_h_blocks: Sequence[int] = (1, 1, 2),
        ffn_scale: float = 2.0,
    ) -> None:
        super().__init__()
        if in_chn != 3:
            raise UserError(f"in_chn must be 3 (RGB), got {in_chn}")
        if wf < 1 or ffn_scale * wf < 1 or not len(n_l_blocks) == len(n_h_blocks) == len(_LEVELS):
            raise UserError(
                "wf and ffn_scale * wf must be at least 1, and n_l_blocks and n_h_blocks lists of 3, "
                f"got {wf}, {ffn_scale * wf}, {n_l_blocks} and {n_h_blocks}"
            )
        self.wf = wf
        self.restoration_network = WaveletUNet(wf, int(ffn_scale * wf), n_l_blocks, n_h_blocks)

    def restore(self, image: Tensor) -> Outputs:
        return {"image": self.restoration_network(image)}

    def sites(self) -> list[Site]:
        decoder_sites = [Site(f"restoration_network.up_group{level}", self.wf) for level in reversed(_LEVELS)]
        return [Site("restoration_network.bottleneck", self.wf, bottleneck=True), *decoder_sites]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        width = state["restoration_network.conv_01.weight"].shape[0]
        inner_channels = next((len(state[key]) for key in state if key.endswith(".out_norm.weight")), 2 * width)
        groups = [f"restoration_network.down_group{level}" for level in _LEVELS]
        return {
            "wf": width,
            "n_l_blocks": [count_children(state, f"{group}.l_blk") for group in groups],
            "n_h_blocks": [count_children(state, f"{group}.h_blk") for group in groups],
            # The exact quotient can round so that its product with the width is just below `inner_channels`.
            "ffn_scale": (
                inner_channels if int(inner_channels / width * width) == inner_channels else inner_channels + 0.5
            )
            / width,
        }


class WaveMambaPlus(Plus, WaveMamba):
    """Wave-Mamba with the noise predictor and DA-MoE."""
