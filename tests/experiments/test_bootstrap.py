"""The interval's coverage, in simulated experiments with a known difference."""

import math

import numpy as np
import pytest

from adllie.experiments import bootstrap
from adllie.experiments.bootstrap import estimate_difference

TRUE_DIFFERENCE = 0.3


def measure_coverage(seed_count, image_count, seed_std, image_std, pairs_seeds, trial_count):
    """Return the coverage and the median width. Images and seeds also have large effects that both methods share."""
    generator, intervals = np.random.default_rng(0), []
    for trial in range(trial_count):
        shared = generator.normal(20, 4, image_count) + pairs_seeds * generator.normal(0, 2, (seed_count, 1))
        scores, baseline = (
            shared
            + generator.normal(0, seed_std, (seed_count, 1))
            + generator.normal(0, image_std, image_count)
            + generator.normal(0, 0.1, (seed_count, image_count))
            for _ in range(2)
        )
        intervals.append(estimate_difference(scores + TRUE_DIFFERENCE, baseline, pairs_seeds, trial)[1:])
    low, high = np.array(intervals).T
    return np.mean((low <= TRUE_DIFFERENCE) & (high >= TRUE_DIFFERENCE)), np.median(high - low)


@pytest.mark.parametrize(
    ("seed_count", "image_count", "seed_std", "image_std", "pairs_seeds", "max_width"),
    [
        (1, 15, 0, 1, True, 1.7),
        (3, 15, 0.5, 0.05, True, 3.5),
        (3, 15, 0.3, 1, True, 3),
        (3, 15, 0.5, 0.05, False, 4),
        (5, 1, 0.5, 0, True, 2),
    ],
)
def test_interval_covers_true_difference(
    monkeypatch, seed_count, image_count, seed_std, image_std, pairs_seeds, max_width
):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 1000)
    coverage, width = measure_coverage(seed_count, image_count, seed_std, image_std, pairs_seeds, 400)
    assert 0.92 <= coverage <= 0.995
    assert width < max_width  # without pairing, the shared effects would exceed it


def test_interval_depends_only_on_scores_and_seed():
    scores, baseline = np.random.default_rng(0).normal(size=(2, 3, 10))
    first, repeated, other = (estimate_difference(scores, baseline, True, seed) for seed in (0, 0, 1))
    assert first == repeated != other
    assert first.mean == pytest.approx(scores.mean() - baseline.mean())


def test_single_or_infinite_scores_have_no_interval():
    mean, low, _ = estimate_difference(np.array([[3.0]]), np.array([[1.0]]), False)
    assert mean == 2 and math.isnan(low)
    assert math.isnan(estimate_difference(np.array([[math.inf, 1]]), np.ones((1, 2)), False).mean)
