"""Blocks that filter a feature map's spectrum, and the float32 1x1 convolutions that they apply to its bins."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.cpu.dispatch import is_cpu_inference
from adllie_arch.cpu.patches import apply_in_bands
from adllie_arch.layers.basic import conv
from adllie_arch.layers.fft import from_polar, irfft2, rfft2, to_polar
from adllie_arch.precision import float32, promote_to_float32
from adllie_arch.regions import compile_region


@float32
def apply_pointwise(features: Tensor, weight: Tensor, bias: Tensor | None = None, *, planar: bool = False) -> Tensor:
    """Apply an (out, in) matrix at each pixel. `planar` requests NCHW output, for an FFT, if that needs no copy."""
    if not is_cpu_inference(features):
        return F.conv2d(features, weight[..., None, None], bias)
    if not planar and features.stride(1) == 1:
        # Dilation does not affect a 1x1 kernel but selects oneDNN, which on one thread is up to ten times as fast.
        return F.conv2d(features, weight[..., None, None], bias, dilation=2)
    weights, pixels = weight.expand(len(features), -1, -1), features.flatten(2)
    mixed = torch.bmm(weights, pixels) if bias is None else torch.baddbmm(bias[:, None], weights, pixels)
    return mixed.unflatten(2, features.shape[2:])


class Pointwise(nn.Conv2d):
    def __init__(self, in_channels: int, out_channels: int, *, bias: bool = True, planar: bool = False) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)
        self.planar = planar

    @property
    def matrix(self) -> Tensor:
        return self.weight.flatten(1)

    def forward(self, features: Tensor) -> Tensor:
        return apply_pointwise(features, self.matrix, self.bias, planar=self.planar)


def build_pointwise_mlp(channels: int) -> nn.Sequential:
    return nn.Sequential(Pointwise(channels, channels), nn.LeakyReLU(0.1, inplace=True), Pointwise(channels, channels))


class FrequencyUnit(nn.Module):
    """Applies per-bin MLPs to the amplitude and the phase. The caller adds upstream's skip connection."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fpre: nn.Module = Pointwise(channels, channels, planar=True)
        self.process1 = build_pointwise_mlp(channels)
        self.process2 = build_pointwise_mlp(channels)

    def filter_spectrum(self, real: Tensor, imag: Tensor) -> tuple[Tensor, Tensor]:
        amplitude, phase = to_polar(real, imag)
        return from_polar(self.process1(amplitude), self.process2(phase))

    def _filter_and_mix(self, real: Tensor, imag: Tensor, mixing: Tensor) -> tuple[Tensor, Tensor]:
        real, imag = self.filter_spectrum(real, imag)
        return apply_pointwise(real, mixing), apply_pointwise(imag, mixing)

    @float32  # bf16 resolves a phase near pi only to 0.016
    def forward(self, features: Tensor, mixing: Tensor) -> Tensor:
        """Return the filtered map times the matrix `mixing`. Fewer output channels need fewer inverse FFTs."""
        height, width = features.shape[2:]
        filter_band = partial(self._filter_and_mix, mixing=mixing / (height * width))
        return irfft2(*apply_in_bands(filter_band, *rfft2(self.fpre(features))), width, "forward")


class FourierBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.frequency_process = FrequencyUnit(channels)
        self.cat = Pointwise(channels, channels)

    @compile_region
    def forward(self, features: Tensor) -> Tensor:
        return self.cat(features).add_(features).add_(self.frequency_process(features, self.cat.matrix))


class FourierUnit(nn.Module):
    """A 1x1 convolution on the spectrum, whose real and imaginary parts are interleaved as channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_layer = conv(2 * channels, 2 * channels, 1, bias=False)
        self.bn = nn.BatchNorm2d(2 * channels)

    @float32  # the DC bin is about sqrt(H W) times the others
    def forward(self, features: Tensor) -> Tensor:
        spectrum = torch.stack(rfft2(features, "ortho"), 2).flatten(1, 2)
        real, imag = F.relu(self.bn(self.conv_layer(spectrum))).unflatten(1, (-1, 2)).unbind(2)
        return irfft2(real, imag, features.shape[-1], "ortho")


class SpectralTransform(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = channels // 2
        self.conv1 = nn.Sequential(conv(channels, hidden, 1, bias=False), nn.BatchNorm2d(hidden), nn.ReLU())
        self.fu = FourierUnit(hidden)
        self.conv2 = conv(hidden, channels, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        features = self.conv1(features)
        return self.conv2(features + self.fu(features))


class FFC(nn.Module):
    """The fast Fourier convolution (Chi, Jiang and Mu, NeurIPS 2020), as DMFourLLIE and CWNet use it.

    The last three quarters of the channels are the global part, which is filtered in the spectrum. The rest is local.
    """

    def __init__(self, local: int, spectral: int) -> None:
        super().__init__()
        self.convl2l = nn.Conv2d(local, local, 3, bias=False)
        self.convl2g = nn.Conv2d(local, spectral, 3, bias=False)
        self.convg2l = nn.Conv2d(spectral, local, 3, bias=False)
        self.convg2g = SpectralTransform(spectral)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new local and global parts, in at least float32."""
        local = self.convl2l.in_channels
        padded = F.pad(features, (1, 1, 1, 1), mode="reflect")
        new_local = F.conv2d(padded, torch.cat([self.convl2l.weight, self.convg2l.weight], 1))
        return promote_to_float32(new_local), promote_to_float32(self.convl2g(padded[:, :local])).add_(
            self.convg2g(features[:, local:])
        )


class FFCLayer(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        spectral = 3 * channels // 4
        self.ffc = FFC(channels - spectral, spectral)
        self.bn_l = nn.BatchNorm2d(channels - spectral)
        self.bn_g = nn.BatchNorm2d(spectral)

    def forward(self, features: Tensor) -> Tensor:
        local, spectral = self.ffc(features)
        return F.relu_(torch.cat([self.bn_l(local), self.bn_g(spectral)], 1))


class FFCBlock(nn.Module):
    """Two layers and a residual. Needs at least 3 channels and, to reflect, 2 x 2 pixels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.ffc1 = FFCLayer(channels)
        self.ffc2 = FFCLayer(channels)

    @compile_region
    def forward(self, features: Tensor) -> Tensor:
        return features + self.ffc2(self.ffc1(features))
