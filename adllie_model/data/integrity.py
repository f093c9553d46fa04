"""Checks of a data set's contents that are fast enough to precede every run."""

from collections.abc import Mapping

import numpy as np

from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.data.pairing import PairedImages
from adllie_model.image_io.pixels import get_max_value

_SAMPLED_PAIR_COUNT = 12  # evenly spaced pairs to decode, in addition to the cached ones
_MIN_BRIGHTNESS_RATIO = 1.5  # blur and noise give a ratio of 1; LOL-v1's pairs have about 8
_BRIGHTNESS_OFFSET = 0.01  # keeps the ratio of two almost black images near 1


def compute_brightness_ratio(low: np.ndarray, high: np.ndarray) -> float:
    """Return the reference's mean divided by the input's mean."""
    low_mean, high_mean = (
        image[::4, ::4].mean() / get_max_value(image.dtype) + _BRIGHTNESS_OFFSET for image in (low, high)
    )
    return float(high_mean / low_mean)


def check_not_swapped(images: PairedImages, ratios: Mapping[int, float], override_hint: str) -> None:
    """Raise UserError if `ratios`, by pair index, indicate swapped images. Mixed under- and overexposure passes."""
    swapped_paths = [
        images.low.root / images.pairs[index].low
        for index, ratio in ratios.items()
        if ratio < 1 / _MIN_BRIGHTNESS_RATIO
    ]
    brightened_count = sum(ratio > _MIN_BRIGHTNESS_RATIO for ratio in ratios.values())
    if swapped_paths and max(len(swapped_paths), brightened_count) > 2 / 3 * len(ratios):
        examples = format_truncated_list(swapped_paths, 2)
        cause = f"{examples} is much brighter than its reference, so low and high look swapped"
        raise UserError(f"{cause}: exchange them, or {override_hint} if this is intended")


def check_pairs(
    images: PairedImages, decoded: Mapping[int, tuple[np.ndarray, np.ndarray]], allow_brighter: bool, override_hint: str
) -> set[tuple[int, ...]]:
    """Raise UserError for a missing, truncated, mismatched or swapped pair. Return the set of input sizes."""
    unchecked_pairs = [pair for index, pair in enumerate(images.pairs) if index not in decoded]
    low_sizes = images.low.read_sizes([pair.low for pair in unchecked_pairs])
    high_sizes = (
        low_sizes if images.high is images.low else images.high.read_sizes([pair.high for pair in unchecked_pairs])
    )
    for index, pair in enumerate(unchecked_pairs):
        if not images.shapes_match(low_sizes[index], high_sizes[index]):
            # Header sizes differ: decode the pair, which raises UserError if the shapes differ too.
            low_sizes[index] = images.load(pair)[0].shape[:2]
    sampled_indices = np.linspace(0, len(images.pairs) - 1, _SAMPLED_PAIR_COUNT, dtype=int).tolist()
    ratios = {
        index: compute_brightness_ratio(*(decoded.get(index) or images.load(images.pairs[index])))
        for index in sorted({*decoded, *sampled_indices})
    }
    if not allow_brighter:
        check_not_swapped(images, ratios, override_hint)
    return {*low_sizes, *(low.shape[:2] for low, _ in decoded.values())}
