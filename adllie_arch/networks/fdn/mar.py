"""MAR: a U-Net of Fourier blocks that brightens the image at three scales, along a predicted gamma curve."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.layers.basic import build_named_sequence, conv
from adllie_arch.layers.fft import irfft2, rfft2
from adllie_arch.layers.fourier import FourierBlock, FrequencyUnit
from adllie_arch.precision import float32

_WIDTHS = (12, 24, 48)


class UnmixedBlock(FourierBlock):
    """The LOL-Blur model's block, which stores the mixing convolution and skips it."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.cat.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        identity = torch.eye(features.shape[1], dtype=features.dtype, device=features.device)
        return 2 * features + self.frequency_process(features, identity)


class Fusion(FrequencyUnit):
    """Merges the three encoder scales in the spectrum."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        # Upstream pads a 1x1 convolution, and the inverse FFT then crops the larger spectrum. Its weights expect both.
        padded_conv = nn.Conv2d(channels, channels, 1, padding=1, groups=channels)
        self.fpre = nn.Sequential(conv(sum(_WIDTHS), channels, 1), padded_conv)
        self.fourier_out = conv(channels, channels, 3)

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        height, width = features.shape[2:]
        real, imag = (part[..., :height, : width // 2 + 1] for part in rfft2(self.fpre(features)))
        return self.fourier_out(irfft2(*self.filter_spectrum(real, imag), width))


def _append_activation(layer: nn.Module) -> nn.Sequential:
    return build_named_sequence(main=nn.Sequential(layer, nn.LeakyReLU(0.1)))


def _build_head(channels: int) -> nn.Sequential:
    return build_named_sequence(main=nn.Sequential(conv(channels, 3, 3)))


def _build_merge(channels: int) -> nn.Sequential:
    return build_named_sequence(merge1=conv(2 * channels, channels, 1), merge2=conv(channels, channels, 3))


def _upsample_nearest(features: Tensor, factor: int) -> Tensor:
    return F.interpolate(features, scale_factor=factor)


def build_pyramid(image: Tensor) -> list[Tensor]:
    """Return the image at full, half and quarter size."""
    half = F.avg_pool2d(image, 2)
    return [image, half, F.avg_pool2d(half, 2)]


class MAR(nn.Module):
    def __init__(self, mixed: bool) -> None:
        super().__init__()
        block = FourierBlock if mixed else UnmixedBlock
        full, half, quarter = _WIDTHS
        self.f3, self.f2, self.f1 = (
            nn.Sequential(conv(3 * 4**level, width, 1), block(width)) for level, width in enumerate(_WIDTHS)
        )
        self.Encoder = nn.ModuleList(block(width) for width in _WIDTHS)
        self.f3_down, self.FAM2 = _append_activation(conv(full, half, 3, stride=2)), _build_merge(half)
        self.f2_down, self.FAM1 = _append_activation(conv(half, quarter, 3, stride=2)), _build_merge(quarter)
        self.AFFs = nn.ModuleList([Fusion(full), Fusion(half)])
        self.Decoder = nn.ModuleList(block(width) for width in reversed(_WIDTHS))
        self.f2_up = _append_activation(nn.ConvTranspose2d(quarter, half, 4, stride=2, padding=1))
        self.f3_up = _append_activation(nn.ConvTranspose2d(half, full, 4, stride=2, padding=1))
        self.Convs = nn.ModuleList(_append_activation(conv(2 * width, width, 1)) for width in (half, full))
        self.ConvsOut = nn.ModuleList([_build_head(quarter), _build_head(half)])
        self.out = _build_head(full)

    def encode_image(self, image: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        full = self.Encoder[0](ratio * self.f3(image))
        half = torch.cat([self.f3_down(full), ratio * self.f2(F.pixel_unshuffle(image, 2))], 1)
        half = self.Encoder[1](self.FAM2(half))
        quarter = torch.cat([self.f2_down(half), ratio * self.f1(F.pixel_unshuffle(image, 4))], 1)
        return full, half, self.Encoder[2](self.FAM1(quarter))

    def decode_features(self, full: Tensor, half: Tensor, quarter: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        full_skip = self.AFFs[0](torch.cat([full, _upsample_nearest(half, 2), _upsample_nearest(quarter, 4)], 1))
        half_skip = self.AFFs[1](torch.cat([full[..., ::2, ::2], half, _upsample_nearest(quarter, 2)], 1))
        quarter = self.Decoder[0](quarter)
        half = self.Decoder[1](self.Convs[0](torch.cat([self.f2_up(quarter), half_skip], 1)))
        full = self.Decoder[2](self.Convs[1](torch.cat([self.f3_up(half), full_skip], 1)))
        return self.out(full), self.ConvsOut[1](half), self.ConvsOut[0](quarter)

    @float32  # 1 - x loses dark values in bf16
    def forward(self, image: Tensor, ratio: Tensor) -> list[Tensor]:
        """Return the guides, largest first. `ratio` is (B, 1): the image's mean gray level over the target's."""
        logits = self.decode_features(*self.encode_image(image, ratio[..., None, None]))
        guides = []
        for step, logit, scaled in zip((1, 2, 4), logits, build_pyramid(image), strict=True):
            gamma = (logit + image[..., ::step, ::step]).sigmoid() + 1e-8
            guides.append(1 - F.relu(1 - scaled) ** (40 * gamma))  # upstream gives NaN above 1
        return guides
