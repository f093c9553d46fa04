"""Prevents flicker: weights each frame in the averages of exposure and noise, and cancels a codec's pulsing.

Frames are compared by their `cells`: by the mean change of the log for light, and its mean absolute change for content.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

LEVEL = 257  # one 8-bit level, in a uint16 frame
_GRID_SIZE = 12
_FAST_SECONDS, _SLOW_SECONDS = 0.25, 4  # time constants, in a changing and in a still scene
_MEAN_FRAME_COUNT = 8  # after a cut, these are averaged with equal weights
_HOLD_SECONDS = 1  # of the fast constant after a change, so that the average converges
_LOG_OFFSET = 4  # in 8-bit levels; keeps noise near black from counting as a change
_STILL_LIGHT, _STILL_CONTENT = 0.02, 0.05  # the largest changes from the average, in a still scene
_CUT_LIGHT, _CUT_CONTENT = 0.2, 0.15  # the smallest changes from the previous frame, at a cut
_CUT_TO_MOTION_RATIO = 3  # a fast pan changes every frame as much as a cut changes one
_MOTION_WEIGHT = 0.3
MAX_OFFSET = 0.25  # in 8-bit levels, as below; a real change of light lags by no more
_MIN_CELL_LEVEL, _MAX_CELL_LEVEL = 0.5, 250  # black bars and clipped highlights do not pulse
_STATIC_CHANGES = (1, 2)  # a cell is static up to the first change, and moving from the second
_STATIC_FRACTIONS = (0.6, 0.9)  # with fewer static cells, their change comes from a pan


class Frame(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) uint16
    pts: int
    duration: int
    weight: float = 1  # in the moving averages; 1 at a cut


def _split_axis(length: int) -> np.ndarray:
    return np.unique(np.arange(_GRID_SIZE + 1) * length // _GRID_SIZE)


def compute_cells(pixels: np.ndarray) -> np.ndarray:
    """Return the (N, 3) mean colours of (H, W, 3) uint16, in 8-bit levels. Sampling would add noise to them."""
    rows, columns = map(_split_axis, pixels.shape[:2])
    bands = np.stack([pixels[top:bottom].sum(0, np.uint32) for top, bottom in itertools.pairwise(rows)])
    sums = np.add.reduceat(bands, columns[:-1], 1, np.float64)
    return (sums / (LEVEL * np.outer(np.diff(rows), np.diff(columns)))[..., None]).reshape(-1, 3)


class FrameWeights:
    """Detects cuts and changes. Call `compute_weight` for each frame in order."""

    def __init__(self) -> None:
        self.previous_cells = self.average_cells = np.zeros(0)
        self.previous_seconds, self.change_seconds = 0.0, -math.inf
        self.motion, self.shot_frame_count = 0.0, 0

    def _detect_cut(self, log_cells: np.ndarray) -> bool:
        """A sudden change of light counts as a cut: a flash or a lamp would be overexposed while the average lags."""
        change = log_cells - self.previous_cells
        difference, threshold = np.abs(change).mean(), max(_CUT_CONTENT, _CUT_TO_MOTION_RATIO * self.motion)
        self.motion += _MOTION_WEIGHT * (difference - self.motion)
        return bool(difference > threshold or abs(change.mean()) > _CUT_LIGHT)

    def _choose_time_constant(self, log_cells: np.ndarray, seconds: float) -> float:
        change = log_cells - self.average_cells
        if abs(change.mean()) > _STILL_LIGHT or np.abs(change).mean() > _STILL_CONTENT:
            self.change_seconds = seconds
        return _FAST_SECONDS if seconds - self.change_seconds < _HOLD_SECONDS else _SLOW_SECONDS

    def compute_weight(self, cells: np.ndarray, seconds: float) -> float:
        """Return 1 at a cut, then the weights of a plain mean, and then those of an exponential average."""
        log_cells = np.log(cells + _LOG_OFFSET)
        if not self.shot_frame_count or self._detect_cut(log_cells):
            self.shot_frame_count, self.average_cells, self.change_seconds = 0, log_cells, -math.inf
        self.shot_frame_count += 1
        rate = max(seconds - self.previous_seconds, 0) / self._choose_time_constant(log_cells, seconds)
        mean_weight = 1 / self.shot_frame_count if self.shot_frame_count <= _MEAN_FRAME_COUNT else 0
        weight = max(mean_weight, -math.expm1(-rate))
        self.average_cells = self.average_cells + weight * (log_cells - self.average_cells)
        self.previous_cells, self.previous_seconds = log_cells, seconds
        return weight


class PulseMeter:
    """Measures the pulsing of the mean colour. Call `compute_offset` for each frame in order.

    A codec's frame types differ by about 0.1 levels, which a smoothed gain of 15 turns into flicker.
    """

    def __init__(self) -> None:
        self.cells: np.ndarray | None = None
        self.offset = np.zeros(3)

    def _measure_change(self, cells: np.ndarray) -> np.ndarray:
        """Return the mean change of the static cells since the previous frame."""
        previous, self.cells = cells if self.cells is None else self.cells, cells
        levels = previous.mean(1)
        changes = (cells - previous)[(levels > _MIN_CELL_LEVEL) & (levels < _MAX_CELL_LEVEL)]
        weights = np.interp(np.abs(changes.mean(1)), _STATIC_CHANGES, (1, 0))
        if not weights.any():
            return np.zeros(3)
        return np.average(changes, 0, weights) * np.interp(weights.mean(), _STATIC_FRACTIONS, (0, 1))

    def compute_offset(self, cells: np.ndarray, weight: float) -> np.ndarray:
        """Return the (3,) levels that take this frame to the moving average in which it has `weight`."""
        self.offset = ((1 - weight) * (self.offset - self._measure_change(cells))).clip(-MAX_OFFSET, MAX_OFFSET)
        return self.offset


def add_offset(pixels: np.ndarray, offset: np.ndarray) -> None:
    """Add `compute_offset`'s result to contiguous (H, W, 3) uint16, in place. Black and white are unchanged."""
    rows, margin = pixels.reshape(len(pixels), -1), round(MAX_OFFSET * LEVEL)
    steps = np.tile(np.rint(offset * LEVEL).astype(np.int16).view(np.uint16), pixels.shape[1])  # modulo 2^16
    rows += steps * ((rows >= margin) & (rows <= 65535 - margin))
