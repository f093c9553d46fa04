"""Small per-pixel and convolutional blocks."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.cpu.patches import concat_and_apply
from adllie_arch.precision import float32

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def compute_luma(image: Tensor, weights: tuple[float, float, float] = LUMA_WEIGHTS) -> Tensor:
    """Return the (B, 1, H, W) luma of an RGB batch."""
    return weights[0] * image[:, :1] + weights[1] * image[:, 1:2] + weights[2] * image[:, 2:]


def filter_separably(padded: Tensor, weights: Sequence[float]) -> Tensor:
    """Return the valid region. Sums of shifted views need no kernel tensor, and fuse when compiled."""
    size = len(weights)
    for axis in (-1, -2):
        views = [padded.narrow(axis, index, padded.shape[axis] - size + 1) for index in range(size)]
        padded = weights[0] / sum(weights) * views[0]
        for weight, view in zip(weights[1:], views[1:], strict=True):
            padded = padded + weight / sum(weights) * view
    return padded


def gaussian_blur(padded: Tensor, size: int, sigma: float) -> Tensor:
    return filter_separably(padded, [math.exp(-((index - size // 2) ** 2) / (2 * sigma**2)) for index in range(size)])


def pool_with_padding(features: Tensor, radius: int, stride: int = 1) -> Tensor:
    """Average-pool with explicit zero padding: CUDA's implicit padding has a wrong gradient (PyTorch issue 188344)."""
    return F.avg_pool2d(F.pad(features, (radius,) * 4), 2 * radius + 1, stride)


def compute_box_mean(features: Tensor, radius: int) -> Tensor:
    """Average the pixels that lie within `radius` of each, and inside the map."""
    return pool_with_padding(features, radius) / pool_with_padding(torch.ones_like(features[:1, :1]), radius)


def conv(
    in_channels: int, out_channels: int, kernel_size: int, *, stride: int = 1, groups: int = 1, bias: bool = True
) -> nn.Conv2d:
    """Return a convolution with zero padding of (kernel - 1) // 2."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, groups=groups, bias=bias)


def build_depthwise_conv(channels: int, kernel_size: int = 3, *, bias: bool = True) -> nn.Conv2d:
    return conv(channels, channels, kernel_size, groups=channels, bias=bias)


def build_named_sequence(**modules: nn.Module) -> nn.Sequential:
    """Chain modules under the names that upstream's state dict gives them."""
    return nn.Sequential(OrderedDict(modules))


def apply_leaky_relu(features: Tensor) -> Tensor:
    return F.leaky_relu(features, 0.1)


def init_scaled_kaiming(layer: nn.Conv2d) -> None:
    """Reinitialize a convolution at 0.1 times the Kaiming scale, so that a residual branch starts near zero."""
    with torch.no_grad():
        nn.init.kaiming_normal_(layer.weight).mul_(0.1)
        if layer.bias is not None:
            layer.bias.zero_()


class ChannelsLast(nn.Module):
    """Restores the channels-last format after a pixel shuffle, whose CUDA output is NCHW."""

    def forward(self, features: Tensor) -> Tensor:
        return features.contiguous(memory_format=torch.channels_last)


class Float32Conv(nn.Conv2d):
    """A convolution that ignores autocast."""

    @float32
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features)


class PixelLinear(nn.Linear):
    """A 1x1 convolution whose weight is stored as a matrix."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each pixel."""

    @float32
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = conv(channels, channels, 3)
        self.conv2 = conv(channels, channels, 3)
        init_scaled_kaiming(self.conv1)
        init_scaled_kaiming(self.conv2)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv2(F.relu(self.conv1(features)))


class ShuffleUp(nn.Conv2d):
    """Concatenates a map with its skip connection and upsamples by 2: 3x3 convolution, pixel shuffle, leaky ReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__(2 * channels, 4 * channels, 3, padding=1)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        # With the filters sorted by subpixel, the shuffle moves runs of whole pixels instead of single values.
        assert self.bias is not None
        weight, bias = (part.unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1) for part in (self.weight, self.bias))

        def upsample_patch(concatenated: Tensor) -> Tensor:
            packed = F.leaky_relu_(F.conv2d(concatenated, weight, bias, padding=1), 0.1)
            batch, _, height, width = packed.shape
            rows = packed.permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(2, 3)
            return rows.reshape(batch, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)

        return concat_and_apply(upsample_patch, features, skip, halo=1)


class Excitation(nn.Module):
    """Squeeze and excitation with a residual: maps the (B, C, 1, 1) channel means to gains between 1 and 2."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = channels // 4
        # Index 0 is upstream's pooling layer. Callers pass the means, which DMFourLLIE reads from the DC bin.
        self.fc = nn.Sequential(nn.Identity(), conv(channels, hidden, 1), nn.ReLU(), conv(hidden, channels, 1))

    def forward(self, means: Tensor) -> Tensor:
        return 1 + self.fc(means).sigmoid()
