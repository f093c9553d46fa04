"""The DA-MoE block (Eq. 9-10): two experts and the gate between them.

An expert returns only its correction. The gate's weights sum to 1, so adding the weighted corrections to the features
is Eq. 9, and it leaves them exactly unchanged while the corrections are zero.
"""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.cpu.patches import in_patches
from adllie_arch.precision import float32
from adllie_arch.regions import compile_region


def _build_zero_conv(channels: int, kernel: int) -> nn.Conv2d:
    conv = nn.Conv2d(channels, channels, kernel, padding=kernel // 2)
    for parameter in conv.parameters():
        nn.init.zeros_(parameter)
    return conv


class NoiseMLP(nn.Sequential):
    """Two linear layers on the centred noise estimate."""

    def __init__(self, hidden: int, output_count: int) -> None:
        super().__init__(nn.Linear(2, hidden), nn.LeakyReLU(0.1), nn.Linear(hidden, output_count))

    @float32
    def forward(self, estimate: Tensor) -> Tensor:
        return super().forward(4 * (estimate - 0.5))


class SFT(nn.Module):
    """Scales and shifts each pixel according to its features and the noise estimate (Eq. 10)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.lift = NoiseMLP(channels, channels)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)
        self.gamma = _build_zero_conv(channels, 1)
        self.beta = _build_zero_conv(channels, 1)

    def forward(self, features: Tensor, estimate: Tensor) -> Tensor:
        fused = self.conv1(features)
        # The paper concatenates a constant map. Away from the border that is a per-sample bias, at half the cost.
        fused = fused + self.lift(estimate).to(fused.dtype)[:, :, None, None]
        modulation = self.conv2(F.leaky_relu(fused, 0.1))
        return (features + self.beta(modulation)).addcmul(self.gamma(modulation), features)


class GaussianExpert(nn.Module):
    """Corrects signal-independent noise, with the same weights at every pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv2 = _build_zero_conv(channels, 3)

    def forward(self, features: Tensor) -> Tensor:
        return self.conv2(F.relu(self.conv1(features)))


class PoissonExpert(nn.Module):
    """Corrects signal-dependent noise, modulated per pixel."""

    def __init__(self, channels: int, sft: bool = True) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.sft = SFT(channels) if sft else None
        self.conv2 = _build_zero_conv(channels, 3)

    def forward(self, features: Tensor, estimate: Tensor) -> Tensor:
        hidden = F.relu(self.conv1(features))
        return self.conv2(hidden if self.sft is None else self.sft(hidden, estimate))


class DAMoE(nn.Module):
    """Both experts, weighted per sample by the noise estimate. Parts named in `without` are not built."""

    def __init__(self, channels: int, without: Collection[str] = ()) -> None:
        super().__init__()
        self.gaussian = None if "gaussian" in without else GaussianExpert(channels)
        self.poisson = None if "poisson" in without else PoissonExpert(channels, sft="sft" not in without)
        self.gate = NoiseMLP(64, 2) if self.gaussian and self.poisson and "gate" not in without else None

    def compute_gate_weights(self, estimate: Tensor) -> Tensor:
        """Return (B, 2): the Gaussian expert's weight, then the Poisson expert's."""
        return torch.full_like(estimate, 0.5) if self.gate is None else self.gate(estimate).softmax(-1)

    @compile_region
    def forward(self, features: Tensor, estimate: Tensor) -> Tensor:
        halo = 4 if self.poisson else 2
        result = in_patches(lambda patch: self._apply_experts(patch, estimate), features, halo=halo, is_dense=True)
        return result.contiguous() if features.is_contiguous() else result  # a third-party network may call .view()

    def _apply_experts(self, features: Tensor, estimate: Tensor) -> Tensor:
        if self.poisson is None:
            return features if self.gaussian is None else features + self.gaussian(features)
        if self.gaussian is None:
            return features + self.poisson(features, estimate)
        gaussian, poisson = self.compute_gate_weights(estimate).to(features.dtype)[:, :, None, None, None].unbind(1)
        return features.addcmul(gaussian, self.gaussian(features)).addcmul(poisson, self.poisson(features, estimate))
