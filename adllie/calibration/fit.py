"""Fits variance = k * level + sigma^2 (Eq. 2) to measured points."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from adllie.calibration.noise_points import MAD_TO_STD, NoisePoints, compute_bin_indices
from adllie_arch.errors import UserError

_MODEL_ERROR = 0.02  # the least relative error of a point: without it, the levels with the most blocks would dominate
_ITERATION_COUNT = 30
_CAUCHY_SCALE = 2.5  # in standard errors
_MAX_SHOT_ERROR, _MAX_READ_ERROR = 0.15, 0.2
_MIN_READ_FRACTION = 0.15  # of the variance at the darkest level; with less, sigma is an extrapolation
_MAX_DEVIATION = 0.35
# Shot noise of a few photons is not normal. This is the resulting error of sigma^2 in units of k^2, from simulation.
_LOW_COUNT_ERROR, _CLIPPED_LOW_COUNT_ERROR = 0.005, 0.3
_MIN_FLOOR_FRACTION = 0.02


class NoiseFit(NamedTuple):
    """The errors are relative standard errors, and None if unknown."""

    shot: float
    read: float
    shot_error: float | None = None
    read_error: float | None = None
    read_limit: float | None = None  # an upper bound, given if the points do not determine `read`

    def compute_variances(self, levels: np.ndarray) -> np.ndarray:
        return self.shot * levels.clip(0) + self.read**2


def fit_noise(points: NoisePoints) -> NoiseFit:
    """Minimize relative errors, with Cauchy weights against outliers. Raises UserError if k is not determined."""
    levels, variances = points.levels.clip(0), points.variances
    if (bin_count := len(set(compute_bin_indices(levels)))) < 2:
        raise UserError("fewer than two levels could be measured: photograph smooth dark and bright regions")
    design = np.stack([levels, np.ones_like(levels)], 1)
    errors = np.sqrt(2 / points.degrees_of_freedom + _MODEL_ERROR**2)
    predicted, weights, scale = variances, np.ones_like(levels), 1.0
    for _ in range(_ITERATION_COUNT):
        row_scales = np.sqrt(weights) / (predicted * errors)
        solution = nnls(design * row_scales[:, None], variances * row_scales)[0]
        predicted = np.maximum(design @ solution, 1e-3 * variances)
        log_ratios = np.log(variances / predicted)
        scale = max(MAD_TO_STD * np.median(np.abs(log_ratios / errors)), 1)
        weights = 1 / (1 + (log_ratios / (errors * scale * _CAUCHY_SCALE)) ** 2)
    if (deviation := np.median(np.abs(log_ratios))) > _MAX_DEVIATION:
        cause = f"the variance is not linear in the level (median error {np.expm1(deviation):.0%})"
        raise UserError(f"{cause}: use raw files, which have no noise reduction, or pass --linear for linear images")

    # Points at one level share their systematic error, so more files do not reduce it.
    weighted_design = design * (np.sqrt(weights * bin_count / len(levels)) / (predicted * errors * scale))[:, None]
    shot_error, variance_error = np.linalg.norm(np.linalg.pinv(weighted_design), axis=1).tolist()
    shot, read_variance = solution.tolist()
    is_clipped = points.floor_fractions.max() > _MIN_FLOOR_FRACTION
    variance_error = math.hypot(
        variance_error, shot**2 * (_CLIPPED_LOW_COUNT_ERROR if is_clipped else _LOW_COUNT_ERROR)
    )
    if not shot_error <= _MAX_SHOT_ERROR * shot:
        cause = f"the levels from {levels.min():.2g} to {levels.max():.2g} do not determine the shot gain"
        raise UserError(f"{cause}: photograph smooth dark and bright regions")
    if read_variance < max(variance_error / (2 * _MAX_READ_ERROR), _MIN_READ_FRACTION * predicted.min()):
        read_limit = max(read_variance + 2 * variance_error, _MIN_READ_FRACTION * predicted.min()) ** 0.5
        return NoiseFit(shot, max(read_variance, variance_error / 4) ** 0.5, shot_error / shot, None, read_limit)
    return NoiseFit(shot, read_variance**0.5, shot_error / shot, variance_error / read_variance / 2)
