"""The metric interface. A metric's dataclass fields are its option keys, and constructing it loads its weights."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class NotComputableError(Exception):
    """The metric is undefined for this input. The message gives the reason."""


class Metric:
    """Scores RGB (3, H, W) tensors on 0 to 255, which are uint8 unless rounding is disabled."""

    better = "higher"
    needs_reference = True
    tolerance = 1e-5  # the largest difference from another implementation that counts as rounding

    @property
    def definition(self) -> str:
        """The description that is reported with every score."""
        raise NotImplementedError

    def __call__(self, image: Tensor, reference: Any) -> Tensor:
        """Return the score, on the image's device where that avoids a synchronization."""
        raise NotImplementedError


class SetMetric(Metric):
    """Scores a set of images: a call returns the features of one image, which are then aggregated."""

    def aggregate_features(self, features: Sequence[Tensor]) -> float:
        raise NotImplementedError


def require_size(image: Tensor, min_side: int) -> None:
    if min(image.shape[1:]) < min_side:
        raise NotComputableError(f"smaller than {min_side}x{min_side} pixels")


def remove_border(image: Tensor, border: int) -> Tensor:
    return image[:, border : -border or None, border : -border or None]


def describe_border(border: int) -> str:
    """Return the suffix of a metric's definition for its `crop_border`."""
    return f", without a border of {border} pixels" if border else ""
