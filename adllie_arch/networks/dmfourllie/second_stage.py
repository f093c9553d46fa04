"""Stage 2: a U-Net that restores texture, with a Fourier and a multi-kernel branch at a quarter of the size."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.cpu.dispatch import is_patching_enabled
from adllie_arch.cpu.patches import concat_and_apply, in_patches
from adllie_arch.layers.basic import Excitation, ResidualBlock, ShuffleUp, apply_leaky_relu, build_depthwise_conv, conv
from adllie_arch.layers.fourier import FFCBlock
from adllie_arch.precision import float32
from adllie_arch.regions import compile_region


def _factor_kernel(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Factor a kernel with too few outputs to fill a vector register into a horizontal kernel and a vertical sum."""
    out_channels, _, size, _ = weight.shape
    horizontal = F.pad(weight.transpose(1, 2).flatten(0, 1), (0, 0, 0, 0, 0, -out_channels * size % 8))
    vertical = torch.eye(out_channels * size, len(horizontal), dtype=weight.dtype).unflatten(0, (out_channels, size)).mT
    return horizontal[:, :, None], vertical[..., None]


def apply_conv_pair(first: nn.Conv2d, second: nn.Conv2d, *maps: Tensor) -> Tensor:
    """Apply two 3x3 convolutions to concatenated `maps`. CPU inference folds them into one 5x5, at 1/3 of the cost."""

    def apply_sequentially(*parts: Tensor) -> Tensor:
        return second(first(torch.cat(parts, 1)))

    if not is_patching_enabled(maps[0]):
        return apply_sequentially(*maps)
    assert first.bias is not None
    horizontal, vertical = _factor_kernel(F.conv_transpose2d(second.weight, first.weight))
    bias = F.linear(first.bias, second.weight.sum((2, 3)), second.bias)

    def apply_folded(concatenated: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(concatenated, horizontal, padding=(0, 2)), vertical, bias, padding=(2, 0))

    result = concat_and_apply(apply_folded, *maps, halo=2)
    # Recompute the border pixels, which alone depend on the zero padding between the two convolutions.
    for axis, (edge, start) in itertools.product((2, 3), ((0, 0), (-1, -3))):
        result.select(axis, edge).copy_(
            apply_sequentially(*(part.narrow(axis, start, 3) for part in maps)).select(axis, edge)
        )
    return result


class MultiKernelBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_reduction = conv(channels, channels // 4, 1)
        self.local_convs = nn.ModuleList(build_depthwise_conv(channels // 4, kernel) for kernel in (3, 5, 7, 9))
        self.conv_fusion = conv(channels, channels, 1)
        self.se_block = Excitation(channels)

    @compile_region
    def forward(self, features: Tensor) -> Tensor:
        reduced = apply_leaky_relu(self.conv_reduction(features))
        gate = reduced.sigmoid()
        fused = self.conv_fusion(torch.cat([apply_leaky_relu(layer(reduced)) * gate for layer in self.local_convs], 1))
        return features.addcmul(fused, self.se_block(fused.mean((2, 3), keepdim=True)))


class BranchFusion(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        total_channels, hidden = 2 * channels, channels // 4
        self.fc = nn.Sequential(
            conv(total_channels, hidden, 1, bias=False),
            nn.ReLU(),
            conv(hidden, total_channels, 1, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, fourier: Tensor, spatial: Tensor) -> Tensor:
        means = torch.cat([branch.mean((2, 3), keepdim=True) for branch in (fourier, spatial)], 1)
        fourier_weight, spatial_weight = self.fc(means).chunk(2, 1)
        return fourier_weight * fourier + spatial_weight * spatial


class SecondStage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = conv(6, width, 3)
        self.conv2 = conv(width, width, 3, stride=2)
        self.conv3 = conv(width, width, 3, stride=2)
        self.bottleneck = nn.Identity()  # a DA-MoE site that does not affect the skip connection
        self.fft_blocks = nn.Sequential(*(FFCBlock(width) for _ in range(6)))
        self.multi_blocks = nn.Sequential(*(MultiKernelBlock(width) for _ in range(6)))
        self.fusion_block = BranchFusion(width)
        self.recon_trunk = nn.Sequential(ResidualBlock(width))
        self.upconv1, self.upconv2 = ShuffleUp(width), ShuffleUp(width)
        self.upconv3 = conv(2 * width, width, 3)
        self.upconv_last = conv(width, 3, 3)

    def _embed_images(self, concatenated: Tensor) -> Tensor:
        return apply_leaky_relu(self.conv1(concatenated))

    @compile_region
    @float32  # as `filter_features`, whose input it computes
    def encode_images(self, image: Tensor, brightened: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the skips, largest first, and the input of both branches."""
        concatenated = torch.cat([image, brightened], 1).contiguous(memory_format=torch.channels_last)
        full = in_patches(self._embed_images, concatenated, halo=1)
        half = apply_leaky_relu(self.conv2(full))
        quarter = apply_leaky_relu(self.conv3(half))
        return [full, half, quarter], self.bottleneck(quarter)

    @float32  # batch norm amplifies the rounding error of a dark image's nearly constant features
    def filter_features(self, features: Tensor) -> Tensor:
        return self.fft_blocks(features)

    @compile_region
    def decode_branches(self, image: Tensor, skips: list[Tensor], fourier: Tensor, spatial: Tensor) -> Tensor:
        full, half, quarter = skips
        features = self.recon_trunk(self.fusion_block(fourier, spatial))
        features = self.upconv2(self.upconv1(features, quarter), half)
        return image + apply_conv_pair(self.upconv3, self.upconv_last, features, full)

    def forward(self, image: Tensor, brightened: Tensor) -> Tensor:
        skips, features = self.encode_images(image, brightened)
        return self.decode_branches(image, skips, self.filter_features(features), self.multi_blocks(features))
