"""Stage 1: filters the spectrum at full size. The luminance map guides the amplitude, and infrared the phase.

All that lies between upstream's six pairs of FFTs is linear, so the features stay in the spectrum throughout.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from adllie_arch.cpu.patches import concat_and_apply
from adllie_arch.layers.basic import Excitation, build_named_sequence, conv
from adllie_arch.layers.fft import from_polar, irfft2, make_hermitian, rfft2, to_polar
from adllie_arch.layers.fourier import Pointwise, apply_pointwise, build_pointwise_mlp
from adllie_arch.precision import float32, promote_to_float32
from adllie_arch.regions import compile_region

Guides = tuple[Tensor, Tensor]  # of the phase and of the amplitude, both on the half spectrum


class Spectrum(NamedTuple):
    """The half spectrum of a map that is `width` wide."""

    real: Tensor
    imag: Tensor
    width: int

    @property
    def pixel_count(self) -> int:
        return self.real.shape[2] * self.width

    def apply_layer(self, layer: Pointwise, skip: "Spectrum | None" = None) -> "Spectrum":
        """Return the spectrum of the layer's output, for this map or for it concatenated with `skip`."""
        input_weight, skip_weight = layer.matrix.tensor_split([self.real.shape[1]], 1)
        real, imag = apply_pointwise(self.real, input_weight), apply_pointwise(self.imag, input_weight)
        if skip is not None:
            real, imag = (
                real.add_(apply_pointwise(skip.real, skip_weight)),
                imag.add_(apply_pointwise(skip.imag, skip_weight)),
            )
        assert layer.bias is not None
        real[..., 0, 0] += self.pixel_count * layer.bias  # a constant affects only the DC bin
        return Spectrum(real, imag, self.width)


def _normalize_channels(vectors: Tensor) -> Tensor:
    """Equivalent to `F.normalize` across the channels, and ten times as fast on a CPU."""
    return vectors * (vectors * vectors).sum(1, keepdim=True).clamp_min(1e-24).rsqrt()


class GuidedFourierBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.freq_preprocess = Pointwise(channels, channels)
        self.feature_fusion = conv(2 * channels, channels, 1).requires_grad_(False)  # unused, but in checkpoints
        self.process_amp, self.process_pha, self.process_fr, self.process_map = (
            build_pointwise_mlp(channels) for _ in range(4)
        )

    def compute_phase(self, phase: Tensor, infrared: Tensor) -> Tensor:
        phase = _normalize_channels(self.process_pha(phase))  # the norm is not restored
        return phase.addcmul(phase, _normalize_channels(infrared).mul_(phase).flatten(2).softmax(-1).view_as(phase))

    @compile_region
    def forward(self, features: Spectrum, guides: Guides) -> tuple[Spectrum, Guides]:
        amplitude, phase = to_polar(*features.apply_layer(self.freq_preprocess)[:2])
        infrared, luminance = self.process_fr(guides[0]), self.process_map(guides[1]).sigmoid_()
        amplitude = self.process_amp(amplitude).mul_(1 + luminance)
        real, imag = from_polar(amplitude, self.compute_phase(phase, infrared))
        real, imag = make_hermitian(real.add_(features.real), imag.add_(features.imag), features.width)
        return Spectrum(real, imag, features.width), (infrared, luminance)


class Merge(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(Pointwise(2 * channels, channels), Excitation(channels))

    @compile_region
    def forward(self, features: Spectrum, skip: Spectrum) -> Spectrum:  # type: ignore[override]
        layer, excitation = self
        assert isinstance(layer, Pointwise)
        real, imag, width = features.apply_layer(layer, skip)
        gain = excitation(real[..., :1, :1] / features.pixel_count)
        return Spectrum(real.mul_(gain), imag.mul_(gain), width)


class FirstStage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.initial_conv = Pointwise(3, width)
        self.fft_blocks = nn.ModuleList(GuidedFourierBlock(width) for _ in range(6))
        self.concat_layers = nn.ModuleList(Merge(width) for _ in range(3))
        self.concat_layers[2].requires_grad_(False)
        self.output_conv = Pointwise(width, 3)

    @compile_region
    def embed_image(self, image: Tensor) -> Spectrum:
        real, imag = (part.contiguous() for part in rfft2(image))
        return Spectrum(real, imag, image.shape[-1]).apply_layer(self.initial_conv)

    @compile_region
    def reconstruct_image(self, features: Spectrum) -> Tensor:
        return irfft2(*features.apply_layer(self.output_conv))

    @float32  # in bf16, 1 + a softmax over all bins is exactly 1
    def forward(self, image: Tensor, guides: Guides) -> Tensor:
        features, skips = self.embed_image(image), []
        for index in range(3):
            skips.append(features)
            features, guides = self.fft_blocks[index](features, guides)
        for index, merge in ((3, 0), (4, 1), (5, 1)):  # upstream trains with merge 1 twice and merge 2 never
            features, guides = self.fft_blocks[index](self.concat_layers[merge](features, skips.pop()), guides)
        return self.reconstruct_image(features)


def _append_activation(layer: nn.Module) -> nn.Sequential:
    return build_named_sequence(main=nn.Sequential(layer, nn.ReLU(inplace=True)))


def _build_conv_pair(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [
        _append_activation(conv(in_channels, out_channels, 3)),
        nn.Sequential(_append_activation(conv(out_channels, out_channels, 3))),
    ]


class LuminanceNet(nn.Module):
    """A U-Net that predicts each pixel's relative luma deficit from the luma."""

    def __init__(self, width: int) -> None:
        super().__init__()
        encoder: list[nn.Module] = []
        decoder: list[nn.Module] = []
        for channels in (width, 2 * width, 4 * width):
            down, up = conv(channels, 2 * channels, 3, stride=2), nn.ConvTranspose2d(2 * channels, channels, 4, 2, 1)
            encoder += [*_build_conv_pair(channels, channels), build_named_sequence(main=_append_activation(down))]
            decoder[:0] = [build_named_sequence(main=_append_activation(up)), *_build_conv_pair(2 * channels, channels)]
        self.Encoder = nn.ModuleList(encoder)
        self.middle = nn.Sequential(_append_activation(conv(8 * width, 8 * width, 3)))
        self.Decoder = nn.ModuleList(decoder)
        self.conv_first = _append_activation(conv(1, width, 3))
        self.conv_last = conv(width, 1, 3)

    def forward(self, gray: Tensor) -> Tensor:
        # A single channel is contiguous in both formats, so only `to` sets channels-last strides.
        features, skips = self.conv_first(gray.to(memory_format=torch.channels_last)), []
        for index in range(0, len(self.Encoder), 3):
            skips.append(self.Encoder[index + 1](self.Encoder[index](features)))
            features = self.Encoder[index + 2](skips[-1])
        features = self.middle(features)
        for index in range(0, len(self.Decoder), 3):
            features = self.Decoder[index + 2](
                concat_and_apply(self.Decoder[index + 1], self.Decoder[index](features), skips.pop(), halo=1)
            )
        return promote_to_float32(self.conv_last(features)).sigmoid()
