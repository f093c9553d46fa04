"""The noise predictor (Sec. III-C) and the log scale of its output.

Noise is always a pair (k, sigma): the shot gain and the read deviation in the raw domain.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adllie_arch.precision import float32
from adllie_arch.regions import compile_region

SHOT_RANGE = (1e-7, 1e-1)
READ_RANGE = (1e-6, 1e-1)
_RANGES = (SHOT_RANGE, READ_RANGE)
_TILE_SIZE, _FEATURE_STRIDE = 512, 8


def noise_to_unit(noise: Tensor) -> Tensor:
    """Map physical (B, 2) noise onto the predictor's [0, 1] scale. Values beyond a range saturate."""
    pairs = zip(noise.unbind(-1), _RANGES, strict=True)
    return torch.stack([(x.clamp(low, high) / low).log() / math.log(high / low) for x, (low, high) in pairs], -1)


def unit_to_noise(estimate: Tensor) -> Tensor:
    """Map a (B, 2) estimate on [0, 1] to physical (k, sigma)."""
    pairs = zip(estimate.unbind(-1), _RANGES, strict=True)
    return torch.stack([low * (u * math.log(high / low)).exp() for u, (low, high) in pairs], -1)


class NoisePredictor(nn.Module):
    """Estimates the noise of each sRGB image as (B, 2) on the unit scale."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels in ((3, 32), (32, 64), (64, 128)):
            layers += [nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1), nn.LeakyReLU(0.1)]
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Linear(128, 64), nn.LeakyReLU(0.1), nn.Linear(64, 2), nn.Sigmoid())

    @compile_region
    @float32  # the noise is smaller than a bf16 step of the image
    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.features(image.contiguous(memory_format=torch.channels_last)).mean((2, 3)))


def estimate_in_tiles(predictor: Any, pixels: np.ndarray, to_batch: Callable[[np.ndarray], Tensor]) -> Tensor:
    """Return a predictor's estimate for an (H, W, 3) array. It averages local features, so tiles can be summed."""
    total, count = 0, 0
    for top in range(0, pixels.shape[0], _TILE_SIZE):
        for left in range(0, pixels.shape[1], _TILE_SIZE):
            top_halo, left_halo = min(top, _FEATURE_STRIDE), min(left, _FEATURE_STRIDE)
            tile = pixels[top - top_halo : top + _TILE_SIZE, left - left_halo : left + _TILE_SIZE]
            features = predictor.features(to_batch(tile))[..., bool(top_halo) :, bool(left_halo) :]
            total, count = total + features.sum((2, 3)), count + features[0, 0].numel()
    return predictor.head(total / count)


class ConstantEstimate(nn.Module):
    """Replaces the predictor in its ablation: returns the middle of the unit scale for every image."""

    @float32
    def forward(self, image: Tensor) -> Tensor:
        return image.new_full((image.shape[0], 2), 0.5)
