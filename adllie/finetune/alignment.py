"""Aligns each reference with its input. A network that is trained on shifted pairs learns to blur."""

import dataclasses
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch

from adllie_model.data.pairing import ArrayOrTiledImage, Pair, PairedImages
from adllie_model.image_io.pixels import to_unit_range
from adllie_model.runtime.progress import track_progress

Shift = tuple[float, float]  # rows and columns from a point of the input to the same point of the reference
_MIN_SHIFT = 0.3  # pixels; a smaller shift costs less sharpness than resampling
_MIN_TILE_SIDE, _MAX_TILE_SIDE, _MAX_GRID_SIDE = 24, 256, 4
_SEARCH_FRACTION = 8  # shifts up to an eighth of the shorter side are found
_MIN_CORRELATION = 0.5  # of a tile whose detail is above the noise
_MIN_RELATIVE_CORRELATION = 0.8  # at the pair's shift, relative to the tile's best; sharp detail reaches it at 1 pixel
_MAX_DISPLACED_FRACTION = 0.25


def _extract_detail(gray: np.ndarray) -> np.ndarray:
    """Band-pass filter, which removes the illumination and most of the noise."""
    return cv2.GaussianBlur(gray, (0, 0), 1) - cv2.GaussianBlur(gray, (0, 0), 3)


def _correlate_tiles(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the (tiles, rows, columns) normalized correlations of a grid of tiles. The center is zero shift."""
    low, high, radius = _extract_detail(low), _extract_detail(high), min(low.shape) // _SEARCH_FRACTION
    spans = []
    for length in (side - 2 * radius for side in low.shape):
        count = min(max(length // _MIN_TILE_SIDE, 1), _MAX_GRID_SIDE)
        size = min(length // count, _MAX_TILE_SIDE)
        spans.append([(start, start + size) for start in np.linspace(0, length - size, count, dtype=int)])
    tiles = (
        (high[top : bottom + 2 * radius, left : right + 2 * radius], low[radius:, radius:][top:bottom, left:right])
        for top, bottom in spans[0]
        for left, right in spans[1]
    )
    return np.stack([cv2.matchTemplate(window, tile, cv2.TM_CCOEFF_NORMED) for window, tile in tiles])


def _refine_peak(profile: np.ndarray, index: int) -> float:
    """Return the offset from the center of `profile` to the vertex of the parabola through its maximum."""
    before, peak, after = np.pad(profile, 1, "reflect")[index : index + 3]
    return float(index - len(profile) // 2 + (after - before) / max(4 * peak - 2 * (before + after), 1e-3))


def measure_shift(low: np.ndarray, high: np.ndarray) -> Shift | None:
    """Return the shift between two RGB images, or None if no single shift aligns them.

    The resolution is halved until a quarter of the tiles have detail above the noise.
    """
    low, high = (cv2.cvtColor(to_unit_range(image), cv2.COLOR_RGB2GRAY) for image in (low, high))
    scale, is_measurable = 1, min(low.shape) >= _MIN_TILE_SIDE and high.std() > 1e-4
    while is_measurable and min(low.shape) >= _MIN_TILE_SIDE:
        correlations = _correlate_tiles(low, high)
        has_detail = correlations.max((1, 2)) > _MIN_CORRELATION
        if has_detail.mean() >= 0.25:
            correlations = correlations[has_detail]
            mean = correlations.mean(0)
            distances = np.abs(np.indices(mean.shape) - len(mean) // 2).sum(0)  # a repeating pattern has many peaks
            row, column = np.unravel_index((mean - 0.02 * distances / len(mean)).argmax(), mean.shape)
            is_displaced = correlations[:, row, column] < _MIN_RELATIVE_CORRELATION * correlations.max((1, 2))
            if is_displaced.mean() > _MAX_DISPLACED_FRACTION:
                return None
            shift = _refine_peak(mean[:, column], int(row)), _refine_peak(mean[row], int(column))
            return (scale * shift[0], scale * shift[1]) if math.hypot(*shift) >= _MIN_SHIFT else (0, 0)
        low, high, scale = cv2.pyrDown(low), cv2.pyrDown(high), 2 * scale
    return None if is_measurable else (0, 0)


@dataclasses.dataclass(frozen=True)
class AlignedImages(PairedImages):
    """Pairs that are cropped to their overlap as they are decoded. Only the reference is resampled."""

    shifts: Mapping[str, Shift] = dataclasses.field(default_factory=dict)  # of the shifted pairs, by name
    misaligned_names: tuple[str, ...] = ()  # not in `pairs`

    def open(self, pair: Pair) -> tuple[ArrayOrTiledImage, ArrayOrTiledImage]:
        low, high = super().open(pair)
        if pair.name not in self.shifts:
            return low, high
        rows, columns = self.shifts[pair.name]
        top, left = math.ceil(max(-rows, 0)), math.ceil(max(-columns, 0))
        low = low[top : low.shape[0] - math.ceil(max(rows, 0)), left : low.shape[1] - math.ceil(max(columns, 0))]
        transform = np.array([[1, 0, left + columns], [0, 1, top + rows]], float)
        flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
        return low, cv2.warpAffine(high[:, :], transform, low.shape[1::-1], None, flags, cv2.BORDER_REFLECT)


def align_pairs(images: PairedImages) -> AlignedImages:
    """Return `images` with each global shift corrected, and without the pairs that stay misaligned."""
    with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:  # each thread holds a decoded pair
        results = pool.map(lambda pair: measure_shift(*images.load(pair)), images.pairs)
        shifts = dict(zip(images.pairs, track_progress(results, "Measuring alignment", len(images.pairs)), strict=True))
    return AlignedImages(
        images.low,
        images.high,
        [pair for pair, shift in shifts.items() if shift is not None],
        shifts={pair.name: shift for pair, shift in shifts.items() if shift and any(shift)},
        misaligned_names=tuple(pair.name for pair, shift in shifts.items() if shift is None),
    )
