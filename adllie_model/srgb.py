"""The sRGB color space. The curves take arrays or tensors in [0, 1]."""

from typing import Any, TypeVar

import numpy as np
import torch

Values = TypeVar("Values", np.ndarray, torch.Tensor)
SRGB_TO_XYZ = np.array(
    [[0.4124564, 0.3575761, 0.1804375], [0.2126729, 0.7151522, 0.0721750], [0.0193339, 0.1191920, 0.9503041]]
)


def _get_library(values: Values) -> Any:
    return np if isinstance(values, np.ndarray) else torch


def decode_srgb(srgb: Values) -> Values:
    """Apply the exact curve. Its linear toe, which the paper's pure power lacks, spans most of a dark photo."""
    return _get_library(srgb).where(srgb < 0.04045, srgb / 12.92, ((srgb.clip(0) + 0.055) / 1.055) ** 2.4)


def encode_srgb(linear: Values) -> Values:
    linear = linear.clip(0, 1)
    return _get_library(linear).where(
        linear < 0.0031308, 12.92 * linear, 1.055 * linear.clip(1e-6) ** (1 / 2.4) - 0.055
    )


def apply_soft_gain(linear: np.ndarray, gain: float) -> np.ndarray:
    """Multiply by `gain`, with a shoulder that keeps white at 1. Two calls equal one with the product of the gains."""
    squared = linear * linear
    return linear * gain / np.sqrt(1 - squared + gain * gain * squared)
