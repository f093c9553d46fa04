"""The noise predictors, the paper's (Sec. III-C) and one for dark images, and the log scale of their output.

Noise is always a pair (k, sigma): the shot gain and the read deviation in the raw domain.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.layers.basic import conv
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


_CELL_SIZE = 8
_FILTER_COUNT = 16
_HEAD_COUNT, _HEAD_WIDTH = 4, 8


def _align_to_cells(image: Tensor) -> Tensor:
    """Shift a partial last cell back so that it overlaps its neighbour: padding would appear noise-free."""
    for axis in (2, 3):
        side = image.shape[axis]
        indices = torch.arange((side + _CELL_SIZE - 1) // _CELL_SIZE * _CELL_SIZE, device=image.device)
        image = image.index_select(
            axis, (indices - (indices // _CELL_SIZE * _CELL_SIZE + _CELL_SIZE - side).clamp_min(0)).clamp_min(0)
        )
    return image


class _WeightedCellFeatures(nn.Module):
    """Returns each cell's features multiplied by their attention weights, followed by those weights."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Conv2d(3, _FILTER_COUNT, 3, bias=False)
        self.cell = nn.Sequential(
            conv(_FILTER_COUNT + 3, 64, 1),
            nn.SiLU(),
            conv(64, 64, 1),
            nn.SiLU(),
            conv(64, _HEAD_COUNT * (1 + _HEAD_WIDTH), 1),
        )

    def forward(self, image: Tensor) -> Tensor:
        levels = 255 * _align_to_cells(image).contiguous(memory_format=torch.channels_last)
        high_pass = self.filters.weight - self.filters.weight.mean((2, 3), keepdim=True)
        energy = F.avg_pool2d(F.conv2d(levels, high_pass).square(), _CELL_SIZE - 2, _CELL_SIZE)
        brightness = F.avg_pool2d(levels, _CELL_SIZE).clamp_min(0)
        features = self.cell(torch.cat([(energy + 3e-3).log() / 2, (brightness + 0.3).log() - 3], 1))
        is_black = (brightness.sum(1, keepdim=True) == 0).to(features.dtype)  # a letterbox bar or a masked area
        weights = (6 * (features[:, :_HEAD_COUNT] / 6).tanh() - 20 * is_black).exp()
        return torch.cat([weights.repeat(1, _HEAD_WIDTH, 1, 1) * features[:, _HEAD_COUNT:], weights], 1)


class _PooledHead(nn.Sequential):
    """Divides the pooled features by the pooled weights, and maps them to the estimate."""

    def __init__(self) -> None:
        super().__init__(nn.Linear(_HEAD_COUNT * _HEAD_WIDTH, 64), nn.SiLU(), nn.Linear(64, 2), nn.Sigmoid())

    def forward(self, pooled: Tensor) -> Tensor:
        return super().forward(pooled[:, :-_HEAD_COUNT] / pooled[:, -_HEAD_COUNT:].repeat(1, _HEAD_WIDTH))


class CellPredictor(nn.Module):
    """Pools the log brightness and log high-pass energy of 8 x 8 cells, with learned attention weights.

    Flat cells can thus outweigh textured ones, and dark cells, with the least shot noise, can determine the read noise.
    A dark image's values are too small for `NoisePredictor` to resolve.
    """

    def __init__(self) -> None:
        super().__init__()
        self.features, self.head = _WeightedCellFeatures(), _PooledHead()

    @float32
    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.features(image).mean((2, 3)))
