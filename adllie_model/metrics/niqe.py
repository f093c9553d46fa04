"""NIQE (Mittal, Soundararajan and Bovik 2013), equal to BasicSR's `calculate_niqe` up to rounding.

It runs on the host. Flat regions make the score sensitive to the sign of rounding errors, so the local statistics are
accumulated in float64 and stored in float32, as in BasicSR.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from adllie_model.metrics.fidelity import apply_gaussian_filter, compute_gaussian_taps, compute_luma, compute_y_channel
from adllie_model.metrics.metric import Metric, NotComputableError, describe_border, remove_border

BLOCK_SIZE = 96
_WINDOW_TAPS = compute_gaussian_taps(size=7, sigma=7 / 6)
_BICUBIC_TAPS = [tap / 256 for tap in (-3, -9, 29, 111, 111, 29, -9, -3)]  # antialiased, for a scale of 1/2
_NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1))


@functools.cache
def _load_pristine_model() -> tuple[Tensor, Tensor]:
    """Return the mean and the covariance of the features of pristine images."""
    rows = torch.from_numpy(np.loadtxt(Path(__file__).with_name("niqe_pristine_model.txt")))
    return rows[0], rows[1:]


@functools.cache
def _tabulate_shapes() -> tuple[Tensor, Tensor]:
    """Return a grid of generalized Gaussian shape parameters, and the increasing ratio E[|x|]^2 / E[x^2] of each."""
    shapes = torch.arange(200, 10001, dtype=torch.float64) / 1000
    return shapes, (2 * torch.lgamma(2 / shapes) - torch.lgamma(1 / shapes) - torch.lgamma(3 / shapes)).exp()


def _fit_aggd(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit an asymmetric generalized Gaussian to each of (N, H, W) blocks by moment matching (Eq. 7).

    Return the shape, the left scale and the right scale. A side without samples has a NaN scale.
    """
    values = blocks.flatten(1)
    left_energy, right_energy = (side.square_().sum(1).double() for side in (values.clamp(max=0), values.clamp(min=0)))
    left_std, right_std = (left_energy / (values < 0).sum(1)).sqrt(), (right_energy / (values > 0).sum(1)).sqrt()
    asymmetry = left_std / right_std
    ratio = values.abs().sum(1).double().square() / (values.shape[1] * (left_energy + right_energy))
    ratio *= (asymmetry**3 + 1) * (asymmetry + 1) / (asymmetry**2 + 1) ** 2
    shapes, ratios = _tabulate_shapes()
    # An undefined ratio selects the first shape, as the argmin of the reference implementation does.
    shape = shapes[torch.bucketize(ratio.nan_to_num(0), (ratios[:-1] + ratios[1:]) / 2)]
    scale_factor = (torch.lgamma(1 / shape) - torch.lgamma(3 / shape)).div(2).exp()
    return shape, left_std * scale_factor, right_std * scale_factor


def _compute_block_features(blocks: Tensor) -> Tensor:
    """Return (N, 18) features of (N, H, W) blocks: of the coefficients, and of the products of adjacent ones."""
    shape, left_scale, right_scale = _fit_aggd(blocks)
    features = [shape, (left_scale + right_scale) / 2]
    for offset in _NEIGHBOR_OFFSETS:
        shape, left_scale, right_scale = _fit_aggd(blocks * blocks.roll(offset, (1, 2)))
        mean = (right_scale - left_scale) * (torch.lgamma(2 / shape) - torch.lgamma(1 / shape)).exp()  # Eq. 8
        features += [shape, mean, left_scale, right_scale]
    return torch.stack(features, 1)


def _compute_features(plane: Tensor, block_size: int) -> Tensor:
    """Return the features of each block of an (H, W) plane. One row of blocks at a time bounds the memory."""
    radius = len(_WINDOW_TAPS) // 2
    padded = torch.nn.functional.pad(plane[None], [radius] * 4, mode="replicate")[0]
    features = []
    for top in range(0, len(plane), block_size):
        strip = padded[top : top + block_size + 2 * radius]
        mean, mean_square = (apply_gaussian_filter(x.double(), _WINDOW_TAPS).float() for x in (strip, strip.square()))
        coefficients = (plane[top : top + block_size] - mean) / (
            (mean_square - mean.square()).abs().sqrt() + 1
        )  # Eq. 1
        features.append(_compute_block_features(torch.stack(coefficients.split(block_size, 1))))
    return torch.cat(features)


def _downsample_by_two(plane: Tensor) -> Tensor:
    """Resize as MATLAB's `imresize` does: antialiased bicubic, with symmetric padding."""
    for _ in range(2):
        padded = torch.cat([plane[:3].flip(0), plane, plane[-3:].flip(0)])
        total = torch.zeros(len(plane) // 2, plane.shape[1])
        for offset, tap in enumerate(_BICUBIC_TAPS):
            total.add_(padded[offset : offset + len(plane) - 1 : 2], alpha=tap)
        plane = total.T
    return plane


def compute_niqe(plane: Tensor) -> Tensor:
    """Return the NIQE of an (H, W) float32 plane on 0 to 255. Partial blocks at the bottom and right are ignored."""
    row_count, column_count = (side // BLOCK_SIZE for side in plane.shape)
    if row_count * column_count < 2:
        raise NotComputableError(f"smaller than two blocks of {BLOCK_SIZE}x{BLOCK_SIZE} pixels")
    plane = plane[: row_count * BLOCK_SIZE, : column_count * BLOCK_SIZE]
    scales = ((plane, BLOCK_SIZE), (_downsample_by_two(plane), BLOCK_SIZE // 2))
    features = torch.cat([_compute_features(*scale) for scale in scales], 1)
    complete_features = features[~features.isnan().any(1)]
    if len(complete_features) < 2:
        raise NotComputableError("too little texture")
    pristine_mean, pristine_covariance = _load_pristine_model()
    difference = pristine_mean - features.nanmean(0)
    precision = torch.linalg.pinv((pristine_covariance + complete_features.T.cov()) / 2, rtol=1e-15)
    return (difference @ precision @ difference).sqrt()  # Eq. 10


@dataclass(frozen=True)
class NIQE(Metric):
    """Takes the options of BasicSR's `calculate_niqe`."""

    crop_border: NonNegativeInt = 0
    convert_to: Literal["y", "gray"] = "y"
    input_order: Literal["HWC"] = "HWC"
    better = "lower"
    needs_reference = False
    tolerance = 0.05

    @property
    def definition(self) -> str:
        channel = "rounded luma" if self.convert_to == "gray" else "the rounded Y of BT.601 YCbCr (16 to 235)"
        return f"NIQE on {channel}, as BasicSR's{describe_border(self.crop_border)}"

    def __call__(self, image: Tensor, reference: object) -> Tensor:
        plane = (compute_luma if self.convert_to == "gray" else compute_y_channel)(
            remove_border(image, self.crop_border)
        )
        return compute_niqe(plane[0].round_().cpu())
