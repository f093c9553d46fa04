"""Removes hot pixels from a mosaic, before demosaicing spreads them into colored spots.

A lens spreads a star over the adjacent samples, which have other colors, whereas a defect raises one sample alone.
"""

import functools

import numpy as np

from adllie_model.image_io.raw.sensor import SensorImage

_RADIUS = 2  # of the window that gives a sample's background and noise, in periods of the pattern
_MIN_EXCESS = 5  # in standard deviations of that window
_MAX_SPREAD = 0.06  # mean adjacent excess over the sample's; a Gaussian star with a deviation of 0.45 pixels has 0.08
_QUANTILE, _QUANTILE_PER_STD = 0.8, 1.28  # of absolute deviations, as a window may contain stars and other defects
_STRIP_ROWS = 32  # of one plane
_ADJACENT_OFFSETS = np.array([offset for offset in np.ndindex(3, 3) if offset != (1, 1)]) - 1


def _find_peaks(strip: np.ndarray) -> np.ndarray:
    """Return the (N, 2) indices of the samples that exceed 7 of their 8 neighbours by 1.5 times the range of those.

    Nikon's own filter limits each sample to its largest neighbour, so the hot pixels that remain are pairs.
    """
    height, width = (side - 2 for side in strip.shape)
    neighbours = [strip[row : row + height, column : column + width] for row, column in np.ndindex(3, 3)]
    center, minimum = neighbours.pop(4), functools.reduce(np.minimum, neighbours)
    largest = second = minimum
    for neighbour in neighbours:
        largest, second = np.maximum(largest, neighbour), np.maximum(second, np.minimum(largest, neighbour))
    return np.argwhere(np.maximum(center, second) - second > np.float32(1.5) * (second - minimum)) + 1


def _measure_excess(values: np.ndarray, positions: np.ndarray, period: int) -> tuple[np.ndarray, np.ndarray]:
    """Return how far each sample at the (N, 2) `positions` is above its window's median, and the window's deviation."""
    offsets = period * (np.argwhere(np.ones((2 * _RADIUS + 1,) * 2)) - _RADIUS)
    offsets = offsets[offsets.any(1)]
    windows = values[positions[:, :1] + offsets[:, 0], positions[:, 1:] + offsets[:, 1]].astype(np.float32)
    median = np.sort(windows, 1)[:, len(offsets) // 2]
    std = np.sort(np.abs(windows - median[:, None]), 1)[:, int(_QUANTILE * len(offsets))] / _QUANTILE_PER_STD
    return values[tuple(positions.T)] - median, std


def remove_hot_pixels(sensor: SensorImage) -> None:
    """Replace each hot pixel of `sensor.values` by the median of its window, except near the border."""
    values, period = sensor.values, len(sensor.channel_indices)
    if values.ndim != 2:
        return
    gains = np.ones(3) if sensor.white_balance is None else sensor.white_balance
    gain_tile, margin = gains[[0, 1, 2, 1]][sensor.channel_indices[..., 0]], _RADIUS * period + 1

    def apply_white_balance(excess: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return excess * gain_tile[tuple(positions.T % period)]

    for row, column in np.ndindex(period, period):
        plane = values[row::period, column::period]
        for top in range(0, len(plane) - 2, _STRIP_ROWS):
            peaks = (_find_peaks(plane[top : top + _STRIP_ROWS + 2].copy()) + np.array([top, 0])) * period
            peaks += (row, column)
            peaks = peaks[((peaks >= margin) & (peaks < np.subtract(values.shape, margin))).all(1)]
            excess, std = _measure_excess(values, peaks, period)
            is_outlier = excess > _MIN_EXCESS * np.maximum(std, 1)
            peaks, excess = peaks[is_outlier], excess[is_outlier]
            adjacent = (peaks[:, None] + _ADJACENT_OFFSETS).reshape(-1, 2)
            spread = apply_white_balance(_measure_excess(values, adjacent, period)[0], adjacent).reshape(-1, 8)
            mean_spread = np.sort(spread, 1)[:, :-1].mean(1)  # the largest may be another defect
            is_hot = mean_spread < _MAX_SPREAD * apply_white_balance(excess, peaks)
            values[tuple(peaks[is_hot].T)] -= excess[is_hot].astype(values.dtype)
