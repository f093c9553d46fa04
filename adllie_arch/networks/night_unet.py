"""A U-Net that removes noise and compression artifacts, and preserves the input's exposure. It is not in the paper."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, count_children
from adllie_arch.cpu.patches import add_residual, apply_in_bands, in_patches
from adllie_arch.cpu.winograd import use_winograd
from adllie_arch.defence.plus import Plus
from adllie_arch.errors import UserError
from adllie_arch.layers.basic import conv
from adllie_arch.precision import float32

_MIN_SCALE = 0.02  # five 8-bit levels; bounds the normalization gain
CELL_SIZE = 8
_MAX_RAISED_VALUE = 249 / 255  # in eval mode, the correction never moves a value into clipping
_CONTRAST_GAIN = 3  # brings the normalized input near unit variance
_DECODER_SITE_COUNT = 2  # the finest levels; experts at 1/8 resolution gained 0.02 dB for 15% of the arithmetic


@float32
def compute_local_mean(image: Tensor) -> Tensor:
    """Return the mean color within about 20 pixels. The height and width must be multiples of 8."""
    coarse = F.avg_pool2d(image, CELL_SIZE)
    for _ in range(2):
        coarse = F.avg_pool2d(F.pad(coarse, (1, 1, 1, 1), mode="replicate"), 3, 1)
    # Bilinear interpolation. On a CPU, blending whole rows is five times faster than interpolating both axes at once.
    rows = F.interpolate(F.pad(coarse, (0, 0, 1, 1), mode="replicate"), scale_factor=(1, CELL_SIZE), mode="bilinear")
    weights = (torch.arange(CELL_SIZE, device=image.device, dtype=rows.dtype)[:, None] + 0.5) / CELL_SIZE
    blended = torch.lerp(rows[:, :, :-1, None], rows[:, :, 1:, None], weights)
    return blended.flatten(2, 3)[:, :, CELL_SIZE // 2 : -CELL_SIZE // 2]


def compute_local_scale(local_mean: Tensor) -> Tensor:
    """Return the (B, 1, H, W) positive brightness by which the network divides its input."""
    return local_mean.mean(1, keepdim=True).clamp_min(0) + _MIN_SCALE


def _normalize_image(image: Tensor, mean: Tensor) -> Tensor:
    """Return 16 channels at half resolution: the contrast of each 2 x 2 block, and its mean color and brightness."""
    scale = compute_local_scale(mean)
    contrast = F.pixel_unshuffle((image - mean) * (_CONTRAST_GAIN / scale), 2)
    context = torch.cat([mean / scale - 1, scale.log() / 2 + 1], 1)
    context = context[:, :, ::2] + context[:, :, 1::2]  # a quarter of avg_pool2d's time on a CPU
    context = (context[..., ::2] + context[..., 1::2]) / 4
    return torch.cat([contrast, context], 1).contiguous(memory_format=torch.channels_last)


class ResidualBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        last = conv(width, width, 3)
        nn.init.zeros_(last.weight)
        super().__init__(conv(width, width, 3), nn.ReLU(inplace=True), last)

    def forward(self, features: Tensor) -> Tensor:
        return add_residual(super().forward, features, halo=2, is_dense=True)


class Upsample(nn.ConvTranspose2d):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 2, 2)

    def _upsample_and_add(self, features: Tensor, skip: Tensor) -> Tensor:
        return super().forward(features) + skip

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        return in_patches(self._upsample_and_add, features, skip)


class NightUNet(Backbone):
    """Normalizes the input by its local mean, so that one set of weights covers every exposure.

    Level i has `widths[i]` channels and `blocks[i]` encoder blocks, at 1 / 2^(i + 1) of the input's resolution.
    """

    needs_tone_mapping = True

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 192), blocks: Sequence[int] = (1, 2, 2, 2)) -> None:
        super().__init__()
        if len(widths) != len(blocks) or len(widths) < 2 or min(*widths, *blocks) < 1:
            raise UserError(
                f"widths and blocks need one positive entry for each of 2 or more levels, got {widths} and {blocks}"
            )
        self.widths = list(widths)
        self.size_multiple = self.min_size = max(2 ** len(widths), CELL_SIZE)
        self.head = conv(16, widths[0], 3)
        self.encoders = nn.ModuleList(
            nn.Sequential(*(ResidualBlock(width) for _ in range(count)))
            for width, count in zip(widths, blocks, strict=True)
        )
        self.downsamples = nn.ModuleList(nn.Conv2d(fine, coarse, 2, 2) for fine, coarse in pairwise(widths))
        self.upsamples = nn.ModuleList(Upsample(coarse, fine) for fine, coarse in pairwise(widths))
        self.decoders = nn.ModuleList(ResidualBlock(width) for width in widths[:-1])
        self.tail = conv(widths[0], 12, 3)
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        levels = range(max(count_children(state, "encoders"), 2))
        return {
            "widths": [len(state[f"encoders.{level}.0.2.weight"]) for level in levels],
            "blocks": [count_children(state, f"encoders.{level}") for level in levels],
        }

    def sites(self) -> list[Site]:
        decoder_sites = [Site(f"upsamples.{level}", width) for level, width in enumerate(self.widths[:-1])]
        bottleneck = Site(f"downsamples.{len(decoder_sites) - 1}", self.widths[-1], bottleneck=True)
        return [bottleneck, *reversed(decoder_sites[:_DECODER_SITE_COUNT])]

    def _run_levels(self, features: Tensor) -> Tensor:
        skips = []
        for encoder, downsample in zip(self.encoders, self.downsamples, strict=False):
            skips.append(encoder(features))
            features = downsample(skips[-1])
        features = self.encoders[-1](features)
        for level in reversed(range(len(skips))):
            features = self.upsamples[level](features, skips.pop())
            features = self.decoders[level](features)
        return features

    def _add_correction(self, image: Tensor, mean: Tensor, correction: Tensor) -> Tensor:
        result = image.addcmul(compute_local_scale(mean) / _CONTRAST_GAIN, F.pixel_shuffle(correction.contiguous(), 2))
        return result if self.training else torch.minimum(result, image.clamp_min(_MAX_RAISED_VALUE))

    def restore(self, image: Tensor) -> Outputs:
        image = image.contiguous()  # operations on three interleaved channels are not vectorized
        mean = compute_local_mean(image)
        with use_winograd(image):
            features = self._run_levels(self.head(apply_in_bands(_normalize_image, image, mean, multiple=2)))
        return {"image": apply_in_bands(self._add_correction, image, mean, self.tail(features), multiple=2)}


class NightUNetPlus(Plus, NightUNet):
    """NightUNet with the noise predictor and DA-MoE."""
