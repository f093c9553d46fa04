"""Removes the bias of noise that the camera has clipped at a black level of 0, as Nikon's older models do.

Clipping raises the mean of each channel, and the white balance then makes dark areas magenta. So each 0 is replaced by
its expected value under Gaussian noise, given the fraction of zeros around it.
"""

import dataclasses
import math

import numpy as np

from adllie_model.image_io.raw.sensor import SensorImage

_WINDOW_SIZE = 15  # in samples of one position of the pattern
_ZERO_FRACTION_RANGE = (0.1, 0.9)  # outside it, a window has too few samples on one side of 0
_MAX_NOISE_STD = 0.02  # as a fraction of white; larger estimates come from edges
_MAX_DEPTH = 2  # no expected value is more standard deviations below 0
_THRESHOLD = 0.5  # values below it were stored as 0


def _compute_quantile_and_density(zero_fraction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean's distance above the threshold in standard deviations, and the normal density there."""
    from scipy import special  # slow to import

    quantile = -special.ndtri(zero_fraction)
    return quantile, np.exp(-quantile * quantile / 2) / math.sqrt(2 * math.pi)


def _estimate_noise_std(plane: np.ndarray) -> float:
    """Return the median estimate of the partly clipped windows, or 0 if there is none."""
    row_count, column_count = (side // _WINDOW_SIZE for side in plane.shape)
    windows = plane[: row_count * _WINDOW_SIZE, : column_count * _WINDOW_SIZE]
    windows = windows.reshape(row_count, _WINDOW_SIZE, column_count, _WINDOW_SIZE)
    zero_fraction = (windows == 0).mean((1, 3))
    is_usable = zero_fraction == zero_fraction.clip(*_ZERO_FRACTION_RANGE)
    if not is_usable.any():
        return 0.0
    positive_fraction, mean = 1 - zero_fraction[is_usable], windows.mean((1, 3))[is_usable]
    quantile, density = _compute_quantile_and_density(1 - positive_fraction)
    return float(np.median((mean - _THRESHOLD * positive_fraction) / (density + quantile * positive_fraction)))


def restore_clipped_noise(sensor: SensorImage) -> SensorImage:
    """Rescale the values in place, to make room below black, and return `sensor` with the new levels."""
    if sensor.values.ndim != 2 or any(tile.any() for tile in sensor.black_tiles):
        return sensor
    period = len(sensor.channel_indices)
    planes = [sensor.values[row::period, column::period] for row, column in np.ndindex(period, period)]
    stds = [std if (std := _estimate_noise_std(plane)) < _MAX_NOISE_STD * sensor.white_level else 0 for plane in planes]
    pedestal = math.ceil(_MAX_DEPTH * max(stds)) + 1
    scale = np.iinfo(np.uint16).max // (max(int(sensor.values.max()), 1) + pedestal)
    if not (scale and any(stds)):
        return sensor
    from scipy import ndimage

    for plane, std in zip(planes, stds, strict=True):
        is_zero = plane == 0
        zero_fraction = ndimage.uniform_filter(is_zero.astype(np.float32), _WINDOW_SIZE)[is_zero]
        zero_fraction = zero_fraction.clip(_WINDOW_SIZE**-2, _ZERO_FRACTION_RANGE[1])
        quantile, density = _compute_quantile_and_density(zero_fraction)
        plane[:] = (plane + pedestal) * scale
        if std:
            plane[is_zero] = np.rint((_THRESHOLD + std * (quantile - density / zero_fraction) + pedestal) * scale)
    return dataclasses.replace(
        sensor,
        black_levels=np.full(4, float(pedestal * scale)),
        white_level=(sensor.white_level + pedestal) * scale,
        black_terms=None,
    )
