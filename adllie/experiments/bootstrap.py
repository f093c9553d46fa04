"""A bootstrap interval for the difference between two methods, which resamples both images and seeds."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95
RESAMPLE_COUNT = 4000
_UPPER_QUANTILE = (1 + CONFIDENCE) / 2
_CHUNK_ELEMENTS = 1 << 20


class Difference(NamedTuple):
    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan


def _resample_mean_errors(values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return the deviations of resampled means, widened by Student's t.

    Unwidened, a 95% percentile interval of three values covers the true mean in only 75% of experiments.
    """
    count = len(values)
    chunk_count = math.ceil(RESAMPLE_COUNT * count / _CHUNK_ELEMENTS)
    sizes = map(len, np.array_split(np.arange(RESAMPLE_COUNT), chunk_count))
    means = np.concatenate([values[generator.integers(count, size=(size, count))].mean(1) for size in sizes])
    t_ratio = stdtrit(count - 1, _UPPER_QUANTILE) / NormalDist().inv_cdf(_UPPER_QUANTILE)
    return (means - values.mean()) * t_ratio * math.sqrt(count / (count - 1))


def estimate_difference(scores: np.ndarray, baseline: np.ndarray, pairs_seeds: bool, seed: int = 0) -> Difference:
    """Return the mean of `scores` minus that of `baseline`, both (seeds, images) with the same images in order.

    With `pairs_seeds`, their rows have the same seeds too. An axis of length 1 is not resampled.
    """
    if not scores.size or not (np.isfinite(scores).all() and np.isfinite(baseline).all()):
        return Difference()
    by_image = scores.mean(0) - baseline.mean(0)
    by_seed = [scores.mean(1) - baseline.mean(1)] if pairs_seeds else [scores.mean(1), -baseline.mean(1)]
    generator, mean = np.random.default_rng(seed), float(by_image.mean())
    errors = [_resample_mean_errors(values, generator) for values in (by_image, *by_seed) if len(values) > 1]
    if not errors:
        return Difference(mean)
    low, high = mean + np.quantile(np.sum(errors, 0), [1 - _UPPER_QUANTILE, _UPPER_QUANTILE])
    return Difference(mean, float(low), float(high))
