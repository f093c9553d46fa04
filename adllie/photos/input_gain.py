"""Brightens a very dark raw photo in linear light, ahead of the network.

The network and the tone mapping are made for 8-bit photos, whose lowest levels are mostly rounding error and
compression artifacts. They would smooth away the detail and color that a raw file has there.
"""

import math

import numpy as np

from adllie.photos.transparency import to_visible_srgb
from adllie_model.image_io.photo import Photo
from adllie_model.image_io.pixels import RAW_FORMAT, DecodedImage, from_unit_range, iterate_row_slices, to_unit_range
from adllie_model.inference.tone import measure_exposure, sample_array
from adllie_model.srgb import apply_soft_gain, decode_srgb, encode_srgb

_RESIDUAL_GAIN = 3  # the part of the automatic gain, on sRGB values, that is left to the tone mapping
_UINT16 = np.dtype(np.uint16)


def sample_photo(photo: DecodedImage) -> Photo:
    """Return a small photo with the same input gain and automatic exposure, as a reference for `lock_exposure`."""
    return Photo(sample_array(to_visible_srgb(photo)), format=photo.format)


def measure_input_gain(photo: DecodedImage) -> float:
    """Return the linear gain, which is 1 unless `photo` is from a raw file and very dark."""
    if photo.format != RAW_FORMAT:
        return 1.0
    samples = sample_photo(photo).pixels
    srgb_gain = math.exp(measure_exposure(samples)[0]) / _RESIDUAL_GAIN
    if srgb_gain <= 1:
        return 1.0
    mean_level = max(float(to_unit_range(samples).mean()), 1e-9)
    before, after = decode_srgb(np.array([mean_level, mean_level * srgb_gain]))
    return float(after / before)


def apply_input_gain(srgb: np.ndarray, gain: float) -> np.ndarray:
    """Return `srgb` itself for a linear `gain` of 1, and uint16 sRGB otherwise."""
    if gain == 1:
        return srgb
    table = from_unit_range(encode_srgb(apply_soft_gain(decode_srgb(np.linspace(0, 1, 2**16)), gain)), _UINT16)
    result = np.empty(srgb.shape, _UINT16)
    for rows in iterate_row_slices(srgb):
        result[rows] = table[from_unit_range(to_unit_range(srgb[rows]), _UINT16)]
    return result
