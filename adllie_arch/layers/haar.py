"""The orthonormal Haar transform, as sums of views. It keeps features channels-last."""

import torch
from torch import Tensor

from adllie_arch.precision import float32


@float32  # the details are differences of nearly equal numbers
def haar(features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Split a map of even size into LL, HL (right minus left), LH (bottom minus top) and HH, each of half the size."""
    top, bottom = (features / 2).unflatten(2, (-1, 2)).unbind(3)
    low_left, low_right = (top + bottom).unflatten(3, (-1, 2)).unbind(4)
    high_left, high_right = (bottom - top).unflatten(3, (-1, 2)).unbind(4)
    return low_left + low_right, low_right - low_left, high_left + high_right, high_right - high_left


@float32
def inverse_haar(ll: Tensor, hl: Tensor, lh: Tensor, hh: Tensor) -> Tensor:
    """Return the inverse of `haar`."""
    low, high = (
        torch.stack([(mean - slope).movedim(1, -1), (mean + slope).movedim(1, -1)], 3).flatten(2, 3)
        for mean, slope in ((ll, hl), (lh, hh))
    )
    return (torch.stack([low - high, low + high], 2).flatten(1, 2) / 2).movedim(-1, 1)
