"""FDformer: the U-Net that restores the dark image, with its encoder conditioned on MAR's guides."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from adllie_arch.layers.basic import build_named_sequence, conv
from adllie_arch.networks.fdn.blocks import DecoderBlock, EncoderBlock, FuseBlock, Prior, build_layer_norm


class Encoder(nn.ModuleList):
    def __init__(self, channels: int, block_count: int) -> None:
        super().__init__(EncoderBlock(channels) for _ in range(block_count))

    def forward(self, features: Tensor, prior: Prior) -> Tensor:
        for block in self:
            features = block(features, prior)
        return features


class Fuse(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.att_channel = FuseBlock(2 * channels)
        self.conv, self.conv2 = (conv(2 * channels, 2 * channels, 1) for _ in range(2))

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        first, second = self.conv2(self.att_channel(self.conv(torch.cat([features, skip], 1)))).chunk(2, 1)
        return first + second


def _build_decoder(channels: int, block_count: int) -> nn.Sequential:
    return nn.Sequential(*(DecoderBlock(channels) for _ in range(block_count)))


def _build_resampler(in_channels: int, out_channels: int) -> nn.Sequential:
    resize = nn.AvgPool2d(2) if out_channels > in_channels else nn.Upsample(scale_factor=2, mode="bilinear")
    return build_named_sequence(body=nn.Sequential(resize, conv(in_channels, out_channels, 3, bias=False)))


class FDformer(nn.Module):
    def __init__(self, dim: int, num_blocks: Sequence[int], num_refinement_blocks: int) -> None:
        super().__init__()
        self.patch_embed = build_named_sequence(proj=conv(3, dim, 3, bias=False))
        self.encoder_level1, self.down1_2 = Encoder(dim, num_blocks[0]), _build_resampler(dim, 2 * dim)
        self.encoder_level2, self.down2_3 = Encoder(2 * dim, num_blocks[1]), _build_resampler(2 * dim, 4 * dim)
        self.encoder_level3 = Encoder(4 * dim, num_blocks[2])
        self.decoder_level3, self.up3_2 = _build_decoder(4 * dim, num_blocks[2]), _build_resampler(4 * dim, 2 * dim)
        self.fuse2 = Fuse(2 * dim)
        self.decoder_level2, self.up2_1 = _build_decoder(2 * dim, num_blocks[1]), _build_resampler(2 * dim, dim)
        self.fuse1 = Fuse(dim)
        self.decoder_level1 = _build_decoder(dim, num_blocks[0])
        self.refinement = _build_decoder(dim, num_refinement_blocks)
        self.output = conv(dim, 3, 3, bias=False)
        # Unused, but present in upstream's checkpoints.
        self.reduce_chan_level2 = conv(4 * dim, 2 * dim, 1, bias=False).requires_grad_(False)
        self.norm = build_layer_norm(3).requires_grad_(False)

    def forward(self, image: Tensor, priors: Sequence[Prior]) -> Tensor:
        full = self.encoder_level1(self.patch_embed(image), priors[0])
        half = self.encoder_level2(self.down1_2(full), priors[1])
        features = self.decoder_level3(self.encoder_level3(self.down2_3(half), priors[2]))
        features = self.decoder_level2(self.fuse2(self.up3_2(features), half))
        features = self.decoder_level1(self.fuse1(self.up2_1(features), full))
        return image + self.output(self.refinement(features))
