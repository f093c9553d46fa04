"""DarkIR (Feijoo et al., CVPR 2025): the encoder brightens Fourier amplitudes, and a dilated decoder deblurs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, count_children
from adllie_arch.cpu.dispatch import is_cpu_inference
from adllie_arch.cpu.patches import in_patches
from adllie_arch.defence.plus import Plus
from adllie_arch.layers.basic import ChannelNorm, ChannelsLast, build_depthwise_conv, build_named_sequence, conv
from adllie_arch.layers.fft import irfft2, rfft2
from adllie_arch.precision import float32

_MAX_FAST_PADDING = 4  # with more, a CPU's depthwise convolution is several times slower than padding first


def _multiply_halves(features: Tensor) -> Tensor:
    return torch.mul(*features.chunk(2, 1))


class AmplitudeMLP(nn.Module):
    """Maps the amplitudes of each frequency across channels, and keeps the phases."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.process1 = nn.Sequential(
            conv(channels, 2 * channels, 1), nn.LeakyReLU(0.1, inplace=True), conv(2 * channels, channels, 1)
        )

    @float32
    def forward(self, features: Tensor) -> Tensor:
        real, imag = rfft2(features)
        real = real + 1e-12  # a zero bin gets phase 0 and a finite gradient
        amplitude = (real.square() + imag.square()).sqrt()  # ONNX has no hypot
        gain = in_patches(lambda patch: self.process1(patch) / patch, amplitude).contiguous()
        return irfft2(real * gain, imag * gain, features.shape[3]).contiguous(memory_format=torch.channels_last)


class DilatedDepthwiseConv(nn.Conv2d):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__(channels, channels, 3, padding=dilation, dilation=dilation, groups=channels)

    def forward(self, features: Tensor) -> Tensor:
        if self.dilation[0] <= _MAX_FAST_PADDING or not is_cpu_inference(features):
            return super().forward(features)
        padded = F.pad(features, self.dilation * 2)
        return F.conv2d(padded, self.weight, self.bias, dilation=self.dilation, groups=self.groups)


class GatedBlock(nn.Module):
    """The first half of both blocks: gated depthwise convolutions with channel attention."""

    def __init__(self, channels: int, dilations: Sequence[int]) -> None:
        super().__init__()
        hidden = 2 * channels
        self.halo = 1 + max(dilations)
        self.norm1, self.norm2 = ChannelNorm(channels, eps=1e-6), ChannelNorm(channels, eps=1e-6)
        self.conv1, self.conv3 = conv(channels, hidden, 1), conv(channels, channels, 1)
        depthwise = (DilatedDepthwiseConv(hidden, step) for step in dilations)
        self.branches = nn.ModuleList(build_named_sequence(branch=nn.Sequential(layer)) for layer in depthwise)
        self.sca = nn.Sequential(nn.Identity(), conv(channels, channels, 1))  # index 0 is upstream's pooling layer
        self.beta, self.gamma = (nn.Parameter(torch.zeros(1, channels, 1, 1)) for _ in range(2))

    def expand_channels(self, normalized: Tensor) -> Tensor:
        raise NotImplementedError

    def _compute_gated(self, features: Tensor) -> Tensor:
        expanded = self.expand_channels(self.norm1(features))
        first, *others = (branch(expanded) for branch in self.branches)
        return _multiply_halves(sum(others, first))

    def add_attention(self, features: Tensor) -> Tensor:
        gated = in_patches(self._compute_gated, features, halo=self.halo)
        gains = self.sca(gated.mean((2, 3), keepdim=True))
        return in_patches(lambda skip, patch: skip.addcmul(self.beta, self.conv3(patch * gains)), features, gated)


class EncoderBlock(GatedBlock):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, [1])
        self.extra_conv = build_depthwise_conv(channels)
        self.freq = AmplitudeMLP(channels)

    def expand_channels(self, normalized: Tensor) -> Tensor:
        return self.conv1(self.extra_conv(normalized))

    def forward(self, features: Tensor) -> Tensor:
        features = self.add_attention(features)
        return features.addcmul(features, self.gamma * self.freq(self.norm2(features)))


class DecoderBlock(GatedBlock):
    def __init__(self, channels: int, dilations: Sequence[int]) -> None:
        super().__init__(channels, dilations)
        self.extra_conv = conv(2 * channels, 2 * channels, 3, groups=channels)
        self.conv4, self.conv5 = conv(channels, 2 * channels, 1), conv(channels, channels, 1)

    def expand_channels(self, normalized: Tensor) -> Tensor:
        return self.extra_conv(self.conv1(normalized))

    def _add_feed_forward(self, features: Tensor) -> Tensor:
        return features.addcmul(self.gamma, self.conv5(_multiply_halves(self.conv4(self.norm2(features)))))

    def forward(self, features: Tensor) -> Tensor:
        return in_patches(self._add_feed_forward, self.add_attention(features))


def _build_stage(blocks: Iterable[nn.Module]) -> nn.Sequential:
    return build_named_sequence(modules_list=nn.Sequential(*blocks))


class DarkIR(Backbone):
    """DarkIR-m, or DarkIR-l with `width=64`. Side output, in training mode: "side", the encoder's image."""

    traceless = ("dilations",)

    def __init__(
        self,
        width: int = 32,
        middle_blk_num_enc: int = 2,
        middle_blk_num_dec: int = 2,
        enc_blk_nums: Sequence[int] = (1, 2, 3),
        dec_blk_nums: Sequence[int] = (3, 1, 1),
        dilations: Sequence[int] = (1, 4, 9),
    ) -> None:
        super().__init__()
        self.size_multiple = 2 ** len(enc_blk_nums)
        self.widths = [width * 2**level for level in range(len(enc_blk_nums) + 1)]
        *widths, bottleneck = self.widths
        self.intro, self.ending = conv(3, width, 3), conv(width, 3, 3)
        self.encoders = nn.ModuleList(
            _build_stage(EncoderBlock(channels) for _ in range(count))
            for channels, count in zip(widths, enc_blk_nums, strict=True)
        )
        self.downs = nn.ModuleList(nn.Conv2d(channels, 2 * channels, 2, 2) for channels in widths)
        self.middle_blks_enc = _build_stage(EncoderBlock(bottleneck) for _ in range(middle_blk_num_enc))
        self.middle_blks_dec = _build_stage(DecoderBlock(bottleneck, dilations) for _ in range(middle_blk_num_dec))
        self.ups = nn.ModuleList(
            nn.Sequential(conv(2 * channels, 4 * channels, 1, bias=False), nn.PixelShuffle(2), ChannelsLast())
            for channels in widths[::-1]
        )
        self.decoders = nn.ModuleList(
            _build_stage(DecoderBlock(channels, dilations) for _ in range(count))
            for channels, count in zip(widths[::-1], dec_blk_nums, strict=True)
        )
        self.side_out = conv(bottleneck, 3, 3)

    def pad(self, image: Tensor) -> Tensor:
        """Pad with zeros, as upstream does."""
        return F.pad(image, (0, -image.shape[3] % self.size_multiple, 0, -image.shape[2] % self.size_multiple))

    def restore(self, image: Tensor) -> Outputs:
        features, skips = self.intro(image), []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(features))
            features = down(skips[-1])
        encoded = self.middle_blks_enc(features)
        features = encoded + self.middle_blks_dec(encoded)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            features = decoder(up(features) + skips.pop())
        result = image + self.ending(features)
        if not self.training:
            return {"image": result}
        side = self.side_out(encoded)
        return {"image": result + 0 * side.mean(), "side": side}  # DDP needs a gradient even if no loss reads `side`

    def side_targets(self, image: Tensor, reference: Tensor) -> Outputs:
        return {"side": F.avg_pool2d(reference, self.size_multiple)}

    def sites(self) -> list[Site]:
        decoder = [Site(f"decoders.{index}", channels) for index, channels in enumerate(self.widths[-2::-1])]
        return [Site("middle_blks_enc", self.widths[-1], bottleneck=True), *decoder]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        def count_blocks(stage: str) -> int:
            return count_children(state, f"{stage}.modules_list")

        levels = range(count_children(state, "downs"))
        return {
            "width": state["side_out.weight"].shape[1] // 2 ** len(levels),
            "middle_blk_num_enc": count_blocks("middle_blks_enc"),
            "middle_blk_num_dec": count_blocks("middle_blks_dec"),
            "enc_blk_nums": [count_blocks(f"encoders.{level}") for level in levels],
            "dec_blk_nums": [count_blocks(f"decoders.{level}") for level in levels],
        }


class DarkIRPlus(Plus, DarkIR):
    """DarkIR with the noise predictor and DA-MoE."""
