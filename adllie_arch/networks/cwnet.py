"""CWNet (Zhang et al., ICCV 2025): a U-Net of wavelet stages. Its causal reasoning is all in the training losses."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, count_children
from adllie_arch.cpu.patches import add_residual
from adllie_arch.defence.plus import Plus
from adllie_arch.errors import UserError
from adllie_arch.layers.attention import build_normed_feed_forward
from adllie_arch.layers.basic import ChannelNorm, build_depthwise_conv, build_named_sequence, conv
from adllie_arch.layers.fourier import FFCBlock
from adllie_arch.layers.haar import haar, inverse_haar
from adllie_arch.layers.mixer import ScanMixer
from adllie_arch.precision import float32
from adllie_arch.regions import apply_compiled, compile_region

_LEVELS = 3
_WIDTHS = (1, 2, 3, 2, 1)  # of the stages, in units of nf


def _decompose_bands(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return LL, and all bands with band k of channel c at 4c + k, in the order and signs of the stored filters."""
    height, width = features.shape[-2:]
    if height % 2 or width % 2:
        features = F.pad(features, (0, width % 2, 0, height % 2))
    ll, hl, lh, hh = haar(features)
    return ll, torch.stack([band.movedim(1, -1) for band in (ll, -lh, -hl, hh)], -1).flatten(3).movedim(-1, 1)


def _reconstruct_bands(bands: Tensor, coarser: Tensor | None) -> Tensor:
    """Invert `_decompose_bands`, after adding `coarser`, the output of the coarser levels, to LL."""
    ll, minus_lh, minus_hl, hh = bands.unflatten(1, (-1, 4)).unbind(2)
    if coarser is not None:
        ll = ll + coarser[..., : ll.shape[-2], : ll.shape[-1]]
    return inverse_haar(ll, -minus_hl, -minus_lh, hh)


class Scale(nn.Module):
    def __init__(self, channels: int, initial: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((1, channels, 1, 1), initial))

    def forward(self, features: Tensor) -> Tensor:
        return features * self.weight


class WaveletConv(nn.Module):
    """The wavelet convolution (Finder et al., ECCV 2024): depthwise filters at each level of a Haar pyramid."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # Checkpoints hold the transform as constant filters. They are never read here.
        patterns = _decompose_bands(torch.eye(4).view(4, 1, 2, 2))[1].flatten(1).T.reshape(4, 1, 2, 2)
        self.wt_filter, self.iwt_filter = (
            nn.Parameter(patterns.repeat(channels, 1, 1, 1), requires_grad=False) for _ in range(2)
        )
        self.base_conv = build_depthwise_conv(channels, 5)
        self.base_scale = Scale(channels, 1.0)
        self.wavelet_convs = nn.ModuleList(build_depthwise_conv(4 * channels, 5, bias=False) for _ in range(_LEVELS))
        self.wavelet_scale = nn.ModuleList(Scale(4 * channels, 0.1) for _ in range(_LEVELS))

    @float32  # differences are taken of its result
    def forward(self, features: Tensor) -> Tensor:
        low, pyramid = features, []
        for layer, scale in zip(self.wavelet_convs, self.wavelet_scale, strict=True):
            low, bands = _decompose_bands(low)
            pyramid.append(scale(layer(bands)))
        merged = _reconstruct_bands(pyramid.pop(), None)
        while pyramid:
            merged = _reconstruct_bands(pyramid.pop(), merged)
        return self.base_scale(self.base_conv(features)) + merged[..., : features.shape[-2], : features.shape[-1]]


def _build_edge_conv(channels: int, kernel: list[list[int]]) -> nn.Conv2d:
    """Return a trainable convolution initialized to `kernel` between every pair of channels."""
    layer = conv(channels, channels, 3, bias=False)
    with torch.no_grad():
        layer.weight.copy_(torch.tensor(kernel))
    return layer


class Gate(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        first, second = features.chunk(2, 1)
        return first * second


def _build_gated_ffc(channels: int, hidden: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        ChannelNorm(channels, eps=1e-6),
        FFCBlock(channels),
        conv(channels, hidden, kernel),
        Gate(),
        conv(hidden // 2, channels, 1),
    )


class FourierBlock(nn.Module):
    """Mixes across space, then across channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.SIM = _build_gated_ffc(channels, channels, 5)
        self.CIM = _build_gated_ffc(channels, 4 * channels, 1)

    @compile_region
    def forward(self, features: Tensor) -> Tensor:
        features = features + self.SIM(features)
        return features + self.CIM(features)


class ScanBlock(nn.ModuleList):
    def __init__(self, channels: int) -> None:
        super().__init__([ScanMixer(channels, 2 * channels, 16, directions=6), build_normed_feed_forward(channels)])

    @compile_region
    def forward(self, features: Tensor) -> Tensor:
        mixer, feed_forward = self  # no norm comes before the mixer
        return add_residual(feed_forward, features + mixer(features), halo=1)


class Stage(nn.Module):
    """Wavelet convolutions on the low band, scans on the detail bands, Fourier blocks on the merged map."""

    def __init__(self, channels: int, fourier_blocks: int, scan_blocks: int) -> None:
        super().__init__()
        self.hhenhance: Any = build_named_sequence(
            depth_conv=build_depthwise_conv(channels), point_conv=conv(channels, channels, 1)
        )
        self.llenhance = nn.Sequential(WaveletConv(channels), WaveletConv(channels))
        self.hhmamba = nn.Sequential(*(ScanBlock(channels) for _ in range(scan_blocks)))
        self.norm2 = build_named_sequence(body=ChannelNorm(channels))
        self.horizontal_conv = _build_edge_conv(channels, [[1, 0, -1]] * 3)
        self.vertical_conv = _build_edge_conv(channels, [[1, 1, 1], [0, 0, 0], [-1, -1, -1]])
        self.diagonal_conv = _build_edge_conv(channels, [[0, 1, 0], [1, -4, 1], [0, 1, 0]])
        self.posenhance = nn.Sequential(*(FourierBlock(channels) for _ in range(fourier_blocks)))
        self.conv_fusechannel = conv(2 * channels, channels, 1, bias=False)

    @float32  # the kernels take differences
    def fuse_details(self, low: Tensor, details: Tensor) -> Tensor:
        """Merge HL, LH and HH, stacked as samples, each with an edge map of the low band.

        `conv_fusechannel` is linear, so its halves fold into the convolutions that feed it.
        """
        detail_weight, edge_weight = self.conv_fusechannel.weight.flatten(1).chunk(2, 1)
        kernels = torch.stack([self.horizontal_conv.weight, self.vertical_conv.weight, self.diagonal_conv.weight])
        edges = F.conv2d(low, torch.einsum("om,bmiyx->boiyx", edge_weight, kernels).flatten(0, 1), padding=1)
        depth_conv, point_conv = self.hhenhance
        weight = (detail_weight @ point_conv.weight.flatten(1))[:, :, None, None]
        return F.conv2d(depth_conv(details), weight, detail_weight @ point_conv.bias) + torch.cat(edges.chunk(3, 1))

    @compile_region
    def split_bands(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the enhanced low band, and the detail bands stacked as samples, as they share all weights."""
        low, *bands = haar(features)
        low = self.llenhance(low)
        return low, self.norm2(self.fuse_details(low, torch.cat(bands)))

    @compile_region
    def merge_bands(self, features: Tensor, low: Tensor, details: Tensor) -> Tensor:
        return features + inverse_haar(low, *details.chunk(3))

    def forward(self, features: Tensor) -> Tensor:
        low, details = self.split_bands(features)
        return self.posenhance(self.merge_bands(features, low, self.hhmamba(details)))


class UpMerge(nn.ConvTranspose2d):
    """A transposed 1x1 convolution of the upsampled features and the skip connection."""

    def __init__(self, coarse: int, fine: int) -> None:
        super().__init__(coarse + fine, fine, 1)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        # Resizing commutes with a 1x1 convolution, so the features' term is computed at a quarter of the pixels.
        feature_weight, skip_weight = self.weight.transpose(0, 1).split([features.shape[1], skip.shape[1]], 1)
        upsampled = F.interpolate(F.conv2d(features, feature_weight), scale_factor=2.0, mode="bilinear")
        return F.conv2d(skip, skip_weight, self.bias) + upsampled


class CWNet(Backbone):
    """`n_l_blocks` counts the Fourier blocks of the five stages, and `n_h_blocks` their scan blocks."""

    size_multiple = 8
    compiles_by_region = True

    def __init__(
        self, nf: int = 16, n_l_blocks: Sequence[int] = (1, 3, 4, 3, 1), n_h_blocks: Sequence[int] = (1, 2, 2, 2, 1)
    ) -> None:
        super().__init__()
        if nf < 4 or nf % 2 or not len(n_l_blocks) == len(n_h_blocks) == len(_WIDTHS):
            raise UserError(
                "nf must be even and at least 4, and n_l_blocks and n_h_blocks lists of 5, "
                f"got {nf}, {n_l_blocks} and {n_h_blocks}"
            )
        self.nf = nf
        self.conv1, self.conv2, self.conv3, self.conv4, self.conv5 = (
            Stage(nf * width, *blocks) for width, *blocks in zip(_WIDTHS, n_l_blocks, n_h_blocks, strict=True)
        )
        self.conv0 = nn.Conv2d(3, nf, 1)
        self.downsample1 = nn.Conv2d(nf, 2 * nf, 2, stride=2)
        self.downsample2 = nn.Conv2d(2 * nf, 3 * nf, 2, stride=2)
        self.up1 = UpMerge(3 * nf, 2 * nf)
        self.up2 = UpMerge(2 * nf, nf)
        self.convout = conv(nf, 3, 1)

    @float32  # each stage takes differences and phases of its input, so bf16 would agree to only 13 dB
    def restore(self, image: Tensor) -> Outputs:
        full = self.conv1(self.conv0(image))
        half = self.conv2(self.downsample1(full))
        features = self.conv3(self.downsample2(half))
        features = self.conv4(apply_compiled(self.up1, features, half))
        return {"image": image + self.convout(self.conv5(apply_compiled(self.up2, features, full)))}

    def sites(self) -> list[Site]:
        return [Site("downsample2", 3 * self.nf, bottleneck=True), Site("up1", 2 * self.nf), Site("up2", self.nf)]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        stages = [f"conv{index + 1}" for index in range(len(_WIDTHS))]
        return {
            "nf": state["conv1.horizontal_conv.weight"].shape[0],
            "n_l_blocks": [count_children(state, f"{stage}.posenhance") for stage in stages],
            "n_h_blocks": [count_children(state, f"{stage}.hhmamba") for stage in stages],
        }


class CWNetPlus(Plus, CWNet):
    """CWNet with the noise predictor and DA-MoE."""
