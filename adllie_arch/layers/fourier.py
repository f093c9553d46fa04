"""Blocks that filter the amplitude and the phase of a feature map's spectrum."""

from functools import partial

from torch import Tensor, nn

from adllie_arch.cpu.bands import apply_in_bands
from adllie_arch.layers.fft import from_polar, irfft2, rfft2, to_polar
from adllie_arch.layers.pointwise import Pointwise, apply_pointwise, build_pointwise_mlp
from adllie_arch.precision import float32
from adllie_arch.regions import compile_region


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
