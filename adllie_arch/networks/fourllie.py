"""FourLLIE (Wang, Wu and Jin, ACM MM 2023): brightens the Fourier amplitude, then restores under an SNR mask."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, pad_to_multiple
from adllie_arch.cpu.patches import apply_in_bands, concat_and_apply
from adllie_arch.defence.plus import Plus
from adllie_arch.layers.basic import (
    Float32Conv,
    ResidualBlock,
    ShuffleUp,
    apply_leaky_relu,
    build_named_sequence,
    compute_luma,
    conv,
    gaussian_blur,
)
from adllie_arch.layers.fft import expand_half_spectrum, irfft2, rfft2, to_polar
from adllie_arch.layers.fourier import FourierBlock, FrequencyUnit, Pointwise, apply_pointwise
from adllie_arch.precision import float32

_MAX_METERED_GAIN = 4  # twice that of an untrained AmpNet


class DualBlock(nn.Module):
    """Adds to its input a mix of a spatial and a frequency branch, each of which has its own skip connection."""

    def __init__(self, channels: int, conv_class: type[nn.Conv2d] = nn.Conv2d) -> None:
        super().__init__()
        convolutions = (conv_class(channels, channels, 3, padding=1) for _ in range(2))
        layers = [layer for convolution in convolutions for layer in (convolution, nn.LeakyReLU(0.1, inplace=True))]
        self.spatial_process = build_named_sequence(block=nn.Sequential(*layers))
        self.frequency_process = FrequencyUnit(channels)
        self.cat = Pointwise(2 * channels, channels)

    def forward(self, features: Tensor, projection: Pointwise | None = None) -> Tensor:
        """`projection` is applied to the result. It and the three skip connections fold into the mixing matrices."""
        (direct, spatial, frequency), bias = self.fold_matrices(self.cat.matrix, projection)

        def compute_local_terms(band: Tensor, output_rows: slice) -> Tensor:
            return apply_pointwise(self.spatial_process(band)[:, :, output_rows], spatial).add_(
                apply_pointwise(band[:, :, output_rows], direct, bias)
            )

        result = apply_in_bands(compute_local_terms, features, halo=2)
        return result.add_(self.frequency_process(features, frequency))

    @float32
    def fold_matrices(self, mixing: Tensor, projection: Pointwise | None) -> tuple[Tensor, Tensor | None]:
        spatial, frequency = mixing.chunk(2, 1)
        identity = torch.eye(len(mixing), dtype=mixing.dtype, device=mixing.device)
        matrices = torch.stack([identity + spatial + frequency, spatial, frequency])
        if projection is None:
            return matrices, self.cat.bias
        assert self.cat.bias is not None
        return projection.matrix @ matrices, F.linear(self.cat.bias, projection.matrix, projection.bias)


class Merge(nn.Sequential):
    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__(DualBlock(2 * channels), Pointwise(2 * channels, out_channels))

    def forward(self, skip: Tensor, features: Tensor) -> Tensor:  # type: ignore[override]
        block, projection = self
        return block(torch.cat([skip, features], 1), projection)


class FourierBranch(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__()
        for index in range(1, 6):
            self.add_module(f"conv{index}", FourierBlock(channels))

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class AmplitudeNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        # A dark image is a small part of the first features, beside the bias, and bf16 would round it away.
        self.conv0 = nn.Sequential(Pointwise(3, width), DualBlock(width, Float32Conv))
        self.conv1, self.conv2, self.conv3 = (DualBlock(width) for _ in range(3))
        self.conv4, self.conv5, self.convout = (Merge(width, out_channels) for out_channels in (width, width, 3))

    def forward(self, image: Tensor) -> Tensor:
        first = self.conv0(image)
        second = self.conv1(first)
        third = self.conv2(second)
        return self.convout(first, self.conv5(second, self.conv4(third, self.conv3(third))))


def _divide_spectrum(image: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """Divide the full spectrum bin by bin. Return the real part of its inverse, and its amplitude."""
    width = image.shape[-1]
    real, imag = rfft2(image)
    gain = 1 / (divisor + 1e-8)
    # Taking the real part averages each bin's gain with its conjugate bin's, so the half spectrum is enough.
    symmetric_gain = ((gain + gain.flip(-2, -1).roll((1, 1), (-2, -1))) / 2)[..., : real.shape[-1]]
    return irfft2(real * symmetric_gain, imag * symmetric_gain, width), expand_half_spectrum(
        to_polar(real, imag)[0], width
    ) * gain


@float32  # it divides by a difference of nearly equal numbers
def _compute_snr_mask(image: Tensor) -> Tensor:
    """Return the signal-to-noise map at a quarter of the size, relative to each sample's maximum."""
    gray = compute_luma(image)
    blurred = gaussian_blur(F.pad(gray, (2, 2, 2, 2), mode="reflect"), 5, 1.5)
    ratio = blurred / ((gray - blurred).abs() + 1e-4)
    return (ratio[..., ::4, ::4] / (ratio.amax((2, 3), keepdim=True) + 1e-4)).clamp(0, 1)


class FourLLIE(Backbone):
    """Side output: "amplitude", that of the brightened full spectrum. Pads between stages, as upstream does."""

    def __init__(self, nf: int = 16) -> None:
        super().__init__()
        self.nf = nf
        self.AmpNet = nn.Sequential(AmplitudeNet(), nn.Sigmoid())
        self.conv_first_1 = conv(6, nf, 3)
        self.conv_first_2 = conv(nf, nf, 3, stride=2)
        self.conv_first_3 = conv(nf, nf, 3, stride=2)
        self.feature_extraction = nn.Sequential(ResidualBlock(nf))
        self.transformer = FourierBranch(nf)
        self.recon_trunk_light = nn.Sequential(*(ResidualBlock(nf) for _ in range(6)))
        self.recon_trunk = nn.Sequential(ResidualBlock(nf))
        self.upconv1, self.upconv2 = ShuffleUp(nf), ShuffleUp(nf)
        self.HRconv = conv(2 * nf, nf, 3)
        self.conv_last = conv(nf, 3, 3)

    def restore(self, image: Tensor) -> Outputs:
        divisor = self.AmpNet(image)
        if self.meters_exposure:
            # The DC bin's divisor is AmpNet's corner pixel, where the inverse FFTs concentrate a term that grows with
            # the noise and the image size. After the meter has amplified the noise, that divisor can approach 0.
            divisor = divisor.clamp_min(1 / _MAX_METERED_GAIN)
        brightened, amplitude = _divide_spectrum(image, divisor)
        concatenated = pad_to_multiple(torch.cat([brightened, image], 1), 8).contiguous(
            memory_format=torch.channels_last
        )
        full = F.leaky_relu_(self.conv_first_1(concatenated), 0.1)
        half = apply_leaky_relu(self.conv_first_2(full))
        quarter = apply_leaky_relu(self.conv_first_3(half))
        features = self.feature_extraction(quarter)
        mask = _compute_snr_mask(concatenated[:, :3])
        features = self.recon_trunk((1 - mask) * self.transformer(features) + mask * self.recon_trunk_light(features))
        features = self.upconv2(self.upconv1(features, quarter), half)
        result = concatenated[:, 3:] + concat_and_apply(self._apply_head, features, full, halo=2)
        return {"image": result, "amplitude": amplitude}

    def _apply_head(self, concatenated: Tensor) -> Tensor:
        return self.conv_last(apply_leaky_relu(self.HRconv(concatenated)))

    def side_targets(self, image: Tensor, reference: Tensor) -> Outputs:
        return {"amplitude": expand_half_spectrum(to_polar(*rfft2(reference))[0], reference.shape[-1])}

    def sites(self) -> list[Site]:
        return [
            Site("feature_extraction", self.nf, bottleneck=True),
            Site("upconv1", self.nf),
            Site("upconv2", self.nf),
        ]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"nf": state["HRconv.weight"].shape[0]}


class FourLLIEPlus(Plus, FourLLIE):
    """FourLLIE with the noise predictor and DA-MoE."""
