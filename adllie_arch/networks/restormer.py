"""Restormer (Zamir et al., CVPR 2022, arXiv 2111.09881): a U-Net of blocks that attend between channels."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, count_children
from adllie_arch.cpu.patches import concat_and_apply, in_patches
from adllie_arch.defence.plus import Plus
from adllie_arch.errors import UserError
from adllie_arch.layers.attention import (
    GatedFeedForward,
    compute_attention_matrix,
    compute_inner_products,
    mix_channels,
)
from adllie_arch.layers.basic import (
    ChannelNorm,
    ChannelsLast,
    Float32Conv,
    build_depthwise_conv,
    build_named_sequence,
    conv,
)
from adllie_arch.precision import float32
from adllie_arch.regions import compile_region

_ENCODERS = ("encoder_level1", "encoder_level2", "encoder_level3", "latent")


class BiasFreeNorm(nn.Module):
    """Divides each uncentred pixel by its channels' standard deviation. Unlike in RMS norm, the variance is centred."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    @float32
    def forward(self, features: Tensor) -> Tensor:
        return features * (features.var(1, correction=0, keepdim=True) + 1e-5).rsqrt() * self.weight[:, None, None]


class Attention(nn.Module):
    def __init__(self, channels: int, heads: int, bias: bool) -> None:
        super().__init__()
        if heads < 1 or channels % heads:
            raise UserError(f"heads must divide the {channels} channels of its level, got {heads}: change heads or dim")
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.qkv = conv(channels, 3 * channels, 1, bias=bias)
        self.qkv_dwconv = build_depthwise_conv(3 * channels, bias=bias)
        self.project_out = conv(channels, channels, 1, bias=bias)

    def forward(self, features: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
        """Return the values, and the matrix that mixes them."""
        total = [features.new_zeros(())]

        def accumulate_products(projected: Tensor) -> Tensor:
            queries, keys, values = projected.chunk(3, 1)
            total[0] = total[0] + compute_inner_products(queries, keys)
            return values

        values = in_patches(
            lambda patch: self.qkv_dwconv(self.qkv(norm(patch))), features, halo=1, postprocess=accumulate_products
        )
        return values, compute_attention_matrix(total[0], self.temperature, self.project_out.weight)


class Block(nn.Module):
    def __init__(self, channels: int, heads: int, expansion: float, bias: bool, norm: type[nn.Module]) -> None:
        super().__init__()
        self.norm1 = build_named_sequence(body=norm(channels))
        self.attn = Attention(channels, heads, bias)
        self.norm2 = build_named_sequence(body=norm(channels))
        self.ffn = GatedFeedForward(channels, expansion, bias)

    def _add_branches(self, features: Tensor, values: Tensor, matrix: Tensor) -> Tensor:
        features = features + mix_channels(values, matrix, self.attn.project_out.bias)
        return features + self.ffn(self.norm2(features))

    @compile_region
    def forward(self, features: Tensor) -> Tensor:
        values, matrix = self.attn(features, self.norm1)
        return in_patches(partial(self._add_branches, matrix=matrix), features, values, halo=1)


def _build_downsampler(channels: int) -> nn.Sequential:
    return build_named_sequence(
        body=nn.Sequential(conv(channels, channels // 2, 3, bias=False), nn.PixelUnshuffle(2), ChannelsLast())
    )


def _build_upsampler(channels: int) -> nn.Sequential:
    return build_named_sequence(
        body=nn.Sequential(conv(channels, 2 * channels, 3, bias=False), nn.PixelShuffle(2), ChannelsLast())
    )


class Restormer(Backbone):
    """The defaults are those of the GoPro model: upstream has no low-light one."""

    size_multiple = 8
    compiles_by_region = True

    def __init__(
        self,
        inp_channels: int = 3,
        out_channels: int = 3,
        dim: int = 48,
        num_blocks: Sequence[int] = (4, 6, 6, 8),
        num_refinement_blocks: int = 4,
        heads: Sequence[int] = (1, 2, 4, 8),
        ffn_expansion_factor: float = 2.66,
        bias: bool = False,
        LayerNorm_type: str = "WithBias",
        dual_pixel_task: bool = False,
    ) -> None:
        super().__init__()
        if dim < 2 or dim % 2 or len(num_blocks) != 4 or len(heads) != 4:
            raise UserError(
                "dim must be even and at least 2, and num_blocks and heads lists of 4, "
                f"got {dim}, {num_blocks} and {heads}"
            )
        if inp_channels != out_channels and not dual_pixel_task:
            raise UserError(
                "inp_channels must equal out_channels unless dual_pixel_task is set, "
                f"got {inp_channels} and {out_channels}"
            )
        norm = BiasFreeNorm if LayerNorm_type == "BiasFree" else ChannelNorm

        def build_blocks(channels: int, level: int, block_count: int | None = None) -> nn.Sequential:
            repeats = range(num_blocks[level] if block_count is None else block_count)
            return nn.Sequential(*(Block(channels, heads[level], ffn_expansion_factor, bias, norm) for _ in repeats))

        self.dim = dim
        self.image_channels = (inp_channels, out_channels)
        # The residual stream of the finest level keeps the embedding's dtype.
        self.patch_embed = build_named_sequence(proj=Float32Conv(inp_channels, dim, 3, padding=1, bias=False))
        self.encoder_level1, self.down1_2 = build_blocks(dim, 0), _build_downsampler(dim)
        self.encoder_level2, self.down2_3 = build_blocks(2 * dim, 1), _build_downsampler(2 * dim)
        self.encoder_level3, self.down3_4 = build_blocks(4 * dim, 2), _build_downsampler(4 * dim)
        self.latent = build_blocks(8 * dim, 3)
        self.up4_3, self.reduce_chan_level3 = _build_upsampler(8 * dim), conv(8 * dim, 4 * dim, 1, bias=bias)
        self.decoder_level3 = build_blocks(4 * dim, 2)
        self.up3_2, self.reduce_chan_level2 = _build_upsampler(4 * dim), conv(4 * dim, 2 * dim, 1, bias=bias)
        self.decoder_level2 = build_blocks(2 * dim, 1)
        self.up2_1 = _build_upsampler(2 * dim)
        self.decoder_level1 = build_blocks(2 * dim, 0)
        self.refinement = build_blocks(2 * dim, 0, num_refinement_blocks)
        self.skip_conv = conv(dim, 2 * dim, 1, bias=bias) if dual_pixel_task else None
        self.output = conv(2 * dim, out_channels, 3, bias=bias)

    def restore(self, image: Tensor) -> Outputs:
        embedded = self.patch_embed(image)
        full = self.encoder_level1(embedded)
        half = self.encoder_level2(self.down1_2(full))
        quarter = self.encoder_level3(self.down2_3(half))
        features = self.latent(self.down3_4(quarter))
        features = self.decoder_level3(concat_and_apply(self.reduce_chan_level3, self.up4_3(features), quarter))
        features = self.decoder_level2(concat_and_apply(self.reduce_chan_level2, self.up3_2(features), half))
        features = self.refinement(self.decoder_level1(torch.cat([self.up2_1(features), full], 1)))
        if self.skip_conv is not None:
            return {"image": self.output(features + self.skip_conv(embedded)).to(image.dtype)}
        return {"image": image + self.output(features)}

    def sites(self) -> list[Site]:
        decoder_sites = [Site("up4_3", 4 * self.dim), Site("up3_2", 2 * self.dim), Site("up2_1", self.dim)]
        return [Site("down3_4", 8 * self.dim, bottleneck=True), *decoder_sites]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        dim, inp_channels = state["patch_embed.proj.weight"].shape[:2]
        width, hidden = state["latent.0.ffn.project_out.weight"].shape[:2]
        return {
            "inp_channels": inp_channels,
            "out_channels": state["output.weight"].shape[0],
            "dim": dim,
            "num_blocks": [count_children(state, level) for level in _ENCODERS],
            "num_refinement_blocks": count_children(state, "refinement"),
            "heads": [state[f"{level}.0.attn.temperature"].shape[0] for level in _ENCODERS],
            # Only floor(factor * width) is stored. The widest level gives a factor with the same floor at all four.
            "ffn_expansion_factor": (hidden + 0.5) / width,
            "bias": "output.bias" in state,
            "LayerNorm_type": "WithBias" if "latent.0.norm1.body.bias" in state else "BiasFree",
            "dual_pixel_task": "skip_conv.weight" in state,
        }


class RestormerPlus(Plus, Restormer):
    """Restormer with the noise predictor and DA-MoE."""
